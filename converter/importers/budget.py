"""`BudgetedGraph`: the bounds on how far a small source may expand while it is imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from opulate.base.errors import ConversionError
from opulate.base.limits import current_limits
from opulate.converter.importers.graph import ImportGraph
from opulate.graph import Node, Tensor

_COST_OF_ADDED_NODE = 10
"""In operations, for a node beyond one for each byte of the source. Few true models have any."""
_GROWTH = 64
"""Bytes of constants for each byte of the source. 2-bit weights grow 16-fold, and are copied."""


class BudgetedGraph(ImportGraph):
    """The source's size pays for its own nodes and weights, so the limits bind only the excess.

    Functions that call others twice double the nodes at each level, and a few bytes can ask for
    a constant that is filled with one value.
    """

    def __init__(self, source_bytes: int, *, keeps_float64: bool = False) -> None:
        super().__init__(keeps_float64=keeps_float64)
        self.source_bytes = source_bytes
        self._walked_nodes = self._constant_bytes = 0
        self._counted = WeakSet[Tensor]()

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with super().active():
                yield
        except RecursionError:  # only once max_nesting has been raised
            raise ConversionError("its functions and graphs nest deeper than Python can") from None

    def count_nodes(self, count: int = 1) -> None:
        """Note that some of the source's nodes are walked, be it for the first time or again."""
        self._walked_nodes += count
        added = min(count, max(self._walked_nodes - self.source_bytes, 0))
        self.spend(count - added + added * _COST_OF_ADDED_NODE)

    def count_constants(self, values: Iterable[object]) -> None:
        """Note the constants among `values`, each once."""
        for x in values:
            if isinstance(x, Tensor) and x.stored and x not in self._counted:
                self._counted.add(x)
                self._constant_bytes += x.stored.raw.size
        excess = self._constant_bytes - _GROWTH * self.source_bytes
        what = "the size in bytes that the source's constants expand to"
        current_limits().check("max_decompressed_bytes", excess, what)

    def _append(self, node: Node) -> None:
        self.count_constants(node.inputs)
        super()._append(node)


def check_nesting(depth: int) -> None:
    current_limits().check("max_nesting", depth, "the depth to which functions and graphs nest")
