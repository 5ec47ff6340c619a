"""Operators that work element by element, and the conversions between types."""

from __future__ import annotations

import numpy as np

from opulate.converter.shapes import is_single
from opulate.converter.tflite_import.facts import real_type
from opulate.converter.tflite_import.lowering import activated, cast, clip, fused, like
from opulate.converter.tflite_import.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, FLOAT32, INT32

_UNARY = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "EXP": "ExpFusion",
    "FLOOR": "Floor",
    "LOG": "Log",
    "LOGICAL_NOT": "LogicalNot",
    "NEG": "Neg",
    "ROUND": "Round",
    "RSQRT": "Rsqrt",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SQUARE": "Square",
    "ZEROS_LIKE": "ZerosLike",
}
_BINARY = {
    "EQUAL": "Equal",
    "FLOOR_DIV": "FloorDiv",
    "FLOOR_MOD": "FloorMod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessEqual",
    "LOGICAL_AND": "LogicalAnd",
    "LOGICAL_OR": "LogicalOr",
    "MAXIMUM": "Maximum",
    "MINIMUM": "Minimum",
    "NOT_EQUAL": "NotEqual",
    "POW": "PowFusion",
    "SQUARED_DIFFERENCE": "SquaredDifference",
}


@reg_tflite_import(*_UNARY)
def unary(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add(_UNARY[op.code], x)


@reg_tflite_import(*_BINARY)
def binary(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    return op.add(_BINARY[op.code], a, b)


@reg_tflite_import("ADD", "SUB", "MUL", "DIV")
def arithmetic(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    name = op.code.title()
    return fused(op, op.options(f"{name}Options"), f"{name}Fusion", a, b)


@reg_tflite_import("ADD_N")
def add_n(op: TfliteOperator, first: Tensor, *others: Tensor) -> Tensor:
    return op.add("AddN", first, *others) if others else first


@reg_tflite_import("RIGHT_SHIFT")
def right_shift(op: TfliteOperator, x: Tensor, bits: Tensor) -> Tensor:
    counts = op.constant(bits, "the shift").clip(0)
    require(x.dtype == INT32 and counts.max(initial=0) < 31, "only int32 by under 31 bits converts")
    return op.add("FloorDiv", x, 1 << counts.astype(INT32))


@reg_tflite_import("SIGN")
def sign(op: TfliteOperator, x: Tensor) -> Tensor:
    above, below = (
        cast(op, op.add(test, x, like(x, 0)), real_type(x)) for test in ("Greater", "Less")
    )
    return op.add("SubFusion", above, below)


@reg_tflite_import("RELU", "RELU6", "RELU_N1_TO_1", "TANH")
def fusable_activation(op: TfliteOperator, x: Tensor) -> Tensor:
    return activated(op, x, op.code)


@reg_tflite_import("RELU_0_TO_1")
def relu_0_to_1(op: TfliteOperator, x: Tensor) -> Tensor:
    return clip(op, x, 0, 1)


@reg_tflite_import("LOGISTIC")
def logistic(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add("Activation", x, activation_type="SIGMOID")


@reg_tflite_import("HARD_SWISH")
def hard_swish(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add("Activation", x, activation_type="HSWISH")


@reg_tflite_import("ELU")
def elu(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add("Activation", x, activation_type="ELU", alpha=1.0)


@reg_tflite_import("LEAKY_RELU")
def leaky_relu(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add("Activation", x, activation_type="LEAKY_RELU", **op.options("LeakyReluOptions"))


@reg_tflite_import("GELU")
def gelu(op: TfliteOperator, x: Tensor) -> Tensor:
    return op.add("Activation", x, activation_type="GELU", **op.options("GeluOptions"))


@reg_tflite_import("PRELU")
def prelu(op: TfliteOperator, x: Tensor, slope: Tensor) -> Tensor:
    slopes = op.value(slope)
    is_by_channel = is_single(slope) or (slope.size,) == slope.shape[-1:] == x.shape[-1:]
    if slopes is not None and is_by_channel and slopes.ndim <= len(x.shape) == 4:
        return op.add("PReLUFusion", x, slopes.ravel(), channel_shared=slopes.size == 1)
    negative = op.add("MulFusion", op.add("Minimum", x, 0.0), slope)
    return op.add("AddFusion", activated(op, x, "RELU"), negative)


@reg_tflite_import("SELECT", "SELECT_V2")
def select(op: TfliteOperator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if op.code == "SELECT" and op.rank(condition) == 1 and op.rank(a) > 1:
        condition = op.add("Unsqueeze", condition, axis=range(1, op.rank(a)))  # it picks rows
    y = op.add("Where", condition, a, b)
    y.dtype = real_type(a)
    return y


@reg_tflite_import("QUANTIZE", "DEQUANTIZE", "DENSIFY")
def same_numbers(op: TfliteOperator, x: Tensor) -> Tensor:
    """Only the storage changes, and that follows from how the result is declared."""
    return x


@reg_tflite_import("CAST")
def cast_stored(op: TfliteOperator, x: Tensor) -> Tensor:
    """CAST ignores scales: it reads and writes the stored integers."""
    declared = op.outputs[0]
    if x.quant:
        require(len(x.quant) == 1, "its input has a quantisation scale for each channel")
        steps = op.add("Round", op.add("DivFusion", x, x.quant[0].scale))
        x = op.add("AddFusion", steps, float(x.quant[0].zero_point + op._shifts[0]))
    if declared.quant:
        stored = cast(op, cast(op, x, INT32), FLOAT32)
        steps = op.add("SubFusion", stored, float(declared.quant[0].zero_point + op._shifts[1]))
        return op.add("MulFusion", steps, declared.quant[0].scale)
    if declared.dtype == BOOL and x.dtype != BOOL:
        return op.add("NotEqual", x, like(x, 0))
    return cast(op, x, declared.dtype)


@reg_tflite_import("FAKE_QUANT")
def fake_quant(op: TfliteOperator, x: Tensor) -> Tensor:
    options = op.options("FakeQuantOptions")
    low, high, bits = np.float32(options["min"]), np.float32(options["max"]), options["num_bits"]
    require(-np.inf < low < high < np.inf, f"min and max must be a range, found {low} and {high}")
    require(2 <= bits <= 16, f"num_bits must be from 2 to 16, found {bits}")
    top = np.float32((1 << bits) - 1 - options["narrow_range"])
    scale = (high - low) / top
    zero = np.floor(np.clip(-low / scale, 0, top) + np.float32(0.5))
    inside = clip(op, x, float(-zero * scale), float((top - zero) * scale))
    steps = op.add("MulFusion", op.add("AddFusion", inside, zero * scale), 1 / scale)
    rounded = op.add("Floor", op.add("AddFusion", steps, 0.5))
    return op.add("MulFusion", op.add("SubFusion", rounded, zero), scale)
