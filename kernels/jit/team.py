"""The native interpreter that runs a linked plan, and the threads that help it.

The calling thread alone follows the instructions, jumps included. When it comes to a phase that is
worth sharing, it *opens* that under a new epoch. Every thread then claims parts by writing the
epoch into them, its own share first, and the caller goes on once they are all done.

Nobody waits for a *thread*, only for work under way. So a worker that is asleep, descheduled or
lost in a fork just leaves its share to the others, and no kernel is running when the call returns.
"""

from __future__ import annotations

import ctypes
import itertools
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np

from opulate.base.forking import after_fork
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.jit import compiler
from opulate.kernels.jit.ir import BIT, I8, I64, POINTER, Function, Type, Value, Variable
from opulate.kernels.jit.launches import Entry
from opulate.kernels.jit.target import current_target

_CYCLES_PER_CALL = 1 << 27
"""About a tenth of a second. Python handles signals, such as Ctrl-C, only between native calls."""


class Opcode(IntEnum):
    """An instruction is a cache line of words: one of these, its cost in cycles, and operands."""

    RUN = 0
    """parts, count, is_shared: call each part. A sixth word is for the epoch."""
    SET = 1
    """target, source, scale, offset: `*target = *source * scale + offset`."""
    JUMP_IF_ZERO = 2
    """destination, byte"""
    JUMP_UNLESS_LESS = 3
    """destination, a, b: compares `*a` with `*b`."""
    RETURN = 4
    """Return to Python, which does its part and resumes after this instruction."""


INSTRUCTION_WORDS = 8
PART_WORDS = 16
"""The last epoch to claim it, the kernel's code, its arguments, and the bounds of its window."""

# The words of the block through which threads meet. Each writer has a cache line of its own.
_FINISHED, _EPOCH, _PHASE, _DONE, _NEXT = 0, 1, 2, 8, 16
_ARGUMENTS = "code", "block", "threads", "latest", "yield"

_TICKETS_PER_RUN = 1024
"""A ticket is a run's serial number times this, plus a thread's number."""
_SPINS_PER_YIELD = 128
_YIELDS_BEFORE_SLEEP = 48
"""A few tenths of a millisecond: enough to catch the next run, or the rest of this one."""


def _word(record: Value, index: int) -> Value:
    return record + 8 * index


@dataclass(frozen=True)
class ProgramKernel:
    """Runs a span of instructions: from, to, and the most cycles.

    A chain does that within one part, and shares nothing.
    """

    is_chain: bool

    def emit(self, f: Function) -> None:
        if self.is_chain:
            self._interpret(f)
            return
        serial, block = f.thread // _TICKETS_PER_RUN, f.pointer("block")
        _publish(f.pointer("latest"), serial)
        _word(block, _NEXT).store(self._interpret(f))
        _publish(_word(block, _FINISHED), serial)

    def _interpret(self, f: Function) -> Value:
        """The instruction at which it has stopped."""
        (start, end), (budget, _) = f.bounds(0), f.bounds(1)
        following, left = Variable(start), Variable(budget)
        with f.when(start < end), f.repeat() as again:
            at = following.value
            record = f.pointer("code") + at * (8 * INSTRUCTION_WORDS)
            opcode, cycles, *numbers = (_word(record, i).load(I64) for i in range(6))
            following.value = at.where(opcode.equals(Opcode.RETURN), at + 1)
            a, b, c = (_word(record, i).load(POINTER) for i in range(2, 5))
            with f.when(opcode.equals(Opcode.RUN)):
                self._run(f, record, a, numbers[1], numbers[2] > 0)
            with f.when(opcode.equals(Opcode.SET)):
                a.store(b.load(I64) * numbers[2] + numbers[3])
            with f.when(opcode.equals(Opcode.JUMP_IF_ZERO)), f.when(b.load(I8).equals(0)):
                following.value = numbers[0]
            with f.when(opcode.equals(Opcode.JUMP_UNLESS_LESS)), f.when(b.load(I64) >= c.load(I64)):
                following.value = numbers[0]
            left.value -= cycles
            again.value = (following.value < end) & opcode.differs(Opcode.RETURN)
            if not self.is_chain:
                again.value &= left.value > 0
        return following.value

    def _run(self, f: Function, phase: Value, parts: Value, count: Value, is_shared: Value) -> None:
        # Little work stays with the caller, in whose cache its inputs probably are.
        with f.when(is_shared ^ 1), f.loop(0, count) as index:
            _call(parts + index * (8 * PART_WORDS), f.thread if self.is_chain else f.index(0))
        if self.is_chain:
            return
        with f.when(is_shared):
            block = f.pointer("block")
            epoch = _word(block, _EPOCH).load(I64) + 1
            _publish(_word(block, _DONE), f.index(0))
            _publish(_word(phase, 5), epoch)
            _publish(_word(block, _PHASE), phase)
            _publish(_word(block, _EPOCH), epoch)
            _work(f, phase, epoch, f.index(0))
            with _waiting(f) as (keep_waiting, _):
                keep_waiting.value = _observe(_word(block, _DONE)) < count


@dataclass(frozen=True)
class WorkerKernel:
    """Helps with each phase that is opened, until the run that it was invited to has finished."""

    def emit(self, f: Function) -> None:
        serial, thread = f.thread // _TICKETS_PER_RUN, f.thread % _TICKETS_PER_RUN
        block, seen = f.pointer("block"), Variable(f.index(0))
        with _waiting(f) as (goes_on, _):
            goes_on.value = _observe(_word(block, _FINISHED)) < serial
            latest = _observe(_word(block, _EPOCH))
            with f.when(latest.differs(seen.value)):
                seen.value = latest
                phase = _observe(_word(block, _PHASE), POINTER)
                epoch = _observe(_word(phase, 5))
                # Asked after the epoch is read: in a later run, another worker has this number.
                with f.when(_observe(_word(block, _FINISHED)) < serial):
                    _work(f, phase, epoch, thread)
        with _waiting(f) as (keep_waiting, spins):
            patience = _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP
            keep_waiting.value = (_observe(f.pointer("latest")) <= serial) & (spins < patience)


def _work(f: Function, phase: Value, epoch: Value, thread: Value) -> None:
    """Claim and run parts: our own share from its start, then the others' from their ends."""
    parts, count = _word(phase, 2).load(POINTER), _word(phase, 3).load(I64)
    threads = f.integer("threads")
    first, end = ((count * n + threads - 1) // threads for n in (thread, thread + 1))
    completed = Variable(f.index(0))
    with f.loop(0, count) as step:
        index = (first + step).where(first + step < end, (end - 1 - step + count) % count)
        part = parts + index * (8 * PART_WORDS)
        seen = _observe(part)
        with f.when(seen < epoch), f.when(_exchange(part, seen, epoch)):
            _call(part, thread)
            completed.value += 1
    with f.when(completed.value > 0):
        done = _word(f.pointer("block"), _DONE)
        f.emit(Type(I64), f"atomicrmw add {done}, {completed.value} acq_rel")


def _call(part: Value, thread: Value) -> None:
    code, arguments = _word(part, 1).load(POINTER), _word(part, 2).load(POINTER)
    part.f.statement(f"call void {code.name}({arguments}, {_word(part, 3)}, {thread})")


@contextmanager
def _waiting(f: Function) -> Iterator[tuple[Variable, Value]]:
    """Spin while the block asks to, giving the core away now and then to whoever needs it."""
    spins = Variable(f.index(0))
    with f.repeat() as again:
        yield again, spins.value
        with f.when(again.value):
            spins.value += 1
            if f.target.is_x86:
                f.call("llvm.x86.sse2.pause", None)
            with f.when((spins.value % _SPINS_PER_YIELD).equals(0)):
                f.statement(f"call void {f.pointer('yield').name}()")


def _observe(at: Value, scalar: str = I64) -> Value:
    return at.f.emit(Type(scalar), f"load atomic {scalar}, {at} acquire, align 8")


def _publish(at: Value, value: Value) -> None:
    at.f.statement(f"store atomic {value}, {at} release, align 8")


def _exchange(at: Value, expected: Value, value: Value) -> Value:
    pair = at.f.emit(Type("{i64, i1}"), f"cmpxchg {at}, {expected}, {value} acq_rel acquire")
    return at.f.emit(Type(BIT), f"extractvalue {pair}, 1")


class Team:
    """Runs the instructions at the address `code`, one call at a time.

    `memory` is whatever a worker needs kept alive, since it may arrive after the run is over.
    """

    def __init__(self, code: int, threads: int, memory: object) -> None:
        kernels: list[compiler.Kernel] = [ProgramKernel(is_chain=False)]
        kernels += [WorkerKernel()] * (threads > 1)
        loaded = [compiler.load(kernel, _ARGUMENTS, current_target()) for kernel in kernels]
        self._lead, self.help = Entry(loaded[0].address), Entry(loaded[-1].address)
        block = aligned_zeros((24,), np.int64)
        self._block, self._kept = block.data, (loaded, memory)
        addresses = block.ctypes.data, threads, _latest.ctypes.data, _yield_address()
        words = np.array([code, *addresses, 0, 0, _CYCLES_PER_CALL], np.int64)
        self._span, self.arguments = words[-3:].data, words.ctypes.data
        self._span_address = words[-3:].ctypes.data

    def run(self, start: int, end: int, helpers: int) -> int:
        """Run until the end, a RETURN, or a tenth of a second of work. Return the place."""
        serial, block, span = next(_serials), self._block, self._span
        span[0], span[1] = start, end
        try:
            if helpers:
                _pool.invite(self, helpers, serial * _TICKETS_PER_RUN)
            self._lead(self.arguments, self._span_address, serial * _TICKETS_PER_RUN)
        finally:
            block[_FINISHED] = serial  # releases the workers even if Ctrl-C came before the call
        return block[_NEXT]


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Pool:
    """Worker threads that all sessions share. They sleep on a queue between runs."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tickets: queue.SimpleQueue[tuple[Team, int]] = queue.SimpleQueue()
        self.size = 0

    def invite(self, team: Team, helpers: int, first_ticket: int) -> None:
        while self.size < helpers:
            self.size += 1
            with suppress(RuntimeError):  # no more threads to be had: the others take its share
                threading.Thread(target=self._serve, name="opulate", daemon=True).start()
        if self.tickets.qsize() <= 2 * self.size:  # otherwise the workers are busy elsewhere
            for thread in range(1, helpers + 1):
                self.tickets.put((team, first_ticket + thread))

    def _serve(self) -> None:
        while True:
            team, ticket = self.tickets.get()
            team.help(team.arguments, None, ticket)
            del team  # so that a sleeping worker keeps no session's memory


_serials = itertools.count(1)
_latest = aligned_zeros((8,), np.int64)
"""The serial of the newest run to start, which calls lingering workers back to the queue."""
_pool = _Pool()
after_fork(in_child=_pool.reset)
