"""A frozen graph's inputs, outputs, constants and refusals. tests/recorded has its operators."""

import math

import numpy as np
import pytest

import opulate
from opulate.compat import mindspore_lite as mslite
from opulate.converter.importers.tensorflow.file import MESSAGES
from support.sources import constant, frozen_graph, placeholder, run

FLOAT = {"T": {"type": 1}}
X = np.float32([[-1, 2, -3]])
CHAIN = frozen_graph(
    ("y", "Mul", "r z ^check", FLOAT),
    placeholder("z", [1, 3]),
    ("r", "Relu", "n", FLOAT),
    ("n", "Neg", "x", FLOAT),
    placeholder("x", [-1, 3]),
    ("check", "Assert", "x"),
    ("init", "NoOp", ""),
)


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_inputs_are_the_placeholders_and_outputs_what_nothing_reads():
    model = opulate.convert(CHAIN)
    assert (names(model.inputs), names(model.outputs)) == (["z", "x"], ["y"])
    assert run(model, X + 5, X)[0].tolist() == [[4, 0, 6]]


def test_named_outputs_drop_the_inputs_that_they_do_not_need():
    model = opulate.convert(CHAIN, output_names=["r:0", "n"])
    assert (names(model.inputs), names(model.outputs)) == (["x"], ["r", "n"])
    assert [y.tolist() for y in run(model, X)] == [[[1, 0, 3]], [[1, -2, 3]]]


def test_a_named_input_cuts_the_graph_and_comes_first():
    model = opulate.convert(CHAIN, input_names=["n"], input_shapes={"n:0": (1, 3)})
    assert names(model.inputs) == ["n", "z"]
    assert run(model, X, X)[0].tolist() == [[0, 4, 0]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_names": ["missing"]}, "no node 'missing'"),
        ({"output_names": ["r:1"]}, "output 1 is not supported"),
        ({"input_names": ["n"]}, "input 'n': it has no declared shape"),
        ({"weight_file": b"w"}, "is for Caffe, not TensorFlow"),
    ],
)
def test_a_wrong_choice_is_named(options, reason):
    with pytest.raises(opulate.OpulateError, match=reason):
        opulate.convert(CHAIN, **options)


@pytest.mark.parametrize("declared", [None, []])
def test_an_input_without_a_shape_takes_the_rank_of_its_first_layer(declared):
    nodes = placeholder("x", declared), ("r", "Relu", "x"), constant("w", [3, 1], floats=[2])
    model = opulate.convert(frozen_graph(*nodes, ("y", "MatMul", "r w")))
    assert model.inputs[0].shape == (-1, -1)
    assert run(model, X)[0].tolist() == [[4]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 0, 0]),
        ({"floats": [1, 2]}, [1, 2, 2]),
        ({"content": np.float32([1, 2, 3]).tobytes()}, [1, 2, 3]),
        ({"dtype": 19, "halves": [0x3E00]}, [1.5] * 3),
        ({"dtype": 14, "halves": [0x3FC0]}, [1.5] * 3),
    ],
)
def test_each_way_to_write_a_constant(fields, expected):
    data = frozen_graph(placeholder("x", [1, 3]), constant("c", [3], **fields), ("y", "Add", "x c"))
    assert run(opulate.convert(data), X * 0)[0].tolist() == [expected]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([("v", "VariableV2", ""), ("y", "Add", "x v")], "has to be frozen"),
        ([("a", "Betainc", "x"), ("y", "Qr", "a")], r"(?s)^2 parts.*Betainc.*Qr"),
        ([("a", "Add", "x b"), ("b", "Neg", "a"), ("y", "Neg", "b")], "depends on itself"),
        ([("y", "Add", "x gone")], "'gone', which the graph lacks"),
        ([("y", "Merge", "x x")], "does not join the arms"),
        ([("y", "Cast", "x", {"DstT": {"type": 14}, "Truncate": {"b": True}})], "truncates"),
        ([("y", "GatherNd", "x x", {"bad_indices_policy": {"s": b"IGNORE"}})], "found 'IGNORE'"),
        ([constant("c", [2**20, 2**20]), ("y", "Add", "x c")], "max_tensor_bytes"),
        ([constant("c", [3], content=b"1234"), ("y", "Add", "x c")], "4 bytes do not make"),
    ],
)
def test_a_refusal_names_its_cause(nodes, reason):
    with pytest.raises(opulate.OpulateError, match=reason):
        opulate.convert(frozen_graph(placeholder("x", [1, 3]), *nodes))


def test_a_long_chain_needs_no_deep_stack():
    links = [(f"x{at + 1}", "Identity", f"x{at}") for at in range(2000)]
    data = frozen_graph(placeholder("x0", [1, 3]), *links, ("y", "Neg", "x2000"))
    assert np.array_equal(run(opulate.convert(data), X)[0], -X)


def test_a_saved_model_is_told_how_to_freeze(tmp_path):
    (file := tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\x07\n\x05\x22\x03abc")
    for source in tmp_path, file:
        with pytest.raises(opulate.FormatError, match="convert_variables_to_constants_v2"):
            opulate.convert(source)
        with pytest.raises(RuntimeError, match="convert_variables_to_constants_v2"):
            mslite.Converter().convert(mslite.FmkType.TF, source, tmp_path / "net")


def integers(name, *values, shape=None):
    return constant(name, [len(values)] if shape is None else shape, dtype=3, ints=values)


def results(nodes, x):
    x = np.float32(x)
    return run(opulate.convert(frozen_graph(placeholder("x", x.shape), *nodes)), x)


def cast(name, source, code):
    return name, "Cast", source, {"DstT": {"type": code}}


@pytest.mark.parametrize("source", ["x", "c"])
@pytest.mark.parametrize(
    ("code", "expected"),
    [(14, [999424, 2**-30, 1.015625, 2048]), (19, [np.inf, 0, 1.01171875, 2052])],
)
def test_a_cast_through_16_bits_rounds(source, code, expected):
    values = [1e6, 2**-30 * 1.001, 1.01171875, 2051]
    nodes = constant("c", [4], floats=values), cast("h", source, code), cast("y", "h", 1)
    assert results(nodes, values)[0].tolist() == expected


def test_begin_mask_leaves_a_shrunk_index_alone():
    masks = {"begin_mask": {"i": 3}, "shrink_axis_mask": {"i": 1}}
    bounds = integers("b", 1, 1), integers("e", 2, 2), integers("s", 1, 1)
    (y,) = results([*bounds, ("y", "StridedSlice", "x b e s", masks)], [[1, 2, 3], [4, 5, 6]])
    assert y.tolist() == [4, 5]


def test_erfc_keeps_its_tail():
    x = [-300, -3, -0.5, 0, 0.01, 1, 4, 6, 9, 300]
    (y,) = results([("y", "Erfc", "x")], x)
    np.testing.assert_allclose(y, list(map(math.erfc, x)), rtol=1e-5)


def test_clipping_to_crossed_bounds_gives_the_lower():
    bounds = constant("low", [], floats=[2]), constant("high", [], floats=[1])
    assert results([*bounds, ("y", "ClipByValue", "x low high")], [0, 3])[0].tolist() == [2, 2]


def test_a_product_of_bytes_takes_the_type_that_it_states():
    product = "y", "BatchMatMulV3", "q q", {"Tout": {"type": 3}}
    assert results([cast("q", "x", 6), product], [[100]])[0].tolist() == [[10_000]]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (("y", "TopKV2", "x two"), [[7, 5], [3, 1]]),
        (("y", "Split", "zero x", {"num_split": {"i": 2}}), [[1, 5], [2, 7]]),
        (("y", "IdentityN", "two x"), [2, [1, 5, 2, 7]]),
    ],
)
def test_every_output_of_a_last_node_is_kept(last, expected):
    nodes = integers("two", 2, shape=[]), integers("zero", 0, shape=[]), last
    model = opulate.convert(frozen_graph(placeholder("x", [4]), *nodes))
    assert names(model.outputs) == ["y", "y:1"]
    assert [y.tolist() for y in run(model, np.float32([1, 5, 2, 7]))] == expected


def switch_case(index):
    """As freezing writes it, but with the Merge's inputs shuffled."""
    return [
        placeholder("unused_control_flow_input", None),
        ("s", "_SwitchN", f"x {index}", {"num_outs": {"i": 3}}),
        ("first", "Neg", "s"),
        ("second", "Square", "s:1"),
        ("pivot", "Identity", "s:2"),
        (*constant("third", [], floats=[9])[:2], "^pivot", constant("third", [], floats=[9])[3]),
        ("y", "Merge", "second third first"),
    ]


@pytest.mark.parametrize(("x", "expected"), [(0.5, -0.5), (1.5, 2.25), (2, 9), (7, 9), (-1, 9)])
def test_a_frozen_switch_case(x, expected):
    assert results([cast("k", "x", 3), *switch_case("k")], x) == [expected]
    assert results([integers("k", int(x), shape=[]), *switch_case("k")], x) == [expected]


def test_a_function_reads_anothers_results_by_name():
    def function(name, nodes, **results):
        outputs = [{"name": key} for key in results]
        return {
            "signature": {"name": name, "inputs": [{"name": "a"}], "outputs": outputs},
            "nodes": [{"name": key, "op": op, "inputs": ["a"]} for key, op in nodes.items()],
            "results": [{"key": key, "value": value} for key, value in results.items()],
        }

    both = function("both", {"n": "Neg", "s": "Square"}, negated="n:y:0", squared="s:y:0")
    second = function("second", {"call": "both"}, result="call:squared:0")
    library = MESSAGES["Graph"](library={"functions": [both, second]}).SerializeToString()
    data = frozen_graph(placeholder("x", [1, 3]), ("y", "second", "x")) + library
    assert run(opulate.convert(data), X)[0].tolist() == [[1, 4, 9]]
