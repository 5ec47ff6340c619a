"""What a gradient node needs from its forward node, but the file does not repeat."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TypeVar

from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor

M = TypeVar("M", bound=Structure)

_VARIANCE, _FILE_INPUTS = 2, 5


def with_forward_epsilons(model: M) -> M:
    """`model`, with its layer norm's epsilon as a last input of each LayerNormGrad.

    The two models share all else. No device takes that input, so the result is not for saving.
    """
    gradients = [
        n for n in model.nodes if n.op == "LayerNormGrad" and len(n.inputs) == _FILE_INPUTS
    ]
    if not gradients:
        return model
    epsilons: dict[Tensor, float] = {}
    for node in model.nodes:
        if node.op == "LayerNormFusion":
            epsilons |= dict.fromkeys(node.outputs[1:], node.primitive.attrs["epsilon"])
        elif node.inputs and node.inputs[0] in epsilons and _passes_on(node):
            epsilons |= dict.fromkeys(node.outputs, epsilons[node.inputs[0]])
    twins: dict[Node, Node] = {}
    for node in gradients:
        if (epsilon := epsilons.get(node.inputs[_VARIANCE])) is not None:
            twins[node] = copy.copy(node)
            twins[node].inputs = [*node.inputs, Tensor.constant(epsilon)]
    result = copy.copy(model)
    result.subgraphs = [
        replace(graph, nodes=[twins.get(node, node) for node in graph.nodes])
        for graph in model.subgraphs
    ]
    return result


def _passes_on(node: Node) -> bool:
    return node.op in ("Cast", "Depend") or node.params.only_moves or node.params.only_reshapes
