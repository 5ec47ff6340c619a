"""`interpret`: running a plan step by step, for a watcher or where nothing in it is compiled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeAlias

from opulate.kernels.plan import If, Instruction, Operation, While
from opulate.registry.site import Call
from opulate.runtime.arena import Arena

StepWatcher: TypeAlias = Callable[[Operation, Call, Arena], None]
"""Given each operation, the call that runs it, and the memory. It must make the call."""


class Machine(Protocol):
    """The part of a linked plan that the interpreter needs."""

    arena: Arena

    def execute(self, operation: Operation) -> None: ...
    def make_room(self, iteration: int) -> None: ...
    def count_calls(self, more: int) -> None: ...


def interpret(body: Iterable[Instruction], machine: Machine, watcher: StepWatcher | None) -> None:
    for instruction in body:
        if isinstance(instruction, If):
            is_true = machine.arena.array(instruction.condition)
            interpret(instruction.then if is_true else instruction.otherwise, machine, watcher)
        elif isinstance(instruction, While):
            _loop(instruction, machine, watcher)
        else:
            assert isinstance(instruction, Operation)
            if watcher:
                watcher(instruction, partial(machine.execute, instruction), machine.arena)
            else:
                machine.execute(instruction)


def _loop(loop: While, machine: Machine, watcher: StepWatcher | None) -> None:
    arena = machine.arena
    counter = arena.array(loop.counter.cell)
    condition = True if loop.condition is None else arena.array(loop.condition)
    count = None if loop.count is None else arena.number(loop.count)
    for iteration in itertools.count():
        counter[()] = iteration
        if loop.site:
            machine.count_calls(2)
        interpret(loop.test, machine, watcher)
        if iteration == count or not condition:
            return
        if loop.stacks:
            machine.make_room(iteration)
        interpret(loop.body, machine, watcher)
