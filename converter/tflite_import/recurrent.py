"""Recurrent layers over a whole sequence. Their state starts from zero in every run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opulate.converter.tflite_import.lowering import activated, clip, extent_of
from opulate.converter.tflite_import.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor
from opulate.schema import Record
from opulate.schema.dtypes import FLOAT32, Array

_LONGEST_UNROLLED = 2048
_NORM_EPSILON = 1e-8
_LSTM_WEIGHTS = 17
"""How many inputs describe one direction: weights, peepholes, biases and projection."""


@dataclass(frozen=True)
class _Gate:
    weight: Array
    recurrent: Array
    bias: Array
    peephole: Array | None
    norm: Array | None


@dataclass(frozen=True)
class _Cell:
    gates: dict[str, _Gate]
    """In the file's order: input, forget, cell, output. With no input gate it is 1 - forget."""
    projection: list[Array]
    """Nothing, a weight, or a weight and a bias."""
    options: Record

    def is_plain(self, steps: int) -> bool:
        """Whether the LSTM primitive computes this cell, for a sequence of `steps`."""
        # The cell state grows by less than 1 a step, so a short sequence never meets the clip.
        limit = self.options["cell_clip"]
        return (
            len(self.gates) == 4
            and all(gate.peephole is None and gate.norm is None for gate in self.gates.values())
            and not self.projection
            and self.options["fused_activation_function"] == "TANH"
            and (limit <= 0 or 0 <= steps <= limit)
        )


@reg_tflite_import("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(op: TfliteOperator, x: Tensor, *operands: Tensor | None) -> Tensor:
    options = op.options("UnidirectionalSequenceLSTMOptions")
    require(len(operands) in (19, 23), f"expected 20 or 24 inputs, found {len(operands) + 1}")
    require(not options["diagonal_recurrent_tensors"], "diagonal recurrent weights do not convert")
    cell = _cell(op, operands[:_LSTM_WEIGHTS], operands[19:], options)
    return _time_major(op, _lstm(op, _time_major(op, x, options), cell), options)


@reg_tflite_import("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: TfliteOperator, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    options = op.options("BidirectionalSequenceLSTMOptions")
    require(len(operands) == 47, f"expected 48 inputs, found {len(operands) + 1}")
    require(not any(operands[38:]), "an auxiliary input does not convert")
    ahead, back = (
        _cell(op, operands[start : start + _LSTM_WEIGHTS], (), options)
        for start in (0, _LSTM_WEIGHTS)
    )
    x = _time_major(op, x, options)
    backwards = op.add("ReverseV2", _lstm(op, op.add("ReverseV2", x, axis=0), back), axis=0)
    results = [_lstm(op, x, ahead), backwards]
    if options["merge_outputs"]:
        results = [op.add("Concat", *results, axis=2)]
    return [_time_major(op, y, options) for y in results]


@reg_tflite_import("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    op: TfliteOperator, x: Tensor, weight: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor
) -> Tensor:
    options = op.options("SequenceRNNOptions")

    def step(drive: Tensor, previous: Sequence[Tensor]) -> list[Tensor]:
        if previous:
            drive = op.add("AddFusion", drive, op.add("FullConnection", previous[0], recurrent))
        return [activated(op, drive, options["fused_activation_function"])]

    x = _time_major(op, x, options)
    drives = op.add("FullConnection", x, weight, bias, use_axis=True, axis=2)
    return _time_major(op, _unrolled(op, drives, op.extent(x, 0), step), options)


def _time_major(op: TfliteOperator, x: Tensor, options: Record) -> Tensor:
    """`x` from the file's layout to [time, batch, features], or back."""
    if options["time_major"]:
        return x
    y = op.add("Transpose", x, [1, 0, 2])
    if len(x.shape) == 3:
        op.declare(y, (x.shape[1], x.shape[0], x.shape[2]))
    return y


def _cell(
    op: TfliteOperator,
    tensors: Sequence[Tensor | None],
    norm_tensors: Sequence[Tensor | None],
    options: Record,
) -> _Cell:
    values = [op.constant(t, "each weight") if t else None for t in (*tensors, *norm_tensors)]
    peepholes = [values[8], values[9], None, values[10]]
    norms = values[_LSTM_WEIGHTS:] or [None] * 4
    gates = {}
    for i, name in enumerate(("input", "forget", "cell", "output")):
        weight, recurrent, bias = values[i], values[4 + i], values[11 + i]
        if weight is None or recurrent is None or bias is None:
            require(name == "input" and weight is None, f"its {name} gate lacks a weight or bias")
            continue
        gate = gates[name] = _Gate(weight, recurrent, bias, peepholes[i], norms[i])
        first = next(iter(gates.values()))
        shapes = [(g.weight.shape, g.recurrent.shape, g.bias.shape) for g in (gate, first)]
        fits = weight.ndim == recurrent.ndim == 2 and weight.shape[:1] == bias.shape
        require(fits and shapes[0] == shapes[1], f"the shapes of its {name} gate do not fit")
    projection = [] if values[15] is None else [v for v in values[15:17] if v is not None]
    return _Cell(gates, projection, options)


def _lstm(op: TfliteOperator, x: Tensor, cell: _Cell) -> Tensor:
    op.rank(x, 3)
    if cell.is_plain(x.shape[0]):
        return _lstm_primitive(op, x, cell)

    gates = cell.gates.values()
    weight = np.concatenate([gate.weight for gate in gates])
    recurrent = Tensor.constant(np.concatenate([gate.recurrent for gate in gates]), op.name)
    # Under layer normalisation the bias comes after it.
    bias = np.concatenate([gate.bias * (gate.norm is None) for gate in gates])
    projection = [Tensor.constant(part, op.name) for part in cell.projection]

    def step(drive: Tensor, previous: Sequence[Tensor]) -> list[Tensor]:
        if previous:
            drive = op.add("AddFusion", drive, op.add("FullConnection", previous[0], recurrent))
        parts = op.add_multi("Split", drive, outputs=len(gates), output_num=len(gates), axis=1)
        drives = dict(zip(cell.gates, parts, strict=True))
        hidden, memory = _lstm_step(op, cell, drives, previous[1] if previous else None)
        if projection:
            hidden = _limited(op, op.add("FullConnection", hidden, *projection), cell, "proj_clip")
        return [hidden, memory]

    require(x.shape[0] >= 0, "this kind of cell is unrolled, so fix the length of its input")
    drives = op.add("FullConnection", x, weight, bias, use_axis=True, axis=2)
    return _unrolled(op, drives, op.extent(x, 0), step)


def _lstm_step(
    op: TfliteOperator, cell: _Cell, drives: dict[str, Tensor], old: Tensor | None
) -> tuple[Tensor, Tensor]:
    activation = cell.options["fused_activation_function"]

    def opening(name: str, memory: Tensor | None) -> Tensor:
        gate, x = cell.gates[name], drives[name]
        if gate.peephole is not None and memory is not None:
            x = op.add("AddFusion", x, op.add("MulFusion", memory, gate.peephole))
        if gate.norm is not None:
            axes = {"begin_norm_axis": 1, "begin_params_axis": 1, "elementwise_affine": True}
            x = op.add("LayerNormFusion", x, gate.norm, gate.bias, epsilon=_NORM_EPSILON, **axes)
        if name == "cell":
            return activated(op, x, activation)
        return op.add("Activation", x, activation_type="SIGMOID")

    forget = opening("forget", old)
    admit = opening("input", old) if "input" in drives else op.add("SubFusion", 1.0, forget)
    memory = op.add("MulFusion", admit, opening("cell", None))
    if old is not None:
        memory = op.add("AddFusion", memory, op.add("MulFusion", forget, old))
    memory = _limited(op, memory, cell, "cell_clip")
    return op.add("MulFusion", opening("output", memory), activated(op, memory, activation)), memory


def _limited(op: TfliteOperator, x: Tensor, cell: _Cell, option: str) -> Tensor:
    limit = cell.options[option]
    return clip(op, x, -limit, limit) if limit > 0 else x


def _lstm_primitive(op: TfliteOperator, x: Tensor, cell: _Cell) -> Tensor:
    gates = [cell.gates[name] for name in ("input", "output", "forget", "cell")]
    size, features = gates[0].weight.shape
    shape = op.add("Concat", [1], extent_of(op, x, 1), [size], axis=0)
    state = op.add("Fill", 0.0, shape)
    y, _, _ = op.add_multi(
        "LSTM",
        x,
        np.concatenate([gate.weight for gate in gates])[None],
        np.concatenate([gate.recurrent for gate in gates])[None],
        np.concatenate([*(gate.bias for gate in gates), np.zeros(4 * size, FLOAT32)])[None],
        state,
        state,
        outputs=3,
        has_bias=True,
        input_size=features,
        hidden_size=size,
        num_layers=1,
        num_directions=1,
    )
    return op.add("Squeeze", y, axis=1)


def _unrolled(
    op: TfliteOperator,
    drives: Tensor,
    steps: int,
    step: Callable[[Tensor, Sequence[Tensor]], list[Tensor]],
) -> Tensor:
    """`step(drive, state)` for each time. The state starts empty, and its first part is output."""
    require(
        0 < steps <= _LONGEST_UNROLLED, f"it needs unrolling, for 1 to {_LONGEST_UNROLLED} steps"
    )
    state: list[Tensor] = []
    results = []
    for drive in op.add_multi("Unstack", drives, outputs=steps, axis=0):
        state = step(drive, state)
        results.append(state[0])
    return op.add("Stack", *results, axis=0)
