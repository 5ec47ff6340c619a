"""`View`: a strided array in a plan's buffer, on which compiled steps are written.

A view has no elements to compute with. It only says where they will be, once the plan is linked
and the sizes are known. The functions here take a constant's real array too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import as_strided

from opulate.base.dims import Dim, Undecided, ceil_divide, is_same
from opulate.base.origins import made_by
from opulate.kernels.common.buffers import Buffer, Pointer, Table
from opulate.schema.dtypes import Array, DType, Shape

# Steps are written for arrays, and type-checked as that.
if TYPE_CHECKING:
    _Array = Any
else:
    _Array = object


class View(_Array):  # type: ignore[misc]
    """Has those methods of an array that give a view. `offset` and `strides` are in bytes."""

    def __init__(
        self,
        buffer: Buffer,
        shape: Iterable[int],
        dtype: npt.DTypeLike,
        strides: Iterable[int] | None = None,
        offset: int = 0,
    ) -> None:
        self.buffer, self.offset = buffer, offset
        self.shape: Shape = tuple(shape)
        self.dtype: DType = np.dtype(dtype)
        self.ndim, self.itemsize = len(self.shape), self.dtype.itemsize
        self.strides = dense_strides(self.shape, self.itemsize) if strides is None else (*strides,)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Undecided(f"an array of shape {list(self.shape)} has no elements yet")

    def __iter__(self) -> Iterator[View]:
        return map(self.__getitem__, range(self.shape[0]))

    def __getitem__(self, index: Any) -> View:
        entries = list(index) if isinstance(index, tuple) else [index]
        gap = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
        named = sum(entry is not None and entry is not ... for entry in entries)
        entries[gap : gap + 1] = [slice(None)] * (self.ndim - named)
        axes, offset, kept = zip(self.shape, self.strides, strict=True), self.offset, []
        for entry in entries:
            extent, stride = (1, 0) if entry is None else next(axes)
            if entry is None or isinstance(entry, slice):
                start, count, step = _selected(entry or slice(None), extent)
                kept.append((count, stride * step))
            else:
                start = entry + extent if entry < 0 else entry
            offset += start * stride
        return View(self.buffer, [n for n, _ in kept], self.dtype, [s for _, s in kept], offset)

    def transpose(self, *axes: Any) -> View:
        order = axes[0] if isinstance(axes[0], Sequence) else axes
        return self._with([self.shape[i] for i in order], [self.strides[i] for i in order])

    def swapaxes(self, first: int, second: int) -> View:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def reshape(self, *extents: Any, copy: bool = False) -> View:
        """Raises `ValueError` if that would take a copy."""
        shape = list(extents[0] if extents and isinstance(extents[0], Sequence) else extents)
        for axis, extent in enumerate(shape):
            if _is(extent, -1):
                shape[axis] = self.size // math.prod(shape[:axis] + shape[axis + 1 :])
        if _is(self.size, 0):
            return View(self.buffer, shape, self.dtype, offset=self.offset)
        runs = merged(self.shape, self.strides) or [(1, self.itemsize)]
        (left, stride), strides = runs.pop(), []
        for extent in reversed(shape):
            if runs and _is(left, 1):
                left, stride = runs.pop()
            if runs and not _is(left % extent, 0):
                raise ValueError("it cannot be reshaped without a copy")
            strides.append(stride)
            left, stride = left // extent if runs else 1, stride * extent
        return self._with(shape, strides[::-1])

    def view(self, dtype: npt.DTypeLike) -> View:
        shape, strides, size = self.shape, self.strides, np.dtype(dtype).itemsize
        if size != self.itemsize:
            shape, strides = (*shape[:-1], shape[-1] * self.itemsize // size), (*strides[:-1], size)
        return View(self.buffer, shape, dtype, strides, self.offset)

    def _with(self, shape: Iterable[int], strides: Iterable[int]) -> View:
        return View(self.buffer, shape, self.dtype, strides, self.offset)


def _selected(entry: slice, extent: int) -> tuple[int, int, int]:
    """The first index of `range(extent)[entry]`, how many there are, and their step."""
    step = 1 if entry.step is None else entry.step
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        bound = bound + extent if bound < 0 else bound
        return low if bound < low else high if bound > high else bound

    start = clamped(entry.start, low if step > 0 else high)
    stop = clamped(entry.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    return start, ceil_divide(span, abs(step)) if span >= 0 else 0, step


def _is(extent: int, number: int) -> bool:
    return type(extent) is not Dim and extent == number


def is_open(*numbers: int) -> bool:
    return Dim in map(type, numbers)


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = [itemsize]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(strides[: len(shape)][::-1])


def merged(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The fewest extents and strides that visit the same elements in the same order."""
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if (extent == 1) is not True:
            follows_on = runs and (runs[-1][1] == stride * extent) is True
            runs.append((extent * runs.pop()[0] if follows_on else extent, stride))
    return runs


def strided(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """As numpy's `as_strided`, where any of the three may be open."""
    if isinstance(array, View):
        return View(array.buffer, shape, array.dtype, strides, array.offset)
    if is_open(*shape, *strides):
        return View(Buffer.holding(array), shape, array.dtype, strides)
    return as_strided(array, shape, strides)


def select(array: Array, index: tuple[Any, ...]) -> Array:
    """`array[index]`, where the index may be open."""
    bounds = (n for e in index for n in ((e.start, e.stop) if isinstance(e, slice) else (e,)))
    part: Array = (_view(array) if is_open(*bounds) else array)[index]
    return part


def reshape(array: Array, shape: Shape) -> Array:
    """Raises `ValueError` if that would take a copy."""
    return (_view(array) if is_open(*shape) else array).reshape(shape, copy=False)


def _view(array: Array) -> Array:
    if isinstance(array, View):
        return array
    return View(Buffer.holding(array), array.shape, array.dtype, array.strides)


def broadcast_to(array: Array, shape: Shape) -> Array:
    if not isinstance(array, View) and not is_open(*shape):
        return np.broadcast_to(array, shape)
    added = len(shape) - array.ndim
    # An open extent that is not stretched keeps its stride even at 1, since a loop may step by it.
    kept = [
        stride if (is_open(n) and is_same([n], [wanted])) or n != 1 else 0
        for n, wanted, stride in zip(array.shape, shape[added:], array.strides, strict=True)
    ]
    return strided(array, shape, [0] * added + kept)


def laid_over(scratch: Array, shape: Shape, dtype: npt.DTypeLike, start: int = 0) -> Array:
    """A dense array in the bytes of `scratch`."""
    buffer, offset = pointer_to(scratch)
    return View(buffer, shape, dtype, offset=offset + start)


def along(array: Array, axis: int, start: int, count: int) -> Array:
    """So many indices of `axis`, which are known to be there, and so need no guard."""
    if not isinstance(array, View) and not is_open(start, count):
        return array[(slice(None),) * axis + (slice(start, start + count),)]
    view: Any = _view(array)
    shape = *array.shape[:axis], count, *array.shape[axis + 1 :]
    offset = view.offset + start * array.strides[axis]
    return View(view.buffer, shape, array.dtype, array.strides, offset)


def pointer_to(array: Array) -> Pointer:
    """The place of the first element."""
    if isinstance(array, View):
        return Pointer(array.buffer, array.offset)
    return Pointer(Buffer.holding(array))


def workspace(shape: Shape, dtype: npt.DTypeLike) -> Array:
    """A dense temporary that belongs to one step alone, and starts as zeros."""
    return View(Buffer("temporary", math.prod(shape) * np.dtype(dtype).itemsize), shape, dtype)


def table(shape: Shape, dtype: npt.DTypeLike, make: Callable[..., Array], *extents: int) -> Array:
    """`make(*extents)`, a dense constant of `shape`: now, or anew for each set of sizes."""
    if not is_open(*extents):
        return made_by(partial(make, *extents))
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return View(Buffer("constant", nbytes, contents=Table(make, extents)), shape, dtype)
