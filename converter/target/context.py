"""What a form may ask about a node's surroundings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from opulate.converter.passes.operands import integers
from opulate.graph import Model, Node, Tensor

_RELABELLING: dict[tuple[str, tuple[int, ...]], str] = {
    ("NCHW", (0, 2, 3, 1)): "NHWC",
    ("NHWC", (0, 3, 1, 2)): "NCHW",
}
_NHWC_RESULTS = ("Conv2DFusion", "Conv2dTransposeFusion")


class Context:
    def __init__(self, model: Model, invalid: Collection[Node]) -> None:
        self._producers = {tensor: node for node in model.nodes for tensor in node.outputs}
        self._outputs = set(model.outputs)
        self._readers = defaultdict(list)
        self._labels: dict[Tensor, str] = {}
        for node in model.nodes:
            if node not in invalid:
                self._pass_label_on(model, node)
            for tensor in node.inputs:
                self._readers[tensor].append(node)

    def readers(self, tensor: Tensor) -> list[Node]:
        return self._readers[tensor]

    def producer(self, tensor: Tensor, *ops: str) -> Node | None:
        node = self._producers.get(tensor)
        return node if node and node.op in ops else None

    def is_computed(self, tensor: Tensor) -> bool:
        return tensor in self._producers

    def is_private(self, tensor: Tensor) -> bool:
        """Whether `tensor` is made for one node alone."""
        is_shared = len(self.readers(tensor)) > 1 or tensor in self._outputs
        return self.is_computed(tensor) and not is_shared

    def label(self, tensor: Tensor) -> str:
        """The layout that the official runtime takes `tensor` to have.

        It ignores the label stored with a computed tensor: a result inherits that of the first
        input, and the two usual transposes switch it.
        """
        return self._labels.get(tensor) or ("NCHW" if tensor.format == "NCHW" else "NHWC")

    def _pass_label_on(self, model: Model, node: Node) -> None:
        if not node.inputs:
            return
        if node.op == "PartialFusion":
            for graph in model.subgraphs[node.primitive.attrs["sub_graph_index"] :][:1]:
                for parameter, argument in zip(graph.inputs, node.inputs, strict=False):
                    if self._labels.get(parameter) != "NCHW":
                        self._labels[parameter] = self.label(argument)
        label = "NHWC" if node.op in _NHWC_RESULTS else self.label(node.inputs[0])
        if node.op == "Transpose":
            label = _RELABELLING.get((label, tuple(integers(node, 1) or ())), label)
        self._labels.update(dict.fromkeys(node.outputs, label))
