"""Operators that create tensors, change their shapes, and join, split, index or pad them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, INT32, DType


def _axis(axis: Tensor) -> int:
    return emit.one_int(axis, "the axis")


@RULES("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    return emit.reshape(x, emit.reshape(shape, [-1]) if not shape.shape else shape)


@RULES("Transpose")
def transpose(x: Tensor, perm: Tensor) -> Tensor:
    order = emit.ints(perm, "the order")
    return emit.transpose(x, [axis + len(order) * (axis < 0) for axis in order])


@RULES("Unpack")
def unpack(x: Tensor, *, num: int, axis: int = 0) -> list[Tensor]:
    emit.graph().spend(num)
    if x.shape[emit.axis_of(x, axis)] < 0:
        return [emit.gather(x, at, axis) for at in range(num)]
    return emit.add_multi("Unstack", x, outputs=num, axis=emit.axis_of(x, axis))


@RULES("ReverseV2")
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    for axis in emit.ints(axes, "the axes"):
        x = emit.flip(x, axis)
    return x


@RULES("Pad", "PadV2", "MirrorPad")
def pad(x: Tensor, widths: Tensor, fill: Tensor | None = None, *, mode: str = "CONSTANT") -> Tensor:
    flat = emit.scalars(widths)
    return emit.pad(x, list(zip(flat[::2], flat[1::2], strict=True)), fill or 0, mode)


@RULES("StridedSlice")
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, **masks: int) -> Tensor:
    bounds = (emit.cast(emit.saturated(bound), INT32) for bound in (begin, end, strides))
    masks = {key: bits for key, bits in masks.items() if key.endswith("_mask")}
    # TensorFlow shrinks to the index as given, where the primitive would heed begin_mask.
    masks["begin_mask"] = masks.get("begin_mask", 0) & ~masks.get("shrink_axis_mask", 0)
    return emit.add("StridedSlice", x, *bounds, **masks)


@RULES("MatrixBandPart")
def band(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """A negative count keeps the whole triangle."""
    for count, is_upper in (below, True), (above, False):
        if emit.one_int(count, "the number of diagonals") >= 0:
            x = indexing.triangle(x, -count if is_upper else count, is_upper)
    return x


@RULES("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def diagonal_matrix(diagonal: Tensor, *options: Tensor) -> Tensor:
    """The options are which diagonal, the rows, the columns, and what fills the rest."""
    size = emit.fixed_extent(diagonal, -1)
    offset, *extents, fill = options or map(emit.const, (0, -1, -1, np.zeros((), diagonal.dtype)))
    is_square = all(emit.one_int(n, "an extent") in (-1, size) for n in extents)
    emit.require(emit.is_all(offset, 0) and is_square, "only a square's main diagonal converts")
    return indexing.with_diagonal(fill, diagonal, size, size)


@RULES("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonal_of(x: Tensor, offset: Tensor | None = None, fill: Tensor | None = None) -> Tensor:
    emit.require(not offset or emit.is_all(offset, 0), "only the main diagonal converts")
    rows, columns = emit.dims(x)[-2:]
    places = emit.arange(emit.minimum(rows, columns)) * (columns + 1)
    return emit.gather(emit.flatten(x, -2, -1), places, -1)


@RULES("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return indexing.scatter(emit.full(shape, 0, updates.dtype), indices, updates, "add")


@RULES("SparseSegmentSum")
def sparse_segment_sum(x: Tensor, indices: Tensor, ids: Tensor) -> Tensor:
    return indexing.segment_sum(emit.gather(x, indices, 0), ids)


@RULES("Shape", "ShapeN")
def shapes(*inputs: Tensor, out_type: DType = INT32) -> list[Tensor]:
    return [emit.cast(emit.shape_of(x), out_type) for x in inputs]


def _primitive(op: str, outputs: int, *inputs: Tensor) -> Any:
    return emit.add_multi(op, *inputs, outputs=outputs)


RULES.add(
    {
        "Rank": lambda x: emit.const(x.ndim),
        "Size": lambda x, out_type=INT32: emit.cast(emit.product(emit.dims(x)), out_type),
        "ExpandDims": lambda x, axis: emit.unsqueeze(x, [_axis(axis)]),
        "Squeeze": lambda x, squeeze_dims=(): (
            emit.squeeze(x, squeeze_dims) if squeeze_dims else emit.add("Squeeze", x)
        ),
        "Concat": lambda axis, *parts: emit.concat(parts, _axis(axis)),
        "ConcatV2": lambda *inputs: emit.concat(inputs[:-1], _axis(inputs[-1])),
        "Pack": lambda *parts, axis=0: emit.stack(parts, axis),
        "Split": lambda axis, x, num_split: emit.split_evenly(x, _axis(axis), num_split),
        "SplitV": lambda x, sizes, axis: emit.split_with_rest(x, _axis(axis), emit.scalars(sizes)),
        "Slice": lambda x, begin, size: emit.add(
            "SliceFusion", x, begin, size, axes=range(emit.fixed_extent(begin, 0))
        ),
        "Tile": lambda x, multiples: emit.add("TileFusion", x, multiples, dims=range(x.ndim)),
        "Roll": lambda x, shifts, axes: indexing.rolled(
            x, emit.scalars(shifts), emit.ints(axes, "the axes")
        ),
        "Cumprod": lambda x, axis, exclusive=False, reverse=False: indexing.cumprod(
            x, _axis(axis), exclusive, reverse
        ),
        "BroadcastArgs": indexing.broadcast_shape,
        "BroadcastTo": emit.expand,
        "Fill": lambda shape, value: emit.full(shape, value),
        "ZerosLike": lambda x: emit.full(emit.shape_of(x), 0, x.dtype),
        "OnesLike": lambda x: emit.full(emit.shape_of(x), 1, x.dtype),
        "Range": partial(_primitive, "Range", 1),
        "LinSpace": emit.spaced,
        "Gather": lambda x, indices: emit.gather(x, indices, 0),
        "GatherV2": lambda x, indices, axis, batch_dims=0: indexing.gather_batched(
            x, indices, _axis(axis), batch_dims
        ),
        "ResourceGather": lambda x, indices, batch_dims=0: indexing.gather_batched(
            x, indices, batch_dims, batch_dims
        ),
        "GatherNd": partial(_primitive, "GatherNd", 1),
        "TensorScatterUpdate": partial(indexing.scatter, reduction="none"),
        "TensorScatterAdd": partial(indexing.scatter, reduction="add"),
        "TensorScatterMax": partial(indexing.scatter, reduction="max"),
        "TensorScatterMin": partial(indexing.scatter, reduction="min"),
        "TensorScatterSub": lambda x, rows, updates: indexing.scatter(x, rows, -updates, "add"),
        "SparseToDense": indexing.sparse_to_dense,
        "SegmentSum UnsortedSegmentSum": indexing.segment_sum,
        "OneHot": lambda indices, depth, on, off, axis=-1: emit.add(
            "OneHot", indices, depth, on, off, axis=axis
        ),
        "Where": lambda x: emit.cast(emit.add("Where", emit.cast(x, BOOL)), "int64"),
        "Unique": partial(_primitive, "Unique", 2),
        "InvertPermutation": partial(_primitive, "InvertPermutation", 1),
        "RaggedRange": partial(_primitive, "RaggedRange", 2),
        "SparseReshape": partial(_primitive, "SparseReshape", 2),
        "SparseFillEmptyRows": partial(_primitive, "SparseFillEmptyRows", 4),
        "ReverseSequence": lambda x, lengths, seq_dim, batch_dim=0: emit.add(
            "ReverseSequence", x, lengths, seq_dim=seq_dim, batch_dim=batch_dim
        ),
    }
)
