"""The last layers of SSD and of Faster R-CNN."""

from __future__ import annotations

from typing import Any

from opulate.converter import emit
from opulate.converter.emit import boxes, indexing
from opulate.converter.importers.caffe.file import RULES, Layer
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32


@RULES("ROIPooling", yields=True)
def roi_pool(
    layer: Layer, x: Tensor, rois: Tensor, *, pooled_h: int, pooled_w: int, spatial_scale: float = 1
) -> Tensor:
    rois = emit.gather(emit.reshape(rois, [-1, 5]), [0, 2, 1, 4, 3], 1)  # rows before columns
    attrs = {"pooled_h": pooled_h, "pooled_w": pooled_w, "scale": spatial_scale}
    return emit.move_axis(emit.add("ROIPooling", emit.move_axis(x, 1, -1), rois, **attrs), -1, 1)


@RULES("DetectionOutput", yields=True)
def detection_output(
    layer: Layer,
    offsets: Tensor,
    scores: Tensor,
    priors: Tensor,
    *,
    num_classes: int,
    keep_top_k: int,
    nms_param: Any,
    share_location: bool = True,
    background_label_id: int = 0,
    code_type: Any = "CORNER",
    variance_encoded_in_target: bool = False,
    confidence_threshold: float = -1.0,
    save_output_param: Any = None,
) -> Tensor:
    """[1, 1, batch * keep_top_k, 7]: image, class, score and corners. Zeros follow the last."""
    emit.one_of("code_type", code_type, "CENTER_SIZE", 2)
    settings = {key: values[-1] for key, values in nms_param.items()}
    emit.one_of("eta", settings.get("eta", 1), 1)
    emit.require(keep_top_k > 0, "keep_top_k must be positive")
    batch, count = emit.dim(scores, 0), emit.fixed_extent(priors, 2) // 4
    offsets = emit.transpose(emit.reshape(offsets, [batch, count, -1, 4]), [0, 2, 1, 3])
    anchors, variances = (emit.reshape(emit.gather(priors, at, 1), [-1, 4]) for at in (0, 1))
    corners = _decoded(offsets if variance_encoded_in_target else offsets * variances, anchors)
    scores = emit.transpose(emit.reshape(scores, [batch, count, num_classes]), [0, 2, 1])
    if 0 < (most := settings.get("top_k", -1)) < count:
        best, places = indexing.top_k(scores, emit.const(most))
        scores = indexing.scatter_elements(scores * 0 + boxes.STRUCK_OUT, places, best, 2, "none")
    is_background = emit.const([[at == background_label_id] for at in range(num_classes)])
    scores = emit.where(is_background, boxes.STRUCK_OUT, scores)
    limits = (
        emit.const(count),
        float(settings.get("nms_threshold", 0.3)),
        float(confidence_threshold),
    )
    return _rows(boxes.best_of_all_classes(corners, scores, *limits, keep_top_k), num_classes)


def _decoded(offsets: Tensor, anchors: Tensor) -> Tensor:
    low, high = emit.cut(anchors, 1, 0, 2), emit.cut(anchors, 1, 2, 4)
    centres = emit.cut(offsets, 3, 0, 2) * (high - low) + (low + high) / 2
    halves = emit.exp(emit.cut(offsets, 3, 2, 4)) * ((high - low) / 2)
    return emit.concat([centres - halves, centres + halves], 3)


def _rows(best: boxes.Detections, classes: int) -> Tensor:
    """By image, then by class, then the best first."""
    batch, total = emit.dims(best.found)
    images = emit.unsqueeze(emit.cast(emit.arange(batch), FLOAT32), [1]) * best.found
    rows = emit.concat([emit.stack([images, best.classes, best.scores], 2), best.boxes], 2)
    groups = emit.where(
        best.found > 0, images * classes + best.classes, emit.cast(batch, FLOAT32) * classes
    )
    keys = emit.reshape(emit.cast(groups, INT32) * total + emit.arange(total), [-1])
    _, order = indexing.top_k(keys, batch * total, largest=False)
    return emit.reshape(emit.gather(emit.reshape(rows, [-1, 7]), order, 0), [1, 1, -1, 7])
