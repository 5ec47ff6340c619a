"""Integer weights under float nodes, and the mark of a product that quantises its input."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opulate.converter import emit
from opulate.graph import Node, QuantParam, Tensor
from opulate.graph.edit.emit import make_node
from opulate.graph.quantization import store_integers
from opulate.schema.dtypes import FLOAT32, Array, Shape

DYNAMIC = "QUANT_DYNAMIC"


def mark_dynamic(steps: Iterable[object]) -> None:
    """Let the int8 pass round, at run time, the input of each product that has a marked weight."""
    for node in steps:
        is_product = isinstance(node, Node) and node.params.int8_form() == "product"
        if isinstance(node, Node) and is_product and node.inputs[1].quant:
            node.quant_type = DYNAMIC


def widened(
    steps: Array, scale: Array, zero_point: Array, name: str = "", shape: Shape | None = None
) -> Tensor:
    """(steps - zero_point) * scale, from nodes of its own, so that the file holds the integers.

    The official Python package loads this, and refuses the same weight in the node that uses it.
    """
    if shape:
        return _unfolded("Reshape", widened(steps, scale, zero_point, name), emit.const(shape))
    if zero_point.dtype.kind == "f":  # which need not be whole
        y = emit.dequantize(_packed(steps, QuantParam(), name))
        y = _unfolded("SubFusion", y, Tensor.of(zero_point.astype(FLOAT32)))
    elif np.ptp(zero_point) == 0:
        step = scale.flat[0] if np.ptp(scale) == 0 else 1.0
        y = emit.dequantize(_packed(steps, QuantParam(float(step), int(zero_point.flat[0])), name))
        if np.ptp(scale) == 0:
            return y
    else:
        y, offset = (emit.dequantize(_packed(x, QuantParam(), name)) for x in (steps, zero_point))
        y = _unfolded("SubFusion", y, offset)
    return _unfolded("MulFusion", y, Tensor.of(scale.astype(FLOAT32)))


def _packed(steps: Array, entry: QuantParam, name: str) -> Tensor:
    bits = 4 if steps.min() >= -8 and steps.max() < 8 else 8
    tensor = Tensor(name)
    store_integers(tensor, steps.astype(np.int8), (entry._replace(num_bits=bits, inited=True),))
    return tensor


def _unfolded(op: str, *operands: Tensor) -> Tensor:
    graph = emit.graph()
    node = make_node(op, operands, [Tensor()], {}, graph.fresh_name(op))
    return graph.insert(node, folds=False)[0]
