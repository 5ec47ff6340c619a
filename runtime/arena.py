"""`Arena`: memory for a plan's buffers, and the addresses of that memory in its assembled words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opulate.base.dims import Dim
from opulate.base.limits import current_limits
from opulate.base.sizes import Extents, Sizes
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.common.buffers import Buffer, Pointer, Table
from opulate.kernels.common.views import View, is_open
from opulate.kernels.plan import Plan
from opulate.schema.dtypes import UINT8, Array, Shape

Layout: TypeAlias = tuple[int, ...]
"""The places, among a plan's extents, of a view's offset, shape and strides."""

_SPARE_SHARE = 16
"""The slots of an arena keep at most this fraction of the memory limit beyond their needs."""


class StateArray(np.ndarray):
    """A session's own value for an input, which a plan may extend where it lies."""

    memory: Array | None = None
    """All of the buffer that it starts, spare capacity included."""

    @classmethod
    def of(cls, array: Array, memory: Array | None = None) -> StateArray:
        state = array.view(cls)
        state.memory, state.flags.writeable = memory, False
        return state


def state_behind(view: View) -> Buffer | None:
    home = view.buffer.alias and view.buffer.alias.buffer
    return home if home and home.kind == "state" else None


def is_borrowed(buffer: Buffer) -> bool:
    """Whether each run brings its own memory for the buffer."""
    return buffer.kind in ("input", "output", "state") and not buffer.alias


class Arena:
    """One thread's memory for a plan. `views` are all that `array` will be asked for."""

    def __init__(self, plan: Plan, views: Iterable[View]) -> None:
        self.sizes: Sizes | None = None
        self._storage, self._memory = plan.storage, dict[Buffer, Array]()
        self._extents, self._numbers = Extents(), list[int]()
        self._slots: dict[Buffer, list[int]] = {}
        self._tables: dict[tuple[Any, ...], tuple[Buffer, list[int]]] = {}
        """Each table's buffer, and the extents that it was last made for."""
        self._twins: dict[Buffer, Buffer] = {}
        self._movable: dict[Buffer | None, int] = {None: 0}
        self._words = self._addresses = self._values = np.zeros(0, np.int64)
        self._relocations = self._borrowings = np.zeros((3, 0), np.intp)
        self._layouts: dict[View, tuple[Buffer, Layout]] = {}
        self._laid_out: dict[Layout, tuple[int, Shape, Shape]] = {}
        for view in views:
            self._admit(self._note(view))
        self._sized = {
            buffer: list(map(self._extents.place, sizes)) for buffer, sizes in plan.storage.items()
        }

    def link(self, words: Sequence[int | Pointer], home: Buffer) -> None:
        """Make `words` the memory of `home`. Those that are open are filled in by `resize`."""
        self._words = self._memory[home] = aligned_zeros((len(words),), np.int64)
        fixed, addresses = list[Any](words), dict[Buffer, int]()
        relocations, borrowings = list[tuple[int, int, int]](), list[tuple[int, int, int]]()
        for index, word in enumerate(words):
            if type(word) is int:
                continue
            buffer, offset = word.resolved() if isinstance(word, Pointer) else (None, word)
            if buffer and buffer not in addresses:
                buffer = self._admit(buffer)
                if buffer not in self._movable:
                    addresses[buffer] = self._memory[buffer].ctypes.data
            if not is_open(offset) and (buffer is None or buffer in addresses):
                fixed[index] = offset + (addresses[buffer] if buffer else 0)
                continue
            fixed[index] = 0
            place = self._movable.setdefault(buffer, len(self._movable))
            relocations.append((index, place, self._extents.place(offset)))
            if buffer and is_borrowed(buffer):
                borrowings.append(relocations[-1])
        self._words[:] = fixed
        self._relocations, self._borrowings = (
            np.array(entries, np.intp).reshape(-1, 3).T.copy()
            for entries in (relocations, borrowings)
        )

    def _admit(self, buffer: Buffer) -> Buffer:
        """Give `buffer` memory now if that can be done, and return the one that holds its bytes."""
        contents = buffer.contents
        if buffer in self._memory or buffer in self._movable:
            return buffer
        if isinstance(contents, np.ndarray):
            self._memory[buffer] = contents
            return buffer
        if isinstance(contents, Table):
            key = contents.make, *map(self._extents.place, contents.extents)
            buffer = self._twins[buffer] = self._tables.setdefault(key, (buffer, []))[0]
        elif not is_borrowed(buffer):
            sizes = self._storage.get(buffer, [buffer.nbytes])
            if not is_open(*sizes):
                self._memory[buffer] = aligned_zeros(tuple(sizes), UINT8)
                return buffer
            self._slots[buffer] = list(map(self._extents.place, sizes))
        self._movable.setdefault(buffer, len(self._movable))
        return buffer

    def resize(self, sizes: Sizes) -> None:
        """Grow the slots, make the tables, and fill in every word that depends on the sizes."""
        self.sizes, self._numbers = None, self._extents(sizes)
        number, self._laid_out = self._numbers.__getitem__, {}
        if len(self._addresses) < len(self._movable):
            held = (self._memory.get(buffer) if buffer else None for buffer in self._movable)
            self._addresses = np.array([0 if x is None else x.ctypes.data for x in held], np.int64)
        if self._slots:
            self._fit_slots(sum([max(map(number, places)) for places in self._sized.values()]))
        for (make, *places), (buffer, last) in self._tables.items():
            if (extents := list(map(number, places))) != last:
                self._hold(buffer, make(*extents))
                last[:] = extents
        self._values = np.array(self._numbers, np.int64)
        self._relocate(self._relocations)
        self.sizes = sizes

    def _fit_slots(self, total: int) -> None:
        """Slots keep some bytes to spare, since a decoder's needs grow on every call."""
        limits, number = current_limits(), self._numbers.__getitem__
        limits.check("max_memory_bytes", total, "the size in bytes of its buffers")
        most = limits.max_memory_bytes
        most_spare = min(most - total, most // _SPARE_SHARE) // len(self._slots)
        for slot, places in self._slots.items():
            need, memory = max(map(number, places)), self._memory.get(slot)
            if memory is None or not need <= memory.size <= need + most_spare:
                self._hold(slot, aligned_zeros((need + min(need // 4, most_spare),), UINT8))

    def borrow(self, arrays: dict[Buffer, Array]) -> None:
        """Use these arrays as those buffers, until `give_back`."""
        for buffer, array in arrays.items():
            self._hold(buffer, array)
        self._relocate(self._borrowings)

    def give_back(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._memory.pop(buffer, None)

    def _hold(self, buffer: Buffer, array: Array) -> None:
        self._memory[buffer] = array
        if buffer in self._movable:
            self._addresses[self._movable[buffer]] = array.ctypes.data

    def _relocate(self, relocations: Array) -> None:
        index, buffer, extent = relocations
        self._words[index] = self._addresses[buffer] + self._values[extent]

    def number(self, extent: int) -> int:
        return self._numbers[self._extents.place(extent)] if type(extent) is Dim else extent

    def memory(self, buffer: Buffer) -> Array:
        return self._memory[self._twins.get(buffer, buffer)]

    def array(self, view: Array) -> Array:
        """`view` at the present sizes."""
        if not isinstance(view, View):
            return view
        buffer, offset, shape, strides = self.place_of(view)
        if 0 in shape:  # it has no memory for its offset to lie in
            return np.empty(shape, view.dtype)
        return np.ndarray(shape, view.dtype, self.memory(buffer), offset, strides)

    def place_of(self, view: View) -> tuple[Buffer, int, Shape, Shape]:
        """The buffer of `view`, and its offset, shape and strides at the present sizes."""
        if view not in self._layouts:  # a watcher's, whose plan is for exact shapes
            return *Pointer(view.buffer, view.offset).resolved(), view.shape, view.strides
        buffer, layout = self._layouts[view]
        if layout not in self._laid_out:  # a decoder's many caches have one layout
            offset, *numbers = map(self._numbers.__getitem__, layout)
            self._laid_out[layout] = offset, (*numbers[: view.ndim],), (*numbers[view.ndim :],)
        return buffer, *self._laid_out[layout]

    def _note(self, view: View) -> Buffer:
        buffer, offset = Pointer(view.buffer, view.offset).resolved()
        places = tuple(map(self._extents.place, (offset, *view.shape, *view.strides)))
        self._layouts[view] = buffer, places
        return buffer
