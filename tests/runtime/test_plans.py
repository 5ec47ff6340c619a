"""Loops and branches are instructions of one plan, which is printed, linked or stepped through."""

import numpy as np
import pytest

import opulate
from support.command import invoke
from support.exported import run_exported
from support.onnx_text import assert_same, convert, floats, model_of, run_source

_LOOP = """Loop<body = b (int64 i, bool c, float[64, 160] h) => (bool c2, float[64, 160] h2{rows})
    {{ {body} }}>"""
_STEP = "p = MatMul(h, w) h2 = Tanh(p)"
_HALVE_OR_GROW = """
    top = ReduceMax<keepdims = 0>(h) is_large = Greater(top, one)
    h2 = If(is_large) <
        then_branch = t () => (float[64, 160] a) { a = Mul(h, half) },
        else_branch = e () => (float[64, 160] b) { q = MatMul(h, w) b = Add(q, one) }>"""


def loop(body, rows=""):
    return _LOOP.format(body=body, rows=rows)


GRAPHS = {
    "a count that is an input": f"y = {loop(f'{_STEP} c2 = Identity(c)')}(xn, go, x)",
    "a condition on the state": f"""y = {
        loop("h2 = Mul(h, half) top = ReduceMax<keepdims = 0>(h2) c2 = Greater(top, small)")
    }(xn, go, x)""",
    "rows of a count that is an input": f"""y, y1 = {
        loop(f"{_STEP} row = Neg(h2) c2 = Identity(c)", ", float[64, 160] row")
    }(xn, go, x)""",
    "a branch in a loop": f"y = {loop(f'{_HALVE_OR_GROW} c2 = Identity(c)')}(xn, go, x)",
}
WIDTH = 160
"""Wide enough that threads share each product."""
WEIGHTS = {
    "w": floats(WIDTH, WIDTH) / WIDTH**0.5,
    "go": True,
    "one": 1.0,
    "half": 0.5,
    "small": 0.01,
}


@pytest.fixture(params=GRAPHS, scope="module")
def models(request):
    source = model_of(GRAPHS[request.param], x=floats(64, WIDTH), xn=1, **WEIGHTS)
    return source, convert(source)


def runs(source):
    for count in (3, 1, 12, 3):
        feeds = {"x": floats(64, WIDTH), "xn": np.array(count)}
        yield feeds, run_source(source, feeds)


@pytest.mark.parametrize(("backend", "threads"), [("numpy", 1), ("jit", 1), ("jit", 3)])
def test_the_linked_plan_and_the_watched_one_agree_with_onnxruntime(models, backend, threads):
    source, model = models
    session, seen = opulate.Session(model, backend, threads=threads), []
    for feeds, expected in runs(source):
        assert_same(list(session.run(feeds).values()), expected, atol=1e-4)
        watched = session.run(feeds, on_node=lambda node, _: seen.append(node))
        assert_same(list(watched.values()), expected, atol=1e-4)
    assert len(seen) > 4 * len(set(seen))


def test_a_loop_is_one_plan_with_no_python_in_it(models):
    source, model = models
    feeds, _ = next(runs(source))
    text = opulate.Session(model, "jit").explain(feeds)
    body = text[text.index("  for ") :]
    assert "launch" in body and "host call" not in body.split("\n\n")[0]
    assert ("\n    if " in body) == ('op_type: "If"' in str(source))


def test_the_export_keeps_the_loop(models):
    source, model = models
    assert "Loop" in [node.op_type for node in opulate.to_onnx(model).graph.node]
    for feeds, expected in runs(source):
        inputs = [x.astype(t.dtype) for x, t in zip(feeds.values(), model.inputs, strict=True)]
        assert_same(run_exported(model, inputs), expected, atol=1e-4)


def test_profile_prints_the_plan(tmp_path):
    convert(model_of("p = MatMul(x, w) y = Relu(p)", x=floats(2, 8), w=floats(8, 4))).save(
        path := tmp_path / "product.ms"
    )
    text = invoke("profile", path, "--plan").out
    assert "plan (input0: float32[2, 8]) -> (" in text
    assert "input0: input, 64 bytes" in text
