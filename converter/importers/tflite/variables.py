"""Variables, whose values outlast a run. Each becomes an input and an output of the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.tflite.graph import TfliteImport, same_scale
from opulate.graph import Tensor
from opulate.graph.edit.emit import real_type
from opulate.graph.state import STATE_IN, STATE_OUT
from opulate.schema.dtypes import INT32


@dataclass(eq=False)
class Variable:
    name: str
    initial: Tensor | None = None
    changes: bool = False
    """Whether a run assigns to it."""
    port: Tensor | None = None
    """The model's input, once a run is seen to read what the one before left."""
    first_read: Tensor | None = None
    assigned: Tensor | None = None


class Variables:
    """State is real numbers that start at zero, so that a device needs to be told nothing else.

    If some variable starts otherwise, one more pair says whether there has been a run.
    """

    def __init__(self, graph: TfliteImport) -> None:
        self._graph, self._front = graph, graph.steps
        self._all: dict[object, Variable] = {}
        self._has_run: Tensor | None = None

    def named(self, key: object, name: str) -> Variable:
        if key not in self._all:
            is_taken = not name or any(other.name == name for other in self._all.values())
            self._all[key] = Variable(f"{name}#{len(self._all)}" if is_taken else name)
        return self._all[key]

    def handle_of(self, variable: Variable) -> Tensor:
        return emit.const(list(self._all.values()).index(variable))

    def behind(self, handle: Tensor) -> Variable:
        index = emit.one_int(handle, "the choice of variable")
        if not 0 <= index < len(self._all):
            raise ConversionError("its first input is no variable")
        return list(self._all.values())[index]

    def read(self, variable: Variable, declared: Tensor) -> Tensor:
        if value := variable.assigned or variable.first_read:
            return self._relabelled(value, declared)
        if not (variable.initial and variable.initial.is_constant):
            raise ConversionError(f"the variable {variable.name!r} has no constant first value")
        initial = self._relabelled(variable.initial, declared)
        if not variable.changes:
            return initial
        real, graph = self._graph.real(initial), self._graph
        with graph.block() as steps:  # at the front, since this read may be in a branch
            port = Tensor(STATE_IN + variable.name, real.shape, real_type(real))
            value = variable.port = graph.input(port)
            if not emit.is_all(real, 0):
                has_run = self._has_run or graph.input(Tensor(STATE_IN + "#started", (1,), INT32))
                self._has_run = has_run
                value = emit.where(emit.scalar(has_run) > 0, port, real)
            variable.first_read = graph.stored(value, declared)
        self._front[:0] = steps
        return variable.first_read

    def ports(self) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the outputs that carry the state."""
        pairs = []
        for variable in self._all.values():
            if variable.port and variable.first_read:
                last = variable.assigned or variable.first_read
                last = self._graph.real(self._relabelled(last, variable.first_read))
                if last.shape != variable.port.shape:
                    raise ConversionError(
                        f"the variable {variable.name!r} starts with the shape "
                        f"{list(variable.port.shape)}, but is given {list(last.shape)}"
                    )
                pairs.append((variable.port, last))
        if self._has_run:
            pairs.append((self._has_run, emit.minimum(self._has_run + 1, 1)))
        outputs = []
        for port, value in pairs:
            self._graph.label = STATE_OUT + port.name.removeprefix(STATE_IN)
            outputs.append(emit.copy(value))
            outputs[-1].name = self._graph.label
        return [port for port, _ in pairs], outputs

    def _relabelled(self, x: Tensor, like: Tensor) -> Tensor:
        """The stored numbers of `x` under the scale of `like`: a variable holds only bytes."""
        if x.dtype != like.dtype and not x.dtype.kind == like.dtype.kind == "f":
            raise ConversionError(f"a variable that holds {x.dtype} is read as {like.dtype}")
        if same_scale(x, like) or x.dtype.kind == "f":
            return x
        if (data := x.data) is not None:
            return Tensor.of(np.array(data), quant=like.quant)
        (old_scale, old_zero), (scale, zero) = (
            t.quant[0][:2] if t.quant else (1, 0) for t in (x, like)
        )
        steps = emit.rint(emit.real(self._graph.real(x)) / old_scale) + (old_zero - zero)
        return self._graph.stored(steps * scale, like) if like.quant else emit.cast(steps, x.dtype)
