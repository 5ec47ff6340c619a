"""`compare`, on networks that the official converter made from the recorded sources."""

import math
from html.parser import HTMLParser

import numpy as np
import pytest

import opulate
from opulate.graph.difference import measure
from support.recorded import cases, contents, model_bytes, recorded

RUNTIMES = {"onnx": "onnxruntime", "tflite": "ai_edge_litert"}
LAYERS = "Conv2DFusion", "FullConnection", "MatMulFusion"


def network(name):
    (case,) = (case for case in cases("nets") if case["name"] == name)
    return opulate.load(model_bytes(case)), recorded(case, "in")


def source(file):
    pytest.importorskip(RUNTIMES[file.partition(".")[2]])
    return contents("sources")[file]


def compare(reference, candidate, inputs, **options):
    return opulate.compare(reference, candidate, inputs, backend="numpy", **options)


def diverging(comparison):
    return [row.node for row in comparison.tensors if row.status == "diverges"]


def layers(model):
    return [node for node in model.nodes if node.op in LAYERS and node.inputs[1].is_constant]


def plant_wrong_weight(node):
    """Flips and enlarges the weight that matters most."""
    weight = node.inputs[1].data.copy()
    weight.flat[np.abs(weight).argmax()] *= -4
    node.inputs[1].data = weight


def chain(*ops, shape=(2, 3)):
    builder = opulate.Builder()
    x = builder.input("x", shape)
    for position, op in enumerate(ops):
        x = builder.add(op, x, name=f"n{position}")
    return builder.finish(x)


def test_the_figures():
    found = measure(np.array([3.0, -4.0]), np.array([3.0, -3.5]))
    assert (found.max_error, found.relative_error) == (0.5, 0.125)
    assert found.cosine == pytest.approx(23 / (5 * math.hypot(3, 3.5)))
    assert found.snr_db == pytest.approx(20)
    assert measure(np.int8([-128]), np.int8([127])).max_error == 255


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], 0),
        ([1, 2], [1, np.nan], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([0, 0], [0, 1e-9], np.inf),
        ([], [], 0),
        ([2, -1e9], [3, -1e9], 0.5),
        ([2, -9998, -3e38], [3, -9997, -3e38], 0.5),
        ([2, -1e9], [2, -5e8], 0.5),
        ([0, -1e9], [1e-9, 0], 1),
        ([-1e9], [-5e8], 0.5),
        ([5000, -1e4], [5100, -1e4], 0.01),
    ],
)
def test_special_values(a, b, error):
    assert measure(np.array(a), np.array(b)).relative_error == error


@pytest.mark.parametrize(
    "file", ["llama_kv_step.onnx", "gru_unrolled.onnx", "siamese_shared.onnx", "tfl_deeplab.tflite"]
)
def test_every_tensor_finds_its_counterpart_in_the_source(file):
    comparison = compare(source(file), *network(file.partition(".")[0]))
    assert {row.status for row in comparison.tensors} == {"ok"}


@pytest.mark.parametrize(
    ("file", "converter"),
    [
        *((file, "official") for file in ("tfl_deeplab.tflite", "llama_kv_step.onnx")),
        *((file, "opulate") for file in ("tfl_deeplab.tflite", "espcn.onnx")),
    ],
)
def test_one_wrong_weight_is_traced_to_its_node(file, converter):
    reference = source(file)
    if converter == "official":
        model, inputs = network(file.partition(".")[0])
    else:
        (case,) = (case for case in cases("sources") if case["file"] == file)
        model, inputs = opulate.convert(reference), recorded(case, "in")
    culprit = layers(model)[1]
    plant_wrong_weight(culprit)
    comparison = compare(reference, model, inputs)
    assert comparison.first_divergence.node == culprit.name
    assert culprit.name in comparison.verdict() and len(diverging(comparison)) > 1
    assert diverging(compare(reference, model, inputs, isolate=True)) == [culprit.name]


def test_a_scrambled_layer_is_found_by_its_place():
    reference = source("espcn.onnx")
    model = opulate.convert(reference)
    culprit = layers(model)[1]
    culprit.inputs[1].data = culprit.inputs[1].data[::-1]
    culprit.name = culprit.outputs[0].name = "renamed"
    x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
    assert compare(reference, model, x).first_divergence.node == "renamed"


def test_inputs_may_come_in_the_layout_of_either_model():
    data = source("espcn.onnx")
    model = opulate.convert(data, nhwc_inputs=True)
    x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
    first, second = (compare(data, model, given) for given in (x, x.transpose(0, 3, 1, 2)))
    assert first.passed and first.tensors == second.tensors
    assert "NCHW to NHWC" in {row.note for row in first.tensors}


def test_int8_is_compared_as_reals():
    model, inputs = network("espcn__int8")
    strict, loose = (compare(source("espcn.onnx"), model, inputs, tolerance=t) for t in (1e-3, 0.2))
    assert not strict.passed and loose.passed and not loose.count("unchecked")
    assert all(row.difference.cosine > 0.99 for row in loose.tensors if row.op in LAYERS)


def test_weight_quantised_against_float():
    (model, inputs), (small, _) = network("tfl_deeplab"), network("tfl_deeplab__w8")
    comparison = compare(model, small, inputs, isolate=True, tolerance=1e-6)
    quantised = {n.name for n in layers(small) if n.inputs[1].dtype == np.int8}
    assert set(diverging(comparison)) == quantised


def test_a_faulty_backend_is_found():
    model = chain("Neg", "Abs", "Square")
    with opulate.scoped_registrations():

        @opulate.reg_kernel(type(model.nodes[0].params), provider="sloppy")
        def unary(params, x):
            return {"Neg": -x, "Abs": x + 1, "Square": x * x}[params.op]

        x = np.arange(6.0).reshape(2, 3)
        assert diverging(opulate.compare(model, model, x, backend="sloppy", isolate=True)) == ["n1"]


def test_tensors_without_a_counterpart_are_unchecked():
    reference, candidate = chain("Abs"), chain("Square", "Sqrt")
    reference.nodes[0].name, reference.outputs[0].name = "n1", "n1"
    comparison = compare(reference, candidate, np.arange(-3.0, 3).reshape(2, 3))
    assert [row.status for row in comparison.tensors] == ["unchecked", "ok"]


def test_a_loop_is_unchecked_but_its_result_is_not():
    comparison = compare(source("tfl_while_rnn.tflite"), *network("tfl_while_rnn"))
    assert "computed in a loop" in {row.note for row in comparison.tensors}
    assert {row.status for row in comparison.tensors if row.is_output} == {"ok"}


@pytest.mark.parametrize("op", ["Transpose", "TileFusion"])
def test_a_transposed_or_misshapen_output_diverges(op):
    builder = opulate.Builder()
    operand = [1, 0] if op == "Transpose" else [2, 1]
    wrong = builder.finish(n0=builder.add(op, builder.input("x", (3, 3)), operand))
    assert not compare(chain("Abs", shape=(3, 3)), wrong, np.arange(9.0).reshape(3, 3)).passed


def test_models_with_different_inputs_are_refused():
    with pytest.raises(opulate.InputError, match=r"different inputs.*\[4\].*\[2, 3\]"):
        compare(chain("Abs", shape=(4,)), chain("Abs"), np.ones((2, 3)))


def test_the_report_takes_names_as_text():
    name = '<script>alert("$x")</script><img src=x>\x1b'
    reference, candidate = chain("Abs"), chain("Neg")
    candidate.name = candidate.nodes[0].name = candidate.outputs[0].name = name
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attrs: tags.append((tag, dict(attrs)))
    parser.handle_data = texts.append
    parser.feed(compare(reference, candidate, np.ones((2, 3))).to_html())
    assert {"svg", "circle", "table"} <= {tag for tag, _ in tags}
    assert not any(tag in ("script", "link") or "src" in attrs for tag, attrs in tags)
    assert name.replace("\x1b", r"\x1b") in texts
