"""Fourier transforms, as products with their matrices. That suits the short frames of audio."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import functions
from opulate.graph import Tensor
from opulate.graph.marks import as_formula
from opulate.schema.dtypes import FLOAT32, Array

_LONGEST = 4096
"""The matrix grows with the square of the length."""


@dataclass(frozen=True)
class Complex:
    """Complex numbers, which a device has no type for."""

    real: Tensor
    imaginary: Tensor

    @classmethod
    def of(cls, x: Tensor | Complex) -> Complex:
        return x if isinstance(x, Complex) else cls(x, emit.add("ZerosLike", x))

    def magnitude(self) -> Tensor:
        return emit.sqrt(emit.square(self.real) + emit.square(self.imaginary))

    def angle(self) -> Tensor:
        return functions.atan2(self.imaginary, self.real)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return Complex(a * c - b * d, a * d + b * c)


def matrix_of(extent: int, length: int, *, inverse: bool, onesided: bool) -> Array:
    """[points used, 2, results, 1 or 2]: what becomes of each single real or imaginary 1."""
    emit.require(0 < length <= _LONGEST, f"expected a length from 1 to {_LONGEST}, found {length}")
    bins = length // 2 + 1 if onesided else length
    impulses = np.eye(min(extent, bins if inverse else length))[:, None] * [[1], [1j]]
    if inverse and onesided:
        return np.fft.irfft(impulses, length)[..., None]
    results = (np.fft.ifft if inverse else np.fft.fft)(impulses, length)[..., :bins]
    return np.stack([results.real, results.imag], -1)


def fourier(
    x: Tensor | Complex,
    length: int,
    axis: int = -1,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Complex:
    """Along `axis`, which is cut to the length, or filled up with zeros."""
    parts = [x.real, x.imaginary] if isinstance(x, Complex) else [x]
    matrix = matrix_of(
        emit.fixed_extent(parts[0], axis), length, inverse=inverse, onesided=onesided
    )
    parts = [emit.cut(emit.move_axis(part, axis, -1), -1, 0, len(matrix)) for part in parts]

    def result(at: int) -> Tensor:
        weights = (as_formula(emit.const(matrix[:, part, :, at], FLOAT32)) for part in range(2))
        return emit.move_axis(emit.total(map(emit.matmul, parts, weights)), -1, axis)

    return Complex(result(0), result(1)) if matrix.shape[3] > 1 else Complex.of(result(0))


def real_fourier(x: Tensor, lengths: Tensor) -> Complex:
    """Over as many last axes as there are `lengths`. The last one has only half its bins."""
    *others, last = emit.ints(lengths, "the lengths")
    z = fourier(x, last, onesided=True)
    for axis, length in enumerate(others, -len(others) - 1):
        is_idle = length == z.real.shape[axis] == 1
        z = z if is_idle else fourier(z, length, axis)
    return z
