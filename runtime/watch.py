"""`Watcher`, which sees a run step by step, and `Inspector`, which shows each node's results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import InputError, KernelError
from opulate.graph import Node
from opulate.kernels.plan import Operation
from opulate.registry import Invoke
from opulate.registry.dispatch import Evaluator
from opulate.registry.site import Call
from opulate.registry.specs import DYNAMIC_INT8
from opulate.runtime.arena import Arena
from opulate.runtime.partition import Partition

NodeCallback: TypeAlias = Callable[[Node, list[Any]], Sequence[Any] | None]
"""Given a node and copies of its outputs. Arrays that it returns take their place."""


def presented(value: Any) -> Any:
    """A value as callers see it: dynamically quantised int8 without its scales."""
    return value["q"].copy() if getattr(value, "dtype", None) == DYNAMIC_INT8 else value


class Watcher(ABC):
    """Stands between the executor and the kernels."""

    def begin(self, partition: Partition) -> None:  # noqa: B027 (optional)
        """Called before a partition runs."""

    @abstractmethod
    def step(self, partition: Partition, operation: Operation, call: Call, arena: Arena) -> None:
        """Make `call`, which runs `operation`."""

    @abstractmethod
    def barrier(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
        """Return what `evaluator` makes of `inputs`."""


@dataclass
class Inspector(Watcher):
    """Shows every node's outputs to a callback, and can stop at the first that is not finite."""

    originals: Mapping[Node, Node]
    """Other nodes are the session's own checks, and are not shown."""
    on_node: NodeCallback | None
    check_finite: bool

    def begin(self, partition: Partition) -> None:
        if self.on_node:
            for node, specs in partition.folded.items():
                if node in self.originals:
                    self.on_node(self.originals[node], [spec.value.copy() for spec in specs])

    def step(self, partition: Partition, operation: Operation, call: Call, arena: Arena) -> None:
        call()
        outputs = list(map(arena.array, operation.outputs))
        replacements = self._show(partition.nodes[operation.sites[0]], outputs)
        for output, replacement in zip(outputs, replacements, strict=True):
            if replacement is not output:
                np.copyto(output, replacement)

    def barrier(self, node: Node, evaluator: Evaluator, inputs: list[Any]) -> list[Any] | Invoke:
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
