import numpy as np
import pytest

from opulate.testing import check_operator

from .spatial import normal, refused


@pytest.mark.parametrize("mode", [None, "DCR", "CRD"])
@pytest.mark.parametrize("block", [1, 2, 3])
def test_depth_to_space_agrees_with_loops(mode, block):
    x, expected = normal(2, 3, 4, 5 * block**2), np.zeros((2, 3 * block, 4 * block, 5))
    for i, j, c in np.ndindex(block, block, 5):
        channel = (c * block + i) * block + j if mode == "CRD" else (i * block + j) * 5 + c
        expected[:, i::block, j::block, c] = x[..., channel]
    check_operator("DepthToSpace", x, block_size=block, mode=mode, expected=expected)


@pytest.mark.parametrize("block", [1, 2, 3])
def test_space_to_depth_inverts_it(block):
    x = normal(2, 3, 4, 5 * block**2)
    spread = check_operator("DepthToSpace", x, block_size=block)
    check_operator("SpaceToDepth", spread, block_size=block, expected=x)


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("DepthToSpace", {"block_size": 2}, "6 channels are not divisible"),
        ("DepthToSpace", {"block_size": 1, "mode": "RCD"}, "mode"),
        ("SpaceToDepth", {"block_size": 2}, "4x5 is not divisible"),
        ("SpaceToDepth", {"block_size": 0}, "block_size"),
    ],
)
def test_refusals_name_the_cause(op, attrs, message):
    with refused(message):
        check_operator(op, normal(1, 4, 5, 6), **attrs)
