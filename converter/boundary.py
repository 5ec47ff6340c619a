"""Changing the layout and the types of a model's inputs and outputs."""

from __future__ import annotations

from opulate.graph import Model, Node, Tensor
from opulate.graph.weights import has_scale
from opulate.schema.dtypes import FLOAT32, INT8, UINT8, type_id_of

_TO_NCHW = (0, 3, 1, 2)


def make_inputs_nhwc(model: Model) -> None:
    """Take each input of rank 4 channels last. The passes then cancel the new Transpose."""
    for position, old in enumerate(model.inputs):
        if len(old.shape) == 4:
            n, c, h, w = old.shape
            new = Tensor(old.name, (n, h, w, c), old.dtype, quant=old.quant)
            _feed(model, position, Node("Transpose", [new, Tensor.constant(_TO_NCHW)], [old]))


def make_inputs_float(model: Model) -> None:
    for position, old in enumerate(model.inputs):
        if _is_quantized(old):
            _feed(model, position, _cast(Tensor(old.name, old.shape, FLOAT32), old))


def make_outputs_float(model: Model) -> None:
    for old in dict.fromkeys(filter(_is_quantized, model.outputs)):
        new = Tensor(old.name, old.shape, FLOAT32)
        node = _cast(old, new)
        node.name = f"{old.name}/dequantize"
        if old not in model.inputs:
            old.name += "/quantized"
        home = next((g for g in model.subgraphs[1:] if old in g.outputs), model.subgraphs[0])
        home.nodes.append(node)
        model.outputs = [new if tensor is old else tensor for tensor in model.outputs]
        home.outputs = [new if tensor is old else tensor for tensor in home.outputs]


def _is_quantized(tensor: Tensor) -> bool:
    return has_scale(tensor) and tensor.dtype in (INT8, UINT8)


def _feed(model: Model, position: int, node: Node) -> None:
    """`node` now computes what was input `position`, from a new input of the same name."""
    new, old = node.inputs[0], node.outputs[0]
    node.name = f"{new.name}/{node.op}"
    if old not in model.outputs:
        old.name = node.name
    model.inputs[position] = new
    model.subgraphs[0].nodes.insert(0, node)


def _cast(source: Tensor, result: Tensor) -> Node:
    types = {"src_t": type_id_of(source.dtype), "dst_t": type_id_of(result.dtype)}
    return Node("QuantDTypeCast", [source], [result], types)
