"""Steps of an open plan whose providers need numbers, and are prepared for each set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from opulate.base.dims import evaluate, is_static
from opulate.base.limits import current_limits
from opulate.base.sizes import Sizes
from opulate.kernels.common.aligned import aligned_zeros
from opulate.kernels.common.sizing import Sizing, active_sizing
from opulate.registry import Buffers, Provider, Site, Step, TensorSpec
from opulate.registry.dispatch import find_kernel
from opulate.registry.site import Call, Plan
from opulate.registry.table import BUILT_IN
from opulate.runtime.memory import bordered_shape
from opulate.runtime.select import Choice, choose, read_only
from opulate.schema.dtypes import UINT8, Array


def at_sizes(spec: TensorSpec, sizes: Sizes) -> TensorSpec:
    return _with_numbers(spec, [evaluate(extent, sizes) for extent in _extents_of(spec)])


def site_at_sizes(site: Site, sizes: Sizes) -> Site:
    if not sizes:
        return site
    inputs, outputs = (
        tuple(at_sizes(s, sizes) for s in specs) for specs in (site.inputs, site.outputs)
    )
    return replace(site, inputs=inputs, outputs=outputs)


def late_choice(site: Site, providers: Sequence[Provider]) -> Choice:
    plan = Plan(site.plan.threads, shapes_repeat=False, cache=site.plan.cache)
    specs, count = (*site.inputs, *site.outputs), len(site.inputs)
    reads = [at for at, spec in enumerate(site.inputs) if not spec.is_constant]
    extents = [_extents_of(spec) for spec in specs]

    @lru_cache(current_limits().max_plans)
    def prepared(*numbers: tuple[int, ...]) -> Choice:
        sized = tuple(map(_with_numbers, specs, numbers))
        return choose(
            replace(site, inputs=sized[:count], outputs=sized[count:], plan=plan), providers
        )

    def bind(buffers: Buffers) -> Call:
        sizing = active_sizing()
        readers = list(map(sizing.reader, extents))
        arrays = [sizing.resolver(array) for array in (*buffers.inputs, *buffers.outputs)]

        def bind_now() -> Call:
            present = [resolve() for resolve in arrays]
            choice = prepared(*(tuple(read()) for read in readers))
            inputs = {choice.site.inputs[at]: x for at, x in zip(reads, present, strict=False)}
            return _bound(choice, inputs, present[len(reads) :])

        return _Rebound(sizing, bind_now)

    kernel = find_kernel(site.params)
    return Choice(
        site,
        Step(bind, [site.inputs[at] for at in reads]),
        providers[-1],
        kernel.owner if kernel else BUILT_IN,
        (),
        is_plain=True,
    )


def _extents_of(spec: TensorSpec) -> Sequence[int]:
    if spec.elements is not None:
        return list(spec.elements.flat)
    return () if is_static(spec.shape) else spec.shape


def _with_numbers(spec: TensorSpec, numbers: Sequence[int]) -> TensorSpec:
    if spec.elements is not None:
        value = np.array(numbers, np.int64).astype(spec.dtype).reshape(spec.shape)
        return spec.with_value(read_only(value))
    return spec.with_shape(numbers) if numbers else spec


class _Rebound:
    def __init__(self, sizing: Sizing, bind: Callable[[], Call]) -> None:
        self.sizing, self.bind = sizing, bind
        self.sizes: Sizes | None = None

    def __call__(self) -> None:
        if self.sizes is not self.sizing.sizes:
            self.call, self.sizes = self.bind(), self.sizing.sizes
        self.call()


def _bound(choice: Choice, inputs: Mapping[TensorSpec, Array], outputs: Sequence[Array]) -> Call:
    """The plan has left no room for the step's borders and scratch, so it gets its own."""
    step, copies = choice.step, []
    given = [inputs[s] if s in inputs else np.asarray(s.value, order="C") for s in choice.inputs]
    for position, border in step.borders.items():
        x = given[position]
        given[position] = room = aligned_zeros(bordered_shape(x.shape, border), x.dtype)
        copies.append((room[:, border.top :, border.left :][:, : x.shape[1], : x.shape[2]], x))
    scratch = aligned_zeros((step.scratch_bytes,), UINT8) if step.scratch_bytes else _NO_BYTES
    call = step.bind(Buffers(given, outputs, scratch))
    if choice.provider.link and not choice.is_plain:
        call = choice.provider.link([call], choice.site.plan.threads)

    def after_copies() -> None:
        for target, source in copies:
            np.copyto(target, source)
        call()

    return after_copies if copies else call


_NO_BYTES = aligned_zeros((0,), UINT8)
