"""Activations, arithmetic, comparison and choice."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import OnnxGraph, Value
from opulate.converter.onnx_export.idioms import (
    activated,
    alike,
    clip,
    where,
    widened,
)
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.operators import activation, binary, unary
from opulate.schema.dtypes import BOOL, INT32, INT64, computed_as, dtype_of

_ACTIVATIONS = {
    "ABS": "Abs",
    "HSWISH": "HardSwish",
    "SELU": "Selu",
    "SIGMOID": "Sigmoid",
    "SIGN": "Sign",
    "SOFTPLUS": "Softplus",
    "SOFTSIGN": "Softsign",
    "TANH": "Tanh",
}
_WITH_ALPHA = {
    "CELU": "Celu",
    "ELU": "Elu",
    "LEAKY_RELU": "LeakyRelu",
    "THRESHOLDRELU": "ThresholdedRelu",
}
_BOUNDS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU1": (-1, 1)}


@reg_onnx_export(activation.ActivationParameter)
def activate(params: activation.ActivationParameter, graph: OnnxGraph, x: Value) -> Value:
    kind = params.activation_type
    if kind in _ACTIVATIONS:
        return graph.cast(graph.op(_ACTIVATIONS[kind], widened(x)), x.dtype)
    if kind in _WITH_ALPHA:
        return graph.op(_WITH_ALPHA[kind], x, alpha=params.alpha)
    match kind:
        case "NO_ACTIVATION" | "LINEAR":
            return x
        case "HSIGMOID":
            return graph.op("HardSigmoid", x, alpha=params.alpha, beta=params.beta)
        case "SWISH":
            return x * graph.op("Sigmoid", x)
        case "FAST_GELU":
            return x * graph.op("Sigmoid", x * activation.FAST_GELU_SCALE)
        case "GELU" if params.approximate:
            inner = (x + 0.044715 * graph.op("Pow", x, 3)) * math.sqrt(2 / math.pi)
            return x * (graph.op("Tanh", inner) + 1) * 0.5
        case "GELU":
            return x * (graph.op("Erf", x / math.sqrt(2)) + 1) * 0.5
        case "HARD_TANH":
            return clip(x, params.min_val, params.max_val)
    return clip(x, *_BOUNDS[kind])


@reg_onnx_export(activation.EluParameter)
def elu(params: activation.EluParameter, graph: OnnxGraph, x: Value) -> Value:
    return graph.op("Elu", x, alpha=params.alpha)


@reg_onnx_export(activation.LeakyReluParameter)
def leaky_relu(params: activation.LeakyReluParameter, graph: OnnxGraph, x: Value) -> Value:
    return graph.op("LeakyRelu", x, alpha=params.negative_slope)


@reg_onnx_export(activation.PReluParameter)
def prelu(params: activation.PReluParameter, graph: OnnxGraph, x: Value, slope: Value) -> Value:
    shape = slope.require_static("the slope")
    if x.shape[-1:] == (-1,) and slope.size not in (1, *shape[-1:]):
        raise ConversionError(f"the axis of a slope of shape {list(shape)} depends on x's shape")
    slope = graph.reshape(graph.cast(slope, x.dtype), params.slope_shape(x.shape, shape))
    return graph.op("PRelu", x, slope)


@reg_onnx_export(activation.ClipParameter)
def clip_(params: activation.ClipParameter, graph: OnnxGraph, x: Value, *bounds: Value) -> Value:
    if all(bound.data is not None for bound in bounds):
        return clip(x, *params.bounds(*(bound.data for bound in bounds)))
    y = graph.op("Clip", widened(x), *(graph.scalar(b, widened(x).dtype) for b in bounds))
    if len(bounds) == 1:
        y = clip(y, *params.bounds(np.array(-math.inf)))
    return graph.cast(y, x.dtype)


@reg_onnx_export(unary.UnaryParameter)
def unary_(params: unary.UnaryParameter, graph: OnnxGraph, x: Value) -> Value:
    match params.op:
        case "Ceil" | "Floor" | "Round" if x.dtype.kind != "f":
            return x
        case "IsFinite":
            return graph.op("Abs", x if x.dtype.kind == "f" else graph.cast(x, "f")) < math.inf
        case "Log1p":  # in float32, 1 + x would lose a small x
            y = graph.op("Log", graph.cast(x, np.float64) + 1)
        case "LogicalNot":
            y = graph.op("Not", graph.cast(x, BOOL))
        case "Rsqrt":
            y = graph.op("Reciprocal", graph.op("Sqrt", x))
        case "Square":
            y = graph.op("Mul", *[widened(x)] * 2)
        case _:
            y = graph.op(params.op, widened(x))
    return graph.cast(y, x.dtype)


@reg_onnx_export(unary.ExpParameter)
def exp(params: unary.ExpParameter, graph: OnnxGraph, x: Value) -> Value:
    scale, shift = params.natural
    return graph.op("Exp", x * scale + shift)


@reg_onnx_export(unary.CastParameter)
def cast(
    params: unary.CastParameter, graph: OnnxGraph, x: Value, type_id: Value | None = None
) -> Value:
    declared = graph.site.outputs[0].dtype
    dtype = computed_as(dtype_of(type_id.integer("the type id")) if type_id else declared)
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = graph.cast(x, INT32)
    return graph.cast(x, dtype)


def _node(op: str, **attrs: int) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.graph.op(op, a, b, **attrs)


def _logic(op: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.graph.op(op, a.graph.cast(a, BOOL), a.graph.cast(b, BOOL))


def _floor_divide(a: Value, b: Value) -> Value:
    return a.graph.op("Floor", a / b) if a.dtype.kind == "f" else (a - _floor_mod(a, b)) // b


def _floor_mod(a: Value, b: Value) -> Value:
    graph = a.graph
    if a.dtype.kind != "f":
        return graph.op("Mod", a, b)
    rest = graph.op("Mod", a, b, fmod=1)
    return graph.op("Where", graph.op("Sign", rest) * graph.op("Sign", b) < 0, rest + b, rest)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "AddFusion": _node("Add"),
    "BiasAdd": _node("Add"),
    "DivFusion": _node("Div"),
    "Equal": _node("Equal"),
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_mod,
    "Greater": _node("Greater"),
    "GreaterEqual": _node("GreaterOrEqual"),
    "Less": _node("Less"),
    "LessEqual": _node("LessOrEqual"),
    "LogicalAnd": _logic("And"),
    "LogicalOr": _logic("Or"),
    "Maximum": _node("Max"),
    "Minimum": _node("Min"),
    "Mod": _node("Mod", fmod=1),
    "MulFusion": _node("Mul"),
    "NotEqual": lambda a, b: a.graph.op("Not", a.graph.op("Equal", a, b)),
    "RealDiv": _node("Div"),
    "SquaredDifference": lambda a, b: a.graph.op("Mul", *[a - b] * 2),
    "SubFusion": _node("Sub"),
}


@reg_onnx_export(binary.BinaryParameter)
def binary_(params: binary.BinaryParameter, graph: OnnxGraph, a: Value, b: Value) -> Value:
    a, b = alike(a, b)
    dtype = params.result_type(*[np.empty(0, a.dtype)] * 2)
    if not params.op.startswith("Logical"):
        a, b = widened(a), widened(b)
    y = graph.cast(_BINARY[params.op](a, b), dtype)
    return (
        activated(y, params.activation_type)
        if isinstance(params, binary.ArithmeticParameter)
        else y
    )


@reg_onnx_export(binary.EltwiseParameter, binary.AddNParameter)
def combine(
    params: binary.EltwiseParameter | binary.AddNParameter, graph: OnnxGraph, *operands: Value
) -> Value:
    mode = params.mode if isinstance(params, binary.EltwiseParameter) else "SUM"
    step, terms = _node({"PROD": "Mul", "SUM": "Add", "MAXIMUM": "Max"}[mode]), alike(*operands)
    return graph.cast(functools.reduce(step, map(widened, terms)), terms[0].dtype)


@reg_onnx_export(binary.PowParameter)
def power(params: binary.PowParameter, graph: OnnxGraph, x: Value, exponent: Value) -> Value:
    working = x.dtype if x.dtype.kind == "f" else np.float64
    base = graph.cast(x, working) * params.scale + params.shift
    y = graph.op("Pow", base, graph.cast(exponent, working))
    return y if x.dtype.kind == "f" else graph.cast(graph.cast(y, INT64), x.dtype)


@reg_onnx_export(binary.WhereParameter)
def where_(
    params: binary.WhereParameter, graph: OnnxGraph, condition: Value, *choices: Value
) -> Value:
    if choices:
        return where(condition, *choices)
    return nonzero(condition, by_row=True)


def nonzero(x: Value, *, by_row: bool) -> Value:
    """The int32 coordinates of the elements that are not 0."""
    if not x.ndim:
        raise ConversionError("runtimes disagree on the coordinates of a scalar")
    graph = x.graph
    found = graph.cast(graph.op("NonZero", graph.cast(x, BOOL)), INT32)
    return graph.transpose(found, (1, 0)) if by_row else found


@reg_onnx_export(binary.SelectParameter)
def select(
    params: binary.SelectParameter, graph: OnnxGraph, condition: Value, a: Value, b: Value
) -> Value:
    if max(condition.shape, default=1) > 1:
        return where(condition, a, b)
    if condition.size != 1 or not a.is_static or (a.shape, a.dtype) != (b.shape, b.dtype):
        raise ConversionError("it may pick one of two whole tensors that differ in shape or type")
    return where(graph.reshape(condition, []), a, b)
