import math

import numpy as np
import pytest

from opulate.schema.dtypes import type_id_of
from opulate.testing import check_operator
from support.oracles import unless_old

from .operands import INF, NAN, assert_refused, f32, fixed, floats, i32, i64, onnx_result

AWKWARD = f32([-INF, -2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 1e6, INF, NAN])
ERF = pytest.param("Erf", marks=unless_old("onnxruntime", "gives 1 for NaN"))


@pytest.mark.parametrize(
    "op", ["Abs", "Neg", "Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Log", "Sin", "Cos", ERF]
)
def test_agrees_with_onnxruntime(op):
    check_operator(op, AWKWARD, expected=onnx_result(op, AWKWARD))


def test_erf_is_as_accurate_as_float32():
    x = f32([*np.linspace(-6, 6, 70_001), *np.logspace(-30, 38, 500), *-np.logspace(0, 38, 500)])
    exact = f32([math.erf(value) for value in x.tolist()])
    y = check_operator("Erf", x, expected=exact, rtol=6e-7, atol=0, backends=["numpy"])
    assert (np.abs(y[np.abs(x) > 4.5]) == 1).all()


def test_erf_of_doubles():
    check_operator("Erf", np.array([0.5]), expected=np.array([math.erf(0.5)]), rtol=1e-15, atol=0)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("Rsqrt", f32([0, 4, INF, -1]), f32([INF, 0.5, 0, NAN])),
        ("Log1p", f32([-1, 1e-10]), f32([-INF, 1e-10])),
        ("IsFinite", f32([0, INF, NAN]), [True, False, False]),
        ("Floor", i64([2**60 + 1]), i64([2**60 + 1])),
        ("Square", i32([-3, 4]), i32([9, 16])),
        ("LogicalNot", i32([0, 256]), i32([1, 0])),
        ("Abs", np.array([3 + 4j], np.complex64), f32([5])),
    ],
)
def test_values(op, x, expected):
    check_operator(op, x, expected=expected, atol=0)


@pytest.mark.parametrize(("base", "scale", "shift"), [(2, 1, 0), (-1, 0.5, 1), (10, -0.3, 0.2)])
def test_exp_uses_all_its_attributes(base, scale, shift):
    x = floats(7)
    expected = (math.e if base == -1 else base) ** (scale * x + shift)
    check_operator("ExpFusion", x, base=base, scale=scale, shift=shift, expected=expected)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (f32([-1.9, 1.9]), i32([-1, 1])),
        (f32([0, 0.5, 256, NAN]), np.array([False, True, True, True])),
        (f32([-1.5, 300, 255.9]), np.array([255, 44, 255], np.uint8)),
        (i32([0, 256]), np.array([False, True])),
        (np.array([-128, 127], np.int8), f32([-128, 127])),
        (np.array(True), i64(1)),
    ],
)
def test_cast(x, expected):
    y = check_operator("Cast", x, fixed(type_id_of(expected.dtype)), expected=expected)
    assert y.dtype == expected.dtype


def test_cast_to_float16_keeps_float32_as_the_official_runtime_does():
    x = f32([1.0001, 70_000])
    check_operator("Cast", x, fixed(type_id_of(np.float16)), expected=x, rtol=0, atol=0)


def test_refusals():
    assert_refused("float, found int32", "Sqrt", i32([4]))
    assert_refused("base", "ExpFusion", floats(2), base=0)
    assert_refused("unknown data type 999", "Cast", floats(2), fixed(999))
    assert_refused("strings", "Cast", floats(2), fixed(12))
