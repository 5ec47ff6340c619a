"""Sliding windows that keep channels apart: depthwise convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from opulate.base.sizes import typical
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.common.views import is_open
from opulate.kernels.jit import vecmath
from opulate.kernels.jit.access import Arguments, load_floats, offsets, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, Function, Lanes, Value, Variable
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array

WIDEST = 32
"""The widest window that is compiled, since its rows are unrolled."""

_MAX_STRIP = 8
_CACHE_BYTES = 1 << 19

Combine = Literal["weighted", "sum", "max"]


@dataclass(frozen=True)
class StencilKernel:
    """Works on a strip of pixels at once, so that what their windows share is loaded once."""

    combine: Combine
    dtype: str
    window_width: int
    strip: int
    pixel_bytes: int
    """Between the windows of neighbouring pixels."""
    tap_bytes: int
    """Between neighbouring elements of a window."""
    fresh_lines: int
    """How many of a window's lines, from the last, come from beyond the second-level cache."""
    tail: int
    finish: Finish
    may_be_narrow: bool = False
    """Whether the image may turn out narrower than a strip."""

    def emit(self, f: Function) -> None:
        if not self.may_be_narrow:
            self._strips(f)
            return
        _, width = f.bounds(1)
        with f.when(width >= self.strip):
            self._strips(f)
        with f.when(width < self.strip):
            replace(self, strip=1)._strips(f)

    def _strips(self, f: Function) -> None:
        first, end = f.bounds(1)
        itemsize = np.dtype(self.dtype).itemsize
        with f.loop(*f.bounds(0)) as row, f.loop(first, end, self.strip) as pixel:
            left = pixel.at_most(end - self.strip)  # the last strip overlaps the one before
            corner = f.pointer("x") + f.pointer("x.rows")[row] + left * self.pixel_bytes
            cursors = [self.finish.at(f, row, left + i) for i in range(self.strip)]
            for channel, valid in vectors(f, *f.bounds(2), self.tail):
                self._prefetch(f, corner, channel)
                totals = self._windows(f, corner + channel * itemsize, channel, valid)
                for cursor, total in zip(cursors, totals, strict=True):
                    cursor.write(total.value, channel, valid)

    def _prefetch(self, f: Function, corner: Value, channel: Value) -> None:
        """Ask for a later strip in memory order, as the hardware cannot foresee our hops."""
        itemsize = np.dtype(self.dtype).itemsize
        pace = self.strip * self.pixel_bytes // (self.tap_bytes // itemsize)  # for each channel
        for back in range(1, self.fresh_lines + 1):
            line = corner + (f.integer("window_height") - back) * f.integer("x.line")
            ahead = line + channel * pace + (self.strip * self.pixel_bytes + 2 * self.tap_bytes)
            for offset in range(0, pace * f.lanes, 64):
                (ahead + offset).prefetch()

    def _windows(self, f: Function, corner: Value, channel: Value, valid: Lanes) -> list[Variable]:
        vector_bytes = 4 * f.lanes
        if self.combine == "weighted":
            weights = Variable(f.pointer("weights") + channel * f.integer("weights.channel"))
            start = weights.value.load(FLOAT, f.lanes)
        else:
            start = f.vector(-math.inf if self.combine == "max" else 0)
        totals = [Variable(start) for _ in range(self.strip)]
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.strip):
            for tap in range(self.window_width):
                uses.setdefault(pixel * self.pixel_bytes + tap * self.tap_bytes, []).append(
                    (pixel, tap)
                )

        with f.loop(0, f.integer("window_height")) as window_row:
            line = corner + window_row * f.integer("x.line")
            if self.combine == "weighted":
                taps = range(1, self.window_width + 1)
                factors = [(weights.value + t * vector_bytes).load(FLOAT, f.lanes) for t in taps]
                weights.value += self.window_width * vector_bytes
            for offset in sorted(uses):
                x = load_floats(line + offset, self.dtype, valid)
                for pixel, tap in uses[offset]:
                    total = totals[pixel]
                    if self.combine == "weighted":
                        total.value = x.fma(factors[tap], total.value)
                    elif self.combine == "sum":
                        total.value += x
                    else:
                        total.value = vecmath.maximum(total.value, x)
        return totals


def pack_taps(weights: Array, bias: Array) -> Array:
    """For each vector of channels, the bias and then every tap of `weights` (channels, kh, kw)."""
    lanes, channels = current_target().lanes, len(weights)
    padded = np.zeros((math.ceil(channels / lanes) * lanes, 1 + weights[0].size), np.float32)
    padded[:channels, 0] = bias
    padded[:channels, 1:] = weights.reshape(channels, -1)
    packed = aligned_zeros((len(padded) // lanes, padded.shape[1], lanes), np.float32)
    packed[...] = padded.reshape(len(packed), lanes, -1).transpose(0, 2, 1)
    return packed


def stencil_launch(
    combine: Combine, windows: Array, weights: Array | None, finish: Finish, arguments: Arguments
) -> Launch:
    """`windows` is a view (batch, height, width, kh, kw, channels) of the bordered input."""
    batch, height, width, window_height, window_width, channels = windows.shape
    lanes, strides = current_target().lanes, windows.strides
    strip = _MAX_STRIP if is_open(width) else _best_strip(width)
    arguments = arguments | {
        "x": windows,
        "x.rows": offsets((batch, height), strides[:2]),
        "x.line": strides[3],
        "window_height": window_height,
    }
    if weights is not None:
        arguments |= {"weights": weights, "weights.channel": weights.strides[0] // lanes}
    # Windows that are far apart leave most of the input unread, so fetching it all would not pay.
    is_large = typical(height * strides[1]) > _CACHE_BYTES and strides[2] <= 2 * strides[4]
    fresh = min(typical(strides[1]) // typical(strides[3]), window_height, 2) * is_large
    kernel = StencilKernel(
        combine,
        windows.dtype.name,
        window_width,
        strip,
        strides[2],
        strides[4],
        fresh,
        channels % lanes,
        finish,
        is_open(width),
    )
    count = batch * height * width * math.ceil(channels / lanes)
    return Launch(
        kernel,
        arguments,
        window_of((batch * height, width, channels), (1, strip, lanes)),
        cycles=count * (window_height * window_width // 2 + finish.cycles),
        split_order=(0, 2),
    )


def _best_strip(width: int) -> int:
    strips = range(1, min(width, _MAX_STRIP) + 1)
    return min(strips, key=lambda n: math.ceil(width / n) * (max(n, 4) + 1))
