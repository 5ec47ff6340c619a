"""ReduceFusion, All and CumSum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from opulate.base.cases import is_known
from opulate.kernels.common.checks import (
    checked_axis,
    integer,
    integers,
    require,
    require_kind,
    unknown_shape,
    with_extent,
)
from opulate.kernels.common.elementwise import buffer_for
from opulate.kernels.operators.binary import divide
from opulate.registry import (
    OpParameter,
    Site,
    TensorSpec,
    ValueNeeded,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import FLOAT32, Array

ReduceMode: TypeAlias = Literal[
    "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
    "ReduceASum", "ReduceAll", "ReduceL2",
]  # fmt: skip

_LONGEST_FLOAT32_SUM = 4096
"""Adding more terms than this one after another would lose digits."""


def sum_over(x: Array, axes: Sequence[int]) -> Array:
    """The sum in the type of x, with `axes`, which are not negative, kept as 1."""
    if x.dtype != FLOAT32 or x.size == 0:
        return np.asarray(x.sum(tuple(axes), x.dtype, keepdims=True))
    for axis in axes:
        x = _sum_floats(x, axis)
    return x


def _sum_floats(x: Array, axis: int) -> Array:
    """As a product with ones: numpy pays for every short row that it adds, and BLAS does not."""
    count, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if count > _LONGEST_FLOAT32_SUM:
        return np.asarray(x.sum(axis, np.float64, keepdims=True), FLOAT32)
    ones = np.ones(count, FLOAT32)
    total: Array = x.reshape(-1, count) @ ones if inner == 1 else ones @ x.reshape(-1, count, inner)
    return total.reshape(with_extent(x.shape, axis, 1))


@reg_populate("ReduceFusion")
class ReduceParameter(OpParameter):
    keep_dims: bool = False
    mode: ReduceMode = "ReduceMean"
    reduce_to_end: bool = False
    """Whether the one axis given stands for all from there on."""
    coeff: float = 0.0

    @property
    def factor(self) -> float:
        """What the result is multiplied by."""
        return self.coeff if self.reduce_to_end and self.coeff else 1.0

    def reduced_axes(self, rank: int, axes: TensorSpec | None = None) -> tuple[int, ...]:
        """Sorted, and counted from the front. No axes mean all."""
        given = [] if axes is None or axes.size == 0 else integers(axes, "axes")
        if not given or (rank == 0 and given in ([0], [-1])):
            return tuple(range(rank))
        if self.reduce_to_end:
            require(len(given) == 1, f"reduce_to_end takes one axis, found {given[:8]}")
            return tuple(range(checked_axis(given[0], rank), rank))
        return tuple(sorted({checked_axis(axis, rank) for axis in given}))

    def flops(self, site: Site) -> int:
        return site.inputs[0].size

    def keeps_samples_apart(self, site: Site) -> bool:
        x, *axes = site.inputs
        is_fixed = all(spec.value is not None for spec in axes)
        return is_fixed and 0 not in self.reduced_axes(x.ndim, *axes)

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        x, *axes = site.inputs
        if self.mode not in ("ReduceProd", "ReduceSum") or self.factor != 1:
            return None
        total = _reduce(self.mode, x.require_elements(), self.reduced_axes(x.ndim, *axes))
        return [np.reshape(total, site.outputs[0].shape)]


@reg_populate("All")
class AllParameter(ReduceParameter):
    mode: Literal["ReduceAll"] = "ReduceAll"

    def to_attrs(self, op: str) -> dict[str, Any]:
        return {"keep_dims": int(self.keep_dims)}


@reg_shape(ReduceParameter)
def reduce_shape(
    params: ReduceParameter, x: TensorSpec, axes: TensorSpec | None = None
) -> TensorSpec:
    takes_bool = params.mode in ("ReduceAll", "ReduceMax", "ReduceMin", "ReduceProd")
    require_kind(x, "fiub" if takes_bool else "fiu")
    if axes is not None and axes.value is None and not is_known(axes.size == 0):
        is_one = is_known(axes.size == 1) and not params.reduce_to_end
        if not params.keep_dims and not is_one:
            raise ValueNeeded
        return x.like(unknown_shape(x.ndim - (not params.keep_dims)))
    reduced = params.reduced_axes(x.ndim, axes)
    if params.keep_dims:
        return x.like([1 if axis in reduced else extent for axis, extent in enumerate(x.shape)])
    return x.like([extent for axis, extent in enumerate(x.shape) if axis not in reduced])


@reg_kernel(ReduceParameter)
def reduce(params: ReduceParameter, x: Array, axes: Array | None = None, *, site: Site) -> Array:
    reduced = params.reduced_axes(x.ndim, None if axes is None else TensorSpec.of(axes))
    y = _reduce(params.mode, x, reduced)
    if params.factor != 1:
        y = y * params.factor
    return np.asarray(y).astype(x.dtype, copy=False).reshape(site.outputs[0].shape)


def _reduce(mode: ReduceMode, x: Array, axes: tuple[int, ...]) -> Any:
    match mode:
        case "ReduceSum":
            return sum_over(x, axes)
        case "ReduceASum":
            return sum_over(np.abs(x), axes)
        case "ReduceSumSquare":
            return sum_over(np.square(x), axes)
        case "ReduceL2":
            return np.sqrt(sum_over(np.square(x if x.dtype.kind == "f" else x * 1.0), axes))
        case "ReduceMean":
            return _mean(x, axes)
        case "ReduceProd":
            return x.prod(axes, x.dtype)
        case "ReduceAll":
            return x.all(axes)
        case "ReduceMax":
            return x.max(axes, initial=_extremes(x)[0])
        case "ReduceMin":
            return x.min(axes, initial=_extremes(x)[1])


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind == "f":
        return sum_over(x, axes) / count
    total = np.asarray(x.sum(axes, np.int64))
    require(count or not total.size, "the mean of no integers is a division by zero")
    divide(total, np.array(count), total)
    return total


def _extremes(x: Array) -> tuple[float, float]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-math.inf, math.inf)


@reg_populate("CumSum")
class CumSumParameter(OpParameter):
    exclusive: bool = False
    reverse: bool = False


@reg_shape(CumSumParameter)
def cumsum_shape(params: CumSumParameter, x: TensorSpec, axis: TensorSpec) -> TensorSpec:
    require_kind(x, "fiu")
    checked_axis(integer(axis, "axis"), x.ndim)
    return x.like()


@reg_kernel(CumSumParameter)
def cumsum(params: CumSumParameter, x: Array, axis: Array, *, out: Array | None = None) -> Array:
    y, step = buffer_for(out, x), -1 if params.reverse else 1
    terms, sums = (np.moveaxis(array, axis.item(), 0)[::step] for array in (x, y))
    if params.exclusive:
        sums[:1] = 0
        terms, sums = terms[:-1], sums[1:]
    np.cumsum(terms, 0, x.dtype, sums)
    return y
