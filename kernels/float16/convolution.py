"""The three ways in which MindSpore Lite sums a convolution in float16."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opulate.kernels.common.winograd import toom_cook
from opulate.kernels.float16.arithmetic import Float16
from opulate.kernels.windows.sliding import Sliding
from opulate.schema.dtypes import FLOAT32, Array

_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2), 8: (0, 0.5, -0.5, 1, -1, 1.5, -1.5)}
"""Winograd's points, by the side of an input tile. Those for 6 magnify an input up to 100 times."""
_LARGEST_TILE = 4
_PIXELS_IN_A_ROUND = 16 * 2
"""16 for each thread. ArkTS defaults to two threads."""


def convolve(half: Float16, sliding: Sliding, x: Array, weight: Array, bias: Array) -> Array:
    """The sums and the bias. The channel counts tell the groups."""
    filters, depth = weight.shape[0], weight.shape[3]
    groups = x.shape[3] // depth
    if depth == 1 and groups == filters > 1:
        terms = (pixels * weight[:, row, column, 0] for (row, column), pixels in sliding.taps(x))
        return half.total(terms, bias)
    parts = zip(np.split(x, groups, 3), np.split(weight, groups), strict=True)
    tile = _winograd_tile(sliding, depth, filters // groups)
    sums = [
        _by_winograd(half, sliding, tile, *part) if tile else _by_taps(half, sliding, *part)
        for part in parts
    ]
    return half.round(np.concatenate(sums, 3) + bias)


def _by_taps(half: Float16, sliding: Sliding, x: Array, weight: Array) -> Array:
    sums = None
    for (row, column), pixels in sliding.taps(x):
        sums = half.product(weight[:, row, column], pixels.reshape(-1, x.shape[3]).T, sums)
    assert sums is not None
    return sums.T.reshape(sliding.output_shape(len(x), len(weight)))


def _winograd_tile(sliding: Sliding, depth: int, filters: int) -> int | None:
    """The side of the output tile that MindSpore Lite's cost model picks, if it picks Winograd."""
    (height, width), side = sliding.output_size, sliding.kernel[0]
    if side == 1 or side != sliding.kernel[1] or {*sliding.stride, *sliding.dilation} != {1}:
        return None

    def gain(tile: int) -> float:
        span, count = tile + side - 1, math.ceil(height / tile) * math.ceil(width / tile)
        cost = ((2 + filters) * span**2 * depth + (span + tile) * tile * filters) * count
        return height * width * depth * filters * side**2 / cost - 0.12 * (span / side) ** 2

    largest = min(max(math.isqrt(math.ceil(height * width / _PIXELS_IN_A_ROUND)), 2), _LARGEST_TILE)
    tiles = [tile for tile in range(2, largest + 1) if tile + side - 1 in _POINTS]
    return max((tile for tile in tiles if gain(tile) >= 1), key=gain, default=None)


def _by_winograd(half: Float16, sliding: Sliding, tile: int, x: Array, weight: Array) -> Array:
    (height, width), span = sliding.output_size, tile + sliding.kernel[0] - 1
    of_input, of_weights, of_output = (m.astype(FLOAT32) for m in toom_cook(_POINTS[span], tile))

    def transformed(matrix: Array, tiles: Array) -> Array:
        """Along the first two axes, the second first."""
        for _ in range(2):
            lines = tiles.swapaxes(0, 1)
            product = half.product(matrix, lines.reshape(len(lines), -1))
            tiles = product.reshape(-1, *lines.shape[1:])
        return tiles

    spare = (0, 0), (0, -height % tile), (0, -width % tile), (0, 0)
    windows = sliding_window_view(np.pad(sliding.with_border(x), spare), (span, span), (1, 2))
    tiles = windows[:, ::tile, ::tile].transpose(4, 5, 3, 0, 1, 2)
    pixels = transformed(of_input, tiles).reshape(span, span, x.shape[3], -1)
    kernels = half.round(np.einsum("ai,oijc,bj->aboc", of_weights, weight, of_weights))
    sums = transformed(of_output, half.product(kernels, pixels))
    batch, rows, columns = tiles.shape[3:]
    y = sums.reshape(tile, tile, -1, batch, rows, columns).transpose(3, 4, 0, 5, 1, 2)
    return y.reshape(batch, rows * tile, columns * tile, -1)[:, :height, :width]
