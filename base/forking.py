"""Locks and imports that are safe when another thread forks.

A child has only the thread that forked, so whatever the others held would stay held for ever.
Work that can be done again takes a `Lock`. Work that cannot runs under `delaying_forks`.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 30
"""A fork goes ahead after this, in case the work is itself waiting for the thread that forks."""


class Lock:
    """A reentrant lock that a child finds free, unless the thread that forked was holding it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    # Properties, so that `with` calls the native methods, and Ctrl-C cannot leave the lock held.
    @property
    def __enter__(self) -> Callable[[], object]:
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__

    def _renew(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_gate = threading.RLock()
"""Held across a fork, so that no new work starts."""
_busy: dict[int, threading.Lock] = {}
"""For each thread that is delaying forks, a lock that it holds meanwhile."""


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Have forks on other threads wait for the block, which a child could not take up again."""
    thread = threading.get_ident()
    if thread in _busy:
        yield
        return
    with (working := threading.Lock()):
        try:
            with _gate:
                _busy[thread] = working
            yield
        finally:
            _busy.pop(thread, None)


def after_fork(
    *, in_parent: Callable[[], object] | None = None, in_child: Callable[[], object] | None = None
) -> None:
    """Register hooks where there is a fork. They run once the locks are usable again."""
    if hasattr(os, "register_at_fork"):
        if in_parent:
            os.register_at_fork(after_in_parent=in_parent)
        if in_child:
            os.register_at_fork(after_in_child=in_child)


def _wait_for_other_threads() -> None:
    _gate.acquire()
    for thread, working in _busy.copy().items():
        if thread != threading.get_ident() and working.acquire(timeout=_PATIENCE_SECONDS):
            working.release()


def _forget_other_threads() -> None:
    for thread in _busy.keys() - {threading.get_ident()}:
        del _busy[thread]
    for lock in _locks:
        lock._renew()
    if sys.version_info < (3, 12):
        for cached in _cached_properties():
            cached.lock = threading.RLock()  # type: ignore[attr-defined]
    _gate.release()


def _cached_properties() -> Iterator[object]:
    """This package's cached properties. Before Python 3.12, each has one lock for all instances."""
    for name, module in sys.modules.copy().items():
        if name.startswith("opulate."):
            for cls in getattr(module, "__dict__", {}).values():
                if isinstance(cls, type) and cls.__module__ == name:
                    yield from (
                        v for v in vars(cls).values() if type(v) is functools.cached_property
                    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_threads)
after_fork(in_parent=_gate.release, in_child=_forget_other_threads)
