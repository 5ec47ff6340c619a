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

    codes: Array
    """int8, or float16 if there are 16 bits."""
    bits: int
    scales: Array
    """float32, with an extent on each axis that divides that of the codes."""
    zero_points: Array
    """float32, in the shape of the scales."""

    @classmethod
    def of(cls, codes: Array, bits: int, scales: Any = 1, zero_points: Any = 0) -> Encoding:
        """From scales and zero points that broadcast against the codes."""
        pair = (np.asarray(x, FLOAT32) for x in (scales, zero_points))
        return cls(codes, bits, *np.broadcast_arrays(*pair, np.empty((1,) * codes.ndim))[:2])

    @cached_property
    def fits_4_bits(self) -> bool:
        return self.bits <= 4 and bool(self.codes.min() >= -8 and self.codes.max() < 8)

    @cached_property
    def common_zero_point(self) -> float | None:
        first = self.zero_points.flat[0]
        is_common = not any(self.zero_points.strides) or (self.zero_points == first).all()
        return float(first) if is_common else None

    @property
    def block(self) -> Shape:
        """The extents of the codes that share a scale."""
        return tuple(n // m for n, m in zip(self.codes.shape, self.scales.shape, strict=True))

    @property
    def broadcasts(self) -> bool:
        """Whether on each axis there is one scale, or one for each index."""
        return all(1 in pair for pair in zip(self.block, self.scales.shape, strict=True))

    def widened(self) -> Array:
        split = [n for pair in zip(self.scales.shape, self.block, strict=True) for n in pair]
        spread = [n for count in self.scales.shape for n in (count, 1)]
        values = self.codes.astype(FLOAT32, order="C")
        if self.bits < 16:
            blocks = values.reshape(split)
            blocks -= self.zero_points.reshape(spread)
            blocks *= self.scales.reshape(spread)
        return values

    def taken(self, indices: Array, axis: int) -> Encoding:
        """The encoding of the elements at `indices`, a vector, along `axis`."""
        blocks = indices % self.codes.shape[axis] // self.block[axis]
        before: Any = (slice(None),) * axis  # `take` would copy all of an array that has gaps
        scales, zero_points = (x[(*before, blocks)] for x in (self.scales, self.zero_points))
        return Encoding(self.codes[(*before, indices)], self.bits, scales, zero_points)

    def transposed(self, axes: Sequence[int]) -> Encoding:
        scales, zero_points = self.scales.transpose(axes), self.zero_points.transpose(axes)
        return Encoding(self.codes.transpose(axes), self.bits, scales, zero_points)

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
        return replace(
            self, codes=self.codes.reshape(shape), scales=scales, zero_points=zero_points
        )


class EncodedSpec(TensorSpec):
    """`on_widened` is told of the value, if that is ever made."""

    encoding: Encoding
    _on_widened: Callable[[Array], object]

    def __init__(
        self, encoding: Encoding, format: str, on_widened: Callable[[Array], object]
    ) -> None:
        super().__init__(encoding.codes.shape, FLOAT32, format=format)
        del self.__dict__["value"]
        self.__dict__.update(encoding=encoding, _on_widened=on_widened)

    @cached_property
    def value(self) -> Array:
        value = self.encoding.widened()
        value.flags.writeable = False
        self._on_widened(value)
        return value

    @property
    def is_constant(self) -> bool:
        return True
