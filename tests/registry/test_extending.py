"""What built-ins can do, through public names: overrides, steps, int8, passes, rules, formats."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import opulate
from opulate import ops
from opulate.cli import main
from opulate.registry.plugins import discover
from opulate.registry.populate import parameter_class
from opulate.registry.register import POPULATORS

X = np.random.default_rng(0).normal(size=(1, 4, 4, 2)).astype(np.float32)
WEIGHT = np.random.default_rng(1).normal(size=(2, 1, 1, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def _scope():
    with opulate.scoped_registrations():
        yield


def declare(name="Op", **body):
    return opulate.reg_populate(f"Custom:{name}")(type(name, (opulate.OpParameter,), body))


def chain(*steps, shape=X.shape):
    builder = opulate.Builder()
    x = builder.input("x", shape)
    for step in steps:
        op, *operands = [step] if isinstance(step, str) else step
        attrs = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        x = builder.add(op, x, *operands, **attrs)
    return builder.finish(y=x)


def run(model, backend="auto"):
    return opulate.Session(model, backend).run([X])["y"]


def test_every_built_in_parameter_class_is_public():
    discover()
    entries = [entry for (_, version), entry in POPULATORS.entries.items() if version]
    classes = {parameter_class(entry.value) for entry in entries if entry.owner == "opulate"}
    assert len(classes) > 150
    assert [c for c in classes if c.__name__ not in ops.__all__] == []
    assert all(getattr(ops, cls.__name__) is cls for cls in classes)


def test_the_other_nodes_stay_compiled_beside_a_plugins_provider():
    @opulate.reg_prepare(ops.UnaryParameter, provider="mine")
    def prepare(params, site):
        def bind(buffers: opulate.Buffers):
            return lambda: np.multiply(buffers.inputs[0], 3, out=buffers.outputs[0])

        return opulate.Step(bind)

    model = chain(("Conv2DFusion", WEIGHT), "Neg", "Softmax")
    steps = opulate.Session(model, "mine").profile([X], runs=1)
    assert [step.provider for step in steps] == ["jit", "mine", "jit"]
    np.testing.assert_allclose(run(chain("Neg"), "mine"), 3 * X)


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_overrides_call_what_they_replaced(backend):
    for added in 1, 10:

        @opulate.reg_kernel(ops.UnaryParameter, override=True)
        def more(params, x, *, replaced, added=added):
            return replaced(params, x) + added

    np.testing.assert_allclose(run(chain("Neg"), backend), 11 - X, atol=1e-5)


def test_so_do_populators_rules_steps_and_exporters():
    called = []

    def noting(role):
        def function(*arguments, replaced):
            called.append(role)
            return replaced(*arguments)

        return function

    opulate.reg_populate("Conv2DFusion", override=True)(noting("populator"))
    opulate.reg_shape(ops.Conv2DParameter, override=True)(noting("rule"))
    opulate.reg_prepare(ops.Conv2DParameter, override=True)(noting("step"))
    opulate.reg_onnx_export(ops.Conv2DParameter, override=True)(noting("exporter"))
    model = chain(("Conv2DFusion", WEIGHT))
    np.testing.assert_allclose(run(model, "numpy"), X @ WEIGHT[:, 0, 0].T, atol=1e-5)
    assert "Conv" in [node.op_type for node in opulate.to_onnx(model).graph.node]
    assert set(called) == {"populator", "rule", "step", "exporter"}


def with_kernel(kernel, rule=None, prepare=None):
    cls = declare()
    opulate.reg_kernel(cls)(kernel)
    if rule:
        opulate.reg_shape(cls)(rule)
    if prepare:
        opulate.reg_prepare(cls)(prepare)


def same(params, x):
    return x if isinstance(x, np.ndarray) else x.like()


MISTAKES = [
    (lambda: opulate.reg_kernel(same), r"needs its argument.*@reg_kernel\(MyParameter\)"),
    (lambda: opulate.reg_shape(same), "reg_shape needs its argument"),
    (lambda: opulate.reg_prepare(same), "reg_prepare needs its argument"),
    (lambda: opulate.reg_lowering(same), "reg_lowering needs its argument"),
    (lambda: opulate.reg_pass(same), "reg_pass takes operator names"),
    (lambda: opulate.reg_populate("Custom:Op")(dict), "must be a subclass of opulate.OpParameter"),
    (lambda: opulate.reg_populate("Custom:Op", version=1), "schema versions are 2 and 0"),
    (lambda: with_kernel(lambda x: x), r"must take \(params\) before the inputs"),
    (lambda: with_kernel(lambda x, params: x), r"must take \(params, \*inputs\)"),
    (lambda: with_kernel(lambda params, x, site: x), r"put a \* before it"),
    (lambda: with_kernel(lambda params, x, *, axis: x), "attributes are fields of `params`"),
    (lambda: with_kernel(lambda params, x: None), "return the array"),
    (lambda: with_kernel(lambda params, x: 1.0), "return a numpy array"),
    (lambda: with_kernel(lambda p, x: x.astype(float), same), r"astype\(np.float32\)"),
    (lambda: with_kernel(same, lambda p, x: x.shape), r"x.like\(shape\)"),
    (lambda: with_kernel(same, same, lambda p, site: None), "return the function to run"),
    (lambda: with_kernel(lambda p, x, *, replaced: replaced(p, x)), "nothing else is registered"),
    (declare, r"add @reg_kernel\(Op\) or @reg_lowering\(Op\)"),
    (lambda: declare("op"), "did you mean 'Custom:op'"),
    (
        lambda: opulate.reg_kernel(type("Lone", (opulate.OpParameter,), {}))(same),
        r"Lone has no populator: put @reg_populate\('Custom:Op'\) on it",
    ),
]


@pytest.mark.parametrize(("register", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_gets_a_message_that_says_what_to_change(register, words):
    with pytest.raises(opulate.OpulateError, match=words):  # noqa: PT012
        register()
        run(chain("Custom:Op"))


@pytest.mark.parametrize("form", ["selects", "rescales", "product"])
def test_a_plugins_operator_takes_part_in_int8(form):
    class Op(opulate.OpParameter):
        weight_input = 1 if form == "product" else None

        def int8_form(self):
            return form

    def kernel(params, x, weight=None, bias=0):
        return x[:, ::-1] if weight is None else x @ weight.T + bias

    opulate.reg_populate("Custom:Op")(Op)
    opulate.reg_kernel(Op)(kernel)
    opulate.reg_shape(Op)(lambda params, x, *rest: x.like())
    conv, operands = ("Conv2DFusion", WEIGHT), [WEIGHT[:, 0, 0]] * (form == "product")
    model = chain(conv, ("Custom:Op", *operands), conv)
    quantized = opulate.load(opulate.quantize_int8(model, [[X]]).to_bytes())
    assert [node.op for node in quantized.nodes[1:-1]] == [node.op for node in model.nodes]
    assert {node.inputs[0].dtype.name for node in quantized.nodes[1:]} == {"int8"}
    np.testing.assert_allclose(run(quantized), run(model), atol=0.03 * np.abs(run(model)).max())


def test_a_pass_runs_when_a_model_is_optimised():
    @opulate.reg_pass("Log")
    def undo_exp(editor, node):
        exp = editor.producer(node.inputs[0], ops.ExpParameter)
        return exp.inputs[0] if exp else None

    optimized = opulate.optimize(chain("Sin", "ExpFusion", "Log"))
    assert [node.op for node in optimized.nodes] == ["Sin"]
    np.testing.assert_allclose(run(optimized), np.sin(X), atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda editor, node: 3, "must return a tensor for each"),
        (lambda editor, node: editor.add("Flatten", node.inputs[0]), r"\[1, 32\].* in place of"),
        (lambda editor, node: node.outputs[0] * 2, "which it is to replace"),
        (lambda editor, node: node.params.nothing, "rewrite from plugin.*AttributeError"),
    ],
)
def test_a_wrong_rewrite_is_refused(rule, words):
    with pytest.raises(opulate.KernelError, match=words):
        opulate.rewrite(chain("Neg"), rule)


def test_a_rewrite_that_closes_a_loop_is_refused():
    def later(editor, node):
        return next(iter(editor.readers(node.outputs[0]))).outputs if node.op == "Neg" else None

    with pytest.raises(opulate.PluginError, match=r"Sin.*its own result"):
        opulate.rewrite(chain("Neg", "Sin", "Cos"), later)


def test_a_device_rule_is_reported_and_mended():
    @opulate.reg_device_rule("Square", text="squares wrongly", when=lambda n: n.inputs[0].ndim > 2)
    def product(editor, node):
        return node.inputs[0] * node.inputs[0]

    assert opulate.check(chain("Square", shape=(3,)), target="mindspore-lite").ok
    (finding,) = opulate.check(chain("Square"), target="mindspore-lite").findings
    assert (finding.message, finding.is_fixable) == ("squares wrongly", True)
    fixed = opulate.fix(chain("Square"))
    assert [node.op for node in fixed.nodes] == ["MulFusion"]
    np.testing.assert_allclose(run(fixed), X * X)


@pytest.mark.parametrize(("error", "code"), [(0, 0), (1, 1), (None, 0)])
def test_a_source_format_converts_and_is_verified(error, code, tmp_path):
    def reference(data, inputs):
        return [inputs[0] * json.loads(data)["gain"] + error]

    @opulate.reg_source_format(
        "Gain", recognizes=lambda data: b'"gain"' in data, run=None if error is None else reference
    )
    def read(data):
        return chain(("MulFusion", json.loads(data)["gain"]), shape=(-1, 4, 4, 2))

    source, output = tmp_path / "net.json", tmp_path / "net.ms"
    source.write_text('{"gain": 3}')
    assert main(["convert", str(source), "-o", str(output)]) == code
    assert output.exists() == (code == 0)
    model = opulate.convert(source, input_shapes={"x": X.shape})
    assert model.outputs[0].shape == X.shape
    np.testing.assert_allclose(run(model), 3 * X)
    with pytest.raises(opulate.ConversionError, match="cannot read it: JSONDecodeError"):
        opulate.convert(b'"gain" but no JSON')


def test_an_imported_operator_with_a_lowering_needs_no_allow_custom():
    opulate.reg_lowering(declare())(lambda params, graph, x: x * x)
    opulate.reg_onnx_import("Op", domain="my")(lambda node, x: node.add("Custom:Op", x))
    header = '<ir_version: 8, opset_import: ["": 17, "my": 1]>'
    text = header + "g (float[1, 4, 4, 2] x) => (float[1, 4, 4, 2] y) { y = my.Op (x) }"
    model = opulate.convert(onnx.parser.parse_model(text).SerializeToString())
    assert [node.op for node in model.nodes] == ["MulFusion"]


@pytest.mark.parametrize("opset", [18, 21])
def test_a_custom_node_goes_out_in_a_domain_and_comes_back(opset):
    fields = {"sizes": list[int], "gain": float, "mode": str}
    cls = declare(__annotations__=fields)
    opulate.reg_kernel(cls)(lambda params, x: x * params.gain)
    opulate.reg_shape(cls)(same)
    model = chain(("Custom:Op", {"sizes": [1, 2], "gain": 0.5, "mode": "7"}), "Neg")
    with pytest.raises(opulate.ConversionError, match="custom_domain"):
        opulate.to_onnx(model)
    proto = opulate.to_onnx(model, opset=opset, custom_domain="com.example")
    onnx.checker.check_model(proto, full_check=True)
    node = proto.graph.node[0]
    attrs = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert (node.domain, node.op_type) == ("com.example", "Op")
    assert attrs == {"sizes": [1, 2], "gain": 0.5, "mode": b"7"}
    with pytest.warns(opulate.PortabilityWarning):
        back = opulate.convert(proto.SerializeToString(), allow_custom=True)
    assert back.nodes[0].params == model.nodes[0].params

    opulate.reg_onnx_export(cls)(lambda p, graph, x: graph.custom("com.microsoft", "Gelu", x))
    session = onnxruntime.InferenceSession(opulate.to_onnx(model, opset=opset).SerializeToString())
    gelu = run(chain(("Activation", {"activation_type": "GELU"}), "Neg"))
    np.testing.assert_allclose(session.run(None, {"x": X})[0], gelu, atol=1e-5)


def test_a_custom_node_without_its_plugin_keeps_its_bytes():
    model = chain(("Custom:Unknown", {"blob": b"\xff\x00"}))
    (node,) = opulate.to_onnx(model, custom_domain="x").graph.node
    assert node.attribute[0].s == b"\xff\x00"


@pytest.mark.parametrize("opset", [19, 21, 22])
def test_later_opsets(opset):
    pool = "AvgPoolFusion", {"kernel_size": 2}
    model = chain(("Conv2DFusion", WEIGHT), pool, ("ReduceFusion", [1]), shape=(-1, 4, 4, 2))
    proto = opulate.to_onnx(model, opset=opset)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.opset_import[0].version == opset
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "x_dim0"
    (found,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(found, run(model), atol=1e-5)
    with pytest.raises(opulate.InputError, match="an opset from 18"):
        opulate.to_onnx(model, opset=17)


def test_the_command_takes_the_opset_and_the_domain(tmp_path):
    source, output = tmp_path / "net.ms", tmp_path / "net.onnx"
    chain("Neg", "Custom:Unknown").save(source)
    options = ["--opset", "20", "--custom-domain", "com.example"]
    assert main(["convert", str(source), "-o", str(output), *options]) == 0
    imports = {entry.domain: entry.version for entry in onnx.load(output).opset_import}
    assert imports == {"": 20, "com.example": 1}
    assert main(["convert", str(source), "-o", str(tmp_path / "other.ms"), *options]) == 2


def test_a_plugins_weight_can_be_stored_as_int8():
    class Op(opulate.OpParameter):
        weight_input = 1

    opulate.reg_populate("Custom:Op")(Op)
    opulate.reg_lowering(Op)(lambda p, g, x, w: g.add("MatMulFusion", x, w, transpose_b=True))
    model = chain(("Custom:Op", np.random.default_rng(2).normal(size=(4096, 2))))
    smaller = opulate.load(opulate.quantize_weights(model, per_channel=False).to_bytes())
    assert smaller.nodes[0].inputs[1].dtype == np.int8
    np.testing.assert_allclose(run(smaller), run(model), atol=0.1)
