"""Arrays that start on a cache line, so that no vector load straddles two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import numpy.typing as npt

from opulate.base.limits import current_limits
from opulate.schema.dtypes import Array, Shape

ALIGNMENT = 64

_HUGE_BYTES = 1 << 22
"""numpy asks for huge pages from this size on, and weights stream a tenth faster from those."""
_SLAB_BYTES = 1 << 23


def aligned_size(size: int) -> int:
    """`size` bytes, rounded up so that what follows them starts on a cache line too."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_zeros(shape: Shape, dtype: npt.DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    current_limits().check("max_memory_bytes", size, f"the size in bytes of shape {list(shape)}")
    # The second line of slack lets a vector load run past the last element.
    memory = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class _Slabs:
    def __init__(self) -> None:
        self.total, self.rest = 0, np.zeros(0, np.uint8)

    def take(self, size: int) -> Array | None:
        self.total += size
        if size >= _HUGE_BYTES or self.total <= _SLAB_BYTES:  # a small model stays in the cache
            return None
        if self.rest.size < size:
            self.rest = aligned_zeros((_SLAB_BYTES,), np.uint8)
        taken, self.rest = self.rest[:size], self.rest[aligned_size(size) :]
        return taken


_slabs: ContextVar[_Slabs | None] = ContextVar("slabs", default=None)


@contextmanager
def packing_in_slabs() -> Iterator[None]:
    """Within the block, one layer's packed weights follow the last one's in large allocations."""
    token = _slabs.set(_Slabs())
    try:
        yield
    finally:
        _slabs.reset(token)


def packed_zeros(shape: Shape, dtype: npt.DTypeLike) -> Array:
    """As `aligned_zeros`, for a layer's weights."""
    slabs = _slabs.get()
    memory = slabs.take(math.prod(shape) * np.dtype(dtype).itemsize) if slabs else None
    return aligned_zeros(shape, dtype) if memory is None else memory.view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: npt.DTypeLike | None = None) -> Array:
    copy = aligned_zeros(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
