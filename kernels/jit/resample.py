"""Resizing images: each output pixel mixes the few input pixels that two tables name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.views import table
from opulate.kernels.jit.access import Arguments, Tail, load_floats, tail_of, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.operators.resize import Taps
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import FLOAT32, INT32, Array

TapsFor: TypeAlias = Callable[[int, int], Taps]
"""Takes the old and the new extent of an axis."""


@dataclass(frozen=True)
class ResampleKernel:
    taps: int
    """Along each axis. A single one is copied, not weighted."""
    dtype: str
    tail: Tail
    finish: Finish

    def emit(self, f: Function) -> None:
        itemsize = np.dtype(self.dtype).itemsize
        with f.loop(*f.bounds(0)) as row:
            lines, line_weights = self._taps(f, "rows", row)
            lines = [f.pointer("x") + offset for offset in lines]
            with f.loop(*f.bounds(1)) as pixel:
                shifts, weights = self._taps(f, "pixels", pixel)
                cursor = self.finish.at(f, row, pixel)
                for channel, valid in vectors(f, *f.bounds(2), self.tail):
                    starts = [shift + channel * itemsize for shift in shifts]
                    along = [
                        _mix([load_floats(line + at, self.dtype, valid) for at in starts], weights)
                        for line in lines
                    ]
                    cursor.write(_mix(along, line_weights), channel, valid)

    def _taps(self, f: Function, axis: str, index: Value) -> tuple[list[Value], list[Value]]:
        entries = [index * self.taps + tap for tap in range(self.taps)]
        weights = [(f.pointer(f"{axis}.weights") + entry * 4).load(FLOAT) for entry in entries]
        return [f.pointer(axis)[entry] for entry in entries], [w.splat(f.lanes) for w in weights]


def _mix(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    total = values[0] * weights[0] if len(values) > 1 else values[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = value.fma(weight, total)
    return total


def resample_launch(
    x: Array,
    size: tuple[int, int],
    taps_for: TapsFor,
    finish: Finish,
    arguments: Arguments,
) -> Launch:
    """`x` is (batch, height, width, adjacent channels)."""
    (batch, height, width, channels), (image, line, pixel, _) = x.shape, x.strides
    lanes, taps = current_target().lanes, len(taps_for(1, 1).indices)
    places, weights = partial(_places, taps_for), partial(_weights, taps_for)
    shape = batch * size[0], size[1], channels
    arguments = arguments | {
        "x": x,
        "rows": table((shape[0], taps), INT32, places, height, size[0], line, batch, image),
        "rows.weights": table((shape[0], taps), FLOAT32, weights, height, size[0], batch),
        "pixels": table((shape[1], taps), INT32, places, width, size[1], pixel, 1, 0),
        "pixels.weights": table((shape[1], taps), FLOAT32, weights, width, size[1], 1),
    }
    return Launch(
        ResampleKernel(taps, x.dtype.name, tail_of(channels, lanes), finish),
        arguments,
        window_of(shape, (1, 1, lanes)),
        cycles=shape[0] * shape[1] * ceil_divide(channels, lanes) * (taps**2 + finish.cycles),
    )


def _places(taps_for: TapsFor, old: int, new: int, stride: int, batch: int, image: int) -> Array:
    along = taps_for(old, new).indices.T * stride
    return np.ascontiguousarray(np.add.outer(np.arange(batch) * image, along), INT32)


def _weights(taps_for: TapsFor, old: int, new: int, batch: int) -> Array:
    return np.tile(taps_for(old, new).weights.T, (batch, 1)).astype(FLOAT32, order="C")
