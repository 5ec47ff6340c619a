"""Between reals and quantised integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from opulate.kernels.checks import checked_axis, require, require_kind
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.specs import DYNAMIC_INT8
from opulate.schema.dtypes import FLOAT32, INT8, UINT8, Array, Shape, computed_as, dtype_of

_FLAT_RANGE = 0.01
"""What the device takes for the range of data that has none."""
_FARTHEST_ZERO_POINT = 32_000


@reg_populate("QuantDTypeCast")
class QuantDTypeCastParameter(OpParameter):
    """The scales are the tensors'. So is the source type, whatever `src_t` says."""

    reads_quantized = True

    src_t: int = 0
    dst_t: Literal[32, 37, 41, 42, 43]
    """int8, uint8, or a float."""
    axis: int = 0

    def channel_axis(self, position: int, shape: Shape, constants: Sequence[Any]) -> int:
        return checked_axis(self.axis, len(shape))

    def keeps_samples_apart(self, site: Site) -> bool:
        return True


@reg_shape(QuantDTypeCastParameter)
def quant_cast_shape(params: QuantDTypeCastParameter, x: TensorSpec, *, site: Site) -> TensorSpec:
    target = computed_as(dtype_of(params.dst_t))
    if x.dtype != DYNAMIC_INT8:
        require_kind(x, "fiu")
    if {x.dtype, target} != {INT8, UINT8}:
        require(x.dtype.kind in "fV" or x.quant, f"its {x.dtype} input has no quantisation scale")
        require(
            target.kind == "f" or all(y.quant and y.dtype == target for y in site.outputs),
            f"dst_t is {target}, but its output is no {target} tensor with a quantisation scale",
        )
    return x.like(dtype=target)


@reg_kernel(QuantDTypeCastParameter)
def quant_cast(params: QuantDTypeCastParameter, x: Array, *, site: Site) -> Array:
    y = site.outputs[0]
    if {x.dtype, y.dtype} == {INT8, UINT8}:
        return np.asarray(x.view(UINT8) ^ np.uint8(128)).view(y.dtype)
    real = real_values(x, site.inputs[0])
    return y.quant.quantize(real, y.dtype) if y.quant else real.astype(y.dtype, copy=False)


def real_values(x: Array, spec: TensorSpec) -> Array:
    """The reals that `x` stands for."""
    if x.dtype == DYNAMIC_INT8:
        return np.asarray((x["q"].astype(FLOAT32) - x["zero_point"]) * x["scale"])
    return spec.quant.dequantize(x) if spec.quant else x


@reg_populate("DynamicQuant")
class DynamicQuantParameter(OpParameter):
    """Quantises to the range of the data: all of it, or each channel's."""

    symmetric: bool = False
    dst_type: Literal[32] = 32
    activation_channel: bool = False
    prefer_axis: int = 0
    prefer_axes: tuple[int, ...] = ()

    def shared_axes(self, rank: int) -> tuple[int, ...]:
        """The axes along which elements share a scale."""
        named = (self.prefer_axes or (self.prefer_axis,)) if self.activation_channel else ()
        apart = {checked_axis(axis, rank, "prefer_axis") for axis in named}
        return tuple(axis for axis in range(rank) if axis not in apart)


@reg_shape(DynamicQuantParameter)
def dynamic_quant_shape(params: DynamicQuantParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    params.shared_axes(x.ndim)
    return x.like(dtype=DYNAMIC_INT8)


@reg_kernel(DynamicQuantParameter)
def dynamic_quant(params: DynamicQuantParameter, x: Array, *, out: Array | None) -> Array:
    y = np.empty(x.shape, DYNAMIC_INT8) if out is None else out
    if not x.size:
        return y
    axes = params.shared_axes(x.ndim)
    low, high = x.min(axes, keepdims=True), x.max(axes, keepdims=True)
    peak = np.maximum(-low, high).astype(np.float64)
    if params.symmetric:
        scale = np.where(peak == 0, _FLAT_RANGE, peak) / 127
        zero_point = np.zeros_like(scale)
    else:
        scale = np.where(high == low, _FLAT_RANGE, high - low).astype(np.float64) / 255
        scale = np.maximum(scale, peak / _FARTHEST_ZERO_POINT)
        zero_point = np.nan_to_num(round_away(-128 - low / scale))
    steps = x / scale.astype(x.dtype) + zero_point.astype(x.dtype)
    y["q"] = round_away(steps).clip(-128, 127)
    y["zero_point"], y["scale"] = zero_point, scale
    return y


def round_away(x: Array) -> Array:
    """To the nearest whole number, and halves away from zero."""
    return np.asarray(np.trunc(x + np.copysign(x.dtype.type(0.5), x)))


@reg_populate("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
class FakeQuantParameter(OpParameter):
    """As in TensorFlow: the range moves so that zero falls on a step. Channels are last."""

    num_bits: Annotated[int, pydantic.Field(ge=2, le=16)] = 8
    narrow_range: bool = False

    @pydantic.field_validator("num_bits", mode="before")
    @classmethod
    def _absent_is_eight(cls, bits: Any) -> Any:
        return bits or 8

    def keeps_samples_apart(self, site: Site) -> bool:
        return site.inputs[0].ndim > 1 and all(s.value is not None for s in site.inputs[1:])


@reg_shape(FakeQuantParameter)
def fake_quant_shape(
    params: FakeQuantParameter, x: TensorSpec, low: TensorSpec, high: TensorSpec
) -> TensorSpec:
    require_kind(x, "f")
    for name, bound in ("min", low), ("max", high):
        require_kind(bound, "f", name)
        require(
            bound.size in (1, *x.shape[-1:]),
            f"{name} must be one number, or one for each channel of {list(x.shape)}, "
            f"found shape {list(bound.shape)}",
        )
    return x.like()


@reg_kernel(FakeQuantParameter)
def fake_quant(params: FakeQuantParameter, x: Array, low: Array, high: Array) -> Array:
    low, high = (bound.astype(x.dtype).ravel() for bound in (low, high))
    require((low <= high).all(), "min must not be above max")
    first, last = int(params.narrow_range), 2**params.num_bits - 1
    scale = np.where(low == high, 1, (high - low) / (last - first))
    zero_point = round_away(first - low / scale).clip(first, last)
    least, most = (first - zero_point) * scale, (last - zero_point) * scale
    steps = np.floor((x.clip(least, most) - least) / scale + 0.5)
    y: Array = np.where(low == high, low, steps * scale + least)
    return y.reshape(x.shape)
