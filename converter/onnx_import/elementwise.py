"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opulate.converter.onnx_import import calc
from opulate.converter.onnx_import.activations import as_log_softmax
from opulate.converter.onnx_import.calc import absolute, exp, log1p, sqrt, where
from opulate.converter.onnx_import.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.onnx_import.values import Value, binary, const, emit
from opulate.schema.dtypes import BOOL, DType
from opulate.schema.errors import ConversionError


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _sign(x: Value) -> Value:
    positive = where(x > 0, const(1, x.dtype), x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def expm1(x: Value) -> Value:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
    return where(absolute(x) < 0.35, series, exp(x) - 1)


def _atan(x: Value) -> Value:
    """Reflect into [0, 1], halve the angle, and sum the series, which is then short."""
    size = absolute(x)
    t = calc.minimum(size, 1 / size)
    t = t / (sqrt(t * t + 1) + 1)
    angle = t * _polynomial(t * t, [2 * (-1) ** n / (2 * n + 1) for n in range(9)])
    return where(size > 1, math.pi / 2 - angle, angle) * _sign(x)


def _half_exp(x: Value) -> Value:
    """e^|x| / 2, which overflows no sooner than cosh does."""
    return exp(absolute(x) - math.log(2))


def _sinh(x: Value) -> Value:
    series = x * _polynomial(x * x, [1 / math.factorial(n) for n in range(1, 11, 2)])
    half = _half_exp(x)
    return where(absolute(x) < 1, series, (half - 0.25 / half) * _sign(x))


def _cosh(x: Value) -> Value:
    half = _half_exp(x)
    return half + 0.25 / half


_SQUARE_DWARFS_ONE = 1e8


def _asinh(x: Value) -> Value:
    size = absolute(x)
    near = log1p(size + size * size / (sqrt(size * size + 1) + 1))
    return where(size > _SQUARE_DWARFS_ONE, calc.log(size) + math.log(2), near) * _sign(x)


def _acosh(x: Value) -> Value:
    near = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return where(x > _SQUARE_DWARFS_ONE, calc.log(x) + math.log(2), near)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": absolute,
    "Acos": lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))),
    "Acosh": _acosh,
    "Asin": lambda x: _atan(x / sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "BitwiseNot": lambda x: np.invert(np.zeros((), x.dtype)) - x,
    "Ceil": calc.ceil,
    "Cos": calc.cos,
    "Cosh": _cosh,
    "Erf": lambda x: calc.cast(calc.erf(calc.real(x)), x.dtype),
    "Exp": exp,
    "Expm1": expm1,
    "Floor": calc.floor,
    "IsNaN": lambda x: calc.not_equal(x, x),
    "Log": calc.log,
    "Log1p": log1p,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Reciprocal": lambda x: emit("Reciprocal", x, shape=x.shape, fold=np.reciprocal),
    "Round": calc.rint,
    "Sign": _sign,
    "Sin": calc.sin,
    "Sinh": _sinh,
    "Sqrt": sqrt,
    "Tan": lambda x: calc.sin(x) / calc.cos(x),
}

_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Div": operator.truediv,
    "Equal": calc.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": operator.or_,
    "Sub": lambda a, b: as_log_softmax(a, b) or a - b,
    "Xor": calc.not_equal,
}


@reg_onnx_import(*_UNARY)
def unary(node: OnnxNode, x: Value) -> Value:
    return _UNARY[node.op](x)


@reg_onnx_import(*_BINARY)
def pairwise(node: OnnxNode, a: Value, b: Value) -> Value:
    return _BINARY[node.op](a, b)


@reg_onnx_import("Sum", "Mean")
def accumulate(node: OnnxNode, first: Value, *others: Value) -> Value:
    total = calc.total([first, *others])
    return total if node.op == "Sum" else total / (len(others) + 1)


@reg_onnx_import("Max", "Min")
def extremum(node: OnnxNode, first: Value, *others: Value) -> Value:
    return functools.reduce(calc.maximum if node.op == "Max" else calc.minimum, others, first)


@reg_onnx_import("Mod")
def modulo(node: OnnxNode, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return binary("Mod", np.fmod, a, b) if fmod else a % b


@reg_onnx_import("Pow")
def power(node: OnnxNode, x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f" or exponent.dtype.kind == "f":
        base = calc.real(x)
        return calc.cast(calc.power(base, calc.cast(exponent, base.dtype)), x.dtype)
    # float32 would round integers from 2^24 up, so square and multiply instead.
    exponent = calc.cast(exponent, x.dtype)
    remaining, result, square = absolute(exponent), x * 0 + 1, x
    is_known = remaining.data is not None
    for _ in range(max(remaining.ints("it"), default=0).bit_length() if is_known else 5):
        result = where(calc.equal(remaining % 2, 1), result * square, result)
        remaining, square = remaining / 2, square * square
    if not is_known:  # a higher power fits 32 bits only if its base is -1, 0 or 1
        result = where(remaining > 0, result * square, result)
    result = result + exponent * 0
    return where(exponent < 0, where(absolute(x) > 1, 0, result), result)


@reg_onnx_import("IsInf")
def is_inf(
    node: OnnxNode, x: Value, *, detect_negative: int = 1, detect_positive: int = 1
) -> Value:
    if detect_negative and detect_positive:
        return calc.equal(absolute(x), np.inf)
    return calc.equal(x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@reg_onnx_import("Where")
def choose(node: OnnxNode, condition: Value, a: Value, b: Value) -> Value:
    if condition.dtype != BOOL:
        raise ConversionError(f"expected a bool condition, found {condition.dtype}")
    return where(condition, a, b)


def _check_rounding(to: DType, saturate: int, round_mode: str) -> None:
    one_of("round_mode", round_mode, "up", "down", "nearest")
    if to.name.startswith(("float8_", "float4_", "float6_")):
        raise ConversionError(f"a .ms model cannot compute with the type {to.name}")


@reg_onnx_import("Cast")
def cast(
    node: OnnxNode, x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up"
) -> Value:
    _check_rounding(to, saturate, round_mode)
    return calc.cast(x, to)


@reg_onnx_import("CastLike")
def cast_like(
    node: OnnxNode, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return cast(node, x, to=like.dtype, saturate=saturate, round_mode=round_mode)
