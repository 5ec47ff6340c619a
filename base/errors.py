"""Every error that a file, an input or a plugin can cause."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType


class OpulateError(Exception):
    """Base of opulate's errors. The message names the place first, then the cause."""

    file: str | None = None
    """The path of the file at fault, where there is one. `node` and `tensor` are names."""
    node: str | None = None
    tensor: str | None = None
    _reason: str | None = None
    _at_node: tuple[object, str] | None = None
    """The first node that it was placed at, and the message as it was before that."""
    _in_file: str | None = None
    """The message as it was before the file's name was put in front."""

    def __init__(self, *args: object, at: object = "") -> None:
        super().__init__(*args)
        self.locate(at)

    @property
    def reason(self) -> str:
        """The message without the places in front of it."""
        return self._reason or str(self)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, self.__dict__ | {"_at_node": None}  # which holds weights

    def locate(self, place: object) -> None:
        """Put `place` in front of the message: a node, a tensor, or any text."""
        if text := str(place):
            field = getattr(place, "_error_field", None)
            if field == "node" and self._at_node is None:
                self._at_node = place, str(self)
            if field == "file":
                self._in_file = str(self)
            self._reason, self.args = self.reason, (f"{text}: {self}",)
            if field and getattr(self, field) is None:
                setattr(self, field, getattr(place, "name", None))


@dataclass
class _File:
    name: str
    _error_field = "file"

    def __str__(self) -> str:
        return printable(self.name)


class FileError(OpulateError):
    """A file cannot be read or written."""


class FormatError(OpulateError):
    """The bytes are not a well-formed file of the expected kind."""


class ModelError(OpulateError):
    """The graph, a parameter or a shape makes no sense."""


class WiringError(ModelError):
    """A node reads a tensor that has no value, or writes one that has."""


class InputError(OpulateError):
    """An array or an option does not fit the model."""


class UnsupportedError(OpulateError):
    """The request is valid, but nothing installed can carry it out."""


class LimitError(OpulateError):
    """Going on would pass one of the `Limits`."""


class KernelError(OpulateError):
    """A kernel failed, or broke its shape rule's promise."""


class PluginError(OpulateError):
    """A plugin cannot be loaded, or its registration conflicts with another."""


class ConversionError(OpulateError):
    """A model cannot be converted without changing what it computes."""


class Undetermined(ConversionError):
    """A rank, an extent or a value is needed now, but known only at run time."""


class located:  # noqa: N801 (a class, since it wraps every node and a generator is slow)
    """Name `place` in any `OpulateError` that leaves the block."""

    def __init__(self, place: object) -> None:
        self.place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OpulateError):
            error.locate(self.place)


def in_file(path: object) -> located:
    """As `located`, for a file. With no path it says nothing."""
    return located(_File(str(path or "")))


@contextmanager
def within_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(doing, error) from error


def out_of_memory(doing: str, error: MemoryError) -> LimitError:
    detail = f" ({error})" if str(error) else ""
    return LimitError(f"out of memory while {doing}{detail}; free some, or use a machine with more")


def install_hint(extra: str) -> str:
    return f'install it with: pip install ".[{extra}]" (in a clone of opulate)'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs {module}, from the extra opulate[{extra}]; {install_hint(extra)}"
        ) from error


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
