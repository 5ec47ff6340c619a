"""Each operator rewritten to work on its input as that was before a Transpose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opulate.base.dims import is_static
from opulate.converter.passes.editor import Editor
from opulate.converter.passes.operands import (
    broadcast_inputs,
    data_inputs,
    integers,
    inverse,
    is_a,
    is_quantized,
    permutation,
)
from opulate.converter.passes.redundant import unit_axes
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Operand
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.join import TileParameter
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.reshape import ReshapeParameter, SqueezeParameter, UnsqueezeParameter
from opulate.kernels.operators.slicing import SliceParameter, StridedSliceParameter
from opulate.kernels.operators.softmax import LogSoftmaxParameter, SoftmaxParameter
from opulate.registry import OpParameter
from opulate.schema.dtypes import UNRANKED, Shape

Perm: TypeAlias = list[int]
Permuted: TypeAlias = tuple[Sequence[Tensor], Perm] | None
"""The results of a node that works on untransposed data, and the transpose that they still need."""
Permuter: TypeAlias = Callable[[Editor, Node[Any], list[Operand], Perm], Permuted]

_MOST_RANK = 6  # of a Transpose on a device


def permuter_of(node: Node) -> tuple[Permuter | None, int]:
    """How to move `node` above a transpose, and how many of its first inputs are data."""
    if data := broadcast_inputs(node):
        return _elementwise, len(data)
    if node.op == "ActivationGrad" and len({x.shape for x in node.inputs}) == 1:
        return _elementwise, len(node.inputs)
    if node.params.axis_field:
        return _along_axis, len(data_inputs(node))
    permuter = _PERMUTERS.get(type(node.params))
    return permuter, int(permuter is not None)


def _elementwise(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Permuted:
    return editor.redo(node, inputs), perm


def _along_axis(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Permuted:
    field = node.params.axis_field or ""
    changes: dict[str, Any] = {field: perm[getattr(node.params, field)]}
    return editor.redo(node, inputs, **changes), perm


def _softmax(
    editor: Editor,
    node: Node[SoftmaxParameter | LogSoftmaxParameter],
    inputs: list[Operand],
    perm: Perm,
) -> Permuted:
    """Only towards the last axis, along which it is fastest."""
    last = len(perm) - 1
    if perm[node.params.along] != last:
        return None
    return editor.redo(node, inputs, axis=last), perm


def _reduce(
    editor: Editor, node: Node[ReduceParameter], inputs: list[Operand], perm: Perm
) -> Permuted:
    axes = integers(node, 1)
    if not axes or node.params.reduce_to_end or is_quantized(node):
        return None
    moved = sorted(perm[axis] for axis in axes)
    rest = perm if node.params.keep_dims else _without(perm, moved)
    return editor.redo(node, [inputs[0], moved]), rest


def _squeeze(
    editor: Editor, node: Node[SqueezeParameter], inputs: list[Operand], perm: Perm
) -> Permuted:
    if not (axes := unit_axes(node)):
        return None
    moved = sorted(perm[axis] for axis in axes)
    return editor.redo(node, inputs[:1], axis=moved), _without(perm, moved)


def _unsqueeze(
    editor: Editor, node: Node[UnsqueezeParameter], inputs: list[Operand], perm: Perm
) -> Permuted:
    """The new axes go where the next Transpose would put them, so that the two cancel."""
    if not (axes := unit_axes(node)):
        return None
    after = next(filter(None, map(permutation, editor.readers(node.outputs[0]))), None)
    moved = [after.index(axis) for axis in axes] if after else axes
    kept = [axis for axis in range(len(perm) + len(axes)) if axis not in moved]
    rest = [kept[axis] for axis in perm]
    for axis, place in zip(axes, moved, strict=True):
        rest.insert(axis, place)
    return editor.redo(node, inputs[:1], axis=sorted(moved)), rest


def _per_axis_operands(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Permuted:
    """Pad, Tile and Slice, whose constant operands have an entry, or a pair, for each axis."""
    listed = getattr(node.params, "axes", ()) or getattr(node.params, "dims", ())
    if list(listed) not in ([], sorted(perm)):
        return None
    width = 2 if is_a(node, PadParameter) else 1
    for position in (1, 2) if is_a(node, SliceParameter) else (1,):
        values = integers(node, position)
        if values is None or len(values) != width * len(perm):
            return None
        rows = np.reshape(values, (-1, width))[inverse(perm)]
        inputs[position] = rows if width > 1 else rows.ravel()
    return editor.redo(node, inputs), perm


def _strided_slice(
    editor: Editor, node: Node[StridedSliceParameter], inputs: list[Operand], perm: Perm
) -> Permuted:
    if len(inputs) == 5 and (axes := integers(node, 3)):
        inputs[3] = [perm[axis] for axis in axes]
        return editor.redo(node, inputs), perm
    if len(inputs) != 4 or node.params.has_masks:
        return None
    for position in (1, 2, 3):
        values = integers(node, position)
        if values is None or len(values) != len(perm):
            return None
        inputs[position] = [values[axis] for axis in inverse(perm)]
    return editor.redo(node, inputs), perm


def _gather(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Permuted:
    axes, indices = integers(node, 2), node.inputs[1]
    if not axes or indices.shape == UNRANKED or len(indices.shape) > 1:
        return None
    moved = [perm[axes[0]]]
    return editor.redo(node, [*inputs[:2], moved]), perm if indices.shape else _without(perm, moved)


def _reshape(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Permuted:
    """Possible if each new axis is made of elements that are evenly spaced in the original."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if not (is_static(old) and is_static(new)) or 0 in old or not 0 < len(new) <= _MOST_RANK:
        return None
    source = [old[axis] for axis in inverse(perm)]
    strides = [math.prod(source[axis + 1 :]) for axis in perm]
    new_strides = _strides_after_reshape(old, strides, new)
    if new_strides is None:
        return None
    order = sorted(range(len(new)), key=lambda axis: -new_strides[axis])
    return editor.redo(node, [inputs[0], [new[axis] for axis in order]]), inverse(order)


def _strides_after_reshape(old: Shape, strides: Sequence[int], new: Shape) -> list[int] | None:
    """The strides of a view in shape `new`, as numpy would find them; None if it would copy."""
    runs: list[list[int]] = []  # [length, stride] of evenly spaced elements, innermost last
    for extent, stride in zip(old, strides, strict=True):
        if runs and runs[-1][1] == extent * stride and extent > 1:
            runs[-1] = [runs[-1][0] * extent, stride]
        elif extent > 1:
            runs.append([extent, stride])
    found = []
    for extent in reversed(new):
        length, stride = runs.pop() if runs else (1, math.prod(old))
        if length % extent:
            return None
        found.append(stride)
        if length > extent:
            runs.append([length // extent, stride * extent])
    return found[::-1]


def _without(perm: Perm, dropped: Sequence[int]) -> Perm:
    kept = [axis for axis in perm if axis not in dropped]
    return [sorted(kept).index(axis) for axis in kept]


_PERMUTERS: dict[type[OpParameter], Permuter] = {
    ReshapeParameter: _reshape,
    GatherParameter: _gather,
    SoftmaxParameter: _softmax,
    LogSoftmaxParameter: _softmax,
    ReduceParameter: _reduce,
    SqueezeParameter: _squeeze,
    UnsqueezeParameter: _unsqueeze,
    PadParameter: _per_axis_operands,
    TileParameter: _per_axis_operands,
    SliceParameter: _per_axis_operands,
    StridedSliceParameter: _strided_slice,
}
