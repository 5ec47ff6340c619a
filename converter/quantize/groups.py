"""Weights with a scale for each short group along their depth.

The format has no such scales. So the file holds the integers and the scales as two constants, and
nodes that every runtime has make the weight of them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from opulate.converter.emit.weights import widened
from opulate.converter.hints import proven_hints
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.graph import Model, Node, Tensor
from opulate.schema.dtypes import FLOAT32, INT8, Array


def store_in_groups(model: Model, axes: Mapping[Tensor, int], bits: int, group_size: int) -> None:
    """Round, in place, the matrices that `axes` lists with the axis of their output channels."""
    with proven_hints(model) as inference:
        for editor in editors(model, inference):
            editor.sweep(_Grouping(axes, bits, group_size))


def round_groups(groups: Array, bits: int) -> tuple[Array, Array]:
    """The integers and the scales of `groups` (..., size).

    A group's largest weight becomes the lowest integer, which has no positive counterpart.
    """
    half = 1 << bits - 1
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    scales = (peaks / -half).astype(FLOAT32)
    scales[np.abs(scales) < np.finfo(FLOAT32).tiny] = 1
    return np.rint(groups / scales).clip(-half, half - 1).astype(INT8), scales


class _Grouping:
    """The rule for one sweep. A weight that several nodes read is stored once."""

    def __init__(self, axes: Mapping[Tensor, int], bits: int, group_size: int) -> None:
        self.axes, self.bits, self.group_size = axes, bits, group_size
        self.done: dict[Tensor, Tensor] = {}

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        at = node.params.weight_input
        if at is None or at >= len(node.inputs) or (weight := node.inputs[at]) not in self.axes:
            return None
        if weight not in self.done:
            rows = np.moveaxis(np.asarray(weight.data), self.axes[weight], 0)
            size = math.gcd(rows.shape[1], self.group_size)
            steps, scales = round_groups(rows.reshape(len(rows), -1, size), self.bits)
            self.done[weight] = widened(steps, scales, np.zeros(1, INT8), weight.name, rows.shape)
        inputs = [self.done[weight] if x is weight else x for x in node.inputs]
        if self.axes[weight]:  # a product whose weight had a row for each input
            return editor.redo(node, inputs, transpose_b=True)
        return editor.redo(node, inputs)
