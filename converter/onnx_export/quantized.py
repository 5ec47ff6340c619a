"""Quantised tensors, as the QuantizeLinear and DequantizeLinear pairs that ONNX runtimes fuse."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import OnnxGraph, Packed, Value
from opulate.converter.onnx_export.idioms import clip, reduce, round_away
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.graph import Model, Node, quantization
from opulate.kernels.operators.quantize import (
    FARTHEST_ZERO_POINT,
    FLAT_RANGE,
    DynamicQuantParameter,
    FakeQuantParameter,
    QuantDTypeCastParameter,
)
from opulate.registry import Quantization, TensorSpec
from opulate.schema.dtypes import FLOAT32, INT8, INT32, UINT8, DType, computed_as, dtype_of


def packed_form(node: Node, position: int, spec: TensorSpec, model: Model) -> Packed | None:
    """The file's smaller form of a float constant, if plain arithmetic restores it."""
    tensor = node.inputs[position]
    if spec.dtype != FLOAT32 or tensor.dtype.itemsize >= 4 or (stored := tensor.data) is None:
        return None
    quant = quantization.quantization_of(
        tensor, quantization.channel_axis(node, position, model.version)
    )
    if quant is None:
        return Packed(stored, None) if np.array_equal(stored, spec.value) else None
    if np.array_equal(quant.dequantize(stored), spec.value):
        return Packed(stored, quant)
    if quant.axis is None:
        return None
    gain, shift = np.array([(entry.var_corr, entry.mean_corr) for entry in tensor.quant]).T
    quant = replace(quant, scale=quant.scale * gain)
    error = quant.dequantize(stored) + quant.aligned(shift, stored.ndim) - spec.value
    is_rounding = np.abs(error).max(initial=0) <= 1e-6 * np.abs(spec.value).max(initial=0)
    return Packed(stored, quant, shift=shift) if is_rounding else None


def dequantize(x: Value, quant: Quantization | None, *, is_qdq: bool = True) -> Value:
    graph = x.graph
    if x.real or quant is None:
        return x.real or x
    if x.data is not None:
        y = graph.constant(quant.dequantize(x.data))
        y.label, y.packed = x.label, Packed(x.data, quant, is_qdq and _suits_qdq(quant, x.dtype))
        return y
    if _suits_qdq(quant, x.dtype):
        return graph.op("DequantizeLinear", x, *scale_and_zero(quant, x.dtype))
    return (graph.cast(x, FLOAT32) - int(quant.zero_point[0])) * float(quant.scale[0])


def quantize(x: Value, spec: TensorSpec) -> Value:
    """`x` with the type and scale of `spec`, if it has one. ONNX rounds halves to even."""
    graph, quant = x.graph, spec.quant
    if quant is None:
        return x
    x = graph.cast(x, FLOAT32)
    if _suits_qdq(quant, spec.dtype):
        return graph.op("QuantizeLinear", x, *scale_and_zero(quant, spec.dtype))
    steps = round_away(x / float(quant.scale[0])) + int(quant.zero_point[0])
    bounds = np.iinfo(spec.dtype.name)
    return graph.cast(clip(steps, bounds.min, bounds.max), spec.dtype)


def _suits_qdq(quant: Quantization, dtype: DType) -> bool:
    if dtype == INT32:
        return not quant.zero_point.any()
    if dtype not in (INT8, UINT8) or quant.scale.min() <= 0:
        return False
    return bool(np.array_equal(quant.zero_point.astype(dtype), quant.zero_point))


def scale_and_zero(quant: Quantization, dtype: DType) -> list[Any]:
    shape = () if quant.axis is None else (-1,)
    return [
        quant.scale.astype(FLOAT32).reshape(shape),
        quant.zero_point.astype(dtype).reshape(shape),
    ]


@reg_onnx_export(QuantDTypeCastParameter)
def quant_cast(
    params: QuantDTypeCastParameter, graph: OnnxGraph, x: Value, *entries: Value
) -> Value:
    source, target = graph.site.inputs[0], computed_as(dtype_of(params.dst_t))
    if entries:
        raise ConversionError("its scales are inputs, and not all of its inputs are constants")
    if {x.dtype, target} == {INT8, UINT8}:
        return graph.cast(graph.cast(x, INT32) + (128 if target == UINT8 else -128), target)
    real = dequantize(x, source.quant)
    y = graph.cast(real, target) if target.kind == "f" else quantize(real, graph.site.outputs[0])
    if real.dtype.kind != "f" or y.dtype != target:
        raise ConversionError("an integer input or output has no quantisation scale")
    return y


@reg_onnx_export(DynamicQuantParameter)
def dynamic_quant(params: DynamicQuantParameter, graph: OnnxGraph, x: Value) -> Value:
    """DynamicQuantizeLinear would not do: it widens the range to take in zero."""
    axes = params.shared_axes(x.ndim)
    low, high = (reduce(op, x, axes, keep=True) for op in ("ReduceMin", "ReduceMax"))
    peak = graph.cast(graph.op("Max", -low, high), np.float64)
    span = peak if params.symmetric else graph.cast(high - low, np.float64)
    span = graph.op("Where", graph.op("Equal", span, 0), FLAT_RANGE, span)
    zero_point: Value | int = 0
    if params.symmetric:
        scale = span / 127
    else:
        scale = graph.op("Max", span / 255, peak / FARTHEST_ZERO_POINT)
        zero_point = graph.cast(round_away(-128 - graph.cast(low, np.float64) / scale), x.dtype)
    scale = graph.cast(scale, x.dtype)
    steps = clip(round_away(x / scale + zero_point), -128, 127)
    y = graph.cast(steps, INT8)
    y.real = (steps - zero_point) * scale
    return y


@reg_onnx_export(FakeQuantParameter)
def fake_quant(
    params: FakeQuantParameter, graph: OnnxGraph, x: Value, low: Value, high: Value
) -> Value:
    low, high = (
        graph.reshape(graph.cast(bound, x.dtype), [] if bound.size == 1 else [-1])
        for bound in (low, high)
    )
    first, last = int(params.narrow_range), 2**params.num_bits - 1
    is_flat = graph.op("Equal", low, high)
    scale = graph.op("Where", is_flat, 1, (high - low) / (last - first))
    zero_point = clip(round_away(first - low / scale), first, last)
    least, most = (first - zero_point) * scale, (last - zero_point) * scale
    clamped = graph.op("Min", graph.op("Max", x, least), most)
    steps = graph.op("Floor", (clamped - least) / scale + 0.5)
    return graph.op("Where", is_flat, low, steps * scale + least)
