"""`Finding`: one thing that `check` has to say of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from opulate.graph import Node

Kind = Literal["file", "structure", "parameter", "kernel", "shape", "target", "run"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    node: str | None = None
    op: str | None = None
    is_certain: bool = True
    """False for a warning, such as of a field whose meaning is not known."""
    seen_on: str | None = None
    """For a fault of the target, the version of its runtime that showed it."""
    is_fixable: bool = False
    is_silent: bool = False
    """Whether the target can give wrong numbers, and no error."""


def finding_at(
    node: Node | None, kind: Kind, text: str, is_certain: bool, seen_on: str | None = None
) -> Finding:
    name, op = (node.name, node.op) if node else (None, None)
    return Finding(kind, text, name, op, is_certain, seen_on)
