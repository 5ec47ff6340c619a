"""Reading an image between its pixels. Channels come first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from opulate.converter import emit
from opulate.converter.emit.resize import cubic_weights
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32

Taps: TypeAlias = list[tuple[Tensor, Tensor]]
"""Along one axis, the whole-numbered places that a sample reads, each with its weight."""


def taps_at(at: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(emit.rint(at), emit.const(1, at.dtype))]
    low = emit.floor(at)
    if mode == "linear":
        return [(low, 1 - (at - low)), (low + 1, at - low)]
    return [(low + i, cubic_weights(emit.absolute(at - low - i), -0.75)) for i in range(-1, 3)]


def samples(x: Tensor, image: Tensor, taps: Sequence[Taps]) -> list[Tensor]:
    """The weighted pixels at each corner, with channels last. Outside the image they are 0."""
    batch, channels, *extents = emit.dims(x)
    pixels = emit.reshape(emit.move_axis(x, 1, -1), [batch * emit.product(extents), channels])
    terms = []
    for corner in itertools.product(*taps):
        index, weight = image, emit.const(1, x.dtype)
        for (place, share), extent in zip(corner, extents, strict=True):
            inside = emit.clip(place, 0, emit.cast(extent - 1, place.dtype))
            index = index * extent + emit.cast(inside, INT32)
            weight = weight * emit.cast(emit.where(emit.equal(inside, place), share, 0), x.dtype)
        terms.append(emit.gather(pixels, index, 0) * emit.unsqueeze(weight, [-1]))
    return terms


def grid_sample(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    emit.one_of("mode", mode, "nearest", "linear", "cubic")
    emit.one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    margin = 0 if align_corners else 0.5

    def brought_inside(at: Tensor, last: Tensor) -> Tensor:
        if padding_mode == "reflection":
            period = emit.maximum((last + 2 * margin) * 2, 1)
            phase = (at + margin) % period
            at = emit.minimum(phase, period - phase) - margin
        return at if padding_mode == "zeros" else emit.clip(at, 0, last)

    taps = []
    for axis in range(2, x.ndim):
        last = emit.cast(emit.dim(x, axis) - 1, grid.dtype)
        unit = (emit.gather(grid, x.ndim - 1 - axis, -1) + 1) * 0.5
        at = unit * (last + 2 * margin) - margin
        if mode == "cubic":
            taps.append([(brought_inside(place, last), w) for place, w in taps_at(at, mode)])
        else:
            taps.append(taps_at(brought_inside(at, last), mode))
    image = emit.along(emit.arange(emit.dim(x, 0)), 0, x.ndim - 1)
    y = emit.total(samples(emit.real(x), image, taps))
    return emit.cast(emit.move_axis(y, -1, 1), x.dtype)
