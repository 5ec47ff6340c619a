"""Conv2dTransposeFusion: transposed convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np

from opulate.base.dims import minimum
from opulate.kernels.common.checks import NonNegative, require, require_pixels
from opulate.kernels.common.fused import finish, require_bias
from opulate.kernels.common.integer import factored
from opulate.kernels.operators.conv import FILTER_AXES, FilterParameter, correlate, filter_exactly
from opulate.kernels.windows.dilate import dilate
from opulate.kernels.windows.sliding import Sliding, counted, span_of
from opulate.registry import Border, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, Shape


@reg_populate("Conv2dTransposeFusion")
class Conv2dTransposeParameter(FilterParameter):
    """The weight is [in, height, width, out / group]."""

    weight_input = 1

    output_paddings: Annotated[tuple[NonNegative, NonNegative], counted(2, if_empty=(0, 0))] = 0, 0

    def sliding(self, x_shape: Shape, weight_shape: Shape) -> Sliding:
        """The convolution that this transposes: its `input_size` is the size of our result."""
        size, kernel = (x_shape[1], x_shape[2]), (weight_shape[1], weight_shape[2])
        sides, extents = [], []
        for axis, span in enumerate(span_of(kernel, self.dilation)):
            whole = (size[axis] - 1) * self.stride[axis] + span
            before, after = self.pad_list[2 * axis : 2 * axis + 2]
            if self.pad_mode == "VALID":  # unlike a convolution's, this one ignores the pads
                before = after = 0
            elif self.pad_mode == "SAME":
                excess = whole - size[axis] * self.stride[axis]
                before = max(excess, 0) // 2
                after = excess - before
            extents.append(whole - before - after + self.output_paddings[axis])
            sides.append((before, max(after, 0)))
        require(
            minimum(*extents) > 0,
            f"pad_list {list(self.pad_list)} leaves nothing of the result for {list(x_shape)}",
        )
        (top, bottom), (left, right) = sides
        pads = Border(top, right, bottom, left)
        return Sliding((extents[0], extents[1]), size, kernel, self.stride, self.dilation, pads)

    def channel_axis(self, position: int, shape: Shape, constants: Sequence[Any]) -> int:
        is_depthwise = self.group == shape[0] and shape[-1] == 1
        return 0 if is_depthwise else -1

    def flops(self, site: Site) -> int:
        return 2 * site.inputs[0].size * math.prod(site.inputs[1].shape[1:])

    def fuses_activation(self) -> bool:
        return True


@reg_shape(Conv2dTransposeParameter)
def conv2d_transpose_shape(
    params: Conv2dTransposeParameter,
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None = None,
) -> TensorSpec:
    params.check_operands(x, weight)
    require(
        x.shape[3] == weight.shape[0],
        f"x has {x.shape[3]} channels, but the weight {list(weight.shape)} takes {weight.shape[0]}",
    )
    require_pixels(x)
    filters = weight.shape[3] * params.group
    require_bias(bias, filters)
    return x.like((x.shape[0], *params.sliding(x.shape, weight.shape).input_size, filters))


@reg_kernel(Conv2dTransposeParameter)
def conv2d_transpose(
    params: Conv2dTransposeParameter, x: Array, weight: Array, bias: Array | None = None
) -> Array:
    y = spread(params, x, as_filters(params.group, weight))
    return finish(y, bias, params.activation_type)


@reg_kernel(Conv2dTransposeParameter, quantized=True)
def quantized_conv2d_transpose(
    params: Conv2dTransposeParameter,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    site: Site,
) -> Array:
    filters = factored(weight, site.inputs[1], FILTER_AXES, partial(as_filters, params.group))
    return filter_exactly(params, site, partial(spread, params), x, filters, bias)


def spread(params: Conv2dTransposeParameter, x: Array, filters: Array) -> Array:
    """The bare sums: the flipped filters, slid over `x` with zeros between its pixels."""
    forward = params.sliding(x.shape, filters.shape)
    sparse = dilate(x, (1, *params.stride, 1))
    top, left = forward.span[0] - 1 - forward.pads.top, forward.span[1] - 1 - forward.pads.left
    sparse = sparse[:, max(-top, 0) :, max(-left, 0) :]
    pads = Border(top=max(top, 0), left=max(left, 0))
    size = sparse.shape[1], sparse.shape[2]
    backward = Sliding(size, forward.input_size, forward.kernel, (1, 1), params.dilation, pads)
    return correlate(backward, sparse, filters[:, ::-1, ::-1])


def as_filters(group: int, weight: Array) -> Array:
    """The weight in a convolution's layout, [out, height, width, in / group]."""
    channels, height, width, each = weight.shape
    grouped = weight.reshape(group, channels // group, height, width, each)
    return np.swapaxes(grouped, 1, 4).reshape(group * each, height, width, channels // group)
