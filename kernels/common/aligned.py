"""Arrays that start on a cache line, so that no vector load straddles two."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from opulate.base.limits import current_limits
from opulate.schema.dtypes import Array, Shape

ALIGNMENT = 64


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


def aligned_copy(array: Array, dtype: npt.DTypeLike | None = None) -> Array:
    copy = aligned_zeros(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
