"""Cutting out the part of a model that lies between some of its tensors."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TypeVar

from opulate.base.errors import InputError, UnsupportedError
from opulate.graph.defaults import CONVOLUTIONS
from opulate.graph.infer.calls import infer_model
from opulate.graph.infer.inference import hint_of
from opulate.graph.marks import inherit_pins
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.validate import validate
from opulate.registry import TensorSpec
from opulate.registry.specs import DYNAMIC_INT8
from opulate.schema.dtypes import OBJECT

M = TypeVar("M", bound=Structure)


def extract(model: M, inputs: Sequence[Tensor] | None, outputs: Sequence[Tensor]) -> M:
    """A model of its own that computes `outputs` from `inputs`, or from the model's inputs."""
    inference = infer_model(model)
    specs = {tensor: inference.specs[tensor] for tensor in inference.proven()}
    starts = list(dict.fromkeys(model.inputs if inputs is None else inputs))
    nodes, reached = _needed_for(outputs, starts, model)
    if inputs is not None and (idle := [tensor for tensor in starts if tensor not in reached]):
        raise InputError(f"the outputs do not depend on {idle[0]}, given the other inputs")
    starts = [tensor for tensor in starts if tensor in reached]

    view = copy.copy(model)
    view.subgraphs = [Subgraph(model.subgraphs[0].name, starts, list(outputs), nodes)]
    view.outputs, view._unused_nodes, view._unused_tensors = list(outputs), [], []
    part = view.copy()
    for original, twin in zip(starts, part.inputs, strict=True):
        if original not in model.inputs:
            _make_input(twin, specs.get(original), part.nodes)
            inherit_pins(model.inputs, twin)
    # The outputs' names become keys, so they keep those by which they were asked for.
    keys = {tensor: key for key, tensor in reversed(model.tensors_by_name().items())}
    for original, twin in zip([*starts, *outputs], part.inputs + part.outputs, strict=True):
        twin.name = keys[original]
    validate(part)
    inference = infer_model(part)
    inference.annotate(inference.proven())
    return part


def _needed_for(
    outputs: Sequence[Tensor], starts: Sequence[Tensor], model: Structure
) -> tuple[list[Node], set[Tensor]]:
    """The nodes between `starts` and `outputs` in order, and the tensors that they need."""
    producers = {tensor: node for node in model.nodes for tensor in node.outputs}
    needed: set[Node] = set()
    reached: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor not in reached and tensor not in starts:
            if tensor in producers:
                needed.add(producers[tensor])
                pending += producers[tensor].inputs
            elif tensor in model.inputs:
                raise InputError(f"the outputs also depend on {tensor}; add it to the inputs")
            elif not tensor.stored:
                raise UnsupportedError(f"a cut cannot cross control flow, as it would at {tensor}")
        reached.add(tensor)
    nodes = [node for node in model.nodes if node in needed]
    if calling := [node for node in nodes if node.params.called_subgraphs()]:
        raise UnsupportedError(f"a cut cannot hold control flow, such as {calling[0]}")
    return nodes, reached


def _make_input(tensor: Tensor, spec: TensorSpec | None, nodes: Sequence[Node]) -> None:
    if tensor.stored or (spec and spec.dtype in (OBJECT, DYNAMIC_INT8)):
        raise InputError(f"{tensor} cannot be an input: it is no plain computed array")
    if spec:
        tensor.shape, tensor.dtype = hint_of(spec.shape), spec.dtype
    elif min(tensor.shape, default=-2) < -1:
        raise InputError(f"the shape of {tensor} is not known; fix the model's input shapes first")
    for node in nodes:
        # A node that is kept for its other outputs must not overwrite the input.
        node.outputs = [copy.copy(t) if t is tensor else t for t in node.outputs]
        if node.op in CONVOLUTIONS and node.inputs[0] is tensor:
            tensor.format = "NHWC"  # the official runtime refuses any other label here
