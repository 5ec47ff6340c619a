"""`Float16`, which rounds each step of a kernel, and `Meter`, which only notes how large it is."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opulate.schema.dtypes import FLOAT32, Array

LARGEST = float(np.finfo(np.float16).max)


def peak_of(x: Array) -> float:
    """The largest finite magnitude."""
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


class Float16:
    """Values are held in float32, in which the product of two float16 numbers is exact."""

    def round(self, x: Array) -> Array:
        return np.asarray(x).astype(np.float16).astype(FLOAT32)

    def total(self, terms: Iterable[Array], start: Array) -> Array:
        """A running sum. Once it is 2,048 times a term, that term no longer counts."""
        for term in terms:
            start = self.round(start + term)
        return start

    def product(self, a: Array, b: Array, start: Array | None = None) -> Array:
        """`start + a @ b`, by one fused multiply-add after another."""
        zeros = a[..., :0] @ b[..., :0, :]
        terms = (a[..., k, None] * b[..., k, None, :] for k in range(a.shape[-1]))
        return self.total(terms, zeros if start is None else zeros + start)


class Meter(Float16):
    """Computes in float32, and keeps the largest value that a kernel would hold in float16."""

    peak = 0.0

    def round(self, x: Array) -> Array:
        self.peak = max(self.peak, peak_of(x))
        return x

    def product(self, a: Array, b: Array, start: Array | None = None) -> Array:
        return self.round(a @ b if start is None else start + a @ b)
