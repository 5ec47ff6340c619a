"""Each gradient against finite differences of its forward operator, on every backend."""

import numpy as np
import pytest

import opulate
from opulate import Builder, Session
from opulate.testing import check_operator, constant
from support.exported import run_exported
from support.lenet import channels_first


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def forward(op, *inputs, outputs=1, **attrs):
    """`op` as a function of its float inputs, which gives a list."""
    b = Builder()
    operands = [b.input(f"x{i}", x.shape) if is_real(x) else x for i, x in enumerate(inputs)]
    session = Session(b.finish(*b.add_multi(op, *operands, outputs=outputs, **attrs)), "numpy")
    return lambda *xs: list(session.run([x for x in xs if is_real(x)]).values())


def is_real(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def slopes(function, inputs, at, dys, step=1e-2):
    """The gradient of sum(outputs * dys) at input `at`, by central differences."""

    def total(index, shift):
        moved = inputs[at].copy()
        moved[index] += shift
        ys = function(*inputs[:at], moved, *inputs[at + 1 :])
        return sum(np.sum(np.float64(y) * dy) for y, dy in zip(ys, dys, strict=False))

    found = [total(index, step) - total(index, -step) for index in np.ndindex(inputs[at].shape)]
    return np.float32(np.reshape(found, inputs[at].shape) / (2 * step))


def differentiated(op, *inputs, wrt=(0,), step=1e-2, **attrs):
    """The result, a gradient for it, and the gradients of the inputs."""
    function = forward(op, *inputs, **attrs)
    (y,) = function(*inputs)
    dy = normal(*y.shape, seed=9)
    return y, dy, *(slopes(function, inputs, at, [dy], step) for at in wrt)


def check(op, *inputs, expected, **attrs):
    outputs = len(expected) if isinstance(expected, list) else 1
    check_operator(op, *inputs, expected=expected, outputs=outputs, atol=2e-3, rtol=2e-3, **attrs)


X = np.float32([[-7, -3.5, -2, -0.4], [0.3, 1.7, 4, 6.5]])


@pytest.mark.parametrize(
    ("kind", "order"),
    [(kind, "dy x") for kind in ("RELU", "RELU6", "LEAKY_RELU", "HSWISH", "GELU", "SOFTPLUS")]
    + [("HSIGMOID", "dy x"), ("ELU", "dy y"), ("SIGMOID", "y dy"), ("TANH", "y dy")],
)
def test_activations(kind, order):
    attrs = {"activation_type": kind} | ({"alpha": 0.3} if kind in ("LEAKY_RELU", "ELU") else {})
    y, dy, dx = differentiated("Activation", X, **attrs)
    check(
        "ActivationGrad", *map({"x": X, "y": y, "dy": dy}.get, order.split()), expected=dx, **attrs
    )


@pytest.mark.parametrize(
    ("op", "order"),
    [("Abs", "x dy"), ("Log", "dy x"), ("Sqrt", "y dy"), ("Rsqrt", "y dy"), ("Neg", "dy")],
)
def test_unary(op, order):
    x = X if op in ("Abs", "Neg") else abs(X)
    y, dy, dx = differentiated(op, x)
    check(f"{op}Grad", *map({"x": x, "y": y, "dy": dy}.get, order.split()), expected=dx)


def test_power():
    _, dy, dx = differentiated("PowFusion", X, 3.0, scale=0.2, shift=0.5)
    check("PowerGrad", dy, X, power=3, scale=0.2, shift=0.5, expected=dx)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Maximum", "Minimum"])
@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((2, 1, 3), (2, 1)), ((), (3,))])
def test_binary(op, shapes):
    a, b = (np.asarray(abs(normal(*shape, seed=i)) + 0.5) for i, shape in enumerate(shapes))
    is_extremum = op.endswith("mum")
    _, dy, *both = differentiated(op if is_extremum else f"{op}Fusion", a, b, wrt=(0, 1), step=2e-3)
    check(f"{op}Grad", *((a, b, dy) if is_extremum else (dy, a, b)), expected=both)


def test_moves():
    x = normal(2, 3, 4)
    _, dy, db = differentiated("BiasAdd", x, normal(4), wrt=(1,))
    check("BiasAddGrad", dy, expected=db)
    _, dy, dx = differentiated("Flatten", x, axis=1)
    check("FlattenGrad", dy, constant([2, 3, 4]), expected=dx)
    bounds, masks = ([1, 2, 0], [2, 0, 0], [1, -1, 2]), {"shrink_axis_mask": 1, "end_mask": 4}
    _, dy, dx = differentiated("StridedSlice", x, *bounds, **masks)
    check("StridedSliceGrad", dy, *map(constant, ([2, 3, 4], *bounds)), expected=dx, **masks)


def test_dropout():
    mask = np.float32([1, 0, 1])
    check("DropoutGrad", np.float32([1, 2, 3]), mask, keep_prob=0.5, expected=np.float32([2, 0, 6]))


def assert_adjoint(function, inputs, at, dy, gradient):
    """For an operator that is linear in input `at`: <f(v), dy> is <v, gradient> for any v."""
    for seed in range(3):
        v = normal(*inputs[at].shape, seed=20 + seed)
        (y,) = function(*inputs[:at], v, *inputs[at + 1 :])
        assert np.sum(y * dy) == pytest.approx(
            np.sum(v * gradient), rel=1e-4, abs=1e-4 * y.size**0.5
        )


CONVOLUTIONS = [
    ((2, 7, 6, 3), (4, 3, 2, 3), {}),
    ((2, 8, 7, 4), (6, 3, 3, 2), {"group": 2, "stride": (2, 2), "pad_mode": "SAME"}),
    ((3, 7, 8, 19), (19, 3, 3, 1), {"group": 19, "stride": (2, 1), "pad_list": (1, 0, 2, 1)}),
    ((1, 9, 9, 2), (5, 2, 3, 2), {"dilation": (3, 2), "stride": (1, 3)}),
    ((2, 6, 6, 3), (2, 1, 1, 3), {"stride": (2, 2)}),
    ((2, 3, 3, 50), (70, 2, 2, 50), {}),
    ((4, 48, 48, 1), (2, 3, 3, 1), {"pad_mode": "SAME"}),
]


@pytest.mark.parametrize(("shape", "filters", "attrs"), CONVOLUTIONS)
def test_convolution(shape, filters, attrs):
    attrs = {"stride": (1, 1), "dilation": (1, 1), "group": 1} | attrs
    x, w, close = normal(*shape), normal(*filters), {"atol": 1e-3, **attrs}
    function = forward("Conv2DFusion", x, w, **attrs)
    dy = normal(*function(x, w)[0].shape)
    check_operator("Conv2DFusion", x, w, normal(len(w)), activation_type="RELU", **close)
    check_operator("Conv2DFusion", x, constant(w), normal(len(w)), **close)
    dx = check_operator("Conv2DBackpropInputFusion", dy, w, constant(channels_first(x)), **close)
    dw = check_operator("Conv2DBackpropFilterFusion", dy, x, constant(channels_first(w)), **close)
    assert_adjoint(function, (x, w), 0, dy, dx)
    assert_adjoint(function, (x, w), 1, dy, dw)


def test_transposed_convolution():
    x, w, attrs = normal(2, 3, 4, 4), normal(4, 3, 2, 3), {"stride": (2, 2), "group": 2}
    function = forward("Conv2dTransposeFusion", x, w, **attrs)
    dy = normal(*function(x, w)[0].shape)
    dw = check_operator("DeConv2DGradFilter", dy, x, kernel_size=(3, 2), **attrs)
    assert_adjoint(function, (x, w), 1, dy, dw)


@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize(("window", "stride", "mode"), [(2, 2, "VALID"), (3, 2, "SAME")])
def test_pooling(kind, window, stride, mode):
    x = np.float32(np.random.default_rng(0).permutation(120).reshape(2, 5, 4, 3) / 20)
    attrs = {"kernel_size": (window, window), "strides": (stride, stride), "pad_mode": mode}
    y, dy, dx = differentiated(f"{kind}PoolFusion", x, **attrs)
    check(f"{kind}PoolGrad", x, y, dy, expected=dx, **attrs)


def test_the_first_of_equal_maxima_takes_the_gradient():
    x, one = np.float32([0, 5, 5, 5]).reshape(1, 2, 2, 1), np.ones((1, 1, 1, 1), np.float32)
    expected = np.float32([0, 1, 0, 0]).reshape(x.shape)
    check("MaxPoolGrad", x, 5 * one, one, kernel_size=(2, 2), strides=(2, 2), expected=expected)


@pytest.mark.parametrize("method", ["LINEAR", "NEAREST"])
@pytest.mark.parametrize("mode", ["ASYMMETRIC", "ALIGN_CORNERS"])
def test_resize(method, mode):
    x = normal(1, 3, 4, 2)
    _, dy, dx = differentiated("Resize", x, [7, 3], method=method, coordinate_transform_mode=mode)
    for size in x, constant([3, 4]):
        check(
            "ResizeGrad", dy, size, method=method, align_corners=mode != "ASYMMETRIC", expected=dx
        )


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm(is_training):
    inputs, dy = (normal(2, 2, 3, 2), normal(2), normal(2, seed=1)), normal(2, 2, 3, 2, seed=1)
    moments = inputs[0].mean((0, 1, 2)), inputs[0].var((0, 1, 2))

    def function(x, scale, offset):
        mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if is_training else moments
        return [(x - mean) / np.sqrt(variance + 0.1) * scale + offset]

    expected = [slopes(function, inputs, at, [dy]) for at in range(3)]
    attrs = {"epsilon": 0.1, "is_training": is_training}
    check("BatchNormGrad", dy, *inputs[:2], *moments, expected=expected, **attrs)


def test_layer_norm():
    x, gamma, axes = normal(2, 3, 4), normal(4), {"begin_norm_axis": 1, "begin_params_axis": -1}
    _, dy, *expected = differentiated("LayerNormFusion", x, gamma, normal(4), wrt=range(3), **axes)
    check("LayerNormGrad", x, dy, x.var((1, 2)), x.mean((1, 2)), gamma, expected=expected, **axes)


@pytest.mark.parametrize("way", ["numpy", "jit", "watched", "exported"])
def test_layer_norm_grad_takes_the_forward_epsilon(way):
    x, gamma, axes = normal(3, 4), normal(4), {"begin_norm_axis": 1, "begin_params_axis": 1}
    _, dy, *expected = differentiated("LayerNormFusion", x, gamma, wrt=(0, 1), epsilon=0.5, **axes)
    b = Builder()
    given = b.input("x", x.shape)
    _, mean, variance = b.add_multi("LayerNormFusion", given, gamma, outputs=3, epsilon=0.5, **axes)
    operands = given, dy, b.add("Reshape", variance, [3, 1]), mean, gamma
    model = b.finish(*b.add_multi("LayerNormGrad", *operands, outputs=2, **axes))
    if way == "exported":
        found = run_exported(model, [x])
    else:
        session = Session(model, "auto" if way == "watched" else way)
        found = session.run([x], check_finite=way == "watched").values()
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-3)
    assert len(model.nodes[-1].inputs) == 5


@pytest.mark.parametrize(("directions", "biases"), [(1, 0), (1, 2), (2, 1), (2, 2)])
def test_lstm(directions, biases):
    x, (h0, c0) = normal(3, 2, 3), normal(2, directions, 2, 2)
    inputs = x, h0, c0, normal(directions * 8 * (5 + biases), 1, 1) / 2
    attrs = {"bidirectional": directions == 2, "has_bias": biases > 0}
    function = forward("LSTM", *inputs, outputs=3, **attrs)
    ys = function(*inputs)
    dys = [normal(*y.shape, seed=i) for i, y in enumerate(ys)]
    expected = [slopes(function, inputs, at, dys) for at in range(4)]
    check("LSTMGrad", *inputs, *ys, *dys, x, expected=expected, **attrs)
    if biases != 1:
        operands = ys[0], *dys, inputs[3], h0, c0, x, x
        check("LSTMGradData", *operands, expected=expected[:3], **attrs)
        gates = check_operator("LSTMGradData", *operands, outputs=4, **attrs)[3]
        check("LSTMGradWeight", x, h0, ys[0], gates, x, expected=expected[3], **attrs)


LOGITS, LABELS = normal(3, 4), np.int32([2, 0, 3])
TARGETS = np.eye(4, dtype=np.float32)[LABELS]
CHANCES = 1 / (1 + np.exp(-LOGITS))
SURPRISES = -np.log(np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True))[range(3), LABELS]
BINARY = -np.log(np.where(TARGETS, CHANCES, 1 - CHANCES))


def test_softmax_cross_entropy():
    op = "SparseSoftmaxCrossEntropyWithLogits"
    check(op, LOGITS, LABELS, expected=SURPRISES.mean(keepdims=True))
    dx = slopes(forward(op, LOGITS, LABELS), (LOGITS, LABELS), 0, [1])
    check(op, LOGITS, LABELS, is_grad=True, expected=dx)
    check("SoftmaxCrossEntropyWithLogits", LOGITS, TARGETS, expected=[SURPRISES[:, None], 3 * dx])
    with pytest.raises(opulate.OpulateError, match="4"):
        check_operator(op, LOGITS, np.int32([0, 4, 1]))


def test_sigmoid_cross_entropy():
    op = "SigmoidCrossEntropyWithLogits"
    check(op, LOGITS, TARGETS, expected=BINARY)
    check(op, np.float32([200, -200]), np.float32([0, 0]), expected=np.float32([200, 0]))
    _, dy, dx = differentiated(op, LOGITS, TARGETS)
    check(f"{op}Grad", LOGITS, TARGETS, dy, expected=dx)


@pytest.mark.parametrize("reduction", ["NONE", "MEAN", "REDUCTION_SUM"])
def test_reduced_losses(reduction):
    op, weights, attrs = "BinaryCrossEntropy", abs(normal(3, 4, seed=2)), {"reduction": reduction}
    reduce = {"NONE": np.asarray, "MEAN": np.mean, "REDUCTION_SUM": np.sum}[reduction]
    check(op, CHANCES, TARGETS, weights, expected=np.atleast_1d(reduce(BINARY * weights)), **attrs)
    _, dy, dx = differentiated(op, CHANCES, TARGETS, weights, step=1e-3, **attrs)
    check(f"{op}Grad", CHANCES, TARGETS, dy, weights, expected=dx, **attrs)
    _, dy, dx = differentiated("NLLLoss", LOGITS, LABELS, weights[0], **attrs)
    total = weights[0][LABELS].sum()
    check("NLLLossGrad", LOGITS, dy, LABELS, weights[0], total, expected=dx, **attrs)


def test_smooth_l1():
    zeros = np.zeros_like(X)
    check(
        "SmoothL1Loss",
        X,
        zeros,
        beta=1.8,
        expected=np.where(abs(X) < 1.8, X * X / 3.6, abs(X) - 0.9),
    )
    _, dy, dx = differentiated("SmoothL1Loss", X, zeros, beta=1.8)
    check("SmoothL1LossGrad", X, zeros, dy, beta=1.8, expected=dx)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("ActivationGrad", [X, X[0]], {"activation_type": "RELU"}, "as many elements"),
        ("ActivationGrad", [X, X], {"activation_type": "SELU"}, "found SELU"),
        (
            "MaxPoolGrad",
            [normal(1, 4, 4, 1)] * 3,
            {"kernel_size": (2, 2), "strides": (2, 2)},
            r"\[1, 2, 2",
        ),
        (
            "Conv2DBackpropFilterFusion",
            [normal(1, 4, 4, 1)] * 2,
            {"kernel_size": (3, 3)},
            r"\[1, 2, 2",
        ),
    ],
)
def test_operands_that_do_not_fit_are_refused(op, inputs, attrs, message):
    with pytest.raises(opulate.ModelError, match=message):
        check_operator(op, *inputs, **attrs)
