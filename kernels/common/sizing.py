"""`Sizing`: all that has to be filled in when steps with open extents meet new sizes.

Steps ask for it while they are bound, through `late` and `words`. Where nothing is open, those
two give plain arrays at once, so a step is written the same way for both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import numpy.typing as npt

from opulate.base.dims import Dim
from opulate.base.sizes import Extents, Sizes
from opulate.kernels.common.aligned import ALIGNMENT, aligned_copy, aligned_zeros
from opulate.kernels.common.views import Memory, View, is_open
from opulate.schema.dtypes import Array, Shape

_LINE_WORDS = ALIGNMENT // 8
_PAGE_WORDS = 1 << 13


@dataclass
class _Watcher:
    places: Sequence[int]
    update: Callable[..., object]
    last: list[int] | None = None


@dataclass
class _Page:
    """Words that are filled together, each the address of some memory plus an extent."""

    words: Array
    used: int = 0
    entries: list[tuple[int, int, int]] = field(default_factory=list)
    """For each open word, its index, its memory's and its extent's."""

    @cached_property
    def columns(self) -> list[Array]:
        return list(np.array(self.entries, np.intp).T.copy())


class Sizing:
    def __init__(self) -> None:
        self.sizes: Sizes | None = None
        self._extents = Extents()
        self._numbers: list[int] = []
        self._watchers: list[_Watcher] = []
        self._late: dict[Hashable, Memory] = {}
        self._memories: dict[Memory | None, int] = {None: 0}
        self._pages: list[_Page] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def resize(self, sizes: Sizes) -> None:
        self.sizes = None
        numbers = self._numbers
        numbers[:] = self._extents(sizes)
        for watcher in self._watchers:
            if (found := [numbers[place] for place in watcher.places]) != watcher.last:
                watcher.update(*found)
                watcher.last = found
        if self._pages:
            extents = np.array(numbers, np.int64)
            addresses = np.array([m.address if m else 0 for m in self._memories], np.int64)
            for page in self._pages:
                index, memory, extent = page.columns
                page.words[index] = addresses[memory] + extents[extent]
        self.sizes = sizes

    def reader(self, extents: Sequence[int]) -> Callable[[], list[int]]:
        """A function that gives `extents` at the present sizes."""
        numbers, places = self._numbers, list(map(self._extents.place, extents))
        return lambda: [numbers[place] for place in places]

    def resolver(self, view: Array) -> Callable[[], Array]:
        """A function that gives `view` as an array, at the present sizes."""
        if not isinstance(view, View):
            return lambda: view
        shape, strides, offset = map(self.reader, (view.shape, view.strides, [view.offset]))
        memory, dtype = view.memory, view.dtype
        return lambda: np.ndarray(shape(), dtype, memory.array, offset()[0], strides())

    def watch(self, extents: Sequence[int], update: Callable[..., object]) -> None:
        """Have `update` called with `extents` whenever they change."""
        self._watchers.append(_Watcher(list(map(self._extents.place, extents)), update))

    def memory(self, make: Callable[..., Array], extents: Sequence[int]) -> Memory:
        key = make, *map(self._extents.place, extents)
        if key not in self._late:
            self._late[key] = memory = Memory()
            self.watch(extents, lambda *numbers: memory.hold(make(*numbers)))
        return self._late[key]

    def words(self, values: Sequence[int | Array]) -> Array:
        if not self._pages or self._pages[-1].used + len(values) > len(self._pages[-1].words):
            self._pages.append(_Page(aligned_zeros((max(len(values), _PAGE_WORDS),), np.int64)))
        page = self._pages[-1]
        start = page.used
        page.used += -(-len(values) // _LINE_WORDS) * _LINE_WORDS
        for index, value in enumerate(values, start):
            if isinstance(value, View | Dim):
                memory, extent = (
                    (value.memory, value.offset) if isinstance(value, View) else (None, value)
                )
                place = self._memories.setdefault(memory, len(self._memories))
                page.entries.append((index, place, self._extents.place(extent)))
            else:
                page.words[index] = word(value)
        return page.words[start : start + len(values)]


_ACTIVE: ContextVar[Sizing] = ContextVar("sizing")


def active_sizing() -> Sizing:
    """That of the steps that are being bound."""
    return _ACTIVE.get()


def late(shape: Shape, dtype: npt.DTypeLike, make: Callable[..., Array], *extents: int) -> Array:
    """`make(*extents)`, a dense array of `shape`: now, or anew for each set of sizes."""
    if not is_open(*extents):
        return make(*extents)
    return View(active_sizing().memory(make, extents), shape, dtype)


def zeros(shape: Shape, dtype: npt.DTypeLike) -> Array:
    """As `aligned_zeros`, of a shape that may be open."""
    return late(shape, dtype, lambda *extents: aligned_zeros(extents, dtype), *shape)


def words(values: Sequence[int | Array], *, is_aligned: bool = False) -> Array:
    """Numbers, and the addresses of arrays, as native code reads them."""
    if not {Dim, View}.isdisjoint(map(type, values)):
        return active_sizing().words(values)
    array = np.array(list(map(word, values)), np.int64)
    return aligned_copy(array) if is_aligned else array


def word(value: int | Array) -> int:
    return value.ctypes.data if isinstance(value, np.ndarray) else value
