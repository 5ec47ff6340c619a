"""Resize and CropAndResize."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from opulate.base.dims import is_static, maximum, minimum
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    integer,
    integers,
    require,
    require_kind,
    require_pixels,
    require_rank,
    unknown_shape,
)
from opulate.kernels.windows.sliding import Pair
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.specs import unknown_extent
from opulate.schema.dtypes import FLOAT32, Array


class Taps(NamedTuple):
    """Along one axis, output i is the sum over k of `weights[k, i] * x[indices[k, i]]`."""

    indices: Array
    weights: Array


@reg_populate("Resize")
class ResizeParameter(OpParameter):
    """As on the device, `nearest_mode` and `exclude_outside` play no part."""

    method: Literal["LINEAR", "NEAREST", "CUBIC"] = "LINEAR"
    new_height: int = 0
    new_width: int = 0
    coordinate_transform_mode: Literal["ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL"] = "ASYMMETRIC"
    cubic_coeff: float = 0.0
    preserve_aspect_ratio: bool = False
    """Whether the size is only a box for the image to fit, as in TensorFlow."""

    def output_size(self, x: TensorSpec, size: TensorSpec | None = None) -> Pair:
        if size is None:
            name, extents = "new_height and new_width", [self.new_height, self.new_width]
        else:
            name, extents = "the size input", _requested(x, size)
        require(minimum(*extents) > 0, f"{name} must give a positive size, found {extents}")
        if self.preserve_aspect_ratio:
            scale = min(extents[0] / x.shape[1], extents[1] / x.shape[2])
            extents = [max(round(old * scale), 1) for old in x.shape[1:3]]
        return extents[0], extents[1]

    def coordinates(self, old: int, new: int) -> Array:
        """Where each output lies in the input. float32, like the device, which decides ties."""
        steps: Array = np.arange(new, dtype=FLOAT32)
        if self.coordinate_transform_mode == "ALIGN_CORNERS":
            old, new = old - 1, new - 1
            if not (old and new):
                return np.zeros_like(steps)
        half = 0.5 if self.coordinate_transform_mode == "HALF_PIXEL" else 0
        at: Array = np.maximum((steps + half) / (np.float32(new) / np.float32(old)) - half, 0)
        return at

    def taps(self, old: int, new: int) -> Taps:
        """How an axis of extent `old` becomes one of `new`."""
        at = self.coordinates(old, new)
        if self.method == "LINEAR":
            return _linear_taps(at, old)
        if self.method == "CUBIC":
            return _cubic_taps(at, old, self.cubic_coeff)
        return _nearest_taps(at, old, rounds=self.coordinate_transform_mode == "ALIGN_CORNERS")

    def flops(self, site: Site) -> int:
        return site.outputs[0].size * {"NEAREST": 0, "LINEAR": 8, "CUBIC": 16}[self.method]

    def keeps_samples_apart(self, site: Site) -> bool:
        return all(spec.value is not None for spec in site.inputs[1:])


def _requested(x: TensorSpec, size: TensorSpec) -> list[int]:
    require_kind(size, "iuf", "the size input")
    if size.size == 1:
        zoom = integer(size, "a lone zoom factor")
        return [(old - 1) * zoom + 1 for old in x.shape[1:3]]  # Caffe's
    require(
        size.size in (2, 4),
        f"the size input must be [h, w] or [n, h, w, c], found shape {list(size.shape)}",
    )
    image = slice(1, 3) if size.size == 4 else slice(2)
    if size.dtype.kind != "f":
        return integers(size, "the size input")[image]
    if size.value is None:
        return list(unknown_shape(2))
    values = size.value.ravel()[image]
    if not is_static(x.shape[1:3]):
        pairs = zip(x.shape[1:3], values.tolist(), strict=True)
        return [old * int(zoom) if zoom.is_integer() else unknown_extent() for old, zoom in pairs]
    scaled = (values * np.array(x.shape[1:3], values.dtype)).tolist()
    require(all(map(math.isfinite, scaled)), f"the scales must be finite, found {values.tolist()}")
    return [math.floor(extent + 0.5) for extent in scaled]


def _nearest_taps(at: Array, extent: int, *, rounds: bool) -> Taps:
    index = np.floor(at.astype(np.float64) + 0.5 * rounds).astype(np.intp)
    return Taps(index.clip(0, extent - 1)[None], np.ones_like(at)[None])


def _linear_taps(at: Array, extent: int) -> Taps:
    low = np.floor(at)
    indices = np.stack([low, low + 1]).astype(np.intp).clip(0, extent - 1)
    return Taps(indices, np.stack([1 - (at - low), at - low]))


def _cubic_taps(at: Array, extent: int, a: float) -> Taps:
    positions = np.floor(at) + np.arange(-1, 3)[:, None]
    d = np.abs(positions - at)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
    return Taps(positions.astype(np.intp).clip(0, extent - 1), weights.astype(FLOAT32))


def _resample(x: Array, axis: int, taps: Taps) -> Array:
    y: Array = x.take(taps.indices[0], axis)
    if len(taps.indices) > 1:
        weights = taps.weights.reshape(*taps.weights.shape, *[1] * (x.ndim - 1 - axis))
        y *= weights[0]
        for indices, weight in zip(taps.indices[1:], weights[1:], strict=True):
            term = x.take(indices, axis)
            term *= weight
            y += term
    return y


def _resample_image(x: Array, rows: Taps, columns: Taps) -> Array:
    """One axis after the other, in the order that makes the smaller image in between."""
    passes = [(2, columns), (1, rows)]
    if rows.indices.shape[1] * x.shape[2] < columns.indices.shape[1] * x.shape[1]:
        passes.reverse()
    for axis, taps in passes:
        x = _resample(x, axis, taps)
    return x


def _require_image(x: TensorSpec, method: str) -> None:
    require_rank(x, 4)
    require_kind(x, "biuf" if method == "NEAREST" else "f")
    require_pixels(x)


@reg_shape(ResizeParameter)
def resize_shape(
    params: ResizeParameter, x: TensorSpec, size: TensorSpec | None = None
) -> TensorSpec:
    _require_image(x, params.method)
    height, width = params.output_size(x, size)
    current_limits().check_tensor((4, maximum(height, width)), 8)  # the taps
    return x.like((x.shape[0], height, width, x.shape[3]))


@reg_kernel(ResizeParameter)
def resize(params: ResizeParameter, x: Array, size: Array | None = None, *, site: Site) -> Array:
    _, height, width, _ = site.outputs[0].shape
    return _resample_image(x, params.taps(x.shape[1], height), params.taps(x.shape[2], width))


@reg_populate("CropAndResize")
class CropAndResizeParameter(OpParameter):
    method: Literal["LINEAR", "NEAREST"] = "LINEAR"
    extrapolation_value: float = 0.0

    def flops(self, site: Site) -> int:
        return site.outputs[0].size * (8 if self.method == "LINEAR" else 0)


@reg_shape(CropAndResizeParameter)
def crop_and_resize_shape(
    params: CropAndResizeParameter,
    x: TensorSpec,
    boxes: TensorSpec,
    image_indices: TensorSpec,
    size: TensorSpec,
) -> TensorSpec:
    _require_image(x, "LINEAR")
    require_kind(boxes, "f", "boxes")
    require_kind(image_indices, "iu", "the image indices")
    require(
        boxes.shape == (image_indices.size, 4),
        f"boxes must be [{image_indices.size}, 4], one for each image index, "
        f"found shape {list(boxes.shape)}",
    )
    extents = integers(size, "size")
    require(
        len(extents) == 2 and minimum(*extents) > 0,
        f"size must be a positive height and width, found {extents[:8]}",
    )
    current_limits().check_tensor((4, maximum(*extents)), 8)  # the taps
    return x.like((boxes.shape[0], *extents, x.shape[3]))


@reg_kernel(CropAndResizeParameter)
def crop_and_resize(
    params: CropAndResizeParameter,
    x: Array,
    boxes: Array,
    image_indices: Array,
    size: Array,
    *,
    site: Site,
) -> Array:
    y = np.empty(site.outputs[0].shape, x.dtype)
    for crop, box, image in zip(y, boxes, image_indices.ravel().tolist(), strict=True):
        require(0 <= image < len(x), f"image index {image} is out of range for {len(x)} images")
        rows, is_row_inside = _box_taps(params.method, box[::2], x.shape[1], y.shape[1])
        columns, is_column_inside = _box_taps(params.method, box[1::2], x.shape[2], y.shape[2])
        crop[...] = _resample_image(x[image : image + 1], rows, columns)[0]
        crop[~is_row_inside] = crop[:, ~is_column_inside] = params.extrapolation_value
    return y


def _box_taps(method: str, ends: Array, old: int, new: int) -> tuple[Taps, Array]:
    """Taps from corner to corner of a box, and which of them lie in the image."""
    (first, last), reach = ends.astype(np.float64), old - 1
    # linspace ends exactly on `last`, so that rounding cannot push an edge out of the image.
    at = np.linspace(first, last, new) if new > 1 else np.array([(first + last) / 2])
    at = (at * reach).astype(FLOAT32)
    is_inside = (at >= 0) & (at <= reach)
    at = np.where(is_inside, at, np.float32(0))
    taps = _linear_taps(at, old) if method == "LINEAR" else _nearest_taps(at, old, rounds=True)
    return taps, is_inside
