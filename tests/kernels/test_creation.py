import numpy as np
import pytest

from opulate.base.errors import LimitError
from opulate.testing import check_operator

from .operands import (
    INF,
    INT32_MAX,
    INT32_MIN,
    NAN,
    assert_refused,
    f32,
    fixed,
    floats,
    i32,
    i64,
    onnx_result,
)


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3)])
def test_fill(shape):
    expected = np.full(shape, 2**40)
    check_operator("Fill", i64([2**40]), i64(shape), expected=expected)
    check_operator("FillV2", i64(shape), i64(2**40), expected=expected)


@pytest.mark.parametrize(
    ("data_type", "value", "expected"),
    [
        (30, 1, [True]),
        (35, -2, i64([-2])),
        (34, INT32_MAX, i32([INT32_MAX])),
        (42, -INF, f32([-INF])),
    ],
)
def test_constant_of_shape(data_type, value, expected):
    attrs = {"data_type": data_type, "value": [value]}
    check_operator("ConstantOfShape", i32([1]), **attrs, expected=expected)


def test_filled_like_ignores_the_values():
    check_operator("ZerosLike", f32([NAN, INF]), expected=f32([0, 0]))
    check_operator("OnesLike", [False], expected=[True])


@pytest.mark.parametrize(
    "bounds", [(5, 1, 1), (5, 1, -3), (0, 0, 1), (INT32_MIN, INT32_MAX, INT32_MAX)]
)
def test_range_of_integers(bounds):
    check_operator("Range", *map(i32, bounds), expected=i32(range(*bounds)))


def test_range_of_floats_counts_in_float32():
    check_operator("Range", f32(0), f32(0.3), f32(0.1), expected=f32([0, 0.1, 0.2]))


def test_ragged_range_broadcasts():
    expected = [i32([0, 2, 2, 3]), i32([0, 2, 3])]
    check_operator("RaggedRange", i32([0, 5, 3]), i32(4), i32(2), outputs=2, expected=expected)


@pytest.mark.parametrize(("count", "expected"), [(0, []), (1, [1]), (5, [1, 0.5, 0, -0.5, -1])])
def test_lin_space(count, expected):
    check_operator("LinSpace", f32(1), f32(-1), i32(count), expected=f32(expected))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_with_a_pair_agrees_with_onnxruntime(axis):
    operands = i64([[0, -1], [3, -4]]), i64(3), i64([7, 9])
    check_operator(
        "OneHot", *operands, axis=axis, expected=onnx_result("OneHot", *operands, axis=axis)
    )


def test_one_hot_with_on_and_off_does_not_wrap():
    operands = i32([1, -1]), fixed(2), f32(0), f32(-INF)
    check_operator("OneHot", *operands, axis=-1, expected=f32([[-INF, 0], [-INF, -INF]]))


@pytest.mark.parametrize("k", [-(2**40), -1, 0, 2, 2**40])
@pytest.mark.parametrize("op", ["Triu", "Tril"])
def test_triangle(op, k):
    x = np.full((2, 3, 4), -INF, np.float32)
    check_operator(op, x, i64(k), expected=onnx_result("Trilu", x, i64(k), upper=op == "Triu"))


@pytest.mark.parametrize(
    ("op", "operand", "attrs", "mean", "deviation"),
    [
        ("UniformReal", i32([100, 100]), {}, 0.5, 12**-0.5),
        ("RandomStandardNormal", i32([100, 100]), {}, 0, 1),
        ("RandomNormal", floats(100, 100), {"mean": 3, "scale": 0.5}, 3, 0.5),
    ],
)
def test_random(op, operand, attrs, mean, deviation):
    def draw(seed):
        return check_operator(op, operand, seed=seed, **attrs)

    y = draw(-7)
    assert (y.shape, y.dtype) == ((100, 100), np.float32)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
    assert np.array_equal(y, draw(-7))
    assert not np.array_equal(y, draw(8))
    assert not np.array_equal(draw(0), draw(0))


def test_refusals():
    assert_refused("negative extent", "Fill", f32(1), i32([-1]))
    assert_refused("data_type", "ConstantOfShape", i32([1]), data_type=12)
    assert_refused("delta must not be 0", "Range", i32(0), i32(1), i32(0))
    assert_refused("no range", "Range", f32(0), f32(NAN), f32(1))
    assert_refused("no range", "Range", f32(0), f32(INF), f32(1))
    assert_refused("rank 2 or more", "Triu", floats(3))


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Fill", [f32(0), i32([INT32_MAX] * 3)]),
        ("Range", [i32(0), i32(INT32_MAX), i32(1)]),
        ("RaggedRange", [i32(0), i32(INT32_MAX), i32(1)]),  # whose values are not even an output
        ("OneHot", [i32([0]), i32(INT32_MAX), [False, True]]),
        ("TileFusion", [floats(2), i32([INT32_MAX])]),
        ("UniformReal", [i32([INT32_MAX])]),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(op, operands):
    with pytest.raises(LimitError, match="max_tensor_bytes"):
        check_operator(op, *operands)
