"""A plugin's rule is held to the same contract in every source format."""

import numpy as np
import pytest

import opulate
from support.onnx_text import model_of
from support.sources import caffe_weights, frozen_graph, mindir_model, placeholder, run

X = np.float32([[1, -2, 3]])
CAFFE = b"""input: "x" input_shape { dim: 1 dim: 3 }
    layer { name: "l" type: "Gain" bottom: "x" top: "y" gain_param { factor: 2 } }"""
SOURCES = {
    "onnx": lambda: model_of("y = Gain<factor = 2.0>(x)", x=X).SerializeToString(),
    "mindir": lambda: mindir_model(
        X.shape, ("y", "Gain", "x", {"name": "factor", "type": 1, "f": 2})
    ),
    "tensorflow": lambda: frozen_graph(
        placeholder("x", [1, 3]), ("y", "Gain", "x", {"factor": {"f": 2}, "T": {"type": 1}})
    ),
    "caffe": lambda: CAFFE,
}


def converted(name, rule, **options):
    with opulate.scoped_registrations():
        getattr(opulate, f"reg_{name}_import")("Gain")(rule)
        return opulate.convert(SOURCES[name](), **options)


@pytest.mark.parametrize("name", SOURCES)
def test_a_rule_gets_the_node_its_tensors_and_its_attributes(name):
    def gain(node, x, *, factor):
        assert isinstance(node, opulate.SourceNode) and (node.op, x.shape) == ("Gain", (1, 3))
        return node.add("Abs", x) * factor

    assert run(converted(name, gain), X)[0].tolist() == [[2, 4, 6]]
    with pytest.raises(opulate.ConversionError, match="no importer for Gain; a plugin can add"):
        opulate.convert(SOURCES[name]())


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda node, x: x, "the attribute 'factor' is not supported"),
        (lambda node, x, *, factor, shift: x, "the attribute 'shift' is missing"),
        (lambda node, x, y, **_: x, r"input 1 \(y\) is missing"),
        (lambda node, x, **_: 1 / 0, "plugin .* failed: ZeroDivisionError"),
        (lambda node, x, **_: None, "expected tensors from plugin"),
        (lambda node, x, **_: node.add("Custom:Gain", x), "needs allow_custom=True"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_by_node(name, rule, words):
    with pytest.raises(opulate.ConversionError, match=rf"\(Gain\): .*{words}"):
        converted(name, rule)


def test_a_caffe_layers_blobs_follow_its_bottoms():
    def gain(node, x, slopes, *, factor):
        return x * slopes * factor

    model = converted("caffe", gain, weight_file=caffe_weights(l=[[1, 10, 100]]))
    assert run(model, X)[0].tolist() == [[2, -40, 600]]


def test_a_built_in_rule_gives_way_only_to_an_override():
    graph = frozen_graph(placeholder("x", [1, 3]), ("y", "Relu", "x"))
    with opulate.scoped_registrations():
        with pytest.raises(opulate.PluginError, match="opulate already has"):
            opulate.reg_tensorflow_import("Relu")(lambda node, x: -x)
        opulate.reg_tensorflow_import("Relu", override=True)(lambda node, x: -x)
        assert run(opulate.convert(graph), X)[0].tolist() == (-X).tolist()
