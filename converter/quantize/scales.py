"""What the quantisers share: the model to start from, the samples, and scales."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.passes.storage import with_float_weights
from opulate.graph import Model, QuantParam
from opulate.graph.structure import WRITTEN_VERSION
from opulate.runtime.feeds import Feeds
from opulate.schema.dtypes import Array

_BITS_PER_SCALE = 200
"""About what one quantisation entry takes in a file. A short channel saves less than that."""


def asymmetric(low: float, high: float) -> QuantParam:
    """The int8 entry that spans `low` to `high`. Zero is always exact, since padding is zero."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max(float(np.float32((high - low) / 255)), 1e-12) if high > low else 1.0
    return QuantParam(scale, round(-128 - low / scale), inited=True)


def has_short_channels(values: Array, axis: int, bits: int) -> bool:
    return bool(values.size * (32 - bits) <= values.shape[axis] * _BITS_PER_SCALE)


def checked_samples(samples: Iterable[Feeds]) -> Iterable[Feeds]:
    if isinstance(samples, Mapping | np.ndarray):
        raise InputError("calibration must be a list of samples, each a dict or list of inputs")
    return samples


def repeatable(samples: Iterable[Feeds]) -> Iterable[Feeds]:
    """`samples`, for several passes. Only an iterator has to be held in memory for that."""
    return list(samples) if isinstance(samples, Iterator) else samples


def float_copy(model: Model, skip: Collection[str]) -> Model:
    """A copy to quantise, which has the nodes that `skip` names."""
    if unknown := set(skip) - {node.name for node in model.nodes}:
        raise InputError(f"cannot skip the node {min(unknown)!r}: the model has none of that name")
    model = with_float_weights(model)
    model.version = WRITTEN_VERSION
    return model
