"""`OnnxImport`: the graph being filled, and what it remembers of quantised tensors."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.importers.walker import Walker
from opulate.graph import Node, Tensor


class OnnxImport(Walker):
    def __init__(self, source_bytes: int, allow_custom: bool, *, keeps_float64: bool) -> None:
        super().__init__(source_bytes, allow_custom, keeps_float64=keeps_float64)
        self.inputs: list[Tensor] = []
        self.coded: dict[Tensor, Tensor] = {}
        """For ONNX's plain integers, the same ones in a tensor that carries their scale."""
        self.uncast: dict[Tensor, Tensor] = {}
        """The floats that integers were cast from, since a device has no 16-bit casts."""
        self.coarse: set[Tensor] = set()
        """What is computed from dequantised values."""
        self.ones: set[Tensor] = set()
        """What is known to hold only ones, though its shape is open."""
        self.looked_up: dict[Tensor, Node] = {}
        """For what a Gather takes from a constant, that node."""
        self.roundings: dict[tuple[Tensor | None, ...], Tensor] = {}
        """For the three results of a DynamicQuantizeLinear, its input."""

    def unrounded(self, q: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor | None:
        return self.roundings.get((q, scale, zero))

    def _append(self, node: Node) -> None:
        if node.op == "Gather" and node.inputs[0].is_constant:
            self.looked_up[node.outputs[0]] = node
        super()._append(node)
        if node.op == "BroadcastTo" and emit.is_all(node.inputs[0], 1):
            self.ones.update(node.outputs)
        if not self.coarse.isdisjoint(node.inputs):
            self.coarse.update(node.outputs)


def current() -> OnnxImport:
    graph = emit.graph()
    assert isinstance(graph, OnnxImport)
    return graph
