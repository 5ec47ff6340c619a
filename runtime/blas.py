"""Keeping numpy's BLAS to the threads that a session may use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_holders = 0
_limiter: Any = None


@cache
def _controller() -> Any:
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
    global _holders, _limiter
    with _lock:
        if not _holders and (controller := _controller()):
            _limiter = controller.limit(limits=count)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders and _limiter:
                _limiter.restore_original_limits()
