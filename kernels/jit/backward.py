"""The two gradients that are no matrix product: of max pooling, and of depthwise filters."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from opulate.kernels.jit import vecmath
from opulate.kernels.jit.access import Arguments, offsets, vectors
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.ir import FLOAT, Function, Variable
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array


@dataclass(frozen=True)
class UnpoolKernel:
    """Gives each window's gradient to its first maximum. A thread takes whole images."""

    taps: int
    overlaps: bool
    tail: int

    def emit(self, f: Function) -> None:
        height = f.integer("height")
        x_taps, dx_taps = (
            [f.pointer(t)[i] for i in range(self.taps)] for t in ("x.taps", "dx.taps")
        )
        with (
            f.loop(*f.bounds(0)) as image,
            f.loop(image * height, (image + 1) * height) as row,
            f.loop(0, f.integer("width")) as pixel,
        ):
            x, dy, dx = (
                f.pointer(name)
                + f.pointer(f"{name}.rows")[row]
                + pixel * f.integer(f"{name}.pixel")
                for name in ("x", "dy", "dx")
            )
            for channel, valid in vectors(f, 0, f.integer("channels"), self.tail):
                window = [(x + tap + channel * 4).load(FLOAT, f.lanes, valid) for tap in x_taps]
                most = reduce(vecmath.maximum, window)
                left = (dy + channel * 4).load(FLOAT, f.lanes, valid)
                for tap, value in zip(dx_taps, window, strict=True):
                    is_most, target = value.equals(most), dx + tap + channel * 4
                    share, left = left.where(is_most, 0.0), f.vector(0).where(is_most, left)
                    if self.overlaps:
                        share += target.load(FLOAT, f.lanes, valid)
                    target.store(share, valid)


def unpool_launch(x: Array, dy: Array, dx: Array, *, overlaps: bool) -> Launch:
    """`x` and `dx` are views (batch, height, width, kh, kw, channels). `dx` starts as zeros."""
    batch, height, width, channels = dy.shape
    lanes, taps = current_target().lanes, math.prod(x.shape[3:5])
    arguments = _images(x=x, dy=dy, dx=dx) | {"height": height, "width": width}
    arguments["channels"] = channels
    for name, view in ("x", x), ("dx", dx):
        arguments[f"{name}.taps"] = offsets(view.shape[3:5], view.strides[3:5])
    cycles = batch * height * width * math.ceil(channels / lanes) * taps * 3
    kernel = UnpoolKernel(taps, overlaps, channels % lanes)
    return Launch(kernel, arguments, window_of((batch,), (1,)), cycles=cycles)


@dataclass(frozen=True)
class TapSumKernel:
    """For one line of a depthwise filter: each tap's products with dy, summed over an image."""

    taps: int
    tail: int
    finish: Finish

    def emit(self, f: Function) -> None:
        height, lines = f.integer("height"), f.integer("lines")
        with f.loop(*f.bounds(0)) as image, f.loop(0, lines) as line:
            for channel, valid in vectors(f, 0, f.integer("channels"), self.tail):
                totals = [Variable(f.vector(0)) for _ in range(self.taps)]
                corner = f.pointer("x") + line * f.integer("x.line") + channel * 4
                with f.loop(image * height, (image + 1) * height) as row:
                    x_row = corner + f.pointer("x.rows")[row]
                    dy_row = f.pointer("dy") + f.pointer("dy.rows")[row] + channel * 4
                    with f.loop(0, f.integer("width")) as pixel:
                        dy = (dy_row + pixel * f.integer("dy.pixel")).load(FLOAT, f.lanes, valid)
                        for tap, total in enumerate(totals):
                            x = x_row + pixel * f.integer("x.pixel") + f.integer("x.tap") * tap
                            total.value = x.load(FLOAT, f.lanes, valid).fma(dy, total.value)
                for tap, total in enumerate(totals):
                    self.finish.at(f, image * lines + line, tap).write(total.value, channel, valid)


def tap_sum_launch(x: Array, dy: Array, finish: Finish, arguments: Arguments) -> Launch:
    """`x` is as for `unpool_launch`. The result is (batch, kh, kw, channels)."""
    batch, height, width, lines, taps, channels = x.shape
    lanes = current_target().lanes
    arguments = arguments | _images(x=x, dy=dy) | {"x.line": x.strides[3], "x.tap": x.strides[4]}
    arguments |= {"height": height, "width": width, "lines": lines, "channels": channels}
    kernel = TapSumKernel(taps, channels % lanes, finish)
    return Launch(kernel, arguments, window_of((batch,), (1,)), cycles=x.size // lanes + 1)


def _images(**views: Array) -> Arguments:
    arguments: Arguments = {}
    for name, view in views.items():
        rows = offsets(view.shape[:2], view.strides[:2])
        arguments |= {name: view, f"{name}.rows": rows, f"{name}.pixel": view.strides[2]}
    return arguments
