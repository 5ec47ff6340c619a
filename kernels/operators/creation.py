"""Fill, ConstantOfShape, ZerosLike, OnesLike, Range, LinSpace, OneHot, Triu and Tril."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pydantic

from opulate.base.dims import maximum
from opulate.base.errors import ModelError
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    checked_axis,
    extents,
    integer,
    require,
    require_kind,
    require_one,
)
from opulate.kernels.common.elementwise import broadcast_shape, common_type
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.specs import unknown_extent
from opulate.schema.dtypes import FLOAT32, INT32, Array, DType, computed_as, dtype_of


class _CreationParameter(OpParameter):
    def flops(self, site: Site) -> int:
        return 0


@reg_populate("Fill")
class FillParameter(_CreationParameter):
    pass


@reg_shape(FillParameter)
def fill_shape(params: OpParameter, value: TensorSpec, shape: TensorSpec) -> TensorSpec:
    require_one(value, "value", "fiubO")
    return value.like(extents(shape))


@reg_kernel(FillParameter)
def fill(params: OpParameter, value: Array, shape: Array) -> Array:
    return np.broadcast_to(value.reshape(()), shape.ravel().tolist())


@reg_populate("FillV2")
class FillV2Parameter(_CreationParameter):
    """Fill, with the shape first."""


@reg_shape(FillV2Parameter)
def fill_v2_shape(params: FillV2Parameter, shape: TensorSpec, value: TensorSpec) -> TensorSpec:
    return fill_shape(params, value, shape)


@reg_kernel(FillV2Parameter)
def fill_v2(params: FillV2Parameter, shape: Array, value: Array) -> Array:
    return fill(params, value, shape)


@reg_populate("ConstantOfShape")
class ConstantOfShapeParameter(_CreationParameter):
    data_type: int
    value: Annotated[tuple[float, ...], pydantic.Field(min_length=1)] = (0.0,)
    """Only the first entry counts."""

    @property
    def dtype(self) -> DType:
        return computed_as(dtype_of(self.data_type))

    @pydantic.field_validator("data_type")
    @classmethod
    def _is_numeric(cls, data_type: int) -> int:
        try:
            if dtype_of(data_type).kind in "fiub":
                return data_type
        except ModelError as error:
            raise ValueError(f"should be the id of a numeric type ({error})") from None
        raise ValueError("should be the id of a numeric type, such as 43 for float32")


@reg_shape(ConstantOfShapeParameter)
def constant_of_shape_shape(params: ConstantOfShapeParameter, shape: TensorSpec) -> TensorSpec:
    return TensorSpec(extents(shape), params.dtype)


@reg_kernel(ConstantOfShapeParameter)
def constant_of_shape(params: ConstantOfShapeParameter, shape: Array) -> Array:
    value = params.value[0]
    if params.dtype.kind in "iu":
        # The attribute is a float32, which rounds the greatest int32 up and out of range.
        bounds = np.iinfo(params.dtype)
        require(not math.isnan(value), f"value: expected a number of type {params.dtype}: {value}")
        value = int(min(max(float(np.float32(value)), bounds.min), bounds.max))
    return fill(params, np.array(value, params.dtype), shape)


@reg_populate("ZerosLike", "OnesLike")
class FilledLikeParameter(_CreationParameter):
    op: str

    def keeps_samples_apart(self, site: Site) -> bool:
        return True

    def broadcast_inputs(self, count: int) -> int:
        return 1


@reg_shape(FilledLikeParameter)
def filled_like_shape(params: FilledLikeParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "fiubc")
    return x.like()


@reg_kernel(FilledLikeParameter)
def filled_like(params: FilledLikeParameter, x: Array) -> Array:
    return np.broadcast_to(np.array(params.op == "OnesLike", x.dtype), x.shape)


def _range_lengths(starts: Array, limits: Array, deltas: Array) -> Array:
    """Floats are divided in their own precision, as on the device: 0 to 0.3 by 0.1 has three."""
    require(deltas.all(), "delta must not be 0")
    dtype = common_type((starts, limits, deltas))
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            lengths = np.ceil((limits.astype(dtype) - starts.astype(dtype)) / deltas.astype(dtype))
    else:
        # As Python's own integers, which cannot overflow.
        lengths = -((starts.astype(object) - limits.astype(object)) // deltas.astype(object))
    require((lengths < 2**31).all(), "start, limit and delta give no range of a possible size")
    counts = np.asarray(np.maximum(lengths, 0), np.int64)
    _check_counting_to(int(counts.sum()))
    return counts


def _check_counting_to(count: int) -> None:
    """Counting is done in 64 bits, however narrow the result, and even if no node reads it."""
    current_limits().check_tensor([count], 8)


def _range_values(starts: Array, deltas: Array, steps: Array, dtype: DType) -> Array:
    working = np.float64 if dtype.kind == "f" else np.int64
    return np.asarray(starts.astype(working) + steps * deltas.astype(working)).astype(dtype)


@reg_populate("Range")
class RangeParameter(_CreationParameter):
    """With fewer than three inputs, the attributes give the range, in int32."""

    d_type: int = 0
    """Not consulted."""
    start: Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)] = 0
    limit: Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)] = 0
    delta: Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)] = 1

    def operands(self, *given: Array | None) -> list[Array]:
        """Start, limit and delta, as vectors of one element."""
        arrays = [array.ravel() for array in given if array is not None]
        attributes = self.start, self.limit, self.delta
        return arrays if len(arrays) == 3 else [np.array([n], INT32) for n in attributes]

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@reg_shape(RangeParameter)
def range_shape(params: RangeParameter, *inputs: TensorSpec) -> TensorSpec:
    require(len(inputs) in (0, 1, 3), "expected the inputs (start, limit, delta), found 2")
    given = inputs if len(inputs) == 3 else ()
    for name, spec in zip(("start", "limit", "delta"), given, strict=False):
        require_one(spec, name, "fiu")
    if any(spec.value is None for spec in given):
        return TensorSpec([_open_length(*given)], common_type(given))
    operands = params.operands(*(spec.value for spec in given))
    return TensorSpec(_range_lengths(*operands), common_type(operands))


def _open_length(start: TensorSpec, limit: TensorSpec, delta: TensorSpec) -> int:
    step = 0 if delta.value is None else delta.value.item()
    if not step or common_type((start, limit, delta)).kind != "i":
        return unknown_extent()
    return maximum(-((integer(start, "start") - integer(limit, "limit")) // step), 0)


@reg_kernel(RangeParameter)
def range_(
    params: RangeParameter,
    start: Array | None = None,
    limit: Array | None = None,
    delta: Array | None = None,
) -> Array:
    starts, _, deltas = operands = params.operands(start, limit, delta)
    steps = np.arange(_range_lengths(*operands).item())
    return _range_values(starts, deltas, steps, common_type(operands))


@reg_populate("RaggedRange")
class RaggedRangeParameter(_CreationParameter):
    """The outputs are where each range starts and the last one ends, and all their values."""


@reg_shape(RaggedRangeParameter)
def ragged_range_shape(
    params: RaggedRangeParameter, starts: TensorSpec, limits: TensorSpec, deltas: TensorSpec
) -> list[TensorSpec]:
    specs = starts, limits, deltas
    for name, spec in zip(("starts", "limits", "deltas"), specs, strict=True):
        require_kind(spec, "fiu", name)
        require(spec.ndim <= 1, f"{name} must have rank 0 or 1, found shape {list(spec.shape)}")
    (count,) = broadcast_shape((1,), *(spec.shape for spec in specs))
    lengths = _range_lengths(*(spec.require_value().ravel() for spec in specs))
    return [TensorSpec([count + 1], INT32), TensorSpec([lengths.sum()], common_type(specs))]


@reg_kernel(RaggedRangeParameter)
def ragged_range(
    params: RaggedRangeParameter, starts: Array, limits: Array, deltas: Array
) -> list[Array]:
    starts, _, deltas = operands = np.broadcast_arrays(starts.ravel(), limits, deltas)
    lengths = _range_lengths(*operands)
    splits = np.concatenate([[0], lengths.cumsum()])
    steps = np.arange(splits[-1]) - splits[:-1].repeat(lengths)
    dtype = common_type(operands)
    values = _range_values(starts.repeat(lengths), deltas.repeat(lengths), steps, dtype)
    return [splits.astype(INT32), values]


@reg_populate("LinSpace")
class LinSpaceParameter(_CreationParameter):
    pass


@reg_shape(LinSpaceParameter)
def lin_space_shape(
    params: LinSpaceParameter, start: TensorSpec, stop: TensorSpec, count: TensorSpec
) -> TensorSpec:
    require_one(start, "start", "fiu")
    require_one(stop, "stop", "fiu")
    return TensorSpec([integer(count, "count")], _spaced_type(start.dtype))


@reg_kernel(LinSpaceParameter)
def lin_space(params: LinSpaceParameter, start: Array, stop: Array, count: Array) -> Array:
    return np.linspace(start.item(), stop.item(), count.item(), dtype=_spaced_type(start.dtype))


def _spaced_type(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else FLOAT32


@reg_populate("OneHot")
class OneHotParameter(_CreationParameter):
    """An index out of range gives a row of off.

    Off and on may come as one pair, in that order; then a negative index counts from the end.
    """

    axis: int = 0


@reg_shape(OneHotParameter)
def one_hot_shape(
    params: OneHotParameter,
    indices: TensorSpec,
    depth: TensorSpec,
    on: TensorSpec,
    off: TensorSpec | None = None,
) -> TensorSpec:
    require_kind(indices, "iu", "indices")
    if off is None:
        require_kind(on, "fiub", "[off, on]")
        require(on.size == 2, f"[off, on] must be two numbers, found shape {list(on.shape)}")
    else:
        require_one(on, "on")
        require_one(off, "off")
    axis = checked_axis(params.axis, indices.ndim + 1)
    shape = *indices.shape[:axis], integer(depth, "depth"), *indices.shape[axis:]
    _check_counting_to(shape[axis])
    return TensorSpec(shape, common_type((on, off or on)))


@reg_kernel(OneHotParameter)
def one_hot(
    params: OneHotParameter, indices: Array, depth: Array, on: Array, off: Array | None = None
) -> Array:
    axis, count = params.axis % (indices.ndim + 1), depth.item()
    hot = np.expand_dims(indices, axis).astype(np.int64)
    if off is None:
        off, on = on.reshape(2, 1)
        hot[hot < 0] += count
    classes = np.arange(count).reshape(count, *[1] * (indices.ndim - axis))
    return np.where(hot == classes, on.reshape(()), off.reshape(())).astype(common_type((on, off)))


@reg_populate("Triu", "Tril")
class TriangleParameter(_CreationParameter):
    """Zeros below (Triu) or above (Tril) the k-th diagonal of the last two axes."""

    op: str


@reg_shape(TriangleParameter)
def triangle_shape(
    params: TriangleParameter, x: TensorSpec, k: TensorSpec | None = None
) -> TensorSpec:
    require_kind(x, "fiub")
    require(x.ndim >= 2, f"x must have rank 2 or more, found shape {list(x.shape)}")
    if k is not None:
        require_one(k, "k", "iu")
    return x.like()


@reg_kernel(TriangleParameter)
def triangle(params: TriangleParameter, x: Array, k: Array | None = None) -> Array:
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(k.item(), -rows), columns)
    return np.triu(x, diagonal) if params.op == "Triu" else np.tril(x, diagonal)
