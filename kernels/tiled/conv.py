"""Convolutions with constant weights, in float or quantised, straight and transposed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from opulate.kernels.border import IMAGE_AXES, fill_inner_border
from opulate.kernels.checks import FusedActivation
from opulate.kernels.conv import FILTER_AXES, Conv2DParameter, FilterParameter
from opulate.kernels.deconv import Conv2dTransposeParameter, as_filters
from opulate.kernels.fused import activation_bounds
from opulate.kernels.integer import Factor, Rescale, packed_factor
from opulate.kernels.sliding import Sliding
from opulate.kernels.tiled.filters import DepthwisePass, Finish, MatrixPass, Pass
from opulate.kernels.tiled.tiles import carve, in_order
from opulate.registry import Border, Buffers, Decline, Site, Step, reg_prepare
from opulate.registry.site import Call
from opulate.schema.dtypes import Array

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
    return _step(params, site, [Phase(sliding)], np.asarray)


@reg_prepare(Conv2dTransposeParameter)
def prepare_conv2d_transpose(params: Conv2dTransposeParameter, site: Site) -> Step:
    forward = params.sliding(site.inputs[0].shape, site.inputs[1].shape)
    return _step(params, site, phases_of(forward), partial(as_filters, params.group))


def phases_of(forward: Sliding) -> list[Phase]:
    """The transpose of `forward`, with no zeros to multiply.

    Outputs that are a stride apart meet the same taps, so they are a small convolution's.
    """
    phases = []
    for rows, columns in itertools.product(_lines(forward, 0), _lines(forward, 1)):
        counts, kernel, dilation, pads, taps, place = zip(rows, columns, strict=True)
        border = Border(top=pads[0], left=pads[1])
        sliding = Sliding(forward.output_size, counts, kernel, (1, 1), dilation, border)
        phases.append(Phase(sliding, taps, place))
    return phases


def _lines(forward: Sliding, axis: int) -> Iterator[tuple[int, int, int, int, slice, slice]]:
    """Along one axis, each phase's outputs, kernel, dilation, pad, taps and place."""
    size, kernel = forward.input_size[axis], forward.kernel[axis]
    stride, dilation = forward.stride[axis], forward.dilation[axis]
    cut, common = (forward.pads.top, forward.pads.left)[axis], math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        met = [k for k in range(kernel) if (k * dilation - first - cut) % stride == 0]
        if not met:
            raise Decline("no tap reaches some of the outputs")
        pad = (met[-1] * dilation - first - cut) // stride
        taps, place = slice(met[-1], None, -stride // common), slice(first, None, stride)
        yield len(range(size)[place]), len(met), dilation // common, pad, taps, place


def _step(
    params: FilterParameter, site: Site, phases: Sequence[Phase], arrange: Callable[[Array], Array]
) -> Step:
    (x, weight, *bias), y = site.inputs, site.outputs[0]
    if any(spec.value is None for spec in (weight, *bias)) or not y.size:
        raise Decline("there is nothing to pack")
    if site.is_quantized and not x.quant:
        raise Decline("only its weight is quantised")
    key = "filters", site.op, params.group
    factor = packed_factor(site, 1, key, FILTER_AXES, arrange) if x.quant else None

    def pack(rows: slice, columns: slice) -> Array:
        filters = factor.steps if factor else arrange(weight.value).astype(x.dtype, copy=False)
        return np.ascontiguousarray(filters[:, rows, columns])

    copies = y.shape[3] // params.group
    is_depthwise = params.group == x.shape[3] and copies < _MULTIPLIER_FOR_BLAS
    kind, copies = (DepthwisePass, copies) if is_depthwise else (MatrixPass, 1)
    passes: list[Pass] = []
    for sliding, taps, _ in phases:
        variant = key, repr(taps), x.dtype, x.quant, weight.quant
        filters = site.packed(weight.value, variant, partial(pack, *taps))
        passes.append(kind(sliding, filters, x.shape[0], params.group))

    border = reduce(Border.union, (phase.sliding.border for phase in phases))
    zero, dtype = int(x.quant.zero_point[0]) if x.quant else 0, passes[0].filters.dtype
    height, width = border.top + x.shape[1] + border.bottom, border.left + x.shape[2] + border.right
    # Quantised pixels are widened first, and each channel is repeated for each of its filters.
    staged_shape = (
        (x.shape[0], height, width, x.shape[3], copies) if x.quant or copies > 1 else (0,)
    )
    finish = _finish(params.activation_type, site, factor)

    def calls(buffers: Buffers) -> Iterator[Call]:
        source = buffers.inputs[0]
        if any(border):
            yield partial(fill_inner_border, source, border, zero, axes=IMAGE_AXES)
        staged, scratch = carve(buffers.scratch, staged_shape, dtype)
        if staged.size:
            yield partial(np.subtract, source[..., None], dtype.type(zero), staged)
            source = staged.reshape(*source.shape[:3], -1)
        for sweep, (sliding, _, (rows, columns)) in zip(passes, phases, strict=True):
            reached = source[:, border.top - sliding.pads.top :, border.left - sliding.pads.left :]
            yield from sweep.calls(reached, buffers.outputs[0][:, rows, columns], scratch, finish)

    scratch_bytes = math.prod(staged_shape) * dtype.itemsize + max(p.scratch_bytes for p in passes)
    return Step(
        lambda buffers: in_order(calls(buffers)),
        inputs=[x],
        borders={0: border},
        scratch_bytes=scratch_bytes,
    )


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
        return np.tile(bias.ravel().astype(x.dtype), (columns, 1))

    def finish(sums: Array, place: Array) -> Iterator[Call]:
        if bias is not None:
            yield partial(np.add, sums, bias_row(sums.shape[2]), sums if is_clamped else place)
        if is_clamped:
            yield partial(sums.clip, low, high, place)
        elif bias is None and sums is not place:
            yield partial(np.copyto, place, sums)

    return finish
