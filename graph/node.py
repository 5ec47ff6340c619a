"""One use of an operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from opulate.graph.tensor import Tensor
from opulate.registry import CustomParameter, OpParameter, Primitive
from opulate.registry.populate import describe_invalid, find_populator, populate
from opulate.schema.errors import ModelError, located, printable


class Node:
    """An operator, its attributes, and the tensors that it reads and writes."""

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
        self.primitive = op if isinstance(op, Primitive) else Primitive(op, attrs)
        """The operator as the file states it. `params` follows from this."""
        self._device_type = -1
        self._populated: tuple[Primitive, object, OpParameter] | None = None

    @property
    def op(self) -> str:
        return self.primitive.op

    @property
    def params(self) -> OpParameter:
        """The validated parameters. Assigning rewrites the primitive to match."""
        # A plugin may have been registered, or its scope ended, since the last look.
        populator = find_populator(self.primitive)
        cached = self._populated
        if cached is None or cached[0] is not self.primitive or cached[1] is not populator:
            with located(str(self)):
                cached = self._populated = self.primitive, populator, populate(self.primitive)
        return cached[2]

    @params.setter
    def params(self, params: OpParameter) -> None:
        old = self.params.to_attrs(self.op)
        with located(str(self)):
            params = _validated(type(params), dict(params))  # model_copy does not validate
            changed = {
                k: v for k, v in params.to_attrs(self.op).items() if (k, v) not in old.items()
            }
            kept = {} if isinstance(params, CustomParameter) else self.primitive.attrs
            new = params.to_attrs(self.op) if isinstance(params, CustomParameter) else changed
            primitive = Primitive(self.op, {**kept, **new})
            if not _same_when_stored(self.op, populate(primitive), params):
                raise ModelError(
                    f"{params!r} would not come back from the file as it is; "
                    "a parameter class that encodes its own attributes must define to_attrs"
                )
        self.primitive = primitive

    def update(self, **changes: Any) -> None:
        """Change parameters by name, validating them again. On an error nothing changes.

        Attributes that the parameter object leaves out, such as `format`, can be named too.
        """
        params = self.params
        with located(str(self)):
            own = {k: v for k, v in changes.items() if k in type(params).model_fields}
            others = {k: v for k, v in changes.items() if k not in own}
            if isinstance(params, CustomParameter):
                own, others = {}, changes
            elif self.primitive.is_custom and (
                unknown := others.keys() - self.primitive.attrs.keys()
            ):
                raise ModelError(f"{self.op} has no parameter {min(unknown)!r}")
            draft = Node(self.op, attrs={**self.primitive.attrs, **others}, name=self.name)
            wanted = _validated(type(params), dict(populate(draft.primitive)) | own)
        draft.params = wanted
        self.primitive = draft.primitive

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_populated": None}

    def __str__(self) -> str:
        return f"node {self.name!r} ({printable(self.op)})"

    def __repr__(self) -> str:
        inputs, outputs = ([t.name for t in tensors] for tensors in (self.inputs, self.outputs))
        return f"Node({self.op!r}, {inputs} -> {outputs}, name={self.name!r})"


def _validated(cls: type[OpParameter], fields: dict[str, Any]) -> OpParameter:
    try:
        return cls(**fields)
    except pydantic.ValidationError as error:
        raise ModelError(describe_invalid(error)) from None


def _same_when_stored(op: str, a: OpParameter, b: OpParameter) -> bool:
    """Equality, allowing for the rounding of floats to float32."""
    return type(a) is type(b) and (
        a == b or Primitive(op, a.to_attrs(op)) == Primitive(op, b.to_attrs(op))
    )
