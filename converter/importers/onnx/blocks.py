"""onnxruntime's weights of a few bits, with a scale for each block."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.weights import widened
from opulate.converter.importers.onnx.table import ORT, RULES, OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT8, UINT8, Array


def _unpacked(packed: Array, bits: int) -> Array:
    """The fields along the last axis, the lowest bits first, less the middle of their range."""
    fields: Array = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & np.uint8(
        (1 << bits) - 1
    )
    return (fields.reshape(*packed.shape[:-1], -1) - np.uint8(1 << bits - 1)).view(INT8)


def _real(steps: Array, scales: Array, zeros: Array, block_size: int, name: str) -> Tensor:
    """`steps` as real numbers. The last axis of the other two counts its blocks."""
    *lead, depth = steps.shape
    blocks = -(-depth // block_size)
    steps = np.pad(steps, [(0, 0)] * len(lead) + [(0, blocks * block_size - depth)])
    scales, zeros = (x[..., :blocks, None] for x in (scales, zeros))
    weight = widened(steps.reshape(*lead, blocks, block_size), scales, zeros, name)
    return emit.cut(emit.reshape(weight, [*lead, -1]), len(lead), 0, depth)


@reg_onnx_import("MatMulNBits", domain=ORT)
def block_matmul(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    order: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The weight is [n, blocks, bytes]. Its zero points are packed alike, or are HQQ's floats."""
    one_of("bits", bits, 2, 4, 8)
    emit.require(not order, "g_idx is not supported")
    steps = _unpacked(emit.values(w, "the weight").reshape(n, -1), bits)[:, :k]
    zero: Array = np.zeros(1, INT8)
    if zeros:
        zero = emit.values(zeros, "the zero points").reshape(n, -1)
        zero = _unpacked(zero, bits) if zero.dtype == UINT8 else zero.astype("f4") - 2 ** (bits - 1)
    scale = emit.values(scales, "the scales").reshape(n, -1)
    y = emit.matmul(x, _real(steps, scale, zero, block_size, w.name), transpose_b=True)
    return y + bias if bias else y


@RULES(f"{ORT}.GatherBlockQuantized", yields=True)
def block_gather(
    node: OnnxNode,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    one_of("bits", bits, 2, 4, 8)
    middle = 8 * (table.dtype.name == "uint4")

    def steps_of(x: Tensor) -> Array:
        values = emit.values(x, "the table")
        values = _unpacked(values, bits) if x.dtype == UINT8 else values.astype(INT8) - middle
        return np.moveaxis(values, quantize_axis, -1)

    zero = steps_of(zeros) if zeros else np.full(1, -middle, INT8)
    scale = np.moveaxis(emit.values(scales, "the scales"), quantize_axis, -1)
    real = emit.move_axis(
        _real(steps_of(table), scale, zero, block_size, table.name), -1, quantize_axis
    )
    return emit.gather(real, emit.from_front(indices, emit.dim(real, gather_axis)), gather_axis)
