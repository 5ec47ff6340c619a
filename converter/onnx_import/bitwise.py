"""Operations on bits, for which there is no primitive, as integer arithmetic."""

from __future__ import annotations

import numpy as np

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.onnx_import.values import Value, const, stored_as
from opulate.schema.errors import ConversionError

_FOLDS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}


def _places(x: Value) -> Value:
    """What each bit is worth. In a signed type the last is negative."""
    dtype = stored_as(x.dtype)
    return const((1 << np.arange(8 * dtype.itemsize, dtype=np.uint64)).astype(dtype), x.dtype)


def _bits(x: Value) -> Value:
    """A last axis of zeros and ones."""
    x, places = move.unsqueeze(x, [-1]), _places(x)
    if x.dtype.kind == "u":
        return x / places % 2
    lower = x // move.cut(places, 0, 0, -1) % 2
    return move.concat([lower, calc.cast(x < 0, x.dtype)], -1)


@reg_onnx_import(*_FOLDS)
def combine(node: OnnxNode, a: Value, b: Value) -> Value:
    if a.data is not None and b.data is not None:
        return const(_FOLDS[node.op](a.data, b.data))
    both = calc.reduce("Sum", _bits(a) * _bits(b) * _places(a), [-1])
    if node.op == "BitwiseAnd":
        return both
    either = a - both + b
    return either if node.op == "BitwiseOr" else either - both


@reg_onnx_import("BitShift")
def shift(node: OnnxNode, x: Value, count: Value, *, direction: str) -> Value:
    one_of("direction", direction, "LEFT", "RIGHT")
    if stored_as(x.dtype) != x.dtype:
        raise ConversionError(f"shifted bits would be lost as {x.dtype} narrows to int32")
    places = _places(x)
    last = places.extent(0) - 1 - (direction == "RIGHT" and x.dtype.kind == "i")
    within = calc.clip(count, 0, last)
    factor = move.gather(places, calc.cast(within, np.int32), 0)
    if direction == "LEFT":
        return calc.where(calc.equal(within, count), x * factor, 0)
    sign_bits = 0 - calc.cast(x < 0, x.dtype)
    return calc.where(calc.equal(within, count), x // factor, sign_bits)
