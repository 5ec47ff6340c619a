"""`Partition`: the nodes of a subgraph that are planned together, up to the next barrier.

Most models are one partition.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from opulate.base.sizes import Sizes
from opulate.graph import Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode
from opulate.registry import TensorSpec
from opulate.registry.dispatch import Evaluator
from opulate.runtime.compile import Compiler, Options
from opulate.runtime.late import at_sizes
from opulate.runtime.link import Program
from opulate.runtime.trace import Trace, is_statically_known


class Flow:
    """A subgraph, with the position at which each of its tensors is last needed."""

    def __init__(self, graph: Subgraph, wanted: Collection[Tensor], *, is_entry: bool) -> None:
        self.graph, self.asked, self.is_entry = graph, wanted, is_entry
        own = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
        self.wanted = [tensor for tensor in wanted if tensor in own]
        """The tensors of this flow among the results that a session's caller asks for."""
        self.last_use = {t: at for at, node in enumerate(graph.nodes) for t in node.inputs}
        kept = self.wanted if is_entry else [*self.wanted, *graph.outputs]
        self.last_use.update(dict.fromkeys(kept, len(graph.nodes)))


class Partition:
    """The nodes of `flow` from `start` to the next barrier, planned for all sizes within guards."""

    def __init__(
        self,
        flow: Flow,
        start: int,
        given: Mapping[Tensor, TensorSpec],
        compiler: Compiler,
        options: Options,
    ) -> None:
        trace = Trace(flow.graph.nodes[start:], dict(given), compiler.constants)
        self.nodes, self.folded, self.barrier = trace.nodes, trace.folded, trace.barrier
        self.end = start + trace.length
        self.is_last = self.end == len(flow.graph.nodes) and not self.barrier
        first_unplanned = self.end - bool(self.barrier)
        needed = {
            t: s for t, s in trace.specs.items() if flow.last_use.get(t, -1) >= first_unplanned
        }
        self.live = {t: s for t, s in needed.items() if flow.last_use[t] >= self.end}
        """The tensors that the next partition inherits."""
        self.specs = needed
        self.known = {t: spec for t, spec in needed.items() if is_statically_known(spec)}
        self.barrier_site = None
        if self.barrier and not isinstance(self.barrier, ControlNode):
            self.barrier_site = trace.inference.site(self.barrier)
            trace.read.update(self.barrier_site.inputs)
        self.read = [t for t, spec in given.items() if spec in trace.read or t in self.known]
        """The given tensors that the plan depends on. Those only passed on may have any shape."""

        sources = {spec: tensor for tensor, spec in given.items()}
        computed = {t: spec for t, spec in needed.items() if t not in self.known}
        self.renamed = [(t, sources[s]) for t, s in computed.items() if sources.get(s, t) is not t]
        """Each result of a branch or a loop that has turned out to be one of those `given`."""
        in_order = [computed[t] for t in (*flow.wanted, *computed) if t in computed]
        results = list(dict.fromkeys(spec for spec in in_order if spec not in sources))
        self.outputs = [(t, results.index(s)) for t, s in computed.items() if s not in sources]
        """Each with its place among the program's results."""
        self.inputs: list[Tensor] = []
        self.program: Program | None = None
        if trace.items:
            used = trace.used()
            self.inputs = [t for t, s in given.items() if s in used and not is_statically_known(s)]
            inputs = [given[tensor] for tensor in self.inputs]
            self.program = compiler.compile(trace.items, inputs, results, options)
        self.is_whole = (
            self.is_last
            and not start
            and self.inputs == flow.graph.inputs
            and list(map(computed.get, flow.asked)) == results != []
            and not any(spec.dtype.fields for spec in results)
        )
        """Whether the program takes just the model's inputs, and gives just what is asked for."""


class SizedPartition:
    """A partition at one set of sizes."""

    def __init__(self, partition: Partition, sizes: Sizes, compiler: Compiler) -> None:
        self.partition, self.sizes = partition, sizes
        self.constants: dict[Tensor, Any] = {}
        """The values that were known in advance, and are still needed after the program."""
        self.known: dict[Tensor, Hashable] = {}
        """The results that later plans may be made for: a shape's elements, or a weight's id."""
        for tensor, spec in partition.known.items():
            value = self.constants[tensor] = at_sizes(spec, sizes).value
            if compiler.constants.holds(value):
                self.known[tensor] = id(value)
            elif spec.is_short:
                self.known[tensor] = tuple(value.ravel().tolist())
        self.evaluator: Evaluator | None = None
        if site := partition.barrier_site:
            inputs = tuple(at_sizes(spec, sizes) for spec in site.inputs)
            providers = [provider.name for provider in compiler.providers]
            self.evaluator = Evaluator(replace(site, inputs=inputs), providers)

    @cached_property
    def buffer_bytes(self) -> int:
        program = self.partition.program
        return program.size_at(self.sizes) if program else 0
