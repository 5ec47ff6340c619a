"""Element-wise functions, many of which no primitive computes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import halves
from opulate.converter.emit.windows import on_image
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, UNRANKED, DType


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The lowest power comes first."""
    result = emit.const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


# erfc(z) exp(z²) / t in powers of t = 1 / (1 + z/2), fitted for z up to 10.5 to within 2e-8.
_ERFC_TAIL = (
    *(0.282090179, 0.282210031, 0.245643993, 0.182709986, 0.0661106644, 0.00667708941),
    *(0.0270421278, -0.344781384, 0.420805183, -0.207158023, 0.0386501649),
)


def _erfc(x: Tensor) -> Tensor:
    """Not 1 - erf, which is 0 from 4 on. The bound keeps the square within float16."""
    size = emit.minimum(emit.absolute(x), 100)
    t = 1 / (size * 0.5 + 1)
    tail = emit.exp(-emit.square(size)) * t * _polynomial(t, _ERFC_TAIL)
    return emit.where(x < 0, 2 - tail, tail)


def expm1(x: Tensor) -> Tensor:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
    return emit.where(emit.absolute(x) < 0.35, series, emit.exp(x) - 1)


def _atan(x: Tensor) -> Tensor:
    """Reflect into [0, 1], halve the angle, and sum the series, which is then short."""
    size = emit.absolute(x)
    t = emit.minimum(size, 1 / size)
    t = t / (emit.sqrt(t * t + 1) + 1)
    angle = t * _polynomial(t * t, [2 * (-1) ** n / (2 * n + 1) for n in range(9)])
    return emit.where(size > 1, math.pi / 2 - angle, angle) * emit.sign(x)


def _half_exp(x: Tensor) -> Tensor:
    """e^|x| / 2, which overflows no sooner than cosh does."""
    return emit.exp(emit.absolute(x) - math.log(2))


def _sinh(x: Tensor) -> Tensor:
    series = x * _polynomial(x * x, [1 / math.factorial(n) for n in range(1, 11, 2)])
    half = _half_exp(x)
    return emit.where(emit.absolute(x) < 1, series, (half - 0.25 / half) * emit.sign(x))


def _cosh(x: Tensor) -> Tensor:
    half = _half_exp(x)
    return half + 0.25 / half


_SQUARE_DWARFS_ONE = 1e8


def _asinh(x: Tensor) -> Tensor:
    size = emit.absolute(x)
    near = emit.log1p(size + size * size / (emit.sqrt(size * size + 1) + 1))
    return emit.where(size > _SQUARE_DWARFS_ONE, emit.log(size) + math.log(2), near) * emit.sign(x)


def _acosh(x: Tensor) -> Tensor:
    near = emit.log1p(x - 1 + emit.sqrt(x - 1) * emit.sqrt(x + 1))
    return emit.where(x > _SQUARE_DWARFS_ONE, emit.log(x) + math.log(2), near)


UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": emit.absolute,
    "Acos": lambda x: 2 * _atan(emit.sqrt((1 - x) / (1 + x))),
    "Acosh": _acosh,
    "Asin": lambda x: _atan(x / emit.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda x: (emit.log1p(x) - emit.log1p(-x)) * 0.5,
    "BitwiseNot": lambda x: np.invert(np.zeros((), x.dtype)) - x,
    "Ceil": emit.ceil,
    "Cos": emit.cos,
    "Cosh": _cosh,
    "Erf": lambda x: emit.cast(emit.add("Erf", emit.real(x)), x.dtype),
    "Exp": emit.exp,
    "Expm1": expm1,
    "Floor": emit.floor,
    "IsNaN": lambda x: emit.not_equal(x, x),
    "Log": emit.log,
    "Log1p": emit.log1p,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Reciprocal": lambda x: emit.add("Reciprocal", x),
    "Round": emit.rint,
    "Sign": emit.sign,
    "Sin": emit.sin,
    "Sinh": _sinh,
    "Sqrt": emit.sqrt,
    "Tan": lambda x: emit.sin(x) / emit.cos(x),
}
"""By their names in ONNX."""

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = UNARY | {
    "Erfc": _erfc,
    "IsFinite": lambda x: emit.absolute(x) < np.inf,
    "IsInf": lambda x: emit.equal(emit.absolute(x), np.inf),
    "Rsqrt": lambda x: emit.add("Reciprocal", emit.sqrt(x)),  # a device only approximates Rsqrt
    "Square": emit.square,
}

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Mish": lambda x: x * emit.activation("TANH", emit.activation("SOFTPLUS", x)),
    "Relu": lambda x: emit.clamp(x, 0, np.inf),
    "Relu6": lambda x: emit.clamp(x, 0, 6),
    "Selu": lambda x: emit.activation("ELU", x, alpha=1.6732631921768188) * 1.0507010221481323,
    "Sigmoid": lambda x: emit.activation("SIGMOID", x),
    "Softplus": lambda x: emit.activation("SOFTPLUS", x),
    "Softsign": emit.softsign,
    "Swish": lambda x: emit.activation("SWISH", x),
    "Tanh": lambda x: emit.activation("TANH", emit.real(x)),
}


def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = emit.real(y), emit.real(x)
    angle = _atan(emit.where(emit.equal(y, 0), y, y / x))
    return emit.where(1 / x < 0, angle + emit.where(1 / y < 0, -math.pi, math.pi), angle)


def truncated(x: Tensor) -> Tensor:
    return emit.where(x < 0, emit.ceil(x), emit.floor(x)) if x.dtype.kind == "f" else x


def divided_or_zero(a: Tensor, b: Tensor) -> Tensor:
    is_zero = emit.equal(b, 0)
    return emit.where(is_zero, 0, a / emit.where(is_zero, 1, b))


def converted(x: Tensor, to: DType) -> Tensor:
    """A source's Cast. float16 is held as float32, with its values rounded."""
    return halves.to_float16(x) if to == np.float16 else emit.cast(x, to)


def reduced_truth(mode: str, x: Tensor, axes: Sequence[int] | None, keep: bool) -> Tensor:
    """Whether "All" or "Any" are true."""
    return emit.reduce("Min" if mode == "All" else "Max", emit.cast(x, INT32), axes, keep) > 0


def power(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind == "f" or exponent.dtype.kind == "f":
        base = emit.real(x)
        return emit.cast(emit.power(base, emit.cast(exponent, base.dtype)), x.dtype)
    # float32 would round integers from 2^24 up, so square and multiply instead.
    exponent = emit.cast(exponent, x.dtype)
    # What a result does not need is left at 1, so that only a true overflow stops a run.
    remaining, result = emit.absolute(exponent), x * 0 + 1
    square = emit.where(exponent < 0, emit.clip(x, -1, 1), x)
    is_known = remaining.data is not None
    for _ in range(max(emit.ints(remaining, "it"), default=0).bit_length() if is_known else 5):
        is_odd, remaining = emit.equal(remaining % 2, 1), remaining / 2
        result = emit.where(is_odd, result * emit.where(is_odd, square, 1), result)
        square = emit.where(remaining > 0, square, 1)
        square = square * square
    if not is_known:  # a higher power fits 32 bits only if its base is -1, 0 or 1
        result = emit.where(remaining > 0, result * square, result)
    result = result + exponent * 0
    return emit.where(exponent < 0, emit.where(emit.absolute(x) > 1, 0, result), result)


def fake_quantized(x: Tensor, least: float, most: float, bits: int, is_narrow: bool) -> Tensor:
    low, high = np.float32(least), np.float32(most)
    emit.require(
        -np.inf < low < high < np.inf, f"min and max must be a range, found {low} and {high}"
    )
    emit.require(2 <= bits <= 16, f"num_bits must be from 2 to 16, found {bits}")
    top = np.float32((1 << bits) - 1 - is_narrow)
    scale = (high - low) / top
    zero = np.floor(np.clip(-low / scale, 0, top) + np.float32(0.5))
    inside = emit.clamp(x, float(-zero * scale), float((top - zero) * scale))
    steps: Tensor = (inside + zero * scale) * (1 / scale)
    rounded = emit.floor(steps + 0.5)
    return (rounded - float(zero)) * float(scale)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """By a primitive if there is one slope, or one for each channel on axis 1."""
    if slope.data is not None and x.shape != UNRANKED and x.dtype.kind == "f":
        if slope.size == 1 and slope.ndim <= x.ndim:
            return emit.activation("LEAKY_RELU", x, alpha=slope.data.item())
        if x.ndim == 4 and slope.shape[-3:] == (slope.size, 1, 1):
            return on_image("PReLUFusion", x, emit.reshape(slope, [-1]))
    return emit.prelu(x, slope)
