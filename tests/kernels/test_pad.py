import numpy as np
import pytest

from opulate.testing import check_operator, constant

from .spatial import BACKENDS, normal, one_node, quantized, refused, run, stored


@pytest.mark.parametrize("mode", ["CONSTANT", "REFLECT", "SYMMETRIC"])
@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_numpy(mode, seed):
    rng = np.random.default_rng(seed)
    x = normal(*rng.integers(1, 5, 1 + seed % 5).tolist())
    widths = rng.integers(0, 5, (x.ndim, 2), np.int32)
    options = {"constant_values": 1.5} if mode == "CONSTANT" else {}
    expected = np.pad(x, widths, mode.lower(), **options)
    paddings = constant(widths) if seed % 2 else widths.ravel()
    check_operator(
        "PadFusion", x, paddings, padding_mode=mode, constant_value=1.5, expected=expected
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, np.bool_])
def test_the_value_input_overrides_the_attribute(dtype):
    x, value = np.zeros(2, dtype), np.ones(1, dtype)
    expected = np.array([1, 0, 0, 1, 1], dtype)
    check_operator("PadFusion", x, constant([1, 2]), value, constant_value=7, expected=expected)


def test_an_empty_tensor_becomes_all_padding():
    check_operator("PadFusion", normal(0, 2), constant([1, 0, 0, 1]), expected=np.zeros((1, 3)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("value", "step"), [(0.0, -15), (2.0, -11)])
def test_a_quantised_border_is_a_real_value(value, step, backend):
    x = stored((3, 4))
    inputs = [quantized(x.shape, 0.5, -15), constant([[1, 1], [1, 1]])]
    model = one_node(
        "PadFusion", inputs, quantized((), 0.5, -15), "QUANT_ALL", constant_value=value
    )
    np.testing.assert_array_equal(
        run(model, x, backend=backend), np.pad(x, 1, constant_values=step)
    )


@pytest.mark.parametrize(
    ("x", "paddings", "attrs", "message"),
    [
        (normal(2, 2), [1, 1], {}, "two numbers for each axis"),
        (normal(2), [1, -1], {}, "must not be negative"),
        (normal(0), [1, 1], {"padding_mode": "REFLECT"}, "cannot mirror an empty axis"),
        (normal(2), [1, 1], {"padding_mode": "MODE_RESERVED"}, "padding_mode"),
        (np.zeros(2, np.int32), [1, 1], {"constant_value": 0.5}, "int32 cannot hold 0.5"),
        (normal(2), [2**31 - 1, 0], {}, "over the limit"),
    ],
)
def test_refusals_name_the_cause(x, paddings, attrs, message):
    with refused(message):
        check_operator("PadFusion", x, constant(paddings), **attrs)
