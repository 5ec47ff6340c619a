"""The table from ONNX operators to their importers, and what an importer is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opulate.base.errors import ModelError
from opulate.converter.emit import one_of as one_of
from opulate.converter.importers.narrowing import Narrowing
from opulate.converter.importers.rules import Rules, SourceNode
from opulate.graph import Tensor

F = TypeVar("F", bound=Callable[..., Any])

ORT = "com.microsoft"
"""The domain of onnxruntime's own operators."""


@dataclass(eq=False)
class OnnxNode(SourceNode):
    opset: int
    """The version at which the model imports the operator's domain."""
    outputs: Sequence[str]
    """The outputs' names. An output that the model does not want has an empty name."""

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])


RULES = Rules("ONNX")
"""By the operator's name, after its domain and a dot unless that is the default one."""


def domain_key(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def reg_onnx_import(*ops: str, domain: str = "", override: bool = False) -> Callable[[F], F]:
    """Register `lower(node, *inputs, **attributes)`, which returns a tensor or a list of them.

    Inputs are positional, and an absent one is None. Attributes are keyword-only: a node with
    one that the signature does not name is refused, rather than converted without it.
    """
    is_named = all(isinstance(op, str) for op in ops)
    return RULES(*(qualified(domain, op) if is_named else op for op in ops), override=override)


def qualified(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain_key(domain) else op


def check_types(first: Tensor, *others: Tensor) -> None:
    """ONNX converts nothing unasked, while the primitives would."""
    for other in others:
        if Narrowing().type_for(first.dtype) != Narrowing().type_for(other.dtype):
            raise ModelError(f"expected one type, found {first.dtype} and {other.dtype}")
