"""Sums of products of quantised integers, without rounding until the very end.

numpy multiplies integer matrices without BLAS, and slowly. But floats add whole numbers exactly
while they stay small enough, so the float kernels do this work too, in a type that is wide enough.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.kernels.checks import FusedActivation
from opulate.kernels.fused import activation_bounds, apply_activation
from opulate.registry import Site, TensorSpec
from opulate.registry.specs import DYNAMIC_INT8, round_half_away
from opulate.schema.dtypes import FLOAT32, Array, DType

_FLOAT64: DType = np.dtype(np.float64)
_EXACT_IN_FLOAT32 = 1 << 24


class Factor(NamedTuple):
    """An operand as `steps * scale`, with a scale that can be taken out of the sums."""

    steps: Array
    scale: Array
    """Of the rank of `steps`, with extent 1 along the summed axes."""
    is_whole: bool
    """If not, the steps are the reals themselves, and the scale is 1."""


def has_scale(spec: TensorSpec) -> bool:
    """Whether it holds integers that stand for reals, by the file's scale or by DynamicQuant's."""
    return spec.quant is not None or spec.dtype == DYNAMIC_INT8


def quantized_as(real: Array, y: TensorSpec) -> Array:
    return y.quant.quantize(real, y.dtype) if y.quant else real.astype(y.dtype, copy=False)


def real_values(x: Array, spec: TensorSpec) -> Array:
    """The reals that `x` stands for."""
    if x.dtype == DYNAMIC_INT8:
        return np.asarray((x["q"].astype(FLOAT32) - x["zero_point"]) * x["scale"])
    return spec.quant.dequantize(x) if spec.quant else x


def factored(
    x: Array,
    spec: TensorSpec,
    summed: tuple[int, ...],
    arrange: Callable[[Array], Array] = np.asarray,
) -> Factor:
    """`arrange(x)` as the factor of a product that sums over its axes `summed`."""
    if x.dtype == DYNAMIC_INT8:
        steps, scale = x["q"].astype(FLOAT32) - x["zero_point"], x["scale"]
    elif spec.quant:
        steps = x.astype(FLOAT32) - spec.quant.aligned(spec.quant.zero_point, x.ndim).astype(
            FLOAT32
        )
        scale = spec.quant.aligned(spec.quant.scale, x.ndim)
    else:
        return _reals(arrange(x))
    steps = arrange(steps)
    if not scale.ndim or not steps.size:
        return Factor(steps, np.resize(scale, (1,) * steps.ndim), is_whole=True)
    scale = arrange(np.broadcast_to(scale, x.shape))
    axes = {axis % steps.ndim for axis in summed}
    shared = scale[tuple(slice(1 if axis in axes else None) for axis in range(steps.ndim))]
    if (scale != shared).any():
        return _reals(steps * scale)
    return Factor(steps, shared.astype(_FLOAT64), is_whole=True)


def _reals(x: Array) -> Factor:
    return Factor(x.astype(FLOAT32), np.ones((1,) * x.ndim), is_whole=False)


def accumulator_for(peak: float, weights: Array, summed: tuple[int, ...]) -> DType:
    """The float type in which whole numbers up to `peak`, times `weights`, add up exactly."""
    reach = np.abs(weights).sum(summed, _FLOAT64).max(initial=0)
    return FLOAT32 if peak * reach <= _EXACT_IN_FLOAT32 else _FLOAT64


def multipliers(scale: Array, y: TensorSpec) -> Array:
    """What turns sums in units of `scale` into steps of `y`, or into reals if `y` holds those."""
    return np.asarray(scale / y.quant.scale[0] if y.quant else scale, FLOAT32)


def quantized_bounds(activation: FusedActivation, y: TensorSpec) -> tuple[int, int]:
    """The least and greatest integer of `y` that `activation` lets through."""
    assert y.quant is not None
    low, high = y.quant.quantize(np.array(activation_bounds(activation), FLOAT32), y.dtype).tolist()
    return low, high


@dataclass(frozen=True)
class Rescale:
    """From sums to the node's result: bias, scale, rounding, zero point and activation."""

    y: TensorSpec
    activation: FusedActivation
    multiplier: Array
    whole_bias: Array | None
    """In the units of the sums, as the device takes an int32 bias whatever scale it declares."""
    real_bias: Array | None
    """Any other bias, in the units of the result."""

    @classmethod
    def at(
        cls,
        site: Site,
        scale: Array,
        bias: Array | None,
        activation: FusedActivation,
        *,
        is_whole: bool = True,
    ) -> Rescale:
        """For a node whose inputs are two factors and a bias. `scale` is the unit of the sums."""
        y, multiplier = site.outputs[0], multipliers(scale, site.outputs[0])
        if bias is None:
            return cls(y, activation, multiplier, None, None)
        has_fixed_unit = is_whole and all(spec.quant for spec in site.inputs[:2])
        if has_fixed_unit and bias.dtype.kind == "i" and bias.itemsize > 1:
            fits = np.abs(bias.astype(_FLOAT64)).max(initial=0) <= _EXACT_IN_FLOAT32
            return cls(
                y, activation, multiplier, bias.ravel().astype(FLOAT32 if fits else _FLOAT64), None
            )
        return cls(
            y,
            activation,
            multiplier,
            None,
            multipliers(real_values(bias, site.inputs[2]).ravel(), y),
        )

    def __call__(self, sums: Array) -> Array:
        """The result, whose last axis is the bias's. `sums` may be overwritten."""
        if self.whole_bias is not None:
            np.add(sums, self.whole_bias, out=sums, casting="same_kind")
        y = sums.astype(FLOAT32, copy=False)
        y *= self.multiplier
        if self.real_bias is not None:
            y += self.real_bias
        if self.y.quant is None:
            return apply_activation(self.activation, y)
        y = round_half_away(y)
        y += self.y.quant.zero_point[0].astype(FLOAT32)
        return y.clip(*quantized_bounds(self.activation, self.y), out=y).astype(self.y.dtype)


def exact_sums(
    product: Callable[[Array, Array], Array], x: Factor, weights: Factor, summed: tuple[int, ...]
) -> Array:
    """`product` of the two factors' steps. `summed` are the axes of `weights` that it sums over."""
    peak = max(x.steps.max(initial=0), -x.steps.min(initial=0))
    dtype = accumulator_for(float(peak), weights.steps, summed)
    return product(x.steps.astype(dtype, copy=False), weights.steps.astype(dtype, copy=False))
