"""`Reruns`: which tensors depend on the inputs' values, and which are inferred anew on each run."""

from __future__ import annotations

from collections.abc import Iterator

from opulate.converter.passes.operands import reads_only_shapes
from opulate.graph import Model, Node, Tensor


class Reruns:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.has_control_flow = any(node.op == "Call" for node in model.nodes)
        self._data, self._fresh = set(model.inputs), set[Tensor]()
        known = 0
        while known < len(self._data):  # a loop hands values back to earlier nodes
            known = len(self._data)
            for node in model.nodes:
                self._data.update(self._data_results(node))
        for node in () if self.has_control_flow else model.nodes:
            if node.op == "TensorListGetItem" or self.is_inferred_anew(node):
                self._fresh.update(node.outputs)

    def depends_on_data(self, tensor: Tensor) -> bool:
        """Whether two runs on inputs of the same shapes can give `tensor` different values."""
        return tensor in self._data

    def is_inferred_anew(self, node: Node) -> bool:
        """Reading a list always infers its shapes, and so does all that follows from that."""
        return not self._fresh.isdisjoint(node.inputs)

    def _data_results(self, node: Node) -> Iterator[Tensor]:
        for index in node.params.called_subgraphs():
            pairs = zip(self._model.subgraphs[index].inputs, node.inputs, strict=False)
            yield from (parameter for parameter, argument in pairs if argument in self._data)
        reads_data = not reads_only_shapes(node) and not self._data.isdisjoint(node.inputs)
        if reads_data or node.op.startswith(("Random", "Uniform")):
            yield from node.outputs
