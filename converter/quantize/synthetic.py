"""Made-up samples, for a model that is quantised without real ones.

They show which channels are large whatever the input, and which move together. Nothing that
follows from them changes what a model computes, only the direction in which weights are rounded.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from opulate.base.errors import OpulateError
from opulate.converter.checking.samples import sample_inputs
from opulate.converter.passes.operands import is_a
from opulate.converter.quantize.samples import Samples
from opulate.graph import Model, Tensor
from opulate.graph.state import cache_pairs
from opulate.kernels.operators.gather import GatherParameter
from opulate.runtime import Session
from opulate.schema.dtypes import Array

_COUNT = 4
_PATCHES = 200


def made_up_samples(model: Model) -> Samples | None:
    """None if the model runs on no random input."""
    caches, random = cache_pairs(model), np.random.default_rng(0)
    inputs = [x for x in model.inputs if x not in caches]
    lookups = (node.inputs for node in model.nodes if is_a(node, GatherParameter))
    rows = {ids: table.shape[0] for table, ids, *_ in lookups if table.is_constant and table.shape}

    def varied(x: Tensor, like: Array) -> Array:
        if "mask" in x.name.lower():
            return np.ones_like(like)
        if like.dtype.kind == "f" and like.size:
            return (
                _picture(like.shape, random)
                if like.ndim == 4
                else random.choice(like.ravel(), like.shape)
            )
        if x not in rows:
            return np.indices(like.shape)[-1] if "position" in x.name and like.ndim else like
        ids = random.integers(0, max(rows[x], 1), like.shape)
        ids.flat[:1] = 0  # a text's first position is unlike all others
        return ids

    with suppress(OpulateError):
        session = Session(model, "numpy")
        for likes in sample_inputs(inputs):
            with suppress(OpulateError):
                samples = Samples.of(
                    [list(map(varied, inputs, likes)) for _ in range(_COUNT)], model
                )
                session.run(samples[0])
                return samples
    return None


def _picture(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Overlapping patches of all sizes, which have the statistics of photographs."""
    axis = 1 if shape[1] < shape[3] else 3
    batch, height, width = (n for at, n in enumerate(shape) if at != axis)
    pixels = np.zeros((batch, height, width, shape[axis]))
    rows, columns = np.indices((height, width)) / math.sqrt(max(height * width, 1))
    for radius in 1.5 * np.arange(1.0, _PATCHES) ** -0.85:
        y, x = random.random(2) * (rows.max(initial=0), columns.max(initial=0))
        colour = random.normal(0, 0.9) + random.normal(0, 0.4, shape[axis])
        pixels[:, np.hypot(rows - y, columns - x) < radius] = colour
    pixels += random.normal(0, 0.15, (batch, height, width, 1))
    return np.moveaxis(pixels, 3, axis)
