"""What goes into a conversion besides a file, and what comes out besides the graph."""

import io
import json
import zipfile

import numpy as np
import onnx.parser
import pytest

import opulate
from opulate.converter.sources.tflite import Tflite
from opulate.inputs.labels import labels_in
from support.command import EXAMPLES, invoke

PLUGIN = EXAMPLES / "plugin/opulate_frame.py"
X = np.array([[1, -5, 2]], np.float32)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def source(body="y = Neg(x)", shape="1, 3", **metadata):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "com.example": 1]>'
        f"g (float[1, 3] x) => (float[{shape}] y) {{ {body} }}"
    )
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, "net.onnx")
    return proto


@pytest.mark.parametrize(
    "names",
    ["{0: 'a', 1: \"b's\", 2: '猫'}", '["a", "b\'s", "猫"]', '{"0": "a", "1": "b\'s", "2": "猫"}'],
)
def test_labels_and_metadata_stay_beside_the_file(names):
    opulate.convert(source(names=names, licence="MIT")).save("net.ms")
    model = opulate.load("net.ms")
    assert model.labels == ["a", "b's", "猫"] and model.metadata["licence"] == "MIT"
    assert (
        invoke("run", "net.ms", "x.npy", "--json").json["outputs"]["y"]["top"][0][0]["label"]
        == "b's"
    )
    assert opulate.to_float16(opulate.optimize(model)).labels == model.labels


def test_another_model_of_the_same_name_does_not_get_the_labels():
    opulate.convert(source(names="['a', 'b', 'c']")).save("net.ms")
    opulate.convert(source("y = Abs(x)")).save("net.ms")
    with pytest.warns(UserWarning, match="is for another model"):
        assert opulate.load("net.ms").labels == []


def test_a_tflite_file_carries_its_labels_in_an_archive():
    file = io.BytesIO(b"\0\0\0\0TFL3")
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labelmap.txt", "\ufeffcat\r\ndog\r\n")
    assert labels_in(Tflite().metadata(file.getvalue())) == ["cat", "dog"]


@pytest.mark.parametrize("pixels", ["rgba", "rgb"])
@pytest.mark.parametrize("shape", [(1, 3, 5, 6), (-1, 5, 6, 3), (1, 5, 6, 1)])
def test_baked_preprocessing_is_the_formula(shape, pixels):
    builder = opulate.Builder()
    model = builder.finish(y=builder.add("Abs", builder.input("x", shape)))
    mean = [10, 20, 30] if 3 in shape else 10
    baked = opulate.bake_preprocessing(
        model, mean=mean, scale=0.5, channel_order="bgr", pixels=pixels
    )
    given = np.random.default_rng(0).integers(0, 256, (1, 5, 6, len(pixels)), np.uint8)
    colours = given[..., 2::-1] if 3 in shape else given[..., :3] @ [[0.299], [0.587], [0.114]]
    expected = abs((colours - np.float32(mean)) * 0.5)
    expected = expected.transpose(0, 3, 1, 2) if shape[1] == 3 else expected
    np.testing.assert_allclose(opulate.Session(baked).run([given])["y"], expected, atol=1e-4)
    assert opulate.check(baked, target="mindspore-lite").ok
    with pytest.raises(opulate.InputError, match="range of pixels"):
        opulate.bake_preprocessing(model)


def test_an_int8_model_takes_the_bytes_that_it_was_calibrated_for():
    builder, given = (
        opulate.Builder(),
        np.random.default_rng(0).integers(0, 256, (1, 9, 9, 4), np.uint8),
    )
    x = builder.input("x", (1, 9, 9, 3), np.int8)
    x.quant = [opulate.QuantParam(scale=0.5, zero_point=-28)]
    model = builder.finish(y=builder.add("QuantDTypeCast", x, src_t=32, dst_t=43))
    found = opulate.Session(opulate.bake_preprocessing(model)).run([given])["y"]
    np.testing.assert_array_equal(found, (given[..., :3] - 100.0) / 2)


def test_a_plugin_s_kernel_stands_in_on_the_source_s_side():
    proto = source("a = Neg(x) b = com.example.Frame<length=2, hop=1>(a) y = Abs(b)", "1, 2, 2")
    done = invoke("convert", "net.onnx", "--allow-custom", "--plugin", PLUGIN)
    assert "verified against onnxruntime and the plugin's Frame" in done.out
    with opulate.scoped_registrations():
        opulate.load_plugin(str(PLUGIN))
        model = opulate.load("net.ms")
        model.replace_node(model.nodes[-1], "Neg")
        assert repr(opulate.verify(proto, model)).startswith("<Verification FAILED")


def test_given_outputs_verify_a_conversion():
    source()
    for expected, code in (-X, 0), (X, 1):
        np.save("y.npy", expected)
        done = invoke("convert", "net.onnx", "-o", "net.ms", "-i", "x.npy", "--expect", "y.npy")
        assert done.code == code and "the given outputs" in done.out


@pytest.mark.parametrize("arguments", [["run", "none.ms"], ["convert"], ["check", "x.npy"]])
def test_a_failure_is_one_json_document_too(arguments):
    done = invoke(*arguments, "--json")
    assert done.code and isinstance(json.loads(done.out), dict)


def test_reports_are_short_and_say_whether_they_passed():
    proto = source()
    model = opulate.convert(proto)
    model.rename("y", "<b>")
    reports = [
        opulate.check(model),
        opulate.verify(proto, model),
        opulate.compare(model, model, [X]),
    ]
    for report in reports:
        assert " passed" in repr(report) and len(repr(report)) < 100
    assert "&lt;b&gt;" in reports[1]._repr_html_() and "FAILED" in repr(opulate.check(b"junk"))


def test_a_session_takes_a_path():
    opulate.convert(source()).save("net.ms")
    np.testing.assert_array_equal(opulate.Session("net.ms").run([X])["y"], -X)


@pytest.mark.parametrize(
    ("op", "kind"), [("Relu", "RELU"), ("HardSwish", "HSWISH"), ("SiLU", "SWISH")]
)
def test_an_activation_s_usual_name_points_to_the_primitive(op, kind):
    builder = opulate.Builder()
    with pytest.raises(opulate.ModelError, match=f"'Activation', with activation_type='{kind}'"):
        builder.add(op, builder.input("x", (1,)))
