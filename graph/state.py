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
    return dict(growing_axes(model).keys())


def growing_axes(model: Model) -> dict[tuple[Tensor, Tensor], int]:
    """For each input and an output that appends to it, the open axis along which it does."""
    inputs, outputs, axes = set(model.inputs), set(model.outputs), {}
    for node in model.nodes:
        for x, y in zip(node.inputs[:1], node.outputs, strict=False):
            axis = node.params.appended_axis(len(x.shape)) if x in inputs and y in outputs else None
            if axis is not None and x.shape[axis] < 0:
                axes[x, y] = axis
    return axes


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


def first_value(spec: TensorSpec, growing_axis: int | None = None, batch: int = 1) -> Array:
    """Zeros, and empty along the axis on which the state grows."""
    shape = [n if n >= 0 else 0 if at == growing_axis else batch for at, n in enumerate(spec.shape)]
    return np.full(shape, spec.quant.zero_point[0] if spec.quant else 0, spec.dtype)


def first_values(inputs: Mapping[str, TensorSpec]) -> dict[str, Array]:
    """The first value of each input that is named as state is."""
    found = {name: spec for name, spec in inputs.items() if name.startswith(STATE_IN)}
    return {name: first_value(spec) for name, spec in found.items() if is_static(spec.shape)}
