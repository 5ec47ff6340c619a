"""A lookup table that remembers who registered each entry."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from opulate.base.errors import PluginError
from opulate.registry.deferred import import_deferred

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

BUILT_IN = "opulate"

_plugin: ContextVar[str | None] = ContextVar("plugin", default=None)
"""The plugin that is being imported."""

_serials = itertools.count()


@dataclass(frozen=True)
class Entry(Generic[V]):
    value: V
    owner: str
    module: str
    serial: int
    """Orders the registrations of all tables."""
    overrides: bool
    """Whether it asked to take another entry's place."""
    is_implied: bool = False
    """Whether it only follows from another registration, and so gives way to any stated one."""


class Table(Generic[K, V]):
    """Keys to values, where a second claim to a key is an error that names both owners."""

    instances: ClassVar[list[Table[Any, Any]]] = []
    generation: ClassVar[object] = None
    """Is replaced whenever any table changes."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[K, Entry[V]] = {}
        """The claim that holds, for each key."""
        self._claims: list[tuple[K, Entry[V]]] = []
        self._plain: dict[K, Entry[V]] = {}
        Table.instances.append(self)

    def add(
        self,
        key: K,
        value: V,
        *,
        source: object,
        label: str,
        override: bool = False,
        is_implied: bool = False,
    ) -> None:
        """Register `value`. `source` is the function or class that shows whose it is.

        An override holds even if what it overrides is registered later, so the order in which
        plugins are imported does not matter.
        """
        owner = owner_of(source)
        if owner != BUILT_IN:
            import_deferred()  # so that a clash shows now, at the plugin's own line
        if not override and not is_implied and (first := self._plain.get(key)):
            raise PluginError(
                f"{owner} registers a {self.kind} for {label}, but {first.owner} already has; "
                "pass override=True to replace it"
            )
        entry = Entry(value, owner, _module_of(source), next(_serials), override, is_implied)
        self._claim(key, entry)

    def _claim(self, key: K, entry: Entry[V]) -> None:
        self._claims.append((key, entry))
        if not entry.overrides and not entry.is_implied:
            self._plain[key] = entry
        if key not in self.entries or _rank(entry) > _rank(self.entries[key]):
            self.entries[key] = entry
        Table.generation = object()

    def get(self, key: K) -> Entry[V] | None:
        return self.entries.get(key)

    def beneath(self, key: K, value: V) -> Entry[V] | None:
        """The entry that would hold but for the one with `value`, and those that outrank that."""
        ranked = sorted((entry for other, entry in self._claims if other == key), key=_rank)
        lower = list(itertools.takewhile(lambda entry: entry.value is not value, ranked))
        return lower[-1] if lower else None

    def roll_back(self, mark: int) -> set[str]:
        # Built-ins register when first imported, which may be at any time, and only once.
        kept = [(key, e) for key, e in self._claims if e.serial < mark or e.owner == BUILT_IN]
        modules = {e.module for _, e in self._claims if e.serial > mark and e.owner != BUILT_IN}
        if modules:
            self.entries, self._plain, self._claims = {}, {}, []
            for key, entry in kept:
                self._claim(key, entry)
            Table.generation = object()
        return modules


def _rank(entry: Entry[Any]) -> tuple[bool, bool, int]:
    return entry.overrides, entry.overrides or not entry.is_implied, entry.serial


def owner_of(source: object) -> str:
    """Who to credit with registering `source`, a function or a class, at this moment."""
    module = _module_of(source)
    return BUILT_IN if _is_ours(module) else _plugin.get() or module


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == BUILT_IN


def _module_of(source: object) -> str:
    """Where `source` is defined; or, since a plugin may register one of ours, who is doing so."""
    module = getattr(source, "__module__", None) or BUILT_IN
    frame = inspect.currentframe()
    while frame and _is_ours(module):
        module = frame.f_globals.get("__name__", "unknown")
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return module


@contextmanager
def registering_as(plugin: str) -> Iterator[None]:
    """Credit the block's registrations to `plugin`."""
    token = _plugin.set(plugin)
    try:
        yield
    finally:
        _plugin.reset(token)


def checkpoint() -> int:
    return next(_serials)


def roll_back(mark: int) -> set[str]:
    """Undo what plugins have registered since `checkpoint` gave `mark`. Return their modules."""
    return {module for table in Table.instances for module in table.roll_back(mark)}


def has_plugins() -> bool:
    entries = (entry for table in Table.instances for entry in table.entries.values())
    return any(entry.owner != BUILT_IN for entry in entries)
