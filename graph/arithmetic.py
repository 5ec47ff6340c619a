"""Python's operators on tensors: each adds a node to the graph that is being built."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

from typing_extensions import Self

from opulate.base.errors import InputError


class Graph(Protocol):
    def apply(self, op: str, *operands: Any) -> Any: ...


ACTIVE: ContextVar[Graph | None] = ContextVar("graph", default=None)
"""The graph that an importer or a rewrite is adding to."""


class Arithmetic:
    """Operands broadcast, and numbers take the tensor's type. `/` truncates integers."""

    _graph: Graph | None = None
    """The graph of the `Builder` that made this tensor."""

    __array_ufunc__ = None  # so that `array * tensor` comes here

    def _apply(self, op: str, *operands: Any) -> Self:
        owners = (x._graph for x in operands if isinstance(x, Arithmetic))
        graph = ACTIVE.get() or next(filter(None, owners), None)
        if graph is None:
            raise InputError(f"{self} belongs to no Builder; to compute with a weight, use `data`")
        result: Self = graph.apply(op, *operands)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def __add__(self, other: Any) -> Self:
        return self._apply("AddFusion", self, other)

    def __sub__(self, other: Any) -> Self:
        return self._apply("SubFusion", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply("SubFusion", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply("MulFusion", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Self:
        return self._apply("DivFusion", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply("DivFusion", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self._apply("FloorDiv", self, other)

    def __mod__(self, other: Any) -> Self:
        return self._apply("FloorMod", self, other)

    def __neg__(self) -> Self:
        return self._apply("Neg", self)

    def __lt__(self, other: Any) -> Self:
        return self._apply("Less", self, other)

    def __le__(self, other: Any) -> Self:
        return self._apply("LessEqual", self, other)

    def __gt__(self, other: Any) -> Self:
        return self._apply("Greater", self, other)

    def __ge__(self, other: Any) -> Self:
        return self._apply("GreaterEqual", self, other)

    def __and__(self, other: Any) -> Self:
        return self._apply("LogicalAnd", self, other)

    def __or__(self, other: Any) -> Self:
        return self._apply("LogicalOr", self, other)

    def __invert__(self) -> Self:
        return self._apply("LogicalNot", self)
