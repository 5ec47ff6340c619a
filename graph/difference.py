"""`measure`: how far an array is from what it should be. Every check of results uses this."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from opulate.registry import Quantization
from opulate.schema.dtypes import Array

LEAST_PEAK = 1e-3
"""A smaller tensor, such as the tail of a sigmoid, is mostly the rounding of larger numbers."""
_MASKED_BELOW = -9000
"""Models write -10,000, -1e9 or the lowest float for minus infinity, and add scores to it."""
_MASK_GAP = 10
_LEAST_ROW_CENTRED = 32


@dataclass(frozen=True)
class Difference:
    """A NaN or an infinity that the reference does not share counts as an infinite error."""

    max_error: float
    relative_error: float
    """`max_error` over the reference's largest finite magnitude."""
    cosine: float
    snr_db: float
    share: float
    """What a tolerance bounds. For floats it is `max_error` over the peak, which counts as at least
    0.001, or over the unit that was given. For plain integers it is `unequal`."""
    unequal: float = 0.0
    """For integers that are not quantised, the share of the elements that differ."""

    def exceeds(self, tolerance: float, *, must_be_exact: bool = False) -> bool:
        return self.share > (0 if must_be_exact else tolerance)

    def cells(self) -> list[str]:
        """The four figures, as tables show them."""
        errors = [
            f"{error:.2e}" if error else "0" for error in (self.max_error, self.relative_error)
        ]
        return [*errors, f"{self.cosine:.6f}", f"{self.snr_db:.1f}"]


INCOMPARABLE = Difference(math.inf, math.inf, math.nan, -math.inf, math.inf)
_SAME = Difference(0.0, 0.0, 1.0, math.inf, 0.0)


def measure(reference: Array, found: Array, unit: float | Array | None = None) -> Difference:
    """The difference between two arrays of one size: the worse of masked and other values.

    `unit` is what an error is a share of, if not the peak. Each element may have its own.
    """
    if reference.dtype == object or found.dtype == object:
        is_same = list(map(_text, reference.flat)) == list(map(_text, found.flat))
        return _SAME if is_same else INCOMPARABLE
    a, b = as_floats(reference), as_floats(found)
    if reference.dtype.kind in "biu" and found.dtype.kind in "biu":
        unequal = np.count_nonzero(reference.ravel() != found.ravel()) / max(found.size, 1)
        return replace(_difference(a, b), share=float(unequal), unequal=float(unequal))
    if isinstance(unit, np.ndarray):
        unit = unit.ravel().repeat(2 if reference.dtype.kind == "c" else 1)
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return INCOMPARABLE
        a, b, unit = a[finite], b[finite], unit[finite] if isinstance(unit, np.ndarray) else unit
    if unit is not None:
        errors = np.abs(a - b)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = float(np.max(errors / unit, initial=0, where=errors > 0))
        return replace(_difference(a, b), share=share)
    if (masked := _masked(a)) is None:
        return _difference(a, b)
    parts = _difference(a[~masked], b[~masked]), _difference(a[masked], b[masked])
    return max(parts, key=lambda part: part.share)


def int8_range(quant: Quantization | None) -> float | None:
    """The unit for values that are rounded to 8 bits at that scale."""
    return 255 * float(quant.scale.max()) if quant else None


def squared_norms(reference: Array, found: Array) -> list[tuple[float, float]]:
    """The sums of the squares of the error and of the reference, to add up over many samples.

    The second pair has each long row's mean taken off, since logits share an offset that says
    nothing and would hide their error. Masked values are left out. Integers and strings are
    counted: those that differ, and all.
    """
    if reference.shape != found.shape:
        return [(math.inf, reference.size)] * 2
    if reference.dtype.kind not in "fc":
        return [(float(np.count_nonzero(reference != found)), reference.size)] * 2
    a, b = as_floats(reference), as_floats(found)
    kept = np.isfinite(a)
    if (masked := _masked(a)) is not None:
        kept &= ~masked
    if not np.isfinite(b[kept]).all():
        return [(math.inf, reference.size)] * 2
    a, b = np.where(kept, a, 0), np.where(kept, b, 0)
    plain = [b - a, a]
    centred = plain
    if reference.ndim and (width := reference.shape[-1]) >= _LEAST_ROW_CENTRED:
        rows = kept.reshape(-1, width)
        counts = np.maximum(rows.sum(1), 1)
        centred = [x - kept * (x.reshape(-1, width).sum(1) / counts).repeat(width) for x in plain]
    return [(float(error @ error), float(x @ x)) for error, x in (plain, centred)]


def _masked(x: Array) -> Array | None:
    """Where a mask has put values far below all others. As the peak, they would hide any error."""
    masked = x < _MASKED_BELOW
    if not masked.any() or np.abs(x[~masked]).max(initial=0) > -x[masked].max() / _MASK_GAP:
        return None
    return masked


def _difference(a: Array, b: Array) -> Difference:
    error, peak = float(np.abs(a - b).max(initial=0)), float(np.abs(a).max(initial=0))
    if error == 0:
        return _SAME
    share = error / max(peak, LEAST_PEAK)
    if peak == 0:
        return Difference(error, math.inf, 0.0, -math.inf, share)
    a, b = a / max(peak, error), b / max(peak, error)  # so that no square overflows
    signal, other, noise = (float(np.linalg.norm(x)) for x in (a, b, a - b))
    cosine = float(np.clip(a @ b / (signal * other), -1, 1)) if signal * other else 0.0
    return Difference(error, error / peak, cosine, float(20 * np.log10(signal / noise)), share)


def as_floats(x: Array) -> Array:
    if x.dtype.kind == "c":
        x = np.stack([x.real, x.imag], -1)
    return x.astype(np.float64).ravel()


def _text(item: object) -> object:
    return item.encode() if isinstance(item, str) else item
