"""Steps of an open plan whose providers need numbers, and are prepared for each set of sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from opulate.base.dims import evaluate
from opulate.base.limits import current_limits
from opulate.base.sizes import Example, Sizes
from opulate.kernels.plan import CompiledStep, Plan
from opulate.registry import Buffers, Provider, Site, Step, TensorSpec
from opulate.registry.dispatch import find_kernel
from opulate.registry.site import Call, PlanContext
from opulate.registry.table import BUILT_IN
from opulate.runtime.link import Linked
from opulate.runtime.select import Choice, choose, read_only
from opulate.schema.dtypes import Array


def at_sizes(spec: TensorSpec, sizes: Sizes) -> TensorSpec:
    """`spec` with numbers for its open extents, or for the elements of a shape tensor."""
    if spec.elements is not None:
        numbers = np.array([evaluate(extent, sizes) for extent in spec.elements.flat], np.int64)
        return spec.with_value(read_only(numbers.astype(spec.dtype).reshape(spec.shape)))
    shape = [evaluate(extent, sizes) for extent in spec.shape]
    return spec.with_shape(shape) if sizes and not spec.is_constant else spec


def late_choice(site: Site, providers: Sequence[Provider], plan: Callable[..., Plan]) -> Choice:
    """A host call that chooses the step for `site` once it sees the arrays."""
    context = PlanContext(site.context.threads, shapes_repeat=False, cache=site.context.cache)
    reads = list(dict.fromkeys(spec for spec in site.inputs if not spec.is_constant))
    specs = [*reads, *site.outputs]

    @lru_cache(current_limits().max_plans)
    def prepared(*keys: tuple[int, ...]) -> tuple[Choice, list[TensorSpec]]:
        sized = dict(zip(specs, map(_with_numbers, specs, keys), strict=True))
        inputs, outputs = (tuple(sized.get(s, s) for s in e) for e in (site.inputs, site.outputs))
        exact = replace(site, inputs=inputs, outputs=outputs, context=context)
        return choose(exact, providers), [sized[spec] for spec in reads]

    def bind(buffers: Buffers) -> Call:
        choice, inputs = prepared(*map(_key, specs, (*buffers.inputs, *buffers.outputs)))
        given, step = dict(zip(inputs, buffers.inputs, strict=True)), choice.step
        if not (isinstance(step, CompiledStep) or step.borders or step.scratch_bytes):
            arrays = [
                given[s] if s in given else np.asarray(s.value, order="C") for s in choice.inputs
            ]
            return step.bind(buffers._replace(inputs=arrays))
        # The open plan has left no room for what this step needs, so it gets a plan of its own.
        given = {spec: array for spec, array in given.items() if not spec.is_constant}
        linked = Linked(plan([choice], list(given), choice.outputs, Example({})))

        def call() -> None:
            results = linked.run(list(given.values()), {}, into=buffers.outputs)
            for output, result in zip(buffers.outputs, results, strict=True):
                if result is not output:
                    np.copyto(output, result)

        return call

    kernel = find_kernel(site.params)
    return Choice(site, Step(bind, reads), providers[-1], kernel.owner if kernel else BUILT_IN, ())


def _key(spec: TensorSpec, array: Array) -> tuple[int, ...]:
    return array.shape if spec.elements is None else tuple(array.ravel().tolist())


def _with_numbers(spec: TensorSpec, numbers: Sequence[int]) -> TensorSpec:
    if spec.elements is None:
        return spec.with_shape(numbers)
    return spec.with_value(read_only(np.array(numbers, spec.dtype).reshape(spec.shape)))
