"""The Custom operators of later runtimes, and Affine's variants, against plain loops."""

import itertools

import numpy as np
import pytest

import opulate
from opulate import Model, ModelError, Node, QuantParam, Tensor
from opulate.registry import scoped_registrations
from support.forms import Draw


def run(model, *feeds):
    return next(iter(opulate.Session(model, "numpy").run(list(feeds)).values()))


def apply(op, x, *constants, **attrs):
    d = Draw(0)
    model = d.builder.finish(d.add(op, d.feed(x), *constants, **attrs))
    return run(opulate.load(model.to_bytes()), x)


def floats(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f4")


def test_is_inf():
    x = np.float32([np.inf, -np.inf, np.nan, 3e38])
    assert apply("Custom:IsInf", x).tolist() == [True, True, False, False]


def test_masked_fill():
    x, mask = np.float32([[1, np.nan], [3, 4]]), np.array([[False, True], [True, False]])
    assert apply("Custom:MaskedFill", x, mask, np.float32([[[-9]]])).tolist() == [[1, -9], [-9, 4]]
    with pytest.raises(ModelError, match="the mask must have shape"):
        apply("Custom:MaskedFill", x, mask[0], np.float32(0))


def test_scatter_max_keeps_the_largest_of_repeated_indices():
    x, updates = np.float32([[5, 5], [1, 1]]), np.float32([[7, 0], [2, 3], [4, 9]])
    y = apply("Custom:TensorScatterMax", x, np.int32([[1], [1], [0]]), updates)
    assert y.tolist() == [[5, 9], [7, 3]]


def test_custom_gru():
    x, w, r, h = floats(4, 2, 5), floats(9, 5), floats(9, 3), floats(2, 3)
    w_bias, r_bias = floats(2, 9)
    y = apply("Custom:CustomGRU", x, w, r, w_bias, r_bias, h)
    for step, row in enumerate(x):
        a, b = np.split(row @ w.T + w_bias, 3, 1), np.split(h @ r.T + r_bias, 3, 1)
        reset, update = (1 / (1 + np.exp(-a[gate] - b[gate])) for gate in (0, 1))
        h = update * h + (1 - update) * np.tanh(a[2] + reset * b[2])
        np.testing.assert_allclose(y[step], h, atol=1e-5)


def test_a_plugin_keeps_a_name_that_it_had_first():
    with scoped_registrations():

        @opulate.reg_populate("Custom:IsInf")
        class Mine(opulate.OpParameter):
            pass

        assert isinstance(Node("Custom:IsInf").params, Mine)


def tiled(b, wide, deep):
    """[batch, depth, columns], element by element."""
    batch, depth, columns = b.shape
    tiles = np.zeros((batch, -(-columns // wide), -(-depth // deep), wide, deep), b.dtype)
    for n, k, c in np.ndindex(b.shape):
        tiles[n, c // wide, k // deep, c % wide, k % deep] = b[n, k, c]
    return tiles


def packed_file(monkeypatch, nodes, x, weight, tiles):
    """No valid model has a constant with more data than its shape, so the check is turned off."""
    weight.stored = Tensor.constant(tiles).stored
    with monkeypatch.context() as patch:
        patch.setattr("opulate.graph.weights.storage.check", lambda *arguments: None)
        patch.setattr("opulate.graph.tensor.check", lambda *arguments: None, raising=False)
        return Model([x], nodes[-1].outputs, nodes).to_bytes()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_packed_float_weight(is_transposed, monkeypatch):
    a, b, x = floats(2, 3, 5), floats(2, 5, 11), Tensor("x", (2, 3, 5))
    weight = Tensor.constant(b.swapaxes(1, 2) if is_transposed else b)
    attrs = {"activation_type": "1", "transpose_a": "0", "transpose_b": str(int(is_transposed))}
    nodes = [Node("Custom:MatmulFusionPacked", [x, weight], [Tensor("y")], attrs, name="product")]
    data = packed_file(monkeypatch, nodes, x, weight, tiled(b, 8, 1))
    model = opulate.load(data)
    for loaded in (model, opulate.load(model.to_bytes())):
        np.testing.assert_allclose(run(loaded, a), np.maximum(a @ b, 0), atol=1e-5)
    (finding,) = opulate.check(data, target="mindspore-lite").findings
    assert finding.node == "product" and finding.is_fixable
    assert not opulate.check(opulate.fix(data), target="mindspore-lite").findings
    with pytest.raises(ModelError, match="640 bytes, but its data has 320"):
        opulate.load(packed_file(monkeypatch, nodes, x, weight, tiled(b[:1], 8, 1)))


def test_a_packed_int8_weight_loses_its_sums(monkeypatch):
    b = (floats(1, 6, 19) * 40).astype("i1")
    x, weight = Tensor("x", (2, 6)), Tensor.constant(b[0], quant=[QuantParam(0.5, inited=True)])
    attrs = dict.fromkeys(("activation_type", "transpose_a", "transpose_b"), "0")
    inputs = [x, weight, Tensor.constant(b[0].sum(0, "i4"))]
    nodes = [
        Node("Custom:MatmulFusionPacked", inputs, [Tensor("y")], attrs, quant_type="QUANT_DYNAMIC")
    ]
    (node,) = opulate.load(packed_file(monkeypatch, nodes, x, weight, tiled(b, 16, 4))).nodes
    assert (node.op, len(node.inputs)) == ("MatMulFusion", 2)
    np.testing.assert_array_equal(node.inputs[1].data, b[0])


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
def test_affine_with_softplus_and_no_bias(flip_a, flip_b):
    x, w = floats(1, 6, 2), floats(4, 4)
    flags = {"transpose_a": flip_a, "transpose_b": flip_b}
    y = apply("Affine", x, w, context=[-1, 1], output_dim=4, activation_type="SOFTPLUS", **flags)
    rows = np.array([[*x[0, row], *x[0, row + 2]] for row in range(4)])
    product = (rows.T if flip_a else rows) @ (w.T if flip_b else w)
    np.testing.assert_allclose(y[0], np.log1p(np.exp(product)), atol=1e-5)
