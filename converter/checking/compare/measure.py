"""How far one array is from another, and the layouts in which the two line up."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from opulate.schema.dtypes import Array, Shape

_LEAST_PEAK = 1e-3
"""A smaller tensor, such as the tail of a sigmoid, is mostly the rounding of larger numbers."""
_MASKED_BELOW = -9000
"""Models write -10,000, -1e9 or the lowest float for minus infinity, and add scores to it."""
_MASK_GAP = 10
_LEAST_ROW_CENTRED = 32

_MOST_AXES_PERMUTED = 6
_LAYOUT_NAMES: dict[tuple[int, ...], str] = {
    (0, 2, 3, 1): "NCHW to NHWC",
    (0, 3, 1, 2): "NHWC to NCHW",
}


@dataclass(frozen=True)
class Difference:
    """A NaN or an infinity that the reference does not share counts as an infinite error."""

    max_error: float
    relative_error: float
    """`max_error` over the reference's largest finite magnitude."""
    cosine: float
    snr_db: float
    unequal: float = 0.0
    """For integers that are not quantised, the share of the elements that differ."""

    def cells(self) -> list[str]:
        """The four figures, as tables show them."""
        errors = [
            f"{error:.2e}" if error else "0" for error in (self.max_error, self.relative_error)
        ]
        return [*errors, f"{self.cosine:.6f}", f"{self.snr_db:.1f}"]


INCOMPARABLE = Difference(math.inf, math.inf, math.nan, -math.inf)


def measure(reference: Array, found: Array) -> Difference:
    """The difference between two arrays of one size: the worse of masked and other values."""
    if reference.dtype == object or found.dtype == object:
        is_same = list(map(_text, reference.flat)) == list(map(_text, found.flat))
        return Difference(0.0, 0.0, 1.0, math.inf) if is_same else INCOMPARABLE
    a, b = _as_floats(reference), _as_floats(found)
    if reference.dtype.kind in "biu" and found.dtype.kind in "biu":
        count = np.count_nonzero(reference.ravel() != found.ravel())
        return replace(_difference(a, b), unequal=float(count / max(found.size, 1)))
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return INCOMPARABLE
        a, b = a[finite], b[finite]
    if (masked := _masked(a)) is None:
        return _difference(a, b)
    parts = _difference(a[~masked], b[~masked]), _difference(a[masked], b[masked])
    return max(parts, key=share_of_peak)


def share_of_peak(difference: Difference) -> float:
    """The relative error, but of a peak that counts as at least 0.001."""
    return min(difference.relative_error, difference.max_error / _LEAST_PEAK)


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
    a, b = _as_floats(reference), _as_floats(found)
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
        return Difference(0.0, 0.0, 1.0, math.inf)
    if peak == 0:
        return Difference(error, math.inf, 0.0, -math.inf)
    a, b = a / max(peak, error), b / max(peak, error)  # so that no square overflows
    signal, other, noise = (float(np.linalg.norm(x)) for x in (a, b, a - b))
    cosine = float(np.clip(a @ b / (signal * other), -1, 1)) if signal * other else 0.0
    return Difference(error, error / peak, cosine, float(20 * np.log10(signal / noise)))


def unlikeness(reference: Array, found: Array) -> float:
    """From 0 to 1. No element counts for more than another, so a few wrong ones change little."""
    a, b = np.nan_to_num(_as_floats(reference)), np.nan_to_num(_as_floats(found))
    shares = np.nan_to_num(np.abs(a - b) / (np.abs(a) + np.abs(b)))
    return float(shares.mean()) if shares.size else 0.0


def _as_floats(x: Array) -> Array:
    if x.dtype.kind == "c":
        x = np.stack([x.real, x.imag], -1)
    return x.astype(np.float64).ravel()


def _text(item: object) -> object:
    return item.encode() if isinstance(item, str) else item


def layouts(reference: Shape, found: Shape) -> list[tuple[int, ...]]:
    """The orders of the reference's axes that give `found` once reshaped, the plain one first."""
    if math.prod(reference) != math.prod(found):
        return []
    axes = [axis for axis, extent in enumerate(reference) if extent != 1]
    wanted = [extent for extent in found if extent != 1]
    orders = [tuple(range(len(reference)))]
    if len(axes) == len(wanted) <= _MOST_AXES_PERMUTED:
        for moved in itertools.islice(itertools.permutations(axes), 1, None):
            if [reference[axis] for axis in moved] == wanted:
                places = dict(zip(axes, moved, strict=True))
                orders.append(tuple(places.get(axis, axis) for axis in orders[0]))
    if len(reference) == 4 and len(wanted) < len(axes):  # an image flattened in the other layout
        orders += _LAYOUT_NAMES
    return orders


def is_usual(order: tuple[int, ...]) -> bool:
    return order in _LAYOUT_NAMES or order == tuple(sorted(order))


def describe_layout(reference: Shape, order: tuple[int, ...], found: Shape) -> str:
    if order == tuple(sorted(order)):
        return "" if reference == found else "reshaped"
    return _LAYOUT_NAMES.get(order, "transposed")
