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
    from opulate.converter.sources.running import run_source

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
    image.get_data_to_numpy()[:] = 0
    (blank,) = model.predict([image])
    image.get_data_to_numpy()[:, 10:] = 255
    (edges,) = model.predict(model.get_inputs())
    assert edges.get_data_to_numpy().any() and not blank.get_data_to_numpy().any()


def test_a_failure_names_its_cause_and_leaves_the_model_as_it_was():
    model = mslite.Model()
    model.build_from_file(EDGES, LITE)
    inputs = model.get_inputs()
    inputs[0].get_data_to_numpy()[:] = 0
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


IMAGE = np.arange(24, dtype=np.float32).reshape(1, 2, 4, 3)


def built(folder, shape=IMAGE.shape, **arguments):
    """A model that sums the channels of an NHWC image."""
    builder = opulate.Builder()
    y = builder.add("Conv2DFusion", builder.input("x", shape), np.ones((1, 1, 1, 3)))
    builder.finish(y=y).save(folder / "sum.ms")
    model = mslite.Model()
    model.build_from_file(str(folder / "sum.ms"), LITE, **arguments)
    return model


@pytest.mark.parametrize("shape", [IMAGE.shape, (-1, -1, -1, 3)])
@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, mslite.Tensor])
def test_predict_takes_arrays(tmp_path, shape, wrap):
    model = built(tmp_path, shape, config_dict={"ascend_context": {"rank_table_file": "a"}})
    (y,) = model.predict((wrap(IMAGE),))
    np.testing.assert_array_equal(y.get_data_to_numpy(), IMAGE.sum(-1, keepdims=True))


def test_predict_fills_the_outputs_that_it_is_given(tmp_path):
    model, array = built(tmp_path), np.zeros((1, 2, 4, 1), np.float32)
    blanks = [mslite.Tensor(shape=y.shape, dtype=y.dtype) for y in model.get_outputs()]
    assert model.predict([IMAGE], blanks) == blanks
    model.predict([IMAGE], outputs=[mslite.Tensor(array)])
    for found in array, blanks[0].get_data_to_numpy():
        np.testing.assert_array_equal(found, IMAGE.sum(-1, keepdims=True))
    with pytest.raises(RuntimeError, match=r"outputs must be .*\[1, 2, 4, 1\]"):
        model.predict([IMAGE], [mslite.Tensor(IMAGE)])


def test_get_outputs_follows_a_resize(tmp_path):
    model = built(tmp_path, (1, -1, -1, 3))
    assert model.get_outputs()[0].shape[1:3] == [-1, -1]
    model.resize(model.get_inputs(), [(1, 5, 6, 3)])
    (y,) = model.get_outputs()
    assert (y.name, y.shape, y.element_num, y.data_size) == ("y", [1, 5, 6, 1], 30, 120)
    assert isinstance(y, mslite.TensorMeta) and y.dtype == mslite.DataType.FLOAT32


def test_open_extents_are_resized_in_the_same_session(tmp_path):
    model = built(tmp_path, (1, -1, -1, 3))
    session = model._built.session
    for size in 4, 5, 9:
        model.resize(model.get_inputs(), [(1, size, 6, 3)])
        (y,) = model.predict([np.ones((1, size, 6, 3), np.float32)])
        assert y.get_data_to_numpy().sum() == size * 18 and model._built.session is session
    with pytest.raises(RuntimeError, match=r"has shape \[1, 9, 6, 3\]"):
        model.predict([np.ones((1, 4, 6, 3), np.float32)])


def test_wrong_arguments_of_the_later_interface(tmp_path):
    model = built(tmp_path)
    for kind, words, call in [
        (TypeError, "shape is", lambda: mslite.Tensor(IMAGE, shape=[24])),
        (TypeError, "dtype is", lambda: mslite.Tensor(IMAGE, dtype=mslite.DataType.INT8)),
        (TypeError, "complex", lambda: mslite.Tensor(np.zeros(2, complex))),
        (TypeError, "Tensor or ndarray", lambda: model.predict([IMAGE.tolist()])),
        (TypeError, "config_dict", lambda: built(tmp_path, config_dict={"a": {"b": 1}})),
        (RuntimeError, "decrypt", lambda: built(tmp_path, dec_key=bytes(16))),
        (RuntimeError, "data type not equal", lambda: model.predict([IMAGE.astype(float)])),
        (RuntimeError, "takes 1 inputs, found 2", lambda: model.predict([IMAGE, IMAGE])),
    ]:
        with pytest.raises(kind, match=words):
            call()


@pytest.mark.parametrize("shape", [IMAGE.shape, (1, -1, -1, 3), (1, 8, 8, 3)])
def test_nchw_data_is_refused_with_the_cause(tmp_path, shape):
    model, planes = built(tmp_path, shape), IMAGE.transpose(0, 3, 1, 2)
    for call in (
        lambda: model.predict([planes]),
        lambda: model.predict([mslite.Tensor(planes)]),
        lambda: model.resize(model.get_inputs(), [planes.shape]),
    ):
        with pytest.raises(RuntimeError, match=r"input_format = Format\.NCHW"):
            call()


@pytest.mark.parametrize("shape", [(1, 2, 4, 3), (1, 5, 3, 3), (1, 3, 5, 3)])
def test_nchw_data_that_fits_by_its_size_is_refused(tmp_path, shape):
    model, image = built(tmp_path, shape), np.arange(np.prod(shape), dtype="f").reshape(shape)
    (x,), planes = model.get_inputs(), image.transpose(0, 3, 1, 2)
    for call in (
        lambda: x.set_data_from_numpy(planes),
        lambda: model.predict([planes]),
        lambda: model.resize([x], [planes.shape]),
    ):
        with pytest.raises(RuntimeError, match=r"input_format = Format\.NCHW"):
            call()
    with pytest.raises(RuntimeError, match=r"mixed up.*transpose it"):
        x.set_data_from_numpy(planes[0])
    for same in image.ravel(), image[0]:
        x.set_data_from_numpy(same)
        found = model.predict([x])[0].get_data_to_numpy()
        np.testing.assert_array_equal(found, image.sum(-1, keepdims=True))


@pytest.mark.parametrize("shape", [(1, 5, 6, 3), (1, 4, 2, 3)])
def test_data_must_be_set_again_after_a_resize(tmp_path, shape):
    model = built(tmp_path)
    (x,) = model.get_inputs()
    with pytest.raises(RuntimeError, match="'x' has no data"):
        model.predict([x])
    x.set_data_from_numpy(IMAGE)
    model.resize([x], [IMAGE.shape])
    assert model.predict([x])[0].get_data_to_numpy().sum() == IMAGE.sum()
    model.resize([x], [shape])
    with pytest.raises(RuntimeError, match=r"'x' has no data.*after each resize"):
        model.predict([x])
