"""Batch, layer, instance, group, L2 and Lp normalisation; LRN and ScaleFusion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from opulate.kernels.common.checks import (
    FusedActivation,
    NonNegative,
    Positive,
    checked_axis,
    require,
    require_kind,
)
from opulate.kernels.common.elementwise import broadcasts_to, buffer_for, common_type
from opulate.kernels.common.formulas import Value, averaged, reshaped
from opulate.kernels.common.fused import apply_activation
from opulate.kernels.operators.reduce import sum_over
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.lowering import Graph
from opulate.schema.dtypes import FLOAT32, Array, Shape, type_id_of

Epsilon: TypeAlias = Annotated[float, Field(ge=0)]

LEAST_L2_EPSILON = 1e-6


class _NormParameter(OpParameter):
    def flops(self, site: Site) -> int:
        return 5 * site.outputs[0].size

    def keeps_samples_apart(self, site: Site) -> bool:
        x, *weights = site.inputs
        is_fixed = all(spec.value is not None for spec in weights)
        return is_fixed and x.ndim > 1 and not self._involves_axis_0(x.ndim, weights)

    def _involves_axis_0(self, rank: int, weights: Sequence[TensorSpec]) -> bool:
        return False


def _check_channels(
    x: TensorSpec, axis: int, least_rank: int, **weights: TensorSpec | None
) -> None:
    require_kind(x, "f")
    require(x.ndim >= least_rank, f"x must have rank {least_rank} or more: {list(x.shape)}")
    for name, spec in weights.items():
        if spec is not None:
            require_kind(spec, "f", name)
            require(
                spec.size in (1, x.shape[axis]),
                f"{name} must have a value for each of the {x.shape[axis]} channels, "
                f"found shape {list(spec.shape)}",
            )


def _standardize(x: Array, axes: Sequence[int], epsilon: float, y: Array) -> tuple[Array, Array]:
    """Write x with mean 0 and variance 1 to y, and return the mean and variance that it had."""
    count = math.prod(x.shape[axis] for axis in axes)
    mean = sum_over(x, axes) / count
    np.subtract(x, mean, out=y)
    variance = sum_over(np.square(y), axes) / count
    y *= 1 / np.sqrt(variance + epsilon)
    return mean, variance


def _per_channel(y: Array, axis: int, gamma: Array | None, beta: Array | None) -> Array:
    shape = (-1,) + (1,) * (y.ndim - 1 - axis)
    if gamma is not None:
        y *= gamma.reshape(shape)
    if beta is not None:
        y += beta.reshape(shape)
    return y


@reg_populate("BatchNorm")
class BatchNormParameter(_NormParameter):
    epsilon: Epsilon = 0.0
    is_training: bool = False


@reg_shape(BatchNormParameter)
def batch_norm_shape(
    params: BatchNormParameter, x: TensorSpec, mean: TensorSpec, variance: TensorSpec
) -> TensorSpec:
    _check_channels(x, -1, 1, mean=mean, variance=variance)
    return x.like()


@reg_kernel(BatchNormParameter)
def batch_norm(
    params: BatchNormParameter, x: Array, mean: Array, variance: Array, *, out: Array | None = None
) -> Array:
    y = np.subtract(x, mean.ravel(), out=buffer_for(out, x))
    return _per_channel(y, x.ndim - 1, 1 / np.sqrt(variance + params.epsilon), None)


@reg_populate("FusedBatchNorm")
class FusedBatchNormParameter(_NormParameter):
    """Outputs after the first, which only training fills in, repeat the inputs after the first."""

    running_inputs = (3, 4)

    epsilon: Epsilon = 0.0001
    momentum: float = 0.9
    """The share of a batch in the running statistics."""
    mode: int = 0
    """If set, it trains on a batch's statistics even when its scale and offset are frozen."""

    def in_training(self, graph: Graph, inputs: Sequence[Value], key: Value) -> Sequence[Value]:
        x, scale, offset, *running = inputs
        axes, channels = range(x.ndim - 1), (scale.size,)
        mean = averaged(graph, x, axes)
        centred = x - mean
        variance = averaged(graph, centred * centred, axes)
        factor = reshaped(graph, scale, channels) * graph.add("Rsqrt", variance + self.epsilon)
        y = centred * factor + reshaped(graph, offset, channels)
        mean, variance = (reshaped(graph, moment, channels) for moment in (mean, variance))
        estimate = variance
        if x.ndim != 2:  # the device corrects the bias only for images
            count = graph.add("Cast", graph.add("Size", x), type_id_of(FLOAT32)) / scale.size
            estimate = variance * (count / graph.add("Maximum", count - 1, 1.0))
        moved = (
            old + (reshaped(graph, new, old.shape) - old) * self.momentum
            for old, new in zip(running, (mean, estimate), strict=True)
        )
        return [y, scale, offset, mean, variance, *moved]


@reg_shape(FusedBatchNormParameter)
def fused_batch_norm_shape(
    params: FusedBatchNormParameter,
    x: TensorSpec,
    scale: TensorSpec,
    offset: TensorSpec,
    mean: TensorSpec,
    variance: TensorSpec,
) -> list[TensorSpec]:
    _check_channels(x, -1, 1, scale=scale, offset=offset, mean=mean, variance=variance)
    return [spec.like() for spec in (x, scale, offset, mean, variance)]


@reg_kernel(FusedBatchNormParameter)
def fused_batch_norm(
    params: FusedBatchNormParameter,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    out: Array | None = None,
) -> list[Array]:
    y = np.subtract(x, mean.ravel(), out=buffer_for(out, x))
    factor = scale.ravel() / np.sqrt(variance.ravel() + params.epsilon)
    return [_per_channel(y, x.ndim - 1, factor, offset), scale, offset, mean, variance]


@reg_populate("LayerNormFusion")
class LayerNormParameter(_NormParameter):
    begin_norm_axis: int = 0
    epsilon: Epsilon = 1e-5
    elementwise_affine: bool = False
    """Not consulted: gamma and beta apply if they are there."""
    begin_params_axis: int = 0

    def weight_shape(self, x: Shape, weight: Shape) -> Shape:
        """The shape in which gamma or beta broadcasts against x."""
        expected = x[self.begin_params_axis :]
        return expected if math.prod(expected) == math.prod(weight) else weight

    def _involves_axis_0(self, rank: int, weights: Sequence[TensorSpec]) -> bool:
        axes = self.begin_norm_axis % rank, self.begin_params_axis % rank
        return 0 in axes or any(spec.ndim >= rank for spec in weights)


@reg_shape(LayerNormParameter)
def layer_norm_shape(
    params: LayerNormParameter,
    x: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
) -> list[TensorSpec]:
    require_kind(x, "f")
    first = checked_axis(params.begin_norm_axis, x.ndim, "begin_norm_axis")
    expected = x.shape[checked_axis(params.begin_params_axis, x.ndim, "begin_params_axis") :]
    for name, spec in ("gamma", gamma), ("beta", beta):
        if spec is not None:
            require_kind(spec, "f", name)
            require(
                broadcasts_to(params.weight_shape(x.shape, spec.shape), x.shape),
                f"{name} must have shape {list(expected)}, found {list(spec.shape)}",
            )
    return [x.like(), x.like(x.shape[:first]), x.like(x.shape[:first])]


@reg_kernel(LayerNormParameter)
def layer_norm(
    params: LayerNormParameter,
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    out: Array | None = None,
) -> list[Array]:
    y, first = buffer_for(out, x), params.begin_norm_axis % x.ndim
    moments = _standardize(x, range(first, x.ndim), params.epsilon, y)
    if gamma is not None:
        y *= gamma.reshape(params.weight_shape(x.shape, gamma.shape))
    if beta is not None:
        y += beta.reshape(params.weight_shape(x.shape, beta.shape))
    return [y, *(moment.reshape(x.shape[:first]) for moment in moments)]


def channel_axis_of(x: TensorSpec) -> int:
    """Where InstanceNorm and GroupNormFusion find the channels: the tensor's own format says."""
    return 1 if x.format == "NCHW" else x.ndim - 1


@reg_populate("InstanceNorm")
class InstanceNormParameter(_NormParameter):
    epsilon: Epsilon = 0.0


@reg_populate("GroupNormFusion")
class GroupNormParameter(_NormParameter):
    num_groups: Positive
    epsilon: Epsilon = 1e-5
    affine: bool = True
    """Not consulted: gamma and beta apply if they are there."""


@reg_shape(InstanceNormParameter, GroupNormParameter)
def group_norm_shape(
    params: InstanceNormParameter | GroupNormParameter,
    x: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
) -> TensorSpec:
    axis = channel_axis_of(x)
    _check_channels(x, axis, 2, gamma=gamma, beta=beta)
    if isinstance(params, GroupNormParameter):
        require(
            x.shape[axis] % params.num_groups == 0,
            f"num_groups {params.num_groups} does not divide the {x.shape[axis]} channels",
        )
    return x.like()


@reg_kernel(InstanceNormParameter, GroupNormParameter)
def group_norm(
    params: InstanceNormParameter | GroupNormParameter,
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    site: Site,
    out: Array | None = None,
) -> Array:
    y, axis = buffer_for(out, x), channel_axis_of(site.inputs[0])
    if y.size == 0:
        return y
    groups = params.num_groups if isinstance(params, GroupNormParameter) else x.shape[axis]
    shape = len(x), math.prod(x.shape[1:axis]), groups, -1
    axes = (3,) if axis == 1 else (1, 3)
    _standardize(x.reshape(shape), axes, params.epsilon, y.reshape(shape))
    return _per_channel(y, axis, gamma, beta)


@reg_populate("L2NormalizeFusion")
class L2NormalizeParameter(_NormParameter):
    axis: tuple[int, ...] = ()
    """With none, all."""
    epsilon: Epsilon = 0.0
    activation_type: FusedActivation = "NO_ACTIVATION"

    def axes(self, rank: int) -> list[int]:
        return sorted({checked_axis(axis, rank) for axis in self.axis or range(rank)})

    def _involves_axis_0(self, rank: int, weights: Sequence[TensorSpec]) -> bool:
        return 0 in self.axes(rank)


@reg_shape(L2NormalizeParameter)
def l2_normalize_shape(params: L2NormalizeParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    params.axes(x.ndim)
    return x.like()


@reg_kernel(L2NormalizeParameter)
def l2_normalize(params: L2NormalizeParameter, x: Array, *, out: Array | None = None) -> Array:
    y = buffer_for(out, x)
    squares = sum_over(np.square(x, out=y), params.axes(x.ndim))
    np.divide(x, np.sqrt(np.maximum(squares, max(params.epsilon, LEAST_L2_EPSILON))), out=y)
    return apply_activation(params.activation_type, y)


@reg_populate("LpNormalization")
class LpNormalizationParameter(_NormParameter):
    """x over its norm. Where the norm is 0, so is the result."""

    axis: int = 0
    p: Literal[1, 2]

    def _involves_axis_0(self, rank: int, weights: Sequence[TensorSpec]) -> bool:
        return self.axis % rank == 0


@reg_shape(LpNormalizationParameter)
def lp_normalize_shape(params: LpNormalizationParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    checked_axis(params.axis, x.ndim)
    return x.like()


@reg_kernel(LpNormalizationParameter)
def lp_normalize(params: LpNormalizationParameter, x: Array) -> Array:
    norm = sum_over(np.abs(x) ** params.p, [params.axis % x.ndim]) ** (1 / params.p)
    return np.where(norm == 0, 0, x / norm)


@reg_populate("LRN")
class LrnParameter(_NormParameter):
    """x / (bias + alpha * sum of squares) ** beta, over `depth_radius` channels either way."""

    depth_radius: NonNegative = 0
    bias: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0
    norm_region: str | None = None
    """Not consulted."""


@reg_shape(LrnParameter)
def lrn_shape(params: LrnParameter, x: TensorSpec) -> TensorSpec:
    _check_channels(x, -1, 1)
    return x.like()


@reg_kernel(LrnParameter)
def lrn(params: LrnParameter, x: Array, *, out: Array | None = None) -> Array:
    y, squares = buffer_for(out, x), np.square(x)
    np.copyto(y, squares)
    for distance in range(1, min(params.depth_radius + 1, x.shape[-1], x.size)):
        y[..., distance:] += squares[..., :-distance]
        y[..., :-distance] += squares[..., distance:]
    y *= params.alpha
    y += params.bias
    y **= -params.beta
    y *= x
    return y


@reg_populate("ScaleFusion")
class ScaleParameter(_NormParameter):
    """x * scale + offset, where the axes of both line up with those of x from `axis` on."""

    axis: int = 0
    activation_type: FusedActivation = "NO_ACTIVATION"

    def weight_shape(self, x: Shape, weight: Shape) -> Shape:
        """The shape in which scale or offset broadcasts against x."""
        if math.prod(weight) == 1:
            return ()
        spare = len(x) - checked_axis(self.axis, len(x)) - len(weight)
        require(
            spare >= 0 and broadcasts_to(weight + (1,) * spare, x),
            f"scale and offset must match shape {list(x)} from axis {self.axis} on, "
            f"found {list(weight)}",
        )
        return weight + (1,) * spare

    def flops(self, site: Site) -> int:
        return (len(site.inputs) - 1) * site.outputs[0].size

    def _involves_axis_0(self, rank: int, weights: Sequence[TensorSpec]) -> bool:
        return self.axis % rank == 0

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def fuses_activation(self) -> bool:
        return True


@reg_shape(ScaleParameter)
def scale_shape(
    params: ScaleParameter, x: TensorSpec, scale: TensorSpec, offset: TensorSpec | None = None
) -> TensorSpec:
    specs = [x, scale] if offset is None else [x, scale, offset]
    for name, spec in zip(("x", "scale", "offset"), specs, strict=False):
        require_kind(spec, "fiu", name)
    for spec in specs[1:]:
        params.weight_shape(x.shape, spec.shape)
    return x.like(dtype=common_type(specs))


@reg_kernel(ScaleParameter)
def scale_(
    params: ScaleParameter,
    x: Array,
    scale: Array,
    offset: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    y = buffer_for(out, x, dtype=common_type([x, scale] if offset is None else [x, scale, offset]))
    np.multiply(x, scale.reshape(params.weight_shape(x.shape, scale.shape)), out=y)
    if offset is not None:
        y += offset.reshape(params.weight_shape(x.shape, offset.shape))
    return apply_activation(params.activation_type, y)
