import doctest

import numpy as np
import pytest

import opulate
from opulate.graph import builder as builder_module


def run(model, *inputs):
    return opulate.Session(opulate.load(model.to_bytes()), "numpy").run(list(inputs))


def test_the_docstring_holds():
    assert doctest.testmod(builder_module) == (0, 4)


def test_a_convolution_needs_only_its_weight():
    random = np.random.default_rng(0)
    x, weight = random.random((1, 5, 6, 2)), random.random((4, 3, 2, 2))
    builder = opulate.Builder()
    y = builder.add("Conv2DFusion", builder.input("x", x.shape), weight, stride=2)
    assert (y.shape, y.dtype) == ((1, 2, 3, 4), np.float32)
    model = builder.finish(y=y)
    attrs = model.nodes[0].primitive.attrs
    assert [attrs[k] for k in ("kernel_size", "in_channel", "out_channel")] == [(3, 2), 2, 4]
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 2), (1, 2))[:, ::2, ::2]
    expected = np.einsum("nhwcij,oijc->nhwo", windows, weight)
    np.testing.assert_allclose(run(model, x)["y"], expected, rtol=1e-5)


def test_pools_softmax_and_dense_layers_have_defaults():
    builder = opulate.Builder()
    x = builder.add("MaxPoolFusion", builder.input("x", (1, 2, 4, 1)), kernel_size=2)
    x = builder.add("FullConnection", x, np.eye(2), [2.0, 0.0])
    model = builder.finish(y=builder.add("Softmax", x))
    np.testing.assert_allclose(run(model, np.arange(8).reshape(1, 2, 4, 1))["y"], [[0.5, 0.5]])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64, np.float64])
def test_a_python_number_takes_the_type_of_the_other_operand(dtype):
    builder = opulate.Builder()
    model = builder.finish(y=builder.add("MulFusion", builder.input("x", (2,), dtype), 3))
    assert model.nodes[0].inputs[1].dtype == dtype
    assert run(model, np.array([1, 2], dtype))["y"].tolist() == [3, 6]


def test_types_are_known_after_a_dynamic_input():
    builder = opulate.Builder()
    shape = builder.add("Shape", builder.input("x", (None, 3)))
    model = builder.finish(y=builder.add("MulFusion", shape, 2))
    assert (model.inputs[0].shape, model.outputs[0].dtype) == ((-1, 3), np.int32)
    assert run(model, np.zeros((5, 3)))["y"].tolist() == [10, 6]


def test_shapes_and_axes_stay_integers():
    builder = opulate.Builder()
    y = builder.add("Reshape", builder.input("x", (2, 3)), [3, -1])
    assert y.shape == (3, 2)
    assert builder.finish(y).nodes[0].inputs[1].dtype == np.int32


def test_several_outputs():
    builder = opulate.Builder()
    x = builder.input("x", (4,))
    left, right = builder.add_multi("Split", x, outputs=2, output_num=2, size_splits=[1, 3])
    results = run(builder.finish(right=right, left=left), np.arange(4))
    assert [(k, v.tolist()) for k, v in results.items()] == [("right", [1, 2, 3]), ("left", [0])]


def test_a_dynamic_input_is_checked_only_when_it_runs():
    builder = opulate.Builder()
    model = builder.finish(y=builder.add("AddFusion", builder.input("x", (-1,)), [1.0, 2.0]))
    assert run(model, [1, 1])["y"].tolist() == [2, 3]
    with pytest.raises(opulate.ModelError, match="AddFusion"):
        run(model, [1, 1, 1])


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "message"),
    [
        ("Conv2D", [], {}, "did you mean 'Conv2DFusion'"),
        ("Conv2DFusion", [np.ones((1, 1, 1, 2))], {"strides": 2}, "did you mean 'stride'"),
        ("Conv2DFusion", [np.ones((1, 1, 1, 2))], {"stride": 0}, "stride"),
        ("Conv2DFusion", [], {}, r"expected the inputs \(x, weight"),
        ("Conv2DFusion", [np.ones((1, 1, 1, 5))], {}, "channels"),
        ("Activation", [], {"activation_type": "relu7"}, "no member"),
        ("AddFusion", [[[1], [2, 3]]], {}, "not an array"),
    ],
)
def test_a_mistake_is_reported_at_its_line_and_adds_nothing(op, operands, attrs, message):
    builder = opulate.Builder()
    x = builder.input("x", (1, 4, 4, 2))
    with pytest.raises(opulate.ModelError, match=f"node 'bad'.*{message}"):
        builder.add(op, x, *operands, name="bad", **attrs)
    assert not builder.finish(x).nodes
