"""`for_training`. Each gradient is held against finite differences of the inference model."""

import zlib

import numpy as np
import pytest

import opulate
from support import onnx_text
from support.command import EXAMPLES, invoke

IMAGE = (2, 5, 6, 4)


def on(op, *shapes, **attrs):
    """The operator on the image, and on weights of these shapes."""
    return lambda b, x, w: b.add(op, x, *map(w, shapes), **attrs)


def with_operands(op, *operands, **attrs):
    return lambda b, x, w: b.add(op, x, *operands, **attrs)


def of_two(op, **attrs):
    return lambda b, x, w: b.add(
        op, x, b.add("ReduceFusion", x * x, [1], keep_dims=True) + 0.3, **attrs
    )


def product(ta, tb):
    def build(b, x, w):
        flipped = b.add("Transpose", x, [0, 1, 3, 2])
        operands = flipped if ta else x, b.add("Sin", x if tb else flipped)
        return b.add("MatMulFusion", *operands, transpose_a=ta, transpose_b=tb)

    return build


def split(b, x, w):
    first, _, last = b.add_multi("Split", x, outputs=3, output_num=3, axis=2)
    return b.add(
        "Stack", b.add("Concat", last, first, axis=1), b.add("Concat", first, first, axis=1), axis=2
    )


KINDS = "RELU RELU6 LEAKY_RELU ELU SIGMOID TANH HSIGMOID HSWISH SOFTPLUS SWISH FAST_GELU GELU"
PADS = {"pad_mode": "PAD", "pad_list": [1, 0, 2, 1]}
POOL = {"kernel_size": 3, "strides": 2, "pad_mode": "PAD", "pad": [1, 1, 1, 0]}
STATISTICS = np.float32([[2, -1, 0.5, 1], [0, 1, 2, 3], [1, 0, -1, 0], [0.5, 1, 2, 3]])
FORMS = {
    **{k: on("Activation", activation_type=k, alpha=0.3) for k in KINDS.split()},
    **{op: on(op) for op in ("Abs", "Cos", "Erf", "Neg", "Sin", "Square", "ExpFusion", "Flatten")},
    **{
        op: lambda b, x, w, op=op: b.add(op, x * x + 1)
        for op in ("Log", "Sqrt", "Rsqrt", "Reciprocal")
    },
    **{
        op: of_two(op)
        for op in ("SubFusion", "DivFusion", "Maximum", "Minimum", "SquaredDifference")
    },
    **{
        mode: with_operands("ReduceFusion", [1, -1], mode=f"Reduce{mode}")
        for mode in ("Sum", "Mean", "Max", "Min", "SumSquare", "L2")
    },
    **{f"product {ta} {tb}": product(ta, tb) for ta in (False, True) for tb in (False, True)},
    "tanh gelu": on("Activation", activation_type="GELU", approximate=True),
    "hard tanh": on("Activation", activation_type="HARD_TANH", min_val=-0.5, max_val=1),
    "clip": on("Clip", min=-0.5, max=1),
    "power": with_operands("PowFusion", 3.0, scale=0.5, shift=0.1),
    "where": lambda b, x, w: b.add("Where", b.tensor("x") > 0, x * x, x),
    "fused sum": of_two("AddFusion", activation_type="RELU"),
    "softmax": on("Softmax", axis=2),
    "log softmax": on("LogSoftmax", axis=-1),
    "layer norm": on(
        "LayerNormFusion", [4], [4], begin_norm_axis=3, begin_params_axis=3, epsilon=0.1
    ),
    "scale": on("ScaleFusion", [4], [4], axis=-1),
    "prelu": on("PReLUFusion", [4]),
    "weight": on("MatMulFusion", [3, 4], [3], transpose_b=True, activation_type="RELU6"),
    "dense": on("FullConnection", [3, 120], [3], has_bias=True),
    "convolution": on("Conv2DFusion", [3, 3, 2, 4], [3], stride=2, activation_type="RELU", **PADS),
    "grouped": on("Conv2DFusion", [6, 2, 2, 2], group=2, dilation=2, pad_mode="SAME"),
    "depthwise": on("Conv2DFusion", [4, 3, 3, 1], [4], group=4, stride=2, pad_mode="SAME"),
    "transposed": on("Conv2dTransposeFusion", [4, 3, 3, 2], [2], stride=2, **PADS),
    "maxima": on("MaxPoolFusion", **POOL),
    "averages": on("AvgPoolFusion", round_mode="CEIL", **POOL),
    "global": on("AvgPoolFusion", **{"global": True}),
    "split": split,
    "unstack": lambda b, x, w: b.add("AddN", *b.add_multi("Unstack", x, outputs=5, axis=1)[1:3]),
    "select": lambda b, x, w: b.add("Select", b.tensor("x") > 0, x * x, x),
    "eltwise": lambda b, x, w: b.add("Eltwise", x, b.add("Sin", x), mode="PROD"),
    "running sum": with_operands("CumSum", 2, exclusive=True),
    "bare layer norm": on("LayerNormFusion", begin_norm_axis=2, begin_params_axis=2),
    "instance norm": on("InstanceNorm", [4], [4], epsilon=0.1),
    "group norm": on("GroupNormFusion", [4], [4], num_groups=2),
    "batch norm": with_operands("BatchNorm", *STATISTICS[2:], epsilon=0.1),
    "fused batch norm": with_operands("FusedBatchNorm", *STATISTICS, mode=1),
    "local response": on("LRN", depth_radius=1, bias=1.5, alpha=0.7, beta=0.75),
    "unit length": on("L2NormalizeFusion", axis=[-1]),
    "nearest": with_operands("Resize", [8, 4], method="NEAREST"),
    "bilinear": with_operands("Resize", [10, 9], coordinate_transform_mode="HALF_PIXEL"),
    "bicubic": with_operands("Resize", [7, 12], method="CUBIC", cubic_coeff=-0.75),
    "depth to space": on("DepthToSpace", block_size=2),
    "space to batch": on("SpaceToBatchND", block_shape=[2, 2], paddings=[[1, 0], [0, 2]]),
    "mirror": with_operands("PadFusion", [[0, 0], [1, 2], [2, 1], [0, 0]], padding_mode="REFLECT"),
    "transposed depthwise": on("Conv2dTransposeFusion", [4, 2, 2, 1], stride=2, group=4),
    "transposed grouped": on("Conv2dTransposeFusion", [4, 2, 2, 3], stride=2, group=2),
    "pointwise": on("Conv2DFusion", [6, 1, 1, 4], [6]),
    "square": on("Conv2DFusion", [8, 3, 3, 4], [8], pad_mode="SAME"),
    "added weight": on("AddFusion", [4]),
    "factor": on("MulFusion", [4]),
    "gather": with_operands("Gather", [[0, 3], [3, -1]], 2),
    "embedding": lambda b, x, w: (
        b.add("Gather", w([7, 4]), b.add("ArgMaxFusion", b.tensor("x"), axis=3), 0) * x
    ),
    "pad": with_operands("PadFusion", [[0, 0], [1, 2], [0, 1], [0, 0]]),
    "slice": with_operands("StridedSlice", [0, 4, 1, 0], [2, 0, 6, 4], [1, -2, 2, 1]),
    "tile": with_operands("TileFusion", [1, 2, 1, 2]),
    "lowered plugin": on("Custom:Snake", alpha=2),
    "moving plugin": on("Custom:Frame", length=2, hop=1),
}


@pytest.fixture(autouse=True)
def _with_the_example_plugin():
    with opulate.scoped_registrations():
        opulate.load_plugin(str(EXAMPLES / "plugin/opulate_frame.py"))
        yield


def network(form, random, batch=2):
    builder, names = opulate.Builder(), []

    def weight(shape):
        names.append(f"w{len(names)}")
        return opulate.Tensor.constant(random.standard_normal(shape, np.float32) / 2, names[-1])

    x = builder.add(
        "MatMulFusion", builder.input("x", (batch, *IMAGE[1:])), weight([4, 4]), name="first"
    )
    return builder.finish(y=form(builder, x, weight))


def run(model, x):
    return opulate.Session(model, "numpy").run([x])["y"].astype(np.float64)


def assert_gradients(model, x, label, loss_of, random, **options):
    model = opulate.fix(model)
    names = [name for name in model.tensors_by_name() if name[0] == "w"]
    graph = opulate.for_training(model, optimizer="sgd", learning_rate=1, **options)
    is_custom = any(node.primitive.is_custom for node in graph.nodes)
    is_open = any("Backprop" in n.op and not n.inputs[2].is_constant for n in graph.nodes)
    assert opulate.check(graph, target="mindspore-lite").ok != (is_custom or is_open)
    trainer = opulate.Trainer(opulate.load(graph.to_bytes()), "numpy")
    assert trainer.step([x, label]) == pytest.approx(loss_of(run(model, x)), rel=1e-4)
    for name in names:
        start, gradient = model.real_values(name), trainer.model().real_values(f"{name}/moment1")
        direction, losses = random.standard_normal(start.shape) * 2e-4, []
        for sign in 1, -1:
            (moved := model.copy()).set_real_values(name, start + sign * direction)
            losses.append(loss_of(run(moved, x)))
        scale = np.linalg.norm(gradient) * 2e-4
        assert abs(np.vdot(gradient, direction) - (losses[0] - losses[1]) / 2) < 0.02 * scale, name


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_gradient(name):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    model = network(FORMS[name], random, batch=-1 if len(name) % 2 else 2)
    x = random.standard_normal(IMAGE, np.float32)
    label = random.standard_normal(run(model, x).shape)
    assert_gradients(
        model, x, label, lambda y: np.mean((y - label) ** 2), random, loss="squared_error"
    )


@pytest.mark.parametrize("is_squashed", [False, True])
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_loss_of_logits_or_of_probabilities(loss, is_squashed):
    random, is_binary = np.random.default_rng(0), loss != "cross_entropy"
    squash = on("Activation", activation_type="SIGMOID") if is_binary else on("Softmax", axis=-1)
    model = network(squash if is_squashed else on("Neg"), random)
    label = random.random(IMAGE) if is_binary else random.integers(0, 4, IMAGE[:-1])

    def loss_of(y):
        if not is_squashed:
            y = 1 / (1 + np.exp(-y)) if is_binary else np.exp(y) / np.exp(y).sum(-1, keepdims=True)
        if is_binary:
            return -np.mean(label * np.log(y) + (1 - label) * np.log(1 - y))
        return -np.log(np.take_along_axis(y, label[..., None], -1)).mean()

    assert_gradients(model, random.standard_normal(IMAGE), label, loss_of, random, loss=loss)


def test_adam_follows_a_plain_loop():
    random = np.random.default_rng(0)
    model = network(on("Neg"), random)
    trainer = opulate.Trainer(opulate.for_training(model, loss="squared_error", learning_rate=0.1))
    x, w, m, v = random.standard_normal(IMAGE), model.real_values("w0"), 0, 0
    for step in range(1, 6):
        assert trainer.step([x, x]) == pytest.approx(np.mean((x @ w + x) ** 2), rel=1e-4)
        gradient = 2 * x.reshape(-1, 4).T @ (x @ w + x).reshape(-1, 4) / x.size
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        w = w - 0.1 * m / (1 - 0.9**step) / np.sqrt(v / (1 - 0.999**step))
    np.testing.assert_allclose(run(trainer.inference_model(), x), -x @ w, atol=1e-4)


@pytest.mark.parametrize("factor", [0.25, -3])
def test_a_folded_factor_does_not_change_the_steps(factor):
    random = np.random.default_rng(0)
    b, (w, bias) = opulate.Builder(), (random.standard_normal(n) for n in ((4, 3), 3))
    y = (b.add("MatMulFusion", b.input("x", (5, 4)), w) + bias) * factor
    model = opulate.load(opulate.optimize(b.finish(y=y)).to_bytes())
    assert len(model.nodes) == 1
    graph = opulate.for_training(
        model, loss="squared_error", optimizer="sgd", momentum=0, learning_rate=0.02
    )
    trainer, x = opulate.Trainer(graph, "numpy"), random.standard_normal((5, 4))
    for _ in range(3):
        y = (x @ w + bias) * factor
        assert trainer.step([x, 0 * y]) == pytest.approx(np.mean(y**2), rel=1e-4)
        dy = 0.02 * 2 * y * factor / y.size
        w, bias = w - x.T @ dy, bias - dy.sum(0)
    assert len(trainer.inference_model().nodes) == 1


def test_embeddings_of_fixed_positions_are_trained():
    b, table = opulate.Builder(), opulate.Tensor.constant(np.ones((1, 3, 4), "f4"), "positions")
    words = b.add("Gather", np.ones((7, 4)), b.input("ids", (2, 3), np.int32), 0)
    graph = opulate.for_training(b.finish(y=words + table), trainable=None)
    assert "positions" in {node.inputs[0].name for node in graph.nodes if node.op == "Adam"}


def test_a_node_without_a_gradient_is_refused_only_on_the_way_to_a_weight():
    def form(b, x, w):
        return b.add("MatMulFusion", b.add("Floor", x, name="steps"), w([4, 3]), name="head")

    model = network(form, np.random.default_rng(0))
    with pytest.raises(opulate.UnsupportedError, match=r"'steps'.*reg_gradient"):
        opulate.for_training(model)
    with pytest.raises(opulate.InputError, match="did you mean 'head'"):
        opulate.for_training(model, trainable=["heat"])
    graph = opulate.for_training(model, trainable=["he*"])
    assert [node.inputs[0].name for node in graph.nodes if node.op == "Adam"] == ["w1"]
    assert opulate.check(graph, target="mindspore-lite").ok


@pytest.mark.parametrize("trainable", [None, ["first"]])
def test_dynamic_int8_is_refused_on_the_way_to_a_weight(trainable):
    b = opulate.Builder()
    first = b.add("AddFusion", b.input("x", (2, 64)), np.arange(64.0), name="first")
    model = opulate.quantize_dynamic(b.finish(y=b.add("MatMulFusion", first, np.eye(64))))
    assert "DynamicQuant" in {node.op for node in model.nodes}
    with pytest.raises(opulate.UnsupportedError, match="through integers"):
        opulate.for_training(model, trainable=trainable)


def test_a_plugin_registers_a_gradient():
    @opulate.reg_populate("Custom:Cube")
    class Cube(opulate.OpParameter):
        pass

    opulate.reg_shape(Cube)(lambda params, x: x.like())
    opulate.reg_kernel(Cube)(lambda params, x: x**3)
    opulate.reg_gradient(Cube)(lambda params, graph, dy, y, x: dy * x * x * 3)
    random = np.random.default_rng(0)
    model = network(on("Custom:Cube"), random)
    x = random.standard_normal(IMAGE)
    assert_gradients(model, x, x, lambda y: np.mean((y - x) ** 2), random, loss="squared_error")


def test_the_command_writes_the_graph_and_never_replaces_its_source(tmp_path):
    network(on("Neg"), np.random.default_rng(0)).save(source := tmp_path / "net.ms")
    options = ["--loss", "cross_entropy", "--optimizer", "sgd", "--lr", "0.5", "-o"]
    assert invoke("train", source, *options, tmp_path / "train.ms").code == 0
    assert opulate.Trainer(tmp_path / "train.ms").learning_rate == 0.5
    assert invoke("train", source, *options, source).code == 1


def trained_names(model, **options):
    graph = opulate.for_training(model, loss="squared_error", **options)
    return {node.inputs[0].name for node in graph.nodes if node.op == "Adam"}


def named(name, values):
    return opulate.Tensor.constant(np.float32(values), name)


@pytest.mark.parametrize("hidden", [0, -1e4, -np.inf])
def test_an_attention_mask_is_not_trained(hidden):
    b = opulate.Builder()
    x = b.add("MatMulFusion", b.input("x", (2, 3, 4)), named("w", np.eye(4))) + named("b", [0] * 4)
    scores = b.add("MatMulFusion", x, x, transpose_b=True) * 0.5 + named("mask", [0, 0, hidden])
    mixed = b.add("MatMulFusion", b.add("Softmax", scores, axis=-1), x)
    logits = b.add("MatMulFusion", mixed, named("head", np.eye(4))) + named("bias", [0] * 4)
    assert trained_names(b.finish(y=b.add("Softmax", logits, axis=-1))) == {
        "w",
        "b",
        "head",
        "bias",
    }


def test_the_normalisation_of_an_input_is_trained_only_by_name():
    b = opulate.Builder()
    x = b.add("MulFusion", b.input("x", (2, 3)), named("1/std", [1 / 58, 1 / 57, 1 / 56]), name="n")
    model = b.finish(y=b.add("MatMulFusion", x, named("w", np.eye(3))) * named("gain", [1, 2, 3]))
    assert trained_names(model) == {"w", "gain"}
    assert trained_names(model, trainable=["n"]) == {"1/std"}


def test_a_convolution_is_found_by_its_weight_in_the_source():
    source = onnx_text.model_of(
        "y = Conv(x, filters)", x=onnx_text.floats(1, 2, 5, 5), filters=np.ones((3, 2, 3, 3), "f4")
    )
    assert trained_names(onnx_text.convert(source), trainable=["filt*"]) == {"filters"}


def test_a_spectrum_is_not_trained():
    text = "z = DFT<axis = 1>(x)  half = Mul(z, factor)  y = MatMul(half, w)"
    x, w = onnx_text.floats(2, 16, 1), onnx_text.floats(2, 3)
    model = onnx_text.convert(onnx_text.model_of(text, x=x, w=w, factor=0.5))
    assert trained_names(model) == {"w"}
