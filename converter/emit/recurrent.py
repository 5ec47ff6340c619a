"""LSTM, GRU and RNN: the primitives where they fit, and otherwise the cell's own arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from opulate.converter import emit
from opulate.converter.emit import loops
from opulate.graph import Tensor

Function: TypeAlias = Callable[[Tensor], Tensor]

GATES: dict[str, int] = {"LSTM": 4, "GRU": 3, "RNN": 1}
_NORM_EPSILON = 1e-8


def primitive(
    kind: str, x: Tensor, weights: Sequence[Tensor], state: Sequence[Tensor]
) -> list[Tensor]:
    """The LSTM or GRU node, for [directions, ...] weights w, r and bias, laid out as in `Cell`."""
    directions, _, hidden = weights[1].shape
    attrs: dict[str, int] = {"bidirectional": directions == 2}
    if kind == "LSTM":
        attrs |= {"has_bias": True, "num_layers": 1, "num_directions": directions}
        attrs |= {"input_size": weights[0].shape[2], "hidden_size": hidden}
    return emit.add_multi(kind, x, *weights, *state, outputs=1 + len(state), **attrs)


def lstm(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, state: Sequence[Tensor], *, order: str
) -> list[Tensor]:
    """One plain layer, forwards. `order` spells that of the gates in the weights, as in "ifco"."""

    def stacked(weight: Tensor) -> Tensor:
        gates = emit.split_evenly(weight, 0, 4)
        return emit.concat([gates[order.index(gate)] for gate in "iofc"], 0)

    operands = [stacked(w), stacked(r), emit.concat([stacked(bias), bias * 0], 0), *state]
    operands = [emit.unsqueeze(operand, [0]) for operand in operands]
    y, *finals = primitive("LSTM", x, operands[:3], operands[3:])
    return [emit.squeeze(y, [1]), *(emit.squeeze(final, [0]) for final in finals)]


@dataclass
class Cell:
    """One direction of a layer. Its gates lie one after the other along the weights' first axis.

    Their order is input, output, forget, cell for an LSTM, and update, reset, candidate for a GRU.
    """

    kind: str
    w: Tensor
    r: Tensor
    bias: Tensor
    state_bias: Tensor | float
    functions: Sequence[Function]
    """The activations of the gates, the candidate and an LSTM's cell state. An RNN has one."""
    gate_clip: float | None = None
    resets_late: bool = False
    """Whether a GRU's reset gate multiplies after the product with `r`."""
    couples_gates: bool = False
    """Whether an LSTM forgets as much as it admits."""
    peepholes: Sequence[Tensor] = ()
    """The peephole weights of the input, output and forget gates."""
    norms: Sequence[tuple[Tensor, Tensor]] = ()
    """The gain and the bias of each gate's layer normalisation."""
    cell_clip: float | None = None
    projection: Function | None = None

    def run(
        self,
        x: Tensor,
        state: Sequence[Tensor],
        *,
        most_unrolled: int,
        lengths: Tensor | None = None,
        is_backwards: bool = False,
    ) -> list[Tensor]:
        """The output at every step of [time, batch, features], then the last state.

        A sequence that is longer than `most_unrolled`, or of open length, becomes a loop.
        """
        advance = getattr(self, f"_{self.kind.lower()}")
        drive = emit.matmul(x, self.w, transpose_b=True) + self.bias
        sequences = self._gates_and_candidate(drive) if self.kind == "GRU" else [drive]
        count = len(state) + len(sequences)
        if lengths:
            times = emit.along(emit.arange(emit.dim(x, 0)), 0, 3)
            sequences.append(times < emit.unsqueeze(lengths, [1]))

        def step(*operands: Tensor) -> list[Tensor]:
            old, is_running = operands[: len(state)], operands[count:]
            new: list[Tensor] = advance(*operands[len(state) : count], *old)
            if not is_running:
                return [*new, new[0]]
            kept = [emit.where(is_running[0], *pair) for pair in zip(new, old, strict=True)]
            return [*kept, emit.where(is_running[0], new[0], 0)]

        if is_backwards:
            sequences = [emit.flip(sequence, 0) for sequence in sequences]
        if 0 < x.shape[0] <= most_unrolled:
            rows, finals = [], list(state)
            for operands in zip(*map(_steps, sequences), strict=True):
                *finals, row = step(*finals, *operands)
                rows.append(row)
            y = emit.add("Stack", *rows, axis=0) if rows[1:] else emit.unsqueeze(rows[0], [0])
        else:
            finals, (y,) = loops.scan(step, state, sequences)
        if lengths:  # a sequence with no steps has no last state
            has_steps = emit.unsqueeze(lengths > 0, [1])
            finals = [emit.where(has_steps, final, 0) for final in finals]
        return [emit.flip(y, 0) if is_backwards else y, *finals]

    def _from_state(self, h: Tensor) -> Tensor:
        return emit.matmul(h, self.r, transpose_b=True) + self.state_bias

    def _gate(self, function: int, x: Tensor, position: int = 0) -> Tensor:
        if self.norms:
            axes = {"begin_norm_axis": 1, "begin_params_axis": 1, "elementwise_affine": True}
            x = emit.add("LayerNormFusion", x, *self.norms[position], epsilon=_NORM_EPSILON, **axes)
        return self.functions[function](limited(x, self.gate_clip))

    def _rnn(self, gates: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(0, gates + self._from_state(h))]

    def _gates_and_candidate(self, x: Tensor) -> list[Tensor]:
        hidden = emit.dim(self.r, 1)
        return emit.split(x, -1, [hidden * 2, hidden])

    def _gru(self, gates: Tensor, candidate: Tensor, h: Tensor) -> list[Tensor]:
        from_state = self._gates_and_candidate(self._from_state(h))
        update, reset = parts(self._gate(0, gates + from_state[0]), 2)
        if self.resets_late:
            memory = reset * from_state[1]
        else:
            last_rows = emit.cut(self.r, 0, emit.dim(h, 1) * 2, None)
            memory = emit.matmul(reset * h, last_rows, transpose_b=True)
            memory = memory + parts(emit.as_tensor(self.state_bias), 3)[2]
        candidate = self._gate(1, candidate + memory)
        return [candidate + update * (h - candidate)]

    def _lstm(self, gates: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        admit, show, forget, candidate = parts(gates + self._from_state(h), 4)
        if peep := self.peepholes:
            admit, forget = admit + peep[0] * c, forget + peep[2] * c
        admit = self._gate(0, admit)
        forget = 1 - admit if self.couples_gates else self._gate(0, forget, 2)
        c = limited(forget * c + admit * self._gate(1, candidate, 3), self.cell_clip)
        h = self._gate(0, show + peep[1] * c if peep else show, 1) * self.functions[2](c)
        return [self.projection(h) if self.projection else h, c]


def _steps(sequence: Tensor) -> list[Tensor]:
    if (count := sequence.shape[0]) == 1 or sequence.dtype.kind != "f":
        return [emit.gather(sequence, time, 0) for time in range(count)]
    return emit.add_multi("Unstack", sequence, outputs=count, axis=0)


def side_by_side(ahead: Cell, back: Cell) -> Cell:
    """One cell for the joined inputs and states of two, which takes half as many nodes a step."""

    def joined(a: Tensor, b: Tensor) -> Tensor:
        if a.ndim == 2:  # neither reads the other's half
            a, b = emit.pad_axis(a, 1, 0, b.shape[1]), emit.pad_axis(b, 1, a.shape[1], 0)
        gates = zip(*(emit.split_evenly(x, 0, GATES[ahead.kind]) for x in (a, b)), strict=True)
        return emit.concat([half for gate in gates for half in gate], 0)

    names = "w", "r", "bias", "state_bias"
    weights: Any = {name: joined(getattr(ahead, name), getattr(back, name)) for name in names}
    return replace(ahead, **weights)


def parts(x: Tensor, count: int) -> list[Tensor]:
    return emit.split(x, -1, [emit.dim(x, -1) / count] * count)


def limited(x: Tensor, limit: float | None) -> Tensor:
    return emit.clamp(x, -limit, limit) if limit else x
