"""The thread pool that runs many compiled steps in one native call.

A program is a list of phases, each a list of parts that may run at the same time. Threads claim
parts, their own share first, and meet when a phase's parts are all done. Nobody waits for a
*thread*, only for work under way: a worker that is asleep, descheduled or lost in a fork just
leaves its share to the others.

Python handles signals only between native calls, so the main thread takes a long program in
stretches of phases. The workers carry on meanwhile.
"""

from __future__ import annotations

import ctypes
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from opulate.base.forking import after_fork
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.common.sizing import words
from opulate.kernels.common.views import is_open
from opulate.kernels.jit import compiler
from opulate.kernels.jit.ir import BIT, I64, POINTER, Function, Type, Value, Variable
from opulate.kernels.jit.target import Target, current_target
from opulate.kernels.jit.task import (
    CYCLES_TO_SHARE,
    PART_BYTES,
    Entry,
    Task,
    emit_call,
    look_ahead,
    part_records,
)
from opulate.schema.dtypes import Array

# Records are words of 8 bytes, padded to whole cache lines so that threads do not share one.
_PHASE_PARTS, _PHASE_COUNT, _PHASE_SHARED, _PHASE_CYCLES = range(4)
_PHASE_DONE, _PHASE_WORDS = 8, 16

_ARGUMENTS = ("finished", "phases", "phase_count", "threads", "latest", "yield")
_TICKETS_PER_RUN = 1024
"""A ticket is a run's serial number times this, plus a thread's number."""

_SPINS_PER_YIELD = 128
_YIELDS_BEFORE_SLEEP = 48
"""A few tenths of a millisecond: enough to catch the next run, or the rest of this one."""

_CYCLES_PER_STRETCH = 1 << 27
"""For each thread. About a tenth of a second, since getting the GIL back can take 5 ms."""

_Bounds = ctypes.c_int64 * 2


@dataclass(frozen=True)
class TeamKernel:
    def emit(self, f: Function) -> None:
        serial, thread = f.thread // _TICKETS_PER_RUN, f.thread % _TICKETS_PER_RUN
        phases, phase_count = f.pointer("phases"), f.integer("phase_count")
        finished, latest = Value(f, Type(POINTER), "%arguments"), f.pointer("latest")
        is_caller = thread.equals(0)
        start, end = f.bounds(0)
        with f.when(is_caller & start.equals(0)):
            _publish(latest, serial)

        with f.loop(start, end) as index, f.when(_observe(finished) < serial):
            phase = phases + index * (8 * _PHASE_WORDS)
            count, done = (phase + 8 * _PHASE_COUNT).load(I64), phase + 8 * _PHASE_DONE
            # Little work stays with the caller, in whose cache its inputs probably are.
            with f.when(is_caller | ((phase + 8 * _PHASE_SHARED).load(I64) > 0)):
                _work(f, phase, count, thread, serial)
            with _waiting(f) as (keep_waiting, _):
                keep_waiting.value = (_observe(done) < count) & (_observe(finished) < serial)

        with f.when(is_caller & end.equals(phase_count)):
            _publish(finished, serial)
            with f.loop(0, phase_count) as index:
                _publish(phases + index * (8 * _PHASE_WORDS) + 8 * _PHASE_DONE, f.index(0))
        with f.when(thread > 0), _waiting(f) as (keep_waiting, spins):
            patience = _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP
            keep_waiting.value = (_observe(latest) <= serial) & (spins < patience)


def _work(f: Function, phase: Value, count: Value, thread: Value, serial: Value) -> None:
    """Claim and run parts: our own share from its start, then the others' from their ends."""
    parts, threads = (phase + 8 * _PHASE_PARTS).load(POINTER), f.integer("threads")
    first, end = ((count * n + threads - 1) // threads for n in (thread, thread + 1))
    completed = Variable(f.index(0))
    with f.loop(0, count) as step:
        index = (first + step).where(first + step < end, (end - 1 - step + count) % count)
        part = parts + index * PART_BYTES
        seen = _observe(part)  # the last run to claim it
        with f.when(seen < serial), f.when(_exchange(part, seen, serial)):
            emit_call(part, thread)
            completed.value += 1
    with f.when(completed.value > 0):
        f.emit(Type(I64), f"atomicrmw add {phase + 8 * _PHASE_DONE}, {completed.value} acq_rel")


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


def _observe(at: Value) -> Value:
    return at.f.emit(Type(I64), f"load atomic i64, {at} acquire, align 8")


def _publish(at: Value, value: Value) -> None:
    at.f.statement(f"store atomic {value}, {at} release, align 8")


def _exchange(at: Value, expected: Value, value: Value) -> Value:
    pair = at.f.emit(Type("{i64, i1}"), f"cmpxchg {at}, {expected}, {value} acq_rel acquire")
    return at.f.emit(Type(BIT), f"extractvalue {pair}, 1")


@dataclass(frozen=True)
class Job:
    """What a step runs: phases one after another, the tasks of each in any order."""

    phases: Sequence[Sequence[Task]]
    check: Callable[[], None] | None = None
    """Called after a run, to raise the error that native code could only note."""

    def __call__(self) -> None:
        NativeProgram([self], threads=1)()


class NativeProgram:
    """Jobs joined into one call. Like the buffers behind them, it serves one run at a time."""

    def __init__(self, jobs: Sequence[Job], threads: int) -> None:
        self.jobs = jobs  # they own the code and the memory that the records point to
        look_ahead(task for job in jobs for tasks in job.phases for task in tasks)
        phases, cycles = [], []
        for tasks in (tasks for job in jobs for tasks in job.phases):
            if parts := [part for task in tasks for part in task.parts(threads)]:
                phases.append(parts)
                cycles.append(sum(task.cycles for task in tasks))
        self.checks = [job.check for job in jobs if job.check]
        self.helpers = min(threads, max(map(len, phases), default=1)) - 1
        self.parts = part_records([part for parts in phases for part in parts])
        records: list[int | Array] = []
        start = self.parts.ctypes.data
        for parts, cost in zip(phases, cycles, strict=True):
            shared = cost // CYCLES_TO_SHARE if len(parts) > 1 else 0
            records += start, len(parts), shared, cost // min(threads, len(parts))
            records += [0] * (_PHASE_WORDS - 4)
            start += len(parts) * PART_BYTES
        self.phases = words(records, is_aligned=True).reshape(len(phases), _PHASE_WORDS)
        self.whole = _Bounds(0, len(phases))
        self.stretches = None if is_open(*cycles) else self._stretches()
        self.header = aligned_zeros((8,), np.int64)
        self.header[1:6] = (
            self.phases.ctypes.data,
            len(phases),
            self.helpers + 1,
            _latest.ctypes.data,
            _yield_address(),
        )
        self.borrowed: Sequence[Array] = ()
        self.address = self.header.ctypes.data
        self.entry = _team_entry(current_target())[0]

    def relocator(self, buffers: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        tasks = [task for job in self.jobs for tasks in job.phases for task in tasks]
        uses = [[use for task in tasks for use in task.pointers_into(b)] for b in buffers]

        def relocate(arrays: Sequence[Array]) -> None:
            self.borrowed = arrays
            for array, pointers in zip(arrays, uses, strict=True):
                start = array.ctypes.data
                for arguments, index, offset in pointers:
                    arguments[index] = start + offset

        return relocate

    def __call__(self) -> None:
        serial, stretches = next(_serials), self.stretches or self._stretches()
        if len(stretches) > 1 and threading.current_thread() is not threading.main_thread():
            stretches = [self.whole]
        try:
            if self.helpers:
                _pool.invite(self, serial * _TICKETS_PER_RUN)
            for bounds in stretches:
                self.entry(self.address, bounds, serial * _TICKETS_PER_RUN)
        finally:
            self.header[0] = serial  # releases the workers even if Ctrl-C came before the call
        self.borrowed = ()  # not after Ctrl-C, when a worker may still be writing there
        for check in self.checks:
            check()

    def _stretches(self) -> Sequence[object]:
        """The bounds of each stretch, at the present sizes."""
        spent = self.phases[:, _PHASE_CYCLES].cumsum()
        if not len(spent) or spent[-1] <= _CYCLES_PER_STRETCH:
            return [self.whole]
        cuts = (np.flatnonzero(np.diff(spent // _CYCLES_PER_STRETCH)) + 1).tolist()
        return [_Bounds(*ends) for ends in itertools.pairwise([0, *cuts, len(spent)])]


@cache
def _team_entry(target: Target) -> tuple[Callable[[int, object, int], None], compiler.Code]:
    code = compiler.load(TeamKernel(), _ARGUMENTS, target)
    return Entry(code.address), code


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
        self.tickets: queue.SimpleQueue[tuple[NativeProgram, int]] = queue.SimpleQueue()
        self.size = 0

    def invite(self, program: NativeProgram, first_ticket: int) -> None:
        while self.size < program.helpers:
            self.size += 1
            with suppress(RuntimeError):  # no more threads to be had: the others take its share
                threading.Thread(target=self._serve, name="opulate", daemon=True).start()
        if self.tickets.qsize() <= 2 * self.size:  # otherwise the workers are busy elsewhere
            for thread in range(1, program.helpers + 1):
                self.tickets.put((program, first_ticket + thread))

    def _serve(self) -> None:
        while True:
            program, ticket = self.tickets.get()
            program.entry(program.address, program.whole, ticket)
            del program  # so that a sleeping worker keeps no session's memory


_serials = itertools.count(1)
_latest = aligned_zeros((8,), np.int64)
"""The serial of the newest run to start, which calls lingering workers back to the queue."""
_pool = _Pool()
after_fork(in_child=_pool.reset)
