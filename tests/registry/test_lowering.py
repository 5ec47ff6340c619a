"""One lowering gives an operator its shapes, its results, its ONNX form and its way to a device."""

import math
import pickle

import numpy as np
import pytest

import opulate
from opulate.testing import check_operator
from support.device import needs_device, run_on_device
from support.exported import run_exported

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
BACKENDS = pytest.mark.parametrize("backend", ["numpy", "jit"])


@pytest.fixture(autouse=True)
def snake():
    with opulate.scoped_registrations():

        @opulate.reg_populate("Custom:Snake")
        class Snake(opulate.OpParameter):
            alpha: float

        @opulate.reg_lowering(Snake)
        def lower(params, graph, x):
            wave = graph.add("Sin", x * params.alpha)
            return x + wave * wave / params.alpha

        yield Snake


def snaked(x, alpha=2):
    return x + np.sin(alpha * x) ** 2 / alpha


def snake_model(shape=(-1, 3, 4)):
    builder = opulate.Builder()
    x = builder.add("Neg", builder.input("x", shape), name="before")
    y = builder.add("Custom:Snake", x, alpha=2, name="snake")
    assert y.shape == shape
    return builder.finish(y=builder.add("Softmax", y, name="after"))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def model_of(lower, *operands, shape=(-1, -1, 4), outputs=1):
    cls = opulate.reg_populate("Custom:Op")(type("Op", (opulate.OpParameter,), {}))
    opulate.reg_lowering(cls)(lower)
    builder = opulate.Builder()
    x = builder.input("x", shape)
    return builder.finish(*builder.add_multi("Custom:Op", x, *operands, outputs=outputs))


def run(model, backend="auto", x=X, **options):
    return list(opulate.Session(model, backend).run([x], **options).values())


def test_it_passes_the_operator_check():
    check_operator("Custom:Snake", X, alpha=2, expected=snaked(X))


@BACKENDS
def test_watchers_see_the_users_nodes(backend):
    model, seen = snake_model(), {}
    session = opulate.Session(model, backend)
    steps = session.profile([X], runs=2)
    assert [node for step in steps for node in step.nodes] == model.nodes
    assert {step.provider for step in steps} == {backend}
    session.run([X], on_node=lambda node, outputs: seen.update({node: outputs[0]}))
    assert list(seen) == model.nodes
    np.testing.assert_allclose(seen[model.node("snake")], snaked(-X), atol=1e-5)
    np.testing.assert_allclose(session.run([X], outputs="snake")["snake"], snaked(-X), atol=1e-5)
    again = pickle.loads(pickle.dumps(session))
    np.testing.assert_allclose(again.run([X])["y"], softmax(snaked(-X)), atol=1e-5)


def test_it_runs_compiled():
    model = model_of(lambda p, g, x: x * g.add("Activation", x * 2, activation_type="TANH"))
    (step,) = opulate.Session(model, "jit").profile([X], runs=1)
    assert (step.provider, step.nodes) == ("jit", tuple(model.nodes))


FORMULAS = {
    "an extent as a number": (lambda p, g, x: x / x.shape[1], lambda x: x / 3),
    "extents as a shape": (
        lambda p, g, x: g.add("Reshape", x, [x.shape[0] * x.shape[1] * 2, 2]),
        lambda x: x.reshape(-1, 2),
    ),
    "a quotient": (lambda p, g, x: x + (x.shape[1] + 2) // 2, lambda x: x + 2),
    "only a number will do": (lambda p, g, x: x * math.sqrt(x.shape[1]), lambda x: x * 3**0.5),
    "a branch": (lambda p, g, x: x if x.shape[1] > 5 else -x, lambda x: -x),
    "the input itself": (lambda p, g, x: x, lambda x: x),
    "another lowering": (lambda p, g, x: g.add("Custom:Snake", x, alpha=2), snaked),
    "a shape from data": (lambda p, g, x: g.add("Where", x > 0), lambda x: np.argwhere(x > 0)),
}


@BACKENDS
@pytest.mark.parametrize("shape", [(-1, -1, 4), X.shape])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_holds_at_open_and_fixed_sizes(name, shape, backend):
    lower, expected = FORMULAS[name]
    model = model_of(lower, shape=shape)
    for options in {}, {"check_finite": True}:
        np.testing.assert_allclose(run(model, backend, **options)[0], expected(X), atol=1e-5)


@BACKENDS
def test_several_outputs_and_a_large_weight(backend):
    def lower(params, graph, x, weight):
        y = graph.add("MatMulFusion", x, weight.data.T)
        return y, y, graph.add("Shape", x)

    weight = np.random.default_rng(1).normal(size=(2000, 4)).astype(np.float32)
    first, second, shape = run(model_of(lower, weight, outputs=3, shape=X.shape), backend)
    np.testing.assert_allclose(first, X @ weight.T, atol=1e-5)
    assert np.array_equal(first, second) and shape.tolist() == [2, 3, 4]


@BACKENDS
def test_a_quantised_node_is_computed_in_floats(backend):
    quant = [opulate.QuantParam(0.05, 3)]
    x, y = (opulate.Tensor(name, (256,), np.int8, quant=quant) for name in "xy")
    node = opulate.Node("Custom:Snake", [x], [y], {"alpha": 2}, quant_type="QUANT_ALL")
    q = np.arange(-128, 128).astype(np.int8)
    wanted = (snaked((q.astype(float) - 3) * 0.05) / 0.05 + 3).clip(-128, 127)
    for options in {}, {"check_finite": True}:
        (found,) = run(opulate.Model([x], [y], [node]), backend, q, **options)
        assert found.dtype == np.int8 and np.abs(found - wanted).max() <= 0.501


def test_a_kernel_defines_the_results_and_the_lowering_compiles(snake):
    opulate.reg_kernel(snake)(lambda params, x: np.zeros_like(x))
    assert np.allclose(run(snake_model(), "numpy")[0], 0.25)
    np.testing.assert_allclose(run(snake_model(), "jit")[0], softmax(snaked(-X)), atol=1e-5)
    opulate.reg_kernel(snake, override=True)(lambda params, x: np.zeros_like(x))
    assert np.allclose(run(snake_model(), "jit")[0], 0.25)


@BACKENDS
def test_a_lowering_can_replace_a_built_in(backend):
    model = snake_model()
    opulate.reg_lowering(type(model.node("after").params), override=True)(lambda p, g, x: x * 2)
    np.testing.assert_allclose(run(model, backend)[0], 2 * snaked(-X), atol=1e-5)


@pytest.mark.parametrize(
    ("lower", "words"),
    [
        (lambda p, g, x: np.zeros(3), "lowering from plugin.*must return the tensor.*ndarray"),
        (lambda p, g, x: g.add("Sine", x), "did you mean 'Sin'"),
        (lambda p, g, x: g.add("Custom:Op", x), "adds the operator that it lowers"),
        (lambda params, x: x, r"must take \(params, graph\) before the inputs"),
        (lambda x: x, r"the lowering must take \(params, graph, \*inputs\)"),
    ],
)
def test_a_mistake_is_explained(lower, words):
    with pytest.raises(opulate.OpulateError, match=words):
        model_of(lower, shape=X.shape)


def test_a_shape_rule_of_its_own_still_checks_open_extents(snake):
    @opulate.reg_shape(snake)
    def even(params, x):
        if x.shape[0] % 2:
            raise opulate.ModelError("the batch is odd")
        return x.like()

    with pytest.raises(opulate.ModelError, match="the batch is odd"):
        run(snake_model(), x=X[:1])


def test_it_exports_and_reaches_a_device():
    model, wanted = snake_model(), softmax(snaked(-X))
    np.testing.assert_allclose(run_exported(model, [X])[0], wanted, atol=1e-5)
    (finding,) = opulate.check(model, target="mindspore-lite").findings
    assert (finding.node, finding.is_fixable) == ("snake", True)
    fixed = opulate.fix(model)
    assert opulate.check(fixed, target="mindspore-lite").ok and fixed.outputs[0].name == "y"
    np.testing.assert_allclose(run(fixed)[0], wanted, atol=1e-5)


@needs_device
def test_the_official_runtime_runs_what_fix_writes():
    (found,) = run_on_device(opulate.fix(snake_model(X.shape)), [X])
    np.testing.assert_allclose(found, softmax(snaked(-X)), atol=1e-4)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_written_out_or_refused_with_the_reason(name):
    lower, expected = FORMULAS[name]
    model = model_of(lower)
    if name in ("only a number will do", "a branch"):
        with pytest.raises(opulate.ConversionError, match="needs a number for an open extent"):
            opulate.to_onnx(model)
        with pytest.warns(
            opulate.PluginWarning, match="stays as it is.*fix the model's input shapes"
        ):
            assert opulate.fix(model).nodes[0].op == "Custom:Op"
        model.set_input_shapes({"x": X.shape})
    fixed = opulate.fix(model)
    assert not any(node.op.startswith("Custom") for node in fixed.nodes)
    for (found,) in run(opulate.load(fixed.to_bytes())), run_exported(model, [X]):
        np.testing.assert_allclose(found, expected(X), atol=1e-5)


def with_kernel(kernel, lower, shape=(-1, -1, 4)):
    model = model_of(lower, shape=shape)
    opulate.reg_kernel(type(model.nodes[0].params))(kernel)
    return model


def without_its_first(params, x):
    y = x.copy()
    y.flat[0] = 0
    return y


MISMATCHES = {
    "a factor": (lambda p, x: x * 1.01, lambda p, graph, x: x * 1, (-1, -1, 4)),
    "a bound": (lambda p, x: np.minimum(x, 6), lambda p, graph, x: x * 1, (-1, 4)),
    "a shape": (lambda p, x: x.T, lambda p, graph, x: x * 1, (-1, -1)),
    "one element": (without_its_first, lambda p, graph, x: x * 1, (100, 100)),
}


@pytest.mark.parametrize("write", [opulate.fix, opulate.to_onnx])
@pytest.mark.parametrize("name", MISMATCHES)
def test_a_lowering_that_disagrees_with_its_kernel_is_not_written(name, write):
    model = with_kernel(*MISMATCHES[name])
    with pytest.raises(opulate.OpulateError, match="disagrees with the kernel"):
        write(model)
    (finding,) = opulate.check(model, target="mindspore-lite").findings
    assert not finding.is_fixable


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kernel", "lower"),
    [
        (lambda p, x: np.log(x), lambda p, graph, x: graph.add("Log", graph.add("Abs", x))),
        (lambda p, x: np.floor(x / 0.003), lambda p, graph, x: graph.add("Floor", x * (1 / 0.003))),
        (lambda p, x: x.reshape(-1, 64), lambda p, graph, x: graph.add("Reshape", x, [-1, 64])),
    ],
)
@pytest.mark.parametrize("shape", [(-1, -1, 4), (16, 64, 64)])
def test_rounding_and_inputs_outside_the_domain_are_no_disagreement(kernel, lower, shape):
    fixed = opulate.fix(with_kernel(kernel, lower, shape))
    assert not any(node.op.startswith("Custom") for node in fixed.nodes)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_quantised_lowering_is_compared_too(factor):
    model = with_kernel(lambda p, x: x * 2, lambda p, graph, x: x * factor, X.shape)
    for tensor, scale in zip(model.tensors, (0.03, 0.1), strict=True):
        tensor.dtype, tensor.quant = np.dtype("int8"), (opulate.QuantParam(scale, inited=True),)
    if factor == 3:
        with pytest.raises(opulate.PluginError, match="disagrees"):
            opulate.fix(model)
    else:
        assert run(opulate.fix(model), x=np.full(X.shape, 50))[0].max() == 30
