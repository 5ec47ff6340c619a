"""The record of the nodes that importers add."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opulate.converter.control_flow import Step
from opulate.converter.onnx_import.errors import TooLarge
from opulate.graph import Node, Tensor

if TYPE_CHECKING:
    from opulate.converter.onnx_import.values import Value

_MOST_WORK = 500_000


@dataclass
class Tape:
    """Where nodes go, and what they are called."""

    steps: list[Step] = field(default_factory=list)
    label: str = ""
    """The name of the ONNX node that is being lowered."""
    uses: dict[str, int] = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)
    """The model's."""
    keeps_float64: bool = False
    """Whether float64 stays as it is, rather than narrowing to float32."""
    coarse: set[Tensor] = field(default_factory=set)
    """What is computed from dequantised values."""
    work: int = 0

    def spend(self, operations: int) -> None:
        """Functions that call each other, and windows that unroll, can multiply without bound."""
        self.work += operations
        if self.work > _MOST_WORK:
            raise TooLarge(f"the model expands to over {_MOST_WORK:,} operations")

    def fresh_name(self, label: str = "") -> str:
        label = label or self.label
        count = self.uses[label] = self.uses.get(label, -1) + 1
        return f"{label}#{count}" if count else label

    @contextmanager
    def recording(self) -> Iterator[list[Step]]:
        """Gather the block's nodes in a list of their own."""
        outer, self.steps = self.steps, []
        token = TAPE.set(self)
        try:
            yield self.steps
        finally:
            self.steps = outer
            TAPE.reset(token)


TAPE: ContextVar[Tape] = ContextVar("tape")


def producer(tensor: Tensor, *ops: str) -> Node | None:
    """The node of the current block that computes `tensor`, if it is one of `ops` where given."""
    if tensor.is_constant:
        return None
    step = next((step for step in reversed(TAPE.get().steps) if tensor in step.outputs), None)
    return step if isinstance(step, Node) and (not ops or step.op in ops) else None
