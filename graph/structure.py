"""`Structure` and `Subgraph`: the nodes and tensors of a model, and how to find them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import Self

from opulate.base.errors import InputError
from opulate.base.limits import current_limits
from opulate.graph.names import look_up, unique_names
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.registry.primitive import SCHEMA_VERSION

WRITTEN_VERSION = "MindSpore Lite 2.0.0"
"""What new models claim. The runtime reads the channel axis of quantised weights by it."""


@dataclass(eq=False)
class Subgraph:
    """A function: nodes in the order in which they run."""

    name: str = ""
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list, repr=False)


class Structure:
    """A `Model` without the methods that edit, check and save it, which are built on this."""

    def __init__(
        self,
        inputs: Iterable[Tensor] = (),
        outputs: Iterable[Tensor] = (),
        nodes: Iterable[Node] = (),
        *,
        name: str = "",
    ) -> None:
        self.name = name
        self.outputs = list(outputs)
        """With control flow, these belong to the subgraph that runs last."""
        self.subgraphs = [Subgraph("subgraph_0", list(inputs), list(self.outputs), list(nodes))]
        self.version: str | None = WRITTEN_VERSION
        self.labels: list[str] = []
        """The classes' names. `save` keeps these and `metadata` in a file beside the model."""
        self.metadata: dict[str, str] = {}
        self.source = ""
        """The file that it came from, for messages."""
        self.limits = current_limits()
        self._schema_version = SCHEMA_VERSION
        """The schema of the file that it came from. Nodes have today's primitives either way."""
        self._packed_names: tuple[str, ...] = ()
        """The MatMulFusion nodes that the file had as MatmulFusionPacked."""
        self._wire: dict[str, Any] = {}
        """Fields that mean nothing to opulate, kept so that saving loses nothing."""
        self._unused_tensors: list[Tensor] = []
        self._unused_nodes: list[Node] = []
        self._unkept: tuple[str, ...] = ()
        """What the file held that a save would lose."""
        self._unknown_fields: tuple[str, ...] = ()
        """The unkept fields that the schema lacks, which may change what the model computes."""

    @property
    def inputs(self) -> list[Tensor]:
        return self.subgraphs[0].inputs

    @inputs.setter
    def inputs(self, tensors: Iterable[Tensor]) -> None:
        self.subgraphs[0].inputs = list(tensors)

    @property
    def nodes(self) -> Sequence[Node]:
        """The nodes of every subgraph, in order."""
        if len(self.subgraphs) == 1:
            return self.subgraphs[0].nodes
        return tuple(dict.fromkeys(node for graph in self.subgraphs for node in graph.nodes))

    @property
    def tensors(self) -> Sequence[Tensor]:
        """Every tensor in use, once."""
        found = [tensor for graph in self.subgraphs for tensor in graph.inputs]
        for node in self.nodes:
            found += node.inputs + node.outputs
        found += self.outputs
        found += [tensor for graph in self.subgraphs[1:] for tensor in graph.outputs]
        return tuple(dict.fromkeys(found))

    def tensors_by_name(self) -> dict[str, Tensor]:
        """Every tensor by a distinct key: its name, with a number if that is absent or repeated."""
        outputs = set(self.outputs)
        tensors = [*self.outputs, *(tensor for tensor in self.tensors if tensor not in outputs)]
        own = dict(zip(unique_names(self.outputs, "output"), self.outputs, strict=True))
        keys = unique_names(tensors, "tensor")
        for key, tensor in zip(keys[len(own) :], tensors[len(own) :], strict=True):
            while key in own:
                key += "_"
            own[key] = tensor
        return own

    def tensor(self, name: str | Tensor) -> Tensor:
        """The tensor of that name, as `opulate inspect` shows it."""
        if isinstance(name, Tensor):
            if name not in self.tensors:
                raise InputError(f"{name} is not part of this model")
            return name
        return look_up(name, self.tensors_by_name(), "tensor")

    def node(self, name: str | Node) -> Node:
        """The node of that name, as `opulate inspect` shows it."""
        nodes = self.nodes
        if isinstance(name, Node):
            if name not in nodes:
                raise InputError(f"{name} is not part of this model")
            return name
        return look_up(name, dict(zip(unique_names(nodes, "node"), nodes, strict=True)), "node")

    def copy(self) -> Self:
        """A model that can be edited on its own. The weights' bytes are shared."""
        tensors: dict[Tensor, Tensor] = {}

        def twins(originals: list[Tensor]) -> list[Tensor]:
            for tensor in originals:
                if tensor not in tensors:
                    tensors[tensor] = copy.copy(tensor)
                    tensors[tensor]._wire = dict(tensor._wire)
            return [tensors[tensor] for tensor in originals]

        nodes = {n: n.reading(twins(n.inputs)) for n in (*self.nodes, *self._unused_nodes)}
        for twin in nodes.values():
            twin.outputs = twins(twin.outputs)
        model = copy.copy(self)
        model.outputs = twins(self.outputs)
        model.subgraphs = [
            Subgraph(g.name, twins(g.inputs), twins(g.outputs), [nodes[n] for n in g.nodes])
            for g in self.subgraphs
        ]
        model.labels, model.metadata = list(self.labels), dict(self.metadata)
        model._wire = dict(self._wire)
        model._unused_tensors = twins(self._unused_tensors)
        model._unused_nodes = [nodes[node] for node in self._unused_nodes]
        return model
