"""Forms that fail on the runtime that phones have, and near ones that do not, by a rule's words.

`python -m converter.device.phone_cases PYTHON`, in tests/, runs each as written and as fixed on a
Python whose `mindspore_lite` is that runtime, and records the outcomes in recorded/phone.json.
"""

import json
import sys
from pathlib import Path

import numpy as np

import opulate
from opulate import Model, Node, QuantParam, Tensor
from opulate.converter.emit.lists import tensor_list
from support.device import DeviceError, run_in_turn
from support.faults import after_a_branch
from support.forms import Draw, mismatch
from support.passes import ops

from .loading_cases import LAST_AXIS, conv, finished, opened

RECORDING = Path(__file__).parents[2] / "recorded" / "phone.json"
LOWEST = np.finfo(np.float32).min
COUNTS = np.arange(9, dtype=np.float32)


def depthwise(shape, kernel, **attrs):
    return conv(shape, [shape[3], *kernel, 1], group=shape[3], **attrs)


def deconv(channels, outer, kernel, **attrs):
    def make(d):
        weight, group = d.values([channels, *kernel, outer]), channels if outer == 1 else 1
        return d.add(
            "Conv2dTransposeFusion", d.x([1, 8, 14, channels]), weight, group=group, **attrs
        )

    return make


def int8_product(shape):
    def make(d):
        x = d.q(shape)
        return d.int8("MatMulFusion", x, *d.weights(x, [shape[-1], 5], 1), quant=d.scale(0.2))

    return make


def scaled(d, shape):
    return Tensor.constant(d.rng.integers(-128, 128, shape).astype(np.int8), quant=d.scale())


def dynamic_product(depth):
    def make(d):
        x, rounded, y = d.x([5, depth]), Tensor("rounded", dtype=np.int8), Tensor("y")
        weight = Tensor.constant(scaled(d, [depth, 9]).data, quant=[QuantParam(0.01, inited=True)])
        nodes = [
            Node("DynamicQuant", [x], [rounded], {"dst_type": 32}, quant_type="QUANT_DYNAMIC"),
            Node("MatMulFusion", [rounded, weight], [y], quant_type="QUANT_DYNAMIC"),
        ]
        return Model([x], [y], nodes), d.feeds

    return make


def after_infinity(depth):
    """The first product leaves infinity in the registers."""

    def make(d):
        first = d.add("MatMulFusion", d.feed(np.full([12, 16], np.inf, "f4")), np.ones([16, 16]))
        return [first > 0, d.add("MatMulFusion", d.x([1, depth]), d.values([depth, 1]))]

    return make


def one_element(d):
    x = d.feed(COUNTS[1:2])
    return d.add("Reshape", opened(x, 0), d.add("Concat", d.add("Shape", x), [1], axis=0))


def overwritten(d):
    x = -d.x([5])
    return d.add("ScatterNdUpdate", x, [[1]], np.float32([7])) + x


def row_of_list(d, rows=4):
    x, y, items = Tensor("x", (rows, 3)), Tensor("y", (3,)), tensor_list("items", np.float32)
    shape, attrs = Tensor.constant([3]), {"element_dtype": 43}
    nodes = [
        Node("TensorListFromTensor", [x, shape], [items], attrs | {"shape_type": 34}),
        Node("TensorListGetItem", [items, Tensor.constant(1), shape], [y], attrs),
    ]
    return Model([x], [y], nodes), [d.values([4, 3])]


def in_turn(make, *values):
    """A model that runs once for each of `values`, as its last input."""

    def build(d):
        model = finished(d, make(d))
        return model, *([*d.feeds[:-1], np.asarray(x, d.feeds[-1].dtype)] for x in values)

    return build


def sliced_by_input(d):
    return d.add("StridedSlice", -d.feed(COUNTS), [0], d.feed([3]), [0], [1]) + 1


def sliced_after_a_branch(d):
    model, feeds = after_a_branch(finished(d, sliced_by_input(d)), d.feeds)
    return model, feeds, [feeds[0], np.int32([6]), *feeds[2:]]


def detections(d):
    boxes = d.feed(np.float32([[[i, 0, i + 0.5, 1] for i in range(9)]]))
    rows = d.add("NonMaxSuppression", boxes, d.feed([[COUNTS]]), [99], *np.float32([0.5, 0]))
    return d.add("Concat", rows + 1, [[0, 0, 0]], axis=0)


def places(d):
    rows = d.add("Where", d.feed(COUNTS.reshape(3, 3)) > 0)
    return d.add("Concat", rows, [[0, 0]], axis=0)


def masked(d):
    keeps = d.add("Cast", d.feed(np.tri(9, k=-1, dtype=np.int32)), [43])
    return d.add("Softmax", d.x([2, 9, 9]) + (1 - keeps) * LOWEST, axis=[2])


def layer_norm(gain):
    def make(d):
        x = d.feed(d.values([4, 256]) * gain)
        return d.add("LayerNormFusion", x, d.values([256]), d.values([256]), **LAST_AXIS)

    return make


def instance_norm(channels, gain=1):
    def make(d):
        x = d.feed(d.values([1, 5, 6, channels]) * gain)
        return d.add("InstanceNorm", x, d.values([channels]), d.values([channels]), epsilon=1e-5)

    return make


def rms_norm(axis):
    def make(d):
        x = d.feed(d.values([16, 24]) * 300)
        mean = d.add("ReduceFusion", d.add("Square", x), [axis], mode="ReduceMean", keep_dims=True)
        return x / d.add("Sqrt", mean + 1e-6)

    return make


def gru(d):
    weights = (d.values(shape) / 9 for shape in ([2, 48, 4], [2, 48, 16], [2, 96]))
    operands = d.x([3, 1, 4]), *weights, d.x([2, 1, 16])
    return d.builder.add_multi("GRU", *operands, outputs=2, bidirectional=True)


def packed_lstm(d):
    operands = d.x([3, 3, 2]), d.x([1, 3, 7]), d.x([1, 3, 7]), d.values([280, 1, 1]) / 9
    sizes = {"input_size": 2, "hidden_size": 7, "num_layers": 1, "num_directions": 1}
    return d.builder.add_multi("LSTM", *operands, outputs=3, has_bias=True, **sizes)


def shared_constant(d):
    x, constant = d.x([9]), Tensor.constant(np.float32([2.5]))
    return [x * constant, d.add("Mod", x, constant)]


def constant_output(d):
    x, y, size = Tensor("x", (3,)), Tensor("y", (3,)), Tensor("size", (1,), np.int32)
    nodes = [Node("Abs", [x], [y]), Node("Neg", [Tensor.constant([3])], [size])]
    return Model([x], [y, size], nodes), [d.values([3])]


def after_float32(d):
    return -d.add("CumSum", opened(d.x([1, 9, 1, 8]), 1), [1])


def resized(d):
    x = opened(d.x([2, 3]), 0)
    y = d.add("Reshape", d.add("Cast", -x, [34]), d.add("Shape", d.add("Cast", x, [34])))
    return finished(d, y), *([d.values([rows, 3])] for rows in (2, 5, 3))


def late_int8_depthwise(*image, pads=(1, 1, 1, 1)):
    def make(d):
        x = opened(d.q([2, *image, 16]), 0)
        operands = d.weights(x, [16, 3, 3, 1], 0)
        attrs = {"group": 16, "in_channel": 16, "pad_mode": "PAD", "pad_list": pads}
        return d.int8("Conv2DFusion", x, *operands, quant=d.scale(0.2), **attrs)

    return make


def bytes_second(d):
    return -d.x([9]) + d.add("Cast", d.add("TileFusion", d.x([3], "uint8"), [3]), [43])


NINE = [[COUNTS - limit] for limit in (5, 2, 11, 6)]
IN_FLOAT32 = {
    "grouped: only the first image": conv([2, 5, 6, 8], [6, 3, 3, 4], group=2),
    "a multiplier: only the first image": conv([2, 5, 6, 4], [8, 3, 3, 1], group=4),
    "a row: fewer rows than": depthwise([1, 1, 20, 16], [1, 3]),
    "an image: fewer rows than": depthwise([1, 4, 5, 24], [2, 3], stride=2, pad_mode="SAME"),
    "of one row or column": late_int8_depthwise(1, 5),
    "uneven: of one row or column": late_int8_depthwise(4, 5, pads=(1, 0, 1, 0)),
    "after the first batch": int8_product([3, 4, 17]),
    "int8 DepthToSpace": lambda d: d.int8("DepthToSpace", d.q([1, 2, 3, 8]), block_size=2),
    "Concat of bools": lambda d: d.add("Concat", d.x([3, 5], "bool"), d.x([3, 2], "bool"), axis=1),
    "Where with one input": in_turn(places, *(np.reshape(x, (3, 3)) for x in NINE)),
    "padding is as wide": deconv(17, 1, [1, 1], stride=2, pad_list=[3, 4, 2, 0]),
    "writes to its indices": lambda d: d.add("GatherD", d.x([2, 3]), [1], [[-1, 0], [1, -2]]),
    "no int32 RELU": lambda d: d.add("Activation", d.x([9], "int32"), activation_type="RELU"),
    "global pool with SAME": lambda d: d.add(
        "MaxPoolFusion", d.x([1, 4, 5, 3]), pad_mode="SAME", **{"global": True}
    ),
    "computed scale": lambda d: d.add("ScaleFusion", d.x([2, 3]), d.x([3]), d.values([3]), axis=-1),
    "off by 3e-3": lambda d: d.add("Rsqrt", d.feed(np.linspace(1, 4, 64, dtype="f4"))),
    "depth 2 or 3": after_infinity(2),
    "fixed: a scalar of one element": lambda d: d.add("Reshape", d.x([1]), d.feed([1, 1])),
    "open: a scalar of one element": lambda d: after_a_branch(finished(d, one_element(d)), d.feeds),
    "in place": overwritten,
    "4 divides its depth": dynamic_product(67),
    "int8 ScaleFusion": lambda d: d.int8(
        "ScaleFusion",
        d.q([1, 4, 5, 4]),
        *(scaled(d, [4]) for _ in "ab"),
        axis=3,
        quant=d.scale(0.3),
    ),
    "largest or smallest int8": lambda d: d.int8(
        "ArgMaxFusion", x := d.q([4, 6]), axis=1, top_k=1, out_max_value=True, quant=x.quant
    ),
    "end of its boxes": lambda d: (
        d.add(
            "PriorBox", d.x([1, 2, 4, 1]), d.x([1, 20, 18, 1]), min_sizes=[7], variances=[0.1] * 4
        )
        + d.x([1])
    ),
    "multiplies by the reciprocal": lambda d: d.add(
        "Floor", d.feed(np.arange(48.0, dtype="f4") * 47) / 47
    ),
    "every number for finite": lambda d: d.add("IsFinite", d.feed(np.float32([1, np.inf, np.nan]))),
    "sign of the first": lambda d: d.add("PowFusion", d.feed(COUNTS + 1), d.feed(COUNTS % 5 - 2)),
    "a slice: bounds of the first run": in_turn(sliced_by_input, [3], [6], [2]),
    "detections: bounds of the first run": in_turn(detections, *([x] for x in NINE)),
}
IN_FLOAT16 = {
    "Equal in place of NotEqual": lambda d: d.add("NotEqual", d.feed(COUNTS.repeat(5)), 3.0),
    "not: 255 for true": lambda d: d.add("LogicalNot", d.x([17]) > 0),
    "a number: 255 for true": lambda d: d.add("Cast", d.x([17]) > 0, [43]),
    "to bool: cast from float to bool": lambda d: d.add("Cast", d.feed(COUNTS), [30]),
    "to float: cast from float to bool": lambda d: d.add("Cast", -d.x([9]), [43]),
    "an input of 8-bit integers": lambda d: (
        -d.x([16]) + d.add("Cast", d.feed(np.arange(16, dtype="u1")), [43])
    ),
    "float to uint8": lambda d: d.add("Cast", d.feed(COUNTS.repeat(3) * 30.25), [37]),
    "softmax's mask": masked,
    "product with 0 is NaN": lambda d: d.add("Maximum", d.feed(COUNTS % 2) * LOWEST, -9.0),
    "layer: variance of values": layer_norm(300),
    "instance: variance of values": instance_norm(8, 300),
    "rows: squares under this root": rms_norm(1),
    "columns: squares under this root": rms_norm(0),
    "sums a whole image": lambda d: d.add(
        "AvgPoolFusion", d.feed(np.ones([1, 64, 64, 8], "f4")), **{"global": True}
    ),
    "ELU of -100": lambda d: d.add(
        "Activation", d.feed(COUNTS.repeat(5) * -99), activation_type="ELU", alpha=1
    ),
    "rank above 2": lambda d: d.add(
        "FullConnection", d.x([2, 3, 16]), d.values([5, 16]), use_axis=True, axis=2
    ),
    "flattened: rank above 2": lambda d: d.add(
        "FullConnection", d.x([2, 3, 16]), d.values([5, 16])
    ),
    "does not know at load": conv(after_float32, [8, 3, 1, 4], group=2),
    "padding is as wide as the kernel": deconv(3, 5, [1, 1], pad_list=[2, 2, 3, 1]),
    "does not clip at 0": deconv(8, 1, [3, 3], activation_type="RELU6"),
    "unless 8 divides them": instance_norm(10),
    "every GRU": gru,
    "`top_k` above 1": lambda d: d.add(
        "ArgMaxFusion", d.x([4, 5, 3, 6]), axis=-1, top_k=2, keep_dims=True, out_max_value=True
    ),
    "Range of floats": lambda d: d.add("Range", d.feed(np.float32(0.5)), *np.float32([9, 2])),
    "read both in float16 and": shared_constant,
    "ranks: for this one alone": lambda d: d.builder.add_multi(
        "TopKFusion", d.feed(COUNTS * 5 % 9), [3], outputs=2, axis=0
    ),
    "blocks: for this one alone": lambda d: d.add("SpaceToDepth", d.x([1, 4, 6, 3]), block_size=2),
    "read only constants": constant_output,
    "large integers: no kernel for this type": lambda d: d.add(
        "PadFusion", d.feed([30521, 2**31 - 1, -(2**31), -7]), [[1, 0]]
    ),
}
WITH_ADVICE = {
    "float16: RaggedRange of floats": lambda d: d.builder.add_multi(
        "RaggedRange", d.feed(COUNTS[:2]), COUNTS[4:6], COUNTS[1:3], outputs=2
    ),
    "float16: weights come as one": packed_lstm,
    "float32: with branches or loops": sliced_after_a_branch,
    "float16: to int16": lambda d: d.add("Cast", d.feed(COUNTS), [33]),
    "float16: 8-bit integers become floats": bytes_second,
    "float16: a model that has run is resized": resized,
}
UNMENDED = {"shapes are all fixed": row_of_list}
SOUND = {
    "float32: a Range by attributes": lambda d: d.add("Range", d.x([2], "int32"), limit=4),
    "float32: a dynamic depth of 68": dynamic_product(68),
    "float32: a list of an open shape": lambda d: row_of_list(d, -1),
    "float32: one grouped image": conv([1, 5, 6, 8], [6, 3, 3, 4], group=2),
    "float32: a row of 32 channels": depthwise([1, 1, 20, 32], [1, 3]),
    "float32: four rows": depthwise([1, 5, 6, 24], [2, 3]),
    "float32: a 3 by 3 kernel": depthwise([1, 3, 6, 24], [3, 3]),
    "float32: one element of an open shape": one_element,
    "float32: int8 depthwise of two rows": late_int8_depthwise(2, 2),
    "float32: one int8 batch": int8_product([1, 4, 17]),
    "float32: a depth of 5": after_infinity(5),
    "float16: a choice by a comparison": lambda d: d.add("Where", d.x([17]) > 0, d.x([17]), 0.0),
    "float16: bytes first": lambda d: d.add("Cast", d.x([9], "uint8"), [43]) * d.x([9]),
    "float16: blocks second": lambda d: d.add(
        "SpaceToDepth", -d.x([1, 4, 6, 3]), block_size=2, format="NHWC"
    ),
}
CASES = IN_FLOAT32 | IN_FLOAT16 | WITH_ADVICE | UNMENDED | SOUND


def build(words):
    """A model, and the inputs of each of its runs."""
    d = Draw(0)
    built = CASES[words](d)
    model, *runs = built if isinstance(built, tuple) else (finished(d, built), d.feeds)
    return model, runs


def enables_float16(words):
    return words in IN_FLOAT16 or words.startswith("float16")


def results(model, runs, **options):
    session = opulate.Session(model, "numpy", **options)
    return [list(session.run(feeds).values()) for feeds in runs]


def outcome(python, model, runs, expected, *, float16):
    """ "right", or the first way in which the runtime is not, on two threads or on four."""
    for threads in (2, 4):
        try:
            found = run_in_turn(model, runs, python=python, threads=threads, float16=float16)
        except DeviceError as error:
            return str(error)
        tolerance = 0.02 if float16 else 5e-4
        for pair in zip(found, expected, strict=True):
            if problem := mismatch(*pair, steps=2, tolerance=tolerance):
                return f"wrong: {problem}"
    return "right"


def record(python):
    outcomes = {}
    for words in CASES:
        (model, runs), float16 = build(words), enables_float16(words)
        fixed, expected = opulate.fix(model), results(model, runs)
        outcomes[words] = {
            "as written": outcome(python, model, runs, expected, float16=float16),
            "fixed": outcome(python, fixed, runs, expected, float16=float16),
            "fixed nodes": " ".join(ops(fixed)),
        }
    RECORDING.write_text(json.dumps(outcomes, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    record(sys.argv[1])
