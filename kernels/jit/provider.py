"""Registering the provider, and what all its prepare steps decline."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, cast

from opulate.base.limits import current_limits
from opulate.base.sizes import typical
from opulate.kernels.jit.access import MAX_OFFSET
from opulate.kernels.jit.llvm import JIT, why_unavailable
from opulate.kernels.plan import CompiledStep
from opulate.registry import Decline, OpParameter, Provider, Site, Step, reg_prepare, reg_provider

Prepare: TypeAlias = Callable[[Any, Site], Step]

_FLOPS_WORTH_COMPILING = 1 << 20


class _Compiler(Provider):
    is_compiler = True


reg_provider(_Compiler(JIT, is_default=True, why_unavailable=why_unavailable))


def compiled(*classes: type[OpParameter]) -> Callable[[Prepare], Prepare]:
    """Register a prepare step of this provider, which need not think of empty or huge tensors."""

    def register(prepare: Prepare) -> Prepare:
        @reg_prepare(*classes, provider=JIT)
        @wraps(prepare)
        def guarded(params: OpParameter, site: Site) -> Step:
            is_simple = params.only_moves or params.broadcast_inputs(len(site.inputs))
            if is_simple and all((spec.size == 0) is True for spec in site.outputs):
                return CompiledStep(cast(Any, lambda buffers: []), inputs=[])
            # A join may start with an empty tensor, as a decoder's cache does.
            is_join = params.only_moves and len(params.data_inputs(len(site.inputs))) > 1
            tensors = [*site.inputs[: not is_join], *site.outputs]
            if not all(spec.size for spec in tensors):
                raise Decline("a tensor is empty")
            for spec in (*site.inputs, *site.outputs):
                require_addressable(spec.nbytes)
            if not site.context.shapes_repeat and params.flops(site) < _FLOPS_WORTH_COMPILING:
                raise Decline("it is small, and its shapes keep changing")
            return prepare(params, site)

        return prepare

    return register


def require_addressable(nbytes: int) -> None:
    """Offsets are 32 bits wide, and a table of them may have one for every byte."""
    if nbytes > min(MAX_OFFSET // 2, current_limits().max_tensor_bytes):
        raise Decline(f"a tensor of {typical(nbytes):,} bytes is too large to address")
