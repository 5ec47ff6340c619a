"""Files from before MSL2 load, run and save as today's."""

from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.cli import main
from opulate.schema import write
from opulate.schema.dtypes import type_id_of
from opulate.schema.idl import v0_schema
from support.device import needs_device, run_on_device
from support.flatc import to_json

random = np.random.default_rng(0)
X = random.normal(size=(1, 4, 6, 2)).astype(np.float32)
M = X.reshape(8, 6)
W = random.normal(size=(2, 2, 3, 2)).astype(np.float32)
INTS = np.int32([[2], [0]])


def old_file(op, attrs, x, *constants, outputs=1, version="MindSpore Lite 1.1.0", **changes):
    def record(array, **more):
        dims, blank = list(array.shape), [{"scale": 0.0}]
        fields = {"dataType": type_id_of(array.dtype), "dims": dims, "quantParams": blank}
        return fields | {"format": "NHWC"} | more

    tensors = [record(x)] + [record(c, data=np.frombuffer(c.tobytes(), "u1")) for c in constants]
    count = len(tensors)
    results = list(range(count, count + outputs))
    tensors += [{"nodeType": 2, "dataType": 43, "format": "NHWC"} for _ in results]
    for index, more in changes.get("tensors", {}).items():
        tensors[index] |= more
    node = {
        "name": "old",
        "primitive": {"value_type": op, "value": attrs},
        "inputIndex": changes.get("order", list(range(count))),
        "outputIndex": results,
        "quantType": changes.get("quant_type", "QUANT_NONE"),
    }
    ends = {"inputIndex": [0], "outputIndex": results}
    return write(v0_schema(), {"version": version, "nodes": [node], "allTensors": tensors} | ends)


def run(data, x):
    return list(opulate.Session(opulate.load(data), "numpy").run([x]).values())


WINDOW = {"kernelH": 2, "kernelW": 3, "strideH": 2, "strideW": 1, "dilateH": 1, "dilateW": 1}
PADDED = np.pad(X, [(0, 0), (1, 0), (0, 2), (0, 0)])
PADS = {"padUp": 1, "padRight": 2}
WHOLE_WINDOW = {"poolingMode": "MEAN_POOLING", "avgMode": 1} | {
    "windowH": 2,
    "windowW": 3,
    "strideH": 2,
    "strideW": 1,
}


def windows(x, stride=2):
    """[n, row, column, channel, y, x]"""
    return np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, ::stride]


def spread(weight):
    """The transposed convolution of X by [in, y, x, out]."""
    y = np.zeros((1, 8, 8, weight.shape[3]))
    for row, column in np.ndindex(4, 6):
        patch = np.tensordot(X[0, row, column], weight, 1)
        y[0, 2 * row : 2 * row + 2, column : column + 3] += patch
    return y


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def scattered():
    y = np.zeros((3, 6))
    y[[2, 0]] = M[:2]
    return y


DEPTHWISE = W.reshape(4, 2, 3, 1)
ONES, ZEROS = np.ones(6, np.float32), np.zeros(6, np.float32)
CASES = [
    (
        ("Conv2D", WINDOW | PADS | {"padMode": "CAFFE", "activationType": "RELU"}, X, W),
        np.einsum("nrciyx,oyxi->nrco", windows(PADDED), W).clip(0),
    ),
    (
        ("DepthwiseConv2D", WINDOW | {"channelMultiplier": 2}, X, DEPTHWISE),
        np.einsum("nrcoyx,oyx->nrco", windows(X.repeat(2, 3)), DEPTHWISE[..., 0]),
    ),
    (("DeConv2D", WINDOW | PADS, X, W), spread(W)[:, 1:, :-2]),
    (("DeConv2D", WINDOW | PADS | {"padMode": "VALID"}, X, W), spread(W)),
    (("DeDepthwiseConv2D", WINDOW, X, W[..., :1]), spread(W[..., :1] * np.eye(2)[:, None, None])),
    (
        ("Pooling", {"windowH": 2, "windowW": 3, "strideH": 2, "strideW": 1}, X),
        windows(X).max((4, 5)),
    ),
    (("Pooling", WHOLE_WINDOW | PADS, X), windows(PADDED).mean((4, 5))),
    (
        ("Pooling", WHOLE_WINDOW | PADS | {"roundMode": "CEIL"}, X),
        windows(np.pad(X, [(0, 0), (1, 1), (0, 2), (0, 0)])).mean((4, 5)),
    ),
    (
        ("Pooling", WHOLE_WINDOW | {"strideH": 1, "padMode": "SAME_UPPER"}, X),
        windows(np.pad(X, [(0, 0), (0, 1), (1, 1), (0, 0)]), 1).mean((4, 5)),
    ),
    (("Pooling", {"poolingMode": "MEAN_POOLING", "global": True}, X), X.mean((1, 2))[None, None]),
    (
        ("SpaceToBatchND", {"blockShape": [1, 2], "paddings": [1, 0, 0, 2]}, X),
        np.concatenate([PADDED[:, :, 0::2], PADDED[:, :, 1::2]]),
    ),
    (("BatchToSpaceND", {"blockShape": [1, 1], "crops": [1, 0, 0, 2]}, X), X[:, 1:, :-2]),
    (("Resize", {"method": "NEAREST", "newHeight": 8, "newWidth": 6}, X), X.repeat(2, 1)),
    (("Resize", {"method": "NEAREST"}, X, np.int32([1, 1, 2, 1])), X.repeat(2, 2)),
    (("Resize", {"newHeight": 2, "newWidth": 2, "alignCorners": True}, X), X[:, ::3, ::5]),
    (("Upsample", {"mode": "nearest"}, X, np.float32([1, 2, 1, 1])), X.repeat(2, 1)),
    (("Nhwc2Nchw", {}, X), X.transpose(0, 3, 1, 2)),
    (("Nchw2Nhwc", {}, X), X.transpose(0, 2, 3, 1)),
    (("Permute", {"order": [1, 0]}, M), M.T),
    (("Transpose", {"perm": [1, 0]}, M), M.T),
    (("Reshape", {"shape": [-1, 4]}, M), M.reshape(-1, 4)),
    (("Reshape", {"shape": [-1, 4]}, M, np.int32([2, 24])), M.reshape(2, 24)),
    (("Fill", {"dims": [2, 3]}, np.float32([7])), np.full((2, 3), 7)),
    (("Cast", {"dstT": 34}, M * 9), (M * 9).astype(int)),
    (("ExpandDims", {"dim": 1}, M), M[:, None]),
    (("Gather", {"axis": 1}, M, INTS[:, 0]), M[:, [2, 0]]),
    (("Power", {"power": 2, "scale": 3, "shift": 1}, M), (3 * M + 1) ** 2),
    (("Exp", {}, M), np.exp(M)),
    (("PReLU", {"slope": [0.5, 2]}, X), np.where(X > 0, X, X * [0.5, 2])),
    (("Tile", {"multiples": [2], "dims": [1]}, M), np.tile(M, (1, 2))),
    (("Mean", {"axis": [0], "keepDims": True}, M), M.mean(0)[None]),
    (("Reduce", {"axes": [1], "mode": "ReduceSum"}, M), M.sum(1)),
    (("StridedSlice", {"begin": [1, 0], "end": [7, 4], "stride": [2, 1]}, M), M[1:7:2, :4]),
    (("Slice", {"axes": [1], "begin": [2], "size": [3]}, M), M[:, 2:5]),
    (("Pad", {"paddings": [0, 0, 1, 0, 0, 2, 0, 0]}, X), PADDED),
    (("Pad", {"paddings": [0, 0, 0, 0, 1, 0, 0, 2]}, M), np.pad(M, [(1, 0), (0, 2)])),
    (("Activation", {"type": "LEAKY_RELU"}, M), np.maximum(M, 0.2 * M)),
    (("Activation", {"type": "HSIGMOID"}, M), (M + 3).clip(0, 6) / 6),
    (("LeakyReLU", {"negativeSlope": 0.5}, M), np.maximum(M, M / 2)),
    (("Elu", {}, M), np.where(M > 0, M, np.expm1(M))),
    (("SoftMax", {}, M), np.exp(M) / np.exp(M).sum(1)[:, None]),
    (("LayerNorm", {"normalizedShape": [6]}, M, ONES, ZEROS), normalized(M, 1)),
    (("Sub", {"activationType": "RELU"}, M, ONES), (M - 1).clip(0)),
    (("Scale", {"axis": 1}, M, ONES * 2), M * 2),
    (("MatMul", {"transposeB": True}, M, M), M @ M.T),
    (("FullConnection", {"hasBias": True}, M, M[:6], ONES), M @ M[:6].T + 1),
    (("ArgMax", {"axis": 1}, M), M.argmax(1)),
    (("L2Norm", {"axis": [1]}, M), M / np.linalg.norm(M, axis=1)[:, None]),
    (("Reverse", {"axis": [1]}, M), M[:, ::-1]),
    (("Flatten", {}, X), X.reshape(1, -1)),
    (("Identity", {}, M), M),
    (("DepthToSpace", {"blockSize": 2}, M.reshape(12, 1, 1, 4)), M.reshape(12, 2, 2, 1)),
    (("ConstantOfShape", {"dataType": 34, "value": [3]}, np.int32([2])), [3, 3]),
    (("ConstantOfShape", {"dataType": 0x3FC00000}, np.int32([2])), [1.5, 1.5]),
]
each_case = pytest.mark.parametrize(("node", "expected"), CASES, ids=[c[0][0] for c in CASES])


@each_case
def test_a_primitive_runs_and_is_saved_as_todays(node, expected):
    saved = opulate.load(old_file(*node)).to_bytes()
    assert saved[4:8] == b"MSL2"
    for data in old_file(*node), saved:
        (found,) = run(data, node[2])
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@needs_device
@each_case
def test_the_official_runtime_runs_the_converted_file(node, expected, tmp_path):
    if node[0] == "ConstantOfShape":
        pytest.skip("it cannot size an output by the values of an input")
    (tmp_path / "old.ms").write_bytes(old_file(*node))
    assert main(["convert", str(tmp_path / "old.ms"), "-o", str(tmp_path / "new.ms")]) == 0
    (found,) = run_on_device(opulate.load(tmp_path / "new.ms"), [node[2]])
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_several_outputs_and_reordered_inputs():
    values, indices = run(old_file("TopK", {"k": 2}, M, outputs=2), M)
    assert np.array_equal(indices, np.argsort(-M)[:, :2]) and np.array_equal(values[:, 0], M.max(1))
    sizes = {"numberSplit": 2, "sizeSplits": [1, 5], "splitDim": 1}
    assert np.array_equal(run(old_file("Split", sizes, M, outputs=2), M)[1], M[:, 1:])
    data = old_file("ScatterND", {}, M[:2], np.int32([3, 6]), INTS, order=[1, 2, 0])
    assert np.array_equal(run(data, M[:2])[0], scattered())


def test_an_absent_softmax_axis_is_0_in_the_first_release():
    data = old_file("SoftMax", {}, M, version="MindSpore Lite 1.0.1")
    unmarked = data.replace(b"MSL1", bytes(4))
    np.testing.assert_allclose(run(unmarked, M)[0].sum(0), 1, rtol=1e-6)


def test_quantised_weights_and_inputs():
    def scaled(zero_point):
        return {"quantParams": [{"scale": 0.5, "zeroPoint": zero_point, "inited": True}]}

    q = np.arange(12, dtype=np.int8).reshape(2, 6)
    data = old_file("FullConnection", {}, M, q, quant_type="WeightQuant", tensors={1: scaled(1)})
    np.testing.assert_allclose(run(data, M)[0], M @ ((q.T - 1) / 2), atol=1e-5)

    pixels, sides = np.uint8([0, 128, 255]), {0: scaled(0), 1: scaled(0) | {"dataType": 32}}
    data = old_file("QuantDTypeCast", {"srcT": 37, "dstT": 32}, pixels, tensors=sides)
    assert run(data, pixels)[0].tolist() == [-128, 0, 127]
    assert opulate.load(data).inputs[0].quant[0].zero_point == 128


def test_each_attribute_of_a_renamed_primitive_is_carried_over():
    from opulate.graph.io import v0_populators

    dropped = set()
    for op, new in v0_populators._RENAMED.items():
        for name in v0_schema().tables[op].fields.keys() - {"format"}:
            alone = type("Alone", (), {"attrs": {name: 1}})
            if 1 not in v0_populators._carried(alone, new).values():
                dropped.add(f"{op}.{name}")
    # These decide no result, or are refused where they would.
    assert " ".join(sorted(dropped)) == (
        "AddN.N ArgMax.axisType ArgMin.axisType BiasAdd.axis Concat.n Dropout.ratio "
        "FusedBatchNorm.spatial GatherNd.batchDims MatMul.broadcast SparseToDense.validateIndices "
        "Stack.isScale Stack.n Unique.outType Unstack.num Where.condition"
    )


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (("Merge", {}, M), r"\(Merge\): it has no populator for schema version 0"),
        (("BNGrad", {}, M), r"\(BNGrad\): it has no populator"),
        (("Custom", {}, M), r"\(Custom\): it has no populator"),
        (("Gather", {"batchDims": 1}, M, INTS), "batchDims"),
        (("GatherNd", {"batchDims": 1}, M, INTS), "batchDims"),
        (("ArgMax", {"axisType": 2}, M), "axisType"),
        (("Pooling", WHOLE_WINDOW | {"padMode": "SAME_UPPER"}, X), "avgMode"),
        (("Reshape", {}, M), "neither input 1 nor the attribute"),
        (("Conv2D", WINDOW | {"strideH": 0}, X, W), "stride"),
    ],
)
def test_the_rest_is_refused_by_name(node, words):
    with pytest.raises(opulate.OpulateError, match=f"node 'old'.*{words}"):
        opulate.load(old_file(*node))
    (finding,) = opulate.check(old_file(*node)).findings
    assert finding.node == "old"


def test_a_later_file_that_lost_its_identifier_is_not_misread():
    data = opulate.load(old_file("Neg", {}, M, version="MindSpore Lite 1.1.0"))
    data.version = "MindSpore Lite 2.0.0"
    with pytest.raises(opulate.FormatError, match="damaged"):
        opulate.load(data.to_bytes().replace(b"MSL2", bytes(4)))


def test_a_damaged_file_gives_only_our_errors():
    data = old_file(*CASES[0][0])
    for position in random.choice(len(data), 300):
        damaged = bytearray(data)
        damaged[position] = random.choice([0, 1, 60, 255])
        opulate.check(bytes(damaged))
    with pytest.raises(opulate.FormatError, match=r"from before MSL2.*cut short"):
        opulate.load(data[:-40])


def test_a_plugin_adds_or_replaces_a_populator_of_that_version():
    with opulate.scoped_registrations():

        @opulate.reg_populate("Tan", version=0)
        class Tan(opulate.OpParameter):
            pass

        opulate.reg_lowering(Tan)(lambda p, graph, x: graph.add("Sin", x) / graph.add("Cos", x))
        model = opulate.load(old_file("Tan", {}, M))
        np.testing.assert_allclose(run(old_file("Tan", {}, M), M)[0], np.tan(M), rtol=1e-5)
        with pytest.raises(opulate.UnsupportedError, match="today's schema has no Tan"):
            model.to_bytes()
        np.testing.assert_allclose(run(opulate.fix(model).to_bytes(), M)[0], np.tan(M), rtol=1e-5)

        @opulate.reg_populate("SoftMax", version=0, override=True)
        def logarithmic(primitive):
            return opulate.ops.LogSoftmaxParameter(axis=1)

        assert opulate.load(old_file("SoftMax", {}, M)).nodes[0].op == "LogSoftmax"


def test_flatc_reads_the_schema_alike(tmp_path):
    fbs = Path(opulate.schema.__file__).with_name("v0_model.fbs")
    (node,) = to_json(old_file("Tile", {"multiples": [2], "dims": [1]}, M), tmp_path, fbs)["nodes"]
    assert node["primitive"] == {"value_type": "Tile", "value": {"multiples": [2], "dims": [1]}}
