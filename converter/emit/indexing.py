"""Gathering, scattering and ranking, beyond what one primitive does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand
from opulate.schema.dtypes import INT32


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = emit.axis_of(x, axis)
    for other in range(x.ndim):
        if other != axis and not emit.has_same_value(emit.dim(x, other), emit.dim(indices, other)):
            x = emit.cut(x, other, 0, emit.dim(indices, other))
    return emit.take_along(x, emit.from_front(emit.cast(indices, INT32), emit.dim(x, axis)), axis)


def gather_batched(x: Tensor, indices: Tensor, axis: int, batched: int) -> Tensor:
    """The first `batched` axes of `x` and of `indices` go together."""
    axis = emit.axis_of(x, axis)
    batched += indices.ndim if batched < 0 else 0
    if not batched:
        return emit.add("Gather", x, indices, [axis])

    # Join the batch axes to the gathered one, and send each batch's indices to its own stretch.
    rank, picks = x.ndim, indices.ndim
    emit.require(
        0 < batched <= min(axis, picks) and axis < rank, "batch_dims does not fit its inputs"
    )
    between = range(batched, axis)
    if between:
        x = emit.transpose(x, [*range(batched), axis, *between, *range(axis + 1, rank)])
    sizes = emit.dims(x)
    starts = emit.arange(emit.product(sizes[:batched])) * sizes[batched]
    starts = emit.reshape(starts, [*sizes[:batched], *[1] * (picks - batched)])
    y = emit.gather(emit.reshape(x, [-1, *sizes[batched + 1 :]]), indices + starts, 0)
    if not between:
        return y
    after = picks + len(between)
    order = [*range(batched), *range(picks, after), *range(batched, picks)]
    return emit.add("Transpose", y, [*order, *range(after, after + rank - axis - 1)])


def grids(shape: list[Tensor], axes: range) -> list[Tensor]:
    """For each axis, every position's coordinate on it, with a unit axis at the end."""
    rank = len(shape) + 1
    return [emit.expand(emit.along(emit.arange(shape[a]), a, rank), [*shape, 1]) for a in axes]


def scatter(x: Tensor, rows: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Update `x` at `rows` of coordinates. Repeated ones all count, unless they overwrite."""
    emit.one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    depth = emit.fixed_extent(rows, -1)
    if emit.known_size(updates) == 0:
        return x
    if depth == 0:
        x, rows = emit.unsqueeze(x, [0]), emit.full([*emit.dims(rows)[:-1], 1], 0)
        return emit.squeeze(scatter(x, rows, updates, reduction), [0])
    rows, updates = (
        emit.reshape(rows, [-1, depth]),
        emit.reshape(updates, [-1, *emit.dims(x)[depth:]]),
    )
    if reduction == "mean":
        ones = [emit.full(emit.shape_of(value), 1, x.dtype) for value in (x, updates)]
        sums, counts = scatter(x, rows, updates, "add"), scatter(ones[0], rows, ones[1], "add")
        return sums / counts if x.dtype.kind == "f" else sums // counts
    if reduction in ("none", "add"):
        op = "ScatterNdUpdate" if reduction == "none" else "TensorScatterAdd"
        return emit.add(op, x, rows, updates)
    # Give every update the result of all that share its place; then their order is no matter.
    gaps = emit.absolute(emit.unsqueeze(rows, [1]) - rows)
    shares = emit.along(emit.equal(emit.reduce("Sum", gaps, [2]), 0), 0, updates.ndim + 1)
    mode = {"mul": "Prod", "max": "Max", "min": "Min"}[reduction]
    neutral = 1 if reduction == "mul" else emit.extreme(x, lowest=reduction == "max")
    old = emit.unsqueeze(emit.add("GatherNd", x, rows), [1])
    merged = emit.reduce(mode, emit.concat([old, emit.where(shares, updates, neutral)], 1), [1])
    return emit.add("ScatterNdUpdate", x, rows, merged)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str
) -> Tensor:
    axis = emit.axis_of(x, axis)
    columns = grids(emit.dims(indices), range(x.ndim))
    columns[axis] = emit.unsqueeze(
        emit.from_front(emit.cast(indices, INT32), emit.dim(x, axis)), [-1]
    )
    return scatter(x, emit.concat(columns, -1), updates, reduction)


def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    if indices.ndim < 2:
        indices = emit.add("Reshape", indices, [-1, 1])
    if values.ndim == 0:
        values = emit.full([emit.dim(indices, 0)], values)
    return emit.add("ScatterNdUpdate", emit.add("Fill", default, shape), indices, values)


def segment_sum(x: Tensor, ids: Tensor, count: Tensor | None = None) -> Tensor:
    if count is None:
        count = emit.add("ReduceFusion", ids, [0], mode="ReduceMax") + 1
    # Rows with a negative id are dropped: they go to an extra first segment.
    rows = emit.add("Reshape", count, [1]) + 1
    inner = [emit.dim(x, axis) for axis in range(ids.ndim, x.ndim)]
    zeros = emit.add("Fill", emit.const(0, x.dtype), emit.vector([rows, *inner]))
    places = emit.add("Unsqueeze", emit.maximum(ids + 1, 0), axis=ids.ndim)
    sums = emit.add("TensorScatterAdd", zeros, places, x)
    rank = 1 + len(inner)
    return emit.add("SliceFusion", sums, [1] + [0] * len(inner), [-1] * rank, axes=range(rank))


def triangle(x: Tensor, diagonal: Tensor, upper: bool) -> Tensor:
    rows, columns = (emit.arange(emit.dim(x, axis)) for axis in (-2, -1))
    offsets = columns - emit.unsqueeze(rows, [1])
    return emit.where(offsets >= diagonal if upper else offsets <= diagonal, x, 0)


def top_k(x: Tensor, count: Tensor, axis: int = -1, largest: bool = True) -> list[Tensor]:
    def mirrored(y: Tensor) -> Tensor:
        """Reverses the order. Negating would overflow on the lowest integer."""
        if largest:
            return y
        return -y if y.dtype.kind == "f" else np.invert(np.zeros((), y.dtype)) - y

    rows = emit.move_axis(mirrored(x), axis, -1)
    attrs = {"axis": x.ndim - 1, "largest": 1, "sorted": True}
    values, indices = emit.add_multi("TopKFusion", rows, emit.vector([count]), outputs=2, **attrs)
    return [emit.move_axis(y, -1, axis) for y in (mirrored(values), indices)]


def with_diagonal(x: Operand, diagonal: Tensor, rows: int, columns: int) -> Tensor:
    current_limits().check_tensor([rows, columns], 1)
    spread = emit.add("Unsqueeze", diagonal, axis=diagonal.ndim - (rows > columns))
    return emit.add("Where", np.eye(rows, columns, dtype=bool), spread, x)


def broadcast_shape(*shapes: Tensor) -> Tensor:
    length = max(emit.fixed_extent(s, 0) for s in shapes)
    a, b = (
        emit.add("Concat", [1] * (length - s.shape[0]), s, axis=0) if s.shape[0] < length else s
        for s in shapes
    )
    is_filled = emit.minimum(emit.minimum(a, b), 1)  # 0 wins over 1
    return emit.maximum(a, b) * is_filled


def cumprod(x: Tensor, at: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Each round multiplies by the products that end twice as far back."""
    length = emit.fixed_extent(x, at)

    def shifted(y: Tensor, by: int) -> Tensor:
        return emit.cut(emit.pad_axis(y, at, by, 0, 1), at, 0, length)

    x = emit.flip(x, at) if reverse else x
    x = shifted(x, 1) if exclusive else x
    for bit in range(max(length - 1, 0).bit_length()):
        x = x * shifted(x, 1 << bit)
    return emit.flip(x, at) if reverse else x


def rolled(x: Tensor, shifts: Sequence[Tensor], axes: Sequence[int]) -> Tensor:
    for shift, axis in zip(shifts, axes, strict=True):
        start = (0 - shift) % emit.dim(x, axis)
        x = emit.concat([emit.cut(x, axis, start, None), emit.cut(x, axis, 0, start)], axis)
    return x


def shuffled_channels(x: Tensor, group: int) -> Tensor:
    groups = emit.reshape(x, [0, group, emit.dim(x, 1) / group, -1])
    return emit.reshape_like(emit.transpose(groups, [0, 2, 1, 3]), x)
