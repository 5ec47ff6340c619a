import numpy as np
import pytest

from opulate.testing import check_operator

from .operands import (
    INF,
    INT32_MAX,
    NAN,
    assert_refused,
    f32,
    fixed,
    floats,
    i32,
    onnx_result,
)

MODES = "Mean", "Max", "Min", "Prod", "SumSquare", "ASum", "L2"


@pytest.mark.parametrize("mode", [f"Reduce{name}" for name in MODES])
@pytest.mark.parametrize(("axes", "keep"), [([1], False), ([-1, 0], True), ([1, 2], False)])
def test_agrees_with_onnxruntime(mode, axes, keep):
    x = floats(2, 3, 4) - 3  # all negative, which a maximum must survive
    expected = onnx_result(mode.replace("ASum", "L1"), x, axes=axes, keepdims=keep)
    check_operator("ReduceFusion", x, i32(axes), mode=mode, keep_dims=keep, expected=expected)


@pytest.mark.parametrize(
    ("mode", "result"), [("Sum", 0), ("Prod", 1), ("Max", -INF), ("Min", INF), ("Mean", NAN)]
)
def test_over_nothing(mode, result):
    x, expected = floats(2, 0), f32([result] * 2)
    check_operator("ReduceFusion", x, fixed(1), mode=f"Reduce{mode}", expected=expected)


@pytest.mark.parametrize("mode", ["ReduceMax", "ReduceMin", "ReduceSum"])
def test_passes_nan_on(mode):
    x = f32([[1, NAN, 2], [NAN, 1, 2]])
    check_operator("ReduceFusion", x, fixed(1), mode=mode, expected=f32([NAN, NAN]))


@pytest.mark.parametrize("axes", [[], [0, 1, -1]])
def test_empty_and_repeated_axes(axes):
    check_operator("ReduceFusion", i32([[1, 2]]), fixed(axes), mode="ReduceSum", expected=i32(3))


def test_reduce_to_end_keeps_dims():
    x = floats(2, 3, 4)
    attrs = {"mode": "ReduceSum", "reduce_to_end": True, "keep_dims": True, "coeff": 2}
    check_operator("ReduceFusion", x, fixed(1), **attrs, expected=2 * x.sum((1, 2), keepdims=True))


def test_integer_mean_truncates_once_and_does_not_overflow():
    x = i32([[[1, 2], [2, 3]], [[-1, -2], [-2, -2]], [[INT32_MAX] * 2] * 2])
    check_operator("ReduceFusion", x, fixed([1, 2]), expected=i32([2, -1, INT32_MAX]))


def test_a_long_sum_keeps_its_digits():
    x = np.full((200_000, 2), 0.1, np.float32)
    check_operator("ReduceFusion", x, fixed(0), expected=f32([0.1, 0.1]), rtol=1e-5, atol=0)


def test_all_and_any():
    x = np.array([[True, False], [True, True]])
    check_operator("All", x, fixed(1), keep_dims=1, expected=[[False], [True]])
    check_operator("ReduceFusion", ~x, fixed(1), mode="ReduceMax", expected=[True, False])


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(exclusive, reverse):
    x, attrs = f32([[1, 1e30, 2], [INF, 4, 5]]), {"exclusive": exclusive, "reverse": reverse}
    check_operator(
        "CumSum", x, i32(-1), **attrs, expected=onnx_result("CumSum", x, i32(-1), **attrs)
    )


@pytest.mark.parametrize("reduction", ["REDUCTION_SUM", "MEAN", "NONE"])
def test_nll_loss(reduction):
    inputs, name = (floats(4, 3), i32([2, 0, 2, 1]), f32([1, 2, 4])), reduction.split("_")[-1]
    losses = -inputs[0][range(4), inputs[1]] * f32([4, 1, 4, 2])
    loss = {"SUM": losses.sum(), "MEAN": losses.sum() / 11, "NONE": losses}[name]
    check_operator("NLLLoss", *inputs, reduction=reduction, outputs=2, expected=[loss, f32(11)])


def test_refusals():
    x = floats(2, 3)
    assert_refused("axis 2 is out of range", "ReduceFusion", x, fixed(2))
    assert_refused("one axis", "ReduceFusion", x, fixed([0, 1]), reduce_to_end=True)
    assert_refused("division by zero", "ReduceFusion", i32([[]]), fixed(1))
    assert_refused("index -1 is out of range", "NLLLoss", x, i32([0, -1]), floats(3))
