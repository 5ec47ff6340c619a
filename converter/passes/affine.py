"""Folding x * scale + offset (batch norm, a bias, a factor) into the weights that computed x."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import (
    activation_of,
    floats,
    is_a,
    is_float,
    is_quantized,
    is_unfused,
    operand,
)
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Operand
from opulate.kernels.operators.binary import BinaryParameter
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.deconv import Conv2dTransposeParameter
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.norm import (
    BatchNormParameter,
    FusedBatchNormParameter,
    LayerNormParameter,
    ScaleParameter,
)
from opulate.schema.dtypes import FLOAT32, UNRANKED, Array

_MAY_BE_AFFINE = BinaryParameter | ScaleParameter | BatchNormParameter | FusedBatchNormParameter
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
    source = editor.producer(x) if editor.is_private(x) else None
    if source is None or not is_unfused(source) or is_quantized(source) or x.shape == UNRANKED:
        return None
    if len(source.outputs) > 1 or (axis := channel_axis(source)) is None:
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
    changes: dict[str, Any] = (
        {"has_bias": len(inputs) > 2} if is_a(source, FullConnectionParameter) else {}
    )
    return emit.activation(activation_of(node), editor.redo(source, inputs, **changes)[0])


def batch_norm_as_scale(editor: Editor, node: Node) -> Replacement:
    """With no weights before it, batch norm needs only a product and a sum, and can take a RELU."""
    found = (
        _as_affine(node)
        if isinstance(node.params, BatchNormParameter | FusedBatchNormParameter)
        else None
    )
    if found is None or is_quantized(node) or not np.isfinite(found[1:]).all():
        return None
    x, scale, offset = found
    return emit.add("ScaleFusion", x, scale.ravel(), offset.ravel(), axis=-1)


def _as_affine(node: Node) -> Affine | None:
    params = node.params
    if len(node.outputs) != 1 or len(node.inputs) < 2:
        return None
    x, *operands = node.inputs
    if isinstance(params, BinaryParameter) and params.is_commutative and x.is_constant:
        x, operands = operands[0], [x]
    if not isinstance(params, _MAY_BE_AFFINE):
        return None
    constants = [values for values in map(floats, operands) if values is not None]
    if len(constants) < len(operands):
        return None
    match params, constants:
        case BinaryParameter(function="AddFusion" | "SubFusion" as function), [c]:
            return Affine(x, _ONE, c if function == "AddFusion" else -c)
        case BinaryParameter(function="MulFusion" | "DivFusion" as function), [c]:
            return Affine(x, c if function == "MulFusion" else 1 / c, _ZERO)
        case ScaleParameter(axis=axis), [scale, *offset] if scale.ndim == 1 and axis in _last(x):
            return Affine(x, scale, offset[0] if offset else _ZERO)
        case (
            (
                BatchNormParameter(is_training=False, epsilon=epsilon)
                | FusedBatchNormParameter(mode=0, epsilon=epsilon)
            ),
            [*affine, mean, variance],
        ):
            gamma, beta = affine or (_ONE, _ZERO)
            scale = gamma / np.sqrt(variance + epsilon)
            return Affine(x, scale, beta - mean * scale)
    return None


def _last(x: Tensor) -> tuple[int, int]:
    return -1, len(x.shape) - 1


def channel_axis(node: Node) -> int | None:
    """The axis of a constant weight that becomes the last axis of the result."""
    weight = operand(node, 1)
    if weight is None or not weight.is_constant:
        return None
    match node.params, weight.shape:
        case Conv2DParameter() | FullConnectionParameter(), _:
            return 0
        case MatMulParameter(transpose_b=is_transposed), [_, _]:
            return 0 if is_transposed else 1
        case Conv2dTransposeParameter(group=group), [first, _, _, last]:
            return 3 if group == 1 else 0 if (group, 1) == (first, last) else None
        case ScaleParameter(axis=axis) | LayerNormParameter(begin_params_axis=axis), [_]:
            return 0 if axis in _last(node.inputs[0]) else None
    return None


def _scaled(editor: Editor, weight: Tensor, axis: int, scale: Array) -> Tensor | None:
    if (scale == 1).all():
        return weight
    # A weight that is shared, quantised or float16 would take more room.
    is_shared = len(editor.readers(weight)) > 1
    if weight.dtype != FLOAT32 or weight.quant or is_shared or weight.data is None:
        return None
    aligned = scale.reshape(-1, *[1] * (len(weight.shape) - 1 - axis))
    values = (weight.data * aligned).astype(FLOAT32)
    if not np.isfinite(values).all():
        return None
    scaled = Tensor.of(values)
    scaled.name, scaled.format = weight.name, weight.format
    return scaled
