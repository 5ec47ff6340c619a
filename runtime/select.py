"""Choosing the provider and the step that run each node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opulate.base.dims import Undecided
from opulate.base.errors import KernelError, UnsupportedError
from opulate.kernels.plan import CompiledStep
from opulate.registry import Buffers, Decline, Provider, Site, Step, TensorSpec
from opulate.registry.dispatch import (
    Runner,
    blame,
    checked_results,
    checked_step,
    find_kernel,
    find_prepare,
    runner_of,
    supersedes,
    why_declined,
)
from opulate.registry.register import NUMPY
from opulate.registry.site import Call
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import Array


@dataclass(frozen=True, eq=False)
class Choice:
    """The step that runs a site, and the sites fused into it."""

    site: Site
    step: Step
    provider: Provider
    owner: str
    declined: tuple[str, ...]
    """Why the providers ahead of this one passed."""

    @property
    def sites(self) -> tuple[Site, ...]:
        absorbed = self.step.absorbed if isinstance(self.step, CompiledStep) else ()
        return (*absorbed, self.site, *self.step.fused)

    @property
    def inputs(self) -> Sequence[TensorSpec]:
        return self.site.inputs if self.step.inputs is None else self.step.inputs

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        return self.sites[-1].outputs


def can_be_fused(site: Site, providers: Sequence[Provider]) -> bool:
    """False if a plugin means to run the site: a provider that fused it would bypass the plugin."""
    for provider in providers:
        kernel = find_kernel(site.params, provider.name, site.is_quantized)
        prepare = find_prepare(site.params, provider.name)
        if any(entry and entry.overrides for entry in (kernel, prepare)):
            return False
        if provider.name != NUMPY and any(e and e.owner != BUILT_IN for e in (kernel, prepare)):
            return False
    return True


def choose(site: Site, providers: Sequence[Provider]) -> Choice:
    """The first provider's step that does not decline `site`."""
    declined: list[str] = []
    for provider in providers:
        if choice := _prepared(site, provider, declined) or _plain(site, provider, declined):
            return choice
        if not any(reason.startswith(f"{provider.name}:") for reason in declined):
            declined.append(f"{provider.name}: it has no kernel for {site.op}")
    raise UnsupportedError(f"no provider takes it ({'; '.join(declined)})", at=site)


def choose_open(site: Site, providers: Sequence[Provider]) -> Choice | None:
    """A step that serves every size, unless the first provider to want `site` needs numbers."""
    for provider in providers:
        prepare = find_prepare(site.params, provider.name)
        if provider.is_compiler and prepare and prepare.owner == BUILT_IN:
            with suppress(Undecided, KernelError):  # numpy has its own words for that
                return _prepared(site, provider, [])
        if prepare or find_kernel(site.params, provider.name, site.is_quantized):
            break
    return None


def _prepared(site: Site, provider: Provider, declined: list[str]) -> Choice | None:
    prepare = find_prepare(site.params, provider.name)
    if prepare is None:
        return None
    for name in {provider.name, NUMPY}:
        kernel = find_kernel(site.params, name, site.is_quantized)
        if kernel and supersedes(kernel, prepare):
            declined.append(f"{provider.name}: {kernel.owner} has replaced the kernel")
            return None
    try:
        prepared: Step | Callable[..., Any] = checked_step(prepare.value(site.params, site))
    except Decline as decline:
        if provider.name != NUMPY:
            declined.append(f"{provider.name}: {decline}")
        return None
    except Undecided:
        raise
    except Exception as error:
        raise blame(site, prepare.owner, "prepare step", error)  # noqa: B904
    if isinstance(prepared, Step):
        return Choice(site, prepared, provider, prepare.owner, _others(declined, provider))
    step = _step_of(site, lambda inputs, _: prepared(*inputs))
    return Choice(site, step, provider, prepare.owner, _others(declined, provider))


def _plain(site: Site, provider: Provider, declined: list[str]) -> Choice | None:
    kernel = find_kernel(site.params, provider.name, site.is_quantized)
    if kernel is None:
        return None
    if reason := why_declined(site, kernel):
        declined.append(f"{provider.name}: {reason}")
        return None
    step = _step_of(site, runner_of(site, kernel, provider.name))
    return Choice(site, step, provider, kernel.owner, _others(declined, provider))


def _others(declined: list[str], provider: Provider) -> tuple[str, ...]:
    return tuple(reason for reason in declined if not reason.startswith(f"{provider.name}:"))


def _step_of(site: Site, runner: Runner) -> Step:
    """A kernel that returns arrays, as a step that leaves them in the plan's buffers."""

    def bind(buffers: Buffers) -> Call:
        inputs, outputs = [read_only(array) for array in buffers.inputs], buffers.outputs
        # Reshaping a buffer with gaps would copy it, and a kernel would write to the copy.
        out = outputs[0] if len(outputs) == 1 and outputs[0].flags.c_contiguous else None

        def call() -> None:
            result = runner(inputs, out)
            if out is None or result is not out:
                values = checked_results(site, result, has_shapes=True)
                for buffer, value in zip(outputs, values, strict=True):
                    np.copyto(buffer, value)

        return call

    return Step(bind)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
