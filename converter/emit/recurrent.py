"""LSTM, GRU and RNN: the primitives where they fit, and otherwise the cell's own arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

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
        sequences = [emit.matmul(x, self.w, transpose_b=True) + self.bias]
        if lengths:
            times = emit.along(emit.arange(emit.dim(x, 0)), 0, 3)
            sequences.append(times < emit.unsqueeze(lengths, [1]))

        def step(*operands: Tensor) -> list[Tensor]:
            old, (gates, *is_running) = operands[: len(state)], operands[len(state) :]
            new: list[Tensor] = advance(gates, *old)
            if not is_running:
                return [*new, new[0]]
            kept = [emit.where(is_running[0], *pair) for pair in zip(new, old, strict=True)]
            return [*kept, emit.where(is_running[0], new[0], 0)]

        if is_backwards:
            sequences = [emit.flip(sequence, 0) for sequence in sequences]
        if 0 < x.shape[0] <= most_unrolled:
            rows, finals = [], list(state)
            for time in range(x.shape[0]):
                *finals, row = step(*finals, *(emit.gather(s, time, 0) for s in sequences))
                rows.append(row)
            y = emit.stack(rows, 0)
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

    def _gru(self, gates: Tensor, h: Tensor) -> list[Tensor]:
        (update, reset, candidate), from_state = parts(gates, 3), parts(self._from_state(h), 3)
        update, reset = self._gate(0, update + from_state[0]), self._gate(0, reset + from_state[1])
        if self.resets_late:
            memory = reset * from_state[2]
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


def parts(x: Tensor, count: int) -> list[Tensor]:
    return emit.split(x, -1, [emit.dim(x, -1) / count] * count)


def limited(x: Tensor, limit: float | None) -> Tensor:
    return emit.clamp(x, -limit, limit) if limit else x
