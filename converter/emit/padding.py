"""`padded`: constant, edge, wrap and reflect padding by any widths, negative ones too."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.converter import emit
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand


def padded(x: Tensor, widths: Sequence[tuple[Tensor, Tensor]], mode: str, fill: Operand) -> Tensor:
    grown = [(emit.maximum(before, 0), emit.maximum(after, 0)) for before, after in widths]

    def cropped(y: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(widths):
            y = trimmed(y, axis, before, after)
        return y

    if mode == "constant":  # a crop may reach into the other side's padding
        return cropped(emit.pad(x, grown, fill))
    return _continued(cropped(x), grown, mode)


def trimmed(x: Tensor, axis: int, before: Tensor, after: Tensor) -> Tensor:
    """Without what the negative ones of two pads take away."""
    stop = None if emit.is_all(after >= 0, True) else emit.dim(x, axis) + emit.minimum(after, 0)
    return emit.cut(x, axis, emit.maximum(0 - before, 0), stop)


def _continued(x: Tensor, widths: Sequence[tuple[Tensor, Tensor]], mode: str) -> Tensor:
    # The primitive reflects only once, so it needs an extent greater than the widths.
    is_short = [
        w.data is not None and (not 0 < extent <= w.data)
        for extent, pair in zip(emit.known_shape(x), widths, strict=True)
        for w in pair
    ]
    if mode == "reflect" and all(is_short):
        return emit.pad(x, widths, mode="REFLECT")
    for axis, (before, after) in enumerate(widths):
        if not (emit.is_all(before, 0) and emit.is_all(after, 0)):
            extent = emit.dim(x, axis)
            positions = emit.arange(before + extent + after) - before
            x = emit.gather(x, _fold_into(positions, extent, mode), axis)
    return x


def _fold_into(positions: Tensor, extent: Tensor, mode: str) -> Tensor:
    """The index inside an axis that stands for each position, inside or out."""
    if mode == "edge":
        return emit.clip(positions, 0, extent - 1)
    if mode == "wrap":
        return positions % extent
    period = emit.maximum(2 * (extent - 1), 1)
    phase = positions % period
    return emit.minimum(phase, period - phase)
