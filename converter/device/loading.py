"""What the official runtime knows of each tensor: its shape at load, and its layout label.

It ignores what the file states of computed tensors, and infers up to three times: when it loads,
when the inputs are resized, and as each node runs whose shape was not known at load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from opulate.base.dims import is_static
from opulate.converter.passes.operands import integers, is_a
from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.inference import Inference
from opulate.kernels.operators.binary import BinaryParameter, EltwiseParameter
from opulate.schema.dtypes import UNRANKED

_Moment: TypeAlias = Literal["load", "resize", "run"]

_RELABELLING: dict[tuple[int, ...], dict[str, str]] = {
    (0, 2, 3, 1): {"NCHW": "NHWC"},
    (0, 3, 1, 2): {"NHWC": "NCHW"},
    (0, 2, 1): {"NCHW": "NHWC", "NHWC": "NCHW"},
}
_NHWC_RESULTS = ("Conv2DFusion", "Conv2dTransposeFusion")


class Loading:
    def __init__(self, model: Model, inference: Inference) -> None:
        self._model = model
        self._nodes = [node for node in model.nodes if node not in inference.faults]
        self._called = {node for graph in model.subgraphs[1:] for node in graph.nodes}
        self._late = self._unknown_at_load()
        self._labels: dict[_Moment, dict[Tensor, set[str]]] = {}
        for moment in ("load", "resize", "run") if self._late else ("load",):
            self._labels[moment] = {t: set() for g in model.subgraphs[1:] for t in g.inputs}
            while self._pass_labels_on(moment):
                pass

    def knows_shape(self, tensor: Tensor) -> bool:
        """Whether a kernel that is prepared at load finds the shape of `tensor` there."""
        return tensor not in self._late

    @property
    def knows_every_shape(self) -> bool:
        return not self._late

    def knows_rank(self, tensor: Tensor) -> bool:
        return self.knows_shape(tensor) or tensor in self._model.inputs

    def follows_a_call(self, node: Node) -> bool:
        return node in self._called

    def is_in_a_loop(self, node: Node) -> bool:
        if not self.follows_a_call(node):
            return False
        graphs = self._model.subgraphs
        home = next(index for index, graph in enumerate(graphs) if node in graph.nodes)
        reached, pending = set[int](), [home]
        while pending:
            called = {i for n in graphs[pending.pop()].nodes for i in n.params.called_subgraphs()}
            pending += called - reached
            reached |= called
        return home in reached

    def labels(self, tensor: Tensor) -> set[str]:
        """The layouts that `tensor` is taken to have at one moment or another.

        A result inherits the label of an input, and the usual transposes switch it.
        """
        return set().union(*(self._at(moment, tensor) for moment in self._labels))

    def _unknown_at_load(self) -> set[Tensor]:
        """Inference stops at an open extent, at an operand that needs computing, and at a call."""
        model = self._model
        late = {tensor for tensor in model.inputs if not is_static(tensor.shape)}
        for graph in model.subgraphs[1:]:
            late.update(graph.inputs, *(node.outputs for node in graph.nodes))
        for node in model.subgraphs[0].nodes:
            is_open = not all(is_static(y.shape) for y in node.outputs)
            if is_open or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
        return late

    def _at(self, moment: _Moment, tensor: Tensor) -> set[str]:
        return self._labels[moment].get(tensor, {"NCHW" if tensor.format == "NCHW" else "NHWC"})

    def _pass_labels_on(self, moment: _Moment) -> bool:
        """Go through the nodes once. Return whether a subgraph's input has gained a label."""
        labels, has_grown = self._labels[moment], False
        for node in self._nodes:
            for index in node.params.called_subgraphs():
                inputs = self._model.subgraphs[index].inputs
                for parameter, argument in zip(inputs, node.inputs, strict=False):
                    had, given = self._at(moment, parameter), self._at(moment, argument)
                    labels[parameter], has_grown = had | given, has_grown or not given <= had
            is_late = not self._late.isdisjoint(node.outputs)
            sources = _label_sources(node, self._choice(moment if is_late else "load"))
            found = set().union(*(self._at(moment, x) for x in sources)) if sources else {"NHWC"}
            if node.op == "Transpose":
                switched = _RELABELLING.get(tuple(integers(node, 1) or ()), {})
                found = {switched.get(label, label) for label in found}
            labels.update(dict.fromkeys(node.outputs, found))
        return has_grown

    def _choice(self, moment: _Moment) -> Callable[[Tensor, Tensor], Sequence[Tensor]]:
        """Arithmetic follows its second operand if the first has data, or the lower rank."""

        def rank(x: Tensor) -> int:
            return 1 if moment == "load" and not self.knows_rank(x) else len(x.shape)

        def choose(a: Tensor, b: Tensor) -> Sequence[Tensor]:
            if moment == "run" or a.is_constant:
                return [b]
            if moment == "resize" and UNRANKED in (a.shape, b.shape):
                return [a, b]
            return [b if rank(a) < rank(b) else a]

        return choose


def _label_sources(
    node: Node, choose: Callable[[Tensor, Tensor], Sequence[Tensor]]
) -> Sequence[Tensor]:
    if node.op in _NHWC_RESULTS:
        return []
    if node.op == "MatMulFusion":
        return node.inputs[: 1 if node.inputs[1].is_constant else 2]
    if node.op in ("Where", "Select", "ScatterNd") and len(node.inputs) > 1:
        return node.inputs[1:2]
    if node.op == "OneHot":
        return node.inputs[2:3]
    is_binary = is_a(node, BinaryParameter) or is_a(node, EltwiseParameter)
    if is_binary and node.op != "BiasAdd" and len(node.inputs) == 2:
        return choose(*node.inputs)
    return node.inputs[:1]
