"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.resize import Interpolation, ResizedAxis, resized
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@reg_onnx_import("Upsample")
def upsample(
    node: OnnxNode,
    x: Tensor,
    factors: Tensor | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    one_of("mode", mode, "nearest", "linear")
    factors = factors or emit.const(scales, FLOAT32)
    x = emit.with_rank(x, emit.fixed_extent(factors, 0))
    # Before opset 11, shrinking rounds the other way.
    method = Interpolation(mode, "asymmetric", "by_scale")
    return resized(x, _axes(x, range(x.ndim), None, factors, None, "stretch"), method)


@reg_onnx_import("Resize")
def resize(
    node: OnnxNode,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, roi, mode=mode)
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("nearest_mode", nearest_mode, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMS)
    one_of("the policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller")
    roi, scales, sizes = (
        v if v and emit.known_size(v) != 0 else None for v in (roi, scales, sizes)
    )
    given = sizes or scales
    if given is None:
        raise ConversionError("it needs scales or sizes")
    if not axes and (rank := emit.known_size(given)):
        x = emit.with_rank(x, rank)
    method = Interpolation(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    roi = roi if method.transform == "tf_crop_and_resize" else None
    chosen = [emit.axis_of(x, axis) for axis in axes] or range(x.ndim)
    return resized(x, _axes(x, chosen, roi, scales, sizes, keep_aspect_ratio_policy), method)


def _axes(
    x: Tensor,
    indices: Sequence[int],
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: str,
) -> list[ResizedAxis]:
    count = len(indices)
    extents = [emit.dim(x, index) for index in indices]
    reals = list(map(emit.real, extents))
    bounds = emit.scalars(
        emit.cast(roi, FLOAT32) if roi else emit.const([0.0] * count + [1.0] * count)
    )
    if sizes:
        targets = emit.scalars(emit.reshape(sizes, [count]))
        factors = [emit.real(size) / extent for size, extent in zip(targets, reals, strict=True)]
        exact = [policy == "stretch"] * count
        if policy != "stretch":
            stacked = emit.stack(factors, 0)
            factors = [
                emit.reduce("Min" if policy == "not_larger" else "Max", stacked, [0])
            ] * count
            targets = [emit.cast(factors[0] * extent + 0.5, INT32) for extent in reals]
    else:
        assert scales
        factors = emit.scalars(emit.reshape(scales, [count]))
        products = [extent * factor for extent, factor in zip(reals, factors, strict=True)]
        targets = [emit.cast(product, INT32) for product in products]
        exact = [
            any(emit.is_all(v % 1, 0) for v in pair) for pair in zip(factors, products, strict=True)
        ]
    crops = zip(bounds[:count], bounds[count:], strict=True)
    by_scale = [not sizes] * count
    return list(map(ResizedAxis, indices, extents, targets, factors, exact, crops, by_scale))
