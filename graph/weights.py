"""What a constant means to the node that reads it: floats, or integers with their scales."""

from __future__ import annotations

import numpy as np

from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.registry import Quantization
from opulate.schema.dtypes import FLOAT32, Array, computed_as
from opulate.schema.errors import ModelError

WEIGHT_QUANTIZED = ("QUANT_WEIGHT", "WeightQuant")
FULLY_QUANTIZED = ("QUANT_ALL", "AwareTraining", "PostTraining")


def has_scale(tensor: Tensor) -> bool:
    """Whether `tensor` holds integers that stand for reals. Old files put blank entries on all."""
    if not tensor.quant or tensor.dtype.kind not in "iu":
        return False
    is_blank = len(tensor.quant) == 1 and tensor.quant[0][:2] == (1, 0)
    return tensor.dtype.itemsize == 1 or not is_blank


def quantization_of(tensor: Tensor, axis: int | None = None) -> Quantization | None:
    if not has_scale(tensor):
        return None
    scale = np.array([entry.scale for entry in tensor.quant], np.float64)
    if not np.isfinite(scale).all():
        raise ModelError(f"{tensor} has a quantisation scale that is not finite")
    zero_point = np.array([entry.zero_point for entry in tensor.quant], np.int32)
    return Quantization(scale, zero_point, axis if len(scale) > 1 else None)


def channel_axis(node: Node, position: int, version: str | None) -> int | None:
    """The axis with a quantisation entry per index. It follows from the node that reads it."""
    tensor = node.inputs[position]
    count, shape = len(tensor.quant), tensor.shape
    if count < 2 or not has_scale(tensor):
        return None
    constants = [t.data if t.size <= 16 else None for t in node.inputs]
    axis = node.params.channel_axis(position, shape, constants) if len(shape) > 1 else 0
    for candidate in (axis, 0):
        if shape and shape[candidate] == count:
            return candidate % len(shape)
    raise ModelError(
        f"{tensor} has {count} quantisation entries, but axis {axis} of its shape {list(shape)} "
        "should have one for each index"
    )


def float_values(tensor: Tensor, axis: int | None, *, dequantize: bool) -> Array:
    """A constant as a float node reads it."""
    data = tensor.data
    assert data is not None and tensor.stored is not None
    if tensor.stored.clusters is not None and not tensor.quant and data.dtype == np.int8:
        index = data.astype(np.intp) + 128
        if index.max(initial=0) >= tensor.stored.clusters.size:
            raise ModelError(f"{tensor} refers to a cluster past its {tensor.stored.clusters.size}")
        return np.asarray(tensor.stored.clusters[index], FLOAT32)
    quant = quantization_of(tensor, axis) if dequantize else None
    if quant is None:
        return data.astype(computed_as(data.dtype), copy=False)
    values = quant.dequantize(data)
    if axis is None:
        return values  # the runtime ignores the corrections of a single entry
    gain = np.array([q.var_corr if 0 <= q.var_corr <= 10 else 1 for q in tensor.quant], FLOAT32)
    shift = np.array([q.mean_corr for q in tensor.quant], FLOAT32)
    corrected: Array = values * quant.aligned(gain, data.ndim) + quant.aligned(shift, data.ndim)
    return corrected


def is_weight_quantized(node: Node, version: str | None) -> bool:
    """Whether a float node dequantises its constants."""
    return node.quant_type != "QUANT_NONE" or any(
        tensor.quant[0].inited for tensor in node.inputs if tensor.quant and tensor.is_constant
    )
