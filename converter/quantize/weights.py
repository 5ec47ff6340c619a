"""Smaller weights under unchanged float arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.passes.int8 import weight_axis
from opulate.converter.passes.storage import with_float_weights
from opulate.converter.quantize.groups import store_in_groups
from opulate.converter.quantize.roles import Roles
from opulate.converter.quantize.scales import float_copy, has_short_channels
from opulate.graph import Model, Tensor
from opulate.graph.quantization import store_integers, symmetric
from opulate.graph.variables import sparing_variables
from opulate.graph.weights.entropy import encode_fse
from opulate.graph.weights.storage import Stored
from opulate.schema.dtypes import Array

_MOST_STEPS = 2047
"""On either side of zero, in a mixed-bit weight: the codec's table has to stay small."""


@sparing_variables
def to_float16(model: Model) -> Model:
    """A copy that stores its weights as float16. Arithmetic, inputs and outputs stay float32.

    Other constants stay as they are, and so does a weight that is too large or wholly too small.
    """
    model = with_float_weights(model)
    for tensor, _ in Roles(model).weights():
        values = tensor.data
        assert values is not None
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        bounds = np.finfo(np.float16)
        if largest == 0 or bounds.smallest_normal <= largest <= bounds.max:
            tensor.data = values.astype(np.float16)
    return model


@sparing_variables
def quantize_weights(
    model: Model,
    *,
    bits: int = 8,
    group_size: int | None = None,
    per_channel: bool = True,
    min_size: int = 256,
    min_channels: int = 1,
    skip: Collection[str] = (),
    weight_error: float = 0.02,
) -> Model:
    """A copy that stores the weights of convolutions, products and embeddings as integers.

    They become floats again on loading. Weights stay float if they have fewer than `min_size`
    elements, or fewer than `min_channels` output channels, or if `skip` names their node.
    With a `group_size`, so many successive weights of a matrix or a table share a scale.
    With `bits=0`, each takes the bits that it needs for its typical channel to be within
    `weight_error`, and is entropy-coded.
    """
    if bits != 0 and not 2 <= bits <= 16:
        raise InputError(f"bits must be from 2 to 16, or 0 for mixed bits; found {bits}")
    if not 0 < weight_error < 1:
        raise InputError(f"weight_error must be between 0 and 1, found {weight_error}")
    if group_size is not None and (bits not in (4, 8) or group_size < 8 or group_size % 8):
        raise InputError(
            f"groups take 4 or 8 bits and a multiple of 8 weights; found {bits} and {group_size}"
        )
    model, grouped = float_copy(model, skip), dict[Tensor, int]()
    for tensor, uses in Roles(model).weights():
        values = tensor.data
        assert values is not None
        axes = {
            weight_axis(node) if at == node.params.weight_input and node.name not in skip else None
            for node, at in uses
        }
        axis = axes.pop()
        if axis is None or axes or values.size < max(min_size, 1):
            continue
        channels = values.shape[axis]
        if channels < min_channels or not np.isfinite(values).all():
            continue
        if bits == 0:
            _store_mixed(tensor, values, axis, weight_error)
            continue
        if group_size and values.ndim == 2 and math.gcd(values.shape[1 - axis], group_size) >= 8:
            grouped[tensor] = axis
            continue
        # A whole filter needs more than 4 bits.
        width = 8 if group_size else bits
        if per_channel and has_short_channels(values, axis, width):
            continue
        store_integers(tensor, *symmetric(values, axis if per_channel else None, width))
        for node, _ in uses:
            node.quant_type = "QUANT_WEIGHT"
    if group_size:
        store_in_groups(model, grouped, bits, group_size)
    return model


def _store_mixed(tensor: Tensor, values: Array, axis: int, error: float) -> None:
    """Rounding to a step adds noise of step / √12, which is set against the median channel."""
    channels = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    sizes = np.sqrt(np.square(channels, dtype=np.float64).mean(1))
    if not sizes.any():
        return
    step = max(error * 12**0.5 * np.median(sizes[sizes > 0]), np.abs(values).max() / _MOST_STEPS)
    counts, symbols = np.unique(
        np.rint(values.ravel() / step).astype(np.int16), return_inverse=True
    )
    if len(counts) > 1 and (raw := encode_fse(symbols, counts * step)).size < values.nbytes:
        tensor.stored = Stored(raw, "FSE")
