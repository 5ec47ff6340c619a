"""Gradients of element-wise operators, and of those that only move elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from opulate.kernels.common.checks import extents, require, require_same
from opulate.kernels.common.formulas import (
    Value,
    reshaped,
    shaped_like,
    sigmoid,
    summed,
    unbroadcast,
    where,
)
from opulate.kernels.operators.slicing import SliceMasks, StridedSliceParameter
from opulate.registry import (
    OpParameter,
    TensorSpec,
    reg_kernel,
    reg_lowering,
    reg_populate,
    reg_shape,
)
from opulate.registry.lowering import Graph
from opulate.schema.dtypes import Array


@reg_populate("ActivationGrad")
class ActivationGradParameter(OpParameter):
    """The inputs are (dy, x); but (y, dy) for SIGMOID and TANH, and (dy, y) for ELU."""

    activation_type: str
    alpha: float = 0.0


def _gelu_slope(graph: Graph, x: Value) -> Value:
    density = graph.add("ExpFusion", x * x * -0.5, base=-1.0, scale=1.0) / math.sqrt(2 * math.pi)
    return graph.add("Erf", x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density


_ACTIVATIONS: dict[str, Callable[[Graph, Value, Value, float], Value]] = {
    "RELU": lambda g, dy, x, _: where(g, x > 0, dy, 0.0),
    "RELU6": lambda g, dy, x, _: where(g, (x > 0) & (x < 6), dy, 0.0),
    "LEAKY_RELU": lambda g, dy, x, alpha: where(g, x > 0, dy, dy * alpha),
    # MindSpore's ELU always has an alpha of 1, which its gradient does not state.
    "ELU": lambda g, dy, y, alpha: where(g, y > 0, dy, dy * (y + (alpha or 1))),
    "SIGMOID": lambda g, y, dy, _: dy * y * (1 - y),
    "TANH": lambda g, y, dy, _: dy * (1 - y * y),
    "HSIGMOID": lambda g, dy, x, _: where(g, (x > -3) & (x < 3), dy / 6, 0.0),
    "HSWISH": lambda g, dy, x, _: where(g, x > 3, dy, where(g, x < -3, 0.0, dy * (x / 3 + 0.5))),
    "GELU": lambda g, dy, x, _: dy * _gelu_slope(g, x),
    "SOFTPLUS": lambda g, dy, x, _: dy * sigmoid(g, x),
}


@reg_lowering(ActivationGradParameter)
def activation_grad(
    params: ActivationGradParameter, graph: Graph, a: Value, b: Value, y: Value = None
) -> Value:
    kind = params.activation_type
    require(kind in _ACTIVATIONS, f"expected one of {', '.join(_ACTIVATIONS)}, found {kind}")
    return _ACTIVATIONS[kind](graph, a, shaped_like(graph, b, a, "input 1"), params.alpha)


_UNARY: dict[str, Callable[[Graph, Value, Value], Value]] = {
    "AbsGrad": lambda g, x, dy: where(g, x > 0, dy, where(g, x < 0, -dy, 0.0)),
    "LogGrad": lambda g, dy, x: dy / x,
    "SqrtGrad": lambda g, y, dy: dy * 0.5 / y,
    "RsqrtGrad": lambda g, y, dy: dy * -0.5 * y * y * y,
}


@reg_populate(*_UNARY)
class UnaryGradParameter(OpParameter):
    """AbsGrad takes (x, dy), LogGrad (dy, x), and the roots (y, dy)."""

    op: str


@reg_lowering(UnaryGradParameter)
def unary_grad(params: UnaryGradParameter, graph: Graph, a: Value, b: Value) -> Value:
    return _UNARY[params.op](graph, a, shaped_like(graph, b, a, "input 1"))


@reg_populate("NegGrad")
class NegGradParameter(OpParameter):
    pass


@reg_lowering(NegGradParameter)
def neg_grad(params: NegGradParameter, graph: Graph, dy: Value) -> Value:
    return -dy


@reg_populate("PowerGrad")
class PowerGradParameter(OpParameter):
    """The gradient of (scale * x + shift) ** power."""

    power: float = 0.0
    scale: float = 0.0
    shift: float = 0.0


@reg_lowering(PowerGradParameter)
def power_grad(params: PowerGradParameter, graph: Graph, dy: Value, x: Value) -> Value:
    base = shaped_like(graph, x, dy, "x") * params.scale + params.shift
    slope = graph.add("PowFusion", base, params.power - 1, scale=1.0) if params.power else 0
    return dy * slope * (params.scale * params.power)


_ARITHMETIC: dict[str, Callable[[Value, Value, Value], tuple[Value, Value]]] = {
    "AddGrad": lambda dy, a, b: (dy, dy),
    "SubGrad": lambda dy, a, b: (dy, -dy),
    "MulGrad": lambda dy, a, b: (dy * b, dy * a),
    "DivGrad": lambda dy, a, b: (dy / b, -dy * a / (b * b)),
}


@reg_populate(*_ARITHMETIC)
class ArithmeticGradParameter(OpParameter):
    op: str


@reg_lowering(ArithmeticGradParameter)
def arithmetic_grad(
    params: ArithmeticGradParameter, graph: Graph, dy: Value, a: Value, b: Value
) -> list[Value]:
    da, db = _ARITHMETIC[params.op](shaped_like(graph, dy, a + b, "dy"), a, b)
    return [unbroadcast(graph, da, a), unbroadcast(graph, db, b)]


@reg_populate("MaximumGrad", "MinimumGrad")
class ExtremumGradParameter(OpParameter):
    """A tie goes to `b`. Both gradients are computed, whatever the fields say."""

    op: str
    grad_x: bool = False
    grad_y: bool = False


@reg_lowering(ExtremumGradParameter)
def extremum_grad(
    params: ExtremumGradParameter, graph: Graph, a: Value, b: Value, dy: Value
) -> list[Value]:
    is_a = a > b if params.op == "MaximumGrad" else a < b
    dy = shaped_like(graph, dy, a + b, "dy")
    da, db = where(graph, is_a, dy, 0.0), where(graph, is_a, 0.0, dy)
    return [unbroadcast(graph, da, a), unbroadcast(graph, db, b)]


@reg_populate("BiasAddGrad")
class BiasAddGradParameter(OpParameter):
    pass


@reg_lowering(BiasAddGradParameter)
def bias_add_grad(params: BiasAddGradParameter, graph: Graph, dy: Value) -> Value:
    return reshaped(graph, summed(graph, dy, range(dy.ndim - 1)), dy.shape[-1:])


@reg_populate("DropoutGrad")
class DropoutGradParameter(OpParameter):
    keep_prob: Annotated[float, Field(ge=0, le=1)] = 0.0


@reg_lowering(DropoutGradParameter)
def dropout_grad(params: DropoutGradParameter, graph: Graph, dy: Value, mask: Value) -> Value:
    return dy * shaped_like(graph, mask, dy, "the mask") / (params.keep_prob or 1)


@reg_populate("FlattenGrad")
class FlattenGradParameter(OpParameter):
    pass


@reg_lowering(FlattenGradParameter)
def flatten_grad(params: FlattenGradParameter, graph: Graph, dy: Value, shape: Value) -> Value:
    return graph.add("Reshape", dy, shape)


@reg_populate("StridedSliceGrad")
class StridedSliceGradParameter(SliceMasks):
    @property
    def forward(self) -> StridedSliceParameter:
        return StridedSliceParameter(**dict(self))


@reg_shape(StridedSliceGradParameter)
def strided_slice_grad_shape(
    params: StridedSliceGradParameter,
    dy: TensorSpec,
    shape: TensorSpec,
    begin: TensorSpec,
    end: TensorSpec,
    strides: TensorSpec,
) -> TensorSpec:
    return dy.like(extents(shape))


@reg_kernel(StridedSliceGradParameter)
def strided_slice_grad(
    params: StridedSliceGradParameter,
    dy: Array,
    shape: Array,
    begin: Array,
    end: Array,
    strides: Array,
) -> Array:
    dx = np.zeros(shape.ravel().tolist(), dy.dtype)
    part = dx[params.forward.index(dx.shape, *map(TensorSpec.of, (begin, end, strides)))]
    fault = f"dy must have the slice's shape {list(part.shape)}, found {list(dy.shape)}"
    require_same(dy.squeeze().shape, part.squeeze().shape, fault)
    part[...] = dy.reshape(part.shape)
    return dx
