import numpy as np
import pytest

from opulate.graph.builder import Builder
from opulate.graph.infer.calls import infer_model
from opulate.testing import check_operator

from .operands import assert_refused, f32, fixed, floats, i32, i64


@pytest.mark.parametrize(
    ("before", "shape", "after"),
    [
        ((2, 3, 4), [0, -1], (2, 12)),
        ((1, 1), [], ()),
        ((), [-1, 1], (1, 1)),
        ((0, 3, 4), [-1, 12], (0, 12)),
        ((0, 3, 4), [0, -1], (0, 12)),
        ((2, 0), [0, 5], (0, 5)),
    ],
)
def test_reshape(before, shape, after):
    x = floats(*before)
    check_operator("Reshape", x, fixed(shape), expected=x.reshape(after))
    check_operator("Reshape", x, i64(shape), expected=x.reshape(after))


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "after"),
    [
        ("Flatten", [], {"axis": -1}, (2, 3)),
        ("Flatten", [], {"axis": 4}, (6, 1)),
        ("ExpandDims", [-5], {}, (1, 1, 2, 1, 3)),
        ("Unsqueeze", [], {"axis": [-1, 0]}, (1, 1, 2, 1, 3, 1)),
        ("Unsqueeze", [[4]], {}, (1, 2, 1, 3, 1)),
        ("Squeeze", [], {}, (2, 3)),
        ("Squeeze", [[-2]], {"axis": [0]}, (1, 2, 3)),
        ("Depend", [7], {}, (1, 2, 1, 3)),
        ("Dropout", [], {}, (1, 2, 1, 3)),
    ],
)
def test_only_the_shape_changes(op, operands, attrs, after):
    x = floats(1, 2, 1, 3)
    check_operator(op, x, *map(fixed, operands), **attrs, expected=x.reshape(after))


def test_dropout_masks_nothing():
    x = floats(3)
    check_operator("Dropout", x, outputs=2, expected=[x, f32([1, 1, 1])])


@pytest.mark.parametrize("shape", [(), (2, 0, 3), (4, 5)])
def test_measures(shape):
    x = floats(*shape)
    check_operator("Shape", x, expected=i32(shape))
    check_operator("Size", x, expected=i32(x.size))
    check_operator("Rank", x, expected=f32([x.ndim]))
    check_operator("Rank", np.asarray(x > 0), expected=i32([x.ndim]))


def test_a_shape_is_known_before_the_model_runs():
    builder = Builder()
    x = builder.input("x", (-1, 3))
    flat = builder.add("Reshape", x, builder.add("Size", x))
    model = builder.finish(builder.add("Shape", flat))
    model.set_input_shapes({model.inputs[0].name: (5, 3)})
    assert infer_model(model).sites[model.nodes[-1]].outputs[0].value.tolist() == [15]


def test_refusals():
    x = floats(2, 3)
    assert_refused(r"cannot reshape \[2, 3\] to \[4, -1\]", "Reshape", x, fixed([4, -1]))
    assert_refused("one -1", "Reshape", x, fixed([-1, -1]))
    assert_refused("one -1", "Reshape", x, fixed([-2, -3]))
    assert_refused("must have extent 1", "Squeeze", x, axis=[0])
    assert_refused("repeated", "Unsqueeze", x, axis=[3, -1])
    assert_refused("axis 3 is out of range", "Flatten", x, axis=3)
