"""Convolutions, pooling and matrix products."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from opulate.converter.tflite_import.lowering import clamped, element, fused, padded, present
from opulate.converter.tflite_import.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor
from opulate.schema import Record

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_PADDINGS = {1: "SAME", 2: "VALID"}


def _strides(options: Record) -> tuple[int, int]:
    strides = options["stride_h"], options["stride_w"]
    require(min(strides) > 0, f"strides must be positive, found {list(strides)}")
    require(options["padding"] in ("SAME", "VALID"), f"unknown padding {options['padding']}")
    return strides


def _convolution(op: TfliteOperator, options: Record, group: int, *inputs: Tensor | None) -> Tensor:
    return fused(
        op,
        options,
        "Conv2DFusion",
        *present(*inputs),
        group=group,
        stride=_strides(options),
        dilation=(options["dilation_h_factor"], options["dilation_w_factor"]),
        pad_mode=options["padding"],
    )


@reg_tflite_import("CONV_2D")
def conv_2d(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    channels = x.shape[3] if len(x.shape) == 4 else -1
    group = max(channels // max(op.extent(weight, 3), 1), 1)
    return _convolution(op, op.options("Conv2DOptions"), group, x, weight, bias)


@reg_tflite_import("DEPTHWISE_CONV_2D")
def depthwise(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    options = op.options("DepthwiseConv2DOptions")
    is_int8 = x.quant and not op._shifts[1]
    is_offset = is_int8 and any(entry.zero_point for entry in weight.quant)
    require(not is_offset, "its int8 weight has a zero point, which LiteRT would ignore")
    # LiteRT goes by the shapes, and some files leave depth_multiplier at zero.
    if options["depth_multiplier"] < 1 or (len(x.shape) == 4 and x.shape[3] > 0):
        group = op.extent(x, 3)
    else:
        group = op.extent(weight, 3) // options["depth_multiplier"]
    return _convolution(op, options, group, x, op.transposed(weight, (3, 1, 2, 0)), bias)


@reg_tflite_import("CONV_3D")
def conv_3d(op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 2-D convolution of each output plane, with its input planes side by side as channels."""
    options = op.options("Conv3DOptions")
    op.rank(x, 5)
    op.rank(weight, 5)
    depth, height, width, channels = (op.extent(x, axis) for axis in range(1, 5))
    taps, rows, columns, _, filters = weight.shape
    stride, dilation = options["stride_d"], options["dilation_d_factor"]
    require(min(stride, dilation, taps) > 0, "the depth's stride and dilation must be positive")
    reach = (taps - 1) * dilation + 1
    planes = -(-(depth if options["padding"] == "SAME" else depth - reach + 1) // stride)
    require(planes > 0, f"the kernel spans {reach} planes, but the input has {depth}")
    extra = max((planes - 1) * stride + reach - depth, 0)
    x = op.add("Reshape", x, [-1, depth, height * width, channels])
    x = padded(op, x, [(0, 0), (extra // 2, extra - extra // 2), (0, 0), (0, 0)])
    firsts = np.arange(planes) * stride
    stacked = op.add(
        "Concat", *(op.add("Gather", x, firsts + t * dilation, [1]) for t in range(taps)), axis=3
    )
    images = op.add("Reshape", stacked, [-1, height, width, taps * channels])
    kernel = op.constant(weight, "the weight").transpose(4, 1, 2, 0, 3)
    kernel = kernel.reshape(filters, rows, columns, -1)
    y = _convolution(op, options, 1, images, Tensor.constant(kernel, weight.name), bias)
    sizes = [
        -(
            -(n if options["padding"] == "SAME" else n - (k - 1) * options[f"dilation_{a}_factor"])
            // s
        )
        for n, k, s, a in zip(
            (height, width), (rows, columns), _strides(options), "hw", strict=True
        )
    ]
    return op.add("Reshape", y, [-1, planes, *sizes, filters])


@reg_tflite_import("TRANSPOSE_CONV")
def transpose_conv(
    op: TfliteOperator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    options = op.options("TransposeConvOptions")
    inputs = present(x, op.transposed(weight, (3, 1, 2, 0)), bias)
    known: Sequence[int] = ()
    if op.value(shape) is not None:
        known = op.integers(shape, "the shape")
    elif op.outputs[0].shape[:1] == (-1,):  # the shape is computed for the sake of the batch
        known = op.outputs[0].shape
    if len(known) == len(x.shape) == 4 and min(*known[1:3], *x.shape[1:3]) > 0:
        return _transposed_to(op, options, inputs, known[1:3])

    # With sizes that only a run can tell, compute all there is and cut the result out of that.
    strides = _strides(options)
    spare = [stride - 1 for stride in strides]
    whole = fused(
        op, options, "Conv2dTransposeFusion", *inputs, stride=strides, output_paddings=spare
    )
    begin = [Tensor.constant([0])] * 4
    for axis, stride in enumerate(strides if options["padding"] == "SAME" else (), 1):
        overhang = op.add("FloorMod", op.add("SubFusion", element(op, shape, axis), 1), stride)
        cut = op.add("Maximum", op.add("SubFusion", op.extent(weight, axis) - 1, overhang), 0)
        begin[axis] = op.add("DivFusion", cut, 2)
    return op.add("SliceFusion", whole, op.add("Concat", *begin, axis=0), shape, axes=range(4))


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
    inputs, declared = [x, op.transposed(weight, (3, 1, 2, 0)), bias], op.outputs[0].shape
    if len(declared) == len(x.shape) == 4 and min(*declared[1:3], *x.shape[1:3]) > 0:
        return _transposed_to(op, options, inputs, declared[1:3])
    strides = _strides(options)
    return op.add("Conv2dTransposeFusion", *inputs, stride=strides, pad_mode=options["padding"])


def _transposed_to(
    op: TfliteOperator, options: Record, inputs: Sequence[Tensor], sizes: Sequence[int]
) -> Tensor:
    """The transpose of the convolution that takes an image of `sizes` to one of the input's."""
    x, weight = inputs[:2]
    strides, pads, spare = _strides(options), [], []
    for axis, size, stride in zip((1, 2), sizes, strides, strict=True):
        kernel = op.extent(weight, axis)
        steps = -(-(size if options["padding"] == "SAME" else size - kernel + 1) // stride)
        before = max((steps - 1) * stride + kernel - size, 0) // 2
        after = (x.shape[axis] - 1) * stride + kernel - before - size
        pads += [before, max(after, 0)]
        spare.append(max(-after, 0))
    attrs = {"stride": strides, "pad_mode": "PAD", "pad_list": pads, "output_paddings": spare}
    return fused(op, options, "Conv2dTransposeFusion", *inputs, **attrs)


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
        mean_square = op.add("AvgPoolFusion", op.add("Square", x), **window)
        return clamped(op, op.add("Sqrt", mean_square), options)
    primitive = "MaxPoolFusion" if op.code == "MAX_POOL_2D" else "AvgPoolFusion"
    return fused(op, options, primitive, x, **window)


@reg_tflite_import("FULLY_CONNECTED")
def fully_connected(
    op: TfliteOperator, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    options = op.options("FullyConnectedOptions")
    require(options["weights_format"] == "DEFAULT", "its weights are shuffled for one kind of CPU")
    rank = op.rank(x) if options["keep_num_dims"] else 2
    axes = {"use_axis": True, "axis": rank - 1} if rank > 2 else {}
    y = fused(op, options, "FullConnection", *present(x, weight, bias), **axes)
    return op.add("Reshape", y, [-1]) if rank == 1 else y


@reg_tflite_import("BATCH_MATMUL")
def batch_matmul(op: TfliteOperator, a: Tensor, b: Tensor) -> Tensor:
    options = op.options("BatchMatMulOptions")
    return op.add("MatMulFusion", a, b, transpose_a=options["adj_x"], transpose_b=options["adj_y"])
