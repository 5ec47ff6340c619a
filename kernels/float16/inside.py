"""The kernels that hold sums or squares in float16 on the way to their result.

They follow the order of MindSpore Lite's arithmetic, and leave out its mistakes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from opulate.kernels.common.fused import apply_activation
from opulate.kernels.float16.arithmetic import LARGEST, Float16
from opulate.kernels.float16.convolution import convolve
from opulate.kernels.operators.activation import ActivationParameter
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.norm import InstanceNormParameter, LayerNormParameter
from opulate.kernels.operators.pool import AvgPoolParameter, divisors
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.softmax import LogSoftmaxParameter, SoftmaxParameter
from opulate.registry import OpParameter, TensorSpec
from opulate.schema.dtypes import FLOAT32, Array

_LANES = 8
_ZERO = np.zeros((), FLOAT32)


@singledispatch
def step_by_step(params: OpParameter, half: Float16, *inputs: Array) -> Sequence[Array] | None:
    """The outputs' elements in any shape, or None if rounding the float32 result is near enough."""
    return None


@step_by_step.register(MatMulParameter)
@step_by_step.register(FullConnectionParameter)
def _product(
    params: MatMulParameter | FullConnectionParameter,
    half: Float16,
    a: Array,
    b: Array,
    bias: Array = _ZERO,
) -> Sequence[Array]:
    left, right = params.arrangers(b.shape)
    y = half.product(left(a), np.ascontiguousarray(right(b)), bias.ravel())
    return [apply_activation(params.activation_type, y)]


@step_by_step.register
def _convolution(
    params: Conv2DParameter, half: Float16, x: Array, weight: Array, bias: Array = _ZERO
) -> Sequence[Array]:
    y = convolve(half, params.sliding(x.shape, weight.shape), x, weight, bias.ravel())
    return [apply_activation(params.activation_type, y)]


@step_by_step.register
def _average_pool(params: AvgPoolParameter, half: Float16, x: Array) -> Sequence[Array]:
    sliding = params.sliding(x.shape)
    sums = half.total((pixels for _, pixels in sliding.taps(x)), _ZERO)
    means = np.clip(sums / half.round(divisors(sliding)), -LARGEST, LARGEST)
    return [apply_activation(params.activation_type, means)]


@step_by_step.register
def _reduction(
    params: ReduceParameter, half: Float16, x: Array, axes: Array | None = None
) -> Sequence[Array] | None:
    """One axis after another. Only whole vectors of a later axis are summed in float16."""
    if params.mode not in ("ReduceSum", "ReduceASum", "ReduceSumSquare", "ReduceL2"):
        return None
    if params.mode == "ReduceSumSquare":
        x = half.round(x * x)
    for axis in params.reduced_axes(x.ndim, None if axes is None else TensorSpec.of(axes)):
        terms = x.reshape(*x.shape[: axis + 1], -1)
        terms = np.abs(terms) if params.mode == "ReduceASum" else terms
        terms = np.moveaxis(terms * terms if params.mode == "ReduceL2" else terms, axis, 0)
        sums, whole = terms.sum(0), terms.shape[-1] // _LANES * _LANES
        if whole:
            sums[..., :whole] = half.total(terms[..., :whole], _ZERO)
        sums = np.sqrt(sums) if params.mode == "ReduceL2" else sums
        x = half.round(sums).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return [x * params.factor]


@step_by_step.register(SoftmaxParameter)
@step_by_step.register(LogSoftmaxParameter)
def _softmax(
    params: SoftmaxParameter | LogSoftmaxParameter, half: Float16, x: Array
) -> Sequence[Array]:
    """Along the last axis, each lane of a vector has a sum of its own."""
    axis = params.along % x.ndim
    x = np.moveaxis(x, axis, 0)
    below = Float16.round(half, x - x.max(0))  # an overflow to -inf does no harm here
    powers = half.round(np.exp(below))
    whole = len(x) // _LANES * _LANES if axis == x.ndim - 1 else 0
    lanes = half.total(powers[:whole].reshape(-1, _LANES, *x.shape[1:]), _ZERO)
    total = half.total(powers[whole:], half.round(lanes.sum(0)) if whole else _ZERO)
    y = below - np.log(total) if isinstance(params, LogSoftmaxParameter) else powers / total
    return [np.moveaxis(y, 0, axis)]


@step_by_step.register
def _layer_norm(
    params: LayerNormParameter, half: Float16, x: Array, *weights: Array
) -> Sequence[Array]:
    """The variance is the mean square less the square of the rounded mean."""
    axes = tuple(range(params.begin_norm_axis % x.ndim, x.ndim))
    mean = half.round(x.mean(axes, keepdims=True))
    variance = half.round((x * x).mean(axes, keepdims=True) - mean * mean)
    # A flat row has a large inverse, which no scale on the input would mend.
    inverse = Float16.round(half, 1 / np.sqrt(variance + params.epsilon))
    y = half.round(half.round(x - mean) * inverse)
    for apply, weight in zip((np.multiply, np.add), weights, strict=False):
        y = half.round(apply(y, weight.reshape(params.weight_shape(x.shape, weight.shape))))
    return [y, mean, variance]


@step_by_step.register
def _instance_norm(
    params: InstanceNormParameter, half: Float16, x: Array, *weights: Array
) -> Sequence[Array] | None:
    """Channels that fill no vector are normalised in float32."""
    if x.ndim != 4 or x.shape[3] < _LANES or len(weights) != 2:
        return None
    gamma, beta = (weight.ravel() for weight in weights)
    mean, mean_square = (half.round(power.mean((1, 2), keepdims=True)) for power in (x, x * x))
    variance = half.round(half.round(mean_square - mean * mean) + params.epsilon)
    gain = Float16.round(half, gamma / np.sqrt(variance))
    return [half.round(x - mean) * gain + beta]


@step_by_step.register
def _activation(params: ActivationParameter, half: Float16, x: Array) -> Sequence[Array] | None:
    if params.activation_type == "TANH":  # a quotient of polynomials
        return [np.where(np.isinf(x), np.nan, np.tanh(x))]
    if params.activation_type == "SOFTPLUS":  # beyond 88, float32 would overflow too
        return [np.log1p(half.round(np.exp(np.minimum(x, 88))))]
    return None
