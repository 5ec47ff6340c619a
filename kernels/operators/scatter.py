"""ScatterNd, ScatterNdUpdate, TensorScatterAdd, ScatterElements and UnsortedSegmentSum."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opulate.kernels.common.checks import extents, integer, require, require_indices, require_kind
from opulate.kernels.common.elementwise import buffer_for, common_type
from opulate.kernels.operators.gather import (
    addressed_shape,
    check_element_indices,
    coordinates,
    element_coordinates,
)
from opulate.registry import OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, Shape


def _check_updates(updates: TensorSpec, expected: Shape) -> None:
    require_kind(updates, "fiub", "updates")
    require(
        updates.shape == expected,
        f"updates must have shape {list(expected)}, found {list(updates.shape)}",
    )


def _copy(x: Array, updates: Array, out: Array | None) -> Array:
    y = buffer_for(out, x, dtype=common_type((x, updates)))
    np.copyto(y, x)
    return y


def _add_at(y: Array, index: tuple[Array, ...], updates: Array) -> None:
    """`np.add.at` in its fast form: flat positions, and numpy's own dtype object."""
    if y.flags.c_contiguous and y.size:
        width = math.prod(y.shape[len(index) :])
        starts = np.ravel_multi_index(index, y.shape[: len(index)], mode="wrap") * width
        index = (np.add.outer(starts, np.arange(width)).ravel(),)
        y, updates = (x.reshape(-1).view(x.dtype.type) for x in (y, updates))
    np.add.at(y, index, updates)


@reg_populate("ScatterNd")
class ScatterNdParameter(OpParameter):
    """Adds updates to zeros."""

    def data_inputs(self, count: int) -> Sequence[int]:
        return (1,)


@reg_shape(ScatterNdParameter)
def scatter_nd_shape(
    params: ScatterNdParameter, indices: TensorSpec, updates: TensorSpec, shape: TensorSpec
) -> TensorSpec:
    result = updates.like(extents(shape))
    _check_updates(updates, addressed_shape(result.shape, indices))
    return result


@reg_kernel(ScatterNdParameter)
def scatter_nd(params: ScatterNdParameter, indices: Array, updates: Array, shape: Array) -> Array:
    y = np.zeros(shape.ravel().tolist(), updates.dtype)
    _add_at(y[None], coordinates(y.shape, indices), updates)
    return y


@reg_populate("ScatterNdUpdate", "TensorScatterAdd")
class ScatterIntoParameter(OpParameter):
    """Where an index repeats, ScatterNdUpdate keeps the last update, and TensorScatterAdd all."""

    op: str

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(0, count, 2)


@reg_shape(ScatterIntoParameter)
def scatter_into_shape(
    params: ScatterIntoParameter, x: TensorSpec, indices: TensorSpec, updates: TensorSpec
) -> TensorSpec:
    _check_updates(updates, addressed_shape(x.shape, indices))
    return x.like(dtype=common_type((x, updates)))


@reg_kernel(ScatterIntoParameter)
def scatter_into(
    params: ScatterIntoParameter,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    out: Array | None = None,
) -> Array:
    y, index = _copy(x, updates, out), coordinates(x.shape, indices)
    if params.op == "TensorScatterAdd":
        _add_at(y[None], index, updates)
    else:
        y[None][index] = updates
    return y


@reg_populate("ScatterElements")
class ScatterElementsParameter(OpParameter):
    """The inverse of GatherD."""

    axis: int = 0


@reg_shape(ScatterElementsParameter)
def scatter_elements_shape(
    params: ScatterElementsParameter, x: TensorSpec, indices: TensorSpec, updates: TensorSpec
) -> TensorSpec:
    check_element_indices(x, indices, params.axis)
    _check_updates(updates, indices.shape)
    return x.like(dtype=common_type((x, updates)))


@reg_kernel(ScatterElementsParameter)
def scatter_elements(
    params: ScatterElementsParameter,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    out: Array | None = None,
) -> Array:
    y = _copy(x, updates, out)
    y[element_coordinates(x.shape, indices, params.axis)] = updates
    return y


@reg_populate("UnsortedSegmentSum")
class UnsortedSegmentSumParameter(OpParameter):
    """As in TensorFlow, what has a negative segment id is left out."""


@reg_shape(UnsortedSegmentSumParameter)
def unsorted_segment_sum_shape(
    params: UnsortedSegmentSumParameter, x: TensorSpec, segment_ids: TensorSpec, count: TensorSpec
) -> TensorSpec:
    require_kind(x, "fiu")
    require_kind(segment_ids, "iu", "segment_ids")
    require(
        x.shape[: segment_ids.ndim] == segment_ids.shape,
        f"shape {list(x.shape)} must start with that of segment_ids, {list(segment_ids.shape)}",
    )
    return x.like((integer(count, "the number of segments"), *x.shape[segment_ids.ndim :]))


@reg_kernel(UnsortedSegmentSumParameter)
def unsorted_segment_sum(
    params: UnsortedSegmentSumParameter, x: Array, segment_ids: Array, count: Array
) -> Array:
    is_kept = segment_ids >= 0
    return segment_sum(x[is_kept], segment_ids[is_kept], count.item())


def segment_sum(rows: Array, segment_ids: Array, count: int) -> Array:
    require_indices(segment_ids, count, from_end=False)
    y = np.zeros((count, *rows.shape[1:]), rows.dtype)
    _add_at(y, (segment_ids,), rows)
    return y
