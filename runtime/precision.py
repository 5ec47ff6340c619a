"""Which nodes a phone runs in float16, and a model whose nodes round as those do."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from opulate.graph import Model, Node
from opulate.graph.infer.calls import infer_model
from opulate.graph.infer.inference import Inference
from opulate.kernels.float16.operators import HAVE_FLOAT16_KERNELS, InFloat16
from opulate.schema.dtypes import FLOAT32, INT64, OBJECT


def float16_nodes(model: Model, inference: Inference | None = None) -> set[Node]:
    """The nodes to which MindSpore Lite's scheduler gives float16 kernels, if that is enabled.

    In the main subgraph it chooses node by node. In any other, it takes all nodes or none.
    """
    inference = inference or infer_model(model)
    main, *others = model.subgraphs
    chosen = {node for node in main.nodes if _has_float16_kernel(node, inference)}
    for graph in others:
        if all(_has_float16_kernel(n, inference) and not _has_int_weight(n) for n in graph.nodes):
            chosen.update(graph.nodes)
    return chosen


def _has_float16_kernel(node: Node, inference: Inference) -> bool:
    """The first input that is no int64 decides, so a choice by a bool mask stays in float32."""
    types = (inference.spec(tensor).dtype for tensor in node.inputs)
    first = next((dtype for dtype in types if dtype != INT64), INT64)
    first = FLOAT32 if first == OBJECT else first  # a closure or a list is no obstacle
    is_float = first == FLOAT32 or (_has_int_weight(node) and first.kind in "iu")
    return is_float and node.op in HAVE_FLOAT16_KERNELS


def _has_int_weight(node: Node) -> bool:
    return node.quant_type == "QUANT_WEIGHT"


class _Float16Node(Node[InFloat16]):
    """A node as users see it, on the same tensors, whose kernel rounds."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.primitive, node.inputs, node.outputs, name=node.name)
        self.quant_type, self._inner = node.quant_type, node.params

    @cached_property
    def params(self) -> InFloat16:
        return InFloat16(inner=self._inner)


def rounding(model: Model, nodes: Iterable[Node]) -> tuple[Model, dict[Node, Node]]:
    """`model` with twins of `nodes` that round, and the node that each twin stands for."""
    twins: dict[Node, Node] = {
        node: _Float16Node(node)
        for node in nodes
        # These only pass values on or draw them, and their readers do the rounding.
        if node.params.is_foldable
    }
    result = copy.copy(model)
    result.subgraphs = [
        replace(graph, nodes=[twins.get(node, node) for node in graph.nodes])
        for graph in model.subgraphs
    ]
    return result, {twin: node for node, twin in twins.items()}
