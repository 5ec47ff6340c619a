"""Kernels for dynamic quantisation: making `DYNAMIC_INT8` elements, and taking their integers.

An element is two words: the integer and the zero point in the halves of one, and then the scale.
"""

from __future__ import annotations

from dataclasses import dataclass

from opulate.kernels.jit import vecmath
from opulate.kernels.jit.access import Arguments, Tail, tail_of, vectors
from opulate.kernels.jit.ir import DOUBLE, FLOAT, I8, I32, I64, Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.operations import OPERATIONS
from opulate.kernels.jit.target import current_target
from opulate.kernels.operators.quantize import FARTHEST_ZERO_POINT, FLAT_RANGE
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array


@dataclass(frozen=True)
class QuantizeKernel:
    """The arithmetic of numpy's kernel, in the same precision, so that ties fall the same way."""

    is_symmetric: bool
    tail: Tail

    def emit(self, f: Function) -> None:
        with f.loop(*f.bounds(0)) as line:
            low, high = ((f.pointer(name) + line * 4).load(FLOAT) for name in ("low", "high"))
            scale, zero_point = self._grid(low, high)
            labels = scale.splat(f.lanes).view(I32).convert(I64) << 32
            labels |= (zero_point << 16).convert(I64, unsigned=True)
            start = line * f.integer("length")
            for at, valid in vectors(f, *f.bounds(1), self.tail):
                x = (f.pointer("x") + (start + at) * 4).load(FLOAT, f.lanes, valid)
                steps = OPERATIONS["zero_if_nan"](x / scale + zero_point.convert(FLOAT))
                q = OPERATIONS["round"](steps.at_least(-128.0).at_most(127.0)) & 255
                (f.pointer("y") + (start + at) * 8).store(labels | q.convert(I64), valid)

    def _grid(self, low: Value, high: Value) -> tuple[Value, Value]:
        peak = vecmath.maximum(-low, high).convert(DOUBLE)
        if self.is_symmetric:
            scale = peak.like(FLAT_RANGE).where(peak.equals(0), peak) / 127
            return scale.convert(FLOAT), low.f.index(0).convert(I32)
        span = low.like(FLAT_RANGE).where(high.equals(low), high - low).convert(DOUBLE)
        scale = vecmath.maximum(span / 255, peak / FARTHEST_ZERO_POINT)
        zero = OPERATIONS["zero_if_nan"](-128 - low.convert(DOUBLE) / scale)
        rounded = zero + zero.like(0.5 - 2**-54).intrinsic("copysign", zero)
        return scale.convert(FLOAT), rounded.convert(I32)


def quantize_launch(x: Array, low: Array, high: Array, y: Array, *, is_symmetric: bool) -> Launch:
    """`x` and `y` are dense (lines, length), and each line has its `low` and `high`."""
    lanes, length = current_target().lanes, x.shape[1]
    kernel = QuantizeKernel(is_symmetric, tail_of(length, lanes))
    arguments: Arguments = {"x": x, "low": low, "high": high, "y": y, "length": length}
    return Launch(kernel, arguments, window_of(x.shape, (1, lanes)), 12 * x.size // lanes)


@dataclass(frozen=True)
class IntegersKernel:
    tail: Tail

    def emit(self, f: Function) -> None:
        for at, valid in vectors(f, *f.bounds(0), self.tail):
            elements = (f.pointer("x") + at * 8).load(I64, f.lanes, valid)
            (f.pointer("q") + at).store(elements.convert(I8), valid)


def integers_launch(x: Array, q: Array) -> Launch:
    """Both are dense."""
    lanes = current_target().lanes
    kernel = IntegersKernel(tail_of(x.size, lanes))
    return Launch(kernel, {"x": x, "q": q}, window_of((x.size,), (lanes,)), 4 * x.size // lanes)
