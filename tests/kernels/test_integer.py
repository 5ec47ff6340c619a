"""Quantised convolutions, products and averages, against integer arithmetic done by hand."""

import math

import numpy as np
import pytest

from opulate.graph import Tensor
from opulate.kernels.common.integer import FixedPoint
from opulate.testing import constant
from support.device import needs_device, run_on_device

from .spatial import (
    BACKENDS,
    convolve,
    entries,
    normal,
    one_node,
    quantized,
    run,
    scatter,
    stored,
)

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_type = pytest.mark.parametrize(("dtype", "middle"), [(np.int8, 0), (np.uint8, 128)])
X_SCALE, Y_SCALE = 0.03125, 0.25


def scaled(total, ratio):
    """The two roundings of gemmlowp, in Python's integers."""
    fraction, exponent = math.frexp(ratio)
    high = ((int(total) << max(exponent, 0)) * round(fraction * 2**31) + 2**30) >> 31
    unit = 1 << max(-exponent, 0)
    return (abs(high) + unit // 2) // unit * (-1 if high < 0 else 1)


def requantized(sums, scales, zero_point, dtype=np.int8):
    steps = np.vectorize(scaled)(sums, X_SCALE * scales / Y_SCALE) + zero_point
    return steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def weight_scales(count):
    return (
        np.random.default_rng(count).uniform(0.004, 0.012, count).astype(np.float32).astype(float)
    )


def biases(count):
    return stored((count,), np.int16).astype(np.int32) // 8


def check_exact(op, x, weight, scales, sums, backend, *, middle=0, is_fed=False, **attrs):
    """`sums` come from x less 5 and the weight less 2, both counted from `middle`."""
    bias = biases(sums.shape[-1])
    quant = entries(scales, middle + 2)
    operand = (
        Tensor("w", weight.shape, weight.dtype, quant=quant)
        if is_fed
        else constant(weight, quant=quant)
    )
    inputs = [quantized(x.shape, X_SCALE, middle + 5, x.dtype), operand, constant(bias)]
    model = one_node(op, inputs, quantized((), Y_SCALE, middle - 9, x.dtype), "QUANT_ALL", **attrs)
    expected = requantized(sums + bias, np.resize(scales, len(bias)), middle - 9, x.dtype)
    if attrs.get("activation_type") == "RELU6":
        expected = expected.clip(middle - 9, middle - 9 + round(6 / Y_SCALE))
    assert len(np.unique(expected)) > 5
    np.testing.assert_array_equal(run(model, *[x, weight][: 1 + is_fed], backend=backend), expected)


@pytest.mark.parametrize("ratio", [1e-12, 3e-7, 0.0013, 0.25, 0.3, 0.5, 0.999999999999, 1, 37.5])
def test_fixed_point_rounds_twice(ratio):
    sums = np.concatenate([np.arange(-2000, 2000), stored((2000,), np.int32) // 64])
    expected = [scaled(total, ratio) for total in sums]
    assert FixedPoint.of(np.array([ratio]))(sums.astype(np.int64)).tolist() == expected


@each_backend
@each_type
@pytest.mark.parametrize(
    ("group", "depth", "filters"), [(1, 5, 7), (6, 1, 6), (3, 1, 6), (2, 3, 4)]
)
@pytest.mark.parametrize("form", ["per channel", "fed"])
def test_convolution(backend, dtype, middle, group, depth, filters, form):
    x, weight = stored((2, 6, 7, group * depth), dtype), stored((filters, 3, 2, depth), dtype)
    geometry = {"stride": (2, 1), "dilation": (1, 2), "pad_list": (1, 2, 0, 1), "group": group}
    sums = convolve(x - (middle + 5.0), weight - (middle + 2.0), *geometry.values())
    scales = weight_scales(1 if form == "fed" else filters)
    options = {"middle": middle, "is_fed": form == "fed", "activation_type": "RELU6"}
    check_exact("Conv2DFusion", x, weight, scales, sums, backend, **options, **geometry)


@each_backend
@pytest.mark.parametrize(
    ("group", "each", "count"), [(1, 5, 5), (1, 4, 4), (4, 1, 4), (2, 3, 3), (1, 3, 1)]
)
@pytest.mark.parametrize("kernel", [1, 3])
def test_transposed_convolution(backend, group, each, count, kernel):
    x, weight = stored((1, 4, 5, 4)), stored((4, kernel, kernel, each))
    geometry = {"stride": (2, 2), "dilation": (1, 1), "pad_list": (1, 0, 0, 1), "group": group}
    sums = scatter(x - 5.0, weight - 2.0, *geometry.values())
    check_exact("Conv2dTransposeFusion", x, weight, weight_scales(count), sums, backend, **geometry)


@each_backend
@each_type
@pytest.mark.parametrize("form", ["plain", "transposed", "fed", "full connection"])
def test_matrix_product(backend, dtype, middle, form):
    x, weight = stored((7, 9), dtype), stored((9, 9), dtype)
    sums = (x - (middle + 5.0)) @ (weight - (middle + 2.0))
    op = "FullConnection" if form == "full connection" else "MatMulFusion"
    attrs = {"transpose_b": True} if form == "transposed" else {"is_fed": form == "fed"}
    weight = weight if form in ("plain", "fed") else weight.T
    check_exact(
        op,
        x,
        weight,
        weight_scales(1 if form == "fed" else 9),
        sums,
        backend,
        middle=middle,
        **attrs,
    )


@each_backend
@pytest.mark.parametrize("op", ["MatMulFusion", "Conv2DFusion"])
def test_sums_past_the_reach_of_float32_are_exact(backend, op):
    depth, shape = 4001, (1, 1, 1, -1) if op == "Conv2DFusion" else (-1,)
    x = np.full(depth, 127, np.int8).reshape(shape)
    bias = constant(np.array([3 - 127 * 127 * depth], np.int32))
    inputs = [quantized(x.shape, 1.0), constant(x, quant=entries(1.0)), bias]
    model = one_node(op, inputs, quantized((), 1.0), "QUANT_ALL")
    assert run(model, x, backend=backend).item() == 3


@each_backend
@pytest.mark.parametrize("op", ["FullConnection", "Conv2DFusion"])
def test_a_float_bias_and_a_float_result(backend, op):
    ones = (1, 1) if op == "Conv2DFusion" else ()
    x, weight, bias, scales = (
        stored((3, *ones, 8)),
        stored((4, *ones, 8)),
        normal(4),
        weight_scales(4),
    )
    inputs = [
        quantized(x.shape, X_SCALE, 5),
        constant(weight, quant=entries(scales)),
        constant(bias),
    ]
    model = one_node(op, inputs, Tensor(), "QUANT_ALL", activation_type="RELU")
    expected = ((x - 5.0) @ weight.squeeze().T * X_SCALE * scales + bias).clip(0)
    np.testing.assert_allclose(run(model, x, backend=backend), expected, atol=1e-5)


@each_backend
def test_scales_along_the_summed_axis_are_honoured(backend):
    x, weight, scales = stored((3, 6)), stored((6, 4)), weight_scales(6)
    inputs = [quantized(x.shape, X_SCALE), constant(weight, quant=entries(scales))]
    model = one_node("MatMulFusion", inputs, Tensor(), "QUANT_ALL")
    expected = x * X_SCALE @ (weight * scales[:, None])
    np.testing.assert_allclose(run(model, x, backend=backend), expected, atol=1e-4)


@each_backend
def test_an_average_rounds_the_stored_integers(backend):
    x = np.array([1, 2, -1, -2, 100, 101], np.int8).reshape(1, 1, 6, 1)
    model = one_node(
        "AvgPoolFusion",
        [quantized(x.shape, 0.1, 50)],
        quantized((), 0.1, 50),
        "QUANT_ALL",
        kernel_size=(1, 2),
    )
    assert run(model, x, backend=backend).ravel().tolist() == [2, -2, 101]


@needs_device
@pytest.mark.parametrize(("kernel", "group"), [(1, 1), (3, 1), (3, 8)])
def test_convolutions_are_the_devices_to_the_bit(kernel, group):
    x, weight, scales = (
        stored((1, 12, 12, 8)),
        stored((8, kernel, kernel, 8 // group)).clip(-127),
        weight_scales(8),
    )
    bias = constant(biases(8), quant=entries(X_SCALE * scales))
    inputs = [quantized(x.shape, X_SCALE, 5), constant(weight, quant=entries(scales)), bias]
    model = one_node(
        "Conv2DFusion",
        inputs,
        quantized((), Y_SCALE, -9),
        "QUANT_ALL",
        group=group,
        pad_mode="SAME",
    )
    np.testing.assert_array_equal(run(model, x), run_on_device(model, [x])[0])
