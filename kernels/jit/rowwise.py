"""Kernels that look along one axis: reductions, softmax and layer normalisation.

Their input is a view (rows..., length, columns). With one column, vectors run along the length and
their lanes are combined at the end. With more, each lane follows a column of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opulate.kernels.common.views import is_open
from opulate.kernels.jit import vecmath
from opulate.kernels.jit.access import Access, Arguments, Tail, tail_of, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, I32, Function, Lanes, Value, Variable
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array

Statistic: TypeAlias = Literal[
    "sum", "norm", "max", "min", "softmax", "standardize", "argmax", "argmin"
]

_FOLDS: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "max": (-math.inf, vecmath.maximum),
    "min": (math.inf, vecmath.minimum),
    "peak": (-math.inf, Value.at_least),  # for softmax, whose exponential passes NaN on anyway
}
_CHAINS = 4
"""Partial results kept apart, so that each addition need not wait for the last."""
_SUM_BLOCK = 256
"""Vectors summed before they join the total, so that long sums round as pairwise ones do."""
_SHORT_LINE_BYTES = 2048
"""So the stack frame stays within a page, which needs no probing on Windows."""

_Term: TypeAlias = Callable[[Value, Value], Value]
"""Takes a vector of a line, and its position there."""


@dataclass(frozen=True)
class _Line:
    """The elements that one result, or one vector of results, depends on."""

    f: Function
    kernel: RowKernel
    row: Value
    start: Value
    column: Value
    valid: Lanes

    def _at(self, term: _Term, at: Value, valid: Lanes) -> Value:
        if self.kernel.is_along_lanes:
            x = self.kernel.x.load(self.start, at, valid)
        else:
            x = self.kernel.x.load(
                self.start + at * self.f.integer("step"), self.column, self.valid
            )
        return term(x.convert(FLOAT), at)

    def fold(self, name: str, term: _Term = lambda x, _: x) -> Value:
        f, (identity, combine) = self.f, _FOLDS[name]
        length = f.integer("length")
        unit = f.lanes if self.kernel.is_along_lanes else 1
        whole, unrolled = length & -unit, length & -(unit * _CHAINS)
        total = Variable(f.vector(identity))
        with f.loop(0, unrolled, unit * _SUM_BLOCK) as block:
            chains = [Variable(f.vector(identity)) for _ in range(_CHAINS)]
            with f.loop(block, (block + unit * _SUM_BLOCK).at_most(unrolled), unit * _CHAINS) as at:
                for i, chain in enumerate(chains):
                    chain.value = combine(chain.value, self._at(term, at + i * unit, f.lanes))
            a, b, c, d = (chain.value for chain in chains)
            total.value = combine(total.value, combine(combine(a, b), combine(c, d)))
        with f.loop(unrolled, whole, unit) as at:
            total.value = combine(total.value, self._at(term, at, f.lanes))
        if not self.kernel.is_along_lanes:
            return total.value
        if self.kernel.tail != 0:
            with f.when(whole < length):
                valid = self.kernel.tail or length - whole
                x = self._at(term, whole, valid).where(f.index(valid).first_of(f.lanes), identity)
                total.value = combine(total.value, x)
        return vecmath.across_lanes(total.value, combine)

    def write_each(self, result: _Term) -> None:
        f, finish = self.f, self.kernel.finish
        length = f.integer("length")
        if self.kernel.is_along_lanes:
            cursor = finish.at(f, self.row)
            for at, valid in vectors(f, 0, length, self.kernel.tail):
                cursor.write(self._at(result, at, valid), at, valid)
            return
        with f.loop(0, length) as at:
            value = self._at(result, at, self.valid)
            finish.at(f, self.row, at).write(value, self.column, self.valid)


@dataclass(frozen=True)
class RowKernel:
    statistic: Statistic
    is_along_lanes: bool
    is_short: bool | None
    """Whether a line fits a buffer on the stack. None if that is known only at run time."""
    tail: Tail
    x: Access
    finish: Finish
    constant: float
    """What softmax multiplies its input by, or what standardising adds to the variance."""
    is_spent: bool = False
    """Whether softmax may write over its input, and on to the end of the last vector."""

    def emit(self, f: Function) -> None:
        for line in self._lines(f):
            if self.is_short is None:
                room = _SHORT_LINE_BYTES // (4 if self.is_along_lanes else 4 * f.lanes)
                with f.when(f.integer("length") <= room):
                    self._softmax(line, is_short=True)
                with f.when(f.integer("length") > room):
                    self._softmax(line, is_short=False)
            elif self.statistic == "softmax":
                self._softmax(line, is_short=self.is_short)
            elif self.statistic == "standardize":
                self._standardize(line)
            elif self.statistic in ("argmax", "argmin"):
                self.finish.at(f, line.row).write(self._position(line), line.column, line.valid)
            else:
                total = self._norm(line) if self.statistic == "norm" else line.fold(self.statistic)
                self.finish.at(f, line.row).write(total, line.column, line.valid)

    def _lines(self, f: Function) -> Iterator[_Line]:
        with f.loop(*f.bounds(0)) as row:
            start = self.x.at(f, row)
            if self.is_along_lanes:
                yield _Line(f, self, row, start, f.index(0), 1)
            else:
                for column, valid in vectors(f, *f.bounds(1), self.tail):
                    yield _Line(f, self, row, start, column, valid)

    def _softmax(self, line: _Line, *, is_short: bool) -> None:
        peak = line.fold("peak")

        def weight(x: Value) -> Value:
            drop = x - peak
            return vecmath.exp_of_negative(drop if self.constant == 1 else drop * self.constant)

        if not is_short:
            share = 1.0 / line.fold("sum", lambda x, _: weight(x))
            line.write_each(lambda x, _: weight(x) * share)
            return
        f = line.f
        kept = line.start if self.is_spent else f.array(_SHORT_LINE_BYTES // (4 * f.lanes))
        stride = 4 if self.is_along_lanes else 4 * f.lanes

        def keep(x: Value, at: Value) -> Value:
            (kept + at * stride).store(x := weight(x))
            return x

        share = 1.0 / line.fold("sum", keep)
        line.write_each(lambda _, at: (kept + at * stride).load(FLOAT, f.lanes) * share)

    def _position(self, line: _Line) -> Value:
        """The index of the first extreme element or NaN, as a float, and so below 2^24."""
        f, best = line.f, line.fold(self.statistic.removeprefix("arg"))
        lanes = f.lane_numbers(f.lanes).convert(FLOAT) if self.is_along_lanes else f.vector(0)

        def position(x: Value, at: Value) -> Value:
            return (lanes + at.convert(FLOAT)).where(x.equals(best) | x.is_nan(), math.inf)

        return line.fold("min", position).convert(I32)

    def _norm(self, line: _Line) -> Value:
        return line.fold("sum", lambda x, _: x * x).intrinsic("sqrt")

    def _standardize(self, line: _Line) -> None:
        count = line.f.integer("length").convert(FLOAT)
        mean = line.fold("sum") / count
        variance = line.fold("sum", lambda x, _: (x - mean) * (x - mean)) / count
        factor = 1.0 / (variance + self.constant).intrinsic("sqrt")
        line.write_each(lambda x, _: (x - mean) * factor)


def along_lanes(view: Array) -> Array:
    """How a `RowKernel` walks `view` (rows..., length, columns), or an array shaped like it."""
    return view.swapaxes(-1, -2) if view.shape[-1] == 1 else view


def row_launch(
    statistic: Statistic,
    x: Array,
    finish: Finish,
    arguments: Arguments,
    constant: float = 0.0,
    *,
    is_spent: bool = False,
) -> Launch:
    """`finish` sees the result as `along_lanes` views it."""
    lanes, rows, (length, columns) = current_target().lanes, math.prod(x.shape[:-2]), x.shape[-2:]
    arguments = arguments | {"length": length, "step": x.strides[-2]}
    walked = along_lanes(x)
    access = Access.of("x", walked[..., :1, :], arguments)
    line_bytes = 4 * length * (1 if columns == 1 else lanes)
    is_short = statistic == "softmax" and (
        is_spent or (None if is_open(line_bytes) else line_bytes <= _SHORT_LINE_BYTES)
    )
    kernel = RowKernel(
        statistic,
        bool(columns == 1),
        is_short,
        tail_of(walked.shape[-1], lanes),
        access,
        finish,
        constant,
        is_spent,
    )
    effort = {"softmax": 20, "standardize": 6}.get(statistic, 2)
    cycles = effort * x.size // lanes + 30 * rows
    return Launch(kernel, arguments, window_of((rows, columns), (1, lanes)), cycles)
