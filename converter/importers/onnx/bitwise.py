"""Operations on bits, for which there is no primitive, as integer arithmetic."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.narrowing import Narrowing
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.schema.dtypes import INT64

_FOLDS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}


def _places(x: Tensor) -> Tensor:
    """What each bit is worth. In a signed type the last is negative."""
    dtype = Narrowing().type_for(x.dtype)
    return emit.const((1 << np.arange(8 * dtype.itemsize, dtype=np.uint64)).astype(dtype), x.dtype)


def _bits(x: Tensor) -> Tensor:
    """A last axis of zeros and ones."""
    x, places = emit.unsqueeze(x, [-1]), _places(x)
    if x.dtype.kind == "u":
        return x / places % 2
    lower = x // emit.cut(places, 0, 0, -1) % 2
    return emit.concat([lower, emit.cast(x < 0, x.dtype)], -1)


@reg_onnx_import(*_FOLDS)
def combine(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    if a.data is not None and b.data is not None:
        return emit.const(_FOLDS[node.op](a.data, b.data))
    both = emit.reduce("Sum", _bits(a) * _bits(b) * _places(a), [-1])
    if node.op == "BitwiseAnd":
        return both
    either = a - both + b
    return either if node.op == "BitwiseOr" else either - both


@reg_onnx_import("BitShift")
def shift(node: OnnxNode, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    one_of("direction", direction, "LEFT", "RIGHT")
    if x.dtype == INT64:
        raise ConversionError(f"shifted bits would be lost as {x.dtype} narrows to int32")
    places = _places(x)
    last = emit.fixed_extent(places, 0) - 1 - (direction == "RIGHT" and x.dtype.kind == "i")
    within = emit.clip(count, 0, last)
    factor = emit.gather(places, emit.cast(within, np.int32), 0)
    if direction == "LEFT":
        return emit.where(emit.equal(within, count), x * factor, 0)
    sign_bits = 0 - emit.cast(x < 0, x.dtype)
    return emit.where(emit.equal(within, count), x // factor, sign_bits)
