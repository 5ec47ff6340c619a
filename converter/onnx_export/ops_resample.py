"""Resize and CropAndResize."""

from __future__ import annotations

import functools
import operator
from typing import TypeAlias

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import TO_NCHW, TO_NHWC, Extent, OnnxGraph, Value
from opulate.converter.onnx_export.idioms import count_up, gathered, most
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.operators.resize import CropAndResizeParameter, ResizeParameter
from opulate.schema.dtypes import FLOAT32, INT64

Taps: TypeAlias = list[tuple[Value, Value | None]]
"""Indices along an axis, each with its weight unless it is the only one."""


@reg_onnx_export(ResizeParameter)
def resize(params: ResizeParameter, graph: OnnxGraph, x: Value, size: Value | None = None) -> Value:
    old, new = graph.extents(x)[1:3], _output_size(params, x, size)
    factors = _whole_factors(old, new, None if params.preserve_aspect_ratio else size)
    mode = params.coordinate_transform_mode
    # Runtimes break ties between nearest pixels freely, and differ on cubic's edges.
    repeats_pixels = mode == "ASYMMETRIC" and factors is not None and x.dtype == FLOAT32
    is_native = params.method == "LINEAR" or (params.method == "NEAREST" and repeats_pixels)
    if is_native:
        return _native(params, x, new, factors)
    rounds = mode == "ALIGN_CORNERS"
    for axis, before, after in zip((1, 2), old, new, strict=True):
        at = _coordinates(mode, x, before, after)
        taps = _taps(params.method, at, before, rounds=rounds, coefficient=params.cubic_coeff)
        x = _blend([(gathered(x, indices, axis), weight) for indices, weight in taps], 3 - axis)
    return x


def _output_size(params: ResizeParameter, x: Value, size: Value | None) -> list[Extent]:
    graph = x.graph
    if min(x.shape[1:3]) > 0 and (size is None or size.data is not None):
        return list(params.output_size(x.spec, size.spec if size else None))
    if params.preserve_aspect_ratio:
        raise ConversionError("preserve_aspect_ratio needs a fixed height, width and size")
    if size is None:
        return [params.new_height, params.new_width]
    if size.require_static("the size input") in ((), (1,)):
        (zoom,) = graph.items(size, "the zoom")
        return [(graph.extent(x, axis) - 1) * zoom + 1 for axis in (1, 2)]
    places = (1, 2) if size.size == 4 else (0, 1)
    if size.dtype.kind != "f":
        return [graph.items(size, "the size input")[place] for place in places]
    scales = [graph.op("Gather", graph.reshape(size, [-1]), np.int64(place)) for place in places]
    return [
        graph.cast(graph.scalar(graph.extent(x, axis), size.dtype) * scale + 0.5, INT64)
        for axis, scale in zip((1, 2), scales, strict=True)
    ]


def _whole_factors(old: list[Extent], new: list[Extent], size: Value | None) -> list[float] | None:
    if size and size.dtype.kind == "f" and size.data is not None:
        factors = size.data.ravel()[1:3] if size.size == 4 else size.data.ravel()
    elif all(isinstance(n, int) for n in (*old, *new)):
        factors = np.array(new) / np.array(old)
    else:
        return None
    return None if (factors % 1).any() else list(factors)


def _native(
    params: ResizeParameter, x: Value, new: list[Extent], factors: list[float] | None
) -> Value:
    graph = x.graph
    attrs: dict[str, object] = {
        "mode": params.method.lower(),
        "coordinate_transformation_mode": params.coordinate_transform_mode.lower(),
    }
    attrs |= {"nearest_mode": "floor"} if params.method == "NEAREST" else {}
    image = graph.transpose(x, TO_NCHW)
    if factors:
        y = graph.op("Resize", image, None, np.array([1, 1, *factors], FLOAT32), **attrs)
    else:
        y = graph.op("Resize", image, None, None, [*graph.extents(image)[:2], *new], **attrs)
    y.dims = (*image.shape[:2], *(n if isinstance(n, int) else -1 for n in new))
    return graph.transpose(y, TO_NHWC)


def _coordinates(mode: str, x: Value, old: Extent, new: Extent) -> Value:
    """`ResizeParameter.coordinates`, with the same roundings."""
    graph = x.graph
    steps = graph.cast(count_up(graph, new), FLOAT32)
    if mode == "ALIGN_CORNERS":  # from a single pixel, the scale is infinite
        return steps / (graph.scalar(most(new - 1, 1), FLOAT32) / graph.scalar(old - 1, FLOAT32))
    scale = graph.scalar(new, FLOAT32) / graph.scalar(old, FLOAT32)
    return (
        graph.op("Max", (steps + 0.5) / scale - 0.5, 0) if mode == "HALF_PIXEL" else steps / scale
    )


def _taps(method: str, at: Value, extent: Extent, *, rounds: bool, coefficient: float = 0) -> Taps:
    graph, a = at.graph, coefficient

    def index(position: Value) -> Value:
        return graph.op("Min", graph.op("Max", graph.cast(position, INT64), 0), extent - 1)

    if method == "NEAREST":
        return [(index(graph.op("Floor", graph.cast(at, np.float64) + 0.5 * rounds)), None)]
    low = graph.op("Floor", at)
    t = at - low
    if method == "LINEAR":
        return [(index(low), 1 - t), (index(low + 1), t)]
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [(((d - 5) * d + 8) * d - 4) * a for d in (1 + t, 2 - t)]
    return [(index(low + k), w) for k, w in enumerate([far[0], *near, far[1]], -1)]


def _blend(terms: list[tuple[Value, Value | None]], later_axes: int) -> Value:
    """The weighted sum of images, which have `later_axes` after those of the weights."""
    return functools.reduce(
        operator.add,
        (
            image * w.graph.reshape(w, [*w.graph.extents(w), *[1] * later_axes]) if w else image
            for image, w in terms
        ),
    )


@reg_onnx_export(CropAndResizeParameter)
def crop_and_resize(
    params: CropAndResizeParameter,
    graph: OnnxGraph,
    x: Value,
    boxes: Value,
    image_indices: Value,
    size: Value,
) -> Value:
    _, height, width, channels = graph.extents(x)
    corners = graph.multi("Split", boxes, [1] * 4, outputs=4, axis=1)
    new = size.integers("the size")
    rows, is_row_inside = _box_taps(params.method, corners[0], corners[2], height, new[0])
    columns, is_column_inside = _box_taps(params.method, corners[1], corners[3], width, new[1])
    pixels = graph.reshape(x, [-1, channels])
    first_rows = graph.reshape(graph.cast(image_indices, INT64), [-1, 1]) * height

    def across(row: Value) -> Value:
        starts = graph.op("Unsqueeze", (first_rows + row) * width, [2])
        terms = [
            (
                graph.op("Gather", pixels, starts + graph.op("Unsqueeze", column, [1])),
                weight and graph.op("Unsqueeze", weight, [1]),
            )
            for column, weight in columns
        ]
        return _blend(terms, 1)

    y = _blend([(across(row), weight) for row, weight in rows], 2)
    is_inside = graph.op(
        "And",
        graph.op("Unsqueeze", is_row_inside, [2, 3]),
        graph.op("Unsqueeze", is_column_inside, [1, 3]),
    )
    return graph.op("Where", is_inside, y, x.dtype.type(params.extrapolation_value))


def _box_taps(method: str, first: Value, last: Value, old: Extent, new: int) -> tuple[Taps, Value]:
    """Taps [box, position] from corner to corner, and which of them lie in the image."""
    graph = first.graph
    reach = graph.scalar(old - 1, first.dtype)
    if new == 1:
        at = (first + last) * reach / 2
    else:
        at = first * reach + np.arange(new, dtype=first.dtype) * (
            (last - first) * reach / (new - 1)
        )
    is_inside = graph.op(
        "And", graph.op("GreaterOrEqual", at, 0), graph.op("LessOrEqual", at, reach)
    )
    return _taps(method, graph.op("Where", is_inside, at, 0), old, rounds=True), is_inside
