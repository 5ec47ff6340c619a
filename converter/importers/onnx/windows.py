"""The attributes of ONNX's convolutions and poolings, as a `Slide` for each axis."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.converter.emit.windows import Slide, per_axis, same_padded, slides_over
from opulate.converter.importers.onnx.table import one_of
from opulate.graph import Tensor


def slides_of(
    extents: Sequence[Tensor],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> list[Slide]:
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(extents)
    widths = per_axis("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    by_axis = [width for axis in range(rank) for width in widths[axis::rank]]
    slides = slides_over(extents, kernel, strides, dilations, pads=by_axis)
    return (
        [same_padded(s, auto_pad == "SAME_UPPER") for s in slides] if "SAME" in auto_pad else slides
    )
