"""Records to flatbuffer bytes. Equal records give equal bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from opulate.schema.errors import FormatError
from opulate.schema.idl import SCALAR_CODES, Field, Schema, Table

_DATA_ALIGNMENT = 16  # so that a reader can view byte vectors as any element type


def write(schema: Schema, root: Mapping[str, Any]) -> bytes:
    """Encode `root`, a record as `read` returns it. Fields left out take their defaults."""
    writer = _Writer(schema)
    try:
        offset = writer.table(schema.tables[schema.root_type], root)
        writer.builder.Finish(offset, file_identifier=schema.file_identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise FormatError("the model does not fit the 2 GiB that a flatbuffer can hold") from None
    return bytes(memoryview(writer.builder.Bytes)[writer.builder.Head() :])


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.builder = flatbuffers.Builder(1 << 16)
        self.prepend = {
            name: getattr(self.builder, f"Prepend{name.capitalize()}") for name in SCALAR_CODES
        }

    def table(self, table: Table, record: Mapping[str, Any]) -> int:
        if unknown := record.keys() - table.fields.keys():
            raise FormatError(f"{table.name} has no field {min(unknown)!r}")
        present = [
            (field, value)
            for field in table.fields.values()
            if (value := record.get(field.name)) is not None
        ]
        # A table cannot be interrupted, so all that it points to goes first.
        children = [(f, self.reference(f, v, record)) for f, v in present if not f.is_inline]
        self.builder.StartObject(table.slot_count)
        for field, offset in children:
            self.builder.PrependUOffsetTRelativeSlot(field.slot, offset, 0)
        for field, value in present:
            # Comparing text too tells -0.0 from a default of 0.0.
            if field.is_inline and (value != field.default or str(value) == "-0.0"):
                self.scalar(table, field, value)
        return int(self.builder.EndObject())

    def scalar(self, table: Table, field: Field, value: Any) -> None:
        try:
            self.prepend[field.type](field.enum.numbers.get(value, value) if field.enum else value)
        except (TypeError, OverflowError) as error:
            expected = field.enum.name if field.enum else field.type
            raise FormatError(
                f"{table.name}.{field.name}: expected {expected}, found {value!r}"
            ) from error
        self.builder.Slot(field.slot)

    def reference(self, field: Field, value: Any, siblings: Mapping[str, Any]) -> int:
        if field.type in self.schema.enums:
            return self.element(siblings[f"{field.name}_type"], value)
        if not field.is_vector:
            return self.element(field.type, value)
        if field.type in SCALAR_CODES:
            return self.scalars(np.dtype(field.type).newbyteorder("<"), value)
        offsets = [self.element(field.type, element) for element in value]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def element(self, type_name: str, value: Any) -> int:
        if type_name == "string":
            return int(self.builder.CreateString(value, errors="surrogateescape"))
        return self.table(self.schema.tables[type_name], value)

    def scalars(self, dtype: np.dtype[Any], values: Any) -> int:
        if isinstance(values, bytes):
            values = np.frombuffer(values, dtype)
        array = np.asarray(values, dtype)
        if dtype.itemsize == 1:
            self.builder.Prep(_DATA_ALIGNMENT, array.size)
        return int(self.builder.CreateNumpyVector(array))
