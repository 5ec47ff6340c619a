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
from opulate.graph.marks import as_formula, folded_factor, is_formula, mark_folded_factor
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
_LEAST_FACTOR, _MOST_NODES_BACK = 1 / 64, 8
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
        values = np.zeros(channels) + old_bias.ravel() * scale.ravel() + offset.ravel()
        added = next(x for x in node.inputs if x is not found.x)
        inputs.append(_in_place_of(bias or added, values, scale if bias else _ONE))
    changes: dict[str, Any] = (
        {"has_bias": len(inputs) > 2} if is_a(source, FullConnectionParameter) else {}
    )
    return emit.activation(activation_of(node), editor.redo(source, inputs, **changes)[0])


def scale_earlier(editor: Editor, node: Node) -> Replacement:
    """A factor on attention's scores or keys goes to the weights that make its queries."""
    if is_a(node, MatMulParameter) and len(node.inputs) == 2 and not is_quantized(node):
        a, b = node.inputs
        found = _as_factor(editor.producer(b)) if editor.is_private(b) else None
        scaled = found and _with_factor(editor, a, found.scale)
        return editor.redo(node, [scaled, found.x]) if found and scaled else None
    found = _as_factor(node)
    return _with_factor(editor, found.x, found.scale) if found else None


def _as_factor(node: Node | None) -> Affine | None:
    """Only one that shrinks, so that nothing comes nearer to overflowing."""
    found = _as_affine(node) if node and is_unfused(node) and not is_quantized(node) else None
    if not (node and found) or found.scale.size > 1 or found.offset.any() or not is_float(found.x):
        return None
    keeps_rank = emit.has_same_rank(found.x, node.outputs[0])
    return found if keeps_rank and _LEAST_FACTOR < abs(found.scale.item()) < 1 else None


def _with_factor(editor: Editor, x: Tensor, factor: Array, depth: int = 0) -> Tensor | None:
    """`x` times `factor`, if the constants of a node before it can take that up."""
    node = editor.producer(x) if editor.is_private(x) and depth < _MOST_NODES_BACK else None
    if node is None or len(node.outputs) > 1 or is_quantized(node) or not is_unfused(node):
        return None
    if (axis := channel_axis(node)) is not None and node.op != "LayerNormFusion":
        constants = [
            _scaled(editor, each, 0 if at else axis, factor.ravel())
            for at, each in enumerate(node.inputs[1:])
        ]
        return (
            editor.redo(node, [node.inputs[0], *filter(None, constants)])[0]
            if all(constants)
            else None
        )
    is_linear = is_a(node, MatMulParameter) and len(node.inputs) == 2
    if is_linear or node.params.only_reshapes or node.op == "Transpose":
        scaled = _with_factor(editor, node.inputs[0], factor, depth + 1)
        return scaled and editor.redo(node, [scaled, *node.inputs[1:]])[0]
    return None


def merge_pointwise(editor: Editor, node: Node) -> Replacement:
    """Two 1x1 convolutions with nothing between them become one, if that is no larger."""
    first = editor.producer(node.inputs[0]) if _is_pointwise(editor, node) else None
    if not (first and _is_pointwise(editor, first) and is_unfused(first)):
        return None
    inner, outer = (np.asarray(floats(each.inputs[1]))[:, 0, 0] for each in (first, node))
    if (
        not editor.is_private(node.inputs[0])
        or len(outer) * inner.shape[1] > inner.size + outer.size
    ):
        return None
    biases = [np.asarray(floats(n.inputs[2]) if n.inputs[2:] else 0) for n in (first, node)]
    bias = outer @ (np.zeros(len(inner)) + biases[0]) + biases[1]
    inputs = [first.inputs[0], (outer @ inner)[:, None, None], bias]
    return editor.redo(node, inputs, in_channel=inner.shape[1])


def _is_pointwise(editor: Editor, node: Node) -> bool:
    if not is_a(node, Conv2DParameter) or is_quantized(node) or any(node.params.pad_list):
        return False
    are_plain = all(x.is_constant and x.dtype == FLOAT32 and not x.quant for x in node.inputs[1:])
    form = node.inputs[1].shape[1:3], node.params.stride, node.params.group
    return are_plain and form == ((1, 1), (1, 1), 1) and editor.is_private(node.inputs[1])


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
    scaled = _in_place_of(weight, values, scale)
    scaled.format = weight.format
    return scaled


def _in_place_of(weight: Tensor, values: Array, scale: Array) -> Tensor:
    """One factor on all of a weight is noted, so that training can take it out again."""
    twin = Tensor.constant(values.astype(FLOAT32, copy=False), weight.name)
    if scale.size == 1:
        mark_folded_factor(twin, folded_factor(weight) * scale.item())
    return as_formula(twin) if is_formula(weight) else twin
