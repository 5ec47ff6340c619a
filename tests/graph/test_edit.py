import numpy as np
import pytest

import opulate
from support.command import EDGES
from support.device import needs_device, run_on_device

X = np.array([[-2, 0, 3]], np.float32)


@pytest.fixture
def model():
    """y = relu(2x + 1)."""
    builder = opulate.Builder()
    x = builder.add("MulFusion", builder.input("x", (1, 3)), 2.0, name="scale")
    x = builder.add("AddFusion", x, np.ones(3), name="shift")
    x = builder.add("Activation", x, activation_type="RELU", name="act")
    return opulate.load(builder.finish(y=x).to_bytes())


def run(model, x=X):
    """What the saved model computes."""
    results = opulate.Session(opulate.load(model.to_bytes()), "numpy").run([x])
    return {name: array.ravel().tolist() for name, array in results.items()}


def test_update_a_parameter(model):
    model.node("act").update(activation_type="RELU6")
    assert run(model) == {"y": [0, 1, 6]}


def test_assign_parameters(model):
    node = model.node("scale")
    node.params = node.params.model_copy(update={"activation_type": "RELU"})
    assert run(model) == {"y": [1, 1, 7]}


def test_replace_a_weight(model):
    weight = model.node("shift").inputs[1]
    with pytest.raises(ValueError, match="read-only"):
        weight.data[0] = 5
    weight.data = [5, 6, 7]
    assert weight.dtype == np.float32
    assert run(model) == {"y": [1, 6, 13]}


def test_insert_in_the_middle(model):
    model.insert_after("scale", "Neg")
    assert run(model) == {"y": [5, 1, 0]}


def test_insert_at_either_end_keeps_the_names_that_callers_use(model):
    model.insert_after("x", "SubFusion", 1)
    model.insert_after("y", "Reshape", [3, 1])
    assert [(t.name, t.shape) for t in model.inputs + model.outputs] == [
        ("x", (1, 3)),
        ("y", (3, 1)),
    ]
    assert run(model) == {"y": [0, 0, 5]}


def test_insert_a_skip_connection(model):
    model.insert_after("y", "AddFusion", model.tensor("x"))
    assert run(model) == {"y": [-2, 1, 10]}


def test_replace_a_node(model):
    model.replace_node("act", "Abs")
    model.replace_node("shift", "SubFusion", model.tensor("scale"), 4)
    assert run(model) == {"y": [8, 4, 2]}


def test_remove_a_node(model):
    model.remove_node("act")
    assert run(model) == {"y": [-3, 1, 7]}
    model.remove_node("scale")
    assert run(model) == {"y": [-1, 1, 4]}
    assert len(opulate.load(model.to_bytes()).tensors) == 3


def test_rename(model):
    model.rename("y", "scores")
    assert run(model) == {"scores": [0, 1, 7]}


def test_input_shapes_can_be_freed_and_fixed_again(model):
    model.set_input_shapes({"x": (-1, 3)})
    assert run(model, np.tile(X, (2, 1))) == {"y": [0, 1, 7] * 2}
    assert model.outputs[0].shape != (1, 3)
    model.set_input_shapes({"x": (4, 3)})
    assert opulate.load(model.to_bytes()).outputs[0].shape == (4, 3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.node("act").update(activation_type="RELU9"), "activation_type"),
        (lambda m: m.node("act").update(colour=1), "there is no parameter 'colour'"),
        (lambda m: m.node("atc"), "did you mean 'act'"),
        (lambda m: m.insert_after("y", "AddFusion", np.ones(2)), "broadcast"),
        (lambda m: m.insert_after("x", "AddFusion", m.tensor("y")), "a cycle"),
        (lambda m: m.insert_after(opulate.Tensor("z"), "Abs"), "not part of this model"),
        (lambda m: m.replace_node("shift", "Abs"), "expected the inputs"),
        (lambda m: m.rename("y", "x"), "already is a tensor 'x'"),
        (lambda m: m.rename("y", 3), "expected a name"),
        (lambda m: m.set_input_shapes({"x": (1, 4)}), "node 'shift'"),
        (lambda m: m.set_input_shapes({"x": (3,)}), "rank 2"),
        (lambda m: m.set_input_shapes({"x": (-5, 3)}), "only -1"),
        (lambda m: m.set_input_shapes({"x": (1.5, 3)}), "whole numbers"),
        (lambda m: m.set_input_shapes({"x": (1 << 40, 3)}), "whole numbers"),
        (lambda m: m.set_input_shapes({"z": (1, 3)}), "no input 'z'"),
        (lambda m: m.extract(inputs=["shift"], outputs=["scale"]), "also depend on tensor 'x'"),
        (lambda m: m.extract(inputs=["scale", "shift"]), "do not depend on tensor 'scale'"),
    ],
)
def test_an_edit_that_fails_changes_nothing(model, edit, message):
    before = model.to_bytes()
    with pytest.raises(opulate.OpulateError, match=message):
        edit(model)
    assert model.to_bytes() == before


def test_update_holds_a_parameter_to_its_constraints():
    model = opulate.load(EDGES)
    with pytest.raises(opulate.ModelError, match=r"node 'sobel'.*stride\[0\]"):
        model.node("sobel").update(stride=(0, 1))
    model.node("merge").update(crops=(1, 0, 0, 2))
    model.node("sum").update(stride=2)
    attrs = [node.primitive.attrs for node in opulate.load(model.to_bytes()).nodes]
    assert (attrs[2]["crops"], attrs[3]["stride"]) == (((1, 0), (0, 2)), (2, 2))


def test_copies_and_sessions_are_out_of_reach_of_edits(model):
    twin, session = model.copy(), opulate.Session(model, "numpy")
    model.node("shift").inputs[1].data = np.zeros(3)
    model.remove_node("act")
    assert run(twin) == {"y": [0, 1, 7]}
    assert session.run([X])["y"].tolist() == [[0, 1, 7]]


def test_the_two_halves_of_a_cut_make_the_whole():
    model = opulate.load(EDGES)
    image = 255 * np.random.default_rng(0).random((1, 64, 192, 1), np.float32)
    head, tail = model.extract(outputs=["sobel"]), model.extract(inputs=["sobel"])
    middle = opulate.Session(head, "numpy").run([image])["sobel"]
    assert run(tail, middle) == run(model, image)
    assert [len(part.nodes) for part in (head, tail, model)] == [2, 2, 4]


def test_a_cut_knows_tensors_with_no_name(model):
    for tensor in model.tensors:
        tensor.name = ""
    key = next(k for k, t in model.tensors_by_name().items() if t is model.nodes[0].outputs[0])
    assert run(model.extract(outputs=[key])) == {key: [-4, 0, 6]}


@needs_device
def test_the_official_runtime_agrees_on_an_edited_part():
    model = opulate.load(EDGES)
    model.insert_after("image", "DivFusion", 2)
    model.set_input_shapes({"image": (1, 8, 12, 1)})
    model.node("sum").update(stride=2)  # which leaves the output's shape stale
    random = np.random.default_rng(0)
    for part in model, model.extract(inputs=["merge"]):
        x = 255 * random.random(part.inputs[0].shape, np.float32)
        (found,) = opulate.Session(part, "numpy").run([x]).values()
        assert found.shape == (1, 4, 6, 1)
        np.testing.assert_allclose(run_on_device(part, [x])[0], found, rtol=1e-5, atol=1e-6)


def test_repr_tells_the_interface_and_the_size(model):
    assert repr(model) == "<Model 'x' float32[1, 3] -> 'y' float32[1, 3]; 3 nodes, 16 B of weights>"


def test_names_are_only_text_in_a_notebook(model):
    model.name = model.nodes[0].name = model.inputs[0].name = "<img src=x>\x1b"
    page = model._repr_html_()
    assert page.count(r"&lt;img src=x&gt;\x1b") == 3 and "<img" not in page
    assert "\x1b" not in repr(model) + repr(model.nodes) + repr(model.inputs)
