"""A weight's real values, against the same layer in floats."""

from functools import partial

import numpy as np
import pytest

import opulate
from opulate import QuantParam, Tensor
from opulate.graph.weights.storage import Stored
from support.device import needs_device, run_on_device

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 32), np.float32)
W = (RANDOM.standard_normal((32, 12)) * np.geomspace(0.2, 1, 12)).astype(np.float32)
BIAS = RANDOM.standard_normal(12, np.float32) * 3

nearest = partial(opulate.quantize_weights, smooth=False)

FORMS = {
    "float32": (lambda model: model, 0),
    "float16": (opulate.to_float16, 1e-3),
    "8 bits": (nearest, 1 / 250),
    "4 bits": (partial(nearest, bits=4), 1 / 13),
    "12 bits": (partial(nearest, bits=12), 1 / 4000),
    "one scale": (partial(nearest, per_channel=False), 1 / 250),
    "int8": (opulate.quantize_int8, 1 / 250),
    "int8, one scale": (partial(opulate.quantize_int8, per_channel=False), 1 / 250),
}


def layer(form="float32", weight=W):
    builder = opulate.Builder()
    y = builder.add("MatMulFusion", builder.input("x", X.shape), weight, BIAS, name="layer")
    model = FORMS[form][0](builder.finish(y=y), *[[[X]]] * form.startswith("int8"))
    return model, *model.node("layer").inputs[1:]


def run(model):
    return list(opulate.Session(opulate.load(model.to_bytes()), "numpy").run([X]).values())[-1]


def assert_near(found, expected, share):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("form", FORMS)
def test_reading_gives_the_floats_back(form):
    # Weights that lie on the steps leave error feedback nothing to move.
    on_steps = np.vstack([np.full(12, 127), (W[1:] * 40).round()]).astype(np.float32) / 64
    model, weight, _ = layer(form, wanted := on_steps if form.startswith("int8") else W)
    values = model.real_values(weight.name)
    assert values.dtype == np.float32 and values.flags.writeable
    assert_near(values, wanted, FORMS[form][1])


@pytest.mark.parametrize("form", FORMS)
def test_writing_what_was_read_changes_nothing(form):
    model, *constants = layer(form)
    before = model.to_bytes()
    for tensor in constants:
        model.set_real_values(tensor, model.real_values(tensor) / 1)
    assert model.to_bytes() == before


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("factor", [-0.3, 1e-9, 0])
def test_writing_keeps_the_form_and_the_bias(form, factor):
    model, weight, _ = layer(form)
    original, before = model.copy(), model.to_bytes()
    stored = weight.dtype, weight.stored.raw.size, len(weight.quant)
    model.set_real_values(weight, W.astype(np.float64) * factor)
    assert (weight.dtype, weight.stored.raw.size, len(weight.quant)) == stored
    share = 0.04 if "int8" in form else 2 * FORMS[form][1] + 1e-6
    assert_near(run(model), X @ W * factor + BIAS, share)
    assert original.to_bytes() == before


@needs_device
def test_an_edited_int8_layer_is_right_on_the_device():
    model, weight, _ = layer("int8")
    model.set_real_values(weight, W / 2)
    assert_near(run_on_device(model, [X])[0], X @ W / 2 + BIAS, 0.04)


def test_an_int8_bias_is_in_the_units_of_the_sums_whatever_it_declares():
    model, _, bias = layer("int8")
    bias.quant = ()
    assert_near(model.real_values(bias), BIAS, 0.05)
    model.set_real_values(bias, BIAS / 3, allow_saturation=True)
    assert_near(run(model), X @ W + BIAS / 3, 0.02)
    with pytest.raises(opulate.InputError, match="do not fit int32"):
        model.set_real_values(bias, BIAS * 1e9, allow_saturation=True)


def test_a_shared_bias_stays_right_for_its_other_reader():
    model, weight, bias = layer("int8")
    node, last = model.node("layer"), model.nodes[-1]
    x, (y,) = node.inputs[0], node.outputs
    other = Tensor("other", y.shape, y.dtype, quant=y.quant)
    inputs = [x, Tensor.constant(weight.data, quant=weight.quant), bias]
    model.subgraphs[0].nodes[-1:] = [
        opulate.Node(node.primitive, inputs, [other], name="twin", quant_type=node.quant_type),
        opulate.Node(last.primitive, [other], last.outputs),
    ]
    before = run(model)
    model.set_real_values(weight, W / 4)
    np.testing.assert_array_equal(run(model), before)


def test_zero_points_and_corrections_are_read_and_replaced():
    entries = [QuantParam(0.5, 100 + i, var_corr=2, mean_corr=1) for i in range(12)]
    integers = RANDOM.integers(0, 256, W.shape).astype(np.uint8)
    model, weight, _ = layer(weight=W)
    weight.data, weight.quant = integers, tuple(entries)
    model.node("layer").quant_type = "QUANT_WEIGHT"
    assert_near(model.real_values(weight), integers - np.arange(100, 112) + 1, 0)
    model.set_real_values(weight, W)
    assert weight.dtype == np.uint8
    assert_near(run(model), X @ W + BIAS, 0.01)


def test_channels_that_are_kept_or_multiplied_lose_nothing():
    model, weight, _ = layer("4 bits")
    weight.data = RANDOM.integers(-8, 8, W.shape)
    weight.quant = (QuantParam(0.1, -3, var_corr=1.2, mean_corr=0.3),) * 12
    values = model.real_values(weight) * np.float32([1, 3] * 6)
    values[:, 0] = W[:, 0]
    model.set_real_values(weight, values)
    assert_near(model.real_values(weight)[:, 1:], values[:, 1:], 1e-6)
    assert_near(model.real_values(weight)[:, 0], W[:, 0], 0.01)


@pytest.mark.parametrize("count", [1, 12])
def test_scales_that_come_as_inputs_are_read_and_replaced(count):
    integers = RANDOM.integers(-128, 128, W.shape).astype(np.int8)
    builder, weight = opulate.Builder(), Tensor.constant(integers, "w")
    entries = [np.full(count, value) for value in (0.5, 4, 0.0, 1.0)]
    real = builder.add("QuantDTypeCast", weight, *entries, dst_t=43, axis=1)
    model = builder.finish(y=builder.add("MatMulFusion", builder.input("x", X.shape), real))
    assert_near(model.real_values("w"), (integers - 4.0) / 2, 0)
    model.set_real_values("w", W)
    assert_near(run(model), X @ W, 0.02)


def test_clusters_outlast_new_indices_but_not_new_values():
    model, weight, _ = layer()
    weight.data = np.full(W.shape, -128, np.int8)
    weight.stored = Stored(weight.stored.raw, clusters=np.float32([0.5, 1.5]))
    weight.data = weight.data + 1
    assert (model.real_values(weight) == 1.5).all()
    with pytest.raises(opulate.InputError, match="is quantised"):
        model.copy().tensor(weight.name).data = W
    model.set_real_values(weight, W)
    assert_near(run(model), X @ W + BIAS, 1e-6)


@pytest.mark.parametrize("form", ["8 bits", "4 bits", "int8"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_raw_integers_take_no_other_type(form, dtype):
    model, weight, _ = layer(form)
    weight.data = weight.data // 1
    before = model.to_bytes()
    with pytest.raises(opulate.InputError, match=r"drop the scale.*set_real_values"):
        weight.data = weight.data.astype(dtype)
    assert model.to_bytes() == before


def test_a_quantised_weight_can_be_replaced_outright():
    model, weight, _ = layer("4 bits")
    weight.stored = None
    weight.data = W
    assert_near(run(model), X @ W + BIAS, 1e-6)


@pytest.mark.parametrize("activation", ["NO_ACTIVATION", "RELU", "RELU6"])
def test_an_edit_of_an_int8_layer_is_right_or_refused(activation):
    builder, outcomes = opulate.Builder(), set()
    x = builder.input("x", X.shape)
    y = builder.add("MatMulFusion", x, W, BIAS, name="layer", activation_type=activation)
    original = opulate.quantize_int8(builder.finish(y=y), [[X]])
    bounds = {"RELU": (0, None), "RELU6": (0, 6)}.get(activation, (-np.inf, None))
    edits = [(1, W * factor, BIAS) for factor in (0.5, 1.5, 10, -1)]
    edits += [(1, W[::-1], BIAS), (1, W[:, ::-1], BIAS), (2, W, BIAS + 9), (2, W, BIAS - 9)]
    for position, weight, bias in edits:
        model = original.copy()
        try:
            model.set_real_values(
                model.node("layer").inputs[position], (weight, bias)[position - 1]
            )
        except opulate.InputError as error:
            outcomes.add("saturate" in str(error))
            assert model.to_bytes() == original.to_bytes()
        else:
            outcomes.add("kept")
            if activation != "RELU6":
                assert_near(run(model), (X @ weight + bias).clip(*bounds), 0.04)
    assert outcomes == ({"kept"} if activation == "RELU6" else {"kept", True})


def test_a_float_weight_ahead_of_an_int8_layer_may_saturate_it():
    builder = opulate.Builder()
    hidden = builder.add("MatMulFusion", builder.input("x", X.shape), W, name="first")
    model = builder.finish(y=builder.add("MatMulFusion", hidden, W.T))
    model = opulate.quantize_int8(model, [[X]], skip=["first"])
    with pytest.raises(opulate.InputError, match="allow_saturation=True"):
        model.set_real_values(model.node("first").inputs[1], W * 4)


@pytest.mark.parametrize(
    ("values", "words"),
    [(W.T, r"fit float32\[32, 12\]"), (W * np.nan, "NaN"), (W.astype(complex), "complex")],
)
def test_values_that_do_not_fit_change_nothing(values, words):
    model, weight, _ = layer("int8")
    before = model.to_bytes()
    with pytest.raises(opulate.InputError, match=words):
        model.set_real_values(weight, values)
    with pytest.raises(opulate.InputError, match="no constant"):
        model.real_values("x")
    assert model.to_bytes() == before
