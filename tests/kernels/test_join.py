import numpy as np
import pytest

from opulate.testing import check_operator

from .operands import assert_refused, f32, fixed, floats, i32, i64, onnx_result


def test_concat_with_an_empty_part():
    parts = floats(2, 1), floats(2, 0), floats(2, 3)
    check_operator("Concat", *parts, axis=-1, expected=onnx_result("Concat", *parts, axis=-1))


def test_integers_of_two_widths_join():
    check_operator("Concat", i32([1]), i64([2**40]), expected=i64([1, 2**40]))
    check_operator("Stack", i32(1), i64(2**40), expected=i64([1, 2**40]))


def test_unstack_to_scalars():
    check_operator("Unstack", f32([1, 2]), outputs=2, expected=[f32(1), f32(2)])


@pytest.mark.parametrize(
    ("operands", "sizes"), [([], [-1, 0, 4]), ([[2, 0, 4]], []), ([[2, 0, -1]], [1, 1, 4])]
)
def test_split(operands, sizes):
    x = floats(3, 6)
    attrs = {"axis": -1, "size_splits": sizes, "output_num": 3}
    expected = np.split(x, [2, 2], axis=1)
    check_operator("Split", x, *map(i32, operands), **attrs, outputs=3, expected=expected)


@pytest.mark.parametrize(
    ("multiples", "dims", "repeats"),
    [
        ([2, 3], [1, 0], (3, 2)),
        ([2], [-1], (1, 2)),
        ([2], [], (2, 1)),
        ([2, 1, 3], [], (2, 1, 3)),
        ([0, 2], [], (0, 2)),
    ],
)
def test_tile(multiples, dims, repeats):
    x = floats(2, 3)
    check_operator("TileFusion", x, fixed(multiples), dims=dims, expected=np.tile(x, repeats))


@pytest.mark.parametrize(
    ("shape", "result"), [([2, -1, 4], (2, 3, 4)), ([4], (3, 4)), ([1, 0], (3, 0)), ([], (3, 1))]
)
def test_broadcast_to(shape, result):
    x = floats(3, 1)
    check_operator("BroadcastTo", x, shape=shape, expected=np.broadcast_to(x, result))
    check_operator("BroadcastTo", x, i32(shape), shape=[9], expected=np.broadcast_to(x, result))


def test_refusals():
    x = floats(5, 2)
    assert_refused(r"input 1 has shape \[5, 3\]", "Concat", x, floats(5, 3))
    assert_refused(r"input 1 has shape \[2\]", "Stack", x, floats(2))
    assert_refused("the 2 outputs", "Unstack", x, outputs=2)
    assert_refused("not divisible into 2", "Split", x, outputs=2)
    assert_refused("do not add up", "Split", x, size_splits=[2, 2], outputs=2)
    assert_refused("do not add up", "Split", x, size_splits=[6, -1], outputs=2)
    assert_refused("output_num is 3", "Split", x, output_num=3, outputs=2)
    assert_refused("negative", "TileFusion", x, fixed([1, -1]))
    assert_refused("do not broadcast", "BroadcastTo", x, shape=[5, 3])
    assert_refused("cannot supply", "BroadcastTo", x, shape=[-1, 5, 2])
    overlap = {"number_split": 2, "ratio": [1, 1], "extend_bottom": [0, 0], "outputs": 2}
    assert_refused("reach outside", "SplitWithOverlap", x, **overlap, extend_top=[1, 0])
    assert_refused("extend_top: expected 2", "SplitWithOverlap", x, **overlap, extend_top=[0])
