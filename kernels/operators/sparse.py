"""NonZero, SparseToDense, SparseSegmentSum, SparseReshape and SparseFillEmptyRows."""

from __future__ import annotations

import math

import numpy as np

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    count_in,
    extents,
    integers,
    require,
    require_indices,
    require_kind,
    require_one,
    require_rank,
)
from opulate.kernels.operators.scatter import segment_sum
from opulate.registry import OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import BOOL, INT32, Array, Shape


def _check_coordinates(indices: TensorSpec, rank: int) -> None:
    require_kind(indices, "iu", "indices")
    require(
        rank > 0 and indices.shape[1:] == (rank,),
        f"indices must have a row of {rank} for each entry, found shape {list(indices.shape)}",
    )


def _columns(indices: Array, shape: Shape) -> tuple[Array, ...]:
    columns = tuple(indices.reshape(-1, len(shape)).T)
    for column, extent in zip(columns, shape, strict=True):
        require_indices(column, extent, from_end=False)
    return columns


@reg_populate("NonZero")
class NonZeroParameter(OpParameter):
    """The coordinates of the elements that are not 0, a column for each."""


@reg_shape(NonZeroParameter)
def non_zero_shape(params: NonZeroParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "bfiu")
    return TensorSpec((x.ndim, count_in(x, np.count_nonzero)), INT32)


@reg_kernel(NonZeroParameter)
def non_zero(params: NonZeroParameter, x: Array) -> Array:
    return np.argwhere(x).T.astype(INT32, order="C")


@reg_populate("SparseToDense")
class SparseToDenseParameter(OpParameter):
    pass


@reg_shape(SparseToDenseParameter)
def sparse_to_dense_shape(
    params: SparseToDenseParameter,
    indices: TensorSpec,
    shape: TensorSpec,
    values: TensorSpec,
    default: TensorSpec,
) -> TensorSpec:
    # The coordinates in a vector may come as bare numbers.
    rows = indices if indices.ndim > 1 else indices.like((indices.size, 1))
    _check_coordinates(rows, shape.size)
    require_kind(values, "fiub", "values")
    require_one(default, "default")
    require(
        values.size in (1, rows.shape[0]),
        f"expected 1 or {rows.shape[0]} values, found shape {list(values.shape)}",
    )
    return values.like(extents(shape))


@reg_kernel(SparseToDenseParameter)
def sparse_to_dense(
    params: SparseToDenseParameter, indices: Array, shape: Array, values: Array, default: Array
) -> Array:
    y = np.full(shape.ravel().tolist(), default.reshape(()), values.dtype)
    y[_columns(indices, y.shape)] = values.ravel()
    return y


@reg_populate("SparseSegmentSum")
class SparseSegmentSumParameter(OpParameter):
    pass


@reg_shape(SparseSegmentSumParameter)
def sparse_segment_sum_shape(
    params: SparseSegmentSumParameter, x: TensorSpec, rows: TensorSpec, segment_ids: TensorSpec
) -> TensorSpec:
    require_kind(x, "fiu")
    require_kind(rows, "iu", "rows")
    require_kind(segment_ids, "iu", "segment_ids")
    require(x.ndim > 0, "x must have rank 1 or more, found a scalar")
    require(
        rows.ndim == 1 and rows.shape == segment_ids.shape,
        f"rows and segment_ids must be vectors of one length, "
        f"found shapes {list(rows.shape)} and {list(segment_ids.shape)}",
    )
    current_limits().check_tensor(rows.shape + x.shape[1:], x.dtype.itemsize)
    return x.like((count_in(segment_ids, _segment_count), *x.shape[1:]))


@reg_kernel(SparseSegmentSumParameter)
def sparse_segment_sum(
    params: SparseSegmentSumParameter, x: Array, rows: Array, segment_ids: Array
) -> Array:
    require_indices(rows, len(x), from_end=False)
    return segment_sum(x[rows], segment_ids, _segment_count(segment_ids))


def _segment_count(segment_ids: Array) -> int:
    return max(int(segment_ids.max()) + 1, 0) if segment_ids.size else 0


@reg_populate("SparseReshape")
class SparseReshapeParameter(OpParameter):
    """The outputs are the new coordinates, and the new shape with any -1 worked out."""


@reg_shape(SparseReshapeParameter)
def sparse_reshape_shape(
    params: SparseReshapeParameter, indices: TensorSpec, shape: TensorSpec, new_shape: TensorSpec
) -> list[TensorSpec]:
    _check_coordinates(indices, shape.size)
    require_kind(new_shape, "iu", "new_shape")
    require_rank(new_shape, 1, "new_shape")
    require(new_shape.size > 0, "new_shape must have an extent, found none")
    return [indices.like((indices.shape[0], new_shape.size)), new_shape.like()]


@reg_kernel(SparseReshapeParameter)
def sparse_reshape(
    params: SparseReshapeParameter, indices: Array, shape: Array, new_shape: Array
) -> list[Array]:
    current_limits().check("max_rank", new_shape.size, "the length of new_shape")
    old, new = extents(TensorSpec.of(shape)), integers(TensorSpec.of(new_shape), "new_shape")
    size = math.prod(old)
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)] = size // -math.prod(new)
    require(
        min(new) >= 0 and math.prod(new) == size < 2**63,
        f"cannot reshape {list(old)} to {new_shape.tolist()}",
    )
    require(
        max(new) <= min(np.iinfo(array.dtype).max for array in (indices, new_shape)),
        f"the new shape {new} overflows the type of the indices",
    )
    columns = _columns(indices, old)
    moved = np.empty((len(indices), len(new)), indices.dtype)
    if len(indices):
        moved.T[...] = np.unravel_index(np.ravel_multi_index(columns, old), new)
    return [moved, np.array(new, new_shape.dtype)]


@reg_populate("SparseFillEmptyRows")
class SparseFillEmptyRowsParameter(OpParameter):
    """The outputs are indices, values, which rows were empty, and where each entry has gone."""


@reg_shape(SparseFillEmptyRowsParameter)
def sparse_fill_empty_rows_shape(
    params: SparseFillEmptyRowsParameter,
    indices: TensorSpec,
    values: TensorSpec,
    shape: TensorSpec,
    default: TensorSpec,
) -> list[TensorSpec]:
    _check_coordinates(indices, shape.size)
    require_kind(values, "fiub", "values")
    require_one(default, "default")
    require(
        values.shape == indices.shape[:1],
        f"expected {indices.shape[0]} values, found shape {list(values.shape)}",
    )
    dense = extents(shape)
    rows = _columns(indices.require_value(), dense)[0]
    count = values.size + dense[0] - np.unique(rows).size
    return [
        indices.like((count, len(dense))),
        values.like([count]),
        TensorSpec(dense[:1], BOOL),
        values.like(dtype=INT32),
    ]


@reg_kernel(SparseFillEmptyRowsParameter)
def sparse_fill_empty_rows(
    params: SparseFillEmptyRowsParameter,
    indices: Array,
    values: Array,
    shape: Array,
    default: Array,
) -> list[Array]:
    is_empty = np.ones(shape.flat[0], BOOL)
    is_empty[indices[:, 0]] = False
    added = np.zeros((np.count_nonzero(is_empty), indices.shape[1]), indices.dtype)
    added[:, 0] = np.flatnonzero(is_empty)
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, np.full(len(added), default.reshape(()), values.dtype)])
    order = np.argsort(all_indices[:, 0], kind="stable")
    places = np.argsort(order)[: len(values)].astype(INT32)
    return [all_indices[order], all_values[order], is_empty, places]
