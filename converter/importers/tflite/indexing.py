"""Operators that gather, scatter or create elements."""

from __future__ import annotations

import math

import numpy as np

from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32


@reg_tflite_import("GATHER")
def gather(op: TfliteOperator, x: Tensor, indices: Tensor) -> Tensor:
    options = op.options("GatherOptions")
    return indexing.gather_batched(x, indices, options["axis"], options["batch_dims"])


@reg_tflite_import("EMBEDDING_LOOKUP")
def embedding_lookup(op: TfliteOperator, ids: Tensor, table: Tensor) -> Tensor:
    return emit.add("Gather", table, ids, [0])


@reg_tflite_import("GATHER_ND")
def gather_nd(op: TfliteOperator, x: Tensor, indices: Tensor) -> Tensor:
    return emit.add("GatherNd", x, indices)


@reg_tflite_import("SCATTER_ND")
def scatter_nd(op: TfliteOperator, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return emit.add(
        "TensorScatterAdd", fill(op, shape, emit.const(0, updates.dtype)), indices, updates
    )


@reg_tflite_import("SPARSE_TO_DENSE")
def sparse_to_dense(
    op: TfliteOperator, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor
) -> Tensor:
    return indexing.sparse_to_dense(indices, shape, values, default)


@reg_tflite_import("SEGMENT_SUM", "UNSORTED_SEGMENT_SUM")
def segment_sum(op: TfliteOperator, x: Tensor, ids: Tensor, count: Tensor | None = None) -> Tensor:
    return indexing.segment_sum(x, ids, count)


@reg_tflite_import("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(op: TfliteOperator, x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    rank = op.rank(update, x.ndim)
    sizes = [emit.fixed_extent(update, axis) for axis in range(rank)]
    # Trailing axes that the update fills need no coordinates.
    depth = max([1, *(axis + 1 for axis in range(rank) if sizes[axis] != x.shape[axis])])
    current_limits().check_tensor([*sizes[:depth], depth], INT32.itemsize)
    room = emit.shape_of(x) - sizes
    start = emit.minimum(emit.maximum(start, 0), room)
    grid = np.indices(sizes[:depth], INT32).reshape(depth, -1).T
    places = grid + emit.add("Gather", start, list(range(depth)), [0])
    rows = emit.add("Reshape", update, [math.prod(sizes[:depth]), *sizes[depth:]])
    return emit.add("ScatterNdUpdate", x, places, rows)


@reg_tflite_import("MATRIX_DIAG")
def matrix_diag(op: TfliteOperator, diagonal: Tensor) -> Tensor:
    size = emit.fixed_extent(diagonal, -1)
    return indexing.with_diagonal(emit.const(0, diagonal.dtype), diagonal, size, size)


@reg_tflite_import("MATRIX_SET_DIAG")
def matrix_set_diag(op: TfliteOperator, x: Tensor, diagonal: Tensor) -> Tensor:
    return indexing.with_diagonal(x, diagonal, emit.fixed_extent(x, -2), emit.fixed_extent(x, -1))


@reg_tflite_import("ONE_HOT")
def one_hot(op: TfliteOperator, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    return emit.add("OneHot", indices, depth, on, off, **op.options("OneHotOptions"))


@reg_tflite_import("WHERE")
def where(op: TfliteOperator, condition: Tensor) -> Tensor:
    return emit.add("Where", condition)


@reg_tflite_import("UNIQUE")
def unique(op: TfliteOperator, x: Tensor) -> list[Tensor]:
    return emit.add_multi("Unique", x, outputs=2)


@reg_tflite_import("FILL")
def fill(op: TfliteOperator, shape: Tensor, value: Tensor) -> Tensor:
    return emit.add("Fill", value, shape)


@reg_tflite_import("RANGE")
def range_(op: TfliteOperator, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return emit.add("Range", start, limit, delta)
