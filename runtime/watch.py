"""`Inspector` and `Stopwatch`: each node's results, or each step's time, during a run."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import InputError, KernelError
from opulate.graph import Node
from opulate.registry import Invoke, Site
from opulate.registry.dispatch import Evaluator
from opulate.registry.site import Call
from opulate.registry.specs import DYNAMIC_INT8
from opulate.runtime.select import Choice
from opulate.runtime.stage import Stage
from opulate.schema.dtypes import Array

NodeCallback: TypeAlias = Callable[[Node, list[Any]], Sequence[Any] | None]
"""Given a node and copies of its outputs. Arrays that it returns take their place."""


def presented(value: Any) -> Any:
    """A value as callers see it: dynamically quantised int8 without its scales."""
    return value["q"].copy() if getattr(value, "dtype", None) == DYNAMIC_INT8 else value


class Watcher(ABC):
    """Stands between the executor and the kernels."""

    def begin(self, stage: Stage) -> None:  # noqa: B027 (optional)
        """Called before a stage runs."""

    @abstractmethod
    def step(self, stage: Stage, choice: Choice, call: Call, outputs: Sequence[Array]) -> None:
        """Make `call`, which fills `outputs`."""

    @abstractmethod
    def unplanned(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
        """Return what `evaluator` makes of `inputs`."""


@dataclass
class Inspector(Watcher):
    """Shows every node's outputs to a callback, and can stop at the first that is not finite."""

    originals: Mapping[Node, Node]
    """Other nodes are the session's own checks, and are not shown."""
    on_node: NodeCallback | None
    check_finite: bool

    def begin(self, stage: Stage) -> None:
        if self.on_node:
            for node, values in stage.outline.folded.items():
                if node in self.originals:
                    self.on_node(self.originals[node], [value.copy() for value in values])

    def step(self, stage: Stage, choice: Choice, call: Call, outputs: Sequence[Array]) -> None:
        call()
        replacements = self._show(stage.node_of(choice.site), outputs)
        for output, replacement in zip(outputs, replacements, strict=True):
            if replacement is not output:
                np.copyto(output, replacement)

    def unplanned(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
        result = evaluator(inputs)
        return result if isinstance(result, Invoke) else self._show(node, result)

    def _show(self, node: Node, outputs: Sequence[Any]) -> list[Any]:
        if node not in self.originals:
            return list(outputs)
        copies = [presented(v.copy()) if isinstance(v, np.ndarray) else v for v in outputs]
        returned = self.on_node(self.originals[node], copies) if self.on_node else None
        if self.check_finite:
            for tensor, value in zip(node.outputs, outputs, strict=True):
                if fault := first_not_finite(value):
                    raise KernelError(f"its output {tensor} has {fault}", at=node)
        if not isinstance(returned, list | tuple):
            return list(outputs)
        if [np.shape(value) for value in returned] != [np.shape(value) for value in outputs]:
            raise InputError("on_node must return None, or arrays of the outputs' shapes", at=node)
        return [
            np.asarray(new, old.dtype)
            if getattr(old, "dtype", DYNAMIC_INT8) != DYNAMIC_INT8
            else old
            for new, old in zip(returned, outputs, strict=True)
        ]


def first_not_finite(value: Any) -> str | None:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
        return None
    places = np.argwhere(~np.isfinite(value))
    if not len(places):
        return None
    first = value[tuple(places[0])]
    name = "NaN" if np.isnan(first) else "infinity"
    return f"{name} at {places[0].tolist()} ({len(places)} of {value.size} values are not finite)"


@dataclass
class StepProfile:
    """One node, or several that are fused, over the runs of a profile."""

    nodes: tuple[Node, ...]
    provider: str
    declined: tuple[str, ...]
    """Why the providers ahead of `provider` passed."""
    flops: int
    """Of one call."""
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

    def step(self, stage: Stage, choice: Choice, call: Call, outputs: Sequence[Array]) -> None:
        start = time.perf_counter()
        call()
        span = start, time.perf_counter()
        nodes = [stage.node_of(site) for site in choice.sites]
        if nodes[0] not in self.steps:
            self._add(nodes, choice.provider.name, choice.declined, sum(map(_flops, choice.sites)))
        self.steps[nodes[0]].spans.append(span)

    def unplanned(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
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
