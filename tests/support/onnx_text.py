"""Small ONNX models from their text form, checked against onnxruntime."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import opulate
from opulate.converter.sources.onnx_unsigned import with_unsigned_weights
from support.device import PYTHON, run_on_device

_random = np.random.default_rng(0)


def floats(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return _random.integers(low, high, shape).astype(dtype)


def as_array(value):
    array = np.asarray(value)
    is_python_float = array.dtype == np.float64 and not hasattr(value, "dtype")
    return array.astype(np.float32) if is_python_float else array


def model_of(text, opset=17, *, dynamic=False, functions="", **arrays):
    """Arrays whose names start with x are inputs, and the rest weights. y, y1... are outputs.

    `dynamic` is True, or gives the open axes of each input.
    """
    imports = f'"": {opset}, "com.microsoft": 1, "test": 1'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> g () => () {{ {text} }} {functions}"
    )
    graph = model.graph
    for name, value in arrays.items():
        array = as_array(value)
        if name.startswith("x"):
            axes = range(array.ndim) if dynamic is True else (dynamic or {}).get(name, ())
            shape = [None if axis in axes else n for axis, n in enumerate(array.shape)]
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    outputs = [name for node in graph.node for name in node.output if re.fullmatch(r"y\d*", name)]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model


def convert(model, **options):
    """Converted, saved and loaded again."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", opulate.PortabilityWarning)
        return opulate.load(opulate.convert(model.SerializeToString(), **options).to_bytes())


def run(model, feeds):
    return list(opulate.Session(model, backend="numpy").run(feeds).values())


def run_source(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = with_unsigned_weights(model.SerializeToString())  # or it saturates on some CPUs
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def assert_same(found, expected, rtol=1e-4, atol=1e-5):
    assert [(y.shape, y.dtype.kind) for y in found] == [(y.shape, y.dtype.kind) for y in expected]
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol)


def check(text, opset=17, *, atol=1e-5, on_device=True, **arrays):
    """The converted model agrees with onnxruntime; so does the device's run, unless it warned."""
    source = model_of(text, opset, **arrays)
    feeds = {name: as_array(value) for name, value in arrays.items() if name.startswith("x")}
    expected = run_source(source, feeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", opulate.PortabilityWarning)
        converted = opulate.convert(source.SerializeToString(), allow_device_faults=True)
    model = opulate.load(converted.to_bytes())
    caught = [w for w in caught if w.category is opulate.PortabilityWarning]
    assert_same(run(model, feeds), expected, atol=atol)
    if PYTHON and on_device and not caught:
        given = [x.astype(t.dtype) for x, t in zip(feeds.values(), model.inputs, strict=True)]
        assert_same(run_on_device(model, given), expected, 2e-3, max(atol, 2e-3))
    return model
