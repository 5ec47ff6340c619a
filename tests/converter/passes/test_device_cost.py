"""Rewrites into forms that cost a device less."""

import numpy as np
import pytest

from support.forms import Draw
from support.onnx_text import check, floats
from support.passes import ops, optimized


def conv(d, x, channels, size=1, **attrs):
    weight = d.values([channels, size, size, x.shape[3] // attrs.get("group", 1)]) / 9
    return d.add("Conv2DFusion", x, weight, d.values([channels]), pad_mode="SAME", **attrs)


def shuffled(d, x):
    groups = d.add("Reshape", x, [2, 3, 3, 2, 8])
    return d.add("Reshape", d.add("Transpose", groups, [0, 1, 2, 4, 3]), [2, 3, 3, 16])


def shuffle_net(d, units):
    x = conv(d, d.x([2, 3, 3, 4]), 16, activation_type="RELU")
    for _ in range(units):
        kept, branch = d.builder.add_multi("Split", x, outputs=2, output_num=2, axis=3)
        x = shuffled(d, d.add("Concat", kept, conv(d, branch, 8, activation_type="RELU"), axis=3))
    return x


def test_shuffles_go_into_the_weights(d):
    x = shuffle_net(d, 3)
    pooled = d.add("MaxPoolFusion", conv(d, x, 16, 3, group=16), kernel_size=2)
    left = ops(optimized(d, conv(d, x, 5), conv(d, pooled, 5)))
    assert not {"Transpose", "Gather", "Reshape", "Split"} & set(left)


@pytest.mark.parametrize("seed", range(12))
def test_a_shuffle_stays_right_whatever_else_reads_it(seed):
    d = Draw(seed)
    x = shuffle_net(d, d.int(1, 2))
    readers = [
        lambda: x,
        lambda: d.add("Softmax", x),
        lambda: conv(d, d.add("Gather", x, d.ints(0, 15, 6), 3), 4),
        lambda: conv(d, d.add("Transpose", x, [0, 2, 1, 3]), 4),
        lambda: conv(d, d.add("Concat", x, x, axis=d.int(1, 3)), 4),
        lambda: conv(d, x, 4, group=2),
    ]
    optimized(d, conv(d, x, 3), readers[seed % len(readers)]())


@pytest.mark.parametrize(("group", "filters"), [(1, [4, 3, 2, 5]), (4, [4, 3, 2, 1])])
def test_a_transposed_convolution_of_stride_1_becomes_a_plain_one(d, group, filters):
    attrs = {"group": group, "dilation": (2, 1), "pad_mode": "PAD", "pad_list": [1, 3, 0, 1]}
    y = d.add("Conv2dTransposeFusion", d.x([2, 5, 6, 4]), d.values(filters), **attrs)
    assert ops(optimized(d, y)) == ["Conv2DFusion"]


@pytest.mark.parametrize(("middle", "count"), [(16, 1), (2, 2)])
def test_pointwise_convolutions_merge_unless_that_is_larger(d, middle, count):
    y = conv(d, conv(d, d.x([1, 3, 3, 16]), middle), 16, activation_type="RELU")
    assert len(optimized(d, y).nodes) == count


@pytest.mark.parametrize("is_on_keys", [False, True])
def test_attention_s_factor_goes_into_the_queries(d, is_on_keys):
    queries = d.add("MatMulFusion", d.x([1, 5, 8]), d.values([8, 8]), d.values([8]))
    queries = d.add("Transpose", d.add("Reshape", queries, [1, 5, 2, 4]), [0, 2, 1, 3])
    keys = d.x([1, 2, 4, 7])
    y = d.add("MatMulFusion", queries, keys * 0.5 if is_on_keys else keys)
    assert not {"MulFusion", "DivFusion"} & set(ops(optimized(d, y if is_on_keys else y / 2.0)))


@pytest.mark.parametrize(
    ("index", "is_block"),
    [
        (np.s_[:, 1:3], True),
        (np.s_[1:], True),
        (np.s_[:, :], True),
        (np.s_[:1, 1:3], False),
        (np.s_[:, ::-1], False),
    ],
)
def test_a_scatter_of_one_block_becomes_a_concat(d, index, is_block):
    rows = np.moveaxis(np.indices((2, 4), np.int32), 0, -1)[index]
    y = d.add("ScatterNdUpdate", d.x([2, 4, 3]), rows, d.x([*rows.shape[:2], 3]))
    assert ("ScatterNdUpdate" not in ops(optimized(d, -y))) == is_block


def test_a_narrow_gru_runs_both_ways_in_one_cell():
    model = check(
        'y, y1 = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>'
        "(x, w, r, b, , x1)",
        x=floats(40, 2, 4),
        x1=floats(2, 2, 3),
        w=floats(2, 9, 4),
        r=floats(2, 9, 3),
        b=floats(2, 18),
    )
    assert len(model.subgraphs) == 1 and ops(model).count("MatMulFusion") == 41
