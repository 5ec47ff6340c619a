"""Operators that resize images, rearrange their pixels, or find boxes in them."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import boxes as choosing
from opulate.converter.emit import images
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor

_DETECTIONS_PER_CLASS = 100


@reg_tflite_import("RESIZE_BILINEAR")
def resize_bilinear(op: TfliteOperator, x: Tensor, size: Tensor) -> Tensor:
    options = op.options("ResizeBilinearOptions")
    corners, centres = options["align_corners"], options["half_pixel_centers"]
    return images.resize_bilinear(x, size, corners, centres)


@reg_tflite_import("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(op: TfliteOperator, x: Tensor, size: Tensor) -> Tensor:
    options = op.options("ResizeNearestNeighborOptions")
    corners, centres = options["align_corners"], options["half_pixel_centers"]
    return images.resize_nearest(x, size, corners, centres)


@reg_tflite_import("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def depth_and_space(op: TfliteOperator, x: Tensor) -> Tensor:
    name = op.code.title().replace("_", "")
    return emit.add(name, x, format="NHWC", **op.options(f"{name}Options"))


@reg_tflite_import("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def batch_and_space(op: TfliteOperator, x: Tensor, block: Tensor, edges: Tensor) -> Tensor:
    return images.batch_and_space(x, block, edges, to_batch=op.code == "SPACE_TO_BATCH_ND")


@reg_tflite_import("Custom:TFLite_Detection_PostProcess")
def detection_post_process(
    op: TfliteOperator, encodings: Tensor, scores: Tensor, anchors: Tensor
) -> list[Tensor]:
    given = {"detections_per_class": _DETECTIONS_PER_CLASS, "use_regular_nms": False}
    given |= op.attributes()

    def option(name: str) -> float:
        value = given.get(name)
        require(isinstance(value, int | float), f"the option {name} must be a number")
        require(np.isfinite(given[name]), f"the option {name} must be finite")
        return given[name]

    if op.rank(encodings, 3) and encodings.shape[2] != 4:  # key points follow each box
        encodings = emit.add("SliceFusion", encodings, [0, 0, 0], [-1, -1, 4], axes=range(3))
    counts = ("max_detections", "max_classes_per_detection", "detections_per_class", "num_classes")
    return emit.add_multi(
        "DetectionPostProcess",
        encodings,
        scores,
        anchors,
        outputs=4,
        format="NHWC",
        scale=[option(f"{side}_scale") for side in "hwxy"],
        nms_iou_threshold=option("nms_iou_threshold"),
        nms_score_threshold=option("nms_score_threshold"),
        use_regular_nms=bool(option("use_regular_nms")),
        **{name: int(option(name)) for name in counts},
    )


@reg_tflite_import("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    op: TfliteOperator,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    least_score: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    """The chosen boxes' indices, their scores in V5, and their count. Zeros fill the lists up."""
    size = emit.one_int(limit, "the limit")
    require(size > 0, f"the limit must be positive, found {size}")
    # LiteRT suppresses at the threshold itself, and the .ms operator only above it.
    below = np.nextafter(emit.values(overlap, "the IoU threshold"), np.float32(-1))
    require(np.all(below >= 0), "the IoU threshold must be positive")
    if sigma and emit.values(sigma, "sigma").item() > 0:
        lists = choosing.softly_surviving(boxes, scores, [size], below, least_score, sigma)
    else:
        chosen = choosing.surviving(boxes, scores, [size], below, least_score)
        lists = [chosen, emit.add("Gather", scores, chosen, [0])] if sigma else [chosen]
    count = emit.add("Size", lists[0])

    def filled_up(values: Tensor) -> Tensor:
        joined = emit.concat([values, emit.full([size], 0, values.dtype)], 0)
        return op.declare(emit.cut(joined, 0, 0, size), [size])

    return [*map(filled_up, lists), count]
