"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import loops
from opulate.converter.importers.onnx.open_series import Packed, common_shape
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.converter.importers.onnx.values import Body, Series
from opulate.graph import Tensor
from opulate.schema.dtypes import INT64, Shape

_MOST_UNROLLED = 1024


@reg_onnx_import("If")
def choose(
    node: OnnxNode, condition: Tensor, *, then_branch: Body, else_branch: Body
) -> list[Tensor]:
    return loops.branch(condition, then_branch, else_branch)


@reg_onnx_import("Loop")
def loop(
    node: OnnxNode,
    count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: Body,
) -> list[Tensor]:
    def iterate(
        index: Tensor, flag: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        index = emit.cast(index, INT64)
        # Some exporters declare these two as vectors of one element.
        index, flag = (
            emit.unsqueeze(v, range(r))
            for v, r in zip((index, flag), body.input_ranks, strict=False)
        )
        go_on, *results = body(index, flag, *state)
        return go_on, results[: len(state)], results[len(state) :]

    # With no condition given, ONNX says to ignore the body's; but runtimes heed it.
    run = loops.for_loop
    if not all(isinstance(value, Tensor) for value in initial):
        is_short = count and count.data is not None and 0 < count.data.item() <= _MOST_UNROLLED
        run = _unrolled if is_short else _with_sequences
    finals, stacks = run(count, condition or emit.const(True), initial, iterate)
    return finals + stacks


def _unrolled(
    count: Tensor | None, condition: Tensor, initial: Sequence[Any], iterate: loops.Iteration
) -> tuple[list[Tensor], list[Tensor]]:
    """As `for_loop`, for a state with a sequence in it, whose items then stay apart."""
    assert count
    state, rows, go_on = list(initial), [], condition
    for index in range(emit.one_int(count, "the count")):
        if not emit.is_all(go_on, True):
            return _with_sequences(count, condition, initial, iterate)
        go_on, state, items = iterate(emit.const(index), emit.const(True), state)
        rows.append(items)
    return state, [emit.stack(column, 0) for column in zip(*rows, strict=True)]


def _with_sequences(
    count: Tensor | None, condition: Tensor, initial: Sequence[Any], iterate: loops.Iteration
) -> tuple[list[Tensor], list[Tensor]]:
    """As `for_loop`. A sequence that the body changes is packed, and carried as tensors.

    What its items look like shows only in the body, which is lowered until that is settled.
    """
    start, seen = list(initial), list(initial)

    def iterate_packed(
        index: Tensor, flag: Tensor, carried: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        state = _restored(start, carried)
        go_on, updated, items = iterate(index, flag, state)
        for at, (old, new) in enumerate(zip(state, updated, strict=True)):
            if new is not old and not isinstance(old, Tensor):
                seen[at] = _packed(new)
                updated[at] = seen[at] if isinstance(old, Packed) else old
        return go_on, _carried(updated), items

    while True:
        with emit.graph().block() as steps:
            finals, stacks = loops.for_loop(count, condition, _carried(start), iterate_packed)
        looser = [at for at, x in enumerate(start) if _item_shape(x) != _item_shape(seen[at])]
        if not looser:
            emit.graph().steps += steps
            return _restored(start, finals), stacks
        for at in looser:
            start[at] = _packed(start[at], like=seen[at])


def _item_shape(value: Any) -> Shape | None:
    return value.shape if isinstance(value, Packed) else None


def _packed(series: Any, like: Packed | None = None) -> Packed:
    if isinstance(series, Packed):
        return replace(series, shape=common_shape(series.shape, (like or series).shape))
    if not isinstance(series, Series) or not (like or series.items):
        raise ConversionError("a loop of open length can only append to a sequence")
    return Packed.of(series.items, like or series.items[0])


def _carried(state: Sequence[Any]) -> list[Tensor]:
    parts = ((x.elements, x.sizes) if isinstance(x, Packed) else (x,) for x in state)
    return [x for part in parts for x in part if isinstance(x, Tensor)]


def _restored(like: Sequence[Any], carried: Sequence[Tensor]) -> list[Any]:
    tensors = iter(carried)

    def restored(x: Any) -> Any:
        if isinstance(x, Packed):
            return Packed(next(tensors), next(tensors), x.shape)
        return next(tensors) if isinstance(x, Tensor) else x

    return list(map(restored, like))


@reg_onnx_import("Scan")
def scan(
    node: OnnxNode,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    def over(*operands: Tensor) -> list[Tensor]:
        sequences = list(operands[-num_scan_inputs:])
        for position, axis in enumerate(scan_input_axes):
            sequences[position] = emit.move_axis(sequences[position], axis, 0)
        for position, is_reversed in enumerate(scan_input_directions or directions):
            if is_reversed:
                sequences[position] = emit.flip(sequences[position], 0)
        finals, stacks = loops.scan(body, operands[:-num_scan_inputs], sequences)
        for position, is_reversed in enumerate(scan_output_directions):
            if is_reversed:
                stacks[position] = emit.flip(stacks[position], 0)
        for position, axis in enumerate(scan_output_axes):
            stacks[position] = emit.move_axis(stacks[position], 0, axis)
        return finals + stacks

    if node.opset >= 9:
        return over(*inputs)
    # In opset 8 everything has a batch axis in front, and the first input gives lengths.
    if inputs[0] is not None:
        raise ConversionError("sequence_lens is not supported")
    return loops.scan(over, [], inputs[1:])[1]
