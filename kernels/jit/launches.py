"""What all launches have in common: their windows, and how threads divide those."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping

import numpy as np

from opulate.base.sizes import typical
from opulate.kernels.common.views import is_open
from opulate.kernels.jit import compiler
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import Launch
from opulate.kernels.windows.window import Dimension, Window
from opulate.schema.dtypes import Array, Shape

NEXT_WEIGHTS = "next_weights"
"""An argument that starts as a launch's own weights, and that a plan points at the next one's."""

CYCLES_TO_SHARE = 4_000
"""Below this, meeting another thread costs more than it saves."""
_CYCLES_PER_PART = 100_000
_MAX_PARTS_PER_THREAD = 4
"""More parts than threads let a fast thread take over from a slow one."""

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
"""Every kernel takes its arguments, the bounds of its part of the window, and a thread's number."""


def window_of(shape: Shape, steps: Shape) -> Window:
    """A window over all of `shape`. The last step along a dimension may be a short one."""
    return Window(*(Dimension(0, extent, step) for extent, step in zip(shape, steps, strict=True)))


def split(launch: Launch, threads: int) -> list[Window]:
    """The parts of the launch's window, for so many threads to claim."""
    window, cycles = launch.window, typical(launch.cycles)
    threads = threads if is_open(launch.cycles) else min(threads, 1 + cycles // CYCLES_TO_SHARE)
    if threads == 1:
        return [window]
    counts = window.shape

    def balance(dimension: int) -> float:
        count = typical(counts[dimension])
        share = count / (threads * math.ceil(count / threads) or 1)
        # Among those that are good enough, the order decides.
        return max(min(share, 0.9), 0.7 * is_open(counts[dimension]))

    dimension = max(launch.split_order, key=balance)
    each = min(_MAX_PARTS_PER_THREAD, 1 + cycles // (threads * _CYCLES_PER_PART))
    if is_open(*counts):  # some parts may turn out empty
        return window.split(dimension, threads * each)
    shares = window.split(dimension, threads)
    return [part for share in shares for part in share.split(dimension, each) if all(part.shape)]


def call_now(kernel: compiler.Kernel, arguments: Mapping[str, int | Array]) -> None:
    """Run a kernel that takes no window on real arrays, outside any plan."""
    code = compiler.load(kernel, list(arguments), current_target())
    words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments.values()]
    Entry(code.address)((ctypes.c_int64 * len(words))(*words), None, 0)
