"""Which providers a session asks, and in what order."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

from opulate.base.errors import InputError, UnsupportedError, printable
from opulate.graph import Node
from opulate.graph.tensor import has_scale
from opulate.registry import Provider
from opulate.registry.breakdown import Broken
from opulate.registry.deferred import PROVIDER_TOPIC, import_deferred
from opulate.registry.dispatch import (
    find_kernel,
    find_prepare,
)
from opulate.registry.lowering import find_lowering
from opulate.registry.plugins import import_installed, plugin_failures
from opulate.registry.populate import why_unrunnable
from opulate.registry.register import NUMPY, PROVIDERS
from opulate.registry.table import BUILT_IN

AUTO = "auto"


def providers_for(backend: str) -> list[Provider]:
    """The providers to ask, in order. numpy is always the last."""
    import_deferred(topic=PROVIDER_TOPIC)
    import_installed()
    known = {name: entry.value for name, entry in PROVIDERS.entries.items()}
    if backend != AUTO and backend not in known:
        raise InputError(f"there is no backend {backend!r}; choose from auto, {', '.join(known)}")
    if backend != AUTO and (reason := known[backend].why_unavailable()):
        raise UnsupportedError(f"the backend {backend!r} is not available: {reason}")
    chosen = [] if backend in (AUTO, NUMPY) else [known[backend]]
    if leaves_a_choice(backend):
        others = [p for p in reversed(known.values()) if p.is_default and p.name != backend]
        chosen += filter(_is_usable, others)
    return [*chosen, known[NUMPY]]


def leaves_a_choice(backend: str) -> bool:
    """Whether the default providers run what `backend` does not, as they do after a plugin's."""
    return backend == AUTO or PROVIDERS.entries[backend].owner != BUILT_IN


def _is_usable(provider: Provider) -> bool:
    reason = provider.why_unavailable()
    if isinstance(reason, Broken):
        warn_left_out(provider.name, reason)
    return not reason


def warn_left_out(provider: str, reason: str) -> None:
    message = f"using the slower {NUMPY} kernels in place of the backend {provider!r}: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def require_kernels(nodes: Iterable[Node], providers: Sequence[Provider]) -> None:
    """Refuse a model that has operators without a kernel, naming them all."""
    missing = [node for node in nodes if not any(_supplies(p.name, node) for p in providers)]
    if not missing:
        return
    first = {node.op: node for node in reversed(missing)}
    by_reason: dict[str, list[str]] = {}
    for op, count in Counter(node.op for node in missing).items():
        where = repr(first[op].name) + (f" and {count - 1} more" if count > 1 else "")
        reason = why_unrunnable(first[op].params)
        by_reason.setdefault(reason, []).append(f"{printable(op)} (node {where})")
    listing = [f"{', '.join(ops)}: {reason}" for reason, ops in by_reason.items()]
    raise UnsupportedError("no kernel for " + "; ".join([*listing, *map(str, plugin_failures())]))


def _supplies(provider: str, node: Node) -> bool:
    prepare = find_prepare(node.params, provider)
    return bool(prepare or find_kernel(node.params, provider, quantized=True))


def runs_lowered(node: Node, providers: Sequence[Provider]) -> bool:
    """Whether the nodes of its lowering serve better than what is registered for `node` itself."""
    lowering, kernel = find_lowering(node.params), find_kernel(node.params)
    if lowering is None or kernel is None or lowering.overrides:
        return lowering is not None
    ahead = [provider.name for provider in providers if provider.name != NUMPY]
    if any(_supplies(name, node) for name in ahead):
        return False
    is_quantized = any(has_scale(tensor) for tensor in node.outputs)
    if is_quantized and find_kernel(node.params, quantized=True) is not kernel:
        return False
    is_prepared = find_prepare(node.params, NUMPY)
    return bool(ahead) or (kernel.is_implied and not is_prepared)
