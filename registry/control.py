"""The values through which a kernel calls a subgraph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Closure:
    """A subgraph with values for its first inputs."""

    subgraph: int
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Invoke:
    """Returned by a kernel to have `closure` run, whose outputs become the node's.

    Control does not come back from a tail call, so loops need no stack.
    """

    closure: Closure
    is_tail_call: bool
