"""3×3 convolution with a quarter of the multiplications: Winograd's F(4×4, 3×3).

Both transforms are matrix products too, so BLAS does all of the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from opulate.kernels.common.winograd import matrices
from opulate.kernels.prepared.filters import Finish, Pass
from opulate.kernels.prepared.tiles import carve, tile_shape, tiling
from opulate.kernels.windows.sliding import Sliding
from opulate.kernels.windows.window import Window
from opulate.registry import Border
from opulate.registry.site import Call
from opulate.schema.dtypes import FLOAT32, Array

_BLOCK, _PATCH = 4, 6
"""The side of a block of outputs, and of the inputs that it takes."""
_POINTS = _PATCH**2
_BLOCKS_IN_A_TILE = 64
_LEAST_BLOCKS = 16
_LEAST_CHANNELS = 32


def winograd_pays(sliding: Sliding, channels: int, filters: int) -> bool:
    """Not with few channels, where the transforms cost most; nor few pixels, where weights do."""
    height, width = sliding.output_size
    return (
        (sliding.kernel, sliding.stride, sliding.dilation) == ((3, 3), (1, 1), (1, 1))
        and min(channels, filters) >= _LEAST_CHANNELS
        and min(height, width) >= _BLOCK
        and math.ceil(height / _BLOCK) * math.ceil(width / _BLOCK) >= _LEAST_BLOCKS
    )


def _both_ways(transform: Array) -> Array:
    return np.kron(transform, transform).astype(FLOAT32)


class WinogradPass(Pass):
    """A pass whose `filters` are [point, in, out]."""

    @staticmethod
    def packed(filters: Array) -> Array:
        taps = filters.transpose(1, 2, 3, 0).reshape(9, -1)
        points: Array = _both_ways(matrices(_BLOCK)[1]) @ taps
        return points.reshape(_POINTS, -1, len(filters))

    @cached_property
    def _blocks(self) -> Sliding:
        height, width = (math.ceil(extent / _BLOCK) for extent in self.sliding.output_size)
        size, pads = self.sliding.input_size, self.sliding.pads
        return Sliding(size, (height, width), (_PATCH, _PATCH), (_BLOCK, _BLOCK), (1, 1), pads)

    @property
    def border(self) -> Border:
        return self._blocks.border

    @cached_property
    def window(self) -> Window:
        """Tiles of blocks, not of pixels."""
        return tiling((self.batch, *self._blocks.output_size), _BLOCKS_IN_A_TILE)

    @property
    def scratch_bytes(self) -> int:
        """Two halves, between which the data goes back and forth."""
        elements: int = _POINTS * math.prod(tile_shape(self.window)) * max(self.filters.shape[1:])
        return 2 * elements * FLOAT32.itemsize

    def calls(self, bordered: Array, out: Array, scratch: Array, finish: Finish) -> Iterator[Call]:
        of_input, _, of_output = map(_both_ways, matrices(_BLOCK))
        _, channels, filters = self.filters.shape
        patches, halves = self._blocks.patches(bordered), np.split(scratch[: self.scratch_bytes], 2)

        def half(which: int, *shape: int) -> Array:
            return carve(halves[which], shape, FLOAT32)[0]

        for images, rows, columns in self.window.tiles():
            source = patches[images, rows, columns].transpose(3, 4, 0, 1, 2, 5)
            batch, height, width = source.shape[2:5]
            blocks = batch * height * width
            pixels, points = (half(n, _POINTS, blocks * channels) for n in (0, 1))
            products, results = (
                half(0, _POINTS, blocks, filters),
                half(1, _BLOCK**2, blocks * filters),
            )
            yield partial(np.copyto, pixels.reshape(source.shape), source)
            yield partial(np.matmul, of_input, pixels, points)
            yield partial(np.matmul, points.reshape(_POINTS, blocks, -1), self.filters, products)
            yield partial(np.matmul, of_output, products.reshape(_POINTS, -1), results)

            by_block = results.reshape(_BLOCK, _BLOCK, batch, height, width, filters)
            sums = half(0, batch, height, _BLOCK, width, _BLOCK, filters)
            yield partial(np.copyto, sums, by_block.transpose(2, 3, 0, 4, 1, 5))
            sums = sums.reshape(batch, height * _BLOCK, width * _BLOCK, filters)
            place = out[images, rows.start * _BLOCK :, columns.start * _BLOCK :]
            place = place[:, : sums.shape[1], : sums.shape[2]]
            yield from finish(sums[:, : place.shape[1], : place.shape[2]], place)
