"""A compiled kernel with its arguments, and its division among threads."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.base.dims import is_same
from opulate.base.sizes import typical
from opulate.kernels.common.sizing import word, words
from opulate.kernels.common.views import View, is_open
from opulate.kernels.jit import compiler
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.ir import I64, POINTER, Function, Value
from opulate.kernels.jit.target import current_target
from opulate.kernels.windows.window import Dimension, Window
from opulate.schema.dtypes import Array, Shape

PART_BYTES = 128
NEXT_WEIGHTS = "next_weights"
"""An argument that starts as a task's own weights, and that linking points at the next task's."""

CYCLES_TO_SHARE = 4_000
"""Below this, meeting another thread costs more than it saves."""
_CYCLES_PER_PART = 100_000
_MAX_PARTS_PER_THREAD = 4
"""More parts than threads let a fast thread take over from a slow one."""


Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def window_of(shape: Shape, steps: Shape) -> Window:
    """A window over all of `shape`. The last step along a dimension may be a short one."""
    return Window(*(Dimension(0, extent, step) for extent, step in zip(shape, steps, strict=True)))


class Part(NamedTuple):
    """One call of a kernel."""

    code: int
    arguments: int
    bounds: Sequence[int]


def part_records(parts: Sequence[Part]) -> Array:
    """Each is a free word and then the part's fields, on cache lines of its own."""
    flat: list[int | Array] = []
    for code, arguments, bounds in parts:
        flat += 0, code, arguments, *bounds, *[0] * (PART_BYTES // 8 - 3 - len(bounds))
    return words(flat, is_aligned=True).reshape(len(parts), PART_BYTES // 8)


def emit_call(record: Value, thread: Value) -> None:
    code, arguments = (record + 8).load(POINTER), (record + 16).load(POINTER)
    record.f.statement(f"call void {code.name}({arguments}, {record + 24}, {thread})")


class Task:
    """`cycles` is a rough cost; `split_order` lists the dimensions to divide, best first."""

    def __init__(
        self,
        kernel: compiler.Kernel,
        arguments: Arguments,
        window: Window,
        cycles: int,
        split_order: Sequence[int] | None = None,
    ) -> None:
        self.kernel, self.arguments, self.window, self.cycles = kernel, arguments, window, cycles
        self.split_order = split_order or range(len(window))
        self.code = compiler.load(kernel, list(arguments), current_target())
        self.words = words(list(arguments.values()))

    def run(self) -> None:
        """At once and on this thread, for a kernel that takes no window."""
        Entry(self.code.address)(self.words.ctypes.data, None, 0)

    def parts(self, threads: int) -> Iterator[Part]:
        address = self.words.ctypes.data
        for window in self._split(threads):
            bounds = [edge for dimension in window for edge in (dimension.start, dimension.end)]
            yield Part(self.code.address, address, bounds)

    def pointers_into(self, buffer: Array) -> Iterator[tuple[Array, int, int]]:
        """Each argument that points into `buffer`: where it is kept, and how far in it points."""
        for index, argument in enumerate(self.arguments.values()):
            if isinstance(argument, np.ndarray):
                offset = argument.ctypes.data - buffer.ctypes.data
                if 0 <= offset < buffer.nbytes:
                    yield self.words, index, offset

    def _split(self, threads: int) -> list[Window]:
        cycles, may_grow = typical(self.cycles), is_open(self.cycles)
        threads = threads if may_grow else min(threads, 1 + cycles // CYCLES_TO_SHARE)
        if threads == 1:
            return [self.window]
        counts = self.window.shape

        def balance(dimension: int) -> float:
            count = typical(counts[dimension])
            share = count / (threads * math.ceil(count / threads) or 1)
            # Among those that are good enough, the order decides.
            return max(min(share, 0.9), 0.7 * is_open(counts[dimension]))

        dimension = max(self.split_order, key=balance)
        each = min(_MAX_PARTS_PER_THREAD, 1 + cycles // (threads * _CYCLES_PER_PART))
        if is_open(*counts):  # some parts may turn out empty
            return self.window.split(dimension, threads * each)
        shares = self.window.split(dimension, threads)
        return [
            part for share in shares for part in share.split(dimension, each) if all(part.shape)
        ]


def look_ahead(tasks: Iterable[Task]) -> None:
    """Let each task bring in the first weights of the next, which then need not wait for memory."""
    weighted = [task for task in tasks if isinstance(task.arguments.get(NEXT_WEIGHTS), np.ndarray)]
    for task, following in itertools.pairwise(weighted):
        index = list(task.arguments).index(NEXT_WEIGHTS)
        task.words[index] = word(following.arguments[NEXT_WEIGHTS])


@dataclass(frozen=True)
class ChainKernel:
    def emit(self, f: Function) -> None:
        with f.loop(*f.bounds(0)) as index:
            emit_call(f.pointer("parts") + index * PART_BYTES, f.thread)


class Chain(Task):
    """Tasks that one thread runs in order, so that what they hand on stays in its cache."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self.tasks = list(tasks)  # they own what the records point to
        records = part_records([part for task in self.tasks for part in task.parts(1)])
        cycles = sum(task.cycles for task in self.tasks)
        super().__init__(ChainKernel(), {"parts": records}, Window.over([len(records)]), cycles)

    def _split(self, threads: int) -> list[Window]:
        return [self.window]

    def pointers_into(self, buffer: Array) -> Iterator[tuple[Array, int, int]]:
        return (use for task in self.tasks for use in task.pointers_into(buffer))


@dataclass(frozen=True)
class LoopKernel:
    def emit(self, f: Function) -> None:
        with f.loop(0, f.integer("turns")):
            ChainKernel().emit(f)
            self._move(f, 1)
        self._move(f, -f.integer("turns"))

    def _move(self, f: Function, turns: Value | int) -> None:
        with f.loop(0, f.integer("move_count")) as index:
            move = f.pointer("moves") + index * 16
            argument = move.load(POINTER)
            argument.store(argument.load(I64) + (move + 8).load(I64) * turns)


class Loop(Chain):
    """`tasks(turn)` for each of `turns`, where each argument moves by the same step every turn."""

    def __init__(self, tasks: Callable[[int], Iterable[Task]], turns: int) -> None:
        self.tasks, moves = list(tasks(0)), list[int | Array]()
        for task, later in zip(self.tasks, tasks(1), strict=True):
            pairs = zip(task.arguments.values(), later.arguments.values(), strict=True)
            for index, (old, new) in enumerate(pairs):
                if not is_same([step := _distance(old, new)], [0]):
                    moves += task.words[index:], step
        records = part_records([part for task in self.tasks for part in task.parts(1)])
        arguments: Arguments = {"parts": records, "turns": turns, "moves": words(moves)}
        arguments["move_count"] = len(moves) // 2
        cycles = turns * sum(task.cycles for task in self.tasks)
        Task.__init__(self, LoopKernel(), arguments, Window.over([len(records)]), cycles)


def _distance(old: int | Array, new: int | Array) -> int:
    if isinstance(old, View) and isinstance(new, View):
        return new.offset - old.offset
    # A table may be made anew, but only what is cut from one array moves.
    is_table = isinstance(old, np.ndarray) and old.dtype != np.float32
    return 0 if is_table else word(new) - word(old)
