"""Convolutions of any rank, as the two-dimensional primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.slices import split_into, trimmed
from opulate.converter.onnx_import.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.onnx_import.tape import TAPE
from opulate.converter.onnx_import.values import Value, const, emit
from opulate.converter.onnx_import.windows import (
    UNIT,
    Slide,
    check_fit,
    pad_attributes,
    per_axis,
    slides_of,
)
from opulate.schema.errors import ConversionError

Plane: TypeAlias = Callable[[Value, Value, Value | None, Sequence[Slide]], Value]
"""Convolves over the given axes. Data and weight have their channels last."""


def _operands(
    x: Value, w: Value, kernel_shape: Sequence[int] | None
) -> tuple[Value, Value, list[int]]:
    if w.shape is None and kernel_shape:
        w = move.with_rank(w, len(kernel_shape) + 2)
    if w.rank < 3:
        raise ConversionError(f"expected a weight of rank 3 or more, found {list(w.dims)}")
    kernel = list(kernel_shape or map(w.extent, range(2, w.rank)))
    if any(0 <= e != k for e, k in zip(w.dims[2:], kernel, strict=True)):
        raise ConversionError(f"kernel_shape is {kernel}, but the weight's is {list(w.dims[2:])}")
    return move.move_axis(move.with_rank(x, w.rank), 1, -1), move.move_axis(w, 1, -1), kernel


def _check_channels(x: Value, expected: int, w: Value, group: int) -> None:
    if group < 1 or w.extent(0) % group:
        raise ConversionError(f"{group} groups do not divide the weight's {w.dims[0]} filters")
    if 0 <= x.dims[-1] != expected:
        raise ConversionError(f"the weight is for {expected} channels, found {x.dims[-1]}")


@reg_onnx_import("Conv")
def convolve(
    node: OnnxNode,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    x, w, kernel = _operands(x, w, kernel_shape)
    if min(w.dims) >= 0:
        _check_channels(x, w.extent(-1) * group, w, group)
    slides = slides_of(
        move.dims(x)[1:-1],
        kernel,
        auto_pad=auto_pad,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    check_fit(slides)

    def plane(x: Value, w: Value, bias: Value | None, slides: Sequence[Slide]) -> Value:
        padding = pad_attributes(slides, "pad_list")
        if padding is None:
            x = move.pad(x, [(0, 0), *((s.before, s.after) for s in slides), (0, 0)])
        counts = [slide.count for slide in slides]
        return _primitive("Conv2DFusion", x, w, bias, slides, counts, w.dims[0], group, padding)

    return move.move_axis(_by_planes(plane, x, w, bias, slides, _depth_taps), -1, 1)


def _primitive(
    op: str,
    x: Value,
    w: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    counts: Sequence[Value],
    channels: int,
    group: int,
    attrs: dict[str, Any] | None,
) -> Value:
    is_fused = bias is not None and bias.data is not None
    y = emit(
        op,
        *([x, w, bias] if bias and is_fused else [x, w]),
        shape=(x.dims[0], *(move.shape_from(move.vector(counts)) or ()), channels),
        kernel_size=[slide.kernel for slide in slides],
        stride=[slide.stride for slide in slides],
        dilation=[slide.dilation for slide in slides],
        group=group,
        **(attrs or {}),
    )
    return y + bias if bias and not is_fused else y


def _by_planes(
    plane: Plane,
    x: Value,
    w: Value,
    bias: Value | None,
    slides: Sequence[Slide],
    taps: Callable[[Value, Slide], list[Value]],
) -> Value:
    """A sequence is an image of one row. Depth joins the batch, once per step of the kernel."""
    if len(slides) == 1:
        x, w = move.unsqueeze(x, [1]), move.unsqueeze(w, [1])
        return move.squeeze(plane(x, w, bias, [UNIT, *slides]), [1])
    if len(slides) == 2:
        return plane(x, w, bias, slides)
    sheets, terms = taps(x, slides[0]), []
    for step, sheet in enumerate(sheets):
        images = move.reshape(sheet, [-1, *move.dims(x)[2:]])
        weight = move.gather(w, const(step), 1)
        terms.append(_by_planes(plane, images, weight, None if step else bias, slides[1:], taps))
    y = calc.total(terms)
    return move.reshape(y, [*move.dims(sheets[0])[:2], *move.dims(terms[0])[1:]])


def _depth_taps(x: Value, slide: Slide) -> list[Value]:
    """What each step of the kernel reads along axis 1."""
    flat = move.reshape(x, [0, 0, -1])
    flat = move.pad_axis(flat, 1, slide.before, slide.after, 0)
    starts = range(0, slide.span, slide.dilation)
    return [move.cut(flat, 1, at, at + 1 - slide.span or None, slide.stride) for at in starts]


@reg_onnx_import("ConvTranspose")
def deconvolve(
    node: OnnxNode,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    x, w, kernel = _operands(x, w, kernel_shape)
    _check_channels(x, w.extent(0), w, group)
    rank = len(kernel)
    pads = pads if auto_pad in ("NOTSET", "") else None
    slides = slides_of(move.dims(x)[1:-1], kernel, dilations=dilations, pads=pads, strides=strides)
    # From here on the pads are what is cut from the full result, and a negative one adds to it.
    for axis, extra in enumerate(per_axis("output paddings", output_padding, rank, 0)):
        slide = slides[axis]
        before, after = slide.before, slide.after
        if output_shape or "SAME" in auto_pad:
            total = const(slide.span + extra - slide.stride)
            if output_shape:
                total = total + slide.extent * slide.stride - output_shape[axis - rank]
            half = calc.maximum(total, 0) / 2
            before = half if auto_pad == "SAME_UPPER" else calc.maximum(total, 0) - half
            after = total - before
        slides[axis] = replace(slide, before=before, after=after - extra)

    def plane(x: Value, w: Value, bias: Value | None, slides: Sequence[Slide]) -> Value:
        if group == 1 or (group == w.dims[0] and w.dims[-1] == 1):
            return _transposed_plane(x, w, bias, slides, group)
        TAPE.get().spend(group)
        sizes = [const(w.dims[0] // group)] * group
        pairs = zip(split_into(x, -1, sizes), split_into(w, 0, sizes), strict=True)
        y = move.concat([_transposed_plane(*pair, None, slides, 1) for pair in pairs], -1)
        return y + bias if bias else y

    return move.move_axis(_by_planes(plane, x, w, bias, slides, _transposed_depth_taps), -1, 1)


def _full_extent(slide: Slide) -> Value:
    return (slide.extent - 1) * slide.stride + slide.span


def _cut_back(y: Value, axis: int, before: Value, after: Value) -> Value:
    y = move.pad_axis(y, axis, calc.maximum(0 - before, 0), calc.maximum(0 - after, 0), 0)
    return trimmed(y, axis, 0 - before, 0 - after)


def _transposed_plane(
    x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], group: int
) -> Value:
    op, channels = "Conv2dTransposeFusion", w.extent(-1) * group
    if all(s.has_static_pads and s.after.ints("pads")[0] > -s.stride for s in slides):
        sides = [(s.before.ints("pads")[0], s.after.ints("pads")[0]) for s in slides]
        attrs = {
            "pad_list": [max(side, 0) for pair in sides for side in pair],
            "output_paddings": [max(-after, 0) for _, after in sides],
        }
        counts = [_full_extent(s) - (s.before + s.after) for s in slides]
        return _primitive(op, x, w, bias, slides, counts, channels, group, attrs)
    counts = [_full_extent(slide) for slide in slides]
    y = _primitive(op, x, w, None, slides, counts, channels, group, {"output_paddings": [0, 0]})
    for axis, slide in enumerate(slides, 1):
        y = _cut_back(y, axis, slide.before, slide.after)
    return y + bias if bias else y


def _transposed_depth_taps(x: Value, slide: Slide) -> list[Value]:
    """For each step of the kernel, the slice that lands on each place of axis 1, or zeros."""
    flat = move.pad_axis(move.reshape(x, [0, 0, -1]), 1, 0, 1, 0)
    places = move.arange(_full_extent(slide) - slide.before - slide.after) + slide.before
    sheets = []
    for offset in range(0, slide.span, slide.dilation):
        source = (places - offset) / slide.stride
        lands = calc.equal(source * slide.stride + offset, places)
        lands = lands & (source >= 0) & (source < slide.extent)
        sheets.append(move.gather(flat, calc.where(lands, source, slide.extent), 1))
    return sheets
