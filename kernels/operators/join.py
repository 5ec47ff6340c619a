"""Concat, Stack, Unstack, Split, SplitWithOverlap, TileFusion and BroadcastTo."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, TypeAlias

import numpy as np
import pydantic

from opulate.base.dims import minimum
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    NonNegative,
    Positive,
    checked_axis,
    distinct_axes,
    integers,
    require,
    require_same,
    with_extent,
)
from opulate.kernels.common.elementwise import broadcast_shape, common_type
from opulate.kernels.common.movement import MovementParameter
from opulate.registry import Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.parameter import Int8Form
from opulate.schema.dtypes import Array, Shape

Extent: TypeAlias = Annotated[int, pydantic.Field(ge=-1)]
"""Where -1 leaves it to the input."""


@reg_populate("Concat")
class ConcatParameter(MovementParameter):
    axis_field = "axis"

    axis: int = 0

    def keeps_samples_apart(self, site: Site) -> bool:
        is_computed = all(spec.value is None for spec in site.inputs)
        return is_computed and self.axis % site.outputs[0].ndim != 0

    def appended_axis(self, rank: int) -> int | None:
        return self.axis % rank if rank else None

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def int8_form(self) -> Int8Form | None:
        return "rescales"


@reg_shape(ConcatParameter)
def concat_shape(params: ConcatParameter, first: TensorSpec, *others: TensorSpec) -> TensorSpec:
    specs = first, *others
    axis = checked_axis(params.axis, first.ndim)
    frame = with_extent(first.shape, axis, 0)
    for position, spec in enumerate(specs):
        require_same(
            with_extent(spec.shape, axis, 0) if spec.ndim == first.ndim else (),
            frame,
            f"input {position} has shape {list(spec.shape)}, but must match "
            f"{list(first.shape)} except along axis {params.axis}",
        )
    extent = sum(spec.shape[axis] for spec in specs)
    return TensorSpec(with_extent(first.shape, axis, extent), common_type(specs))


@reg_kernel(ConcatParameter)
def concat(
    params: ConcatParameter, first: Array, *others: Array, out: Array | None = None
) -> Array:
    parts = first, *others
    if out is None:
        return np.concatenate(parts, params.axis, dtype=common_type(parts))
    return np.concatenate(parts, params.axis, out=out)


@reg_populate("Stack")
class StackParameter(MovementParameter):
    axis: int = 0

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@reg_shape(StackParameter)
def stack_shape(params: StackParameter, first: TensorSpec, *others: TensorSpec) -> TensorSpec:
    axis = checked_axis(params.axis, first.ndim + 1)
    for position, spec in enumerate(others, 1):
        require_same(
            spec.shape,
            first.shape,
            f"input {position} has shape {list(spec.shape)}, but must match {list(first.shape)}",
        )
    shape = *first.shape[:axis], 1 + len(others), *first.shape[axis:]
    return TensorSpec(shape, common_type((first, *others)))


@reg_kernel(StackParameter)
def stack(params: StackParameter, first: Array, *others: Array, out: Array | None = None) -> Array:
    parts = first, *others
    if out is None:
        return np.stack(parts, params.axis, dtype=common_type(parts))
    return np.stack(parts, params.axis, out=out)


@reg_populate("Unstack")
class UnstackParameter(MovementParameter):
    axis: int = 0


@reg_shape(UnstackParameter)
def unstack_shape(params: UnstackParameter, x: TensorSpec, *, site: Site) -> list[TensorSpec]:
    axis, count = checked_axis(params.axis, x.ndim), len(site.outputs)
    require(
        x.shape[axis] == count,
        f"axis {params.axis} of shape {list(x.shape)} must match the {count} outputs",
    )
    return [x.like(x.shape[:axis] + x.shape[axis + 1 :])] * count


@reg_kernel(UnstackParameter)
def unstack(params: UnstackParameter, x: Array) -> list[Array]:
    parts = np.moveaxis(x, params.axis, 0)
    return [parts[index, ...] for index in range(len(parts))]


Spans: TypeAlias = tuple[int, list[tuple[int, int]]]
"""An axis, and where along it each part starts and ends."""


def _part_specs(x: TensorSpec, parts: Spans) -> list[TensorSpec]:
    axis, spans = parts
    return [x.like(with_extent(x.shape, axis, end - start)) for start, end in spans]


def _parts(x: Array, parts: Spans) -> list[Array]:
    axis, spans = parts
    return [x[(slice(None),) * axis + (slice(*span),)] for span in spans]


@reg_populate("Split")
class SplitParameter(MovementParameter):
    axis_field = "axis"

    output_num: NonNegative = 0
    size_splits: tuple[Extent, ...] = ()
    """An input wins over them. With neither, the parts are equal."""
    axis: int = 0

    def spans(self, shape: Shape, count: int, given: TensorSpec | None = None) -> Spans:
        axis = checked_axis(self.axis, len(shape))
        wanted = integers(given, "sizes") if given else list(self.size_splits)
        extent, place = shape[axis], f"axis {self.axis} of shape {list(shape)}"
        require(
            self.output_num in (0, count),
            f"output_num is {self.output_num}, but the node has {count} outputs",
        )
        if not wanted:
            require(count and extent % count == 0, f"{place} is not divisible into {count} parts")
            wanted = [extent // count] * count
        require(len(wanted) == count, f"size_splits has {len(wanted)} entries for {count} outputs")
        rest = extent - sum(wanted) - 1 if wanted.count(-1) == 1 else -1
        sizes = [rest if size == -1 else size for size in wanted]
        require(
            minimum(*sizes) >= 0 and sum(sizes) == extent,
            f"size_splits {wanted[:16]} do not add up to {place}",
        )
        return axis, list(pairwise(accumulate(sizes, initial=0)))

    def keeps_samples_apart(self, site: Site) -> bool:
        x, *sizes = site.inputs
        return self.axis % x.ndim != 0 and all(spec.value is not None for spec in sizes)


@reg_shape(SplitParameter)
def split_shape(
    params: SplitParameter, x: TensorSpec, sizes: TensorSpec | None = None, *, site: Site
) -> list[TensorSpec]:
    return _part_specs(x, params.spans(x.shape, len(site.outputs), sizes))


@reg_kernel(SplitParameter)
def split(
    params: SplitParameter, x: Array, sizes: Array | None = None, *, site: Site
) -> list[Array]:
    given = None if sizes is None else TensorSpec.of(sizes)
    return _parts(x, params.spans(x.shape, len(site.outputs), given))


@reg_populate("SplitWithOverlap")
class SplitWithOverlapParameter(MovementParameter):
    split_dim: int = 0
    number_split: Positive
    ratio: tuple[NonNegative, ...]
    extend_top: tuple[NonNegative, ...]
    extend_bottom: tuple[NonNegative, ...]

    @pydantic.model_validator(mode="after")
    def _one_entry_for_each_part(self) -> SplitWithOverlapParameter:
        for name in "ratio", "extend_top", "extend_bottom":
            if (found := len(getattr(self, name))) != self.number_split:
                raise ValueError(f"{name}: expected {self.number_split} values, found {found}")
        if not any(self.ratio):
            raise ValueError("ratio: expected a positive value, found only zeros")
        return self

    def spans(self, shape: Shape) -> Spans:
        axis = checked_axis(self.split_dim, len(shape), "split_dim")
        extent, total = shape[axis], sum(self.ratio)
        borders = [-(-extent * share // total) for share in accumulate(self.ratio, initial=0)]
        parts = zip(pairwise(borders), self.extend_top, self.extend_bottom, strict=True)
        spans = [(start - top, end + bottom) for (start, end), top, bottom in parts]
        require(
            all(start >= 0 and end <= extent for start, end in spans),
            f"extend_top and extend_bottom reach outside the extent {extent}: {spans[:8]}",
        )
        return axis, spans


@reg_shape(SplitWithOverlapParameter)
def split_with_overlap_shape(params: SplitWithOverlapParameter, x: TensorSpec) -> list[TensorSpec]:
    return _part_specs(x, params.spans(x.shape))


@reg_kernel(SplitWithOverlapParameter)
def split_with_overlap(params: SplitWithOverlapParameter, x: Array) -> list[Array]:
    return _parts(x, params.spans(x.shape))


@reg_populate("TileFusion")
class TileParameter(MovementParameter):
    dims: tuple[int, ...] = ()
    """The axis that each multiple is for. With none, 0, 1, 2 and so on."""

    def layout(self, shape: Shape, multiples: list[int]) -> tuple[Shape, Shape]:
        """`shape`, with a unit axis in front for each spare multiple; and each axis's multiple."""
        rank = max(len(shape), len(multiples))
        current_limits().check("max_rank", rank, "the length of multiples")
        require(minimum(0, *multiples) >= 0, f"multiples must not be negative: {multiples}")
        axes = distinct_axes(self.dims or range(len(multiples)), rank, "dims")
        require(
            len(axes) == len(multiples),
            f"dims {list(self.dims)} must have an entry for each of the multiples {multiples}",
        )
        by_axis = dict(zip(axes, multiples, strict=True))
        return (1,) * (rank - len(shape)) + shape, tuple(by_axis.get(i, 1) for i in range(rank))


@reg_shape(TileParameter)
def tile_shape(params: TileParameter, x: TensorSpec, multiples: TensorSpec) -> TensorSpec:
    shape, counts = params.layout(x.shape, integers(multiples, "multiples"))
    return x.like([extent * count for extent, count in zip(shape, counts, strict=True)])


@reg_kernel(TileParameter)
def tile(params: TileParameter, x: Array, multiples: Array) -> Array:
    shape, counts = params.layout(x.shape, multiples.ravel().tolist())
    if 0 in shape or 0 in counts:
        return np.empty(np.multiply(shape, counts), x.dtype)
    return np.tile(x.reshape(shape), counts)


@reg_populate("BroadcastTo")
class BroadcastToParameter(MovementParameter):
    shape: tuple[Extent, ...] | None = None
    """An input wins over it. In both, 1 and -1 keep the extent of x."""


@reg_shape(BroadcastToParameter)
def broadcast_to_shape(
    params: BroadcastToParameter, x: TensorSpec, shape: TensorSpec | None = None
) -> TensorSpec:
    require(shape or params.shape is not None, "no shape: expected the attribute, or an input")
    wanted = list(params.shape or ()) if shape is None else integers(shape, "shape")
    current_limits().check("max_rank", len(wanted), "the length of shape")
    new_axes = wanted[: max(len(wanted) - x.ndim, 0)]
    require(
        minimum(0, *wanted) >= -1 and -1 not in new_axes,
        f"shape {wanted} has a negative extent that {list(x.shape)} cannot supply",
    )
    return x.like(broadcast_shape(x.shape, tuple(map(abs, wanted))))


@reg_kernel(BroadcastToParameter)
def broadcast_to(
    params: BroadcastToParameter, x: Array, shape: Array | None = None, *, site: Site
) -> Array:
    return np.broadcast_to(x, site.outputs[0].shape)
