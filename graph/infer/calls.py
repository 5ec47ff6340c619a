"""`infer_model`: inference over all of a model's subgraphs, along the calls between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from opulate.base.errors import OpulateError
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference, declared_spec
from opulate.graph.infer.join import Join, is_alike
from opulate.graph.names import unique_names
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.variables import variables
from opulate.registry import TensorSpec
from opulate.registry.dispatch import labelled
from opulate.schema.dtypes import OBJECT, UNRANKED


def infer_model(
    model: Structure,
    *,
    earlier: Inference | None = None,
    decodes_weights: bool = False,
    skip: Collection[Node] = (),
) -> Inference:
    """What holds at every size of the inputs. The nodes in `skip` are known to be at fault.

    An `earlier` inference is brought up to date, at a cost only for the nodes that have changed.
    """
    inference = earlier or Inference(Constants(model.version, decodes_weights=decodes_weights))
    if earlier:
        earlier.keep_only(model.nodes, model.tensors)
    for name, tensor in zip(unique_names(model.inputs, "input"), model.inputs, strict=True):
        with suppress(OpulateError):  # which the nodes that read it report
            inference.add_input(tensor, name)
    with suppress(OpulateError):  # likewise
        inference.specs.update({tensor: inference.spec(tensor) for tensor in variables(model)})
    with model.limits.in_force():
        _CallGraph(model.subgraphs, inference, skip).walk()
    return inference


class _CallGraph:
    """A subgraph is walked again whenever a call makes less certain what is known of its inputs."""

    def __init__(
        self, graphs: Sequence[Subgraph], inference: Inference, skip: Collection[Node]
    ) -> None:
        self.graphs, self.inference, self.skip = graphs, inference, skip
        self.pending, self.entered = {0}, {0}
        self.joins: dict[Tensor, Join] = defaultdict(Join)
        self.arguments: dict[Tensor, dict[Node | None, TensorSpec]] = defaultdict(dict)
        """What each call gives a subgraph's input. The caller of the model is None."""
        for tensor in graphs[0].inputs:
            self.arguments[tensor][None] = inference.spec(tensor)

    def walk(self) -> None:
        while self.pending:
            self.pending.remove(index := min(self.pending))
            closures: dict[Tensor, list[Node]] = {}  # the nodes that may have made each
            for node in self.graphs[index].nodes:
                if node in self.skip:
                    self.inference.skip(node)
                    continue
                self.inference.visit(node)
                given = [maker for tensor in self._used(node) for maker in closures.get(tensor, ())]
                if node.params.called_subgraphs():
                    closures.update(dict.fromkeys(node.outputs, [node]))  # noqa: RUF024
                elif given and all(self.inference.spec(t).dtype == OBJECT for t in node.outputs):
                    closures.update(dict.fromkeys(node.outputs, given))
                    given = given * (not node.outputs or node.params.has_side_effects)
                for maker in given:
                    self._enter(maker)

    def _used(self, node: Node) -> Sequence[Tensor]:
        """A branch that is never taken may make no sense for these shapes."""
        site = self.inference.sites.get(node)
        chosen = node.params.chosen_input(site) if site else None
        return node.inputs if chosen is None else [node.inputs[chosen]]

    def _enter(self, closure: Node) -> None:
        for index in closure.params.called_subgraphs():
            given = map(self.inference.passed, closure.inputs)
            changed = [self._bind(t, closure, next(given, None)) for t in self.graphs[index].inputs]
            if index not in self.entered or any(changed):
                self.entered.add(index)
                self.pending.add(index)
            if not self.inference.guessed.isdisjoint(closure.inputs):
                pairs = zip(self.graphs[index].inputs, closure.inputs, strict=False)
                self.inference.guessed.update(t for t, x in pairs if x in self.inference.guessed)

    def _bind(self, tensor: Tensor, closure: Node, argument: TensorSpec | None) -> bool:
        """Join `argument` into what is known of `tensor`. Return whether that has changed."""
        try:
            declared = declared_spec(tensor, UNRANKED)
        except OpulateError:
            return False
        self.arguments[tensor][closure] = labelled(argument or declared, declared)
        old = self.inference.specs.get(tensor)
        new = self.inference.specs[tensor] = self.joins[tensor](*self.arguments[tensor].values())
        return old is None or not is_alike(old, new)
