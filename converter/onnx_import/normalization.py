"""Normalisation. RMSNormalization and MeanVarianceNormalization use ONNX's own definitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.onnx_import.values import Value, emit


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = calc.reduce("Mean", x, axes, keep=True)
    deviation = x - mean
    return mean, deviation, calc.reduce("Mean", deviation * deviation, axes, keep=True)


def _channels_last(op: str, x: Value, *operands: Value, **attrs: Any) -> Value:
    image = move.move_axis(x, 1, -1)
    result = emit(op, image, *operands, shape=image.shape, **attrs)
    return move.move_axis(result, -1, 1)


def _are_constant(*values: Value) -> bool:
    return all(value.data is not None for value in values)


@reg_onnx_import("BatchNormalization")
def batch_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    scale, bias, mean, variance = (calc.cast(v, x.dtype) for v in (scale, bias, mean, variance))
    running = []
    if training_mode:
        seen_mean, _, seen_variance = _moments(x, [0, *range(2, x.rank)])
        seen = [move.reshape(moment, [-1]) for moment in (seen_mean, seen_variance)]
        pairs = zip((mean, variance), seen, strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
        mean, variance = seen
    operands = scale, bias, mean, variance
    if x.rank == 4 and scale.rank == 1 and _are_constant(*operands):
        return [_channels_last("FusedBatchNorm", x, *operands, epsilon=epsilon)]
    gain = scale / calc.sqrt(variance + epsilon)
    gain, offset = (move.along(v, 1, x.rank) for v in (gain, bias - mean * gain))
    return [x * gain + offset, *running]


@reg_onnx_import("InstanceNormalization")
def instance_norm(
    node: OnnxNode, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    if x.rank == 4 and _are_constant(scale, bias):
        return _channels_last("InstanceNorm", x, scale, bias, epsilon=epsilon)
    normal = _standardized(x, 2, epsilon)
    return normal * move.along(scale, 1, x.rank) + move.along(bias, 1, x.rank)


def _standardized(x: Value, axis: int, epsilon: float) -> Value:
    _, deviation, variance = _moments(x, range(axis, x.rank))
    return deviation / calc.sqrt(variance + epsilon)


@reg_onnx_import("GroupNormalization")
def group_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups = _standardized(move.reshape(x, [0, num_groups, -1]), 2, epsilon)
    if node.opset < 21:  # scale and bias had an element for each group, not for each channel
        groups = groups * move.along(scale, 1, 3) + move.along(bias, 1, 3)
        return move.reshape(groups, move.shape_of(x))
    normal = move.reshape(groups, move.shape_of(x))
    return normal * move.along(scale, 1, x.rank) + move.along(bias, 1, x.rank)


@reg_onnx_import("LayerNormalization")
def layer_norm(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axis = move.axis_of(x, axis)
    mean, deviation, variance = _moments(x, range(axis, x.rank))
    inverse = 1 / calc.sqrt(variance + epsilon)
    offset = bias or move.full(scale.dims if scale.size else (), 0, x.dtype)
    fits = all(a == b or a < 0 for a, b in zip(x.dims[axis:], scale.dims, strict=False))
    if fits and scale.size and scale.shape == offset.shape and scale.rank == x.rank - axis:
        attrs: dict[str, Any] = {
            "begin_norm_axis": axis,
            "begin_params_axis": axis,
            "elementwise_affine": True,
        }
        y = emit("LayerNormFusion", x, scale, offset, shape=x.shape, epsilon=epsilon, **attrs)
    else:
        y = deviation * inverse * scale + offset
    return [y, mean, inverse]


@reg_onnx_import("LpNormalization")
def lp_norm(node: OnnxNode, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    one_of("p", p, 1, 2)
    norm = calc.reduce("Sum", calc.absolute(x) if p == 1 else x * x, [axis], keep=True)
    norm = norm if p == 1 else calc.sqrt(norm)
    return x / (norm + calc.cast(calc.equal(norm, 0), x.dtype))


@reg_onnx_import("LRN")
def local_response_norm(
    node: OnnxNode,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    if x.rank == 4 and size % 2:
        return _channels_last(
            "LRN", x, depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias
        )
    squares = move.pad_axis(x * x, 1, (size - 1) // 2, size // 2, 0)
    windows = move.unsqueeze(move.arange(move.dim(x, 1)), [1]) + move.arange(size)
    sums = calc.reduce("Sum", move.gather(squares, windows, 1), [2])
    return x / calc.power(sums * (alpha / size) + bias, beta)
