import math

import numpy as np
import pytest

from opulate.graph import Tensor
from opulate.testing import check_operator
from support.device import needs_device, run_on_device

from .spatial import BOUNDS, normal, one_node, pair, refused, run, same_pads

POOLS = {"MaxPoolFusion": np.max, "AvgPoolFusion": np.mean}
each_pool = pytest.mark.parametrize("op", POOLS)


def pool(op, x, kernel, stride, pads, rounding=math.floor):
    room = [x.shape[1 + a] + pads[2 * a] + pads[2 * a + 1] - kernel[a] for a in (0, 1)]
    y = np.zeros((len(x), *(rounding(room[a] / stride[a]) + 1 for a in (0, 1)), x.shape[3]))
    for row, column in np.ndindex(y.shape[1:3]):
        top, left = row * stride[0] - pads[0], column * stride[1] - pads[2]
        block = x[:, max(top, 0) : top + kernel[0], max(left, 0) : left + kernel[1]]
        empty = np.finfo(np.float32).min if op == "MaxPoolFusion" else 0
        y[:, row, column] = POOLS[op](block, axis=(1, 2)) if block.size else empty
    return y


@each_pool
@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_loops(op, seed):
    rng = np.random.default_rng(seed)
    x, kernel, stride = normal(2, *pair(rng, 7, 11), 5) - 1, pair(rng, 1, 7), pair(rng, 1, 3)
    mode, rounding = ["PAD", "VALID", "SAME"][seed % 3], ["FLOOR", "CEIL"][seed % 2]
    pads = tuple(int(rng.integers(k)) for k in kernel for _ in range(2))
    activation = str(rng.choice(list(BOUNDS)))
    if mode == "SAME":
        expected = pool(op, x, kernel, stride, same_pads(x.shape[1:3], kernel, stride))
    else:
        expected = pool(op, x, kernel, stride, pads, getattr(math, rounding.lower()))
    check_operator(
        op, x, kernel_size=kernel, strides=stride, pad=pads, pad_mode=mode, round_mode=rounding,
        activation_type=activation, expected=expected.clip(*BOUNDS[activation]),
        backends=None if seed < 6 else [],
    )  # fmt: skip


@each_pool
def test_a_window_wholly_in_padding(op):
    x, pads = normal(1, 4, 4, 2), (0, 1, 0, 1)
    expected = pool(op, x, (2, 2), (2, 2), pads, math.ceil)
    assert expected.shape == (1, 3, 3, 2)
    check_operator(
        op, x, kernel_size=(2, 2), strides=(2, 2), pad=pads, round_mode="CEIL", expected=expected
    )


@each_pool
def test_global_ignores_the_window(op):
    x = normal(2, 9, 6, 3)
    attrs = {"global": True, "kernel_size": (0, 0), "pad": (1, 1, 1, 1)}
    check_operator(op, x, attrs=attrs, expected=POOLS[op](x, axis=(1, 2), keepdims=True))


def test_the_mean_of_a_large_image_keeps_its_precision():
    x = np.full((1, 600, 600, 2), 0.1, np.float32)
    check_operator("AvgPoolFusion", x, attrs={"global": True}, expected=x[:, :1, :1], atol=0)


@each_pool
def test_a_window_larger_than_the_image_gives_one_result(op):
    x = normal(1, 5, 7, 2)
    expected = POOLS[op](x[:, :, :6], axis=(1, 2), keepdims=True)
    check_operator(op, x, kernel_size=(6, 6), strides=(2, 2), expected=expected)


@needs_device
@each_pool
@pytest.mark.parametrize(("kernel", "stride"), [(6, 2), (9, 1), ((8, 2), 2)])
def test_large_windows_are_the_devices(op, kernel, stride):
    x = normal(1, 5, 7, 2)
    model = one_node(op, [Tensor("x", x.shape)], Tensor(), kernel_size=kernel, strides=stride)
    np.testing.assert_allclose(run(model, x), run_on_device(model, [x])[0], atol=1e-5)


@pytest.mark.parametrize("least", [np.float32(-np.inf), np.int32(-(2**31))])
def test_padding_never_wins_a_maximum(least):
    x = np.full((1, 2, 2, 1), least)
    check_operator(
        "MaxPoolFusion", x, kernel_size=(3, 3), strides=(1, 1), pad_mode="SAME", expected=x
    )


def test_editing_keeps_the_global_flag():
    model = one_node("AvgPoolFusion", [Tensor("x", (1, 2, 2, 1))], Tensor(), global_=True)
    assert model.nodes[0].params.to_attrs("AvgPoolFusion")["global"] is True


@each_pool
@pytest.mark.parametrize(
    ("shape", "attrs", "message"),
    [
        ((1, 4, 4, 1), {"strides": (0, 1)}, "strides"),
        ((1, 4, 4, 1), {"kernel_size": (2,)}, "kernel_size: should have 2 values"),
        ((1, 4, 4, 1), {"pad": (0, 0, -1, 0)}, "pad"),
        ((1, 4, 4, 1), {"kernel_size": (2**30, 2**30)}, "over the limit"),
        ((4, 4, 1), {}, "rank 4"),
        ((1, 0, 4, 1), {}, "no pixels"),
    ],
)
def test_refusals_name_the_cause(op, shape, attrs, message):
    with refused(message):
        check_operator(op, normal(*shape), **{"kernel_size": (2, 2), "strides": (1, 1)} | attrs)
