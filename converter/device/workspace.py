"""The training session's one workspace, which convolutions use but do not reserve."""

from __future__ import annotations

import math

import numpy as np

from opulate.converter.device.rules import PHONE_TRAINING, file_rule
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Model, Node
from opulate.graph.edit.emit import make_node
from opulate.graph.tensor import Tensor
from opulate.graph.variables import GRADIENTS

_ROWS, _CHANNELS = 12, 8
"""The tiles in which ARM64's kernels pack."""
_WIDEST_WINOGRAD = 8


def _used(node: Node) -> int:
    """At most how many floats the packed weight of a convolution takes."""
    is_packed = node.op in ("Conv2DFusion", "Conv2dTransposeFusion") and not is_quantized(node)
    if not is_packed or node.inputs[1].ndim != 4:
        return 0
    filters, height, width, channels = node.inputs[1].shape
    attrs, pixels = node.primitive.attrs, node.outputs[0].shape[1:3]
    if height == width > 1 and channels > 1 and set(attrs.get("stride") or [1]) == {1}:
        is_known = len(pixels) == 2 and min(pixels) > 0
        unit = math.isqrt(math.ceil(math.prod(pixels) / _ROWS)) if is_known else _WIDEST_WINOGRAD
        height = width = max(min(max(unit, 2) + width - 1, _WIDEST_WINOGRAD), width)
    tiles = math.ceil(filters / _CHANNELS) * math.ceil(channels / _CHANNELS)
    return height * width * tiles * _CHANNELS**2


def _reserved(node: Node) -> int:
    """At least how many floats a node reserves."""
    if node.op == "MatMulFusion" and not is_quantized(node):
        return sum(x.size for x in node.inputs[:2] if min(x.shape, default=0) > 0)
    return 0


def _lacking(model: Model) -> int:
    """The size that the workspace needs, if no node reserves as much."""
    used = max(map(_used, model.nodes), default=0)
    return used if used > max(map(_reserved, model.nodes), default=0) else 0


@file_rule(
    "can pack a convolution's weight past the end of its workspace",
    _lacking,
    seen_on=PHONE_TRAINING,
    severity="risk",
    is_silent=True,
)
def reserve_workspace(model: Model) -> None:
    """A product of zeros, which nothing reads, reserves room for both its operands."""
    shape = _ROWS, math.ceil(_lacking(model) / (2 * _ROWS))
    name, zeros = f"{GRADIENTS}/workspace", Tensor(shape=shape)
    product = Tensor(shape=(_ROWS, _ROWS))
    model.subgraphs[0].nodes += [
        make_node("Fill", [np.zeros(1, np.float32), shape], [zeros], {}, f"{name}/zeros"),
        make_node("MatMulFusion", [zeros, zeros], [product], {"transpose_b": True}, name),
    ]
