"""A key/value cache that the session carries, and that grows where it lies."""

import pickle
import tracemalloc

import numpy as np
import pytest

import opulate
from support.onnx_text import assert_same, convert, floats, model_of, run_source

ATTENTION = """
    y1 = Concat<axis={axis}>(x1, x)  keys = Transpose<perm={turned}>(y1)  scores = MatMul(x, keys)
    shares = Softmax(scores)  y = MatMul(shares, y1)"""


def decoder(*shape):
    """A decoder whose cache has `shape`, where None is the length."""
    rank, axis = len(shape), shape.index(None)
    text = ATTENTION.format(axis=axis, turned=[*range(rank - 2), rank - 1, rank - 2])
    example = floats(*(n or 2 for n in shape))
    source = model_of(text, x=example, x1=example)
    for port in source.graph.input:
        port.type.tensor_type.shape.dim[axis].dim_param = port.name
    return source, lambda length: floats(*(n or length for n in shape))


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize("shape", [(1, 3, None, 8), (2, 3, None, 5), (None, 8), (2, None, 8)])
def test_a_carried_cache_gives_what_passing_it_does(shape, backend):
    source, tokens = decoder(*shape)
    session = opulate.Session(convert(source), backend, carry="auto")
    for lengths in [5, 1, 1, 247, 1, 1, 1, 1, 300, 1], [1, 2]:
        cache = tokens(0)
        for length in lengths:
            x = tokens(length)
            cache, y = run_source(source, {"x": x, "x1": cache})
            assert_same(list(session.run([x]).values()), [y])
            np.testing.assert_array_equal(session.state["x1"], cache)
        session.reset_state()


def test_a_token_neither_copies_nor_allocates_the_cache():
    source, tokens = decoder(1, 4, None, 256)
    session = opulate.Session(convert(source), "jit", 1, carry={"x1": "y1"})
    for length in 600, 1, 1, 1:
        session.run([tokens(length)])
    tracemalloc.start()
    try:
        session.run([tokens(1)])
        assert tracemalloc.get_traced_memory()[1] < session.state["x1"].nbytes // 10
    finally:
        tracemalloc.stop()
    concat = session.explain([tokens(1)]).split("= Concat")[1].split("= ")[0]
    assert concat.count("launch") == 1


def test_a_cache_that_the_caller_passes_is_copied_once():
    source, tokens = decoder(1, 4, None, 8)
    session = opulate.Session(convert(source), "jit", 1)
    for length in 3, 4, 5:
        feeds = [tokens(1), tokens(length)]
        assert_same(
            list(session.run(feeds).values()),
            run_source(source, dict(zip(["x", "x1"], feeds, strict=True))),
        )
    buffers = session.explain(feeds).split("body")[0].splitlines()
    own = [line for line in buffers if "n0" in line and (": input," in line or ": output," in line)]
    assert len(own) == 2 and not any(", at " in line for line in own)


def test_only_a_run_that_succeeds_moves_the_state_on():
    source, tokens = decoder(1, 2, None, 8)
    session, first = opulate.Session(convert(source), carry="auto"), tokens(3)
    kept = session.run([first], outputs=["y1"])["y1"]
    with pytest.raises(opulate.KernelError):
        session.run([tokens(1) * 1e30], check_finite=True)
    session.profile([tokens(2)], runs=1)
    session.run([tokens(1), tokens(4)])
    kept += 1
    np.testing.assert_array_equal(session.state["x1"], first)
    assert pickle.loads(pickle.dumps(session)).state["x1"].shape == (1, 2, 0, 8)


@pytest.mark.parametrize(
    ("carry", "words"),
    [
        ("auto", "finds no output that is an input with more appended"),
        ({"x": "z"}, "no output 'z'"),
        ({"x": "y"}, "first value of its float32.-1, -1. is not known"),
        (True, "carry must be"),
    ],
)
def test_what_cannot_be_carried_is_refused(carry, words):
    builder = opulate.Builder()
    model = builder.finish(y=builder.add("Neg", builder.input("x", (-1, -1))))
    with pytest.raises(opulate.InputError, match=words):
        opulate.Session(model, carry=carry)
