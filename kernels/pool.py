"""Maximum and average pooling. Padding takes part in neither."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

import numpy as np
import pydantic

from opulate.kernels.checks import FusedActivation, require, require_kind, require_rank
from opulate.kernels.fused import apply_activation
from opulate.kernels.sliding import PadMode, Pads, PositivePair, Sliding, without_stale_pads
from opulate.registry import (
    OpParameter,
    Primitive,
    Site,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import Array, DType, Shape

P = TypeVar("P", bound="PoolParameter")


class PoolParameter(OpParameter):
    kernel_size: PositivePair
    strides: PositivePair
    pad: Pads = (0, 0, 0, 0)
    pad_mode: PadMode = "PAD"
    round_mode: Literal["FLOOR", "CEIL"] = "FLOOR"
    global_: bool = False
    """The file's `global`: one window over the whole image, whatever the other fields say."""
    activation_type: FusedActivation = "NO_ACTIVATION"

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_is_ignored(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("global_"):
            return fields | {"kernel_size": (1, 1), "strides": (1, 1), "pad": (0, 0, 0, 0)}
        return without_stale_pads(fields, "pad")

    def to_attrs(self, op: str) -> dict[str, Any]:
        return {name.removesuffix("_"): value for name, value in self}

    def sliding(self, x_shape: Shape) -> Sliding:
        if self.global_:
            return Sliding.over(x_shape, (x_shape[1], x_shape[2]), (1, 1), pads=(0, 0, 0, 0))
        pads = None if self.pad_mode == "SAME" else self.pad
        round_up = self.round_mode == "CEIL"
        return Sliding.over(x_shape, self.kernel_size, self.strides, pads=pads, round_up=round_up)

    def flops(self, site: Site) -> int:
        height, width = self.sliding(site.inputs[0].shape).kernel
        return site.outputs[0].size * height * width

    def keeps_samples_apart(self, site: Site) -> bool:
        return True


class MaxPoolParameter(PoolParameter):
    pass


class AvgPoolParameter(PoolParameter):
    pass


@reg_populate("MaxPoolFusion")
def populate_max_pool(primitive: Primitive) -> MaxPoolParameter:
    return _populate(MaxPoolParameter, primitive)


@reg_populate("AvgPoolFusion")
def populate_avg_pool(primitive: Primitive) -> AvgPoolParameter:
    return _populate(AvgPoolParameter, primitive)


def _populate(cls: type[P], primitive: Primitive) -> P:
    given = {name: primitive.attrs[name.removesuffix("_")] for name in cls.model_fields}
    return cls(**{name: value for name, value in given.items() if value is not None})


@reg_shape(MaxPoolParameter, AvgPoolParameter)
def pool_shape(params: PoolParameter, x: TensorSpec) -> TensorSpec:
    require_rank(x, 4)
    require_kind(x, "fiu" if isinstance(params, MaxPoolParameter) else "f")
    require(min(x.shape[1:3]), f"x has no pixels: its shape is {list(x.shape)}")
    return x.like(params.sliding(x.shape).output_shape(x.shape[0], x.shape[3]))


@reg_kernel(MaxPoolParameter)
def max_pool(params: MaxPoolParameter, x: Array) -> Array:
    sliding = params.sliding(x.shape)
    patches = sliding.patches(sliding.with_border(x, below_all(sliding, x.dtype)))
    return apply_activation(params.activation_type, patches.max(axis=(3, 4)))


@reg_kernel(AvgPoolParameter)
def avg_pool(params: AvgPoolParameter, x: Array) -> Array:
    sliding = params.sliding(x.shape)
    sums = sliding.patches(sliding.with_border(x)).sum(axis=(3, 4), dtype=np.float64)
    return apply_activation(params.activation_type, (sums / divisors(sliding)).astype(x.dtype))


def below_all(sliding: Sliding, dtype: DType) -> Any:
    """The border of a maximum. A window with nothing else in it gives the least finite number."""
    if dtype.kind != "f":
        return np.iinfo(dtype).min
    return -np.inf if all(counts.all() for counts in _pixels_seen(sliding)) else np.finfo(dtype).min


def divisors(sliding: Sliding) -> Array:
    """How many pixels each window averages, as [row, column, 1]. An empty one averages to 0."""
    return np.maximum(np.outer(*_pixels_seen(sliding)), 1)[..., None]


def _pixels_seen(sliding: Sliding) -> list[Array]:
    counts = []
    for axis, before in enumerate((sliding.pads.top, sliding.pads.left)):
        starts = np.arange(sliding.output_size[axis]) * sliding.stride[axis] - before
        ends, size = starts + sliding.kernel[axis], sliding.input_size[axis]
        counts.append(ends.clip(0, size) - starts.clip(0, size))
    return counts
