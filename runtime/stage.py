"""`Stage`: what runs between two points at which Python has to look at a result.

A stage is planned as far as shapes can be foreseen, and ends at a node that has to run before
more can be said: one whose shapes depend on values, or that handles something other than numbers.
Most models are one stage.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from opulate.base.sizes import Example, Sizes
from opulate.graph import Node, Tensor
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import Evaluator
from opulate.runtime.late import at_sizes, site_at_sizes
from opulate.runtime.program import Program
from opulate.runtime.schedule import Scheduler
from opulate.runtime.trace import Trace, is_foreseen


class Outline:
    """A stage for every size at which the guards of its `example` hold."""

    def __init__(
        self,
        trace: Trace,
        given: Mapping[Tensor, TensorSpec],
        scheduler: Scheduler,
        example: Example,
        *,
        fuse: bool,
        shapes_repeat: bool,
    ) -> None:
        place = trace.place
        self.flow, self.end, self.calls = place.flow, trace.end, place.calls
        self.entry_call = place.calls[0] if place.calls and trace.starts_in_entry else None
        self.nodes, self.folded, self.unplanned = dict(trace.sites), trace.folded, trace.unplanned
        self.left_behind = list(place.left_behind)
        self.live = {
            t: s for t, s in place.specs.items() if self.flow.last_use.get(t, -1) >= self.end
        }
        """What the next stage inherits."""
        needed = place.left_behind | trace.needed
        self.foreseen = {t: s for t, s in needed.items() if is_foreseen(s)}
        sources = {spec: tensor for tensor, spec in given.items()}
        self.passed_on = [
            (tensor, sources[spec]) for tensor, spec in needed.items() if spec in sources
        ]
        """Each tensor that is one of those `given`, if need be as the argument of a call."""

        read = {s for site in self.nodes for s in site.inputs if not s.is_constant}
        written = {spec for site in self.nodes for spec in site.outputs}
        self.inputs = [tensor for tensor, spec in given.items() if spec in read]
        results = list(dict.fromkeys(spec for spec in needed.values() if spec in written))
        self.outputs = [(t, results.index(spec)) for t, spec in needed.items() if spec in written]
        """Each with its place among the program's results."""
        self.program: Program | None = None
        if self.nodes:
            self.program = scheduler.program(
                list(self.nodes),
                [given[tensor] for tensor in self.inputs],
                results,
                example,
                fuse=fuse,
                shapes_repeat=shapes_repeat,
            )

    def at(self, sizes: Sizes, scheduler: Scheduler) -> Stage:
        stage = Stage(self, sizes)
        for tensor, spec in self.foreseen.items():
            spec = at_sizes(spec, sizes)
            stage.constants[tensor] = spec.value
            if tensor in self.live and scheduler.constants.holds(spec.value):
                stage.carried[tensor] = id(spec.value)
            elif tensor in self.live and spec.is_short:
                stage.carried[tensor] = tuple(spec.value.ravel().tolist())
        providers = [provider.name for provider in scheduler.providers]
        stage.unplanned = [
            (n, Evaluator(site_at_sizes(s, sizes), providers)) for n, s in self.unplanned
        ]
        return stage


@dataclass(eq=False)
class Stage:
    """An outline at one set of sizes."""

    outline: Outline
    sizes: Sizes
    constants: dict[Tensor, Any] = field(default_factory=dict)
    """The constants that are still needed after the program."""
    carried: dict[Tensor, Hashable] = field(default_factory=dict)
    """Those that the next stage is planned for: a piece of a shape, or a weight by its id."""
    unplanned: Sequence[tuple[Node, Evaluator]] = ()
    """Run after the program. All but the last give objects, which have no shape to wait for."""

    @cached_property
    def buffer_bytes(self) -> int:
        program = self.outline.program
        return program.memory.size_at(self.sizes) if program else 0

    @property
    def last_node(self) -> Node | None:
        """None if the subgraph ends with the program."""
        return self.unplanned[-1][0] if self.unplanned else None

    def node_of(self, site: Site) -> Node:
        return self.outline.nodes[site]
