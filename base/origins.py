"""The calls that made a plan's constants. A saved plan holds those in place of any weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Origins: TypeAlias = list[tuple[object, Callable[[], object]]]
"""Results, each with a call that makes it again."""

_origins: ContextVar[Origins | None] = ContextVar("origins", default=None)


@contextmanager
def noting_origins() -> Iterator[Origins]:
    origins: Origins = []
    token = _origins.set(origins)
    try:
        yield origins
    finally:
        _origins.reset(token)


def note_origin(result: T, call: Callable[[], T]) -> T:
    if (origins := _origins.get()) is not None:
        origins.append((result, call))
    return result


def made_by(call: Callable[[], T]) -> T:
    """`call()`. A plan that uses the result can be saved if `call` can be pickled."""
    return note_origin(call(), call)
