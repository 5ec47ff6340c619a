import numpy as np
import pytest

import opulate
from opulate.graph import Model, Node, Tensor
from opulate.testing import check_operator, constant
from support.device import needs_device, run_on_device

from .spatial import BACKENDS, entries, normal, one_node, quantized, refused, run, stored

INT8, UINT8, FLOAT32 = 32, 37, 43
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@each_backend
@pytest.mark.parametrize(("dtype", "type_id", "zero"), [(np.int8, INT8, 3), (np.uint8, UINT8, 131)])
def test_quantising_rounds_halves_away_and_saturates(backend, dtype, type_id, zero):
    x = np.array([0, 0.25, -0.25, 0.24, 1.25, 1e9, -np.inf], np.float32)
    model = one_node(
        "QuantDTypeCast", [Tensor("x", x.shape)], quantized((), 0.5, zero, dtype), dst_t=type_id
    )
    assert (run(model, x, backend=backend).astype(int) - zero).tolist() == [
        0,
        1,
        -1,
        0,
        3,
        124,
        -131,
    ]


@each_backend
def test_dequantising_and_requantising(backend):
    x = stored((50,))
    model = one_node("QuantDTypeCast", [quantized(x.shape, 0.5, 3)], Tensor(), dst_t=FLOAT32)
    np.testing.assert_array_equal(run(model, x, backend=backend), (x - 3.0) / 2)
    model = one_node(
        "QuantDTypeCast", [quantized(x.shape, 0.5, 3)], quantized((), 0.25, -1), dst_t=INT8
    )
    np.testing.assert_array_equal(
        run(model, x, backend=backend), ((x - 3.0) * 2 - 1).clip(-128, 127)
    )


@each_backend
@pytest.mark.parametrize(
    ("source", "target", "type_id", "step"),
    [(np.int8, np.uint8, UINT8, 128), (np.uint8, np.int8, INT8, -128)],
)
def test_between_signed_and_unsigned_the_scales_play_no_part(
    backend, source, target, type_id, step
):
    x = stored((50,), source)
    model = one_node(
        "QuantDTypeCast",
        [quantized(x.shape, 0.5, 3, source)],
        quantized((), 2, 9, target),
        dst_t=type_id,
    )
    np.testing.assert_array_equal(run(model, x, backend=backend), x.astype(int) + step)


@needs_device
def test_the_device_also_ignores_them():
    x = stored((50,))
    output = quantized((), 2, 9, np.uint8)
    model = one_node(
        "QuantDTypeCast", [quantized(x.shape, 0.5, 3)], output, src_t=INT8, dst_t=UINT8
    )
    np.testing.assert_array_equal(run(model, x), run_on_device(model, [x])[0])


def test_a_weight_whose_entries_are_inputs():
    q, zero_points = stored((4, 3)), np.int32([1, 0, -2])
    scales, shifts, gains = np.float32([[0.5, 1, 2], [0.1, 0.2, 0.3], [1.5, 11, 0.5]])
    expected = (q - zero_points) * scales * [1.5, 1, 0.5] + shifts
    check_operator(
        "QuantDTypeCast",
        q,
        scales,
        zero_points,
        shifts,
        gains,
        dst_t=FLOAT32,
        axis=1,
        expected=expected,
    )


@pytest.mark.parametrize(
    ("inputs", "dst_t", "message"),
    [
        ([stored((2,))], FLOAT32, "input has no quantisation scale"),
        ([normal(2)], INT8, "no int8 tensor with a quantisation scale"),
        ([normal(2)], 34, "dst_t"),
        ([stored((2,)), normal(2)], FLOAT32, "expected 1 input"),
        ([stored((2,)), *[normal(3)] * 4], FLOAT32, "expected 2 scales, found 3"),
    ],
)
def test_cast_refusals(inputs, dst_t, message):
    with refused(message):
        check_operator("QuantDTypeCast", *inputs, dst_t=dst_t)


def dynamic(x, axis=None):
    """Steps from the zero point, and their scale."""
    low, high = (f(x.astype(float), axis, keepdims=True) for f in (np.min, np.max))
    scale = (high - low) / 255
    zero_point = np.round(-128 - low / scale)
    return np.round(x / scale + zero_point).clip(-128, 127) - zero_point, scale


def dynamic_product(x_shape, right, attrs, *rest, **product_attrs):
    x, q, y = Tensor("x", x_shape), Tensor("q", (), np.int8), Tensor("y")
    nodes = [
        Node("DynamicQuant", [x], [q], attrs),
        Node("MatMulFusion", [q, right or q, *rest], [y], product_attrs),
    ]
    for node in nodes:
        node.quant_type = "QUANT_DYNAMIC"
    return Model([x], [y], nodes)


@each_backend
@pytest.mark.parametrize("by_row", [False, True])
def test_a_dynamic_product_follows_the_data(backend, by_row):
    weight, bias, scales = stored((40, 6)), normal(6), np.linspace(0.01, 0.02, 6)
    attrs = {"activation_channel": by_row, "prefer_axes": (0, 1)}
    model = dynamic_product(
        (2, 5, 40), constant(weight, quant=entries(scales, 1)), attrs, constant(bias)
    )
    session = opulate.Session(model, backend)
    for x in normal(2, 5, 40), normal(2, 5, 40, seed=1) * 9 + 100:
        steps, scale = dynamic(x, -1 if by_row else None)
        expected = steps @ (weight - 1.0) * scale * scales + bias
        np.testing.assert_allclose(session.run([x])["y"], expected, rtol=1e-5, atol=1e-5)


def test_both_operands_may_be_dynamic():
    x = normal(5, 8)
    steps, scale = dynamic(x)
    found = run(dynamic_product(x.shape, None, {}, transpose_b=True), x)
    np.testing.assert_allclose(found, steps @ steps.T * scale**2, atol=1e-5)


@pytest.mark.parametrize("x", [np.zeros((2, 3)), np.full((2, 3), 5000), normal(2, 3) + 1e4])
@pytest.mark.parametrize("symmetric", [False, True])
def test_data_with_little_or_no_range_survives(x, symmetric):
    identity = constant(np.eye(3, dtype=np.int8), quant=entries(1.0))
    found = run(dynamic_product(x.shape, identity, {"symmetric": symmetric}), x)
    np.testing.assert_allclose(found, x, rtol=4e-3 if symmetric else 1e-4)


@needs_device
@pytest.mark.parametrize(
    "x", [normal(50), normal(50) + 9, -abs(normal(50)), np.full(8, 0.5, np.float32)]
)
@pytest.mark.parametrize("symmetric", [False, True])
def test_dynamic_steps_are_the_devices(x, symmetric):
    model = one_node(
        "DynamicQuant", [Tensor("x", x.shape)], Tensor("y", (), np.int8), symmetric=symmetric
    )
    np.testing.assert_array_equal(run(model, x), run_on_device(model, [x])[0])


@pytest.mark.parametrize(
    ("low", "high", "attrs", "x", "expected"),
    [
        (-0.1, 63.65, {}, [-0.1, 0.12, 0.13, 63.75, 63.8], [0, 0, 0.25, 63.75, 63.75]),
        (-0.2, 63.55, {}, [-0.3, -0.1, 63.6], [-0.25, 0, 63.5]),
        (0.1, 63.6, {"narrow_range": True}, [-1, 0.3, 64], [0, 0.25, 63.5]),
        (-7.5, 0, {"num_bits": 4}, [-9, -3.3, 1], [-7.5, -3.5, 0]),
        (0, 0, {}, [-1, 1], [0, 0]),
    ],
)
def test_fake_quant_puts_zero_on_a_step(low, high, attrs, x, expected):
    bounds = np.float32(low), np.float32(high)
    check_operator(
        "FakeQuantWithMinMaxVars", np.float32(x), *bounds, expected=np.float32(expected), **attrs
    )


def test_fake_quant_by_channel():
    x, low, high = np.float32([[1.4, 1.4], [9, -9]]), np.float32([0, -2]), np.float32([3, 4])
    expected = np.float32([[1, 2], [3, -2]])
    check_operator("FakeQuantWithMinMaxVarsPerChannel", x, low, high, num_bits=2, expected=expected)


@pytest.mark.parametrize(
    ("low", "attrs", "message"),
    [
        ([2.0], {}, "min must not be above max"),
        ([0.0] * 3, {}, "one for each channel"),
        ([0.0], {"num_bits": 1}, "num_bits"),
    ],
)
def test_fake_quant_refusals(low, attrs, message):
    with refused(message):
        check_operator("FakeQuantWithMinMaxVars", normal(2), low, [1.0], **attrs)
