"""Flatbuffer bytes to records, checking every offset and length on the way."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import FormatError
from opulate.base.limits import current_limits
from opulate.schema.idl import SCALAR_FORMS, Field, Schema, Table, ms_schema, openharmony_schema

Record: TypeAlias = dict[str, Any]
"""A table, by field name. Absent scalars hold their default and other absent fields None.

An enum is its member's name, or the number if the schema has no such member. A vector of scalars
is a read-only numpy view of the file. A union `u` is the fields `u_type` and `u`.
"""

_MANY = 32
_U32 = struct.Struct("<I")
_I32 = struct.Struct("<i")
_VTABLE_HEAD = struct.Struct("<HH")
_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in SCALAR_FORMS}


@dataclass(frozen=True)
class Rows(Sequence[Record]):
    """A long vector of tables that hold only numbers, as a list for each field."""

    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: Any) -> Any:
        return {name: column[index] for name, column in self.columns.items()}


def rows_of(records: Sequence[Record]) -> Iterable[Iterable[Any]]:
    """The values of each record."""
    if isinstance(records, Rows):
        return zip(*records.columns.values(), strict=True)
    return map(dict.values, records)


@dataclass(frozen=True)
class Document:
    root: Record
    unknown_fields: tuple[str, ...]
    """Fields that the file holds and the schema lacks, which writing `root` would lose."""


def read(schema: Schema, data: bytes) -> Document:
    """Decode `data`, or raise `FormatError` naming the field at which it is damaged."""
    reader = _Reader(schema, data)
    try:
        root = reader.table(schema.tables[schema.root_type], reader.follow(0))
    except _Damage as damage:
        path = schema.root_type + "".join(reversed(damage.path))
        raise FormatError(f"damaged or cut short at {path}: {damage}") from None
    return Document(root, tuple(reader.unknown_fields))


def ms_schema_of(data: bytes) -> Schema:
    """Upstream's schema or OpenHarmony's. Only the root's fields tell, by which they fit better."""
    with suppress(_Damage):  # for `read` to report
        misfits = _Reader(ms_schema(), data).root_misfits()
        if misfits and _Reader(openharmony_schema(), data).root_misfits() < misfits:
            return openharmony_schema()
    return ms_schema()


class _Damage(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.path: list[str] = []


@dataclass(frozen=True)
class _Layout:
    """Where one vtable puts the fields that are present. Most tables share their vtable."""

    size: int
    scalars: Sequence[
        tuple[str, int, Callable[[bytes, int], tuple[Any, ...]], dict[int, str] | None]
    ]
    references: list[tuple[Field, int]]


class _Reader:
    def __init__(self, schema: Schema, data: bytes) -> None:
        self.schema = schema
        self.data = data
        self.layouts: dict[tuple[Table, int], _Layout] = {}
        self.unknown_fields: dict[str, None] = {}
        self.limits = current_limits()
        self.visited = 0
        self.budget = self.limits.max_aliasing * len(data)

    def claim(self, start: int, size: int, what: str) -> None:
        """Check that a span is in the file, and that we are not being sent over it endlessly."""
        if start < 0 or start + size > len(self.data):
            raise _Damage(
                f"{what} spans bytes {start} to {start + size}, "
                f"but the file has {len(self.data)} bytes"
            )
        self.visited += size
        if self.visited > self.budget:
            times = -(-self.visited // max(len(self.data), 1))
            self.limits.check("max_aliasing", times, "the reuse of the file's bytes by its tables")

    def word(self, position: int, form: struct.Struct = _U32) -> int:
        if position + 4 > len(self.data):
            self.claim(position, 4, "an offset or length")
        value: int = form.unpack_from(self.data, position)[0]
        return value

    def follow(self, position: int) -> int:
        offset = self.word(position)
        if offset == 0:
            raise _Damage("an offset points at itself")
        return position + offset

    def table(self, table: Table, position: int) -> Record:
        vtable = position - self.word(position, _I32)
        layout = self.layouts.get((table, vtable)) or self.layout(table, vtable)
        self.claim(position, layout.size, "the table")
        record: Record = table.defaults.copy()
        for name, offset, unpack, members in layout.scalars:
            value = unpack(self.data, position + offset)[0]
            record[name] = members.get(value, value) if members else value
        for field, offset in layout.references:
            try:
                record[field.name] = self.reference(field, self.follow(position + offset), record)
            except _Damage as damage:
                damage.path.append(f".{field.name}")
                raise
        return record

    def root_misfits(self) -> int:
        """How many of the root's fields are unknown, or cannot be of the type that they should."""
        position = self.follow(0)
        vtable = position - self.word(position, _I32)
        layout = self.layout(self.schema.tables[self.schema.root_type], vtable)
        strays = [
            offset for _, offset in layout.references if not self.is_offset(position + offset)
        ]
        return len(self.unknown_fields) + len(strays)

    def is_offset(self, position: int) -> bool:
        """Writers align offsets and their targets to four bytes, so a true bool is never one."""
        if position % 4 or position + 4 > len(self.data):
            return False
        offset = self.word(position)
        return offset % 4 == 0 and 0 < offset < len(self.data) - position

    def layout(self, table: Table, vtable: int) -> _Layout:
        self.claim(vtable, 4, "the vtable")
        vtable_size = _VTABLE_HEAD.unpack_from(self.data, vtable)[0]
        if vtable_size < 4 or vtable_size % 2:
            raise _Damage(f"the vtable's size is {vtable_size}")
        self.claim(vtable, vtable_size, "the vtable")
        offsets = struct.unpack_from(f"<{vtable_size // 2 - 2}H", self.data, vtable + 4)
        for slot in range(table.slot_count, len(offsets)):
            if offsets[slot]:
                self.unknown_fields[f"field {slot} of {table.name}"] = None

        # Writers share a vtable between tables of different sizes, so its size word is no guide.
        size, scalars, references = 4, [], []
        for field in table.fields.values():
            offset = offsets[field.slot] if field.slot < len(offsets) else 0
            if offset and field.is_inline:
                form = SCALAR_FORMS[field.type]
                members = field.enum.names if field.enum else None
                scalars.append((field.name, offset, form.unpack_from, members))
                size = max(size, offset + form.size)
            elif offset:
                references.append((field, offset))
                size = max(size, offset + 4)
        layout = self.layouts[table, vtable] = _Layout(size, scalars, references)
        return layout

    def reference(self, field: Field, position: int, siblings: Record) -> Any:
        if field.is_vector:
            return self.vector(field, position)
        if field.type in self.schema.enums:
            member = self.schema.tables.get(siblings[f"{field.name}_type"])
            return self.table(member, position) if member else None
        return self.element(field.type, position)

    def element(self, type_name: str, position: int) -> str | Record:
        if type_name != "string":
            return self.table(self.schema.tables[type_name], position)
        length = self.word(position)
        self.claim(position + 4, length, "the string")
        # Bytes that are not UTF-8 survive as surrogates, and are written back unchanged.
        return self.data[position + 4 : position + 4 + length].decode(errors="surrogateescape")

    def vector(self, field: Field, position: int) -> Any:
        count, start = self.word(position), position + 4
        if (dtype := _DTYPES.get(field.type)) is not None:
            self.claim(start, count * dtype.itemsize, "the vector")
            return np.frombuffer(self.data, dtype, count, start)
        self.claim(start, count * 4, "the vector")
        table = self.schema.tables.get(field.type)
        if (
            count > _MANY
            and table
            and table.fields
            and all(f.is_inline and not f.enum for f in table.fields.values())
        ):
            with suppress(_Damage):  # for the slow way to name the element
                return self.rows(table, start, count)
        elements = []
        try:
            for entry in range(start, start + count * 4, 4):
                elements.append(self.element(field.type, self.follow(entry)))  # noqa: PERF401
        except _Damage as damage:
            damage.path.append(f"[{len(elements)}]")
            raise
        return elements

    def rows(self, table: Table, start: int, count: int) -> Rows:
        """As `table` for each element, with numpy: a weight may have thousands of scales."""
        offsets = self.numbers("uint32", start + 4 * np.arange(count))
        if not offsets.all():
            raise _Damage("an offset points at itself")
        positions = start + 4 * np.arange(count) + offsets
        vtables = positions - self.numbers("int32", positions)
        columns = {name: np.full(count, value, object) for name, value in table.defaults.items()}
        order = np.argsort(vtables)
        for group in np.split(order, np.flatnonzero(np.diff(vtables[order])) + 1):
            vtable = int(vtables[group[0]])
            layout = self.layouts.get((table, vtable)) or self.layout(table, vtable)
            self.visited += layout.size * (len(group) - 1)
            self.claim(int(positions[group].max()), layout.size, "the table")
            for name, offset, *_ in layout.scalars:
                values = self.numbers(table.fields[name].type, positions[group] + offset)
                columns[name][group] = values.tolist()
        return Rows({name: column.tolist() for name, column in columns.items()})

    def numbers(self, scalar: str, positions: Any) -> Any:
        dtype = _DTYPES[scalar]
        if positions.max() + dtype.itemsize > len(self.data):
            raise _Damage("a table lies outside the file")
        count = len(self.data) - dtype.itemsize + 1
        return np.ndarray(count, dtype, self.data, strides=(1,))[positions]
