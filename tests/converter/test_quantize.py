"""Smaller models stay close to the float one, shrink, and run on the official runtime."""

import numpy as np
import pytest

import opulate
from opulate.base.errors import ConversionError, InputError
from opulate.converter.quantize import measure_loss, quantize_int8, quantize_weights, to_float16
from opulate.converter.quantize.ports import make_inputs_integer, make_outputs_integer
from opulate.graph import Builder
from support.device import PYTHON, needs_device, run_on_device

RANDOM = np.random.default_rng(0)
SAMPLES = [[RANDOM.standard_normal((1, 8, 8, 3), np.float32)] for _ in range(8)]


def weight(*shape):
    """Channels of very different sizes, which one scale would serve badly."""
    random = np.random.default_rng(shape)
    gains = np.geomspace(0.05, 2, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return (random.standard_normal(shape) * gains / np.sqrt(np.prod(shape[1:]))).astype("f")


@pytest.fixture(scope="module")
def net():
    b = Builder()
    x = b.input("x", (1, 8, 8, 3))
    same = {"pad_mode": "SAME", "activation_type": "RELU"}
    y = b.add("Conv2DFusion", x, weight(32, 3, 3, 3), weight(32), name="stem", **same)
    z = b.add("Conv2DFusion", y, weight(32, 3, 3, 1), group=32, **same)
    z = b.add("Conv2DFusion", z, weight(32, 3, 3, 32), weight(32), pad_mode="SAME")
    y = b.add("MaxPoolFusion", b.add("AddFusion", y, z), kernel_size=2)
    y = b.add("Reshape", b.add("Concat", y, y, axis=3), [1, -1])
    y = b.add("FullConnection", y, weight(24, 1024) / 8)  # so that tanh does not saturate
    y = b.add("Activation", y, activation_type="TANH")
    head = np.eye(24, 20, dtype="f") + weight(24, 20) / 4
    return b.finish(y=b.add("MatMulFusion", y, head, name="head"))


def run(model, feeds):
    return next(iter(opulate.Session(opulate.load(model.to_bytes()), "numpy").run(feeds).values()))


RECIPES = {
    "float16": (to_float16, 0.52, 0.002),
    "weights": (quantize_weights, 0.32, 0.02),
    "12-bit weights": (lambda model: quantize_weights(model, bits=12), 0.44, 0.002),
    "4-bit weights": (lambda model: quantize_weights(model, bits=4), 0.2, 0.4),
    "mixed bits": (lambda model: quantize_weights(model, bits=0), 0.32, 0.1),
    "dynamic": (opulate.quantize_dynamic, 0.34, 0.03),
    "int8": (lambda model: quantize_int8(model, SAMPLES), 0.36, 0.06),
    "percentile": (lambda model: quantize_int8(model, SAMPLES, ranges="percentile"), 0.36, 0.06),
    "entropy": (lambda model: quantize_int8(model, SAMPLES, ranges="entropy"), 0.36, 0.1),
    "per tensor": (lambda model: quantize_int8(model, SAMPLES, per_channel=False), 0.3, 0.1),
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_the_file_shrinks_and_the_loss_is_reported_truly(net, name):
    shrink, size, error = RECIPES[name]
    before = net.to_bytes()
    smaller = shrink(net)
    assert net.to_bytes() == before
    loss = measure_loss(net, smaller, SAMPLES)
    assert (loss.bytes_before, loss.bytes_after) == (len(before), len(smaller.to_bytes()))
    assert loss.bytes_after < size * loss.bytes_before
    pairs = [(run(net, sample), run(smaller, sample)) for sample in SAMPLES]
    worst = max(np.abs(found - wanted).max() / np.abs(wanted).max() for wanted, found in pairs)
    assert 0 < worst < error
    assert loss.error == pytest.approx(worst, rel=0.3)
    assert [(t.name, t.dtype) for t in smaller.inputs + smaller.outputs] == [("x", "f"), ("y", "f")]


@needs_device
@pytest.mark.parametrize("name", ["float16", "int8", "per tensor", "dynamic", "mixed bits"])
def test_a_device_computes_the_same(net, name):
    smaller = RECIPES[name][0](net)
    wanted = run(smaller, SAMPLES[0])
    (found,) = run_on_device(smaller, SAMPLES[0])
    np.testing.assert_allclose(found, wanted, atol=0.03 * np.abs(wanted).max())


@needs_device
def test_a_device_runs_a_grouped_convolution():
    b = Builder()
    y = b.add("Conv2DFusion", b.input("x", (1, 8, 8, 3)), weight(6, 3, 3, 1), group=3)
    model = b.finish(y)
    wanted = run(model, SAMPLES[0])
    (found,) = run_on_device(quantize_int8(model, SAMPLES), SAMPLES[0])
    np.testing.assert_allclose(found, wanted, atol=0.03 * np.abs(wanted).max())


def test_each_channel_is_within_half_of_its_own_step(net):
    old, new = (
        model.node("head").inputs[1] for model in (net, quantize_weights(net, smooth=False))
    )
    scales = np.array([entry.scale for entry in new.quant])
    np.testing.assert_allclose(scales, np.abs(old.data).max(0) / 127, rtol=1e-6)
    assert (np.abs(new.data * scales - old.data) <= 0.5001 * scales).all()


def test_skipped_nodes_stay_float(net):
    for smaller in quantize_weights(net, skip=["stem"]), quantize_int8(net, SAMPLES, skip=["stem"]):
        assert smaller.node("stem").inputs[1].dtype == np.float32
        assert smaller.node("head").inputs[1].dtype == np.int8
    with pytest.raises(InputError, match="'steam'"):
        quantize_weights(net, skip=["steam"])


@pytest.mark.parametrize("value", [1e6, 1e-9])
def test_float16_leaves_what_it_cannot_hold(value):
    b = Builder()
    model = b.finish(b.add("MatMulFusion", b.input("x", (1, 64)), np.full((64, 8), value, "f")))
    assert to_float16(model).to_bytes() == model.to_bytes()


def test_a_large_bias_over_tiny_weights_does_not_overflow():
    b = Builder()
    x = b.input("x", (1, 4))
    model = b.finish(b.add("FullConnection", x, np.full((2, 4), 1e-9, "f"), [5.0, -3.0]))
    sample = [np.ones((1, 4), "f")]
    np.testing.assert_allclose(run(quantize_int8(model, [sample]), sample), [[5, -3]], atol=0.04)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        ([], "at least one sample"),
        (7, "expected samples or a path"),
        ([SAMPLES[0], [np.full((1, 8, 8, 3), np.nan, "f")]], "sample 1: input 'x' holds a NaN"),
        ([[np.zeros((8, 8), "f")]], "sample 0"),
    ],
)
def test_bad_calibration_is_refused(net, samples, reason):
    with pytest.raises(InputError, match=reason):
        quantize_int8(net, samples)


@pytest.mark.parametrize("dtype", [np.dtype("int8"), np.dtype("uint8")])
def test_integer_ports_hold_the_same_numbers(net, dtype):
    floating = quantize_int8(net, SAMPLES)
    model = floating.copy()
    make_inputs_integer(model, dtype)
    make_outputs_integer(model, dtype)
    assert [(t.name, t.dtype) for t in model.inputs + model.outputs] == [("x", dtype), ("y", dtype)]
    assert measure_loss(floating, model, SAMPLES).error == 0
    with pytest.raises(ConversionError, match="does not quantise it"):
        make_inputs_integer(net.copy(), dtype)


@pytest.fixture(scope="module")
def language_model():
    """The embedding is tied, and the layer "spiky" reads one channel that dwarfs the others."""
    b, random = Builder(), np.random.default_rng(1)
    table = opulate.Tensor.constant(random.standard_normal((200, 128), np.float32))
    gains = np.float32([300] + [1] * 127)
    y = b.add("Gather", table, b.input("ids", (1, -1), np.int32), 0, name="embed")
    y = b.add("MatMulFusion", y, weight(128, 128), weight(128), name="plain")
    y = b.add("MatMulFusion", y * gains, weight(128, 128) / gains[:, None], name="spiky")
    return b.finish(y=b.add("MatMulFusion", y, table, transpose_b=True, name="head"))


SENTENCES = [[RANDOM.integers(0, 200, (1, length), np.int32)] for length in (3, 5, 9)]


def test_dynamic_products_share_a_tied_embedding(language_model):
    small = opulate.quantize_dynamic(language_model, skip=["spiky"])
    kinds = {node.name: node.quant_type for node in small.nodes}
    assert [kinds[name] for name in ("embed", "plain", "head")] == ["QUANT_DYNAMIC"] * 3
    assert kinds["spiky"] == "QUANT_NONE"
    assert small.node("embed").inputs[0] is small.node("head").inputs[1]
    assert 0 < measure_loss(language_model, small, SENTENCES).error < 0.03


@needs_device
def test_the_device_runs_dynamic_products(language_model):
    small = opulate.quantize_dynamic(language_model, skip=["spiky"])
    expected = run(language_model, SENTENCES[1])
    (found,) = run_on_device(small, SENTENCES[1])
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["dynamic", "int8"])
def test_a_budget_leaves_the_costly_node_in_float(language_model, kind):
    fit = opulate.quantize_within(language_model, SENTENCES, 0.05, kind=kind, smooth=False)
    assert list(fit.float_nodes) == ["spiky"]
    assert 0 < measure_loss(language_model, fit.model, SENTENCES).error == fit.loss.error <= 0.05
    assert not opulate.quantize_within(language_model, SENTENCES, 50, kind=kind).float_nodes


@pytest.mark.parametrize("kind", ["dynamic", "int8"])
def test_smoothing_leaves_no_costly_node(language_model, kind):
    assert not opulate.quantize_within(language_model, SENTENCES, 0.05, kind=kind).float_nodes


def test_full_int8_keeps_a_tied_embedding_small(language_model):
    small = quantize_int8(language_model, SENTENCES)
    assert small.node("embed").inputs[0].dtype == np.int8
    assert len(small.to_bytes()) < 0.4 * len(language_model.to_bytes())


def test_a_budget_that_nothing_meets_is_refused(language_model):
    with pytest.raises(ConversionError, match="no weight can be quantised within"):
        opulate.quantize_within(language_model, SENTENCES, 1e-6, kind="weights")
    with pytest.raises(InputError, match="positive"):
        opulate.quantize_within(language_model, SENTENCES, float("nan"))


@pytest.mark.parametrize("error", [0.001, 0.02, 0.4])
def test_mixed_bits_come_near_the_entropy_of_their_error(error):
    b, values = Builder(), RANDOM.standard_normal((300, 256), np.float32)
    model = b.finish(y=b.add("MatMulFusion", b.input("x", (300, 300)), values))
    small = quantize_weights(model, bits=0, weight_error=error)
    for runner in (run, lambda *given: run_on_device(*given)[0])[: 1 + bool(PYTHON)]:
        found = runner(small, [np.eye(300, dtype="f")])
        assert np.linalg.norm(found - values) / np.linalg.norm(values) == pytest.approx(error, 0.05)
    entropy = np.log2(np.sqrt(2 * np.pi * np.e / 12) / error)  # of a rounded normal variable
    assert 8 * len(small.to_bytes()) / values.size < 1.2 * entropy + 0.2


def test_int8_brings_no_device_fault_to_a_portable_model():
    """The official int8 kernel needs an image larger than its padding; the float one does not."""
    random, builder = np.random.default_rng(0), opulate.Builder()
    x, weight = builder.input("x", (1, -1, -1, 3)), random.normal(size=(16, 7, 7, 3))
    y = builder.add("Conv2DFusion", x, weight, stride=2, pad_mode="PAD", pad_list=[3] * 4)
    model, feeds = builder.finish(y=y), [random.random((1, 9, 9, 3), "f4")]
    small = opulate.quantize_int8(model, [feeds])
    for each in model, small:
        assert not any(f.is_fixable for f in opulate.check(each, target="mindspore-lite").findings)
    assert any(n.op == "Conv2DFusion" and n.quant_type == "QUANT_ALL" for n in small.nodes)
    assert opulate.measure_loss(model, small, [feeds]).error < 0.02
