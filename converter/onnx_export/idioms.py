"""Small formulas that several exporters share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter.onnx_export.graph import Extent, OnnxGraph, Value
from opulate.kernels.common.checks import FusedActivation
from opulate.kernels.common.elementwise import common_type
from opulate.kernels.common.fused import activation_bounds
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, INT64, DType

END = 2**63 - 1
"""Past the end of any axis."""

_SUMS = ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_LONGEST_SUM = 4096
"""onnxruntime keeps one running float32 total, which is off by 1e-3 after 512 by 512 terms."""


def wide(dtype: DType) -> DType:
    """The type to compute in: runtimes have few kernels for bool, narrow or unsigned integers."""
    return dtype if dtype.kind not in "biu" else INT32 if np.can_cast(dtype, INT32) else INT64


def widened(x: Value) -> Value:
    return x.graph.cast(x, wide(x.dtype))


def joint_type(*operands: Value) -> DType:
    return common_type(np.empty(0, x.dtype) for x in operands)


def alike(*operands: Value) -> list[Value]:
    dtype = joint_type(*operands)
    return [x.graph.cast(x, dtype) for x in operands]


def where(condition: Value, a: Value, b: Value) -> Value:
    graph, (a, b) = condition.graph, alike(a, b)
    chosen = graph.op("Where", graph.cast(condition, BOOL), widened(a), widened(b))
    return graph.cast(chosen, a.dtype)


def clip(x: Value, low: float, high: float) -> Value:
    graph = x.graph
    if x.dtype.kind != "f":
        bounds = np.iinfo(x.dtype.name)
        low, high = (int(min(max(bound, bounds.min), bounds.max)) for bound in (low, high))
    elif (low, high) == (0, math.inf):
        return graph.op("Relu", x)
    return graph.cast(graph.op("Clip", widened(x), low, high), x.dtype)


def activated(y: Value, activation: FusedActivation) -> Value:
    return y if activation == "NO_ACTIVATION" else clip(y, *activation_bounds(activation))


def biased(y: Value, bias: Value | None) -> Value:
    """With `bias` added along the last axis."""
    return y if bias is None else y + y.graph.reshape(y.graph.cast(bias, y.dtype), [-1])


def round_away(x: Value) -> Value:
    """To the nearest whole number, and halves away from zero."""
    graph = x.graph
    return graph.op("Floor", graph.op("Abs", x) + 0.5) * graph.op("Sign", x)


def reduce(op: str, x: Value, axes: Iterable[int], *, keep: bool) -> Value:
    """One of ONNX's reductions. With no axes there is nothing to reduce."""
    graph, (source, order) = x.graph, x.graph.untransposed(x)
    reduced = sorted(order[axis] for axis in axes)
    if not reduced:
        return reduce(op, graph.op("Unsqueeze", x, [0]), [0], keep=False)
    if op in _SUMS and source.dtype == FLOAT32:
        extents = {axis: source.shape[axis] for axis in reduced if source.shape[axis] != 1}
        while len(extents) > 1 and _may_be_long(list(extents.values())):
            source = graph.op(op, source, [extents.popitem()[0]], keepdims=1)
            op = "ReduceSum" if op == "ReduceSumSquare" else op
    y = graph.op(op, source, reduced, keepdims=int(keep))
    kept = [axis for axis in order if keep or axis not in reduced]
    return graph.transpose(y, [sorted(kept).index(axis) for axis in kept])


def _may_be_long(extents: Sequence[int]) -> bool:
    return not is_static(extents) or math.prod(extents) > _LONGEST_SUM


def sliced(x: Value, spans: Mapping[int, slice]) -> Value:
    """`x` with Python's slice along each of some axes. Bounds and steps may be computed."""
    graph, (source, order) = x.graph, x.graph.untransposed(x)
    entries = []
    for axis, span in spans.items():
        start, stop, step = _bounds(x, axis, span)
        reaches_end = stop == END or (isinstance(stop, int) and stop >= x.shape[axis] >= 0)
        if (start, step) != (0, 1) or not reaches_end:
            entries.append((start, stop, step, order[axis]))
    if not entries:
        return x
    starts, ends, steps, axes = map(list, zip(*entries, strict=True))
    y = graph.op("Slice", source, starts, ends, axes, steps)
    y.dims = tuple(n if i in axes else source.shape[i] for i, n in enumerate(y.shape))
    return graph.transpose(y, order)


def _bounds(x: Value, axis: int, span: slice) -> tuple[Extent, Extent, Extent]:
    step = 1 if span.step is None else span.step
    is_backward = step < 0
    start = select(is_backward, -1, 0) if span.start is None else span.start
    stop = select(is_backward, -END, END) if span.stop is None else span.stop
    if is_backward is not False and (span.start, span.stop) != (None, None):
        # Backwards, ONNX takes a start before the first element for the first, and onnxruntime
        # takes the largest stop for the front. In Python both leave nothing.
        extent = x.graph.extent(x, axis)
        stop = select(is_backward, select(start < -extent, extent, least(stop, extent)), stop)
    return start, stop, step


def padded(
    x: Value, widths: Sequence[tuple[Extent, Extent]], value: Any = 0, **attrs: Any
) -> Value:
    """`widths` holds before and after, for each axis."""
    graph, (source, order) = x.graph, x.graph.untransposed(x)
    by_axis = [widths[order.index(axis)] for axis in range(x.ndim)]
    if all(pair == (0, 0) for pair in by_axis):
        return x
    pads = [pair[side] for side in (0, 1) for pair in by_axis]
    y = graph.op("Pad", source, pads, value, **attrs)
    y.dims = tuple(
        old if pair == (0, 0) else new
        for old, new, pair in zip(source.shape, y.shape, by_axis, strict=True)
    )
    return graph.transpose(y, order)


def gathered(x: Value, indices: Value, axis: int) -> Value:
    graph, indices = x.graph, as_indices(indices)
    if indices.dims is None or indices.ndim != 1:
        return graph.op("Gather", x, indices, axis=axis)
    source, order = graph.untransposed(x)
    return graph.transpose(graph.op("Gather", source, indices, axis=order[axis]), order)


def as_indices(x: Value) -> Value:
    return x if x.dtype == INT32 else x.graph.cast(x, INT64)


def count_up(graph: OnnxGraph, count: Extent) -> Value:
    """0, 1, 2 and so on, as int64."""
    if isinstance(count, int) and count <= 1 << 16:
        return graph.constant(np.arange(count, dtype=INT64))
    return graph.op("Range", 0, graph.scalar(count), 1)


def filled(value: Value, shape: Sequence[Extent]) -> Value:
    return value.graph.op("Expand", value, list(shape))


def select(condition: bool | Value, a: Extent, b: Extent) -> Extent:
    if isinstance(condition, bool):
        return a if condition else b
    graph = condition.graph
    return graph.op("Where", condition, graph.scalar(a), graph.scalar(b))


def least(a: Extent, b: Extent) -> Extent:
    return select(a < b, a, b)


def most(a: Extent, b: Extent) -> Extent:
    return select(a < b, b, a)


def product(extents: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for extent in extents:
        result = result * extent
    return result
