"""A lookup table that remembers who registered each entry."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from opulate.schema.errors import PluginError

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

BUILT_IN = "opulate"

registering_plugin: ContextVar[str | None] = ContextVar("registering_plugin", default=None)
"""The plugin that is being imported."""

_serials = itertools.count()


@dataclass(frozen=True)
class Entry(Generic[V]):
    value: V
    owner: str
    serial: int
    """Orders the registrations of all tables."""
    overrides: bool
    """Whether it took another entry's place."""
    previous: Entry[V] | None


class Table(Generic[K, V]):
    """Keys to values, where a second claim to a key is an error that names both owners."""

    instances: ClassVar[list[Table[Any, Any]]] = []

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[K, Entry[V]] = {}
        Table.instances.append(self)

    def add(self, key: K, value: V, *, source: object, label: str, override: bool = False) -> None:
        """Register `value`. `source` is the function or class that shows whose it is."""
        owner = owner_of(source)
        previous = self.entries.get(key)
        if previous and not override:
            raise PluginError(
                f"{owner} registers a {self.kind} for {label}, but {previous.owner} already has; "
                "pass override=True to replace it"
            )
        self.entries[key] = Entry(value, owner, next(_serials), previous is not None, previous)

    def get(self, key: K) -> Entry[V] | None:
        return self.entries.get(key)

    def roll_back(self, mark: int) -> None:
        for key in list(self.entries):
            entry: Entry[V] | None = self.entries[key]
            # Built-ins register when first imported, which may be at any time, and only once.
            while entry and entry.serial > mark and entry.owner != BUILT_IN:
                entry = entry.previous
            if entry:
                self.entries[key] = entry
            else:
                del self.entries[key]


def owner_of(source: object) -> str:
    module = getattr(source, "__module__", None) or "unknown"
    return BUILT_IN if module.startswith("opulate.") else registering_plugin.get() or module


def checkpoint() -> int:
    return next(_serials)


def roll_back(mark: int) -> None:
    """Undo what plugins have registered since `checkpoint` returned `mark`."""
    for table in Table.instances:
        table.roll_back(mark)


@contextmanager
def registering_as(plugin: str) -> Iterator[None]:
    """Credit the block's registrations to `plugin`, and drop them all if it fails."""
    mark, token = checkpoint(), registering_plugin.set(plugin)
    try:
        yield
    except BaseException:
        roll_back(mark)
        raise
    finally:
        registering_plugin.reset(token)
