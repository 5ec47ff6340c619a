"""Convolutions with constant weights, in float or quantised, straight and transposed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.checks import FusedActivation
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.integer import Factor, Rescale, packed_factor
from opulate.kernels.operators.conv import FILTER_AXES, Conv2DParameter, FilterParameter
from opulate.kernels.operators.deconv import Conv2dTransposeParameter, as_filters
from opulate.kernels.prepared.filters import DepthwisePass, Finish, MatrixPass, Pass
from opulate.kernels.prepared.tiles import carve, in_order
from opulate.kernels.prepared.winograd import WinogradPass, winograd_pays
from opulate.kernels.windows.border import IMAGE_AXES, fill_inner_border
from opulate.kernels.windows.sliding import Sliding
from opulate.registry import Border, Buffers, Decline, Site, Step, reg_prepare
from opulate.registry.site import Call
from opulate.schema.dtypes import FLOAT32, Array, Shape

_ALL = slice(None)
_MULTIPLIER_FOR_BLAS = 8


class Phase(NamedTuple):
    """A convolution that gives some rows and columns of the result, from some of the taps."""

    sliding: Sliding
    taps: tuple[slice, slice] = _ALL, _ALL
    place: tuple[slice, slice] = _ALL, _ALL


@reg_prepare(Conv2DParameter)
def prepare_conv2d(params: Conv2DParameter, site: Site) -> Step:
    sliding = params.sliding(site.inputs[0].shape, site.inputs[1].shape)
    return _Convolution(params, site, [Phase(sliding)], np.asarray).step()


@reg_prepare(Conv2dTransposeParameter)
def prepare_conv2d_transpose(params: Conv2dTransposeParameter, site: Site) -> Step:
    forward = params.sliding(site.inputs[0].shape, site.inputs[1].shape)
    return _Convolution(params, site, phases_of(forward), partial(as_filters, params.group)).step()


def phases_of(forward: Sliding) -> list[Phase]:
    """The transpose of `forward`, with no zeros to multiply.

    Outputs that are a stride apart meet the same taps, so they are a small convolution's.
    """
    return [
        Phase(
            Sliding(
                input_size=forward.output_size,
                output_size=(rows.outputs, columns.outputs),
                kernel=(rows.kernel, columns.kernel),
                stride=(1, 1),
                dilation=(rows.dilation, columns.dilation),
                pads=Border(top=rows.pad, left=columns.pad),
            ),
            taps=(rows.taps, columns.taps),
            place=(rows.place, columns.place),
        )
        for rows, columns in itertools.product(_lines(forward, 0), _lines(forward, 1))
    ]


class _Line(NamedTuple):
    """A phase along one axis."""

    outputs: int
    kernel: int
    dilation: int
    pad: int
    taps: slice
    place: slice


def _lines(forward: Sliding, axis: int) -> Iterator[_Line]:
    size, kernel = forward.input_size[axis], forward.kernel[axis]
    stride, dilation = forward.stride[axis], forward.dilation[axis]
    cut, common = (forward.pads.top, forward.pads.left)[axis], math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        met = [k for k in range(kernel) if (k * dilation - first - cut) % stride == 0]
        if not met:
            raise Decline("no tap reaches some of the outputs")
        pad = (met[-1] * dilation - first - cut) // stride
        taps, place = slice(met[-1], None, -stride // common), slice(first, None, stride)
        yield _Line(
            ceil_divide(size - first, stride), len(met), dilation // common, pad, taps, place
        )


class _Convolution:
    """The step of a node whose weight is in a convolution's layout after `arrange`."""

    def __init__(
        self,
        params: FilterParameter,
        site: Site,
        phases: Sequence[Phase],
        arrange: Callable[[Array], Array],
    ) -> None:
        x, y = site.inputs[0], site.outputs[0]
        if any(spec.value is None for spec in site.inputs[1:]) or not y.size:
            raise Decline("there is nothing to pack")
        if site.is_quantized and not x.quant:
            raise Decline("only its weight is quantised")
        self.site, self.x, self.phases, self.arrange = site, x, phases, arrange
        self.key = "filters", site.op, params.group
        self.factor = packed_factor(site, 1, self.key, FILTER_AXES, arrange) if x.quant else None
        self.finish = _finish(params.activation_type, site, self.factor)

        multiplier = y.shape[3] // params.group
        self.is_depthwise = params.group == x.shape[3] and multiplier < _MULTIPLIER_FOR_BLAS
        self.copies = multiplier if self.is_depthwise else 1
        self.passes = [self._pass(phase, params.group) for phase in phases]
        self.border = reduce(Border.union, (sweep.border for sweep in self.passes))
        self.dtype = self.passes[0].filters.dtype

    def _pass(self, phase: Phase, group: int) -> Pass:
        x, weight, (rows, columns) = self.x, self.site.inputs[1], phase.taps
        kind: type[Pass] = DepthwisePass if self.is_depthwise else MatrixPass
        channels = x.shape[3], self.site.outputs[0].shape[3]
        if x.dtype == FLOAT32 and group == 1 and winograd_pays(phase.sliding, *channels):
            kind = WinogradPass

        def pack() -> Array:
            if self.factor:
                return kind.packed(self.factor.steps[:, rows, columns])
            filters = self.arrange(weight.value).astype(x.dtype, copy=False)
            return kind.packed(filters[:, rows, columns])

        key = self.key, kind.__name__, repr(phase.taps), x.dtype, x.quant, weight.quant
        return kind(phase.sliding, self.site.packed(weight.value, key, pack), x.shape[0], group)

    @property
    def _staged_shape(self) -> Shape:
        """The shape of a copy that widens quantised pixels, and repeats a channel per filter."""
        if not self.x.quant and self.copies == 1:
            return (0,)
        (batch, height, width, channels), (top, right, bottom, left) = self.x.shape, self.border
        return batch, top + height + bottom, left + width + right, channels, self.copies

    def step(self) -> Step:
        staged_bytes = math.prod(self._staged_shape) * self.dtype.itemsize
        return Step(
            lambda buffers: in_order(self._calls(buffers)),
            inputs=[self.x],
            borders={0: self.border},
            scratch_bytes=staged_bytes + max(sweep.scratch_bytes for sweep in self.passes),
        )

    def _calls(self, buffers: Buffers) -> Iterator[Call]:
        source, out, border = buffers.inputs[0], buffers.outputs[0], self.border
        zero = int(self.x.quant.zero_point[0]) if self.x.quant else 0
        if any(border):
            yield partial(fill_inner_border, source, border, zero, axes=IMAGE_AXES)
        staged, scratch = carve(buffers.scratch, self._staged_shape, self.dtype)
        if staged.size:
            yield partial(np.subtract, source[..., None], self.dtype.type(zero), staged)
            source = staged.reshape(*source.shape[:3], -1)
        for sweep, (sliding, _, (rows, columns)) in zip(self.passes, self.phases, strict=True):
            reached = source[:, border.top - sliding.pads.top :, border.left - sliding.pads.left :]
            yield from sweep.calls(reached, out[:, rows, columns], scratch, self.finish)


def _finish(activation: FusedActivation, site: Site, filters: Factor | None) -> Finish:
    x, _, *rest = site.inputs
    bias = rest[0].value if rest else None
    if filters and x.quant:
        scale = x.quant.scale[0] * filters.scale.ravel()
        rescale = Rescale.at(site, scale, bias, activation, is_whole=filters.is_whole)
        return lambda sums, place: iter([partial(rescale, sums, place)])
    low, high = map(x.dtype.type, activation_bounds(activation))
    is_clamped = activation != "NO_ACTIVATION"

    @cache
    def bias_row(columns: int) -> Array:
        """numpy adds a whole row twice as fast as it adds pixel by pixel."""
        return np.tile(np.asarray(bias, x.dtype).ravel(), (columns, 1))

    def finish(sums: Array, place: Array) -> Iterator[Call]:
        if bias is not None:
            yield partial(np.add, sums, bias_row(sums.shape[2]), sums if is_clamped else place)
        if is_clamped:
            yield partial(sums.clip, low, high, place)
        elif bias is None and sums is not place:
            yield partial(np.copyto, place, sums)

    return finish
