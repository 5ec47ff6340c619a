"""The edits that `Model` offers. Each leaves a valid model, or leaves the model as it was."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opulate.base.errors import InputError, ModelError
from opulate.graph.edit.batch import free_batch
from opulate.graph.edit.emit import Operand, make_node
from opulate.graph.edit.resizing import require_no_built_in_extent, require_unpinned
from opulate.graph.infer.calls import infer_model
from opulate.graph.names import look_up, unique_names
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor, checked_shape, has_scale
from opulate.graph.validate import validate
from opulate.schema.dtypes import Shape


def insert_after(
    model: Structure,
    tensor: Tensor,
    op: str,
    operands: Sequence[Operand],
    attrs: Mapping[str, Any],
    name: str,
) -> Node:
    name = name or _unused_name(model, op.removeprefix("Custom:"))
    result = Tensor(name, tensor.shape, tensor.dtype, format=tensor.format)
    node = make_node(op, [tensor, *operands], [result], attrs, name)
    if has_scale(tensor) and not tensor.is_constant:
        result.quant, node.quant_type = tensor.quant, "QUANT_ALL"
    with _editing(model, checked=[node]):
        if tensor in model.outputs and tensor not in model.inputs:
            tensor.name, result.name = result.name, tensor.name  # callers know outputs by name
        _redirect(model, tensor, result)
        _place(model, node)
    return node


def replace_node(
    model: Structure, old: Node, op: str, operands: Sequence[Operand], attrs: Mapping[str, Any]
) -> Node:
    node = make_node(op, operands or old.inputs, old.outputs, attrs, old.name)
    node.quant_type = old.quant_type
    with _editing(model, checked=[node]):
        for graph in model.subgraphs:
            graph.nodes = [node if other is old else other for other in graph.nodes]
    return node


def remove_node(model: Structure, node: Node) -> None:
    read = {*model.outputs, *(tensor for other in model.nodes for tensor in other.inputs)}
    read.update(tensor for graph in model.subgraphs[1:] for tensor in graph.outputs)
    needed = [tensor for tensor in node.outputs if tensor in read]
    source = next((tensor for tensor in node.inputs if not tensor.is_constant), None)
    if needed and (source is None or needed != node.outputs[:1]):
        raise ModelError(f"{node} cannot be removed: no input can stand in for {needed[-1]}")
    with _editing(model):
        for graph in model.subgraphs:
            graph.nodes = [other for other in graph.nodes if other is not node]
        if needed and source:
            if needed[0] in model.outputs and source not in model.inputs + model.outputs:
                source.name = needed[0].name
            _redirect(model, needed[0], source)


def add_output(model: Structure, tensor: Tensor, name: str) -> None:
    if tensor in model.outputs:
        raise InputError(f"{tensor} already is an output")
    last = next((g for g in model.subgraphs if set(model.outputs) & set(g.outputs)), None)
    last = last if last and len(model.subgraphs) > 1 else model.subgraphs[0]
    held = {*last.inputs, *(t for node in last.nodes for t in node.outputs)}
    if tensor not in held and not tensor.is_constant:
        raise InputError(f"{tensor} cannot be an output: it is not in the subgraph that runs last")
    key = next(key for key, other in model.tensors_by_name().items() if other is tensor)
    with _editing(model):
        tensor.name = key  # callers know outputs by name
        if name:
            rename(model, tensor, name)
        model.outputs, last.outputs = [*model.outputs, tensor], [*last.outputs, tensor]


def rename(model: Structure, tensor: Tensor, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise InputError(f"{tensor} cannot be renamed: expected a name, found {name!r}")
    if any(other.name == name and other is not tensor for other in model.tensors):
        raise InputError(f"{tensor} cannot be renamed: there already is a tensor {name!r}")
    tensor.name = name


def set_input_shapes(model: Structure, shapes: Mapping[str, Sequence[int]]) -> None:
    inputs = dict(zip(unique_names(model.inputs, "input"), model.inputs, strict=True))
    changes: dict[Tensor, Shape] = {}
    with _editing(model, checked=model.subgraphs[0].nodes):
        for name, extents in shapes.items():
            tensor, shape = look_up(name, inputs, "input"), checked_shape(extents)
            if tensor.shape and len(shape) != len(tensor.shape):
                raise InputError(
                    f"input {name!r}: expected a shape of rank {len(tensor.shape)}, as in "
                    f"{list(tensor.shape)}, found {list(shape)}"
                )
            require_unpinned(name, tensor, shape)
            pairs = zip(tensor.shape, shape, strict=False)
            tensor.shape = tuple(new if old == -1 else old for old, new in pairs) or shape
            if tensor.shape != shape:
                changes[tensor] = shape
        if changes:
            _change_fixed_extents(model, changes)


def _change_fixed_extents(model: Structure, shapes: Mapping[Tensor, Shape]) -> None:
    before = infer_model(model)
    batches = {
        x: x.shape[0] for x, new in shapes.items() if len(new) > 1 and 0 < x.shape[0] != new[0]
    }
    forget_shapes(model)
    for tensor, shape in shapes.items():
        tensor.shape = shape
    validate(model)
    free_batch(model, batches)
    require_no_built_in_extent(before, infer_model(model), batches)


@contextmanager
def _editing(model: Structure, checked: Iterable[Node] = ()) -> Iterator[None]:
    """Validate the block's edit and bring the shapes up to date, or undo it.

    Only the `checked` nodes must fit their inputs: the next edit may be about to mend the others.
    """
    parts = (model, *model.subgraphs, *model.nodes, *model.tensors)
    before = [(part, dict(vars(part))) for part in parts]  # edits replace lists, never change them
    try:
        yield
        validate(model)
        inference = infer_model(model)
        for node in checked:
            if node in inference.faults:
                raise inference.faults[node]
    except BaseException:
        for part, state in before:
            vars(part).update(state)
        raise
    inference.annotate(inference.proven())


def _redirect(model: Structure, old: Tensor, new: Tensor) -> None:
    """Have all that reads `old` read `new`."""

    def swapped(tensors: list[Tensor]) -> list[Tensor]:
        return [new if tensor is old else tensor for tensor in tensors]

    model.outputs = swapped(model.outputs)
    for graph in model.subgraphs:
        graph.outputs = swapped(graph.outputs)
    for node in model.nodes:
        node.inputs = swapped(node.inputs)


def _place(model: Structure, node: Node) -> None:
    """Put `node` as early as its inputs allow, in each subgraph that has the first of them."""
    for graph in model.subgraphs:
        present = {*graph.inputs, *(t for n in graph.nodes for t in n.inputs + n.outputs)}
        if node.inputs[0] in present or node.outputs[0] in present:
            feeders = [i for i, n in enumerate(graph.nodes, 1) if set(n.outputs) & set(node.inputs)]
            position = max(feeders, default=0)
            graph.nodes = [*graph.nodes[:position], node, *graph.nodes[position:]]


def forget_shapes(model: Structure) -> None:
    """Drop the shapes that computed tensors state, which are stale once an input's has changed."""
    for tensor in set(model.tensors).difference(model.inputs):
        if not tensor.stored:
            tensor.shape = ()  # as a file says "unknown"


def _unused_name(model: Structure, stem: str) -> str:
    taken = {tensor.name for tensor in model.tensors} | {node.name for node in model.nodes}
    names = (f"{stem}_{number}" for number in itertools.count(len(model.nodes)))
    return next(name for name in names if name not in taken)
