"""Ways to slide packed filters over a bordered image."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from opulate.kernels.prepared.tiles import carve, tile_shape, tiling
from opulate.kernels.windows.sliding import Sliding
from opulate.kernels.windows.window import Window
from opulate.registry import Border
from opulate.registry.site import Call
from opulate.schema.dtypes import Array, Shape

Finish: TypeAlias = Callable[[Array, Array], Iterator[Call]]
"""Given a tile of sums and its place in the result, which may be the same array: the last calls."""

_TILE_BYTES = 1 << 19
_ROWS_THAT_REPAY_BLAS = 1024
"""BLAS rearranges the whole weight on every call, so a tile must not have too few pixels."""
_MOST_TILE_BYTES = 1 << 24
_MOST_TAPS_TO_REPEAT = 49


@dataclass(frozen=True)
class Pass:
    """One sweep of `filters`, which come from `packed`."""

    sliding: Sliding
    filters: Array
    batch: int
    group: int

    @staticmethod
    def packed(filters: Array) -> Array:
        """`filters`, [out, height, width, in / group], as this kind of pass reads them."""
        return np.ascontiguousarray(filters)

    @property
    def border(self) -> Border:
        return self.sliding.border

    @cached_property
    def window(self) -> Window:
        """Tiles of the result's images, rows and columns."""
        pixel_bytes = self._elements_per_pixel() * self.filters.itemsize
        least = min(self._least_pixels(), _MOST_TILE_BYTES // pixel_bytes)
        shape = self.batch, *self.sliding.output_size
        return tiling(shape, max(_TILE_BYTES // pixel_bytes, least))

    @property
    def scratch_bytes(self) -> int:
        pixels = math.prod(tile_shape(self.window))
        return pixels * self._elements_per_pixel() * self.filters.itemsize

    def calls(self, bordered: Array, out: Array, scratch: Array, finish: Finish) -> Iterator[Call]:
        patches = self.sliding.patches(bordered)
        for tile in self.window.tiles():
            place = out[tile]
            sums, rest = carve(scratch, place.shape, self.filters.dtype)
            if place.flags.c_contiguous and place.dtype == sums.dtype:
                sums = place
            yield from self._sum(patches[tile], sums, rest)
            yield from finish(sums, place)

    def _elements_per_pixel(self) -> int:
        return len(self.filters)

    def _least_pixels(self) -> int:
        return 1

    def _sum(self, patches: Array, sums: Array, scratch: Array) -> Iterator[Call]:
        raise NotImplementedError


class MatrixPass(Pass):
    """Gathers each pixel's patch into a row, and multiplies the rows by the filters."""

    def _elements_per_pixel(self) -> int:
        return len(self.filters) + self.group * math.prod(self.filters.shape[1:])

    def _least_pixels(self) -> int:
        return _ROWS_THAT_REPAY_BLAS

    def _sum(self, patches: Array, sums: Array, scratch: Array) -> Iterator[Call]:
        group, depth = self.group, self.filters[0].size
        rows = np.moveaxis(patches.reshape(*patches.shape[:5], group, -1), 5, 3)
        if not rows.flags.c_contiguous:
            gathered, _ = carve(scratch, rows.shape, rows.dtype)
            yield partial(np.copyto, gathered, rows)
            rows = gathered
        left = rows.reshape(-1, group, depth).swapaxes(0, 1)
        right = self.filters.reshape(group, -1, depth).swapaxes(1, 2)
        yield partial(np.matmul, left, right, sums.reshape(left.shape[1], group, -1).swapaxes(0, 1))


class DepthwisePass(Pass):
    """For as many filters as the image has channels."""

    @property
    def _takes_whole_rows(self) -> bool:
        """Whole rows make a long inner loop, however few the channels, but repeat the taps."""
        return self.sliding.stride[1] == 1 and self.filters[0].size <= _MOST_TAPS_TO_REPEAT

    @cached_property
    def _taps(self) -> Array:
        """[tap row, tap column, column, channel], for the columns that numpy can take as one."""
        columns = tile_shape(self.window)[2] if self._takes_whole_rows else 1
        return self.filters.transpose(1, 2, 3, 0).repeat(columns, axis=2)

    def _sum(self, patches: Array, sums: Array, scratch: Array) -> Iterator[Call]:
        if not self._takes_whole_rows:
            yield partial(np.einsum, "nhwijc,ijc->nhwc", patches, self._taps[:, :, 0], out=sums)
            return
        lines, taps = patches.transpose(0, 1, 3, 4, 2, 5), self._taps[:, :, : sums.shape[2]]
        lines, taps, sums = (a.reshape(_joined(a.shape)) for a in (lines, taps, sums))
        yield partial(np.einsum, "nhijx,ijx->nhx", lines, taps, out=sums)


def _joined(shape: Shape) -> Shape:
    return *shape[:-2], shape[-2] * shape[-1]
