"""One plan for open shapes gives, at every size, what numpy's kernels give."""

import numpy as np
import pytest

import opulate
from opulate.runtime.cache import PlanCache
from support.sketch import FLOAT_KINDS, INTEGER_KINDS, assert_agree, sketch

KINDS = FLOAT_KINDS + INTEGER_KINDS


def resized(feeds, changes):
    """Each extent becomes what `changes` says, in every input, with the same kind of values."""
    return [np.resize(x, [changes.get(n, n) for n in x.shape]) for x in feeds]


def free_extents(reference, feeds):
    free = []
    for extent in sorted({n for x in feeds for n in x.shape}):
        try:
            reference.run(resized(feeds, {extent: extent + 12}))
            free.append(extent)
        except opulate.OpulateError:
            pass
    return free


def other_sizes(reference, feeds, random):
    """Inputs in which those extents vary that the model lets vary, from 1 up."""
    free = free_extents(reference, feeds)
    for spread in (2, 2, 9, 9, 20, 20, 20):
        steps = random.integers(-spread, spread, len(free), endpoint=True).tolist()
        yield resized(feeds, {n: max(1, n + step) for n, step in zip(free, steps, strict=True)})


def opened(kind, seed):
    model, feeds = sketch(kind, seed)
    for tensor in model.inputs:
        tensor.shape = (-1,) * len(tensor.shape)
    return model, feeds


def assert_runs_alike(session, reference, given, seed):
    try:
        wanted = reference.run(given)
    except opulate.OpulateError as error:
        with pytest.raises(type(error)):
            session.run(given)
    else:
        assert_agree(session.run(given), wanted, f"seed {seed}, {[x.shape for x in given]}")


def check(kind, seed):
    model, feeds = opened(kind, seed)
    session = opulate.Session(model, "jit", threads=1 + seed % 3)
    reference = opulate.Session(model, "numpy")
    session.run(feeds)
    for given in other_sizes(reference, feeds, np.random.default_rng(seed)):
        assert_runs_alike(session, reference, given, seed)


def check_halved(kind, seed):
    """An input's extent of 1 is planned as a number, but half of 2 is a symbol that is 1."""
    model, feeds = opened(kind, seed)
    free = free_extents(opulate.Session(model, "numpy"), feeds)
    for x in (x for x in model.inputs if x.ndim):
        bounds = [0] * x.ndim, [1 << 30] * x.ndim, [2] * x.ndim
        model.insert_after(x, "StridedSlice", *bounds)
    session, reference = opulate.Session(model, "jit"), opulate.Session(model, "numpy")
    random = np.random.default_rng(seed)
    for _ in range(8):
        sized = resized(feeds, {n: random.choice([1, 1, 2, 3, n]) for n in free})
        doubled = [x[np.ix_(*(np.arange(2 * n) // 2 for n in x.shape))] for x in sized]
        assert_runs_alike(session, reference, doubled, seed)


@pytest.fixture
def open_plans(monkeypatch):
    """Whether each attempt to plan for open shapes has worked."""
    plan, outcomes = PlanCache._plan, []

    def recorded(self, start, arrivals, places, **options):
        outcomes.extend([False] * bool(places))
        found = plan(self, start, arrivals, places, **options)
        outcomes[-1:] = [True] if places else outcomes[-1:]
        return found

    monkeypatch.setattr(PlanCache, "_plan", recorded)
    return outcomes


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_on_the_host(kind, open_plans):
    for seed in range(2):
        check(kind, seed)
    assert any(open_plans)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["host", "baseline"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_more(kind, form, monkeypatch):
    monkeypatch.setenv("OPULATE_JIT_TARGET", form)
    for seed in range(2, 6) if form == "host" else [6]:
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_computed_extents_that_come_out_as_one(kind):
    for seed in range(2):
        check_halved(kind, seed)


@pytest.mark.parametrize("transpose_a", [False, True])
def test_a_product_whose_open_depth_comes_out_as_one(transpose_a):
    builder = opulate.Builder()
    x = builder.input("x", (-1, -1))
    rows = builder.add("StridedSlice", x, [0, 0], [99, 99], [1, 2])
    columns = builder.add("Transpose", rows, [1, 0])
    y = builder.add("MatMulFusion", (rows, columns)[transpose_a], columns, transpose_a=transpose_a)
    session = opulate.Session(builder.finish(y=y), "jit")
    for shape in (3, 5), (4, 2), (4, 6), (5, 2):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(session.run([x])["y"], x[:, ::2] @ x[:, ::2].T, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("batches", [((), ()), ((3,), (3,)), ((2, 1), (3,))])
def test_a_transposed_left_operand_that_is_packed(batches, threads):
    random, builder = np.random.default_rng(0), opulate.Builder()
    a, b = (
        random.standard_normal((*n, 37, m), "f4") for n, m in zip(batches, (21, 70), strict=True)
    )
    y = builder.add(
        "MatMulFusion", builder.input("a", a.shape), builder.input("b", b.shape), transpose_a=True
    )
    y = opulate.Session(builder.finish(y=y), "jit", threads).run([a, b])["y"]
    np.testing.assert_allclose(y, a.swapaxes(-1, -2) @ b, atol=1e-4)


def test_fills_and_ranges_follow_the_sizes():
    builder = opulate.Builder()
    x = builder.input("x", (-1, -1))
    shape = builder.add("Shape", x)
    rows, columns = (builder.add("Gather", shape, axis, 0) for axis in (0, 1))
    model = builder.finish(
        builder.add("Range", rows, builder.add("Neg", columns), -2),
        builder.add("Fill", rows, shape),
        builder.add("OnesLike", x),
        builder.add("ConstantOfShape", shape, data_type=43, value=[2.5]),
    )
    session = opulate.Session(model, "jit")
    for m, n in (3, 4), (5, 6), (40, 7), (2, 33), (0, 4):
        found = session.run([np.zeros((m, n))]).values()
        wanted = np.arange(m, -n, -2), *(np.full((m, n), value) for value in (m, 1, 2.5))
        for got, expected in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(got, expected)
