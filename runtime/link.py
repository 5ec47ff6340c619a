"""`Program` and `Linked`: a plan, given memory and addresses so that it can run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, cast

import numpy as np

from opulate.base.dims import evaluate
from opulate.base.errors import OpulateError, located
from opulate.base.limits import current_limits
from opulate.base.sizes import Example, Extents, Sizes
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.common.buffers import Buffer
from opulate.kernels.common.views import View, pointer_to, workspace
from opulate.kernels.jit.team import Team
from opulate.kernels.plan import HostCall, If, Launch, Operation, Plan, While, walk
from opulate.registry import Buffers
from opulate.registry.dispatch import blame
from opulate.registry.site import Call
from opulate.runtime.arena import Arena, StateArray, is_borrowed, state_behind
from opulate.runtime.assemble import Assembly
from opulate.runtime.blas import blas_threads
from opulate.runtime.interpret import StepWatcher, interpret
from opulate.schema.dtypes import INT64, UINT8, Array

_FLOPS_THAT_BLAS_THREADS = 1 << 18
_FIRST_STACK_BYTES = 1 << 16

_CALLS, _LAST_ROW = 0, 1


class Program:
    """A plan that any number of threads can run at once, each on a `Linked` of its own."""

    def __init__(self, plan: Plan, limits_blas: bool) -> None:
        self.plan, self._limits_blas, self._extents = plan, limits_blas, Extents()
        self._storage = [list(map(self._extents.place, sizes)) for sizes in plan.storage.values()]
        if not plan.example:
            what = "the size in bytes of its buffers"
            current_limits().check("max_memory_bytes", self.size_at({}), what)
        self._idle = [Linked(plan)]
        steps = [x for x in walk(plan.body) if isinstance(x, Operation) and x.body and x.outputs]
        in_python = [step.sites[0] for step in steps if isinstance(step.body[0], HostCall)]
        self._calls_python, self._blas_threads = bool(in_python), None
        number = Example(plan.example).number
        if any(number(x.params.flops(x)) >= _FLOPS_THAT_BLAS_THREADS for x in in_python):
            # BLAS workers spin after each product, on the cores that compiled kernels need.
            own = plan.threads if limits_blas else None
            self._blas_threads = 1 if len(in_python) < len(steps) else own

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.plan, self._limits_blas)

    def size_at(self, sizes: Sizes) -> int:
        """The bytes that a run at `sizes` needs."""
        number = self._extents(sizes).__getitem__
        return sum([max(map(number, places)) for places in self._storage])

    def run(
        self,
        values: Sequence[Array],
        sizes: Sizes,
        watcher: StepWatcher | None = None,
        into: Sequence[Array | None] = (),
    ) -> tuple[list[Array], int]:
        """As `Linked.run`, and what its loops have counted against `max_calls`."""
        try:
            linked = self._idle.pop()
        except IndexError:
            linked = Linked(self.plan)
        if self._calls_python:
            limit = blas_threads(self._blas_threads) if self._blas_threads else nullcontext()
            with np.errstate(all="ignore"), limit:
                results = linked.run(values, sizes, watcher, into)
        else:
            results = linked.run(values, sizes, watcher, into)
        calls = linked.cells[_CALLS]
        self._idle.append(linked)  # not after an error, which may have left its state half made
        return results, calls


class Linked:
    """A plan with its own memory and assembled instructions. It serves one run at a time."""

    def __init__(self, plan: Plan) -> None:
        self.plan, instructions = plan, list(walk(plan.body))
        loops = [x for x in instructions if isinstance(x, While)]
        self._loop_site = next((loop.site for loop in loops if loop.site), None)
        self._growing = next((loop for loop in loops if loop.stacks), None)
        self._stacks = {x.buffer: x for x in (self._growing.stacks if self._growing else ())}
        homes = (state_behind(x) or x.buffer for x in (*plan.inputs, *plan.outputs))
        self._borrowed = dict.fromkeys(filter(is_borrowed, [*homes, *self._stacks]))
        operations = (x for x in instructions if isinstance(x, Operation))
        self._callers = {c: x for x in operations for c in walk(x.body) if isinstance(c, HostCall)}
        self._bound: dict[HostCall, Call] = {}
        self._borrowers = [c for c in self._callers if not all(map(self._holds, _views_of(c)))]
        """The host calls on memory that changes from run to run: copies, and those on state."""
        self._held_inputs = [(at, x) for at, x in enumerate(plan.inputs) if self._holds(x)]
        self._held_outputs = [y if self._holds(y) else None for y in plan.outputs]
        self._inputs: list[tuple[int, Array]] = []
        self._outputs: list[Any] = []

        cells = cast(View, workspace((2,), INT64))
        views = [cells, *plan.inputs, *plan.outputs, *_seen_by_host(instructions)]
        self.arena = Arena(plan, [view for view in views if view.buffer not in self._stacks])
        self.cells = self.arena.memory(cells.buffer).view(INT64).data
        self._team: Team | None = None
        if any(isinstance(x, Launch) for x in instructions):
            with Example(plan.example).judging():
                self._assemble(Assembly(plan, *map(pointer_to, cells)))

    def _assemble(self, assembly: Assembly) -> None:
        self.arena.link(assembly.words, assembly.buffer)
        start = self.arena.memory(assembly.buffer).ctypes.data + assembly.start.offset
        self._team = Team(start, max(assembly.helpers) + 1, (assembly.kernels, self.arena))
        self._returns, self._helpers = assembly.returns, assembly.helpers
        self._spans, self._length = assembly.spans, assembly.length

    def run(
        self,
        values: Sequence[Array],
        sizes: Sizes,
        watcher: StepWatcher | None = None,
        into: Sequence[Array | None] = (),
    ) -> list[Array]:
        """Arrays of the outputs that share no memory with the plan. They may be those `into`."""
        if sizes != self.arena.sizes:
            self._resize(sizes)
        for at, buffer in self._inputs:
            buffer[...] = values[at]
        self.cells[_CALLS] = 0
        if self._borrowed:
            self._borrow(values, into, is_watched=watcher is not None)
        if watcher is None and self._team:
            self._run_native(0, self._length)
        else:
            interpret(self.plan.body, self, watcher)
        if self._borrowed:
            return self._give_back()
        return [y.copy() for y in self._outputs]

    def _resize(self, sizes: Sizes) -> None:
        self._bound.clear()
        self._inputs, self._outputs, array = [], [], self.arena.array
        self.arena.resize(sizes)
        self._inputs = [(at, array(x)) for at, x in self._held_inputs]
        self._outputs = [y if y is None else array(y) for y in self._held_outputs]

    def _holds(self, view: View) -> bool:
        return pointer_to(view).resolved().buffer not in self._borrowed

    def _borrow(
        self, values: Sequence[Array], into: Sequence[Array | None], *, is_watched: bool
    ) -> None:
        arrays = {}
        for x, value in zip(self.plan.inputs, values, strict=True):
            if is_borrowed(x.buffer):  # a watcher may write to it
                arrays[x.buffer] = (
                    value.copy() if is_watched else np.require(value, None, ("C", "A"))
                )
            elif home := state_behind(x):
                arrays[home] = self._state_memory(x, cast(StateArray, value), home)
        for at, y in enumerate(self.plan.outputs):
            if is_borrowed(y.buffer) and y.buffer not in self._stacks:
                shape = self.arena.place_of(y)[2]
                given = into[at] if into else None
                fits = given is not None and given.flags.c_contiguous
                arrays[y.buffer] = cast(Array, given) if fits else np.empty(shape, y.dtype)
        self.arena.borrow(arrays)
        self.cells[_LAST_ROW] = -1

    def _state_memory(self, view: View, value: StateArray, home: Buffer) -> Array:
        """The memory that `value` lies in, or if that has no room, new memory with a copy of it."""
        size, strides = self.arena.number(home.nbytes), self.arena.place_of(view)[3]
        if value.memory is not None and (value.memory.size, value.strides) == (size, strides):
            return value.memory
        memory = aligned_zeros((size,), UINT8)
        np.ndarray(value.shape, value.dtype, memory, 0, strides)[...] = value
        return memory

    def _give_back(self) -> list[Array]:
        results = []
        for y, own in zip(self.plan.outputs, self._outputs, strict=True):
            if y.buffer in self._stacks:
                results.append(self._stacked(y))
            elif home := state_behind(y):
                results.append(StateArray.of(self.arena.array(y), self.arena.memory(home)))
            else:
                results.append(self.arena.memory(y.buffer) if own is None else own.copy())
        self.arena.give_back(self._borrowed)
        self._unbind_borrowers()
        return results

    def _stacked(self, stack: View) -> Array:
        assert self._growing and self.arena.sizes is not None
        counter = self._growing.counter
        length = evaluate(stack.shape[0], {**self.arena.sizes, counter.name: self._iteration()})
        if max(length, 1) > self.cells[_LAST_ROW] + 1:
            self._grow(max(length, 1))
        return self.arena.memory(stack.buffer)[:length]

    def _iteration(self) -> int:
        assert self._growing
        return int(self.arena.array(self._growing.counter.cell))

    def make_room(self, iteration: int) -> None:
        """Have the stacks of the loop that has some hold the rows of that iteration."""
        if iteration > self.cells[_LAST_ROW]:
            self._grow(iteration + 1)

    def _grow(self, least: int) -> None:
        limits, rows, arrays = current_limits(), self.cells[_LAST_ROW] + 1, dict[Buffer, Array]()
        shapes = {x: list(map(self.arena.number, x.shape[1:])) for x in self._stacks.values()}
        row_bytes = max(sum(math.prod(shape) * x.itemsize for x, shape in shapes.items()), 1)
        with located(self._loop_site):
            for limit in "max_memory_bytes", "max_tensor_bytes":
                limits.check(limit, least * row_bytes, "the size in bytes of what it has stacked")
        most = min(limits.max_memory_bytes, limits.max_tensor_bytes) // row_bytes
        capacity = max(least, min(max(2 * rows, _FIRST_STACK_BYTES // row_bytes), most))
        for x, shape in shapes.items():
            arrays[x.buffer] = np.zeros((capacity, *shape), x.dtype)
            if rows:
                arrays[x.buffer][:rows] = self.arena.memory(x.buffer)
        self.arena.borrow(arrays)
        self._unbind_borrowers()
        self.cells[_LAST_ROW] = capacity - 1

    def _unbind_borrowers(self) -> None:
        for call in self._borrowers:
            self._bound.pop(call, None)

    def execute(self, operation: Operation) -> None:
        if self._team:
            self._run_native(*self._spans[operation])
        else:
            for call in operation.body:
                self._call(cast(HostCall, call))

    def _run_native(self, at: int, end: int) -> None:
        assert self._team
        while at < end:
            if at not in self._returns:
                at = self._team.run(at, end, self._helpers[at])
                if self._loop_site:
                    self.count_calls(0)
                continue
            if isinstance(reason := self._returns[at], HostCall):
                self._call(reason)
            else:
                self.make_room(self._iteration())
            at += 1

    def count_calls(self, more: int) -> None:
        self.cells[_CALLS] += more
        if self.cells[_CALLS] > current_limits().max_calls:
            with located(self._loop_site):
                check_calls(self.cells[_CALLS])

    def _call(self, host_call: HostCall) -> None:
        role = "prepare step"
        try:
            if (call := self._bound.get(host_call)) is None:
                inputs, outputs, scratch = host_call.buffers
                arrays = [list(map(self._array, views)) for views in (inputs, outputs)]
                buffers = Buffers(arrays[0], arrays[1], self._array(scratch))
                call = self._bound[host_call] = host_call.bind(buffers)
            role = "kernel"
            call()
        except Exception as error:
            caller = self._callers[host_call]
            if not caller.sites or (isinstance(error, OpulateError) and error.node is not None):
                raise
            raise blame(caller.sites[0], caller.owner, role, error)  # noqa: B904

    def _array(self, view: Array) -> Array:
        is_stack = isinstance(view, View) and view.buffer in self._stacks
        return self.arena.memory(cast(View, view).buffer) if is_stack else self.arena.array(view)


def check_calls(count: int) -> None:
    current_limits().check("max_calls", count, "an endless loop? The number of calls")


def _views_of(call: HostCall) -> list[Any]:
    return [*call.buffers.inputs, *call.buffers.outputs, call.buffers.scratch]


def _seen_by_host(instructions: Sequence[Any]) -> Iterator[View]:
    """The views that Python looks at as the plan runs, or may if it interprets that."""
    for x in instructions:
        views: list[Any] = []
        if isinstance(x, HostCall):
            views = _views_of(x)
        if isinstance(x, If | While):
            views = [x.condition]
        if isinstance(x, While):  # the last is only there to have the count worked out
            views += [
                x.counter.cell,
                View(x.counter.cell.buffer, [0 if x.count is None else x.count], UINT8),
            ]
        yield from (view for view in views if isinstance(view, View))
