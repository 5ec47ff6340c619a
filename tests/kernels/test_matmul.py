import numpy as np
import pytest

import opulate
from opulate.testing import check_operator, constant

from .spatial import BACKENDS, normal, refused

SHAPES = [
    ((3, 4), (4, 5)),
    ((2, 3, 4), (4, 19)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((4,), (4, 5)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
    ((3, 0), (0, 5)),
    ((0, 4), (4, 5)),
]


def flipped(x, is_flipped):
    return x.swapaxes(-1, -2).copy() if is_flipped and x.ndim > 1 else x


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_agrees_with_numpy(a_shape, b_shape, flip_a, flip_b):
    a, b = normal(*a_shape), normal(*b_shape, seed=1)
    bias = normal(b_shape[-1] if b.ndim > 1 else 1)
    expected = (a @ b + (bias if b.ndim > 1 else bias[0])).clip(0, 6)
    given = constant if flip_a == flip_b else np.asarray
    check_operator(
        "MatMulFusion", flipped(a, flip_a), given(flipped(b, flip_b)), given(bias),
        transpose_a=flip_a, transpose_b=flip_b, activation_type="RELU6", expected=expected,
        backends=[] if flip_a else None,
    )  # fmt: skip


def test_int32_is_exact():
    a = np.array([[2**24 + 1, 3]], np.int32)
    check_operator("MatMulFusion", a, np.array([[1], [2]], np.int32), expected=[[2**24 + 7]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "is_fed", "transpose_a"),
    [
        ((2, 1 << 16), (1 << 16, 2), False, False),
        ((2, 1 << 16), (2, 1 << 16), True, True),
        ((2, 256, 256), (2, 256, 256), False, False),
        ((2, 256, 256), (2, 256, 256), True, True),
        ((2, 256, 256), (2, 1, 256, 256), True, False),
    ],
)
def test_large_batches_are_split_only_where_that_is_right(
    a_shape, b_shape, is_fed, transpose_a, backend
):
    is_flat = len(a_shape) == 2 and transpose_a
    a, b, builder = normal(*a_shape), normal(*b_shape, seed=1), opulate.Builder()
    operands = builder.input("a", a_shape), builder.input("b", b_shape) if is_fed else b
    flips = {"transpose_a": transpose_a and not is_flat, "transpose_b": is_flat}
    model = builder.finish(y=builder.add("MatMulFusion", *operands, **flips))
    found = opulate.Session(model, backend).run([a, b][: 1 + is_fed])["y"]
    expected = flipped(a, flips["transpose_a"]).astype(float) @ flipped(b, is_flat)
    np.testing.assert_allclose(found, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (normal(2, 3), normal(4, 5), "inner dimensions are 3 and 4"),
        (normal(2, 2, 3), normal(3, 3, 5), "do not broadcast"),
        (normal(), normal(1, 1), "scalar"),
        (normal(1, 1), np.ones((1, 1), np.int32), "float32 and int32"),
        (np.ones((1, 1), np.int8), np.ones((1, 1), np.int8), "quantisation scales"),
    ],
)
def test_refusals_name_the_cause(a, b, message):
    with refused(message):
        check_operator("MatMulFusion", a, b)


@pytest.mark.parametrize(
    ("shape", "axis", "result"),
    [
        ((2, 3, 12), None, (6, 5)),
        ((4, 3, 2), None, (2, 5)),
        ((2, 3, 4), 1, (2, 5)),
        ((2, 3, 12), 2, (2, 3, 5)),
        ((2, 3, 12), -1, (2, 3, 5)),
        ((3, 4), 0, (5,)),
    ],
)
def test_full_connection(shape, axis, result):
    x, weight, bias = normal(*shape), normal(5, 12), normal(5)
    expected = (x.reshape(-1, 12) @ weight.T + bias).reshape(result)
    attrs = {"has_bias": True, "use_axis": axis is not None, "axis": axis or 0}
    check_operator(
        "FullConnection", x, constant(weight), constant(bias), expected=expected, **attrs
    )


@pytest.mark.parametrize(
    ("shape", "attrs", "message"),
    [
        ((2, 4), {"has_bias": True}, "has_bias is True, but the node has no bias"),
        ((2, 3), {}, "does not make rows of 4"),
        ((2, 4, 2), {"use_axis": True, "axis": 1}, "from axis 1"),
        ((2, 4), {"use_axis": True, "axis": 3}, "axis 3 is out of range"),
    ],
)
def test_full_connection_refusals(shape, attrs, message):
    with refused(message):
        check_operator("FullConnection", normal(*shape), normal(5, 4), **attrs)
