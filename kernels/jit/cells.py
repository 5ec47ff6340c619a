"""The arithmetic between the matrix products of a recurrent layer.

Gates that take a sigmoid come halved, as `Gates` packs them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opulate.base.dims import ceil_divide
from opulate.kernels.jit.access import Access, Arguments, Tail, tail_of, vectors
from opulate.kernels.jit.ir import Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.target import current_target
from opulate.kernels.jit.vecmath import tanh
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array


def _opened(halved: Value) -> Value:
    return tanh(halved).fma(0.5, 0.5)


def _lstm(admit: Value, emit: Value, keep: Value, candidate: Value, old: Value) -> list[Value]:
    cell = _opened(keep).fma(old, _opened(admit) * tanh(candidate))
    return [cell, _opened(emit) * tanh(cell)]


def _gru(keep: Value, candidate: Value, old: Value) -> list[Value]:
    candidate = tanh(candidate)
    return [_opened(keep).fma(old - candidate, candidate)]


def _gru_reset_last(*sums: Value) -> list[Value]:
    keep, reset, candidate, kept, resets, recalled, old = sums
    return _gru(keep + kept, _opened(reset + resets).fma(recalled, candidate), old)


_CELLS: dict[str, Callable[..., list[Value]]] = {
    "lstm": _lstm,
    "reset": lambda reset, old: [_opened(reset) * old],
    "gru": _gru,
    "gru_reset_last": _gru_reset_last,
}


@dataclass(frozen=True)
class CellKernel:
    cell: str
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    tail: Tail

    def emit(self, f: Function) -> None:
        with f.loop(*f.bounds(0)) as sample:
            for column, valid in vectors(f, *f.bounds(1), self.tail):
                operands = (x.load(x.at(f, 0, sample), column, valid) for x in self.inputs)
                for y, value in zip(self.outputs, _CELLS[self.cell](*operands), strict=True):
                    y.store(y.at(f, 0, sample), column, value, valid)


def cell_launch(cell: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> Launch:
    """All are (batch, hidden)."""
    (batch, hidden), lanes = outputs[0].shape, current_target().lanes
    arguments: Arguments = {}
    reads = tuple(Access.of(f"x{n}", x, arguments) for n, x in enumerate(inputs))
    writes = tuple(Access.of(f"y{n}", y, arguments) for n, y in enumerate(outputs))
    kernel = CellKernel(cell, reads, writes, tail_of(hidden, lanes))
    cycles = 12 * len(inputs) * batch * ceil_divide(hidden, lanes)
    return Launch(kernel, arguments, window_of((batch, hidden), (1, lanes)), cycles)
