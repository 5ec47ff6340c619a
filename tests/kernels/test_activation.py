import math
from typing import get_args

import numpy as np
import pytest

from opulate.kernels.operators.activation import ActivationType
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
    onnx_result,
)


def logistic(x):
    return (1 + math.tanh(x / 2)) / 2


DEFINITIONS = {
    "NO_ACTIVATION": lambda x: x,
    "LINEAR": lambda x: x,
    "RELU": lambda x: max(x, 0),
    "RELU6": lambda x: min(max(x, 0), 6),
    "RELU1": lambda x: min(max(x, -1), 1),
    "HARD_TANH": lambda x: min(max(x, -2), 3),
    "THRESHOLDRELU": lambda x: x if x > 1.5 else 0,
    "LEAKY_RELU": lambda x: x if x > 0 else 1.5 * x,
    "ELU": lambda x: x if x > 0 else 1.5 * math.expm1(x),
    "CELU": lambda x: x if x > 0 else 1.5 * math.expm1(x / 1.5),
    "SELU": lambda x: 1.05070098 * (x if x > 0 else 1.67326324 * math.expm1(x)),
    "ABS": abs,
    "SIGN": lambda x: (x > 0) - (x < 0),
    "TANH": math.tanh,
    "SOFTSIGN": lambda x: x / (1 + abs(x)),
    "SOFTPLUS": lambda x: math.log1p(math.exp(x)),
    "SIGMOID": logistic,
    "SWISH": lambda x: x * logistic(x),
    "FAST_GELU": lambda x: x * logistic(1.702 * x),
    "HSIGMOID": lambda x: min(max(1.5 * x + 0.5, 0), 1),
    "HSWISH": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
}
ATTRS = {"alpha": 1.5, "min_val": -2, "max_val": 3}
each_type = pytest.mark.parametrize("kind", get_args(ActivationType))


@each_type
def test_follows_its_definition(kind):
    x = f32([*np.linspace(-8, 8, 65), -500, -90, 90, 500])
    expected = f32([DEFINITIONS[kind](value) for value in x.tolist()])
    check_operator(
        "Activation", x, activation_type=kind, **ATTRS, expected=expected, rtol=1e-5, atol=1e-6
    )


@each_type
def test_passes_nan_on(kind):
    check_operator("Activation", f32(NAN), activation_type=kind, **ATTRS, expected=f32(NAN))


@pytest.mark.parametrize(
    ("kind", "limits"),
    [("SIGMOID", [0, 1]), ("TANH", [-1, 1]), ("SOFTPLUS", [0, INF]), ("ELU", [-1.5, INF])],
)
def test_reaches_its_limits(kind, limits):
    x = f32([-INF, INF])
    check_operator("Activation", x, activation_type=kind, **ATTRS, expected=f32(limits))


@pytest.mark.parametrize("kind", ["RELU", "RELU6", "RELU1", "HARD_TANH", "ABS", "SIGN"])
def test_is_exact_on_integers(kind):
    x = [-INT32_MAX, -4, 0, 2, 7, INT32_MAX]
    expected = i32([DEFINITIONS[kind](value) for value in x])
    check_operator("Activation", i32(x), activation_type=kind, **ATTRS, expected=expected)


def test_gelu_in_tanh_form():
    x = np.linspace(-6, 6, 49)
    y = f32(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    check_operator("Activation", f32(x), activation_type="GELU", approximate=True, expected=y)


def test_gelu_is_as_accurate_as_its_type():
    x = np.linspace(-10, 10, 70_001, dtype=np.float32).astype(np.float64)
    exact = np.array([DEFINITIONS["GELU"](value) for value in x.tolist()])
    gelu = {"activation_type": "GELU", "backends": ["numpy"]}
    check_operator("Activation", f32(x), **gelu, expected=f32(exact), rtol=4e-7, atol=2e-7)
    check_operator("Activation", x, **gelu, expected=exact, rtol=1e-14, atol=1e-15)


def test_elu_and_leaky_relu_as_primitives():
    x = floats(2, 9)
    check_operator("Elu", x, alpha=0.7, expected=onnx_result("Elu", x, alpha=0.7))
    leaked = onnx_result("LeakyRelu", x, alpha=0.2)
    check_operator("LeakyRelu", x, negative_slope=0.2, expected=leaked)


@pytest.mark.parametrize(
    ("shape", "slopes"), [((5,), (5,)), ((2, 5), (1,)), ((2, 3, 5), (5,)), ((2, 3, 5), (3, 1))]
)
def test_prelu_at_any_rank(shape, slopes):
    x, slope = floats(*shape), floats(*slopes, seed=1)
    check_operator("PReLUFusion", x, constant(slope), expected=onnx_result("PRelu", x, slope))


def test_a_list_of_slopes_runs_along_the_last_axis_however_it_is_shaped():
    x, slope = floats(1, 3, 3, 3), floats(3)
    expected = np.where(x > 0, x, x * slope)
    check_operator("PReLUFusion", x, constant(slope.reshape(3, 1, 1)), expected=expected)


@pytest.mark.parametrize("slope", [0, 0.25, -2, INF, NAN])
def test_no_slope_touches_what_is_positive(slope):
    x = f32([-4, 3, INF])
    check_operator("PReLUFusion", x, f32([slope]), expected=f32([-4 * slope, 3, INF]))


def test_clip_takes_bounds_from_inputs():
    x = f32([-5, 0.5, 5, NAN])
    check_operator("Clip", x, f32(-1), f32([2]), min=0, max=1, expected=f32([-1, 0.5, 2, NAN]))
    check_operator("Clip", x, f32(-1), expected=f32([-1, 0.5, 5, NAN]))
    check_operator("Clip", x, f32(-1), max=3, expected=f32([-1, 0.5, 3, NAN]))


def test_clip_of_integers_with_bounds_past_their_range():
    x = i32([INT32_MIN, 0, INT32_MAX])
    check_operator("Clip", x, min=-3e38, max=INF, expected=x)


def test_glu_along_axis_0():
    x = floats(4, 3)
    check_operator("GLU", x, axis=0, expected=x[:2] / (1 + np.exp(-x[2:])))


def test_refusals():
    x = floats(2, 3)
    assert_refused("activation_type", "Activation", x, activation_type="UNKNOWN")
    assert_refused("min_val", "Activation", x, activation_type="HARD_TANH", min_val=1)
    assert_refused("float, found int32", "Activation", i32([1]), activation_type="SIGMOID")
    assert_refused(r"slope has shape \[4\]", "PReLUFusion", x, floats(4))
    assert_refused("min must be one number", "Clip", x, floats(3))
    assert_refused("NaN", "Clip", i32([1]), min=NAN)
    assert_refused("even extent", "GLU", x)
