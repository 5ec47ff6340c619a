"""QDQ, and the operators on quantised integers, as float operators between the two steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.onnx.activations import softmax
from opulate.converter.importers.onnx.convolution import convolve
from opulate.converter.importers.onnx.graph import current
from opulate.converter.importers.onnx.matrices import gemm
from opulate.converter.importers.onnx.pooling import global_pool, pool
from opulate.converter.importers.onnx.table import ORT, OnnxNode, one_of, reg_onnx_import
from opulate.graph import QuantParam, Tensor
from opulate.graph.edit.emit import make_node
from opulate.schema.dtypes import FLOAT32, INT8, INT32, UINT8, UNRANKED, DType, type_id_of

_NARROW_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
_EXACT_IN_FLOAT32 = 1 << 24


def _grid(dtype: DType, scale: Tensor, zero: Tensor | None) -> tuple[QuantParam, ...]:
    """The entries that say the same for int8, if there are such."""
    zero = zero or emit.const(0)
    if dtype not in (INT8, UINT8) or scale.data is None or zero.data is None or (scale.ndim > 1):
        return ()
    if not (np.isfinite(scale.data) & (scale.data > 0)).all():
        return ()
    zero_points = zero.data.astype(INT32).ravel() - 128 * (dtype == UINT8)
    pairs = np.broadcast(scale.data.ravel(), zero_points)
    return tuple(QuantParam(float(step), int(offset)) for step, offset in pairs)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point as floats that broadcast against `x`."""
    parameter = emit.cast(parameter, FLOAT32)
    if block_size:
        return emit.gather(parameter, emit.arange(emit.dim(x, axis)) / block_size, axis)
    if emit.known_size(parameter) == 1:
        return emit.scalar(parameter)
    return parameter if parameter.ndim > 1 else emit.along(parameter, emit.axis_of(x, axis), x.ndim)


@reg_onnx_import("DequantizeLinear")
@reg_onnx_import("DequantizeLinear", domain=ORT)
def dequantize(
    node: OnnxNode,
    q: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    grid = () if block_size else _grid(q.dtype, scale, zero)
    if len(grid) == 1 and (lookup := current().looked_up.get(q)):  # the table keeps its scale
        table = dequantize(node, lookup.inputs[0], scale, zero)
        return emit.cast(emit.add("Gather", table, *lookup.inputs[1:]), output_dtype or FLOAT32)
    is_coded = len(grid) == 1 and q.data is None
    if is_coded and (codes := _codes_of(q, grid[0])):
        return emit.cast(_dequantized(codes), output_dtype or FLOAT32)
    steps = current().uncast.get(q) or emit.cast(q, FLOAT32)
    if zero:
        steps = steps - _spread(zero, q, axis, block_size)
    real = steps * _spread(scale, q, axis, block_size)
    if real.data is not None:
        real.quant, real.name = grid, q.name
    elif is_coded:
        real = _dequantized(emit.quantize(real, grid[0]))
    return emit.cast(real, output_dtype or FLOAT32)


@reg_onnx_import("QuantizeLinear")
@reg_onnx_import("QuantizeLinear", domain=ORT)
def quantize(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    one_of("precision", precision, 0, 1)
    dtype = zero.dtype if zero else output_dtype or UINT8
    if "int" not in dtype.name:
        raise ConversionError(f"a .ms model cannot compute with the type {dtype.name}")
    low, high = _NARROW_RANGES.get(dtype.name) or (
        np.iinfo(dtype.name).min,
        np.iinfo(dtype.name).max,
    )
    x = emit.cast(x, FLOAT32)
    unit = _spread(scale, x, axis, block_size)
    offset = _spread(zero or emit.const(0), x, axis, block_size if zero else 0)
    steps = emit.rint(x / unit)
    grid = () if block_size else _grid(dtype, scale, zero)
    if len(grid) != 1 or x.data is not None:
        q = emit.cast(steps := emit.clip(steps + offset, low, high), dtype)
        current().uncast[q] = steps
        return q

    # The primitive rounds halves away from zero and ONNX to even, so leave it no halves. Inside
    # the quantised part of a network that is not worth its cost: int8 kernels differ as much.
    codes = emit.quantize(x if x in current().coarse else steps * unit, grid[0])
    q = emit.cast(_steps_of(codes, dtype), dtype)
    current().coded[q] = codes
    return q


def _entry_for(dtype: DType, entry: QuantParam) -> QuantParam:
    """The entry for `dtype` that stands for the same reals as an int8 one."""
    return entry._replace(zero_point=entry.zero_point + 128 * (dtype == UINT8))


def _codes_of(q: Tensor, entry: QuantParam) -> Tensor | None:
    """The plain integers `q` as int8 with that scale, if they are at hand so."""
    graph = current()
    if q not in graph.coded and q in graph.inputs:
        outer = Tensor(q.name, UNRANKED, q.dtype, quant=(_entry_for(q.dtype, entry),))
        graph.coded[q] = graph.declare(outer, graph.spec(q).shape)
    codes = graph.coded.get(q)
    if codes is None or codes.quant != (_entry_for(codes.dtype, entry),):
        return None
    return codes if codes.dtype == INT8 else emit.quantize(codes, entry)


def _dequantized(codes: Tensor) -> Tensor:
    real = emit.dequantize(codes)
    current().coarse.add(real)
    return real


def _steps_of(codes: Tensor, dtype: DType) -> Tensor:
    """As floats, the numbers that `dtype` has for `codes`, for a node that reads no scale."""
    entry = codes.quant[0] if codes.dtype == dtype else _entry_for(dtype, codes.quant[0])
    return emit.rint(emit.dequantize(codes) / entry.scale) + entry.zero_point


def as_input(q: Tensor) -> Tensor:
    """What the model takes for `q`. If that is quantised, steps at the front now compute `q`."""
    graph = current()
    if (codes := graph.coded.get(q)) is None:
        return q
    graph.label, q.name = q.name, ""
    with graph.block() as steps:
        operands = _steps_of(codes, q.dtype), emit.const([type_id_of(q.dtype)])
        graph.insert(make_node("Cast", operands, [q], {}, graph.fresh_name()), folds=False)
    graph.steps[:0] = steps
    return codes


def as_output(q: Tensor) -> Tensor:
    """`q`, with its scale if it has one."""
    codes = current().coded.get(q, q)
    if codes.dtype == q.dtype:
        return codes
    return emit.quantize(codes, _entry_for(q.dtype, codes.quant[0]), q.dtype)


@reg_onnx_import("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode, x: Tensor) -> list[Tensor]:
    low = emit.minimum(emit.reduce("Min", x, None), 0)
    high = emit.maximum(emit.reduce("Max", x, None), 0)
    scale = emit.where(emit.equal(high, low), 1, (high - low) / 255)
    zero = emit.rint(emit.clip(-low / scale, 0, 255))
    q = emit.clip(emit.rint(x / scale) + zero, 0, 255)
    results = emit.cast(q, UINT8), scale, emit.cast(zero, UINT8)
    current().roundings[results] = x
    return list(results)


@reg_onnx_import("QLinearConv")
def linear_conv(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    x, w = dequantize(node, x, x_scale, x_zero), dequantize(node, w, w_scale, w_zero, axis=0)
    bias = bias and emit.cast(bias, FLOAT32) * (x_scale * w_scale)
    return quantize(node, convolve(node, x, w, bias, **attrs), scale, zero)


@reg_onnx_import("QLinearMatMul")
def linear_matmul(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    a, b = (
        dequantize(node, a, a_scale, a_zero, axis=-2),
        dequantize(node, b, b_scale, b_zero, axis=-1),
    )
    return quantize(node, emit.matmul(a, b), scale, zero, axis=-2)


def _centred(q: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    # A device cannot cast int8, but it can dequantise it.
    codes = _codes_of(q, QuantParam(1.0, 0)) if q.dtype == INT8 else None
    steps = emit.dequantize(codes) if codes else emit.cast(q, FLOAT32)
    return steps - _spread(zero, q, axis, 0) if zero else steps


def _exactly(product: Callable[[Tensor], Tensor], x: Tensor, gain: float) -> Tensor:
    """A product of integers, which multiplies magnitudes by at most `gain`, done in float32.

    Where a sum could pass 2^24 and be rounded, `x` goes in a few bits at a time.
    """
    if gain * 255 <= _EXACT_IN_FLOAT32:
        return emit.cast(product(x), INT32)
    base = 16 if gain * 16 <= _EXACT_IN_FLOAT32 else 2
    if gain * base > _EXACT_IN_FLOAT32:
        raise ConversionError("its sums are too long to be exact in float32")
    terms, weight = [], 1
    while weight * base < 256:
        higher = emit.floor(x / base)
        terms.append(emit.cast(product(x - higher * base), INT32) * weight)
        x, weight = higher, weight * base
    return emit.total([*terms, emit.cast(product(x), INT32) * weight])


def _gain(w: Tensor, summed: list[int]) -> float:
    if w.data is None:
        return 255.0 * float(np.prod([emit.fixed_extent(w, axis) for axis in summed]))
    return float(np.abs(w.data).sum(tuple(summed), np.float64).max(initial=0))


@reg_onnx_import("MatMulInteger")
def integer_matmul(
    node: OnnxNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    w = _centred(b, b_zero, -1)
    gain = _gain(w, [-2 if w.ndim > 1 else 0])
    return _exactly(lambda x: emit.matmul(x, w), _centred(a, a_zero, -2), gain)


@reg_onnx_import("ConvInteger")
def integer_conv(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    w = _centred(w, w_zero, 0)
    gain = _gain(w, list(range(1, w.ndim)))
    return _exactly(lambda part: convolve(node, part, w, **attrs), _centred(x, x_zero, 1), gain)


@reg_onnx_import("QLinearAdd", "QLinearMul", domain=ORT)
def linear_pair(node: OnnxNode, *inputs: Tensor) -> Tensor:
    a, b = dequantize(node, *inputs[:3]), dequantize(node, *inputs[3:6])
    return quantize(node, a + b if node.op == "QLinearAdd" else a * b, *inputs[6:])


@reg_onnx_import("QLinearSigmoid", "QLinearLeakyRelu", domain=ORT)
def linear_activation(node: OnnxNode, *inputs: Tensor, alpha: float = 0.01) -> Tensor:
    kind = "SIGMOID" if node.op == "QLinearSigmoid" else "LEAKY_RELU"
    y = emit.activation(kind, dequantize(node, *inputs[:3]), alpha=alpha)
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearSoftmax", domain=ORT)
def linear_softmax(node: OnnxNode, *inputs: Tensor, opset: int, axis: int = -1) -> Tensor:
    as_softmax = replace(node, op="Softmax", opset=opset)
    y = softmax(as_softmax, dequantize(node, *inputs[:3]), axis=axis)
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearAveragePool", "QLinearGlobalAveragePool", domain=ORT)
def linear_pool(node: OnnxNode, *inputs: Tensor, channels_last: int = 0, **attrs: Any) -> Tensor:
    one_of("channels_last", channels_last, 0)
    x = dequantize(node, *inputs[:3])
    y = global_pool(node, x) if "Global" in node.op else pool(node, x, **attrs)[0]
    return quantize(node, y, *inputs[3:])


@reg_onnx_import("QLinearConcat", domain=ORT)
def linear_concat(
    node: OnnxNode, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int
) -> Tensor:
    parts = [dequantize(node, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(node, emit.concat(parts, axis), scale, zero)


@reg_onnx_import("QGemm", domain=ORT)
def linear_gemm(
    node: OnnxNode, *inputs: Tensor, alpha: float = 1.0, transa: int = 0, transb: int = 0
) -> Tensor:
    a, b = dequantize(node, *inputs[:3]), dequantize(node, *inputs[3:6], axis=1 - transb)
    bias = inputs[6] if len(inputs) > 6 else None
    bias = bias and emit.cast(bias, FLOAT32) * (inputs[1] * inputs[4] * alpha)
    y = gemm(node, a, b, bias, alpha=alpha, transa=transa, transb=transb)
    return quantize(node, y, *inputs[7:]) if len(inputs) > 7 else y
