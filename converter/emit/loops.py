"""Branches, loops and scans over tensors, as the `If` and `While` nodes of the active graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opulate.base.errors import ConversionError, ModelError
from opulate.converter import emit
from opulate.graph import Subgraph, Tensor
from opulate.graph.control.nodes import If, While
from opulate.graph.infer.inference import declared_spec
from opulate.graph.infer.join import Join, is_alike
from opulate.registry import TensorSpec
from opulate.schema.dtypes import BOOL, UNRANKED

T = TypeVar("T")

Iteration: TypeAlias = Callable[[Tensor, Tensor, list[Any]], tuple[Tensor, list[Any], list[Tensor]]]
"""(index, condition, state) to (condition, state, the items to stack)."""


def _spec(x: Any) -> TensorSpec:
    if not isinstance(x, Tensor):
        raise ConversionError("only tensors can leave a branch or be carried by a loop")
    return declared_spec(x, emit.graph().spec(x).shape)


def _variable(spec: TensorSpec, like: Tensor) -> Tensor:
    """A tensor that a branch or a loop gives its value."""
    if like.stored and like.stored.is_description:
        return copy.copy(like)
    tensor = Tensor("", UNRANKED, spec.dtype, quant=like.quant if spec.quant else ())
    return emit.graph().declare(tensor, spec.shape)


def _joined(join: Join, a: Tensor, b: Tensor) -> TensorSpec:
    """The two widths of an integer or a float end up as one."""
    first, second = _spec(a), _spec(b)
    if first.dtype.kind != second.dtype.kind or first.quant != second.quant:
        raise ModelError(f"expected one type and scale on both paths, found {first} and {second}")
    dtype = np.promote_types(first.dtype, second.dtype)
    return join(declared_spec(Tensor(dtype=dtype, quant=a.quant), first.shape), second)


def _named(tensors: Sequence[Tensor], name: str) -> list[Tensor]:
    for position, tensor in enumerate(tensors):
        tensor.name = f"{name}:{position}"
    return list(tensors)


def branch(
    condition: Tensor, then: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]
) -> list[Tensor]:
    condition, graph = emit.scalar(condition), emit.graph()
    if (known := condition.data) is not None:
        return then() if known else otherwise()
    name, arms = graph.fresh_name(), []
    for arm in (then, otherwise):
        with graph.block() as steps:
            arms.append(Subgraph(name, [], arm(), steps))
    first, second = (arm.outputs for arm in arms)
    if len(first) != len(second):
        raise ConversionError(f"its branches have {len(first)} and {len(second)} outputs")
    outputs = [_variable(_joined(Join(), a, b), a) for a, b in zip(first, second, strict=True)]
    graph.steps.append(If(name, [condition], arms, _named(outputs, name)))
    return outputs


def _settled(
    initial: Sequence[Tensor], body: Callable[[list[Tensor]], tuple[list[Tensor], T]]
) -> tuple[Subgraph, T]:
    """`body` on a state of which is assumed only what still holds at the end of an iteration."""
    joins, specs = [Join() for _ in initial], list(map(_spec, initial))
    while True:
        state = list(map(_variable, specs, initial))
        with emit.graph().block() as steps:
            updated, rest = body(state)
        if len(updated) != len(state):
            raise ConversionError(f"it carries {len(state)} values, but gives {len(updated)}")
        assumed, specs = specs, list(map(_joined, joins, state, updated))
        if all(is_alike(a, b) and a.dtype == b.dtype for a, b in zip(assumed, specs, strict=True)):
            return Subgraph("", state, list(updated), steps), rest


def _add_loop(
    name: str,
    initial: Sequence[Tensor],
    test: Callable[..., Tensor],
    body: Subgraph,
    stacks: Sequence[Tensor] = (),
) -> list[Tensor]:
    graph, state = emit.graph(), _named(body.inputs, f"{name}/state")
    with graph.block() as steps:
        condition = Subgraph(name, state, [test(*state)], steps)
    finals = [copy.copy(x) if x.stored else _variable(_spec(x), x) for x in state]
    operands = [*initial, *(emit.const(0) for _ in stacks)]
    graph.steps.append(While(name, operands, [condition, body], _named([*finals, *stacks], name)))
    return finals


def while_loop(
    test: Callable[..., Tensor], body: Callable[..., list[Tensor]], initial: Sequence[Tensor]
) -> list[Tensor]:
    """`state = initial; while test(*state): state = body(*state)`."""
    name = emit.graph().fresh_name()
    return _add_loop(name, initial, test, _settled(initial, lambda x: (body(*x), None))[0])


def for_loop(
    count: Tensor | None, condition: Tensor, initial: Sequence[Tensor], iterate: Iteration
) -> tuple[list[Tensor], list[Tensor]]:
    """The last state and the stacks, after `count` iterations or once the condition fails."""
    graph, start = emit.graph(), emit.scalar(condition)
    name, count = graph.fresh_name(), count and emit.saturated(emit.scalar(count))
    is_counted = emit.is_all(start, True)  # so that the condition need not be carried

    def body(carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        index, flag, *state = carried
        go_on, updated, items = iterate(index, start if is_counted else flag, state)
        return [index + 1, emit.scalar(go_on), *updated], items

    def test(index: Tensor, *carried: Tensor) -> Tensor:
        tests = ([index < count] if count else []) + ([] if is_counted else [carried[0]])
        return tests[0] & tests[1] if len(tests) > 1 else tests[0]

    firsts = [emit.const(0), emit.cast(start, BOOL), *initial]
    block, items = _settled(firsts, body)
    if is_counted and not emit.is_all(block.outputs[1], True):
        is_counted = False
        block, items = _settled(firsts, body)
    if is_counted:
        if count is None:
            raise ConversionError("it never ends")
        del firsts[1], block.inputs[1], block.outputs[1]
    length = max(count.data.item(), 0) if is_counted and count and count.data is not None else -1
    shapes = [(length, *emit.known_shape(item)) for item in items]
    stacks = [_variable(_spec(x).with_shape(s), x) for x, s in zip(items, shapes, strict=True)]
    block.outputs += items
    return _add_loop(name, firsts, test, block, stacks)[len(firsts) - len(initial) :], stacks


def scan(
    step: Callable[..., list[Tensor]], initial: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step(*state, *rows)` down the first axis. It returns the new state, then its items."""

    def iterate(
        index: Tensor, flag: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        results = step(*state, *(emit.gather(sequence, index, 0) for sequence in sequences))
        return flag, results[: len(state)], results[len(state) :]

    return for_loop(emit.dim(sequences[0], 0), emit.const(True), initial, iterate)
