"""Matrix products, and the layers that are made of them."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import OnnxGraph, Value
from opulate.converter.onnx_export.idioms import (
    activated,
    biased,
    filled,
    gathered,
    widened,
)
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.recurrent import GRUParameter, LSTMParameter
from opulate.kernels.operators.splice import SpliceParameter
from opulate.schema.dtypes import INT32, INT64, Array


@reg_onnx_export(MatMulParameter)
def matmul(
    params: MatMulParameter, graph: OnnxGraph, a: Value, b: Value, bias: Value | None = None
) -> Value:
    if a.ndim == b.ndim == 2 and a.dtype.kind == "f" and bias and bias.ndim == 1:
        flags = {"transA": int(params.transpose_a), "transB": int(params.transpose_b)}
        y = graph.op("Gemm", a, b, graph.cast(bias, a.dtype), **flags)
    else:
        # Vectors become matrices: onnxruntime multiplies a transposed operand by one wrongly.
        left = graph.op("Unsqueeze", a, [0]) if a.ndim == 1 else _oriented(a, params.transpose_a)
        right = graph.op("Unsqueeze", b, [1]) if b.ndim == 1 else _oriented(b, params.transpose_b)
        y = biased(graph.cast(graph.op("MatMul", widened(left), widened(right)), a.dtype), bias)
        if added := [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]:
            y = graph.op("Squeeze", y, added)
    return activated(y, params.activation_type)


def _oriented(x: Value, is_transposed: bool) -> Value:
    if not is_transposed:
        return x
    return x.graph.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@reg_onnx_export(FullConnectionParameter)
def full_connection(
    params: FullConnectionParameter,
    graph: OnnxGraph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
) -> Value:
    leading = graph.extents(x)[: params.axis] if params.use_axis else [-1]
    rows = graph.reshape(x, [*(leading or [1]), graph.extent(weight, 1)])
    product = MatMulParameter(transpose_b=True, activation_type=params.activation_type)
    y = matmul(product, graph, rows, weight, bias)
    return y if leading else graph.reshape(y, [-1])


@reg_onnx_export(SpliceParameter)
def splice(params: SpliceParameter, graph: OnnxGraph, x: Value) -> Value:
    frames = gathered(x, graph.constant(params.forward_indexes, INT64), 1)
    count = len(params.forward_indexes) // len(params.context)
    return graph.reshape(frames, [graph.extent(x, 0), count, params.output_dim])


@reg_onnx_export(LSTMParameter)
def lstm(params: LSTMParameter, graph: OnnxGraph, x: Value, *operands: Value) -> list[Value]:
    is_flat = len(operands) == 3
    h0, c0 = operands[:2] if is_flat else operands[3:5]
    if params.zoneout_cell or params.zoneout_hidden:
        raise ConversionError("ONNX's LSTM has no zoneout")
    if len(operands) == 6 or 0 < h0.shape[-1] != c0.shape[-1] > 0:
        raise ConversionError("ONNX's LSTM has no projection")
    directions = 1 + params.bidirectional
    if is_flat:
        hidden = _width(c0, "c0")
        weights = _unflattened(operands[2], directions, _width(x, "x"), hidden)
    else:
        hidden, weights = _width(operands[1], "r"), list(operands[:3])
    y, *states = _recurrent("LSTM", x, weights, None, [h0, c0], directions, hidden)
    if is_flat:
        shape = [*graph.extents(x)[:2], directions * hidden]
        y = graph.reshape(graph.transpose(y, (0, 2, 1, 3)), shape)
    return [y, *states]


def _width(x: Value, name: str) -> int:
    if x.shape[-1] < 0:
        raise ConversionError(f"the last axis of {name} must be fixed, found {list(x.shape)}")
    return x.shape[-1]


def _unflattened(weights: Value, directions: int, width: int, hidden: int) -> list[Value]:
    """w, r and the biases in ONNX's order of gates, from input, forget, cell, output."""
    graph, rows = weights.graph, directions * 4 * hidden
    weights.require_static("the weights")
    places = np.arange(weights.size, dtype=INT32)
    w, r, biases = np.split(places, [rows * width, rows * (width + hidden)])
    count = biases.size // rows
    if count == 2:  # from a GPU, which keeps each direction's w and r together
        w, r = np.split(
            places[: -biases.size].reshape(directions, -1), [4 * hidden * width], axis=1
        )
    flat, gates = graph.reshape(weights, [-1]), [0, 3, 1, 2]

    def take(indices: Array) -> Value:
        if flat.data is not None:
            return graph.constant(flat.data[indices])
        return graph.op("Gather", flat, indices)

    given = take(biases.reshape(directions, count, 4, hidden)[:, :, gates])
    zeros = np.zeros((directions, 2 - count, 4, hidden), weights.dtype)
    bias = graph.op("Concat", given, zeros, axis=1)
    return [*(take(part.reshape(directions, 4, -1)[:, gates]) for part in (w, r)), bias]


@reg_onnx_export(GRUParameter)
def gru(
    params: GRUParameter,
    graph: OnnxGraph,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h0: Value,
    lengths: Value | None = None,
) -> list[Value]:
    directions, hidden = 1 + params.bidirectional, _width(r, "r")
    if lengths:
        lengths = filled(graph.reshape(graph.cast(lengths, INT32), [-1]), [graph.extent(x, 1)])
    order = {"linear_before_reset": params.linear_before_reset}
    y, h = _recurrent("GRU", x, [w, r, bias], lengths, [h0], directions, hidden, **order)
    if lengths:  # onnxruntime zeroes the state of an empty sequence
        has_run = graph.reshape(lengths, [-1, 1]) > 0
        h = graph.op("Where", has_run, h, graph.reshape(h0, [directions, -1, hidden]))
    return [y, h]


def _recurrent(
    op: str,
    x: Value,
    weights: list[Value],
    lengths: Value | None,
    states: list[Value],
    directions: int,
    hidden: int,
    **more: int,
) -> list[Value]:
    graph, rows = x.graph, hidden * (4 if op == "LSTM" else 3)
    shapes = [(rows, weights[0].size // (directions * rows)), (rows, hidden), (2 * rows,)]
    shapes += [(-1, hidden)] * len(states)
    w, r, bias, *states = (
        graph.reshape(graph.cast(operand, x.dtype), [directions, *shape])
        for operand, shape in zip([*weights, *states], shapes, strict=True)
    )
    attrs = {"hidden_size": hidden, "direction": "bidirectional" if directions > 1 else "forward"}
    return graph.multi(op, x, w, r, bias, lengths, *states, outputs=1 + len(states), **attrs | more)
