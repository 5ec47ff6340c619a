"""A decoder's attention, as PyTorch exports it and device rules rewrite it, is one step."""

import numpy as np
import pytest

import opulate
from support.onnx_text import assert_same, convert, floats, model_of, run_source

TEXT = """
    k1 = Unsqueeze(xk, two)  k2 = Expand(k1, spread)  k = Reshape(k2, heads)
    v1 = Unsqueeze(xv, two)  v2 = Expand(v1, spread)  v = Reshape(v2, heads)
    kt = Transpose<perm = [0, 1, 3, 2]>(k)  ks = Mul(kt, scale)  s = MatMul(xq, ks)
    hide = Where(xm, zero, lowest)  masked = Add(s, hide)  p = Softmax(masked)
    is_nan = IsNaN(p)  safe = Where(is_nan, zero, p)  y = MatMul(safe, v)"""


def feeds(rows, keys, depth):
    mask = np.tril(np.ones((1, 1, rows, keys), bool), keys - rows)
    cache = {name: floats(1, 2, keys, depth) for name in ("xk", "xv")}
    return {"xq": floats(1, 6, rows, depth), **cache, "xm": mask}


@pytest.mark.parametrize(("depth", "threads"), [(64, 1), (20, 3)])
def test_grouped_heads_and_guards_are_one_step(depth, threads):
    source = model_of(
        TEXT,
        dynamic={"xq": [2], "xk": [2], "xv": [2], "xm": [2, 3]},
        **feeds(1, 1, depth),
        two=[2],
        spread=[1, 1, 3, 1, 1],
        heads=[1, 6, -1, depth],
        scale=0.2,
        zero=0.0,
        lowest=-np.inf,
    )
    session = opulate.Session(convert(source), "jit", threads)
    for rows, keys in (5, 5), (1, 6), (1, 7), (1, 600), (1, 16), (2, 9), (31, 70), (50, 531):
        given = feeds(rows, keys, depth)
        given["xm"][..., 1:2, :] = False  # a row that sees nothing
        assert_same(list(session.run(given).values()), run_source(source, given))
        (step,) = (
            s for s in session.profile(given, runs=1) if s.flops > 4 * 6 * rows * keys * depth
        )
        assert {"BroadcastTo", "Softmax", "ReduceFusion"} <= {node.op for node in step.nodes}


@pytest.mark.parametrize("mask", [None, np.zeros((5, 5), "f4")])
def test_scores_without_a_mask_need_no_guard_on_a_device(mask):
    text = "s = MatMul(xq, xk)" if mask is None else "r = MatMul(xq, xk)  s = Add(r, mask)"
    text += "  p = Softmax(s)  is_nan = IsNaN(p)  y = Where(is_nan, zero, p)"
    given = {"xq": floats(2, 5, 8), "xk": floats(2, 8, 5)}
    source = model_of(text, **given, zero=0.0, **({} if mask is None else {"mask": mask}))
    model = convert(source)
    assert not {"AddFusion", "ReduceFusion"} & {node.op for node in model.nodes}
    assert_same(list(opulate.Session(model).run(given).values()), run_source(source, given))
