"""Device faults that come of a node's surroundings or sizes, by some words of their rules."""

from dataclasses import replace

import numpy as np

from opulate import Model, Node, Subgraph, Tensor
from opulate.converter import emit
from opulate.converter.emit import loops
from opulate.converter.emit.lists import Items
from opulate.converter.flatten import flatten
from opulate.converter.importers.graph import ImportGraph
from support.faults import after_a_branch
from support.forms import Draw
from support.passes import TO_NCHW


def build(words):
    """A model and its inputs."""
    d = Draw(0)
    built = (CASES | WARNINGS)[words](d)
    return built if isinstance(built, tuple) else (finished(d, built), d.feeds)


def finished(d, outputs):
    return d.builder.finish(*outputs if isinstance(outputs, list) else [outputs])


def branched(make):
    return lambda d: after_a_branch(finished(d, make(d)), d.feeds)


def opened(x, *axes):
    x.shape = tuple(-1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    return x


def late(d, shape):
    """A tensor of fixed shape that descends from an input of open shape."""
    return d.add("Reshape", opened(d.x([int(np.prod(shape))]), 0), shape)


def conv(x, weight, **attrs):
    def make(d):
        given = x(d) if callable(x) else d.x(x)
        return d.add(
            "Conv2DFusion", given, weight(d) if callable(weight) else d.values(weight), **attrs
        )

    return make


def deconv(shape, *open_axes, **attrs):
    def make(d):
        x, weight = opened(d.x(shape), *open_axes), d.values([shape[3], 7, 7, 1])
        return d.add("Conv2dTransposeFusion", x, weight, group=shape[3], **attrs)

    return make


def on_nothing(make):
    """`make(d, rows, values)` on an empty selection, with a spare element for the output."""

    def whole(d):
        rows = d.add("Where", d.feed(np.zeros((2, 3), bool)))
        y = make(d, rows, d.add("Cast", rows, [43]))
        return d.add("Concat", d.add("Reshape", y, [-1]), [7.0], axis=0)

    return whole


def masked_product(d):
    mask = d.add("Transpose", opened(d.x([1, 1, 5]), 2), [0, 2, 1])
    return d.add("Unsqueeze", opened(d.x([1, 5, 2]), 1) * mask, axis=1)


def shared_view(d):
    view = d.add("Unsqueeze", opened(d.x([24, 1]), 1), axis=[0])
    return view * -view


def half_read(d):
    x = opened(d.x([24, 1]), 1)
    half, _ = d.builder.add_multi("Split", d.add("Concat", x, x, axis=0), outputs=2, output_num=2)
    return half * -half


def position_buckets(d):
    octaves = d.add("Log", d.feed(np.float32([2, 4] * 16))) / np.log(np.float32(2))
    return d.add("Cast", octaves, [34])


def of_a_shape(formula):
    def make(d):
        x = d.add("Abs", d.x([21, 18]))
        return [x, formula(d, d.add("Shape", x))]

    return make


def sums_of_parts(d):
    parts = d.builder.add_multi("Split", d.x([2, 6, 8]), outputs=2, output_num=2, axis=1)
    sums = [d.add("ReduceFusion", part, [1], mode="ReduceSum", keep_dims=True) for part in parts]
    return d.add("Concat", *sums, axis=1)


def open_gru(d):
    weights = d.values([1, 48, 3]), d.values([1, 48, 16]), d.values([1, 96])
    operands = opened(d.x([2, 1, 3]), 1), *weights, opened(d.x([1, 1, 16]), 1)
    return d.builder.add_multi("GRU", *operands, outputs=2)


def limited_classes(d):
    corners = np.float32([[[4 * i, 0, 4 * i + 1, 1] for i in range(5)]])
    rows = d.add("NonMaxSuppression", d.feed(corners), d.x([1, 3, 5]), [2], [0.5], [-1.0])
    return d.add("Concat", rows, [[0, 0, 0]], axis=0)


def large_int8_pool(d):
    x = d.q([1, 17, 17, 8])
    d.feeds[0][...] = 127
    return d.int8("AvgPoolFusion", x, quant=x.quant, kernel_size=17)


def moving_slice(d):
    def iterate(at, total):
        window = emit.add("SliceFusion", x, emit.vector([at, 1]), [1, 2])
        return [at + 1, total + emit.reduce("Sum", window, [0, 1], keep=True)]

    graph = ImportGraph()
    graph.label = "loop"
    with graph.active():
        x = graph.input(Tensor("x", (3, 4)))
        initial = [emit.const(0), emit.const([[0.0]])]
        y = loops.while_loop(lambda at, total: at < 3, iterate, initial)[1] * 2
        flatten(model := graph.finish([x], [y]).model)
    return model, [d.values([3, 4])]


def growing_state(d):
    def iterate(at, rows):
        return [at + 1, emit.concat([rows, emit.real(emit.add("Shape", rows))], 0)]

    graph = ImportGraph()
    graph.label = "loop"
    with graph.active():
        x = graph.input(Tensor("x", (2,)))
        y = loops.while_loop(lambda at, rows: at < 3, iterate, [emit.const(0), x])[1] * 2
        flatten(model := graph.finish([x], [y]).model)
    return model, [d.values([2])]


def ragged_list(d):
    def iterate(at, handle):
        row = emit.cut(x, 0, 0, at + 1)
        return [at + 1, replace(items, handle=handle).with_item(at, row).handle]

    graph = ImportGraph()
    graph.label = "loop"
    with graph.active():
        x = graph.input(Tensor("x", (3,)))
        items = Items(emit.const(3), x.dtype).held((-1,))
        handle = loops.while_loop(lambda at, _: at < 3, iterate, [emit.const(0), items.handle])[1]
        y = replace(items, handle=handle).get(emit.const(1)) * 2
        flatten(model := graph.finish([x], [y]).model)
    return model, [d.values([3])]


def lone_call(d):
    x, inner, y, closure, called = (Tensor(name, (2,)) for name in ("x", "inner", "y", "f", "c"))
    nodes = [
        Node("PartialFusion", [x], [closure], {"sub_graph_index": 1}, name="partial"),
        Node("Call", [closure], [called], name="call"),
    ]
    model = Model([x], [y], nodes)
    model.subgraphs[0].outputs = [called]
    model.subgraphs.append(Subgraph("body", [inner], [y], [Node("Neg", [inner], [y], name="neg")]))
    return model, [d.values([2])]


def open_int8_sum(d):
    return d.int8("AddFusion", opened(d.q([2, 3, 4]), 1), opened(d.q([2, 1, 4]), 1))


def cache(d):
    pasts = [opened(d.x([1, 2, 4]), 1) for _ in "kv"]
    new = -d.x([1, 1, 4])
    return [d.add("Concat", past, new, axis=1) for past in pasts]


def gathered_cache(d):
    """As GroupQueryAttention leaves it, with the length of the result up to the data."""
    rows = d.add("Concat", opened(d.x([1, 2, 3, 4]), 2), -d.x([1, 2, 1, 4]), axis=2)
    return d.add("Gather", rows, opened(d.feed([0, 3]), 0), [2])


def int8_relu6(d):
    x = d.q([64])
    x.quant = d.scale(0.02)
    return d.int8("Activation", x, quant=x.quant, activation_type="RELU6")


def nchw_int8_product(d):
    x, factors = d.q([1, 6, 16, 3]), d.q([1, 1, 1, 16])
    (turned,) = d.int8("Transpose", x, TO_NCHW, quant=x.quant)
    return d.int8("MulFusion", turned, factors, quant=d.scale(0.2))


def int8_products(d):
    x = d.q([2, 4])
    return [d.int8("FullConnection", x, d.weights(x, [3, 4], 0)[0])[0] for _ in range(2)]


SPLICE = {"context": [0, 1], "output_dim": 4}
LAST_AXIS = {"begin_norm_axis": -1, "begin_params_axis": -1}
NOTHING = "selects nothing"

CASES = {
    "8 does not divide its output channels": lambda d: d.add(
        "Conv2dTransposeFusion",
        d.x([1, 50, 40, 3]),
        d.values([3, 4, 4, 9]),
        d.values([9]),
        stride=2,
    ),
    "Scale: does not know at load": lambda d: d.add(
        "ScaleFusion", late(d, [2, 3]), d.values([3]), axis=-1
    ),
    "Scale after If: does not know at load": branched(
        lambda d: d.add("ScaleFusion", -d.x([2, 3]), d.values([3]), axis=-1)
    ),
    "PReLU: does not know at load": lambda d: d.add(
        "PReLUFusion", late(d, [1, 2, 2, 3]), d.values([3])
    ),
    "an axis other than 0": lambda d: d.builder.add_multi(
        "Unstack", late(d, [3, 2]), outputs=2, axis=1
    ),
    "grouped convolution after a branch": branched(conv([1, 4, 4, 4], [4, 3, 3, 2], group=2)),
    "misplaces SAME": conv(
        lambda d: opened(d.x([1, 5, 5, 4]), 1, 2), [4, 3, 3, 2], group=2, pad_mode="SAME"
    ),
    "depthwise weight": conv([1, 4, 4, 2], lambda d: late(d, [2, 1, 1, 1]), group=2),
    "an argument of a subgraph": branched(lambda d: d.add("Shape", d.x([2, 3]))),
    "first start": moving_slice,
    "no Switch": lone_call,
    "second operand: takes to be NCHW": conv(masked_product, [1, 1, 1, 2]),
    "computed weight": conv([1, 4, 4, 2], lambda d: d.add("Transpose", d.x([1, 3, 2, 2]), TO_NCHW)),
    "only after a 1x1": conv([1, 6, 6, 8], [4, 1, 1, 8], pad_list=[0, 1, 0, 1]),
    "sometimes: an image that is small": conv(
        [1, 1, 1, 12], [12, 1, 7, 1], group=12, pad_list=[0, 0, 3, 3]
    ),
    "sometimes: turns out small": conv(
        lambda d: opened(d.x([1, 1, 1, 2]), 2), [16, 1, 5, 2], pad_mode="SAME"
    ),
    "sometimes, depthwise: turns out small": conv(
        lambda d: opened(d.x([1, 3, 1, 9]), 2), [9, 1, 5, 1], group=9, pad_list=[0, 0, 0, 4]
    ),
    "sometimes, strided: turns out small": conv(
        lambda d: opened(d.x([1, 2, 1, 9]), 1, 2),
        [9, 3, 9, 1],
        group=9,
        stride=[1, 2],
        pad_mode="SAME",
    ),
    "sometimes, dilated: an image that is small": conv(
        [1, 3, 2, 1], [16, 1, 3, 1], dilation=3, pad_list=[0, 0, 4, 4]
    ),
    "sometimes: a depthwise image that is small": deconv([1, 1, 5, 9], pad_list=[4, 2, 0, 0]),
    "sometimes: a depthwise image that turns out": deconv([1, 3, 1, 9], 2, pad_mode="SAME"),
    "one channel: refuses dilation": deconv([1, 3, 3, 1], dilation=2),
    "sometimes, a row: AVX-512": conv([1, 1, 12001, 1], [1, 1, 130, 1], pad_mode="SAME"),
    "sometimes, an image: AVX-512": conv([1, 2, 8200, 17], [3, 1, 2, 17]),
    "MatMul: wrong for one row": lambda d: d.add(
        "MatMulFusion", d.x([2, 1501, 1]), d.x([2, 1501, 8]), transpose_a=True
    ),
    "FullConnection: wrong for one row": lambda d: d.add(
        "FullConnection", d.x([1, 1, 40, 40]), d.x([8, 1600]), use_axis=True, axis=2
    ),
    "convolution: wrong for one row": conv([1, 1, 1, 1600], lambda d: d.x([8, 1, 1, 1600])),
    "as a decoder's does": lambda d: d.add(
        "MatMulFusion", opened(d.x([2, 1, 1600]), 1, 2), opened(d.x([2, 1600, 8]), 1)
    ),
    "sometimes: makes it grow": half_read,
    "sometimes: is resized": shared_view,
    "sometimes, an output: is resized": lambda d: d.add(
        "Transpose", opened(d.x([1, 24, 1]), 2), [0, 2, 1]
    ),
    "channels on axis 1": lambda d: d.add(
        "PReLUFusion", d.add("Transpose", d.x([1, 2, 3, 4]), TO_NCHW), d.values([3])
    ),
    "range ends below 6": int8_relu6,
    "the number below": position_buckets,
    "an output: arithmetic on a fixed shape": of_a_shape(lambda d, shape: shape * 2),
    "a quotient: arithmetic on a fixed shape": of_a_shape(
        lambda d, shape: d.add("Cast", shape / 4 * 4, [43])
    ),
    "a broadcast: arithmetic on a fixed shape": of_a_shape(
        lambda d, shape: d.add("Cast", d.add("Gather", shape, np.int32([[1], [0]]), [0]), [43])
    ),
    "int8 product that it takes to be NCHW": nchw_int8_product,
    "sometimes: to the wrong side": lambda d: d.int8("Floor", d.q([64])),
    "a part of a Split": lambda d: d.add(
        "ReduceFusion",
        d.builder.add_multi("Split", d.x([1, 8]), outputs=2, output_num=2, axis=1)[0],
        [1],
        mode="ReduceSum",
        keep_dims=True,
    ),
    "a sum of each part": sums_of_parts,
    "the open channels": lambda d: d.add(
        "LRN", opened(d.x([1, 2, 2, 3]), 3), depth_radius=1, bias=1.0, alpha=1.0, beta=0.5
    ),
    "16 bits": large_int8_pool,
    "indices of int8": lambda d: d.add("ArgMaxFusion", d.q([2, 5]), axis=1, top_k=1),
    "int8 operands if their open": open_int8_sum,
    "in one pass": lambda d: d.add(
        "InstanceNorm", d.feed(d.values([1, 16, 16, 2]) + 900), [1.0] * 2, [0.0] * 2
    ),
    "int32 in reverse": lambda d: d.add("CumSum", d.x([3, 4, 17], "int32"), [1], reverse=True),
    "sometimes: exclusive int32": lambda d: d.add(
        "CumSum", d.x([3, 4, 17], "int32"), [1], exclusive=True
    ),
    "an open end: turn out to be out of range": lambda d: d.add(
        "StridedSlice", opened(d.x([1, 3]), 0), [0], [9], [1]
    ),
    "limit to the total": limited_classes,
    "the first shape that it meets": growing_state,
    "usual: far from zero": lambda d: d.add(
        "LayerNormFusion", d.feed(d.values([1, 64]) + 2000), [1.0] * 64, [0.0] * 64, **LAST_AXIS
    ),
    "open Splice: batch above 1": lambda d: d.add(
        "Splice", opened(d.x([2, 3, 2]), 0), forward_indexes=[0, 1, 1, 2], **SPLICE
    ),
    "Affine: batch above 1": lambda d: d.add(
        "Affine", d.x([2, 3, 2]), d.values([4, 3]), d.values([3]), **SPLICE
    ),
    f"GatherNd: {NOTHING}": on_nothing(lambda d, rows, x: d.add("GatherNd", d.x([2, 3, 4]), rows)),
    f"scatter: {NOTHING}": on_nothing(
        lambda d, rows, x: d.add("TensorScatterAdd", d.x([2, 3, 2]), rows, x)
    ),
    f"Tile: {NOTHING}": on_nothing(lambda d, rows, x: d.add("TileFusion", x, [1, 2])),
    f"Tile along it: {NOTHING}": on_nothing(lambda d, rows, x: d.add("TileFusion", x, [3, 2])),
    f"OneHot: {NOTHING}": on_nothing(lambda d, rows, x: d.add("OneHot", rows, 3, 1.0, 0.0, axis=0)),
    "nothing: its threads divide": on_nothing(
        lambda d, rows, x: d.add("ReverseV2", x, axis=[0, 1])
    ),
    "sometimes: its threads divide": lambda d: d.add("ReverseV2", d.x([5, 13]), axis=[-1]),
    "on several threads: mixes up": lambda d: d.add("ExpFusion", d.x([17]), scale=0.5),
    "sometimes: far from zero": lambda d: d.add(
        "LayerNormFusion",
        d.feed(d.values([1, 9999]) + 400),
        [1.0] * 9999,
        [0.0] * 9999,
        **LAST_AXIS,
    ),
    "short: far from zero": lambda d: d.add(
        "LayerNormFusion", d.feed(d.values([1, 2]) / 99 + 900), [1.0, 2.0], [0.0, 1.0], **LAST_AXIS
    ),
    "open shrunk axis: misreads bounds": lambda d: d.add(
        "StridedSlice", opened(d.x([2, 3]), 0), [0], [9], [1], shrink_axis_mask=1
    ),
    "open Crop: equal extents": lambda d: d.add(
        "Crop", opened(d.x([3, 1, 3, 5]), 0), opened(d.x([2, 1, 3, 4]), 0, 3), axis=3, offsets=[1]
    ),
    f"AddN: {NOTHING}": on_nothing(lambda d, rows, x: d.add("AddN", x, x)),
    f"product: {NOTHING}": on_nothing(
        lambda d, rows, x: d.add("ReduceFusion", x + 1, [0], mode="ReduceProd")
    ),
    f"sometimes, MatMul: {NOTHING}": on_nothing(
        lambda d, rows, x: d.add("MatMulFusion", x, x, transpose_a=True)
    ),
}

WARNINGS = {
    "a decoder's first step": cache,
    "as this cache is": gathered_cache,
    "output with no elements": lambda d: d.add("Where", d.feed([True, False])),
    "differ in shape": ragged_list,
    "very slow": int8_products,
    "from 1 to more": open_gru,
    "its second model": lambda d: d.x([2]) * Tensor.constant(np.float16([0.5, 3])),
}
