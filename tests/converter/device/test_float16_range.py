"""Masks and norms keep onnxruntime's results in float32, and stay near them in float16."""

import numpy as np
import pytest

import opulate
from support.onnx_text import model_of, run_source
from support.passes import ops

RANDOM = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min
PADDING = np.int64([[0, 0, 0, 1, 1, 1, 1, 1], [0] * 8, [1] * 8]).reshape(3, 1, 1, 8)
"""This mask hides whole rows: those of an empty sample, and early ones under a causal mask."""
CAUSAL = np.tri(8, dtype=bool)
SCORES = RANDOM.normal(0, 4, (3, 2, 8, 8)).astype(np.float32)

HIDDEN = "f = Cast<to=1>(x1) h = Sub(one, f)"
MASKS = {
    "a product": f"{HIDDEN} m = Mul(h, low) s = Add(x, m)",
    "a filled inverse": f"{HIDDEN} b = Cast<to=9>(h) m = Where(b, low, h) s = Add(x, m)",
    "filled scores": "b = Equal(x1, none) s = Where(b, low, x)",
    "two masks": f"{HIDDEN} m = Mul(h, low) c = Where(causal, x, low) s = Add(c, m)",
    "two masks summed first": f"{HIDDEN} m = Mul(h, low) t = Add(m, future) s = Add(x, t)",
    "a floor": f"{HIDDEN} m = Mul(h, low) t = Add(m, future) u = Add(x, t) s = Max(u, low)",
    "beside a bias": f"{HIDDEN} m = Mul(h, low) t = Add(bias, m) s = Add(x, t)",
    "then reshaped": f"{HIDDEN} m = Mul(h, low) t = Add(x, m) s = Reshape(t, heads)",
}
CONSTANTS = {
    "one": np.float32(1),
    "none": np.int64(0),
    "low": LOWEST,
    "causal": CAUSAL,
    "future": ~CAUSAL * LOWEST,
    "bias": SCORES[0],
    "heads": np.int64([6, 8, 8]),
}


def converted(text, *, dynamic=False, **arrays):
    """The model, its inputs, and onnxruntime's result."""
    source = model_of(text, 17, dynamic=dynamic, **arrays)
    feeds = {name: value for name, value in arrays.items() if name.startswith("x")}
    return opulate.convert(source.SerializeToString()), feeds, run_source(source, feeds)[0]


def run(model, feeds, precision="float32"):
    return opulate.Session(model, "numpy", precision=precision).run(feeds)["y"]


def masked(words, x=SCORES, **options):
    text = f"{MASKS[words]} y = Softmax(s)"
    used = {name: value for name, value in CONSTANTS.items() if name in text}
    return converted(text, x=x, x1=PADDING, **used, **options)


@pytest.mark.filterwarnings("ignore:.*the app must")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("words", MASKS)
def test_a_mask_fits_float16_and_hides_whole_rows_as_before(words, dynamic):
    model, feeds, expected = masked(words, dynamic=dynamic)
    np.testing.assert_allclose(run(model, feeds), expected, atol=1e-6)
    np.testing.assert_allclose(run(model, feeds, "float16"), expected, atol=5e-3)
    constants = [t.data for t in model.tensors if t.is_constant and t.dtype.kind == "f"]
    assert max(np.abs(values[np.isfinite(values)]).max(initial=0) for values in constants) <= 65504


def test_a_mask_hides_scores_that_are_far_larger_than_the_visible_ones():
    model, feeds, expected = masked(
        "a product", x=np.where(PADDING, SCORES - 4e4, 1e8).astype("f4")
    )
    np.testing.assert_allclose(run(model, feeds)[[0, 2]], expected[[0, 2]], atol=1e-6)


def test_a_mask_costs_no_more_nodes_in_each_layer():
    layers = " ".join(f"s{i} = Add(y{i}, m) y{i + 1} = Softmax(s{i})" for i in range(3))
    text = f"{HIDDEN} m = Mul(h, low) {layers.replace('y0', 'x').replace('y', 'p')} y = Neg(p3)"
    model, _, _ = converted(text, x=SCORES, x1=PADDING, one=np.float32(1), low=LOWEST)
    assert (
        ops(model)[-7:] == ["Minimum", "Softmax"] * 3 + ["Neg"] and ops(model).count("Where") == 1
    )


def test_a_floor_under_infinite_scores_holds_in_float16():
    x = np.where(PADDING, SCORES, -np.inf).astype(np.float32)
    model, feeds, expected = converted("s = Max(x, low) y = Softmax(s)", x=x, low=LOWEST)
    np.testing.assert_allclose(run(model, feeds), expected, atol=1e-6)
    np.testing.assert_allclose(run(model, feeds, "float16"), expected, atol=5e-3)


def test_a_mask_of_any_floats_keeps_its_product():
    keeps = RANDOM.choice(np.float32([0, 1e-9, 1]), (3, 1, 1, 8))
    text = "m = Mul(x1, low) s = Add(x, m) y = Softmax(s)"
    model, feeds, expected = converted(text, x=SCORES, x1=keeps, low=np.float32(-1e9))
    np.testing.assert_allclose(run(model, feeds), expected, atol=1e-6)
    assert np.isfinite(run(model, feeds, "float16")).all()


ROOT = "q = Mul(x, x) v = ReduceMean<axes=[{}]>(q) w = Add(v, e) r = Sqrt(w) y = Div(x, r)"
NORMS = {
    "layer": "y = LayerNormalization<epsilon=0.001>(x, g, g)",
    "instance": "y = InstanceNormalization<epsilon=0.001>(x, c, c)",
    "RMS": ROOT.format(-1),
    "RMS of channels": ROOT.format(1),
}


@pytest.mark.parametrize("target", ["mindspore-lite", "nnrt"])
@pytest.mark.parametrize("size", [0.02, 1, 300, 2000])
@pytest.mark.parametrize("words", NORMS)
def test_a_norm_takes_values_of_any_size(words, size, target):
    operands = {"g": np.ones(256, "f4"), "c": np.ones(8, "f4"), "e": np.float32(1e-3)}
    used = {name: value for name, value in operands.items() if f", {name}" in NORMS[words]}
    x = (np.random.default_rng(1).normal(0, size, (1, 8, 3, 256))).astype(np.float32)
    model, feeds, expected = converted(NORMS[words], x=x, **used)
    model = opulate.fix(model, target=target)
    np.testing.assert_allclose(run(model, feeds), expected, atol=1e-5)
    np.testing.assert_allclose(run(model, feeds, "float16"), expected, atol=0.02)
