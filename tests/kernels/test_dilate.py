import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opulate.kernels.windows.dilate import dilate
from opulate.testing import check_operator

from .spatial import normal, refused


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=4))
def test_spreads_the_elements_with_zeros_between(axes):
    shape, strides = [n for n, _ in axes], [stride for _, stride in axes]
    x = np.arange(1, np.prod(shape) + 1, dtype=np.int16).reshape(shape)
    y = dilate(x, strides)
    assert (y.dtype, list(y.shape)) == (x.dtype, [(n - 1) * stride + 1 for n, stride in axes])
    assert np.count_nonzero(y) == x.size
    for index in np.ndindex(x.shape):
        assert y[tuple(np.multiply(index, strides))] == x[index]


def test_an_empty_axis_stays_empty():
    assert dilate(np.zeros((0, 2)), (3, 3)).shape == (0, 4)


@pytest.mark.parametrize("strides", [(2,), (2, 2, 2), (1, 0), (1, 1.5), 2])
def test_needs_one_positive_stride_for_each_axis(strides):
    with refused("strides: expected a positive one for each axis"):
        dilate(np.ones((2, 2)), strides)


def test_is_held_to_the_limits():
    with refused("over the limit"):
        dilate(np.ones((2, 2)), (2**30, 2**30))


@pytest.mark.parametrize("strides", [(2, 3), b"2,3"])
def test_the_operator(strides):
    expected = [[1, 9, 9, 2], [9, 9, 9, 9], [3, 9, 9, 4]]
    check_operator("Custom:Dilate", [[1, 2], [3, 4]], strides=strides, value=9, expected=expected)


def test_the_operator_checks_the_rank():
    with refused("strides"):
        check_operator("Custom:Dilate", normal(2, 2), strides=(2,))
