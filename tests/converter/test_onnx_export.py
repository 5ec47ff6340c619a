"""`to_onnx` on whole models: recorded results, form of the graph, refusals and plugins."""

import cProfile
import pstats

import numpy as np
import pytest

import opulate
from opulate.converter.quantize import quantize_weights, to_float16
from support.recorded import assert_as_recorded, cases, model_bytes, recorded

pytest.importorskip("onnxruntime")

from support.exported import assert_exports_alike, run_exported

RANDOM = np.random.default_rng(0)
LEFT_OUT = {
    *("CustomPredict", "LshProjection", "RaggedRange", "SparseFillEmptyRows", "SparseReshape"),
    *("lstm_zoneout", "transpose_runtime"),
}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def op_types(model):
    return [node.op_type for node in opulate.to_onnx(model).graph.node]


def residual_network(shape=(1, 8, 8, 4), *, nchw=False):
    builder = opulate.Builder()
    x = builder.input("image", shape)
    x = builder.add("Transpose", x, [0, 2, 3, 1]) if nchw else x
    x = builder.add("Conv2DFusion", x, normal(16, 3, 3, 4) / 6, normal(16), pad_mode="SAME")
    y = builder.add("Activation", x, activation_type="HSWISH")
    y = builder.add("PadFusion", y, [[0, 0], [1, 1], [1, 1], [0, 0]])
    y = builder.add("Conv2DFusion", y, normal(16, 3, 3, 16) / 12, activation_type="RELU")
    gate = builder.add("ReduceFusion", y, [1, 2], mode="ReduceMean", keep_dims=True)
    y = builder.add("AddFusion", builder.add("MulFusion", y, gate), x)
    y = builder.add("Concat", builder.add("BiasAdd", y, normal(16)), x, axis=3)
    y = builder.add("MaxPoolFusion", y, kernel_size=2, strides=2)
    y = builder.add("Conv2DFusion", y, normal(8, 1, 1, 32) / 6)
    return builder.finish(features=builder.add("Transpose", y, [0, 3, 1, 2]) if nchw else y)


@pytest.mark.parametrize("case", cases("ops", "nets"), ids=lambda case: case["name"])
def test_recorded_cases_match_the_official_runtime_or_are_refused(case):
    model = opulate.load(model_bytes(case))
    names = {case["name"], *(node.op for node in model.nodes)}
    if names & {*LEFT_OUT, "SwitchLayer", "TensorArray"}:
        with pytest.raises(opulate.ConversionError, match=r"node '.*' \(\w+\): \w+"):
            opulate.to_onnx(model)
    else:
        assert_as_recorded(run_exported(model, recorded(case, "in")), case)


def test_only_the_ends_of_a_network_are_transposed():
    assert op_types(residual_network()).count("Transpose") == 2
    assert "Transpose" not in op_types(residual_network((1, 4, 8, 8), nchw=True))


def test_dynamic_extents_stay_dynamic():
    model = residual_network((-1, -1, -1, 4))
    graph = opulate.to_onnx(model).graph
    for declared, name, channels in (graph.input[0], "image", 4), (graph.output[0], "features", 8):
        dims = declared.type.tensor_type.shape.dim
        assert (declared.name, [d.dim_value for d in dims]) == (name, [0, 0, 0, channels])
    for shape in (1, 8, 8, 4), (3, 5, 11, 4), (2, 1, 1, 4):
        assert_exports_alike(model, [normal(*shape)])


@pytest.mark.parametrize(("shrink", "share"), [(to_float16, 0.7), (quantize_weights, 0.55)])
def test_small_weights_stay_small(shrink, share):
    model = residual_network()
    small = shrink(model)
    assert opulate.to_onnx(small).ByteSize() < share * opulate.to_onnx(model).ByteSize()
    assert_exports_alike(small, [normal(1, 8, 8, 4)])


@pytest.mark.parametrize("side", [512, -1])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("Mean", 0.6107), ("Sum", 0.6107 * 512**2), ("SumSquare", (0.6107 * 512) ** 2)],
)
def test_a_sum_over_a_large_image_stays_accurate(side, mode, expected):
    builder = opulate.Builder()
    x = builder.input("x", (1, side, side, 3))
    model = builder.finish(builder.add("ReduceFusion", x, [1, 2], mode=f"Reduce{mode}"))
    (found,) = run_exported(model, [np.full((1, 512, 512, 3), 0.6107, "f4")])
    np.testing.assert_allclose(found, np.full((1, 3), expected), rtol=2e-5)


def test_every_output_gets_a_name_of_its_own():
    builder = opulate.Builder()
    x = builder.input("x", (2,))
    y, unnamed = builder.add("Neg", x, name="y"), builder.add("Abs", x)
    clash, unnamed.name = builder.add("Square", x, name="x"), ""
    model = builder.finish(y, y, unnamed, clash, opulate.Tensor.constant([1.0], "one"), x)
    names = [output.name for output in opulate.to_onnx(model).graph.output]
    assert names[:3] == opulate.Session(model, backend="numpy").output_names[:3]
    assert len(set(names)) == 6
    assert_exports_alike(model, [normal(2)])


def test_every_refused_node_is_listed_with_its_reason():
    builder = opulate.Builder()
    x, perm = builder.input("x", (2, 3)), builder.input("perm", (2,), np.int32)
    y = builder.add("Transpose", x, perm, name="turn")
    y = builder.add("Custom:Mystery", builder.add("Neg", y, name="fine"), name="last")
    with pytest.raises(opulate.ConversionError) as raised:
        opulate.to_onnx(builder.finish(y))
    heading, first, second = str(raised.value).splitlines()
    assert heading == "2 nodes cannot be exported to ONNX:"
    assert "'turn' (Transpose)" in first and "permutation" in first
    assert "'last' (Custom:Mystery)" in second and "no plugin" in second


def test_it_takes_only_a_model():
    with pytest.raises(opulate.InputError, match="expected a Model"):
        opulate.to_onnx("net.ms")


class TwiceParameter(opulate.OpParameter):
    pass


@pytest.fixture
def twice():
    with opulate.scoped_registrations():
        opulate.reg_populate("Custom:Twice")(TwiceParameter)
        opulate.reg_shape(TwiceParameter)(lambda params, x: x.like())
        opulate.reg_kernel(TwiceParameter)(lambda params, x: x * 2)
        builder = opulate.Builder()
        yield builder.finish(builder.add("Custom:Twice", builder.input("x", (2, 3))))


def test_a_plugin_exports_its_operator_within_its_scope(twice):
    with opulate.scoped_registrations():
        opulate.reg_onnx_export(TwiceParameter)(lambda params, graph, x: x + x)
        assert_exports_alike(twice, [normal(2, 3)])
        with pytest.raises(opulate.PluginError, match="already has"):
            opulate.reg_onnx_export(TwiceParameter)(lambda params, graph, x: x)
    with pytest.raises(opulate.ConversionError, match="registers no ONNX form"):
        opulate.to_onnx(twice)


@pytest.mark.parametrize(
    ("exporter", "message"),
    [
        (lambda params, graph, x: graph.op("Nonsense", x), "ONNX has no Nonsense"),
        (lambda params, graph, x: graph.op("Transpose", x), r"gives float32\[3, 2\]"),
        (lambda params, graph, x: None, "expected 1 value"),
        (lambda params, graph, x: 1 / 0, "from plugin .* ZeroDivisionError"),
    ],
)
def test_a_faulty_exporter_is_a_refusal(twice, exporter, message):
    opulate.reg_onnx_export(TwiceParameter)(exporter)
    with pytest.raises(opulate.ConversionError, match=message):
        opulate.to_onnx(twice)


def test_a_replaced_kernel_is_not_exported_as_the_built_in_one():
    builder = opulate.Builder()
    model = builder.finish(builder.add("Elu", builder.input("x", (2,)), alpha=1))
    with opulate.scoped_registrations():
        opulate.reg_kernel(type(model.nodes[0].params), override=True)(lambda params, x: x)
        with pytest.raises(opulate.ConversionError, match="registers no ONNX form"):
            opulate.to_onnx(model)


@pytest.mark.parametrize("op", ["Concat", "Stack", "AddN"])
def test_the_work_on_a_wide_node_grows_with_its_width(op):
    def calls(width):
        builder = opulate.Builder()
        parts = [builder.input(f"x{at}", (2,)) if at % 2 else normal(2) for at in range(width)]
        model = builder.finish(y=builder.add(op, *parts))
        with cProfile.Profile() as profile:
            opulate.to_onnx(model)
        return pstats.Stats(profile).total_calls

    calls(2)  # for the imports
    assert calls(800) < 4.4 * calls(200)
