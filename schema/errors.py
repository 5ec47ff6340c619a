"""Every error that a file, an input or a plugin can cause."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class OpulateError(Exception):
    """Base of opulate's errors. The message names the place first, then the cause."""

    def locate(self, place: str) -> None:
        """Put `place` (a file, a node, a tensor) in front of the message."""
        if place:
            self.args = (f"{place}: {self}",)


class FileError(OpulateError):
    """A file cannot be read or written."""


class FormatError(OpulateError):
    """The bytes are not a well-formed file of the expected kind."""


class ModelError(OpulateError):
    """The graph, a parameter or a shape makes no sense."""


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


@contextmanager
def located(place: str) -> Iterator[None]:
    """Name `place` in any `OpulateError` that leaves the block."""
    try:
        yield
    except OpulateError as error:
        error.locate(place)
        raise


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
