"""Sessions whose inputs have a new shape on every call."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opulate
from opulate.kernels.jit import compiler
from opulate.runtime.cache import PlanCache
from support.onnx_text import assert_same, convert, floats, integers, model_of, run_source

DECODER = """
    x2 = Gather(table, x)  q = MatMul(x2, w)  y1 = Concat<axis=0>(x1, x2)
    keys = Transpose(y1)  scores = MatMul(q, keys)
    old = Shape<end=1>(x1)  all = Shape<end=1>(y1)  start = Squeeze(old)  stop = Squeeze(all)
    seen = Range(zero, stop, one)  now = Range(start, stop, one)  column = Unsqueeze(now, last)
    is_past = LessOrEqual(seen, column)  masked = Where(is_past, scores, never)
    shares = Softmax(masked)  y = MatMul(shares, y1)"""

SELECTION = """
    is_kept = Greater(x, half)  rows = NonZero(is_kept)  places = Transpose(rows)
    kept = GatherND(x, places)  wide = Unsqueeze(kept, last)  y = Mul(wide, w)"""

LOOP = """
    count = Shape<end=1>(x)  turns = Squeeze(count)
    y, y1 = Loop<body = b (int64 i, bool go, float[4] h) => (bool on, float[4] new, float[4] out) {
        row = Gather(x, i)  mixed = MatMul(h, w)  sum = Add(mixed, row)  new = Tanh(sum)
        on = Identity(go)  out = Identity(new) }>(turns, , start)"""


def decoder():
    numbers = {"zero": 0, "one": 1, "last": [-1], "never": -np.inf}
    weights = {"table": floats(50, 24), "w": floats(24, 24) / 5}
    source = model_of(DECODER, dynamic=True, x=[0], x1=floats(1, 24), **numbers, **weights)
    source.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 24
    return source


def check(session, source, *feeds):
    expected = run_source(source, dict(zip(session.inputs, feeds, strict=True)))
    assert_same(list(session.run(list(feeds)).values()), expected)
    return expected


@pytest.fixture
def work(monkeypatch):
    """How many plans have been made, and how many kernels loaded."""
    plan, plans = PlanCache._plan, []
    monkeypatch.setattr(PlanCache, "_plan", lambda *a, **k: plans.append(None) or plan(*a, **k))
    return lambda: (len(plans), compiler._load.cache_info().misses)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_decoder_is_planned_in_its_first_two_calls(threads, work):
    source = decoder()
    session, after = opulate.Session(convert(source), "jit", threads), []
    for prompt, steps in (5, 70), (2, 3), (33, 3), (600, 3):
        cache, tokens = np.zeros((0, 24), np.float32), integers(0, 50, prompt)
        for _ in range(steps):
            cache, _ = check(session, source, tokens, cache)
            tokens = integers(0, 50, 1)
            after.append(work())
    assert set(after[1:]) == {after[1]}


def test_an_extent_that_follows_the_data_is_opened_too(work):
    source = model_of(SELECTION, dynamic=True, x=floats(5), half=0.5, last=[-1], w=floats(20))
    session, after = opulate.Session(convert(source), "jit"), []
    for length in range(40, 200, 7):
        check(session, source, floats(length))
        after.append(work())
    assert set(after[2:]) == {after[2]}
    for x in np.zeros(9, np.float32), np.float32([0, 1, 0]), np.zeros(0, np.float32):
        check(session, source, x)


def test_a_loop_of_known_length_is_one_native_call():
    source = model_of(LOOP, x=floats(9, 4), w=floats(4, 4), start=floats(4))
    session = opulate.Session(convert(source), "jit")
    for _ in range(2):
        check(session, source, floats(9, 4))
    assert {step.provider for step in session.profile([floats(9, 4)], runs=1)} == {"jit"}


def test_a_loop_of_open_length_is_not_unrolled_for_each(work):
    source = model_of(LOOP, x=floats(9, 4), w=floats(4, 4) / 4, start=floats(4))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    session, after = opulate.Session(convert(source), "jit"), []
    for length in range(5, 30):
        check(session, source, floats(length, 4))
        after.append(work())
    assert set(after[3:]) == {after[3]}


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize("most", [1, 2, 3, 70, 9000])
def test_a_loop_that_the_data_ends_may_swap_its_state(most, backend):
    text = """y, y1, y2 = Loop<body = b (int64 i, bool go, float[2] p, float[2] q)
            => (bool on, float[2] first, float[2] second, float[2] out) {
        first = Identity(q)  sum = Add(p, x)  second = Identity(sum)  out = Neg(sum)
        total = ReduceSum<keepdims=0>(sum)  on = Less(total, x1) }>(many, yes, a, b)"""
    x, starts = np.float32([1, 2]), {"a": [0.0, 0.0], "b": [1.0, 0.5]}
    source = model_of(text, x=x, x1=0.0, many=10**6, yes=True, **starts)
    check(opulate.Session(convert(source), backend), source, x, np.array(1.6 * most, np.float32))


def test_threads_share_a_session_with_shapes_of_their_own():
    source = decoder()
    session = opulate.Session(convert(source), "jit", threads=2)
    feeds = [[integers(0, 50, 1 + n % 7), floats(n // 3, 24)] for n in range(240)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, feeds))
    for (x, cache), found in zip(feeds[::7], results[::7], strict=True):
        assert_same(list(found.values()), run_source(source, {"x": x, "x1": cache}))


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(count):
    session = opulate.Session(convert(decoder()), "jit", threads=1)
    tokens, cache = integers(0, 50, 102), floats(102, 24)
    shapes = [(2 + n % 100, 2 + n // 100) for n in range(count)]

    def held_after(shapes):
        for new, old in shapes:
            session.run([tokens[:new], cache[:old]])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after([(3, 4), (102, 101), (101, 102)])
    tracemalloc.start()
    try:
        early = held_after(shapes[:100])
        # Python's own cache of attribute names fills up meanwhile. One plan is 100 kB.
        assert held_after(shapes[100:] + shapes[:100]) - early < 300_000
    finally:
        tracemalloc.stop()


def test_faults_at_later_sizes_are_told_in_numbers():
    limits = opulate.Limits(max_tensor_bytes=100_000)
    session = opulate.Session(convert(decoder()), "jit", limits=limits)
    for length in 3, 4, 5:
        session.run([integers(0, 50, length), floats(length + 4, 24)])
    with pytest.raises(opulate.LimitError, match=r"shape \[200, 209\]"):
        session.run([integers(0, 50, 200), floats(9, 24)])
    with pytest.raises(
        opulate.ModelError, match=r"^node '\S*' \(Gather\): index -51 is out of range"
    ):
        session.run([[1, 2, -51, 3], floats(9, 24)])
    assert session.run([[1, 2, -50, 3], floats(9, 24)])["y"].shape == (4, 24)


def two_stages(limit):
    """The first stage has 400 bytes of buffers an element; the second, for each above 0.5."""
    text = f"column = Unsqueeze(x, last)  y1 = Mul(column, w) {SELECTION}"
    source = model_of(text, dynamic=True, x=floats(5), half=0.5, last=[-1], w=floats(100))
    limits = opulate.Limits(max_memory_bytes=limit)
    session = opulate.Session(convert(source), "jit", limits=limits)
    for length in 3, 4, 5:
        check(session, source, np.ones(length, np.float32))
    return session, source


def test_a_run_is_held_to_the_limit_by_its_own_sizes():
    session, source = two_stages(1_000_000)
    for _ in range(2):
        with pytest.raises(opulate.LimitError, match="what the run holds"):
            session.run([np.ones(1000)])  # each stage fits by itself
        check(session, source, np.ones(6, np.float32))
    check(session, source, np.float32([1, 1] + [0] * 1100))
    check(session, source, np.ones(700, np.float32))
    check(session, source, np.ones(6, np.float32))


def test_buffers_that_a_large_call_needed_are_given_back():
    session, _ = two_stages(10_000_000)
    tracemalloc.start()
    try:
        session.run([np.ones(5000)])
        session.run([np.ones(6)])
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()


def test_shapes_that_were_equal_may_come_apart():
    source = model_of("y = Add(x, x1)", dynamic=True, x=floats(2, 2), x1=floats(2, 2))
    session = opulate.Session(convert(source), "jit")
    for a, b in ((3, 3), (3, 3)), ((4, 4), (4, 4)), ((5, 6), (5, 6)), ((7, 1), (1, 9)):
        check(session, source, floats(*a), floats(*b))
    with pytest.raises(opulate.ModelError, match=r"\[5, 6\] and \[5, 7\] do not broadcast"):
        session.run([floats(5, 6), floats(5, 7)])


def test_a_plugin_is_prepared_for_numbers():
    shapes = []
    with opulate.scoped_registrations():

        @opulate.reg_populate("Custom:Ramp")
        class Ramp(opulate.OpParameter):
            pass

        opulate.reg_shape(Ramp)(lambda params, x: x.like())
        opulate.reg_kernel(Ramp)(lambda params, x: x + np.arange(len(x), dtype=x.dtype))

        @opulate.reg_prepare(Ramp)
        def prepare(params, site):
            shapes.append(site.inputs[0].shape)
            ramp = np.arange(site.inputs[0].shape[0], dtype=np.float32)
            return lambda x: x + ramp

        builder = opulate.Builder()
        y = builder.add(
            "Neg", builder.add("Custom:Ramp", builder.add("Abs", builder.input("x", (-1,))))
        )
        session = opulate.Session(builder.finish(y=y), "jit")
        for x in map(floats, (3, 4, 5, 4)):
            np.testing.assert_allclose(
                session.run([x])["y"], -(np.abs(x) + np.arange(len(x))), 1e-6
            )
    assert shapes == [(3,), (4,), (5,)]


def test_a_repeated_run_checks_its_inputs_and_indices_as_the_first_did():
    source = model_of("y = Gather(table, x)", x=np.int32([0, 1]), table=(table := floats(5, 3)))
    session = opulate.Session(convert(source), "jit")
    first, second = (session.run({"x": np.int32(x)})["y"] for x in ([0, 1], [4, -2]))
    np.testing.assert_array_equal([first, second], table[[[0, 1], [4, -2]]])
    with pytest.raises(opulate.ModelError, match="index 5 is out of range"):
        session.run([np.int32([5, 0])])
    with pytest.raises(opulate.InputError, match="there is no input 'z'"):
        session.run({"z": np.int32([0, 0])})
    with pytest.raises(opulate.InputError, match=r"found shape \(3,\)"):
        session.run([np.int32([0, 0, 0])])


def test_an_open_batch_of_large_samples_runs_them_one_by_one():
    source = model_of("a = Relu(x) y = Softmax(a)", x=floats(1, 300, 300))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    session = opulate.Session(convert(source), "jit")
    for batch in 2, 3, 5, 1, 4:
        check(session, source, floats(batch, 300, 300))


def test_the_results_of_a_batch_that_runs_by_samples_count_as_memory():
    builder, x = opulate.Builder(), np.ones((8, 1 << 17), np.float32)
    model = builder.finish(y=builder.add("Neg", builder.input("x", x.shape)))
    limits = opulate.Limits(max_memory_bytes=x.nbytes // 2)
    with pytest.raises(opulate.LimitError, match="max_memory_bytes"):
        opulate.Session(model, "numpy", limits=limits).run([x])
