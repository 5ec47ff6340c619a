"""Element-wise operators, reductions and matrix products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import contraction, functions, indexing
from opulate.converter.importers.mindir.operands import (
    RULES,
    integer,
    integers,
    number,
    promoted,
    promoting,
    tensor,
    typed,
)
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, INT32, INT64

_OF_REALS = """Acosh Asin Asinh Atan Atanh Cos Cosh Erf Erfc Exp Expm1 Log Log1p Reciprocal Rsqrt
    Sin Sinh Sqrt Tan Acos"""


def _of_reals(name: str) -> Callable[[Any], Tensor]:
    return lambda x: functions.FUNCTIONS[name](emit.real(tensor(x)))


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(emit.cast(tensor(x), BOOL) for x in operands))


def divide(a: Tensor, b: Tensor) -> Tensor:
    return emit.real(a) / emit.real(b)


RULES.add({f"{name} {name}Ext": _of_reals(name) for name in _OF_REALS.split()})
RULES.add({name: functions.FUNCTIONS[name] for name in ("Abs", "Neg", "Sign", "Square")})
RULES.add(
    {
        "ACos": _of_reals("Acos"),
        "Inv": _of_reals("Reciprocal"),
        "IsNan": functions.FUNCTIONS["IsNaN"],
        "IsInf": functions.FUNCTIONS["IsInf"],
        "IsFinite": functions.FUNCTIONS["IsFinite"],
        "Floor": lambda x: emit.floor(x) if x.dtype.kind == "f" else x,
        "Ceil": lambda x: emit.ceil(x) if x.dtype.kind == "f" else x,
        "Trunc": functions.truncated,
        "Log2": lambda x: emit.log(emit.real(x)) / math.log(2),
        "Log10": lambda x: emit.log(emit.real(x)) / math.log(10),
        "Exp2": lambda x: emit.exp(emit.real(x) * math.log(2)),
        "LogicalNot": _logical(operator.invert),
        "LogicalAnd": _logical(operator.and_),
        "LogicalOr": _logical(operator.or_),
        "LogicalXor": _logical(emit.not_equal),
        "AddN": lambda terms: emit.total(promoted(*terms)),
        "AddExt AddScalar": lambda a, b, alpha=1: _scaled(operator.add, a, b, alpha),
        "SubExt SubScalar": lambda a, b, alpha=1: _scaled(operator.sub, a, b, alpha),
        "Lerp LerpScalar": lambda a, b, weight: a + (b - a) * weight,
        "Addcmul AddcmulExt": lambda x, a, b, value=1: x + a * b * value,
        "Addcdiv AddcdivExt": lambda x, a, b, value=1: x + a / b * value,
        "Select SelectV2": lambda c, a, b: emit.where(emit.cast(tensor(c), BOOL), *promoted(a, b)),
        "MaskedFill MaskedFillScalar": lambda x, mask, value: emit.where(
            mask, emit.cast(tensor(value), x.dtype), x
        ),
        "Identity identity TensorMove Contiguous Clone Copy StopGradient stop_gradient": lambda x: (
            x
        ),
        "Print TensorSummary ScalarSummary ImageSummary HistogramSummary": lambda *_: None,
    }
)

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add TensorAdd AddV2": operator.add,
    "Sub": operator.sub,
    "Mul Muls": operator.mul,
    "Div Divs RealDiv": divide,
    "DivNoNan": functions.divided_or_zero,
    "FloorDiv FloorDivScalar": operator.floordiv,
    "TruncateDiv": lambda a, b: functions.truncated(a / b),
    "FloorMod RemainderTensorTensor RemainderTensorScalar RemainderScalarTensor": operator.mod,
    "Mod TruncateMod FmodTensor FmodScalar": emit.fmod,
    "Pow PowTensorScalar PowScalarTensor": functions.power,
    "Maximum": emit.maximum,
    "Minimum": emit.minimum,
    "Equal EqScalar": emit.equal,
    "NotEqual": emit.not_equal,
    "Less LessScalar": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual GreaterEqualScalar": operator.ge,
    "SquaredDifference": lambda a, b: emit.square(a - b),
    "Atan2 Atan2Ext": functions.atan2,
}
RULES.add({ops: promoting(function) for ops, function in BINARY.items()})


def _scaled(function: Callable[..., Tensor], a: Any, b: Any, alpha: Any) -> Tensor:
    a, b, factor = promoted(a, b, alpha)
    return function(a, b if emit.is_all(factor, 1) else b * factor)


@RULES("Round", "Rint")
def rounded(x: Tensor, decimals: int = 0) -> Tensor:
    if decimals:
        return emit.rint(emit.real(x) * 10.0**decimals) / 10.0**decimals
    return emit.rint(x) if x.dtype.kind == "f" else x


@RULES("DivMod", "DivMods")
def divide_rounding(a: Any, b: Any, mode: int | None = None) -> Tensor:
    emit.one_of("the rounding mode", mode, None, 1, 2)
    rule = RULES.get({None: "Div", 1: "TruncateDiv", 2: "FloorDiv"}[mode])
    assert rule
    y: Tensor = rule.function(a, b)
    return y


@RULES("ClampScalar", "ClampTensor", "ClipByValue")
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if x.dtype.kind == "f" and all(isinstance(bound, int | float) for bound in (low, high)):
        return emit.clamp(x, low, high)
    x = x if low is None else emit.maximum(*promoted(x, low))
    return x if high is None else emit.minimum(*promoted(x, high))


@RULES("NanToNum")
def nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    most = float(np.finfo(np.float32).max)
    y = emit.where(emit.equal(x, np.inf), most if posinf is None else posinf, x)
    y = emit.where(emit.equal(x, -np.inf), -most if neginf is None else neginf, y)
    return emit.where(emit.equal(x, x), y, nan or 0)


@RULES("Cast")
def cast(x: Any, to: Any = None, *, DstT: Any = None) -> Tensor:  # noqa: N803
    emit.require(to is not None or DstT is not None, "it names no type to cast to")
    return typed(tensor(x), DstT if to is None else to)


def reduce(
    mode: str, x: Tensor, axis: Any = (), keep_dims: bool = False, skip_mode: bool = False
) -> Tensor:
    axes = integers(axis, "the axes")
    if not x.shape or (skip_mode and not axes):
        return x
    if mode in ("All", "Any"):
        return functions.reduced_truth(mode, emit.cast(x, BOOL), axes or None, keep_dims)
    return emit.reduce(mode, emit.cast(x, INT32) if x.dtype == BOOL else x, axes or None, keep_dims)


def _reduce_as(mode: str, x: Tensor, dim: Any, keepdim: bool, to: Any) -> Tensor:
    is_narrow = to is None and x.dtype.kind != "f"
    return reduce(mode, emit.cast(x, INT64) if is_narrow else typed(x, to), dim, keepdim)


_MODES = ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")
RULES.add({f"Reduce{mode}": partial(reduce, mode) for mode in _MODES})
RULES.add({f"{mode}Ext": partial(_reduce_as, mode) for mode in _MODES[:3]})
RULES.add({mode: partial(reduce, mode) for mode in ("Max", "Min")})


def _variance(x: Tensor, dim: Any, correction: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = integers(dim, "the axes") or range(x.ndim)
    count = emit.real(emit.product([emit.dim(x, axis) for axis in axes]))
    mean, _, variance = emit.moments(x, axes)
    variance = variance * (count / emit.maximum(count - int(correction), 0))
    gone = () if keepdim else axes
    return emit.squeeze(variance, gone), emit.squeeze(mean, gone)


@RULES("ReduceStd", "StdMean")
def deviation(x: Tensor, axis: Any, unbiased: int, keep_dims: bool) -> tuple[Tensor, Tensor]:
    variance, mean = _variance(x, axis, unbiased, keep_dims)
    return emit.sqrt(variance), mean


@RULES("LpNorm")
def norm(x: Tensor, axis: Any, p: Any = 2, keep_dims: bool = False, epsilon: float = 0) -> Tensor:
    order, size = 2.0 if p is None else number(p, "p"), emit.absolute(x)
    emit.require(order != 0, "the norm of order 0 does not convert")
    if math.isinf(order):
        return reduce("Max" if order > 0 else "Min", size, axis, keep_dims)
    total = reduce(
        "Sum", emit.square(x) if order == 2 else emit.power(size, order), axis, keep_dims
    )
    y = emit.sqrt(total) if order == 2 else emit.power(total, 1 / order)
    return emit.maximum(y, epsilon) if epsilon else y


@RULES("LogSumExp")
def log_sum_exp(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    peak = emit.clamp(reduce("Max", x, dim, True), -np.inf, np.inf)
    y = emit.log(reduce("Sum", emit.exp(x - peak), dim, True)) + peak
    return y if keepdim else reduce("Sum", y, dim)


def _position(kind: str, x: Tensor, axis: Any, keep: bool = False) -> Tensor:
    if axis is None:
        flat = _position(kind, emit.reshape(x, [-1]), 0)
        return emit.unsqueeze(flat, range(x.ndim if keep else 0))
    return emit.arg_extreme(f"Arg{kind}Fusion", x, integer(axis, "the axis"), keep)


def _with_value(kind: str, x: Tensor, axis: Any = 0, keep_dims: bool = False) -> tuple[Any, ...]:
    return _position(kind, x, axis, keep_dims), reduce(kind, x, axis, keep_dims)


@RULES("TopK", "TopkExt")
def top_k(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(indexing.top_k(x, emit.scalar(tensor(k)), dim, largest))


@RULES("Sort", "SortExt")
def sort(x: Tensor, axis: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return top_k(x, emit.dim(x, axis), axis, descending)


@RULES("MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt", "Mm", "Mv", "Dot")
def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return emit.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


@RULES("Dense")
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = emit.matmul(x, weight, transpose_b=weight.ndim > 1)
    return y + bias if bias else y


RULES.add(
    {
        "Argmax ArgMaxV2": lambda x, axis=-1, output_type=None: _position("Max", x, axis),
        "Argmin ArgMin ArgminV2": lambda x, axis=-1, output_type=None: _position("Min", x, axis),
        "ArgMaxExt": partial(_position, "Max"),
        "ArgMinExt": partial(_position, "Min"),
        "ArgMaxWithValue": partial(_with_value, "Max"),
        "ArgMinWithValue": partial(_with_value, "Min"),
        "MaxDim": lambda x, dim, keepdim: _with_value("Max", x, dim, keepdim)[::-1],
        "MinDim": lambda x, dim, keepdim: _with_value("Min", x, dim, keepdim)[::-1],
        "ArgSort": lambda x, dim, descending, stable: sort(x, dim, descending)[1],
        "VarMean": _variance,
        "Var": lambda x, dim, correction, keepdim: _variance(x, dim, correction, keepdim)[0],
        "Std": lambda x, dim, correction, keepdim: deviation(x, dim, correction, keepdim)[0],
        "Norm LinalgVectorNorm": lambda x, p, dim, keepdim, to: norm(typed(x, to), dim, p, keepdim),
        "LpNormV2": lambda x, p, dim, keepdim, epsilon: norm(x, dim, p, keepdim, epsilon),
        "CumSum": lambda x, axis, exclusive=False, reverse=False: emit.cumsum(
            x, integer(axis, "the axis"), exclusive, reverse
        ),
        "CumsumExt": lambda x, dim, to: emit.cumsum(
            emit.cast(x, INT64) if to is None and x.dtype.kind != "f" else typed(x, to), dim
        ),
        "Addmm Baddbmm": lambda x, a, b, beta, alpha: (
            matmul(a, b) * alpha + (x * beta if beta else 0)
        ),
        "Outer Ger": lambda a, b: emit.unsqueeze(a, [1]) * b,
        "Einsum": lambda operands, equation: contraction.einsum(equation, operands),
        "EinsumExt": contraction.einsum,
    }
)
