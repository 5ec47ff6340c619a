"""Convolution, pooling and resizing. Channels come first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.emit import convolution, images, pooling, sampling
from opulate.converter.emit.resize import Interpolation, resized_by, resized_to
from opulate.converter.emit.windows import Slide, check_fit, slides_over
from opulate.converter.importers.mindir.operands import (
    RULES,
    bounds,
    extents,
    integers,
    require_nchw,
)
from opulate.graph import Tensor

_PAD_MODES = {0: "pad", 1: "same", 2: "valid"}


def _each(value: Any, rank: int) -> list[int]:
    """One number for each spatial axis. Those for batch and channels may come in front."""
    listed = integers(value, "a window's geometry")
    return listed * rank if len(listed) == 1 else listed[-rank:]


def _slides(
    sizes: Sequence[Tensor], kernel: Any, stride: Any, dilation: Any, mode: Any, pad: Any
) -> list[Slide]:
    """`pad` is for both ends of each axis, or for each end."""
    rank, mode = len(sizes), _PAD_MODES.get(mode) or mode.lower()
    emit.one_of("pad_mode", mode, "calculated", *_PAD_MODES.values())
    pads = integers(0 if mode == "valid" else pad, "the padding")
    pads = pads if len(pads) == 2 * rank else [n for n in _each(tuple(pads), rank) for _ in "<>"]
    geometry = (_each(value, rank) for value in (kernel, stride, dilation))
    return slides_over(sizes, *geometry, pads=None if mode == "same" else pads)


def _last(x: Tensor) -> Tensor:
    return emit.move_axis(x, 1, -1)


def _first(x: Tensor) -> Tensor:
    return emit.move_axis(x, -1, 1)


@RULES("Conv2D", "Conv3D")
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    strides: Any = None,
    dilation: Any = 1,
    dilations: Any = None,
    pad_mode: Any = "valid",
    pad: Any = 0,
    group: int = 1,
    format: Any = 0,
) -> Tensor:
    require_nchw(format)
    x, geometry = emit.with_rank(x, w.ndim), (strides or stride, dilations or dilation)
    slides = _slides(emit.dims(x)[2:], w.shape[2:], *geometry, pad_mode, pad)
    return _first(convolution.convolve(_last(x), _last(w), bias, slides, group))


@RULES("DepthwiseConv2dNative")
def depthwise(
    x: Tensor, w: Tensor, *, stride: Any = 1, dilation: Any = 1, pad_mode: Any = 2, pad: Any = 0
) -> Tensor:
    """The weight is [multiplier, channels, *kernel]."""
    filters = emit.reshape(emit.move_axis(w, 0, 1), [-1, 1, *w.shape[2:]])
    geometry = {"stride": stride, "dilation": dilation, "pad_mode": pad_mode, "pad": pad}
    return convolve(x, filters, group=w.shape[1], **geometry)


@RULES(*(f"Conv{rank}D{kind}" for rank in "123" for kind in ("Ext", "Padding")))
def convolve_ext(
    x: Tensor, w: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int, op: str
) -> Tensor:
    mode, pad = (padding, 0) if op.endswith(("Padding", "Str")) else ("pad", padding)
    return convolve(
        x, w, bias, stride=stride, dilation=dilation, pad_mode=mode, pad=pad, group=groups
    )


@RULES("Conv2DTranspose", "Conv2DBackpropInput")
def deconvolve(
    x: Tensor,
    w: Tensor,
    shape: Any,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    pad_mode: Any = "valid",
    pad: Any = 0,
    pad_list: Any = (),
    group: int = 1,
    format: Any = 0,
) -> Tensor:
    require_nchw(format)
    pad = pad_list if min(pad_list or [-1]) >= 0 else pad  # a caller may set the list alone
    forwards = _slides(extents(shape)[2:], w.shape[2:], stride, dilation, pad_mode, pad)
    return _first(convolution.deconvolve_to(_last(x), _last(w), None, forwards, group))


@RULES("ConvTranspose2D")
def deconvolve_ext(
    x: Tensor, w: Tensor, bias: Any, stride: Any, pad: Any, extra: Any, group: int, dilation: Any
) -> Tensor:
    slides = _slides(emit.dims(x)[2:], w.shape[2:], stride, dilation, "pad", pad)
    pairs = zip(slides, _each(extra, len(slides)), strict=True)
    slides = [replace(slide, after=slide.after - more) for slide, more in pairs]
    return _first(convolution.deconvolve(_last(x), _last(w), bias, slides, group))


@RULES("Convolution", "ConvolutionStr")
def convolve_either(
    x: Tensor, w: Tensor, bias: Any, stride: Any, pad: Any, dilation: Any, *rest: Any, op: str
) -> Tensor:
    is_transposed, extra, groups = rest
    if is_transposed:
        return deconvolve_ext(x, w, bias, stride, pad, extra, groups, dilation)
    return convolve_ext(x, w, bias, stride, pad, dilation, groups, op)


@RULES("Conv3DTranspose")
def deconvolve_3d(
    x: Tensor,
    w: Tensor,
    *,
    strides: Any,
    pad_list: Any,
    output_padding: Any,
    group: int,
    dilations: Any,
) -> Tensor:
    return deconvolve_ext(x, w, None, strides, pad_list, output_padding, group, dilations)


@RULES("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
def pool(
    x: Tensor,
    kernel_size: Any = 1,
    strides: Any = 1,
    pad_mode: Any = "valid",
    format: Any = 0,
    *,
    op: str,
    pad_list: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = 0,
) -> Tensor:
    require_nchw(format)
    stated = _slides(emit.dims(x)[2:], kernel_size, strides, 1, pad_mode, pad_list)
    slides = [s.rounded_up() if ceil_mode > 0 and not s.is_same else s for s in stated]
    check_fit(slides)
    if op.startswith("Max"):
        return pooling.max_pool(x, slides)
    if divisor_override:
        return pooling.window_sums(x, slides) / divisor_override
    if count_include_pad:
        return pooling.padded_average_pool(x, stated, slides)
    return pooling.average_pool(x, slides)


@RULES("AvgPool1D", "AvgPool2D", "AvgPool3DExt")
def average_pool_ext(
    x: Tensor, kernel: Any, stride: Any, pad: Any, ceil: bool, counts: bool, divisor: Any = None
) -> Tensor:
    options = {"ceil_mode": ceil, "count_include_pad": counts, "divisor_override": divisor}
    return pool(x, kernel, stride or kernel, "pad", op="Avg", pad_list=pad, **options)


@RULES("MaxPool3DWithArgmax", "MaxPoolWithArgmaxV2", "MaxPoolWithIndices", "MaxPoolWithMask")
def max_pool_with_indices(
    x: Tensor,
    kernel_size: Any = None,
    strides: Any = None,
    pads: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    argmax_type: Any = None,
    *,
    ksize: Any = None,
    release: tuple[int, ...],
) -> tuple[Tensor, ...]:
    """An index counts within its own plane. That holds from 2.7, but not in 2.0."""
    kernel, sizes = kernel_size or ksize, emit.dims(x)[2:]
    pads = tuple(_each(pads, len(sizes)))
    slides = _slides(sizes, kernel, strides or kernel, dilation, "pad", pads)
    slides = [slide.rounded_up() if ceil_mode else slide for slide in slides]
    check_fit(slides)
    y = pooling.max_pool(x, slides)
    return (
        (y,) if release < (2, 7) else (y, pooling.max_indices(x, slides, 0) % emit.product(sizes))
    )


def _adaptive(rank: int, is_max: bool, x: Tensor, output_size: Any) -> Any:
    sizes = output_size if isinstance(output_size, tuple) else integers(output_size, "the size")
    sizes = [-1 if size is None else size for size in sizes] * (rank if len(sizes) == 1 else 1)
    y = pooling.adaptive_pool(emit.raised_to(x, rank + 2), sizes, is_max)
    y = emit.squeeze(y, range(y.ndim - x.ndim))
    return (y,) if is_max else y


@RULES(*images.RESIZERS, "ResizeBilinearV2", "ResizeNearestNeighborV2")
def resize(
    x: Tensor,
    size: Any,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    *,
    op: str,
    format: Any = 0,
) -> Tensor:
    function = images.RESIZERS[op.removesuffix("V2")]
    if format in (1, "NHWC"):
        return function(x, bounds(size), align_corners, half_pixel_centers)
    return _first(function(_last(x), bounds(size), align_corners, half_pixel_centers))


@RULES("ResizeLinear1D")
def resize_linear(
    x: Tensor, size: Any, coordinate_transformation_mode: Any = "align_corners"
) -> Any:
    mode = coordinate_transformation_mode
    transform = {0: "asymmetric", 1: "align_corners", 2: "half_pixel"}.get(mode, mode)
    emit.one_of("the mode", transform, "asymmetric", "align_corners", "half_pixel")
    return resized_to(x, 2, extents(size), Interpolation("linear", transform, "floor"))


@RULES("Im2Col")
def unfold(x: Tensor, ksizes: Any, dilations: Any = 1, pads: Any = 0, strides: Any = 1) -> Tensor:
    slides = _slides(emit.dims(x)[2:], ksizes, strides, dilations, "pad", pads)
    y = emit.transpose(images.patches(_last(x), *slides), [0, 5, 3, 4, 1, 2])
    return emit.flatten(emit.flatten(y, 4, 5), 2, 3)


@RULES("GridSampler2D", "GridSampler3D")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    interpolation_mode: Any = 0,
    padding_mode: Any = 0,
    align_corners: bool = False,
) -> Tensor:
    mode = {0: "linear", "bilinear": "linear", 1: "nearest"}.get(
        interpolation_mode, interpolation_mode
    )
    padding = {0: "zeros", 1: "border", 2: "reflection"}.get(padding_mode, padding_mode)
    return sampling.grid_sample(x, grid, mode, padding, align_corners)


def _upsample(
    mode: str, x: Tensor, output_size: Any = None, scales: Any = None, align_corners: bool = False
) -> Tensor:
    transform = images.transform_of(align_corners, mode != "nearest" and not align_corners)
    method = Interpolation(mode, transform, "floor")
    if output_size:
        return resized_to(x, 2, extents(output_size), method)
    return resized_by(x, 2, extents(scales), method)


RULES.add(
    {
        "AdaptiveAvgPool1D": partial(_adaptive, 1, False),
        "AdaptiveAvgPool2D AdaptiveAvgPool2DExt": partial(_adaptive, 2, False),
        "AdaptiveAvgPool3D AdaptiveAvgPool3DExt": partial(_adaptive, 3, False),
        "AdaptiveMaxPool1D": partial(_adaptive, 1, True),
        "AdaptiveMaxPool2D": partial(_adaptive, 2, True),
        "AdaptiveMaxPool3D": partial(_adaptive, 3, True),
        "UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D": partial(_upsample, "nearest"),
        "UpsampleLinear1D UpsampleBilinear2D UpsampleTrilinear3D": partial(_upsample, "linear"),
        "Im2ColExt": lambda x, kernel, dilation, pad, stride: emit.flatten(
            unfold(x, kernel, dilation, pad, stride), 1, 2
        ),
        "UpsampleBicubic2D": partial(_upsample, "cubic"),
    }
)
