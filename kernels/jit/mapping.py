"""The element-wise and copy kernels, which make each element from those at its index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.views import is_open, strided
from opulate.kernels.jit.access import Access, Arguments, Tail, row_offsets, tail_of, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array, Shape

_MAX_BLOCK = 8


@dataclass(frozen=True)
class MapKernel:
    tail: Tail
    finish: Finish

    def emit(self, f: Function) -> None:
        with f.loop(*f.bounds(0)) as row, f.loop(*f.bounds(1)) as pixel:
            cursor = self.finish.at(f, row, pixel)
            for column, valid in vectors(f, *f.bounds(2), self.tail):
                cursor.write(f.vector(0), column, valid)


def map_launch(shape: Shape, finish: Finish, arguments: Arguments) -> Launch:
    """`shape` is (rows..., pixels, columns)."""
    lanes = current_target().lanes
    rows, pixels, columns = math.prod(shape[:-2]), *shape[-2:]
    return Launch(
        MapKernel(tail_of(columns, lanes), finish),
        arguments,
        window_of((rows, pixels, columns), (1, 1, lanes)),
        cycles=rows * pixels * ceil_divide(columns, lanes) * finish.cycles,
    )


def merged_axes(views: Sequence[Array]) -> list[Array]:
    """Views of one shape, with the fewest axes (two at least) that describe them all."""
    shape: list[int] = []
    strides: list[list[int]] = [[] for _ in views]
    for axis, extent in enumerate(views[0].shape):
        if (extent == 1) is True:
            continue
        pairs = list(zip(strides, (view.strides[axis] for view in views), strict=True))
        if shape and all((known[-1] == stride * extent) is True for known, stride in pairs):
            extent *= shape.pop()
            for known in strides:
                known.pop()
        shape.append(extent)
        for known, stride in pairs:
            known.append(stride)
    missing = max(0, 2 - len(shape))
    return [
        strided(view, [1] * missing + shape, [0] * missing + known)
        for view, known in zip(views, strides, strict=True)
    ]


@dataclass(frozen=True)
class TransposeKernel:
    """Turns blocks of words over in registers. The source is adjacent along the pixels."""

    pixels: int
    columns: int
    narrow: TransposeKernel | None = None
    """For sizes at which not even one block fits."""

    def emit(self, f: Function) -> None:
        if self.narrow is None:
            self._blocks(f)
            return
        room = (f.integer("pixels") - self.pixels).at_most(f.integer("columns") - self.columns)
        with f.when(room >= 0):
            self._blocks(f)
        with f.when(room < 0):
            self.narrow.emit(f)

    def _blocks(self, f: Function) -> None:
        size = 1 << (max(self.pixels, self.columns) - 1).bit_length()
        (first_pixel, end_pixel), (first_column, end_column) = f.bounds(1), f.bounds(2)
        source_step, target_step = f.integer("source.column"), f.integer("target.pixel")
        with (
            f.loop(*f.bounds(0)) as row,
            f.loop(first_pixel, end_pixel, self.pixels) as top,
            f.loop(first_column, end_column, self.columns) as left,
        ):
            # A last block overlaps the one before.
            pixel, column = (
                top.at_most(end_pixel - self.pixels),
                left.at_most(end_column - self.columns),
            )
            source = f.pointer("source") + (f.pointer("source.rows")[row] + pixel * 4)
            target = f.pointer("target") + (f.pointer("target.rows")[row] + column * 4)
            lines = [
                (source + (column + i) * source_step).load(FLOAT, size, self.pixels)
                for i in range(self.columns)
            ]
            turned = _transposed(lines + [lines[0].like(0)] * (size - self.columns))
            for i in range(self.pixels):
                (target + (pixel + i) * target_step).store(turned[i], self.columns)


def _transposed(lines: list[Value]) -> list[Value]:
    """Each round swaps one bit of the line's number with that bit of the lane's."""
    size = bit = len(lines)
    while bit := bit // 2:
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        lines = [
            lines[i - bit].shuffle(high, lines[i])
            if i & bit
            else lines[i].shuffle(low, lines[i + bit])
            for i in range(size)
        ]
    return lines


def as_words(array: Array) -> Array:
    """Elements that are moved, and never computed with, in a type that every copy shares."""
    return array.view(np.float32 if array.itemsize == 4 else np.uint8)


def copy_launch(source: Array, target: Array) -> Launch:
    """Copy between views of the same shape and type, whose elements are of 1, 4 or 8 bytes."""
    if source.itemsize == 8:
        source, target = (x[..., None].view(np.float32) for x in (source, target))
    source, target = merged_axes([as_words(source), as_words(target)])
    if source.strides[-1] == target.strides[-1] == 1 and tail_of(source.shape[-1], 4) == 0:
        return copy_launch(source.view(np.float32), target.view(np.float32))
    is_turned = source.strides[-1] > 4 and 4 in source.strides and target.strides[-1] == 4
    if source.itemsize == 4 and is_turned:
        axis = source.strides.index(4)
        return _transpose_launch(np.moveaxis(source, axis, -2), np.moveaxis(target, axis, -2))
    arguments: Arguments = {}
    finish = Finish(
        (Access.of("source", source, arguments),), 1, Access.of("out", target, arguments)
    )
    return map_launch(source.shape, finish, arguments)


def shuffle_launch(source: Array, origins: Array, target: Array) -> Launch:
    """`target[:] = source[origins]` for flat arrays, in the longest runs that are all alike."""
    breaks = np.flatnonzero(np.diff(origins) != 1) + 1
    run = int(np.gcd.reduce(breaks, initial=len(origins)))
    table = origins[::run].astype(np.int32) * source.itemsize
    arguments: Arguments = {"source": source, "source.rows": table}
    scattered = Access("source", as_words(source).dtype.name, True, False, "adjacent")
    runs = as_words(target).reshape(-1, 1, run)
    return map_launch(
        runs.shape, Finish((scattered,), 1, Access.of("out", runs, arguments)), arguments
    )


def _transpose_launch(source: Array, target: Array) -> Launch:
    rows, pixels, columns = math.prod(source.shape[:-2]), *source.shape[-2:]
    block = min(current_target().lanes, _MAX_BLOCK)
    wide, narrow = (
        [size if is_open(n) else min(n, block) for n in (pixels, columns)] for size in (block, 1)
    )
    kernel = TransposeKernel(
        wide[0], wide[1], None if wide == narrow else TransposeKernel(narrow[0], narrow[1])
    )
    arguments: Arguments = {
        "source": source,
        "source.rows": row_offsets(source, 2),
        "source.column": source.strides[-1],
        "pixels": pixels,
        "columns": columns,
        "target": target,
        "target.rows": row_offsets(target, 2),
        "target.pixel": target.strides[-2],
    }
    window = window_of((rows, pixels, columns), (1, kernel.pixels, kernel.columns))
    return Launch(kernel, arguments, window, cycles=source.size)
