import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opulate.kernels.windows.border import fill_inner_border
from opulate.registry import Border
from opulate.testing import check_operator

from .spatial import normal, refused


@given(
    st.lists(st.integers(0, 6), min_size=2, max_size=4),
    st.builds(Border, *[st.integers(0, 7)] * 4),
    st.sampled_from([np.uint8, np.int16, np.int32, np.float32]),
)
def test_sets_the_border_and_nothing_else(shape, border, dtype):
    array = np.ones(shape, dtype)
    fill_inner_border(array, border, 9)
    height, width = shape[-2:]
    for row, column in np.ndindex(height, width):
        is_inside = (
            border.top <= row < height - border.bottom
            and border.left <= column < width - border.right
        )
        assert (array[..., row, column] == (1 if is_inside else 9)).all()


def test_an_empty_border_does_nothing():
    array = normal(3, 4)
    fill_inner_border(array, 0, np.nan)
    np.testing.assert_array_equal(array, normal(3, 4))


def test_works_in_place_on_a_view():
    whole = np.ones((5, 5))
    fill_inner_border(whole[1:4, 1:4], 1, -np.inf)
    assert np.isinf(whole).sum() == 8
    assert whole[2, 2] == whole[0, 0] == 1


@pytest.mark.parametrize(
    ("array", "border", "value", "message"),
    [
        (np.ones((2, 2)), (1, 1), 0, "four widths"),
        (np.ones((2, 2)), -1, 0, "none negative"),
        (np.ones((2, 2)), 0.5, 0, "four widths"),
        (np.ones(2), 1, 0, "not two axes"),
        (np.ones((2, 2), np.uint8), 1, 256, "uint8 cannot hold"),
        (np.ones((2, 2), np.int32), 1, np.nan, "int32 cannot hold"),
        (np.broadcast_to(1, (2, 2)), 1, 0, "writable"),
        ([[1]], 1, 0, "writable"),
    ],
)
def test_misuse_is_refused(array, border, value, message):
    with refused(message):
        fill_inner_border(array, border, value)


def test_the_operator_borders_the_height_and_width_of_an_image():
    x = normal(2, 4, 5, 3)
    expected = np.pad(x[:, 1:, :-2], ((0, 0), (1, 0), (0, 2), (0, 0)), constant_values=0.5)
    check_operator("Custom:FillInnerBorder", x, top=1, right=2, value=0.5, expected=expected)


def test_the_operator_borders_the_last_two_axes_of_anything_else():
    expected = [[7, 0], [7, 7]]
    check_operator(
        "Custom:FillInnerBorder",
        np.zeros((2, 2), np.int16),
        left=1,
        bottom=1,
        value=7,
        expected=expected,
    )
