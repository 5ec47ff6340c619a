"""`ImportGraph`: the graph that an importer fills, in the source's own types, and its finish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opulate.base.limits import current_limits
from opulate.converter.importers.narrowing import Narrowing, Overflows, needs_float64
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, list_regions
from opulate.graph.edit.emit import Emitter, make_node
from opulate.graph.infer.inference import Inference
from opulate.graph.node import needed_for
from opulate.schema.dtypes import INT32


class Imported(NamedTuple):
    model: Model
    """The model, with structured control flow."""
    inference: Inference
    """The inference that wrote the model's hints, for the passes to carry on with."""


class ImportGraph(Emitter):
    """Refuses at once a node that a .ms model cannot hold, so that the importer can name it."""

    def __init__(self, *, keeps_float64: bool = False) -> None:
        super().__init__(budget=current_limits().max_operations)
        self.narrowing = Narrowing(keeps_float64)
        self.overflows = Overflows()
        self.computes_in_int64 = False
        """Whether the source's current node does, for an importer whose tensors do not show it."""

    def insert(self, node: Node, *, folds: bool = True) -> list[Tensor]:
        if not all(tensor.is_constant for tensor in node.inputs):
            for tensor in node.inputs:  # ahead of the shape rule, which has a vaguer reason
                if tensor.is_constant or not tensor.stored:
                    self.narrowing.type_for(tensor.dtype)
        return super().insert(node, folds=folds)

    def fold(self, node: Node) -> list[Tensor] | None:
        """int64 constants that are narrow already could wrap unseen, so a run checks them."""
        if self.computes_in_int64 and (site := self.inference.sites.get(node)):
            is_known = all(spec.is_constant for spec in site.inputs)
            if is_known and site.outputs and site.outputs[0].dtype == INT32:
                self.inference.annotate(node.outputs)
                if self.overflows.may_overflow(node, is_int64=True):
                    return None
        return super().fold(node)

    def add_custom(
        self, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any], outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """A Custom node, whose `outputs` are as the source declares them."""
        return self.insert(make_node(op, inputs, outputs, attrs, self.fresh_name()), folds=False)

    def finish(self, inputs: list[Tensor], outputs: list[Tensor], name: str = "") -> Imported:
        """The model, in 32 bits where those do. int64 results that may not fit are marked."""
        model = Model(inputs, outputs, self.steps, name=name)
        _prune(model.subgraphs[0])
        list_regions(model)
        Narrowing(self.narrowing.keeps_float64 or needs_float64(model)).apply(model)
        self.overflows.mark(model)
        for node in model.nodes:
            for position, tensor in enumerate(node.outputs):
                if not tensor.name and tensor not in model.outputs:
                    tensor.name = f"{node.name}:{position}"
        return Imported(model, self.inference)

    def _append(self, node: Node) -> None:
        for tensor in (*node.inputs, *node.outputs):
            self.narrowing.check(tensor)
        self.overflows.visit(node, source=self.label, is_int64=self.computes_in_int64)
        super()._append(node)


def _prune(graph: Subgraph) -> None:
    """Drop the nodes that the outputs do not need."""
    for node in graph.nodes:
        if isinstance(node, ControlNode):
            for region in node.regions:
                _prune(region)
            node.capture()
    graph.nodes = needed_for(graph.outputs, graph.nodes, _stays)


def _stays(node: Node) -> bool:
    return not node.outputs or bool(node.params.variable_inputs)
