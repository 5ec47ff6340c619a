"""`fill_inner_border` for compiled steps, so that a border does not break a run of native calls."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opulate.kernels.common.views import table
from opulate.kernels.jit.access import offsets
from opulate.kernels.jit.ir import BYTES, I8, I32, Function
from opulate.kernels.jit.launches import window_of
from opulate.kernels.plan import Launch
from opulate.registry import Border
from opulate.schema.dtypes import INT32, Array


@dataclass(frozen=True)
class FillKernel:
    element: str

    def emit(self, f: Function) -> None:
        size, vector_bytes = BYTES[self.element], 4 * f.lanes
        value = f.pointer("value").load(self.element)
        with f.loop(*f.bounds(0)) as span:
            start, length = f.pointer("x") + f.pointer("starts")[span], f.pointer("lengths")[span]
            whole = length & -vector_bytes
            with f.loop(0, whole, vector_bytes) as at:
                (start + at).store(value.splat(vector_bytes // size))
            with f.loop(whole, length, size) as at:
                (start + at).store(value)


def fill_border_launches(x: Array, border: Border, value: float) -> list[Launch]:
    """Set the outer pixels of the images `x` (batch, height, width, adjacent channels)."""
    if not any(border):
        return []
    batch, height, width, channels = x.shape
    pixel = channels * x.itemsize
    # Each line has a span at its left and one at its right. Either may be empty or the whole line.
    starts = offsets((batch, height, 2), (*x.strides[:2], (width - border.right) * pixel))
    lengths = table(starts.shape, INT32, _lengths, batch, height, width, pixel, *border)
    edges = (border.top + border.bottom) * width + (border.left + border.right) * height
    launch = Launch(
        FillKernel(I32 if x.itemsize == 4 else I8),
        {"x": x, "starts": starts, "lengths": lengths, "value": np.array([value], x.dtype)},
        window_of((starts.size,), (1,)),
        cycles=batch * edges * pixel // 8,
    )
    return [launch]


def _lengths(batch: int, height: int, width: int, pixel: int, *sides: int) -> Array:
    border, lengths = Border(*sides), np.empty((batch, height, 2), INT32)
    lengths[...] = width * pixel, 0
    lengths[:, border.top : height - border.bottom] = border.left * pixel, border.right * pixel
    return lengths
