"""`convolve` and `deconvolve` at any rank, by the 2-D primitives. Channels come last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from opulate.converter import emit
from opulate.converter.emit.padding import trimmed
from opulate.converter.emit.windows import UNIT, Slide, check_fit, pad_attributes
from opulate.graph import Tensor

Plane: TypeAlias = Callable[[Tensor, Tensor, Tensor | None, Sequence[Slide]], Tensor]
"""Convolves over the given axes. Data and weight have their channels last."""


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], group: int = 1
) -> Tensor:
    """The weight is [filters, *kernel, channels of a group]."""
    check_fit(slides)

    def plane(x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide]) -> Tensor:
        padding = pad_attributes(slides, "pad_list")
        if padding is None:
            x = emit.pad(x, [(0, 0), *((s.before, s.after) for s in slides), (0, 0)])
        return _primitive("Conv2DFusion", x, w, bias, slides, group=group, **padding or {})

    return _by_planes(plane, x, w, bias, slides, _depth_taps)


def deconvolve(
    x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], group: int = 1
) -> Tensor:
    """The weight is [channels, *kernel, filters of a group].

    The slides' pads are what is cut from the full result, and a negative one adds to it.
    """

    def plane(x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide]) -> Tensor:
        if group == 1 or (group == w.shape[0] and w.shape[-1] == 1):
            return _transposed_plane(x, w, bias, slides, group)
        emit.graph().spend(group)
        sizes = [w.shape[0] // group] * group
        pairs = zip(emit.split(x, -1, sizes), emit.split(w, 0, sizes), strict=True)
        y = emit.concat([_transposed_plane(*pair, None, slides, 1) for pair in pairs], -1)
        return y + bias if bias else y

    return _by_planes(plane, x, w, bias, slides, _transposed_depth_taps)


def deconvolve_to(
    x: Tensor, w: Tensor, bias: Tensor | None, forwards: Sequence[Slide], group: int = 1
) -> Tensor:
    """The transpose of the convolution that slides as `forwards` do, over the result."""
    slides = []
    for axis, forward in enumerate(forwards, 1):
        slide = replace(forward, extent=emit.dim(x, axis))
        slides.append(replace(slide, after=full_extent(slide) - slide.before - forward.extent))
    return deconvolve(x, w, bias, slides, group)


def _primitive(
    op: str, x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], **attrs: Any
) -> Tensor:
    fused = [bias] if bias and bias.is_constant else []
    y = emit.add(
        op,
        x,
        w,
        *fused,
        kernel_size=[slide.kernel for slide in slides],
        stride=[slide.stride for slide in slides],
        dilation=[slide.dilation for slide in slides],
        **attrs,
    )
    return y + bias if bias and not fused else y


def _by_planes(
    plane: Plane,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    slides: Sequence[Slide],
    taps: Callable[[Tensor, Slide], list[Tensor]],
) -> Tensor:
    """A sequence is an image of one row. Depth joins the batch, once per step of the kernel."""
    if len(slides) == 1:
        x, w = emit.unsqueeze(x, [1]), emit.unsqueeze(w, [1])
        return emit.squeeze(plane(x, w, bias, [UNIT, *slides]), [1])
    if len(slides) == 2:
        return plane(x, w, bias, slides)
    sheets, terms = taps(x, slides[0]), []
    for step, sheet in enumerate(sheets):
        images = emit.reshape(sheet, [-1, *emit.dims(x)[2:]])
        weight = emit.gather(w, step, 1)
        terms.append(_by_planes(plane, images, weight, None if step else bias, slides[1:], taps))
    y = emit.total(terms)
    return emit.reshape(y, [*emit.dims(sheets[0])[:2], *emit.dims(terms[0])[1:]])


def _depth_taps(x: Tensor, slide: Slide) -> list[Tensor]:
    """What each step of the kernel reads along axis 1."""
    flat = emit.reshape(x, [0, 0, -1])
    flat = emit.pad_axis(flat, 1, slide.before, slide.after, 0)
    starts = range(0, slide.span, slide.dilation)
    return [emit.cut(flat, 1, at, at + 1 - slide.span or None, slide.stride) for at in starts]


def full_extent(slide: Slide) -> Tensor:
    return (slide.extent - 1) * slide.stride + slide.span


def _cut_back(y: Tensor, axis: int, before: Tensor, after: Tensor) -> Tensor:
    y = emit.pad_axis(y, axis, emit.maximum(0 - before, 0), emit.maximum(0 - after, 0), 0)
    return trimmed(y, axis, 0 - before, 0 - after)


def _transposed_depth_taps(x: Tensor, slide: Slide) -> list[Tensor]:
    """For each step of the kernel, the slice that lands on each place of axis 1, or zeros."""
    flat = emit.pad_axis(emit.reshape(x, [0, 0, -1]), 1, 0, 1, 0)
    places = emit.arange(full_extent(slide) - slide.before - slide.after) + slide.before
    sheets = []
    for offset in range(0, slide.span, slide.dilation):
        source = (places - offset) / slide.stride
        lands = emit.equal(source * slide.stride + offset, places)
        lands = lands & (source >= 0) & (source < slide.extent)
        sheets.append(emit.gather(flat, emit.where(lands, source, slide.extent), 1))
    return sheets


def _transposed_plane(
    x: Tensor, w: Tensor, bias: Tensor | None, slides: Sequence[Slide], group: int
) -> Tensor:
    op = "Conv2dTransposeFusion"
    if all(s.has_static_pads and emit.is_all(s.after > -s.stride, True) for s in slides):
        sides = [emit.one_int(side, "a pad") for s in slides for side in (s.before, s.after)]
        pads, extra = [max(side, 0) for side in sides], [max(-side, 0) for side in sides[1::2]]
        return _primitive(op, x, w, bias, slides, group=group, pad_list=pads, output_paddings=extra)
    y = _primitive(op, x, w, None, slides, group=group, output_paddings=[0, 0])
    for axis, slide in enumerate(slides, 1):
        y = _cut_back(y, axis, slide.before, slide.after)
    return y + bias if bias else y
