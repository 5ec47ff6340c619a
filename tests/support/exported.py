"""Running a model's ONNX export on onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import opulate


def run_exported(model, inputs):
    """The outputs in order, once ONNX's checker has passed the export."""
    proto = opulate.to_onnx(model)
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [spec.name for spec in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_exports_alike(model, inputs):
    """opulate's kernels define what the export must compute."""
    expected = opulate.Session(model, backend="numpy").run(inputs).values()
    for found, wanted in zip(run_exported(model, inputs), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-5)
        else:
            np.testing.assert_array_equal(found, wanted)
