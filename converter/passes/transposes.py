"""Moving transposes down the graph until they meet and cancel.

An importer wraps each convolution of an NCHW network in two. Sinking leaves one at each end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opulate.converter.passes.editor import Editor, Operand, Replacement, Rule
from opulate.converter.passes.operands import (
    attr,
    data_operands,
    integers,
    inverse,
    is_quantized,
    permutation,
)
from opulate.converter.passes.redundant import unit_axes
from opulate.converter.shapes import UNRANKED, is_single
from opulate.graph import Node, Tensor

Perm: TypeAlias = list[int]
Moved: TypeAlias = tuple[Sequence[Tensor], Perm] | None
"""The results of a node that works on untransposed data, and the transpose that they still need."""
Mover: TypeAlias = Callable[[Editor, Node, list[Operand], Perm], Moved]

_MOST_WISHES = 4


def sink(editor: Editor) -> Rule:
    """A rule for one sweep over `editor`'s graph as it is now."""
    wishes = _wishes(editor)

    def rule(editor: Editor, node: Node) -> Replacement:
        if node.op == "Transpose":
            return _merged(editor, node)
        mover, count = _mover(node)
        data = node.inputs[:count]
        perm = next(filter(None, (permutation(editor.producer(t)) for t in data)), None)
        if not mover or not perm:
            return None
        is_wished = any(tuple(inverse(perm)) in wishes[tensor] for tensor in node.outputs)
        if not is_wished and not _adds_no_transpose(editor, node, data, perm):
            return None
        operands = [_untransposed(editor, tensor, perm) for tensor in data]
        if None in operands:
            return None
        moved = mover(editor, node, [*filter(None, operands), *node.inputs[count:]], perm)
        if moved is None:
            return None
        results, rest = moved
        for result, old in zip(results, node.outputs, strict=True):
            is_ranked = old.shape != UNRANKED and len(old.shape) == len(rest)
            result.shape = tuple(old.shape[i] if is_ranked else -1 for i in inverse(rest))
        return [editor.transpose(result, rest) for result in results]

    return rule


def _wishes(editor: Editor) -> dict[Tensor, set[tuple[int, ...]]]:
    """For each tensor, the transposes that wait below it with only movable nodes between."""
    wishes: dict[Tensor, set[tuple[int, ...]]] = defaultdict(set)
    for node in reversed(editor.nodes):
        if perm := permutation(node):
            wishes[node.inputs[0]].add(tuple(perm))
        for tensor in node.inputs[: _mover(node)[1]]:
            for result in node.outputs:
                if len(wishes[tensor]) < _MOST_WISHES:
                    wishes[tensor] |= wishes[result]
    return wishes


def _adds_no_transpose(editor: Editor, node: Node, data: list[Tensor], perm: Perm) -> bool:
    removed = added = 0
    for tensor in set(data):
        if permutation(editor.producer(tensor)) == perm:
            removed += editor.private_producer(tensor) is not None
        elif not tensor.is_constant and not is_single(tensor):
            added += 1
    if node.op == "ReduceFusion":
        return True  # what is left to transpose is small
    grows = node.op in ("Resize", "TileFusion", "PadFusion")
    return not grows and removed >= added + len(node.outputs)


def _merged(editor: Editor, node: Node) -> Replacement:
    outer, first = permutation(node), editor.producer(node.inputs[0])
    if outer is None:
        return None
    if first and (inner := permutation(first)):
        return editor.transpose(first.inputs[0], [inner[axis] for axis in outer])
    return node.inputs[0] if outer == sorted(outer) else None


def _untransposed(editor: Editor, tensor: Tensor, perm: Perm) -> Tensor | None:
    """What gives `tensor`, up to broadcasting, when it is transposed by `perm`."""
    if tensor.shape == UNRANKED or len(tensor.shape) > len(perm) or len(tensor.quant) > 1:
        return None
    if is_single(tensor) and len(tensor.shape) < len(perm):
        return tensor
    source = editor.producer(tensor)
    if source and (own := permutation(source)) and len(own) == len(perm):
        return editor.transpose(source.inputs[0], [own[axis] for axis in inverse(perm)])
    return editor.transpose(editor.with_rank(tensor, len(perm)), inverse(perm))


def _mover(node: Node) -> tuple[Mover | None, int]:
    """How to move `node` above a transpose, and how many of its first inputs are data."""
    if count := data_operands(node):
        return _elementwise, count
    if node.op == "Concat":
        return _along_axis, len(node.inputs)
    return (_MOVERS[node.op], 1) if node.op in _MOVERS else (None, 0)


def _elementwise(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    return editor.redo(node, inputs), perm


def _along_axis(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    axis = attr(node, "axis")
    moved = [perm[a] for a in axis] if isinstance(axis, tuple) else perm[axis]
    return editor.redo(node, inputs, axis=moved), perm


def _softmax(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    """Only towards the last axis, along which it is fastest."""
    axis = int(np.ravel(attr(node, "axis"))[0])
    return _along_axis(editor, node, inputs, perm) if perm[axis] == len(perm) - 1 else None


def _reduce(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    axes = integers(node, 1)
    if not axes or attr(node, "reduce_to_end") or is_quantized(node):
        return None
    moved = sorted(perm[axis] for axis in axes)
    rest = perm if attr(node, "keep_dims") else _without(perm, moved)
    return editor.redo(node, [inputs[0], moved]), rest


def _squeeze(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    if not (axes := unit_axes(node)):
        return None
    moved = sorted(perm[axis] for axis in axes)
    return editor.redo(node, inputs[:1], axis=moved), _without(perm, moved)


def _unsqueeze(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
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


def _per_axis_operands(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    """Pad, Tile and Slice, whose constant operands have an entry, or a pair, for each axis."""
    listed = node.primitive.attrs.get("axes") or node.primitive.attrs.get("dims") or ()
    if list(listed) not in ([], sorted(perm)):
        return None
    width = 2 if node.op == "PadFusion" else 1
    for position in (1, 2) if node.op == "SliceFusion" else (1,):
        values = integers(node, position)
        if values is None or len(values) != width * len(perm):
            return None
        rows = np.reshape(values, (-1, width))[inverse(perm)]
        inputs[position] = rows if width > 1 else rows.ravel()
    return editor.redo(node, inputs), perm


def _strided_slice(editor: Editor, node: Node, inputs: list[Operand], perm: Perm) -> Moved:
    if len(inputs) == 5 and (axes := integers(node, 3)):
        inputs[3] = [perm[axis] for axis in axes]
        return editor.redo(node, inputs), perm
    if len(inputs) != 4 or any(node.primitive.attrs.values()):
        return None
    for position in (1, 2, 3):
        values = integers(node, position)
        if values is None or len(values) != len(perm):
            return None
        inputs[position] = [values[axis] for axis in inverse(perm)]
    return editor.redo(node, inputs), perm


def _without(perm: Perm, dropped: Sequence[int]) -> Perm:
    kept = [axis for axis in perm if axis not in dropped]
    return [sorted(kept).index(axis) for axis in kept]


_MOVERS: dict[str, Mover] = {
    "Split": _along_axis,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "ReduceFusion": _reduce,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "PadFusion": _per_axis_operands,
    "TileFusion": _per_axis_operands,
    "SliceFusion": _per_axis_operands,
    "StridedSlice": _strided_slice,
}


def absorb_into_matmul(editor: Editor, node: Node) -> Replacement:
    """A swap of the last two axes is one of MatMul's flags."""
    if node.op != "MatMulFusion" or is_quantized(node):
        return None
    inputs, flags = list(node.inputs), {}
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        source = editor.producer(inputs[position])
        perm = permutation(source)
        if source and perm and len(perm) > 1 and [*perm[:-2], *perm[:-3:-1]] == sorted(perm):
            inputs[position], flags[flag] = source.inputs[0], not attr(node, flag)
    return editor.redo(node, inputs, **flags) if flags else None


def as_reshape(editor: Editor, node: Node) -> Replacement:
    """A Transpose that moves only unit axes leaves the elements in order."""
    perm = permutation(node)
    if perm is None or (x := node.inputs[0]).shape == UNRANKED:
        return None
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved != sorted(moved) or 0 in x.shape or x.shape.count(-1) > 1:
        return None
    return editor.reshape(x, tuple(x.shape[axis] for axis in perm))
