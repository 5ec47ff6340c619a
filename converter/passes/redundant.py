"""Nodes that do nothing, or that undo each other."""

from __future__ import annotations

import numpy as np

from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import (
    RESHAPES,
    attr,
    data_operands,
    integers,
    is_quantized,
    is_unfused,
    only_moves_data,
    scale_of,
)
from opulate.converter.shapes import UNRANKED, have_same_rank, is_single, is_static, with_unit_axes
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import OBJECT, computed_as

_NEUTRAL = {"AddFusion": 0, "SubFusion": 0, "MulFusion": 1, "DivFusion": 1}
_IDENTITY_IF_SHAPE_STAYS = (*RESHAPES, "BroadcastTo", "TileFusion", "SliceFusion")


def drop_identity(editor: Editor, node: Node) -> Replacement:
    """Casts to the same type, reshapes to the same shape, adding 0, multiplying by 1."""
    if not node.inputs or len(node.outputs) != 1 or not only_moves_data(node):
        return None
    x, y = node.inputs[0], node.outputs[0]
    if OBJECT in (x.dtype, y.dtype) or computed_as(x.dtype) != computed_as(y.dtype):
        return None
    if node.op in _NEUTRAL:
        return _other_than_neutral(node)
    is_identity = (
        (node.op == "Cast" and x.dtype == y.dtype)
        or (node.op == "Concat" and len(node.inputs) == 1)
        or (node.op == "PadFusion" and set(integers(node, 1) or [1]) == {0})
        or (node.op in _IDENTITY_IF_SHAPE_STAYS and is_static(x.shape) and x.shape == y.shape)
    )
    return x if is_identity else None


def _other_than_neutral(node: Node) -> Tensor | None:
    if not is_unfused(node) or is_quantized(node):
        return None
    is_commutative = node.op in ("AddFusion", "MulFusion")
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + is_commutative]:
        keeps_rank = not other.shape or (x.shape != UNRANKED and len(other.shape) <= len(x.shape))
        is_number = other.is_constant and not other.quant and is_single(other)
        if is_number and keeps_rank and other.data == _NEUTRAL[node.op]:
            return x
    return None


def drop_round_trip(editor: Editor, node: Node) -> Replacement:
    """A cast to a type that holds every value, and back."""
    is_cast = node.op in ("Cast", "QuantDTypeCast")
    first = editor.producer(node.inputs[0], node.op) if is_cast else None
    if first is None:
        return None
    x, between, y = first.inputs[0], first.outputs[0], node.outputs[0]
    is_wider = x.dtype.itemsize == 1 and between.dtype == np.float32
    is_lossless = is_wider or (x.dtype == bool and node.op == "Cast")
    return x if is_lossless and (x.dtype, scale_of(x)) == (y.dtype, scale_of(y)) else None


def merge_reshapes(editor: Editor, node: Node) -> Replacement:
    """Two reshapes in a row become one, or none."""
    first = editor.producer(node.inputs[0], *RESHAPES) if node.op in RESHAPES else None
    if first is None or not (only_moves_data(first) and only_moves_data(node)):
        return None
    x, y = first.inputs[0], node.outputs[0]
    if {first.op, node.op} == {"Squeeze", "Unsqueeze"}:
        axes = unit_axes(first)
        if axes and axes == unit_axes(node):
            return x
    if y.shape == UNRANKED or 0 in y.shape or y.shape.count(-1) > 1 or not y.shape:
        return None
    return editor.reshape(x, y.shape)


def unit_axes(node: Node) -> list[int] | None:
    """The axes that a Squeeze drops or an Unsqueeze adds, counted in the tensor that has them."""
    larger = node.inputs[0] if node.op == "Squeeze" else node.outputs[0]
    axes = integers(node, 1) if len(node.inputs) > 1 else attr(node, "axis")
    if not axes or larger.shape == UNRANKED:
        return None
    return sorted(axis % len(larger.shape) for axis in axes)


def sink_squeeze(editor: Editor, node: Node) -> Replacement:
    """Move element-wise work above a Squeeze, next to the 1-D convolution that can absorb it."""
    data = node.inputs[: data_operands(node)]
    squeezes = {t: editor.producer(t, "Squeeze") for t in data if not t.is_constant}
    found = [unit_axes(s) if s and only_moves_data(s) else None for s in squeezes.values()]
    if not found or not (axes := found[0]) or found.count(axes) < len(found):
        return None
    y = node.outputs[0]
    if not all(have_same_rank(t, y) for t in squeezes) or any(len(t.quant) > 1 for t in data):
        return None

    def widened(tensor: Tensor) -> Tensor:
        if squeeze := squeezes.get(tensor):
            return squeeze.inputs[0]
        if is_single(tensor):
            return tensor
        return editor.unsqueeze(editor.with_rank(tensor, len(y.shape)), axes)

    (result,) = editor.redo(node, [*map(widened, data), *node.inputs[len(data) :]])
    result.shape = with_unit_axes(y.shape, axes)
    return editor.squeeze(result, axes)
