import numpy as np
import pytest

from opulate.testing import check_operator

from .onnx_node import run_onnx_node
from .operands import INT32_MIN, NAN, assert_refused, f32, fixed, floats, i32, i64

TIED = floats(4, 5, 6).round()


@pytest.mark.parametrize("k", [0, 1, 4])
@pytest.mark.parametrize("axis", [0, -2, 2])
def test_top_k_agrees_with_onnxruntime(axis, k):
    expected = run_onnx_node("TopK", TIED, i64([k]), axis=axis, outputs=2)
    check_operator("TopKFusion", TIED, i32(k), axis=axis, outputs=2, expected=expected)


@pytest.mark.parametrize("k", [2, 300, 1500])
def test_top_k_of_long_rows(k):
    x = floats(1500, 2).round(1)
    expected = run_onnx_node("TopK", x, i64([k]), axis=0, outputs=2)
    check_operator("TopKFusion", x, fixed(k), outputs=2, expected=expected)


@pytest.mark.parametrize("length", [3, 2000])
def test_nan_ranks_highest(length):
    x = f32([1, NAN, 2] + [0] * (length - 3))
    check_operator("TopKFusion", x, fixed(2), outputs=2, expected=[f32([NAN, 2]), [1, 2]])


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("op", ["ArgMaxFusion", "ArgMinFusion"])
def test_arg_extremes_agree_with_onnxruntime(op, k):
    values, indices = run_onnx_node("TopK", TIED, i64([k]), axis=1, largest="Max" in op, outputs=2)
    attrs = {"axis": 1, "top_k": k, "keep_dims": True, "out_max_value": True}
    check_operator(op, TIED, **attrs, outputs=2, expected=[indices, values])
    check_operator(op, TIED, **attrs, expected=values)


def test_arg_min_works_with_its_default_attributes():
    check_operator("ArgMinFusion", f32([3, 1, 2]), expected=i32(1))


def test_top_k_of_the_least_integer():
    expected = [i32([0, -1]), i32([2, 1])]
    check_operator("TopKFusion", i32([INT32_MIN, -1, 0]), fixed(2), outputs=2, expected=expected)


@pytest.mark.parametrize(
    ("x", "values", "places"),
    [
        (i64([7, 2**40, 7, -1]), i64([7, 2**40, -1]), [0, 1, 0, 2]),
        (f32([NAN, 0, NAN, -0.0]), f32([NAN, 0, NAN]), [0, 1, 2, 1]),
        (np.array([True, False, True]), [True, False], [0, 1, 0]),
        (f32([]), f32([]), []),
    ],
)
def test_unique(x, values, places):
    check_operator("Unique", x, outputs=2, expected=[values, i32(places)])


def test_refusals():
    assert_refused("k 3 is out of range", "TopKFusion", floats(2), fixed(3))
    assert_refused("k -1 is out of range", "TopKFusion", floats(2), fixed(-1))
    assert_refused("top_k 1 is out of range", "ArgMaxFusion", floats(0))
    assert_refused("permutation", "InvertPermutation", i32([0, 2, 2]))
