"""Operators that gather, scatter or mask elements."""

from __future__ import annotations

from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.emit import indexing
from opulate.converter.importers.mindir.operands import RULES, bounds, integer, tensor
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, INT32

_REDUCTIONS = {0: "none", 1: "add", 2: "mul"}


@RULES("Gather", "GatherV2", "SparseGatherV2")
def gather(x: Tensor, indices: Any, axis: Any, batch_dims: int = 0) -> Tensor:
    return indexing.gather_batched(x, tensor(indices), integer(axis, "the axis"), batch_dims)


@RULES("Embedding")
def embedding(ids: Tensor, table: Tensor, padding: Any, max_norm: Any, *_: Any) -> Tensor:
    emit.require(max_norm is None, "max_norm changes the table as the model runs")
    return emit.gather(table, ids, 0)


@RULES("EmbeddingLookup")
def look_up(table: Tensor, ids: Tensor, offset: Any = 0) -> Tensor:
    """An id outside the table gives zeros."""
    places = ids - emit.cast(emit.scalar(tensor(offset)), ids.dtype)
    inside = emit.clip(places, 0, emit.dim(table, 0) - 1)
    rows = emit.gather(table, inside, 0)
    return emit.where(emit.along(emit.equal(inside, places), 0, rows.ndim), rows, 0)


@RULES("OneHot", "OneHotExt")
def one_hot(indices: Tensor, depth: Any, on: Any, off: Any, axis: int = -1) -> Tensor:
    return emit.add("OneHot", indices, *map(tensor, (depth, on, off)), axis=axis)


@RULES("TensorScatterElements", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: Any = "none"
) -> Tensor:
    return indexing.scatter_elements(
        x, indices, updates, axis, _REDUCTIONS.get(reduction, reduction)
    )


@RULES("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Any) -> Tensor:
    return indexing.scatter(emit.full(bounds(shape), 0, updates.dtype), indices, updates, "add")


@RULES("MaskedSelect")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = emit.expand(x, emit.shape_of(mask)), emit.expand(mask, emit.shape_of(x))
    return emit.add("GatherNd", x, emit.add("Where", mask))


@RULES("TensorCopySlices")
def copy_slices(x: Tensor, value: Tensor, begin: Any, end: Any, strides: Any) -> Tensor:
    places = emit.reshape_like(emit.arange(emit.product(emit.dims(x))), x)
    places = emit.add("StridedSlice", places, *map(bounds, (begin, end, strides)))
    flat = emit.reshape(x, [-1]), emit.reshape(places, [-1, 1]), emit.reshape(value, [-1])
    return emit.reshape_like(indexing.scatter(*flat), x)


def _scatter(reduction: str, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return indexing.scatter(x, emit.cast(indices, INT32), updates, reduction)


RULES.add(
    {
        "GatherD": lambda x, dim, index: indexing.gather_elements(x, index, integer(dim, "dim")),
        "GatherNd": lambda x, indices: emit.add("GatherNd", x, indices),
        "IndexSelect SelectExt SelectExtView": lambda x, dim, index: emit.gather(x, index, dim),
        "TensorScatterUpdate": partial(_scatter, "none"),
        "TensorScatterAdd": partial(_scatter, "add"),
        "TensorScatterMul": partial(_scatter, "mul"),
        "TensorScatterMax": partial(_scatter, "max"),
        "TensorScatterMin": partial(_scatter, "min"),
        "TensorScatterSub": lambda x, indices, updates: _scatter("add", x, indices, -updates),
        "UnsortedSegmentSum": lambda x, ids, count: indexing.segment_sum(x, ids, tensor(count)),
        "Tril TrilExt": lambda x, diagonal=0: indexing.triangle(x, tensor(diagonal), False),
        "Triu": lambda x, diagonal=0: indexing.triangle(x, tensor(diagonal), True),
        "Diag": lambda x: indexing.with_diagonal(
            emit.const(0, x.dtype), emit.with_rank(x, 1), *x.shape * 2
        ),
        "ChannelShuffle": indexing.shuffled_channels,
        "CumProd": lambda x, axis, exclusive=False, reverse=False: indexing.cumprod(
            x, integer(axis, "the axis"), exclusive, reverse
        ),
        "NonZero": lambda x: emit.add("Where", emit.cast(x, BOOL)),
        "Unique": lambda x: tuple(emit.add_multi("Unique", x, outputs=2)),
        "ReverseSequence": lambda x, lengths, seq_dim, batch_dim=0: emit.add(
            "ReverseSequence", x, lengths, seq_dim=seq_dim, batch_dim=batch_dim
        ),
    }
)
