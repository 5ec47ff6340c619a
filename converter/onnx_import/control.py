"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.converter.onnx_import import flow, move
from opulate.converter.onnx_import.table import Body, OnnxNode, reg_onnx_import
from opulate.converter.onnx_import.values import Value, const
from opulate.schema.errors import ConversionError


@reg_onnx_import("If")
def choose(
    node: OnnxNode, condition: Value, *, then_branch: Body, else_branch: Body
) -> list[Value]:
    return flow.branch(condition, then_branch, else_branch)


@reg_onnx_import("Loop")
def loop(
    node: OnnxNode,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Body,
) -> list[Value]:
    def turn(
        index: Value, flag: Value, state: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        # Some exporters declare these two as vectors of one element.
        index, flag = (
            move.unsqueeze(v, range(r))
            for v, r in zip((index, flag), body.input_ranks, strict=False)
        )
        go_on, *results = body(index, flag, *state)
        return go_on, results[: len(state)], results[len(state) :]

    # With no condition given, ONNX says to ignore the body's; but runtimes heed it.
    run = flow.loop if all(isinstance(value, Value) for value in initial) else flow.unroll
    finals, stacks = run(count, condition or const(True), initial, turn)
    return finals + stacks


@reg_onnx_import("Scan")
def scan(
    node: OnnxNode,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def over(*operands: Value) -> list[Value]:
        sequences = list(operands[-num_scan_inputs:])
        for position, axis in enumerate(scan_input_axes):
            sequences[position] = move.move_axis(sequences[position], axis, 0)
        for position, is_reversed in enumerate(scan_input_directions or directions):
            if is_reversed:
                sequences[position] = move.flip(sequences[position], 0)
        finals, stacks = flow.scan(body, operands[:-num_scan_inputs], sequences)
        for position, is_reversed in enumerate(scan_output_directions):
            if is_reversed:
                stacks[position] = move.flip(stacks[position], 0)
        for position, axis in enumerate(scan_output_axes):
            stacks[position] = move.move_axis(stacks[position], 0, axis)
        return finals + stacks

    if node.opset >= 9:
        return over(*inputs)
    # In opset 8 everything has a batch axis in front, and the first input gives lengths.
    if inputs[0] is not None:
        raise ConversionError("sequence_lens is not supported")
    return flow.scan(over, [], inputs[1:])[1]
