"""Convolution, pooling, resizing, and SSD's prior boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.converter.emit import convolution, pooling
from opulate.converter.emit.resize import Interpolation, resized_by, resized_to
from opulate.converter.emit.windows import check_fit, slides_over
from opulate.converter.importers.caffe.file import RULES, Layer, many
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32

_DEPTHWISE = ("ConvolutionDepthwise", "DepthwiseConvolution", "DepthwiseConv")


def _each(rank: int, common: Any, height: int | None, width: int | None) -> list[int]:
    """A field for all axes, or for each, or the pair of fields for height and width."""
    listed = list(many(common)) * (rank if len(many(common)) == 1 else 1)
    if height is None and width is None:
        return listed
    return [own if own is not None else listed[0] for own in (height, width)]


@RULES("Convolution", "Deconvolution", *_DEPTHWISE)
def convolve(
    layer: Layer,
    *bottoms: Tensor,
    op: str,
    num_output: int,
    bias_term: bool = True,
    group: int | None = None,
    kernel_size: Any = 0,
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Any = 1,
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Any = 0,
    pad_h: int | None = None,
    pad_w: int | None = None,
    dilation: Any = 1,
    axis: int = 1,
    force_nd_im2col: bool = False,
) -> list[Tensor]:
    """Each bottom gives a top, by the same filters."""
    emit.require(emit.axis_of(bottoms[0], axis) == 1, "the channels must be on axis 1")
    rank = bottoms[0].ndim - 2
    group = group or (emit.fixed_extent(bottoms[0], 1) if op in _DEPTHWISE else 1)
    kernel = _each(rank, kernel_size, kernel_h, kernel_w)
    steps = _each(rank, stride, stride_h, stride_w), _each(rank, dilation, None, None)
    pads = [width for width in _each(rank, pad, pad_h, pad_w) for _ in "<>"]
    is_transposed = op == "Deconvolution"
    function = convolution.deconvolve if is_transposed else convolution.convolve
    w = layer.blob(0, *((-1, num_output // group) if is_transposed else (num_output, -1)), *kernel)
    bias = layer.blob(1, num_output) if bias_term else None

    def top(x: Tensor) -> Tensor:
        slides = slides_over(emit.dims(x)[2:], kernel, *steps, pads=pads)
        y = function(emit.move_axis(x, 1, -1), emit.move_axis(w, 1, -1), bias, slides, group)
        return emit.move_axis(y, -1, 1)

    return list(map(top, bottoms))


@RULES("Pooling")
def pool(
    layer: Layer,
    x: Tensor,
    *,
    pool: Any = "MAX",
    global_pooling: bool = False,
    kernel_size: int = 0,
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: int = 1,
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: int = 0,
    pad_h: int | None = None,
    pad_w: int | None = None,
    round_mode: Any = "CEIL",
    ceil_mode: bool = True,
) -> Tensor:
    emit.one_of("pool", pool, "MAX", "AVE", 0, 1)
    emit.one_of("round_mode", round_mode, "CEIL", "FLOOR", 0, 1)
    is_max, rank = pool in ("MAX", 0), x.ndim - 2
    if global_pooling:
        return pooling.global_pool(x, is_max)
    pads = [width for width in _each(rank, pad, pad_h, pad_w) for _ in "<>"]
    window = _each(rank, kernel_size, kernel_h, kernel_w), _each(rank, stride, stride_h, stride_w)
    slides = stated = slides_over(emit.dims(x)[2:], *window, pads=pads)
    if ceil_mode and round_mode in ("CEIL", 0):
        slides = [slide.rounded_up() for slide in stated]
        for s in stated:  # only with padding does Caffe drop a window that starts past the end
            last = emit.ceil_div(s.extent - s.kernel, s.stride) * s.stride
            is_inside = any(pads) or s.stride <= s.kernel or emit.is_all(last < s.extent, True)
            emit.require(is_inside, "its last window can be empty, where Caffe gives no real value")
    check_fit(slides)
    return pooling.max_pool(x, slides) if is_max else pooling.padded_average_pool(x, stated, slides)


@RULES("Interp")
def interpolate(
    layer: Layer,
    x: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int = 1,
    shrink_factor: int = 1,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Tensor:
    """The pads can only be negative, and crop."""
    emit.require(max(pad_beg, pad_end) <= 0, "pad_beg and pad_end must not be positive")
    for axis in 2, 3:
        x = emit.cut(x, axis, -pad_beg, pad_end or None)
    sizes = [(extent - 1) / shrink_factor * zoom_factor + 1 for extent in emit.dims(x)[2:]]
    if like or (height and width and (zoom_factor == 1) == (shrink_factor == 1)):
        sizes = emit.dims(like)[2:] if like else [emit.const(height), emit.const(width)]
    return resized_to(x, 2, sizes, Interpolation("linear", "align_corners", "floor"))


@RULES("Upsample")
def upsample(layer: Layer, x: Tensor, *, scale: float = 2) -> Tensor:
    method = Interpolation("nearest", "asymmetric", "floor")
    return resized_by(x, 2, [emit.const(scale, FLOAT32)] * 2, method)


@RULES("PriorBox")
def prior_boxes(
    layer: Layer,
    cells: Tensor,
    image: Tensor,
    *,
    min_size: Any,
    max_size: Any = (),
    aspect_ratio: Any = (),
    flip: bool = True,
    clip: bool = True,
    variance: Any = 0.1,
    offset: float = 0.5,
    step: float = 0,
    step_h: float = 0,
    step_w: float = 0,
    img_size: int = 0,
    img_h: int = 0,
    img_w: int = 0,
) -> Tensor:
    """A constant, [1, 2, corners]: each cell's boxes as shares of the image, then variances."""
    ratios = [1.0]
    for ratio in many(aspect_ratio):
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio][: 1 + flip]
    sizes = []
    for at, least in enumerate(many(min_size)):
        sizes += [
            (side, side)
            for side in (least, *(math.sqrt(least * n) for n in many(max_size)[at : at + 1]))
        ]
        sizes += [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios[1:]]
    grid, whole = (
        np.array([emit.fixed_extent(x, 3), emit.fixed_extent(x, 2)]) for x in (cells, image)
    )
    current_limits().check_tensor([*grid.tolist(), len(sizes), 4], 16)
    whole = np.array([img_w or img_size or whole[0], img_h or img_size or whole[1]])
    steps = np.array([step_w or step, step_h or step]) if step or step_w else whole / grid
    centres = (np.indices(tuple(grid)).T[:, :, None] + offset) * steps
    boxes = np.concatenate([(centres + side * np.array(sizes)) / whole for side in (-0.5, 0.5)], -1)
    both = [boxes.clip(0, 1) if clip else boxes, np.broadcast_to(many(variance), boxes.shape)]
    return emit.const(np.reshape(both, (1, 2, -1)), FLOAT32)
