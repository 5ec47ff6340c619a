"""Memory planning: a buffer for each tensor, such that those not alive together share space.

Tensors of fixed sizes lie in one arena. Those of open sizes share slots, each as large as its
largest user.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from opulate.base.dims import Dim
from opulate.base.limits import current_limits
from opulate.base.sizes import typical
from opulate.kernels.common.aligned import aligned_copy, aligned_size
from opulate.kernels.common.buffers import Buffer, Kind, Pointer
from opulate.kernels.common.views import View, along, dense_strides, is_open, table
from opulate.kernels.plan import CompiledStep, Counter
from opulate.registry import Border, Buffers, TensorSpec
from opulate.runtime.select import Choice
from opulate.runtime.trace import Branch, Copy, Loop, each_item
from opulate.schema.dtypes import FLOAT32, UINT8, Array, DType, Shape

_NO_BORDER = Border()
_COSTLY_COPY_BYTES = 1 << 18
_STATE_GROWTH = 256
"""State has room up to the next multiple of this, and is moved when it outgrows that."""


@dataclass(eq=False)
class _Block:
    """A buffer, and the first and the last step during which it is alive."""

    buffer: Buffer
    first: int
    last: int
    is_bound: bool = False
    """Whether a host call holds on to its memory, which therefore cannot move."""
    is_placed: bool = False


class MemoryPlan:
    """Where each tensor of a trace lives. The items have a `Choice` in the place of each site."""

    def __init__(
        self,
        items: Sequence[Any],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        state: Collection[TensorSpec],
    ) -> None:
        self.borders: dict[TensorSpec, Border] = {}
        copies = []
        for item in each_item(items):
            if isinstance(item, Choice):
                for position, border in item.step.borders.items():
                    spec = item.inputs[position]
                    self.borders[spec] = border.union(self.border(spec))
            elif isinstance(item, Copy):
                copies.append(item)
        self._copied = {copy.source for copy in copies}
        self._assigned = {copy.target for copy in copies}
        self.elided: set[Choice | Copy] = set()
        """Reshapes and copies whose result shares the memory of their source."""
        self.storage: dict[Buffer, Sequence[int]] = {}
        self._time, self._scratch = 0, dict[Choice, _Block]()
        self._blocks = {spec: self._block(spec, f"input{at}") for at, spec in enumerate(inputs)}
        self._strides: dict[TensorSpec, Shape] = {}
        self._caches: set[TensorSpec] = set()
        """The inputs that are appended to, and the outputs that they become."""
        for item in items:
            if isinstance(item, Choice) and item.outputs and item.outputs[0] in outputs:
                self._place_cache(item, state)
        self._place(items)
        self._time += 1
        self._use(outputs)
        self._set_apart(inputs, outputs)
        for copy in copies:
            if copy.site is None:
                self._place_in_batch(copy)
        blocks = dict.fromkeys([*self._blocks.values(), *self._scratch.values()])
        shared = [block for block in blocks if not block.is_placed]
        self.storage |= _assign_slots([block for block in shared if is_open(block.buffer.nbytes)])
        arena = _assign_offsets(block for block in shared if not block.buffer.alias)
        self.storage[arena] = [arena.nbytes]

    def border(self, spec: TensorSpec) -> Border:
        return self.borders.get(spec, _NO_BORDER)

    def buffers(self, choice: Choice) -> Buffers:
        borders, scratch = choice.step.borders, self._scratch[choice].buffer
        inputs = [self.view(s, borders.get(i, _NO_BORDER)) for i, s in enumerate(choice.inputs)]
        outputs = [self.view(spec) for spec in choice.outputs]
        return Buffers(inputs, outputs, View(scratch, (scratch.nbytes,), UINT8))

    def view(self, spec: TensorSpec, border: Border = _NO_BORDER) -> Any:
        """The tensor, with as much of the room around it as `border` asks for."""
        if spec.value is not None:
            top, right, bottom, left = border
            widths = (0, 0), (top, bottom), (left, right), (0, 0)
            return np.pad(spec.value, widths) if any(border) else np.asarray(spec.value, order="C")
        if spec.elements is not None:
            make = partial(_shape_tensor, spec.shape, spec.dtype)
            return table(spec.shape, spec.dtype, make, *spec.elements.flat)
        if spec in self._strides:
            return View(self._blocks[spec].buffer, spec.shape, spec.dtype, self._strides[spec])
        room = self.border(spec)
        whole = View(self._blocks[spec].buffer, bordered_shape(spec.shape, room), spec.dtype)
        if room == border:
            return whole
        top, left = room.top - border.top, room.left - border.left
        _, height, width, _ = bordered_shape(spec.shape, border)
        return along(along(whole, 1, top, height), 2, left, width)

    def _block(self, spec: TensorSpec, name: str) -> _Block:
        size = math.prod(bordered_shape(spec.shape, self.border(spec))) * spec.dtype.itemsize
        if is_open(size):  # a guard, past which a plan for exact shapes names the tensor
            current_limits().check("max_tensor_bytes", size, "a tensor's size in bytes")
        return _Block(Buffer("temporary", size, name), self._time, self._time)

    def _use(self, specs: Iterable[TensorSpec | None], *, binds: bool = False) -> None:
        for spec in specs:
            if spec in self._blocks:
                self._blocks[spec].last = self._time
                self._blocks[spec].is_bound |= binds

    def _place(self, items: Iterable[Any]) -> None:
        for item in items:
            self._time += 1
            if isinstance(item, Choice):
                self._place_step(item)
            elif isinstance(item, Copy):
                if item.target not in self._blocks:
                    self._blocks[item.target] = self._block(item.target, f"t{self._time}")
                self._use([item.source, item.target])
            elif isinstance(item, Branch):
                self._use([item.condition])
                self._place(item.then + item.otherwise)
            else:
                self._place_loop(item)

    def _place_cache(self, choice: Choice, state: Collection[TensorSpec]) -> None:
        """If the step appends to state, make the old value and the new aliases of one buffer."""
        site, new = choice.site, choice.outputs[0]
        axis = site.params.appended_axis(new.ndim)
        if axis is None or choice.step.fused or site.is_quantized:
            return
        old = site.inputs[0]
        self._caches |= {old, new} if is_open(old.nbytes) else set()
        # A step takes gaps only between the rows and the images of a 4-D buffer.
        has_no_gaps = all((extent == 1) is True for extent in new.shape[:axis])
        fits = has_no_gaps or (new.ndim == 4 and axis < 3)
        if not fits or old not in state or not self._is_free(old) or any(self.border(new)):
            return
        shape = list(new.shape)
        shape[axis] = (shape[axis] // _STATE_GROWTH + 1) * _STATE_GROWTH
        room = self._block(new.with_shape(shape), f"state{len(self.storage)}").buffer
        room.kind, self.storage[room] = "state", [room.nbytes]
        self._blocks[new] = self._block(new, f"{room.name}.new")
        for spec in old, new:
            self._blocks[spec].buffer.alias, self._blocks[spec].is_placed = Pointer(room), True
            self._strides[spec] = dense_strides(tuple(shape), spec.dtype.itemsize)

    def _place_step(self, choice: Choice) -> None:
        self._use(choice.inputs)
        if choice.step.only_reshapes and self._can_share(choice.inputs[0], choice.outputs[0]):
            self._blocks[choice.outputs[0]] = self._blocks[choice.inputs[0]]
            self.elided.add(choice)
            return
        for at, spec in enumerate(choice.outputs):
            if spec not in self._strides:
                self._blocks[spec] = self._block(spec, f"t{self._time}" + f".{at}" * bool(at))
        is_host_call = not isinstance(choice.step, CompiledStep)
        self._use([*choice.inputs, *choice.outputs], binds=is_host_call)
        scratch = Buffer("temporary", choice.step.scratch_bytes, f"scratch{self._time}")
        self._scratch[choice] = _Block(scratch, self._time, self._time)

    def _can_share(self, source: TensorSpec, result: TensorSpec) -> bool:
        if source not in self._blocks or any(self.border(source)) or any(self.border(result)):
            return False
        if source in self._strides:
            return False
        if source in self._assigned:
            if result in self._copied:  # a loop may overwrite its state before that copy
                return False
            self._assigned.add(result)
        return is_open(*source.shape) == is_open(*result.shape)

    def _place_loop(self, loop: Loop) -> None:
        start = self._time
        for at, stack in enumerate(loop.stacks):
            buffer = Buffer("output", stack.nbytes, f"stack{at}")
            self._blocks[stack] = _Block(buffer, start, start, is_placed=True)
        for copy in loop.body:
            is_by_row = isinstance(copy, Copy) and copy.target_row is loop.counter
            if is_by_row and copy.target not in self._blocks:
                self._blocks[copy.target] = self._block(copy.target, f"stack{len(self._blocks)}")
        self._place(loop.test)
        self._time += 1
        self._use([loop.condition])
        self._place(loop.body)
        for block in self._blocks.values():
            if block.first <= start <= block.last:  # the next iteration needs it again
                block.last = self._time

    def _set_apart(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        """Let the caller's own arrays serve as the large inputs and outputs, and as caches."""
        users = collections.Counter(self._blocks[spec] for spec in (*inputs, *outputs))
        ends: dict[Kind, Sequence[TensorSpec]] = {"input": inputs, "output": outputs}
        for kind, specs in ends.items():
            for spec in specs:
                block = self._blocks[spec]
                block.buffer.kind = kind
                # Kernels may read a little past the end of bytes, which only the arena allows.
                can_move = spec.dtype == FLOAT32 and users[block] == 1 and self._is_free(spec)
                if can_move and (
                    spec in self._caches or typical(spec.nbytes) >= _COSTLY_COPY_BYTES
                ):
                    block.is_placed = True
                    self.storage[block.buffer] = [block.buffer.nbytes]

    def _place_in_batch(self, copy: Copy) -> None:
        """Compute a sample where it lies in its batch, if no step needs it elsewhere."""
        sample, batch = (copy.source, copy.target)[:: -1 if copy.source_row else 1]
        if self._is_free(sample):
            block, row = (
                self._blocks[sample],
                cast(Counter, copy.source_row or copy.target_row).symbol,
            )
            block.buffer.alias = Pointer(self._blocks[batch].buffer, row * sample.nbytes)
            block.is_placed = True
            self.elided.add(copy)

    def _is_free(self, spec: TensorSpec) -> bool:
        block = self._blocks[spec]
        return not (block.is_bound or block.is_placed or any(self.border(spec)))


def bordered_shape(shape: Shape, border: Border) -> Shape:
    if not any(border):
        return shape
    batch, height, width, channels = shape
    return batch, border.top + height + border.bottom, border.left + width + border.right, channels


def _shape_tensor(shape: Shape, dtype: DType, *numbers: int) -> Array:
    return aligned_copy(np.array(numbers, np.int64).astype(dtype).reshape(shape))


def _assign_slots(blocks: Sequence[_Block]) -> dict[Buffer, Sequence[int]]:
    """Give each block the free slot that is nearest in size, going by the example."""
    slots: list[Buffer] = []
    sizes: list[dict[Hashable, int]] = []
    room: list[int] = []
    busy_until: list[int] = []
    for block in sorted(blocks, key=lambda block: block.first):
        size = block.buffer.nbytes
        need = typical(size) + 1
        misfits = {
            at: max(need / room[at], room[at] / need)
            for at, last in enumerate(busy_until)
            if last < block.first
        }
        at = min(misfits, key=misfits.__getitem__, default=len(slots))
        if at == len(slots):
            slots.append(Buffer("temporary", 0, f"slot{at}"))
            sizes.append({})
            room.append(0)
            busy_until.append(0)
        block.buffer.alias, sizes[at][cast(Dim, size).terms] = Pointer(slots[at]), size
        room[at], busy_until[at] = max(room[at], need), block.last
    return {slot: list(needs.values()) for slot, needs in zip(slots, sizes, strict=True)}


def _assign_offsets(blocks: Iterable[_Block]) -> Buffer:
    """Give each block the lowest gap of an arena that holds it while it lives."""
    arena, gaps = Buffer("temporary", 0, "arena"), _Gaps()
    born, dying = defaultdict(list), defaultdict(list)
    for block in blocks:
        block.buffer.alias = Pointer(arena)
        if block.buffer.nbytes:
            born[block.first].append(block.buffer)
            dying[block.last].append(block.buffer)
    for time in sorted(born.keys() | dying.keys()):
        for buffer in born[time]:
            size = aligned_size(buffer.nbytes)
            buffer.alias = Pointer(arena, offset := gaps.take(size))
            arena.nbytes = max(arena.nbytes, offset + size)
        for buffer in dying[time]:
            offset = cast(Pointer, buffer.alias).offset
            gaps.give_back(offset, offset + aligned_size(buffer.nbytes))
    return arena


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
