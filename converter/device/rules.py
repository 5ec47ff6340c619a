"""`DeviceRule`, and the table of what the official CPU runtime refuses or computes wrongly.

Each module beside this one enters the rules for a family of operators. A fault is `loud` if the
runtime refuses, crashes or hangs, and `silent` if it can give wrong numbers. A rule with a way
round is written as a decorator on the rewrite that takes it:

    @loud("Elu", "cannot read this primitive")
    def elu(editor, node): ...
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from opulate.converter.device.context import Context
from opulate.converter.passes.editor import Rule
from opulate.graph import Model, Node

DESKTOP = "2.0.0"
"""The version of MindSpore Lite's Python package, which is for x86-64."""
PHONE = "2.3.0 for ARM64"
"""The version that OpenHarmony ships, run under QEMU."""
BOTH = f"{DESKTOP}, like {PHONE},"
PHONE_FLOAT16 = f"{PHONE} with float16 enabled"
PHONE_TRAINING = f"{PHONE} in its training session"

ANY = "*"
FLOAT16_MAX = 65504.0
WITHOUT_FLOAT16 = "leave float16 off"
RELOAD = "load the model again for each run"

Severity: TypeAlias = Literal["error", "risk", "note"]
"""The form fails; it fails on some data or settings; it is right by default, but has a catch."""


@dataclass(eq=False)
class DeviceRule:
    text: str
    """Completes the sentence "MindSpore Lite 2.0.0 ..."."""
    ops: Sequence[str] = ()
    when: Callable[[Node[Any]], object] | None = None
    given: Callable[[Context, Node[Any]], object] | None = None
    """A further condition, which needs to see the node's surroundings."""
    rewrite: Rule | None = None
    seen_on: str | None = DESKTOP
    """The runtime that showed the fault. None for what was read from source, and not run."""
    severity: Severity = "error"
    is_silent: bool = False
    """Whether the runtime can give wrong numbers, and no error."""
    is_said_once: bool = False
    """Whether the first node stands for all, since they have one cause and no rewrite."""
    advice: str = ""
    """Completes "the app must ...", for a fault that stays."""
    goes_first: bool = False
    """Whether its rewrite has to see the graph before those of other rules change it."""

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
    seen_on: str | None = DESKTOP
    severity: Severity = "error"
    is_silent: bool = False
    advice: str = ""

    def __call__(self, mend: Callable[[Model], None]) -> Callable[[Model], None]:
        self.mend = mend
        return mend


Rules: TypeAlias = Sequence[DeviceRule | FileRule]

RULES: list[DeviceRule | FileRule] = []


def _enter(
    ops: str | Sequence[str],
    text: str,
    when: Callable[[Node[Any]], object] | None = None,
    *,
    given: Callable[[Context, Node[Any]], object] | None = None,
    **fields: Any,
) -> DeviceRule:
    """Enter a rule for the operators `ops`, a sequence or names with spaces between."""
    names = ops.split() if isinstance(ops, str) else ops
    entry = DeviceRule(text, names, when, given, **fields)
    RULES.append(entry)
    return entry


loud = _enter
silent = functools.partial(_enter, is_silent=True)
note = functools.partial(_enter, severity="note", is_said_once=True)


def in_float16(
    ops: str | Sequence[str],
    text: str,
    when: Callable[[Node[Any]], object] | None = None,
    *,
    given: Callable[[Context, Node[Any]], object] | None = None,
    **fields: Any,
) -> DeviceRule:
    """Enter a fault that shows only if the app enables float16, which is off by default."""
    fields = {"is_silent": True, "advice": WITHOUT_FLOAT16} | fields
    return _enter(ops, text, when, given=given, seen_on=PHONE_FLOAT16, severity="note", **fields)


def file_rule(text: str, when: Callable[[Model], object], **fields: Any) -> FileRule:
    entry = FileRule(text, when, **fields)
    RULES.append(entry)
    return entry
