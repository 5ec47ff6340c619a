import numpy as np
import pytest

from opulate.graph import Tensor
from opulate.testing import check_operator, constant
from support.device import needs_device, run_on_device

from .spatial import BOUNDS, normal, one_node, pair, refused, run, scatter

OP = "Conv2dTransposeFusion"
CHANNELS = [(1, 3, 5), (1, 5, 17), (4, 1, 1), (3, 1, 2), (2, 2, 3)]


@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_loops(seed):
    rng = np.random.default_rng(seed)
    group, depth, each = CHANNELS[seed % len(CHANNELS)]
    stride, dilation = pair(rng, 1, 3), pair(rng, 1, 3) if seed % 2 else (1, 1)
    pads, extra = pair(rng, 0, 2) + pair(rng, 0, 2), pair(rng, 0, 2)
    x, weight = (
        normal(2, *pair(rng, 5, 6), group * depth),
        normal(group * depth, *pair(rng, 1, 5), each),
    )
    bias, activation = normal(group * each), str(rng.choice(list(BOUNDS)))
    expected = scatter(x, weight, stride, dilation, pads, group, extra) + bias
    check_operator(
        OP, x, weight if seed % 7 == 6 else constant(weight), constant(bias),
        stride=stride, dilation=dilation, pad_list=pads, output_paddings=extra, group=group,
        activation_type=activation, expected=expected.clip(*BOUNDS[activation]), atol=1e-4,
        backends=None if seed < 10 else [],
    )  # fmt: skip


def test_valid_ignores_the_pads():
    x, weight = normal(1, 3, 4, 2), normal(2, 3, 3, 2)
    expected = scatter(x, weight, (2, 2), (1, 1), (0, 0, 0, 0), 1)
    attrs = {"stride": (2, 2), "dilation": (1, 1), "group": 1, "pad_list": (1, 1, 1, 1)}
    check_operator(OP, x, constant(weight), pad_mode="VALID", expected=expected, **attrs)


@needs_device
@pytest.mark.parametrize("pad_mode", ["SAME", "VALID", "PAD"])
@pytest.mark.parametrize(
    ("kernel", "stride", "extra"), [(1, 2, 0), (3, 2, 1), (4, 3, 0), (5, 1, 0)]
)
def test_pads_as_the_device_does(pad_mode, kernel, stride, extra):
    x = normal(1, 5, 7, 2)
    inputs = [Tensor("x", x.shape), constant(normal(2, kernel, kernel, 3))]
    attrs = {"stride": stride, "pad_mode": pad_mode, "pad_list": 1, "output_paddings": extra}
    model = one_node(OP, inputs, Tensor(), **attrs)
    np.testing.assert_allclose(run(model, x), run_on_device(model, [x])[0], atol=1e-4)


@pytest.mark.parametrize(
    ("weight", "attrs", "message"),
    [
        ((3, 2, 2, 4), {}, "x has 4 channels, but the weight"),
        ((4, 2, 2, 1), {"group": 3}, "group 3"),
        ((4, 2, 2, 1), {"pad_list": (2, 2, 0, 0)}, "leaves nothing"),
        ((4, 2, 2, 1), {"output_paddings": (1,)}, "output_paddings: should have 2 values"),
        ((4, 2, 2, 1), {"stride": (2**20, 2**20)}, "over the limit"),
    ],
)
def test_refusals_name_the_cause(weight, attrs, message):
    attrs = {"stride": (1, 1), "dilation": (1, 1), "group": 1} | attrs
    with refused(message):
        check_operator(OP, normal(1, 3, 3, 4), constant(normal(*weight)), **attrs)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 1, 0), (3, 1, 3), (6, 2, 1), (5, 2, 2)])
def test_phases_that_are_large_3x3_convolutions(kernel, stride, pad):
    x, weight = normal(1, 18, 17, 32), normal(32, kernel, kernel, 32) / 17
    size = [(extent - 1) * stride + kernel for extent in (18, 17)]
    expected = np.zeros((1, *size, 32))
    for i, j in np.ndindex(kernel, kernel):
        expected[:, i::stride, j::stride][:, :18, :17] += x @ weight[:, i, j].astype(float)
    expected = expected[:, pad : size[0] - pad, pad : size[1] - pad]
    attrs = {"stride": (stride, stride), "dilation": (1, 1), "group": 1, "pad_list": (pad,) * 4}
    check_operator(OP, x, constant(weight), expected=expected, atol=2e-5, **attrs)
