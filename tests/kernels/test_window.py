import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opulate.kernels.windows.window import Dimension, Window

from .spatial import refused

dimensions = st.builds(
    lambda start, length, step: Dimension(start, start + length, step),
    st.integers(0, 3), st.integers(0, 9), st.integers(1, 4),
)  # fmt: skip
windows = st.lists(dimensions, min_size=1, max_size=3).map(lambda each: Window(*each))


def visits(parts, window):
    """How many times the tiles of `parts` cover each element."""
    counts = np.zeros([d.end + 1 for d in window], int)
    for part in parts:
        for tile in part.tiles():
            counts[tile] += 1
    return counts


def once(window):
    counts = np.zeros([d.end + 1 for d in window], int)
    counts[window.index] = 1
    return counts


@given(windows, st.integers(0, 2), st.integers(1, 12))
def test_split_windows_cover_their_window_exactly_once(window, axis, count):
    axis %= len(window)
    parts = window.split(axis, count)
    np.testing.assert_array_equal(visits(parts, window), once(window))
    each, longer = divmod(window[axis].count, count)
    assert [part[axis].count for part in parts] == [each + 1] * longer + [each] * (count - longer)


@given(windows, st.integers(0, 3))
def test_slices_cover_their_window_exactly_once(window, rank):
    rank = min(rank, len(window))
    slices = list(window.slices(rank))
    np.testing.assert_array_equal(visits(slices, window), once(window))
    assert all(set(part.shape[: len(window) - rank]) <= {1} for part in slices)


def test_sliding_runs_in_row_major_order():
    window = Window.over((2, 2, 5))
    assert window.first_slice(1) == Window(Dimension(0, 1), Dimension(0, 1), Dimension(0, 5))
    assert [(s[0].start, s[1].start) for s in window.slices(1)] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_counts_and_shape():
    window = Window.over((10, 7), steps=(4, 1))
    assert (window[0], window.shape, window.count) == (Dimension(0, 12, 4), (3, 7), 21)
    window.validate()


@pytest.mark.parametrize("dimension", [Dimension(3, 2), Dimension(0, 5, 2)])
def test_validate_refuses_partial_and_backward_steps(dimension):
    with refused("axis 1 of the window"):
        Window(Dimension(), dimension).validate()


def test_shift_and_adjust():
    window = Window(Dimension(2, 8, 2))
    assert window.shift(0, -1)[0] == Dimension(1, 7, 2)
    assert window.adjust(0, start=2, end=-2)[0] == Dimension(4, 6, 2)


def test_shifting_dimensions_drops_the_innermost():
    assert Window.over((2, 3, 4)).shift_dimensions(1).shape == (1, 2, 3)


@pytest.mark.parametrize(
    ("before", "factor", "after"), [((2, 9, 2), 2, (4, 20, 4)), ((0, 10, 4), 0.5, (0, 6, 2))]
)
def test_scale_rounds_the_end_up_to_a_whole_step(before, factor, after):
    assert Window(Dimension(*before)).scale(0, factor)[0] == Dimension(*after)


def test_only_whole_dimensions_collapse():
    whole = Window.over((4, 3, 5))
    part = whole.split(0, 2)[1]
    assert part.collapse(whole) == Window(Dimension(30, 60))
    assert part.collapse(whole, 1) == Window(Dimension(2, 4), Dimension(0, 15))
    assert whole.collapse(whole, 0, 1).shape == (12, 5)
    for broken in whole.split(2, 2)[0], whole.shift(1, 1), Window.over((4, 3, 5), (1, 1, 5)):
        assert broken.collapse(whole) == broken


def test_a_broadcast_dimension_stays_put():
    window = Window.over((4, 6, 5)).broadcast((1, 5))
    assert [d.is_broadcast for d in window] == [True, True, False]
    assert window.shift(1, 3) == window.scale(1, 2) == window
    assert window.split(1, 2) == [window, window]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda w: Dimension(0, 4, 0),
        lambda w: Window.over((2, 2), (1,)),
        lambda w: w.split(0, 0),
        lambda w: w.split(2, 1),
        lambda w: w.collapse(w, 3),
        lambda w: w.scale(0, 0.1),
        lambda w: w.shift_dimensions(3),
        lambda w: w.broadcast((1, 1, 1)),
        lambda w: w.first_slice(3),
    ],
)
def test_misuse_is_refused(misuse):
    with refused("window|step"):
        misuse(Window.over((4, 4)))
