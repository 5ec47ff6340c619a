"""A net's text, its weight file, and the layers that OpenCV lacks. tests/recorded has the rest."""

import numpy as np
import pytest

import opulate
from opulate.cli import main
from opulate.compat import mindspore_lite
from opulate.converter.importers.caffe.text import parse
from support.sources import caffe_weights, run

X = np.float32([[[[1, -2, 3]], [[4, 3, 3]]]])
INPUT = 'input: "x" input_dim: 1 input_dim: 2 input_dim: 1 input_dim: 3\n'
DENSE = f"""# Größe
{INPUT}layer {{
  name: "fc" type: "InnerProduct" bottom: "x" top: "y"
  inner_product_param {{ num_output: 2 weight_filler {{ type: "xavier" }} }}
}}
layer {{ name: "relu" type: "ReLU" bottom: "y" top: "y" }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "y" top: "l" include {{ phase: TRAIN }} }}
"""
BLOBS = [[[1] * 6, [-1] * 6], [0.5, 1]]
RESULT = [[12.5, 0]]


def layer(kind, parameters="", bottoms="x"):
    listed = "".join(f'bottom: "{name}" ' for name in bottoms.split())
    return f'{INPUT}layer {{ name: "l" type: "{kind}" {listed} top: "y" {parameters} }}'.encode()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "net.prototxt").write_text(DENSE, "utf-8")
    (tmp_path / "trained.caffemodel").write_bytes(caffe_weights(fc=BLOBS))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_text_format_in_all_its_spellings():
    text = "a: 1, a: -2.5e1f; b < c: 'x#y' > # z\n b: { d: [1, .5] e: MAX } f: [{g: true}, {}]"
    blocks = [{"c": ["x#y"]}, {"d": [1, 0.5], "e": ["MAX"]}]
    assert parse(text) == {"a": [1, -25], "b": blocks, "f": [{"g": [True]}, {}]}


@pytest.mark.parametrize(
    ("text", "reason"), [("a {\n b: 1 }}", "line 2"), ("a { b: 1", "cut short"), ("a: = 1", "'='")]
)
def test_damaged_text_is_refused(text, reason):
    with pytest.raises(opulate.FormatError, match=reason):
        parse(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_net_as_editors_save_it(encoding):
    text = DENSE.replace("\n", "\r\n").encode(encoding)
    model = opulate.convert(text, weight_file=caffe_weights(fc=BLOBS))
    assert [tensor.name for tensor in model.outputs] == ["y"]
    assert run(model, X)[0].tolist() == RESULT


def test_v1_layers():
    text = DENSE.replace("layer ", "layers ").replace('"InnerProduct"', "INNER_PRODUCT")
    model = opulate.convert(text.encode(), weight_file=caffe_weights("old_layers", fc=BLOBS))
    assert run(model, X)[0].tolist() == RESULT


def test_the_weights_share_the_nets_stem_unless_they_are_named(folder):
    with pytest.raises(opulate.FileError, match=r"no net\.caffemodel beside it.*--weightFile"):
        opulate.convert("net.prototxt")
    with pytest.raises(opulate.FormatError, match=r"convert its \.prototxt"):
        opulate.convert("trained.caffemodel")
    (folder / "trained.caffemodel").rename("net.caffemodel")
    assert run(opulate.convert("net.prototxt"), X)[0].tolist() == RESULT


def test_converter_lites_flags(folder, capsys, monkeypatch):
    monkeypatch.setattr("opulate.converter.sources.caffe.Caffe.runtime_module", "absent")
    flags = "--modelFile=net.prototxt --weightFile=trained.caffemodel --outputFile=out"
    assert main(["convert", "--fmk=CAFFE", "--inputDataFormat=NCHW", *flags.split()]) == 0
    assert "could not verify: OpenCV is not installed" in capsys.readouterr().err
    assert run(opulate.load("out.ms"), X)[0].tolist() == RESULT


def test_the_compatible_converter_makes_inputs_nhwc(folder):
    converter = mindspore_lite.Converter()
    converter.convert(mindspore_lite.FmkType.CAFFE, "net.prototxt", "out", "trained.caffemodel")
    assert run(opulate.load("out.ms"), X.transpose(0, 2, 3, 1))[0].tolist() == RESULT


@pytest.mark.parametrize(
    ("net", "expected"),
    [
        (layer("ArgMax", "argmax_param { axis: 1 }"), [[[[1, 1, 1]]]]),
        (
            layer("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
            [[[[3], [5]], [[4], [3]]]],
        ),
        (layer("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 2 }"), [[12, 20]]),
        (layer("Tile", "tile_param { axis: 2 tiles: 2 }"), np.tile(X, (2, 1))),
        (layer("Threshold", "threshold_param { threshold: 3 }"), X > 3),
        (layer("Log", "log_param { base: 2 shift: 3 }"), np.log2(X + 3)),
        (layer("Clip", "clip_param { min: 0 max: 2 }"), X.clip(0, 2)),
        (layer("Bias", "bias_param { axis: 0 }", "x x"), X * 2),
        (layer("Axpy", "", "x x x"), X * X + X),
        (layer("Permute", "permute_param { order: 3 }"), X.transpose(3, 0, 1, 2)),
        (layer("Upsample", "upsample_param { scale: 2 }"), X.repeat(2, 2).repeat(2, 3)),
    ],
)
def test_layers_by_their_definitions(net, expected):
    (y,) = run(opulate.convert(net), X)
    np.testing.assert_allclose(y, np.float32(expected), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (layer("ReLU", "relu_param { cap: 6 }"), "the parameter 'cap' is not supported"),
        (layer("Pooling", "pooling_param { kernel_size: 1 stride: 3 }"), "can be empty"),
        (layer("InnerProduct", "inner_product_param { num_output: 2 }"), "no layer of its name"),
        (layer("ReLU", "quantization_param { bits: 4 }"), "'quantization_param' is not supported"),
        (layer("ReLU6", "relu_param { negative_slope: 1 }"), "'negative_slope' is not supported"),
        (layer("MVN", 'mvn_param { across_channels: "false" }'), "found 'false'"),
        (layer("Pooling", "pooling_param { kernel_size: 1 round_mode: UP }"), "found 'UP'"),
        (layer("Dropout", "phase: TRAIN"), "as in training"),
        (layer("SoftmaxWithLoss"), "deploy version"),
        (layer("Proposal"), "no importer for Proposal"),
        (layer("ReLU", bottoms="gone"), "'gone', which nothing gives"),
        (b"layer { include: 3 }", "wrong kind of value"),
    ],
)
def test_a_refusal_names_its_cause(net, reason):
    with pytest.raises(opulate.OpulateError, match=reason):
        opulate.convert(net, weight_file=caffe_weights(other=[[1]]))


def test_a_named_output_ends_the_net_before_a_layer_that_does_not_convert():
    net = layer("AbsVal") + b'layer { name: "d" type: "Proposal" bottom: "y" top: "d" }'
    assert np.array_equal(run(opulate.convert(net, output_names=["y"]), X)[0], abs(X))


FC = "inner_product_param { num_output: 2 bias_term: f }"


def test_f_is_false():
    model = opulate.convert(layer("InnerProduct", FC), weight_file=caffe_weights(l=BLOBS[:1]))
    assert run(model, X)[0].tolist() == [[12, -12]]


@pytest.mark.parametrize(
    ("net", "blobs", "reason"),
    [
        (layer("InnerProduct", FC), BLOBS, "has 2 blobs for it, but it takes 1"),
        (layer("Scale"), [[1, 2], [3, 4]], "has 2 blobs for it, but it takes 1"),
        (layer("ReLU"), [[1, 2]], "has 1 blobs for it, but it takes 0"),
        (layer("InnerProduct", FC), [np.ones((6, 2))], r"\[6, 2\] does not fit \[2, 6\]"),
        (layer("PReLU"), [[1]], r"1 numbers does not fit \[2\]"),
        (layer("PReLU", "prelu_param { channel_shared: true }"), [[1, 2]], r"not fit \[1\]"),
        (layer("BatchNorm"), [[0], [1], [1]], r"1 numbers does not fit \[2\]"),
    ],
)
def test_a_surplus_or_misshapen_blob_is_refused(net, blobs, reason):
    with pytest.raises(opulate.ConversionError, match=reason):
        opulate.convert(net, weight_file=caffe_weights(l=blobs))


@pytest.mark.parametrize(
    ("rule", "is_included"),
    [
        ('include { stage: "a" stage: "b" }', True),
        ('include { stage: "a" stage: "c" }', False),
        ('include { not_stage: "a" }', False),
        ('exclude { stage: "b" }', False),
        ('exclude { not_stage: "b" }', True),
    ],
)
def test_the_nets_stages_choose_its_layers(rule, is_included):
    more = f'layer {{ type: "ReLU" bottom: "y" top: "y" {rule} }} state {{ stage: ["a", "b"] }}'
    (y,) = run(opulate.convert(layer("Dropout") + more.encode()), X)
    assert np.array_equal(y, X.clip(0) if is_included else X)


def test_layers_of_one_name_take_their_weights_in_turn():
    again = 'layer { name: "l" type: "%s" bottom: "y" top: "y" }'
    net = layer("Scale") + (again % "ReLU" + again % "Bias").encode()
    weights = caffe_weights(l=[[2, 3]], repeats=[("l", [[10, 20]])])
    (y,) = run(opulate.convert(net, weight_file=weights), X)
    assert y.tolist() == [[[[12, 10, 16]], [[32, 29, 29]]]]
    with pytest.raises(opulate.ConversionError, match="1 layers named 'l', but the net has 2"):
        opulate.convert(net, weight_file=caffe_weights(l=[[2, 3]]))


@pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")
def test_a_custom_node_keeps_its_blobs_and_nested_parameters():
    net = layer("Fancy", "fancy_param { size: 2 nms { top: 3 } }")
    (node,) = opulate.convert(net, weight_file=caffe_weights(l=[[5, 6]]), allow_custom=True).nodes
    assert dict(node.primitive.attrs) == {"size": b"2", "nms": b'{"top": [3]}'}
    assert node.inputs[1].data.tolist() == [5, 6]
