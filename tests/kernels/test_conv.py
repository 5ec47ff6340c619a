import numpy as np
import pytest

import opulate
from opulate.graph.infer.calls import infer_model
from opulate.kernels.prepared import filters
from opulate.testing import check_operator, constant

from .spatial import BACKENDS, BOUNDS, convolve, normal, pair, refused, run, same_pads

UNIT = {"stride": (1, 1), "dilation": (1, 1), "group": 1}
# Groups, and the input and output channels of each.
CHANNELS = [
    (1, 3, 5),
    (1, 17, 19),
    (1, 1, 2),
    (6, 1, 1),
    (19, 1, 1),
    (3, 1, 2),
    (2, 1, 9),
    (2, 3, 4),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    group, depth, each = CHANNELS[seed % len(CHANNELS)]
    kernel, stride, dilation = pair(rng, 1, 4), pair(rng, 1, 3), pair(rng, 1, 2)
    x = normal(int(rng.integers(1, 3)), *pair(rng, 7, 10), group * depth, seed=seed)
    mode, pads = rng.choice(["PAD", "SAME", "VALID"]), pair(rng, 0, 3) + pair(rng, 0, 3)
    attrs = {"stride": stride, "dilation": dilation, "group": group, "pad_list": pads}
    attrs |= {"pad_mode": str(mode), "activation_type": str(rng.choice(list(BOUNDS)))}
    if mode == "SAME":
        pads = same_pads(x.shape[1:3], kernel, stride, dilation)
    weight, bias = normal(group * each, *kernel, depth), normal(group * each)
    return x, weight, bias, attrs, (stride, dilation, pads, group)


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_loops(seed):
    x, weight, bias, attrs, geometry = random_case(seed)
    expected = (convolve(x, weight, *geometry) + bias).clip(*BOUNDS[attrs["activation_type"]])
    given = np.asarray if seed % 7 == 6 else constant
    check_operator(
        "Conv2DFusion", x, given(weight), given(bias), expected=expected, atol=1e-4, **attrs
    )


@pytest.mark.parametrize("tile_bytes", [1, 300, 3000])
@pytest.mark.parametrize("seed", range(30, 46))
def test_tiles_of_any_size_give_the_same(seed, tile_bytes, monkeypatch):
    monkeypatch.setattr(filters, "_TILE_BYTES", tile_bytes)
    monkeypatch.setattr(filters, "_ROWS_THAT_REPAY_BLAS", 1)
    x, weight, _, attrs, geometry = random_case(seed)
    expected = convolve(x, weight, *geometry).clip(*BOUNDS[attrs["activation_type"]])
    check_operator(
        "Conv2DFusion", x, constant(weight), expected=expected, atol=1e-4, backends=[], **attrs
    )


@pytest.mark.parametrize("seed", range(8))
def test_adder_sums_distances(seed):
    x, weight, bias, attrs, geometry = random_case(seed)
    expected = convolve(x, weight, *geometry, term=lambda a, b: -abs(a - b)) + bias
    attrs["activation_type"] = "NO_ACTIVATION"
    check_operator("AdderFusion", x, constant(weight), bias, expected=expected, **attrs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_readers_of_one_buffer_each_fill_its_border(backend):
    builder, first, second = opulate.Builder(), normal(4, 1, 1, 3), normal(4, 5, 3, 1)
    shared = builder.add("Conv2DFusion", builder.input("x", (2, 6, 7, 3)), first)
    peaks = builder.add("MaxPoolFusion", shared, kernel_size=3, strides=1, pad_mode="SAME")
    wide = builder.add("Conv2DFusion", shared, second, group=4, pad_mode="SAME")
    plain = builder.add("Conv2DFusion", shared, np.eye(4).reshape(4, 1, 1, 4))
    session = opulate.Session(builder.finish(peaks, wide, plain), backend)
    for seed in range(2):
        x = normal(2, 6, 7, 3, seed=seed)
        inner = x @ first[:, 0, 0].T
        padded = np.pad(inner, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
        expected = [
            np.max([padded[:, i : i + 6, j : j + 7] for i, j in np.ndindex(3, 3)], axis=0),
            convolve(inner, second, (1, 1), (1, 1), (2, 2, 1, 1), 4),
            inner,
        ]
        for found, wanted in zip(session.run([x]).values(), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_long_filter_over_a_signal():
    x, taps = normal(1, 1, 400, 1), normal(1, 1, 101, 1)
    expected = np.correlate(x.ravel(), taps.ravel()).reshape(1, 1, -1, 1)
    check_operator("Conv2DFusion", x, constant(taps), expected=expected, atol=1e-4, **UNIT)


def test_an_empty_batch():
    weight = constant(normal(2, 3, 3, 3))
    check_operator("Conv2DFusion", normal(0, 5, 5, 3), weight, expected=normal(0, 3, 3, 2), **UNIT)


def test_a_large_batch_runs_by_samples():
    builder, x, weight = opulate.Builder(), normal(3, 64, 64, 16), normal(16, 1, 1, 16)
    model = builder.finish(builder.add("Conv2DFusion", builder.input("x", x.shape), weight))
    (site,) = infer_model(model).sites.values()
    assert site.params.keeps_samples_apart(site)
    assert site.params.flops(site) == 2 * x.size * 16
    np.testing.assert_allclose(run(model, x), x @ weight[:, 0, 0].T, atol=1e-4)


@pytest.mark.parametrize(
    ("weight", "attrs", "message"),
    [
        ((2, 3, 3, 4), {"stride": (1, 0)}, r"stride\[1\]: should be greater than 0"),
        ((2, 3, 3, 4), {"dilation": (1,)}, "dilation: should have 2 values"),
        ((2, 3, 3, 4), {"pad_list": (0, -1, 0, 0)}, "pad_list"),
        ((2, 3, 3, 4), {"activation_type": "TANH"}, "activation_type"),
        ((3, 3, 3, 1), {"group": 3}, "group 3 does not divide the 4 channels"),
        ((3, 3, 3, 2), {"group": 2}, "3 output channels"),
        ((2, 3, 3, 3), {}, "x has 4 channels"),
        ((2, 3, 4), {}, "the weight must have rank 4"),
        ((2, 0, 3, 4), {}, "the weight is empty"),
        ((2, 3, 3, 4), {"dilation": (3, 1)}, "the kernel spans 7x3, more than the 5x5 input"),
        ((2, 3, 3, 4), {"pad_list": (2**30,) * 4, "stride": (2**30,) * 2}, "over the limit"),
    ],
)
def test_refusals_name_the_cause(weight, attrs, message):
    with refused(message):
        check_operator(
            "Conv2DFusion", normal(1, 5, 5, 4), constant(normal(*weight)), **UNIT | attrs
        )


def test_a_bias_must_fit():
    with refused("bias must have one value for each of 2"):
        check_operator("Conv2DFusion", normal(1, 5, 5, 4), normal(2, 1, 1, 4), normal(3), **UNIT)


@pytest.mark.parametrize(
    ("shape", "filters", "pads"),
    [
        ((1, 14, 14, 32), 33, (1, 1, 1, 1)),
        ((3, 19, 21, 35), 32, (0, 2, 0, 0)),
        ((1, 7, 300, 32), 32, (0, 0, 3, 1)),
        ((2, 41, 39, 32), 32, (1, 1, 1, 1)),
    ],
)
def test_winograd_keeps_float32_accuracy(shape, filters, pads):
    x, weight, bias = normal(*shape), normal(filters, 3, 3, shape[3]) / 17, normal(filters)
    padded = np.pad(x.astype(float), ((0, 0), pads[:2], pads[2:], (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = (np.tensordot(patches, weight, ((4, 5, 3), (1, 2, 3))) + bias).clip(0)
    attrs = UNIT | {"pad_list": pads, "activation_type": "RELU"}
    check_operator(
        "Conv2DFusion", x, constant(weight), constant(bias), expected=expected, atol=2e-5, **attrs
    )
