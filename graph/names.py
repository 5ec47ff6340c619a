"""Distinct keys and safe file names, for tensors and nodes whose names may repeat or be absent."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from opulate.base.errors import InputError

T = TypeVar("T")

_UNSAFE = re.compile(r"[^\w.-]+")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_STEM = 60  # of up to four bytes each, where file systems allow 255


class Named(Protocol):
    name: str


def unique_names(items: Sequence[Named], kind: str) -> list[str]:
    """A distinct key for each item: its name if no earlier one has it, else one made up."""
    taken = {item.name for item in items}
    names: dict[str, None] = {}
    for position, item in enumerate(items):
        name = item.name
        if not name or name in names:
            name = f"{name or kind}_{position}"
            while name in taken or name in names:
                name += "_"
        names[name] = None
    return list(names)


def look_up(name: str, known: Mapping[str, T], kind: str) -> T:
    """`known[name]`, or an error that suggests what was meant."""
    if name in known:
        return known[name]
    close = difflib.get_close_matches(str(name), list(known), 3)
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise InputError(f"the model has no {kind} {name!r}{hint}")


def file_stems(names: Iterable[str]) -> list[str]:
    """For each name, one that is safe in any file system, and distinct even if case is ignored."""
    stems: dict[str, str] = {}
    for position, name in enumerate(names):
        stem = _UNSAFE.sub("_", name)[-_LONGEST_STEM:].strip("._-") or "unnamed"
        if _WINDOWS_DEVICE.fullmatch(stem):
            stem = f"_{stem}"
        while stem.casefold() in stems:
            stem += f"_{position}"
        stems[stem.casefold()] = stem
    return list(stems.values())
