"""Convolution and its transpose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.jit import gemm, winograd
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step
from opulate.kernels.jit.fill import fill_border_launches
from opulate.kernels.jit.provider import compiled, require_addressable
from opulate.kernels.jit.steps.bands import banded_step
from opulate.kernels.jit.steps.computed import computed_step
from opulate.kernels.jit.steps.filters import Filters, checked_border, from_corner
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.deconv import Conv2dTransposeParameter, as_filters
from opulate.kernels.plan import Launch
from opulate.kernels.prepared.conv import Phase, phases_of
from opulate.kernels.windows.sliding import Sliding
from opulate.registry import Decline, Site, Step

_ALL = slice(None)
_MAX_PHASES = 64


@compiled(Conv2DParameter)
def prepare_conv(params: Conv2DParameter, site: Site) -> Step:
    if _has_computed_weights(site):
        whole = Phase(params.sliding(site.inputs[0].shape, site.inputs[1].shape))
        return computed_step(params, site, [whole], (0, 2, 3, 4, 1))
    node = Weighted(site, params.activation_type, np.asarray)
    sliding = params.sliding(node.x.shape, node.weight.shape)
    is_plain_3x3 = (sliding.kernel, sliding.stride, sliding.dilation) == ((3, 3), (1, 1), (1, 1))
    suits_winograd = is_plain_3x3 and params.group == 1 and not node.product.is_integer
    if suits_winograd and (tile := winograd.best_tile(site.outputs[0].shape, node.weight.shape[3])):
        return _winograd_step(node, sliding, tile)
    return banded_step(site) or _direct_step(node, [Phase(sliding)], params.group)


@compiled(Conv2dTransposeParameter)
def prepare_deconv(params: Conv2dTransposeParameter, site: Site) -> Step:
    if math.prod(params.stride) > _MAX_PHASES:
        raise Decline("its stride is very long")
    parts = phases_of(params.sliding(site.inputs[0].shape, site.inputs[1].shape))
    if _has_computed_weights(site):
        return computed_step(params, site, parts, (0, 2, 3, 1, 4))
    node = Weighted(site, params.activation_type, partial(as_filters, params.group))
    return _direct_step(node, parts, params.group)


def _has_computed_weights(site: Site) -> bool:
    return site.inputs[0].value is None and any(spec.value is None for spec in site.inputs[1:])


def _direct_step(node: Weighted, parts: Sequence[Phase], group: int) -> Step:
    border = checked_border(node.x, *(part.sliding for part in parts))

    packed = [Filters.of(node, group, part.taps) for part in parts]

    def launch(binding: FormulaBinding, part: Phase, filters: Filters) -> Launch:
        patches = part.sliding.patches(from_corner(binding.inputs[0], border, part.sliding))
        finish = binding.finish(lambda y: filters.arrange(y[(_ALL, *part.place)]))
        return filters.launch(patches, *finish, binding.scratch_by_thread)

    def phases(binding: FormulaBinding) -> Phases:
        yield fill_border_launches(binding.inputs[0], border, node.padding)
        yield list(map(partial(launch, binding), parts, packed))

    scratch = node.scratch_bytes * node.site.context.threads
    return formula_step(node.formula(), [node.x], phases, border=border, scratch_bytes=scratch)


def _winograd_filters(node: Weighted, tile: int) -> gemm.Right:
    filters = node.filters()
    return winograd.pack(filters, node.initial(filters), tile)


def _winograd_step(node: Weighted, sliding: Sliding, tile: int) -> Step:
    batch, height, width, filters = node.site.outputs[0].shape
    tiles = ceil_divide(height, tile), ceil_divide(width, tile)
    tiling = replace(sliding, output_size=tiles, kernel=(tile + 2, tile + 2), stride=(tile, tile))
    border = checked_border(node.x, tiling)
    layout = winograd.Layout(tile, batch * math.prod(tiles), node.x.shape[3], filters)
    require_addressable(layout.scratch_bytes)
    right = node.packed(tile, partial(_winograd_filters, node, tile))

    def phases(binding: FormulaBinding) -> Phases:
        x, finish = binding.inputs[0], binding.finish(lambda y: y)
        yield fill_border_launches(x, border, 0)
        yield from layout.phases(
            from_corner(x, border, tiling), right, (height, width), *finish, binding.scratch
        )

    formula = node.formula()
    return formula_step(
        formula, [node.x], phases, border=border, scratch_bytes=layout.scratch_bytes
    )
