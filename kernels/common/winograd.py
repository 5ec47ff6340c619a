"""The transforms of Winograd's minimal filtering, F(m, r); opulate's own kernels have r = 3."""

from __future__ import annotations

from functools import cache

import numpy as np

from opulate.schema.dtypes import Array

# With infinity, the points at which polynomials are evaluated. Those for m = 4 are exact in binary
# and close to one in size, which rounds several times less than the customary ±1, ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}


def matrices(tile: int) -> tuple[Array, Array, Array]:
    return toom_cook(_POINTS[tile], tile)


@cache
def toom_cook(roots: tuple[float, ...], tile: int) -> tuple[Array, Array, Array]:
    """The transforms of the input, the weights and the output, for `tile` outputs at a time."""
    points, span = np.array(roots, np.float64), len(roots) + 1
    taps = span - tile + 1
    of_input, of_weights = np.zeros((span, span)), np.zeros((span, taps))
    for i, point in enumerate(points):
        others = np.delete(points, i)
        of_input[i, :-1] = np.poly(others)[::-1]
        of_weights[i] = point ** np.arange(taps) / np.prod(point - others)
    of_input[-1], of_weights[-1, -1] = np.poly(points)[::-1], 1
    of_output = np.column_stack([np.vander(points, tile, increasing=True).T, np.eye(tile)[-1]])
    return of_input, of_weights, of_output
