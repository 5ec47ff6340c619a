"""One ONNX operator on onnxruntime, as an oracle."""

import numpy as np
import pytest


def run_onnx_node(op, *inputs, outputs=1, **attrs):
    """An input of None is left out."""
    helper = pytest.importorskip("onnx.helper")
    onnxruntime = pytest.importorskip("onnxruntime")
    feeds = {f"in{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    reads = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    writes = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, reads, writes, **attrs)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in writes],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
