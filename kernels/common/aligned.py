"""Arrays that start on a cache line, so that no vector load straddles two."""

from __future__ import annotations

import math
import threading
import weakref

import numpy as np
import numpy.typing as npt

from opulate.base.limits import current_limits
from opulate.schema.dtypes import Array, Shape

ALIGNMENT = 64

_SLAB_SHARES = range(1 << 17, 1 << 22)
_LARGEST_SLAB = 1 << 24
_slabs = threading.local()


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


def packed_zeros(shape: Shape, dtype: npt.DTypeLike) -> Array:
    """As `aligned_zeros`, for a layer's weights, which follow those of the last layer in a *slab*.

    numpy asks for huge pages only from 4 MB on, and weights stream a tenth faster from those.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size not in _SLAB_SHARES:
        return aligned_zeros(shape, dtype)
    latest, start = getattr(_slabs, "latest", (lambda: None, 0))
    slab, room = latest(), aligned_size(size)
    if slab is None or start + room + ALIGNMENT > slab.size:
        capacity = min(2 * (0 if slab is None else slab.size) + room, _LARGEST_SLAB)
        slab = np.zeros(capacity + 2 * ALIGNMENT, np.uint8)
        start = -slab.ctypes.data % ALIGNMENT
    _slabs.latest = weakref.ref(slab), start + room
    packed: Array = slab[start : start + size].view(dtype).reshape(shape)
    return packed


def aligned_copy(array: Array, dtype: npt.DTypeLike | None = None) -> Array:
    copy = aligned_zeros(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
