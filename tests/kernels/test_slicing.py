from collections import Counter

import numpy as np
import pytest

from opulate.testing import check_operator

from .operands import (
    INT32_MAX,
    INT32_MIN,
    assert_refused,
    fixed,
    floats,
    i32,
    i64,
    onnx_result,
)

X = floats(3, 4, 5, 2)


def as_strided_slice(index):
    """The operands and masks in which TensorFlow writes a Python index."""
    rows, masks = [], Counter()
    for position, entry in enumerate(index):
        if isinstance(entry, slice):
            masks["begin_mask"] += (entry.start is None) << position
            masks["end_mask"] += (entry.stop is None) << position
            rows.append((entry.start or 0, entry.stop or 0, entry.step or 1))
        elif isinstance(entry, int):
            masks["shrink_axis_mask"] += 1 << position
            rows.append((entry, entry + 1, 1))
        else:
            masks["new_axis_mask" if entry is None else "ellipsis_mask"] += 1 << position
            rows.append((0, 0, 1))
    return list(i32(rows).T), masks


@pytest.mark.parametrize(
    "index",
    [
        np.s_[..., 1],
        np.s_[1, ..., None, ::-1],
        np.s_[0, 1, ..., 2, -1],
        np.s_[::-1, :1:-2, 3::-1],
        np.s_[1:99, -99:2],
        np.s_[2:1, None],
        np.s_[None, ..., None],
    ],
    ids=str,
)
def test_strided_slice_is_python_indexing(index):
    operands, masks = as_strided_slice(index)
    check_operator("StridedSlice", X, *map(fixed, operands), **masks, expected=X[index])
    check_operator("StridedSlice", X, *operands, **masks, expected=X[index])


def test_begin_mask_applies_to_a_shrunk_axis():
    operands = fixed([2]), fixed([3]), fixed([1])
    check_operator("StridedSlice", X, *operands, begin_mask=1, shrink_axis_mask=1, expected=X[0])


@pytest.mark.parametrize("seed", range(12))
def test_strided_slice_with_axes_agrees_with_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    begin = rng.integers(-3, 6, 2)
    end = rng.choice([INT32_MIN, -3, -1, 0, 2, 4, INT32_MAX - 1], 2)
    operands = begin, end, rng.choice([-4, 1, -2], 2, replace=False), rng.choice([-2, -1, 1, 3], 2)
    expected = onnx_result("Slice", X, *map(i64, operands))
    check_operator("StridedSlice", X, *map(fixed, operands), expected=expected)


def test_slice_with_reordered_and_partial_axes():
    begin, size = fixed([1, 2]), fixed([-1, 1])
    check_operator("SliceFusion", X, begin, size, axes=[2, 0], expected=X[2:3, :, 1:])


def test_crop_spreads_one_offset():
    reference = floats(1, 2, 3, 1)
    check_operator("Crop", X, reference, axis=-3, offsets=[1], expected=X[:, 1:3, 1:4, 1:])


def test_reverse_reads_the_input_only_without_the_attribute():
    check_operator("ReverseV2", X, fixed([-1]), expected=X[..., ::-1])
    check_operator("ReverseV2", X, fixed([-1]), axis=[0], expected=X[::-1])


def test_reverse_sequence():
    lengths = i64([3, 1, 2, 3])
    expected = onnx_result("ReverseSequence", X, lengths, batch_axis=1, time_axis=0)
    check_operator("ReverseSequence", X, lengths, batch_dim=1, seq_dim=0, expected=expected)


def test_refusals():
    one, two, five = fixed([1]), fixed([1, 1]), fixed([1] * 5)
    assert_refused("strides must not be 0", "StridedSlice", X, one, one, fixed([0]))
    assert_refused("equal lengths", "StridedSlice", X, one, two, one)
    assert_refused("too many", "StridedSlice", X, five, five, five)
    assert_refused("ellipsis_mask", "StridedSlice", X, two, two, two, ellipsis_mask=3)
    assert_refused("shrunk axis 0", "StridedSlice", X, fixed([3]), one, one, shrink_axis_mask=1)
    assert_refused("begin 1 and size 3", "SliceFusion", X, one, fixed([3]))
    assert_refused("does not fit", "Crop", X, X, offsets=[1])
    assert_refused("range 0 to 4", "ReverseSequence", X, i32([1, 5, 1]), seq_dim=1)
