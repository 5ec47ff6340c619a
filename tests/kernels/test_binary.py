import numpy as np
import pytest

from opulate.testing import check_operator, constant

from .operands import (
    INF,
    INT32_MAX,
    INT32_MIN,
    NAN,
    assert_refused,
    f32,
    floats,
    i32,
    i64,
    onnx_result,
)

ONNX_NAMES = {
    "AddFusion": "Add",
    "SubFusion": "Sub",
    "MulFusion": "Mul",
    "DivFusion": "Div",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "Equal": "Equal",
    "Less": "Less",
    "LessEqual": "LessOrEqual",
    "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
}


@pytest.mark.parametrize("op", ONNX_NAMES)
@pytest.mark.parametrize(
    "values", [f32([-INF, -7, 0, 2, INF, NAN]), i32([-7, -2, 2, 7]), i64([-(2**30), -3, 2**30 + 1])]
)
def test_every_pair_agrees_with_onnxruntime(op, values):
    a, b = values[:, None], values
    assert check_operator(op, a, b, expected=onnx_result(ONNX_NAMES[op], a, b)).ndim == 2


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
@pytest.mark.parametrize(
    ("op", "expected"),
    [("FloorDiv", [3, -4, -4, 3]), ("FloorMod", [1, 1, -1, -1]), ("Mod", [1, -1, 1, -1])],
)
def test_signs_in_division(op, expected, dtype):
    a, b = np.array([7, -7, 7, -7], dtype), np.array([2, 2, -2, -2], dtype)
    check_operator(op, a, b, expected=np.array(expected, dtype))


def test_integer_division_is_exact_at_the_extremes():
    a, b = i32([INT32_MAX, INT32_MIN, INT32_MIN]), i32([1, 3, INT32_MAX])
    check_operator("DivFusion", a, b, expected=i32([INT32_MAX, -715827882, -1]))


def test_floor_div_floors_the_rounded_quotient():
    check_operator("FloorDiv", f32([1]), f32([0.1]), expected=f32([10]))


@pytest.mark.parametrize("op", ["DivFusion", "RealDiv", "FloorDiv", "FloorMod", "Mod"])
def test_integer_division_by_zero_is_refused(op):
    assert_refused("division by zero", op, i32([1, 2]), i32([1, 0]))


@pytest.mark.parametrize(("op", "expected"), [("SubFusion", [0, 6, 1]), ("DivFusion", [0, 6, 1.5])])
def test_fused_activation(op, expected):
    a, b = f32([-4, 20, 3]), f32(2)
    check_operator(op, a, b, activation_type="RELU6", expected=f32(expected))


def test_logic_keeps_the_type_of_its_inputs():
    check_operator("LogicalAnd", f32([0.5, 0, 2]), f32([2, 2, 0]), expected=f32([1, 0, 0]))
    check_operator("LogicalAnd", i32([2, 1]), i32([4, 0]), expected=i32([1, 0]))
    check_operator("Equal", [True, False], [True, True], expected=[True, False])


def test_an_integer_never_widens_a_float():
    assert check_operator("AddFusion", f32([0.5]), i64([2]), expected=f32([2.5])).dtype == "f4"
    assert check_operator("AddFusion", i32([1]), i64([2**40]), expected=[2**40 + 1]).dtype == "i8"


def test_many_operands_broadcast():
    a, b, c = floats(3), floats(2, 1), floats()
    check_operator("AddN", a, b, c, expected=a + b + c)
    check_operator("Eltwise", a, b, c, mode="PROD", expected=a * b * c)


@pytest.mark.parametrize(
    "exponent", [f32(2), f32([[3]]), f32(0.5), f32(0), f32([[1], [-2]]), i32(3)]
)
def test_power_broadcasts(exponent):
    x = f32([-2, 0, 0.5, 3])
    check_operator("PowFusion", x, constant(exponent), expected=onnx_result("Pow", x, exponent))


def test_power_of_integers():
    check_operator("PowFusion", i64([3]), i32([39]), expected=i64([3**39]))
    check_operator("PowFusion", i32([2, 1, -1]), i32(-1), expected=i32([0, 1, -1]))


@pytest.mark.parametrize("op", ["Where", "Select"])
def test_choice_broadcasts(op):
    condition, a, b = np.array([[True], [False]]), floats(3), f32([-INF])
    check_operator(op, condition, a, b, expected=onnx_result("Where", condition, a, b))


def test_select_picks_a_whole_tensor_of_any_shape():
    a, b = floats(2), floats(3, 1)
    check_operator("Select", [True], a, b, expected=a)
    check_operator("Select", [False], a, b, expected=b)


def test_where_alone_lists_coordinates():
    check_operator("Where", f32([[0, NAN], [0.1, 0]]), expected=i32([[0, 1], [1, 0]]))
    check_operator("Where", f32([[0, 0]]), expected=np.zeros((0, 2), np.int32))


def test_refusals():
    assert_refused(r"\[2, 3\] and \[2\] do not broadcast", "AddFusion", floats(2, 3), floats(2))
    assert_refused("activation_type", "MulFusion", floats(2), floats(2), activation_type="TANH")
    assert_refused("found bool", "SubFusion", [True], [True])
    assert_refused("found 2", "Where", [True], floats(1))
    assert_refused("mode", "Eltwise", floats(2), floats(2), mode="UNKNOWN")
