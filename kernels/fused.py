"""The activation that a convolution, a product or an element-wise operator applies to its result."""

from __future__ import annotations

import math

import numpy as np

from opulate.kernels.checks import FusedActivation
from opulate.schema.dtypes import Array

_BOUNDS = {"NO_ACTIVATION": (-math.inf, math.inf), "RELU": (0.0, math.inf), "RELU6": (0.0, 6.0)}


def activation_bounds(activation: FusedActivation) -> tuple[float, float]:
    """The least and greatest value that `activation` lets through."""
    return _BOUNDS[activation]


def apply_activation(activation: FusedActivation, y: Array) -> Array:
    """Clamp `y` in place, and return it."""
    if activation == "RELU":
        np.maximum(y, y.dtype.type(0), out=y)
    elif activation == "RELU6":
        y.clip(y.dtype.type(0), y.dtype.type(6), out=y)
    return y
