"""Reading images at computed places, and adding patches back into them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from opulate.converter import emit
from opulate.converter.emit import sampling
from opulate.converter.emit.indexing import scatter
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.importers.onnx.windows import slides_of
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32


@reg_onnx_import("GridSample")
def grid_sample(
    node: OnnxNode,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@reg_onnx_import("RoiAlign")
def roi_align(
    node: OnnxNode,
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    one_of("mode", mode, "avg", "max")
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    transform = coordinate_transformation_mode or default
    one_of("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    is_shifted = transform == "half_pixel"
    x, corners = emit.with_rank(x, 4), rois * spatial_scale - 0.5 * is_shifted
    taps, grid, share = [], [], emit.const(1, x.dtype)
    for axis, bins in ((2, output_height), (3, output_width)):
        start, end = (emit.cut(corners, 1, at, at + 1) for at in (3 - axis, 5 - axis))
        size = (end - start if is_shifted else emit.maximum(end - start, 1)) / bins
        # With no ratio each box has its own number of samples. The spare ones repeat its last.
        samples = emit.const(sampling_ratio, rois.dtype) if sampling_ratio > 0 else emit.ceil(size)
        is_real, samples = samples > 0, emit.maximum(samples, 1)
        most = emit.cast(emit.maximum(emit.reduce("Max", samples, None), 1), INT32)
        places = emit.arange(most * bins)
        which, step = (emit.cast(v, rois.dtype) for v in (places / most, places % most))
        at = start + size * (which + (emit.minimum(step, samples - 1) + 0.5) / samples)
        extent = emit.cast(emit.dim(x, axis), rois.dtype)
        counts = is_real & (at >= -1) & (at <= extent)
        if mode == "avg":
            counts, share = counts & (step < samples), share * samples
        pairs = sampling.taps_at(emit.clip(at, 0, extent - 1), "linear")
        pairs = [(place, emit.where(counts, weight, 0)) for place, weight in pairs]
        taps.append(
            [(emit.unsqueeze(p, [4 - axis]), emit.unsqueeze(w, [4 - axis])) for p, w in pairs]
        )
        grid += [emit.const(bins), most]
    terms = sampling.samples(x, emit.along(images, 0, 3), taps)
    y = emit.total(terms) if mode == "avg" else functools.reduce(emit.maximum, terms)
    y = emit.reshape(y, [emit.dim(rois, 0), *grid, emit.dim(x, 1)])
    y = emit.reduce("Sum" if mode == "avg" else "Max", y, [2, 4])
    return emit.move_axis(y / emit.along(share, 0, 4), -1, 1)


@reg_onnx_import("DeformConv")
def deform_conv(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    batch, channels, *extents = emit.dims(emit.with_rank(x, 4))
    kernel = [emit.fixed_extent(w, 2), emit.fixed_extent(w, 3)]
    slides = slides_of(extents, kernel, dilations=dilations, pads=pads, strides=strides)
    counts = [slide.count for slide in slides]
    # Each group of offsets is treated as an image of its own.
    images = batch * offset_group
    shifts = emit.reshape(offsets, [images, *kernel, 2, *counts])
    taps = []
    for axis, slide in enumerate(slides):
        regular = emit.unsqueeze(emit.transpose(slide.taps(), [1, 0]), [1 - axis, 3 - axis])
        at = emit.cast(regular, x.dtype) + emit.gather(shifts, axis, 3)
        taps.append(sampling.taps_at(at, "linear"))
    split = emit.reshape(x, [images, channels / offset_group, *extents])
    patches = emit.total(sampling.samples(split, emit.along(emit.arange(images), 0, 5), taps))
    if mask:
        patches = patches * emit.reshape(mask, [images, *kernel, *counts, 1])
    depth = channels / group * math.prod(kernel)
    columns = emit.reshape(emit.move_axis(patches, -1, 1), [batch, group, depth, -1])
    y = emit.matmul(emit.reshape(w, [group, -1, depth]), columns)
    y = emit.reshape(y, [batch, emit.dim(w, 0), *counts])
    return y + emit.along(bias, 1, 4) if bias else y


@reg_onnx_import("Col2Im")
def col_to_image(
    node: OnnxNode,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    extents, block = emit.scalars(image_shape), emit.ints(block_shape, "the block's shape")
    slides = slides_of(extents, block, dilations=dilations, pads=pads, strides=strides)
    rank, padded = len(slides), [slide.padded() for slide in slides]
    places = emit.const(0)
    for axis, slide in enumerate(padded):
        others = [a for a in range(2 * rank) if a % rank != axis]
        places = places * slide.extent + emit.unsqueeze(
            emit.transpose(slide.taps(), [1, 0]), others
        )
    batch, channels = emit.dim(x, 0), emit.dim(x, 1) / math.prod(block)
    updates = emit.transpose(emit.reshape(x, [batch * channels, -1]), [1, 0])
    canvas = [slide.extent for slide in padded]
    zeros = emit.full([emit.product(canvas), batch * channels], 0, x.dtype)
    y = scatter(zeros, emit.reshape(places, [-1, 1]), updates, "add")
    y = emit.reshape(emit.transpose(y, [1, 0]), [batch, channels, *canvas])
    for axis, slide in enumerate(slides, 2):
        y = emit.cut(y, axis, slide.before, slide.before + slide.extent)
    return y
