"""`Stopwatch`: the time that each step of a run takes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opulate.graph import Node
from opulate.kernels.plan import Operation
from opulate.registry import Invoke, Site
from opulate.registry.dispatch import Evaluator
from opulate.registry.site import Call
from opulate.runtime.arena import Arena
from opulate.runtime.partition import Partition
from opulate.runtime.watch import Watcher


@dataclass
class StepProfile:
    """One node, or several that are fused, over the runs of a profile."""

    nodes: tuple[Node, ...]
    provider: str
    declined: tuple[str, ...]
    """Why the providers ahead of `provider` passed."""
    flops: int
    """The floating-point operations of one call."""
    spans: list[tuple[float, float]] = field(default_factory=list, repr=False)
    """When each call started and ended, by `time.perf_counter`. A loop makes several a run."""

    @property
    def seconds(self) -> float:
        """The median time of a call."""
        return float(np.median([end - start for start, end in self.spans]))


@dataclass
class Stopwatch(Watcher):
    originals: Mapping[Node, Node]
    steps: dict[Node, StepProfile] = field(default_factory=dict)

    def step(self, partition: Partition, operation: Operation, call: Call, arena: Arena) -> None:
        start = time.perf_counter()
        call()
        span = start, time.perf_counter()
        nodes = [partition.nodes[site] for site in operation.sites]
        if not nodes:  # a sample's copy
            return
        if nodes[0] not in self.steps:
            flops = sum(map(_flops, operation.sites))
            self._add(nodes, operation.provider, tuple(operation.declined), flops)
        self.steps[nodes[0]].spans.append(span)

    def barrier(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
        start = time.perf_counter()
        result = evaluator(inputs)
        span = start, time.perf_counter()
        if node not in self.steps:
            self._add([node], evaluator.provider, ("its shapes are known only as it runs",), 0)
        self.steps[node].spans.append(span)
        return result

    def _add(self, nodes: list[Node], provider: str, declined: tuple[str, ...], flops: int) -> None:
        originals = tuple(self.originals[node] for node in nodes)
        self.steps[nodes[0]] = StepProfile(originals, provider, declined, flops)


def _flops(site: Site) -> int:
    return int(site.params.flops(site))


def by_own_nodes(steps: Iterable[StepProfile]) -> list[StepProfile]:
    """Join the steps that share a node, as those of its lowering do."""
    by_node: dict[Node, StepProfile] = {}
    for step in steps:
        step.nodes = tuple(dict.fromkeys(step.nodes))
        earlier = {id(by_node[n]): by_node[n] for n in step.nodes if n in by_node}.values()
        whole, *parts = *earlier, step
        for part in parts:
            whole.nodes = tuple(dict.fromkeys(whole.nodes + part.nodes))
            whole.provider = max(whole, part, key=lambda other: other.seconds).provider
            whole.declined = tuple(dict.fromkeys(whole.declined + part.declined))
            whole.flops += part.flops
            pairs = zip(whole.spans, part.spans, strict=False)
            whole.spans = [(start, end + stop - begin) for (start, end), (begin, stop) in pairs]
        by_node.update(dict.fromkeys(whole.nodes, whole))
    return list({id(step): step for step in by_node.values()}.values())
