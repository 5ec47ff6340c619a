"""Gathering, scattering and sparse tensors."""

import numpy as np
import pytest

from opulate.testing import check_operator

from .operands import NAN, assert_refused, f32, fixed, floats, i32, i64, onnx_result

X = floats(3, 4, 5)
NO_ROWS = np.zeros((0, 2), np.int32)


@pytest.mark.parametrize("axis", [0, -2, -1])
@pytest.mark.parametrize("indices", [i32(-3), i64([[2, 0], [-1, 2]]), i32([])])
def test_gather(indices, axis):
    expected = onnx_result("Gather", X, indices, axis=axis)
    check_operator("Gather", X, indices, fixed(axis), expected=expected)


def test_gather_truncates_float_indices():
    check_operator("Gather", X, f32([2.5, 0]), fixed(0), expected=X[[2, 0]])
    assert_refused("not finite", "Gather", X, f32([NAN]), fixed(0))


@pytest.mark.parametrize("indices", [i64([1, -1, 2]), i64([[[0, 3]], [[-1, 0]]])])
def test_gather_nd(indices):
    check_operator("GatherNd", X, indices, expected=onnx_result("GatherND", X, indices))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_with_indices_smaller_than_the_data(axis):
    indices, updates = i32([[[0, -1], [2, 1]]]), floats(1, 2, 2)
    gathered = onnx_result("GatherElements", X, indices, axis=axis)
    check_operator("GatherD", X, fixed(axis), indices, expected=gathered)
    scattered = onnx_result("ScatterElements", X, indices, updates, axis=axis)
    check_operator("ScatterElements", X, indices, updates, axis=axis, expected=scattered)


def test_embedding_lookup_limits_the_norm():
    tables = f32([[3, 4], [0, 0]]), f32([[0.3, 0.4]])
    expected = f32([[0.3, 0.4], [1.2, 1.6], [0, 0]])
    check_operator("EmbeddingLookupFusion", *tables, i32([2, 0, 1]), max_norm=2, expected=expected)


def test_scatter_with_repeated_coordinates():
    indices, updates = i64([[0, 1], [2, -1], [0, 1]]), floats(3, 5)
    added, replaced = np.zeros_like(X), X.copy()
    for (i, j), update in zip(indices, updates, strict=True):
        added[i, j] += update
        replaced[i, j] = update
    check_operator("ScatterNd", indices, updates, fixed(X.shape), expected=added)
    check_operator("TensorScatterAdd", X, indices, updates, expected=X + added)
    check_operator("ScatterNdUpdate", X, indices, updates, expected=replaced)


def test_scatter_of_nothing():
    check_operator("ScatterNdUpdate", X, NO_ROWS, floats(0, 5), expected=X)


def test_segment_sums():
    x, ids = i32([[[1], [2]], [[4], [8]]]), i32([[2, -1], [0, 2]])
    check_operator("UnsortedSegmentSum", x, ids, fixed(4), expected=i32([[4], [0], [9], [0]]))
    rows, segments = i32([0, 2, 2]), i32([1, 1, 3])
    check_operator("SparseSegmentSum", f32([1, 2, 4]), rows, segments, expected=f32([0, 5, 0, 4]))


@pytest.mark.parametrize("x", [X > 1, X.round(), np.zeros((2, 3), np.int32)])
def test_non_zero(x):
    check_operator("NonZero", x, expected=onnx_result("NonZero", x))


@pytest.mark.parametrize(
    ("indices", "shape", "values", "expected"),
    [
        ([[0, 1], [1, 2]], [2, 3], [1, 2], [[9, 1, 9], [9, 9, 2]]),
        ([0, 2], [4], 5, [5, 9, 5, 9]),
        (1, [2], 5, [9, 5]),
    ],
)
def test_sparse_to_dense(indices, shape, values, expected):
    operands = i32(indices), fixed(shape), f32(values), f32(9)
    check_operator("SparseToDense", *operands, expected=f32(expected))


def test_sparse_reshape_infers_an_extent():
    operands = i64([[0, 5], [1, 2]]), i64([2, 6]), i64([-1, 4])
    check_operator("SparseReshape", *operands, outputs=2, expected=[[[1, 1], [2, 0]], [3, 4]])


def test_fill_empty_rows_of_unsorted_entries():
    operands = i32([[2, 1], [0, 1], [2, 0]]), f32([1, 2, 3]), i32([4, 3]), f32(9)
    indices = [[0, 1], [1, 0], [2, 1], [2, 0], [3, 0]]
    expected = [indices, f32([2, 9, 1, 3, 9]), [False, True, False, True], [2, 0, 3]]
    check_operator("SparseFillEmptyRows", *operands, outputs=4, expected=expected)


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_refused(index):
    message, x, one = f"index {index} is out of range", floats(3), f32([1])
    flat, nested = i32([index]), i32([[index]])
    assert_refused(message, "Gather", x, flat, fixed(0))
    assert_refused(message, "GatherNd", x, nested)
    assert_refused(message, "GatherD", x, fixed(0), flat)
    assert_refused(message, "EmbeddingLookupFusion", x, flat)
    assert_refused(message, "ScatterNd", nested, one, fixed([3]))
    assert_refused(message, "ScatterNdUpdate", x, nested, one)
    assert_refused(message, "ScatterElements", x, flat, one)
    assert_refused(message, "SparseToDense", flat, fixed([3]), one, one)
    assert_refused(message, "SparseSegmentSum", x, flat, i32([0]))
    assert_refused(message, "SparseReshape", nested, i32([3]), i32([3, 1]))
    assert_refused(message, "SparseFillEmptyRows", nested, one, i32([3]), one)


def test_refusals():
    assert_refused("no coordinates", "GatherNd", X, i32([[0] * 4]))
    assert_refused(r"updates must have shape \[1, 5\]", "ScatterNdUpdate", X, i32([[0, 0]]), X)
    assert_refused("index 2", "UnsortedSegmentSum", floats(1), i32([2]), fixed(2))
    assert_refused("cannot reshape", "SparseReshape", NO_ROWS, i32([2, 3]), i32([4, -1]))
