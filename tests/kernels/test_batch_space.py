import numpy as np
import pytest

import opulate
from opulate.testing import check_operator, constant

from .spatial import (
    BACKENDS,
    convolve,
    normal,
    one_node,
    pair,
    quantized,
    refused,
    run,
    stored,
)

BLOCK_FIELDS = {"": "block_size", "ND": "block_shape"}


def check_in_form(op, suffix, form, x, block, edges, **options):
    rows = [edges[:2], edges[2:]]
    if form == "attributes":
        attrs = {BLOCK_FIELDS[suffix]: block, "crops" if op == "BatchToSpace" else "paddings": rows}
        return check_operator(op + suffix, x, attrs=attrs, **options)
    given = constant if form == "constants" else np.int32
    return check_operator(op + suffix, x, given(block), given(rows), **options)


@pytest.mark.parametrize("suffix", BLOCK_FIELDS)
@pytest.mark.parametrize("form", ["attributes", "constants", "inputs"])
@pytest.mark.parametrize("seed", range(5))
def test_each_inverts_the_other(suffix, form, seed):
    rng = np.random.default_rng(seed)
    x, block, (top, left) = normal(2, *pair(rng, 1, 7), 3), pair(rng, 1, 4), pair(rng, 0, 3)
    edges = top, -(top + x.shape[1]) % block[0], left, -(left + x.shape[2]) % block[1] + block[1]
    padded = np.pad(x, ((0, 0), edges[:2], edges[2:], (0, 0)))
    folded = np.concatenate([padded[:, i :: block[0], j :: block[1]] for i, j in np.ndindex(block)])
    check_in_form("SpaceToBatch", suffix, form, x, block, edges, expected=folded)
    check_in_form("BatchToSpace", suffix, form, folded, block, edges, expected=x)


def test_both_primitive_types_populate_alike():
    builder = opulate.Builder()
    x = builder.input("x", (6, 2, 2, 1))
    plain = builder.add("BatchToSpace", x, block_size=(2, 3), crops=[[0, 1], [2, 0]])
    nd = builder.add("BatchToSpaceND", x, block_shape=(2, 3), crops=[[0, 1, 2, 0]])
    first, second = opulate.load(builder.finish(plain, nd).to_bytes()).nodes
    assert first.params == second.params
    assert (first.params.block_shape, first.params.crops) == ((2, 3), (0, 1, 2, 0))


def test_inputs_win_over_attributes():
    operands = constant([4, 1]), constant([0, 0, 0, 0])
    y = check_operator(
        "BatchToSpace", normal(4, 1, 1, 1), *operands, block_size=(2, 2), crops=[[0] * 4]
    )
    assert y.shape == (1, 4, 1, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_around_a_convolution_they_dilate_it(backend):
    builder, x, weight = opulate.Builder(), normal(1, 6, 9, 2), normal(3, 3, 3, 2)
    y = builder.input("x", x.shape)
    y = builder.add("SpaceToBatchND", y, block_shape=(2, 3), paddings=[[2, 2], [3, 3]])
    y = builder.add("Conv2DFusion", y, weight)
    model = builder.finish(
        builder.add("BatchToSpaceND", y, block_shape=(2, 3), crops=[[0, 0], [0, 0]])
    )
    expected = convolve(x, weight, (1, 1), (2, 3), (2, 2, 3, 3), 1)
    np.testing.assert_allclose(run(model, x, backend=backend), expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantised_padding_is_the_zero_point(backend):
    x, attrs = stored((1, 1, 1, 1)), {"block_shape": (1, 2), "paddings": [[0, 0], [1, 0]]}
    model = one_node(
        "SpaceToBatchND", [quantized(x.shape, 0.5, 7)], quantized((), 0.5, 7), "QUANT_ALL", **attrs
    )
    assert run(model, x, backend=backend).ravel().tolist() == [7, x.item()]


@pytest.mark.parametrize(("suffix", "field"), BLOCK_FIELDS.items())
@pytest.mark.parametrize(
    ("block", "crops", "message"),
    [
        ((2, 2), None, "crops: required when the block is given"),
        ((2, 2), [[0, 0], [0]], "crops: expected 4 values, found 3"),
        ((2, 2), [[0, -1], [0, 0]], r"crops\[1\]"),
        ((2, 2), [[2, 2], [0, 0]], "leave nothing"),
        ((2, 2, 1), [[0] * 4], "{}: expected 2 values, found 3"),
        ((0, 2), [[0] * 4], r"{}\[0\]"),
        ((3, 1), [[0] * 4], "batch of 4 is not divisible"),
        (None, None, "no block"),
    ],
)
def test_refusals_name_the_field(suffix, field, block, crops, message):
    with refused(message.format(field)):
        check_operator(
            f"BatchToSpace{suffix}", normal(4, 2, 2, 1), attrs={field: block, "crops": crops}
        )
