"""From a formula and the plan's buffers to a step's instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from opulate.kernels.common.views import broadcast_to, reshape, workspace
from opulate.kernels.jit.access import Access, Arguments
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.formula import Formula, Operand
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.plan import Chain, CompiledStep, If, Instruction, Launch, Parallel, While
from opulate.registry import Border, Buffers, Site, Step, TensorSpec
from opulate.schema.dtypes import Array, Shape

Arrange: TypeAlias = Callable[[Array], Array]
"""Views an array the way a kernel walks it. Raises `ValueError` if that would take a copy."""

Phases: TypeAlias = Iterable[Sequence[Launch | Chain] | If | While]
"""What a step runs, in order. The members of each sequence may run at the same time."""


def reshaped(shape: Shape) -> Arrange:
    return lambda array: reshape(array, shape)


class Binding:
    """One step's buffers. What a kernel cannot walk in place goes through a contiguous copy."""

    def __init__(self, buffers: Buffers) -> None:
        self.inputs, self.outputs, self.scratch = buffers
        self._copies_in: list[Launch] = []
        self._copies_out: list[Launch] = []

    def contiguous(self, array: Array) -> Array:
        """A copy, made afresh at the start of each run."""
        dense = workspace(array.shape, array.dtype)
        self._copies_in.append(copy_launch(array, dense))
        return dense

    def read(self, array: Array, arrange: Arrange) -> Array:
        try:
            return arrange(array)
        except ValueError:
            return arrange(self.contiguous(array))

    def write(self, array: Array, arrange: Arrange) -> Array:
        try:
            return arrange(array)
        except ValueError:
            dense = workspace(array.shape, array.dtype)
            self._copies_out.append(copy_launch(dense, array))
            return arrange(dense)

    def instructions(self, phases: Phases) -> list[Instruction]:
        middle = list(phases)  # making these may add to the other two
        return in_order([*([copy] for copy in self._copies_in), *middle, self._copies_out])


def in_order(phases: Phases) -> list[Instruction]:
    return [
        phase if isinstance(phase, If | While) else Parallel(phase) if phase[1:] else phase[0]
        for phase in phases
        if phase
    ]


class FormulaBinding(Binding):
    """The buffers of a step whose last kernel ends in the last of `formulas`."""

    def __init__(self, buffers: Buffers, formulas: Sequence[Formula]) -> None:
        super().__init__(buffers)
        self.formula, tensors = formulas[-1], _tensors_of(formulas)
        inner = {formula.output for formula in formulas[:-1]}
        arrays = dict(zip(tensors, self.inputs[len(self.inputs) - len(tensors) :], strict=True))

        def broadcast(operand: Operand, shape: Shape) -> Any:
            source = operand.source
            if isinstance(source, TensorSpec) and source in inner:
                return source
            source = source() if callable(source) else source
            array = arrays[source] if isinstance(source, TensorSpec) else source
            return broadcast_to(self.read(array, operand.part or reshaped(operand.shape)), shape)

        self.operands = {f: [broadcast(o, f.shape) for o in f.operands] for f in formulas}
        """Each in the shape of its formula's result; or a spec, for an earlier formula's result."""

    @property
    def scratch_by_thread(self) -> Array:
        return self.scratch.reshape(self.formula.sites[0].context.threads, -1)

    def finish(self, arrange: Arrange) -> tuple[Finish, Arguments]:
        """The last formula, for a kernel that walks its result as `arrange` views it."""
        operands = [self.read(operand, arrange) for operand in self.operands[self.formula]]
        return finish_of(self.formula, self.write(self.outputs[0], arrange), operands)

    def finish_part(
        self, formula: Formula, index: tuple[int | slice, ...], output: Array, arrange: Arrange
    ) -> tuple[Finish, Arguments]:
        """For a kernel that writes only that `index` of the formula's result, to `output`."""
        operands = [arrange(operand[index]) for operand in self.operands[formula]]
        return finish_of(formula, arrange(output), operands)


def finish_of(
    formula: Formula, output: Array, operands: Sequence[Array]
) -> tuple[Finish, Arguments]:
    arguments: Arguments = {}
    accesses = iter([Access.of(f"t{n}", view, arguments) for n, view in enumerate(operands)])
    terms = tuple(next(accesses) if isinstance(t, Operand) else t for t in formula.terms)
    result = formula.stored[formula.output]
    return Finish(terms, result, Access.of("out", output, arguments)), arguments


def _tensors_of(formulas: Sequence[Formula]) -> list[TensorSpec]:
    sources = (operand.source for formula in formulas for operand in formula.operands)
    specs = dict.fromkeys(source for source in sources if isinstance(source, TensorSpec))
    return [spec for spec in specs if all(spec is not f.output for f in formulas[:-1])]


def formula_step(
    formula: Formula,
    reads: Sequence[TensorSpec],
    phases: Callable[[FormulaBinding], Phases],
    *,
    after: Sequence[Formula] = (),
    absorbed: Sequence[Site] = (),
    border: Border | None = None,
    scratch_bytes: int = 0,
) -> Step:
    """A step whose kernels take `reads`, the first within `border`, and end in `formula`.

    It comes `after` the formulas of the step's earlier kernels, whose results are never whole.
    """
    formulas = [*after, formula]

    def bind(buffers: Buffers) -> Any:
        binding = FormulaBinding(buffers, formulas)
        return binding.instructions(phases(binding))

    _, *fused = (site for each in formulas for site in each.sites)
    borders = {0: border} if border and any(border) else {}
    inputs = [*reads, *_tensors_of(formulas)]
    return CompiledStep(bind, inputs, fused, borders, scratch_bytes, absorbed=absorbed)


def plain_step(
    reads: Sequence[TensorSpec],
    phases: Callable[[Binding], Phases],
    scratch_bytes: int = 0,
    border: Border | None = None,
) -> Step:
    def bind(buffers: Buffers) -> Any:
        binding = Binding(buffers)
        return binding.instructions(phases(binding))

    return CompiledStep(
        bind, reads, (), {0: border} if border and any(border) else {}, scratch_bytes
    )
