"""Convolution, pooling, normalisation, and the operators on images and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.emit import boxes as choosing
from opulate.converter.emit import convolution, images, normalization, pooling
from opulate.converter.emit.windows import Slide, check_fit, slides_over
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, INT64


@dataclass
class _Window:
    """The attributes that windows share. Each list has entries for batch and channels too."""

    attrs: dict[str, Any]

    @property
    def channels(self) -> int:
        return _channel_axis(self.attrs.get("data_format", "NHWC"))

    def spatial(self, items: Sequence[Any], neutral: Any = None) -> list[Any]:
        batch, *rest = items
        channels = rest.pop(min(self.channels, 0))
        is_plain = neutral is None or batch == channels == neutral
        emit.require(is_plain, "its window spans the batch or the channels")
        return rest

    def slides(self, extents: Sequence[Tensor], kernel: Sequence[int]) -> list[Slide]:
        units, padding = [1] * len(extents), self.attrs["padding"]
        emit.one_of("padding", padding, "SAME", "VALID", "EXPLICIT")
        flat = self.attrs["explicit_paddings"] if padding == "EXPLICIT" else [0, 0] * len(extents)
        pairs = self.spatial(list(zip(flat[::2], flat[1::2], strict=True)), (0, 0))
        steps = (self.spatial(self.attrs.get(key) or units, 1) for key in ("strides", "dilations"))
        pads = None if padding == "SAME" else [width for pair in pairs for width in pair]
        return slides_over(self.spatial(extents), kernel, *steps, pads=pads)


def _channel_axis(data_format: str) -> int:
    emit.one_of("data_format", data_format, "NHWC", "NCHW", "NDHWC", "NCDHW")
    return 1 if data_format.startswith("NC") else -1


@RULES("Conv2D", "Conv3D")
def convolve(x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
    """The weight is [*kernel, channels of a group, filters]."""
    window, x = _Window(attrs), emit.with_rank(x, w.ndim)
    group = max(x.shape[window.channels] // emit.fixed_extent(w, -2), 1)
    return _convolved(window, x, w, group)


@RULES("DepthwiseConv2dNative")
def depthwise(x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
    filters = emit.reshape(w, [0, 0, 1, -1])
    return _convolved(_Window(attrs), emit.with_rank(x, 4), filters, emit.fixed_extent(w, 2))


def _convolved(window: _Window, x: Tensor, w: Tensor, group: int) -> Tensor:
    slides = window.slides(emit.dims(x), w.shape[:-2])
    x, w = emit.move_axis(x, window.channels, -1), emit.move_axis(w, -1, 0)
    return emit.move_axis(convolution.convolve(x, w, None, slides, group), -1, window.channels)


@RULES("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def deconvolve(shape: Tensor, w: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    window, extents = _Window(attrs), emit.scalars(shape)
    forwards = window.slides(extents, w.shape[:-2])
    channels = extents[window.channels].data
    group = 1 if channels is None else max(channels.item() // emit.fixed_extent(w, -2), 1)
    x = emit.move_axis(emit.with_rank(x, w.ndim), window.channels, -1)
    y = convolution.deconvolve_to(x, emit.move_axis(w, -1, 0), None, forwards, group)
    return emit.move_axis(y, -1, window.channels)


@RULES("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
def pool(x: Tensor, *, op: str, ksize: Sequence[int], **attrs: Any) -> Tensor:
    window, x = _Window(attrs), emit.with_rank(x, len(ksize))
    slides = window.slides(emit.dims(x), window.spatial(ksize, 1))
    check_fit(slides)
    function = pooling.max_pool if op.startswith("Max") else pooling.average_pool
    y = function(emit.move_axis(x, window.channels, 1), slides)
    return emit.move_axis(y, 1, window.channels)


@RULES("MaxPoolV2")
def pool_by_inputs(x: Tensor, kernel: Tensor, steps: Tensor, **attrs: Any) -> Tensor:
    return pool(x, ksize=emit.ints(kernel, "ksize"), strides=emit.ints(steps, "strides"), **attrs)


@RULES("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return x + (emit.along(bias, 1, x.ndim) if _channel_axis(data_format) == 1 else bias)


@RULES("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-4,
    is_training: bool = True,
    data_format: str = "NHWC",
) -> Tensor:
    channels = _channel_axis(data_format)
    x = emit.move_axis(emit.with_rank(x, len(data_format)), channels, 1)
    if is_training:
        mean, variance = normalization.batch_moments(x)
    y = normalization.batch_norm(x, scale, bias, mean, variance, epsilon)
    return emit.move_axis(y, 1, channels)


@RULES("BatchNormWithGlobalNormalization")
def old_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    bias: Tensor,
    scale: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    scale = scale if scale_after_normalization else scale * 0 + 1
    return batch_norm(x, scale, bias, mean, variance, epsilon=variance_epsilon, is_training=False)


@RULES("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    return emit.add("LRN", x, depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta)


@RULES("DepthToSpace", "SpaceToDepth")
def depth_and_space(x: Tensor, *, op: str, block_size: int, data_format: str = "NHWC") -> Tensor:
    channels = _channel_axis(data_format)
    x = emit.move_axis(emit.with_rank(x, 4), channels, -1)
    return emit.move_axis(emit.add(op, x, format="NHWC", block_size=block_size), -1, channels)


@RULES(*images.RESIZERS)
def resize(
    x: Tensor,
    size: Tensor,
    *,
    op: str,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Tensor:
    x = emit.with_rank(x if "Nearest" in op else emit.real(x), 4)
    return images.RESIZERS[op](x, size, align_corners, half_pixel_centers)


@RULES("CropAndResize")
def crop_and_resize(
    *inputs: Tensor, method: str = "bilinear", extrapolation_value: float = 0.0
) -> Tensor:
    attrs = {
        "method": method.removeprefix("bi").upper(),
        "extrapolation_value": extrapolation_value,
    }
    return emit.add("CropAndResize", emit.real(inputs[0]), *inputs[1:], **attrs)


@RULES("ExtractImagePatches")
def patches(x: Tensor, *, ksizes: Sequence[int], rates: Sequence[int], **attrs: Any) -> Tensor:
    window, x = _Window(attrs | {"dilations": rates}), emit.with_rank(x, 4)
    rows, columns = window.slides(emit.dims(x), window.spatial(ksizes, 1))
    return emit.reshape(images.patches(x, rows, columns), [0, 0, 0, -1])


@RULES(*(f"NonMaxSuppression{version}" for version in ("", "V2", "V3", "V4", "V5")))
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    iou_threshold: Tensor | float = 0.5,
    least: Tensor | float = float("-inf"),
    sigma: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Tensor]:
    """The chosen boxes' indices, their scores in V5, and their count."""
    most, overlap, lowest = (
        emit.reshape(emit.as_tensor(x), [1]) for x in (limit, iou_threshold, least)
    )
    if sigma and emit.values(sigma, "sigma").item() > 0:  # which takes the threshold's place
        lists = choosing.softly_surviving(boxes, scores, most, 1.0, lowest, sigma)
    else:
        chosen = choosing.surviving(boxes, scores, most, overlap, lowest)
        lists = [chosen, *[emit.gather(scores, chosen, 0)] * bool(sigma)]
    count = emit.dim(lists[0], 0)
    if pad_to_max_output_size:
        lists = [
            emit.cut(emit.concat([y, emit.full([limit], 0, y.dtype)], 0), 0, 0, limit)
            for y in lists
        ]
    return [*lists, count]


@RULES("CombinedNonMaxSuppression", yields=True)
def combined_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    total: Tensor,
    overlap: Tensor,
    least: Tensor,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Tensor]:
    size = emit.one_int(total, "max_total_size")
    if pad_per_class:
        size = min(size, emit.one_int(limit, "the limit") * emit.fixed_extent(scores, 2))
    by_class = emit.transpose(boxes, [0, 2, 1, 3]), emit.transpose(scores, [0, 2, 1])
    best = choosing.best_of_all_classes(*by_class, limit, overlap, least, size)
    count = emit.reduce("Sum", emit.cast(best.found, INT32), [1])
    return [emit.clamp(best.boxes, 0, 1) if clip_boxes else best.boxes, *best[1:3], count]


@RULES("MaxPoolWithArgmax", yields=True)
def pool_with_indices(
    x: Tensor, *, ksize: Sequence[int], include_batch_in_index: bool = False, **attrs: Any
) -> list[Tensor]:
    window, x = _Window(attrs), emit.with_rank(x, 4)
    check_fit(slides := window.slides(emit.dims(x), window.spatial(ksize, 1)))
    _, height, width, channels = emit.dims(x)
    planes, pixels = emit.move_axis(x, -1, 1), height * width
    places = emit.move_axis(pooling.max_indices(planes, slides, 0), 1, -1)
    plane = places // pixels
    places = places % pixels * channels + plane % channels
    if include_batch_in_index:
        places = places + plane // channels * (pixels * channels)
    y = emit.move_axis(pooling.max_pool(planes, slides), 1, -1)
    return [y, emit.cast(places, INT64)]


def _by_squares(x: Tensor, edges: Tensor, *, op: str, block_size: int) -> Tensor:
    block = emit.const([block_size] * 2)
    return images.batch_and_space(x, block, edges, to_batch=op == "SpaceToBatch")


RULES.add(
    {
        "SpaceToBatchND": partial(images.batch_and_space, to_batch=True),
        "BatchToSpaceND": partial(images.batch_and_space, to_batch=False),
        "SpaceToBatch BatchToSpace": _by_squares,
    }
)
