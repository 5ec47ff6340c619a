"""Conv and ConvTranspose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import convolution
from opulate.converter.emit.windows import per_axis
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.importers.onnx.windows import slides_of
from opulate.graph import Tensor
from opulate.schema.dtypes import UNRANKED


def _operands(
    x: Tensor, w: Tensor, kernel_shape: Sequence[int] | None
) -> tuple[Tensor, Tensor, list[int]]:
    if w.shape == UNRANKED and kernel_shape:
        w = emit.with_rank(w, len(kernel_shape) + 2)
    if w.ndim < 3:
        raise ConversionError(f"expected a weight of rank 3 or more, found {list(w.shape)}")
    kernel = list(kernel_shape or (emit.fixed_extent(w, axis) for axis in range(2, w.ndim)))
    if any((0 <= e != k for e, k in zip(w.shape[2:], kernel, strict=True))):
        raise ConversionError(f"kernel_shape is {kernel}, but the weight's is {list(w.shape[2:])}")
    return emit.move_axis(emit.with_rank(x, w.ndim), 1, -1), emit.move_axis(w, 1, -1), kernel


def _check_channels(x: Tensor, expected: int, w: Tensor, group: int) -> None:
    if group < 1 or emit.fixed_extent(w, 0) % group:
        raise ConversionError(f"{group} groups do not divide the weight's {w.shape[0]} filters")
    if 0 <= x.shape[-1] != expected:
        raise ConversionError(f"the weight is for {expected} channels, found {x.shape[-1]}")


@reg_onnx_import("Conv")
def convolve(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    x, w, kernel = _operands(x, w, kernel_shape)
    if min(w.shape) >= 0:
        _check_channels(x, emit.fixed_extent(w, -1) * group, w, group)
    slides = slides_of(
        [emit.dim(x, axis) for axis in range(1, x.ndim - 1)],
        kernel,
        auto_pad=auto_pad,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return emit.move_axis(convolution.convolve(x, w, bias, slides, group), -1, 1)


@reg_onnx_import("ConvTranspose")
def deconvolve(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    x, w, kernel = _operands(x, w, kernel_shape)
    _check_channels(x, emit.fixed_extent(w, 0), w, group)
    rank = len(kernel)
    pads = pads if auto_pad in ("NOTSET", "") else None
    slides = slides_of(
        [emit.dim(x, axis) for axis in range(1, x.ndim - 1)],
        kernel,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    # From here on the pads are what is cut from the full result, and a negative one adds to it.
    for axis, extra in enumerate(per_axis("output paddings", output_padding, rank, 0)):
        slide = slides[axis]
        before, after = slide.before, slide.after
        if output_shape or "SAME" in auto_pad:
            total = emit.const(slide.span + extra - slide.stride)
            if output_shape:
                total = total + slide.extent * slide.stride - output_shape[axis - rank]
            half = emit.maximum(total, 0) / 2
            before = half if auto_pad == "SAME_UPPER" else emit.maximum(total, 0) - half
            after = total - before
        slides[axis] = replace(slide, before=before, after=after - extra)
    return emit.move_axis(convolution.deconvolve(x, w, bias, slides, group), -1, 1)
