"""Convolution and its transpose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opulate.kernels.conv import Conv2DParameter
from opulate.kernels.deconv import Conv2dTransposeParameter, as_filters
from opulate.kernels.jit import gemm, stencil, winograd
from opulate.kernels.jit.binding import Arrange, FormulaBinding, Phases, formula_step
from opulate.kernels.jit.fill import fill_border_tasks
from opulate.kernels.jit.provider import compiled, require_addressable
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.jit.task import Task
from opulate.kernels.sliding import Sliding
from opulate.registry import Border, Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import Array


@dataclass(frozen=True)
class _Filters:
    """Packed for a stencil if each channel has one of its own, or else for matrix products."""

    packed: Array | gemm.Right
    group: int

    @classmethod
    def of(cls, node: Weighted, filters: Array, group: int) -> _Filters:
        """`filters` is (out, height, width, in / group)."""
        if (
            len(filters) == group > 1
            and filters.shape[3] == 1 <= filters.shape[2] <= stencil.WIDEST
        ):
            return cls(stencil.pack_taps(filters[..., 0], node.initial(filters)), group)
        initial = node.initial(filters, node.product.left_offset).reshape(group, -1)
        matrices = filters.reshape(group, len(filters) // group, -1).swapaxes(1, 2)
        return cls(gemm.pack(matrices, initial, node.product), group)

    def task(self, patches: Array, binding: FormulaBinding, select: Arrange = lambda y: y) -> Task:
        """Fill the pixels of the result that `select` views."""
        if isinstance(self.packed, np.ndarray):
            return stencil.stencil_task("weighted", patches, self.packed, *binding.finish(select))
        left = gemm.Left.of(self._by_group(patches), tap_axes=2)
        finish = binding.finish(lambda y: self._by_group(select(y))[..., None, :])
        return gemm.gemm_task(left, self.packed, *finish, binding.scratch_by_thread)

    def _by_group(self, array: Array) -> Array:
        return np.moveaxis(array.reshape(*array.shape[:-1], self.group, -1, copy=False), -2, 0)


def checked_border(x: TensorSpec, sliding: Sliding) -> Border:
    require_addressable(
        math.prod(sliding.bordered_shape(x.shape[0], x.shape[3])) * x.dtype.itemsize
    )
    return sliding.border


@compiled(Conv2DParameter)
def prepare_conv(params: Conv2DParameter, site: Site) -> Step:
    node, weight = Weighted(site, params.activation_type, np.asarray), site.inputs[1]
    sliding = params.sliding(node.x.shape, weight.shape)
    is_plain_3x3 = (sliding.kernel, sliding.stride, sliding.dilation) == ((3, 3), (1, 1), (1, 1))
    if is_plain_3x3 and params.group == 1 and not node.product.is_integer:
        if tile := winograd.best_tile(site.outputs[0].shape, weight.shape[3]):
            return _winograd_step(node, sliding, tile)
    border = checked_border(node.x, sliding)
    filters = node.packed("direct", lambda: _Filters.of(node, node.filters(), params.group))

    def phases(binding: FormulaBinding) -> Phases:
        yield fill_border_tasks(binding.inputs[0], border, node.padding)
        yield [filters.task(sliding.patches(binding.inputs[0]), binding)]

    scratch = gemm.scratch_bytes(math.prod(weight.shape[1:]), node.product, site.plan.threads)
    formula = node.formula()
    return formula_step(formula, [node.x], phases, border=border, scratch_bytes=scratch)


def _winograd_step(node: Weighted, sliding: Sliding, tile: int) -> Step:
    batch, height, width, filters = node.site.outputs[0].shape
    tiles = math.ceil(height / tile), math.ceil(width / tile)
    tiling = replace(sliding, output_size=tiles, kernel=(tile + 2, tile + 2), stride=(tile, tile))
    border = checked_border(node.x, tiling)
    layout = winograd.Layout(tile, batch * math.prod(tiles), node.x.shape[3], filters)
    require_addressable(layout.scratch_bytes)
    right = node.packed(
        tile, lambda: winograd.pack(node.filters(), node.initial(node.filters()), tile)
    )

    def phases(binding: FormulaBinding) -> Phases:
        x, finish = binding.inputs[0], binding.finish(lambda y: y)
        yield fill_border_tasks(x, border, 0)
        yield from layout.phases(x, right, (height, width), *finish, binding.scratch)

    formula = node.formula()
    return formula_step(
        formula, [node.x], phases, border=border, scratch_bytes=layout.scratch_bytes
    )


class _Comb(NamedTuple):
    """Along one axis, the outputs of a transposed convolution that use the same taps."""

    outputs: slice
    taps: slice
    """In the order in which they meet rising inputs."""
    inputs: range
    """All that they read, which may lie outside the image."""


def _combs(forward: Sliding, axis: int) -> Iterator[_Comb]:
    stride, size, kernel = forward.stride[axis], forward.input_size[axis], forward.kernel[axis]
    for first in range(min(stride, size)):
        last_input, first_tap = divmod(first + (forward.pads.top, forward.pads.left)[axis], stride)
        taps, count = range(first_tap, kernel, stride), len(range(first, size, stride))
        inputs = range(last_input - len(taps) + 1, last_input + count)
        yield _Comb(slice(first, None, stride), slice(taps[-1], None, -stride), inputs)


@compiled(Conv2dTransposeParameter)
def prepare_deconv(params: Conv2dTransposeParameter, site: Site) -> Step:
    """As one small convolution for each position within a stride, so that no zero is multiplied."""
    node = Weighted(site, params.activation_type, lambda w: as_filters(w, params.group))
    weight = node.weight
    forward = params.sliding(node.x.shape, weight.shape)
    if params.dilation != (1, 1) or np.less(forward.kernel, forward.stride).any():
        raise Decline("it is dilated, or its stride is longer than its kernel")
    if math.prod(forward.stride) > 64:
        raise Decline("its stride is very long")
    down, across = (list(_combs(forward, axis)) for axis in range(2))
    batch, height, width, channels = node.x.shape
    top, left = (max(0, -min(c.inputs.start for c in combs)) for combs in (down, across))
    bottom, right = (
        max(0, max(c.inputs.stop for c in combs) - extent)
        for combs, extent in ((down, height), (across, width))
    )
    border = Border(top, right, bottom, left)
    require_addressable(4 * batch * (top + height + bottom) * (left + width + right) * channels)
    pairs = list(itertools.product(down, across))

    def pack() -> list[_Filters]:
        whole = node.filters()
        return [_Filters.of(node, whole[:, y.taps, x.taps], params.group) for y, x in pairs]

    packed = node.packed((forward.pads, len(down), len(across)), pack)

    def task(binding: FormulaBinding, filters: _Filters, y: _Comb, x: _Comb) -> Task:
        rows, columns = (
            slice(c.inputs.start + n, c.inputs.stop + n) for c, n in ((y, top), (x, left))
        )
        source = binding.inputs[0][:, rows, columns]
        _, *kernel, _ = weight.value[:, y.taps, x.taps].shape
        patches = Sliding.over(source.shape, tuple(kernel), (1, 1), pads=(0, 0, 0, 0)).patches(
            source
        )
        return filters.task(patches, binding, lambda result: result[:, y.outputs, x.outputs])

    def phases(binding: FormulaBinding) -> Phases:
        yield fill_border_tasks(binding.inputs[0], border, node.padding)
        yield [task(binding, filters, *pair) for filters, pair in zip(packed, pairs, strict=True)]

    depth = math.prod(forward.kernel) * channels // params.group
    scratch = gemm.scratch_bytes(depth, node.product, site.plan.threads)
    formula = node.formula()
    return formula_step(formula, [node.x], phases, border=border, scratch_bytes=scratch)
