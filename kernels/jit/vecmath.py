"""Transcendental functions on float32 vectors, each good to a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from opulate.kernels.jit.ir import FLOAT, I32, Value

_SHIFTER = 1.5 * 2**23
"""Adding this leaves a small float rounded, and its integer in the low bits."""

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def round_small(x: Value) -> Value:
    """The nearest integer, for |x| < 2^22, with no rounding instruction."""
    return (x + _SHIFTER) - _SHIFTER


def _reduced(x: Value) -> tuple[Value, Value]:
    """x = n ln 2 + r: gives n added to the shifter, and (e^r - 1)."""
    shifted = x.fma(1 / math.log(2), _SHIFTER)
    n = shifted - _SHIFTER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return shifted, (r * r).fma(polynomial(r, _EXP_TAIL), r)


def _power_of_two(shifted: Value) -> Value:
    """2^n, and zero for n = -127."""
    return ((shifted.view(I32) + 127) << 23).view(FLOAT)


def exp_of_negative(x: Value) -> Value:
    """e^x for x <= 0. Results too small to be normal floats become zero."""
    shifted, growth = _reduced(x.at_least(-88.0))
    scale = _power_of_two(shifted)
    return growth.fma(scale, scale)


def exp(x: Value) -> Value:
    shifted, growth = _reduced(x.at_least(-104.0).at_most(89.0))
    # 2^n in two halves, so that overflow and underflow happen as they should.
    n = shifted - _SHIFTER
    half = round_small(n * 0.5)
    return (growth + 1.0) * _power_of_two(half + _SHIFTER) * _power_of_two(n - half + _SHIFTER)


def expm1_of_negative(x: Value) -> Value:
    shifted, growth = _reduced(x.at_least(-88.0))
    scale = _power_of_two(shifted)
    return growth.fma(scale, scale - 1.0)


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return small.where(x < 0.0, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    drop = expm1_of_negative(abs(x) * -2.0)
    return (drop / (drop + 2.0)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    x = x.at_least(-_ERF_END).at_most(_ERF_END)
    square = x * x
    ratio = x * polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
    return ratio.at_least(-1.0).at_most(1.0)


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is, as in numpy."""
    return b.where(b.is_nan(), a.at_least(b))


def minimum(a: Value, b: Value) -> Value:
    return b.where(b.is_nan(), a.at_most(b))


def across_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Every lane of the result combines all the lanes of x."""
    lanes = distance = x.type.lanes
    while distance := distance // 2:
        x = combine(x, x.shuffle([lane ^ distance for lane in range(lanes)]))
    return x


# Minimax fits: (e^r - 1 - r) / r^2 on |r| <= ln 2 / 2, and erf(x) / x as a ratio in x^2.
_EXP_TAIL = (0.49999997, 0.16666543, 0.0416672, 0.008366596, 0.0013882506)
_ERF_END = 4.0
_ERF_NUMERATOR = (1.1283791, 0.1935478, 0.05310208, 0.0038834545, 0.0002845672, 1.9867455e-06)
_ERF_DENOMINATOR = (1.0, 0.5048598, 0.1153511, 0.015207472, 0.0011855958, 3.7419864e-05)
