"""Float weights that stay in memory as 4-bit or 8-bit codes, and the products that read them.

A 32-bit lane holds the codes of one column at successive depths, lowest bits first. Those of 4 bits
are raised by 8, so that a mask alone extracts them. A *chunk* of the depth shares
one gain and one zero for each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.aligned import ALIGNMENT, packed_zeros
from opulate.kernels.jit import vecmath
from opulate.kernels.jit.access import Arguments, load_vectors
from opulate.kernels.jit.ir import FLOAT, I8, I32, Function, Value, Variable
from opulate.schema.dtypes import Array

LONGEST_CHUNK = 32
_CHAINS = 6
"""Sums under way at once, so that each addition need not wait for the last."""
_AHEAD_BYTES = 2048


class Panel(NamedTuple):
    """The addresses of the codes, the gains and the zeros of some columns."""

    codes: Value
    gains: Value
    zeros: Value
    vectors: int


@dataclass(frozen=True)
class Codes:
    bits: int
    chunk: int
    zero: float | None
    """The zero point, if that is the same everywhere."""

    @property
    def fields(self) -> int:
        return 32 // self.bits

    @property
    def raised_by(self) -> int:
        return 8 * (self.bits == 4)

    def pack(self, codes: Array, gains: Array, zeros: Array, width: int) -> tuple[Array, Arguments]:
        """The words (batches, panels, words, width), and the arguments for the rest.

        `codes` are int8 (batches, columns, depth). The other two have a last axis of 1, or of
        blocks that are whole chunks.
        """
        depth = codes.shape[-1]
        chunks = ceil_divide(depth, self.chunk)
        if spare := chunks * self.chunk - depth:
            codes = np.pad(codes, [(0, 0), (0, 0), (0, spare)])
        codes = np.ascontiguousarray(codes)
        if self.bits == 4:
            pairs = (codes + self.raised_by).view("<u2")
            codes = (pairs | pairs >> 4).astype(np.uint8)
        repeats = chunks // gains.shape[-1] if gains.shape[-1] > 1 else 1
        gains = _in_panels(gains.repeat(repeats, -1), width)
        if self.zero is None:
            zeros = _in_panels((zeros + self.raised_by).repeat(repeats, -1), width)
        arguments: Arguments = {
            "gains": gains,
            "zeros": zeros if self.zero is None else gains,
            "gains.batch": gains.strides[0],
            "gains.panel": gains.strides[1],
            "gains.chunk": gains.strides[2] * (gains.shape[2] > 1),
        }
        return _in_panels(codes.view("<u4"), width), arguments

    def panel(self, f: Function, codes: Value, batch: Value, index: Value, vectors: int) -> Panel:
        offset = batch * f.integer("gains.batch") + index * f.integer("gains.panel")
        return Panel(codes, f.pointer("gains") + offset, f.pointer("zeros") + offset, vectors)

    def widen(self, f: Function, panel: Panel, depth: Value, target: Value) -> None:
        """Write the panel as floats (depth, columns), and on to the end of the last chunk."""
        step, words = 4 * f.lanes * panel.vectors, self.chunk // self.fields
        with f.loop(0, (depth + self.chunk - 1) // self.chunk) as chunk:
            gains, zeros = self._scaling(f, panel, chunk)
            with f.loop(chunk * words, (chunk + 1) * words) as word:
                for v, lane in enumerate(
                    load_vectors(panel.codes + word * step, I32, panel.vectors)
                ):
                    for k in range(self.fields):
                        top = lane << 32 - (k + 1) * self.bits
                        code = (top.shift_in_zeros(28) if self.bits == 4 else top >> 24).convert(
                            FLOAT
                        )
                        at = (word * self.fields + k) * step + 4 * f.lanes * v
                        (target + at).store((code - zeros[v]) * gains[v])

    def prepare(self, f: Function, row: Value, depth: Value, target: Value) -> None:
        """Copy each chunk of `row`, divided by the places of the codes that it meets, and its sum.

        A code can then be used where it lies in its word, without a shift.
        """
        field = f.lane_numbers(self.chunk) & self.fields - 1
        place = (
            field.like(0).where(field.equals(7), field * 4) if self.bits == 4 else field.like(24)
        )
        factors = ((127 - place) << 23).view(FLOAT)

        def copy(chunk: Value, valid: Value | None) -> None:
            x = (row + chunk * (4 * self.chunk)).load(FLOAT, self.chunk, valid)
            at = target + chunk * self.prepared_bytes
            at.store(x * factors)
            (at + 4 * self.chunk).store(vecmath.across_lanes(x, Value.__add__).shuffle([0]))

        whole = depth // self.chunk
        with f.loop(0, whole) as chunk:
            copy(chunk, None)
        with f.when(whole * self.chunk < depth):
            copy(whole, depth - whole * self.chunk)

    @property
    def prepared_bytes(self) -> int:
        return 4 * (self.chunk + 1)

    def accumulate(
        self,
        f: Function,
        rows: Sequence[Value],
        panel: Panel,
        depth: Value,
        totals: Sequence[Sequence[Variable]],
    ) -> None:
        """Add the products of the prepared `rows` and the panel to `totals`."""
        step, words = 4 * f.lanes * panel.vectors, self.chunk // self.fields
        ways = min(ceil_divide(_CHAINS, len(rows) * panel.vectors), self.fields)
        with f.loop(0, (depth + self.chunk - 1) // self.chunk) as chunk:
            codes, zero = panel.codes + chunk * (words * step), f.vector(0)
            xs = [row + chunk * self.prepared_bytes for row in rows]
            sums = [[[Variable(zero) for _ in range(ways)] for _ in row] for row in totals]
            with f.loop(0, words) as word:
                for line in range(0, step, ALIGNMENT):
                    (codes + (word * step + _AHEAD_BYTES + line)).prefetch()
                lanes = load_vectors(codes + word * step, I32, panel.vectors)
                for k in range(self.fields):
                    columns = [self._in_place(lane, k) for lane in lanes]
                    for x, own in zip(xs, sums, strict=True):
                        factor = (x + (word * self.fields + k) * 4).load(FLOAT).splat(f.lanes)
                        for column, parts in zip(columns, own, strict=True):
                            parts[k % ways].value = factor.fma(column, parts[k % ways].value)
            gains, zeros = self._scaling(f, panel, chunk)
            for x, own, row in zip(xs, sums, totals, strict=True):
                minus = -(x + 4 * self.chunk).load(FLOAT).splat(f.lanes)
                for (first, *parts), total, gain, zero in zip(own, row, gains, zeros, strict=True):
                    raised = sum((part.value for part in parts), first.value)
                    total.value = minus.fma(zero, raised).fma(gain, total.value)

    def _in_place(self, lane: Value, k: int) -> Value:
        """Code `k` times its place, in one instruction besides the conversion."""
        if self.bits == 8:  # at the top of the word, it has its sign
            data, size = lane.view(I8), 4 * lane.type.lanes
            order = [at - 3 + k if at % 4 == 3 else size for at in range(size)]
            return data.shuffle(order, data.like(0)).view(I32).convert(FLOAT)
        # The last is shifted down, or its top bit would be taken for a sign.
        return (lane.shift_in_zeros(28) if k == 7 else lane & 15 << 4 * k).convert(FLOAT)

    def _scaling(self, f: Function, panel: Panel, chunk: Value) -> tuple[list[Value], list[Value]]:
        at = chunk * f.integer("gains.chunk")
        gains = load_vectors(panel.gains + at, FLOAT, panel.vectors)
        if self.zero is None:
            return gains, load_vectors(panel.zeros + at, FLOAT, panel.vectors)
        return gains, [f.vector(self.zero + self.raised_by)] * panel.vectors


def _in_panels(matrices: Array, width: int) -> Array:
    """(batches, columns, n) as (batches, panels, n, width)."""
    batches, columns, count = matrices.shape
    whole, rest = divmod(columns, width)
    packed = packed_zeros((batches, whole + bool(rest), count, width), matrices.dtype)
    panels = packed.swapaxes(2, 3)
    panels[:, :whole] = matrices[:, : whole * width].reshape(batches, whole, width, count)
    panels[:, whole:, :rest] = matrices[:, None, whole * width :]
    return packed
