"""Sums of products of quantised integers, without rounding until the very end.

numpy multiplies integer matrices without BLAS, and slowly. But floats add whole numbers exactly
while they stay small enough, so the float kernels do this work too, in a type that is wide enough.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.kernels.common.checks import FusedActivation
from opulate.kernels.common.fused import activation_bounds
from opulate.registry import Site, TensorSpec
from opulate.registry.specs import DYNAMIC_INT8, round_half_away
from opulate.schema.dtypes import FLOAT32, Array, DType

_FLOAT64: DType = np.dtype(np.float64)
_EXACT_IN_FLOAT32 = 1 << 24


class Factor(NamedTuple):
    """An operand as `steps * scale`, with a scale that can be taken out of the sums."""

    steps: Array
    scale: Array
    """The scale has the rank of `steps`, with extent 1 along the summed axes."""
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


def packed_factor(
    site: Site,
    position: int,
    key: Hashable,
    summed: tuple[int, ...],
    arrange: Callable[[Array], Array],
) -> Factor:
    """A constant input, factored once, in a type that is exact for any value of input 0.

    `key` tells `arrange` from the other ways in which nodes might read the same constant.
    """
    x, constant = site.inputs[0], site.inputs[position]
    peak = peak_of(x)

    def pack() -> Factor:
        factor = factored(constant.value, constant, summed, arrange)
        dtype = accumulator_for(peak, factor.steps, summed)
        return factor._replace(steps=np.ascontiguousarray(factor.steps, dtype))

    return site.packed(constant.value, (key, constant.quant, peak), pack)


def peak_of(spec: TensorSpec) -> float:
    """The most steps that an element can be from zero. A dynamic one's, if its range has zero."""
    if spec.quant is None:
        return 255
    bounds, zero = np.iinfo(spec.dtype), int(spec.quant.zero_point[0])
    return max(bounds.max - zero, zero - bounds.min)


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


class FixedPoint(NamedTuple):
    """The device's scaling: `(sum * multiplier + nudge - (sum < 0) * drop) >> shift`, in int64.

    Like TFLite, it rounds twice: the product to 31 fewer bits with halves going up, then the rest
    of the shift with halves going away from zero. Rounding once would put about one result in a
    few hundred a step off, and deep networks amplify that.
    """

    multiplier: Array
    nudge: Array
    drop: Array
    shift: Array

    @classmethod
    def of(cls, ratio: Array) -> FixedPoint:
        fraction, exponent = np.frexp(ratio.clip(-(2.0**29), 2.0**29))
        multiplier = round_half_away(np.ldexp(fraction, 31 + np.minimum(exponent + 30, 0)))
        shift = 31 - np.maximum(exponent, -30).astype(np.int64)
        drop = (shift > 31) * np.int64(2**31)
        return cls(multiplier.astype(np.int64), (1 << (shift - 1)) + drop // 2, drop, shift)

    def __call__(self, sums: Array) -> Array:
        """Scale int64 `sums`, which fit an int32, in place."""
        drops = sums >> 63
        drops &= self.drop
        sums *= self.multiplier
        sums += self.nudge
        sums -= drops
        sums >>= self.shift
        return sums


@dataclass(frozen=True)
class Rescale:
    """From sums to the node's result: bias, scale, rounding, zero point and activation."""

    y: TensorSpec
    bounds: tuple[float, float]
    multiplier: Array
    whole_bias: Array | None
    """In the units of the sums, as the device takes an int32 bias whatever scale it declares."""
    real_bias: Array | None
    """Any other bias, in the units of the result."""
    fixed_point: FixedPoint | None
    """Stands in for `multiplier` where integers lead to integers."""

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
        y, whole_bias, real_bias, fixed_point = site.outputs[0], None, None, None
        has_fixed_unit = is_whole and all(spec.quant for spec in site.inputs[:2])
        if bias is not None and has_fixed_unit and bias.dtype.kind == "i" and bias.itemsize > 1:
            whole_bias = bias.ravel().astype(np.int64)
        elif bias is not None:
            real_bias = multipliers(real_values(bias, site.inputs[2]).ravel(), y)
        if y.quant and has_fixed_unit and real_bias is None:
            fixed_point = FixedPoint.of(np.atleast_1d(scale / y.quant.scale[0]))
        bounds = quantized_bounds(activation, y) if y.quant else activation_bounds(activation)
        return cls(y, bounds, multipliers(scale, y), whole_bias, real_bias, fixed_point)

    def __call__(self, sums: Array, out: Array | None = None) -> Array:
        """The result, whose last axis is the bias's. `sums` may be overwritten."""
        y = (
            self._in_fixed_point(sums, self.fixed_point)
            if self.fixed_point
            else self._in_floats(sums)
        )
        if self.y.quant:
            y += int(self.y.quant.zero_point[0])
        out = np.empty(y.shape, self.y.dtype) if out is None else out
        np.copyto(out, y.clip(*map(y.dtype.type, self.bounds), out=y), "unsafe")
        return out

    def _in_fixed_point(self, sums: Array, scale: FixedPoint) -> Array:
        whole = sums.astype(np.int64)
        if self.whole_bias is not None:
            whole += self.whole_bias
        if sums.dtype != FLOAT32 and np.abs(whole).max(initial=0) >= 2**31:
            return round_half_away(whole * self.multiplier.astype(_FLOAT64))  # the device wraps
        return scale(whole)

    def _in_floats(self, sums: Array) -> Array:
        y = (sums if self.whole_bias is None else sums + self.whole_bias).astype(
            FLOAT32, copy=False
        )
        y *= self.multiplier
        if self.real_bias is not None:
            y += self.real_bias
        return round_half_away(y) if self.y.quant else y


def exact_sums(
    product: Callable[[Array, Array], Array],
    x: Factor,
    weights: Factor,
    summed: tuple[int, ...],
    packed_for: float = -1,
) -> Array:
    """`product` of the two factors' steps. `summed` are the axes of `weights` that it sums over.

    If `weights` come from `packed_factor`, their type is wide enough for steps up to `packed_for`.
    """
    peak, dtype = max(x.steps.max(initial=0), -x.steps.min(initial=0)), weights.steps.dtype
    if peak > packed_for:
        dtype = accumulator_for(float(peak), weights.steps, summed)
    return product(x.steps.astype(dtype, copy=False), weights.steps.astype(dtype, copy=False))
