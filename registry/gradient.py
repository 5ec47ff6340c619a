"""`reg_gradient`: how the loss's gradient passes back through an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opulate.registry.dispatch import inherited
from opulate.registry.parameter import OpParameter
from opulate.registry.register import ParameterClass, check_classes
from opulate.registry.signature import check_signature
from opulate.registry.table import Entry, Table

F = TypeVar("F", bound=Callable[..., Any])

GRADIENTS: Table[ParameterClass, Callable[..., Any]] = Table("gradient")


def reg_gradient(*classes: ParameterClass, override: bool = False) -> Callable[[F], F]:
    """Register `gradient(params, graph, dy, y, *inputs)`, which adds nodes as a lowering does.

    `y` is the result and `dy` its gradient; with several results they are lists. It returns the
    gradient of input 0, or a list with one for each input, and None where an input has none.
    """
    check_classes("reg_gradient", classes)

    def register(gradient: F) -> F:
        check_signature(gradient, "gradient", ["params", "graph", "dy", "y", "*inputs"])
        for cls in classes:
            GRADIENTS.add(cls, gradient, source=gradient, label=cls.__name__, override=override)
        return gradient

    return register


def find_gradient(params: OpParameter) -> Entry[Callable[..., Any]] | None:
    return inherited(params, GRADIENTS.get)
