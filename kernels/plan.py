"""`Plan`: what a run does, as plain data. It holds no address.

Extents and offsets are ints, or `Dim`s over the plan's symbols. The runtime compiles a plan from
a model's nodes, and then either links it into one native call or interprets it step by step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opulate.base.dims import Comparison, symbol
from opulate.base.sizes import Sizes
from opulate.kernels.common.buffers import Buffer, Pointer
from opulate.kernels.common.views import View, pointer_to
from opulate.kernels.windows.window import Window
from opulate.registry import Buffers, Site, Step
from opulate.registry.site import Call
from opulate.schema.dtypes import INT64, Array

Instruction: TypeAlias = "Launch | Chain | Parallel | HostCall | If | While | Operation"


class Launch:
    """One call of a compiled kernel over a window, which threads may divide among them.

    `kernel` is the key to the code. `cycles` is a rough cost, and `split_order` lists the window's
    dimensions from the best to divide to the worst.
    """

    __slots__ = ("arguments", "cycles", "kernel", "split_order", "window")

    def __init__(
        self,
        kernel: Hashable,
        arguments: Mapping[str, int | Array | Pointer],
        window: Window,
        cycles: int,
        split_order: Sequence[int] | None = None,
    ) -> None:
        hash(kernel)  # raises `Undecided` if the code would depend on an open extent
        self.kernel, self.window, self.cycles = kernel, window, cycles
        self.split_order = split_order or range(len(window))
        self.arguments: dict[str, int | Pointer] = {
            name: pointer_to(value) if hasattr(value, "strides") else value  # type: ignore[arg-type]
            for name, value in arguments.items()
        }


class Chain:
    """Instructions that one thread runs in order, so that what they hand on stays in its cache."""

    def __init__(self, body: Iterable[Launch | While]) -> None:
        self.body = list(body)


@dataclass(eq=False)
class Parallel:
    """Launches and chains that may run in any order, or at the same time."""

    body: Sequence[Launch | Chain]


@dataclass(eq=False)
class HostCall:
    """A call into Python. `bind` gets arrays in place of the views, and returns what to call."""

    bind: Callable[[Buffers], Call]
    buffers: Buffers


@dataclass(eq=False)
class If:
    condition: View
    """One bool."""
    then: Sequence[Instruction]
    otherwise: Sequence[Instruction] = ()


class Counter:
    """The number of a loop's iteration: as a symbol for offsets, and in memory for host calls."""

    def __init__(self, name: str) -> None:
        self.name, self.symbol = name, symbol(name)
        self.cell = View(Buffer("temporary", INT64.itemsize, name), (), INT64)


@dataclass(eq=False)
class While:
    """Runs `body` either `count` times, or for as long as `test` leaves `condition` true."""

    counter: Counter
    body: Sequence[Instruction]
    count: int | None = None
    test: Sequence[Instruction] = ()
    condition: View | None = None
    stacks: Sequence[View] = ()
    """Outputs with a row for each iteration, whose memory grows as the loop goes on."""
    site: Site | None = None
    """The model's loop, whose iterations count against `max_calls`. None for a kernel's own."""


@dataclass(eq=False)
class Operation:
    """The instructions that compute one node, or several that are fused."""

    sites: Sequence[Site]
    provider: str
    owner: str
    """The plugin that its kernel is from."""
    declined: Sequence[str]
    """Why the providers ahead of `provider` passed."""
    body: Sequence[Instruction]
    outputs: Sequence[View]


@dataclass(eq=False)
class Plan:
    inputs: Sequence[View]
    outputs: Sequence[View]
    body: Sequence[Instruction]
    storage: Mapping[Buffer, Sequence[int]]
    """The buffers in which the tensors lie. Each is as large as the largest of its sizes."""
    threads: int
    example: Sizes
    """The sizes at which it was planned, and for which it is tuned."""
    guards: Sequence[Comparison]
    """The conditions on other sizes under which the plan serves them too."""


@dataclass(frozen=True, eq=False)
class CompiledStep(Step):
    """A step whose `bind` is given `View`s, and returns instructions in place of a call."""

    absorbed: Sequence[Site] = ()
    """Sites that only prepare its operands, and whose inputs it reads in their place."""


def walk(body: Iterable[Instruction]) -> Iterator[Instruction]:
    """Every instruction at any depth, in the order in which they are written."""
    for instruction in body:
        yield instruction
        if isinstance(instruction, If):
            yield from walk([*instruction.then, *instruction.otherwise])
        elif isinstance(instruction, While):
            yield from walk([*instruction.test, *instruction.body])
        elif isinstance(instruction, Chain | Parallel | Operation):
            yield from walk(instruction.body)
