import math

import numpy as np
import pytest

from opulate.graph import Tensor
from opulate.testing import check_operator, constant
from support.device import needs_device, run_on_device

from .spatial import normal, one_node, pair, refused, run

MODES = ["ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL"]


def on_onnxruntime(x, size, **attrs):
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper = onnx.helper
    sizes = onnx.numpy_helper.from_array(np.array([len(x), x.shape[3], *size]), "sizes")
    ends = [[helper.make_tensor_value_info(name, 1, None)] for name in "xy"]
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **attrs)
    graph = helper.make_graph([node], "resize", *ends, [sizes])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    session = ort.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x.transpose(0, 3, 1, 2)})[0].transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("method", "mode"),
    [
        *(("LINEAR", m) for m in MODES),
        *(("CUBIC", m) for m in MODES[:2]),
        ("NEAREST", "ASYMMETRIC"),
    ],
)
@pytest.mark.parametrize(("old", "new"), [((5, 7), (11, 9)), ((9, 8), (4, 13)), ((1, 4), (3, 1))])
def test_agrees_with_onnxruntime(method, mode, old, new):
    x = normal(2, *old, 3)
    expected = on_onnxruntime(
        x,
        new,
        mode=method.lower(),
        coordinate_transformation_mode=mode.lower(),
        nearest_mode="floor",
    )
    attrs = {"method": method, "coordinate_transform_mode": mode, "cubic_coeff": -0.75}
    check_operator("Resize", x, constant(new), expected=expected, **attrs)


@needs_device
@pytest.mark.parametrize("method", ["NEAREST", "LINEAR", "CUBIC"])
@pytest.mark.parametrize("mode", MODES)
def test_agrees_with_the_device(method, mode):
    rng = np.random.default_rng(len(method + mode))
    for _ in range(3):
        x, size = normal(1, *pair(rng, 2, 50), 2), pair(rng, 2, 50)
        attrs = {"method": method, "coordinate_transform_mode": mode, "cubic_coeff": -0.5}
        model = one_node("Resize", [Tensor("x", x.shape), constant(size)], Tensor(), **attrs)
        np.testing.assert_allclose(run(model, x), run_on_device(model, [x])[0], atol=1e-4)


def test_half_pixel_nearest_floors_as_the_device_does():
    x = np.arange(4, dtype=np.int32).reshape(1, 1, 4, 1)
    attrs = {"method": "NEAREST", "coordinate_transform_mode": "HALF_PIXEL", "nearest_mode": "CEIL"}
    y = check_operator("Resize", x, new_height=1, new_width=8, **attrs)
    assert y.ravel().tolist() == [0, 0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ([4, 6], (4, 6)),
        ([1, 4, 6, 2], (4, 6)),
        ([1.5, 1.7], (8, 12)),
        ([1, 1.5, 0.7, 1], (8, 5)),
        ([2], (9, 13)),
    ],
)
def test_the_size_input_in_each_form(size, expected):
    y = check_operator(
        "Resize", normal(1, 5, 7, 2), constant(size), new_height=9, new_width=9, backends=[]
    )
    assert y.shape[1:3] == expected


def test_the_aspect_ratio_is_preserved_on_request():
    y = check_operator("Resize", normal(1, 4, 8, 1), constant([12, 12]), preserve_aspect_ratio=True)
    assert y.shape == (1, 6, 12, 1)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ([0, 6], "positive size"),
        ([1, 2, 3], r"\[h, w\]"),
        ([np.nan, 1], "finite"),
        ([2**30, 2**30], "over the limit"),
    ],
)
def test_refusals_name_the_cause(size, message):
    with refused(message):
        check_operator("Resize", normal(1, 5, 7, 2), constant(size))


def sample(image, row, column, method):
    if not (0 <= row <= image.shape[0] - 1 and 0 <= column <= image.shape[1] - 1):
        return -9
    if method == "NEAREST":
        return image[math.floor(row + 0.5), math.floor(column + 0.5)]
    nearness = [
        (1 - abs(np.arange(n) - at)).clip(0)
        for n, at in zip(image.shape, (row, column), strict=False)
    ]
    return np.einsum("h,w,hwc->c", *nearness, image)


@pytest.mark.parametrize("method", ["LINEAR", "NEAREST"])
@pytest.mark.parametrize("size", [(4, 5), (1, 3)])
def test_crop_and_resize_agrees_with_loops(method, size):
    x, images = normal(2, 7, 9, 3), [1, 0, 1]
    boxes = np.array([[0.11, 0.23, 0.83, 0.9], [0.9, 1, 0.2, 0], [-0.3, 0.4, 0.7, 1.3]], np.float32)
    expected = np.zeros((3, *size, 3))
    for n, i, j in np.ndindex(3, *size):
        shares = [
            step / (count - 1) if count > 1 else 0.5
            for step, count in zip((i, j), size, strict=True)
        ]
        row, column = (boxes[n, :2] + shares * (boxes[n, 2:] - boxes[n, :2])) * (6, 8)
        expected[n, i, j] = sample(x[images[n]], row, column, method)
    attrs = {"method": method, "extrapolation_value": -9}
    check_operator(
        "CropAndResize", x, boxes, constant(images), constant(size), expected=expected, **attrs
    )


@pytest.mark.parametrize(
    ("images", "size", "message"),
    [
        ([2], [2, 2], "image index 2 is out of range"),
        ([0, 0], [2, 2], "boxes must be"),
        ([0], [0, 2], "size"),
    ],
)
def test_crop_and_resize_refusals(images, size, message):
    with refused(message):
        check_operator(
            "CropAndResize", normal(2, 4, 4, 1), normal(1, 4), constant(images), constant(size)
        )


@pytest.mark.parametrize(
    ("old", "new"), [((27, 34), (29, 22)), ((38, 8), (29, 27)), ((16, 8), (9, 27))]
)
def test_a_box_that_ends_on_the_edge_stays_inside(old, new):
    boxes = np.float32([[0, 0, 1, 1], [0.3, 0.1, 1, 1], [1, 1, 0, 0]])
    operands = np.ones((1, *old, 1), np.float32), boxes, constant([0, 0, 0]), constant(new)
    check_operator("CropAndResize", *operands, expected=np.ones((3, *new, 1)))
