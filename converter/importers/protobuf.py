"""Reading protobuf files, with only the fields that an importer needs declared."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import ConversionError, FormatError, import_extra
from opulate.base.limits import current_limits
from opulate.schema.dtypes import Array, Shape

Message: TypeAlias = Any


class Messages:
    """Message types, each given as its fields: `type name number`, with `type*` if it repeats.

    >>> shapes = Messages("shape", Shape="Axis* axes 2", Axis="int64 size 1, string name 2")
    >>> [axis.size for axis in shapes.parse("Shape", bytes([18, 2, 8, 5])).axes]
    [5]
    """

    def __init__(self, title: str, **declarations: str) -> None:
        self.title, self._declarations = title, declarations

    def __getitem__(self, name: str) -> Any:
        """The class of a message."""
        from google.protobuf import message_factory

        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))

    def parse(self, name: str, data: bytes) -> Message:
        import_extra("google.protobuf", "protobuf")
        from google.protobuf.message import DecodeError

        try:
            return self[name].FromString(data)
        except (DecodeError, UnicodeError) as error:
            raise FormatError(f"the {self.title} file is damaged or cut short: {error}") from None

    @functools.cached_property
    def _pool(self) -> Any:
        from google.protobuf import descriptor_pb2, descriptor_pool

        # In this edition a field tells whether it was set, and a string has to be UTF-8.
        file = descriptor_pb2.FileDescriptorProto(
            name=self.title, syntax="editions", edition="EDITION_2023"
        )
        for name, fields in self._declarations.items():
            message = file.message_type.add(name=name)
            for kind, field, number in map(str.split, fields.split(",")):
                base = kind.removesuffix("*")
                is_message = base in self._declarations
                message.field.add(
                    name=field,
                    number=int(number),
                    label="LABEL_OPTIONAL" if base == kind else "LABEL_REPEATED",
                    type="TYPE_MESSAGE" if is_message else f"TYPE_{base.upper()}",
                    type_name=base if is_message else None,
                )
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        return pool


def declared_shape(extents: Sequence[int]) -> Shape:
    current_limits().check("max_rank", len(extents), "the rank")
    return tuple(max(extent, -1) for extent in extents)


def array_of(raw: Any, type_name: str, extents: Sequence[int]) -> Array:
    """Little-endian bytes as an array. bfloat16, which numpy lacks, becomes float32."""
    dtype, shape = np.dtype(type_name.replace("bfloat16", "u2")), declared_shape(extents)
    if dtype.kind == "O":
        raise ConversionError("a .ms model cannot compute with the type string")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(raw):
        raise FormatError(f"its {len(raw)} bytes do not make {dtype}{list(extents)}")
    if not len(raw):
        current_limits().check_tensor(shape, dtype.itemsize)
    array = np.frombuffer(raw, dtype).reshape(shape)
    if type_name == "bfloat16":
        return np.asarray(array.astype("u4") << 16).view("f4")
    return np.asarray(array.view("u1") != 0) if dtype.kind == "b" else array
