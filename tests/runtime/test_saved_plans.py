"""Plans in the disk cache."""

import numpy as np
import pytest

import opulate
from opulate.runtime.partition import Partition
from support.command import python

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPULATE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def planned(monkeypatch):
    """Gains an item whenever a partition is planned."""
    calls, plan = [], Partition.__init__
    monkeypatch.setattr(Partition, "__init__", lambda *given: calls.append(1) or plan(*given))
    return calls


def layers():
    shapes = (192, 192), (192,), (192,)
    return [[rng.normal(0, 0.1, shape).astype("f4") for shape in shapes] for _ in range(12)]


def network(weights, rows=-1):
    builder = opulate.Builder()
    x = builder.input("x", (rows, 192))
    for matrix, gain, shift in weights:
        x = builder.add("Sin", builder.add("MatMulFusion", x, matrix) * gain + shift)
    return builder.finish(builder.add("CumSum", x, np.int32([1])))  # which numpy computes


def plain_loop(weights, x):
    for matrix, gain, shift in weights:
        x = np.sin(x @ matrix * gain + shift)
    return x.cumsum(1)


def check(model, weights, *heights):
    session = opulate.Session(model, threads=1)
    for x in (rng.normal(size=(height, 192)).astype("f4") for height in heights):
        (y,) = session.run([x]).values()
        np.testing.assert_allclose(y, plain_loop(weights, x), atol=1e-4)
    return session


def test_a_later_session_does_not_plan_even_for_other_open_sizes(planned):
    weights = layers()
    check(network(weights), weights, 3, 20)
    assert len(planned) == 2
    session = check(network(weights), weights, 3, 21, 30)
    assert len(planned) == 2
    steps = session.profile([np.zeros((21, 192))], runs=1)
    assert sum(len(step.nodes) for step in steps) == 49


def test_another_process_finds_the_plan(tmp_path):
    weights = layers()
    network(weights, 5).save(tmp_path / "net.ms")
    script = """
import sys, numpy as np, opulate
from opulate.runtime.partition import Partition
if sys.argv[2:]:
    Partition.__init__ = None
print(*opulate.Session(opulate.load(sys.argv[1])).run([np.ones((5, 192))]).popitem()[1][0])
"""
    for more in [], ["without planning"]:
        found = python("-c", script, tmp_path / "net.ms", *more)
        expected = plain_loop(weights, np.ones((5, 192), "f4"))[0]
        np.testing.assert_allclose(np.array(found.out.split(), float), expected, atol=1e-4)


def test_any_change_to_a_weight_or_a_setting_is_planned_anew(planned):
    weights = layers()
    check(network(weights, 2), weights, 2)
    weights[-1][0][100, 100] += 1
    check(network(weights, 2), weights, 2)
    opulate.Session(network(weights, 2), threads=2)
    opulate.Session(network(weights, 2), threads=2, limits=opulate.Limits(max_calls=9))
    assert len(planned) == 4


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_no_weight_is_stored(folder, planned, bits):
    model = network(layers(), 2)
    if bits < 32:
        model = opulate.quantize_weights(model, bits=bits, group_size=32 if bits == 4 else None)
    x, before = [rng.normal(size=(2, 192))], len(planned)
    first, second = (opulate.Session(model, threads=1).run(x).popitem()[1] for _ in range(2))
    assert len(planned) == before + 1
    np.testing.assert_array_equal(first, second)
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert len(stored) < 12 * 192 * 192 // 2
    for tensor in model.tensors:
        if tensor.is_constant and tensor.size > 32:
            assert tensor.stored.raw[:12].tobytes() not in stored


def test_a_plan_with_constants_of_unknown_origin_is_not_stored(folder, monkeypatch):
    monkeypatch.setattr("opulate.registry.site.made_by", lambda call: call())
    weights = layers()
    check(network(weights, 2), weights, 2)
    assert not list(folder.glob("*.plan"))


def test_a_damaged_entry_only_costs_time(folder, planned):
    weights = layers()
    check(network(weights, 2), weights, 2)
    (entry,) = folder.glob("*.plan")
    entry.write_bytes(entry.read_bytes().replace(b"MatMulFusion", b"MatMulFusioN"))
    for _ in range(2):
        check(network(weights, 2), weights, 2)
    assert len(planned) == 2


def test_a_plugin_is_never_bypassed():
    model = network(layers(), 2)
    opulate.Session(model)
    with opulate.scoped_registrations():
        opulate.reg_kernel(type(model.nodes[-1].params), override=True)(lambda _, x, axis: x * 0)
        assert not opulate.Session(model).run([np.ones((2, 192))]).popitem()[1].any()
