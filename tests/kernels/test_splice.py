import numpy as np
import pytest

from opulate.testing import check_operator, constant

from .spatial import normal, refused


def joined(x, frames):
    return np.stack([np.concatenate([x[:, i] for i in group], axis=1) for group in frames], axis=1)


def test_splice_follows_the_indexes_in_every_sample():
    x, frames = normal(2, 5, 3), [(0, 2), (1, 3), (4, 4)]
    attrs = {"context": (-1, 1), "forward_indexes": sum(frames, ()), "output_dim": 6}
    check_operator("Splice", x, expected=joined(x, frames), **attrs)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("NO_ACTIVATION", lambda y: y),
        ("SIGMOID", lambda y: 1 / (1 + np.exp(-y))),
        ("TANH", np.tanh),
    ],
)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_affine(activation, formula, transpose_b):
    x, weight, bias = normal(2, 6, 3), normal(9, 4), normal(4)
    expected = formula(joined(x, [(r, r + 2, r + 3) for r in range(3)]) @ weight + bias)
    check_operator(
        "Affine", x, constant(weight.T if transpose_b else weight), bias, expected=expected,
        context=(-2, 0, 1), output_dim=9, activation_type=activation, transpose_b=transpose_b,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"forward_indexes": (0, 5)}, "5 is out of range for 5 frames"),
        ({"forward_indexes": (0, 1, 2)}, "forward_indexes: expected a multiple"),
        ({"output_dim": 5}, "output_dim is 5"),
        ({"context": ()}, "context"),
    ],
)
def test_splice_refusals(attrs, message):
    attrs = {"context": (0, 1), "forward_indexes": (0, 1), "output_dim": 6} | attrs
    with refused(message):
        check_operator("Splice", normal(1, 5, 3), **attrs)


def test_affine_needs_enough_frames():
    with refused("longer than the 2 frames"):
        check_operator("Affine", normal(1, 2, 3), normal(6, 4), context=(-1, 1), output_dim=6)
