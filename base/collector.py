"""Pausing Python's garbage collector over work that makes many objects, and keeps them all."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from opulate.base.forking import after_fork

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """The collector would scan the new objects again and again, for a third of the time."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _is_paused = False


def _resume() -> None:
    """The thread that would have is not in the child."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


after_fork(in_child=_resume)
