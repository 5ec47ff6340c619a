"""Operators that reshape, reorder, join, part and slice."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import Extent, OnnxGraph, Value, inverse, shared_order
from opulate.converter.onnx_export.idioms import END, alike, filled, product, select, sliced
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.common.checks import distinct_axes
from opulate.kernels.operators import join, reshape, slicing, transpose
from opulate.schema.dtypes import INT32, INT64


def _as_shape(shape: Value) -> Value:
    return shape.graph.cast(shape.graph.reshape(shape, [-1]), INT64)


@reg_onnx_export(reshape.ReshapeParameter)
def reshape_(params: reshape.ReshapeParameter, graph: OnnxGraph, x: Value, shape: Value) -> Value:
    if shape.data is None:
        return graph.op("Reshape", x, _as_shape(shape))
    if x.is_static:
        return graph.reshape(x, reshape.reshape_shape(params, x.spec, shape.spec).shape)
    wanted = shape.integers("the shape")
    return graph.op("Reshape", x, wanted) if 0 in wanted else graph.reshape(x, wanted)


@reg_onnx_export(reshape.FlattenParameter)
def flatten(params: reshape.FlattenParameter, graph: OnnxGraph, x: Value) -> Value:
    extents = graph.extents(x)
    return graph.reshape(x, [product(extents[: params.axis]), product(extents[params.axis :])])


def _unsqueezed(x: Value, axes: Sequence[int]) -> Value:
    return x.graph.op("Unsqueeze", x, list(axes)) if axes else x


def _squeezed(x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    graph, (source, order) = x.graph, x.graph.untransposed(x)
    dropped = sorted({order[x.axis(axis)] for axis in axes})
    kept = [axis for axis in order if axis not in dropped]
    y = graph.op("Squeeze", source, dropped)
    return graph.transpose(y, [sorted(kept).index(axis) for axis in kept])


@reg_onnx_export(reshape.ExpandDimsParameter, reshape.UnsqueezeParameter)
def unsqueeze(
    params: reshape.ReshapingParameter, graph: OnnxGraph, x: Value, axes: Value | None = None
) -> Value:
    if axes is None:
        return _unsqueezed(x, getattr(params, "axis", ()))
    return graph.op("Unsqueeze", x, _as_shape(axes)) if axes.size else x


@reg_onnx_export(reshape.SqueezeParameter)
def squeeze(
    params: reshape.SqueezeParameter, graph: OnnxGraph, x: Value, axes: Value | None = None
) -> Value:
    if axes and axes.data is None and axes.size > 0:
        return graph.op("Squeeze", x, _as_shape(axes))
    if given := (axes.integers("the axes") if axes else []) or params.axis:
        return _squeezed(x, given)
    if not x.is_static:
        raise ConversionError(f"with no axes named, its rank depends on the shape {list(x.shape)}")
    return _squeezed(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])


@reg_onnx_export(reshape.DependParameter)
def depend(params: reshape.DependParameter, graph: OnnxGraph, x: Value, *awaited: Value) -> Value:
    return x


@reg_onnx_export(reshape.DropoutParameter)
def dropout(params: reshape.DropoutParameter, graph: OnnxGraph, x: Value) -> list[Value]:
    return [x, filled(graph.constant(1, x.dtype), graph.extents(x))]


@reg_onnx_export(reshape.ShapeParameter)
def measure(params: reshape.ShapeParameter, graph: OnnxGraph, x: Value) -> Value:
    if params.op == "Rank":
        return graph.constant(params.measure(x.spec))
    if x.transposes and params.op == "Shape":
        return graph.cast(graph.vector(graph.extents(x)), INT32)
    return graph.cast(graph.op(params.op, x.transposes[0] if x.transposes else x), INT32)


@reg_onnx_export(transpose.TransposeParameter)
def transpose_(
    params: transpose.TransposeParameter, graph: OnnxGraph, x: Value, perm: Value
) -> Value:
    perm.integers("the permutation")
    return graph.transpose(x, params.axes(x.spec, perm.spec))


@reg_onnx_export(transpose.FormatTransposeParameter)
def format_transpose(
    params: transpose.FormatTransposeParameter, graph: OnnxGraph, x: Value
) -> Value:
    return graph.transpose(x, params.axes(x.spec))


@reg_onnx_export(join.ConcatParameter)
def concat(params: join.ConcatParameter, graph: OnnxGraph, *operands: Value) -> Value:
    parts = alike(*operands)
    if (order := shared_order(parts)) is None:
        return graph.op("Concat", *parts, axis=params.axis)
    sources = [graph.transpose(x, inverse(order)) for x in parts]
    y = graph.op("Concat", *sources, axis=order[parts[0].axis(params.axis)])
    return graph.transpose(y, order)


@reg_onnx_export(join.StackParameter)
def stack(params: join.StackParameter, graph: OnnxGraph, *operands: Value) -> Value:
    parts = [_unsqueezed(x, [params.axis]) for x in alike(*operands)]
    return graph.op("Concat", *parts, axis=params.axis)


def _split(x: Value, axis: int, sizes: list[Extent]) -> list[Value]:
    graph, (source, order) = x.graph, x.graph.untransposed(x)
    parts = graph.multi("Split", source, sizes, outputs=len(sizes), axis=order[axis])
    for part, size in zip(parts, sizes, strict=True):
        extent = size if isinstance(size, int) else -1
        part.dims = tuple(extent if i == order[axis] else n for i, n in enumerate(source.shape))
    return [graph.transpose(part, order) for part in parts]


@reg_onnx_export(join.UnstackParameter)
def unstack(params: join.UnstackParameter, graph: OnnxGraph, x: Value) -> list[Value]:
    axis = x.axis(params.axis)
    return [_squeezed(part, [axis]) for part in _split(x, axis, [1] * len(graph.site.outputs))]


@reg_onnx_export(join.SplitParameter)
def split(
    params: join.SplitParameter, graph: OnnxGraph, x: Value, given: Value | None = None
) -> list[Value]:
    axis, count = x.axis(params.axis), len(graph.site.outputs)
    extent = graph.extent(x, axis)
    wanted = (given and graph.items(given, "the sizes")) or list(params.size_splits)
    rest = extent - sum(wanted) - 1
    sizes = [select(size < 0, rest, size) for size in wanted]
    return _split(x, axis, sizes or [extent // count] * count)


@reg_onnx_export(join.SplitWithOverlapParameter)
def split_with_overlap(
    params: join.SplitWithOverlapParameter, graph: OnnxGraph, x: Value
) -> list[Value]:
    axis, total = x.axis(params.split_dim), sum(params.ratio)
    extent = graph.extent(x, axis)
    borders = [
        (extent * share + total - 1) // total for share in accumulate(params.ratio, initial=0)
    ]
    parts = zip(pairwise(borders), params.extend_top, params.extend_bottom, strict=True)
    return [sliced(x, {axis: slice(a - top, b + bottom)}) for (a, b), top, bottom in parts]


@reg_onnx_export(join.TileParameter)
def tile(params: join.TileParameter, graph: OnnxGraph, x: Value, multiples: Value) -> Value:
    counts = graph.items(multiples, "multiples")
    x = _unsqueezed(x, range(len(counts) - x.ndim))
    axes = distinct_axes(params.dims or range(len(counts)), x.ndim, "dims")
    by_axis = dict(zip(axes, counts, strict=True))
    return graph.op("Tile", x, [by_axis.get(axis, 1) for axis in range(x.ndim)]) if x.ndim else x


@reg_onnx_export(join.BroadcastToParameter)
def broadcast_to(
    params: join.BroadcastToParameter, graph: OnnxGraph, x: Value, shape: Value | None = None
) -> Value:
    wanted = _as_shape(shape) if shape else graph.vector(params.shape or ())
    return graph.op("Expand", x, graph.op("Abs", wanted))


@reg_onnx_export(slicing.SliceParameter)
def slice_(
    params: slicing.SliceParameter, graph: OnnxGraph, x: Value, begin: Value, size: Value
) -> Value:
    begins, sizes = graph.items(begin, "begin"), graph.items(size, "size")
    axes = distinct_axes(params.axes or range(len(begins)), x.ndim, "axes")
    entries = zip(axes, begins, sizes, strict=True)
    return sliced(x, {axis: slice(at, select(n < 0, END, at + n)) for axis, at, n in entries})


@reg_onnx_export(slicing.StridedSliceParameter)
def strided_slice(
    params: slicing.StridedSliceParameter, graph: OnnxGraph, x: Value, *operands: Value
) -> Value:
    begins, ends = graph.items(operands[0], "begin"), graph.items(operands[1], "end")
    strides = graph.items(operands[-1], "strides") if operands[2:] else [1] * len(begins)
    spans = [slice(*bounds) for bounds in zip(begins, ends, strides, strict=True)]
    if len(operands) == 4:
        axes = distinct_axes(operands[2].integers("the axes"), x.ndim, "axes")
        return sliced(x, dict(zip(axes, spans, strict=True)))
    return _masked(params, x, spans)


def _masked(params: slicing.StridedSliceParameter, x: Value, spans: Sequence[slice]) -> Value:
    """TensorFlow's masks, in the order of precedence that the kernel gives them."""
    kinds = {
        "gap": params.ellipsis_mask,
        "new": params.new_axis_mask,
        "one": params.shrink_axis_mask,
    }
    roles = [next((k for k, mask in kinds.items() if mask >> i & 1), "") for i in range(len(spans))]
    along: dict[int, slice] = {}
    shrunk: list[int] = []
    added: list[int] = []
    axis = 0
    for position, (role, span) in enumerate(zip(roles, spans, strict=True)):
        start = None if params.begin_mask >> position & 1 else span.start
        stop = None if params.end_mask >> position & 1 else span.stop
        if role == "gap":
            axis += x.ndim - roles.count("") - roles.count("one")
        elif role == "new":
            added.append(axis - len(shrunk) + len(added))
        elif role == "one":
            at = select(span.step < 0, -1, 0) if start is None else start
            along[axis] = slice(at, select(at < -1, at + 1, select(at < 0, END, at + 1)))
            shrunk.append(axis)
        else:
            along[axis] = slice(start, stop, span.step)
        axis += role in ("", "one")
    return _unsqueezed(_squeezed(sliced(x, along), shrunk), added)


@reg_onnx_export(slicing.CropParameter)
def crop(params: slicing.CropParameter, graph: OnnxGraph, x: Value, reference: Value) -> Value:
    axes = range(x.axis(params.axis), x.ndim)
    offsets = params.offsets if len(params.offsets) > 1 else (params.offsets or (0,)) * len(axes)
    starts = zip(axes, offsets, strict=True)
    return sliced(x, {axis: slice(at, at + graph.extent(reference, axis)) for axis, at in starts})


@reg_onnx_export(slicing.ReverseParameter)
def reverse(
    params: slicing.ReverseParameter, graph: OnnxGraph, x: Value, axes: Value | None = None
) -> Value:
    given = axes.integers("the axes") if axes else params.axis
    return sliced(x, dict.fromkeys(distinct_axes(given, x.ndim), slice(None, None, -1)))


@reg_onnx_export(slicing.ReverseSequenceParameter)
def reverse_sequence(
    params: slicing.ReverseSequenceParameter, graph: OnnxGraph, x: Value, lengths: Value
) -> Value:
    leading = distinct_axes((params.batch_dim, params.seq_dim), x.ndim, "batch_dim and seq_dim")
    order = [*leading, *(axis for axis in range(x.ndim) if axis not in leading)]
    moved, lengths = graph.transpose(x, order), graph.cast(lengths, INT64)
    y = graph.op("ReverseSequence", moved, lengths, batch_axis=0, time_axis=1)
    return graph.transpose(y, inverse(order))
