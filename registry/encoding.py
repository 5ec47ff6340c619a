"""`Encoding` and `EncodedSpec`: a float32 weight that stays narrow until its value is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opulate.registry.specs import TensorSpec
from opulate.schema.dtypes import FLOAT32, Array, Shape


@dataclass(frozen=True, eq=False)
class Encoding:
    """A weight as `(codes - zero_points) * scales`, with one pair for each block of codes."""

    read: Callable[[], Array]
    """Gives the codes: int8, or float16 if there are 16 bits. It may unpack them each time."""
    shape: Shape
    bits: int
    scales: Array
    """float32, with an extent on each axis that divides that of the codes."""
    zero_points: Array
    """float32, in the shape of the scales."""

    @classmethod
    def of(cls, read: Callable[[], Array], shape: Shape, bits: int) -> Encoding:
        """The codes as they are."""
        one = np.ones((1,) * len(shape), FLOAT32)
        return cls(read, shape, bits, one, 0 * one)

    def scaled(self, scales: Any, zero_points: Any) -> Encoding:
        """The same codes, with scales and zero points that broadcast against them."""
        pair = (np.asarray(x, FLOAT32) for x in (scales, zero_points))
        scales, zero_points, _ = np.broadcast_arrays(*pair, np.empty((1,) * len(self.shape)))
        return replace(self, scales=scales, zero_points=zero_points)

    @cached_property
    def _kept_codes(self) -> Array:
        return self.read()

    @cached_property
    def common_zero_point(self) -> float | None:
        first = self.zero_points.flat[0]
        is_common = not any(self.zero_points.strides) or (self.zero_points == first).all()
        return float(first) if is_common else None

    @property
    def block(self) -> Shape:
        """The extents of the codes that share a scale."""
        return tuple(n // m for n, m in zip(self.shape, self.scales.shape, strict=True))

    @property
    def broadcasts(self) -> bool:
        """Whether on each axis there is one scale, or one for each index."""
        return all(1 in pair for pair in zip(self.block, self.scales.shape, strict=True))

    def widened(self) -> Array:
        split = [n for pair in zip(self.scales.shape, self.block, strict=True) for n in pair]
        spread = [n for count in self.scales.shape for n in (count, 1)]
        values = self.read().astype(FLOAT32, order="C")
        if self.bits < 16:
            blocks = values.reshape(split)
            blocks -= self.zero_points.reshape(spread)
            blocks *= self.scales.reshape(spread)
        return values

    def taken(self, indices: Array, axis: int) -> Encoding:
        """The encoding of the elements at `indices`, a vector, along `axis`."""
        blocks = indices % self.shape[axis] // self.block[axis]
        before: Any = (slice(None),) * axis  # `take` would copy all of an array that has gaps
        scales, zero_points = (x[(*before, blocks)] for x in (self.scales, self.zero_points))
        codes = self._kept_codes[(*before, indices)]
        return Encoding(lambda: codes, codes.shape, self.bits, scales, zero_points)

    def transposed(self, axes: Sequence[int]) -> Encoding:
        scales, zero_points = self.scales.transpose(axes), self.zero_points.transpose(axes)
        shape = tuple(self.shape[axis] for axis in axes)
        return Encoding(lambda: self.read().transpose(axes), shape, self.bits, scales, zero_points)

    def reshaped(self, shape: Shape) -> Encoding | None:
        """None unless each block is a run of adjacent codes, and the new rows keep those whole."""
        first = next((axis for axis, n in enumerate(self.block) if n > 1), len(self.block))
        if math.prod(self.scales.shape[first + 1 :]) > 1:
            return None
        run, counts = math.prod(self.block), []
        for extent in reversed(shape):
            if run % extent and extent % run:
                return None
            counts.append(max(extent // run, 1))
            run = max(run // extent, 1)
        scales, zero_points = (x.reshape(counts[::-1]) for x in (self.scales, self.zero_points))
        return Encoding(lambda: self.read().reshape(shape), shape, self.bits, scales, zero_points)


class LazySpec(TensorSpec):
    """A constant whose value is made if it is ever read. `on_made` is then told of it."""

    _make: Callable[[], Array]
    _on_made: Callable[[Array], object]

    def __init__(
        self, like: TensorSpec, make: Callable[[], Array], on_made: Callable[[Array], object]
    ) -> None:
        self.__dict__.update(vars(like), _make=make, _on_made=on_made)
        del self.__dict__["value"]

    @cached_property
    def value(self) -> Array:
        value = self._make()
        value.flags.writeable = False
        self._on_made(value)
        return value

    @property
    def is_constant(self) -> bool:
        return True


class EncodedSpec(LazySpec):
    encoding: Encoding

    def __init__(self, encoding: Encoding, format: str, on_made: Callable[[Array], object]) -> None:
        super().__init__(TensorSpec(encoding.shape, format=format), encoding.widened, on_made)
        self.__dict__.update(encoding=encoding)
