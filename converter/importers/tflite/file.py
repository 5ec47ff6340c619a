"""A .tflite file as records, with every index checked when it is followed."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from flatbuffers.table import Table

from opulate.base.errors import FormatError, InputError, printable
from opulate.schema import Record
from opulate.schema.dtypes import Array
from opulate.schema.idl import Schema, load_schema
from opulate.schema.reader import read

T = TypeVar("T")

CUSTOM_PREFIX = "Custom:"

_SCHEMA_VERSION = 3
_SUBGRAPHS, _SIGNATURES = 8, 18
"""Where the vtable of a Model has these fields."""
_OFFSET = struct.Struct("<I")


def tflite_schema() -> Schema:
    return load_schema(Path(__file__).with_name("tflite.fbs"))


def numbers(vector: Array | None) -> list[int]:
    return [] if vector is None else list(vector.tolist())


def item(items: Sequence[T] | None, index: int, what: str) -> T:
    if not items or not 0 <= index < len(items):
        raise FormatError(f"it refers to {what} {index}, but there are {len(items or ())}")
    return items[index]


def has_scale(tensor: Record) -> bool:
    scale = tensor["quantization"] and tensor["quantization"]["scale"]
    return "INT" in str(tensor["type"]) and scale is not None and bool(scale.any())


class TfliteFile:
    def __init__(self, data: bytes) -> None:
        if data[4:8] != tflite_schema().file_identifier:
            raise FormatError(f"expected a TFLite model, but the file starts with {data[:8]!r}")
        self._data = data
        self._root = read(tflite_schema(), data).root
        if (version := self._root["version"]) != _SCHEMA_VERSION:
            raise FormatError(f"expected TFLite schema version {_SCHEMA_VERSION}, found {version}")
        if not self._root["subgraphs"]:
            raise FormatError("the TFLite model has no subgraph")

    def subgraph(self, index: int) -> Record:
        subgraphs: list[Record] = self._root["subgraphs"]
        return item(subgraphs, index, "subgraph")

    def signatures(self) -> dict[str, int]:
        """The subgraph that each one starts in."""
        listed = self._root["signature_defs"] or ()
        return {entry["signature_key"] or "": entry["subgraph_index"] for entry in listed}

    def input_names(self) -> list[str]:
        graph = self.subgraph(0)
        records: list[Record] | None = graph["tensors"]
        return [item(records, index, "tensor")["name"] or "" for index in numbers(graph["inputs"])]

    def is_quantized(self) -> bool:
        subgraphs = self._root["subgraphs"]
        codes = {self.code_of(op) for graph in subgraphs for op in graph["operators"] or ()}
        tensors = (tensor for graph in subgraphs for tensor in graph["tensors"] or ())
        return "FAKE_QUANT" in codes or any(
            has_scale(tensor) or (tensor["quantization"] or {}).get("details") for tensor in tensors
        )

    def code_of(self, operator: Record) -> str:
        """Such as "CONV_2D", or "Custom:" and the name of a custom operator."""
        record = item(self._root["operator_codes"], operator["opcode_index"], "operator code")
        codes = tflite_schema().enums["BuiltinOperator"]
        newer = record["builtin_code"]
        number = max(codes.numbers.get(newer, newer), record["deprecated_builtin_code"])
        name = codes.names.get(number, f"builtin operator {number}")
        return CUSTOM_PREFIX + printable(record["custom_code"] or "") if name == "CUSTOM" else name

    def bytes_of(self, tensor: Record) -> Array | None:
        """The stored bytes of a constant, or None for any other tensor."""
        if tensor["buffer"] == 0:
            return None
        buffer = item(self._root["buffers"], tensor["buffer"], "buffer")
        data = self._inline_or_appended(buffer["data"], buffer["offset"], buffer["size"])
        return data if data.size else None

    def custom_options_of(self, operator: Record) -> bytes:
        place = operator["large_custom_options_offset"], operator["large_custom_options_size"]
        return self._inline_or_appended(operator["custom_options"], *place).tobytes()

    def _inline_or_appended(self, inline: Array | None, offset: int, size: int) -> Array:
        if offset <= 1:
            return np.zeros(0, np.uint8) if inline is None else inline
        if offset + size > len(self._data):
            raise FormatError(
                f"its data spans bytes {offset} to {offset + size}, "
                f"but the file has {len(self._data)} bytes"
            )
        return np.frombuffer(self._data, np.uint8, size, offset)


def with_signature(data: bytes, name: str) -> bytes:
    """The file with one signature's subgraph as its entry, and no signatures left to choose from.

    That subgraph trades places with the first. Nothing calls either, so no other index changes.
    """
    file = TfliteFile(data)
    if (index := file.signatures().get(name)) is None:
        raise InputError(f"there is no signature {name!r}; the model has {list(file.signatures())}")
    file.subgraph(index)
    changed = bytearray(data)
    root = Table(data, *_OFFSET.unpack_from(data))
    places = [root.Vector(root.Offset(_SUBGRAPHS)) + _OFFSET.size * at for at in (0, index)]
    for place, other in zip(places, places[::-1], strict=True):
        if (distance := root.Indirect(other) - place) <= 0:
            raise FormatError("a subgraph lies inside the list of subgraphs")
        _OFFSET.pack_into(changed, place, distance)
    _OFFSET.pack_into(changed, root.Vector(root.Offset(_SIGNATURES)) - _OFFSET.size, 0)
    return bytes(changed)
