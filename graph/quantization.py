"""Quantised weights: their scales, their channel axis, and the values that a node reads."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from opulate.base.errors import ModelError
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor, has_scale, is_clustered
from opulate.graph.weights import bitfields
from opulate.graph.weights.storage import QuantParam, Stored, decode, is_compressed
from opulate.registry import Quantization
from opulate.registry.encoding import Encoding
from opulate.schema.dtypes import FLOAT32, Array, computed_as

WEIGHT_QUANTIZED = ("QUANT_WEIGHT", "WeightQuant")
FULLY_QUANTIZED = ("QUANT_ALL", "AwareTraining", "PostTraining")

LARGEST_BIAS = 1 << 30  # leaves the other half of an int32 accumulator to the products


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
    constants = [t.data if t.is_constant and t.size <= 16 else None for t in node.inputs]
    axis = node.params.channel_axis(position, shape, constants) if len(shape) > 1 else 0
    # The runtime takes a file with no version for an old one, but recent converters write those.
    old_axis = _old_axis(node, axis % max(len(shape), 1) == len(shape) - 1)
    is_old = _is_before(version, (1, 8) if node.op == "Conv2dTransposeFusion" else (1, 6))
    for candidate in (old_axis, axis) if is_old else (axis, old_axis, 0):
        if -len(shape) <= candidate < len(shape) and shape[candidate] == count:
            return candidate % len(shape)
    raise ModelError(
        f"{tensor} has {count} quantisation entries, but axis {axis} of its shape {list(shape)} "
        "should have one for each index"
    )


def _old_axis(node: Node, is_last_now: bool) -> int:
    return int(node.op == "MatMulFusion" and is_last_now)


def _is_before(version: str | None, release: tuple[int, int]) -> bool:
    """Whether `version` names a release, and an earlier one."""
    found = re.fullmatch(r"MindSpore Lite (\d{1,4})\.(\d{1,4})\b.*", version or "")
    return found is not None and (int(found[1]), int(found[2])) < release


def float_values(tensor: Tensor, axis: int | None, *, dequantize: bool) -> Array:
    """A constant as a float node reads it."""
    data = tensor.data
    assert data is not None and tensor.stored is not None
    if tensor.stored.clusters is not None and is_clustered(tensor):
        index = data.view(np.uint8) ^ np.uint8(128)  # q + 128
        if index.max(initial=0) >= tensor.stored.clusters.size:
            raise ModelError(f"{tensor} refers to a cluster past its {tensor.stored.clusters.size}")
        return np.asarray(tensor.stored.clusters[index], FLOAT32)
    quant = quantization_of(tensor, axis) if dequantize else None
    if quant is None:
        return data.astype(computed_as(data.dtype), copy=False)
    if axis is None and len(quant.scale) > 1:
        raise ModelError(f"{tensor} is quantised per channel, but no node tells along which axis")
    values = quant.dequantize(data)
    if axis is None:
        return values  # the runtime ignores the corrections of a single entry
    gain, shift = _corrections(tensor)
    values *= quant.aligned(gain, data.ndim)
    values += quant.aligned(shift, data.ndim)
    return values


def _corrections(tensor: Tensor) -> tuple[Array, Array]:
    gain = np.array([q.var_corr if 0 <= q.var_corr <= 10 else 1 for q in tensor.quant], FLOAT32)
    return gain, np.array([q.mean_corr for q in tensor.quant], FLOAT32)


def encoding_of(tensor: Tensor, axis: int | None, *, dequantize: bool) -> Encoding | None:
    """What gives `float_values` of int8 or float16 data, but for rounding."""
    if tensor.dtype == np.float16 and not has_scale(tensor):
        return codes_of(tensor)
    is_plain_int8 = dequantize and tensor.dtype == np.int8 and not is_clustered(tensor)
    quant = quantization_of(tensor, axis) if is_plain_int8 else None
    if quant is None or (axis is None and len(quant.scale) > 1):
        return None
    correction, shift = (1, 0) if axis is None else _corrections(tensor)
    scales, rank = quant.scale * correction, len(tensor.shape)
    if np.any((scales == 0) & (shift != 0)):
        return None
    zero_points = quant.zero_point - shift / np.where(scales, scales, 1)
    aligned = quant.aligned(scales, rank), quant.aligned(zero_points, rank)
    return codes_of(tensor).scaled(*aligned)


def codes_of(tensor: Tensor) -> Encoding:
    """A constant of int8 or float16, with no scale. If it is bit-packed, it stays so."""
    if tensor.stored and is_bit_packed(tensor):
        read = partial(decode, tensor.stored, tensor.shape, tensor.dtype, tensor.quant)
        return Encoding.of(read, tensor.shape, tensor.quant[0].num_bits)
    codes = np.asarray(tensor.data)
    is_narrow = codes.itemsize == 1 and tensor.quant[0].num_bits <= 4
    bits = 4 if is_narrow and codes.min() >= -8 and codes.max() < 8 else 8 * codes.itemsize
    return Encoding.of(lambda: codes, codes.shape, bits)


def is_bit_packed(tensor: Tensor) -> bool:
    """Whether a constant's bytes hold fields of under 8 bits, which are quick to unpack."""
    if not (tensor.stored and tensor.quant) or tensor.stored.is_huffman_coded:
        return False
    is_narrow = tensor.dtype == np.int8 and 0 < tensor.quant[0].num_bits < 8
    return is_narrow and tensor.stored.compression in ("NONE", "BITPACKING")


def symmetric(
    values: Array, axis: int | None, bits: int = 8, least_scale: Array | float = 0.0
) -> tuple[Array, tuple[QuantParam, ...]]:
    """`values` as integers around a zero point of 0, with one entry for each index of `axis`."""
    top = (1 << bits - 1) - 1
    others = tuple(a for a in range(values.ndim) if a != axis)
    largest = np.abs(values).max(others, keepdims=True, initial=0)
    scale = np.maximum(largest.ravel() / top, least_scale).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    integers = np.rint(values / scale.reshape(largest.shape)).clip(-top, top)
    entries = tuple(QuantParam(s, 0, num_bits=bits, inited=True) for s in scale.tolist())
    return integers.astype(np.int8 if bits <= 8 else np.int16), entries


def store_integers(tensor: Tensor, integers: Array, entries: tuple[QuantParam, ...]) -> None:
    """Make `tensor` hold `integers`, bit-packed if the width that `entries` state is an odd one."""
    tensor.quant, tensor.stored = (), None
    tensor.data = integers
    tensor.quant = entries
    assert tensor.stored is not None
    if is_compressed(tensor.stored, tensor.dtype, entries):
        tensor.stored = Stored(bitfields.pack(integers, entries[0].num_bits), "BITPACKING")


def is_weight_quantized(node: Node, version: str | None) -> bool:
    """Whether a float node dequantises its constants."""
    if node.quant_type != "QUANT_NONE":
        return True
    # Early converters left the node unmarked, and marked the entries instead.
    marked = [tensor for tensor in node.inputs if tensor.quant and tensor.quant[0].inited]
    is_early = not version or _is_before(version, (1, 3))
    return is_early and bool(marked) and all(tensor.is_constant for tensor in marked)
