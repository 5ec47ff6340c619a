"""A training graph for each rule of the training session, under words of the rule's text.

The "gradients" need be no true ones: any error in them shows in the losses of later steps.
"""

import numpy as np

import opulate
from opulate import Node, Tensor

IMAGE = (2, 5, 4, 3)
STEPS = 3


class Graph:
    """`y` is the input times the weight `w`. A case gives the weight's gradient."""

    def __init__(self):
        self.b, self.random = opulate.Builder(), np.random.default_rng(0)
        self.add, self.w = self.b.add, self.weight(*IMAGE)
        self.y = self.add("MulFusion", self.b.input("x", IMAGE), self.w, name="network")
        self.rate, self.loss_name = 0.1, "_loss_fn"

    def weight(self, *shape):
        return Tensor.constant(self.random.standard_normal(shape, np.float32) / 2)

    def descend(self, w, gradient):
        self.add("ApplyMomentum", w, np.zeros(w.shape), self.rate, gradient, 0.5)

    def sums(self, y):
        return self.add("ReduceFusion", y, [0, 1, 2], mode="ReduceMean")

    def finish(self, gradient):
        if gradient:
            self.descend(self.w, gradient)
        squares = self.add("Square", self.y, name=self.loss_name)
        return self.b.finish(loss=self.add("ReduceFusion", squares, range(4), mode="ReduceMean"))


def on_y(op, count=2, **attrs):
    return lambda g: g.add(op, *[g.y, g.y * g.y + 1, -g.y][:count], **attrs)


def first_of(op, operands, outputs, **attrs):
    return lambda g: g.b.add_multi(op, *operands(g), outputs=outputs, **attrs)[0]


def with_variable(layer):
    """A second weight, with a value for each channel."""

    def case(g):
        g.y = layer(g, v := g.weight(3))
        g.descend(v, g.sums(g.y))
        return g.y

    return case


def then(layer):
    def case(g):
        first, g.y = g.y, layer(g)
        return first

    return case


def batch_norm(g, scale):
    statistics = np.zeros(3), np.zeros(3), np.ones(3)
    return g.b.add_multi("FusedBatchNorm", g.y, scale, *statistics, outputs=5, mode=1)[0]


def layer_norm(g):
    axes = {"begin_norm_axis": 3, "begin_params_axis": 3}
    gamma, beta = g.weight(3), g.weight(3)
    _, mean, variance = g.b.add_multi(
        "LayerNormFusion", g.y, gamma, beta, outputs=3, epsilon=0.5, **axes
    )
    return g.b.add_multi("LayerNormGrad", g.y, g.y * g.y, variance, mean, gamma, outputs=3, **axes)[
        0
    ]


def averages(g):
    window = {"kernel_size": (3, 3), "strides": (2, 2), "pad_mode": "SAME"}
    return g.add("AvgPoolGrad", g.y, *[g.add("AvgPoolFusion", g.y, **window)] * 2, **window)


def maxima(g):
    rows = g.add("ReduceFusion", g.y, [2], keep_dims=True, mode="ReduceMean")
    columns = g.add("ReduceFusion", g.y, [0, 1], mode="ReduceMean")
    return g.y + g.b.add_multi("MaximumGrad", rows, columns, g.y, outputs=2)[0]


def slices(g):
    bounds = [0, 2, 0, 0], [2, 0, 4, 3], [1, 1, 1, 1]
    part = g.add("StridedSlice", g.y, *bounds, end_mask=2)
    return g.add("StridedSliceGrad", part, IMAGE, *bounds, end_mask=2)


def backprop(g, dy, format="NCHW"):
    shape = Tensor.constant(np.int32([2, 3, 5, 4]))
    shape.format = format
    window = {"kernel_size": (1, 1), "stride": (1, 1), "dilation": (1, 1), "group": 1}
    channels = {"in_channel": 3, "out_channel": 3, "pad_list": [0] * 4}
    return g.add("Conv2DBackpropInputFusion", dy, g.weight(3, 1, 1, 3), shape, **window, **channels)


def late_reader(g):
    g.descend(g.w, g.y)
    late = g.add("Neg", g.add("Neg", g.add("Neg", g.add("Neg", g.y))))
    g.y = g.add("MulFusion", late, g.w)


def decay(g):
    g.add("AdamWeightDecay", g.w, np.zeros(IMAGE), np.zeros(IMAGE), 0.1, 0.9, 0.99, 1e-3, 0.1, g.y)


def changed(**fields):
    def case(g):
        vars(g).update({key: value(g) for key, value in fields.items()})
        return g.y

    return case


def namesakes(g):
    g.y = g.add("Abs", first := g.y)
    g.b._model.nodes[-1].name = "network"
    return first


def halves(g):
    half = g.add("Cast", g.add("Reshape", g.y, [40, 3]), 42)
    product = g.add(
        "MatMulFusion", half, g.add("Cast", g.add("Reshape", g.y, [40, 3]), 42), transpose_b=True
    )
    return g.y * g.add("ReduceFusion", g.add("Cast", product, 43), [0, 1], mode="ReduceMean")


def counted(g):
    g.add("AssignAdd", g.w, g.y * -0.1)


def int8_sum(g):
    def int8(op, *inputs, scale, **attrs):
        y = Tensor("", IMAGE, np.int8, quant=[opulate.QuantParam(scale, inited=True)])
        g.b._model.subgraphs[0].nodes.append(
            Node(op, inputs, [y], attrs, quant_type="QUANT_ALL", name=f"{op}{scale}")
        )
        return y

    x, types = g.b.tensor("x"), {"src_t": 43, "dst_t": 32}
    terms = [int8("QuantDTypeCast", x, scale=scale, **types) for scale in (0.04, 0.0573)]
    total = int8("AddFusion", *terms, scale=0.0917)
    return g.y + g.add("QuantDTypeCast", total, src_t=32, dst_t=43)


CASES = {
    "reads a float16": then(
        lambda g: g.add("MatMulFusion", g.y, Tensor.constant(np.float16(g.weight(3, 3).data)))
    ),
    "int8 in place": int8_sum,
    "grouped": then(
        lambda g: g.add(
            "Conv2DFusion", g.add("Reshape", g.y, [1, 5, 4, 6]), g.weight(4, 1, 1, 3), group=2
        )
    ),
    "there is none": changed(loss_name=lambda g: "squares"),
    "confuses namesakes": namesakes,
    "never trains a batch norm": with_variable(batch_norm),
    "tenth input": decay,
    "learning rate": changed(
        rate=lambda g: g.add("ReduceFusion", g.y * g.y, range(4), mode="ReduceMean")
    ),
    "depthwise transposed": then(
        lambda g: g.add(
            "Conv2dTransposeFusion", g.y, g.weight(3, 2, 2, 1), g.weight(3), group=3, stride=2
        )
    ),
    "computed float16": halves,
    "work out this primitive's shape": with_variable(
        lambda g, _: (
            g.y
            + g.add(
                "Reshape", g.add("DeConv2DGradFilter", g.y, g.y, kernel_size=(1, 1), group=3), [3]
            )
            / 40
        )
    ),
    "cannot run this primitive": on_y("RsqrtGrad"),
    "SOFTPLUS": on_y("ActivationGrad", activation_type="SOFTPLUS"),
    "ELU": lambda g: g.add("ActivationGrad", g.y, g.y, activation_type="ELU", alpha=1),
    "operands that broadcast": maxima,
    "no kernel": counted,
    "sixth input": first_of(
        "BatchNormGrad", lambda g: (g.y, g.y, g.weight(3), g.sums(g.y), g.sums(g.y * g.y)), 3
    ),
    "epsilon": layer_norm,
    "padding a share": averages,
    "its masks": slices,
    "format is NCHW": lambda g: backprop(g, g.y, "NHWC"),
    "takes to be NCHW": lambda g: backprop(
        g, g.add("Reshape", g.add("Transpose", g.y, [0, 3, 1, 2]), IMAGE)
    ),
    "copies the bias": with_variable(lambda g, v: g.add("MatMulFusion", g.y, g.weight(3, 3), v)),
    "broadcasts a variable": with_variable(lambda g, v: g.add("AddFusion", g.y, v)),
    "breadth first": late_reader,
    "workspace": then(lambda g: g.add("Conv2DFusion", g.y, g.weight(64, 3, 3, 3))),
}


def build(words):
    """The graph, and its batch."""
    graph = Graph()
    return graph.finish(CASES[words](graph)), [graph.random.standard_normal(IMAGE, np.float32)]
