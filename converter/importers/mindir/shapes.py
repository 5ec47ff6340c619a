"""Operators that create tensors, change their shapes, and join, split, slice or pad them."""

from __future__ import annotations

from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.emit import images, indexing
from opulate.converter.emit.padding import padded
from opulate.converter.emit.windows import on_image
from opulate.converter.importers.mindir.operands import (
    RULES,
    bounds,
    extents,
    integer,
    integers,
    promoted,
    tensor,
    typed,
)
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "circular": "wrap"}


@RULES("Reshape", "ReshapeView", "View")
def reshape(x: Tensor, shape: Any) -> Tensor:
    return emit.reshape(x, bounds(shape))


@RULES("FlattenExt")
def flatten(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    return emit.flatten(x, start_dim, end_dim) if x.shape else emit.reshape(x, [1])


@RULES("Squeeze")
def squeeze(x: Tensor, axis: Any = ()) -> Tensor:
    if axes := integers(axis, "the axes"):
        return emit.squeeze(x, [a for a in axes if x.shape[emit.axis_of(x, a)] in (1, -1)])
    return emit.add("Squeeze", x)


@RULES("Transpose", "TransposeView")
def transpose(x: Tensor, perm: Any) -> Tensor:
    return emit.transpose(x, [emit.axis_of(x, axis) for axis in integers(perm, "the order")])


@RULES("TransposeExtView", "TransposeExt")
def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return emit.transpose(x, order)


@RULES("Concat", "SequenceConcat")
def concat(*inputs: Any, axis: int = 0) -> Tensor:
    """The parts come as one tuple, or in some releases one by one."""
    if isinstance(inputs[0], tuple):
        inputs, axis = inputs[0], inputs[1] if len(inputs) > 1 else axis
    return emit.concat(promoted(*inputs), axis)


@RULES("Stack", "StackExt", "Pack")
def stack(parts: tuple[Any, ...], axis: int = 0) -> Tensor:
    return emit.stack(promoted(*parts), axis)


@RULES("Unstack", "UnstackExt", "UnstackExtView", "Unpack")
def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    emit.graph().spend(count := emit.fixed_extent(x, axis))
    return tuple(emit.add_multi("Unstack", x, outputs=count, axis=emit.axis_of(x, axis)))


@RULES("Split")
def split(x: Tensor, axis: int = 0, output_num: int = 1) -> tuple[Tensor, ...]:
    return tuple(emit.split_evenly(x, axis, output_num))


@RULES("SplitTensor", "SplitTensorView")
def split_by(x: Tensor, size: int, dim: int) -> tuple[Tensor, ...]:
    extent = emit.fixed_extent(x, dim)
    emit.graph().spend(extent // size)
    return tuple(emit.split(x, dim, [min(size, extent - at) for at in range(0, extent, size)]))


@RULES("StridedSlice")
def strided_slice(
    x: Tensor,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    masks = {"begin_mask": begin_mask, "end_mask": end_mask, "ellipsis_mask": ellipsis_mask}
    masks |= {"new_axis_mask": new_axis_mask, "shrink_axis_mask": shrink_axis_mask}
    return emit.add("StridedSlice", x, *map(bounds, (begin, end, strides)), **masks)


@RULES("Narrow", "NarrowView")
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    first = emit.from_front(tensor(start), emit.dim(x, dim))
    return emit.cut(x, dim, first, first + length)


@RULES("Tile", "Repeat")
def tile(x: Tensor, multiples: Any) -> Tensor:
    counts = extents(multiples)
    x = emit.raised_to(x, len(counts))
    counts = [*[emit.const(1)] * (x.ndim - len(counts)), *counts]
    return emit.add("TileFusion", x, bounds(tuple(counts)), dims=range(x.ndim))


@RULES("RepeatElements", "RepeatInterleaveInt")
def repeat_each(x: Tensor, rep: Any, axis: int | None = 0, output_size: Any = None) -> Tensor:
    x, axis = (emit.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return emit.gather(x, emit.arange(emit.dim(x, axis) * rep) / rep, axis)


@RULES("Roll")
def roll(x: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if not (axes := integers(axis, "the axes")):
        return emit.reshape_like(roll(emit.reshape(x, [-1]), shift, 0), x)
    return indexing.rolled(x, extents(shift), axes)


@RULES("ReverseV2")
def reverse(x: Tensor, axis: Any) -> Tensor:
    for at in integers(axis, "the axes"):
        x = emit.flip(x, at)
    return x


@RULES("Pad")
def pad(x: Tensor, paddings: Any) -> Tensor:
    return emit.pad(x, paddings)


@RULES("PadV3")
def pad_last_first(
    x: Tensor,
    paddings: Any,
    value: Any = None,
    *,
    mode: str = "constant",
    paddings_contiguous: bool = True,
) -> Tensor:
    emit.one_of("mode", mode, *_PAD_MODES)
    flat = extents(paddings)
    half = len(flat) // 2
    sides = (flat[::2], flat[1::2]) if paddings_contiguous else (flat[:half], flat[half:])
    widths = [(emit.const(0), emit.const(0))] * (x.ndim - half) + [*zip(*sides, strict=True)][::-1]
    fill = emit.cast(tensor(0 if value is None else value), x.dtype)
    return padded(x, widths, _PAD_MODES[mode], fill)


@RULES("SpaceToBatch", "SpaceToBatchND")
def space_to_batch(
    x: Tensor, *, paddings: Any, block_shape: Any = None, block_size: int = 1
) -> Any:
    return _by_blocks(x, block_shape or block_size, paddings, to_batch=True)


@RULES("BatchToSpace", "BatchToSpaceND", "BatchToSpaceNDV2")
def batch_to_space(
    x: Tensor, block_shape: Any = None, crops: Any = (), *, block_size: int = 1
) -> Any:
    return _by_blocks(x, block_shape or block_size, crops, to_batch=False)


def _by_blocks(x: Tensor, block: Any, edges: Any, *, to_batch: bool) -> Tensor:
    """The blocks are in the last axes."""
    edges = tensor(edges)
    block = tensor((block,) * edges.shape[0] if isinstance(block, int) else block)
    emit.require(x.ndim == edges.shape[0] + 2, "the blocks must span all but the first two axes")
    y = images.batch_and_space(emit.move_axis(x, 1, -1), block, edges, to_batch=to_batch)
    return emit.move_axis(y, -1, 1)


@RULES("PixelShuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = emit.dims(x)
    cells = emit.reshape(x, [batch, channels / factor**2, factor, factor, height, width])
    y = emit.transpose(cells, [0, 1, 4, 2, 5, 3])
    return emit.reshape(y, [0, 0, height * factor, width * factor])


def _filled(shape: Any, value: Any, to: Any = None) -> Tensor:
    return emit.full(bounds(shape), typed(emit.scalar(tensor(value)), to))


def _like(x: Tensor, value: Any, to: Any = None) -> Tensor:
    return _filled(emit.shape_of(x), value, x.dtype if to is None else to)


@RULES("Range", "Arange")
def count_up(start: Any, stop: Any, step: Any, last: Any = None, *, op: str) -> Tensor:
    y = emit.add("Range", *map(emit.scalar, promoted(start, stop, step)))
    return typed(y, last) if op == "Arange" else y


@RULES("Eye")
def eye(rows: Any, columns: Any, to: Any) -> Tensor:
    return typed(emit.equal(emit.unsqueeze(emit.arange(rows), [1]), emit.arange(columns)), to)


@RULES("Meshgrid")
def meshgrid(vectors: tuple[Tensor, ...], indexing: Any = "xy") -> tuple[Tensor, ...]:
    axes = list(range(len(vectors)))
    if indexing in (1, "xy"):
        axes[:2] = axes[:2][::-1]
    shape = [emit.dim(vectors[axis], 0) for axis in axes]
    pairs = zip(vectors, axes, strict=True)
    return tuple(emit.expand(emit.along(x, axis, len(axes)), shape) for x, axis in pairs)


def _depth(op: str, x: Tensor, *, block_size: int) -> Tensor:
    return on_image(op, x, block_size=block_size, format="NHWC")


RULES.add(
    {
        "Flatten": lambda x: emit.reshape(x, [0, -1]),
        "ExpandDims ExpandDimsView": lambda x, axis: emit.unsqueeze(x, [integer(axis, "the axis")]),
        "ViewAs": emit.reshape_like,
        "TExt": lambda x: emit.transpose(x, range(x.ndim)[::-1]),
        "BroadcastTo BroadcastToView DynamicBroadcastTo": lambda x, shape: emit.expand(
            x, emit.absolute(bounds(shape))
        ),
        "ExpandAs": lambda x, like: emit.expand(x, emit.shape_of(like)),
        "SplitWithSize SplitWithSizeView": lambda x, sizes, dim: tuple(emit.split(x, dim, sizes)),
        "SplitV": lambda x, size_splits, split_dim: tuple(
            emit.split_with_rest(x, split_dim, extents(size_splits))
        ),
        "Chunk ChunkView": lambda x, count, dim: split_by(
            x, -(-emit.fixed_extent(x, dim) // count), dim
        ),
        "Slice": lambda x, begin, size: emit.add(
            "SliceFusion", x, bounds(begin), bounds(size), axes=range(x.ndim)
        ),
        "SliceExt SliceExtView": emit.cut,
        "MirrorPad": lambda x, paddings, mode: emit.add(
            "PadFusion", x, paddings, padding_mode=mode
        ),
        "ConstantPadND": lambda x, padding, value: pad_last_first(x, padding, value),
        "ReflectionPad1D ReflectionPad2D ReflectionPad3D": lambda x, padding: pad_last_first(
            x, padding, mode="reflect"
        ),
        "ReplicationPad1D ReplicationPad2D ReplicationPad3D": lambda x, padding: pad_last_first(
            x, padding, mode="edge"
        ),
        "DepthToSpace": partial(_depth, "DepthToSpace"),
        "SpaceToDepth": partial(_depth, "SpaceToDepth"),
        "Fill": lambda to, shape, value: _filled(shape, value, to),
        "FillV2 FillScalar FillTensor": _filled,
        "Zeros": lambda shape, to=None: _filled(shape, 0, FLOAT32 if to is None else to),
        "Ones": lambda shape, to=None: _filled(shape, 1, FLOAT32 if to is None else to),
        "ZerosLike ZerosLikeExt": lambda x, to=None: _like(x, 0, to),
        "OnesLike OnesLikeExt": lambda x, to=None: _like(x, 1, to),
        "FullLike": _like,
        "LinSpace LinSpaceExt": lambda start, stop, count, to=None: typed(
            emit.spaced(emit.real(tensor(start)), emit.real(tensor(stop)), tensor(count)), to
        ),
    }
)
