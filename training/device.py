"""What a device's training session needs of a graph, beyond what its inference runtime does."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache

import numpy as np

from opulate.graph import Model, Node, Tensor
from opulate.graph.variables import variables
from opulate.registry import Primitive

_GRADIENT_INPUT = {"ApplyMomentum": 3, "Adam": 9}


def take_biases_out(model: Model, trained: Collection[Tensor]) -> None:
    """A product or a convolution copies its bias once, and never sees it change. BiasAdd does."""

    def apart(node: Node) -> Iterator[Node]:
        yield node
        is_product = node.op.startswith(("Conv2", "MatMul", "FullConnection"))
        if not (is_product and node.inputs[2:] and node.inputs[2] in trained):
            return
        attrs, (y,) = dict(node.primitive.attrs), node.outputs
        kind = attrs.pop("activation_type", "NO_ACTIVATION")
        node.primitive = Primitive(
            node.op, attrs | ({"has_bias": False} if "has_bias" in attrs else {})
        )
        node.outputs = [Tensor(f"{node.name}/product", y.shape, y.dtype)]
        total = y if kind == "NO_ACTIVATION" else Tensor(f"{node.name}/sum", y.shape, y.dtype)
        yield Node("BiasAdd", [*node.outputs, node.inputs.pop()], [total], name=f"{node.name}/bias")
        if total is not y:
            yield Node(
                "Activation", [total], [y], {"activation_type": kind}, name=f"{node.name}/{kind}"
            )

    model.subgraphs[0].nodes = [part for node in model.nodes for part in apart(node)]


def for_the_session(model: Model) -> Model:
    _read_afresh(model)
    _wait_for_readers(model)
    return model


def _copy(x: Tensor, shape: tuple[int, ...], name: str) -> Node:
    operands = [x, Tensor.constant(np.array(shape, np.int32))]
    return Node("Reshape", operands, [Tensor(name, shape, x.dtype)], name=name)


def _read_afresh(model: Model) -> None:
    """Arithmetic broadcasts a stored operand once, as it loads, but a computed one each time."""
    trained, nodes = set(variables(model)), model.subgraphs[0].nodes

    @cache
    def fresh(x: Tensor) -> Tensor:
        nodes.insert(0, node := _copy(x, x.shape, f"{x.name}/read"))
        return node.outputs[0]

    for node in list(nodes):
        is_arithmetic = node.params.broadcast_inputs(len(node.inputs)) > 1 and node.op != "BiasAdd"
        if is_arithmetic or node.op == "ScaleFusion":
            node.inputs = [fresh(x) if x in trained and x.size > 1 else x for x in node.inputs]


def _wait_for_readers(model: Model) -> None:
    """Nodes run breadth first, and an optimiser writes in place, so it has to lie deepest."""
    nodes, depths, last_read = model.subgraphs[0].nodes, dict[Tensor, int](), dict[Tensor, int]()
    for node in nodes:
        depth = 1 + max((depths.get(x, 0) for x in node.inputs), default=0)
        depths |= dict.fromkeys(node.outputs, depth)
        if node.op not in _GRADIENT_INPUT:
            last_read |= {x: max(depth, last_read.get(x, 0)) for x in node.inputs}
    for node in [node for node in nodes if node.op in _GRADIENT_INPUT]:
        at, weight = _GRADIENT_INPUT[node.op], node.inputs[0]
        for step in range(last_read[weight] + 1 - depths[node.outputs[0]]):
            wait = _copy(node.inputs[at], weight.shape, f"{node.name}/wait{step}")
            nodes.insert(nodes.index(node), wait)
            node.inputs[at] = wait.outputs[0]
