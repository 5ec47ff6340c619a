"""Products of a few rows with a computed matrix, which they read once, in order, where it lies.

These are a decoder's queries against its cache. Packing the cache would take longer than they do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.aligned import ALIGNMENT
from opulate.kernels.common.views import workspace
from opulate.kernels.jit.access import Arguments, Tail, row_offsets, tail_of, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, Function, Value, Variable
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array

MOST_ROWS = 16
_AHEAD_BYTES = 2048
_LINES_AT_ONCE = 8
_MOST_SUMS = 8


@dataclass(frozen=True)
class DotsKernel:
    """Each line of the matrix is a column of the product."""

    tail: Tail
    finish: Finish

    def emit(self, f: Function) -> None:
        last, pitch = f.integer("lines") - 1, f.integer("b.line")
        with f.loop(*f.bounds(0)) as batch:
            matrix = f.pointer("b") + f.pointer("b.batches")[batch]
            for column, valid in vectors(f, *f.bounds(2), self.tail):
                columns = [matrix + (column + i).at_most(last) * pitch for i in range(f.lanes)]
                with f.loop(*f.bounds(1)) as index:
                    _prefetch(f, columns[0], pitch * f.lanes, index)
                    row = batch * f.integer("height") + index
                    self.finish.at(f, row).write(_dots(f, _left(f, row), columns), column, valid)


@dataclass(frozen=True)
class BlendKernel:
    """Each row of the product is a weighted sum of the matrix's lines."""

    sums: int
    """The vectors that stay in registers."""
    finish: Finish

    def emit(self, f: Function) -> None:
        count, pitch, size = f.integer("lines"), f.integer("b.line"), f.integer("length") * 4
        (first, end), step = (edge * 4 for edge in f.bounds(2)), 4 * f.lanes
        with f.loop(*f.bounds(0)) as batch, f.loop(0, count, _LINES_AT_ONCE) as start:
            lines = f.pointer("b") + f.pointer("b.batches")[batch]
            stop = (start + _LINES_AT_ONCE).at_most(count)
            with f.loop(*f.bounds(1)) as index, f.loop(first, end, step * self.sums) as column:
                with f.when(column.equals(first)):
                    _prefetch(f, lines + start * pitch, pitch * _LINES_AT_ONCE, index)
                row = batch * f.integer("height") + index
                kept = [
                    f.pointer("sums") + (row * size + column + step * v) for v in range(self.sums)
                ]
                sums = [Variable(at.load(FLOAT, f.lanes).where(start > 0, 0)) for at in kept]
                weights = _left(f, row)
                with f.loop(start, stop) as line:
                    x = (weights + line * 4).load(FLOAT).splat(f.lanes)
                    for v, total in enumerate(sums):
                        y = (lines + (line * pitch + column + step * v)).load(FLOAT, f.lanes)
                        total.value = x.fma(y, total.value)
                for at, total in zip(kept, sums, strict=True):
                    at.store(total.value)
                with f.when(stop.equals(count)), f.loop(0, self.sums) as n:
                    result = (kept[0] + n * step).load(FLOAT, f.lanes)
                    self.finish.at(f, row).write(result, column // 4 + n * f.lanes, f.lanes)


def _left(f: Function, row: Value) -> Value:
    return f.pointer("a") + f.pointer("a.rows")[row]


def _prefetch(f: Function, lines: Value, size: Value, index: Value) -> None:
    """Each of the rows that meet so many bytes asks for its share of as many later ones."""
    share = size // f.integer("height")
    with f.loop(index * share, (index + 1) * share, ALIGNMENT) as at:
        (lines + (at + _AHEAD_BYTES)).prefetch()


def _dots(f: Function, row: Value, columns: Sequence[Value]) -> Value:
    """A vector with the product of `row` and one of `columns` in each lane."""
    sums = [Variable(f.vector(0)) for _ in columns]
    with f.loop(0, f.integer("length") * 4, f.lanes * 4) as at:
        x = (row + at).load(FLOAT, f.lanes)
        for total, column in zip(sums, columns, strict=True):
            total.value = x.fma((column + at).load(FLOAT, f.lanes), total.value)
    level, bit = [total.value for total in sums], 1
    while len(level) > 1:  # each round halves the lanes that a sum is spread over
        own = [f.lanes + lane if lane & bit else lane for lane in range(f.lanes)]
        other = [lane ^ bit for lane in own]
        pairs = zip(level[::2], level[1::2], strict=True)
        level, bit = [a.shuffle(own, b) + a.shuffle(other, b) for a, b in pairs], 2 * bit
    return level[0]


def few_rows_launch(
    a: Array, b: Array, height: int, finish: Finish, arguments: Arguments, *, is_turned: bool
) -> Launch:
    """`a` is (rows..., depth), with `height` rows for each matrix of `b`.

    Both have adjacent elements, and the lines of `b` are whole vectors.
    """
    batches, lanes, (lines, length) = row_offsets(b, 2), current_target().lanes, b.shape[-2:]
    arguments = arguments | {
        "a": a,
        "a.rows": row_offsets(a, 1),
        "b": b,
        "b.batches": batches,
        "b.line": b.strides[-2],
        "height": height,
        "lines": lines,
        "length": length,
    }
    cycles = batches.size * height * ceil_divide(lines * length, lanes)
    if is_turned:
        window = window_of((batches.size, height, lines), (1, 1, lanes))
        return Launch(
            DotsKernel(tail_of(lines, lanes), finish), arguments, window, cycles, (0, 2, 1)
        )
    sums = next(n for n in range(_MOST_SUMS, 0, -1) if not length % (n * lanes))
    arguments["sums"] = workspace((batches.size, height, length), np.float32)
    window = window_of((batches.size, height, length), (1, 1, sums * lanes))
    return Launch(BlendKernel(sums, finish), arguments, window, cycles, (0, 2, 1))
