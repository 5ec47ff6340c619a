"""Giving a quantised model int8 or uint8 inputs and outputs."""

from __future__ import annotations

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Model, Node, Tensor
from opulate.graph.marks import copy_pins
from opulate.graph.tensor import has_scale
from opulate.schema.dtypes import INT8, UINT8, DType

_CAST = "QuantDTypeCast"


def make_inputs_integer(model: Model, dtype: DType) -> None:
    """Take each input of real numbers as `dtype`, with the scale that the model first gives it."""
    graph = model.subgraphs[0]
    for position, old in enumerate(graph.inputs):
        if not _needs_change(old, dtype):
            continue
        inner = old
        readers = [node for node in graph.nodes if old in node.inputs]
        is_only_cast = [node.op for node in readers] == [_CAST] and old not in model.outputs
        if is_only_cast and has_scale(readers[0].outputs[0]):
            inner = readers[0].outputs[0]
            graph.nodes.remove(readers[0])
        outer = graph.inputs[position] = _outer(inner, old.name, dtype, "input")
        copy_pins(old, outer)
        if outer is not inner:
            graph.nodes.insert(0, _cast(outer, inner))


def make_outputs_integer(model: Model, dtype: DType) -> None:
    """Give each output of real numbers as `dtype`, with the scale that it last has."""
    for old in dict.fromkeys(model.outputs):
        if not _needs_change(old, dtype):
            continue
        graph = next((g for g in model.subgraphs[1:] if old in g.outputs), model.subgraphs[0])
        inner = old
        writer = next((node for node in graph.nodes if old in node.outputs), None)
        if writer and writer.op == _CAST and has_scale(writer.inputs[0]):
            inner = writer.inputs[0]
            if not any(old in node.inputs for node in graph.nodes):
                graph.nodes.remove(writer)
        is_taken = inner in model.inputs or (inner is not old and inner in model.outputs)
        outer = _outer(inner, old.name, dtype, "output", is_taken)
        if outer is not inner:
            graph.nodes.append(_cast(inner, outer))
        for outputs in (model.outputs, graph.outputs):
            outputs[:] = [outer if tensor is old else tensor for tensor in outputs]


def _needs_change(tensor: Tensor, dtype: DType) -> bool:
    return tensor.dtype != dtype and (tensor.dtype.kind == "f" or has_scale(tensor))


def _outer(inner: Tensor, name: str, dtype: DType, role: str, is_taken: bool = False) -> Tensor:
    """The tensor called `name` that holds the values of `inner` as `dtype`: itself, if it can."""
    if inner.dtype not in (INT8, UINT8):
        raise ConversionError(f"{role} {name!r} cannot be {dtype}: the model does not quantise it")
    if inner.dtype == dtype and not is_taken:
        inner.name = name
        return inner
    if inner.name == name:
        inner.name += f"/{inner.dtype}"
    shift = 128 * (int(dtype == UINT8) - int(inner.dtype == UINT8))
    entry = inner.quant[0]._replace(zero_point=inner.quant[0].zero_point + shift)
    return Tensor(name, inner.shape, dtype, quant=(entry,))


def _cast(source: Tensor, result: Tensor) -> Node:
    return emit.storage_cast(source, result, f"{result.name}/cast")
