"""`opulate convert` writes no file that it knows to be wrong, and says the way on."""

import tracemalloc
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.converter.quantize import loss
from opulate.graph.io import encode
from opulate.schema import writer
from support.command import invoke
from support.onnx_text import floats, integers, model_of

SPIKE = np.float32([2000] + [1] * 63)


def convert(line):
    return invoke("convert", *line.split())


def refusal(line):
    result = convert(f"{line} -o out.ms")
    assert result.code == 1 and not Path("out.ms").exists(), result
    return result.err.splitlines()[-1]


def written(line):
    result = convert(f"{line} -o out.ms")
    assert result.code == 0, result.err
    model = opulate.load("out.ms")
    Path("out.ms").unlink()
    return model


def save(build, shape=(1, 64)):
    b = opulate.Builder()
    b.finish(y=build(b, b.input("x", shape))).save("net.ms")


def spiky(b, x):
    """One row dwarfs the other, which int8 then rounds to nothing, unless the spike is 0."""
    rows = b.add("Concat", x, b.add("Gather", x, [0] * 64, 1) * 2000, axis=0)
    return b.add("Gather", b.add("MatMulFusion", rows, floats(64, 64)), [0], 0)


@pytest.mark.parametrize("options", ["dynamic -i x.npy", "int8 --calibrate x.npy"])
def test_a_ruined_model_is_not_written(options):
    save(spiky)
    np.save("x.npy", np.ones((1, 64), "f"))
    line = f"net.ms --quantize {options}"
    assert "over the bound of 0.3; leave the costliest" in refusal(line)
    assert "over the bound of 0.5" in refusal(f"{line} --max-noise 0.5")
    written(f"{line} --max-noise 2")


def test_random_inputs_that_cannot_tell_ask_for_real_ones():
    save(spiky)
    np.save("x.npy", floats(5, 64) * (SPIKE == 1))
    assert "random inputs cannot tell" in refusal("net.ms --quantize dynamic")
    written("net.ms --quantize dynamic --calibrate x.npy")


def test_blank_outputs_ask_for_real_inputs():
    save(lambda b, x: b.add("Maximum", b.add("MatMulFusion", x, floats(64, 64)) - 100, 0.0))
    np.save("x.npy", floats(1, 64) * 100)
    assert "empty or zero" in refusal("net.ms --quantize weights")
    written("net.ms --quantize weights -i x.npy")
    written("net.ms --quantize float16")


def test_losing_the_one_object_is_ruin_though_the_noise_is_small():
    weight = np.zeros((64, 512), "f")
    weight[0, 1:], weight[1, 0] = 1 / 2000, 1
    save(lambda b, x: b.add("Reshape", b.add("MatMulFusion", x, weight), [512, 1]))
    np.save("x.npy", SPIKE[None])
    assert "by 100% of its peak" in refusal("net.ms --quantize int8 --calibrate x.npy")


def test_near_ties_that_reorder_a_ranking_are_no_ruin():
    def ranking(b, x):
        scores = b.add("MatMulFusion", x, floats(64, 4096))
        return b.add_multi("TopKFusion", scores, 1000, outputs=2, axis=-1, largest=1, sorted=True)[
            1
        ]

    save(ranking)
    report = convert("net.ms -o out.ms --quantize weights --json").json
    assert report["quantized"]["outputs"][0]["noise"] > 0.5


@pytest.mark.parametrize(("width", "offset"), [(16, 0), (64, 0), (64, -1000)])
def test_the_noise_is_over_all_samples_and_no_mask_or_offset_hides_it(width, offset):
    bias = np.float32([-1e9] + [offset] * (width - 1))
    save(lambda b, x: b.add("MatMulFusion", x, floats(64, width)) + bias)
    model, samples = opulate.load("net.ms"), [[floats(1, 64)] for _ in range(3)]
    small = opulate.quantize_weights(model, bits=4)
    wanted, found = (
        np.array([opulate.Session(m).run(x)["y"][0, 1:] for x in samples]) for m in (model, small)
    )
    noise = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    if width > 16:
        noise = max(noise, np.sqrt((found - wanted).var(1).sum() / wanted.var(1).sum()))
    assert noise > 0.05
    assert opulate.measure_loss(model, small, samples).noise == pytest.approx(noise, 1e-3)


@pytest.fixture
def photos():
    image = pytest.importorskip("PIL.Image")
    Path("photos").mkdir()
    for index in range(60):
        image.fromarray(integers(0, 256, 4, 4, 3, dtype=np.uint8)).save(f"photos/{index}.png")
    save(lambda b, x: b.add("Conv2DFusion", x, floats(2, 8, 8, 3), stride=8), (1, 128, 128, 3))


@pytest.mark.parametrize("options", ["int8 --calibrate photos", "weights -i photos/0.png"])
def test_images_need_their_scale(photos, options):
    assert "--scale 1/255" in refusal(f"net.ms --quantize {options}")
    written(f"net.ms --quantize {options} --scale 1/255")


@pytest.mark.parametrize("ranges", ["minmax", "percentile"])
def test_calibration_holds_few_images_at_a_time(photos, ranges):
    model = opulate.load("net.ms")
    calibration = opulate.SampleFiles("photos", opulate.ImageOptions(scale=(1 / 255,)))
    opulate.quantize_int8(model, replace(calibration, limit=1), ranges=ranges)  # for its imports
    tracemalloc.start()
    try:
        opulate.quantize_int8(model, calibration, ranges=ranges)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * 128 * 128 * 3 * 4


def test_a_model_too_large_for_one_flatbuffer_is_quantised(monkeypatch):
    """With the limits of 2 GiB scaled down."""
    monkeypatch.setattr(writer, "_MOST_BYTES", 20_000)
    monkeypatch.setattr(encode, "_MOST_INLINE_BYTES", 15_000)
    monkeypatch.setattr(loss, "_MOST_BYTES_ENCODED", 15_000)
    save(lambda b, x: b.add("MatMulFusion", x, floats(64, 256)))
    report = convert("net.ms -o out.ms --quantize float16 --json").json
    assert report["quantized"]["bytes_before"] == 64 * 256 * 4
    assert opulate.load("out.ms").nodes[0].inputs[1].dtype == np.float16


def test_a_model_that_a_device_computes_wrongly_is_for_opulate_alone():
    text = "u = Unique<sorted=0>(x) y = Neg(u)"
    Path("net.onnx").write_bytes(model_of(text, x=floats(8)).SerializeToString())
    assert "would compute this model wrongly" in refusal("net.onnx --no-verify")
    written("net.onnx --no-verify --allow-device-faults").save("net.ms")
    assert "--allow-device-faults" in refusal("net.ms --quantize float16")
    assert convert("net.ms -o back.onnx --no-verify").code == 0
    with pytest.raises(opulate.ConversionError, match="allow_device_faults=True"):
        opulate.convert("net.onnx")
    with pytest.warns(opulate.PortabilityWarning):
        model = opulate.convert("net.onnx", allow_device_faults=True)
    assert opulate.Session(model).run([[3, 1, 3, 2, 1, 1, 1, 1]])["y"].tolist() == [-3, -1, -2]


def test_strict_writes_no_model_that_a_device_refuses():
    save(lambda b, x: b.add("Custom:Dilate", x, strides=(1, 2)))
    assert "only opulate can run" in convert("net.ms -o loud.ms").err
    assert "--strict: a device can fail" in refusal("net.ms --strict")
    written("net.ms --strict --allow-device-faults")


def test_a_model_that_is_wrong_on_several_threads_is_not_written(monkeypatch):
    class Device(nullcontext):
        version = "9.9"

        def __enter__(self):
            return self

        def run(self, model, inputs, threads, float16):
            return [y * threads for y in opulate.Session(model, "numpy").run(inputs).values()]

    monkeypatch.setattr("opulate.cli.convert_checks.OfficialRuntime", Device)
    save(lambda b, x: b.add("Abs", x))
    assert "is right on one thread, but" in refusal("net.ms --runtime python")
    written("net.ms --runtime python --allow-device-faults")
