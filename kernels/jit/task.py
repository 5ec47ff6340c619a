"""A compiled kernel with its arguments, and its division among threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.kernels.jit import compiler
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.target import current_target
from opulate.kernels.window import Dimension, Window
from opulate.schema.dtypes import Shape

_CYCLES_TO_SHARE = 4_000
"""Below this, meeting another thread costs more than it saves."""
_CYCLES_PER_PART = 100_000
_MAX_PARTS_PER_THREAD = 4
"""More parts than threads let a fast thread take over from a slow one."""


def window_of(shape: Shape, steps: Shape) -> Window:
    """A window over all of `shape`. The last step along a dimension may be a short one."""
    return Window(*(Dimension(0, extent, step) for extent, step in zip(shape, steps, strict=True)))


class Part(NamedTuple):
    code: int
    arguments: int
    bounds: Sequence[int]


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
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments.values()]
        self.words = np.array(words, np.int64)

    def parts(self, threads: int) -> Iterator[Part]:
        address = self.words.ctypes.data
        for window in self._split(threads):
            bounds = [edge for dimension in window for edge in (dimension.start, dimension.end)]
            yield Part(self.code.address, address, bounds)

    def _split(self, threads: int) -> list[Window]:
        threads = min(threads, 1 + self.cycles // _CYCLES_TO_SHARE)
        if threads == 1:
            return [self.window]
        counts = self.window.shape

        def balance(dimension: int) -> float:
            share = counts[dimension] / (threads * math.ceil(counts[dimension] / threads))
            return min(share, 0.9)  # among those that are good enough, the order decides

        dimension = max(self.split_order, key=balance)
        each = min(_MAX_PARTS_PER_THREAD, 1 + self.cycles // (threads * _CYCLES_PER_PART))
        shares = self.window.split(dimension, threads)
        return [
            part for share in shares for part in share.split(dimension, each) if all(part.shape)
        ]


@dataclass(frozen=True)
class Job:
    """What a step runs: phases one after another, the tasks of each in any order."""

    phases: Sequence[Sequence[Task]]

    def __call__(self) -> None:
        from opulate.kernels.jit.team import NativeProgram

        NativeProgram([self], threads=1)()
