"""Rounding to float16 and bfloat16, at every value of each and halfway between them."""

import numpy as np
import pytest

import opulate
from opulate.converter.emit import halves
from opulate.converter.importers.graph import ImportGraph
from support.device import needs_device, run_on_device
from support.onnx_text import convert, model_of

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
both_types = pytest.mark.parametrize("dtype", [np.float16, bfloat16])


def rounding(dtype):
    graph = ImportGraph()
    with graph.active():
        x = graph.input(opulate.Tensor("x", (-1,)))
        y = halves.to_float16(x) if dtype == np.float16 else halves.to_bfloat16(x)
    return opulate.fix(opulate.optimize(graph.finish([x], [y]).model))


def assert_rounds(dtype, run):
    with np.errstate(all="ignore"):
        exact = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
        ordered = np.sort(exact[np.isfinite(exact)])
        ties = ordered[1:] / 2 + ordered[:-1] / 2
        beside = (np.nextafter(ties, end) for end in np.float32([-np.inf, np.inf]))
        x = np.concatenate([exact, ties, *beside, np.float32([65519.9, 65520, 1e5, -3.4028e38])])
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_allclose(run(rounding(dtype), x), expected, rtol=0, atol=1e-33)


@both_types
@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_rounding_is_exact(dtype, backend):
    assert_rounds(dtype, lambda model, x: opulate.Session(model, backend).run([x]).popitem()[1])


@needs_device
@both_types
def test_rounding_is_exact_on_a_device(dtype):
    assert_rounds(dtype, lambda model, x: run_on_device(model, [x])[0])


@both_types
def test_arithmetic_in_float16_keeps_the_input(dtype):
    x = np.float32([0, 2**-20, -0.375, 1.5, 9, -300, 49152])
    (y,) = opulate.Session(rounding(dtype), precision="float16").run([x]).values()
    assert np.array_equal(y, x)


def test_a_cast_from_float16_to_float16_adds_nothing():
    def node_count(text):
        return len(convert(model_of(text, x=np.ones(3, np.float16))).nodes)

    plain = node_count("a = Exp(x) y = Sin(a)")
    assert node_count("a = Exp(x) b = Cast<to = 10>(a) c = CastLike(b, a) y = Sin(c)") == plain
    assert node_count("a = Cast<to = 1>(x) b = Exp(a) c = CastLike(b, x) y = Sin(c)") > plain
