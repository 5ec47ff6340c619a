import numpy as np
import pytest

import opulate
from opulate.graph.builder import Builder
from opulate.testing import check_operator, constant

from .onnx_node import run_onnx_node
from .operands import INF, assert_refused, f32, floats, onnx_result


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_layer_norm_agrees_with_onnxruntime(axis):
    x = floats(2, 3, 5)
    gamma, beta = floats(*x.shape[axis:], seed=1), floats(*x.shape[axis:], seed=2)
    y, mean, inverse = run_onnx_node("LayerNormalization", x, gamma, beta, axis=axis, outputs=3)
    moments = [m.reshape(x.shape[:axis]) for m in (mean, inverse**-2 - 1e-5)]
    axes = {"begin_norm_axis": axis, "begin_params_axis": axis}
    check_operator("LayerNormFusion", x, gamma, beta, **axes, outputs=3, expected=[y, *moments])


def test_layer_norm_with_weights_wider_than_the_layer():
    x, gamma, beta = floats(2, 3, 5), floats(3, 5), floats(3, 5, seed=1)
    expected = onnx_result("LayerNormalization", x, np.ones(5, np.float32)) * gamma + beta
    axes = {"begin_norm_axis": 2, "begin_params_axis": 1}
    check_operator("LayerNormFusion", x, constant(gamma), constant(beta), **axes, expected=expected)


def test_layer_norm_survives_a_large_mean():
    x = f32([[10_000, 10_002] * 8])
    check_operator("LayerNormFusion", x, begin_norm_axis=1, expected=f32([[-1, 1] * 8]))


def group_norm_by_loop(x, groups, gamma, beta):
    """With the channels on axis 1."""
    y, width = np.empty_like(x), x.shape[1] // groups
    for n, c in np.ndindex(x.shape[:2]):
        group = x[n, c - c % width :][:width].astype(np.float64)
        y[n, c] = (x[n, c] - group.mean()) / np.sqrt(group.var() + 1e-5) * gamma[c] + beta[c]
    return y


@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 3, 4)])
@pytest.mark.parametrize(
    ("op", "attrs"), [("InstanceNorm", {}), ("GroupNormFusion", {"num_groups": 2})]
)
def test_the_format_of_the_tensor_says_where_the_channels_are(op, attrs, shape, layout, backend):
    x, gamma, beta = floats(*shape), floats(6), floats(6, seed=1)
    expected = group_norm_by_loop(x, attrs.get("num_groups", 6), gamma, beta)
    if layout == "NHWC":
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    builder = Builder()
    source = builder.input("x", x.shape)
    source.format = layout
    model = builder.finish(y=builder.add(op, source, gamma, beta, epsilon=1e-5, **attrs))
    y = opulate.Session(model, backend).run([x])["y"]
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_batch_norm_with_statistics_given_at_run_time():
    x, scale, offset, mean = floats(4, 3), floats(3), floats(3, seed=1), floats(3, seed=2)
    inputs = x, scale, offset, mean, f32([0.5, 1, 2])
    expected = onnx_result("BatchNormalization", *inputs, epsilon=0.1)
    check_operator("FusedBatchNorm", *inputs, epsilon=0.1, expected=expected)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("axis", [0, -1])
def test_lp_normalization(axis, p):
    x = floats(3, 4)
    x[0], x[:, 0] = 0, 0
    expected = onnx_result("LpNormalization", x, axis=axis, p=p)
    check_operator("LpNormalization", x, axis=axis, p=p, expected=expected)


def test_l2_normalize_over_inner_axes():
    x = floats(2, 3, 4)
    expected = x / np.linalg.norm(x, axis=(0, 1), keepdims=True)
    check_operator("L2NormalizeFusion", x, axis=[1, 0], expected=expected)


@pytest.mark.parametrize("radius", [0, 2, 9])
def test_lrn(radius):
    x, size = floats(1, 2, 2, 5), 2 * radius + 1
    attrs = {"bias": 2.0, "beta": 0.75}
    y = onnx_result("LRN", x.transpose(0, 3, 1, 2), size=size, alpha=0.1 * size, **attrs)
    check_operator(
        "LRN", x, depth_radius=radius, alpha=0.1, **attrs, expected=y.transpose(0, 2, 3, 1)
    )


def test_scale_lines_up_from_its_axis():
    x, scale, offset = floats(3, 3, 3), floats(3), f32([1])
    check_operator("ScaleFusion", x, scale, offset, axis=-2, expected=x * scale[:, None] + 1)


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_along_any_axis(op, axis):
    x = floats(2, 3, 5) * 40
    attr = [axis] if op == "Softmax" else axis
    check_operator(op, x, axis=attr, expected=onnx_result(op, x, axis=axis))


def test_log_softmax_of_a_near_certainty():
    expected = f32([0, -18, -18]) - np.log1p(2 * np.exp(f32(-18)))
    x = f32([0, -18, -18])
    check_operator("LogSoftmax", x, expected=expected, atol=0, backends=["numpy"])


def test_softmax_of_masked_scores():
    x = f32([[0, -INF, 0], [-INF, -INF, -INF]])
    check_operator("Softmax", x, axis=[1], expected=f32([[0.5, 0, 0.5], [np.nan] * 3]))


def test_refusals():
    x, three, four = floats(2, 5, 3), floats(3), floats(4)
    assert_refused("variance must have a value for each of the 3", "BatchNorm", x, three, four)
    assert_refused("epsilon", "InstanceNorm", x, three, three, epsilon=-1)
    assert_refused("num_groups 2 does not divide", "GroupNormFusion", x, three, three, num_groups=2)
    assert_refused("begin_norm_axis 3", "LayerNormFusion", x, begin_norm_axis=3)
    assert_refused(r"gamma must have shape \[3\]", "LayerNormFusion", x, four, begin_params_axis=2)
    assert_refused("from axis 1 on", "ScaleFusion", x, three, axis=1)
    assert_refused("p: should be 1 or 2", "LpNormalization", x, p=3)
    assert_refused("axis 3 is out of range", "Softmax", x, axis=[3])
