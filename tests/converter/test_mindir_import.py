"""MindIR's old spellings, split weights and refusals. tests/recorded has its operators."""

import numpy as np
import pytest

import opulate
from support.recorded import contents
from support.sources import mindir_model, run

X = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)


def spelled(name, spelling, **fields):
    """An attribute as MindSpore 1.5 writes it."""
    return {"name": name, "ref_attr_name": spelling, **fields}


def test_an_old_file_spells_the_structure_of_its_attributes():
    pairs = "".join(f"Tuple[value{2 * at + 1},value{2 * at + 2},]," for at in range(4))
    paddings = spelled("paddings", f"scalar:Tuple[{pairs}],", type=7, ints=[0, 0, 0, 0, 1, 0, 0, 2])
    window = [
        spelled(name, "scalar:List[value1,value2,value3,value4,],", type=7, ints=[1, 1, 2, 2])
        for name in ("kernel_size", "strides")
    ]
    valid = spelled("pad_mode", "scalar:value0", type=7, i=2)
    nodes = ("p", "Pad", "x", paddings), ("y", "MaxPool", "p", *window, valid)
    (y,) = run(opulate.convert(mindir_model(X.shape, *nodes)), X)
    assert y.tolist() == [[[[1, 3, 0], [9, 11, 0]]]]


def test_a_result_that_the_file_contradicts_is_refused():
    inferred = spelled("", "shape:shape1,", tensors=[{"dims": [1, 1, 3, 5], "data_type": 1}])
    with pytest.raises(opulate.ConversionError, match=r"gives \[1, 1, 3, 4\], but the file has"):
        opulate.convert(mindir_model(X.shape, ("y", "ReLU", "x", inferred)))


def test_every_unknown_operator_is_listed_and_nothing_that_only_follows_from_one():
    nodes = ("a", "Erfinv", "x"), ("b", "Flatten", "a"), ("c", "Shape", "b"), ("y", "Svd", "b")
    with pytest.raises(opulate.ConversionError, match=r"(?s)^2 parts.*'a' \(Erfinv\).*'y' \(Svd\)"):
        opulate.convert(mindir_model(X.shape, *nodes))


@pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")
def test_an_unknown_operator_can_stay_as_a_custom_node():
    data = mindir_model(X.shape, ("y", "Snake", "x", {"name": "alpha", "type": 1, "f": 2}))
    assert [node.op for node in opulate.convert(data, allow_custom=True).nodes] == ["Custom:Snake"]


@pytest.mark.parametrize(
    "to", [{"type": 7, "i": 45}, {"type": 19, "tensors": [{"data_type": 16}]}], ids=["new", "old"]
)
@pytest.mark.parametrize("source", ["x", "w"])
def test_a_cast_to_bfloat16_rounds(source, to):
    x = np.float32([1e6, 2**-30 * 1.001, 1.01171875])
    weight = {"name": "g:w", "dims": [3], "data_type": 1, "raw_data": x.tobytes()}
    nodes = ("to", "Constant", "", {"name": "value", **to}), ("y", "Cast", f"{source} to")
    (y,) = run(opulate.convert(mindir_model(x.shape, *nodes, parameters=[weight])), x)
    assert y.tolist() == [999424, 2**-30, 1.015625]


@pytest.mark.parametrize(
    ("op", "attribute"),
    [
        ("Exp", {"name": "base", "type": 1, "f": 2}),
        ("SpaceToDepth", {"name": "data_format", "type": 8, "s": b"NHWC"}),
    ],
)
def test_an_attribute_that_would_change_the_result_is_not_ignored(op, attribute):
    with pytest.raises(opulate.ConversionError, match=r"expected (base|format) to be one of"):
        opulate.convert(mindir_model(X.shape, ("y", op, "x", attribute)))


def split_model(folder, location, header=1, length=16):
    (folder / "data_0").write_bytes(bytes([header]).ljust(64, b"\0") + X[0, 0, 1].tobytes())
    place = {"location": location, "offset": 64, "length": length}
    weight = {"name": "g:w", "dims": [4], "data_type": 1, "external_data": place}
    (folder / "model").mkdir()
    for path in folder / "net.mindir", folder / "model/net.mindir":
        path.write_bytes(mindir_model(X.shape, ("y", "Mul", "x w"), parameters=[weight]))
    return folder / "net.mindir"


def test_split_weights_are_read_beside_the_model(tmp_path):
    (y,) = run(opulate.convert(split_model(tmp_path, "data_0")), X)
    assert np.array_equal(y, X * [4, 5, 6, 7])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"header": 0}, "little-endian"),
        ({"length": 20}, "bytes 64 to 84"),
        ({"length": 8}, "8 bytes"),
    ],
)
def test_damaged_split_weights_are_refused(tmp_path, change, reason):
    with pytest.raises(opulate.OpulateError, match=f"tensor 'w'.*{reason}"):
        opulate.convert(split_model(tmp_path, "data_0", **change))


def test_split_weights_stay_within_the_models_folder(tmp_path):
    split_model(tmp_path, "../data_0")
    with pytest.raises(opulate.FileError, match="outside the model's folder"):
        opulate.convert(tmp_path / "model/net.mindir")


def test_weights_that_a_loop_hands_round_stay_constant():
    model = opulate.convert(contents("frameworks")["mindir_while_loop_ms20.mindir"])
    (product,) = [node for node in model.nodes if node.op == "MatMulFusion"]
    assert product.inputs[1].is_constant


def test_a_recursion_that_is_no_loop_ends_at_a_limit():
    data = mindir_model(X.shape, ("a", "REF::g", "x"), ("y", "Abs", "a"))
    with pytest.raises(opulate.LimitError, match="max_nesting"):
        opulate.convert(data)


@pytest.mark.parametrize(("rows", "sign"), [(2, -1), (3, 1)])
def test_pythons_own_tests_on_an_open_shape(rows, sign):
    def value(name, **fields):
        return name, "Constant", "", {"name": "value", **fields}

    data = mindir_model(
        (-1, 4),
        value("three", type=7, i=3),
        value("false", type=9, i=0),
        value("square", type=20, values=[{"type": 7, "ints": [4]}] * 2),
        ("shape", "Shape", "x"),
        ("found", "InSequence", "three shape"),
        ("lacks", "is_", "found false"),
        ("same", "tuple_equal", "shape square"),
        ("either", "bool_or", "lacks same"),
        ("negated", "Neg", "x"),
        ("y", "Switch", "either negated x"),
    )
    x = X[0, 0, :rows]
    assert np.array_equal(run(opulate.convert(data), x)[0], sign * x)


def test_an_attribute_that_no_rule_knows_is_refused():
    data = mindir_model(X.shape, ("y", "ReLU", "x", {"name": "ceiling", "type": 1, "f": 2}))
    with pytest.raises(opulate.ConversionError, match="the attribute 'ceiling' is not supported"):
        opulate.convert(data)


@pytest.mark.parametrize(("mode", "expected"), [(1, [-2, 2]), (2, [-3, 2])])
def test_a_division_rounds_as_its_mode_says(mode, expected):
    x, two = np.float32([-5, 5]), np.float32([2])
    weight = {"name": "g:w", "dims": [1], "data_type": 1, "raw_data": two.tobytes()}
    nodes = ("m", "Constant", "", {"name": "value", "type": 7, "i": mode}), ("y", "DivMod", "x w m")
    (y,) = run(opulate.convert(mindir_model(x.shape, *nodes, parameters=[weight])), x)
    assert y.tolist() == expected
