"""Operators that work element by element, and the conversions between types."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.emit.functions import atan2, fake_quantized
from opulate.converter.importers.tflite.activations import activated, fused
from opulate.converter.importers.tflite.operation import (
    RULES,
    TfliteOperator,
    reg_tflite_import,
    require,
)
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32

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
    return emit.add(_UNARY[op.code], x)


@reg_tflite_import(*_BINARY)
def binary(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    return emit.add(_BINARY[op.code], a, b)


@RULES("ATAN2", yields=True)
def arc_tangent(op: TfliteOperator, y: Tensor, x: Tensor) -> Tensor:
    return atan2(y, x)


@reg_tflite_import("ADD", "SUB", "MUL", "DIV")
def arithmetic(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    name = op.code.title()
    return fused(op.options(f"{name}Options"), f"{name}Fusion", a, b)


@reg_tflite_import("ADD_N")
def add_n(op: TfliteOperator, first: Tensor, *others: Tensor) -> Tensor:
    return emit.add("AddN", first, *others) if others else first


@reg_tflite_import("RIGHT_SHIFT")
def right_shift(op: TfliteOperator, x: Tensor, bits: Tensor) -> Tensor:
    counts = emit.values(bits, "the shift").clip(0)
    require(x.dtype == INT32 and counts.max(initial=0) < 31, "only int32 by under 31 bits converts")
    return x // emit.const(1 << counts.astype(INT32))


@reg_tflite_import("SIGN")
def sign(op: TfliteOperator, x: Tensor) -> Tensor:
    """Unlike in ONNX, NaN gives 0."""
    return emit.cast(x > 0, x.dtype) - emit.cast(x < 0, x.dtype)


@reg_tflite_import("RELU", "RELU6", "RELU_N1_TO_1", "TANH")
def fusable_activation(op: TfliteOperator, x: Tensor) -> Tensor:
    return activated(x, op.code)


@reg_tflite_import("RELU_0_TO_1")
def relu_0_to_1(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.clamp(x, 0, 1)


@reg_tflite_import("LOGISTIC")
def logistic(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.activation("SIGMOID", x)


@reg_tflite_import("HARD_SWISH")
def hard_swish(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.activation("HSWISH", x)


@reg_tflite_import("ELU")
def elu(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.activation("ELU", x, alpha=1.0)


@reg_tflite_import("LEAKY_RELU")
def leaky_relu(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.activation("LEAKY_RELU", x, **op.options("LeakyReluOptions"))


@reg_tflite_import("GELU")
def gelu(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.activation("GELU", x, **op.options("GeluOptions"))


@reg_tflite_import("PRELU")
def prelu(op: TfliteOperator, x: Tensor, slope: Tensor) -> Tensor:
    slopes = slope.data
    is_by_channel = emit.is_single(slope) or (slope.size,) == slope.shape[-1:] == x.shape[-1:]
    if slopes is not None and is_by_channel and slopes.ndim <= len(x.shape) == 4:
        return emit.add("PReLUFusion", x, slopes.ravel(), channel_shared=slopes.size == 1)
    return emit.prelu(x, slope)


@reg_tflite_import("SELECT", "SELECT_V2")
def select(op: TfliteOperator, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if op.code == "SELECT" and condition.ndim == 1 and (a.ndim > 1):
        condition = emit.add("Unsqueeze", condition, axis=range(1, a.ndim))  # it picks rows
    return emit.where(condition, a, b)


@reg_tflite_import("QUANTIZE", "DEQUANTIZE", "DENSIFY")
def same_numbers(op: TfliteOperator, x: Tensor) -> Tensor:
    """Only the storage changes, and that follows from how the result is declared."""
    return x


@reg_tflite_import("CAST")
def cast_stored(op: TfliteOperator, x: Tensor) -> Tensor:
    """CAST ignores scales: it reads and writes the stored integers."""
    declared = op.outputs[0]
    if quant := op._inputs[0] and op._inputs[0].quant:
        require(len(quant) == 1, "its input has a quantisation scale for each channel")
        x = emit.rint(x / quant[0].scale) + (quant[0].zero_point + op._shifts[0])
    if declared.quant:
        stored = emit.cast(emit.cast(x, INT32), FLOAT32)
        steps = stored - float(declared.quant[0].zero_point + op._shifts[1])
        return steps * declared.quant[0].scale
    return emit.cast(x, declared.dtype)


@reg_tflite_import("FAKE_QUANT")
def fake_quant(op: TfliteOperator, x: Tensor) -> Tensor:
    options = op.options("FakeQuantOptions")
    return fake_quantized(x, *(options[key] for key in ("min", "max", "num_bits", "narrow_range")))
