"""`resized`: the Resize primitive where it agrees with ONNX's modes, else weighted gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opulate.converter import emit
from opulate.converter.emit.windows import on_image
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32

_UNCROPPED = emit.const(0.0), emit.const(1.0)
_TIE = 1e-6
"""A place this near to a half is one that float32 has just missed. onnxruntime takes the same."""


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    extent: Tensor
    size: Tensor
    scale: Tensor
    is_exact: bool
    """Whether the scale is certain to be size / extent."""
    crop: tuple[Tensor, Tensor]
    is_by_scale: bool = False
    """Whether the source gives the scale, and the size follows from that."""

    @property
    def is_unchanged(self) -> bool:
        is_same_size = self.is_exact and emit.has_same_value(self.extent, self.size)
        return is_same_size or emit.is_all(self.scale, 1)


@dataclass(frozen=True)
class Interpolation:
    mode: str
    transform: str
    rounding: str
    cubic: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    outside: float = 0.0
    steps: int = 0
    """If set, a place is rounded to one of so many between two elements."""


def resized_to(x: Tensor, first: int, sizes: Sequence[Tensor], method: Interpolation) -> Tensor:
    """With those sizes on the axes from `first` on."""
    axes = []
    for index, size in enumerate(sizes, first):
        scale = emit.real(size) / emit.real(extent := emit.dim(x, index))
        axes.append(ResizedAxis(index, extent, emit.cast(size, INT32), scale, True, _UNCROPPED))
    return resized(x, axes, method)


def resized_by(x: Tensor, first: int, scales: Sequence[Tensor], method: Interpolation) -> Tensor:
    """As `resized_to`, with the sizes that factors give when rounded down."""
    axes = []
    for index, scale in enumerate(map(emit.real, scales), first):
        size = emit.real(extent := emit.dim(x, index)) * scale
        is_exact = emit.is_all(scale % 1, 0) or emit.is_all(size % 1, 0)
        size = emit.cast(size, INT32)
        axes.append(ResizedAxis(index, extent, size, scale, is_exact, _UNCROPPED, True))
    return resized(x, axes, method)


def resized(x: Tensor, axes: list[ResizedAxis], method: Interpolation) -> Tensor:
    if method.transform == "tf_crop_and_resize":
        axes = [a for a in axes if not (a.is_unchanged and all(map(emit.is_all, a.crop, (0, 1))))]
    else:
        axes = [axis for axis in axes if not axis.is_unchanged]
    spatial = [axis for axis in axes if axis.index >= 2]
    if spatial and (image := _primitive(x, spatial, method)):
        x, axes = image, [axis for axis in axes if axis.index < 2]
    y = x if method.mode == "nearest" else emit.real(x)
    for axis in axes:
        y = _along_axis(y, axis, method)
    if method.transform == "tf_crop_and_resize":
        for axis in axes:
            at = emit.along(_sources(axis, method.transform), axis.index, x.ndim)
            y = emit.where((at < 0) | (at > emit.real(axis.extent - 1)), method.outside, y)
    if y.dtype != x.dtype and x.dtype.kind != "f":
        y = emit.clip(emit.rint(y), *(emit.extreme(x, lowest=side) for side in (True, False)))
    return emit.cast(y, x.dtype)


def _primitive(x: Tensor, axes: list[ResizedAxis], method: Interpolation) -> Tensor | None:
    if x.ndim != 4 or x.dtype.kind != "f" or (not all(axis.is_exact for axis in axes)):
        return None
    transform = method.transform
    if transform == "half_pixel_symmetric" or (
        transform == "pytorch_half_pixel" and all(_is_above_one(axis) for axis in axes)
    ):
        transform = "half_pixel"
    if method.mode == "nearest":
        if not all(_only_repeats(axis, method) for axis in axes):
            return None
        transform = "asymmetric"
    elif method.mode == "cubic" or method.antialias:  # the primitive's cubic differs at the edges
        return None
    if transform not in ("half_pixel", "align_corners", "asymmetric"):
        return None
    by_index = {axis.index: axis for axis in axes}
    size = emit.vector([by_index[i].size if i in by_index else emit.dim(x, i) for i in (2, 3)])
    factors = emit.vector([by_index[i].scale if i in by_index else emit.const(1.0) for i in (2, 3)])
    attrs: dict[str, Any] = {
        "method": method.mode.upper(),
        "coordinate_transform_mode": transform.upper(),
    }
    is_zoom = all(axis.is_by_scale and emit.is_all(axis.scale % 1, 0) for axis in axes)
    operand = factors if is_zoom or (size.data is None and factors.data is not None) else size
    return on_image("Resize", x, operand, format="NHWC", **attrs)


def _is_above_one(axis: ResizedAxis) -> bool:
    return emit.is_all(axis.size > 1, True) or emit.is_all(axis.scale > 1, True)


def _only_repeats(axis: ResizedAxis, method: Interpolation) -> bool:
    """Whether each element just comes a whole number of times, so that no rounding is in doubt."""
    if not emit.is_all(axis.scale % 1, 0):
        return False
    rule = method.transform.removeprefix("pytorch_"), method.rounding.partition("_")[0]
    return rule in (("asymmetric", "floor"), ("asymmetric", "by"), ("half_pixel", "round"))


def _sources(axis: ResizedAxis, transform: str) -> Tensor:
    """Where in the input each place of the output lies."""
    at = emit.real(emit.arange(axis.size))
    extent, size = emit.real(axis.extent), emit.real(axis.size)
    if transform == "asymmetric":
        return at / axis.scale
    if transform == "tf_half_pixel_for_nn":
        return (at + 0.5) / axis.scale
    if transform == "align_corners":
        return at * (extent - 1) / emit.maximum(size - 1, 1)
    if transform == "tf_crop_and_resize":
        start, end = axis.crop
        spread = start * (extent - 1) + at * (end - start) * (extent - 1) / emit.maximum(
            size - 1, 1
        )
        return emit.where(size > 1, spread, (start + end) * (extent - 1) * 0.5)
    centres = (at + 0.5) / axis.scale - 0.5
    if transform == "pytorch_half_pixel":
        return centres * emit.cast(size > 1, FLOAT32)
    if transform == "half_pixel_symmetric":
        return centres + extent * 0.5 * (1 - size / (extent * axis.scale))
    return centres


def _along_axis(x: Tensor, axis: ResizedAxis, method: Interpolation) -> Tensor:
    at = _sources(axis, method.transform)

    def read(places: Tensor) -> Tensor:
        indices = emit.clip(emit.cast(places, INT32), 0, axis.extent - 1)
        return emit.gather(x, indices, axis.index)

    if method.mode == "nearest":
        half = emit.floor(at) + 0.5
        tied = emit.where(emit.absolute(at - half) <= _TIE, half, at)
        rounded = {
            "floor": emit.floor(at),
            "ceil": emit.ceil(at),
            "round_prefer_floor": emit.ceil(tied - 0.5),
            "round_prefer_ceil": emit.floor(tied + 0.5),
            "by_scale": emit.where(axis.scale < 1, emit.ceil(at), emit.floor(at)),
        }
        return read(rounded[method.rounding])

    # Against aliasing, the filter widens as the image shrinks.
    squeeze = emit.minimum(axis.scale, 1) if method.antialias else emit.const(1.0)
    reach = emit.ceil((1 if method.mode == "linear" else 2) / squeeze)
    at = emit.unsqueeze(emit.rint(at * method.steps) / method.steps if method.steps else at, [1])
    taps = emit.floor(at) + (emit.real(emit.arange(emit.cast(reach, INT32) * 2)) + (1 - reach))
    distances = emit.absolute(taps - at) * squeeze
    if method.mode == "linear":
        weights = emit.maximum(1 - distances, 0)
    else:
        weights = cubic_weights(distances, method.cubic)
    if method.excludes_outside:
        weights = emit.where((taps < 0) | (taps >= emit.real(axis.extent)), 0, weights)
    if method.antialias or method.excludes_outside:
        weights = weights / emit.reduce("Sum", weights, [1], keep=True)
    terms = read(taps) * emit.along(emit.cast(weights, x.dtype), axis.index, x.ndim + 1)
    return emit.reduce("Sum", terms, [axis.index + 1])


def cubic_weights(distances: Tensor, a: float) -> Tensor:
    """Keys' kernel."""
    d = distances
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return emit.where(d <= 1, near, emit.where(d < 2, far, 0))
