"""Casts, functions, comparisons, reductions and matrix products, beyond Python's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opulate.converter.emit.known import add, axis_of, const, graph, has_same_shape, is_all
from opulate.converter.emit.shapes import END, arange, vector
from opulate.graph import Node, QuantParam, Tensor
from opulate.graph.edit.emit import Operand, alike, real_type
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, INT64, UNRANKED, computed_as, type_id_of

_LARGEST = float(np.finfo(np.float32).max)


def _function(op: str) -> Callable[..., Tensor]:
    return lambda *operands: graph().apply(op, *operands)


absolute = _function("Abs")
ceil = _function("Ceil")
cos = _function("Cos")
exp = _function("ExpFusion")
floor = _function("Floor")
log = _function("Log")
log1p = _function("Log1p")
rint = _function("Round")
sin = _function("Sin")
sqrt = _function("Sqrt")
square = _function("Square")
equal = _function("Equal")
maximum = _function("Maximum")
minimum = _function("Minimum")
fmod = _function("Mod")


def not_equal(a: Operand, b: Operand) -> Tensor:
    """A phone's float16 NotEqual computes Equal, so floats are tested for equality instead."""
    a, b = alike(a, b)
    return is_false(equal(a, b)) if real_type(a).kind == "f" else add("NotEqual", a, b)


def is_false(comparison: Tensor) -> Tensor:
    """As `~`, which on a phone mistakes the 255 that a float16 comparison stores for true."""
    return equal(cast(comparison, INT32), 0)


def activation(kind: str, x: Tensor, **attrs: Any) -> Tensor:
    """`kind` is a member of ActivationType. A phone has no activations for integers."""
    if kind in ("RELU", "RELU6") and real_type(x).kind == "i":
        return maximum(x, 0) if kind == "RELU" else clip(x, 0, 6)
    return x if kind == "NO_ACTIVATION" else add("Activation", x, activation_type=kind, **attrs)


def cast(x: Tensor, to: npt.DTypeLike) -> Tensor:
    """float16 is only for storage, and stands for float32."""
    dtype = computed_as(np.dtype(to))
    if dtype == computed_as(x.dtype):
        return x
    if (data := x.data) is not None and "O" not in (x.dtype.kind, dtype.kind):
        return const(data.astype(dtype))  # between any types that a source may have
    return not_equal(x, 0) if dtype == BOOL else add("Cast", x, [type_id_of(dtype)])


def real(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else cast(x, FLOAT32)


def quantize(x: Tensor, entry: QuantParam, dtype: npt.DTypeLike = np.int8) -> Tensor:
    """Round reals to 8-bit integers that carry their scale; or go between int8 and uint8."""
    return _change_storage(x, Tensor("", UNRANKED, np.dtype(dtype), quant=(entry,)))


def dequantize(x: Tensor) -> Tensor:
    return _change_storage(x, Tensor("", UNRANKED, FLOAT32))


def _change_storage(x: Tensor, y: Tensor) -> Tensor:
    return graph().insert(storage_cast(x, y, graph().fresh_name("QuantDTypeCast")))[0]


def storage_cast(x: Tensor, y: Tensor, name: str) -> Node:
    """The QuantDTypeCast node from `x` to `y`."""
    types = {"src_t": type_id_of(computed_as(x.dtype)), "dst_t": type_id_of(computed_as(y.dtype))}
    return Node("QuantDTypeCast", [x], [y], types, name=name)


def saturated(x: Tensor) -> Tensor:
    """A bound, for which anything past int32 means "no limit"."""
    data = x.data if x.dtype == INT64 else None
    return x if data is None else const(data.clip(-END - 1, END))


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """As `clip` between two numbers, but floats take one node, which others can fuse."""
    if real_type(x).kind != "f":
        return clip(x, *(int(min(max(bound, -END - 1), END)) for bound in (low, high)))
    if low == 0 and (high == 6 or high >= _LARGEST):
        return activation("RELU6" if high == 6 else "RELU", x)
    low, high = (min(max(bound, -_LARGEST), _LARGEST) for bound in (min(low, high), high))
    return activation("HARD_TANH", x, min_val=low, max_val=high)


def sign(x: Tensor) -> Tensor:
    """NaN stays NaN."""
    positive = where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else where(x < 0, -1, positive)


def softsign(x: Tensor) -> Tensor:
    return x / (absolute(x) + 1)


def celu(x: Tensor, alpha: float) -> Tensor:
    if alpha > 0:
        return activation("ELU", x / alpha, alpha=1.0) * alpha
    return maximum(x, 0) + minimum((exp(x / alpha) - 1) * alpha, 0)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """For any slope that broadcasts."""
    return maximum(x, 0) + minimum(x, 0) * slope


def spaced(first: Tensor, last: Tensor, count: Tensor) -> Tensor:
    """As numpy's linspace."""
    return first + real(arange(count)) * ((last - first) / real(maximum(count - 1, 1)))


def total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def ceil_div(a: Tensor, b: int | Tensor) -> Tensor:
    """For integers that are not negative."""
    return (a + (b - 1)) / b


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    choices = alike(a, b)
    y = add("Where", condition, *choices)
    for choice, truth in zip(choices, (True, False), strict=True):
        if is_all(condition, truth) and has_same_shape(choice, y) and choice.dtype == y.dtype:
            return choice
    return y


def from_front(index: Tensor, extent: Operand) -> Tensor:
    """Indices that count from the end when negative, as ones that do not."""
    if (known := index.data) is not None and (known >= 0).all():
        return index
    return index + cast(index < 0, index.dtype) * cast(alike(index, extent)[1], index.dtype)


def power(x: Tensor, exponent: Operand) -> Tensor:
    x, y = alike(x, exponent)
    return x if not y.shape and is_all(y, 1) else add("PowFusion", x, y)


def reduce(mode: str, x: Tensor, axes: Sequence[int] | Tensor | None, keep: bool = False) -> Tensor:
    """A member of ReduceMode, without its prefix, over some axes or else over all."""
    if axes is None and x.shape != UNRANKED:
        axes = range(x.ndim)
    if axes is not None and not isinstance(axes, Tensor):
        if not axes:
            return x
        axes = const(sorted({axis_of(x, axis) for axis in axes}))
    return add("ReduceFusion", x, *([axes] if axes else []), mode=f"Reduce{mode}", keep_dims=keep)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    mean = reduce("Mean", x, axes, keep=True)
    deviation = x - mean
    return mean, deviation, reduce("Mean", square(deviation), axes, keep=True)


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    _, deviation, variance = moments(x, axes)
    return deviation / sqrt(variance + epsilon)


def extreme(x: Tensor, *, lowest: bool) -> float:
    """The end of the range of the type of `x`. int64 is computed in 32 bits."""
    if x.dtype.kind == "f":
        return -np.inf if lowest else np.inf
    bounds = np.iinfo("int32" if x.dtype == INT64 else x.dtype.name)
    return bounds.min if lowest else bounds.max


def arg_extreme(op: str, x: Tensor, axis: int, keep: bool) -> Tensor:
    """Where the first largest or smallest element is."""
    return add(op, x, axis=axis_of(x, axis), top_k=1, keep_dims=keep)


def cumsum(x: Tensor, axis: int | Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    at = vector([axis])
    if (known := at.data) is not None:
        at = const([axis_of(x, known.item())])
    return add("CumSum", x, at, exclusive=exclusive, reverse=reverse)


def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """As numpy's, except that nothing transposes a vector."""
    return add("MatMulFusion", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
