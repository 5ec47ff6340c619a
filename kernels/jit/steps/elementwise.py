"""Element-wise operators that no other kernel has taken in."""

from __future__ import annotations

from opulate.kernels.jit.binding import FormulaBinding, Phases, finish_of, formula_step
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.fusion import ELEMENTWISE, append_site, with_readers
from opulate.kernels.jit.mapping import map_launch, merged_axes
from opulate.kernels.jit.provider import compiled
from opulate.registry import OpParameter, Site, Step


@compiled(*ELEMENTWISE)
def prepare_elementwise(params: OpParameter, site: Site) -> Step:
    formula = Formula(site)
    append_site(formula, site)
    return formula_step(with_readers(formula), [], _phases)


def _phases(binding: FormulaBinding) -> Phases:
    output, *operands = merged_axes([binding.outputs[0], *binding.operands[binding.formula]])
    yield [map_launch(output.shape, *finish_of(binding.formula, output, operands))]
