"""Gradients of convolution, pooling and resizing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.dims import is_same
from opulate.kernels.common.checks import (
    extents,
    require,
    require_kind,
    require_pixels,
    require_rank,
    require_same,
)
from opulate.kernels.common.formulas import Value
from opulate.kernels.operators.pool import divisors
from opulate.kernels.operators.resize import ResizeParameter
from opulate.kernels.windows.sliding import PadMode, Pair, Sliding
from opulate.registry import (
    OpParameter,
    Site,
    TensorSpec,
    reg_kernel,
    reg_lowering,
    reg_populate,
    reg_shape,
)
from opulate.registry.lowering import Graph
from opulate.schema.dtypes import Array, Shape


def _pair(values: tuple[int, ...], name: str) -> Pair:
    """Height and width, which these primitives may state after a batch and a channel of 1."""
    is_valid = len(values) in (2, 4) and min(values) > 0 and set(values[:-2]) <= {1}
    require(is_valid, f"{name} must be [h, w] or [1, 1, h, w], and positive; found {list(values)}")
    return values[-2], values[-1]


def _require_images(**specs: TensorSpec) -> None:
    for name, spec in specs.items():
        require_rank(spec, 4, name)
        require_kind(spec, "f", name)


def _require_result(dy: Shape, expected: Shape) -> None:
    require_same(dy, expected, f"expected a gradient of shape {list(expected)}, found {list(dy)}")


def _channels_last(shape: TensorSpec) -> Shape:
    """The shape operand is in MindSpore's order, whatever the node's format says."""
    stated = extents(shape)
    require(len(stated) == 4, f"the shape must have 4 extents, found {list(stated)}")
    return stated[0], stated[2], stated[3], stated[1]


class _ConvGradParameter(OpParameter):
    kernel_size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    pad_mode: PadMode = "PAD"
    pad_list: tuple[int, ...] = ()
    group: int = 0
    in_channel: int = 0
    out_channel: int = 0
    activation_type: str = "NO_ACTIVATION"

    @property
    def groups(self) -> int:
        return max(self.group, 1)

    def sliding(self, x: Shape, weight: Shape, y: Shape) -> Sliding:
        """The sliding of the convolution from `x` to `y`. All three shapes have to agree."""
        pads: Any = None if self.pad_mode == "SAME" else self.pad_list or (0,) * 4
        require(
            pads is None or (len(pads) == 4 and min(pads) >= 0),
            f"pad_list must be 4 numbers, none negative; found {list(self.pad_list)}",
        )
        require(
            (x[3] == weight[3] * self.groups) & (weight[0] % self.groups == 0),
            f"a weight {list(weight)} with group {self.groups} does not suit {x[3]} channels",
        )
        require(math.prod(weight) > 0, f"the weight is empty: its shape is {list(weight)}")
        stride = _pair(self.stride or (1, 1), "stride")
        dilation = _pair(self.dilation or (1, 1), "dilation")
        sliding = Sliding.over(x, (weight[1], weight[2]), stride, dilation, pads=pads)
        _require_result(y, sliding.output_shape(x[0], weight[0]))
        return sliding


@reg_populate("Conv2DBackpropInputFusion")
class ConvInputGradParameter(_ConvGradParameter):
    def flops(self, site: Site) -> int:
        return 2 * site.inputs[0].size * math.prod(site.inputs[1].shape[1:])


@reg_lowering(ConvInputGradParameter)
def conv_input_grad(
    params: ConvInputGradParameter,
    graph: Graph,
    dy: Value,
    weight: Value,
    shape: Value,
    *,
    site: Site,
) -> Value:
    _require_images(dy=site.inputs[0], weight=site.inputs[1])
    forward = params.sliding(_channels_last(site.inputs[2]), weight.shape, dy.shape)
    pads, extra = [], []
    for axis, before in enumerate((forward.pads.top, forward.pads.left)):
        reach = (forward.output_size[axis] - 1) * forward.stride[axis] + forward.span[axis]
        excess = reach - before - forward.input_size[axis]
        pads += [before, max(excess, 0)]
        extra.append(max(-excess, 0))  # pixels that no window reads
    return graph.add(
        "Conv2dTransposeFusion",
        dy,
        weight,
        stride=forward.stride,
        dilation=forward.dilation,
        group=params.groups,
        pad_mode="PAD",
        pad_list=pads,
        output_paddings=extra,
    )


@reg_populate("Conv2DBackpropFilterFusion", "DeConv2DGradFilter")
class ConvFilterGradParameter(_ConvGradParameter):
    """The result is laid out as the forward node's weight is."""

    op: str

    def roles(self, dy: Any, x: Any) -> tuple[Any, Any]:
        """What the window slides over, and what has a pixel for each of its places."""
        return (dy, x) if self.op == "DeConv2DGradFilter" else (x, dy)

    def flops(self, site: Site) -> int:
        _, places = self.roles(*site.inputs[:2])
        return 2 * math.prod(places.shape[:3]) * site.outputs[0].size


@reg_shape(ConvFilterGradParameter)
def conv_filter_grad_shape(
    params: ConvFilterGradParameter, dy: TensorSpec, x: TensorSpec, shape: TensorSpec | None = None
) -> TensorSpec:
    _require_images(dy=dy, x=x)
    image, places = params.roles(dy, x)
    if shape is None:
        kernel = _pair(params.kernel_size, "kernel_size")
        weight: Shape = places.shape[3], *kernel, image.shape[3] // params.groups
    else:
        weight = _channels_last(shape)
    params.sliding(image.shape, weight, places.shape)
    return x.like(weight)


@reg_kernel(ConvFilterGradParameter)
def conv_filter_grad(
    params: ConvFilterGradParameter, dy: Array, x: Array, shape: Array | None = None, *, site: Site
) -> Array:
    image, places = params.roles(dy, x)
    dw, groups = np.zeros(site.outputs[0].shape, x.dtype), params.groups
    by_group = places.reshape(-1, groups, len(dw) // groups).transpose(1, 2, 0)
    for (row, column), pixels in params.sliding(image.shape, dw.shape, places.shape).taps(image):
        grouped = pixels.reshape(-1, groups, dw.shape[3]).swapaxes(0, 1)
        dw[:, row, column] = (by_group @ grouped).reshape(len(dw), -1)
    return dw


@reg_populate("AvgPoolGrad", "MaxPoolGrad")
class PoolGradParameter(OpParameter):
    """A window's first maximum takes all its gradient. Padding has no share in an average."""

    op: str
    kernel_size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pad_mode: PadMode = "PAD"

    def sliding(self, x: Shape, dy: Shape) -> Sliding:
        window = _pair(self.kernel_size, "kernel_size"), _pair(self.strides, "strides")
        pads = None if self.pad_mode == "SAME" else (0, 0, 0, 0)
        sliding = Sliding.over(x, *window, pads=pads, least=1)
        if not is_same(sliding.output_size, dy[1:3]):  # the primitive has no round_mode
            sliding = Sliding.over(x, *window, pads=pads, least=1, round_up=True)
        _require_result(dy, sliding.output_shape(x[0], x[3]))
        return sliding


@reg_shape(PoolGradParameter)
def pool_grad_shape(
    params: PoolGradParameter, x: TensorSpec, y: TensorSpec, dy: TensorSpec
) -> TensorSpec:
    _require_images(x=x, dy=dy)
    require_pixels(x)
    params.sliding(x.shape, dy.shape)
    return x.like()


@reg_kernel(PoolGradParameter)
def pool_grad(params: PoolGradParameter, x: Array, y: Array, dy: Array) -> Array:
    sliding = params.sliding(x.shape, dy.shape)
    dx = np.zeros(sliding.bordered_shape(len(x), x.shape[3]), x.dtype)
    if params.op == "MaxPoolGrad":
        windows = sliding.patches(sliding.with_border(x, -np.inf))
        chosen = windows.reshape(*dy.shape[:3], math.prod(sliding.kernel), x.shape[3]).argmax(3)
        shares = (np.where(chosen == tap, dy, 0) for tap in range(math.prod(sliding.kernel)))
    else:
        share = dy / divisors(sliding).astype(dy.dtype)
        shares = (share for _ in np.ndindex(sliding.kernel))
    (height, width), (down, across) = sliding.output_size, sliding.stride
    for (row, column), part in zip(np.ndindex(sliding.kernel), shares, strict=True):
        dx[:, row::down, column::across][:, :height, :width] += part
    return sliding.inside(dx)


@reg_populate("ResizeGrad")
class ResizeGradParameter(OpParameter):
    method: str = "LINEAR"
    align_corners: bool = False

    @property
    def forward(self) -> ResizeParameter:
        mode = "ALIGN_CORNERS" if self.align_corners else "ASYMMETRIC"
        return ResizeParameter.model_validate(
            {"method": self.method, "coordinate_transform_mode": mode}
        )


@reg_shape(ResizeGradParameter)
def resize_grad_shape(
    params: ResizeGradParameter, dy: TensorSpec, x_or_size: TensorSpec
) -> TensorSpec:
    _require_images(dy=dy)
    require(params.method in ("LINEAR", "NEAREST"), f"there is no gradient of {params.method}")
    size = x_or_size.shape[1:3] if x_or_size.ndim == 4 else extents(x_or_size, "the size")
    require(len(size) == 2, f"the size must be [h, w], found {list(size)}")
    dx = dy.like((dy.shape[0], *size, dy.shape[3]))
    require_pixels(dy)
    require_pixels(dx)
    return dx


@reg_kernel(ResizeGradParameter)
def resize_grad(params: ResizeGradParameter, dy: Array, x_or_size: Array, *, site: Site) -> Array:
    for axis in 1, 2:
        extent, lines = site.outputs[0].shape[axis], np.moveaxis(dy, axis, 0)
        sums = np.zeros((extent, *lines.shape[1:]), dy.dtype)
        for indices, weights in zip(*params.forward.taps(extent, len(lines)), strict=True):
            np.add.at(sums, indices, lines * weights[:, None, None, None])
        dy = np.moveaxis(sums, 0, axis)
    return dy
