"""`Primitive`: an operator as the file states it, with its raw attributes."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from opulate.base.errors import ModelError, UnsupportedError
from opulate.registry.attributes import as_text
from opulate.schema import Record, Schema, ms_schema
from opulate.schema.idl import Field, v0_schema

SCHEMA_VERSION = 2
"""The 2 of MSL2."""
V0 = 0
"""The schema before that."""

CUSTOM_PREFIX = "Custom:"
THIRD_PARTY_MODEL = f"{CUSTOM_PREFIX}ThirdPartyModel"

HARD_SIGMOID = {"alpha": 1 / 6, "beta": 0.5}
"""What HSIGMOID means without `beta`, and all that it means to MindSpore Lite 2.0.0."""


@dataclass(frozen=True, init=False)
class Primitive:
    """What a populator is given.

    `attrs` has every field of the operator's table. An enum is its member's name, a vector a
    tuple, a Vec2D a tuple of tuples, and an absent vector, string or optional number None. For a
    Custom operator, `op` is "Custom:" and its type, and each attribute is bytes. `version` is
    that of the schema: 2, or 0 for a file from before MSL2.
    """

    op: str
    attrs: Mapping[str, Any]
    version: int

    def __init__(
        self, op: str, attrs: Mapping[str, Any] | None = None, version: int = SCHEMA_VERSION
    ) -> None:
        """Check `attrs` against the schema, and fill in the fields that are left out."""
        attrs = attrs or {}
        if op.startswith(CUSTOM_PREFIX):
            complete = {name: as_text(name, value) for name, value in attrs.items()}
        else:
            fields = _fields_of(op, version)
            if unknown := attrs.keys() - fields.keys():
                raise ModelError(f"{op} has no field {suggest(min(unknown), fields)}")
            complete = {
                name: _normalise(field, attrs.get(name, field.default))
                for name, field in fields.items()
            }
        object.__setattr__(self, "op", op)
        object.__setattr__(self, "attrs", MappingProxyType(complete))
        object.__setattr__(self, "version", version)

    def __reduce__(self) -> tuple[type[Primitive], tuple[str, dict[str, Any], int]]:
        return Primitive, (self.op, dict(self.attrs), self.version)

    @property
    def is_custom(self) -> bool:
        return self.op.startswith(CUSTOM_PREFIX)

    @classmethod
    def from_record(cls, record: Record | None, version: int = SCHEMA_VERSION) -> Primitive:
        tag = record["value_type"] if record else "NONE"
        if record is None or tag == "NONE":
            raise ModelError("it has no primitive, so no operator")
        if isinstance(tag, int):
            raise ModelError(f"unknown primitive type {tag}; is the file from a newer schema?")
        table = record["value"] or {}
        if tag == "Custom" and version != V0:
            attrs = {a["name"] or "": _bytes_of(a["data"]) for a in table.get("attr") or ()}
            return cls(CUSTOM_PREFIX + (table.get("type") or ""), attrs)
        return cls(tag, {name: _without_vec2d(value) for name, value in table.items()}, version)

    def to_record(self) -> Record:
        if self.is_custom:
            attr = [{"name": name, "data": data} for name, data in self.attrs.items()]
            table = {"type": self.op.removeprefix(CUSTOM_PREFIX), "attr": attr}
            return {"value_type": "Custom", "value": table}
        if self.version == V0:
            raise UnsupportedError(
                f"today's schema has no {self.op}; with a lowering, `fix` would rewrite it"
            )
        table = dict(self.attrs)
        for name, field in _fields_of(self.op).items():
            if field.type == "Vec2D" and (rows := self.attrs[name]) is not None:
                table[name] = {"data": [{"data": row} for row in rows]}  # type: ignore[assignment]
        return {"value_type": self.op, "value": table}


def primitive_types() -> list[str]:
    """The names in the schema's union of primitives."""
    return [name for name in ms_schema().enums["PrimitiveType"].numbers if name != "NONE"]


def check_op_name(op: str, version: int) -> None:
    if not op.startswith(CUSTOM_PREFIX):
        _fields_of(op, version)


def _schema_of(version: int) -> Schema:
    return v0_schema() if version == V0 else ms_schema()


def _fields_of(op: str, version: int = SCHEMA_VERSION) -> dict[str, Field]:
    schema = _schema_of(version)
    names, reserved = schema.enums["PrimitiveType"].numbers, ("NONE", "Custom" * (version != V0))
    if op in reserved or op not in names:
        wanted = suggest(op, names.keys() - reserved)
        if version == V0:
            raise ModelError(f"schema version {V0} has no primitive {wanted}")
        if (kind := _activation_type(op, schema)) is not None:
            advice = f"it is 'Activation', with activation_type={kind!r}"
            raise ModelError(f"there is no primitive {op!r}; {advice}")
        raise ModelError(f"there is no primitive {wanted}; other operators are named 'Custom:TYPE'")
    return schema.tables[op].fields


def _activation_type(op: str, schema: Schema) -> str | None:
    """The activation that other frameworks call `op`."""
    kinds = {kind.replace("_", ""): kind for kind in schema.enums["ActivationType"].numbers}
    spelled = op.upper().replace("_", "").replace("SILU", "SWISH")
    return kinds.get(spelled) or kinds.get(spelled.replace("HARD", "H"))


def suggest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1, 0.45)
    return f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name)


def _bytes_of(data: Any) -> bytes:
    return b"" if data is None else bytes(data)


def _without_vec2d(value: Any) -> Any:
    return [row["data"] for row in value["data"] or ()] if isinstance(value, dict) else value


def _normalise(field: Field, value: Any) -> Any:
    if value is None:
        return field.default
    try:
        if field.type == "Vec2D":
            rows = [value] if len(value) and isinstance(value[0], numbers.Real) else value
            return tuple(None if row is None else _vector("int64", row) for row in rows)
        if field.is_vector:
            return _vector(field.type, value)
        if field.enum and isinstance(value, str):
            if value not in field.enum.numbers:
                raise ModelError(f"{field.name}: no member {suggest(value, field.enum.numbers)}")
            return value
        scalar = _scalar(field.type, value)
    except (TypeError, ValueError, OverflowError, KeyError):
        expected = f"a list of {field.type}" if field.is_vector else field.type
        raise ModelError(f"{field.name}: expected {expected}, found {value!r}") from None
    return field.enum.names.get(scalar, scalar) if field.enum else scalar


def _vector(type_name: str, values: Any) -> tuple[Any, ...]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(_scalar(type_name, value) for value in values)


def _scalar(type_name: str, value: Any) -> Any:
    if (type_name == "string") != isinstance(value, str):
        raise TypeError
    if type_name == "string":
        return value
    if type_name == "float32":
        # The shortest text of the same float32, so that 0.1 is not 0.10000000149.
        with np.errstate(over="ignore"):
            return float(str(np.float32(float(value))))
    converted = np.dtype(type_name).type(int(value)).item()
    if converted != value:
        raise ValueError
    return converted
