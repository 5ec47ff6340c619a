"""The bytes of a Custom operator's attributes, to and from the fields of its parameter class.

Numbers and words are text, and a flat list has commas. A value that would not come back from
that is JSON. A field marked `Binary` is an array, as C++ packs it.
"""

from __future__ import annotations

import enum
import functools
import itertools
import json
import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from opulate.base.errors import ModelError

M = TypeVar("M", bound=pydantic.BaseModel)

_JSON_MARK = b"\x1e"
"""As in RFC 7464. It sets JSON apart where the field would also take it as text."""


@dataclass(frozen=True)
class Binary:
    """Marks a field as packed little-endian values: `Annotated[list[int], Binary("int32")]`."""

    dtype: npt.DTypeLike

    def _pack(self, value: Any) -> bytes:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            array = np.array(value, dtype)
            if array.ndim < 2 and (dtype.kind not in "biu" or np.array_equal(array, value)):
                return array.tobytes()
        raise ModelError(f"expected one {dtype} or a flat list of them, found {value!r}")

    def _unpack(self, data: bytes) -> list[Any]:
        """The values that `data` may stand for."""
        dtype = np.dtype(self.dtype).newbyteorder("<")
        if len(data) % dtype.itemsize:
            raise ModelError(f"{len(data)} bytes are no whole number of {dtype}")
        array = np.frombuffer(data, dtype)
        # By way of the shortest text, so that 0.1 is not 0.10000000149.
        items = [float(str(x)) for x in array] if dtype.kind == "f" else array.tolist()
        return [*items * (len(items) == 1), tuple(items), items, array]


def as_text(name: str, value: object) -> bytes:
    """Bytes stay as they are. Numbers become decimal text, and lists of them comma-separated."""
    if isinstance(value, enum.Enum):
        return as_text(name, value.value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, bool | np.bool_):
        return b"%d" % bool(value)
    if isinstance(value, str | numbers.Real):
        return str(value).encode()
    if isinstance(value, list | tuple):
        return b",".join(as_text(name, item) for item in value)
    hint = "; give its tobytes() or tolist()" * isinstance(value, np.ndarray)
    raise ModelError(f"{name}: expected bytes, text or numbers, found {type(value).__name__}{hint}")


def fields_by_attribute(cls: type[pydantic.BaseModel]) -> dict[str, str]:
    """The field that each attribute fills. One that has an alias goes by either name."""
    fields = cls.model_fields
    return {key: name for name in fields for key in (name, fields[name].alias or name)}


def decode(cls: type[M], attrs: Mapping[str, bytes], known: Mapping[str, Any]) -> M:
    """`cls`, with each attribute read in the first way that its field accepts.

    `known` has the values of fields that need no reading.
    """
    names = fields_by_attribute(cls)
    readings = {
        _key(cls, names[key]): _readings(key, cls.model_fields[names[key]], data)
        for key, data in attrs.items()
        if key in names
    }
    values = {**known, **{key: next(reading) for key, reading in readings.items()}}
    errors = []
    while True:
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            errors.append(error)
            refused = {str(detail["loc"][0]) for detail in error.errors() if detail["loc"]}
        others = {
            key: other
            for key in refused & readings.keys()
            if (other := next(readings[key], errors)) is not errors
        }
        if not others:
            raise min(errors, key=_wrong_types)
        values |= others


def encode(cls: type[M], attrs: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, bytes]:
    """`attrs` as bytes from which `decode` gives the values. Those that are bytes stay so."""
    names = fields_by_attribute(cls)
    given = {_key(cls, names[key]) if key in names else key: value for key, value in attrs.items()}
    stored = {key: value for key, value in given.items() if isinstance(value, bytes)}
    values = {k: _plain(cls, v) for k, v in given.items() if k in names and k not in stored}

    def read(more: Mapping[str, bytes], without: str = "") -> M | None:
        others = {key: value for key, value in values.items() if key != without}
        with suppress(Exception):  # a validator may count on being given bytes
            return decode(cls, {**stored, **more}, {**known, **others})
        return None

    meant, encoded = read({}), {}
    for key, value in given.items():
        if key not in values:
            encoded[key] = None if value is None else as_text(key, value)
            continue
        field = names[key]
        forms = _forms(key, cls.model_fields[field], value)
        faithful = (
            form
            for form in (forms if meant else ())
            if (found := read({} if form is None else {key: form}, without=key))
            and is_same(getattr(found, field), getattr(meant, field))
        )
        found_form = list(itertools.islice(faithful, 1))
        if meant and not found_form and not binary_mark(cls.model_fields[field]):
            found_form = [None if value is None else as_text(key, value)]
        encoded[key] = (found_form or forms)[0]
    return {key: data for key, data in encoded.items() if data is not None}


def is_same(a: Any, b: Any) -> bool:
    """Equality that also holds for NaN and for arrays."""
    with suppress(ValueError):  # an array has no truth value
        is_alike = type(a) is type(b) or {type(a), type(b)} == {int, float}
        if not is_alike or a == b:
            return is_alike
    with suppress(pydantic_core.PydanticSerializationError):
        return _as_json(a) == _as_json(b) and repr(a) == repr(b)
    return False


def _key(cls: type[pydantic.BaseModel], field: str) -> str:
    return cls.model_fields[field].alias or field


def _plain(cls: type[pydantic.BaseModel], value: Any) -> Any:
    """An array as a list, unless a field may be an array."""
    takes_arrays = cls.model_config.get("arbitrary_types_allowed")
    return value.tolist() if isinstance(value, np.ndarray) and not takes_arrays else value


def binary_mark(field: FieldInfo) -> Binary | None:
    """The field's mark, which may be inside `X | None`."""
    members = getattr(field.annotation, "__args__", ())
    marks = [*field.metadata, *(m for x in members for m in getattr(x, "__metadata__", ()))]
    return next((mark for mark in marks if isinstance(mark, Binary)), None)


def _forms(name: str, field: FieldInfo, value: Any) -> list[bytes | None]:
    """The ways to write `value`, the plainest first. None leaves the attribute out."""
    forms: list[bytes | None] = [None] * (value is None)
    if binary := binary_mark(field):
        try:
            return forms or [binary._pack(value)]
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
    with suppress(ModelError):
        forms.append(as_text(name, value.tolist() if isinstance(value, np.ndarray) else value))
    with suppress(pydantic_core.PydanticSerializationError):
        forms += [_as_json(value), _JSON_MARK + _as_json(value)]
    return forms or [as_text(name, value)]


def _readings(name: str, field: FieldInfo, data: bytes) -> Iterator[Any]:
    if binary := binary_mark(field):
        try:
            yield from binary._unpack(data)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        return
    if data.startswith(_JSON_MARK) and field.annotation is not bytes:
        yield from _from_json(field, data[1:])
    yield data  # first, since a validator may do its own decoding
    try:
        text = data.decode().removesuffix("\0")  # as C ends it
    except UnicodeDecodeError:
        return
    yield text
    yield from _from_json(field, text)
    yield text.split(",") if text else []
    yield from _from_json(field, f"[{text}]")


def _from_json(field: FieldInfo, text: str | bytes) -> Iterator[Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return
    with suppress(ValueError, TypeError, pydantic.PydanticUserError):
        yield _adapter(field).validate_json(text)
    yield value
    if field.annotation is np.ndarray:
        with suppress(ValueError):
            yield np.array(value)


@functools.lru_cache(256)
def _adapter(field: FieldInfo) -> pydantic.TypeAdapter[Any]:
    # As a union, since a model or a dataclass on its own takes no configuration.
    optional: Any = field.annotation | None  # type: ignore[operator]
    return pydantic.TypeAdapter(optional, config={"val_json_bytes": "base64"})


def _as_json(value: Any) -> bytes:
    def fallback(other: Any) -> Any:
        return other.tolist() if isinstance(other, np.ndarray | np.generic) else str(other)

    if isinstance(value, set | frozenset):  # equal models give equal bytes
        value = sorted(value, key=repr)
    return pydantic_core.to_json(value, bytes_mode="base64", fallback=fallback)


def _wrong_types(error: pydantic.ValidationError) -> int:
    """The reading with the fewest of these is the one that was meant."""
    return sum(detail["type"].endswith(("_type", "_of")) for detail in error.errors())
