"""The table from ONNX operators to their importers, and what an importer is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opulate.base.errors import ConversionError, ModelError, PluginError
from opulate.converter import emit
from opulate.converter.emit import one_of as one_of
from opulate.converter.importers.narrowing import Narrowing
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand
from opulate.registry.table import Table

F = TypeVar("F", bound=Callable[..., Any])

ORT = "com.microsoft"
"""The domain of onnxruntime's own operators."""


@dataclass(frozen=True)
class OnnxNode:
    """The node that is being converted."""

    op: str
    name: str
    opset: int
    """The version at which the model imports the operator's domain."""
    outputs: Sequence[str]
    """Their names. One that the model does not want has an empty name."""

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])

    def add(self, op: str, /, *inputs: Operand, **attrs: Any) -> Tensor:
        """Add a .ms node and return its output. Operands that are not tensors become constants."""
        return emit.add(op, *inputs, **attrs)

    def add_multi(self, op: str, /, *inputs: Operand, outputs: int, **attrs: Any) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        return emit.add_multi(op, *inputs, outputs=outputs, **attrs)


class Importer:
    """A function whose signature says which inputs and attributes it understands."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())[1:]
        kinds = {parameter.kind for parameter in parameters}
        self.inputs = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.attributes = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
        self.takes_any_input = inspect.Parameter.VAR_POSITIONAL in kinds
        self.takes_any_attribute = inspect.Parameter.VAR_KEYWORD in kinds

    def __call__(self, node: OnnxNode, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        # ONNX spells a few attributes in camel case, such as transA.
        if not self.takes_any_attribute:
            attrs = {k if k in self.attributes else k.lower(): v for k, v in attrs.items()}
            if unknown := attrs.keys() - self.attributes.keys():
                raise ConversionError(f"the attribute {min(unknown)!r} is not supported")
        for name, parameter in self.attributes.items():
            if parameter.default is parameter.empty and name not in attrs:
                raise ConversionError(f"the attribute {name!r} is missing")
        if len(inputs) > len(self.inputs) and not self.takes_any_input:
            raise ConversionError(
                f"expected at most {len(self.inputs)} inputs, found {len(inputs)}"
            )
        for position, parameter in enumerate(self.inputs):
            is_absent = position >= len(inputs) or inputs[position] is None
            if is_absent and parameter.default is parameter.empty:
                raise ConversionError(f"input {position} ({parameter.name}) is missing")
        return self.function(node, *inputs, **attrs)


IMPORTERS: Table[tuple[str, str], Importer] = Table("importer from ONNX")


def domain_key(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def reg_onnx_import(*ops: str, domain: str = "", override: bool = False) -> Callable[[F], F]:
    """Register `lower(node, *inputs, **attributes)`, which returns a tensor or a list of them.

    Inputs are positional, and an absent one is None. Attributes are keyword-only: a node with
    one that the signature does not name is refused, rather than converted without it.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise PluginError("reg_onnx_import takes operator names, as in @reg_onnx_import('Relu')")

    def register(function: F) -> F:
        for op in ops:
            key, label = (domain_key(domain), op), f"{domain}.{op}".lstrip(".")
            IMPORTERS.add(key, Importer(function), source=function, label=label, override=override)
        return function

    return register


def check_types(first: Tensor, *others: Tensor) -> None:
    """ONNX converts nothing unasked, while the primitives would."""
    for other in others:
        if Narrowing().type_for(first.dtype) != Narrowing().type_for(other.dtype):
            raise ModelError(f"expected one type, found {first.dtype} and {other.dtype}")
