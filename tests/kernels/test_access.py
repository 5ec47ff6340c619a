import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opulate.kernels.windows.access import AccessWindow, TransposedAccessWindow
from opulate.kernels.windows.window import Dimension, Window
from opulate.registry import Border

from .spatial import refused

sizes, offsets, scales = st.integers(1, 4), st.integers(-3, 3), st.sampled_from([0.5, 1, 2, 3])
fields = {
    "width": sizes,
    "height": sizes,
    "x": offsets,
    "y": offsets,
    "scale_x": scales,
    "scale_y": scales,
}
accesses = st.builds(AccessWindow, **fields) | st.builds(TransposedAccessWindow, **fields)
shapes = st.tuples(st.integers(1, 12), st.integers(1, 12))
windows = st.builds(Window.over, shapes, st.tuples(sizes, sizes))
borders = st.builds(Border, *[st.integers(0, 3)] * 4)


def positions(window):
    return list(itertools.product(*(d.positions for d in window)))


def overhang(access, position, shape):
    """How far the block at one position sticks out at the top, right, bottom and left."""
    row, column = position[::-1] if isinstance(access, TransposedAccessWindow) else position
    top = math.floor(row * access.scale_y) + access.y
    left = math.floor(column * access.scale_x) + access.x
    return -top, left + access.width - shape[1], top + access.height - shape[0], -left


@given(accesses, windows, shapes)
def test_the_needed_border_is_the_least_that_holds_every_block(access, window, shape):
    overhangs = [overhang(access, position, shape) for position in positions(window)]
    border = access.needed_border(window, shape)
    assert list(border) == np.max(overhangs, axis=0).clip(0).tolist()
    assert access.shrink(window, shape, border) == window


@given(accesses, windows, shapes, borders)
def test_shrinking_keeps_just_the_steps_that_fit(access, window, shape, border):
    fitting = [
        p for p in positions(window) if np.less_equal(overhang(access, p, shape), border).all()
    ]
    shrunken = access.shrink(window, shape, border)
    shrunken.validate()
    assert positions(shrunken) == fitting


def test_the_valid_region_loses_undefined_borders():
    access, window = AccessWindow(width=4, height=1), Window.over((5, 10), (1, 4))
    source = Window.over((5, 10))
    assert access.valid_region(window, source) == source
    assert access.valid_region(window, source, Border(1, 2, 0, 3)) == Window(
        Dimension(1, 5), Dimension(3, 8)
    )


def test_the_valid_region_is_no_more_than_was_written():
    written = Window(Dimension(1, 3), Dimension(0, 4, 4))
    region = AccessWindow(width=4, height=1).valid_region(written, Window.over((5, 10)))
    assert region == Window(Dimension(1, 3), Dimension(0, 4))


def test_a_transposed_region_swaps_the_axes_and_their_borders():
    access, source = TransposedAccessWindow(width=2, height=4), Window.over((3, 6, 8))
    region = access.valid_region(Window.over((3, 6, 8), (1, 2, 4)), source, Border(top=1, right=2))
    assert region == Window(Dimension(0, 3), Dimension(0, 6), Dimension(1, 6))


def test_the_planes_of_an_nhwc_image():
    blur, shape = AccessWindow(width=3, height=5, x=-1, y=-2, axes=(1, 2)), (2, 8, 6, 3)
    assert blur.needed_border(Window.over(shape), shape) == Border(2, 1, 2, 1)
    assert blur.shrink(Window.over(shape), shape).shape == (2, 4, 4, 3)


@pytest.mark.parametrize("field", ["width", "height", "scale_x", "scale_y"])
def test_sizes_and_scales_must_be_positive(field):
    with refused(field):
        AccessWindow(**{"width": 1, "height": 1, field: 0})
