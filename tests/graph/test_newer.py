"""Files and fields from releases after MindSpore Lite 2.0.0, and from OpenHarmony."""

import shutil

import numpy as np
import onnx
import pytest

import opulate
from opulate.compat import mindspore_lite as mslite
from opulate.converter.device import find_faults, legalize
from support import flatc
from support.command import invoke
from support.device import needs_device, run_on_device
from support.exported import run_exported

X = np.linspace(-6, 6, 49, dtype=np.float32)
USUAL = np.clip(X / 6 + 0.5, 0, 1)
HSIGMOID = {"activation_type": "HSIGMOID"}

# As their writers declare them, which is not always as we do.
LATER = {"beta: float32 = null;": "beta: float32;", "top_k: int64;": "top_k: int64 = 1;"}
OPENHARMONY = {
    "obfMetaData: [uint8];": "encrypt: bool; obfMetaData: [uint8]; decryptTable: [uint8];"
}
FUTURE = {"beta: float32 = null;": "beta: float32; gamma: float32;"}


@pytest.fixture
def schema(tmp_path):
    def with_changes(changes):
        for source in flatc.MODEL_FBS.parent.glob("*.fbs"):
            text = source.read_text()
            for old, new in changes.items():
                text = text.replace(old, new)
            (tmp_path / source.name).write_text(text)
        return tmp_path / "model.fbs"

    return with_changes


@pytest.fixture
def foreign(schema, tmp_path):
    """The path of a one-node file that flatc wrote."""

    def write(op, attrs, changes=LATER, x=X, type_id=43, **root):
        tensors = [{"name": name, "dataType": type_id, "dims": list(x.shape)} for name in "xy"]
        ends = {"inputIndex": [0], "outputIndex": [1]}
        node = {"name": "node", "primitive": {"value_type": op, "value": attrs}, **ends}
        document = {"allTensors": tensors, "nodes": [node], **ends, **root}
        flatc.from_json(document, tmp_path, schema(changes))
        return shutil.move(tmp_path / "written.ms", tmp_path / "foreign.ms")

    return write


def built(op="Activation", **attrs):
    builder = opulate.Builder()
    return builder.finish(y=builder.add(op, builder.input("x", X.shape), name="node", **attrs))


def run(model, backend="numpy", x=X):
    return opulate.Session(model, backend).run([x])["y"]


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def repacked(path):
    assert invoke("dump", path, "-o", path.with_suffix(".json")).code == 0
    assert invoke("pack", path.with_suffix(".json"), "-o", path.with_suffix(".out")).code == 0
    return path.with_suffix(".out").read_bytes()


ACTIVATIONS = [
    (HSIGMOID, USUAL),
    (HSIGMOID | {"alpha": 0.2}, USUAL),
    (HSIGMOID | {"alpha": 0.2, "beta": 0.4}, np.clip(0.2 * X + 0.4, 0, 1)),
    (HSIGMOID | {"beta": 0.5}, np.full_like(X, 0.5)),
    *(
        (
            {"activation_type": 27, "alpha": alpha},
            np.maximum(X, 0) + np.minimum(alpha * np.expm1(X / alpha), 0),
        )
        for alpha in (0.5, -4)
    ),
]


@pytest.mark.parametrize(("attrs", "expected"), ACTIVATIONS)
def test_an_activation_means_the_same_everywhere(foreign, attrs, expected):
    path = foreign("Activation", attrs)
    model = opulate.load(path)
    assert repacked(path) == model.to_bytes()
    for backend in "numpy", "jit":
        assert_near(run(opulate.load(model.to_bytes()), backend), expected)
    assert_near(run_exported(model, [X])[0], expected)
    assert [fault.is_fixable for fault in find_faults(model, try_rewrites=True)] == [True] * (
        expected is not USUAL
    )
    assert legalize(model) == []
    assert_near(run(model), expected)


@needs_device
@pytest.mark.parametrize(("attrs", "expected"), ACTIVATIONS)
def test_an_activation_is_right_on_the_device_once_fixed(foreign, attrs, expected):
    model = opulate.load(foreign("Activation", attrs))
    if "beta" in attrs:
        assert_near(run_on_device(model, [X])[0], USUAL)
    legalize(model)
    assert_near(run_on_device(model, [X])[0], expected)


def converted(body):
    text = f'<ir_version: 8, opset_import: ["": 17]> g (float[49] x) => (float[49] y) {{ {body} }}'
    return opulate.convert(onnx.parser.parse_model(text).SerializeToString())


def edited(model, edit):
    edit(model)
    return model


def leaky():
    return built(activation_type="LEAKY_RELU", alpha=0.3)


SPELLED_OUT = """
    three = Constant<value_float = 3.0>() six = Constant<value_float = 6.0>()
    zero = Constant<value_float = 0.0>() a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)
"""
WRITERS = {
    "builder": lambda old: built(**HSIGMOID),
    "importer": lambda old: converted("y = HardSigmoid<alpha = 0.16666667>(x)"),
    "pass": lambda old: converted(SPELLED_OUT),
    "update": lambda old: edited(leaky(), lambda m: m.node("node").update(**HSIGMOID)),
    "replace": lambda old: edited(
        leaky(), lambda m: m.replace_node("node", "Activation", **HSIGMOID)
    ),
    "fix": lambda old: edited(old, legalize),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_later_runtimes_find_alpha_and_beta_in_what_we_write(writer, foreign, schema, tmp_path):
    model = WRITERS[writer](opulate.load(foreign("Activation", HSIGMOID | {"alpha": 0.2})))
    (node,) = flatc.to_json(model.to_bytes(), tmp_path, schema(LATER))["nodes"]
    attrs = node["primitive"]["value"]
    assert attrs["activation_type"] == "HSIGMOID"
    assert_near([attrs["alpha"], attrs["beta"]], [1 / 6, 0.5])


def test_a_beta_of_zero_is_not_lost():
    model = opulate.load(built(**HSIGMOID, alpha=0.25, beta=0).to_bytes())
    assert_near(run(model), np.clip(X / 4, 0, 1))


@pytest.mark.parametrize(
    ("given", "alpha", "beta"), [({"alpha": 0.2}, 0.2, 0.5), ({"beta": 0.3}, 1 / 6, 0.3)]
)
def test_alpha_or_beta_alone_counts(given, alpha, beta):
    updated, assigned = leaky(), leaky()
    updated.node("node").update(**HSIGMOID, **given)
    assigned.node("node").params = opulate.ops.ActivationParameter(**HSIGMOID, **given)
    for model in built(**HSIGMOID, **given), updated, assigned:
        assert_near(run(opulate.load(model.to_bytes())), np.clip(alpha * X + beta, 0, 1))


def test_a_copy_of_a_stored_nodes_attributes_means_the_same(foreign):
    (node,) = opulate.load(foreign("Activation", HSIGMOID | {"alpha": 0.2})).nodes
    assert_near(run(built(**node.primitive.attrs)), USUAL)


def test_edits_start_from_what_the_node_means(foreign):
    model = opulate.load(foreign("Activation", HSIGMOID | {"alpha": 0.7}))
    model.node("node").update(alpha=0.2)
    assert_near(run(model), np.clip(0.2 * X + 0.5, 0, 1))
    model.node("node").update(activation_type="LEAKY_RELU")
    assert_near(run(model), np.maximum(X, 0))
    model.node("node").update(alpha=0.3)
    model.node("node").update(**HSIGMOID)
    assert_near(run(model), USUAL)


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_only_the_usual_gate_makes_a_hard_swish(backend):
    builder = opulate.Builder()
    x = builder.input("x", X.shape)
    gate = builder.add("Activation", x, **HSIGMOID, alpha=0.2, beta=0.5)
    model = builder.finish(y=builder.add("MulFusion", x, gate))
    model = opulate.optimize(model)
    assert_near(run(model, backend), X * np.clip(0.2 * X + 0.5, 0, 1))


@pytest.mark.parametrize(("number", "name"), [(21, "UNKNOWN"), (40, "LATER_UNKNOWN")])
def test_an_unknown_activation_is_refused_by_name(foreign, number, name):
    with pytest.raises(opulate.ModelError, match=f"found '{name}'"):
        opulate.load(foreign("Activation", {"activation_type": number}))


def test_arg_min_has_one_result_in_every_release(foreign, schema, tmp_path):
    later = opulate.load(foreign("ArgMinFusion", {"top_k": 1}))
    assert run(later).tolist() == 0
    legalize(later)
    for model in later, built("ArgMinFusion"):
        for changes in LATER, {}:
            nodes = flatc.to_json(model.to_bytes(), tmp_path, schema(changes))["nodes"]
            assert 1 in [node["primitive"]["value"].get("top_k") for node in nodes]


def test_a_gru_that_resets_late_is_not_left_to_the_device():
    builder = opulate.Builder()
    x, state = builder.input("x", (3, 1, 2)), np.ones((1, 1, 4))
    weights = np.ones((1, 12, 2)) / 4, np.ones((1, 12, 4)) / 4, np.ones((1, 24)) / 4
    y, _ = builder.add_multi("GRU", x, *weights, state, outputs=2, linear_before_reset=1)
    model, steps = builder.finish(y=y), X[20:26].reshape(3, 1, 2)
    assert any("ignores `linear_before_reset`" in str(fault) for fault in find_faults(model))
    fixed = opulate.fix(model)
    assert "GRU" not in [node.op for node in fixed.nodes]
    assert_near(run(fixed, x=steps), run(model, x=steps))


def test_the_hints_of_constant_of_shape_are_kept_but_not_believed(foreign, schema, tmp_path):
    attrs = {"data_type": 43, "value": [2.0], "element_size": 4, "shape": [7, 7]}
    shape = np.int32([2, 3])
    model = opulate.load(foreign("ConstantOfShape", attrs, x=shape, type_id=34))
    assert run(model, x=shape).tolist() == [[2] * 3] * 2
    (node,) = flatc.to_json(model.to_bytes(), tmp_path, schema(LATER))["nodes"]
    assert node["primitive"]["value"] == attrs


@pytest.mark.parametrize(
    "root",
    [
        {"encrypt": True},
        {"obfMetaData": [1, 2, 3]},
        {"decryptTable": list(range(256))},
        {"encrypt": True, "obfMetaData": [], "decryptTable": [9], "fmkType": 6, "name": "n"},
    ],
)
def test_openharmonys_variant_is_kept(foreign, schema, tmp_path, root):
    path = foreign("Abs", {}, OPENHARMONY, **root)
    model = opulate.load(path)
    assert repacked(path) == model.to_bytes() == model.copy().to_bytes()
    saved = flatc.to_json(model.to_bytes(), tmp_path, schema(OPENHARMONY))
    assert {key: saved[key] for key in root} == root
    assert ("`encrypt`" in invoke("check", path).out) == ("encrypt" in root)


def test_upstreams_use_of_the_same_slot_is_kept(foreign, tmp_path):
    model = opulate.load(foreign("Abs", {}, obfMetaData=[1, 0, 0, 0]))
    assert flatc.to_json(model.to_bytes(), tmp_path)["obfMetaData"] == [1, 0, 0, 0]


DOUBTFUL = {
    "field 6 of Activation": lambda foreign: foreign("Activation", HSIGMOID | {"gamma": 2}, FUTURE),
    "OpenHarmony's `encrypt`": lambda foreign: foreign(
        "Activation", HSIGMOID, OPENHARMONY, encrypt=True
    ),
}


def included(model):
    builder = opulate.Builder()
    return builder.finish(*builder.include(model, builder.input("x", X.shape)))


def continued(model):
    builder = opulate.Builder.from_model(model)
    return builder.finish(*builder.outputs)


def trained(model):
    builder, w = opulate.Builder.from_model(model), opulate.Tensor.constant(X, "w")
    builder.add("Assign", w, builder.outputs[0])
    return opulate.Trainer(builder.finish(*builder.outputs))


def through_compat(path):
    model = mslite.Model()
    model.build_from_file(str(path), mslite.ModelType.MINDIR_LITE)


@pytest.mark.parametrize("field", DOUBTFUL)
def test_nothing_computes_with_a_field_that_we_do_not_know(foreign, field):
    path, words = DOUBTFUL[field](foreign), f"not know {field}.*max_unknown_fields=1"
    model = opulate.load(path)
    uses = [opulate.Session, opulate.to_onnx, opulate.fix, opulate.optimize, trained]
    uses += [opulate.to_float16, opulate.quantize_weights, opulate.quantize_dynamic]
    uses += [lambda m: opulate.quantize_int8(m, [[X]]), lambda m: opulate.fix(path)]
    uses += [lambda m: opulate.compare(m, m, [X])]
    for twin in model, model.extract(), included(model), continued(model):
        for use in uses:
            with pytest.raises(opulate.LimitError, match=words):
                use(twin)
    with pytest.raises(RuntimeError, match=words):
        through_compat(path)
    with pytest.raises(opulate.UnsupportedError, match="saving would lose"):
        included(model).to_bytes()


@pytest.mark.parametrize("field", DOUBTFUL)
def test_such_a_file_shows_and_runs_if_the_user_insists(foreign, field, tmp_path):
    path, limits = DOUBTFUL[field](foreign), opulate.Limits(max_unknown_fields=1)
    assert_near(run(opulate.load(path, limits=limits)), USUAL)
    assert_near(opulate.Session(opulate.load(path), limits=limits).run([X])["y"], USUAL)
    assert "Activation" in invoke("inspect", path).out
    for command, *options in (
        ["run"],
        ["convert", "-o", tmp_path / "new.onnx"],
        ["convert", "-o", tmp_path / "new.ms"],
    ):
        done = invoke(command, path, *options)
        assert done.code == 1 and "--limit max_unknown_fields=1" in done.err
    assert not list(tmp_path.glob("new.*"))
    for command in "run", "check":
        assert invoke(command, path).code == 1
        assert invoke(command, path, "--limit", "max_unknown_fields=1").code == 0


def test_a_model_compiled_for_an_npu_is_named(foreign):
    path = foreign("Custom", {"type": "ThirdPartyModel"}, fmkType=6)
    for use in opulate.Session, opulate.to_onnx:
        with pytest.raises(opulate.OpulateError, match=r"compiled for an NPU.*no plugin will help"):
            use(opulate.load(path))
    report = invoke("check", path, "--target", "mindspore-lite").out
    assert report.count("compiled for an NPU") == 2 and "registers" not in report


@pytest.mark.parametrize(
    ("type_id", "words"),
    [(45, "bfloat16"), (46, "8-bit float"), (49, "double"), (51, "complex64"), (52, "complex128")],
)
def test_later_type_ids_are_named(foreign, type_id, words):
    with pytest.raises(opulate.ModelError, match=f"data type {type_id} is .*{words}"):
        opulate.load(foreign("Abs", {}, type_id=type_id))


@pytest.mark.parametrize("type_id", [47, 48])
def test_an_8_bit_float_is_not_just_a_short_complex_number(foreign, type_id):
    tensors = [{"dataType": type_id, "dims": [2], "data": [1, 2]}, {"dataType": 43}]
    with pytest.raises(opulate.ModelError, match=f"data type {type_id} is an 8-bit float"):
        opulate.load(foreign("Abs", {}, allTensors=tensors, inputIndex=[]))


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "ignored"),
    [
        ("TopKFusion", [2], {"axis": -1}, {"largest": 0}),
        ("ReduceFusion", [[1]], {"mode": "ReduceSum"}, {"coeff": 2}),
        ("Resize", [[4, 4]], {"method": "NEAREST"}, {"nearest_mode": "CEIL"}),
    ],
)
def test_an_attribute_that_would_be_ignored_is_refused(op, operands, attrs, ignored):
    builder = opulate.Builder()
    x = builder.input("x", (1, 2, 2, 3))
    with pytest.raises(opulate.ModelError, match=f"ignores {min(ignored)}="):
        builder.add(op, x, *operands, **attrs, **ignored)
    (node,) = builder.finish(builder.add(op, x, *operands, **attrs)).nodes
    with pytest.raises(opulate.ModelError, match=f"ignores {min(ignored)}="):
        node.update(**ignored)
