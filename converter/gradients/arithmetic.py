"""The gradients of element-wise operators and of reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.graph import Tensor
from opulate.graph.edit.emit import Emitter
from opulate.kernels.operators import activation, binary, reduce, softmax, unary
from opulate.registry.gradient import reg_gradient
from opulate.schema.dtypes import FLOAT32

Gradients = Tensor | Sequence[Tensor | None] | None


def unbroadcast(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient`, summed over the axes along which `x` was repeated."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [axis for axis, n in enumerate(padded) if n == 1 != gradient.shape[axis]]
    total = emit.reduce("Sum", gradient, axes, keep=True) if axes else gradient
    return total if total.ndim == x.ndim else emit.reshape_like(total, x)


def _where(condition: Tensor, dy: Tensor) -> Tensor:
    return dy * emit.cast(condition, FLOAT32)


def _by_primitive(kind: str, *operands: Tensor, alpha: float = 0) -> Tensor:
    return emit.add("ActivationGrad", *operands, activation_type=kind, alpha=alpha)


def _swish(dy: Tensor, x: Tensor, gain: float = 1) -> Tensor:
    gate = emit.activation("SIGMOID", scaled := x * gain)
    return dy * gate * (1 + scaled * (1 - gate))


def _gelu(params: Any, dy: Tensor, x: Tensor) -> Tensor:
    if not params.approximate:
        return _by_primitive("GELU", dy, x)
    gain, square = math.sqrt(2 / math.pi), x * x * 0.044715
    tanh = emit.activation("TANH", x * (1 + square) * gain)
    return dy * (1 + tanh) * (1 + x * (1 - tanh) * (1 + square * 3) * gain) * 0.5


_ACTIVATIONS: dict[str, Callable[[Any, Tensor, Tensor, Tensor], Tensor]] = {
    "NO_ACTIVATION": lambda p, dy, y, x: dy,
    "RELU": lambda p, dy, y, x: _by_primitive("RELU", dy, y),
    "RELU6": lambda p, dy, y, x: _where((y > 0) & (y < 6), dy),  # a device passes it at 6 too
    "HARD_TANH": lambda p, dy, y, x: _where((y > p.min_val) & (y < p.max_val), dy),
    "LEAKY_RELU": lambda p, dy, y, x: _by_primitive("LEAKY_RELU", dy, x, alpha=p.alpha),
    "ELU": lambda p, dy, y, x: dy * emit.where(x > 0, 1.0, y + p.alpha),
    "SIGMOID": lambda p, dy, y, x: _by_primitive("SIGMOID", y, dy),
    "TANH": lambda p, dy, y, x: _by_primitive("TANH", y, dy),
    "HSIGMOID": lambda p, dy, y, x: _by_primitive("HSIGMOID", dy, x),
    "HSWISH": lambda p, dy, y, x: _by_primitive("HSWISH", dy, x),
    "SOFTPLUS": lambda p, dy, y, x: dy * emit.activation("SIGMOID", x),
    "SWISH": lambda p, dy, y, x: _swish(dy, x),
    "FAST_GELU": lambda p, dy, y, x: _swish(dy, x, activation.FAST_GELU_SCALE),
    "GELU": lambda p, dy, y, x: _gelu(p, dy, x),
}
_UNARY: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Abs": lambda dy, y, x: dy * emit.sign(x),
    "Cos": lambda dy, y, x: -dy * emit.add("Sin", x),
    "Erf": lambda dy, y, x: dy * emit.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "Log": lambda dy, y, x: dy / x,
    "Neg": lambda dy, y, x: -dy,
    "Reciprocal": lambda dy, y, x: -dy * y * y,
    "Rsqrt": lambda dy, y, x: dy * y * y * y * -0.5,
    "Sin": lambda dy, y, x: dy * emit.add("Cos", x),
    "Sqrt": lambda dy, y, x: dy / y * 0.5,
    "Square": lambda dy, y, x: dy * x * 2,
}
_BINARY: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "AddFusion": lambda dy, a, b: (dy, dy),
    "SubFusion": lambda dy, a, b: (dy, -dy),
    "MulFusion": lambda dy, a, b: (dy * b, dy * a),
    "DivFusion": lambda dy, a, b: (share := dy / b, -share * (a / b)),
    "Maximum": lambda dy, a, b: (_where(a > b, dy), _where(a <= b, dy)),
    "Minimum": lambda dy, a, b: (_where(a < b, dy), _where(a >= b, dy)),
    "SquaredDifference": lambda dy, a, b: (slope := dy * (a - b) * 2, -slope),
}
_BINARY |= {"BiasAdd": _BINARY["AddFusion"], "RealDiv": _BINARY["DivFusion"]}


@reg_gradient(activation.ActivationParameter)
def of_activation(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    rule = _ACTIVATIONS.get(params.activation_type)
    return rule(params, dy, y, x) if rule else None


def before_clamp(kind: str, dy: Tensor, y: Tensor) -> Tensor | None:
    """For a fused activation whose result tells its slope."""
    return _ACTIVATIONS[kind](None, dy, y, y) if kind in ("RELU", "RELU6") else None


@reg_gradient(activation.PReluParameter)
def of_prelu(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, slope: Tensor
) -> Gradients:
    below, row = _where(x <= 0, dy), emit.reshape(slope, [-1])
    return [dy + below * (row - 1), emit.reshape_like(unbroadcast(below * x, row), slope)]


@reg_gradient(activation.ClipParameter)
def of_clip(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *_: Tensor) -> Gradients:
    return _where(emit.equal(x, y), dy)


@reg_gradient(unary.UnaryParameter)
def of_unary(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return _UNARY[params.op](dy, y, x) if params.op in _UNARY else None


@reg_gradient(unary.ExpParameter)
def of_exp(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    gain: float = params.scale * (1 if params.base == -1 else math.log(params.base))
    return dy * y * gain


@reg_gradient(unary.CastParameter)
def of_cast(params: Any, graph: Emitter, dy: Tensor, y: Tensor, *_: Tensor) -> Gradients:
    return dy


@reg_gradient(binary.BinaryParameter)
def of_binary(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> Gradients:
    rule = _BINARY.get(params.function)
    return list(map(unbroadcast, rule(dy, a, b), (a, b))) if rule else None


@reg_gradient(binary.AddNParameter)
def of_sum(params: Any, graph: Emitter, dy: Tensor, y: Tensor, *terms: Tensor) -> Gradients:
    return [unbroadcast(dy, term) for term in terms]


@reg_gradient(binary.EltwiseParameter)
def of_eltwise(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> Gradients:
    op = {"SUM": "AddFusion", "PROD": "MulFusion", "MAXIMUM": "Maximum"}[params.mode]
    return list(map(unbroadcast, _BINARY[op](dy, a, b), (a, b)))


@reg_gradient(binary.PowParameter)
def of_power(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, power: Tensor
) -> Gradients:
    slope = emit.power(x * params.scale + params.shift, power - 1) * (power * params.scale)
    return unbroadcast(dy * slope, x)


@reg_gradient(binary.WhereParameter, binary.SelectParameter)
def of_where(params: Any, graph: Emitter, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
    condition, a, b = inputs
    if condition.ndim not in (0, y.ndim):
        return None
    return [None, unbroadcast(chosen := _where(condition, dy), a), unbroadcast(dy - chosen, b)]


@reg_gradient(reduce.ReduceParameter)
def of_reduction(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, *listed: Tensor
) -> Gradients:
    axes = [axis % x.ndim for axis in emit.ints(listed[0], "the axes")] if listed else []
    if not axes or params.reduce_to_end or params.coeff not in (0, 1):
        return None
    kept = [emit.const(1) if axis in axes else n for axis, n in enumerate(emit.dims(x))]
    dy, y = emit.reshape(dy, kept), emit.reshape(y, kept)
    match params.mode:
        case "ReduceSum":
            return emit.expand(dy, emit.dims(x))
        case "ReduceMean":
            count = emit.product([emit.dim(x, axis) for axis in axes])
            return emit.expand(dy / emit.cast(count, FLOAT32), emit.dims(x))
        case "ReduceMax" | "ReduceMin":  # equals share it
            winners = emit.cast(emit.equal(x, y), FLOAT32)
            return winners * (dy / emit.reduce("Sum", winners, axes, keep=True))
        case "ReduceSumSquare":
            return x * (dy * 2)
        case "ReduceL2":
            return x * (dy / emit.maximum(y, np.finfo(FLOAT32).tiny))
    return None


@reg_gradient(reduce.CumSumParameter)
def of_running_sum(
    params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor
) -> Gradients:
    return emit.cumsum(dy, axis, params.exclusive, not params.reverse)


@reg_gradient(softmax.SoftmaxParameter)
def of_softmax(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return y * (dy - emit.reduce("Sum", dy * y, params.axis, keep=True))


@reg_gradient(softmax.LogSoftmaxParameter)
def of_log_softmax(params: Any, graph: Emitter, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return dy - emit.exp(y) * emit.reduce("Sum", dy, [params.axis], keep=True)
