"""The memory plan: one arena, in which tensors that are not alive together share space.

Tensors whose sizes are open take turns in slots instead, each as large as its largest user.
"""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

import numpy as np

from opulate.base.dims import Dim
from opulate.base.limits import current_limits
from opulate.base.sizes import Extents, Sizes, typical
from opulate.kernels.common.aligned import aligned_size, aligned_zeros
from opulate.kernels.common.sizing import Sizing
from opulate.kernels.common.views import Memory, View, along, is_open, laid_over
from opulate.registry import Border, Buffers, TensorSpec
from opulate.runtime.select import Choice
from opulate.schema.dtypes import FLOAT32, UINT8, Array, Shape

_NO_BORDER = Border()
_COSTLY_COPY_BYTES = 1 << 18
_SPARE_SHARE = 16
"""The slots of an arena keep at most this fraction of the memory limit beyond their needs."""


@dataclass(eq=False)
class _Block:
    size: int
    first: int
    last: int
    offset: int = 0
    slot: int | None = None


class MemoryPlan:
    """Where each tensor of a run of steps lives. Constants stay where they are."""

    def __init__(
        self,
        choices: Sequence[Choice],
        inputs: Collection[TensorSpec],
        outputs: Collection[TensorSpec],
        *,
        may_relocate: bool = False,
    ) -> None:
        self.borders: dict[TensorSpec, Border] = {}
        for choice in choices:
            for position, border in choice.step.borders.items():
                spec = choice.inputs[position]
                self.borders[spec] = border.union(self.borders.get(spec, _NO_BORDER))

        self.skipped: set[Choice] = set()
        """Steps that only reshape, and whose output shares their input's block."""
        self.blocks = {spec: _Block(self._size(spec), -1, -1) for spec in inputs}
        self.scratch: dict[Choice, _Block] = {}
        for time, choice in enumerate(choices):
            self._place(choice, time)
        for spec in outputs:
            self.blocks[spec].last = len(choices)

        self.relocatable = self._set_apart([*inputs, *outputs]) if may_relocate else []
        """Large inputs and outputs, whose place a caller's own array can take."""
        blocks = dict.fromkeys([*self.blocks.values(), *self.scratch.values()])
        self.slots = _assign_slots([block for block in blocks if is_open(block.size)])
        """For each, the sizes of its blocks."""
        self.size = _assign_offsets(block for block in blocks if block.slot is None)
        current_limits().check("max_memory_bytes", self.size, "the size in bytes of its buffers")

    def size_at(self, sizes: Sizes) -> int:
        """The bytes that a run at `sizes` needs."""
        extents, places = self._slot_extents
        numbers = extents(sizes)
        return self.size + sum([max([numbers[at] for at in slot]) for slot in places])

    @cached_property
    def _slot_extents(self) -> tuple[Extents, list[list[int]]]:
        extents = Extents()
        return extents, [list(map(extents.place, slot)) for slot in self.slots]

    def _place(self, choice: Choice, time: int) -> None:
        for spec in choice.inputs:
            if spec in self.blocks:
                self.blocks[spec].last = time
        if choice.step.only_reshapes:
            source, result = choice.inputs[0], choice.outputs[0]
            is_plain = not any(any(self.border(spec)) for spec in (source, result))
            if (
                is_plain
                and source in self.blocks
                and is_open(*source.shape) == is_open(*result.shape)
            ):
                self.blocks[result] = self.blocks[source]
                self.skipped.add(choice)
                return
        for spec in choice.outputs:
            self.blocks[spec] = _Block(self._size(spec), time, time)
        self.scratch[choice] = _Block(choice.step.scratch_bytes, time, time)

    def _set_apart(self, ends: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Give them addresses that nothing else has, so that an address tells its tensor."""
        users = Counter(self.blocks[spec] for spec in ends)
        chosen = [
            spec
            for spec in ends
            # Kernels may read a little past the end of bytes, which only the arena allows.
            if spec.dtype == FLOAT32 and spec.nbytes >= _COSTLY_COPY_BYTES
            if users[self.blocks[spec]] == 1 and not any(self.border(spec))
        ]
        for spec in chosen:
            self.blocks[spec].first, self.blocks[spec].last = -1, sys.maxsize
        return chosen

    def border(self, spec: TensorSpec) -> Border:
        return self.borders.get(spec, _NO_BORDER)

    def _size(self, spec: TensorSpec) -> int:
        size = math.prod(bordered_shape(spec.shape, self.border(spec))) * spec.dtype.itemsize
        if is_open(size):  # a guard, past which a plan for exact shapes names the tensor
            current_limits().check("max_tensor_bytes", size, "a tensor's size in bytes")
        return size


class Arena:
    """Memory laid out by a plan."""

    def __init__(self, plan: MemoryPlan, sizing: Sizing) -> None:
        self.plan, self.sizing = plan, sizing
        self.bytes = aligned_zeros((plan.size,), UINT8)
        self.slots = [Memory() for _ in plan.slots]
        self._pieces: dict[TensorSpec, Array] = {}
        if plan.slots:
            counts = list(map(len, plan.slots))
            sizing.watch(
                list(itertools.chain(*plan.slots)), partial(_resize, self.slots, counts, plan.size)
            )

    def buffers(self, choice: Choice) -> Buffers:
        borders = choice.step.borders
        inputs = [self.view(s, borders.get(i, _NO_BORDER)) for i, s in enumerate(choice.inputs)]
        outputs = [self.view(spec) for spec in choice.outputs]
        return Buffers(inputs, outputs, self._bytes_of(self.plan.scratch[choice]))

    def view(self, spec: TensorSpec, border: Border = _NO_BORDER) -> Array:
        """The tensor, with as much of the room around it as `border` asks for."""
        if spec.value is not None:
            top, right, bottom, left = border
            widths = (0, 0), (top, bottom), (left, right), (0, 0)
            return np.pad(spec.value, widths) if any(border) else np.asarray(spec.value, order="C")
        if spec.elements is not None:
            return self._piece_of_a_shape(spec, spec.elements)
        room = self.plan.border(spec)
        shape = bordered_shape(spec.shape, room)
        whole = laid_over(self._bytes_of(self.plan.blocks[spec]), shape, spec.dtype)
        if room == border:
            return whole
        top, left = room.top - border.top, room.left - border.left
        _, height, width, _ = bordered_shape(spec.shape, border)
        return along(along(whole, 1, top, height), 2, left, width)

    def _piece_of_a_shape(self, spec: TensorSpec, elements: Array) -> Array:
        if spec not in self._pieces:
            self._pieces[spec] = array = aligned_zeros(spec.shape, spec.dtype)
            self.sizing.watch(list(elements.flat), partial(_fill, array.reshape(-1)))
        return self._pieces[spec]

    def _bytes_of(self, block: _Block) -> Array:
        if block.slot is not None:
            return View(self.slots[block.slot], (block.size,), UINT8)
        return self.bytes[block.offset : block.offset + block.size]


def _fill(array: Array, *numbers: int) -> None:
    np.copyto(array, numbers, casting="unsafe")


def _resize(slots: Sequence[Memory], counts: Sequence[int], fixed_bytes: int, *sizes: int) -> None:
    """Slots keep some bytes to spare, since a decoder's needs grow on every call."""
    remaining = iter(sizes)
    needs = [max(itertools.islice(remaining, count)) for count in counts]
    limits, total = current_limits(), fixed_bytes + sum(needs)
    limits.check("max_memory_bytes", total, "the size in bytes of its buffers")
    most = limits.max_memory_bytes
    most_spare = min(most - total, most // _SPARE_SHARE) // len(slots)
    for slot, need in zip(slots, needs, strict=True):
        if not need <= slot.array.size <= need + most_spare:
            slot.hold(aligned_zeros((need + min(need // 4, most_spare),), UINT8))


def bordered_shape(shape: Shape, border: Border) -> Shape:
    if not any(border):
        return shape
    batch, height, width, channels = shape
    return batch, border.top + height + border.bottom, border.left + width + border.right, channels


def _assign_slots(blocks: Sequence[_Block]) -> list[list[int]]:
    """Give each block the free slot that is nearest in size, going by the example."""
    sizes: list[dict[Hashable, int]] = []
    room: list[int] = []
    busy_until: list[int] = []
    for block in sorted(blocks, key=lambda block: block.first):
        need = typical(block.size) + 1
        misfits = {
            slot: max(need / room[slot], room[slot] / need)
            for slot, last in enumerate(busy_until)
            if last < block.first
        }
        block.slot = slot = min(misfits, key=misfits.__getitem__, default=len(room))
        if slot == len(room):
            sizes.append({})
            room.append(0)
            busy_until.append(0)
        sizes[slot][cast(Dim, block.size).terms] = block.size
        room[slot], busy_until[slot] = max(room[slot], need), block.last
    return [list(slot.values()) for slot in sizes]


def _assign_offsets(blocks: Iterable[_Block]) -> int:
    """Give each block the lowest gap that holds it while it lives. Return the arena's size."""
    born, dying = defaultdict(list), defaultdict(list)
    for block in blocks:
        if block.size:
            born[block.first].append(block)
            dying[block.last].append(block)
    gaps, size = _Gaps(), 0
    for time in sorted(born.keys() | dying.keys()):
        for block in born[time]:
            block.offset = gaps.take(aligned_size(block.size))
            size = max(size, block.offset + aligned_size(block.size))
        for block in dying[time]:
            gaps.give_back(block.offset, block.offset + aligned_size(block.size))
    return size


class _Gaps:
    """Free spans of an endless arena, in order and never adjacent."""

    def __init__(self) -> None:
        self.spans = [(0, 1 << 200)]

    def take(self, size: int) -> int:
        index = next(i for i, (start, end) in enumerate(self.spans) if end - start >= size)
        start, end = self.spans[index]
        self.spans[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, end: int) -> None:
        low = high = bisect.bisect(self.spans, (start, end))
        if low and self.spans[low - 1][1] == start:
            low -= 1
            start = self.spans[low][0]
        if self.spans[high][0] == end:
            end = self.spans[high][1]
            high += 1
        self.spans[low:high] = [(start, end)]
