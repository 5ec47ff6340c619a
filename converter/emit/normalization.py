"""Normalisation layers. Channels come first."""

from __future__ import annotations

from typing import Any

from opulate.converter import emit
from opulate.converter.emit.windows import on_image
from opulate.graph import Tensor


def _are_constant(*values: Tensor) -> bool:
    return all(value.data is not None for value in values)


def _standardized_channels(x: Tensor, epsilon: float) -> Tensor:
    """Centred first: a channel's mean is often far from zero, where a device's layer norm fails."""
    axes = range(2, x.ndim)
    return emit.standardized(x - emit.reduce("Mean", x, axes, keep=True), axes, epsilon)


def batch_moments(x: Tensor) -> list[Tensor]:
    """Each channel's mean and variance over the batch, as in training."""
    axes = [0, *range(2, x.ndim)]
    return [emit.squeeze(moment, axes) for moment in emit.moments(x, axes)[::2]]


def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    operands = scale, bias, mean, variance
    if x.ndim == 4 and scale.ndim == 1 and _are_constant(*operands):
        return on_image("FusedBatchNorm", x, *operands, epsilon=epsilon)
    gain = scale / emit.sqrt(variance + epsilon)
    gain, offset = (emit.along(v, 1, x.ndim) for v in (gain, bias - mean * gain))
    return x * gain + offset


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if x.ndim == 4 and _are_constant(scale, bias):
        return on_image("InstanceNorm", x, scale, bias, epsilon=epsilon)
    normal = _standardized_channels(x, epsilon)
    return normal * emit.along(scale, 1, x.ndim) + emit.along(bias, 1, x.ndim)


def group_norm(x: Tensor, groups: int, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    normal = _standardized_channels(emit.reshape(x, [0, groups, -1]), epsilon)
    normal = emit.reshape(normal, emit.shape_of(x))
    return normal * emit.along(scale, 1, x.ndim) + emit.along(bias, 1, x.ndim)


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float
) -> list[Tensor]:
    """Over the axes from `axis` on. The mean and the inverse deviation follow the result."""
    axis = emit.axis_of(x, axis)
    mean, deviation, variance = emit.moments(x, range(axis, x.ndim))
    inverse = 1 / emit.sqrt(variance + epsilon)
    offset = bias or emit.full(
        emit.known_shape(scale) if emit.known_size(scale) else (), 0, x.dtype
    )
    fits = all(
        (
            a == b or a < 0
            for a, b in zip(emit.known_shape(x)[axis:], emit.known_shape(scale), strict=False)
        )
    )
    if (
        fits
        and emit.known_size(scale)
        and (scale.shape == offset.shape)
        and (scale.ndim == x.ndim - axis)
    ):
        attrs: dict[str, Any] = {
            "begin_norm_axis": axis,
            "begin_params_axis": axis,
            "elementwise_affine": True,
        }
        y = emit.add("LayerNormFusion", x, scale, offset, epsilon=epsilon, **attrs)
    else:
        y = deviation * inverse * scale + offset
    return [y, mean, inverse]


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if x.ndim == 4 and size % 2:
        return on_image("LRN", x, depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias)
    squares = emit.pad_axis(x * x, 1, (size - 1) // 2, size // 2, 0)
    windows = emit.unsqueeze(emit.arange(emit.dim(x, 1)), [1]) + emit.arange(size)
    sums = emit.reduce("Sum", emit.gather(squares, windows, 1), [2])
    return x / emit.power(sums * (alpha / size) + bias, beta)
