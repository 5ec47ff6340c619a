"""What the lowerings of gradients, losses and optimisers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from opulate.base.dims import is_same
from opulate.kernels.common.checks import require
from opulate.registry.lowering import Graph
from opulate.schema.dtypes import Shape

Value: TypeAlias = Any
"""A tensor of the graph that a lowering adds to."""


def reshaped(graph: Graph, x: Value, shape: Shape) -> Value:
    if is_same(x.shape, shape):
        return x
    return graph.add("Reshape", x, list(shape) or np.zeros(0, np.int32))


def shaped_like(graph: Graph, x: Value, other: Value, name: str) -> Value:
    """`x` in the shape of `other`. Training kernels go by size, so files are loose about shapes."""
    require(x.dtype.kind == other.dtype.kind, f"{name} must be {other.dtype}, found {x.dtype}")
    require(
        x.size == other.size,
        f"{name} must have as many elements as {list(other.shape)}, found shape {list(x.shape)}",
    )
    return reshaped(graph, x, other.shape)


def single(graph: Graph, x: Value, name: str) -> Value:
    require(x.size == 1, f"{name} must be one number, found shape {list(x.shape)}")
    return reshaped(graph, x, ()) if x.ndim > 1 else x


def summed(graph: Graph, x: Value, axes: Iterable[int], mode: str = "ReduceSum") -> Value:
    """Over `axes`, which stay with an extent of 1."""
    listed = list(axes)
    return graph.add("ReduceFusion", x, listed, mode=mode, keep_dims=True) if listed else x


def averaged(graph: Graph, x: Value, axes: Iterable[int]) -> Value:
    return summed(graph, x, axes, "ReduceMean")


def unbroadcast(graph: Graph, gradient: Value, x: Value) -> Value:
    """The gradient of `x`, from that of `x` after broadcasting."""
    shape = (1,) * (gradient.ndim - x.ndim) + tuple(x.shape)
    axes = [axis for axis, n in enumerate(gradient.shape) if not is_same([n], [shape[axis]])]
    return shaped_like(graph, summed(graph, gradient, axes), x, "the gradient")


def where(graph: Graph, condition: Value, then: Value, otherwise: Value) -> Value:
    return graph.add("Where", condition, then, otherwise)


def sigmoid(graph: Graph, x: Value) -> Value:
    return graph.add("Activation", x, activation_type="SIGMOID")
