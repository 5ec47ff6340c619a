"""Nodes that do nothing, or that undo each other."""

from __future__ import annotations

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import (
    broadcast_inputs,
    integers,
    is_a,
    is_quantized,
    is_unfused,
    keeps_scale,
    scale_of,
)
from opulate.graph import Node, Tensor
from opulate.kernels.operators.binary import BinaryParameter
from opulate.kernels.operators.join import BroadcastToParameter, ConcatParameter, TileParameter
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.kernels.operators.reshape import SqueezeParameter, UnsqueezeParameter
from opulate.kernels.operators.slicing import SliceParameter
from opulate.kernels.operators.unary import CastParameter
from opulate.schema.dtypes import BOOL, FLOAT32, OBJECT, UNRANKED, computed_as


def drop_identity(editor: Editor, node: Node) -> Replacement:
    """Casts to the same type, reshapes to the same shape, adding 0, multiplying by 1.

    So too a Where that always chooses the same.
    """
    if not node.inputs or len(node.outputs) != 1 or not keeps_scale(node):
        return None
    x, y = node.inputs[0], node.outputs[0]
    if node.op == "Where" and node.inputs[2:] and x.is_constant:
        chosen = emit.where(*node.inputs)
        return chosen if chosen in node.inputs[1:] else None
    if OBJECT in (x.dtype, y.dtype) or computed_as(x.dtype) != computed_as(y.dtype):
        return None
    if is_a(node, BinaryParameter):
        return _other_than_neutral(node)
    match node.params:
        case CastParameter():
            return x if x.dtype == y.dtype and x not in editor.inference.guessed else None
        case ConcatParameter():
            return x if len(node.inputs) == 1 else None
        case PadParameter() | BroadcastToParameter() | TileParameter() | SliceParameter():
            return x if emit.has_same_shape(x, y) else None
    return x if node.params.only_reshapes and emit.has_same_shape(x, y) else None


def _other_than_neutral(node: Node[BinaryParameter]) -> Tensor | None:
    if node.params.neutral is None or not is_unfused(node) or is_quantized(node):
        return None
    y = node.outputs[0]
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + node.params.is_commutative]:
        keeps_rank = not other.shape or (x.shape != UNRANKED and len(other.shape) <= len(x.shape))
        keeps_shape = keeps_rank if emit.is_single(other) else emit.has_same_shape(x, y)
        if keeps_shape and not other.quant and emit.is_all(other, node.params.neutral):
            return x
    return None


def drop_round_trip(editor: Editor, node: Node) -> Replacement:
    """A cast to a type that holds every value, and back."""
    is_cast = isinstance(node.params, CastParameter | QuantDTypeCastParameter)
    first = editor.producer(node.inputs[0], node.op) if is_cast else None
    if first is None:
        return None
    x, between, y = first.inputs[0], first.outputs[0], node.outputs[0]
    if is_a(node, CastParameter):
        is_lossless = x.dtype == BOOL or (x.dtype.itemsize == 1 and between.dtype == FLOAT32)
    else:
        is_lossless = x.dtype.itemsize == 1
    return x if is_lossless and (x.dtype, scale_of(x)) == (y.dtype, scale_of(y)) else None


def merge_reshapes(editor: Editor, node: Node) -> Replacement:
    """Two reshapes in a row become one, or none."""
    first = editor.producer(node.inputs[0]) if node.params.only_reshapes else None
    if first is None or not first.params.only_reshapes:
        return None
    if not (keeps_scale(first) and keeps_scale(node)):
        return None
    x, y = first.inputs[0], node.outputs[0]
    if emit.has_same_shape(x, y):
        return x
    if y.shape == UNRANKED or 0 in y.shape or y.shape.count(-1) > 1 or not y.shape:
        return None
    return emit.reshape(x, y.shape)


def scatter_as_concat(editor: Editor, node: Node) -> Replacement:
    """Updates that fill a run along one axis, in order, are a piece to put between two others."""
    if node.op != "ScatterNdUpdate" or is_quantized(node) or (rows := node.inputs[1].data) is None:
        return None
    x, _, updates = node.inputs
    if not rows.size or not is_static(x.shape) or rows.ndim < 2:
        return None
    rows = rows.reshape(-1, rows.shape[-1])
    first, counts = rows.min(0), np.ptp(rows, 0) + 1
    if (
        counts.prod() != len(rows)
        or first.min() < 0
        or (first + counts > x.shape[: len(first)]).any()
    ):
        return None
    axis, *others = np.flatnonzero(counts != x.shape[: len(counts)]).tolist() or [0]
    if others or not np.array_equal(rows - first, np.argwhere(np.ones(counts))):
        return None
    start, stop = int(first[axis]), int(first[axis] + counts[axis])
    piece = emit.reshape(updates, [*counts.tolist(), *x.shape[len(counts) :]])
    before = [emit.cut(x, axis, 0, start)] if start else []
    after = [emit.cut(x, axis, stop, None)] if stop < x.shape[axis] else []
    return emit.concat([*before, piece, *after], axis)


def unit_axes(node: Node[SqueezeParameter | UnsqueezeParameter]) -> list[int] | None:
    """The axes that a Squeeze drops or an Unsqueeze adds, counted in the tensor that has them."""
    larger = node.inputs[0] if is_a(node, SqueezeParameter) else node.outputs[0]
    axes = integers(node, 1) if len(node.inputs) > 1 else list(node.params.axis)
    if not axes or larger.shape == UNRANKED:
        return None
    return sorted(axis % len(larger.shape) for axis in axes)


def sink_squeeze(editor: Editor, node: Node) -> Replacement:
    """Move element-wise work above a Squeeze, next to the 1-D convolution that can absorb it."""
    data = broadcast_inputs(node)
    squeezes = {t: editor.producer(t, SqueezeParameter) for t in data if not t.is_constant}
    found = [unit_axes(s) if s and keeps_scale(s) else None for s in squeezes.values()]
    if not found or not (axes := found[0]) or found.count(axes) < len(found):
        return None
    y = node.outputs[0]
    if not all(emit.has_same_rank(t, y) for t in squeezes) or any(len(t.quant) > 1 for t in data):
        return None

    def widened(tensor: Tensor) -> Tensor:
        if squeeze := squeezes.get(tensor):
            return squeeze.inputs[0]
        if emit.is_single(tensor):
            return tensor
        return emit.unsqueeze(emit.raised_to(tensor, len(y.shape)), axes)

    (result,) = editor.redo(node, [*map(widened, data), *node.inputs[len(data) :]])
    return emit.squeeze(result, axes)
