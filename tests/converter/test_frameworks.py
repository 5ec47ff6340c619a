"""Verifying against MindSpore, TensorFlow and OpenCV, each if it is installed."""

import importlib.util
import sys

import pytest

import opulate
from support.recorded import cases, contents, model_bytes, recorded

pytestmark = pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")
CASES = {case["name"]: case for case in cases("frameworks")}
FRAMEWORKS = pytest.mark.parametrize(
    ("name", "module"),
    [("mindir_lstm_with_state", "mindspore"), ("tf_flow", "tensorflow"), ("caffe_layers", "cv2")],
)


def converted(name):
    """The model, and a function that verifies it."""
    source, inputs = model_bytes(CASES[name]), recorded(CASES[name], "in")
    weights = contents("frameworks").get(f"{name}.caffemodel")
    model = opulate.convert(source, weight_file=weights, allow_device_faults=True)
    return model, lambda: opulate.verify(source, model, inputs, weight_file=weights)


@FRAMEWORKS
def test_verifying_says_that_the_framework_is_missing(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    report = converted(name)[1]()
    assert not report.ok and "is not installed: pip install" in report.why_not


@pytest.mark.slow
@FRAMEWORKS
def test_verifying_runs_the_framework(name, module):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    model, verify = converted(name)
    assert verify().ok
    constants = [tensor for tensor in model.tensors if tensor.is_constant]
    weight = max(constants, key=lambda tensor: tensor.size * (tensor.dtype.kind == "f"))
    weight.data = weight.data + 1
    assert verify().has_failed


@pytest.mark.parametrize(
    ("name", "title"),
    [("mindir_math", "MindIR"), ("tf_math", "TensorFlow"), ("caffe_layers", "Caffe")],
)
def test_loading_a_source_says_to_convert_it(name, title):
    with pytest.raises(opulate.FormatError, match=f"a {title} model.*opulate convert"):
        opulate.load(model_bytes(CASES[name]))
