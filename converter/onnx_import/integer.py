"""Turning dequantise, operator, quantise into the operator on int8, as the model's author meant.

The float nodes are already on the tape. Integer twins are added beside them, and whichever of the
two nothing reads in the end is dropped. A float tensor that has quantisation entries holds only
multiples of their scales; the entries are always those for int8.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opulate.converter.onnx_import.tape import TAPE, producer
from opulate.graph import Node, QuantParam, Tensor
from opulate.registry import Primitive, Quantization
from opulate.schema.dtypes import INT8, INT32, UINT8, DType, type_id_of

_KEEP_SCALE = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "MaxPoolFusion")
_WEIGHTED = ("Conv2DFusion", "MatMulFusion")


def entry_for(dtype: DType, entry: QuantParam) -> QuantParam:
    """The entry for `dtype` that stands for the same reals as an int8 one."""
    return entry._replace(zero_point=entry.zero_point + 128) if dtype == UINT8 else entry


def convert_type(source: Tensor, dtype: DType, quant: Sequence[QuantParam] = ()) -> Tensor:
    """Quantise, dequantise, or go between int8 and uint8."""
    if source.dtype == dtype:
        return source
    attrs = {"src_t": type_id_of(source.dtype), "dst_t": type_id_of(dtype)}
    result = Tensor("", source.shape, dtype, quant=tuple(quant))
    return _add(Primitive("QuantDTypeCast", attrs), [source], result, "QUANT_NONE")


def computed_in_int8(real: Tensor, entry: QuantParam) -> Tensor | None:
    """`real` quantised, by integer nodes alone; or None if there are none to do it."""
    if real.quant == (entry,):
        return _as_int8(real)
    node = producer(real)
    if node and node.op in _KEEP_SCALE:
        source = computed_in_int8(node.inputs[0], entry)
        return source and _twin(node, [source, *node.inputs[1:]], entry)
    activation = node and node.op == "Activation" and node.primitive.attrs["activation_type"]
    if node and activation in ("RELU", "RELU6"):
        return _activated(node.inputs[0], entry, str(activation))
    return _activated(real, entry, "NO_ACTIVATION")


def _activated(real: Tensor, entry: QuantParam, activation: str) -> Tensor | None:
    node = producer(real)
    if node is None:
        return None
    if node.op in _KEEP_SCALE:
        source = _activated(node.inputs[0], entry, activation)
        return source and _twin(node, [source, *node.inputs[1:]], entry)
    inputs = node.inputs
    if node.op == "AddFusion" and inputs[1].is_constant:  # Gemm's bias
        product = producer(inputs[0])
        if product and product.op == "MatMulFusion" and inputs[1].shape == real.shape[-1:]:
            node, inputs = product, [*product.inputs, inputs[1]]
    operands: Sequence[Tensor | None] = [None]
    if node.op in _WEIGHTED:
        operands = _weighted_operands(node, inputs)
    elif node.op == "AddFusion" and inputs[0].shape == inputs[1].shape:
        operands = [_as_int8(tensor) for tensor in inputs]
    if None in operands:
        return None
    return _twin(node, list(filter(None, operands)), entry, activation_type=activation)


def _weighted_operands(node: Node, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    x, weight, *bias = _as_int8(inputs[0]), *inputs[1:]
    is_product = node.op == "MatMulFusion"
    if (
        x is None
        or not weight.quant
        or weight.data is None
        or (is_product and len(weight.shape) != 2)
    ):
        return [None]
    axis = int(is_product and not node.primitive.attrs["transpose_b"])
    if len(weight.quant) not in (1, weight.shape[axis]):
        return [None]
    scales, zero_points = map(np.array, zip(*(entry[:2] for entry in weight.quant), strict=True))
    grid = Quantization(scales, zero_points, axis if len(scales) > 1 else None)
    steps = grid.quantize(weight.data)
    if not np.allclose(grid.dequantize(steps), weight.data, rtol=1e-6, atol=0):
        return [None]  # its scales ran along another axis
    operands: list[Tensor | None] = [x, Tensor.constant(steps, weight.name, quant=weight.quant)]
    for tensor in bias:
        assert tensor.data is not None
        units = scales * x.quant[0].scale
        counts = np.rint(tensor.data / units)
        if not np.abs(counts).max() < 2**30:
            return [None]
        quant = [QuantParam(float(unit), num_bits=32) for unit in units]
        operands.append(Tensor.constant(counts.astype(INT32), tensor.name, quant=quant))
    return operands


def _as_int8(real: Tensor) -> Tensor | None:
    """The integers that `real` was dequantised from."""
    node = producer(real)
    if node and node.op == "QuantDTypeCast":
        return convert_type(node.inputs[0], INT8, real.quant)
    if node and node.op in _KEEP_SCALE and (source := _as_int8(node.inputs[0])):
        return _twin(node, [source, *node.inputs[1:]], source.quant[0])
    if len(real.quant) == 1 and not real.is_constant:
        return convert_type(real, INT8, real.quant)
    return None


def _twin(node: Node, inputs: list[Tensor], entry: QuantParam, **changes: str) -> Tensor:
    primitive = Primitive(node.op, {**node.primitive.attrs, **changes})
    result = Tensor("", node.outputs[0].shape, INT8, quant=(entry,))
    return _add(primitive, inputs, result, "QUANT_ALL", f"{node.name}/int8")


def _add(
    primitive: Primitive, inputs: list[Tensor], result: Tensor, quant_type: str, name: str = ""
) -> Tensor:
    tape = TAPE.get()
    name = tape.fresh_name(name)
    result.name = f"{name}:0"
    tape.steps.append(Node(primitive, inputs, [result], name=name, quant_type=quant_type))
    return result
