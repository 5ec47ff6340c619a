"""A model in memory."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.schema.files import PathLike, write_atomically
from opulate.schema.limits import Limits

WRITTEN_VERSION = "MindSpore Lite 2.0.0"
"""What new models claim. The runtime reads the channel axis of quantised weights by it."""


@dataclass(eq=False)
class Subgraph:
    """A function: nodes in the order in which they run."""

    name: str = ""
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list, repr=False)


class Model:
    """A graph of nodes and tensors, which starts at `subgraphs[0]`."""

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
        self.source = ""
        """The file that it came from, for messages."""
        self.limits = Limits()
        self._wire: dict[str, Any] = {}
        """Fields that mean nothing to opulate, kept so that saving loses nothing."""
        self._unused_tensors: list[Tensor] = []
        self._unused_nodes: list[Node] = []
        self._unkept: tuple[str, ...] = ()
        """What the file held that a save would lose."""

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

    def copy(self) -> Model:
        """A model that can be edited on its own. The weights' bytes are shared."""
        nodes = {node: copy.copy(node) for node in (*self.nodes, *self._unused_nodes)}
        tensors: dict[Tensor, Tensor] = {}

        def twins(originals: list[Tensor]) -> list[Tensor]:
            for tensor in originals:
                if tensor not in tensors:
                    tensors[tensor] = copy.copy(tensor)
                    tensors[tensor]._wire = dict(tensor._wire)
            return [tensors[tensor] for tensor in originals]

        for node, twin in nodes.items():
            twin.inputs, twin.outputs = twins(node.inputs), twins(node.outputs)
            twin._populated = node._populated
        model = copy.copy(self)
        model.outputs = twins(self.outputs)
        model.subgraphs = [
            Subgraph(g.name, twins(g.inputs), twins(g.outputs), [nodes[n] for n in g.nodes])
            for g in self.subgraphs
        ]
        model._wire = dict(self._wire)
        model._unused_tensors = twins(self._unused_tensors)
        model._unused_nodes = [nodes[node] for node in self._unused_nodes]
        return model

    def validate(self) -> None:
        """Raise a `ModelError` if the structure or a parameter is at fault."""
        from opulate.graph.validate import find_problems, raise_problems

        raise_problems(find_problems(self), self.source)

    def to_bytes(self) -> bytes:
        """The .ms file. Equal models give equal bytes."""
        from opulate.graph.encode import encode_model

        return encode_model(self)

    def save(self, path: PathLike) -> None:
        """Write the .ms file whole, or leave `path` as it was."""
        write_atomically(path, self.to_bytes())

    def __repr__(self) -> str:
        return f"Model({len(self.nodes)} nodes, {self.inputs} -> {self.outputs})"


def unique_names(tensors: Sequence[Tensor], kind: str) -> list[str]:
    """A distinct key for each tensor: its name if no earlier one has it, else one made up."""
    taken = {tensor.name for tensor in tensors}
    names: dict[str, None] = {}
    for position, tensor in enumerate(tensors):
        name = tensor.name
        if not name or name in names:
            name = f"{name or kind}_{position}"
            while name in taken or name in names:
                name += "_"
        names[name] = None
    return list(names)
