"""Device faults that take particular values, or more than one node, to show."""

import numpy as np

from opulate import Model, Node, Subgraph, Tensor
from opulate.converter.flatten import flatten
from opulate.graph.control.nodes import If
from support.passes import TO_NCHW

HALVES = np.float32([2**23 + 1, 1e30, -np.inf, 0.49999997, -1.5, -0.5, 0.5, 1.5, -2.5, 2.5])


LARGE = np.int32([2**31 - 1, -(2**31), 2**24 + 1, -7])


def after_a_branch(model, feeds):
    """`model` in the subgraph that follows an If, and its inputs."""
    condition = Tensor("condition", (), bool)
    x, a, b, y, z = (Tensor(f"branch_{name}", (2,)) for name in "xabyz")
    arms = [
        Subgraph("", [], [t], [Node(op, [x], [t], name=t.name)])
        for op, t in (("Abs", a), ("Neg", b))
    ]
    steps = [If("if", [condition], arms, [y]), Node("Neg", [y], [z], name=z.name), *model.nodes]
    flatten(whole := Model([*model.inputs, condition, x], [*model.outputs, z], steps))
    return whole, [*feeds, np.array(True), np.ones(2, "f4")]


def masked_softmax(d):
    y = d.add("Softmax", d.feed(np.float32([[0, -np.inf], [-np.inf, -np.inf]])))
    return d.add("NotEqual", y, y)


def convolution_after_nchw_label(d):
    x = d.add("Transpose", d.feed(np.ones([1, 2, 2, 2], "f4")), TO_NCHW)
    return d.add("Conv2DFusion", x, np.ones([1, 1, 1, 2]))


def convolution_after_rank_3_transpose(d):
    x = d.add("Transpose", d.feed(np.ones([1, 2, 3], "f4")), [0, 2, 1])
    return d.add("Conv2DFusion", d.add("Unsqueeze", x, axis=1), np.ones([1, 1, 1, 2]))


def dynamic_where(d):
    condition, x = d.feed([[True], [False]]), d.feed(np.float32([[1, 2]]))
    condition.shape = x.shape = (-1, -1)
    return d.add("Where", condition, x, -np.inf)


def square_transpose(d):
    x = d.add("Abs", d.feed(np.float32([[1, 2], [3, 4]])))
    return d.add("Reshape", d.add("Transpose", x, [1, 0]), [4])


def overwritten_input(d):
    x = d.feed(np.float32([-2, 3]))
    return d.add("AddFusion", x, d.add("ReduceFusion", x, [0], mode="ReduceSumSquare"))


def namesakes(d):
    a, b = (d.add("Abs", d.feed(np.float32([value])), name="same") for value in (-1, -2))
    return d.add("AddFusion", a, b)


CASES = {
    "halves": (lambda d: d.add("Round", d.feed(HALVES)), np.round(HALVES)),
    "floor": (lambda d: d.add("FloorDiv", d.feed([-7, 7, -8]), [2, -2, 2]), [-4, -4, -4]),
    "large integers": (lambda d: d.add("PadFusion", d.feed(LARGE), [[1, 0]]), [0, *LARGE]),
    "negative maximum": (
        lambda d: d.add("ReduceFusion", d.feed(-np.ones([2, 17], "f4")), [0], mode="ReduceMax"),
        [-1] * 17,
    ),
    "integer mean": (lambda d: d.add("ReduceFusion", d.feed([[1, 2], [2, 3]]), [0, 1]), 2),
    "softplus": (
        lambda d: d.add("Activation", d.feed(np.float32([200])), activation_type="SOFTPLUS"),
        [200],
    ),
    "masked softmax": (masked_softmax, [[False, False], [True, True]]),
    "label": (convolution_after_nchw_label, np.full([1, 2, 2, 1], 2)),
    "label in rank 3": (convolution_after_rank_3_transpose, np.full([1, 1, 3, 1], 2)),
    "dynamic where": (dynamic_where, [[1, 2], [-np.inf, -np.inf]]),
    "square transpose": (square_transpose, [1, 3, 2, 4]),
    "overwritten input": (overwritten_input, [11, 16]),
    "namesakes": (namesakes, [3]),
}
