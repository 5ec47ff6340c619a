"""Device rules for reshapes, Transpose, Tile, BroadcastTo, Concat, Split and Pad."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import (
    counted_forwards,
    is_computed,
    rank,
    rank_above,
    real_operand,
)
from opulate.converter.device.rules import PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers
from opulate.graph import Node
from opulate.kernels.operators.join import BroadcastToParameter, SplitParameter, TileParameter
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.operators.reshape import FlattenParameter, SqueezeParameter, UnsqueezeParameter
from opulate.kernels.operators.slicing import ReverseParameter
from opulate.schema.dtypes import UNRANKED

loud("ExpandDims Squeeze", "needs the axes as a constant", lambda n: is_computed(n, 1))


@loud("Reshape", "hangs on an empty shape", lambda n: n.inputs[1].shape == (0,))
def reshape_to_scalar(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    return emit.scalar(x)


@silent(
    "Reshape",
    "leaves a scalar as it is if the shape is computed",
    lambda n: rank(n) == 0 and is_computed(n, 1),
)
def reshape_scalar(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [emit.unsqueeze(node.inputs[0], [0]), node.inputs[1]])


def _may_reshape_one_element(context: Context, node: Node) -> bool:
    """Whether the runtime may know that the input has one element before it has the shape."""
    x, y = node.inputs[0], node.outputs[0]
    source = context.producer(x, "BroadcastTo")
    # Without control flow, it infers an open shape only as the node runs.
    is_early = context.reruns.has_control_flow or context.loading.knows_shape(x)
    is_early = is_early and not (source and is_computed(source, 1))
    return is_early and is_computed(node, 1) and bool(x.shape) and max(x.shape + y.shape) <= 1


@silent(
    "Reshape",
    "makes a scalar of one element if the shape is computed",
    given=_may_reshape_one_element,
    seen_on=PHONE,
    severity="risk",
)
def reshape_in_the_run(editor: Editor, node: Node) -> Replacement:
    """A computed shape for the input, too, puts off the question until the run."""
    x, target = node.inputs
    if is_static(x.shape):
        return editor.redo(node, [x, [1] * emit.fixed_extent(target, 0)])
    late = emit.add("BroadcastTo", real_operand(editor, node, 0), emit.shape_of(x))
    return emit.add("Reshape", late, target)


def _follows_square_transpose(context: Context, node: Node) -> bool:
    x = node.inputs[0]
    source = context.producer(x, "Transpose")
    if source is None or len(context.readers(x)) > 1 or not context.is_computed(source.inputs[0]):
        return False
    return is_static(x.shape) and x.shape == source.inputs[0].shape


@silent(
    "Reshape",
    "drops the Transpose before it, because that keeps the shape",
    given=_follows_square_transpose,
)
def keep_transpose(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    return editor.redo(node, [emit.unsqueeze(x, [len(x.shape)]), node.inputs[1]])


def _flattens_at_an_end(node: Node[FlattenParameter]) -> bool:
    count, axis = rank(node), node.params.axis
    return axis < 0 or (count is not None and axis >= count)


@loud("Flatten", "refuses an axis that is negative or past the last", _flattens_at_an_end)
def flatten(editor: Editor, node: Node[FlattenParameter]) -> Replacement:
    x, axis = node.inputs[0], node.params.axis
    if x.shape == UNRANKED:
        return None
    if axis >= len(x.shape):
        return emit.reshape(x, (-1, 1))
    return editor.redo(node, axis=axis + len(x.shape))


def _has_unordered_axes(node: Node[SqueezeParameter | UnsqueezeParameter]) -> bool:
    axes = list(node.params.axis)
    if node.op == "Unsqueeze":
        axes = counted_forwards(node, axes, len(axes)) or axes
    return len(axes) > 1 and (axes != sorted(axes) or axes[0] < 0)


@silent("Unsqueeze Squeeze", "needs several axes in rising order", _has_unordered_axes)
def order_axes(editor: Editor, node: Node[SqueezeParameter | UnsqueezeParameter]) -> Replacement:
    axes = counted_forwards(
        node, node.params.axis, len(node.params.axis) if node.op == "Unsqueeze" else 0
    )
    return editor.redo(node, axis=sorted(axes)) if axes else None


@loud("Transpose", "refuses negative axes", lambda n: min(integers(n, 1) or [0]) < 0)
def transpose_axes(editor: Editor, node: Node) -> Replacement:
    perm = integers(node, 1) or []
    return editor.redo(node, [node.inputs[0], [axis % len(perm) for axis in perm]])


@loud("Transpose", "hangs on an empty `perm`", lambda n: integers(n, 1) == [] and rank(n))
def reverse_axes(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [node.inputs[0], list(range(len(node.inputs[0].shape)))[::-1]])


@loud("Transpose TileFusion PadFusion SliceFusion", "fails on a scalar", lambda n: rank(n) == 0)
def keep_scalar(editor: Editor, node: Node) -> Replacement:
    return None if node.outputs[0].shape else node.inputs[0]


@silent("Transpose", "is wrong for a rank above 6", lambda n: rank_above(n, 6))
def transpose_by_steps(editor: Editor, node: Node) -> Replacement:
    """Bring one axis after the other to its place, each time in rank 4."""
    x, perm = node.inputs[0], integers(node, 1)
    if not perm or x.shape.count(-1) > 1 or 0 in x.shape:
        return None
    order, y = list(range(len(perm))), x
    for place, axis in enumerate(perm):
        if (at := order.index(axis)) != place:
            extents = [x.shape[a] for a in order]
            parts = extents[:place], extents[place:at], extents[at : at + 1], extents[at + 1 :]
            shape = tuple(max(math.prod(part), -1) for part in parts)
            y = emit.transpose(emit.reshape(y, shape), [0, 2, 1, 3])
            order.insert(place, order.pop(at))
    return emit.reshape(y, tuple(x.shape[axis] for axis in perm))


def _tiles_some_axes(node: Node[TileParameter]) -> bool:
    dims, count = list(node.params.dims), rank(node)
    return bool(dims) and count is not None and dims != list(range(count))


@loud("TileFusion", "crashes unless `dims` lists every axis in order", _tiles_some_axes)
def tile_every_axis(editor: Editor, node: Node[TileParameter]) -> Replacement:
    if (multiples := integers(node, 1)) is None or not rank(node):
        return None
    full = np.ones(len(node.inputs[0].shape), np.int32)
    full[list(node.params.dims)] = multiples
    return editor.redo(node, [node.inputs[0], full], dims=None)


def _target_shape(node: Node[BroadcastToParameter]) -> list[int]:
    return list((integers(node, 1) if len(node.inputs) > 1 else node.params.shape) or ())


@silent("BroadcastTo", "misreads -1 in the shape", lambda n: -1 in _target_shape(n))
def broadcast_with_ones(editor: Editor, node: Node[BroadcastToParameter]) -> Replacement:
    return editor.redo(node, [node.inputs[0], np.abs(_target_shape(node))], shape=None)


@loud("ReverseV2", "refuses a rank above 4", lambda n: rank_above(n, 4))
@silent("ReverseV2", "writes out of bounds unless its threads divide the size", severity="risk")
def reverse_by_gathering(editor: Editor, node: Node[ReverseParameter]) -> Replacement:
    y = node.inputs[0]
    for axis in node.params.axis:
        extent = emit.dim(y, axis)
        y = emit.gather(y, extent - 1 - emit.arange(extent), axis)
    return y


silent("ReverseSequence", "is wrong for a rank above 5", lambda n: rank_above(n, 5))


@loud("Concat", "hangs on an empty constant", lambda n: any(0 in t.shape for t in n.inputs))
def join_the_rest(editor: Editor, node: Node) -> Replacement:
    rest = [tensor for tensor in node.inputs if 0 not in tensor.shape]
    return editor.redo(node, rest) if rest else None


@loud(
    "Unstack",
    "refuses an axis other than 0 unless it knows the rank at load",
    lambda n: n.params.axis != 0,
    given=lambda context, n: not context.loading.knows_rank(n.inputs[0]),
)
def unstack_by_gathering(editor: Editor, node: Node[Any]) -> Replacement:
    return [emit.gather(node.inputs[0], i, node.params.axis) for i in range(len(node.outputs))]


@loud("Split", "takes -1 only as the last size", lambda n: -1 in n.params.size_splits[:-1])
def split_by_slices(editor: Editor, node: Node[SplitParameter]) -> Replacement:
    sizes, axes = node.params.size_splits, counted_forwards(node, [node.params.axis])
    rest = sizes.index(-1)
    starts = [sum(sizes[:i]) if i <= rest else -sum(sizes[i:]) for i in range(len(sizes))]
    bounds = zip(starts, [*starts[1:], emit.END], strict=True)
    return [emit.cut(node.inputs[0], axes[0], *pair) for pair in bounds] if axes else None


def _mirrors_too_far(node: Node[PadParameter]) -> bool:
    x, amounts, mode = node.inputs[0], integers(node, 1), node.params.padding_mode
    if mode == "CONSTANT" or not amounts or not is_static(x.shape):
        return False
    return any(n > x.shape[i // 2] - (mode == "REFLECT") for i, n in enumerate(amounts))


@silent("PadFusion", "cannot mirror more than the tensor holds", _mirrors_too_far)
def pad_by_gathering(editor: Editor, node: Node[PadParameter]) -> Replacement:
    y, mode = node.inputs[0], node.params.padding_mode.lower()
    for axis, pair in enumerate(np.reshape(integers(node, 1) or [], (-1, 2))):
        if pair.any():
            indices = np.pad(np.arange(y.shape[axis]), pair, mode)  # type: ignore[call-overload]
            y = emit.add("Gather", y, indices, [axis])
    return y
