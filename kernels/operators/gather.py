"""Gather, GatherNd, GatherD and EmbeddingLookupFusion. An index out of range is an error."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    checked_axis,
    integer,
    require,
    require_indices,
    require_kind,
    unknown_shape,
)
from opulate.kernels.common.elementwise import common_type
from opulate.kernels.common.movement import MovementParameter
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, Shape


@reg_populate("Gather")
class GatherParameter(MovementParameter):
    weight_input = 0

    def keeps_samples_apart(self, site: Site) -> bool:
        x, indices, axis = site.inputs
        if axis.value is None or x.is_constant == indices.is_constant:
            return False
        is_along_rows = integer(axis, "axis") % x.ndim == 0
        return (is_along_rows and indices.ndim > 0) if indices.value is None else not is_along_rows


@reg_shape(GatherParameter)
def gather_shape(
    params: GatherParameter, x: TensorSpec, indices: TensorSpec, axis: TensorSpec
) -> TensorSpec:
    require_kind(indices, "iuf", "indices")  # the official runtime truncates floats
    if axis.value is None:
        return x.like(unknown_shape(x.ndim - 1 + indices.ndim))
    along = checked_axis(integer(axis, "axis"), x.ndim)
    return x.like(x.shape[:along] + indices.shape + x.shape[along + 1 :])


@reg_kernel(GatherParameter)
def gather(
    params: GatherParameter, x: Array, indices: Array, axis: Array, *, out: Array | None = None
) -> Array:
    along = axis.item()
    require(indices.dtype.kind != "f" or np.isfinite(indices).all(), "an index is not finite")
    require_indices(indices, x.shape[along])
    # The default mode would check once more, and fill a temporary before it touches `out`.
    return np.asarray(x.take(indices.astype(np.intp), along, out, mode="wrap"), x.dtype)


@reg_populate("GatherNd")
class GatherNdParameter(MovementParameter):
    pass


def addressed_shape(shape: Shape, indices: TensorSpec) -> Shape:
    """The shape of what the coordinates along the last axis of `indices` address in `shape`."""
    require_kind(indices, "iu", "indices")
    require(
        indices.ndim > 0 and indices.shape[-1] <= len(shape),
        f"indices of shape {list(indices.shape)} are no coordinates in shape {list(shape)}",
    )
    return indices.shape[:-1] + shape[indices.shape[-1] :]


def coordinates(shape: Shape, indices: Array) -> tuple[Array, ...]:
    """`indices` as an index, for an array of `shape` that has been given a unit axis in front.

    That axis keeps the index right even for coordinates of no entries.
    """
    columns = [indices[..., axis] for axis in range(indices.shape[-1])]
    for column, extent in zip(columns, shape, strict=False):
        require_indices(column, extent)
    return np.zeros(indices.shape[:-1], np.intp), *columns


@reg_shape(GatherNdParameter)
def gather_nd_shape(params: GatherNdParameter, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
    return x.like(addressed_shape(x.shape, indices))


@reg_kernel(GatherNdParameter)
def gather_nd(params: GatherNdParameter, x: Array, indices: Array) -> Array:
    return np.asarray(x[None][coordinates(x.shape, indices)], x.dtype)


@reg_populate("GatherD")
class GatherDParameter(MovementParameter):
    pass


def check_element_indices(x: TensorSpec, indices: TensorSpec, axis: int) -> None:
    require_kind(indices, "iu", "indices")
    along = checked_axis(axis, x.ndim)
    require(
        indices.ndim == x.ndim
        and all(indices.shape[i] <= x.shape[i] for i in range(x.ndim) if i != along),
        f"indices of shape {list(indices.shape)} must fit in {list(x.shape)} "
        f"except along axis {axis}",
    )


def element_coordinates(shape: Shape, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index of each element's own position, but with its value in place of `axis`."""
    require_indices(indices, shape[axis])
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


@reg_shape(GatherDParameter)
def gather_d_shape(
    params: GatherDParameter, x: TensorSpec, axis: TensorSpec, indices: TensorSpec
) -> TensorSpec:
    check_element_indices(x, indices, integer(axis, "axis"))
    return x.like(indices.shape)


@reg_kernel(GatherDParameter)
def gather_d(params: GatherDParameter, x: Array, axis: Array, indices: Array) -> Array:
    return x[element_coordinates(x.shape, indices, axis.item())]


@reg_populate("EmbeddingLookupFusion")
class EmbeddingLookupParameter(OpParameter):
    """The inputs are tables, which count as joined along axis 0, and then the ids."""

    max_norm: Annotated[float, Field(ge=0)] = 0.0
    """Unless it is 0, rows with a greater L2 norm are scaled down to it."""


@reg_shape(EmbeddingLookupParameter)
def embedding_lookup_shape(
    params: EmbeddingLookupParameter, table: TensorSpec, *others: TensorSpec
) -> TensorSpec:
    *tables, ids = table, *others
    require(tables, "expected the inputs (tables..., ids), found 1")
    require_kind(ids, "iu", "ids")
    for spec in tables:
        require_kind(spec, "f" if params.max_norm else "fiub", "a table")
        require(
            spec.ndim > 0 and spec.shape[1:] == table.shape[1:],
            f"tables must have rows of one shape, found {list(table.shape)} and {list(spec.shape)}",
        )
    joined = sum(spec.shape[0] for spec in tables), *table.shape[1:]
    current_limits().check_tensor(joined, table.dtype.itemsize)
    return TensorSpec(ids.shape + table.shape[1:], common_type(tables))


@reg_kernel(EmbeddingLookupParameter)
def embedding_lookup(
    params: EmbeddingLookupParameter, table: Array, *more_tables_then_ids: Array
) -> Array:
    *tables, ids = table, *more_tables_then_ids
    if len(tables) > 1:
        table = np.concatenate(tables, dtype=common_type(tables))
    require_indices(ids, len(table))
    rows = np.asarray(table[ids])
    if params.max_norm:
        norms = np.sqrt(np.square(rows).sum(tuple(range(ids.ndim, rows.ndim)), keepdims=True))
        rows = rows * (params.max_norm / np.maximum(norms, params.max_norm))
    return rows
