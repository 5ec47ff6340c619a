import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.compat import mindspore_lite as mslite
from support.command import EDGES
from support.device import PYTHON, needs_device
from support.recorded import contents

LITE = mslite.ModelType.MINDIR_LITE


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    pytest.importorskip("onnxruntime")
    folder = tmp_path_factory.mktemp("sources")
    for file in "fcn_dynamic_size.onnx", "espcn.onnx", "tfl_fpn_detector_int8.tflite":
        (folder / file).write_bytes(contents("sources")[file])
    return folder


def run_script(python, package, source, folder):
    arguments = [python, Path(__file__).with_name("script.py"), package, source, folder]
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


@pytest.fixture(scope="module")
def ours(sources):
    return run_script(sys.executable, mslite.__name__, sources / "fcn_dynamic_size.onnx", sources)


def converted(source, folder, config_file="", **settings):
    converter = mslite.Converter()
    for name, value in settings.items():
        setattr(converter, name, value)
    kind = mslite.FmkType[source.suffix[1:].upper()]
    converter.convert(kind, str(source), str(folder / "out"), config_file=config_file)
    return opulate.load(folder / "out.ms")


def test_the_script_computes_what_the_source_does(ours, sources):
    from opulate.converter.source_runtimes import run_source

    image = np.random.RandomState(0).rand(1, 8, 12, 3).transpose(0, 3, 1, 2)
    (expected,) = run_source(sources / "fcn_dynamic_size.onnx", [image]).values()
    np.testing.assert_allclose(ours["results"][: expected.size], expected.ravel(), atol=1e-4)


@needs_device
def test_the_script_sees_the_same_in_both_packages(ours, sources, tmp_path):
    theirs = run_script(PYTHON, "mindspore_lite", sources / "fcn_dynamic_size.onnx", tmp_path)
    assert ours["seen"] == theirs["seen"]
    np.testing.assert_allclose(ours["results"], theirs["results"], atol=1e-4)


def test_results_outlast_the_next_prediction():
    model = mslite.Model()
    model.build_from_file(EDGES, LITE)
    (image,) = model.get_inputs()
    (blank,) = model.predict([image])
    image.get_data_to_numpy()[:, 10:] = 255
    (edges,) = model.predict(model.get_inputs())
    assert edges.get_data_to_numpy().any() and not blank.get_data_to_numpy().any()


def test_a_failure_names_its_cause_and_leaves_the_model_as_it_was():
    model = mslite.Model()
    model.build_from_file(EDGES, LITE)
    inputs = model.get_inputs()
    with pytest.raises(RuntimeError, match=r"resize failed.*'sobel'") as raised:
        model.resize(inputs, [[1, 8, 8, 5]])
    assert isinstance(raised.value, opulate.OpulateError)
    assert model.predict(inputs)[0].shape == inputs[0].shape


def test_another_target_runs_on_the_cpu_with_a_warning():
    context = mslite.Context()
    context.target = ["GPU"]
    with pytest.warns(UserWarning, match="not on GPU"):
        mslite.Model().build_from_file(EDGES, LITE, context)


def test_converter_settings(sources, tmp_path):
    source = sources / "fcn_dynamic_size.onnx"
    (name,) = (tensor.name for tensor in converted(source, tmp_path).inputs)
    shape = {name: [1, 3, 8, 12]}
    assert converted(source, tmp_path, input_shape=shape).inputs[0].shape == (1, 8, 12, 3)
    model = converted(
        source, tmp_path, input_shape=shape, input_format=mslite.Format.NCHW, weight_fp16=True
    )
    assert model.inputs[0].shape == (1, 3, 8, 12)
    assert any(tensor.dtype == np.float16 for tensor in model.tensors)


@pytest.mark.parametrize(
    ("wanted", "dtype"), [("FLOAT32", "float32"), ("UINT8", "uint8"), ("UNKNOWN", "int8")]
)
def test_the_types_of_a_quantised_models_ends(sources, tmp_path, wanted, dtype):
    types = dict.fromkeys(["input_data_type", "output_data_type"], mslite.DataType[wanted])
    model = converted(sources / "tfl_fpn_detector_int8.tflite", tmp_path, **types)
    assert {tensor.dtype.name for tensor in model.inputs + model.outputs} == {dtype}


def test_a_config_file_quantises(sources, tmp_path):
    lines = "[common_quant_param]", "quant_type=WEIGHT_QUANT", "min_quant_weight_channel=1"
    (tmp_path / "w8.cfg").write_text("\n".join(lines))
    model = converted(sources / "espcn.onnx", tmp_path, str(tmp_path / "w8.cfg"))
    assert any(tensor.dtype == np.int8 for tensor in model.tensors)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"save_type": mslite.ModelType.MINDIR}, "only .ms"),
        ({"enable_encryption": True}, "encrypt"),
        ({"optimize": "ascend_oriented"}, "Ascend"),
    ],
)
def test_what_cannot_be_honoured_is_refused(sources, tmp_path, settings, message):
    with pytest.raises(RuntimeError, match=message):
        converted(sources / "espcn.onnx", tmp_path, **settings)
    assert not list(tmp_path.iterdir())
