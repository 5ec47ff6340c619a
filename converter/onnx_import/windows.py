"""The geometry that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.table import one_of
from opulate.converter.onnx_import.values import Value, const
from opulate.schema.errors import ConversionError


@dataclass(frozen=True)
class Slide:
    """How a window moves along one spatial axis."""

    extent: Value
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Value = const(0)  # noqa: RUF009 (never changed)
    after: Value = const(0)  # noqa: RUF009
    is_same: bool = False
    """Whether the padding is what the primitives call SAME."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Value:
        """The number of places at which the window stops."""
        return (self.extent + (self.before + self.after - self.span + self.stride)) / self.stride

    @property
    def has_static_pads(self) -> bool:
        return self.before.data is not None and self.after.data is not None

    def taps(self) -> Value:
        """The index that each place reads at each step of the kernel, perhaps outside the axis."""
        starts = move.arange(self.count) * self.stride - self.before
        return move.unsqueeze(starts, [1]) + move.arange(self.kernel) * self.dilation

    def padded(self) -> Slide:
        """The same, once the padding has been added to the data."""
        extent = self.extent + (self.before + self.after)
        return Slide(extent, self.kernel, self.stride, self.dilation)

    def rounded_up(self) -> Slide:
        """With the padding that ceil_mode implies. No window starts beyond the data."""
        if not self.has_static_pads:
            return self
        (after,) = self.after.ints("pads")
        grown = replace(self, after=const(max(after, min(after + self.stride, self.span) - 1)))
        if self.extent.data is None:
            return grown
        needed = (grown.count - 1) * self.stride + self.span - self.extent - self.before
        return replace(self, after=calc.maximum(needed, after))


UNIT = Slide(const(1), is_same=True)
"""An axis that is added to make a sequence an image."""


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> list[int]:
    """An attribute with `count` numbers, which are all `least` by default."""
    values = list(values or [least] * count)
    if len(values) != count or min(values, default=least) < least:
        raise ConversionError(f"expected {count} {name} of at least {least}, found {values}")
    return values


def slides_of(
    extents: Sequence[Value],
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
    slides = list(
        map(
            Slide,
            extents,
            per_axis("kernel extents", kernel, rank, 1),
            per_axis("strides", strides, rank, 1),
            per_axis("dilations", dilations, rank, 1),
            map(const, widths[:rank]),
            map(const, widths[rank:]),
        )
    )
    return [_same(s, auto_pad == "SAME_UPPER") for s in slides] if "SAME" in auto_pad else slides


def _same(slide: Slide, is_upper: bool) -> Slide:
    total = const(slide.span - 1)
    if slide.stride > 1:
        last_start = (calc.ceil_div(slide.extent, slide.stride) - 1) * slide.stride
        total = calc.maximum(last_start + slide.span - slide.extent, 0)
    before, after = (total / 2, total - total / 2)[:: 1 if is_upper else -1]
    return replace(slide, before=before, after=after, is_same=is_upper)


def check_fit(slides: Sequence[Slide]) -> None:
    for slide in slides:
        room = slide.padded().extent.data
        if room is not None and room < slide.span:
            raise ConversionError(f"a window of {slide.span} does not fit an extent of {room}")


def pad_attributes(slides: Sequence[Slide], field: str) -> dict[str, Any] | None:
    """The padding as a primitive's attributes, unless only a run can tell it."""
    if all(slide.has_static_pads for slide in slides):
        widths = [side.ints("pads")[0] for s in slides for side in (s.before, s.after)]
        return {"pad_mode": "PAD", field: widths}
    return {"pad_mode": "SAME"} if all(slide.is_same for slide in slides) else None
