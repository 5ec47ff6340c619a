"""The element-wise operations that a kernel can apply to its results, by name."""

from __future__ import annotations

import operator
from collections.abc import Callable

from opulate.kernels.jit import vecmath
from opulate.kernels.jit.ir import FLOAT, I32, Value

_BELOW_HALF = 0.5 - 2**-25
"""A full half would carry the float just below a half up to 1."""


def _whole_part(x: Value) -> Value:
    return x.convert(I32).convert(FLOAT)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "fma": Value.fma,
    "negative": operator.neg,
    "abs": abs,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "at_least": Value.at_least,
    "at_most": Value.at_most,
    "maximum": vecmath.maximum,
    "minimum": vecmath.minimum,
    "if_positive": lambda x, then, otherwise: then.where(x > 0.0, otherwise),
    "zero_if_nan": lambda x: x.like(0).where(x.is_nan(), x),
    # Both send halves away from zero, and are for numbers that fit an int32.
    "round": lambda x: _whole_part(x + x.like(_BELOW_HALF).intrinsic("copysign", x)),
    "round_positive": lambda x: _whole_part(x + _BELOW_HALF),
    "exp": vecmath.exp,
    "expm1_of_negative": vecmath.expm1_of_negative,
    "sigmoid": vecmath.sigmoid,
    "tanh": vecmath.tanh,
    "erf": vecmath.erf,
}

_CYCLES = {"divide": 4, "sqrt": 5, "round": 2} | dict.fromkeys(
    ("exp", "expm1_of_negative", "sigmoid", "tanh", "erf"), 12
)


def cycles_of(operation: str) -> int:
    """Roughly, for one vector."""
    return _CYCLES.get(operation, 1)
