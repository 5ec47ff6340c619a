"""Convolutions, pooling and matrix products."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.convolution import convolve, deconvolve_to
from opulate.converter.emit.windows import Slide, same_padded
from opulate.converter.importers.tflite.activations import clamped, fused
from opulate.converter.importers.tflite.file import numbers
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor
from opulate.schema import Record
from opulate.schema.dtypes import FLOAT32

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_PADDINGS = {1: "SAME", 2: "VALID"}


def _strides(options: Record, axes: str = "hw") -> list[int]:
    strides = [options[f"stride_{axis}"] for axis in axes]
    require(min(strides) > 0, f"strides must be positive, found {strides}")
    require(options["padding"] in ("SAME", "VALID"), f"unknown padding {options['padding']}")
    return strides


def _convolution(options: Record, group: int, *inputs: Tensor) -> Tensor:
    return fused(
        options,
        "Conv2DFusion",
        *inputs,
        group=group,
        stride=_strides(options),
        dilation=(options["dilation_h_factor"], options["dilation_w_factor"]),
        pad_mode=options["padding"],
    )


def _bias(op: TfliteOperator, bias: Tensor | None) -> list[Tensor]:
    """An integer kernel adds the bias as it is stored, whatever scale the file gives it."""
    if bias is None:
        return []
    x, weight, stored = op._inputs[:3]
    if not (x and weight and stored and x.quant and weight.quant and stored.dtype.kind == "i"):
        return [bias]
    units = np.array([entry.scale * x.quant[0].scale for entry in weight.quant])
    real = bias if stored.data is None else emit.const(stored.data * units, FLOAT32)
    real.name = bias.name
    return [real]


@reg_tflite_import("CONV_2D")
def conv_2d(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    channels = x.shape[3] if len(x.shape) == 4 else -1
    group = max(channels // max(emit.fixed_extent(weight, 3), 1), 1)
    return _convolution(op.options("Conv2DOptions"), group, x, weight, *_bias(op, bias))


@reg_tflite_import("DEPTHWISE_CONV_2D")
def depthwise(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    options = op.options("DepthwiseConv2DOptions")
    is_int8 = op.outputs[0].quant and not op._shifts[1]
    is_offset = is_int8 and any(entry.zero_point for entry in weight.quant)
    require(not is_offset, "its int8 weight has a zero point, which LiteRT would ignore")
    # LiteRT goes by the shapes, and some files leave depth_multiplier at zero.
    if options["depth_multiplier"] < 1 or (len(x.shape) == 4 and x.shape[3] > 0):
        group = emit.fixed_extent(x, 3)
    else:
        group = emit.fixed_extent(weight, 3) // options["depth_multiplier"]
    return _convolution(options, group, x, emit.transpose(weight, (3, 1, 2, 0)), *_bias(op, bias))


@reg_tflite_import("CONV_3D")
def conv_3d(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    options = op.options("Conv3DOptions")
    x, weight = emit.with_rank(x, 5), emit.transpose(weight, (4, 0, 1, 2, 3))
    slides = _slides(options, emit.dims(x)[1:4], weight)
    return clamped(convolve(x, weight, bias, slides), options)


def _slides(options: Record, extents: Sequence[Tensor], weight: Tensor) -> list[Slide]:
    slides, axes = [], "dhw"[-len(extents) :]
    for at, (axis, extent, stride) in enumerate(
        zip(axes, extents, _strides(options, axes), strict=True)
    ):
        dilation = options.get(f"dilation_{axis}_factor", 1)
        require(dilation > 0, f"dilations must be positive, found {dilation}")
        slide = Slide(extent, emit.fixed_extent(weight, at + 1), stride, dilation)
        slides.append(same_padded(slide) if options["padding"] == "SAME" else slide)
    return slides


@reg_tflite_import("TRANSPOSE_CONV")
def transpose_conv(
    op: TfliteOperator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    sizes = [emit.gather(shape, axis, 0) for axis in (1, 2)]
    return _transposed_to(op.options("TransposeConvOptions"), sizes, x, weight, bias)


def _transposed_to(
    options: Record, sizes: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The transpose of the convolution that takes an image of `sizes` to one of the input's."""
    x, weight = emit.with_rank(x, 4), emit.transpose(weight, (3, 1, 2, 0))
    return clamped(deconvolve_to(x, weight, bias, _slides(options, sizes, weight)), options)


@reg_tflite_import("Custom:Convolution2DTransposeBias")
def mediapipe_transpose_conv(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    require(len(op.custom_options) >= _MEDIAPIPE_OPTIONS.size, "its options are cut short")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(op.custom_options)
    options = {
        "padding": _MEDIAPIPE_PADDINGS.get(padding, padding),
        "stride_w": stride_w,
        "stride_h": stride_h,
        "fused_activation_function": "NONE",
    }
    declared = op.outputs[0].shape
    if len(declared) == len(x.shape) == 4 and min(*declared[1:3], *x.shape[1:3]) > 0:
        return _transposed_to(options, list(map(emit.const, declared[1:3])), x, weight, bias)
    operands = x, emit.transpose(weight, (3, 1, 2, 0)), bias
    attrs = {"stride": _strides(options), "pad_mode": options["padding"]}
    return emit.add("Conv2dTransposeFusion", *operands, **attrs)


@reg_tflite_import("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(op: TfliteOperator, x: Tensor) -> Tensor:
    options = op.options("Pool2DOptions")
    window = {
        "kernel_size": (options["filter_height"], options["filter_width"]),
        "strides": _strides(options),
        "pad_mode": options["padding"],
        "round_mode": "FLOOR",
    }
    if op.code == "L2_POOL_2D":
        mean_square = emit.add("AvgPoolFusion", emit.square(x), **window)
        return clamped(emit.sqrt(mean_square), options)
    primitive = "MaxPoolFusion" if op.code == "MAX_POOL_2D" else "AvgPoolFusion"
    return fused(options, primitive, x, **window)


@reg_tflite_import("FULLY_CONNECTED")
def fully_connected(
    op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    options = op.options("FullyConnectedOptions")
    require(options["weights_format"] == "DEFAULT", "its weights are shuffled for one kind of CPU")
    require(
        not numbers(options["quant_spec"]), "its weights are quantised by a scheme of their own"
    )
    rank = x.ndim if options["keep_num_dims"] else 2
    axes = {"use_axis": True, "axis": rank - 1} if rank > 2 else {}
    y = fused(options, "FullConnection", x, weight, *_bias(op, bias), **axes)
    return emit.add("Reshape", y, [-1]) if rank == 1 else y


@reg_tflite_import("BATCH_MATMUL")
def batch_matmul(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    options = op.options("BatchMatMulOptions")
    return emit.add(
        "MatMulFusion", a, b, transpose_a=options["adj_x"], transpose_b=options["adj_y"]
    )
