"""From sites to a program: fusion, the choice of providers, and running a batch by samples."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opulate.base.dims import Undecided, is_same
from opulate.base.errors import KernelError
from opulate.base.sizes import Example, typical
from opulate.graph.infer.constants import Constants
from opulate.registry import Provider, Site, TensorSpec
from opulate.registry.breakdown import Breakdown
from opulate.registry.site import Plan
from opulate.runtime.late import late_choice
from opulate.runtime.program import NeedNumbers, Program, Threads
from opulate.runtime.providers import warn_left_out
from opulate.runtime.select import Choice, can_be_fused, choose, choose_open

_SAMPLE_BYTES_THAT_FILL_A_CACHE = 1 << 18


@dataclass
class Scheduler:
    """What all the programs of a session share."""

    constants: Constants
    providers: Sequence[Provider]
    threads: Threads
    may_fall_back: bool = False
    """Whether a provider that breaks down is left out from then on."""
    packed: dict[Hashable, tuple[object, Any]] = field(default_factory=dict)

    @property
    def takes_open_shapes(self) -> bool:
        return any(provider.takes_open_shapes for provider in self.providers)

    def program(
        self,
        sites: Sequence[Site],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        example: Example,
        *,
        fuse: bool,
        shapes_repeat: bool,
        splits: bool = True,
    ) -> Program:
        """Unless it `splits`, a batch is never run by samples."""
        samples = _separable_batch(sites) if fuse and splits else None
        if samples is not None:
            sample = {spec: _one_sample(spec) for spec in _computed(sites)}
            inputs, outputs = [sample[s] for s in inputs], [sample[s] for s in outputs]
            for site in sites:
                site.inputs = tuple(sample.get(spec, spec) for spec in site.inputs)
                site.outputs = tuple(sample[spec] for spec in site.outputs)

        late: set[Site] = set()
        while True:
            try:
                with self._planning(sites, outputs if fuse else None, shapes_repeat) as readers:
                    choices = self._choose(sites, readers, late, example)
                    return Program(choices, inputs, outputs, self.threads, example, samples)
            except NeedNumbers as error:
                if late.issuperset(error.sites):
                    raise Undecided("a step cannot be bound to open shapes") from error
                late.update(error.sites)
            except Breakdown as error:
                others = [p for p in self.providers if p.name != error.provider]
                if not self.may_fall_back or len(others) == len(self.providers):
                    raise
                self.providers, self.packed = others, {}
                warn_left_out(error.provider, str(error))

    @contextmanager
    def _planning(
        self, sites: Sequence[Site], outputs: Sequence[TensorSpec] | None, shapes_repeat: bool
    ) -> Iterator[dict[TensorSpec, list[Site]]]:
        """Give the sites their plan. With no `outputs` to tell what is needed, nothing is fused."""
        readers = {} if outputs is None else self._readers(sites, outputs)
        writers = {spec: site.params for site in sites for spec in site.outputs}
        plan = Plan(self.threads.count, shapes_repeat, readers, self.packed, writers)
        for position, site in enumerate(sites):
            site.position, site.plan = position, plan
        try:
            yield readers
        finally:
            readers.clear()  # a cycle through the sites, which would delay freeing the plan
            # Constants that follow from one set of shapes must not outlive their plan.
            for key, (constant, _) in list(self.packed.items()):
                if not self.constants.holds(constant):
                    del self.packed[key]

    def _readers(
        self, sites: Sequence[Site], outputs: Sequence[TensorSpec]
    ) -> dict[TensorSpec, list[Site]]:
        readers: dict[TensorSpec, list[Site]] = {s: [] for site in sites for s in site.outputs}
        for spec in outputs:
            readers.pop(spec, None)
        for site in sites:
            is_fusable = can_be_fused(site, self.providers)
            for spec in dict.fromkeys(site.inputs):
                if not is_fusable:
                    readers.pop(spec, None)
                elif spec in readers:
                    readers[spec].append(site)
        return readers

    def _choose(
        self,
        sites: Sequence[Site],
        readers: dict[TensorSpec, list[Site]],
        late: Collection[Site],
        example: Example,
    ) -> list[Choice]:
        choices = []
        taken: set[Site] = set()
        for site in sites:
            if site in taken:
                continue
            if site in late or (example.sizes and site.is_open):
                choice = None if site in late else choose_open(site, self.providers)
                choice = choice or late_choice(site, self.providers)
            else:
                choice = choose(site, self.providers)
            _check_fusion(choice)
            choices.append(choice)
            taken.update(choice.step.fused)
            for fused in choice.step.fused:
                for spec in fused.inputs:
                    readers.pop(spec, None)  # no other step may fuse its way into this one
        # A fused step runs where its last site stood, when all their inputs are ready.
        return sorted(choices, key=lambda choice: choice.sites[-1].position)


def _check_fusion(choice: Choice) -> None:
    for site in choice.sites[:-1]:
        for spec in site.outputs:
            readers = site.readers(spec)
            if readers is None or not set(readers) <= set(choice.sites):
                raise KernelError(f"{choice.owner} fuses away an output that others need", at=site)


def _computed(sites: Sequence[Site]) -> list[TensorSpec]:
    specs = (spec for site in sites for spec in (*site.inputs, *site.outputs))
    return [spec for spec in dict.fromkeys(specs) if not spec.is_constant]


def _separable_batch(sites: Sequence[Site]) -> int | None:
    """The batch size, if samples can run one by one and are large enough to gain by it."""
    specs = _computed(sites)
    first = specs[0].shape[:1] if specs else ()
    if not first or not all(
        is_same(spec.shape[:1], first) and spec.elements is None for spec in specs
    ):
        return None
    batch, largest = first[0], max(typical(spec.nbytes) for spec in specs)
    if batch < 2 or largest < typical(batch) * _SAMPLE_BYTES_THAT_FILL_A_CACHE:
        return None
    return batch if all(site.params.keeps_samples_apart(site) for site in sites) else None


def _one_sample(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(1, *spec.shape[1:]))
