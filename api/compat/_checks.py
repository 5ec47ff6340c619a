"""Arguments and failures, with the exception types that scripts for `mindspore_lite` catch."""

from __future__ import annotations

import copy
import typing
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from opulate.base.errors import OpulateError

T = TypeVar("T")


class CallFailed(OpulateError, RuntimeError):
    """What the official package reports as a `RuntimeError`, here with its cause."""


@contextmanager
def attempting(action: str) -> Iterator[None]:
    try:
        yield
    except OpulateError as error:
        raise CallFailed(f"{action} failed! {error}") from error
    except MemoryError as error:
        raise CallFailed(f"{action} failed! Out of memory. {error}".strip()) from error


def check_type(name: str, value: object, kind: Any) -> None:
    """`kind` is a class, a tuple of classes, or `list[...]` or `dict[..., ...]` of such kinds.

    A tuple passes for a list.
    """
    container = typing.get_origin(kind) or kind
    classes = container if isinstance(container, tuple) else (container,)
    if not isinstance(value, (list, tuple) if container is list else classes):
        expected = " or ".join(allowed.__name__ for allowed in classes)
        raise TypeError(f"{name} must be {expected}, found {type(value).__name__}")
    parts = typing.get_args(kind)
    if parts and isinstance(value, dict):
        for key, item in value.items():
            check_type(f"a key of {name}", key, parts[0])
            check_type(f"{name}[{key!r}]", item, parts[1])
    elif parts and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            check_type(f"{name}[{index}]", item, parts[0])


class Setting(Generic[T]):
    """An attribute that is checked when assigned. Lists and dicts are copied in and out."""

    def __init__(
        self,
        default: T,
        kind: Any = None,
        *,
        choices: Collection[T] | None = None,
        least: int | None = None,
        is_printed: bool = True,
    ) -> None:
        self.default, self.kind = default, kind or type(default)
        self.choices, self.least, self.is_printed = choices, least, is_printed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = getattr(instance, "__dict__", {}).get(self.name, self.default)
        return copy.deepcopy(value)

    def __set__(self, instance: object, value: T) -> None:
        check_type(self.name, value, self.kind)
        if self.choices is not None and value not in self.choices:
            listing = ", ".join(map(str, self.choices))
            raise ValueError(f"{self.name} must be one of {listing}, found {value}")
        if self.least is not None and isinstance(value, int) and value < self.least:
            raise ValueError(f"{self.name} must be at least {self.least}, found {value}")
        vars(instance)[self.name] = copy.deepcopy(
            list(value) if isinstance(value, tuple) else value
        )


def describe(**fields: object) -> str:
    """The layout in which the official objects print."""
    return ",\n".join(f"{name}: {value}" for name, value in fields.items()) + "."


def settings_of(instance: object) -> dict[str, object]:
    """The settings that MindSpore Lite 2.0 prints."""
    settings = [a for a in vars(type(instance)).values() if isinstance(a, Setting)]
    return {s.name: getattr(instance, s.name) for s in settings if s.is_printed}
