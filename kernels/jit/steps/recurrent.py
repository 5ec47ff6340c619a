"""LSTM and GRU: one product for all the inputs, then products and a cell update for each step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from opulate.base.sizes import typical
from opulate.kernels.common.views import along, laid_over, reshape
from opulate.kernels.jit import gemm
from opulate.kernels.jit.access import Access, Arguments
from opulate.kernels.jit.binding import Binding, Phases, plain_step, reshaped
from opulate.kernels.jit.cells import cell_launch
from opulate.kernels.jit.finish import Apply, Finish, plain_finish
from opulate.kernels.jit.launches import CYCLES_TO_SHARE
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import compiled, require_addressable
from opulate.kernels.jit.target import current_target
from opulate.kernels.operators.recurrent import (
    Gates,
    GRUParameter,
    LSTMParameter,
    lstm_operands,
    pack_gru,
    pack_lstm,
    packed_once,
)
from opulate.kernels.plan import Chain, Counter, Launch, While
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import FLOAT32, Array, Shape


def _packed(matrix: Array, bias: Array | None = None) -> gemm.Right:
    initial = np.zeros(matrix.shape[1]) if bias is None else bias
    return gemm.pack(matrix[None], initial[None], FLOAT_PRODUCT)


def _product(state: Array, weights: gemm.Right, drive: Array, sums: Array) -> Launch:
    """sums = state @ weights + drive"""
    arguments: Arguments = {}
    terms = Access.of("drive", drive[:, None], arguments), Apply("add", (0, 1))
    finish = Finish(terms, 2, Access.of("out", sums[:, None], arguments))
    return gemm.gemm_launch(gemm.Left.of(state), weights, finish, arguments)


class _Direction(ABC):
    """The weights of one direction, and what a step does with them."""

    def __init__(self, gates: Gates) -> None:
        self.of_input = _packed(gates.of_input, gates.bias)
        self.hidden = len(gates.of_state)

    @abstractmethod
    def step(self, drive: Array, sums: Array, cell: Array, old: Array, new: Array) -> list[Launch]:
        """From the state `old` to `new`. `sums` is as wide as `drive`, and `cell` as a state."""

    def split(self, gates: Array) -> list[Array]:
        return [along(gates, 1, at, self.hidden) for at in range(0, gates.shape[1], self.hidden)]


class _LSTM(_Direction):
    def __init__(self, gates: Gates) -> None:
        super().__init__(gates)
        self.of_state = _packed(gates.of_state)

    def step(self, drive: Array, sums: Array, cell: Array, old: Array, new: Array) -> list[Launch]:
        update = cell_launch("lstm", [*self.split(sums), cell], [cell, new])
        return [_product(old, self.of_state, drive, sums), update]


class _GRU(_Direction):
    """Resets the state, and multiplies that."""

    def __init__(self, gates: Gates) -> None:
        super().__init__(gates)
        self.of_gates, self.of_reset = map(_packed, np.split(gates.of_state, [2 * self.hidden], 1))

    def step(self, drive: Array, sums: Array, cell: Array, old: Array, new: Array) -> list[Launch]:
        (keep, reset, candidate), both = self.split(sums), 2 * self.hidden
        return [
            _product(old, self.of_gates, drive[:, :both], sums[:, :both]),
            cell_launch("reset", [reset, old], [cell]),
            _product(cell, self.of_reset, drive[:, both:], candidate),
            cell_launch("gru", [keep, candidate, old], [new]),
        ]


class _GRUResetLast(_Direction):
    """Multiplies the state, and resets that."""

    def __init__(self, gates: Gates) -> None:
        super().__init__(gates)
        assert gates.reset_bias is not None
        self.of_state = _packed(gates.of_state, np.pad(gates.reset_bias, (2 * self.hidden, 0)))

    def step(self, drive: Array, sums: Array, cell: Array, old: Array, new: Array) -> list[Launch]:
        return [
            gemm.gemm_launch(gemm.Left.of(old), self.of_state, *plain_finish(sums[:, None])),
            cell_launch("gru_reset_last", [*self.split(drive), *self.split(sums), old], [new]),
        ]


@compiled(LSTMParameter)
def prepare_lstm(params: LSTMParameter, site: Site) -> Step:
    specs, weights = lstm_operands(site.inputs)
    _require_floats(site)
    has_projection = len(weights) > 3 or specs[1].shape[-1] != specs[2].shape[-1]
    if params.zoneout_cell or params.zoneout_hidden or has_projection:
        raise Decline("it has zoneout or a projection")
    pack = partial(_lstm_directions, params, [spec.shape for spec in specs])
    return _layer(site, specs, packed_once(site, weights, pack, current_target()))


@compiled(GRUParameter)
def prepare_gru(params: GRUParameter, site: Site) -> Step:
    x, w, r, bias, h0, *lengths = site.inputs
    if lengths:
        raise Decline("its sequences have lengths of their own")
    _require_floats(site)
    pack = partial(_gru_directions, params)
    return _layer(site, [x, h0], packed_once(site, [w, r, bias], pack, current_target()))


def _lstm_directions(
    params: LSTMParameter, shapes: Sequence[Shape], weights: list[Array]
) -> list[_Direction]:
    return list(map(_LSTM, pack_lstm(params, shapes, FLOAT32, weights)))


def _gru_directions(params: GRUParameter, weights: list[Array]) -> list[_Direction]:
    kind = _GRUResetLast if params.linear_before_reset else _GRU
    return list(map(kind, pack_gru(params, FLOAT32, weights)))


def _require_floats(site: Site) -> None:
    if any(spec.dtype != FLOAT32 for spec in site.inputs):
        raise Decline("it does not compute in float32")


def _layer(site: Site, reads: Sequence[TensorSpec], directions: Sequence[_Direction]) -> Step:
    """`reads` are x, the first state and, for an LSTM, the first cell."""
    (steps, batch, _), hidden = reads[0].shape, directions[0].hidden
    width = directions[0].of_input.columns
    # For each direction: the drive of every step, the sums of one, and the cell.
    shape = len(directions), steps + 2, batch, width
    require_addressable(scratch_bytes := TensorSpec(shape).nbytes)

    def phases(binding: Binding) -> Phases:
        x, *states = binding.inputs
        first = [binding.read(s, reshaped((len(directions), batch, hidden))) for s in states]
        y, *last = binding.outputs
        y = reshape(y, (steps, batch, -1, hidden)).swapaxes(1, 2) if y.ndim == 3 else y
        scratch = laid_over(binding.scratch, shape, FLOAT32)
        sweeps = [
            _Sweep(direction, index, scratch[index], y[:, index], [s[index] for s in first])
            for index, direction in enumerate(directions)
        ]
        yield [launch for sweep in sweeps for launch in sweep.start(x)]
        cycles = typical(sweeps[0].step(0)[0].cycles)
        if site.context.threads > 1 and cycles > 2 * CYCLES_TO_SHARE:
            for sweep in sweeps:
                yield from (x if isinstance(x, While) else [x] for x in sweep.steps_in_order())
        else:
            yield [Chain(sweep.steps_in_order()) for sweep in sweeps]
        yield [launch for sweep in sweeps for launch in sweep.end(last)]

    return plain_step(reads, phases, scratch_bytes)


class _Sweep:
    """One direction's way through the sequence."""

    def __init__(
        self, direction: _Direction, index: int, scratch: Array, y: Array, first: Sequence[Array]
    ) -> None:
        self.direction, self.index, self.y, self.first = direction, index, y, first
        self.steps = y.shape[0]
        self.sums, self.cell = scratch[0], scratch[1, :, : direction.hidden]
        self.drive = along(scratch, 0, 2, self.steps)

    def start(self, x: Array) -> Iterator[Launch]:
        store = plain_finish(self.drive[:, :, None])
        yield gemm.gemm_launch(gemm.Left.of(x), self.direction.of_input, *store)
        yield from (copy_launch(cell, self.cell) for cell in self.first[1:])

    def step(self, time: int) -> list[Launch]:
        old = self._at(self.y, time - 1) if time else self.first[0]
        drive, new = self._at(self.drive, time), self._at(self.y, time)
        return self.direction.step(drive, self.sums, self.cell, old, new)

    def steps_in_order(self) -> Iterator[Launch | While]:
        """The first step reads the first state, and each later one the result of the last."""
        yield from self.step(0)
        if (self.steps == 1) is not True:
            counter = Counter("step")
            yield While(counter, self.step(counter.symbol + 1), count=self.steps - 1)

    def end(self, results: Sequence[Array]) -> Iterator[Launch]:
        for state, y in zip((self._at(self.y, self.steps - 1), self.cell), results, strict=False):
            yield copy_launch(state, y[self.index])

    def _at(self, sequence: Array, time: int) -> Array:
        state: Array = along(sequence, 0, self.steps - 1 - time if self.index else time, 1)[0]
        return state
