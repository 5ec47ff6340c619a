"""`Side`: either of the two models being compared, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import located, printable
from opulate.base.files import Source, read_source
from opulate.converter.checking.compare.shelf import Shelf
from opulate.converter.checking.exact import exact_tensors
from opulate.converter.sources import find_format
from opulate.converter.sources.base import Outline, OutlineNode, Port, SourceFile
from opulate.converter.sources.running import source_tensors
from opulate.graph import Model, Node, load
from opulate.graph.infer.inference import declared_spec
from opulate.graph.names import unique_names
from opulate.runtime import Session
from opulate.schema.dtypes import Array

_FARTHEST = 48
"""How many tensors one node of the other model may have absorbed."""
_LONGEST_FUSION = 3
"""A layer, its batch norm or bias, and its activation."""


class Side(ABC):
    """A model, and after `record` the values of its tensors."""

    def __init__(self, label: str, outline: Outline) -> None:
        self.label, self.steps, self.quant = label, outline.nodes, outline.quant
        self.inputs, self.outputs = outline.inputs, outline.outputs
        self.values = Shelf()

    @abstractmethod
    def record(self, feeds: Sequence[Array]) -> None:
        """Run once, keeping every tensor that has a single value."""

    def downstream(self, starts: Iterable[str], stops: Container[str]) -> list[str]:
        """`starts`, then the nearest tensors computed from them, going no further than `stops`."""
        found = dict.fromkeys(starts)
        pending = deque(found)
        while pending and len(found) < _FARTHEST:
            for key in self._successors[pending.popleft()]:
                if key not in found and key not in stops:
                    pending.append(key)
                found[key] = None
        return list(found)

    def fused_with(self, key: str) -> list[str]:
        """`key`, and the few tensors after it that a converter might fold into its node."""
        chain = [key]
        while len(chain) < _LONGEST_FUSION and len(self._successors[chain[-1]]) == 1:
            chain += self._successors[chain[-1]]
        return chain

    @cached_property
    def _successors(self) -> Mapping[str, list[str]]:
        successors: dict[str, list[str]] = defaultdict(list)
        for step in self.steps:
            for key in step.inputs:
                successors[key] += step.outputs
        return successors


class ModelSide(Side):
    """A .ms model on one of opulate's backends."""

    def __init__(self, model: Model, name: str, backend: str) -> None:
        self.session = Session(model, backend)
        super().__init__(f"{name} on {self.session.backend}", Outline())
        keys = {tensor: key for key, tensor in model.tensors_by_name().items()}
        self._steps = {
            node: OutlineNode(
                key, node.op, [keys[t] for t in node.inputs], [keys[t] for t in node.outputs]
            )
            for key, node in zip(unique_names(model.nodes, "node"), model.nodes, strict=True)
        }
        self.steps = list(self._steps.values())
        self.outputs = self.session.output_names
        specs = zip(model.inputs, self.session.inputs.values(), strict=True)
        self.inputs = {keys[tensor]: Port(spec.shape, spec.dtype) for tensor, spec in specs}
        for tensor, key in keys.items():
            if not tensor.is_constant and (quant := declared_spec(tensor).quant):
                self.quant[key] = quant
        self.exact = {keys[tensor] for tensor in exact_tensors(model)}
        self.runs: Counter[str] = Counter()
        """How many times each tensor was computed."""

    def watch(
        self, feeds: Sequence[Array], visit: Callable[[OutlineNode, str, Array], Array]
    ) -> None:
        """Run with each computed array replaced by what `visit` returns for it."""

        def on_node(node: Node, outputs: list[Any]) -> list[Any]:
            step = self._steps[node]
            return [
                visit(step, key, value) if isinstance(value, np.ndarray) else value
                for key, value in zip(step.outputs, outputs, strict=False)
            ]

        self.session.run(feeds, on_node=on_node)

    def record(self, feeds: Sequence[Array]) -> None:
        def keep(step: OutlineNode, key: str, value: Array) -> Array:
            self.runs[key] += 1
            if self.runs[key] == 1:
                self.values[key] = value
            elif key in self.values:
                del self.values[key]
            return value

        self.watch(feeds, keep)
        self.values.update(zip(self.inputs, feeds, strict=True))
        # Watching turns fusion off, so the outputs come from a run as users make it.
        self.values.update(self.session.run(feeds))


class SourceSide(Side):
    """A model of a source format, on its own runtime."""

    def __init__(self, source: SourceFile, name: str) -> None:
        with located(printable(name)):
            super().__init__(f"{name} on {source.kind.runtime}", source.kind.outline(source.data))
        self._source = source

    def record(self, feeds: Sequence[Array]) -> None:
        self.values.update(zip(self.inputs, feeds, strict=True))
        self.values.update(source_tensors(self._source, feeds))


def open_side(source: Model | Source | SourceFile, role: str, backend: str) -> Side:
    """`role` names a model that comes from no file."""
    if isinstance(source, Model):
        return ModelSide(source, Path(source.source).name or source.name or role, backend)
    if isinstance(source, SourceFile):
        return SourceSide(source, source.path.name if source.path else role)
    data, path = read_source(source)
    name = path.name if path else role
    if kind := find_format(data):
        return SourceSide(SourceFile(kind, data, path), name)
    return ModelSide(load(source), name, backend)
