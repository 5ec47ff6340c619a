"""Stopping a run in which int32 arithmetic wraps round, where it stands for the source's int64.

A session's own copy of the model repeats that arithmetic in float32, which is off by far less than
the 2³² of a wrap. A Gather then reports any gap as an index out of range, as compiled code can.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from opulate.base.errors import InputError, OpulateError
from opulate.graph.edit.emit import Operand, make_node
from opulate.graph.marks import stands_for_int64
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, DType, type_id_of

M = TypeVar("M", bound=Structure)

_GROWING = (
    *("AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "FloorDiv", "BiasAdd"),
    *("AddN", "Eltwise", "Neg", "Abs", "Square", "SquaredDifference", "PowFusion"),
    *("MatMulFusion", "ReduceFusion", "CumSum"),
    *("TensorScatterAdd", "ScatterNd", "UnsortedSegmentSum"),
)
_CHECK = " (overflow check)"


def can_grow(node: Node) -> bool:
    """Whether the result of `node` can pass the range of an integer type that holds its inputs."""
    if node.op == "Cast":
        return not np.can_cast(node.inputs[0].dtype, INT32)
    return node.op in _GROWING


def with_overflow_checks(model: M) -> tuple[M, dict[Node, Node]]:
    """`model` with its checks, and for each new node the one that it checks."""
    checks = {node: _check_of(node) for node in model.nodes if needs_check(node)}
    if not checks:
        return model, {}
    result = copy.copy(model)
    result.subgraphs = [
        replace(graph, nodes=[n for node in graph.nodes for n in (node, *checks.get(node, ()))])
        for graph in model.subgraphs
    ]
    return result, {new: node for node, nodes in checks.items() for new in nodes}


def explained(error: OpulateError) -> OpulateError:
    """`error`, or in place of that of a failed check, one that says what it has found."""
    if not (error.node and error.node.endswith(_CHECK)):
        return error
    overflow = InputError(
        f"node {error.node.removesuffix(_CHECK)!r}: with these inputs its result does not fit 32 "
        "bits. The source computes it in int64, which a .ms model narrows to int32; give smaller "
        "values, or have the source compute this in floating point"
    )
    overflow.node = error.node.removesuffix(_CHECK)
    return overflow


def needs_check(node: Node) -> bool:
    return any(map(stands_for_int64, node.outputs)) and can_grow(node)


def _check_of(node: Node) -> list[Node]:
    nodes: list[Node] = []

    def add(op: str, dtype: DType, *operands: Operand, **attrs: Any) -> Tensor:
        y = Tensor(dtype=dtype)
        nodes.append(make_node(op, operands, [y], attrs, node.name, names_constants=False))
        return y

    def cast(x: Tensor, dtype: DType) -> Tensor:
        return add("Cast", dtype, x, [type_id_of(dtype)])

    if node.op == "Cast":
        size = add("Abs", FLOAT32, cast(node.inputs[0], FLOAT32))
        # Past 64 bits the source's result is undefined too, and models do cast log(0) unused.
        ends = add("GreaterEqual", BOOL, size, 2.0**31), add("Less", BOOL, size, 2.0**63)
        wraps = add("LogicalAnd", BOOL, *ends)
    else:
        data, real = node.params.data_inputs(len(node.inputs)), Tensor()
        inputs = [cast(x, FLOAT32) if at in data else x for at, x in enumerate(node.inputs)]
        nodes.append(Node(node.primitive, inputs, [real], name=node.name))
        gap = add("SubFusion", FLOAT32, real, cast(node.outputs[0], FLOAT32))
        wraps = add("GreaterEqual", BOOL, add("Abs", FLOAT32, gap), 2.0**31)
    add("Gather", INT32, [0], cast(wraps, INT32), [0])
    nodes[-1].name += _CHECK
    return nodes
