"""`Refusals`: the parts of a source that cannot be converted, less those that only follow."""

from __future__ import annotations

from collections.abc import Iterable

from opulate.base.errors import ConversionError, ModelError, OpulateError, Undetermined, printable
from opulate.graph import Tensor


class Refusals(dict[str, str]):
    """The reason for each place. An importer goes on with stand-ins, to judge the rest."""

    def __init__(self) -> None:
        self.stand_ins: set[Tensor] = set()
        """Values that follow from a refusal, so that a fault of theirs may be no real one."""

    def affect(self, inputs: Iterable[object], count_before: int) -> bool:
        """Whether a node reads a stand-in, or has had refusals within it."""
        return len(self) > count_before or not self.stand_ins.isdisjoint(inputs)

    def add(self, name: str, op: str, error: OpulateError, *, is_affected: bool) -> None:
        if not (is_affected and isinstance(error, Undetermined | ModelError)):
            reason = str(error) if error.node is None else error.reason
            self.setdefault(f"node {name!r} ({printable(op)})", printable(reason))

    def raise_if_any(self) -> None:
        if count := len(self):
            raise ConversionError(
                f"{count} {'part' if count == 1 else 'parts'} of the model cannot be converted:"
                + "".join(f"\n  {place}: {reason}" for place, reason in self.items())
            )
