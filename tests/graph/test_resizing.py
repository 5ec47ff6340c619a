"""A file with no pins, as other converters write them, is judged by its nodes."""

import numpy as np
import pytest

import opulate

WEIGHT = np.ones((1, 3, 3, 3), np.float32)


def resized(graph, shape):
    builder = opulate.Builder()
    model = builder.finish(y=graph(builder, builder.input("x", (1, 4, 4, 3))))
    model.set_input_shapes({"x": shape})
    return model.outputs[0].shape


def convolved(**attrs):
    return lambda b, x: b.add("Conv2DFusion", x, WEIGHT, stride=2, **attrs)


@pytest.mark.parametrize("shape", [(1, 7, 8, 3), (1, -1, -1, 3), (2, 7, 8, 3)])
@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (lambda b, x: b.add("Reshape", x, [-1, 4, 3]), "regroups"),
        (lambda b, x: b.add("Gather", x, 3, 1), "takes index 3"),
        (lambda b, x: b.add("StridedSlice", x, [1], [4], [2], [1]), "ends its slice at 4"),
        (lambda b, x: b.add("SliceFusion", x, [2], [2], axes=[1]), "ends its slice at 4"),
        (lambda b, x: b.add("Resize", x, [8, 8]), "resizes to a fixed 8"),
        (convolved(pad_mode="PAD", pad_list=[0, 1, 0, 1]), "pads unevenly"),
    ],
)
def test_signs_of_a_built_in_extent_are_refused(graph, words, shape):
    with pytest.raises(opulate.InputError, match=words):
        resized(graph, shape)


def test_a_reshape_does_not_make_four_samples_of_one():
    def flat(builder, x):
        return builder.add("Reshape", x, [-1, 48])

    assert resized(flat, (4, 4, 4, 3)) == (4, 48)
    for shape in (1, 8, 8, 3), (4, 8, 8, 3):
        with pytest.raises(opulate.InputError, match=r"regroups the elements as \[-1, 48\]"):
            resized(flat, shape)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (lambda b, x: b.add("Reshape", x, [-1, 3]), (56, 3)),
        (lambda b, x: b.add("Reshape", x, [1, -1]), (1, 168)),
        (lambda b, x: b.add("Gather", x, 0, 1), (1, 8, 3)),
        (lambda b, x: b.add("Gather", x, -1, 1), (1, 8, 3)),
        (lambda b, x: b.add("StridedSlice", x, [1], [-1], [2], [1]), (1, 7, 6, 3)),
        (lambda b, x: b.add("Resize", x, [2.0, 2.0]), (1, 14, 16, 3)),
        (lambda b, x: b.add("Resize", x, [5, 5]), (1, 5, 5, 3)),
        (convolved(pad_mode="SAME"), (1, 4, 4, 1)),
        (convolved(pad_mode="PAD", pad_list=[1] * 4), (1, 4, 4, 1)),
    ],
)
def test_forms_that_hold_at_every_size_are_resized(graph, expected):
    assert resized(graph, (1, 7, 8, 3)) == expected
