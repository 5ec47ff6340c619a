"""`ComparisonResult` and `TensorComparison`: what a comparison found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from opulate.converter.checking.compare.match import MatchedBy
from opulate.graph.difference import Difference
from opulate.schema.dtypes import Shape


@dataclass(frozen=True)
class TensorComparison:
    """One tensor of the candidate."""

    tensor: str
    node: str
    op: str
    depth: int
    """How many nodes the longest path from an input has."""
    shape: Shape | None
    is_output: bool
    status: Literal["ok", "diverges", "unchecked"]
    reference: str | None = None
    """The key of its counterpart."""
    matched_by: MatchedBy | None = None
    difference: Difference | None = None
    note: str = ""
    """How the layouts were lined up, or why it is unchecked."""


@dataclass(frozen=True)
class ComparisonResult:
    """Every computed tensor of the candidate, in the order in which they are computed."""

    reference: str
    candidate: str
    tolerance: float
    is_isolated: bool
    tensors: tuple[TensorComparison, ...] = field(repr=False)
    unchecked_outputs: tuple[str, ...] = ()
    """Outputs of the reference that the candidate has nothing for."""

    @property
    def first_divergence(self) -> TensorComparison | None:
        return next((row for row in self.tensors if row.status == "diverges"), None)

    @property
    def passed(self) -> bool:
        return self.first_divergence is None

    def count(self, status: str) -> int:
        return sum(row.status == status for row in self.tensors)

    def verdict(self) -> str:
        """One sentence: the first node that diverges, or that none does."""
        first = self.first_divergence
        if first is None or first.difference is None:
            return f"No tensor diverges by more than {self.tolerance:g} of its peak."
        place = f"node {first.node!r} ({first.op})" if first.op else f"output {first.tensor!r}"
        error = first.difference.share
        amount = f"is off by {error:.3g} of its peak; the tolerance is {self.tolerance:g}"
        if unequal := first.difference.unequal:
            amount = f"has other integers in {100 * unequal:.3g}% of its elements"
        if first.difference.max_error == float("inf"):
            amount = "has another shape, other text, or a NaN or infinity in other places"
        return f"First divergence: {place}. Its tensor {first.tensor!r} {amount}."

    def __str__(self) -> str:
        counts = ", ".join(f"{self.count(s)} {s}" for s in ("ok", "diverges", "unchecked"))
        return f"{self.verdict()} Tensors: {counts}."
