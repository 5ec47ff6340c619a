"""The layouts in which two tensors line up, and how alike they then are."""

from __future__ import annotations

import itertools
import math

import numpy as np

from opulate.graph.difference import as_floats
from opulate.schema.dtypes import Array, Shape

_MOST_AXES_PERMUTED = 6
_LAYOUT_NAMES: dict[tuple[int, ...], str] = {
    (0, 2, 3, 1): "NCHW to NHWC",
    (0, 3, 1, 2): "NHWC to NCHW",
}


def unlikeness(reference: Array, found: Array) -> float:
    """From 0 to 1. No element counts for more than another, so a few wrong ones change little."""
    a, b = np.nan_to_num(as_floats(reference)), np.nan_to_num(as_floats(found))
    shares = np.nan_to_num(np.abs(a - b) / (np.abs(a) + np.abs(b)))
    return float(shares.mean()) if shares.size else 0.0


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
