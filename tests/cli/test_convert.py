"""`opulate convert`, from its command line to the file that it writes."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.cli import main
from opulate.converter.checking import verify
from opulate.converter.importers.tflite import reg_tflite_import
from opulate.converter.importers.tflite.file import tflite_schema
from opulate.converter.quantize.config import load_config
from opulate.converter.quantize.recipe import Recipe
from opulate.converter.quantize.samples import Samples
from opulate.converter.sources import running
from opulate.registry import scoped_registrations
from opulate.schema import write
from support.sources import mindir_model
from support.tflite import Graph, fed, floats, integers, out, run, single, weights
from support.tflite_cases import QUANTIZED, window

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("ai_edge_litert")

FULL_QUANT = """[common_quant_param]
quant_type=FULL_QUANT
bit_num=8
[data_preprocess_param]
calibrate_path=x:samples
calibrate_size=3
input_type=BIN
[full_quant_param]
activation_quant_method=REMOVAL_OUTLIER
bias_correction=false
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    """Holds net.tflite, net.onnx with a dynamic batch, and raw samples of their input."""
    monkeypatch.chdir(tmp_path)
    x = fed(floats(1, 6, 5, 3), name="x")
    graph = single("CONV_2D", x, weights(32, 3, 3, 3), weights(32), to=out(name="y"), **window())
    Path("net.tflite").write_bytes(graph.to_bytes())
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        "net (float[N, 3, 6, 5] x) => (float[N, 32, 4, 3] y) { y = Conv(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(32, 3, 3, 3), "w"))
    onnx.save(model, "net.onnx")
    Path("samples").mkdir()
    for index in range(4):
        weights(1, 6, 5, 3).tofile(f"samples/{index}.bin")
    if "isolated" not in request.node.name:  # another process takes a second to start

        def run_here(source, inputs, **options):
            return list(running.run_source(source, inputs, **options).values())

        monkeypatch.setattr(verify, "run_isolated", run_here)


@pytest.fixture
def convert(capsys):
    def invoke(line, code=0):
        found = main(["convert", *line.split()])
        printed = capsys.readouterr()
        assert found == code, printed
        return printed.out if "--json" in line else printed.out + printed.err

    return invoke


@pytest.mark.parametrize(("source", "runtime"), [("tflite", "LiteRT"), ("onnx", "onnxruntime")])
def test_it_verifies_by_default_on_an_isolated_runtime(convert, source, runtime):
    text = convert(f"net.{source}")
    assert f"Verified against {runtime}" in text
    assert "\ny " in text
    assert [tensor.name for tensor in opulate.load("net.ms").outputs] == ["y"]


def test_a_wrong_result_fails_and_keeps_the_earlier_file(convert, tmp_path):
    Path("abs.tflite").write_bytes(single("ABS", fed(floats(9)), to=out(name="y")).to_bytes())
    Path("abs.ms").write_text("earlier")
    before, line = set(tmp_path.iterdir()), "abs.tflite -o abs.ms"
    with scoped_registrations():
        reg_tflite_import("ABS", override=True)(lambda op, x: op.add("MulFusion", x, 1.0))
        assert "the error of 'y' against LiteRT is over the tolerance" in convert(line, 1)
        assert (set(tmp_path.iterdir()), Path("abs.ms").read_text()) == (before, "earlier")
        np.save("positive.npy", floats(9, low=0))
        assert "Verified" in convert(f"{line} -i positive.npy")
        assert "Verified" in convert(f"{line} --tolerance 3")
        assert "Not verified" in convert(f"{line} --no-verify")


def test_it_says_when_the_isolated_runtime_is_missing(convert, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    assert "could not verify: this needs ai_edge_litert" in convert("net.tflite")
    assert Path("net.ms").exists()


def test_the_last_line_gives_the_verdict_and_strict_needs_one(convert, monkeypatch):
    assert "; verified against LiteRT" in convert("net.tflite --strict -o good.ms")
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    assert "--strict: could not verify" in convert("net.tflite --strict", 1)
    assert not Path("net.ms").exists()
    assert "NOT VERIFIED: this needs ai_edge_litert" in convert("net.tflite").split("Wrote")[1]


def test_random_numbers_cannot_be_verified(convert):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        noise (float[8] x) => (float[8] y) { n = RandomNormalLike(x)  y = Add(x, n) }"""
    onnx.save(onnx.parser.parse_model(text), "noise.onnx")
    assert "draws random numbers" in convert("noise.onnx")
    assert Path("noise.ms").exists()


def test_custom_nodes_need_asking_and_are_named(convert):
    graph = single("Custom:Roll", fed(floats(4)), to=out(name="rolled"))
    Path("roll.tflite").write_bytes(graph.to_bytes())
    assert "'rolled' (Custom:Roll)" in convert("roll.tflite", 1)
    assert not Path("roll.ms").exists()
    text = convert("roll.tflite --allow-custom")
    assert "could not verify" in text
    assert "only opulate can run this: node 'rolled'" in text


@pytest.mark.parametrize(
    "line",
    [
        "net.onnx -o out.ms --nhwc-inputs --shape 2,3,6,5",
        "--fmk=ONNX --modelFile=net.onnx --outputFile=out --inputDataFormat=NHWC"
        " --inputShape=x:2,3,6,5",
    ],
)
def test_inputs_become_nhwc_and_fixed(convert, line):
    assert "Verified" in convert(line)
    assert opulate.load("out.ms").inputs[0].shape == (2, 6, 5, 3)


@pytest.mark.parametrize(
    ("line", "order"),
    [
        ("--fmk=MINDIR --modelFile=net.mindir", (0, 2, 3, 1)),
        ("--fmk=MINDIR --modelFile=net.mindir --inputDataFormat=NCHW", (0, 1, 2, 3)),
        ("net.mindir", (0, 1, 2, 3)),
    ],
)
def test_converter_lite_s_flags_make_mindir_inputs_nhwc(convert, line, order):
    x = floats(1, 3, 4, 5)
    Path("net.mindir").write_bytes(mindir_model(x.shape, ("y", "ReLU", "x")))
    assert "keep their NCHW" not in convert(f"{line} --no-verify")
    np.testing.assert_array_equal(run(opulate.load("net.ms"), [x.transpose(order)])[0], x.clip(0))


def test_a_signature_is_converted_verified_and_compared(convert):
    x = floats(5)
    both = single("ABS", fed(x)).to_record(single("NEG", fed(x)))
    entries = [{"signature_key": name, "subgraph_index": at} for at, name in enumerate("ab")]
    data = write(tflite_schema(), both | {"signature_defs": entries})
    Path("two.tflite").write_bytes(data)
    assert "--signature" in convert("two.tflite", 1)
    assert "Verified" in convert("two.tflite --signature b")
    np.testing.assert_array_equal(run(opulate.load("two.ms"), [x])[0], -x)
    assert opulate.verify(data, opulate.convert(data, signature="b"), signature="b").ok
    codes = [main(["compare", "two.tflite", "two.ms", "--signature", name]) for name in "ab"]
    assert codes == [1, 0]


def test_a_moved_script_hears_that_the_layout_is_kept(convert):
    assert "but that of 2.0 made" in convert("--fmk=ONNX --modelFile=net.onnx --outputFile=out")
    assert opulate.load("out.ms").inputs[0].shape == (-1, 3, 6, 5)


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ("", ["uint8", "uint8"]),
        ("--float-inputs --float-outputs", ["float32", "float32"]),
        ("--inputDataType=FLOAT --outputDataType=int8", ["float32", "int8"]),
        ("--inputDataType=INT8 --outputDataType=DEFAULT", ["int8", "uint8"]),
    ],
)
def test_the_types_of_a_quantised_boundary(convert, options, types):
    Path("q.tflite").write_bytes(QUANTIZED["CONV_2D-3"].to_bytes())
    (checked,) = json.loads(convert(f"q.tflite --json {options}"))["verified"]
    assert checked["outputs"][0]["relative_error"] < 1.5 / 255
    model = opulate.load("q.ms")
    assert [tensor.dtype for tensor in model.inputs + model.outputs] == types


def test_flags_that_state_a_default_change_nothing(convert):
    convert("net.onnx")
    convert(
        "--fmk=ONNX --modelFile=net.onnx --outputFile=out --saveType=MINDIR_LITE --optimize=general"
        " --trainModel=false --encryption=false --outputDataFormat=NCHW --infer=true --weightFile="
        " --decryptMode=AES-GCM --optimizeTransformer=false --NoFusion=false --inputDataType=INT32"
        " --inputShape=x:-1,3,6,5"
    )
    assert Path("out.ms").read_bytes() == Path("net.ms").read_bytes()


@pytest.mark.parametrize("flag", ["--optimize=none", "--NoFusion=true"])
def test_fusion_can_be_turned_off(convert, flag):
    graph = Graph(x := fed(floats(2, 3)))
    graph.add("RELU", graph.add("ADD", x, floats(3)))
    Path("two.tflite").write_bytes(graph.to_bytes())
    for line, count in ("two.tflite", 1), (f"two.tflite {flag}", 2):
        assert "Verified" in convert(f"{line} -o two.ms")
        assert len(opulate.load("two.ms").nodes) == count


def test_infer_refuses_a_model_that_does_not_run(convert):
    Path("roll.tflite").write_bytes(single("Custom:Roll", fed(floats(4))).to_bytes())
    assert "does not run" in convert("roll.tflite --allow-custom --infer=true", 1)


TO_NCHW, TO_NHWC, SAME = (0, 3, 1, 2), (0, 2, 3, 1), (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("source", "flags", "given", "taken"),
    [
        ("net.onnx", "--outputDataFormat=NHWC", SAME, TO_NHWC),
        ("net.onnx", "--outputDataFormat=NHWC --inputDataFormat=NHWC", TO_NHWC, TO_NHWC),
        ("last.onnx", "--outputDataFormat=NHWC", SAME, SAME),
        ("last.onnx", "--outputDataFormat=NCHW", SAME, TO_NCHW),
        ("net.tflite", "--outputDataFormat=NHWC", SAME, SAME),
        ("net.tflite", "--outputDataFormat=NCHW", SAME, TO_NCHW),
        ("net.tflite", "--inputDataFormat=NCHW -i x.npy --infer=true", TO_NCHW, SAME),
        ("q.tflite", "--inputDataFormat=NCHW --outputDataFormat=NCHW", TO_NCHW, TO_NCHW),
    ],
)
def test_the_layouts_that_are_asked_for(convert, source, flags, given, taken):
    model = onnx.load("net.onnx")
    model.graph.node.append(onnx.helper.make_node("Transpose", ["y"], ["z"], perm=TO_NHWC))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("z", 1, ["N", 4, 3, 32]))
    onnx.save(model, "last.onnx")
    Path("q.tflite").write_bytes(QUANTIZED["CONV_2D-3"].to_bytes())
    x = floats(1, 3, 6, 5) if source.endswith("onnx") else floats(1, 6, 5, 3)
    (x,) = QUANTIZED["CONV_2D-3"].feeds if source == "q.tflite" else [x]
    np.save("x.npy", x.transpose(given))
    assert "Verified" in convert(f"{source} -o out.ms {flags}")
    ((name, wanted),) = running.run_source(source, [x]).items()
    found = opulate.Session(opulate.load("out.ms")).run([x.transpose(given)])[name]
    np.testing.assert_allclose(found, wanted.transpose(taken), atol=1 if x.itemsize == 1 else 1e-5)


def test_the_output_layout_of_a_ms_file(convert):
    convert("net.onnx")
    convert("net.ms -o out.ms --outputDataFormat=NHWC")
    x = floats(1, 3, 6, 5)
    wanted = running.run_source("net.onnx", [x])["y"].transpose(TO_NHWC)
    np.testing.assert_allclose(run(opulate.load("out.ms"), [x])[0], wanted, atol=1e-5)
    builder = opulate.Builder()
    builder.finish(y=builder.add("Abs", builder.input("x", x.shape))).save("abs.ms")
    assert "its layout is unknown" in convert("abs.ms -o out.ms --outputDataFormat=NHWC", 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("run_beside", "out of memory while verifying"),
        ("CommandChecks.quantized", "out of memory: this needs"),
    ],
)
def test_running_out_of_memory_is_named(convert, monkeypatch, step, message):
    monkeypatch.setattr(f"opulate.cli.convert_checks.{step}", lambda *_, **__: bytearray(1 << 62))
    assert message in convert("net.onnx --fp16=on", 1)


def test_ms_goes_to_onnx(convert):
    convert("net.tflite")
    assert "Verified against onnxruntime" in convert("net.ms -o back.onnx")
    x = floats(1, 6, 5, 3)
    found = running.run_source("back.onnx", [x])["y"]
    np.testing.assert_allclose(found, run(opulate.load("net.ms"), [x])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ("--quantize float16", "float16"),
        ("--fp16=on", "float16"),
        ("--quantize weights", "int8"),
        ("--configFile=weights.cfg", "int8"),
        ("--quantize int8 --calibrate samples", "int8"),
        ("--quantize int8 --calibrate x=stack.npy", "int8"),
        ("--configFile=full.cfg --inputDataType=UINT8", "int8"),
    ],
)
def test_ms_gets_smaller_and_the_cost_is_told(convert, options, dtype):
    Path("full.cfg").write_text(FULL_QUANT)
    Path("weights.cfg").write_text("[common_quant_param]\nquant_type=WEIGHT_QUANT")
    np.save("stack.npy", floats(5, 6, 5, 3))
    convert("net.tflite")
    loss = json.loads(convert(f"net.ms -o small.ms --json {options}"))["quantized"]
    assert loss["bytes_before"] == Path("net.ms").stat().st_size
    assert 0 < loss["outputs"][0]["relative_error"] < 0.02
    (conv,) = (node for node in opulate.load("small.ms").nodes if node.op == "Conv2DFusion")
    assert conv.inputs[1].dtype == dtype


def test_a_given_tolerance_also_bounds_quantisation(convert):
    assert "quantising costs" in convert("net.onnx --quantize weights --tolerance 1e-4", 1)
    assert not Path("net.ms").exists()


@pytest.mark.parametrize(
    "saved",
    [
        FULL_QUANT.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL_QUANT.encode("utf-16"),
        FULL_QUANT.replace("\n", "  # why\n\n  ").replace("=", " = ").encode(),
        FULL_QUANT.swapcase().replace("X:SAMPLES", "x:samples").encode(),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(saved):
    Path("plain.cfg").write_text(FULL_QUANT)
    Path("other.cfg").write_bytes(saved)
    recipe = Recipe.from_config(load_config("other.cfg"))
    assert recipe == Recipe.from_config(load_config("plain.cfg"))
    assert (recipe.options["ranges"], recipe.options["correct_bias"]) == ("percentile", False)
    assert recipe.calibration.limit == 3


def test_calibration_images_are_resized_cropped_and_normalised():
    pixels = integers(8, 9, 3, low=0, high=256, dtype="uint8")
    Path("photos").mkdir()
    pytest.importorskip("PIL.Image").fromarray(pixels).save("photos/a.png")
    keys = "image_to_format=BGR\nnormalize_mean=[1, 2, 3]\nnormalize_std=[2, 4, 8]\n"
    keys += "resize_height=8\nresize_width=9\ncenter_crop_height=6\ncenter_crop_width=5"
    Path("c.cfg").write_text(
        FULL_QUANT.replace("samples", "photos").replace("input_type=BIN", keys)
    )
    calibration = Recipe.from_config(load_config("c.cfg")).calibration
    (x,) = Samples.of(calibration, opulate.convert("net.tflite"))[0].values()
    np.testing.assert_allclose(x[0], (pixels[1:7, 2:7, ::-1] - [1.0, 2, 3]) / [2, 4, 8])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("FULL_QUANT", "HALF_QUANT", "HALF_QUANT"),
        ("[full_quant_param]", "[dynamic_quant_param]\nquant_strategy=ACWL", "ACWL"),
        ("bit_num=8", "bit_num=0", "bit_num"),
        ("bit_num=8", "bits=8", "[common_quant_param] bits is not supported"),
        ("bit_num=8", "bit_num 8", "line 3"),
        ("bit_num=8", "quant_type=WEIGHT_QUANT", "already exists"),
        ("[full_quant_param]", "[micro_param]", "[micro_param]"),
        (FULL_QUANT, "", "has no keys"),
        ("x:samples", "x:nowhere", "nowhere"),
        ("x:samples", "z:samples", "no input 'z'"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(convert, old, new, named):
    Path("c.cfg").write_text(FULL_QUANT.replace(old, new))
    assert named in convert("net.tflite --configFile c.cfg", 1)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("net.onnx --weightFile=w.caffemodel", "(--weightFile) is for Caffe, not ONNX"),
        ("net.onnx --optimize=ascend_oriented", "ascend_oriented"),
        ("net.onnx --saveType=MINDIR", "not MindIR; give MINDIR_LITE"),
        ("net.onnx --encryption=true", "does not encrypt"),
        ("net.onnx --encryptKey=0123", "--encryptKey is not supported"),
        ("net.onnx --device=Ascend", "for the CPU"),
        ("net.onnx --inputShape=x:-2,3,6,5", "expected a shape"),
        ("net.onnx --fmk=CAFFE", "CAFFE"),
        ("net.onnx --fmk=TFLITE", "the file is ONNX"),
        ("net.onnx --unheardOf=1", "--unheardOf"),
        ("net.onnx --quantize int8", "--calibrate"),
        ("net.onnx --quantize weights --fp16=on", "--quantize and --fp16"),
        ("net.onnx --max-noise 1", "--max-noise needs"),
        ("net.onnx --signature a", "(--signature) is for TFLite"),
        ("", "SOURCE"),
    ],
)
def test_wrong_usage_is_named(convert, line, named):
    assert named in convert(line, 2)
    assert not Path("net.ms").exists()


@pytest.fixture
def dense():
    """dense.onnx, whose first layer reads one channel that dwarfs the others; and its samples."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> net (float[1, 64] x) => (float[1, 64] y) '
        "{ [first] a = MatMul(x, v) [second] y = MatMul(a, w) }"
    )
    gains = np.float32([500] + [1] * 63)
    for name, values in {"v": weights(64, 64) / gains[:, None], "w": weights(64, 64)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "dense.onnx")
    np.save("x.npy", weights(6, 64) * gains)


def dynamic_products():
    nodes = opulate.load("dense.ms").nodes
    return [n.name for n in nodes if (n.op, n.quant_type) == ("MatMulFusion", "QUANT_DYNAMIC")]


@pytest.mark.parametrize("option", ["--quantize dynamic", "--configFile c.cfg"])
def test_dynamic_quantisation(convert, dense, option):
    Path("c.cfg").write_text("[common_quant_param]\nquant_type=DYNAMIC_QUANT\nbit_num=8")
    assert "With dynamic int8" in convert(f"dense.onnx {option}")
    assert len(dynamic_products()) == 2


def test_a_budget_reports_what_stays_float(convert, dense):
    line = "dense.onnx --quantize dynamic --budget 0.03"
    assert "needs --calibrate" in convert(line, 2)
    document = json.loads(convert(f"{line} --calibrate x.npy --json"))
    assert [name.partition("#")[0] for name in document["float_nodes"]] == ["first"]
    assert 0 < document["quantized"]["outputs"][0]["relative_error"] <= 0.03
    assert [name.partition("#")[0] for name in dynamic_products()] == ["second"]


def test_a_budget_and_a_bound_in_users_terms_are_held_on_unseen_samples(convert, dense):
    line = "dense.onnx --quantize dynamic --calibrate x.npy"
    assert "under the bound of 0.999" in convert(f"{line} --bound cosine=99.9%", 1)
    assert "has to name some of agreement" in convert(f"{line} --budget top5=0.9", 2)
    found = json.loads(convert(f"{line} --budget cosine=0.999,agreement=1 --json"))["quantized"]
    assert found["measured_on"] == "1 held-out sample"
    assert found["outputs"][0]["cosine"] >= 0.999 and found["outputs"][0]["agreement"] == 1
    assert len(dynamic_products()) == 1


def test_bits_groups_and_nodes_to_skip(convert, dense):
    assert "need --quantize weights" in convert("dense.onnx --bits 4", 2)
    convert("dense.onnx --quantize weights --bits 4 --group-size 32 --skip first --calibrate x.npy")
    model = opulate.load("dense.ms")
    assert model.node("first").inputs[1].dtype == np.float32
    assert [x.stored.raw.size for x in model.tensors if x.quant] == [64 * 64 // 2]


def test_mixed_bits_from_a_configuration_file(convert, dense):
    Path("c.cfg").write_text(
        "[common_quant_param]\nquant_type=WEIGHT_QUANT\nbit_num=0\n"
        "[mixed_bit_weight_quant_param]\ninit_scale=0.1\nauto_tune=false"
    )
    convert("dense.onnx --configFile c.cfg")
    assert Path("dense.ms").stat().st_size < 0.2 * Path("dense.onnx").stat().st_size


def test_narrow_weights_can_be_made_float_again(convert):
    convert("net.onnx --quantize dynamic")
    assert [node.op for node in opulate.load("net.ms").nodes].count("QuantDTypeCast") == 1
    convert("net.ms -o wide.ms --quantize float32 --tolerance 1e-6")
    assert {t.dtype.name for t in opulate.load("wide.ms").tensors} <= {"float32", "int32"}
