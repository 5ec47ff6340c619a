"""Gathering and scattering."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.emit.indexing import grids, scatter
from opulate.converter.importers.onnx.reductions import top_k
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, INT32, INT64


@reg_onnx_import("Gather")
def gather(node: OnnxNode, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return emit.gather(x, indices, axis)


@reg_onnx_import("GatherElements")
def gather_elements(node: OnnxNode, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.gather_elements(x, indices, axis)


def _coordinates(indices: Tensor, x: Tensor, skipped: int = 0) -> Tensor:
    """Rows of coordinates into `x`, none negative."""
    extents = emit.dims(x)[skipped : skipped + emit.fixed_extent(indices, -1)]
    return emit.from_front(emit.cast(indices, INT32), emit.vector(extents))


@reg_onnx_import("GatherND")
def gather_nd(node: OnnxNode, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows = _coordinates(indices, x, batch_dims)
    rows = emit.concat([*grids(emit.dims(rows)[:-1], range(batch_dims)), rows], -1)
    return emit.add("GatherNd", x, rows)


@reg_onnx_import("ScatterND")
def scatter_nd(
    node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return scatter(x, _coordinates(indices, x), updates, reduction)


@reg_onnx_import("ScatterElements", "Scatter")
def scatter_elements(
    node: OnnxNode,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    return indexing.scatter_elements(x, indices, updates, axis, reduction)


@reg_onnx_import("TensorScatter")
def tensor_scatter(
    node: OnnxNode,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, "linear", "circular")
    axis = emit.axis_of(cache, axis)
    columns = grids(emit.dims(update)[: axis + 1], range(axis + 1))
    if starts:
        columns[axis] = columns[axis] + emit.along(starts, 0, axis + 2)
    if mode == "circular":
        columns[axis] = columns[axis] % emit.dim(cache, axis)
    return scatter(cache, emit.concat(columns, -1), update)


@reg_onnx_import("OneHot")
def one_hot(
    node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    count = emit.cast(emit.scalar(depth), INT32)
    hot = emit.cast(indices, INT32)
    hot = emit.from_front(hot, count) if node.opset >= 11 else hot
    axis = emit.axis_of(hot, axis, 1)
    classes = emit.along(emit.arange(count), axis, hot.ndim + 1)
    off, on = (emit.gather(values, position, 0) for position in range(2))
    return emit.where(emit.equal(emit.unsqueeze(hot, [axis]), classes), on, off)


@reg_onnx_import("NonZero")
def non_zero(node: OnnxNode, x: Tensor) -> Tensor:
    if x.ndim == 0:
        raise ConversionError("a scalar has no coordinates")
    return emit.cast(emit.transpose(emit.add("Where", emit.cast(x, BOOL)), [1, 0]), INT64)


@reg_onnx_import("Compress")
def compress(node: OnnxNode, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = emit.squeeze(emit.add("Where", emit.with_rank(condition, 1)), [1])
    return emit.gather(emit.reshape(x, [-1]) if axis is None else x, kept, axis or 0)


@reg_onnx_import("NonMaxSuppression")
def non_max_suppression(
    node: OnnxNode,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    least_score = least_score or emit.const(np.finfo(np.float32).min)
    given = emit.saturated(limit or emit.const(0)), overlap or emit.const(0.0), least_score
    operands = [boxes, scores, *(emit.reshape(value, [1]) for value in given)]
    selected = emit.add("NonMaxSuppression", *operands, center_point_box=center_point_box)
    return emit.cast(selected, INT64)


@reg_onnx_import("Unique")
def unique(node: OnnxNode, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is not None and x.ndim != 1:
        raise ConversionError("only single elements can be told apart, not slices along an axis")
    flat = emit.reshape(x, [-1])
    values, groups = emit.add_multi("Unique", flat, outputs=2)
    count = emit.dim(values, 0)

    def totals(places: Tensor, terms: Tensor) -> Tensor:
        return scatter(emit.full([count], 0), emit.unsqueeze(places, [1]), terms, "add")

    positions = emit.arange(emit.dim(flat, 0))
    counts = totals(groups, positions * 0 + 1)
    # Groups are numbered as they first appear, and a stable sort keeps each one's first in front.
    by_group = top_k(node, groups, emit.dim(flat, 0), largest=0)[1]
    firsts = emit.gather(by_group, emit.cumsum(counts, 0, exclusive=True), 0)
    if sorted:
        values, order = top_k(node, values, count, largest=0)
        groups = emit.gather(totals(order, emit.arange(count)), groups, 0)
        firsts, counts = emit.gather(firsts, order, 0), emit.gather(counts, order, 0)
    return [values, *(emit.cast(y, INT64) for y in (firsts, groups, counts))]
