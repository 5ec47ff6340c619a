"""Maximum and average pooling."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from opulate.base.dims import is_same
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.integer import quantized_bounds
from opulate.kernels.common.movement import shares_one_scale
from opulate.kernels.common.views import table
from opulate.kernels.jit import rowwise, stencil
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step, reshaped
from opulate.kernels.jit.fill import fill_border_launches
from opulate.kernels.jit.formula import Expression, Formula, Operand, require_numbers
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.steps.filters import checked_border, from_corner
from opulate.kernels.operators.pool import (
    AvgPoolParameter,
    MaxPoolParameter,
    PoolParameter,
    below_all,
    divisors,
)
from opulate.kernels.windows.sliding import Sliding
from opulate.registry import Border, Decline, Site, Step
from opulate.schema.dtypes import FLOAT32, Array


@compiled(MaxPoolParameter, AvgPoolParameter)
def prepare_pool(params: PoolParameter, site: Site) -> Step:
    (x,) = site.inputs
    require_numbers(x)
    sliding, is_max = params.sliding(x.shape), isinstance(params, MaxPoolParameter)
    border = checked_border(x, sliding)
    is_global = is_same(sliding.kernel, sliding.input_size) and not any(border)
    if not is_global and sliding.kernel[1] > stencil.WIDEST:
        raise Decline("its window is very wide")
    zero = int(x.quant.zero_point[0]) if x.quant and not _keeps_scale(site) else 0

    def phases(binding: FormulaBinding) -> Phases:
        if is_global:
            pixels = binding.read(binding.inputs[0], reshaped((x.shape[0], -1, x.shape[3])))
            finish = binding.finish(lambda y: rowwise.along_lanes(y[:, 0]))
            yield [rowwise.row_launch("max" if is_max else "sum", pixels, *finish)]
            return
        padding = below_all(sliding, x.dtype) if is_max else zero
        yield fill_border_launches(binding.inputs[0], border, padding)
        patches = sliding.patches(from_corner(binding.inputs[0], border, sliding))
        finish = binding.finish(lambda y: y)
        yield [stencil.stencil_launch("max" if is_max else "sum", patches, None, *finish)]

    return formula_step(_formula(params, site, sliding), [x], phases, border=border)


def _formula(params: PoolParameter, site: Site, sliding: Sliding) -> Formula:
    formula, (x,), (y,) = Formula(site), site.inputs, site.outputs
    own, bounds = formula.own, activation_bounds(params.activation_type)
    if isinstance(params, MaxPoolParameter):
        formula.define(y, own.dequantized(x).clip(*bounds))
        return with_readers(formula)
    area = math.prod(sliding.kernel)
    counts = (
        formula.extent(area) if is_same(sliding.border, Border()) else _counts(formula, sliding)
    )
    if _keeps_scale(site):
        if 255 * area >= 2**22:
            raise Decline("its sums may be too large to round exactly")
        mean = (own / counts).apply("round")
        formula.define_integers(y, mean, quantized_bounds(params.activation_type, y))
    else:
        formula.define(y, (own.dequantized(x, area) / counts).clip(*bounds))
    return with_readers(formula)


def _counts(formula: Formula, sliding: Sliding) -> Expression:
    """How many pixels each window averages."""

    def at(height: int, width: int, rows: int, columns: int, *pads: int) -> Array:
        sized = replace(
            sliding, input_size=(height, width), output_size=(rows, columns), pads=Border(*pads)
        )
        return divisors(sized).astype(FLOAT32)

    shape, extents = (
        (*sliding.output_size, 1),
        (*sliding.input_size, *sliding.output_size, *sliding.pads),
    )
    return formula.add(Operand(partial(table, shape, FLOAT32, at, *extents), shape))


def _keeps_scale(site: Site) -> bool:
    """If so, the mean is of the stored integers, to which padding adds nothing."""
    return site.is_quantized and shares_one_scale(site)
