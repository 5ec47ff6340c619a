"""Tensor lists, as ONNX sequences."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.onnx_export.graph import OnnxGraph, Value, either
from opulate.converter.onnx_export.inference import element_type as onnx_type
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.registered import rewrite
from opulate.graph import Model, Node
from opulate.kernels.common.list_value import TensorList, element_type
from opulate.kernels.operators import tensor_list
from opulate.schema.dtypes import FLOAT32, INT64, OBJECT, DType, Shape


def without_passing_lists(model: Model) -> Model:
    """`model` without the lists that a value only passes through, as `fix` writes some."""
    has_lists = any(node.op == "TensorListGetItem" for node in model.nodes)
    return rewrite(model, _row_of_source) if has_lists else model


def _row_of_source(editor: Editor, node: Node) -> Replacement:
    is_item = node.op == "TensorListGetItem"
    source = editor.producer(node.inputs[0], "TensorListFromTensor") if is_item else None
    return emit.gather(source.inputs[0], emit.scalar(node.inputs[1]), 0) if source else None


def _sequence(graph: OnnxGraph, op: str, *operands: Any, item: Value, **attrs: Any) -> Value:
    return graph.declared(op, operands, [Value(graph, OBJECT, (), item=item)], **attrs)[0]


def _item(items: Value, element_shape: Value | None = None) -> Value:
    """A stand-in for an item of `items`, with the shape that the node states if none is known."""
    if items.item is None or items.graph.site.is_quantized:
        raise ConversionError("expected a tensor list of plain numbers")
    dims = _stated(element_shape) if items.item.dims is None else items.item.dims
    return Value(items.graph, items.item.dtype, dims)


def _stated(element_shape: Value | None) -> Shape | None:
    if element_shape is None or not element_shape.ndim or not element_shape.is_static:
        return None
    return (
        (-1,) * element_shape.size if element_shape.data is None else (*element_shape.integers(""),)
    )


def _length(items: Value) -> Value:
    return items.graph.declared("SequenceLength", [items], [Value(items.graph, INT64, ())])[0]


def _reserved(graph: OnnxGraph, count: Value, shape: Shape | None, dtype: DType | None) -> Value:
    item = Value(graph, FLOAT32 if dtype is None else dtype, None)
    if count.data is not None and not count.data.item():
        return _sequence(graph, "SequenceEmpty", item=item, dtype=onnx_type(item.dtype))
    if shape is None or -1 in shape:
        raise ConversionError(
            "an ONNX sequence has no slots that are not set, so it needs their shape"
        )
    zeros = graph.op(
        "ConstantOfShape", [graph.scalar(count), *shape], value=np.zeros(1, item.dtype)
    )
    return _sequence(graph, "SplitToSequence", zeros, item=item, keepdims=0)


def constant_list(graph: OnnxGraph, description: bytes) -> Value:
    items = TensorList.of(description)
    return _reserved(graph, graph.constant(items.length), items.element_shape, items.element_dtype)


@reg_onnx_export(tensor_list.ListReserveParameter)
def reserve(
    params: tensor_list.ListReserveParameter, graph: OnnxGraph, element_shape: Value, count: Value
) -> Value:
    return _reserved(graph, count, _stated(element_shape), element_type(params.element_dtype))


@reg_onnx_export(tensor_list.ListFromTensorParameter)
def from_tensor(params: object, graph: OnnxGraph, x: Value, element_shape: Any = None) -> Value:
    items = _sequence(
        graph, "SplitToSequence", x, item=Value(graph, x.dtype, x.shape[1:]), keepdims=0
    )
    _item(items)
    return items


@reg_onnx_export(tensor_list.ListGetItemParameter)
def get_item(
    params: object, graph: OnnxGraph, items: Value, index: Value, element_shape: Any = None
) -> list[Value]:
    return graph.declared("SequenceAt", [items, graph.scalar(index)], [_item(items, element_shape)])


@reg_onnx_export(tensor_list.ListSetItemParameter)
def set_item(params: object, graph: OnnxGraph, items: Value, index: Value, x: Value) -> Value:
    """The item replaces the one that is there, or else extends the list."""
    at, item = graph.scalar(index), either(_item(items), x)
    (others,) = graph.branch(
        at < _length(items),
        lambda: [_sequence(graph, "SequenceErase", items, at, item=item)],
        lambda: [items],
    )
    return _sequence(graph, "SequenceInsert", others, x, at, item=item)


@reg_onnx_export(tensor_list.ListStackParameter)
def stack(params: object, graph: OnnxGraph, items: Value, element_shape: Any = None) -> Value:
    return stacked(graph, items, element_shape)


def stacked(graph: OnnxGraph, items: Value, element_shape: Value | None = None) -> Value:
    item = _item(items, element_shape)
    y = Value(graph, item.dtype, None if item.dims is None else (-1, *item.dims))
    empty = np.zeros([0, *(max(extent, 0) for extent in item.dims or ())], item.dtype)
    (result,) = graph.branch(
        _length(items) > 0,
        lambda: graph.declared("ConcatFromSequence", [items], [y], axis=0, new_axis=1),
        lambda: [graph.constant(empty)],
    )
    return result
