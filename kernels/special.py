"""Functions that numpy lacks. Each writes to `y`, which must be contiguous and must not be `x`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opulate.schema.dtypes import FLOAT32, Array

# erf(x) = tanh(x * P(x^2)), with P a minimax fit. P keeps growing past the fitted range, so tanh
# saturates with no clamp. numpy's tanh is vectorised, which makes this the form with fewest passes.
_ERF = (
    1.1283792, 0.102769054, -1.918307e-4, -6.1978475e-4, 8.763736e-5, -5.6684803e-6, 1.4185247e-7,
)  # fmt: skip
_GELU = tuple(term / math.sqrt(2) ** (2 * power + 1) for power, term in enumerate(_ERF))
_GELU_TANH = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))

_BLOCK = 1 << 15
"""Elements that stay in the cache through all the passes over them."""


def sigmoid(x: Array, y: Array) -> Array:
    np.exp(np.negative(x, out=y), out=y)
    y += 1
    np.divide(1, y, out=y)
    return y


def erf(x: Array, y: Array) -> Array:
    if x.dtype != FLOAT32:
        y[...] = np.frompyfunc(math.erf, 1, 1)(x)
        return y
    for source, target in _blocks(x, y):
        _tanh_of_odd_polynomial(_ERF, source, target)
    return y


def gelu(x: Array, y: Array, *, approximate: bool = False) -> Array:
    for source, target in _blocks(x, y):
        if approximate or x.dtype == FLOAT32:
            _tanh_of_odd_polynomial(_GELU_TANH if approximate else _GELU, source, target)
        else:
            erf(source / math.sqrt(2), target)
        target += 1
        target *= 0.5
        target *= source
    return y


def _blocks(x: Array, y: Array) -> Iterator[tuple[Array, Array]]:
    x, y = x.reshape(-1), y.reshape(-1)
    for start in range(0, x.size, _BLOCK):
        yield x[start : start + _BLOCK], y[start : start + _BLOCK]


def _tanh_of_odd_polynomial(terms: Sequence[float], x: Array, y: Array) -> None:
    square = np.square(x)
    np.multiply(square, terms[-1], out=y)
    for term in terms[-2:0:-1]:
        y += term
        y *= square
    y += terms[0]
    y *= x
    np.tanh(y, out=y)
