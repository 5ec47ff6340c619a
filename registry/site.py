"""`Site` and `Step`: what a provider is shown of one node, and what it may answer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opulate.base.dims import is_static, maximum
from opulate.base.origins import made_by
from opulate.registry.specs import TensorSpec
from opulate.schema.dtypes import Array

T = TypeVar("T")

Call: TypeAlias = Callable[[], object]
"""A step bound to its buffers, ready to run."""


class Decline(Exception):
    """Raised by a prepare step to leave a node to the next provider. The text says why."""


class Border(NamedTuple):
    """Elements around each side of a plane."""

    top: int = 0
    right: int = 0
    bottom: int = 0
    left: int = 0

    def union(self, other: Border) -> Border:
        return Border(*map(maximum, self, other))


class Same:
    """An array as a key, which equals only a key for that very array."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Packings(dict[tuple[Same, Hashable], Any]):
    """Packed weights, by their constant and a key."""


@dataclass(eq=False)
class PlanContext:
    """What the sites of one plan share while it is compiled."""

    threads: int = 1
    shapes_repeat: bool = True
    """False where shapes may differ on every run, so that costly preparation would not pay."""
    readers: Mapping[TensorSpec, Sequence[Site]] = field(default_factory=dict)
    cache: Packings = field(default_factory=Packings)
    writers: Mapping[TensorSpec, Site] = field(default_factory=dict)
    """The site that computes each tensor, unless it is part of a fused step or a plugin's."""


@dataclass(eq=False)
class Site:
    """One node, with the exact shapes and types at which it is about to run.

    Two sites that use the same tensor hold the same `TensorSpec` object.
    """

    name: str
    op: str
    params: Any
    """The node's `OpParameter`."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    """While the shape rule runs: what the file declares, of which only the count is binding."""
    is_quantized: bool = False
    """Whether the node maps quantised integers to quantised integers."""
    position: int = 0
    """The site's place in the order of execution."""
    context: PlanContext = field(default_factory=PlanContext, repr=False)

    _error_field = "node"

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"

    @property
    def is_open(self) -> bool:
        """Whether it has `Dim`s. Only the compiler is shown such a site."""
        specs = *self.inputs, *self.outputs
        return not all(is_static(spec.shape) and spec.elements is None for spec in specs)

    def readers(self, tensor: TensorSpec) -> Sequence[Site] | None:
        """The sites that read `tensor`, or None if it must be stored and cannot be fused away."""
        return self.context.readers.get(tensor)

    def sole_writer(self, tensor: TensorSpec) -> Site | None:
        """The site that computes `tensor`, if it does so for this one alone."""
        return self.context.writers.get(tensor) if self.readers(tensor) == [self] else None

    def packed(self, constant: Array, key: Hashable, pack: Callable[[], T]) -> T:
        """`pack()`, computed once for `constant` and `key`, however many plans ask."""
        return made_by(partial(_once, self.context.cache, (Same(constant), key), pack))


def _once(cache: Packings, key: tuple[Same, Hashable], pack: Callable[[], T]) -> T:
    if key not in cache:
        cache[key] = pack()
    result: T = cache[key]
    return result


class Buffers(NamedTuple):
    """The memory that the plan gives a step. It stays in place from run to run."""

    inputs: Sequence[Array]
    """With the border that the step asked for, if any."""
    outputs: Sequence[Array]
    scratch: Array
    """Bytes that other steps overwrite between runs."""


@dataclass(frozen=True, eq=False)
class Step:
    """A prepared kernel that works in the plan's own buffers.

    Buffers are contiguous, except that a 4-D one may be the inside of a bordered one, with gaps
    between its rows and images.
    """

    bind: Callable[[Buffers], Call]
    inputs: Sequence[TensorSpec] | None = None
    """What it reads when it runs, if not the site's inputs: packed constants are left out."""
    fused: Sequence[Site] = ()
    """Later sites whose work it does too, in order. Its outputs are then the last one's."""
    borders: Mapping[int, Border] = field(default_factory=dict)
    """Room around the H and W of inputs, by position. The step fills it before it reads it."""
    scratch_bytes: int = 0
    only_reshapes: bool = False
    """Whether the step can be skipped if its output shares the memory of its first input."""
