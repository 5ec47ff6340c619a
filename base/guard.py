"""The guard that keeps a command from replacing a file that it read, or whose name it made up.

`read_source` and `write_atomically` report to it, so it sees indirect reads and writes too.
Outside `guarding` nothing is remembered: a program may load a model and save it in its place.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from opulate.base.errors import FileError, printable


@dataclass
class _Ledger:
    inputs: dict[Hashable, Path] = field(default_factory=dict)
    outputs: dict[Hashable, Path] = field(default_factory=dict)
    """The existing files that the command is going to replace."""
    made_up: set[str] = field(default_factory=set)


_current: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def guarding() -> Iterator[None]:
    """Treat the block as one command."""
    token = _current.set(_Ledger())
    try:
        yield
    finally:
        _current.reset(token)


def claim_output(path: Path, *, is_made_up: bool = False) -> Path:
    """Announce a file that the command will write, so that it fails before its work, not after.

    A name that the user did not give `is_made_up`, and must be free.
    """
    if path.is_dir() or not path.parent.is_dir():
        reason = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise FileError(f"{printable(str(path))}: cannot write it: {reason}")
    ledger = _ledger()
    if is_made_up:
        ledger.made_up.add(os.path.realpath(path))
    _check(ledger, path)
    if identity := _identity(path):
        ledger.outputs[identity] = path
    return path


def allow_replacing(path: Path) -> None:
    """Let the command replace a file that it has read, where that is its documented use."""
    _ledger().inputs.pop(_identity(path), None)


def note_read(path: Path) -> None:
    ledger = _ledger()
    if identity := _identity(path):
        if output := ledger.outputs.get(identity):
            raise _clash(output, path)
        ledger.inputs[identity] = path


def note_write(path: Path) -> None:
    ledger = _ledger()
    _check(ledger, path)
    ledger.outputs.pop(_identity(path), None)


def _ledger() -> _Ledger:
    return _current.get() or _Ledger()


def _check(ledger: _Ledger, path: Path) -> None:
    if source := ledger.inputs.get(_identity(path)):
        raise _clash(path, source)
    if os.path.realpath(path) in ledger.made_up and os.path.lexists(path):
        raise FileError(
            f"{printable(str(path))} exists, and only a file that -o names is replaced; "
            "move it away, or choose another output with -o"
        )


def _clash(output: Path, source: Path) -> FileError:
    alias = "" if output == source else f" as {printable(str(source))}"
    return FileError(
        f"{printable(str(output))}: this command reads it{alias}, and will not replace it; "
        "give the output another name"
    )


def _identity(path: Path) -> Hashable:
    """What all names of one regular file share, through links and in any case. Otherwise None."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    # Some network drives number no files.
    return (status.st_dev, status.st_ino or os.path.normcase(os.path.realpath(path)))
