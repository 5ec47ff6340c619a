"""Moving a shuffle of channels into the weights around it, where it costs nothing.

A device copies a scattered channel one element at a time. A product does not mind in which order
its channels come, nor in which it writes them, so only runs of channels have to be copied.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import data_inputs, integers, is_a, is_quantized
from opulate.graph import Node, Tensor
from opulate.graph.infer.constants import evaluated
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.pool import PoolParameter
from opulate.registry import TensorSpec
from opulate.schema.dtypes import FLOAT32, INT32, Array

_MOST_ELEMENTS = 1 << 22
_LONGEST_CHAIN = 200


class _Reordered(NamedTuple):
    tensor: Tensor
    order: list[int]
    """Which of the original's channels each of its own is."""


def absorb_shuffles(editor: Editor) -> None:
    if any(map(_may_scatter, editor.nodes)) and editor.sweep(_Unshuffling(editor)):
        editor.sweep(_write_in_runs)


def _may_scatter(node: Node) -> bool:
    is_picking = node.op == "Gather" and node.inputs[1].is_constant and node.inputs[0].shape[3:]
    return bool(is_picking) or (node.op == "Transpose" and len(node.inputs[0].shape) == 5)


def _has_plain_weights(editor: Editor, node: Node | None) -> bool:
    if node is None or not is_a(node, Conv2DParameter) or is_quantized(node):
        return False
    are_plain = all(x.is_constant and x.dtype == FLOAT32 and not x.quant for x in node.inputs[1:])
    return are_plain and editor.is_private(node.inputs[1])


def _is_dense(editor: Editor, node: Node | None) -> bool:
    return node is not None and _has_plain_weights(editor, node) and node.params.group == 1  # type: ignore[attr-defined]


def _keeps_channels_apart(editor: Editor, node: Node) -> bool:
    if node.op == "PadFusion":
        return (integers(node, 1) or [])[6:] == [0, 0]
    if _has_plain_weights(editor, node):
        return node.inputs[1].shape[::3] == (node.inputs[0].shape[-1], 1)
    return is_a(node, PoolParameter) or node.op in ("Activation", "Resize")


def _only_moves(node: Node) -> bool:
    data, tensors = data_inputs(node), (*node.inputs, *node.outputs)
    if not node.params.only_moves or is_quantized(node) or any(x.is_constant for x in data):
        return False
    are_known = all(is_static(x.shape) and 0 < x.size <= _MOST_ELEMENTS for x in tensors)
    return are_known and all(x.is_constant or x in data for x in node.inputs)


class _Unshuffling:
    """The rule for one sweep. It finds what a chain of moves does by moving numbered elements."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.sources: list[Tensor] = []
        self.numbers: dict[Tensor, Array | None] = {}
        """Each element's pixel in a source, and its channel in one series over all sources."""
        self.reordered = functools.cache(self._reordered)
        self.picked = functools.cache(lambda x, channels: emit.gather(x, list(channels), 3))
        self.is_indifferent: dict[Tensor, bool] = {}
        """Whether all that reads a tensor can take its channels in any order."""
        for node in reversed(editor.nodes):
            passes_on = _only_moves(node) or _keeps_channels_apart(editor, node)
            can = passes_on and all(self.is_indifferent.get(y, True) for y in node.outputs)
            can = (can and not any(map(editor.is_output, node.outputs))) or _is_dense(editor, node)
            for x in node.inputs:
                is_free = can and not editor.is_output(x)
                self.is_indifferent[x] = self.is_indifferent.get(x, True) and is_free

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        if not _is_dense(editor, node) or not (found := self.reordered(node.inputs[0])):
            return None
        return editor.redo(
            node, [found.tensor, _taken(node.inputs[1], found.order, 3), *node.inputs[2:]]
        )

    def _reordered(self, x: Tensor) -> _Reordered | None:
        """`x` with its channels in an order that is cheaper to make, if there is one."""
        node = self.editor.producer(x)
        if node is None or len(x.shape) != 4 or not self.is_indifferent.get(x):
            return None
        if _keeps_channels_apart(self.editor, node) and (found := self.reordered(node.inputs[0])):
            others = node.inputs[1:]
            if is_a(node, Conv2DParameter):
                others = [_taken(constant, found.order, 0) for constant in others]
            return found._replace(tensor=self.editor.redo(node, [found.tensor, *others])[0])
        channels = self._channels(x, self._moved(x, x, 0))
        return None if channels is None else self._in_runs(channels)

    def _in_runs(self, channels: Array) -> _Reordered | None:
        """The channels of each source in one piece."""
        pieces, is_changed = list[_Reordered](), False
        starts = itertools.accumulate((x.shape[3] for x in self.sources), initial=0)
        for source, start in list(zip(self.sources, starts, strict=False)):
            places = np.flatnonzero((channels >= start) & (channels < start + source.shape[3]))
            places = places[np.argsort(channels[places])]
            wanted = tuple((channels[places] - start).tolist())
            is_changed |= bool((np.diff(places) != 1).any() or (np.diff(wanted) != 1).any())
            if wanted == tuple(range(source.shape[3])):
                inner = self.reordered(source)
                is_changed |= inner is not None
                tensor, order = inner or (source, list(wanted))
                pieces.append(_Reordered(tensor, places[order].tolist()))
            elif wanted and _is_dense(self.editor, self.editor.producer(source)):
                pieces.append(_Reordered(self.picked(source, wanted), places.tolist()))
            elif wanted:
                return None
        if not is_changed:
            return None
        joined = emit.concat([piece.tensor for piece in pieces], 3)
        return _Reordered(joined, [at for piece in pieces for at in piece.order])

    def _numbered(self, x: Tensor, image: Tensor, depth: int) -> Array | None:
        """The numbers of the elements of `x`, if it comes from tensors as large as `image`."""
        if x not in self.numbers:
            numbers, is_image = self._moved(x, image, depth), x.shape[:-1] == image.shape[:-1]
            if is_image and self._channels(x, numbers) is None and x.dtype == FLOAT32:
                pixels, first = math.prod(x.shape[:3]), sum(each.shape[3] for each in self.sources)
                self.sources.append(x)
                by_channel = (first + np.arange(x.shape[3], dtype=np.int64)) * _MOST_ELEMENTS
                numbers = np.add.outer(np.arange(pixels), by_channel).reshape(x.shape)
            self.numbers[x] = numbers
        return self.numbers[x]

    def _moved(self, x: Tensor, image: Tensor, depth: int) -> Array | None:
        node = self.editor.producer(x)
        if (
            not (node and _only_moves(node) and self.is_indifferent.get(x))
            or depth > _LONGEST_CHAIN
        ):
            return None
        given = {each: self._numbered(each, image, depth + 1) for each in data_inputs(node)}
        if any(numbers is None for numbers in given.values()):
            return None
        specs = [TensorSpec.of(given.get(each, each.data)) for each in node.inputs]
        results = evaluated(replace(self.editor.inference.sites[node], inputs=tuple(specs)))
        return results[node.outputs.index(x)].value if results else None

    def _channels(self, x: Tensor, numbers: Array | None) -> Array | None:
        """Each channel's place in the series, if every element has stayed at its pixel."""
        if numbers is None:
            return None
        pixels = math.prod(x.shape[:3])
        channels, places = np.divmod(numbers.reshape(pixels, -1), _MOST_ELEMENTS)
        is_kept = (np.arange(pixels) == places.T).all() and (channels == channels[0]).all()
        return channels[0] if is_kept else None


def _write_in_runs(editor: Editor, node: Node) -> Replacement:
    """A convolution whose channels are picked apart writes each reader's share in one run."""
    source = editor.producer(node.inputs[0]) if node.op == "Gather" else None
    if source is None or not _is_dense(editor, source) or editor.is_output(node.inputs[0]):
        return None
    readers = list(editor.readers(node.inputs[0]))
    shares = {y: share for reader in readers for y, share in _shares(editor, reader).items()}
    order = [channel for share in shares.values() for channel in share]
    if not all(shares.values()) or len({*order}) < len(order) or min(order) < 0:
        return None
    constants = [_taken(constant, order, 0) for constant in source.inputs[1:]]
    (y,) = editor.redo(source, [source.inputs[0], *constants], out_channel=len(order))
    # Slices, since a Split takes twice as long.
    runs = itertools.pairwise(itertools.accumulate(map(len, shares.values()), initial=0))
    parts = {old: emit.cut(y, 3, *run) for old, run in zip(shares, runs, strict=True)}
    for reader in readers:
        if reader is not node:
            editor.replace(reader, [parts.get(old, y) for old in reader.outputs])
    return parts[node.outputs[0]]


def _shares(editor: Editor, node: Node) -> dict[Tensor, Sequence[int]]:
    """The channels that each result in use takes. None are listed if `node` does other work."""
    x, first = node.inputs[0], node.outputs[0]
    if node.op == "Split" and is_static(x.shape) and first.shape[:3] == x.shape[:3]:
        ends = itertools.accumulate((y.shape[3] for y in node.outputs), initial=0)
        runs = zip(node.outputs, itertools.pairwise(ends), strict=True)
        return {y: range(*run) for y, run in runs if editor.readers(y) or editor.is_output(y)}
    picks = node.op == "Gather" and len(node.inputs[1].shape) == 1
    return {first: (picks and integers(node, 2) in ([3], [-1]) and integers(node, 1)) or ()}


def _taken(constant: Tensor, order: Sequence[int], axis: int) -> Tensor:
    result = Tensor.of(np.asarray(constant.data).take(np.array(order, INT32), axis))
    result.name, result.format = constant.name, constant.format
    return result
