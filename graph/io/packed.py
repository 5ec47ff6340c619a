"""MatmulFusionPacked, whose weight is tiled for Arm. As upstream, we read it as MatMulFusion."""

from __future__ import annotations

import math

import numpy as np

from opulate.base.errors import ModelError
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.graph.weights.storage import Stored, is_compressed
from opulate.registry import Primitive
from opulate.schema.dtypes import FLOAT32, INT8
from opulate.schema.idl import ms_schema

PACKED = "Custom:MatmulFusionPacked"

_TILES = {FLOAT32: (8, 1), INT8: (16, 4)}
"""The columns and the depth of one tile."""


def unpack(node: Node, done: set[Tensor]) -> None:
    """Make `node` a MatMulFusion. `done` has the weights that other nodes have put in order."""
    is_transposed = bool(_number(node, "transpose_b"))
    kinds = {number: name for name, number in ms_schema().enums["ActivationType"].numbers.items()}
    if (kind := kinds.get(_number(node, "activation_type"))) is None:
        raise ModelError(f"activation_type: {_number(node, 'activation_type')} is no activation")
    attrs = {"transpose_a": bool(_number(node, "transpose_a")), "transpose_b": is_transposed}
    inputs = node.inputs[:-1] if node.quant_type == "QUANT_DYNAMIC" else node.inputs  # its sums
    if len(inputs) < 2:
        raise ModelError(f"expected a packed weight among its {len(node.inputs)} inputs")
    if (weight := inputs[1]) not in done:
        weight.stored = _in_order(weight, is_transposed)
        done.add(weight)
    node.primitive = Primitive("MatMulFusion", {**attrs, "activation_type": kind})
    node.inputs = inputs


def _number(node: Node, name: str) -> int:
    text = node.primitive.attrs.get(name, b"")
    if not text.isdigit() or len(text) > 10:
        raise ModelError(f"{name}: expected a number in decimal, found {text[:20]!r}")
    return int(text)


def _in_order(weight: Tensor, is_transposed: bool) -> Stored:
    stored, shape = weight.stored, weight.shape
    if (
        not stored
        or is_compressed(stored, weight.dtype, weight.quant)
        or weight.dtype not in _TILES
    ):
        raise ModelError(f"{weight} must be a plain constant of float32 or int8")
    if len(shape) < 2 or min(shape) < 1:
        raise ModelError(f"{weight} must hold matrices, found the shape {list(shape)}")
    (wide, deep), batch = _TILES[weight.dtype], math.prod(shape[:-2])
    columns, depth = shape[-2:] if is_transposed else shape[:-3:-1]
    across, down = -(-columns // wide), -(-depth // deep)
    needed = batch * across * wide * down * deep * weight.dtype.itemsize
    if stored.raw.size != needed:
        raise ModelError(
            f"packed, {weight} has {needed:,} bytes, but its data has {stored.raw.size:,}"
        )
    tiles = stored.raw.view(weight.dtype).reshape(batch, across, down, wide, deep)
    rows = tiles.swapaxes(2, 3).reshape(batch, across * wide, down * deep)[:, :columns, :depth]
    raw = np.frombuffer((rows if is_transposed else rows.swapaxes(1, 2)).tobytes(), np.uint8)
    return Stored(raw)
