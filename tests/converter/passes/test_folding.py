import numpy as np

from opulate.schema.dtypes import type_id_of
from support import onnx_text
from support.passes import ops, optimized


def test_constants_and_dead_nodes(d):
    x = d.x([2, 3])
    d.add("Sin", d.add("Cos", x))
    weight = d.add("Transpose", d.add("Abs", d.values([3, 2])), [1, 0])
    assert ops(optimized(d, d.add("Maximum", x, weight))) == ["Maximum"]


def test_a_large_fill_is_not_shipped(d):
    ones = d.add("Fill", [1.5], [600, 600])
    assert "Fill" in ops(optimized(d, d.add("AddFusion", d.x([600]), ones)))


def test_equal_nodes_are_merged_but_outputs_stay_apart(d):
    x = d.x([4])
    total = d.add("Maximum", d.add("Sin", x), d.add("Abs", d.add("Sin", x)))
    model = optimized(d, total, d.add("Cos", x), d.add("Cos", x))
    assert sorted(ops(model)) == ["Abs", "Cos", "Cos", "Maximum", "Sin"]


def test_nodes_that_do_nothing(d):
    y = d.add("Reshape", d.add("Reshape", d.x([2, 6]), [12]), [2, 6])
    y = d.add("Cast", d.add("MulFusion", 1.0, y), [type_id_of("float32")])
    assert ops(optimized(d, d.add("Abs", d.add("SubFusion", y, 0.0)))) == ["Abs"]


def test_a_mask_of_zeros_goes_unless_it_broadcasts(d):
    kept = d.add("AddFusion", d.x([3, 1]), np.zeros(5))
    y = d.add("AddFusion", d.add("Abs", kept), np.zeros((3, 5)))
    assert ops(optimized(d, d.add("Neg", y))) == ["AddFusion", "Abs", "Neg"]


def test_a_cast_that_loses_something_stays(d):
    y = d.add("Cast", d.add("Cast", d.x([5]), [type_id_of("int32")]), [type_id_of("float32")])
    assert ops(optimized(d, d.add("Abs", y))) == ["Cast", "Cast", "Abs"]


def test_shape_arithmetic_becomes_a_constant_that_holds_for_any_size(d):
    x = d.builder.input("x", (-1, -1, 6))
    leading = d.add("StridedSlice", d.add("Shape", x), [0], [2], [1])
    leading.shape, leading.dtype = (2,), np.dtype("int32")
    shape = d.add("Concat", leading, [2, 3])
    y = d.add("Reshape", x, shape)
    assert ops(optimized(d, y, feeds=[d.values([5, 7, 6])])) == ["Reshape"]


BRANCHES = """
    size = Shape <start = 1> (x)
    is_one = Equal(size, one)
    y = If(is_one) <
        then_branch = a () => (float[?,?] r) { t = Add(x, zero) r = Abs(t) },
        else_branch = b () => (float[?,?] s) { s = Neg(x) }
    >
"""


def test_subgraphs_are_optimised_and_settled_branches_inlined():
    constants = {"one": np.array([1]), "zero": 0.0}
    source = onnx_text.model_of(BRANCHES, dynamic=True, x=onnx_text.floats(2, 1), **constants)
    open_ended = onnx_text.convert(source)
    assert "Switch" in ops(open_ended) and "AddFusion" not in ops(open_ended)
    for width, op in ((1, "Abs"), (3, "Neg")):
        feeds = {"x": onnx_text.floats(2, width)}
        settled = onnx_text.convert(source, input_shapes={"x": (-1, width)})
        assert ops(settled) == [op]
        for model in (open_ended, settled):
            onnx_text.assert_same(onnx_text.run(model, feeds), onnx_text.run_source(source, feeds))


def test_a_rank_is_not_taken_from_the_branch_that_a_guessed_size_picks():
    text = """
        size = Shape <start = 1> (x)
        is_five = Equal(size, five)
        t = If(is_five) <
            then_branch = a () => (r) { r = Unsqueeze(x, zero) },
            else_branch = b () => (s) { s = Neg(x) }
        >
        shape = Shape(t)
        y = Size(shape)
    """
    constants = {"five": np.array([5]), "zero": np.array([0])}
    model = onnx_text.convert(
        onnx_text.model_of(text, dynamic=True, x=onnx_text.floats(2, 1), **constants)
    )
    assert [onnx_text.run(model, [onnx_text.floats(2, width)]) for width in (5, 6)] == [[3], [2]]


def test_a_repeated_constant_is_stored_once(d):
    row, x = d.values([64]), d.x([4, 8, 64])
    model = optimized(d, d.add("SubFusion", np.tile(row, (4, 8, 1)), x))
    assert [tensor.shape for tensor in model.tensors if tensor.is_constant] == [(64,)]


def test_a_repeated_constant_stays_where_it_gives_the_result_its_shape(d):
    model = optimized(d, d.add("AddFusion", d.x([64]), np.ones((32, 64))))
    assert [tensor.shape for tensor in model.tensors if tensor.is_constant] == [(32, 64)]


def test_a_choice_that_is_always_the_same(d):
    x = d.x([3])
    y = d.add("Where", np.zeros(3, bool), d.add("Sin", x), d.add("Abs", x))
    assert ops(optimized(d, d.add("Neg", y))) == ["Abs", "Neg"]
