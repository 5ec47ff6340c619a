"""QDQ, and the operators on quantised integers, as float operators between the two steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opulate.converter.control_flow import Step
from opulate.converter.onnx_import import calc, integer, move
from opulate.converter.onnx_import.activations import softmax
from opulate.converter.onnx_import.convolution import convolve
from opulate.converter.onnx_import.matrices import gemm
from opulate.converter.onnx_import.pooling import global_pool, pool
from opulate.converter.onnx_import.table import OnnxNode, one_of, reg_onnx_import
from opulate.converter.onnx_import.tape import TAPE
from opulate.converter.onnx_import.values import Value, const, record
from opulate.graph import QuantParam, Tensor
from opulate.schema.dtypes import FLOAT32, INT8, INT32, UINT8, DType, type_id_of
from opulate.schema.errors import ConversionError

ORT = "com.microsoft"
"""The domain of the operators that onnxruntime's quantiser adds."""

_NARROW_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_EXACT_IN_FLOAT32 = 1 << 24


def _grid(dtype: DType, scale: Value, zero: Value | None) -> tuple[QuantParam, ...]:
    """The entries that say the same for int8, if there are such."""
    zero = zero or const(0)
    if dtype not in (INT8, UINT8) or scale.data is None or zero.data is None or scale.rank > 1:
        return ()
    if not (np.isfinite(scale.data) & (scale.data > 0)).all():
        return ()
    zero_points = zero.data.astype(INT32).ravel() - 128 * (dtype == UINT8)
    pairs = np.broadcast(scale.data.ravel(), zero_points)
    return tuple(QuantParam(float(step), int(offset)) for step, offset in pairs)


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point as floats that broadcast against `x`."""
    parameter = calc.cast(parameter, FLOAT32)
    if block_size:
        return move.gather(parameter, move.arange(move.dim(x, axis)) / block_size, axis)
    if parameter.size == 1:
        return move.scalar(parameter)
    return parameter if parameter.rank > 1 else move.along(parameter, move.axis_of(x, axis), x.rank)


@reg_onnx_import("DequantizeLinear")
@reg_onnx_import("DequantizeLinear", domain=ORT)
def dequantize(
    node: OnnxNode,
    q: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    grid = () if block_size else _grid(q.dtype, scale, zero)
    if len(grid) == 1 and q.data is None:
        quant = (integer.entry_for(q.dtype, grid[0]),)
        if q.coded is None and q in TAPE.get().inputs:
            q.coded = Tensor(q.name, q.dims, q.dtype, quant=quant)
        if q.coded and q.coded.quant == quant:
            tensor = integer.convert_type(q.coded, FLOAT32, grid)
            TAPE.get().coarse.add(tensor)
            return Value(FLOAT32, q.shape, tensor=tensor)
    steps = calc.cast(q, FLOAT32)
    if zero:
        steps = steps - _spread(zero, q, axis, block_size)
    real = steps * _spread(scale, q, axis, block_size)
    if real.data is not None:
        real.grid, real.name = grid, q.name
    elif len(grid) == 1:
        real.tensor.quant = grid
        TAPE.get().coarse.add(real.tensor)
    return calc.cast(real, output_dtype or FLOAT32)


@reg_onnx_import("QuantizeLinear")
@reg_onnx_import("QuantizeLinear", domain=ORT)
def quantize(
    node: OnnxNode,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    one_of("precision", precision, 0, 1)
    dtype = zero.dtype if zero else output_dtype or UINT8
    if "int" not in dtype.name:
        raise ConversionError(f"a .ms model cannot compute with the type {dtype.name}")
    low, high = _NARROW_RANGES.get(dtype.name) or (
        np.iinfo(dtype.name).min,
        np.iinfo(dtype.name).max,
    )
    x = calc.cast(x, FLOAT32)
    unit = _spread(scale, x, axis, block_size)
    offset = _spread(zero or const(0), x, axis, block_size if zero else 0)
    steps = calc.rint(x / unit)
    grid = () if block_size else _grid(dtype, scale, zero)
    if len(grid) != 1 or x.data is not None:
        return calc.cast(calc.clip(steps + offset, low, high), dtype)

    quant = [integer.entry_for(dtype, grid[0])]
    # The primitive rounds halves away from zero and ONNX to even, so leave it no halves. Inside
    # the quantised part of a network that is not worth its cost: int8 kernels differ as much.
    real = x if x.tensor in TAPE.get().coarse else steps * unit
    source = integer.computed_in_int8(x.tensor, grid[0]) or real.tensor
    q = Value(dtype, x.shape)
    q.coded = integer.convert_type(source, dtype, quant)
    _decode(q)
    return q


def _decode(q: Value) -> None:
    """Compute the plain integers of `q`, for any node that reads them as just numbers."""
    assert q.coded
    scale, zero_point = q.coded.quant[0][:2]
    real = Value(FLOAT32, q.shape, tensor=integer.convert_type(q.coded, FLOAT32))
    record("Cast", [calc.rint(real / scale) + zero_point, const([type_id_of(q.dtype)])], [q], {})


def decoded_input(value: Value) -> list[Step]:
    """The steps that an input needs first, if it turned out to be quantised."""
    with TAPE.get().recording() as steps:
        if value.coded:
            TAPE.get().label = value.name
            _decode(value)
    return steps


@reg_onnx_import("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode, x: Value) -> list[Value]:
    low = calc.minimum(calc.reduce("Min", x, None), 0)
    high = calc.maximum(calc.reduce("Max", x, None), 0)
    scale = calc.where(calc.equal(high, low), 1, (high - low) / 255)
    zero = calc.rint(calc.clip(-low / scale, 0, 255))
    q = calc.clip(calc.rint(x / scale) + zero, 0, 255)
    return [calc.cast(q, UINT8), scale, calc.cast(zero, UINT8)]


@reg_onnx_import("QLinearConv")
def linear_conv(
    node: OnnxNode,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **attrs: Any,
) -> Value:
    x, w = dequantize(node, x, x_scale, x_zero), dequantize(node, w, w_scale, w_zero, axis=0)
    bias = bias and calc.cast(bias, FLOAT32) * (x_scale * w_scale)
    return quantize(node, convolve(node, x, w, bias, **attrs), scale, zero)


@reg_onnx_import("QLinearMatMul")
def linear_matmul(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    a, b = (
        dequantize(node, a, a_scale, a_zero, axis=-2),
        dequantize(node, b, b_scale, b_zero, axis=-1),
    )
    return quantize(node, calc.matmul(a, b), scale, zero, axis=-2)


def _centred(q: Value, zero: Value | None, axis: int) -> Value:
    steps = calc.cast(q, FLOAT32)
    return steps - _spread(zero, q, axis, 0) if zero else steps


def _exactly(product: Callable[[Value], Value], x: Value, gain: float) -> Value:
    """A product of integers, which multiplies magnitudes by at most `gain`, done in float32.

    Where a sum could pass 2^24 and be rounded, `x` goes in a few bits at a time.
    """
    if gain * 255 <= _EXACT_IN_FLOAT32:
        return calc.cast(product(x), INT32)
    base = 16 if gain * 16 <= _EXACT_IN_FLOAT32 else 2
    if gain * base > _EXACT_IN_FLOAT32:
        raise ConversionError("its sums are too long to be exact in float32")
    terms, weight = [], 1
    while weight * base < 256:
        higher = calc.floor(x / base)
        terms.append(calc.cast(product(x - higher * base), INT32) * weight)
        x, weight = higher, weight * base
    return calc.total([*terms, calc.cast(product(x), INT32) * weight])


def _gain(w: Value, summed: list[int]) -> float:
    if w.data is None:
        return 255.0 * float(np.prod([w.extent(axis) for axis in summed]))
    return float(np.abs(w.data).sum(tuple(summed), np.float64).max(initial=0))


@reg_onnx_import("MatMulInteger")
def integer_matmul(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    w = _centred(b, b_zero, -1)
    gain = _gain(w, [-2 if w.rank > 1 else 0])
    return _exactly(lambda x: calc.matmul(x, w), _centred(a, a_zero, -2), gain)


@reg_onnx_import("ConvInteger")
def integer_conv(
    node: OnnxNode,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attrs: Any,
) -> Value:
    w = _centred(w, w_zero, 0)
    gain = _gain(w, list(range(1, w.rank)))
    return _exactly(lambda part: convolve(node, part, w, **attrs), _centred(x, x_zero, 1), gain)


@reg_onnx_import("QLinearAdd", "QLinearMul", domain=ORT)
def linear_pair(node: OnnxNode, *inputs: Value) -> Value:
    a, b = dequantize(node, *inputs[:3]), dequantize(node, *inputs[3:6])
    return quantize(node, a + b if node.op == "QLinearAdd" else a * b, *inputs[6:])


@reg_onnx_import("QLinearSigmoid", "QLinearLeakyRelu", domain=ORT)
def linear_activation(node: OnnxNode, *inputs: Value, alpha: float = 0.01) -> Value:
    kind = "SIGMOID" if node.op == "QLinearSigmoid" else "LEAKY_RELU"
    y = calc.activation(kind, dequantize(node, *inputs[:3]), alpha=alpha)
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearSoftmax", domain=ORT)
def linear_softmax(node: OnnxNode, *inputs: Value, opset: int, axis: int = -1) -> Value:
    as_softmax = replace(node, op="Softmax", opset=opset)
    y = softmax(as_softmax, dequantize(node, *inputs[:3]), axis=axis)
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearAveragePool", "QLinearGlobalAveragePool", domain=ORT)
def linear_pool(node: OnnxNode, *inputs: Value, channels_last: int = 0, **attrs: Any) -> Value:
    one_of("channels_last", channels_last, 0)
    x = dequantize(node, *inputs[:3])
    y = global_pool(node, x) if "Global" in node.op else pool(node, x, **attrs)[0]
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearConcat", domain=ORT)
def linear_concat(node: OnnxNode, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize(node, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(node, move.concat(parts, axis), scale, zero)


@reg_onnx_import("QGemm", domain=ORT)
def linear_gemm(
    node: OnnxNode, *inputs: Value, alpha: float = 1.0, transa: int = 0, transb: int = 0
) -> Value:
    a, b = dequantize(node, *inputs[:3]), dequantize(node, *inputs[3:6], axis=1 - transb)
    bias = inputs[6] if len(inputs) > 6 else None
    bias = bias and calc.cast(bias, FLOAT32) * (inputs[1] * inputs[4] * alpha)
    y = gemm(node, a, b, bias, alpha=alpha, transa=transa, transb=transb)
    return quantize(node, y, *inputs[7:]) if len(inputs) > 7 else y
