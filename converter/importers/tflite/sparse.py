"""TFLite's sparse tensors: nested levels, each dense or in compressed rows."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import FormatError
from opulate.converter.importers.tflite.file import numbers
from opulate.schema import Record
from opulate.schema.dtypes import Array, Shape


def stored_coordinates(sparsity: Record, shape: Shape) -> tuple[Array, ...]:
    """Where each stored value belongs in the dense tensor, as one array per axis."""
    order, blocked = numbers(sparsity["traversal_order"]), numbers(sparsity["block_map"])
    levels, rank = sparsity["dim_metadata"] or [], len(shape)
    _check(rank > 0 and len(levels) == rank + len(blocked), "the number of levels")
    _check(sorted(order) == list(range(len(levels))), "traversal_order")
    _check(len(set(blocked) & set(range(rank))) == len(blocked), "block_map")

    extents = list(shape)
    for position, axis in enumerate(blocked):
        block = levels[order.index(rank + position)]["dense_size"]
        _check(block > 0 and shape[axis] % block == 0, "the size of a block")
        extents[axis] //= block
        extents.append(block)

    paths: dict[int, Array] = {}
    count = 1
    for axis, level in zip(order, levels, strict=True):
        children, indices = _expand(level, count, extents[axis])
        paths = {a: path.repeat(children) for a, path in paths.items()} | {axis: indices}
        count = indices.size
    for position, axis in enumerate(blocked):
        paths[axis] = paths[axis] * extents[rank + position] + paths[rank + position]
    return tuple(paths[axis] for axis in range(rank))


def _expand(level: Record, parents: int, extent: int) -> tuple[Array, Array]:
    """How many entries of this level lie under each of the level above, and their indices."""
    if level["format"] == "DENSE":
        _check(level["dense_size"] == extent, "dense_size")
        return np.full(parents, extent), np.tile(np.arange(extent), parents)
    starts, indices = (
        np.array(numbers(level[field] and level[field]["values"]), np.int64)
        for field in ("array_segments", "array_indices")
    )
    children = np.diff(starts)
    _check(starts.size == parents + 1 and starts[0] == 0, "array_segments")
    _check(starts[-1] == indices.size and children.min(initial=0) >= 0, "array_segments")
    _check(children.max(initial=0) <= extent, "array_segments")
    _check(bool(np.all((indices >= 0) & (indices < extent))), "array_indices")
    return children, indices


def _check(holds: bool, field: str) -> None:
    if not holds:
        raise FormatError(f"its sparse layout does not fit its shape, at {field}")
