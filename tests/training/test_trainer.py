"""`Trainer` and `opulate train`: optimisers, modes, state, and what is cut out for inference."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opulate
from opulate import Builder, Session, Tensor, Trainer
from support.command import invoke
from support.lenet import bars, lenet

# `twin` of benchmarks/train_step.py, on PyTorch 2.13.0, for `lenet()` and `bars(400)`.
PYTORCH_LOSSES = """
2.28562 2.41051 2.23022 2.22563 2.13223 2.29586 2.29933 2.35233 2.23220 2.27980
2.06942 2.12184 2.37984 2.31616 2.11219 2.26995 2.19991 2.19265 1.97346 2.23000
2.08296 2.06557 2.09354 1.93027 1.86693 1.73329 1.94102 2.01111 1.78119 1.90240
1.82893 1.93580 1.66626 1.66281 2.37532 1.37468 1.52255 1.93505 1.18405 1.00899
1.09944 1.50928 1.43030 1.42059 1.39182 1.06850 0.90771 1.13402 0.84005 1.24701
"""
START = np.float32([1, -2, 3])


def reloaded(model):
    return opulate.load(model.to_bytes())


def bowl(update):
    """The loss is |w - x|² / 2. `update(builder, w, gradient)` adds the optimiser."""
    b, w = Builder(), Tensor.constant(START, "w")
    error = b.add("SubFusion", w, b.input("x", (3,)), name="error")
    update(b, w, error)
    return b.finish(loss=b.add("ReduceFusion", error * error / 2, [0], mode="ReduceSum"))


def descend(b, w, gradient, rate=0.1):
    return b.add("ApplyMomentum", w, np.zeros(w.shape), rate, gradient, 0.0)


def weights_after(model, steps, name="w", **options):
    trainer = Trainer(model, **options)
    for _ in range(steps):
        trainer.step([np.zeros(3)])
    return trainer.model().tensor(name).data


@pytest.mark.parametrize("backend", ["auto", pytest.param("numpy", marks=pytest.mark.slow)])
def test_lenet_follows_pytorch_and_learns(backend):
    model = lenet()
    before, trainer, (images, labels) = model.to_bytes(), Trainer(model, backend), bars(400)
    batches = list(zip(np.split(images, 50), np.split(labels, 50), strict=True))
    assert_allclose(list(map(trainer.step, batches)), np.float32(PYTORCH_LOSSES.split()), atol=2e-3)
    for batch in batches:
        trainer.step(batch)
    images, labels = bars(8, seed=5)
    logits = trainer.predict([images])["logits"]
    assert logits.argmax(1).tolist() == labels.tolist()
    network = trainer.inference_model()
    assert [x.name for x in network.inputs] == ["images"]
    assert opulate.check(network, target="mindspore-lite").ok
    assert_allclose(Session(network, "numpy").run([images])["logits"], logits, atol=1e-4)
    assert model.to_bytes() == before


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("op", ["ApplyMomentum", "SGD", "Adam", "AdamWeightDecay"])
def test_optimisers_follow_a_plain_loop(op, nesterov):
    def update(b, w, g):
        m, v = np.zeros((2, 1, 3))  # the weight's size, in another shape
        if op == "ApplyMomentum":
            b.add(op, w, m, 0.1, g, 0.9, use_nesterov=nesterov)
        elif op == "SGD":
            b.add(op, w, g, 0.1, m, 0.9, v + 1, nesterov=nesterov, dampening=0.2, weight_decay=0.3)
        elif op == "Adam":
            b.add(op, w, m, v, 0.5, 0.75, 0.1, 0.9, 0.99, 0.01, g, use_nesterov=nesterov)
        else:
            b.add(op, w, m, v, 0.1, 0.9, 0.99, 0.01, 0.3, g)

    w, m, v = np.float64(START), 0, 0
    for step in range(4):
        g = w + 0.3 * w * (op == "SGD")
        if op.startswith("Adam"):
            m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
            ahead = 0.9 * m + 0.1 * g if nesterov and op == "Adam" else m
            change = ahead / (v**0.5 + 0.01) + 0.3 * w * (op != "Adam")
        else:
            m = 0.9 * m + g * (0.8 if op == "SGD" and step else 1)
            change = 0.9 * m + g if nesterov else m
        w = w - 0.1 * change
    assert_allclose(weights_after(bowl(update), 4), w, rtol=1e-5)


def test_when_updates_take_effect():
    def update(b, w, g):
        count, seen, late = (Tensor.constant(np.zeros(3, np.float32), n) for n in "abc")
        done = descend(b, w, g)
        b.add("AssignAdd", count, np.ones(3))
        b.add("Assign", seen, g * 0 * 0 * 0 + w + count)
        b.add("Assign", late, b.add("Depend", w, done))

    after = {name: weights_after(bowl(update), 1, name) for name in "bc"}
    assert_allclose(after["b"], START + 1)  # the old weight, and the new count
    assert_allclose(after["c"], START * 0.9)


@pytest.mark.parametrize("kind", ["own", "shared", "computed"])
def test_the_learning_rate(kind):
    def update(b, w, g):
        rate = b.add("MulFusion", 0.5, 0.5) if kind == "computed" else Tensor.constant(0.25)
        descend(b, w, g * rate * 4 if kind == "shared" else g, rate)

    trainer = Trainer(bowl(update))
    assert trainer.learning_rate == (None if kind == "computed" else 0.25)
    for rate in 0.3, 0.1:
        trainer.learning_rate = rate
        trainer.step([np.zeros(3)])
    assert_allclose(trainer.model().tensor("w").data, START * 0.7 * 0.9, rtol=1e-6)
    assert Trainer(reloaded(trainer.model())).learning_rate == 0.1
    for bad in -1, float("nan"), "fast":
        with pytest.raises(opulate.InputError, match="learning rate"):
            trainer.learning_rate = bad


def with_modes(shape=(-1, 4, 4, 2), keep=0.75, is_frozen=False):
    """Batch norm, Dropout and a gain, whose loss is the squared distance from the label."""
    b = Builder()
    x, label = b.input("x", shape), b.input("label", shape)
    names = {"scale": 2, "offset": 0, "mean": 0, "variance": 1, "gain": 1}
    *weights, gain = (Tensor.constant(np.float32([v, v]), name) for name, v in names.items())
    y, *kept = b.add_multi("FusedBatchNorm", x, *weights, outputs=5, epsilon=1e-5, momentum=0.1)
    dropped, mask = b.add_multi("Dropout", y, outputs=2, keep_prob=keep)
    error = b.add("MulFusion", dropped, gain, name="y") - label
    descend(b, gain, b.add("BiasAddGrad", error * dropped), 1e-4)
    if not is_frozen:
        dy = b.add("DropoutGrad", error * gain, mask, keep_prob=keep)
        operands = dy, x, weights[0], *kept[2:]
        gradients = b.add_multi("BatchNormGrad", *operands, outputs=3, is_training=True)
        descend(b, weights[0], gradients[1], 1e-4)
    return b.finish(losses=error * error)


BATCH = np.random.default_rng(0).normal(3, 2, (64, 4, 4, 2)).astype(np.float32)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_batch_norm_uses_the_batch_only_while_it_is_trained(is_frozen):
    trainer, x = Trainer(with_modes(keep=1, is_frozen=is_frozen)), BATCH[:2]
    assert trainer.step([x, 0 * x]) == pytest.approx(4 * (np.mean(x * x) if is_frozen else 1), 1e-4)
    now = {name: tensor.data for name, tensor in trainer.model().tensors_by_name().items()}
    share = 0 if is_frozen else 0.1
    assert_allclose(now["mean"], share * x.mean((0, 1, 2)), rtol=1e-5)
    assert_allclose(now["variance"], 1 - share + share * x.var((0, 1, 2), ddof=1), rtol=1e-5)
    expected = (x - now["mean"]) / np.sqrt(now["variance"]) * now["scale"] * now["gain"]
    assert_allclose(trainer.predict({"x": x})["y"], expected, rtol=1e-4, atol=1e-5)
    assert_allclose(Session(trainer.inference_model()).run([x])["y"], expected, atol=1e-4)


def test_dropout_draws_anew_and_resumes_exactly():
    trainer, batch = Trainer(with_modes(), seed=7), [BATCH, 0 * BATCH]
    trainer.learning_rate = 0
    losses = [trainer.step(batch) for _ in range(4)]
    assert len(set(losses)) == 4
    assert np.mean(losses) == pytest.approx(4 / 0.75, rel=0.04)
    assert Trainer(with_modes(), seed=8).step(batch) != losses[0]
    trainer.learning_rate = 1e-5
    resumed = Trainer(reloaded(trainer.model()))
    assert [resumed.step(batch) for _ in range(3)] == [trainer.step(batch) for _ in range(3)]
    assert (
        pickle.loads(pickle.dumps(resumed)).step(batch)
        == resumed.step(batch)
        == trainer.step(batch)
    )
    assert resumed.model().to_bytes() == trainer.model().to_bytes()
    assert opulate.check(trainer.inference_model(), target="mindspore-lite").ok


def test_an_lstm_whose_gradient_is_in_two_nodes_trains_as_with_one():
    def losses(is_split):
        b, random, attrs = Builder(), np.random.default_rng(0), {"has_bias": True}
        x, label = b.input("x", (3, 2, 3)), b.input("label", (3, 2, 2))
        w = Tensor.constant(np.float32(random.normal(0, 0.5, (56, 1, 1))))
        zero = Tensor.constant(np.zeros((1, 2, 2), np.float32))
        ys, dy, dw = [Tensor() for _ in range(5)], Tensor(), Tensor()
        nodes = [("LSTM", [x, zero, zero, w], ys), ("SubFusion", [ys[0], label], [dy])]
        unused = [Tensor() for _ in range(3)]
        if is_split:
            nodes += [("LSTMGradWeight", [x, zero, ys[0], *ys[3:]], [dw])]
            nodes += [("LSTMGradData", [ys[0], dy, zero, zero, w, zero, zero, *ys[3:]], unused)]
        else:
            nodes += [
                ("LSTMGrad", [x, zero, zero, w, *ys[:3], dy, zero, zero, ys[3]], [*unused, dw])
            ]
        operands = (
            w,
            *map(Tensor.constant, (np.zeros(56, np.float32), 0.1)),
            dw,
            Tensor.constant(0.0),
        )
        nodes += [("ApplyMomentum", operands, [Tensor()]), ("Square", [dy], [loss := Tensor()])]
        nodes = [opulate.Node(*node, attrs if "LSTM" in node[0] else {}) for node in nodes]
        trainer = Trainer(opulate.Model([x, label], [loss], nodes))
        batch = [random.normal(size=x.shape), np.full(label.shape, 0.5)]
        found = [trainer.step(batch) for _ in range(10)]
        assert opulate.check(trainer.inference_model(), target="mindspore-lite").ok
        return found

    assert (whole := losses(False)) == pytest.approx(losses(True))
    assert whole[-1] < whole[0] / 2


@pytest.mark.parametrize(
    "rewrite", [opulate.optimize, opulate.fix, opulate.to_float16, opulate.quantize_weights]
)
def test_rewrites_leave_a_training_graph_training_as_it_did(rewrite):
    def decayed(b, w, g):
        descend(b, w, g + b.add("MulFusion", w, 0.5))

    assert_allclose(weights_after(reloaded(rewrite(bowl(decayed))), 3), START * 0.85**3, rtol=1e-5)
    trainers = Trainer(with_modes(), "numpy"), Trainer(reloaded(rewrite(with_modes())), "numpy")
    assert_allclose(*([t.step([BATCH, BATCH]) for _ in range(3)] for t in trainers), rtol=0.05)


def test_quantising_spares_the_weights_that_are_trained():
    assert opulate.quantize_weights(lenet()).tensor("w2").dtype == np.float32


def test_a_plugins_optimiser():
    with opulate.scoped_registrations():

        @opulate.reg_populate("Custom:SignDescent")
        class SignDescent(opulate.OpParameter):
            variable_inputs = (0,)
            learning_rate_input = 2

        @opulate.reg_kernel(SignDescent)
        def sign_descent(params, w, gradient, rate):
            return w - rate * np.sign(gradient)

        model = opulate.optimize(bowl(lambda b, w, g: b.add("Custom:SignDescent", w, g, 0.25)))
        assert weights_after(model, 2).tolist() == [0.5, -1.5, 2.5]
        with pytest.raises(opulate.UnsupportedError, match=r"SignDescent.*Trainer"):
            Session(model)


def test_what_is_refused():
    with pytest.raises(opulate.UnsupportedError, match="Trainer"):
        Session(bowl(descend))
    with pytest.raises(opulate.ModelError, match="Session"):
        Trainer(bowl(lambda *_: None))
    with pytest.raises(opulate.UnsupportedError, match="'error', which the file does not store"):
        Trainer(bowl(lambda b, w, g: descend(b, g, g)))
    with pytest.raises(opulate.UnsupportedError, match="AllGather"):
        Trainer(bowl(lambda b, w, g: descend(b, w, b.add("AddN", g, b.add("AllGather", g)))))


def test_a_step_that_is_not_finite_names_its_node_and_changes_nothing():
    trainer = Trainer(bowl(lambda b, w, g: descend(b, w, b.add("Sqrt", g, name="root"))))
    with pytest.raises(opulate.KernelError, match=r"'root'.*NaN"):
        trainer.step([np.zeros(3)])
    assert trainer.model().tensor("w").data.tolist() == START.tolist()
    assert trainer.step([START - 1]) == 1.5


@pytest.fixture
def files(tmp_path):
    lenet().save(tmp_path / "net.ms")
    np.savez(tmp_path / "data.npz", **dict(zip(("images", "labels"), bars(83), strict=True)))
    return tmp_path / "net.ms", "-i", tmp_path / "data.npz"


@pytest.mark.slow
def test_the_command(files, tmp_path):
    saved, network = tmp_path / "trained.ms", tmp_path / "network.ms"
    result = invoke("train", *files, "--epochs", 4, "-o", saved, "--inference-output", network)
    assert result.code == 0, result.err
    assert "10 steps of 8 samples an epoch, leaving out 3" in result.out
    assert "Epoch 4/4: loss" in result.out
    first, resumed = (invoke("train", m, *files[1:], "--json").json for m in (files[0], saved))
    assert resumed["epochs"][0]["loss"] < first["epochs"][0]["loss"] / 2
    assert invoke("check", network, "--target", "mindspore-lite").code == 0


def test_the_command_stops_at_nan_and_overwrites_nothing(files):
    before = files[0].read_bytes()
    error = invoke("train", *files, "--lr", "1e30", "-o", files[0]).error
    assert "epoch 1/1, step 2: " in error
    assert "node 'Conv2DFusion_3'" in error
    assert files[0].read_bytes() == before


def test_the_command_checks_its_data_first(files, tmp_path):
    np.save(tmp_path / "few.npy", np.zeros(5, np.int32))
    assert "83 for 'images', 5" in invoke("train", *files, "-i", f"labels={tmp_path}/few.npy").error
    assert "batches of 8" in invoke("train", *files, "--batch-size", 4).error
    assert "folder does not exist" in invoke("train", *files, "-o", tmp_path / "no/net.ms").error
    for option, target in ("-o", files[2]), ("--inference-output", files[0]):
        assert "this command reads it" in invoke("train", *files, option, target).error


@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_later_steps_write_over_nothing_that_was_handed_out(backend):
    trainer = Trainer(bowl(descend), backend)
    trainer.step([np.zeros(3)])
    checkpoint, twin = trainer.model(), copy.copy(trainer)
    for _ in range(3):
        trainer.step([np.zeros(3)])
    with pytest.raises(opulate.InputError):
        trainer.step([np.full(3, np.nan)])
    assert_allclose(trainer.model().tensor("w").data, START * 0.9**4, rtol=1e-6)
    for model in checkpoint, twin.model():
        assert_allclose(model.tensor("w").data, START * 0.9, rtol=1e-6)
