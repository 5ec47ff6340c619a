"""`Scheduling`: how a phone divides a model between float16 and float32.

Each node gets a float16 kernel if there is one. Neighbours of one precision then form a partition,
which runs once its inputs have arrived and been cast.
"""

from __future__ import annotations

from opulate.graph import Model, Node
from opulate.graph.infer.inference import Inference
from opulate.runtime.precision import float16_nodes


class Scheduling:
    def __init__(self, model: Model, inference: Inference) -> None:
        self._float16 = float16_nodes(model, inference)
        self._partitions: dict[Node, list[Node]] = {}
        partition: list[Node] = []
        for node in model.subgraphs[0].nodes:
            if not partition or not self._joins(node, partition[0]):
                partition = []
            partition.append(node)
            self._partitions[node] = partition
        for graph in model.subgraphs[1:]:
            self._partitions.update(dict.fromkeys(graph.nodes, graph.nodes))

    def has_float16_kernel(self, node: Node) -> bool:
        return node in self._float16

    def is_among_float16(self, node: Node) -> bool:
        """Whether the node's partition is in float16, as that of a node on bytes can be."""
        return self._partitions[node][0] in self._float16

    def partition(self, node: Node) -> list[Node]:
        return self._partitions[node]

    def _joins(self, node: Node, first: Node) -> bool:
        """A node on 8-bit integers joins whichever partition comes before it."""
        is_on_bytes = bool(node.inputs) and node.inputs[0].dtype.name in ("int8", "uint8")
        is_half = node in self._float16
        return is_half == (first in self._float16) or (is_on_bytes and not is_half)
