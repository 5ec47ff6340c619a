"""`Assembly`: a plan as the words that the native interpreter reads, with pointers still open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

from opulate.base.dims import linear_in
from opulate.kernels.common.buffers import Buffer, Pointer
from opulate.kernels.common.views import is_open, pointer_to
from opulate.kernels.jit import compiler
from opulate.kernels.jit.launches import CYCLES_TO_SHARE, split
from opulate.kernels.jit.target import current_target
from opulate.kernels.jit.team import INSTRUCTION_WORDS, PART_WORDS, Opcode, ProgramKernel
from opulate.kernels.plan import (
    Chain,
    Counter,
    HostCall,
    If,
    Instruction,
    Launch,
    Operation,
    Parallel,
    Plan,
    While,
)

Word: TypeAlias = int | Pointer
"""An int may be a `Dim`."""

_LINE_WORDS = 8
_JUMP_CYCLES = 32


class Assembly:
    """`calls` is where loops count against `max_calls`, and `last_row` bounds growing stacks."""

    def __init__(self, plan: Plan, calls: Pointer, last_row: Pointer) -> None:
        self.buffer = Buffer("temporary", 0, "program")
        self.words: list[Word] = []
        self.kernels: list[compiler.Code] = []
        """The kernels' code stays loaded for as long as this list lives."""
        self.returns: dict[int, HostCall | While] = {}
        """Python's work at each RETURN: a host call, or making room in a loop's stacks."""
        self.spans: dict[Operation, tuple[int, int]] = {}
        self._calls, self._last_row, self._threads = calls, last_row, plan.threads
        self._code: list[list[Any]] = []
        self._counters: list[Counter] = []
        self._emit(plan.body)
        self.length, self.helpers = len(self._code), _helpers(self._code, plan.threads)
        self.start = self._store_code()

    def _store(self, values: Iterable[Word]) -> Pointer:
        """Put `values` on cache lines of their own, so that two threads never write to one."""
        place = Pointer(self.buffer, 8 * len(self.words))
        self.words += values
        self.words += [0] * (-len(self.words) % _LINE_WORDS)
        return place

    def _store_code(self) -> Pointer:
        return self._store(word for line in self._code for word in _padded(line, INSTRUCTION_WORDS))

    def _emit(self, body: Iterable[Instruction]) -> None:
        for instruction in body:
            if isinstance(instruction, Operation):
                start = len(self._code)
                self._emit(instruction.body)
                self.spans[instruction] = start, len(self._code)
            elif isinstance(instruction, HostCall):
                self._return(instruction)
            elif isinstance(instruction, If):
                self._branch(instruction)
            elif isinstance(instruction, While):
                self._loop(instruction)
            else:
                self._phase(
                    instruction.body if isinstance(instruction, Parallel) else [instruction]
                )

    def _return(self, reason: HostCall | While) -> None:
        self.returns[len(self._code)] = reason
        self._code.append([Opcode.RETURN])

    def _set(self, target: Pointer, source: Pointer, scale: int, offset: Word) -> None:
        self._code.append([Opcode.SET, 0, target, source, scale, offset])

    def _jump(self, destination: int = 0) -> list[Any]:
        self._code.append([Opcode.JUMP_UNLESS_LESS, _JUMP_CYCLES, destination, *[self._calls] * 2])
        return self._code[-1]

    @contextmanager
    def _skipped(self, opcode: Opcode, *operands: Pointer) -> Iterator[None]:
        """A jump over the instructions that the block adds."""
        self._code.append(jump := [opcode, 0, 0, *operands])
        yield
        jump[2] = len(self._code)

    def _branch(self, branch: If) -> None:
        with self._skipped(Opcode.JUMP_IF_ZERO, pointer_to(branch.condition)):
            self._emit(branch.then)
            leave = self._jump() if branch.otherwise else [0] * 3
        self._emit(branch.otherwise)
        leave[2] = len(self._code)

    def _loop(self, loop: While) -> None:
        counter = pointer_to(loop.counter.cell)
        self._set(counter, counter, 0, 0)
        top = len(self._code)
        self._counters.append(loop.counter)
        if loop.site:
            self._set(self._calls, self._calls, 1, 2)
        self._emit(loop.test)
        if loop.condition is not None:
            leaving = self._skipped(Opcode.JUMP_IF_ZERO, pointer_to(loop.condition))
        else:
            count = self._store([cast(int, loop.count)])
            leaving = self._skipped(Opcode.JUMP_UNLESS_LESS, counter, count)
        with leaving:
            if loop.stacks:
                with self._skipped(Opcode.JUMP_UNLESS_LESS, self._last_row, counter):
                    self._return(loop)
            self._emit(loop.body)
            self._set(counter, counter, 1, 1)
            self._jump(top)
        self._counters.pop()

    def _phase(self, members: Sequence[Launch | Chain]) -> None:
        parts = [part for member in members for part in self._parts(member)]
        cycles = sum(map(_cycles, members))
        if parts:
            threads = min(self._threads, len(parts))
            records = self._store(word for p in parts for word in _padded([0, *p], PART_WORDS))
            is_shared = cycles // CYCLES_TO_SHARE if threads > 1 else 0
            self._code.append([Opcode.RUN, cycles // threads, records, len(parts), is_shared])

    def _parts(self, member: Launch | Chain) -> list[list[Word]]:
        """The code, the arguments and the bounds of each call of a kernel."""
        if isinstance(member, Launch):
            call = self._call(member.kernel, member.arguments)
            windows = split(member, self._threads)
            return [[*call, *(edge for d in w for edge in (d.start, d.end))] for w in windows]
        outer = self._code, self._threads
        self._code, self._threads = [], 1
        self._emit(member.body)
        code, length = self._store_code(), len(self._code)
        self._code, self._threads = outer
        return [[*self._call(ProgramKernel(is_chain=True), {"code": code}), 0, length]]

    def _call(self, kernel: Any, arguments: dict[str, Word]) -> list[Word]:
        self.kernels.append(compiler.load(kernel, list(arguments), current_target()))
        first, words = len(self.words), list(arguments.values())
        for counter in self._counters:
            for at, word in enumerate(words):
                if isinstance(word, Pointer) and is_open((place := word.resolved()).offset):
                    base, stride = linear_in(place.offset, counter.symbol)
                    if is_open(stride) or stride:  # it moves on with each iteration
                        target, words[at] = Pointer(self.buffer, 8 * (first + at)), 0
                        cell = pointer_to(counter.cell)
                        self._set(target, cell, stride, Pointer(place.buffer, base))
        return [self.kernels[-1].address, self._store(words)]


def _padded(words: list[Word], count: int) -> list[Word]:
    return words + [0] * (count - len(words))


def _cycles(instruction: Launch | Chain | While) -> int:
    if isinstance(instruction, Launch):
        return instruction.cycles
    repeats = cast(int, instruction.count) if isinstance(instruction, While) else 1
    return repeats * sum(map(_cycles, cast(Any, instruction.body)))


def _helpers(code: Sequence[list[Any]], threads: int) -> list[int]:
    """The number of helper threads with work between each instruction and the next RETURN."""
    own = [
        min(threads, line[3]) - 1 if line[0] == Opcode.RUN and (is_open(line[4]) or line[4]) else 0
        for line in code
    ]
    helpers, most = [*own, 0], max(own, default=0)
    for at, line in reversed(list(enumerate(code))):
        if line[0] in (Opcode.JUMP_IF_ZERO, Opcode.JUMP_UNLESS_LESS):
            helpers[at] = helpers[line[2]] if line[2] > at else most
        if line[0] != Opcode.RETURN:
            helpers[at] = max(helpers[at], helpers[at + 1])
    return helpers
