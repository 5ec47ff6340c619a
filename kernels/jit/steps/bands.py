"""A depthwise convolution and its neighbours, run a few rows at a time.

Between them lie a network's largest tensors, with little arithmetic to each byte. Made and used
band by band, those never leave the second-level cache, and threads need not meet in between.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from opulate.kernels.common.aligned import aligned_size
from opulate.kernels.common.views import laid_over
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step
from opulate.kernels.jit.fill import fill_border_launches
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.steps.filters import Filters, checked_border
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.plan import Chain, Launch
from opulate.kernels.windows.window import Window
from opulate.registry import Border, Decline, Site, Step
from opulate.schema.dtypes import Array, Shape

_WORTH_BANDING = 1 << 19
"""Bytes of a tensor."""
_BAND_BYTES = 320 << 10
_MAX_WEIGHTS = 1 << 15
"""Every band reads them all again."""
_MAX_BANDS = 256


class _Layer:
    def __init__(self, site: Site) -> None:
        if type(site.params) is not Conv2DParameter or not site.outputs[0].size:
            raise Decline("it is no convolution")
        self.params = site.params
        self.node = Weighted(site, self.params.activation_type, np.asarray)
        self.sliding = self.params.sliding(self.node.x.shape, self.node.weight.shape)
        self.border = checked_border(self.node.x, self.sliding)
        self.formula: Formula = self.node.formula()

    @property
    def is_depthwise(self) -> bool:
        return self.params.group == self.node.x.shape[3] > 1

    @property
    def is_pointwise(self) -> bool:
        return self.sliding.kernel == self.sliding.stride == (1, 1) and not any(self.border)

    def successor(self) -> _Layer | None:
        """The next convolution, if what lies between is large and the weights are small."""
        reader = self.formula.sole_reader()
        if reader and self.formula.output.nbytes > _WORTH_BANDING:
            with suppress(Decline):
                layer = _Layer(reader)
                if max(self.node.weight.size, layer.node.weight.size) <= _MAX_WEIGHTS:
                    return layer
        return None

    def rows_read(self, rows: range) -> range:
        """The input rows that make `rows` of the output. Some may be padding."""
        stride, top = self.sliding.stride[0], self.sliding.pads.top
        return range(rows[0] * stride - top, rows[-1] * stride - top + self.sliding.span[0])


def banded_step(site: Site) -> Step | None:
    """A step for `site` and the convolutions after it, if they gain by it."""
    layers = [] if site.is_open else _layers_from(site)
    if len(layers) < 2:
        return None
    batch, height, _, _ = layers[-1].formula.shape
    fitting = (n for n in range(height, 1, -1) if _bytes_of(layers, n) <= _BAND_BYTES)
    band, threads = next(fitting, 1), site.context.threads
    if batch * height > band * _MAX_BANDS:
        return None
    filters = [Filters.of(layer.node, layer.params.group) for layer in layers]
    # Each thread's scratch is for its products, and then the bands.
    product_bytes = max(layer.node.scratch_bytes for layer in layers)
    scratch_bytes = threads * (product_bytes + _bytes_of(layers, band))
    require_addressable(scratch_bytes)

    def phases(binding: FormulaBinding) -> Phases:
        yield fill_border_launches(binding.inputs[0], layers[0].border, layers[0].node.padding)
        chains = []
        shares = Window.over([height]).split(0, min(threads, height))
        for share, scratch in zip(shares, binding.scratch_by_thread, strict=False):
            bands = _bands_in(scratch[product_bytes:], layers, band)
            chains.append(Chain(_Sweep(binding, layers, filters, bands).over(share, band)))
        yield chains

    *earlier, last = (layer.formula for layer in layers)
    x, border = layers[0].node.x, layers[0].border
    return formula_step(
        last, [x], phases, after=earlier, border=border, scratch_bytes=scratch_bytes
    )


def _layers_from(site: Site) -> list[_Layer]:
    """At most: any convolution, a depthwise one, and a pointwise one."""
    layers = [_Layer(site)]
    if not layers[0].is_depthwise:
        depthwise = layers[0].successor()
        if not (depthwise and depthwise.is_depthwise):
            return layers
        layers.append(depthwise)
    pointwise = layers[-1].successor()
    return [*layers, pointwise] if pointwise and pointwise.is_pointwise else layers


def _band_shapes(layers: Sequence[_Layer], rows: int) -> list[Shape]:
    """What each layer after the first reads, to make so many `rows` of the last one's result."""
    shapes: list[Shape] = []
    for layer in reversed(layers[1:]):
        rows = len(layer.rows_read(range(rows)))
        shapes.insert(0, (1, rows, *layer.sliding.bordered_shape(1, layer.node.x.shape[3])[2:]))
    return shapes


def _band_sizes(layers: Sequence[_Layer], rows: int) -> Iterator[int]:
    for layer, shape in zip(layers[1:], _band_shapes(layers, rows), strict=True):
        yield aligned_size(math.prod(shape) * layer.node.x.dtype.itemsize)


def _bytes_of(layers: Sequence[_Layer], rows: int) -> int:
    return sum(_band_sizes(layers, rows))


@dataclass
class _Band:
    """Some rows of a layer's input, with its border at the sides."""

    pixels: Array
    rows: range = range(0)


def _bands_in(scratch: Array, layers: Sequence[_Layer], rows: int) -> list[_Band]:
    starts = itertools.accumulate(_band_sizes(layers, rows), initial=0)
    return [
        _Band(laid_over(scratch, shape, layer.node.x.dtype, start))
        for layer, shape, start in zip(layers[1:], _band_shapes(layers, rows), starts, strict=False)
    ]


@dataclass
class _Sweep:
    """Writes down one thread's way through its rows of the result."""

    binding: FormulaBinding
    layers: Sequence[_Layer]
    filters: Sequence[Filters]
    bands: Sequence[_Band]

    def over(self, share: Window, band_rows: int) -> Iterator[Launch]:
        for layer, band in zip(self.layers[1:], self.bands, strict=True):
            sides = layer.border._replace(top=0, bottom=0)
            yield from fill_border_launches(band.pixels, sides, layer.node.padding)
        for image, result in enumerate(self.binding.outputs[0]):
            for band in self.bands:
                band.rows = range(0)
            for (part,) in share.split(0, math.ceil(share.count / band_rows)):
                target = result[None, part.start : part.end]
                yield from self._compute(len(self.layers) - 1, image, part.positions, target)

    def _compute(self, depth: int, image: int, rows: range, target: Array) -> Iterator[Launch]:
        layer, filters = self.layers[depth], self.filters[depth]
        needed = layer.rows_read(rows)
        if depth:
            yield from self._slide(depth, image, needed)
            source = self.bands[depth - 1].pixels
        else:
            source = self.binding.inputs[0][image : image + 1, layer.border.top + needed.start :]
        sliding = replace(layer.sliding, output_size=(len(rows), layer.sliding.output_size[1]))
        index = slice(image, image + 1), slice(rows.start, rows.stop)
        finish = self.binding.finish_part(layer.formula, index, target, filters.arrange)
        yield filters.launch(sliding.patches(source), *finish, self.binding.scratch_by_thread)

    def _slide(self, depth: int, image: int, needed: range) -> Iterator[Launch]:
        """Have the band before layer `depth` hold the `needed` rows."""
        band, layer = self.bands[depth - 1], self.layers[depth]
        kept = len(range(needed.start, band.rows.stop)) if band.rows else 0
        if kept:
            start = needed.start - band.rows.start
            yield copy_launch(band.pixels[:, start : start + kept], band.pixels[:, :kept])
        band.rows, (height, width) = needed, layer.sliding.input_size
        fresh, pixels = needed[kept:], band.pixels[:, kept : len(needed)]
        above, below = (sum(row < 0 for row in fresh), sum(row >= height for row in fresh))
        yield from fill_border_launches(pixels, Border(top=above, bottom=below), layer.node.padding)
        if real := fresh[above : len(fresh) - below]:
            inside = pixels[:, above : above + len(real), layer.border.left :][:, :, :width]
            yield from self._compute(depth - 1, image, real, inside)
