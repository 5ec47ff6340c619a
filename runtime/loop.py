"""`Turn`: the body of a loop whose length only a run can tell, as one program that is repeated.

What one turn hands to the next stays in the program's buffers, so a turn costs a few microseconds
of Python.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opulate.base.dims import is_same
from opulate.base.errors import located
from opulate.base.sizes import Example, Sizes
from opulate.graph import Tensor
from opulate.registry import Closure, TensorSpec
from opulate.registry.control import Filling
from opulate.runtime.schedule import Scheduler
from opulate.runtime.select import read_only
from opulate.runtime.trace import Branch
from opulate.schema.dtypes import OBJECT, Array

_MOST_TURNS = 4096
_MOST_ITEM_BYTES = 1 << 24
"""Of what is collected before the executor has its turn, and checks the limits."""


class NoLoop(Exception):
    """The subgraph is no body of a loop that one program can run."""


class Turn:
    def __init__(
        self,
        subgraph: int,
        given: Mapping[Tensor, TensorSpec],
        branch: Branch | None,
        scheduler: Scheduler,
        example: Example,
    ) -> None:
        if branch is None or branch.place.left_behind or branch.place.flow.wanted:
            raise NoLoop
        fork, self.given = branch.fork, list(given.values())
        self.repeats_if = fork.if_true.subgraph == subgraph
        closures = fork.if_true, fork.if_false
        self.again, self.exit = closures if self.repeats_if else closures[::-1]
        self.condition, self.calls = fork.condition, len(branch.place.calls) + 1
        self.fillings = {s: s.value for s in self.again.arguments if isinstance(s.value, Filling)}
        added = (spec for f in self.fillings.values() for spec in (f.index, f.item))
        wanted = [self.condition, *self.again.arguments, *self.exit.arguments, *added]
        if not (branch.sites and self._feeds_itself(subgraph) and self._leaves_whole_lists()):
            raise NoLoop
        if any(spec.elements is not None for spec in wanted):
            raise NoLoop
        self.inputs = [spec for spec in self.given if spec.dtype != OBJECT]
        # The inputs are among the outputs, so that those which never change outlast a turn.
        computed = (s for s in (*self.inputs, *wanted) if s.dtype != OBJECT and s.value is None)
        self.outputs = list(dict.fromkeys(computed))
        sites = [site for site, _ in branch.sites]
        self.program = scheduler.program(
            sites, self.inputs, self.outputs, example, fuse=True, shapes_repeat=True, splits=False
        )

    def at(self, sizes: Sizes, scheduler: Scheduler) -> Loop:
        return Loop(self, sizes)

    def _feeds_itself(self, subgraph: int) -> bool:
        arguments = self.again.arguments
        is_same_call = self.again.subgraph == subgraph and len(arguments) == len(self.given)
        return is_same_call and all(map(_can_follow, self.given, arguments))

    def _leaves_whole_lists(self) -> bool:
        """Whether each list that the loop ends with is untouched, or has the last turn's item."""
        stale = [filling.items for filling in self.fillings.values()]
        lists = (spec for spec in self.exit.arguments if spec.dtype == OBJECT)
        return all((s in self.given or s in self.fillings) and s not in stale for s in lists)


@dataclass(frozen=True)
class Loop:
    """A turn at one set of sizes."""

    turn: Turn
    sizes: Sizes

    def run(self, arguments: Sequence[Any], most_calls: int) -> tuple[Closure, int]:
        """Take one turn or many. Return the call that comes next, and the calls made before it."""
        turn = self.turn
        values = dict(zip(turn.given, arguments, strict=True))
        with turn.program.lent(self.sizes) as instance:
            buffers = dict(zip(turn.outputs, instance.outputs, strict=True))
            for spec in turn.inputs:
                buffers[spec][...] = values[spec]
            logs = [
                _Log(_of(f.index, buffers), _of(f.item, buffers), [])
                for f in turn.fillings.values()
            ]
            item_bytes = 1 + sum(log.item.nbytes for log in logs)
            most = max(
                1, min(_MOST_TURNS, _MOST_ITEM_BYTES // item_bytes, most_calls // turn.calls)
            )
            count = self._repeat(instance.call, buffers, logs, most)
            goes_on = bool(buffers[turn.condition].item()) == turn.repeats_if
            closure = turn.again if goes_on else turn.exit
            found = {
                s: read_only(_of(s, buffers).copy()) for s in closure.arguments if s.dtype != OBJECT
            }
        for (spec, filling), log in zip(turn.fillings.items(), logs, strict=True):
            with located(filling.site):
                values[spec] = filling.fill(values[filling.items], log.additions)
        values |= found
        following = Closure(closure.subgraph, tuple(values[spec] for spec in closure.arguments))
        return following, count * turn.calls

    def _repeat(
        self,
        call: Callable[[], None],
        buffers: Mapping[TensorSpec, Array],
        logs: Sequence[_Log],
        most: int,
    ) -> int:
        turn, condition = self.turn, buffers[self.turn.condition]
        pairs = zip(turn.given, turn.again.arguments, strict=True)
        moves = [
            (buffers[old], _of(new, buffers))
            for old, new in pairs
            if old is not new and old in buffers
        ]
        overlap = any(np.may_share_memory(old, new) for old, _ in moves for _, new in moves)
        for count in range(1, most + 1):
            call()
            for index, item, additions in logs:
                additions.append((index.item(), item.copy()))
            if count == most or bool(condition.item()) != turn.repeats_if:
                break
            for old, new in [(old, new.copy()) for old, new in moves] if overlap else moves:
                old[...] = new
        return count


class _Log(NamedTuple):
    place: Array
    item: Array
    additions: list[tuple[int, Array]]


def _of(spec: TensorSpec, buffers: Mapping[TensorSpec, Array]) -> Array:
    return buffers[spec] if spec.value is None else np.asarray(spec.value)


def _can_follow(old: TensorSpec, new: TensorSpec) -> bool:
    """Whether the same program can take `new` on the next turn."""
    if old.dtype == OBJECT:
        return new is old or (isinstance(new.value, Filling) and new.value.items is old)
    return new.dtype == old.dtype and is_same(new.shape, old.shape)
