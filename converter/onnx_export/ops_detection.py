"""NonMaxSuppression, DetectionPostProcess, PriorBox and ROIPooling."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import TO_NCHW, TO_NHWC, OnnxGraph, Value
from opulate.converter.onnx_export.idioms import least, padded, reduce, sliced
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.kernels.operators import regions
from opulate.kernels.operators.detection import (
    DetectionPostProcessParameter,
    NonMaxSuppressionParameter,
)
from opulate.schema.dtypes import FLOAT32, INT32


def _column(rows: Value, index: int) -> Value:
    return rows.graph.op("Gather", rows, np.int64(index), axis=1)


@reg_onnx_export(NonMaxSuppressionParameter)
def non_max_suppression(
    params: NonMaxSuppressionParameter,
    graph: OnnxGraph,
    boxes: Value,
    scores: Value,
    *numbers: Value,
) -> Value:
    given = [*(number if number.size else 0 for number in numbers), 0, 0, 0]
    limits = [
        graph.reshape(graph.scalar(number, dtype), [1])
        for number, dtype in zip(given, ("int64", "float32", "float32"), strict=False)
    ]
    batched = [graph.reshape(x, [1, 1, *graph.extents(x)][-3:]) for x in (boxes, scores)]
    rows = graph.op(
        "NonMaxSuppression", *batched, *limits, center_point_box=params.center_point_box
    )
    return graph.cast(rows if boxes.ndim == 3 else _column(rows, 2), INT32)


@reg_onnx_export(DetectionPostProcessParameter)
def detection_post_process(
    params: DetectionPostProcessParameter,
    graph: OnnxGraph,
    encodings: Value,
    scores: Value,
    anchors: Value,
) -> list[Value]:
    if encodings.shape[0] != 1:
        raise ConversionError(f"its ONNX form is for a batch of 1, found {list(encodings.shape)}")
    corners = _decoded(params, graph.op("Squeeze", encodings, [0]), graph.reshape(anchors, [-1, 4]))
    scores = sliced(graph.op("Squeeze", scores, [0]), {1: slice(-params.num_classes, None)})
    choose = _best_of_each_class if params.use_regular_nms else _best_boxes
    chosen, labels, confidences = choose(params, corners, scores)
    used = graph.extent(chosen, 0)

    def in_rows(x: Value, *rest: int) -> Value:
        widths = [(0, params.rows - used), *[(0, 0)] * len(rest)]
        return graph.reshape(padded(graph.cast(x, FLOAT32), widths), [1, params.rows, *rest])

    boxes = in_rows(graph.op("Gather", corners, chosen), 4)
    count = graph.reshape(graph.scalar(used, FLOAT32), [1])
    return [boxes, in_rows(labels), in_rows(confidences), count]


def _decoded(params: DetectionPostProcessParameter, encodings: Value, anchors: Value) -> Value:
    graph, (h, w, x, y) = anchors.graph, params.scale
    offsets = sliced(encodings, {1: slice(0, 4)}) / np.array([y, x, h, w], encodings.dtype)
    shifts, growths, centres, sizes = (
        sliced(rows, {1: half})
        for rows in (offsets, anchors)
        for half in (slice(0, 2), slice(2, 4))
    )
    centres, halves = shifts * sizes + centres, 0.5 * graph.op("Exp", growths) * sizes
    return graph.op("Concat", centres - halves, centres + halves, axis=1)


def _survivors(
    params: DetectionPostProcessParameter, corners: Value, scores: Value, limit: int
) -> Value:
    """Rows of 0, class and box, given `scores` as [box, class]."""
    graph = corners.graph
    batched = (graph.op("Unsqueeze", x, [0]) for x in (corners, graph.transpose(scores, (1, 0))))
    # ONNX wants a score above the threshold, where reaching it is enough here.
    below = np.nextafter(np.array([params.nms_score_threshold], FLOAT32), np.float32(-np.inf))
    overlap = np.array([params.nms_iou_threshold], FLOAT32).clip(0, 1)
    return graph.op("NonMaxSuppression", *batched, [limit], overlap, below)


def _best_boxes(
    params: DetectionPostProcessParameter, corners: Value, scores: Value
) -> list[Value]:
    graph, each = corners.graph, min(params.max_classes_per_detection, params.num_classes)
    best = reduce("ReduceMax", scores, [1], keep=True)
    chosen = _column(_survivors(params, corners, best, params.max_detections), 2)
    ranked = graph.multi("TopK", scores, [each], outputs=2, axis=1)
    confidences, labels = (graph.op("Gather", x, chosen) for x in ranked)
    repeated = graph.op("Expand", graph.op("Unsqueeze", chosen, [1]), [1, each])
    return [graph.reshape(x, [-1]) for x in (repeated, labels, confidences)]


def _best_of_each_class(
    params: DetectionPostProcessParameter, corners: Value, scores: Value
) -> list[Value]:
    graph = corners.graph
    rows = _survivors(
        params, corners, scores, min(params.detections_per_class, params.max_detections)
    )
    labels, chosen = _column(rows, 1), _column(rows, 2)
    found = graph.op("Gather", graph.reshape(scores, [-1]), chosen * params.num_classes + labels)
    count = least(graph.extent(rows, 0), params.max_detections)
    confidences, best = graph.multi("TopK", found, [count], outputs=2)
    return [graph.op("Gather", chosen, best), graph.op("Gather", labels, best), confidences]


@reg_onnx_export(regions.ROIPoolingParameter)
def roi_pooling(
    params: regions.ROIPoolingParameter, graph: OnnxGraph, x: Value, rois: Value
) -> Value:
    if params.scale <= 0:
        raise ConversionError(f"ONNX needs a positive scale, found {params.scale}")
    rois = graph.reshape(graph.cast(rois, x.dtype), [-1, 5])
    left_first = graph.op("Gather", rois, [0, 2, 1, 4, 3], axis=1)
    attrs = {"pooled_shape": [params.pooled_h, params.pooled_w], "spatial_scale": params.scale}
    y = graph.op("MaxRoiPool", graph.transpose(x, TO_NCHW), left_first, **attrs)
    return graph.transpose(y, TO_NHWC)


@reg_onnx_export(regions.PriorBoxParameter)
def prior_box(params: regions.PriorBoxParameter, graph: OnnxGraph, *images: Value) -> Value:
    """The boxes follow from the sizes alone, so they are a constant."""
    if min(extent for x in images for extent in x.shape[1:3]) < 0:
        raise ConversionError("the feature map and the image must have a fixed height and width")
    blanks = [np.empty((0, *x.shape[1:3], 0)) for x in images]
    return graph.constant(regions.prior_box(params, *blanks))
