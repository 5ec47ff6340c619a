"""Each device rule matches some valid model: a random one, or else an example from this table."""

import numpy as np
import pytest

import opulate
from opulate import Model, Node, Subgraph, Tensor
from opulate.converter.device import RULES, find_faults, legalize
from support.device import PYTHON, run_on_device
from support.faults import CASES
from support.forms import GENERATORS, Draw, make_dynamic, mismatch, sample
from support.packing import huffman, packed_tensor

from . import loading_cases, phone_cases, training_cases

NONE = np.zeros(0, np.int32)
IMAGE, FILTERS = [1, 4, 4, 3], np.ones([2, 3, 3, 3], "f4")


def one(op, *inputs, outputs=1, **attrs):
    """A list is the shape of a float input. A function makes a tensor; the rest are constants."""

    def build(d):
        operands = [d.x(x) if isinstance(x, list) else x(d) if callable(x) else x for x in inputs]
        return (
            d.add(op, *operands, **attrs)
            if outputs == 1
            else d.builder.add_multi(op, *operands, outputs=outputs, **attrs)
        )

    return build


def fed(values, dtype=None):
    return lambda d: d.feed(np.asarray(values, dtype))


def nchw(tensor):
    tensor.format = "NCHW"
    return tensor


def without_attributes(d):
    y = d.add("Softmax", d.x([2, 3]))
    d.builder._model.nodes[-1].primitive = opulate.Primitive("Softmax", {})
    return y


def both_ways_round(d):
    weight = opulate.Tensor.constant(d.values([20, 12]))
    return d.add(
        "MatMulFusion", d.add("MatMulFusion", d.x([3, 20]), weight), weight, transpose_b=True
    )


def misstated_kernel(d):
    y = d.add("Conv2DFusion", d.x(IMAGE), FILTERS)
    node = d.builder._model.nodes[-1]
    node.primitive = opulate.Primitive(node.op, {**node.primitive.attrs, "kernel_size": [2, 2]})
    return y


def scaled(values, count=1):
    return Tensor.constant(np.int8(values), quant=[opulate.QuantParam(0.5, inited=True)] * count)


def early_int8(op, x, shape, scales=1):
    """Converters that wrote no version marked the weight's entries, and not the node."""

    def build(d):
        y = d.add(op, d.x(x), np.ones(shape))
        d.builder._model.nodes[-1].inputs[1] = scaled(np.ones(shape), scales)
        model = d.builder.finish(y)
        model.version = None
        return model

    return build


def huffman_weight(d):
    q = np.int8([[1, 2, 3], [3, 2, 1]])
    return d.add("Reshape", packed_tensor(huffman(q), q, "Huffman"), d.feed([3, 2]))


def namesake_outputs(d):
    model = d.builder.finish(*(d.add(op, d.x([2])) for op in ("Abs", "Neg")))
    model.outputs[0].name = model.outputs[1].name
    return model


def call(d, *, has_argument, **attrs):
    x, inner, closure, y = d.x([2]), Tensor("inner", (2,)), Tensor("closure"), Tensor("y", (2,))
    other, chosen = Tensor("other"), Tensor("chosen")
    arguments, parameters = ([x], [inner]) if has_argument else ([], [])
    nodes = [
        Node("Abs", [x], [Tensor("unused")], name="abs"),
        Node("PartialFusion", arguments, [closure], {"sub_graph_index": 1}, name="partial"),
        Node("PartialFusion", arguments, [other], {"sub_graph_index": 1}, name="other"),
        Node("Switch", [d.feed([True]), closure, other], [chosen], name="switch"),
        Node("Call", [chosen], [Tensor("called")], attrs, name="call"),
    ]
    model = Model([x, nodes[3].inputs[0]], [y], nodes)
    model.subgraphs[0].outputs = nodes[-1].outputs.copy()
    body = Node("Neg", parameters or [Tensor.constant([1.0, 2.0])], [y], name="neg")
    model.subgraphs.append(Subgraph("body", inputs=parameters, outputs=[y], nodes=[body]))
    return model


def gru(d):
    weights = np.ones([1, 6, 3], "f4"), np.ones([1, 6, 2], "f4"), np.ones([1, 12], "f4")
    operands = d.x([2, 1, 3]), *weights, d.x([1, 1, 2])
    return d.builder.add_multi("GRU", *operands, outputs=2, linear_before_reset=1)


def dynamic(op, zero_points, **attrs):
    def build(d):
        entries = [opulate.QuantParam(0.5, zero_point) for zero_point in zero_points]
        x, weight = d.x([2, 2]), Tensor.constant(np.ones([2, 2], np.int8), quant=entries)
        q, y = Tensor("q", dtype=np.int8), Tensor("y")
        nodes = [
            Node("DynamicQuant", [x], [q], {"dst_type": 32, **attrs}),
            Node(op, [q, weight], [y]),
        ]
        if op == "Gather":
            nodes = [Node(op, [weight, x, Tensor.constant([0])], [y])]
        for node in nodes:
            node.quant_type = "QUANT_DYNAMIC"
        return Model([x], [y], nodes)

    return build


EXAMPLES = {
    "packs a constant matrix once": both_ways_round,
    "a zero point for each channel in a dynamic": dynamic("MatMulFusion", [1, 2]),
    "a dynamic table": dynamic("Gather", [0]),
    "no dynamic form": dynamic("FullConnection", [0]),
    "`activation_channel`": dynamic("MatMulFusion", [0], activation_channel=True),
    "labelled NCHW": one("Conv2DFusion", IMAGE, lambda d: nchw(Tensor.constant(FILTERS))),
    "`kernel_size` that is not": misstated_kernel,
    "no training kernels": one("NegGrad", [2]),
    "FakeQuant: cannot read": one("FakeQuantWithMinMaxVars", [2], -1.0, 1.0, num_bits=8),
    "Rfft: cannot read": one("Rfft", [8], fft_length=8),
    "AudioSpectrogram: no kernel": one("AudioSpectrogram", [20, 2], window_size=6, stride=4),
    "Mfcc: no kernel": one(
        "Mfcc",
        lambda d: d.add("Square", d.x([1, 2, 9])),
        8000,
        freq_upper_limit=3000,
        filter_bank_channel_num=4,
        dct_coeff_num=3,
    ),
    "LinSpace: no kernel": one("LinSpace", fed(0, "f4"), 1.0, 3),
    "TensorArray: no kernel": one("TensorArray", fed([2]), data_type=43),
    "registers a kernel": one("Custom:Unknown", [2]),
    "for an NPU": one("Custom:ThirdPartyModel", [2]),
    "Adder: wrong values": one(
        "AdderFusion", IMAGE, FILTERS, stride=(1, 1), dilation=(1, 1), group=1
    ),
    "labelled as int32": one("SparseToDense", fed([[0]]), (3,), (1.0,), 0.0),
    "no tail call": lambda d: call(d, has_argument=True, is_tail_call=False),
    "call with no arguments": lambda d: call(d, has_argument=False),
    "limit to the total": one("NonMaxSuppression", [1, 3, 4], [1, 2, 3], (1,), 0.5, -99.0),
    "second min size": one("PriorBox", IMAGE, IMAGE, min_sizes=[1, 2], variances=[1] * 4),
    "ignores `clip`": one("PriorBox", IMAGE, IMAGE, min_sizes=[1], variances=[1] * 4, clip=True),
    "`max_norm`": one("EmbeddingLookupFusion", [3, 2], (1,), max_norm=1.0),
    "Depend: no kernel": one("Depend", [2], [2]),
    "All: cannot read": one("All", fed([[True, False], [True, True]]), (1,)),
    "FillV2: cannot read": one("FillV2", (2, 2), []),
    "FormatTranspose: cannot read": one(
        "FormatTranspose", IMAGE, src_format="NHWC", dst_format="NCHW"
    ),
    "scales that come as inputs": lambda d: (
        d.x([2])
        + d.add("QuantDTypeCast", np.int8([1, 2]), [0.5], [1], [0.0], [1.0], src_t=32, dst_t=43)
    ),
    "not marked as quantised": early_int8("MatMulFusion", [2, 3], [3, 2]),
    "`preserve_aspect_ratio`": one(
        "Resize", IMAGE, (8, 8), method="LINEAR", preserve_aspect_ratio=True
    ),
    "miscomputes NEAREST": one(
        "CropAndResize", IMAGE, np.float32([[0, 0, 1, 1]]), (0,), (2, 2), method="NEAREST"
    ),
    "empty list of axes": one("ReduceFusion", [2, 3], NONE),
    "Reduce: refuses a scalar": one("ReduceFusion", []),
    "needs `axis` in the file": without_attributes,
    "`top_k` of 0": one("ArgMaxFusion", [2, 3], axis=1, top_k=0),
    "meets two outputs": one("ArgMaxFusion", [2, 3], axis=1, out_max_value=True, outputs=2),
    "hands later nodes": lambda d: -one("Unique", [3], outputs=2)(d)[0],
    "no vector": one("Unique", [2, 2], outputs=2),
    "cannot mix int8": lambda d: d.int8("AddFusion", d.q([2]), d.x([2])),
    "int8 divisor": lambda d: d.int8("DivFusion", d.q([2]), d.q([2])),
    "beyond int32": one("Clip", fed([-5, 5]), min=0.0, max=3e9),
    "divides int32 in float32": one("DivFusion", fed([2**30]), (2**24 + 1,)),
    "shape for axis 0": one("GLU", [4, 3], axis=0),
    "than the file's label": lambda d: d.add(
        "InstanceNorm", d.add("Transpose", d.x([1, 3, 3, 3]), [0, 3, 1, 2]), [1.0] * 3, [0.0] * 3
    ),
    "GroupNorm: no kernel": one(
        "GroupNormFusion", [1, 4, 2, 4], np.ones(4), np.ones(4), num_groups=2
    ),
    "gamma and beta": one("LayerNormFusion", [2, 400], begin_norm_axis=1, begin_params_axis=1),
    "SegmentSum: no kernel": one("UnsortedSegmentSum", [3, 2], (0, 1, 0), 2),
    "middle channel": one("LRN", IMAGE, depth_radius=1, bias=1.0, alpha=1.0, beta=0.5),
    "LpNormalization: cannot read": one("LpNormalization", [2, 3], axis=1, p=2),
    "leaves a scalar": one("Reshape", [], fed([1, 1])),
    "empty `perm`": one("Transpose", [2, 3], NONE),
    "fails on a scalar": one("Transpose", [], NONE),
    "wrong for a rank above 6": one("Transpose", [2] * 7, (6, 0, 5, 1, 4, 2, 3)),
    "rank above 5": one("ReverseSequence", [2] * 6, (2, 1), seq_dim=1, batch_dim=0),
    "refuses a rank above 6": one("SliceFusion", [2] * 7, (1,) + (0,) * 6, (1,) + (2,) * 6),
    "int32 value": one("Fill", fed(7), (2, 2)),
    "crashes on a scalar": one("Where", fed(True)),
    "axis below 1": one("FullConnection", [6], np.ones([2, 6]), use_axis=True, axis=0),
    "refuses a vector": one("FullConnection", [6], np.ones([2, 3])),
    "batch above 1": one(
        "Splice", [2, 3, 2], context=[0, 1], output_dim=4, forward_indexes=[0, 1, 1, 2]
    ),
    "`linear_before_reset`": gru,
    "different types": one("AddFusion", [2], fed([1, 2])),
    "no float64 kernel": one("Sqrt", fed([1.0], "f8")),
    "int64 operands": lambda d: d.add("Transpose", d.x([2, 3]), Tensor.constant(np.int64([1, 0]))),
    "so high a rank": one("Abs", [1] * 9),
    "reads no input": lambda d: [d.x([2]), d.add("Abs", [1.0])][1],
    "computed by a node": lambda d: Model([x := d.x([2])], [x], []),
    "outputs that share a name": namesake_outputs,
    "no version": early_int8("Conv2dTransposeFusion", IMAGE, [3, 2, 2, 4], 4),
    "Huffman": huffman_weight,
}


def model_of(build):
    d = Draw(0)
    built = build(d)
    if not isinstance(built, Model):
        built = d.builder.finish(*built if isinstance(built, list) else [built])
    return built, d.feeds


@pytest.mark.parametrize("words", EXAMPLES)
def test_the_example_fires_its_rule_and_a_rewrite_keeps_its_values(words):
    model, feeds = model_of(EXAMPLES[words])
    model.validate()
    faults = find_faults(model, try_rewrites=True)
    found = [fault for fault in faults if words.split(": ")[-1] in fault.rule.text]
    assert found, faults
    if found[0].is_fixable:
        expected = list(opulate.Session(model, "numpy").run(feeds).values())
        left = legalize(model)
        assert found[0].rule not in [fault.rule for fault in left]
        assert mismatch(list(opulate.Session(model, "numpy").run(feeds).values()), expected) is None
        has_int8_weight = any(t.is_constant and t.dtype == np.int8 for t in model.tensors)
        if PYTHON and not left and not has_int8_weight:  # which its Python package cannot load
            assert mismatch(run_on_device(model, feeds), expected) is None


def random_models():
    for seed in range(400):
        for drawn in filter(None, (sample(name, seed) for name in GENERATORS)):
            if seed % 4 == 3:
                make_dynamic(drawn[0])
            yield drawn[0]


@pytest.mark.slow
def test_every_rule_fires():
    silent = set(RULES)
    for build in (*EXAMPLES.values(), *(build for build, _ in CASES.values())):
        silent -= {fault.rule for fault in find_faults(model_of(build)[0])}
    for words in loading_cases.CASES | loading_cases.WARNINGS:
        silent -= {fault.rule for fault in find_faults(loading_cases.build(words)[0])}
    for words in phone_cases.CASES:
        silent -= {fault.rule for fault in find_faults(phone_cases.build(words)[0])}
    for words in training_cases.CASES:
        silent -= {fault.rule for fault in find_faults(training_cases.build(words)[0])}
    for model in random_models():
        silent -= {fault.rule for fault in find_faults(model)}
        if not silent:
            break
    assert [rule.text for rule in silent] == []
