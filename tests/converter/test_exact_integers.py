"""Integers are not rounded, so `verify`, `compare` and a real run excuse no difference in them."""

import numpy as np
import pytest

import opulate
from opulate.converter.checking import verify
from opulate.converter.checking.trial import try_on
from opulate.converter.sources.running import run_source
from support.onnx_text import convert, floats, integers, model_of, run

SIZE = 4000
ONE_OFF = np.int32([100_001] + [100_000] * (SIZE - 1))
ALL_OFF = np.full(SIZE, 100_001, np.int32)
RANKED = "s = Sin(x) i = ArgMax<axis=1, keepdims=0>(s) n = Cast<to=6>(i) [sum] y = Add(n, c)"
FAULTS = {
    "all off by one": ("[sum] y = Add(x, c)", integers(0, 9, SIZE, dtype=np.int32), ALL_OFF),
    "one off by one": ("[sum] y = Add(x, c)", integers(0, 9, SIZE, dtype=np.int32), ONE_OFF),
    "from bytes": (
        "n = Cast<to=6>(x) [sum] y = Add(n, c)",
        integers(0, 256, SIZE, dtype=np.uint8),
        ONE_OFF,
    ),
    "from given floats": ("n = Cast<to=6>(x) [sum] y = Add(n, c)", floats(SIZE), ONE_OFF),
    "after a ranking": (RANKED, floats(SIZE, 3), ALL_OFF),
}


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    def run_here(source, inputs, **options):
        return list(run_source(source, inputs, **options).values())

    monkeypatch.setattr(verify, "run_isolated", run_here)


class Device:
    """Computes with `wrong` wherever a model has the constant of the sum."""

    version = "9.9"

    def __init__(self, wrong):
        self.wrong = wrong

    def run(self, model, feeds, *options, **more):
        model = model.copy()
        for tensor in model.tensors:
            if tensor.is_constant and tensor.size == SIZE:
                tensor.data = self.wrong
        return run(model, list(feeds))


@pytest.mark.parametrize("name", FAULTS)
def test_a_small_difference_in_large_integers_is_a_fault(name):
    text, x, constant = FAULTS[name]
    source = model_of(text, x=x, c=np.full(SIZE, 100_000, np.int32))
    data, right, wrong = source.SerializeToString(), convert(source), convert(source)
    (adder,) = (node for node in wrong.nodes if node.op == "AddFusion")
    adder.inputs[1] = opulate.Tensor.constant(constant)

    assert opulate.verify(data, right, [x]).ok and opulate.compare(data, right, [x]).passed
    assert opulate.verify(data, wrong, [x]).has_failed
    assert opulate.verify(data, wrong, [x], tolerance=0.01).has_failed
    comparison = opulate.compare(data, wrong, [x])
    assert comparison.first_divergence.node == adder.name
    assert "has other integers" in comparison.verdict()
    assert not try_on(Device(np.full(SIZE, 100_000, np.int32)), right, [x]).problem
    trial = try_on(Device(constant), right, [x])
    assert trial.has_failed and trial.node.name == adder.name


def test_a_near_tie_may_fall_either_way():
    text, x = "s = Mul(x, gains) y = ArgMax<axis=1>(s)", floats(SIZE, 2)
    x[0] = 1
    source = model_of(text, x=x, gains=np.float32([1, 1 + 1e-7])).SerializeToString()
    model = convert(model_of(text, x=x, gains=np.float32([1 + 1e-7, 1])))
    report = opulate.verify(source, model, [x])
    assert report.ok and report.outputs[0].share == 1 / SIZE
