"""`Buffer` and `Pointer`: memory as a plan names it, before it has an address."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from opulate.schema.dtypes import Array

Kind: TypeAlias = Literal["input", "output", "state", "constant", "temporary"]


class Table(NamedTuple):
    """The contents of a constant that depends on open extents: `make(*extents)`."""

    make: Callable[..., Array]
    extents: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Buffer:
    """A run of bytes.

    An input or an output that is no alias is the caller's own array. State belongs to the session,
    and outlasts a run. Each thread that runs a plan has temporaries of its own.
    """

    kind: Kind
    nbytes: int
    name: str = ""
    alias: Pointer | None = None
    """The buffer's place inside another, if it has no memory of its own."""
    contents: Array | Table | None = None
    """A constant's."""

    @classmethod
    def holding(cls, array: Array) -> Buffer:
        return cls("constant", array.nbytes, contents=array)


class Pointer(NamedTuple):
    """The offset is in bytes. It may depend on open extents, and on the iteration of a loop."""

    buffer: Buffer
    offset: int = 0

    def resolved(self) -> Pointer:
        """The same place, in a buffer that is no alias."""
        buffer, offset = self
        while alias := buffer.alias:
            buffer, offset = alias.buffer, alias.offset + offset
        return Pointer(buffer, offset)
