"""MindSpore's training exports, converted, against the steps that MindSpore took itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opulate
from support.command import invoke
from support.recorded import cases, model_bytes, recorded

pytest.importorskip("google.protobuf")

CASES = {case["name"]: case for case in cases("training")}
SPECIAL = "lenet_decay", "mlp_dropout"


def trained(name, **options):
    """The graph, its trainer after five steps, and their losses."""
    graph = opulate.load(opulate.convert(model_bytes(CASES[name]), **options).to_bytes())
    trainer = opulate.Trainer(graph, "numpy")
    return graph, trainer, [trainer.step(recorded(CASES[name], "in")) for _ in range(5)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "lenet_adam_ms210"))
        for name in CASES
        if not name.startswith(SPECIAL)
    ],
)
def test_it_trains_as_in_mindspore(name):
    (x, _), (wanted, predictions) = recorded(CASES[name], "in"), recorded(CASES[name], "out")
    graph, trainer, losses = trained(name)
    assert_allclose(losses, wanted, atol=2e-5)
    assert opulate.check(graph, target="mindspore-lite").findings == []
    network = trainer.inference_model()
    (found,) = opulate.Session(network, "numpy").run([x]).values()
    assert not {"Where", "Dropout", "Assign"} & {node.op for node in network.nodes}
    # MindSpore's releases differ from each other, and from a device, in a running variance's bias.
    assert_allclose(
        found, predictions, atol=3e-2 if name.startswith(("mobile", "images")) else 1e-4
    )


def test_a_schedule_is_for_opulate_alone():
    with pytest.raises(opulate.ConversionError, match="reads the learning rate as it loads"):
        trained("lenet_decay_ms210")
    with pytest.warns(UserWarning, match="only opulate"):
        *_, losses = trained("lenet_decay_ms210", allow_device_faults=True)
    assert_allclose(losses, recorded(CASES["lenet_decay_ms210"], "out")[0], atol=2e-5)


@pytest.mark.parametrize("release", ["ms20", "ms210"])
def test_dropout_keeps_its_share_and_only_in_training(release):
    graph, trainer, _ = trained(f"mlp_dropout_{release}")
    shares = [node.params.keep_prob for node in graph.nodes if node.op.startswith("Dropout")]
    assert shares == pytest.approx([0.7, 0.7])
    batch, trainer.learning_rate = recorded(CASES[f"mlp_dropout_{release}"], "in"), 0
    assert trainer.step(batch) != trainer.step(batch)
    assert np.array_equal(*(next(iter(trainer.predict(batch).values())) for _ in range(2)))


def test_the_official_flag(tmp_path):
    (source := tmp_path / "net.mindir").write_bytes(model_bytes(CASES["lenet_momentum_ms20"]))
    flags = ["--fmk=MINDIR", f"--modelFile={source}", f"--outputFile={tmp_path / 'net'}"]
    assert invoke("convert", *flags, "--trainModel=false").code == 1
    assert not (tmp_path / "net.ms").exists()
    assert invoke("convert", *flags, "--trainModel=true").code == 0
    (x, label), (wanted, _) = (
        recorded(CASES["lenet_momentum_ms20"], side) for side in ("in", "out")
    )
    trainer = opulate.Trainer(tmp_path / "net.ms", "numpy")
    assert_allclose(
        [trainer.step([x.transpose(0, 2, 3, 1), label]) for _ in wanted], wanted, atol=2e-5
    )


def test_the_flag_refuses_a_model_without_an_optimiser(tmp_path):
    case = next(case for case in cases("frameworks") if case["file"].endswith(".mindir"))
    (source := tmp_path / "net.mindir").write_bytes(model_bytes(case))
    result = invoke("convert", source, "--trainModel=true")
    assert (result.code, "train --loss" in result.err) == (1, True)
