"""The gradients of a convolution's filters, and of max pooling."""

from __future__ import annotations

import math
from functools import partial

from opulate.kernels.common.aligned import aligned_size
from opulate.kernels.common.views import laid_over
from opulate.kernels.jit import gemm, stencil
from opulate.kernels.jit.backward import tap_sum_launch, unpool_launch
from opulate.kernels.jit.binding import Binding, Phases, plain_step, reshaped
from opulate.kernels.jit.fill import fill_border_launches
from opulate.kernels.jit.finish import plain_finish
from opulate.kernels.jit.mapping import copy_launch, map_launch, merged_axes
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import compiled, require_addressable
from opulate.kernels.jit.rowwise import along_lanes, row_launch
from opulate.kernels.jit.steps.computed import as_panels, require_fixed_floats
from opulate.kernels.jit.steps.filters import checked_border, from_corner
from opulate.kernels.operators.image_gradients import ConvFilterGradParameter, PoolGradParameter
from opulate.registry import Decline, Site, Step
from opulate.schema.dtypes import FLOAT32, Array

_SLAB_BYTES = 1 << 18
"""The panel of dy that one product reads again for each tile, which has to stay in cache."""
_MOST_TAPS = 25


@compiled(ConvFilterGradParameter)
def prepare_conv_filter_grad(params: ConvFilterGradParameter, site: Site) -> Step:
    """A product whose rows are a filter's elements, and whose depth is some samples' pixels."""
    (x, dy), (dw,), group = params.roles(*site.inputs[:2]), site.outputs, params.groups
    require_fixed_floats(x, dy)
    sliding = params.sliding(x.shape, dw.shape, dy.shape)
    border = checked_border(x, sliding)
    (batch, height, width, _), (count, *kernel, depth) = dy.shape, dw.shape
    count //= group
    is_depthwise = group > 1 and depth == count == 1 and kernel[1] <= stencil.WIDEST
    columns = gemm.padded_columns(count, FLOAT_PRODUCT)
    most = 1 if is_depthwise else max(1, _SLAB_BYTES // (4 * height * width * min(columns, 48)))
    samples = max(n for n in range(1, min(most, batch) + 1) if batch % n == 0)
    slabs = batch // samples
    sums_shape = (slabs, *kernel, group) if is_depthwise else (slabs, group, *kernel, depth, count)
    sums_bytes = aligned_size(4 * math.prod(sums_shape))
    scratch_bytes = sums_bytes + 4 * batch * height * width * group * columns * (not is_depthwise)
    require_addressable(scratch_bytes)

    def products(binding: Binding, patches: Array, sums: Array) -> Phases:
        by_group = reshaped((slabs, samples, height, width, group, count))
        right = binding.read(binding.inputs[1], by_group).transpose(0, 4, 1, 2, 3, 5)
        room = partial(laid_over, binding.scratch, dtype=FLOAT32, start=sums_bytes)
        matrices, copies = as_panels(right, 2, room)
        yield copies
        split = patches.reshape(slabs, samples, height, width, *kernel, group, depth, copy=False)
        left = gemm.Left.of(split.transpose(0, 6, 4, 5, 7, 1, 2, 3), tap_axes=2)
        yield [gemm.gemm_launch(left, matrices, *plain_finish(sums[..., None, :]))]

    def phases(binding: Binding) -> Phases:
        sums = laid_over(binding.scratch, sums_shape, FLOAT32)
        patches = sliding.patches(from_corner(binding.inputs[0], border, sliding))
        yield fill_border_launches(binding.inputs[0], border, 0)
        if is_depthwise:
            yield [tap_sum_launch(patches, _adjacent(binding, 1), *plain_finish(sums))]
        else:
            yield from products(binding, patches, sums)
        if slabs > 1:
            lines = sums.reshape(1, slabs, -1)
            yield [row_launch("sum", lines, *plain_finish(along_lanes(lines[:, :1])))]
        filters = sums[0].transpose(2, 0, 1) if is_depthwise else sums[0].transpose(0, 4, 1, 2, 3)
        yield [copy_launch(filters, binding.write(binding.outputs[0], reshaped(filters.shape)))]

    return plain_step([x, dy], phases, scratch_bytes, border)


@compiled(PoolGradParameter)
def prepare_pool_grad(params: PoolGradParameter, site: Site) -> Step:
    x, _, dy = site.inputs
    require_fixed_floats(x, dy)
    sliding = params.sliding(x.shape, dy.shape)
    if params.op != "MaxPoolGrad" or math.prod(sliding.kernel) > _MOST_TAPS:
        raise Decline("it averages, or its window is very large")
    border = checked_border(x, sliding)
    shape = sliding.bordered_shape(x.shape[0], x.shape[3])
    overlaps = any(k > step for k, step in zip(sliding.kernel, sliding.stride, strict=True))

    def phases(binding: Binding) -> Phases:
        dx = binding.outputs[0]
        is_direct = not any(border) and dx.strides[3] == dx.itemsize
        sums = dx if is_direct else laid_over(binding.scratch, shape, FLOAT32)
        (flat,) = merged_axes([sums])
        yield [map_launch(flat.shape, *plain_finish(flat))]  # zeros
        yield fill_border_launches(binding.inputs[0], border, -math.inf)
        windows, targets = (sliding.patches(images) for images in (binding.inputs[0], sums))
        yield [unpool_launch(windows, _adjacent(binding, 1), targets, overlaps=overlaps)]
        yield [] if is_direct else [copy_launch(sliding.inside(sums), dx)]

    return plain_step([x, dy], phases, 4 * math.prod(shape), border)


def _adjacent(binding: Binding, position: int) -> Array:
    """An input whose channels are next to each other."""
    images = binding.inputs[position]
    return images if images.strides[3] == images.itemsize else binding.contiguous(images)
