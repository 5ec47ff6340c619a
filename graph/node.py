"""`Node`: one use of an operator."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

import pydantic
from typing_extensions import Self, TypeVar

from opulate.base.errors import ModelError, located, printable
from opulate.graph.defaults import new_primitive, stated, with_implied_changes
from opulate.graph.tensor import Tensor
from opulate.registry import CustomParameter, OpParameter, Primitive
from opulate.registry.attributes import is_same
from opulate.registry.populate import (
    derived_class,
    describe_invalid,
    find_populator,
    populate,
    primitive_of,
)
from opulate.registry.table import Table

P = TypeVar("P", bound=OpParameter, default=OpParameter, covariant=True)

UNREADABLE = Primitive("Custom:<unreadable>")
"""Stands in for a primitive that is at fault, so that the rest of a file can still be checked."""


class Node(Generic[P]):
    """An operator, its attributes, and the tensors that it reads and writes."""

    _error_field = "node"

    def __init__(
        self,
        op: str | Primitive,
        inputs: Iterable[Tensor] = (),
        outputs: Iterable[Tensor] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str = "",
        quant_type: str = "QUANT_NONE",
    ) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.quant_type = quant_type
        """A member of QuantType."""
        self.primitive = op if isinstance(op, Primitive) else new_primitive(op, attrs)
        """The operator as the file states it. `params` follows from this."""
        self._device_type = -1
        self._populated: tuple[Primitive, object, OpParameter, object] | None = None

    @property
    def op(self) -> str:
        return self.primitive.op

    @property
    def params(self) -> P:
        """The validated parameters. Assigning rewrites the primitive to match."""
        cached, generation = self._populated, Table.generation
        is_own = cached is not None and cached[0] is self.primitive
        if cached is None or not is_own or cached[3] is not generation:
            # A plugin may have been registered, or its scope ended, since the last look.
            populator = find_populator(self.primitive)
            with located(self):
                is_current = cached and is_own and cached[1] is populator
                params = cached[2] if cached and is_current else populate(self.primitive)
            cached = self._populated = self.primitive, populator, params, generation
        return cached[2]  # type: ignore[return-value]

    @params.setter
    def params(self, params: OpParameter) -> None:
        with located(self):
            self.primitive = _holding(stated(self.primitive), params)

    def update(self, /, **changes: Any) -> None:
        """Change parameters by name, validating them again. On an error nothing changes.

        A name is a field of `params`, or else one of the file's attributes, such as `format`.
        """
        with located(self):
            changes = with_implied_changes(self.primitive, changes)
            self.primitive = _updated(stated(self.primitive), changes)

    def reading(self, inputs: Iterable[Tensor]) -> Self:
        """A copy of the node that has other inputs."""
        twin = copy.copy(self)
        twin.inputs, twin._populated = list(inputs), self._populated
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_populated": None}

    def __str__(self) -> str:
        op = "" if self.primitive is UNREADABLE else f" ({printable(self.op)})"
        return f"node {self.name!r}{op}"

    def __repr__(self) -> str:
        inputs, outputs = ([t.name for t in tensors] for tensors in (self.inputs, self.outputs))
        return f"Node({self.op!r}, {inputs} -> {outputs}, name={self.name!r})"


def needed_for(
    tensors: Iterable[Tensor], nodes: Sequence[Node], stays: Callable[[Node], bool]
) -> list[Node]:
    """The `nodes`, in order, that `tensors` or the nodes that `stays` picks depend on."""
    wanted, kept = set(tensors), []
    for node in reversed(nodes):
        if stays(node) or not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def _updated(primitive: Primitive, changes: Mapping[str, Any]) -> Primitive:
    try:
        params = populate(primitive)
    except ModelError:
        params = None  # only its attributes can mend it
    if params is None or isinstance(params, CustomParameter):
        return _with_attrs(primitive, changes)
    fields = type(params).model_fields.keys() - {"op"}
    if unknown := changes.keys() - fields - primitive.attrs.keys():
        known = ", ".join(sorted(fields | primitive.attrs.keys())) or "none"
        raise ModelError(f"there is no parameter {min(unknown)!r}; it has {known}")
    if not changes.keys() <= fields and changes.keys() <= primitive.attrs.keys():
        return _with_attrs(primitive, changes)  # at once, since they may be valid only together
    primitive = _with_attrs(primitive, {k: v for k, v in changes.items() if k not in fields})
    own = {name: value for name, value in changes.items() if name in fields}
    return _holding(primitive, populate(primitive).model_copy(update=own))


def _with_attrs(primitive: Primitive, changes: Mapping[str, Any]) -> Primitive:
    """A valid primitive with other attributes. None removes one."""
    attrs = {k: v for k, v in {**primitive.attrs, **changes}.items() if v is not None}
    if derived_class(primitive):  # whose fields can hold None
        attrs = {**primitive.attrs, **changes}
    changed = stated(primitive_of(primitive.op, attrs, primitive.version))
    populate(changed)
    return changed


def _holding(primitive: Primitive, params: OpParameter) -> Primitive:
    """A primitive that populates to `params`, and otherwise keeps the attributes that it had."""
    op, old = primitive.op, populate(primitive)
    if type(params) is not type(old):
        raise ModelError(f"expected a {type(old).__name__}, found {type(params).__name__}")
    params = _validated(params)
    before, after = old.to_attrs(op), params.to_attrs(op)
    changes = {k: after.get(k) for k in before | after if not is_same(after.get(k), before.get(k))}
    try:
        changed = _with_attrs(primitive, changes)
        stored = populate(changed)
        # Floats are stored in 32 bits, so the two may be equal only as attributes.
        if is_same(stored, params) or (
            changes and primitive_of(op, stored.to_attrs(op)) == primitive_of(op, after)
        ):
            return changed
        outcome = f"it would be read back as {stored!r}"
    except ModelError as error:
        outcome = str(error)
    hint = "; a class with its own encoding must define to_attrs" * primitive.is_custom
    raise ModelError(f"a file cannot hold {params!r}: {outcome}{hint}")


def _validated(params: OpParameter) -> OpParameter:
    """`params` through its validators, which `model_copy` skips."""
    fields = type(params).model_fields
    aliases = {name: field.alias for name, field in fields.items() if field.alias}
    try:
        return type(params)(**{aliases.get(name, name): value for name, value in params})
    except pydantic.ValidationError as error:
        raise ModelError(describe_invalid(error)) from None
    except TypeError as error:  # a validator that counts on the types that a file has
        raise ModelError(f"a value has the wrong type: {error}") from error


def following(sources: Iterable[Tensor], nodes: Sequence[Node]) -> set[Tensor]:
    """`sources`, and all that is computed from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached
