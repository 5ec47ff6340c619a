"""An ONNX model with its int8 weights as uint8, so that onnxruntime is exact on every CPU.

On x86-64 without VNNI, its uint8 × int8 kernel adds pairs of products in 16 bits, and saturates.
Its own remedy, `session.x64quantprecision`, works only together with its graph optimiser.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from opulate.base.errors import import_extra

_Operand: TypeAlias = tuple[int, int]
"""The positions of an integer input and of its zero point."""

_PRODUCTS: dict[str, tuple[_Operand | None, list[_Operand]]] = {
    "MatMulInteger": ((0, 2), [(1, 3)]),
    "ConvInteger": ((0, 2), [(1, 3)]),
    "QLinearMatMul": ((0, 2), [(3, 5)]),
    "QLinearConv": ((0, 2), [(3, 5)]),
    "QGemm": ((0, 2), [(3, 5)]),
    "MatMulIntegerToFloat": ((0, 4), [(1, 5)]),
    "QAttention": ((0, 6), [(1, 7)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}
"""Each operator's activation, or None if it rounds floats to uint8 by itself; and its weights."""


def with_unsigned_weights(data: bytes) -> bytes:
    """The same function: 128 is added to each such weight, and to its zero point."""
    if not any(op.encode() in data for op in _PRODUCTS):
        return data
    onnx = import_extra("onnx", "onnx")
    model = onnx.load_model_from_string(data)
    _rewrite(model.graph, onnx.shape_inference.infer_shapes(model).graph, {})
    return bytes(model.SerializeToString())


def _rewrite(graph: Any, typed: Any, outer_types: Mapping[str, int]) -> None:
    """`typed` is `graph` with the types that ONNX infers, which miss onnxruntime's operators."""
    values = (*typed.input, *typed.value_info, *typed.output)
    types = {**outer_types, **{value.name: value.type.tensor_type.elem_type for value in values}}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    int8 = import_extra("onnx", "onnx").TensorProto.INT8

    def is_signed(node: Any, operand: _Operand) -> bool:
        return any(types.get(node.input[at]) == int8 for at in operand if at < len(node.input))

    nodes = []
    for node, twin in zip(graph.node, typed.node, strict=True):
        for attribute, typed_attribute in zip(node.attribute, twin.attribute, strict=True):
            if attribute.HasField("g"):
                _rewrite(attribute.g, typed_attribute.g, types)
        activation, weights = _PRODUCTS.get(node.op_type, (None, []))
        if not (activation and is_signed(node, activation)):
            for weight in weights:
                if is_signed(node, weight):
                    nodes += [new for at in weight for new in _shift_input(node, at)]
        nodes.append(node)
    if len(nodes) > len(graph.node):
        del graph.node[:]
        graph.node.extend(nodes)


def _shift_input(node: Any, position: int) -> list[Any]:
    """Give `node` that input plus 128, as uint8. Returns the nodes that compute it."""
    onnx = import_extra("onnx", "onnx")
    make, kinds = onnx.helper.make_node, onnx.TensorProto
    node.input.extend([""] * (position + 1 - len(node.input)))
    old, new = node.input[position], f"{next(filter(None, node.output))}/unsigned_{position}"
    node.input[position] = new
    offset = onnx.helper.make_tensor("", kinds.INT32, (), [128])
    nodes = [make("Constant", [], [total := f"{new}/offset"], value=offset)]
    if old:  # a zero point that is left out is 0
        nodes.append(make("Cast", [old], [f"{new}/wide"], to=kinds.INT32))
        nodes.append(make("Add", [f"{new}/wide", total], [total := f"{new}/sum"]))
    return [*nodes, make("Cast", [total], [new], to=kinds.UINT8)]
