"""Rounding to the 16-bit float types, in float32, which is all that a .ms model computes in.

No step outgrows its input, and a device that runs these nodes in float16 keeps that input.
"""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, OBJECT


def to_float16(x: Tensor) -> Tensor:
    """float32 that holds what a cast to float16 gives."""
    if x.data is not None and x.dtype != OBJECT:
        return emit.const(x.data.astype(np.float16), FLOAT32)
    if x.dtype.itemsize == 1:
        return emit.cast(x, FLOAT32)
    x = emit.cast(x, FLOAT32)
    subnormal = (x + 0.75) - 0.75  # next to 0.75, float32 has steps of 2^-24 too
    y = _unless_narrow(x, emit.where(emit.absolute(x) < 2**-14, subnormal, _shortened(x, 13)))
    return y / emit.clamp(2048 - emit.absolute(y) / 32, 0, 1)  # by zero, past 65,504


def to_bfloat16(x: Tensor) -> Tensor:
    """float32 that holds what a cast to bfloat16 gives. Below 1e-33 it may be a step off."""
    x = emit.cast(x, FLOAT32)
    return _unless_narrow(x, _shortened(x, 16))


def _shortened(x: Tensor, bits: int) -> Tensor:
    """`x` rounded to even without its last bits, by Veltkamp's splitting scaled down."""
    small = x * 2.0**-bits
    spread = x - small
    return ((spread + small) - spread) / 2.0**-bits


def _unless_narrow(x: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, but `x` where that is not finite or the arithmetic itself has only 16 bits."""
    probe = emit.absolute(x) + 1
    return emit.where(probe * (1 - 2**-13) < probe, rounded, x)
