"""Convolution, pooling, padding, and blocks of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import TO_NCHW, TO_NHWC, Extent, OnnxGraph, Value
from opulate.converter.onnx_export.idioms import (
    activated,
    biased,
    count_up,
    filled,
    gathered,
    most,
    padded,
    reduce,
    sliced,
    widened,
)
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.operators import batch_space, conv, deconv, depth_space, pad, pool
from opulate.kernels.windows import border, dilate
from opulate.kernels.windows.sliding import span_of

Sides = list[tuple[Extent, Extent]]
"""Before and after, for the height and the width."""

_NONE = (0, 0)


def _sides(pads: Sequence[Extent]) -> Sides:
    return list(zip(pads[::2], pads[1::2], strict=True))


def _same_sides(x: Value, span: Sequence[int], stride: Sequence[int]) -> Sides:
    sides: Sides = []
    for axis, reach, step in zip((1, 2), span, stride, strict=True):
        size = x.graph.extent(x, axis) if step > 1 else 1
        excess = most(((size + step - 1) // step - 1) * step + reach - size, 0)
        sides.append((excess // 2, excess - excess // 2))
    return sides


def _as_attribute(sides: Sides) -> list[int] | None:
    pads = [pair[side] for side in (0, 1) for pair in sides]
    fixed = [width for width in pads if isinstance(width, int)]
    return fixed if len(fixed) == len(pads) else None


def _on_image(op: str, x: Value, *operands: Any, **attrs: Any) -> Value:
    graph = x.graph
    return graph.transpose(graph.op(op, graph.transpose(x, TO_NCHW), *operands, **attrs), TO_NHWC)


def _filter(
    op: str, params: conv.FilterParameter, x: Value, weight: Value, bias: Value | None, **attrs: Any
) -> Value:
    graph = x.graph
    filters = weight.shape[0] if op == "Conv" else weight.shape[3] * params.group
    is_operand = bias is not None and bias.size == filters
    operands = [graph.transpose(graph.cast(weight, x.dtype), TO_NCHW)]
    operands += [graph.reshape(graph.cast(bias, x.dtype), [filters])] if bias and is_operand else []
    attrs |= {"strides": params.stride, "dilations": params.dilation, "group": params.group}
    y = _on_image(op, x, *operands, kernel_shape=weight.shape[1:3], **attrs)
    return y if is_operand else biased(y, bias)


@reg_onnx_export(conv.Conv2DParameter)
def conv2d(
    params: conv.Conv2DParameter,
    graph: OnnxGraph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
) -> Value:
    _, height, width, _ = weight.require_static("the weight")
    sides = _sides(params.pad_list)
    if params.pad_mode == "SAME":
        sides = _same_sides(x, span_of((height, width), params.dilation), params.stride)
    if (pads := _as_attribute(sides)) is None:
        x, pads = padded(x, [_NONE, *sides, _NONE]), [0] * 4
    return activated(_filter("Conv", params, x, weight, bias, pads=pads), params.activation_type)


@reg_onnx_export(deconv.Conv2dTransposeParameter)
def conv2d_transpose(
    params: deconv.Conv2dTransposeParameter,
    graph: OnnxGraph,
    x: Value,
    weight: Value,
    bias: Value | None = None,
) -> Value:
    _, height, width, _ = weight.require_static("the weight")
    given = params.pad_list if params.pad_mode == "PAD" else (0, 0, 0, 0)
    before, after = list(given[::2]), list(given[1::2])
    for axis, span in enumerate(span_of((height, width), params.dilation)):
        if params.pad_mode == "SAME":
            before[axis] = max(span - params.stride[axis], 0) // 2
            after[axis] = span - params.stride[axis] - before[axis]
        after[axis] -= params.output_paddings[axis]
    pads, extra = [*before, *(max(n, 0) for n in after)], [max(-n, 0) for n in after]
    if all(n < step for n, step in zip(extra, params.stride, strict=True)):
        y = _filter("ConvTranspose", params, x, weight, bias, pads=pads, output_padding=extra)
    else:
        y = _filter("ConvTranspose", params, x, weight, None, pads=pads)
        y = biased(padded(y, [_NONE, (0, extra[0]), (0, extra[1]), _NONE]), bias)
    return activated(y, params.activation_type)


@reg_onnx_export(pool.MaxPoolParameter, pool.AvgPoolParameter)
def pool_(params: pool.PoolParameter, graph: OnnxGraph, x: Value) -> Value:
    is_max = isinstance(params, pool.MaxPoolParameter)
    if params.global_ and x.dtype.kind == "f":
        y = _on_image("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    elif params.global_:
        y = graph.cast(reduce("ReduceMax", widened(x), (1, 2), keep=True), x.dtype)
    else:
        y = _pool_windows(params, x, is_max)
    return activated(y, params.activation_type)


def _pool_windows(params: pool.PoolParameter, x: Value, is_max: bool) -> Value:
    graph, op = x.graph, "MaxPool" if is_max else "AveragePool"
    kernel, sides = params.kernel_size, _pool_sides(params, x)
    if x.dtype.kind != "f" and x.dtype.itemsize > 1:  # float64 holds the wider integers
        return graph.cast(_pool_windows(params, graph.cast(x, np.float64), is_max), x.dtype)
    attrs = {"kernel_shape": kernel, "strides": params.strides}
    pads = _as_attribute(sides)
    if pads is not None and all(n < k for n, k in zip(pads, kernel * 2, strict=True)):
        return _on_image(op, x, pads=pads, **attrs)
    # Runtimes take no pads as wide as the window, so they become pixels that change nothing.
    widths = [_NONE, *sides, _NONE]
    if is_max:
        lowest = (np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype.name).min
        return _on_image(op, padded(x, widths, x.dtype.type(lowest)), **attrs)
    ones = filled(graph.constant(1, x.dtype), [1, graph.extent(x, 1), graph.extent(x, 2), 1])
    sums, shares = (_on_image(op, padded(image, widths), **attrs) for image in (x, ones))
    return sums / graph.op("Max", shares, 0.5 / (kernel[0] * kernel[1]))


def _pool_sides(params: pool.PoolParameter, x: Value) -> Sides:
    """With CEIL's overhang as padding: ONNX's own ceil_mode drops some last windows."""
    if params.pad_mode == "SAME":
        return _same_sides(x, params.kernel_size, params.strides)
    sides: Sides = []
    for axis, (kernel, step) in enumerate(zip(params.kernel_size, params.strides, strict=True)):
        size = x.graph.extent(x, axis + 1)
        before, after = params.pad[2 * axis : 2 * axis + 2]
        if params.round_mode == "CEIL":
            after += (kernel - before - size - after) % step if isinstance(size, int) else step - 1
        may_overhang = before + 1 + after < kernel  # a window larger than the image still counts
        sides.append((before, most(after, kernel - before - size) if may_overhang else after))
    return sides


@reg_onnx_export(pad.PadParameter)
def pad_(
    params: pad.PadParameter,
    graph: OnnxGraph,
    x: Value,
    paddings: Value,
    value: Value | None = None,
) -> Value:
    widths = _sides(graph.items(paddings, "paddings"))
    if params.padding_mode == "CONSTANT":
        constant = value or graph.constant(params.constant_value, x.dtype)
        y = widened(x)
        return graph.cast(padded(y, widths, graph.scalar(constant, y.dtype)), x.dtype)
    is_short = all(
        isinstance(n, int) and (n == 0 or n < extent)
        for pair, extent in zip(widths, x.shape, strict=True)
        for n in pair
    )
    if params.padding_mode == "REFLECT" and is_short:
        return graph.cast(padded(widened(x), widths, None, mode="reflect"), x.dtype)
    repeats_edge = int(params.padding_mode == "SYMMETRIC")
    for axis, (before, after) in enumerate(widths):
        if (before, after) != _NONE:
            extent = graph.extent(x, axis)
            period = graph.scalar(most(2 * (extent - 1 + repeats_edge), 1))
            place = graph.op("Mod", count_up(graph, before + extent + after) - before, period)
            x = gathered(x, graph.op("Min", place, period - repeats_edge - place), axis)
    return x


@reg_onnx_export(depth_space.DepthToSpaceParameter)
def depth_to_space(params: depth_space.DepthToSpaceParameter, graph: OnnxGraph, x: Value) -> Value:
    return _moving_pixels("DepthToSpace", x, blocksize=params.block_size, mode=params.mode)


@reg_onnx_export(depth_space.SpaceToDepthParameter)
def space_to_depth(params: depth_space.SpaceToDepthParameter, graph: OnnxGraph, x: Value) -> Value:
    return _moving_pixels("SpaceToDepth", x, blocksize=params.block_size)


def _moving_pixels(op: str, x: Value, **attrs: Any) -> Value:
    """onnxruntime has these operators only for floats."""
    carried = x if x.dtype.kind == "f" else x.graph.cast(x, np.float64)
    return x.graph.cast(_on_image(op, carried, **attrs), x.dtype)


def _block_and_edges(
    block: Sequence[int] | None, edges: Sequence[int] | None, operands: Sequence[Value]
) -> list[Extent]:
    found = [item for x in operands for item in x.graph.items(x, "the block and its edges")]
    found = found or [*(block or ()), *(edges or ())]
    if len(found) != 6:
        raise ConversionError(
            f"expected a block of 2 numbers and 4 edges, found {len(found)} in all"
        )
    return found


@reg_onnx_export(batch_space.BatchToSpaceParameter)
def batch_to_space(
    params: batch_space.BatchToSpaceParameter, graph: OnnxGraph, x: Value, *operands: Value
) -> Value:
    geometry = _block_and_edges(params.block_shape, params.crops, operands)
    rows, columns, top, bottom, left, right = geometry
    images, height, width, channels = graph.extents(x)
    batch = images // (rows * columns)
    blocks = graph.reshape(
        graph.transpose(x, TO_NCHW), [rows, columns, batch, channels, height, width]
    )
    height, width = height * rows, width * columns
    y = graph.reshape(graph.transpose(blocks, (2, 3, 4, 0, 5, 1)), [batch, channels, height, width])
    y = graph.transpose(y, TO_NHWC)
    return sliced(y, {1: slice(top, height - bottom), 2: slice(left, width - right)})


@reg_onnx_export(batch_space.SpaceToBatchParameter)
def space_to_batch(
    params: batch_space.SpaceToBatchParameter, graph: OnnxGraph, x: Value, *operands: Value
) -> Value:
    rows, columns, *edges = _block_and_edges(params.block_shape, params.paddings, operands)
    x = graph.cast(padded(widened(x), [_NONE, *_sides(edges), _NONE]), x.dtype)
    batch, height, width, channels = graph.extents(x)
    height, width = height // rows, width // columns
    blocks = graph.reshape(
        graph.transpose(x, TO_NCHW), [batch, channels, height, rows, width, columns]
    )
    shape = [rows * columns * batch, channels, height, width]
    y = graph.reshape(graph.transpose(blocks, (3, 5, 0, 1, 2, 4)), shape)
    return graph.transpose(y, TO_NHWC)


@reg_onnx_export(dilate.DilateParameter)
def dilate_(params: dilate.DilateParameter, graph: OnnxGraph, x: Value) -> Value:
    extents, y = graph.extents(x), widened(x)
    spaced = graph.reshape(y, [n for extent in extents for n in (extent, 1)])
    gaps = [pair for stride in params.strides for pair in (_NONE, (0, stride - 1))]
    y = padded(spaced, gaps, y.dtype.type(params.value))
    y = graph.reshape(y, [n * stride for n, stride in zip(extents, params.strides, strict=True)])
    ends = {axis: slice(0, 1 - stride) for axis, stride in enumerate(params.strides) if stride > 1}
    return graph.cast(sliced(y, ends), x.dtype)


@reg_onnx_export(border.FillInnerBorderParameter)
def fill_inner_border(params: border.FillInnerBorderParameter, graph: OnnxGraph, x: Value) -> Value:
    axes = border.IMAGE_AXES if x.ndim == 4 else (x.ndim - 2, x.ndim - 1)
    sides, y = _sides([params.top, params.bottom, params.left, params.right]), widened(x)
    for axis, (before, after) in zip(axes, sides, strict=True):
        extent = graph.extent(x, axis)
        place = graph.reshape(count_up(graph, extent), [-1, *[1] * (x.ndim - 1 - axis)])
        is_border = graph.op("Or", place < before, place > extent - 1 - after)
        y = graph.op("Where", is_border, y.dtype.type(params.value), y)
    return graph.cast(y, x.dtype)
