"""Bounds on what an untrusted model may ask of this machine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opulate.base.dims import Dim
from opulate.base.errors import LimitError

GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Past any of these opulate raises `LimitError`, before it allocates."""

    max_rank: int = 16
    """Axes of one tensor."""
    max_tensor_bytes: int = 3 * GIB
    """One computed tensor, or one temporary of a kernel."""
    max_memory_bytes: int = 12 * GIB
    """The buffers and live values of one run; likewise the folded constants."""
    max_decompressed_bytes: int = 4 * GIB
    """All compressed weights of a model, once decoded; likewise the constants of a source."""
    max_aliasing: int = 8
    """How many times over the tables of a file may refer to its bytes."""
    max_calls: int = 1_000_000
    """Subgraph calls in one run. A loop makes two an iteration."""
    max_call_depth: int = 1_000
    """Calls that are waiting for another to return."""
    max_operations: int = 500_000
    """Nodes and other steps that a source model expands to while it is converted."""
    max_nesting: int = 48
    """How deep the functions and graphs of a source model may call each other."""
    max_unknown_fields: int = 0
    """Fields of a file that opulate does not understand, and may ignore when it computes."""
    max_plans: int = 16
    """Sets of input shapes whose plans a session keeps. The oldest is dropped, with no error."""

    def check(self, limit: str, amount: int, what: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(
                f"{what} is {amount:,}, over the limit {limit}={allowed:,}; "
                f"to raise it, {how_to_set(limit, 'N')}"
            )

    def check_tensor(self, shape: Sequence[int], itemsize: int) -> None:
        self.check("max_rank", len(shape), "the rank")
        # Zeros are left out: an empty tensor's other extents still size temporaries and loops.
        size = math.prod([n for n in shape if not isinstance(n, Dim) and n]) * itemsize
        if size > self.max_tensor_bytes:
            self.check("max_tensor_bytes", size, f"the size in bytes of shape {list(shape)}")

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Give these limits to every model that is loaded, built or converted in the block."""
        token = IN_FORCE.set(self)
        try:
            yield
        finally:
            IN_FORCE.reset(token)


def how_to_set(limit: str, value: object) -> str:
    return (
        f"give the command `--limit {limit}={value}`, or in Python load or convert the model "
        f"inside `with opulate.Limits({limit}={value}).in_force():`"
    )


IN_FORCE: ContextVar[Limits] = ContextVar("limits", default=Limits())  # noqa: B039 (frozen)


def current_limits() -> Limits:
    """The limits of the load or run in progress, for code that sizes an allocation."""
    return IN_FORCE.get()
