"""Resize."""

from __future__ import annotations

from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step
from opulate.kernels.jit.formula import Formula, require_numbers
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.resample import resample_launch
from opulate.kernels.operators.resize import ResizeParameter
from opulate.registry import Decline, Site, Step


@compiled(ResizeParameter)
def prepare_resize(params: ResizeParameter, site: Site) -> Step:
    x, y = site.inputs[0], site.outputs[0]
    require_numbers(x)
    if x.quant and params.method != "NEAREST":
        raise Decline("it interpolates quantised values")
    formula = Formula(site)
    formula.define(y, formula.own.dequantized(x))

    def phases(binding: FormulaBinding) -> Phases:
        size, finish = (y.shape[1], y.shape[2]), binding.finish(lambda y: y)
        yield [resample_launch(binding.inputs[0], size, params.taps, *finish)]

    return formula_step(with_readers(formula), [x], phases)
