import numpy as np
import pytest

from opulate import ModelError
from opulate.testing import check_operator

HEADS, SIZE, WIDTH = 2, 3, 6
ATTRS = {"head_num": HEADS, "head_size": SIZE}
_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.uniform(-1, 1, shape).astype(np.float32)


Q, K, V = floats(2, 4, 5), floats(2, 7, 5), floats(2, 7, 5)
W, W_OUT, BIAS, BIAS_OUT = floats(3, 5, WIDTH), floats(WIDTH, 5), floats(3, WIDTH), floats(5)


def reference(bias, bias_out, logit):
    """`logit(query, key, (batch, head, row, column))` scores one pair."""
    q, k, v = (x @ w + b for x, w, b in zip((Q, K, V), W, bias, strict=True))
    mixed = np.zeros_like(q)
    for n, head, row in np.ndindex(2, HEADS, 4):
        part = slice(head * SIZE, (head + 1) * SIZE)
        shares = np.exp(
            [logit(q[n, row, part], k[n, c, part], (n, head, row, c)) for c in range(7)]
        )
        mixed[n, row, part] = shares @ v[n, :, part] / shares.sum()
    return mixed @ W_OUT + bias_out


@pytest.mark.parametrize("cross", [False, True])
def test_with_biases_and_a_mask(cross):
    mask = (floats(2, 4, 7) > -0.5).astype(np.float32)
    expected = reference(
        BIAS, BIAS_OUT, lambda q, k, at: q @ k / SIZE**0.5 if mask[at[0], at[2], at[3]] else -np.inf
    )
    weights = [W[0], np.hstack(W[1:])] if cross else [np.hstack(W)]
    inputs = Q, K, V, *weights, W_OUT, BIAS.ravel(), BIAS_OUT, mask
    keys, values = ((x @ W[i] + BIAS[i]).reshape(2, 7, HEADS, SIZE) for i, x in ((1, K), (2, V)))
    expected = [expected, keys.transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3)]
    check_operator("Attention", *inputs, cross=cross, outputs=3, expected=expected, **ATTRS)


def test_with_a_position_bias():
    bias = floats(1, HEADS, 4, 7)
    expected = reference([0] * 3, 0, lambda q, k, at: q @ k + bias[0][at[1:]])
    weights = np.hstack(W), W_OUT, bias
    check_operator("Attention", Q, K, V, *weights, scale=1, expected=expected, **ATTRS)
    check_operator("Attention", Q[1], K[1], V[1], *weights, scale=1, expected=expected[1], **ATTRS)


def test_with_relative_positions():
    positions, w, u, v = (
        floats(2, 14, 5),
        floats(5, WIDTH),
        floats(HEADS, SIZE),
        floats(HEADS, SIZE),
    )

    def logit(q, k, at):
        n, head, row, column = at
        position = (positions[n, 4 - row + column] @ w).reshape(HEADS, SIZE)[head]
        return ((q + u[head]) @ k + (q + v[head]) @ position) / SIZE**0.5

    inputs = Q, K, V, positions, *W, w, u, v, W_OUT, *BIAS, BIAS_OUT
    check_operator("Attention", *inputs, expected=reference(BIAS, BIAS_OUT, logit))


def test_weights_must_fit_the_heads():
    inputs = Q, K, V, np.hstack(W), W_OUT, BIAS.ravel(), BIAS_OUT
    with pytest.raises(ModelError, match=r"w_qkv must have shape \[5, 24\], found \[5, 18\]"):
        check_operator("Attention", *inputs, head_num=2, head_size=4)
