"""The first lookup: a primitive to its validated parameters."""

from __future__ import annotations

import copy
import difflib
import reprlib
import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pydantic

from opulate.base.errors import ModelError, OpulateError, UnsupportedError, printable
from opulate.registry import attributes
from opulate.registry.deferred import import_deferred
from opulate.registry.parameter import CustomParameter, OpParameter, ThirdPartyModelParameter
from opulate.registry.plugins import PluginWarning, import_installed
from opulate.registry.primitive import (
    CUSTOM_PREFIX,
    SCHEMA_VERSION,
    THIRD_PARTY_MODEL,
    V0,
    Primitive,
    suggest,
)
from opulate.registry.register import KERNELS, OLDER_SCHEMA, POPULATORS, ParameterClass, Populator
from opulate.registry.signature import with_replaced
from opulate.registry.table import BUILT_IN, Entry


def find_populator(primitive: Primitive) -> Entry[Populator | ParameterClass] | None:
    key = primitive.op, primitive.version
    import_installed()
    if POPULATORS.get(key) is None:
        topic = OLDER_SCHEMA if primitive.version == V0 else ""
        import_deferred(until=lambda: POPULATORS.get(key), topic=topic)
    return POPULATORS.get(key)


def populate(primitive: Primitive) -> OpParameter:
    """Decode `primitive`, or raise a `ModelError` that names each field at fault."""
    entry = find_populator(primitive)
    if entry is None:
        if primitive.is_custom:
            custom_type = primitive.op.removeprefix(CUSTOM_PREFIX)
            cls = ThirdPartyModelParameter if primitive.op == THIRD_PARTY_MODEL else CustomParameter
            return cls.model_construct(type=custom_type, attrs=dict(primitive.attrs))
        raise UnsupportedError(f"it has no populator for schema version {primitive.version}")
    try:
        params = _call(entry.value, primitive)
    except OpulateError:
        raise
    except pydantic.ValidationError as error:
        raise ModelError(describe_invalid(error)) from None
    except Exception as error:
        cause = repr(error)
        if isinstance(error, KeyError):
            cause = f"attribute {error} is missing; it has {', '.join(primitive.attrs) or 'none'}"
        raise ModelError(f"the populator from {entry.owner} failed: {cause}") from error
    if not isinstance(params, OpParameter):
        raise ModelError(
            f"the populator from {entry.owner} returned no OpParameter: {params!r}; "
            "it must return an instance of the operator's parameter class"
        )
    return params


def primitive_of(op: str, attrs: Mapping[str, Any], version: int = SCHEMA_VERSION) -> Primitive:
    """As `Primitive`, but a Custom operator's values are written as its class will read them."""
    if op.startswith(CUSTOM_PREFIX) and (cls := derived_class(Primitive(op, {}, version))):
        attrs = attributes.encode(cls, attrs, _op_field(cls, op))
    return Primitive(op, attrs, version)


def derived_class(primitive: Primitive) -> ParameterClass | None:
    """The class whose fields are the attributes of this Custom primitive, if there is one."""
    entry = find_populator(primitive) if primitive.is_custom else None
    return entry.value if entry and isinstance(entry.value, type) else None


def unknown_attributes(primitive: Primitive) -> list[str]:
    """The attributes of a Custom primitive that its class neither has nor lets pass."""
    cls = derived_class(primitive)
    if cls is None or cls.model_config.get("extra") != "forbid":
        return []
    fields = attributes.fields_by_attribute(cls)
    return [name for name in primitive.attrs if name not in fields]


def why_unrunnable(params: OpParameter) -> str:
    """What to tell of an operator that has no kernel, with the slip that a plugin may have made."""
    if type(params) is not CustomParameter:
        name = type(params).__name__
        advice = f"add @reg_kernel({name}) or @reg_lowering({name})"
        return params.why_no_kernel or f"none is registered for this backend; {advice}"
    reason, op = str(params.why_no_kernel), CUSTOM_PREFIX + params.type
    names = [name.removeprefix(CUSTOM_PREFIX) for name, _ in POPULATORS.entries if ":" in name]
    by_case = {name.casefold(): CUSTOM_PREFIX + name for name in names}
    if close := difflib.get_close_matches(params.type.casefold(), by_case, 1, 0.75):
        return f"{reason}; did you mean {by_case[close[0]]!r}?"
    populated = {parameter_class(entry.value) for entry in POPULATORS.entries.values()}
    bases = {base for cls in populated if cls for base in cls.__mro__}
    orphans = [
        c for (c, *_), e in KERNELS.entries.items() if e.owner != BUILT_IN and c not in bases
    ]
    if orphans:
        name = orphans[-1].__name__
        return f"{reason}; {name} has no populator: put @reg_populate({op!r}) on it, if it is this"
    return reason


def parameter_class(populator: Populator | ParameterClass) -> ParameterClass | None:
    """The class that a populator makes, going by its return annotation."""
    if isinstance(populator, type):
        return populator
    try:
        annotation = typing.get_type_hints(populator).get("return")
    except (NameError, TypeError):
        return None
    is_class = isinstance(annotation, type) and issubclass(annotation, OpParameter)
    return annotation if is_class else None


def describe_invalid(error: pydantic.ValidationError) -> str:
    """One line: each field, what was expected of it, and what was found."""
    return "; ".join(_describe(dict(detail)) for detail in error.errors())


def _describe(detail: dict[str, Any]) -> str:
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in detail["loc"]).lstrip(".")
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not path:
        return str(message)
    if detail["type"] == "missing":
        return f"{path}: required, but absent"
    return f"{path}: {message[:1].lower()}{message[1:]}, found {reprlib.repr(detail['input'])}"


def _call(populator: Populator | ParameterClass, primitive: Primitive) -> OpParameter:
    if isinstance(populator, type):
        return _derive(populator, primitive)

    def find_replaced() -> Populator | None:
        entry = POPULATORS.beneath((primitive.op, primitive.version), populator)
        return partial(_call, entry.value) if entry else None

    function: Populator = with_replaced(populator, find_replaced)
    if not primitive.is_custom:
        return function(primitive)
    watched, attrs = copy.copy(primitive), _Watched(primitive.attrs)
    object.__setattr__(watched, "attrs", attrs)
    params = function(watched)
    # A function may leave attributes to the device, so only a near miss is taken for a slip.
    for name in attrs.keys() - attrs.asked:
        if meant := difflib.get_close_matches(name, attrs.asked - attrs.keys(), 1, 0.7):
            _warn_ignored(primitive.op, name, meant)
    return params


class _Watched(Mapping[str, Any]):
    """Attributes that note which of them are asked for."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self._attrs = attrs
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return self._attrs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._attrs)

    def __len__(self) -> int:
        return len(self._attrs)


def _derive(cls: ParameterClass, primitive: Primitive) -> OpParameter:
    if not primitive.is_custom:
        given = {"op": primitive.op, **primitive.attrs}
        return cls(**{k: given[k] for k in cls.model_fields if given.get(k) is not None})
    known, fields = _op_field(cls, primitive.op), attributes.fields_by_attribute(cls)
    unknown = {name: data for name, data in primitive.attrs.items() if name not in fields}
    if cls.model_config.get("extra") == "allow":
        known |= unknown
    elif cls.model_config.get("extra") == "forbid":
        for name in unknown:
            _warn_ignored(primitive.op, name, fields)
    return attributes.decode(cls, primitive.attrs, known)


def _op_field(cls: ParameterClass, op: str) -> dict[str, Any]:
    return {"op": op} if "op" in cls.model_fields else {}


def _warn_ignored(op: str, name: str, known: Iterable[str]) -> None:
    message = f"{printable(op)} ignores the attribute {suggest(name, known)}"
    warnings.warn(message, PluginWarning, stacklevel=1)
