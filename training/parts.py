"""Finding a training graph's loss and predictions, and cutting out what predicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opulate.base.errors import ModelError
from opulate.graph import Model, Node, Tensor
from opulate.graph.node import following, needed_for
from opulate.graph.variables import has_training_mode, is_loss, variables, writers


def find_loss(model: Model) -> Tensor:
    """The first output that is a float, by preference from a loss node and of one element."""
    tokens = {tensor for node in writers(model) for tensor in node.outputs}
    losses = following((y for n in model.nodes if is_loss(n) for y in n.outputs), model.nodes)
    outputs = [y for y in model.outputs if y not in tokens and y.dtype.kind == "f"]
    return min(outputs or model.outputs, key=lambda y: (y not in losses, y.size != 1))


def find_predictions(model: Model, loss: Tensor) -> list[Tensor]:
    """What the network hands to the loss. If no node marks that, the last input is the label."""
    nodes = needed_for([loss], model.nodes, lambda _: False)
    starts = [y for node in nodes if is_loss(node) for y in node.outputs] or model.inputs[-1:]
    inside = following(starts, nodes)
    learned = following(variables(model), nodes) & following(model.inputs, nodes) - inside
    handed = (x for node in nodes if not inside.isdisjoint(node.outputs) for x in node.inputs)
    if predictions := [x for x in dict.fromkeys(handed) if x in learned]:
        return predictions
    raise ModelError("nothing tells where the network ends and the loss begins; name the `outputs`")


def forward_part(model: Model, outputs: Sequence[Tensor]) -> Model:
    """`model`, changed in place to compute only `outputs`, and to write to no variable."""
    unwritten = {
        y: node.inputs[node.params.variable_inputs[0]]
        for node in writers(model)
        for y in node.outputs
    }
    for node in model.nodes:
        node.inputs = [unwritten.get(x, x) for x in node.inputs]
    keys = {tensor: key for key, tensor in reversed(model.tensors_by_name().items())}
    for tensor in outputs:
        tensor.name = keys[tensor]
    keep_only(model, outputs, lambda _: False)
    read = {*outputs, *(x for node in model.nodes for x in node.inputs)}
    model.inputs = [x for x in model.inputs if x in read]
    for node in filter(has_training_mode, model.nodes):
        while node.outputs[-1] not in read:  # masks and statistics, for the gradients
            node.outputs.pop()
    return model


def keep_only(model: Model, outputs: Sequence[Tensor], stays: Callable[[Node], bool]) -> None:
    (graph,) = model.subgraphs
    model.outputs, graph.outputs = list(outputs), list(outputs)
    graph.nodes = needed_for(outputs, graph.nodes, stays)
    model._unused_nodes, model._unused_tensors = [], []
