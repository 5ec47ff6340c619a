"""Weights that are stored as int8 or float16 take no more room in a session."""

import tracemalloc

import numpy as np
import pytest

import opulate
from opulate.graph.edit.emit import make_node
from opulate.kernels.jit.target import current_target
from support.onnx_text import convert, floats, model_of


@pytest.mark.parametrize(
    "shrink", [opulate.quantize_weights, opulate.quantize_dynamic, opulate.to_float16]
)
def test_a_session_holds_one_narrow_copy(shrink):
    if shrink is opulate.to_float16 and not current_target().widens_halves:
        pytest.skip("this CPU cannot widen float16")
    table, w, ids = floats(2000, 512), floats(512, 2000), np.int32([[3, 1999]])
    source = model_of("rows = Gather(table, x) y = MatMul(rows, w)", x=ids, table=table, w=w)
    model = shrink(convert(source))
    opulate.Session(model, "jit").run([ids])  # compiling takes memory of its own
    tracemalloc.start()
    try:
        (y,) = opulate.Session(model, "jit", threads=1).run([ids]).values()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * w.nbytes
    np.testing.assert_allclose(y, table[ids] @ w, atol=1.5)


def widened_by_nodes(codes, scales, zero_points, *moves):
    builder = opulate.Builder()
    graph, weight = builder._graph, opulate.Tensor.constant(codes, quant=[opulate.QuantParam(1, 0)])
    x = builder.input("x", (3, 512))

    def add(op, *operands, **attrs):
        return graph.insert(make_node(op, operands, [opulate.Tensor()], attrs, op), folds=False)[0]

    weight = add("QuantDTypeCast", weight, src_t=32, dst_t=43)
    weight = add("MulFusion", add("SubFusion", weight, zero_points), scales)
    for op, operand in moves:
        weight = add(op, weight, operand)
    rows = builder.add("Gather", weight, builder.input("ids", (2,), np.int32), 0)
    return builder.finish(y=builder.add("MatMulFusion", x, weight, transpose_b=True), rows=rows)


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize(
    ("shape", "pairs", "moves"),
    [
        ((400, 512), (400, 1), []),
        ((400, 512), (1, 512), []),
        ((512, 400), (1, 400), [("Transpose", [1, 0])]),
        ((400, 16, 32), (400, 16, 1), [("Reshape", [400, 512])]),
        ((800, 256), (800, 1), [("Reshape", [400, 512])]),
        ((200, 1024), (200, 1), [("Reshape", [400, 512])]),
        ((320, 640), (320, 1), [("Reshape", [400, 512])]),
        ((400, 32, 16), (400, 1, 16), [("Reshape", [400, 512])]),
    ],
)
def test_a_weight_that_nodes_widen_has_their_values(shape, pairs, moves, backend):
    random = np.random.default_rng(0)
    codes, zero_points = (random.integers(-8, 8, s).astype(np.int8) for s in (shape, pairs))
    scales, x, ids = floats(*pairs), floats(3, 512), np.int32([7, -1])
    model = widened_by_nodes(codes, scales, zero_points.astype(np.float32), *moves)
    weight = (codes - zero_points) * scales
    weight = weight.T if moves[:1] == [("Transpose", [1, 0])] else weight.reshape(400, 512)
    results = opulate.Session(model, backend).run([x, ids])
    np.testing.assert_allclose(results["y"], x @ weight.T, atol=2e-3)
    np.testing.assert_allclose(results["rows"], weight[ids], rtol=1e-6)


def test_a_weight_that_nodes_widen_stays_narrow():
    codes, scales = np.ones((4000, 512), np.int8), floats(4000, 1)
    model, feeds = widened_by_nodes(codes, scales, scales * 0), [floats(3, 512), np.int32([0, 1])]
    opulate.Session(model, "jit").run(feeds)
    tracemalloc.start()
    try:
        opulate.Session(model, "jit", threads=1).run(feeds)
        assert tracemalloc.get_traced_memory()[1] < 2 * codes.nbytes
    finally:
        tracemalloc.stop()
