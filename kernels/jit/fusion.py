"""Element-wise operators as formulas, which run alone or at the end of another kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opulate.base.dims import is_same
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.jit.formula import Expression, Formula
from opulate.kernels.jit.logic import append_logic, is_logic
from opulate.kernels.operators import activation, binary, norm, quantize, unary
from opulate.registry import Decline, OpParameter, Site, TensorSpec
from opulate.schema.dtypes import Array

Lowering: TypeAlias = Callable[..., Expression]
"""Takes the parameters, a formula and the input specs. Gives the real numbers of the result."""
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[type[OpParameter], Lowering] = {}

_MAX_FUSED = 12
_MAX_OPERANDS = 8


def append_site(formula: Formula, site: Site) -> None:
    """Have `formula` compute the output of `site` too, or raise `Decline`."""
    is_known = type(site.params) in ELEMENTWISE and len(site.outputs) == 1
    if not is_known or not is_same(site.outputs[0].shape, formula.shape):
        raise Decline("it is not element-wise on this shape")
    if len(site.inputs) > _MAX_OPERANDS:
        raise Decline("it has very many inputs")
    if is_logic(site):
        append_logic(formula, site)
        return
    real = LOWERINGS[type(site.params)](site.params, formula, *site.inputs)
    if isinstance(site.params, binary.ArithmeticParameter | norm.ScaleParameter):
        real = real.clip(*activation_bounds(site.params.activation_type))
    formula.define(site.outputs[0], real)


def with_readers(formula: Formula) -> Formula:
    """`formula`, and as many of the sites after it as leave only one tensor to be stored."""
    best = formula
    while len(formula.sites) < _MAX_FUSED and (waiting := _waiting(formula, formula.sites)):
        site, formula = min(waiting, key=lambda site: site.position), formula.copy()
        try:
            append_site(formula, site)
        except Decline:
            break
        formula.sites.append(site)
        if _waiting(formula, formula.sites[:-1]) == []:
            best = formula
    return best


def _waiting(formula: Formula, sites: list[Site]) -> list[Site] | None:
    """Who else reads what `sites` compute. None if one of those tensors must be stored."""
    waiting = []
    for site in sites:
        readers = site.readers(site.outputs[0])
        if readers is None:
            return None
        waiting += [reader for reader in readers if reader not in formula.sites]
    return waiting


def _lowers(*classes: type[OpParameter]) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(classes, lowering))
        return lowering

    return register


def _chosen(table: dict[str, L], name: str) -> L:
    if name not in table:
        raise Decline(f"it has no vector form of {name}")
    return table[name]


def _constant(spec: TensorSpec) -> Array:
    if spec.value is None:
        raise Decline("its weights are computed at run time")
    return spec.quant.dequantize(spec.value) if spec.quant else np.asarray(spec.value)


def _leaky(x: Expression, slope: Expression | float) -> Expression:
    return x.apply("if_positive", x, x * slope)


def _elu(x: Expression, alpha: float) -> Expression:
    return x.apply("if_positive", x, x.clip(-math.inf, 0).apply("expm1_of_negative") * alpha)


def _hard_sigmoid(x: Expression) -> Expression:
    return (x + 3).clip(0, 6) * (1 / 6)


def _gelu(x: Expression, *, approximate: bool) -> Expression:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        factor = math.sqrt(8 / math.pi)
        return x * ((x * x).apply("fma", 0.044715 * factor, factor) * x).apply("sigmoid")
    return x * (x * math.sqrt(0.5)).apply("erf").apply("fma", 0.5, 0.5)


_ACTIVATIONS: dict[str, Callable[[Expression, Any], Expression]] = {
    "NO_ACTIVATION": lambda x, _: x,
    "LINEAR": lambda x, _: x,
    "RELU": lambda x, _: x.clip(0, math.inf),
    "RELU6": lambda x, _: x.clip(0, 6),
    "RELU1": lambda x, _: x.clip(-1, 1),
    "HARD_TANH": lambda x, params: x.clip(params.min_val, params.max_val),
    "LEAKY_RELU": lambda x, params: _leaky(x, params.alpha),
    "ELU": lambda x, params: _elu(x, params.alpha),
    "SELU": lambda x, _: _elu(x, activation.SELU_ALPHA) * activation.SELU_SCALE,
    "ABS": lambda x, _: x.apply("abs"),
    "TANH": lambda x, _: x.apply("tanh"),
    "SOFTSIGN": lambda x, _: x / (x.apply("abs") + 1),
    "SIGMOID": lambda x, _: x.apply("sigmoid"),
    "SWISH": lambda x, _: x * x.apply("sigmoid"),
    "FAST_GELU": lambda x, _: x * (x * activation.FAST_GELU_SCALE).apply("sigmoid"),
    "HSIGMOID": lambda x, params: (
        _hard_sigmoid(x)
        if params.is_usual_hard_sigmoid
        else (x * params.alpha + params.beta).clip(0, 1)
    ),
    "HSWISH": lambda x, _: x * _hard_sigmoid(x),
    "GELU": lambda x, params: _gelu(x, approximate=params.approximate),
}

_UNARY: dict[str, Callable[[Expression], Expression]] = {
    "Abs": lambda x: x.apply("abs"),
    "Cos": lambda x: x.apply("cos"),
    "Sin": lambda x: x.apply("sin"),
    "Ceil": lambda x: x.apply("ceil"),
    "Floor": lambda x: x.apply("floor"),
    "Erf": lambda x: x.apply("erf"),
    "Neg": lambda x: x.apply("negative"),
    "Reciprocal": Expression.reciprocal,
    "Rsqrt": lambda x: x.apply("sqrt").reciprocal(),
    "Sqrt": lambda x: x.apply("sqrt"),
    "Square": Expression.square,
}

_BINARY: dict[str, Callable[[Expression, Expression], Expression]] = {
    **dict.fromkeys(("AddFusion", "BiasAdd", "SUM"), Expression.__add__),
    **dict.fromkeys(("MulFusion", "PROD"), Expression.__mul__),
    **dict.fromkeys(("DivFusion", "RealDiv"), Expression.__truediv__),
    **dict.fromkeys(("Maximum", "MAXIMUM"), lambda a, b: a.apply("maximum", b)),
    "Minimum": lambda a, b: a.apply("minimum", b),
    "SubFusion": Expression.__sub__,
    "SquaredDifference": lambda a, b: (a - b).square(),
}

_POWERS: dict[str, Callable[[Expression], Expression]] = {
    "x^0.5": _UNARY["Sqrt"],
    "x^1.0": lambda x: x,
    "x^2.0": Expression.square,
    "x^3.0": lambda x: x.square() * x,
}


@_lowers(activation.ActivationParameter)
def _activation(params: activation.ActivationParameter, f: Formula, x: TensorSpec) -> Expression:
    return _chosen(_ACTIVATIONS, params.activation_type)(f.real(x), params)


@_lowers(activation.LeakyReluParameter)
def _leaky_relu(params: activation.LeakyReluParameter, f: Formula, x: TensorSpec) -> Expression:
    return _leaky(f.real(x), params.negative_slope)


@_lowers(activation.PReluParameter)
def _prelu(
    params: activation.PReluParameter, f: Formula, x: TensorSpec, slope: TensorSpec
) -> Expression:
    return _leaky(f.real(x), f.real(slope, params.slope_shape(x.shape, slope.shape)))


@_lowers(activation.ClipParameter)
def _clip(
    params: activation.ClipParameter, f: Formula, x: TensorSpec, *bounds: TensorSpec
) -> Expression:
    low, high = params.bounds(*map(_constant, bounds))
    if math.isnan(low) or math.isnan(high):
        raise Decline("a bound is NaN")
    return f.real(x).clip(low, high)


@_lowers(unary.UnaryParameter)
def _unary(params: unary.UnaryParameter, f: Formula, x: TensorSpec) -> Expression:
    return _chosen(_UNARY, params.op)(f.real(x))


@_lowers(unary.ExpParameter)
def _exp(params: unary.ExpParameter, f: Formula, x: TensorSpec) -> Expression:
    return _affine(f.real(x), *params.natural).apply("exp")


@_lowers(binary.PowParameter)
def _power(
    params: binary.PowParameter, f: Formula, x: TensorSpec, exponent: TensorSpec
) -> Expression:
    name = f"x^{float(_constant(exponent).item())}" if exponent.size == 1 else "x^y"
    return _chosen(_POWERS, name)(_affine(f.real(x), params.scale, params.shift))


def _affine(x: Expression, scale: float, shift: float) -> Expression:
    return x if (scale, shift) == (1, 0) else x * scale + shift


@_lowers(binary.BinaryParameter, binary.ArithmeticParameter)
def _binary(params: binary.BinaryParameter, f: Formula, a: TensorSpec, b: TensorSpec) -> Expression:
    return _chosen(_BINARY, params.op)(f.real(a), f.real(b))


@_lowers(binary.EltwiseParameter, binary.AddNParameter)
def _combined(params: OpParameter, f: Formula, *operands: TensorSpec) -> Expression:
    return reduce(_BINARY[getattr(params, "mode", "SUM")], map(f.real, operands))


@_lowers(norm.ScaleParameter)
def _scale(
    params: norm.ScaleParameter, f: Formula, x: TensorSpec, *weights: TensorSpec
) -> Expression:
    scale, *offset = (f.real(w, params.weight_shape(x.shape, w.shape)) for w in weights)
    return sum(offset, f.real(x) * scale)


@_lowers(norm.BatchNormParameter)
def _batch_norm(
    params: norm.BatchNormParameter, f: Formula, x: TensorSpec, *moments: TensorSpec
) -> Expression:
    mean, variance = (_constant(spec).ravel() for spec in moments)
    return (f.real(x) - mean) * (1 / np.sqrt(variance + params.epsilon))


@_lowers(norm.FusedBatchNormParameter)
def _fused_batch_norm(
    params: norm.FusedBatchNormParameter, f: Formula, x: TensorSpec, *weights: TensorSpec
) -> Expression:
    scale, offset, mean, variance = (_constant(spec).ravel() for spec in weights)
    return (f.real(x) - mean).apply("fma", scale / np.sqrt(variance + params.epsilon), offset)


@_lowers(quantize.QuantDTypeCastParameter)
def _quant_cast(
    params: quantize.QuantDTypeCastParameter, f: Formula, x: TensorSpec, *entries: TensorSpec
) -> Expression:
    if entries:
        raise Decline("its scales are inputs")
    return f.real(x)


ELEMENTWISE: list[type[OpParameter]] = [*LOWERINGS, binary.WhereParameter, unary.CastParameter]
