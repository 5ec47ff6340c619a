"""`Compiler`: from a trace to a `Plan`. It chooses and fuses steps, plans memory, and binds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from opulate.base.dims import Undecided, is_same
from opulate.base.errors import KernelError
from opulate.base.origins import note_origin
from opulate.base.sizes import Example, typical
from opulate.graph.infer.constants import Constants
from opulate.kernels import plan
from opulate.kernels.common.aligned import packing_in_slabs
from opulate.kernels.common.buffers import Pointer
from opulate.kernels.common.views import along
from opulate.kernels.jit.launches import NEXT_WEIGHTS
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.plan import CompiledStep, Counter, HostCall, Instruction, Operation, Plan
from opulate.registry import Buffers, Provider, Site, TensorSpec
from opulate.registry.breakdown import Breakdown
from opulate.registry.dispatch import blame
from opulate.registry.site import Call, Packings, PlanContext
from opulate.registry.table import BUILT_IN
from opulate.runtime.late import late_choice
from opulate.runtime.link import Program
from opulate.runtime.memory import MemoryPlan
from opulate.runtime.providers import warn_left_out
from opulate.runtime.select import Choice, can_be_fused, choose, choose_open
from opulate.runtime.trace import Branch, Copy, Item, Loop, each_item, reads_of
from opulate.schema.dtypes import Array

_SAMPLE_BYTES_THAT_FILL_A_CACHE = 1 << 18
_NO_SCRATCH = np.empty(0, np.uint8)


class Options(NamedTuple):
    example: Example
    fuse: bool
    shapes_repeat: bool
    """False where shapes may differ on every run, so that costly preparation would not pay."""
    state: Collection[TensorSpec] = ()
    """The inputs that belong to the session, and may grow in place."""


@dataclass
class Compiler:
    """The settings and the packed weights that all the plans of a session share."""

    constants: Constants
    providers: Sequence[Provider]
    threads: int
    limits_blas: bool
    """Whether the user chose the threads. If not, BLAS keeps the setting that the process has."""
    may_fall_back: bool
    """Whether a provider that breaks down is left out from then on."""
    packed: Packings = field(default_factory=Packings)

    @property
    def is_native(self) -> bool:
        return any(provider.is_compiler for provider in self.providers)

    def compile(
        self,
        items: list[Item],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        options: Options,
    ) -> Program:
        """A plan for `items`, linked once so that its kernels are known to compile."""
        example, fuse, shapes_repeat, state = options
        if fuse and not state and (samples := _separable_batch(items)) is not None:
            items = [_by_samples(cast(list[Site], items), inputs, outputs, samples)]
        late: set[Site] = set()
        while True:
            try:
                with self._planning(items, outputs if fuse else None, shapes_repeat) as readers:
                    chosen = self._choose(items, readers, late)
                    found = self.plan(chosen, inputs, outputs, example, state)
                    return Program(found, limits_blas=self.limits_blas)
            except _NeedNumbers as error:
                if late.issuperset(error.sites):
                    raise Undecided("a step cannot be bound to open shapes") from error
                late.update(error.sites)
            except Breakdown as error:
                others = [p for p in self.providers if p.name != error.provider]
                if not self.may_fall_back or len(others) == len(self.providers):
                    raise
                self.providers, self.packed = others, Packings()
                warn_left_out(error.provider, str(error))

    def plan(
        self,
        chosen: Sequence[Any],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        example: Example,
        state: Collection[TensorSpec] = (),
    ) -> Plan:
        memory = MemoryPlan(chosen, inputs, outputs, state)
        binder = _Binder(memory, self.providers)
        body = binder.bound(chosen)
        if binder.undecided:
            raise _NeedNumbers(binder.undecided)
        _look_ahead(body)
        given, results = (list(map(memory.view, specs)) for specs in (inputs, outputs))
        guards = list(example.answers.values())
        return Plan(given, results, body, memory.storage, self.threads, example.sizes, guards)

    @contextmanager
    def _planning(
        self, items: Sequence[Item], outputs: Sequence[TensorSpec] | None, shapes_repeat: bool
    ) -> Iterator[dict[TensorSpec, list[Site]]]:
        """Give the sites their context. Without `outputs`, all is needed and nothing is fused."""
        sites = [item for item in each_item(items) if isinstance(item, Site)]
        readers = {} if outputs is None else self._readers(items, outputs)
        plain = (site for site in sites if can_be_fused(site, self.providers))
        writers = {spec: site for site in plain for spec in site.outputs}
        context = PlanContext(self.threads, shapes_repeat, readers, self.packed, writers)
        for position, site in enumerate(sites):
            site.position, site.context = position, context
        try:
            with packing_in_slabs():
                yield readers
        finally:
            readers.clear()  # cycles through the sites, which would delay freeing the plan
            writers.clear()
            # Constants that follow from one set of shapes must not outlive their plan.
            for key in list(self.packed):
                if not self.constants.holds(key[0].value):
                    del self.packed[key]

    def _readers(
        self, items: Sequence[Item], needed: Collection[TensorSpec | None]
    ) -> dict[TensorSpec, list[Site]]:
        """The sites that read each tensor which fusion may leave unstored."""
        sites = [item for item in items if isinstance(item, Site)]
        readers: dict[TensorSpec, list[Site]] = {s: [] for site in sites for s in site.outputs}
        stored, inner = set(needed), dict[TensorSpec, list[Site]]()
        for item in items:
            if isinstance(item, Site) and can_be_fused(item, self.providers):
                for spec in readers.keys() & set(item.inputs):
                    readers[spec].append(item)
            else:
                stored.update(spec for each in each_item([item]) for spec in reads_of(each))
            for region in _regions(item):
                inner |= self._readers(region, reads_of(item))
        return {spec: sites for spec, sites in readers.items() if spec not in stored} | inner

    def _choose(
        self, items: Sequence[Item], readers: dict[TensorSpec, list[Site]], late: Collection[Site]
    ) -> list[Any]:
        """`items` with a `Choice` for each site, or for each run of sites that are fused."""
        # A fused step runs where its last site stood, when all their inputs are ready.
        chosen: dict[Item, Any] = dict(zip(items, items, strict=True))
        for item in items:
            if isinstance(item, Branch):
                then, otherwise = (self._choose(arm, readers, late) for arm in _regions(item))
                chosen[item] = replace(item, then=then, otherwise=otherwise)
            elif isinstance(item, Loop):
                test, body = (self._choose(region, readers, late) for region in _regions(item))
                chosen[item] = replace(item, test=test, body=body)
            elif isinstance(item, Site) and chosen[item] is item:
                choice = self._choice(item, is_late=item in late)
                chosen.update(dict.fromkeys(choice.sites))
                chosen[choice.sites[-1]] = choice
                for spec in (x for site in choice.sites if site is not item for x in site.inputs):
                    readers.pop(spec, None)  # no other step may fuse its way into this one
                for spec in choice.outputs if choice.sites[1:] else ():
                    cast(Any, item.context.writers).pop(spec, None)  # nor absorb its end
        return [item for item in chosen.values() if item]

    def _choice(self, site: Site, *, is_late: bool) -> Choice:
        if is_late or site.is_open:
            choice = None if is_late else choose_open(site, self.providers)
            choice = choice or late_choice(site, self.providers, self.plan)
        else:
            choice = choose(site, self.providers)
        if not isinstance(choice.step, CompiledStep) and not choice.step.fused:
            note_origin(choice.step.bind, partial(self._host_step, site, choice.provider, is_late))
        for fused in choice.sites[:-1]:
            for readers in map(fused.readers, fused.outputs):
                if readers is None or not set(readers) <= set(choice.sites):
                    fault = f"{choice.owner} fuses away an output that others need"
                    raise KernelError(fault, at=fused)
        return choice

    def _host_step(self, site: Site, provider: Provider, is_late: bool) -> Callable[..., Call]:
        if is_late or site.is_open:
            return late_choice(site, self.providers, self.plan).step.bind
        return choose(site, [provider]).step.bind


def _regions(item: Item) -> Sequence[list[Item]]:
    if isinstance(item, Branch):
        return item.then, item.otherwise
    return (item.test, item.body) if isinstance(item, Loop) else ()


class _NeedNumbers(Exception):
    """The steps of `sites` have turned out not to serve every size."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites


class _Binder:
    """Turns chosen steps into instructions, on the views that a memory plan gives them."""

    def __init__(self, memory: MemoryPlan, providers: Sequence[Provider]) -> None:
        self.memory, self.undecided = memory, list[Site]()
        self.copier = next((p for p in providers if p.is_compiler), providers[-1])
        self.last_resort = providers[-1]

    def bound(self, items: Sequence[Any]) -> list[Instruction]:
        return list(map(self._instruction, items))

    def _instruction(self, item: Choice | Copy | Branch | Loop) -> Instruction:
        view = self.memory.view
        if isinstance(item, Branch):
            return plan.If(view(item.condition), self.bound(item.then), self.bound(item.otherwise))
        if isinstance(item, Loop):
            test, body, stacks = self.bound(item.test), self.bound(item.body), item.stacks
            flag = view(item.condition) if item.condition else None
            return plan.While(
                item.counter, body, item.count, test, flag, list(map(view, stacks)), item.site
            )
        if isinstance(item, Copy):
            return self._copy(item)
        body = [] if item in self.memory.elided else self._step(item)
        outputs = list(map(view, item.outputs))
        return Operation(item.sites, item.provider.name, item.owner, item.declined, body, outputs)

    def _step(self, choice: Choice) -> list[Instruction]:
        buffers = self.memory.buffers(choice)
        if not isinstance(choice.step, CompiledStep):
            return [HostCall(choice.step.bind, buffers)]
        try:
            return cast(list[Instruction], choice.step.bind(buffers))
        except Exception as error:
            if not (isinstance(error, Undecided) or choice.site.is_open):
                raise blame(choice.site, choice.owner, "prepare step", error)  # noqa: B904
        self.undecided.append(choice.site)
        return []

    def _copy(self, copy: Copy) -> Operation:
        source, target = self.memory.view(copy.source), self.memory.view(copy.target)
        is_native = self.copier.is_compiler and source.itemsize in (1, 4, 8)
        body: list[Instruction] = []
        if copy in self.memory.elided or any((n == 0) is True for n in source.shape):
            pass
        elif is_native:
            x, y = _row(source, copy.source_row), _row(target, copy.target_row)
            body.append(copy_launch(x, y[0] if y.ndim > x.ndim else y))
        else:
            rows = copy.source_row, copy.target_row
            index = next((row for row in rows if row is not None), 0)
            cell = index.cell if isinstance(index, Counter) else np.array(index)
            bind = partial(_copying, rows[0] is not None, rows[1] is not None)
            body.append(HostCall(bind, Buffers([source, cell], [target], _NO_SCRATCH)))
        provider = self.copier if is_native else self.last_resort
        return Operation([copy.site] if copy.site else [], provider.name, BUILT_IN, (), body, [])


def _row(view: Array, row: int | Counter | None) -> Array:
    if row is None:
        return view
    return along(view, 0, row.symbol if isinstance(row, Counter) else row, 1)


def _copying(from_row: bool, to_row: bool, buffers: Buffers) -> Call:
    (source, row), (target,) = buffers.inputs, buffers.outputs
    if from_row:
        return lambda: np.copyto(target, source[row.item()])
    if to_row:
        return lambda: np.copyto(target[row.item(), None], source)
    return partial(np.copyto, target, source)


def _look_ahead(body: Sequence[Instruction]) -> None:
    """Let each launch bring in the first weights of the next, which then need not wait for them."""
    instructions = list(plan.walk(body))
    chained = {x for chain in instructions if isinstance(chain, plan.Chain) for x in chain.body}
    weighted = [
        launch.arguments
        for launch in instructions
        if isinstance(launch, plan.Launch) and launch not in chained
        if isinstance(weights := launch.arguments.get(NEXT_WEIGHTS), Pointer)
        if weights.buffer.kind == "constant"
    ]
    for arguments, following in itertools.pairwise(weighted):
        arguments[NEXT_WEIGHTS] = following[NEXT_WEIGHTS]


def _computed(sites: Sequence[Site]) -> list[TensorSpec]:
    specs = (spec for site in sites for spec in (*site.inputs, *site.outputs))
    return [spec for spec in dict.fromkeys(specs) if not spec.is_constant]


def _separable_batch(items: Sequence[Item]) -> int | None:
    """The batch size, if samples can run one by one and are large enough to gain by it."""
    sites = [item for item in items if isinstance(item, Site)]
    specs = _computed(sites) if len(sites) == len(items) else []
    first = specs[0].shape[:1] if specs else ()
    if not first or not all(is_same(s.shape[:1], first) and s.elements is None for s in specs):
        return None
    batch, largest = first[0], max(typical(spec.nbytes) for spec in specs)
    if batch < 2 or largest < typical(batch) * _SAMPLE_BYTES_THAT_FILL_A_CACHE:
        return None
    return batch if all(site.params.keeps_samples_apart(site) for site in sites) else None


def _by_samples(
    sites: list[Site], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], count: int
) -> Loop:
    """A loop that runs `sites` on one sample at a time, so that their results stay in cache."""
    sample = {spec: replace(spec, shape=(1, *spec.shape[1:])) for spec in _computed(sites)}
    for site in sites:
        site.inputs = tuple(sample.get(spec, spec) for spec in site.inputs)
        site.outputs = tuple(sample[spec] for spec in site.outputs)
    counter = Counter("sample")
    body = [
        *(Copy(spec, sample[spec], None, source_row=counter) for spec in inputs),
        *sites,
        *(Copy(sample[spec], spec, None, target_row=counter) for spec in outputs),
    ]
    return Loop(counter, body, count)
