"""Moving transposes down the graph until they meet and cancel.

An importer wraps each convolution of an NCHW network in two. Sinking leaves one at each end.
"""

from __future__ import annotations

import math
from collections import defaultdict

from opulate.converter.passes.editor import Editor, Replacement, Rule
from opulate.converter.passes.movers import Perm, mover_of
from opulate.converter.passes.operands import (
    attr,
    inverse,
    is_quantized,
    only_moves_data,
    permutation,
)
from opulate.converter.shapes import UNRANKED, is_single
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import Shape

_MOST_WISHES = 4


def sink(editor: Editor) -> Rule:
    """A rule for one sweep over `editor`'s graph as it is now."""
    wishes = _wishes(editor)

    def rule(editor: Editor, node: Node) -> Replacement:
        if node.op == "Transpose":
            return _merged(editor, node)
        mover, count = mover_of(node)
        data = node.inputs[:count]
        perm = next(filter(None, (permutation(editor.producer(t)) for t in data)), None)
        if not mover or not perm:
            return None
        waiting = set().union(*(wishes[tensor] for tensor in node.outputs))
        is_harmless = _adds_no_transpose(editor, node, data, perm)
        if node.op == "Reshape":  # it makes a slower Transpose, which pays only if two merge
            if not (waiting and is_harmless):
                return None
        elif tuple(inverse(perm)) not in waiting and not is_harmless:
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
        for tensor in node.inputs[: mover_of(node)[1]]:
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
    if node.op == "ReduceFusion" or (node.op == "Gather" and is_single(node.inputs[1])):
        return True  # what is left to transpose is smaller
    grows = node.op in ("Gather", "TileFusion", "PadFusion")
    return not grows and removed >= added + len(node.outputs)


def _merged(editor: Editor, node: Node) -> Replacement:
    outer, first = permutation(node), editor.producer(node.inputs[0])
    if outer is None:
        return None
    if first and (inner := permutation(first)):
        return editor.transpose(first.inputs[0], [inner[axis] for axis in outer])
    if outer == sorted(outer):
        return node.inputs[0]
    return _merged_across_reshape(editor, node, outer)


def _merged_across_reshape(editor: Editor, node: Node, outer: Perm) -> Replacement:
    """Transpose, join axes, transpose: the end of a channel shuffle. The first can do for both."""
    reshape = editor.private_producer(node.inputs[0], "Reshape")
    first = editor.private_producer(reshape.inputs[0]) if reshape else None
    if not reshape or not first or not only_moves_data(reshape):
        return None
    inner, groups = permutation(first), _joined_axes(reshape.inputs[0].shape, node.inputs[0].shape)
    if not inner or not groups:
        return None
    perm = [inner[axis] for joined in outer for axis in groups[joined]]
    shape = tuple(node.inputs[0].shape[axis] for axis in outer)
    return editor.reshape(editor.transpose(first.inputs[0], perm), shape)


def _joined_axes(old: Shape, new: Shape) -> list[list[int]] | None:
    """For each axis of `new`, the axes of `old` that make it up, if none is split."""
    if not new or min(*old, *new, 1) < 1:
        return None
    groups: list[list[int]] = []
    rest = list(range(len(old)))
    for extent in new:
        groups.append([])
        while rest and math.prod(old[axis] for axis in groups[-1]) < extent:
            groups[-1].append(rest.pop(0))
        if math.prod(old[axis] for axis in groups[-1]) != extent:
            return None
    groups[-1] += rest
    return groups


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
