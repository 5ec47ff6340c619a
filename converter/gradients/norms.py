"""The gradients of norms. A batch norm keeps its stored statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.gradients.arithmetic import Gradients, unbroadcast
from opulate.graph import Tensor
from opulate.graph.edit.emit import Emitter
from opulate.kernels.operators import norm
from opulate.registry.gradient import reg_gradient
from opulate.schema.dtypes import FLOAT32

_LEAST_EPSILON = 1e-30
"""For the channels of zeros that a device's instance norm is padded with."""


def _of_affine(
    dy: Tensor, x: Tensor, axis: int, weights: Sequence[Tensor], extents: Any = None
) -> list[Tensor]:
    """For `x * scale + offset`, as far as those are given. They start at `axis`."""
    shaped = [emit.reshape(w, extents) if extents else w for w in weights]
    shaped = [emit.along(w, axis, x.ndim) for w in shaped]
    sums = map(unbroadcast, (dy * x, dy), shaped)
    return [dy * shaped[0] if shaped else dy, *map(emit.reshape_like, sums, weights)]


def _of_standardizing(
    dy: Tensor, x: Tensor, axes: range, epsilon: float, weights: Sequence[Tensor], axis: int
) -> Gradients:
    """Spelled out, since a device's LayerNormGrad has an epsilon of its own."""

    def mean(values: Tensor) -> Tensor:
        return emit.reduce("Mean", values, axes, keep=True)

    centred = x - mean(x)
    inverse = 1 / emit.sqrt(mean(centred * centred) + max(epsilon, _LEAST_EPSILON))
    standard = centred * inverse
    dy, *of_weights = _of_affine(dy, standard, axis, weights, emit.dims(x)[axis:])
    return [(dy - mean(dy) - standard * mean(dy * standard)) * inverse, *of_weights]


@reg_gradient(norm.ScaleParameter)
def of_scale(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *weights: Tensor
) -> Gradients:
    return _of_affine(dy, x, params.axis % x.ndim, weights)


@reg_gradient(norm.LayerNormParameter)
def of_layer_norm(
    params: Any, graph: Emitter, dy: Any, y: Any, x: Tensor, *weights: Tensor
) -> Gradients:
    if isinstance(dy, list):
        return None
    axes, shared = range(params.begin_norm_axis % x.ndim, x.ndim), params.begin_params_axis % x.ndim
    return _of_standardizing(dy, x, axes, params.epsilon, weights, shared)


@reg_gradient(norm.InstanceNormParameter)
def of_instance_norm(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *weights: Tensor
) -> Gradients:
    if x.format == "NCHW":
        return None
    return _of_standardizing(dy, x, range(1, x.ndim - 1), params.epsilon, weights, x.ndim - 1)


@reg_gradient(norm.BatchNormParameter, norm.FusedBatchNormParameter)
def of_batch_norm(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *weights: Tensor
) -> Gradients:
    *gain, variance = (emit.reshape(w, [-1]) for w in (*weights[:-3], weights[-1]))
    dx = dy / emit.sqrt(variance + params.epsilon)
    return dx * gain[0] if gain else dx


@reg_gradient(norm.L2NormalizeParameter)
def of_unit_length(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    axes, least = params.axes(x.ndim), max(params.epsilon, norm.LEAST_L2_EPSILON)
    squares = emit.reduce("Sum", x * x, axes, keep=True)
    along = emit.reduce("Sum", dy * y, axes, keep=True) * emit.real(squares > least)
    return (dy - y * along) / emit.sqrt(emit.maximum(squares, least))


@reg_gradient(norm.LrnParameter)
def of_local_response(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    channels = np.arange(emit.fixed_extent(x, -1))
    band = emit.const(abs(channels - channels[:, None]) <= params.depth_radius, FLOAT32)
    divisor = emit.matmul(x * x, band) * params.alpha + params.bias
    shared = emit.matmul(dy * y / divisor, band) * (2 * params.alpha * params.beta)
    dx: Tensor = dy * emit.power(divisor, -params.beta) - x * shared
    return dx
