"""Built-in modules that register when first needed, so that a command pays for few of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable
from weakref import WeakSet

from opulate.base.collector import collector_paused
from opulate.base.forking import after_fork, delaying_forks

PROVIDER_TOPIC = "providers"

_pending: dict[str, Collection[str]] = {}
_served: WeakSet[type] = WeakSet()


def defer(modules: Iterable[str], *topics: str) -> None:
    """Have `import_deferred` import `modules`, in this order, when it asks for one of `topics`."""
    _pending.update(dict.fromkeys(modules, topics or ("",)))


def import_deferred(until: Callable[[], object] = lambda: False, topic: str = "") -> None:
    """Import all that is deferred, or only until a lookup succeeds."""
    # A module stays listed until it is whole, so another thread waits on Python's import lock.
    for module in [module for module, about in list(_pending.items()) if topic in about]:
        if until():
            return
        with delaying_forks(), collector_paused():
            importlib.import_module(module)
        _pending.pop(module, None)


def import_kernels_of(parameters: type) -> None:
    """Import what is deferred under the name of a module that the class, or a base, is from."""
    if parameters not in _served:
        for cls in parameters.__mro__:
            import_deferred(topic=cls.__module__)
        _served.add(parameters)


# So that later workers inherit the modules. Not before the fork: a module such as logging would
# then have only the second of its own pair of hooks called.
after_fork(in_parent=import_deferred)
