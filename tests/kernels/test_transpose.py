import numpy as np
import pytest

import opulate
from opulate.graph import Tensor
from opulate.kernels.prepared import transpose
from opulate.testing import check_operator, constant

from .spatial import BACKENDS, normal, one_node, quantized, refused, run, stored


@pytest.mark.parametrize("seed", range(60))
def test_blocks_and_remainders_cover_everything(seed, monkeypatch):
    monkeypatch.setattr(transpose, "_BLOCK", 24)
    monkeypatch.setattr(transpose, "_BLOCK_WIDTH", 5)
    monkeypatch.setattr(transpose, "_SHORT_ROW", 3)
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 7, 11], rng.integers(1, 6))
    x, perm = np.arange(shape.prod(), dtype=np.float32).reshape(shape), rng.permutation(len(shape))
    backends = None if seed < 8 else []
    check_operator(
        "Transpose", x, constant(perm.tolist()), expected=x.transpose(perm), backends=backends
    )


@pytest.mark.parametrize("shape", [(1, 3, 150, 131), (1, 259, 17, 19), (1, 21, 32, 32)])
def test_large_images(shape):
    x = normal(*shape)
    check_operator("Transpose", x, constant([0, 2, 3, 1]), expected=x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("perm", "axes"),
    [
        ([-1, 0, -2], (2, 0, 1)),
        ([], (2, 1, 0)),
        ([0, 2, 3, 1], (0, 2, 1)),
        ([0, 3, 1, 2], (0, 2, 1)),
    ],
)
def test_other_ways_to_write_a_permutation(perm, axes):
    x = normal(2, 3, 4)
    check_operator("Transpose", x, np.array(perm, np.int32), expected=x.transpose(axes))


@pytest.mark.parametrize("perm", [[0, 0, 1], [0, 1], [0, 1, 3], [0, 1, -4]])
def test_what_is_no_permutation_is_refused(perm):
    with refused("perm must name each axis"):
        check_operator("Transpose", normal(2, 3, 4), constant(perm))


@pytest.mark.parametrize("backend", BACKENDS)
def test_into_a_bordered_buffer(backend):
    builder, x = opulate.Builder(), normal(1, 8, 50, 50)
    image = builder.add("Transpose", builder.input("x", x.shape), [0, 2, 3, 1])
    centre = np.pad(np.ones((8, 1, 1, 1)), ((0, 0), (1, 1), (1, 1), (0, 0)))
    model = builder.finish(builder.add("Conv2DFusion", image, centre, group=8, pad_mode="SAME"))
    np.testing.assert_array_equal(run(model, x, backend=backend), x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("zero_point", [0, 5])
def test_quantised_values_keep_their_meaning(zero_point, backend):
    x = stored((4, 6))
    inputs = [quantized(x.shape, 0.5), Tensor.constant([1, 0])]
    model = one_node("Transpose", inputs, quantized((), 0.5, zero_point), "QUANT_ALL")
    expected = (x.T.astype(int) + zero_point).clip(-128, 127)
    np.testing.assert_array_equal(run(model, x, backend=backend), expected)


@pytest.mark.parametrize(
    ("source", "target", "axes"),
    [
        ("NCHW", "NHWC", (0, 2, 3, 1)),
        ("NHWC", "NCHW", (0, 3, 1, 2)),
        ("NHWC", "NHWC", (0, 1, 2, 3)),
        ("HWCK", "KHWC", (3, 0, 1, 2)),
    ],
)
def test_format_transpose(source, target, axes):
    x = normal(2, 3, 4, 5)
    check_operator(
        "FormatTranspose", x, src_format=source, dst_format=target, expected=x.transpose(axes)
    )


@pytest.mark.parametrize("target", ["KCHW", "NC4HW4"])
def test_formats_must_name_the_same_axes(target):
    with refused("dst_format"):
        check_operator("FormatTranspose", normal(2, 3, 4, 5), dst_format=target)
