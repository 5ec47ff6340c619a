"""Recurrent layers. One that takes a step carries state; one over a sequence only if asked."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit.recurrent import Cell, Function, limited, primitive
from opulate.converter.importers.tflite.activations import activated
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import, require
from opulate.converter.importers.tflite.variables import Variable
from opulate.graph import Tensor
from opulate.schema import Record

_LONGEST_UNROLLED = 2048
_LSTM_WEIGHTS = 17
"""How many inputs describe one direction: weights, peepholes, biases and projection."""


@reg_tflite_import("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(op: TfliteOperator, x: Tensor, *operands: Tensor | None) -> Tensor:
    options = op.options("UnidirectionalSequenceLSTMOptions")
    require(len(operands) in (19, 23), f"expected 20 or 24 inputs, found {len(operands) + 1}")
    require(not options["diagonal_recurrent_tensors"], "diagonal recurrent weights do not convert")
    cell = _cell(operands[:_LSTM_WEIGHTS], operands[19:], options)
    return _sequence(op, cell, x, list(filter(None, operands[_LSTM_WEIGHTS:19])), options)


@reg_tflite_import("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: TfliteOperator, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    options = op.options("BidirectionalSequenceLSTMOptions")
    require(len(operands) == 47, f"expected 48 inputs, found {len(operands) + 1}")
    require(not any(operands[38:]), "an auxiliary input does not convert")
    require(not op._graph.keeps_state, "a layer that runs both ways cannot keep its state")
    _check_start(*operands[2 * _LSTM_WEIGHTS : 38])
    ahead, back = (
        _cell(operands[start : start + _LSTM_WEIGHTS], (), options) for start in (0, _LSTM_WEIGHTS)
    )
    x = _time_major(x, options)
    results = [_run(ahead, x, options), emit.flip(_run(back, emit.flip(x, 0), options), 0)]
    if options["merge_outputs"]:
        results = [emit.concat(results, 2)]
    return [_time_major(y, options) for y in results]


@reg_tflite_import("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    op: TfliteOperator, x: Tensor, weight: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor
) -> Tensor:
    options = op.options("SequenceRNNOptions")
    cell = Cell("RNN", weight, recurrent, bias, 0, [_function(options)])
    return _sequence(op, cell, x, [state], options)


@reg_tflite_import("RNN")
def rnn_step(
    op: TfliteOperator, x: Tensor, weight: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor
) -> Tensor:
    cell = Cell("RNN", weight, recurrent, bias, 0, [_function(op.options("RNNOptions"))])
    return _step(op, cell, x, [state])


@reg_tflite_import("LSTM")
def lstm_step(op: TfliteOperator, x: Tensor, *operands: Tensor | None) -> Tensor:
    options, state = op.options("LSTMOptions"), list(filter(None, operands[_LSTM_WEIGHTS:19]))
    require(options["kernel_type"] == "FULL", "only the FULL kernel converts")
    require(len(operands) in (19, 23), f"expected 20 or 24 inputs, found {len(operands) + 1}")
    return _step(op, _cell(operands[:_LSTM_WEIGHTS], operands[19:], options), x, state)


@reg_tflite_import("SVDF")
def svdf(
    op: TfliteOperator,
    x: Tensor,
    features: Tensor,
    times: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
) -> Tensor:
    """Each filter weighs its own last few responses, and `rank` filters make a unit."""
    if state is None:
        raise ConversionError("it has no state")
    options, (variable, memory) = op.options("SVDFOptions"), _carried(op, state)
    older = emit.cut(emit.reshape(memory, [0, *times.shape]), 2, 1, None)
    newest = emit.unsqueeze(emit.add("FullConnection", x, features), [2])
    window = emit.concat([older, newest], 2)
    variable.assigned = emit.reshape(window, memory.shape)
    by_unit = emit.reshape(window * times, [0, -1, options["rank"] * times.shape[1]])
    y = emit.reduce("Sum", by_unit, [2])
    return _function(options)(y + bias if bias else y)


def _check_start(*state: Tensor | None) -> None:
    is_zero = all(emit.is_all(tensor, 0) for tensor in state if tensor)
    require(is_zero, "its first state is given, and only a state that starts at zero converts")


def _carried(op: TfliteOperator, state: Tensor) -> tuple[Variable, Tensor]:
    require(state.is_constant and not state.quant, "its state must be a float variable")
    variable = op._variables.named(state, state.name)
    variable.initial, variable.changes = state, True
    return variable, op._variables.read(variable, state)


def _sequence(
    op: TfliteOperator, cell: Cell, x: Tensor, state: Sequence[Tensor], options: Record
) -> Tensor:
    x = _time_major(x, options)
    if op._graph.keeps_state:
        return _time_major(_carrying(op, cell, x, state), options)
    _check_start(*state)
    op._graph.has_open_choice = op._graph.keeps_state is None
    return _time_major(_run(cell, x, options), options)


def _step(op: TfliteOperator, cell: Cell, x: Tensor, state: Sequence[Tensor]) -> Tensor:
    return emit.squeeze(_carrying(op, cell, emit.unsqueeze(emit.with_rank(x, 2), [0]), state), [0])


def _carrying(op: TfliteOperator, cell: Cell, x: Tensor, state: Sequence[Tensor]) -> Tensor:
    variables, values = zip(*(_carried(op, tensor) for tensor in state), strict=True)
    y, *updated = cell.run(x, values, most_unrolled=_LONGEST_UNROLLED)
    for variable, value in zip(variables, updated, strict=True):
        variable.assigned = value
    return y


def _time_major(x: Tensor, options: Record) -> Tensor:
    """`x` from the file's layout to [time, batch, features], or back."""
    return emit.transpose(x, [0, 1, 2] if options["time_major"] else [1, 0, 2])


def _function(options: Record) -> Function:
    return partial(activated, name=options["fused_activation_function"])


def _cell(
    tensors: Sequence[Tensor | None], gains: Sequence[Tensor | None], options: Record
) -> Cell:
    def gates(four: Sequence[Tensor | None], what: str, mirror: int = -1) -> list[Tensor]:
        """From the file's order. With no input gate it is 1 - forget, which mirrors a sigmoid."""
        admit, forget, candidate, show = four
        if not (forget and candidate and show and (admit or tensors[0] is None)):
            raise ConversionError(f"one of its gates lacks a {what}")
        found = [admit if admit and tensors[0] else forget * mirror, show, forget, candidate]
        require(len({x.shape for x in found}) == 1, f"the shapes of its gates' {what}s do not fit")
        return found

    def projected(h: Tensor) -> Tensor:
        y = emit.add("FullConnection", h, *filter(None, tensors[15:17]))
        return limited(y, max(options["proj_clip"], 0))

    biases, sigmoid = gates(tensors[11:15], "bias"), partial(emit.activation, "SIGMOID")
    peepholes = [*tensors[8:10], tensors[10], tensors[10]]
    return Cell(
        "LSTM",
        emit.concat(gates(tensors[:4], "weight"), 0),
        emit.concat(gates(tensors[4:8], "recurrent weight"), 0),
        emit.concat(biases, 0) * (not any(gains)),  # under layer normalisation it comes after
        0,
        [sigmoid, _function(options), _function(options)],
        peepholes=gates(peepholes, "peephole") if any(peepholes) else (),
        norms=list(zip(gates(gains, "gain", 1), biases, strict=True)) if any(gains) else (),
        cell_clip=max(options["cell_clip"], 0),
        projection=projected if tensors[15] else None,
    )


def _run(cell: Cell, x: Tensor, options: Record) -> Tensor:
    widths = [cell.r.shape[1], cell.r.shape[0] // 4][: 1 + (cell.kind == "LSTM")]
    state = [emit.full([emit.dim(x, 1), width], 0.0) for width in widths]
    # The cell state grows by less than 1 a step, so a short sequence never meets the clip.
    is_unclipped = not cell.cell_clip or 0 <= x.shape[0] <= cell.cell_clip
    is_usual = cell.kind == "LSTM" and options["fused_activation_function"] == "TANH"
    if not (is_usual and is_unclipped) or cell.peepholes or cell.norms or cell.projection:
        return cell.run(x, state, most_unrolled=_LONGEST_UNROLLED)[0]
    bias = emit.pad_axis(cell.bias, 0, 0, cell.bias.size)
    weights, state = (
        [emit.unsqueeze(v, [0]) for v in vs] for vs in ([cell.w, cell.r, bias], state)
    )
    return emit.squeeze(primitive("LSTM", x, weights, state)[0], [1])
