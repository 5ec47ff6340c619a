import numpy as np
import pytest
from flatbuffers import flexbuffers

from opulate import ModelError
from opulate.converter.sources.running import run_source
from opulate.testing import check_operator
from support import tflite

from .onnx_node import run_onnx_node


def uniform(*shape, low=0.0, high=1.0):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize("centres", [0, 1])
@pytest.mark.parametrize(("limit", "overlap", "least"), [(3, 0.3, 0.2), (99, 0, -1), (9, 0.5, 2)])
@pytest.mark.parametrize("count", [40, 1500])
def test_non_max_suppression(count, centres, limit, overlap, least):
    scores = uniform(2, 3, count, low=-1).round(1 if count < 100 else 3)  # with ties
    inputs = (
        uniform(2, count, 4),
        scores,
        np.int64([limit]),
        np.float32([overlap]),
        np.float32([least]),
    )
    (expected,) = run_onnx_node("NonMaxSuppression", *inputs, center_point_box=centres)
    check_operator("NonMaxSuppression", *inputs, center_point_box=centres, expected=expected)


def test_boxes_without_a_batch_give_bare_indices_of_positive_scores():
    boxes = [[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]]
    check_operator("NonMaxSuppression", boxes, [0.5, 0.6, 0.1, -1], 9, 0.5, expected=[1, 2])


def test_scores_must_match_the_boxes():
    with pytest.raises(ModelError, match=r"found \[1, 5, 4\] and \[1, 2, 6\]"):
        check_operator("NonMaxSuppression", uniform(1, 5, 4), uniform(1, 2, 6))


@pytest.mark.parametrize("is_regular", [False, True])
@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize(("count", "overlap"), [(30, 0.375), (3000, 0.375), (3000, 1e-6)])
def test_detection_post_process(count, overlap, is_regular, background):
    pytest.importorskip("ai_edge_litert")
    scores = uniform(1, count, 3 + background)
    inputs = uniform(1, count, 4, low=-2, high=2), scores, uniform(count, 4)
    attrs = {
        "max_detections": 6,
        "max_classes_per_detection": 1,
        "detections_per_class": 3,
        "num_classes": 3,
        "nms_score_threshold": 0.25,
        "nms_iou_threshold": overlap,
        "use_regular_nms": is_regular,
    }
    scales = {"h_scale": 5.0, "w_scale": 4.0, "x_scale": 9.0, "y_scale": 10.0}
    graph = tflite.single(
        "Custom:TFLite_Detection_PostProcess",
        *map(tflite.fed, inputs),
        to=[tflite.out() for _ in range(4)],
        custom_options=bytes(flexbuffers.Dumps(attrs | scales)),
    )
    expected = list(run_source(graph.to_bytes(), graph.feeds).values())
    attrs["scale"] = list(scales.values())
    check_operator("DetectionPostProcess", *inputs, attrs=attrs, outputs=4, expected=expected)


@pytest.mark.parametrize("pooled", [(1, 1), (2, 3), (7, 7)])
def test_roi_pooling(pooled):
    x = uniform(2, 9, 11, 3, low=-1)
    rois = np.float32([[0, 0, 0, 16, 20], [1, 3, 5, 9, 7], [1, -6, 14, 5, 40], [0, 50, 50, 60, 60]])
    swapped = x.transpose(0, 3, 1, 2), rois[:, [0, 2, 1, 4, 3]]
    (expected,) = run_onnx_node("MaxRoiPool", *swapped, pooled_shape=pooled, spatial_scale=0.5)
    attrs = {"pooled_h": pooled[0], "pooled_w": pooled[1], "scale": 0.5}
    check_operator("ROIPooling", x, rois, attrs=attrs, expected=expected.transpose(0, 2, 3, 1))


def test_a_roi_must_name_an_image():
    rois = [[1.0, 0, 0, 1, 1]]
    with pytest.raises(ModelError, match="the batch is 1"):
        check_operator("ROIPooling", uniform(1, 2, 2, 1), rois, pooled_h=1, pooled_w=1, scale=1)


@pytest.mark.parametrize("clip", [False, True])
def test_prior_box(clip):
    sizes = [(2, 2), (4, 4), (4, 1), (1, 4), (4, 4), (6, 6), (8, 2), (2, 8)]
    boxes = np.array(
        [
            [(x - w / 2) / 12, (y - h / 2) / 10, (x + w / 2) / 12, (y + h / 2) / 10]
            for y in (2.5, 7.5)
            for x in (2, 6, 10)
            for w, h in sizes
        ]
    )
    variances = [0.1, 0.1, 0.2, 0.2]
    expected = np.array([boxes.clip(0, 1) if clip else boxes, [variances] * len(boxes)])
    check_operator(
        "PriorBox",
        uniform(1, 2, 3, 1),
        uniform(1, 10, 12, 3),
        min_sizes=[2, 4],
        max_sizes=[8, 9],
        aspect_ratios=[1, 4, 0.25],
        variances=variances,
        flip=True,
        clip=clip,
        offset=0.5,
        expected=expected.reshape(1, -1, 1, 2),
    )
