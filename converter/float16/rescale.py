"""Rewriting nodes to work on values that are divided by powers of two, which loses no digit."""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opulate.converter.float16.degrees import Degrees, Term, has_weight, is_clipped
from opulate.converter.float16.shifts import ROOM, ShiftPlan, shift_for
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.graph import Model, Node, Tensor, quantization
from opulate.graph.infer.inference import Inference
from opulate.graph.tensor import has_scale
from opulate.schema.dtypes import FLOAT32

_LARGEST_STEP = 14
"""Both 2**14 and its inverse are normal float16 numbers."""
_SCALED_ATTRIBUTES = {"epsilon": 2, "constant_value": 1}
"""A norm's and a pad's, with the power of the first input's scale that each takes."""


class _Scaled(NamedTuple):
    tensor: Tensor
    shift: int


def rescale(model: Model, plan: ShiftPlan, inference: Inference) -> None:
    for editor in editors(model, inference):
        editor.sweep(_Rescaler(plan).rewrite)


class _Rescaler:
    """Each node is replaced by a scaled one and a product that restores the true values.

    A reader that can take the scale looks through that product, which goes once all have.
    """

    def __init__(self, plan: ShiftPlan) -> None:
        self._plan = plan
        self._scaled: dict[Tensor, _Scaled] = {}
        self._peaks = plan.peaks.copy()

    def rewrite(self, editor: Editor, node: Node) -> Replacement:
        if (degrees := self._plan.degrees.get(node)) is None:
            return None
        shift, shifts = self._solve(node, degrees)
        if not shift and not any(shifts.values()):
            return None
        inputs = [self._operand(x, shifts.get(at, 0)) for at, x in enumerate(node.inputs)]
        attrs = dict(node.params)
        changes = {
            name: attrs[name] / 2.0 ** (power * shifts[0])
            for name, power in _SCALED_ATTRIBUTES.items()
            if name in attrs
        }
        results = editor.redo(node, inputs, **changes)
        for position, (old, new) in enumerate(zip(node.outputs, results, strict=True)):
            if shift and editor.spec(new).dtype == FLOAT32:
                results[position] = _shifted(new, -shift)
                self._scaled[results[position]] = _Scaled(new, shift)
            self._peaks[results[position]] = self._peaks[old]
        return results

    def _solve(self, node: Node, degrees: Degrees) -> tuple[int, dict[int, int]]:
        """The shift of the result, and that of each input which takes one."""
        shifts = {
            position: self._scaled[x].shift if x in self._scaled else 0
            for position, x in enumerate(node.inputs)
            if degrees.scales(position)
        }
        if least := self._plan.input_shifts[node]:
            shifts[0] = max(shifts[0], least)
        if cancelled := degrees.cancelled:
            common = max(math.ceil(shifts[at] / power) for at, power in cancelled.items())
            shifts |= {position: int(common * power) for position, power in cancelled.items()}
        if not degrees.terms:
            return 0, shifts
        floors = [self._floor(node, term, shifts) for term in degrees.terms]
        first = 0 if is_clipped(node) else max(self._plan.result_shifts[node], *floors)
        for shift in itertools.count(first):  # a square's has to be even
            changed = dict(self._adjusted(node, term, shifts, shift) for term in degrees.terms)
            if all(new.is_integer() for new in changed.values()):
                break
        return shift, shifts | {position: int(new) for position, new in changed.items()}

    def _floor(self, node: Node, term: Term, shifts: dict[int, int]) -> int:
        """The shift that the term comes with. A weight undoes as much of it as float16 allows."""
        carried = math.ceil(sum(power * shifts[position] for position, power in term.items()))
        if not has_weight(node, term):
            return carried
        if not carried:
            return 0
        position = self._adjustable(node, term)
        spare = min(shift_for(self._peaks[node.inputs[position]]), 0)
        return max(0, carried + spare if term[position] > 0 else 0)

    def _adjusted(
        self, node: Node, term: Term, shifts: dict[int, int], shift: int
    ) -> tuple[int, float]:
        """The input that brings the term to `shift`, and its own shift."""
        chosen = self._adjustable(node, term)
        others = sum(power * shifts[at] for at, power in term.items() if at != chosen)
        return chosen, (shift - others) / term[chosen]

    def _adjustable(self, node: Node, term: Term) -> int:
        """A weight; but not a shared one, which would be copied, while the true values fit."""
        all_fit = all(self._peaks[node.inputs[position]] <= ROOM for position in term)

        def preference(position: int) -> tuple[bool, bool, bool, float]:
            x = node.inputs[position]
            is_copied = x.is_constant and x.size > 1 and self._plan.readers[x] > 1
            return not (is_copied and all_fit), x.is_constant, term[position] > 0, self._peaks[x]

        return max(term, key=preference)

    def _operand(self, x: Tensor, shift: int) -> Tensor:
        if shift and x.is_constant:
            return _shifted_constant(x, shift)
        if not shift:
            return x
        held = self._scaled.get(x, _Scaled(x, 0))
        return _shifted(held.tensor, shift - held.shift)


def _shifted(x: Tensor, shift: int) -> Tensor:
    while step := max(-_LARGEST_STEP, min(shift, _LARGEST_STEP)):
        x, shift = x * 2.0**-step, shift - step
    return x


def _shifted_constant(old: Tensor, shift: int) -> Tensor:
    """Stored as narrowly as it was, unless float16 would lose digits of it."""
    factor = 2.0**-shift
    if has_scale(old):
        new = copy.copy(old)
        new.quant = tuple(
            entry._replace(scale=entry.scale * factor, mean_corr=entry.mean_corr * factor)
            for entry in old.quant
        )
    else:
        values = quantization.float_values(old, None, dequantize=False).astype(FLOAT32) * factor
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        stays_narrow = old.dtype == np.float16 and np.array_equal(halves, values)
        new = replace(Tensor.constant(halves if stays_narrow else values), format=old.format)
    new.name = old.name and f"{old.name}/scaled"
    return new
