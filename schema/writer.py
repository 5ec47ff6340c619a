"""Records to flatbuffer bytes. Equal records give equal bytes."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from opulate.base.errors import FormatError
from opulate.base.files import Piece
from opulate.schema.idl import SCALAR_FORMS, Field, Schema, Table

_DATA_ALIGNMENT = 16  # so that a reader can view byte vectors as any element type
_MOST_BYTES = (2 << 30) - 1
_LEAST_BORROWED_BYTES = 1024
_U32, _I32 = SCALAR_FORMS["uint32"], SCALAR_FORMS["int32"]


def write(schema: Schema, root: Mapping[str, Any]) -> bytes:
    """Encode `root`, a record as `read` returns it. Fields left out take their defaults.

    A table may also be given as a tuple of all its fields.
    """
    return b"".join(write_pieces(schema, root))


def write_pieces(schema: Schema, root: Mapping[str, Any]) -> list[Piece]:
    """As `write`, in pieces that refer to the record's large vectors and do not copy them."""
    writer = _Writer(schema)
    offset = writer.table(schema.tables[schema.root_type], root)
    buffer = writer.buffer
    buffer.align(buffer.alignment, _U32.size + len(schema.file_identifier))
    buffer.put(schema.file_identifier)
    buffer.put_offset(offset)
    return buffer.pieces()


class _Buffer:
    """Bytes that grow towards the front. A place is known by its distance from the end.

    The flatbuffers package's builder is one array, which needs several times the weights' size.
    """

    def __init__(self) -> None:
        self.size = 0
        self.alignment = _U32.size
        self._later: list[Piece] = []
        self._reversed_front = bytearray()

    def put(self, data: Piece) -> int:
        self.size += len(data)
        if self.size > _MOST_BYTES:
            raise FormatError("the model does not fit the 2 GiB that a flatbuffer can hold")
        if len(data) < _LEAST_BORROWED_BYTES:
            self._reversed_front += bytes(data)[::-1]
        else:
            self._later += [self._reversed_front[::-1], data]
            self._reversed_front.clear()
        return self.size

    def align(self, alignment: int, coming: int = 0) -> None:
        """Pad, so that the front is aligned once `coming` more bytes are put there."""
        if alignment > self.alignment:
            self.alignment = alignment
        if padding := -(self.size + coming) % alignment:
            self.put(bytes(padding))

    def put_scalar(self, form: struct.Struct, value: Any) -> int:
        self.align(form.size)
        return self.put(form.pack(value))

    def put_offset(self, target: int) -> int:
        self.align(_U32.size)
        return self.put(_U32.pack(self.size + _U32.size - target))

    def put_vector(self, data: Piece, count: int, alignment: int = 1) -> int:
        self.align(max(alignment, _U32.size), len(data))
        self.put(data)
        return self.put(_U32.pack(count))

    def pieces(self) -> list[Piece]:
        return [self._reversed_front[::-1], *reversed(self._later)]


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.buffer = _Buffer()
        self.vtables: dict[bytes, int] = {}

    def table(self, table: Table, record: Mapping[str, Any] | tuple[Any, ...]) -> int:
        if isinstance(record, tuple):
            record = dict(zip(table.fields, record, strict=True))
        if unknown := record.keys() - table.fields.keys():
            raise FormatError(f"{table.name} has no field {min(unknown)!r}")
        present = [
            (field, value)
            for field in table.fields.values()
            if (value := record.get(field.name)) is not None
        ]
        # A table cannot be interrupted, so all that it points to goes first.
        children = [(f, self.reference(f, v, record)) for f, v in present if not f.is_inline]
        end = self.buffer.size
        places = {field.slot: self.buffer.put_offset(offset) for field, offset in children}
        for field, value in present:
            # Comparing text too tells -0.0 from a default of 0.0.
            if field.is_inline and (value != field.default or str(value) == "-0.0"):
                places[field.slot] = self.scalar(table, field, value)
        return self.head(places, end)

    def head(self, places: Mapping[int, int], end: int) -> int:
        """Start the table whose fields are at `places`, by slot. Equal vtables are shared."""
        self.buffer.align(_I32.size)
        start, slots = self.buffer.size + _I32.size, max(places, default=-1) + 1
        offsets = [start - places.get(slot, start) for slot in range(slots)]
        vtable = struct.pack(f"<{slots + 2}H", 2 * (slots + 2), start - end, *offsets)
        place = self.vtables.setdefault(vtable, start + len(vtable))
        self.buffer.put(_I32.pack(place - start))
        if place > start:
            self.buffer.put(vtable)
        return start

    def scalar(self, table: Table, field: Field, value: Any) -> int:
        number = field.enum.numbers.get(value, value) if field.enum else value
        try:
            if field.type == "bool" and number not in (0, 1):
                raise TypeError  # struct would take anything
            return self.buffer.put_scalar(SCALAR_FORMS[field.type], number)
        except (TypeError, OverflowError, struct.error) as error:
            expected = field.enum.name if field.enum else field.type
            raise FormatError(
                f"{table.name}.{field.name}: expected {expected}, found {value!r}"
            ) from error

    def reference(self, field: Field, value: Any, siblings: Mapping[str, Any]) -> int:
        if field.type in self.schema.enums:
            return self.element(siblings[f"{field.name}_type"], value)
        if not field.is_vector:
            return self.element(field.type, value)
        if field.type in SCALAR_FORMS:
            return self.scalars(np.dtype(field.type).newbyteorder("<"), value)
        offsets = [self.element(field.type, element) for element in value]
        for offset in reversed(offsets):
            self.buffer.put_offset(offset)
        return self.buffer.put_scalar(_U32, len(offsets))

    def element(self, type_name: str, value: Any) -> int:
        if type_name != "string":
            return self.table(self.schema.tables[type_name], value)
        text = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
        return self.buffer.put_vector(text + b"\0", len(text))

    def scalars(self, dtype: np.dtype[Any], values: Any) -> int:
        if isinstance(values, bytes):
            values = np.frombuffer(values, dtype)
        array = np.asarray(values, dtype).ravel()
        alignment = _DATA_ALIGNMENT if dtype.itemsize == 1 else dtype.itemsize
        return self.buffer.put_vector(array.view(np.uint8).data, array.size, alignment)
