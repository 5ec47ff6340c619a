"""State that a model carries from run to run, as pairs of an input and an output.

A .ms file has no variables. So a pair is known by its names, and its first value is all zeros.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from opulate.base.dims import is_static
from opulate.graph.infer.inference import declared_spec
from opulate.graph.model import Model
from opulate.graph.tensor import Tensor
from opulate.registry import TensorSpec
from opulate.schema.dtypes import Array

STATE_IN, STATE_OUT = "carried_in/", "carried_out/"


def state_pairs(model: Model) -> dict[Tensor, Tensor]:
    """For each input that is state, the output that is its next value."""
    outputs = {tensor.name: tensor for tensor in model.outputs}
    inputs = (x for x in model.inputs if x.name.startswith(STATE_IN) and is_static(x.shape))
    found = ((x, outputs.get(STATE_OUT + x.name.removeprefix(STATE_IN))) for x in inputs)
    return {x: y for x, y in found if y}


def cache_pairs(model: Model) -> dict[Tensor, Tensor]:
    """For each input that grows, as a key/value cache does, the output that extends it."""
    inputs, outputs = set(model.inputs), set(model.outputs)
    pairs = (
        pair for node in model.nodes for pair in zip(node.inputs[:1], node.outputs, strict=False)
    )
    ends = [(x, y) for x, y in pairs if x in inputs and y in outputs]
    return {x: y for x, y in ends if growing_axis(model, x, y) is not None}


def growing_axis(model: Model, old: Tensor, new: Tensor) -> int | None:
    """The open axis of the input `old` along which `new` appends to it, if it does."""
    for node in model.nodes:
        if new in node.outputs and node.inputs and node.inputs[0] is old:
            axis = node.params.appended_axis(len(old.shape))
            return axis if axis is not None and old.shape[axis] < 0 else None
    return None


def first_run(model: Model) -> Model:
    """What `model` computes from its first state, with no inputs and outputs for that."""
    if not state_pairs(model):
        return model
    model = model.copy()
    pairs = state_pairs(model)
    model.outputs = [y for y in model.outputs if y not in pairs.values()]
    model.inputs = [x for x in model.inputs if x not in pairs]
    for graph in model.subgraphs:
        graph.outputs = [y for y in graph.outputs if y not in pairs.values()]
        graph.inputs = [x for x in graph.inputs if x not in pairs]
    for x in pairs:
        x.data = first_value(declared_spec(x))
    return model


def first_value(spec: TensorSpec) -> Array:
    return np.full(spec.shape, spec.quant.zero_point[0] if spec.quant else 0, spec.dtype)


def first_values(inputs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    """The first value of each input that is named as state is."""
    found = {name: spec for name, spec in inputs.items() if name.startswith(STATE_IN)}
    return {name: first_value(spec) for name, spec in found.items() if is_static(spec.shape)}
