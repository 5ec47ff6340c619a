import numpy as np
import pytest

from opulate import ModelError
from opulate.testing import check_operator, constant

from .onnx_node import run_onnx_node

SIZES = [(1, 1, 1, 1), (5, 1, 3, 4), (4, 3, 2, 7)]
sized = pytest.mark.parametrize(("steps", "batch", "width", "hidden"), SIZES)
both_ways = pytest.mark.parametrize("directions", [1, 2])


def floats(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def operands(gates, directions, steps, batch, width, hidden):
    rows, state = (directions, gates * hidden), (directions, batch, hidden)
    bias = directions, 2 * gates * hidden
    return floats((steps, batch, width), (*rows, width), (*rows, hidden), bias, state, state)


def on_onnxruntime(op, x, w, r, bias, lengths, *states, **more):
    attrs = {"hidden_size": r.shape[2], "direction": "bidirectional" if len(w) == 2 else "forward"}
    return run_onnx_node(
        op, x, w, r, bias, lengths, *states, outputs=1 + len(states), **attrs | more
    )


@sized
@both_ways
@pytest.mark.parametrize("given", [constant, np.asarray])
def test_lstm(given, directions, steps, batch, width, hidden):
    x, *weights, h, c = operands(4, directions, steps, batch, width, hidden)
    expected = on_onnxruntime("LSTM", x, *weights, None, h, c)
    inputs = x, *map(given, weights), h, c
    check_operator("LSTM", *inputs, bidirectional=directions == 2, outputs=3, expected=expected)


@both_ways
@pytest.mark.parametrize("biases", [0, 1, 2])
def test_lstm_with_flat_weights(directions, biases):
    x, w, r, bias, h, c = operands(4, directions, 4, 3, 2, 5)
    bias[:, 20 * biases :] = 0
    y, *states = on_onnxruntime("LSTM", x, w, r, bias, None, h, c)
    w, r = (a.reshape(directions, 4, -1)[:, [0, 2, 3, 1]].reshape(directions, -1) for a in (w, r))
    bias = bias.reshape(directions, 2, 4, 5)[:, :biases, [0, 2, 3, 1]]
    parts = [np.hstack([w, r]), bias] if biases == 2 else [w, r, bias]
    flat = constant(np.concatenate([part.ravel() for part in parts]))
    expected = [y.transpose(0, 2, 1, 3).reshape(4, 3, -1), *states]
    attrs = {"bidirectional": directions == 2, "has_bias": biases > 0}
    check_operator("LSTM", x, h, c, flat, attrs=attrs, outputs=3, expected=expected)


def test_lstm_with_zoneout_and_a_projection():
    shapes = (3, 2, 4), (1, 20, 4), (1, 20, 3), (1, 40), (1, 2, 3), (1, 2, 5), (1, 3, 5)
    inputs = x, (w,), (r,), (bias,), (h,), (c,), (projection,) = floats(*shapes)
    ys = []
    for step in x:
        i, o, f, g = np.split(step @ w.T + h @ r.T + bias[:20] + bias[20:], 4, axis=1)
        cell = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        ys.append((np.tanh(cell) / (1 + np.exp(-o))) @ projection.T)
        c, h = 0.25 * c + 0.75 * cell, 0.1 * h + 0.9 * ys[-1]
    expected = [np.array(ys)[:, None], h[None], c[None]]
    check_operator(
        "LSTM", *inputs, zoneout_cell=0.25, zoneout_hidden=0.1, outputs=3, expected=expected
    )


@sized
@both_ways
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("order", [{}, {"linear_before_reset": 1}])
def test_gru(order, is_ragged, directions, steps, batch, width, hidden):
    x, *weights, h, _ = operands(3, directions, steps, batch, width, hidden)
    lengths = np.arange(batch, dtype=np.int32) + 1 if is_ragged else None
    expected = on_onnxruntime("GRU", x, *weights, lengths, h, **order)
    inputs = x, *map(constant, weights), h, *[lengths] * is_ragged
    attrs = {"bidirectional": directions == 2, **order}
    check_operator("GRU", *inputs, **attrs, outputs=2, expected=expected)


def test_no_steps_leave_the_state_as_it_was():
    x, w, r, bias, h, c = operands(4, 1, 0, 2, 3, 4)
    expected = [np.empty((0, 1, 2, 4), np.float32), h, c]
    check_operator("LSTM", x, w, r, bias, h, c, outputs=3, expected=expected)


def test_a_state_for_another_batch_is_refused():
    x, w, r, bias, h, c = operands(4, 1, 2, 3, 3, 4)
    with pytest.raises(ModelError, match=r"h0 must have shape \[1, 2, 4\], found \[1, 3, 4\]"):
        check_operator("LSTM", x[:, :2], w, r, bias, h, c)
