"""Softmax, normalisation, reductions, ArgMax and ArgMin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from opulate.kernels.common.views import is_open
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step, reshaped
from opulate.kernels.jit.formula import Expression, Formula, require_numbers
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.rowwise import Statistic, along_lanes, row_launch
from opulate.kernels.operators.norm import (
    InstanceNormParameter,
    LayerNormParameter,
    channel_axis_of,
)
from opulate.kernels.operators.ranking import ArgExtremeParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.softmax import SoftmaxParameter
from opulate.registry import Decline, Site, Step
from opulate.schema.dtypes import Array

_FOLDS: dict[str, Statistic] = {
    "ReduceMean": "sum",
    "ReduceSum": "sum",
    "ReduceL2": "norm",
    "ReduceMax": "max",
    "ReduceMin": "min",
}


class Line(NamedTuple):
    """A node's result as a formula over a statistic of its input, along adjacent axes."""

    statistic: Statistic
    formula: Formula
    axes: Sequence[int]
    constant: float = 0


@compiled(SoftmaxParameter)
def prepare_softmax(params: SoftmaxParameter, site: Site) -> Step:
    return _rows_step(softmax_line(site))


def softmax_line(site: Site) -> Line:
    x, formula = site.inputs[0], Formula(site)
    # The zero point drops out, with the maximum.
    gain = float(x.quant.scale[0]) if x.quant else 1.0
    return _line("softmax", formula.own, [site.params.along % x.ndim], gain)


@compiled(LayerNormParameter)
def prepare_layer_norm(params: LayerNormParameter, site: Site) -> Step:
    (x, *weights), formula = site.inputs, Formula(site)
    if len(site.outputs) > 1 or x.quant:
        raise Decline("it is quantised, or gives its mean and variance too")
    real = formula.own
    for weight, operation in zip(weights, ("multiply", "add"), strict=False):
        real = real.apply(
            operation, formula.real(weight, params.weight_shape(x.shape, weight.shape))
        )
    axes = range(params.begin_norm_axis % x.ndim, x.ndim)
    return _rows_step(_line("standardize", real, axes, params.epsilon))


@compiled(InstanceNormParameter)
def prepare_instance_norm(params: InstanceNormParameter, site: Site) -> Step:
    (x, *weights), formula = site.inputs, Formula(site)
    channel = channel_axis_of(x) % x.ndim
    axes = [axis for axis in range(1, x.ndim) if axis != channel]
    if x.quant or not axes:
        raise Decline("it is quantised, or has no pixels")
    real, shape = formula.own, (x.shape[channel], *[1] * (x.ndim - 1 - channel))
    for weight, operation in zip(weights, ("multiply", "add"), strict=False):
        real = real.apply(operation, formula.real(weight, shape))
    return _rows_step(_line("standardize", real, axes, params.epsilon))


@compiled(ArgExtremeParameter)
def prepare_arg_extreme(params: ArgExtremeParameter, site: Site) -> Step:
    x, formula = site.inputs[0], Formula(site)
    axis = params.axis % x.ndim
    if params.top_k > 1 or params.out_max_value or len(site.outputs) > 1:
        raise Decline("it gives more than one index")
    if x.shape[axis] > 2**24 or (x.quant and not x.quant.scale[0] > 0):
        raise Decline("its indices or its scale do not suit floats")
    formula.stored[formula.output] = formula.own.position
    return _rows_step(Line("argmax" if params.op == "ArgMaxFusion" else "argmin", formula, [axis]))


@compiled(ReduceParameter)
def prepare_reduce(params: ReduceParameter, site: Site) -> Step:
    return _rows_step(reduce_line(site))


def reduce_line(site: Site) -> Line:
    params: ReduceParameter = site.params
    x, axes = site.inputs[0], params.reduced_axes(site.inputs[0].ndim, *site.inputs[1:])
    if params.mode not in _FOLDS or (params.mode == "ReduceL2" and x.dtype.kind != "f"):
        raise Decline(f"it has no vector form of {params.mode}")
    if not axes or len(axes) != axes[-1] - axes[0] + 1:
        raise Decline("the axes are not next to each other")
    statistic, count = _FOLDS[params.mode], math.prod(x.shape[axis] for axis in axes)
    real = Formula(site).own.dequantized(x, count if statistic == "sum" else 1)
    if params.mode == "ReduceMean":
        real /= real.formula.extent(count) if is_open(count) else count
    return _line(statistic, real if params.factor == 1 else real * params.factor, axes)


def _line(statistic: Statistic, real: Expression, axes: Sequence[int], constant: float = 0) -> Line:
    """`real` is the node's result, in terms of the statistic over the adjacent `axes`."""
    real.formula.define(real.formula.output, real)
    return Line(statistic, real.formula, axes, constant)


def _rows_step(line: Line) -> Step:
    statistic, formula, axes, constant = line
    x = formula.sites[0].inputs[0]
    require_numbers(x)
    rows, columns = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    as_lines = reshaped((rows, -1, columns))

    def like_lines(result: Array) -> Array:
        return along_lanes(as_lines(result))

    def phases(binding: FormulaBinding) -> Phases:
        lines = binding.read(binding.inputs[0], as_lines)
        yield [row_launch(statistic, lines, *binding.finish(like_lines), constant)]

    return formula_step(with_readers(formula), [x], phases)
