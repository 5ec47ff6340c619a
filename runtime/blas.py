"""Keeping numpy's BLAS to the threads that a session may use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from opulate.base.forking import Lock, after_fork, delaying_forks

_lock = Lock()
_holders: list[int] = []
"""The thread of each run under way."""
_limiter: Any = None


@cache
def _controller() -> Any:
    with delaying_forks():
        try:
            import threadpoolctl
        except ImportError:
            return None
        return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS within the block, if threadpoolctl is installed.

    The setting is process-wide, so of runs that overlap the first sets it and the last restores it.
    """
    global _limiter
    thread, controller = threading.get_ident(), _controller()
    with _lock:
        if controller and not _limiter:
            _limiter = controller.limit(limits=count)
        _holders.append(thread)
    try:
        yield
    finally:
        with _lock:
            _holders.remove(thread)
            _restore_if_idle()


def _restore_if_idle() -> None:
    global _limiter
    if _limiter and not _holders:
        _limiter.restore_original_limits()
        _limiter = None


def _forget_other_threads() -> None:
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]
    _restore_if_idle()


after_fork(in_child=_forget_other_threads)
