"""Branches and loops over nested tuples of tensors, lists, numbers and other plain values.

Only what differs from path to path, or iteration to iteration, travels through the graph. So a
weight that a source hands round a loop is still a constant inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opulate.base.errors import ModelError
from opulate.converter import emit
from opulate.converter.emit import loops
from opulate.converter.emit.lists import Items
from opulate.graph import Tensor
from opulate.schema.dtypes import UNRANKED


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Items):
        return [value.length, value.rows, value.handle]
    if not isinstance(value, tuple | list):
        return [value]
    emit.graph().spend(len(value) // 16)  # a tuple that holds another twice doubles at each level
    found = [leaf for item in value for leaf in leaves(item)]
    emit.graph().spend(len(found) // 16)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def _rebuilt(value: Any, new: Iterator[Any]) -> Any:
    if isinstance(value, Items):
        return replace(value, length=next(new), rows=next(new), handle=next(new))
    if isinstance(value, tuple | list):
        return tuple([_rebuilt(item, new) for item in value])
    return next(new)


def _can_travel(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float)


def _differences(first: Any, second: Any) -> set[int]:
    """The positions of the leaves that differ, all of which have to be able to travel."""
    old, new = leaves(first), leaves(second)
    if list(map(_can_travel, old)) != list(map(_can_travel, new)):
        raise ModelError("its paths give values of different make-up")
    found = {at for at, (a, b) in enumerate(zip(old, new, strict=True)) if a is not b and a != b}
    if not all(_can_travel(old[at]) for at in found):
        raise ModelError("only tensors and numbers can differ from one path to another")
    return found


def _with(value: Any, replacements: dict[int, Tensor]) -> Any:
    return _rebuilt(value, (replacements.get(at, x) for at, x in enumerate(leaves(value))))


def branch(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if (known := emit.scalar(condition).data) is not None:
        return then() if known else otherwise()
    results: list[Any] = []

    def arm(compute: Callable[[], Any]) -> Callable[[], list[Tensor]]:
        def tensors() -> list[Tensor]:
            results.append(compute())
            return [emit.as_tensor(x) for x in leaves(results[-1]) if _can_travel(x)]

        return tensors

    joined = loops.branch(condition, arm(then), arm(otherwise))
    places = [at for at, leaf in enumerate(leaves(results[0])) if _can_travel(leaf)]
    differing = _differences(*results)
    return _with(
        results[0], {at: y for at, y in zip(places, joined, strict=True) if at in differing}
    )


class _Widened(Exception):
    """An iteration has changed more of the state than was assumed."""


def loop(test: Callable[..., Tensor], body: Callable[..., Any], initial: Sequence[Any]) -> Any:
    """`state = initial; while test(*state): state = body(*state)`."""
    start, places = list(initial), list[int]()
    written: dict[int, Items] = {}

    def state_of(carried: Sequence[Tensor]) -> Any:
        return _with(start, dict(zip(places, carried, strict=True)))

    def iterate(*carried: Tensor) -> list[Tensor]:
        state = state_of(carried)
        updated = body(*state)
        for at, (old, new) in enumerate(zip(state, updated, strict=True)):
            is_written = isinstance(new, Items) and new.handle and new.shape != UNRANKED
            if is_written and (not old.handle or old.shape != new.shape):
                written[at] = new
        if written:
            raise _Widened
        if more := _differences(state, updated).difference(places):
            places.extend(sorted(more))
            raise _Widened
        return [emit.as_tensor(leaves(updated)[at]) for at in places]

    while True:
        firsts = [emit.as_tensor(leaves(start)[at]) for at in places]
        try:
            return state_of(loops.while_loop(lambda *x: test(*state_of(x)), iterate, firsts))
        except _Widened:
            while written:
                at, items = written.popitem()
                start[at] = start[at].held(items.shape)
