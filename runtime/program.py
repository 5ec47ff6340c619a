"""`Program`: steps whose shapes are known or follow from a few sizes, bound to memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from opulate.base.dims import Undecided, evaluate
from opulate.base.errors import OpulateError
from opulate.base.limits import current_limits
from opulate.base.sizes import Example, Sizes, typical
from opulate.kernels.common.sizing import Sizing
from opulate.registry import Provider, Site, TensorSpec
from opulate.registry.dispatch import blame
from opulate.registry.site import Call, Relocatable
from opulate.runtime.blas import blas_threads
from opulate.runtime.memory import Arena, MemoryPlan
from opulate.runtime.select import Choice
from opulate.schema.dtypes import Array

StepWatcher: TypeAlias = Callable[[Choice, Call, Sequence[Array]], None]
"""Given each step, the call that runs it, and its output buffers. It must make the call."""

_FLOPS_THAT_BLAS_THREADS = 1 << 18


@dataclass(frozen=True)
class Threads:
    count: int
    is_explicit: bool
    """If not, BLAS keeps whatever setting the process has."""


class NeedNumbers(Exception):
    """The steps of `sites` have turned out not to serve every size."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites


class Program:
    """Callers on several threads each borrow an arena of their own."""

    def __init__(
        self,
        choices: Sequence[Choice],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        threads: Threads,
        example: Example,
        samples: int | None = None,
    ) -> None:
        self.choices, self.inputs, self.outputs = choices, inputs, outputs
        self.threads, self.example = threads, example
        self.samples = samples
        """The batch size, if the steps are for one sample and run once for each."""
        linkers = {_linker(choice) for choice in choices}
        is_one_call = len(linkers) == 1 and None not in linkers and not example.sizes
        self.can_run_again = is_one_call and samples is None
        self.memory = MemoryPlan(choices, inputs, outputs, may_relocate=is_one_call)
        self.blas_threads = self._blas_threads()
        self.idle = [Instance(self)]

    def _blas_threads(self) -> int | None:
        in_python = [choice for choice in self.choices if not _linker(choice)]
        if all(typical(c.site.params.flops(c.site)) < _FLOPS_THAT_BLAS_THREADS for c in in_python):
            return None
        if len(in_python) < len(self.choices):
            return 1  # BLAS workers spin after each product, on the cores that a provider's need
        return self.threads.count if self.threads.is_explicit else None

    def run(
        self, values: Sequence[Array], sizes: Sizes, watcher: StepWatcher | None = None
    ) -> list[Array]:
        """New arrays for the outputs."""
        with self.lent(sizes) as instance:
            if self.samples is None:
                results = [np.empty(y.shape, y.dtype) for y in instance.outputs]
                instance.run(values, results, watcher)
            else:
                samples = evaluate(self.samples, sizes)
                size = self.memory.size_at(sizes) + samples * sum(
                    y.nbytes for y in instance.outputs
                )
                current_limits().check("max_memory_bytes", size, "the size in bytes of its buffers")
                results = [np.empty((samples, *y.shape[1:]), y.dtype) for y in instance.outputs]
                for n in range(samples):
                    given, wanted = ([a[n : n + 1] for a in ends] for ends in (values, results))
                    instance.run(given, wanted, watcher)
        return results

    @contextmanager
    def lent(self, sizes: Sizes) -> Iterator[Instance]:
        """An arena at `sizes`. After an error it is dropped, as a worker may still be writing."""
        try:
            instance = self.idle.pop()
        except IndexError:
            instance = Instance(self)
        instance.resize(sizes)
        with blas_threads(self.blas_threads) if self.blas_threads else nullcontext():
            yield instance
        self.idle.append(instance)

    def run_again(self, values: Sequence[Array]) -> list[Array] | None:
        """As `run`, for one call at fixed sizes, which needs no limits. None if all are busy."""
        try:
            instance = self.idle.pop()
        except IndexError:
            return None
        results = [np.empty(y.shape, y.dtype) for y in instance.outputs]
        instance.run(values, results, None)
        self.idle.append(instance)
        return results


def _linker(choice: Choice) -> Provider | None:
    return choice.provider if choice.provider.link and not choice.is_plain else None


class Instance:
    """One arena, and the program's steps bound to it."""

    def __init__(self, program: Program) -> None:
        # No reference to the program: a cycle would keep the arena after its plan is dropped.
        self.choices, self.threads = program.choices, program.threads.count
        self.sizing = Sizing()
        self.arena = arena = Arena(program.memory, self.sizing)
        with program.example.judging(), self.sizing.active():
            self.inputs = [arena.view(spec) for spec in program.inputs]
            self.outputs = [arena.view(spec) for spec in program.outputs]
            self.resolvers = [
                list(map(self.sizing.resolver, e)) for e in (self.inputs, self.outputs)
            ]
            self.bound = self._bind(c for c in program.choices if c not in program.memory.skipped)
            self.joined = list(self._link(list(self.bound)))
        self.separate: dict[Choice, Call] = {}
        self.relocatable: list[int] = []
        """Positions among the inputs and then the outputs."""
        calls, ends = [call for _, call in self.joined], [*program.inputs, *program.outputs]
        if program.memory.relocatable and calls and isinstance(calls[0], Relocatable):
            self.relocatable = [ends.index(spec) for spec in program.memory.relocatable]
            self.relocate = calls[0].relocator([arena.view(ends[i]) for i in self.relocatable])

    def resize(self, sizes: Sizes) -> None:
        if sizes and sizes != self.sizing.sizes:
            self.sizing.resize(sizes)
            self.inputs, self.outputs = ([resolve() for resolve in e] for e in self.resolvers)

    def _bind(self, choices: Iterable[Choice]) -> dict[Choice, Call]:
        bound, undecided = {}, []
        for choice in choices:
            try:
                bound[choice] = choice.step.bind(self.arena.buffers(choice))
            except Exception as error:
                if not (isinstance(error, Undecided) or choice.site.is_open):
                    raise blame(choice.site, choice.owner, "prepare step", error)  # noqa: B904
                undecided.append(choice.site)
        if undecided:
            raise NeedNumbers(undecided)
        return bound

    def _link(self, choices: Sequence[Choice]) -> Iterator[tuple[Choice, Call]]:
        """One call for each run of steps that their provider can join."""
        for provider, group in itertools.groupby(choices, _linker):
            run = list(group)
            if provider and provider.link:
                yield (
                    run[0],
                    provider.link([self.bound[c] for c in run], self.threads),
                )
            else:
                yield from ((choice, self.bound[choice]) for choice in run)

    def run(
        self, values: Sequence[Array], results: Sequence[Array], watcher: StepWatcher | None
    ) -> None:
        inputs, outputs = self.inputs, self.outputs
        if self.relocatable:
            inputs, outputs = self._relocated([*values, *results], watcher is None)
        for at, buffer in enumerate(inputs):
            if buffer is not values[at]:
                buffer[...] = values[at]
        if watcher is None:
            self.call()
        else:
            self._run_watched(watcher)
        for at, buffer in enumerate(outputs):
            if buffer is not results[at]:
                results[at][...] = buffer

    def call(self) -> None:
        """Run the steps on what the input buffers hold."""
        for choice, call in self.joined:
            _call(choice, call)

    def _relocated(
        self, arrays: Sequence[Array], is_allowed: bool
    ) -> tuple[list[Array], list[Array]]:
        """The input and output buffers of this run: the caller's `arrays`, where they will do."""
        buffers = [*self.inputs, *self.outputs]
        for position in self.relocatable:
            flags = arrays[position].flags
            if is_allowed and flags.c_contiguous and flags.aligned:
                buffers[position] = arrays[position]
        self.relocate([buffers[position] for position in self.relocatable])
        return buffers[: len(self.inputs)], buffers[len(self.inputs) :]

    def _run_watched(self, watcher: StepWatcher) -> None:
        if not self.separate:
            self.separate = dict(pair for choice in self.bound for pair in self._link([choice]))
        for choice in self.choices:
            call = self.separate.get(choice, lambda: None)
            outputs = [self.arena.view(spec) for spec in choice.outputs]
            watcher(choice, lambda: _call(choice, call), outputs)  # noqa: B023 (called at once)


def _call(choice: Choice, call: Call) -> None:
    try:
        call()
    except Exception as error:
        if isinstance(error, OpulateError) and error.node is not None:
            raise  # one of the steps that are linked into the call has named itself
        raise blame(choice.site, choice.owner, "kernel", error)  # noqa: B904
