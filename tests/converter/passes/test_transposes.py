import numpy as np
import pytest

import opulate
from support.forms import Draw
from support.passes import TO_NCHW, TO_NHWC, ops, optimized


def conv(d, x):
    """As an importer writes a convolution of an NCHW tensor."""
    weight = d.values([4, 1, 1, x.shape[1]]) / 9
    y = d.add("Conv2DFusion", d.add("Transpose", x, TO_NHWC), weight)
    return d.add("Transpose", y, TO_NCHW)


BETWEEN = {
    "residual": lambda d, x: d.add("AddFusion", x, conv(d, x)),
    "per channel": lambda d, x: d.add("Maximum", x, d.values([4, 1, 1])),
    "join": lambda d, x: d.add("Concat", x, d.add("Abs", x), axis=1),
    "split": lambda d, x: d.builder.add_multi("Split", x, outputs=2, output_num=2, axis=-3)[1],
    "mean": lambda d, x: d.add("ReduceFusion", x, [2, 3], mode="ReduceMean", keep_dims=True),
    "pad": lambda d, x: d.add("PadFusion", x, [[0, 0], [1, 0], [0, 2], [1, 1]]),
    "slice": lambda d, x: d.add("StridedSlice", x, [1, 0], [3, 9], [1, -1], [1, 2]),
    "gather": lambda d, x: d.add("Gather", x, [2, 0], [1]),
    "softmax": lambda d, x: d.add("Softmax", x, axis=1),
    "squeeze": lambda d, x: d.add("Unsqueeze", d.add("Abs", d.add("Squeeze", x, axis=0)), axis=0),
}


@pytest.mark.parametrize("step", BETWEEN.values(), ids=BETWEEN)
def test_no_transpose_is_left_between_convolutions(d, step):
    inner = ops(optimized(d, conv(d, step(d, conv(d, d.x([1, 3, 5, 6]))))))[1:-1]
    assert "Transpose" not in inner


def test_a_channel_shuffle_needs_no_transpose_of_its_own(d):
    groups = d.add("Reshape", conv(d, d.x([2, 3, 5, 6])), [2, 2, 2, 5, 6])
    shuffled = d.add("Reshape", d.add("Transpose", groups, [0, 2, 1, 3, 4]), [2, 4, 5, 6])
    assert "Transpose" not in ops(optimized(d, conv(d, shuffled)))[1:-1]


def test_sinking_does_not_multiply_transposes(d):
    x = d.add("Transpose", d.x([2, 3, 4]), [2, 0, 1])
    assert ops(optimized(d, d.add("Abs", x), d.add("Sin", x))).count("Transpose") == 1


def test_a_product_takes_in_a_swap_of_the_last_axes(d):
    b = d.add("Transpose", d.x([2, 5, 4]), [0, 2, 1])
    assert ops(optimized(d, d.add("MatMulFusion", d.x([2, 3, 4]), b))) == ["MatMulFusion"]


def test_a_long_chain_cancels_without_recursion(d):
    y = d.x([2, 3])
    for _ in range(520):
        y = d.add("Sin", d.add("Transpose", y, [1, 0]))
    assert "Transpose" not in ops(optimized(d, y))


def random_step(d, tensors):
    x, other = d.pick(*tensors[-2:]), d.pick(*tensors)
    shape, rank = list(x.shape), len(x.shape)
    axis, split = d.axis(shape), d.int(0, rank - 1)
    return d.pick(
        *[lambda: d.add("Transpose", x, d.rng.permutation(rank))] * 6,
        lambda: d.add("Sin", x),
        lambda: d.add("SubFusion", d.values(d.broadcastable(shape)), x),
        lambda: d.add("AddFusion", x, other),
        lambda: d.add("Concat", x, d.pick(x, other), axis=axis),
        lambda: d.add("ReduceFusion", x, d.axes(shape)[:2], mode="ReduceSum", keep_dims=d.flag()),
        lambda: d.add("Unsqueeze", x, axis=d.axes([*shape, 1, 1])[:2]),
        lambda: d.add("Squeeze", x, axis=axis),
        lambda: d.add("Reshape", x, [*shape[:split], -1, *shape[split + 2 :]]),
        lambda: d.add(
            "Reshape", x, [*shape[:split], *d.pick([2, -1], [-1, 2], [1, -1]), *shape[split + 1 :]]
        ),
        lambda: d.add("Gather", x, d.pick(0, [0, -1], [[0]]), [axis]),
        lambda: d.add("PadFusion", x, [d.ints(0, 1, 2) for _ in shape]),
        lambda: d.add("TileFusion", x, d.ints(1, 2, rank)),
        lambda: d.add("SliceFusion", x, [0] * rank, [d.int(1, e) for e in shape]),
        lambda: d.add("StridedSlice", x, [0] * rank, shape, d.ints(1, 2, rank)),
        lambda: d.add("Softmax", x, axis=axis),
    )()


def random_graph(seed):
    d = Draw(seed)
    tensors = [d.x([d.pick(1, 2, 2, 3, 4) for _ in range(d.int(2, 4))])]
    while len(tensors) < 12:
        try:
            y = random_step(d, tensors)
        except opulate.OpulateError:
            continue
        if 0 < len(y.shape) < 7 and np.prod(y.shape) < 5000:
            tensors.append(y)
    return d, [tensors[-1], d.pick(*tensors[1:-1])]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_values(seed):
    d, outputs = random_graph(seed)
    optimized(d, *outputs)
