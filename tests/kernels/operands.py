"""Short ways to write an operator's inputs, and to say what should become of them."""

import numpy as np
import pytest

from opulate.base.errors import ModelError
from opulate.testing import check_operator, constant

from .onnx_node import run_onnx_node

INF, NAN = np.inf, np.nan
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def fixed(values):
    """An int32 constant, such as an axis or a shape."""
    return constant(i32(values))


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(-3, 3, shape), np.float32)


def onnx_result(op, *inputs, **attrs):
    return run_onnx_node(op, *inputs, **attrs)[0]


def assert_refused(message, op, *inputs, **attrs):
    with pytest.raises(ModelError, match=message):
        check_operator(op, *inputs, **attrs)
