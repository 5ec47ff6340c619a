"""Operators that change a tensor's shape, and join, split, slice or pad it."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.emit.indexing import broadcast_shape
from opulate.converter.importers.tflite.activations import clamped
from opulate.converter.importers.tflite.file import numbers
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32


@reg_tflite_import("SHAPE")
def shape(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.shape_of(x)


@reg_tflite_import("RANK")
def rank(op: TfliteOperator, x: Tensor) -> Tensor:
    return Tensor.constant(x.ndim)


@reg_tflite_import("RESHAPE")
def reshape(op: TfliteOperator, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is None or len(shape.shape) != 1:
        extents = numbers(op.options("ReshapeOptions")["new_shape"])
        extents = [] if extents == [0] else extents  # how old files ask for a scalar
    elif shape.data is None:
        return emit.add("Reshape", x, shape)
    else:
        extents = emit.ints(shape, "the shape")
    require(0 not in extents, f"the shape {extents} is empty, which a .ms Reshape cannot ask for")
    require(min(extents, default=0) >= -1, f"the shape {extents} has a negative extent")
    return emit.add("Reshape", x, np.array(extents, INT32))


@reg_tflite_import("SQUEEZE")
def squeeze(op: TfliteOperator, x: Tensor) -> Tensor:
    axes = {emit.axis_of(x, axis) for axis in numbers(op.options("SqueezeOptions")["squeeze_dims"])}
    return emit.add("Squeeze", x, axis=sorted(axes) or None)


@reg_tflite_import("EXPAND_DIMS")
def expand_dims(op: TfliteOperator, x: Tensor, axis: Tensor) -> Tensor:
    if axis.data is None:
        return emit.add("ExpandDims", x, axis)
    return emit.add("Unsqueeze", x, axis=emit.axis_of(x, emit.one_int(axis, "the axis"), added=1))


@reg_tflite_import("TRANSPOSE")
def transpose(op: TfliteOperator, x: Tensor, order: Tensor) -> Tensor:
    if order.data is None:
        return emit.add("Transpose", x, order)
    return emit.add("Transpose", x, [emit.axis_of(x, a) for a in emit.ints(order, "the order")])


@reg_tflite_import("CONCATENATION")
def concatenation(op: TfliteOperator, first: Tensor, *others: Tensor) -> Tensor:
    options = op.options("ConcatenationOptions")
    parts = [part for part in (first, *others) if 0 not in part.shape] or [first]
    return clamped(emit.add("Concat", *parts, axis=emit.axis_of(first, options["axis"])), options)


@reg_tflite_import("PACK")
def pack(op: TfliteOperator, first: Tensor, *others: Tensor) -> Tensor:
    axis = emit.axis_of(first, op.options("PackOptions")["axis"], added=1)
    return emit.add("Stack", first, *others, axis=axis)


@reg_tflite_import("UNPACK")
def unpack(op: TfliteOperator, x: Tensor) -> list[Tensor]:
    axis = emit.axis_of(x, op.options("UnpackOptions")["axis"])
    return emit.add_multi("Unstack", x, outputs=len(op.outputs), axis=axis)


@reg_tflite_import("SPLIT")
def split(op: TfliteOperator, axis: Tensor, x: Tensor) -> list[Tensor]:
    count, along = len(op.outputs), emit.axis_of(x, emit.one_int(axis, "the axis"))
    return (
        emit.add_multi("Split", x, outputs=count, output_num=count, axis=along)
        if count > 1
        else [x]
    )


@reg_tflite_import("SPLIT_V")
def split_v(op: TfliteOperator, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    count, along = len(op.outputs), emit.axis_of(x, emit.one_int(axis, "the axis"))
    parts = emit.ints(sizes, "the sizes")
    if -1 in parts[:-1]:
        parts[parts.index(-1)] = emit.fixed_extent(x, along) - sum(parts) - 1
    attrs = {"output_num": count, "size_splits": parts, "axis": along}
    return emit.add_multi("Split", x, outputs=count, **attrs) if count > 1 else [x]


@reg_tflite_import("SLICE")
def slice_(op: TfliteOperator, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    return emit.add("SliceFusion", x, begin, size, axes=range(x.ndim))


@reg_tflite_import("STRIDED_SLICE")
def strided_slice(
    op: TfliteOperator, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor
) -> Tensor:
    masks = op.options("StridedSliceOptions")
    if masks.pop("offset"):
        starts = emit.ints(begin, "with offset set, begin")
        require(min(starts, default=0) >= 0, "with offset set, begin must not be negative")
        require(not masks["begin_mask"], "with offset set, begin_mask must be 0")
        end = begin + end
    return emit.add("StridedSlice", x, begin, end, strides, **masks)


@reg_tflite_import("PAD", "PADV2")
def pad(op: TfliteOperator, x: Tensor, edges: Tensor, value: Tensor | None = None) -> Tensor:
    if value is None:
        return emit.add("PadFusion", x, edges, padding_mode="CONSTANT")
    known = value.data
    if known is not None and known.size == 1 and known.dtype.kind == "f":
        return emit.add("PadFusion", x, edges, padding_mode="CONSTANT", constant_value=known.item())
    return emit.add("PadFusion", x, edges, value, padding_mode="CONSTANT")


@reg_tflite_import("MIRROR_PAD")
def mirror_pad(op: TfliteOperator, x: Tensor, edges: Tensor) -> Tensor:
    mode = op.options("MirrorPadOptions")["mode"]
    require(isinstance(mode, str), f"unknown mode {mode}")
    return emit.add("PadFusion", x, edges, padding_mode=mode)


@reg_tflite_import("DILATE")
def dilate_(op: TfliteOperator, x: Tensor, strides: Tensor, value: Tensor) -> Tensor:
    """Put `value` in front of each axis, then gather it into the gaps."""
    steps = emit.ints(strides, "the dilations")
    require(len(steps) == x.ndim, f"expected {x.ndim} dilations, found {steps}")
    require(min(steps, default=1) > 0, f"dilations must be positive, found {steps}")
    y = pad(op, x, Tensor.constant([(int(step > 1), 0) for step in steps]), value)
    for axis, step in enumerate(steps):
        if step > 1:
            y = emit.add("Gather", y, _spread_positions(x, axis, step), [axis])
    return y


def _spread_positions(x: Tensor, axis: int, step: int) -> Tensor:
    """1, 2, 3 and so on up to the extent of `x`, with `step - 1` zeros between them."""
    places = emit.arange((emit.dim(x, axis) - 1) * step + 1) + step
    return places / step * emit.cast(emit.equal(places % step, 0), INT32)


@reg_tflite_import("TILE")
def tile(op: TfliteOperator, x: Tensor, multiples: Tensor) -> Tensor:
    return emit.add("TileFusion", x, multiples, dims=range(x.ndim))


@reg_tflite_import("BROADCAST_TO")
def broadcast_to(op: TfliteOperator, x: Tensor, shape: Tensor) -> Tensor:
    return emit.add("BroadcastTo", x, shape)


@reg_tflite_import("BROADCAST_ARGS")
def broadcast_args(op: TfliteOperator, *shapes: Tensor) -> Tensor:
    require(len(shapes) == 2, f"expected 2 inputs, found {len(shapes)}")
    return broadcast_shape(*shapes)


@reg_tflite_import("REVERSE_V2")
def reverse(op: TfliteOperator, x: Tensor, axes: Tensor) -> Tensor:
    listed = [emit.axis_of(x, axis) for axis in emit.ints(axes, "the axes")]
    return emit.add("ReverseV2", x, axis=listed) if listed else x


@reg_tflite_import("REVERSE_SEQUENCE")
def reverse_sequence(op: TfliteOperator, x: Tensor, lengths: Tensor) -> Tensor:
    return emit.add("ReverseSequence", x, lengths, **op.options("ReverseSequenceOptions"))
