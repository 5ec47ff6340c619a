"""Layers that only move elements."""

from __future__ import annotations

import itertools
from typing import Any

from opulate.converter import emit
from opulate.converter.emit.indexing import shuffled_channels
from opulate.converter.importers.caffe.file import RULES, Layer, many
from opulate.graph import Tensor


@RULES("Split")
def copies(layer: Layer, x: Tensor) -> list[Tensor]:
    return [x] * len(layer.tops)


@RULES("Concat")
def concat(layer: Layer, *parts: Tensor, axis: int = 1, concat_dim: int | None = None) -> Tensor:
    return emit.concat(parts, axis if concat_dim is None else concat_dim)


@RULES("Slice")
def split(
    layer: Layer, x: Tensor, *, axis: int = 1, slice_dim: int | None = None, slice_point: Any = ()
) -> list[Tensor]:
    axis = axis if slice_dim is None else slice_dim
    if not (points := many(slice_point)):
        return emit.split_evenly(x, axis, len(layer.tops))
    sizes = [emit.const(stop - start) for start, stop in itertools.pairwise((0, *points))]
    return emit.split(x, axis, [*sizes, emit.dim(x, axis) - points[-1]])


@RULES("Flatten")
def flatten(layer: Layer, x: Tensor, *, axis: int = 1, end_axis: int = -1) -> Tensor:
    return emit.flatten(x, axis, end_axis)


@RULES("Reshape")
def reshape(layer: Layer, x: Tensor, *, shape: Any, axis: int = 0, num_axes: int = -1) -> Tensor:
    """`shape` replaces `num_axes` axes. In it 0 copies an extent, and -1 stands for the rest."""
    first = axis if axis >= 0 else x.ndim + axis + 1
    kept = [] if num_axes == -1 else emit.dims(x)[first + num_axes :]
    return emit.reshape(x, [*[0] * first, *shape.get("dim", ()), *kept])


@RULES("Permute")
def permute(layer: Layer, x: Tensor, *, order: Any = ()) -> Tensor:
    return emit.transpose(x, list(dict.fromkeys([*many(order), *range(x.ndim)])))


@RULES("Tile")
def tile(layer: Layer, x: Tensor, *, tiles: int, axis: int = 1) -> Tensor:
    counts = [tiles if at == emit.axis_of(x, axis) else 1 for at in range(x.ndim)]
    return emit.add("TileFusion", x, counts, dims=range(x.ndim))


@RULES("Crop")
def crop(layer: Layer, x: Tensor, like: Tensor, *, axis: int = 2, offset: Any = 0) -> Tensor:
    axes, offsets = range(emit.axis_of(x, axis), x.ndim), many(offset)
    starts = [*[0] * axes.start, *(offsets * len(axes) if len(offsets) == 1 else offsets)]
    sizes = emit.vector([*[-1] * axes.start, *emit.dims(like)[axes.start :]])
    return emit.add("SliceFusion", x, starts, sizes, axes=range(x.ndim))


@RULES("ShuffleChannel")
def shuffle(layer: Layer, x: Tensor, *, group: int = 1) -> Tensor:
    return shuffled_channels(x, group)
