"""Smoothing changes no result, feedback lowers the error, and the loss is told in users' terms."""

import tracemalloc

import numpy as np
import pytest

import opulate

random = np.random.default_rng(0)


def uneven(*shape):
    """Normal values, with a gain for each index of the last axis."""
    return (random.normal(size=shape) * np.exp(random.normal(0, 1.5, shape[-1]))).astype("f")


def filters(*shape):
    return uneven(*shape[::-1]).T / np.float32(np.prod(shape[1:]) ** 0.5)


def residual(b, x):
    def conv(x, *shape, **attrs):
        return b.add("Conv2DFusion", x, filters(*shape), uneven(shape[0]), pad_mode="SAME", **attrs)

    y = b.add("MaxPoolFusion", conv(x, 32, 3, 3, 32, activation_type="RELU"), kernel_size=2)
    z = conv(conv(y, 32, 3, 3, 1, group=32, activation_type="RELU6"), 32, 3, 3, 8, group=4)
    return conv(b.add("AddFusion", y, z, activation_type="RELU"), 16, 1, 1, 32)


def gated(b, x):
    x = b.add("LayerNormFusion", x, uneven(32), uneven(32), begin_norm_axis=3, begin_params_axis=3)
    gate = b.add(
        "Activation", b.add("MatMulFusion", x, uneven(32, 48) / 99), activation_type="TANH"
    )
    y = b.add("Reshape", gate * b.add("MatMulFusion", x, uneven(32, 48), uneven(48)), [-1, 48])
    return b.add("FullConnection", y, filters(24, 48))


def with_other_readers(b, x):
    y = b.add("MatMulFusion", x * uneven(32), uneven(32, 32))
    return b.add("MatMulFusion", y, uneven(32, 32)) + b.add("Sin", y / 999)


def model_of(build):
    b = opulate.Builder()
    return b.finish(y=build(b, b.input("x", (1, 6, 6, 32))))


def images(count):
    return random.normal(1, 1, (count, 1, 6, 6, 32)).astype("f")


def outputs(model, samples):
    session = opulate.Session(model, "numpy")
    return np.array([session.run([x])["y"] for x in samples], float)


@pytest.mark.parametrize("build", [residual, gated, with_other_readers])
def test_smoothing_changes_no_result_and_lowers_the_loss(build):
    model, known, unseen = model_of(build), images(16), images(4)
    fine = opulate.quantize_weights(model, bits=16, per_channel=False, samples=known)
    assert any(tensor.name.endswith("/smoothed") for tensor in fine.tensors)
    wanted = outputs(model, unseen)
    np.testing.assert_allclose(outputs(fine, unseen), wanted, atol=1e-3 * abs(wanted).max())
    smoothed, plain = (opulate.quantize_int8(model, known, smooth=s) for s in (True, False))
    errors = [np.linalg.norm(outputs(small, unseen) - wanted) for small in (smoothed, plain)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("group_size", [None, 32])
def test_samples_let_roundings_make_up_for_each_other(group_size):
    b, mixing = opulate.Builder(), random.normal(size=(8, 128))
    model = b.finish(
        y=b.add("MatMulFusion", b.input("x", (64, 128)), random.normal(size=(128, 64)))
    )
    known, unseen = random.normal(size=(2, 8, 64, 8)) @ mixing + random.normal(
        0, 0.1, (2, 8, 64, 128)
    )
    informed, plain = (
        outputs(opulate.quantize_weights(model, bits=4, group_size=group_size, **how), unseen)
        for how in ({"samples": known}, {"smooth": False})
    )
    wanted = outputs(model, unseen)
    assert np.linalg.norm(informed - wanted) < 0.4 * np.linalg.norm(plain - wanted)


@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_the_figures_are_those_of_a_plain_loop(ends_in_softmax):
    def classifier(b, x):
        logits = b.add("MatMulFusion", x, random.normal(0, 0.3, (32, 10)))
        return b.add("Softmax", logits) if ends_in_softmax else logits

    model, samples = model_of(classifier), images(3)
    small = opulate.quantize_weights(model, bits=3)
    rows = []
    for a, b in zip(*(outputs(m, samples).reshape(-1, 10) for m in (model, small)), strict=True):
        p, q = (x if ends_in_softmax else np.exp(x) / np.exp(x).sum() for x in (a, b))
        rows.append([a.argmax() == b.argmax(), p @ np.log(p / q), a @ b / (a @ a * (b @ b)) ** 0.5])
    loss = opulate.measure_loss(model, small, samples)
    assert 0.3 < loss.agreement < 1 and f"top-1 agreement {loss.agreement:.1%}" in str(loss)
    assert [loss.agreement, loss.divergence, loss.cosine] == pytest.approx(np.mean(rows, 0), 1e-3)


def test_an_embedding_is_not_told_as_scores():
    model = model_of(lambda b, x: b.add("Sin", gated(b, x) / 999))
    text = str(opulate.measure_loss(model, opulate.quantize_weights(model), images(1)))
    assert "cosine" in text and "agreement" not in text


def test_samples_come_as_a_list_an_array_a_folder_or_an_iterator(tmp_path):
    model, samples, stages = model_of(gated), images(3), []
    for index, x in enumerate(samples):
        np.save(tmp_path / f"{index}.npy", x)
    sources = samples, samples[:, 0], {"x": samples}, tmp_path, ([x] for x in samples)
    wanted = opulate.quantize_int8(
        model,
        [[x] for x in samples],
        progress=lambda s: stages.append((s.description, len(s))) or s,
    )
    assert stages == [("smoothing", 2), ("smoothing", 1), ("calibrating", 3), ("rounding", 3)]
    for source in sources:
        assert opulate.quantize_int8(model, source).to_bytes() == wanted.to_bytes()


@pytest.mark.slow
def test_an_iterator_s_samples_are_not_all_held(monkeypatch):
    monkeypatch.setattr("opulate.converter.checking.compare.shelf._MOST_BYTES_HELD", 0)
    b = opulate.Builder()
    model = b.finish(b.add("MatMulFusion", b.input("x", (2048, 32)), uneven(32, 8)))
    tracemalloc.start()
    try:
        opulate.quantize_int8(model, ([uneven(2048, 32)] for _ in range(60)))
        assert tracemalloc.get_traced_memory()[1] < 20 * 2048 * 32 * 4
    finally:
        tracemalloc.stop()


def two_layers(b, x):
    y = b.add("MatMulFusion", x, uneven(32, 256), name="first")
    return b.add("MatMulFusion", y, uneven(256, 256), name="second")


def stored(model):
    return {x.stored.raw.tobytes() for x in model.tensors if x.is_constant and x.size > 64}


@pytest.mark.parametrize(
    "quantize",
    [
        opulate.to_float16,
        opulate.quantize_weights,
        opulate.quantize_dynamic,
        lambda model: opulate.quantize_weights(model, bits=4, group_size=16),
        lambda model: opulate.quantize_weights(model, skip=["first", "second"]),
    ],
)
def test_a_narrow_model_does_not_grow(quantize):
    small = opulate.quantize_weights(model_of(two_layers), bits=4, group_size=32)
    assert len(quantize(small).to_bytes()) <= len(small.to_bytes())


@pytest.mark.parametrize("start", [{"bits": 8, "group_size": 32}, None])
def test_what_is_skipped_keeps_its_bytes(start):
    model, samples = model_of(two_layers), images(4)
    model = opulate.quantize_weights(model, **start) if start else opulate.to_float16(model)
    kept = stored(model.extract(outputs=[model.node("first").outputs[0]]))
    for small in (
        opulate.quantize_weights(model, bits=4, group_size=32, samples=samples, skip=["first"]),
        opulate.quantize_int8(model, samples, skip=["first"]),
    ):
        assert stored(small) & stored(model) == kept != set()
        assert opulate.measure_loss(model, opulate.load(small.to_bytes()), samples).noise < 0.2


def test_int8_leaves_out_the_layers_that_would_make_the_file_grow():
    def many(b, x):
        x = b.add("MatMulFusion", b.add("Reshape", x, [1, -1]), uneven(1152, 8), name="deep")
        for _ in range(30):
            x = b.add("Sin", b.add("MatMulFusion", x, uneven(8, 8)))
        return x

    model = model_of(many)
    small = opulate.quantize_int8(model, images(2))
    assert len(small.to_bytes()) < len(model.to_bytes()) + 8192
    assert small.node("deep").quant_type == "QUANT_ALL"
    assert any(n.op == "MatMulFusion" and n.quant_type != "QUANT_ALL" for n in small.nodes)


def test_a_few_samples_are_not_fitted_too_closely():
    b = opulate.Builder()
    x = b.input("x", (1, 32))
    for _ in range(3):
        x = b.add("Sin", b.add("MatMulFusion", x, random.normal(0, 0.2, (32, 32))))
    model, (known, unseen) = b.finish(y=x), random.normal(size=(2, 4, 1, 32))
    smoothed, plain = (opulate.quantize_int8(model, known, smooth=s) for s in (True, False))
    noises = [opulate.measure_loss(model, small, unseen).noise for small in (smoothed, plain)]
    assert noises[0] < 1.2 * noises[1]
