"""Folding x * scale + offset (batch norm, a bias, a factor) into the weights that computed x."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opulate.converter.passes.editor import Editor, Operand, Replacement
from opulate.converter.passes.operands import (
    activation_of,
    attr,
    floats,
    is_float,
    is_quantized,
    is_unfused,
    operand,
)
from opulate.converter.shapes import UNRANKED
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import FLOAT32, Array

_LINEAR = (
    *("Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "MatMulFusion"),
    *("LayerNormFusion", "ScaleFusion"),
)
_ONE, _ZERO = np.ones(()), np.zeros(())


class Affine(NamedTuple):
    """x * scale + offset, with numpy's broadcasting."""

    x: Tensor
    scale: Array
    offset: Array


def fold(editor: Editor, node: Node) -> Replacement:
    found = _as_affine(node)
    if found is None or not is_float(found.x) or is_quantized(node):
        return None
    x, scale, offset = found
    if not (np.isfinite(scale).all() and np.isfinite(offset).all()):
        return None
    source = editor.private_producer(x, *_LINEAR)
    if source is None or not is_unfused(source) or is_quantized(source) or x.shape == UNRANKED:
        return None
    if len(source.outputs) > 1 or (axis := _channel_axis(source)) is None:
        return None
    weight, bias = source.inputs[1], operand(source, 2)
    channels = weight.shape[axis]
    shapes = [(1,) * (len(x.shape) - values.ndim) + values.shape for values in (scale, offset)]
    leading = (1,) * (len(x.shape) - 1)
    if not all(shape in ((*leading, 1), (*leading, channels)) for shape in shapes):
        return None
    old_bias = floats(bias) if bias else _ZERO
    scaled = _scaled(editor, weight, axis, scale.ravel())
    if old_bias is None or old_bias.size not in (1, channels) or scaled is None:
        return None
    inputs: list[Operand] = [source.inputs[0], scaled]
    if bias or offset.any():
        inputs.append(np.zeros(channels) + old_bias.ravel() * scale.ravel() + offset.ravel())
    changes: dict[str, Any] = {"has_bias": len(inputs) > 2} if source.op == "FullConnection" else {}
    return editor.activate(editor.redo(source, inputs, **changes)[0], activation_of(node))


def batch_norm_as_scale(editor: Editor, node: Node) -> Replacement:
    """With no weights before it, batch norm needs only a product and a sum, and can take a RELU."""
    found = _as_affine(node) if node.op in ("BatchNorm", "FusedBatchNorm") else None
    if found is None or is_quantized(node) or not np.isfinite(found[1:]).all():
        return None
    x, scale, offset = found
    return editor.add("ScaleFusion", x, scale.ravel(), offset.ravel(), shape=x.shape, axis=-1)


def _as_affine(node: Node) -> Affine | None:
    if node.op in ("AddFusion", "MulFusion"):
        x, other = sorted(node.inputs, key=lambda tensor: tensor.is_constant)
        if (c := floats(other)) is None:
            return None
        return Affine(x, _ONE, c) if node.op == "AddFusion" else Affine(x, c, _ZERO)
    if node.op not in _FIRST_OPERAND_FORMS or len(node.outputs) != 1:
        return None
    x, operands = node.inputs[0], [floats(tensor) for tensor in node.inputs[1:]]
    constants = [values for values in operands if values is not None]
    if len(constants) < len(operands) or not _acts_on_last_axis(node):
        return None
    return Affine(x, *_FIRST_OPERAND_FORMS[node.op](node, *constants))


def _acts_on_last_axis(node: Node) -> bool:
    if node.op == "ScaleFusion":
        return len(node.inputs[1].shape) == 1 and attr(node, "axis") in _last(node.inputs[0])
    return not (node.primitive.attrs.get("is_training") or node.primitive.attrs.get("mode"))


def _last(x: Tensor) -> tuple[int, int]:
    return -1, len(x.shape) - 1


def _batch_norm(node: Node, *constants: Array) -> tuple[Array, Array]:
    *affine, mean, variance = constants
    gamma, beta = affine or (_ONE, _ZERO)
    scale = gamma / np.sqrt(variance + attr(node, "epsilon"))
    return scale, beta - mean * scale


_FIRST_OPERAND_FORMS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "SubFusion": lambda node, c: (_ONE, -c),
    "DivFusion": lambda node, c: (1 / c, _ZERO),
    "BiasAdd": lambda node, c: (_ONE, c),
    "ScaleFusion": lambda node, scale, offset=_ZERO: (scale, offset),
    "BatchNorm": _batch_norm,
    "FusedBatchNorm": _batch_norm,
}


def _channel_axis(node: Node) -> int | None:
    """The axis of a constant weight that becomes the last axis of the result."""
    weight = node.inputs[1]
    rank = len(weight.shape)
    if not weight.is_constant:
        return None
    if node.op == "MatMulFusion":
        return (0 if attr(node, "transpose_b") else 1) if rank == 2 else None
    if node.op == "Conv2dTransposeFusion":
        if attr(node, "group") <= 1:
            return 3
        return 0 if (attr(node, "group"), 1) == (weight.shape[0], weight.shape[3]) else None
    if node.op in ("LayerNormFusion", "ScaleFusion"):
        first = attr(node, "axis" if node.op == "ScaleFusion" else "begin_params_axis")
        return 0 if rank == 1 and first in _last(node.inputs[0]) else None
    return 0


def _scaled(editor: Editor, weight: Tensor, axis: int, scale: Array) -> Tensor | None:
    if (scale == 1).all():
        return weight
    # A weight that is shared, quantised or float16 would take more room.
    if weight.dtype != FLOAT32 or len(editor.readers(weight)) > 1 or weight.data is None:
        return None
    aligned = scale.reshape(-1, *[1] * (len(weight.shape) - 1 - axis))
    values = (weight.data * aligned).astype(FLOAT32)
    if not np.isfinite(values).all():
        return None
    scaled = editor.constant(values)
    scaled.name, scaled.format = weight.name, weight.format
    return scaled
