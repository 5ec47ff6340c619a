"""How many rows and vectors of sums a matrix product keeps in registers."""

from __future__ import annotations

import math
from functools import lru_cache

from opulate.kernels.common.views import is_open
from opulate.kernels.jit.products import Product
from opulate.kernels.jit.target import Target

MAX_ROWS = 8
"""Each row takes an address register."""
MAX_VECTORS = 3
_TALL = 8
"""Tiles. Beside so many, what the last one wastes does not matter."""


def panel_vectors(columns: int, product: Product, target: Target) -> int:
    """A panel's width follows from the columns alone, so packed weights serve every input shape."""
    return 2 if is_open(columns) else _panel_vectors(columns, product, target)


def tile_rows(height: int, vectors: int, product: Product, target: Target) -> tuple[int, ...]:
    """The heights of tile that the code has, tallest first. Several make up an open height."""
    if not is_open(height):
        return (_tile_rows(height, vectors, product, target),)
    most = _most_rows(vectors, product, target)
    if (height >= _TALL * most) is True:
        return (most,)
    return tuple(dict.fromkeys(math.ceil(most * share) for share in (1, 0.75, 0.5)))


@lru_cache(maxsize=1024)
def _panel_vectors(columns: int, product: Product, target: Target) -> int:
    def cost(vectors: int) -> float:
        rows = _most_rows(vectors, product, target)
        return _padding(columns, vectors * target.lanes) * _tile_cost(rows, vectors)

    return min(range(MAX_VECTORS, 0, -1), key=cost)


@lru_cache(maxsize=1024)
def _tile_rows(height: int, vectors: int, product: Product, target: Target) -> int:
    candidates = range(1, _most_rows(vectors, product, target) + 1)
    return min(candidates, key=lambda rows: _padding(height, rows) * _tile_cost(rows, vectors))


def _most_rows(vectors: int, product: Product, target: Target) -> int:
    spare = target.registers - vectors - product.working_registers(target)
    return min(MAX_ROWS, spare // vectors)


def _tile_cost(rows: int, vectors: int) -> float:
    """Time per product, where 1 is the peak: too few sums wait on each other, and loads add up."""
    sums = rows * vectors
    return max(1, 10 / sums) + 0.1 * (rows + vectors) / sums


def _padding(count: int, step: int) -> float:
    return math.ceil(count / step) * step / count
