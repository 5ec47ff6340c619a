"""`reg_lowering`: an operator as a formula of others, which implies its shape rule and kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from opulate.base.errors import PluginError
from opulate.registry.dispatch import find_kernel, inherited, supersedes
from opulate.registry.parameter import OpParameter
from opulate.registry.register import (
    KERNELS,
    NUMPY,
    SHAPE_RULES,
    Kernel,
    ParameterClass,
    check_classes,
    find_replaced,
)
from opulate.registry.signature import OperatorFunction, check_signature
from opulate.registry.site import Site
from opulate.registry.table import Entry, Table
from opulate.schema.dtypes import Array

F = TypeVar("F", bound=Callable[..., Any])

_LEADING = ("params", "graph")

LOWERINGS: Table[ParameterClass, OperatorFunction] = Table("lowering")


class Graph(Protocol):
    """What a built-in lowering, which sits below `Emitter`, knows of it."""

    def add(self, op: str, /, *inputs: Any, **attrs: Any) -> Any: ...
    def add_multi(self, op: str, /, *inputs: Any, outputs: int, **attrs: Any) -> list[Any]: ...
    def apply(self, op: str, *operands: Any) -> Any: ...


class Implied(OperatorFunction):
    """A shape rule or a kernel that follows a lowering through the nodes that it adds."""

    role = "lowering"

    follow: ClassVar[dict[str, Callable[[OperatorFunction, Site, Sequence[Any]], Any]]] = {}
    """How, for "shapes" and for "values". That takes a graph, so `opulate.graph` fills it."""

    def __init__(self, lowering: OperatorFunction, wanted: str) -> None:
        super().__init__(lowering.function, lowering.leading)
        self.lowering, self.wanted = lowering, wanted

    def __call__(self, site: Site, inputs: Sequence[Any], out: Array | None = None) -> Any:
        return self.follow[self.wanted](self.lowering, site, inputs)


def reg_lowering(*classes: ParameterClass, override: bool = False) -> Callable[[F], F]:
    """Register `lower(params, graph, *inputs)`, which returns a tensor or a sequence of them.

    It writes the operator as others, with `graph.add` and Python's arithmetic. That is enough to
    run it, compiled; to export it; and for `fix` to make it fit for a device. It is given floats
    in place of quantised tensors. A keyword-only `site` receives the `Site`.
    """
    check_classes("reg_lowering", classes)
    if any(cls.reads_quantized for cls in classes):
        raise PluginError("a lowering is given floats, so its class cannot set reads_quantized")

    def register(lower: F) -> F:
        check_signature(lower, "lowering", [*_LEADING, "*inputs"], ["site", "replaced"])
        for cls in classes:
            lowering = OperatorFunction(lower, _LEADING)
            lowering.find_replaced = partial(find_replaced, LOWERINGS, cls.__mro__, lowering)
            about: dict[str, Any] = {"source": lower, "label": cls.__name__}
            rule, kernel = Implied(lowering, "shapes"), Kernel(Implied(lowering, "values"), None)
            SHAPE_RULES.add(cls, rule, **about, is_implied=True)
            KERNELS.add((cls, NUMPY, False), kernel, **about, override=override, is_implied=True)
            LOWERINGS.add(cls, lowering, **about, override=override)
        return lower

    return register


def find_lowering(params: OpParameter | ParameterClass) -> Entry[OperatorFunction] | None:
    """The operator's lowering, unless its kernel is no longer the one that that agrees with."""
    lowering, kernel = inherited(params, LOWERINGS.get), find_kernel(params)
    if lowering is None or supersedes(kernel, lowering):
        return None
    # A subclass that has a kernel of its own is another operator.
    nearest: Entry[Any] | None = inherited(
        params, lambda cls: LOWERINGS.get(cls) or KERNELS.get((cls, NUMPY, False))
    )
    return lowering if nearest is lowering else None
