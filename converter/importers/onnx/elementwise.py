"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import functions
from opulate.converter.importers.narrowing import Narrowing
from opulate.converter.importers.onnx.table import OnnxNode, check_types, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, DType

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Div": operator.truediv,
    "Equal": emit.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Xor": emit.not_equal,
}


@reg_onnx_import(*functions.UNARY)
def unary(node: OnnxNode, x: Tensor) -> Tensor:
    return functions.UNARY[node.op](x)


@reg_onnx_import(*_BINARY)
def pairwise(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    check_types(a, b)
    return _BINARY[node.op](a, b)


@reg_onnx_import("Sum", "Mean")
def accumulate(node: OnnxNode, first: Tensor, *others: Tensor) -> Tensor:
    check_types(first, *others)
    total = emit.total([first, *others])
    return total if node.op == "Sum" else total / (len(others) + 1)


@reg_onnx_import("Max", "Min")
def extremum(node: OnnxNode, first: Tensor, *others: Tensor) -> Tensor:
    check_types(first, *others)
    return functools.reduce(emit.maximum if node.op == "Max" else emit.minimum, others, first)


@reg_onnx_import("Mod")
def modulo(node: OnnxNode, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return emit.fmod(a, b) if fmod else a % b


@reg_onnx_import("Pow")
def power(node: OnnxNode, x: Tensor, exponent: Tensor) -> Tensor:
    return functions.power(x, exponent)


@reg_onnx_import("IsInf")
def is_inf(
    node: OnnxNode, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    if detect_negative and detect_positive:
        return emit.equal(emit.absolute(x), np.inf)
    return emit.equal(x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@reg_onnx_import("Where")
def choose(node: OnnxNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if condition.dtype != BOOL:
        raise ConversionError(f"expected a bool condition, found {condition.dtype}")
    check_types(a, b)
    return emit.where(condition, a, b)


def _check_rounding(to: DType, saturate: int, round_mode: str) -> None:
    one_of("round_mode", round_mode, "up", "down", "nearest")
    if to.name.startswith(("float8_", "float4_", "float6_")):
        raise ConversionError(f"a .ms model cannot compute with the type {to.name}")


@reg_onnx_import("Cast")
def cast(
    node: OnnxNode, x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    _check_rounding(to, saturate, round_mode)
    if x.data is None:
        Narrowing().type_for(to)
    return functions.converted(x, to)


@reg_onnx_import("CastLike")
def cast_like(
    node: OnnxNode, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast(node, x, to=like.dtype, saturate=saturate, round_mode=round_mode)
