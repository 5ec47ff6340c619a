"""`DeviceRule`, and the table of what the official CPU runtime refuses or computes wrongly.

Each module beside this one enters the rules for a family of operators. A rule with a way round is
written as a decorator on the rewrite that takes it:

    @rule("Elu", "cannot read this primitive")
    def elu(editor, node): ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from opulate.converter.device.context import Context
from opulate.converter.passes.editor import Rule
from opulate.graph import Model, Node

SEEN_ON = "2.0.0"
ANY = "*"

Severity: TypeAlias = Literal["error", "risk", "note"]
"""It fails; it fails on some data or processors; it is right on a device, but has a catch."""


@dataclass(eq=False)
class DeviceRule:
    text: str
    """Completes the sentence "MindSpore Lite 2.0.0 ..."."""
    ops: Sequence[str] = ()
    when: Callable[[Node[Any]], object] | None = None
    given: Callable[[Context, Node[Any]], object] | None = None
    """A further condition, which needs to see the node's surroundings."""
    rewrite: Rule | None = None
    seen_on: str | None = SEEN_ON
    """None for what was read from source, and not run."""
    severity: Severity = "error"
    is_said_once: bool = False
    """Whether the first node stands for all, since they have one cause and no rewrite."""

    def matches(self, context: Context, node: Node) -> bool:
        return bool(
            (ANY in self.ops or node.op in self.ops)
            and (not self.when or self.when(node))
            and (not self.given or self.given(context, node))
        )

    def __call__(self, rewrite: Rule) -> Rule:
        self.rewrite = rewrite
        return rewrite


@dataclass(eq=False)
class FileRule:
    """A fault of the file as a whole."""

    text: str
    when: Callable[[Model], object]
    mend: Callable[[Model], None] | None = None
    seen_on: str | None = SEEN_ON
    severity: Severity = "error"

    def __call__(self, mend: Callable[[Model], None]) -> Callable[[Model], None]:
        self.mend = mend
        return mend


Rules: TypeAlias = Sequence[DeviceRule | FileRule]

RULES: list[DeviceRule | FileRule] = []


def rule(
    ops: str | Sequence[str],
    text: str,
    when: Callable[[Node[Any]], object] | None = None,
    *,
    given: Callable[[Context, Node[Any]], object] | None = None,
    severity: Severity = "error",
    is_said_once: bool = False,
) -> DeviceRule:
    """Enter a rule for the operators `ops`, a sequence or names with spaces between."""
    names = ops.split() if isinstance(ops, str) else ops
    entry = DeviceRule(text, names, when, given, severity=severity, is_said_once=is_said_once)
    RULES.append(entry)
    return entry


def file_rule(
    text: str, when: Callable[[Model], object], *, severity: Severity = "error"
) -> FileRule:
    entry = FileRule(text, when, severity=severity)
    RULES.append(entry)
    return entry
