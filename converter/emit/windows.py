"""`Slide`: the geometry that convolution and pooling share, for extents that may be open."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Tensor


@dataclass(frozen=True)
class Slide:
    """How a window moves along one spatial axis."""

    extent: Tensor
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Tensor = emit.const(0)  # noqa: RUF009 (never changed)
    after: Tensor = emit.const(0)  # noqa: RUF009
    is_same: bool = False
    """Whether the padding is what the primitives call SAME."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Tensor:
        """The number of places at which the window stops."""
        return (self.extent + (self.before + self.after - self.span + self.stride)) / self.stride

    @property
    def has_static_pads(self) -> bool:
        return self.before.data is not None and self.after.data is not None

    def taps(self) -> Tensor:
        """The index that each place reads at each step of the kernel, perhaps outside the axis."""
        starts = emit.arange(self.count) * self.stride - self.before
        return emit.unsqueeze(starts, [1]) + emit.arange(self.kernel) * self.dilation

    def padded(self) -> Slide:
        """The same, once the padding has been added to the data."""
        extent = self.extent + (self.before + self.after)
        return Slide(extent, self.kernel, self.stride, self.dilation)

    def rounded_up(self) -> Slide:
        """With the padding that ceil_mode implies. No window starts beyond the data."""
        if self.is_same or not self.has_static_pads:
            return self
        (after,) = emit.ints(self.after, "pads")
        grown = replace(self, after=emit.const(max(after, min(after + self.stride, self.span) - 1)))
        if self.extent.data is None:
            return grown
        needed = (grown.count - 1) * self.stride + self.span - self.extent - self.before
        return replace(self, after=emit.maximum(needed, after))


UNIT = Slide(emit.const(1), is_same=True)
"""An axis that is added to make a sequence an image."""


def same_padded(slide: Slide, is_upper: bool = True) -> Slide:
    """With padding for one stop per stride. An odd element goes last, or else first."""
    total = emit.const(slide.span - 1)
    if slide.stride > 1:
        last_start = (emit.ceil_div(slide.extent, slide.stride) - 1) * slide.stride
        total = emit.maximum(last_start + slide.span - slide.extent, 0)
    before, after = (total / 2, total - total / 2)[:: 1 if is_upper else -1]
    return replace(slide, before=before, after=after, is_same=is_upper)


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with `count` numbers, which are all `least` by default."""
    values = list(values or [least] * count)
    if len(values) != count or min(values, default=least) < least:
        raise ConversionError(f"expected {count} {name} of at least {least}, found {values}")
    return values


def slides_over(
    extents: Sequence[Tensor],
    kernel: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    *,
    pads: Sequence[int] | None,
) -> list[Slide]:
    """`pads` are before and after each axis in turn. None is what the primitives call SAME."""
    rank = len(extents)
    widths = list(map(emit.const, per_axis("pads", pads, 2 * rank, 0)))
    slides = map(
        Slide,
        extents,
        per_axis("kernel extents", kernel, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
        widths[::2],
        widths[1::2],
    )
    return list(map(same_padded, slides) if pads is None else slides)


def check_fit(slides: Sequence[Slide]) -> None:
    for slide in slides:
        known = [x.data for x in (slide.extent, slide.before, slide.after) if x.data is not None]
        if len(known) == 3 and (room := sum(map(int, known))) < slide.span:
            raise ConversionError(f"a window of {slide.span} does not fit an extent of {room}")


def pad_attributes(slides: Sequence[Slide], field: str) -> dict[str, Any] | None:
    """The padding as a primitive's attributes, unless only a run can tell it."""
    if all(slide.is_same for slide in slides) and any(slide.stride > 1 for slide in slides):
        return {"pad_mode": "SAME"}  # whose widths depend on the extents
    if not all(slide.has_static_pads for slide in slides):
        return None
    widths = [emit.ints(side, "pads")[0] for s in slides for side in (s.before, s.after)]
    return {"pad_mode": "PAD", field: widths}


def on_image(op: str, x: Tensor, *operands: Tensor, **attrs: Any) -> Tensor:
    """An NHWC primitive, for an image with its channels first."""
    return emit.move_axis(emit.add(op, emit.move_axis(x, 1, -1), *operands, **attrs), -1, 1)
