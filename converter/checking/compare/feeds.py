"""The same inputs for two models, which may differ in names, layout and quantisation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.checking.compare.sides import ModelSide, Side
from opulate.converter.checking.ports import requantized
from opulate.converter.sources.base import Port
from opulate.registry import Quantization
from opulate.runtime.feeds import Feeds, bind_inputs, fits
from opulate.schema.dtypes import Array


def pair_inputs(reference: Side, candidate: Side) -> dict[str, str]:
    """The reference's input for each of the candidate's: by name if they all agree, or in order."""
    if len(reference.inputs) != len(candidate.inputs):
        raise InputError(
            f"the models take different inputs: {list(reference.inputs)} in {reference.label}, "
            f"but {list(candidate.inputs)} in {candidate.label}"
        )
    has_same_names = reference.inputs.keys() == candidate.inputs.keys()
    others = candidate.inputs if has_same_names else reference.inputs
    return dict(zip(candidate.inputs, others, strict=True))


def share_inputs(
    feeds: Feeds, reference: Side, candidate: ModelSide
) -> tuple[list[Array], list[Array]]:
    """Arrays for the reference and for the candidate, from `feeds` that suit either one."""
    specs, pairs = candidate.session.inputs, pair_inputs(reference, candidate)
    given = [feeds] if isinstance(feeds, np.ndarray) else feeds
    if isinstance(given, Mapping) and given.keys() == specs.keys():
        given = [given[name] for name in specs]
    if isinstance(given, list | tuple) and len(given) == len(specs):
        given = [
            _adapted(x, candidate.inputs[key], None, candidate.quant.get(key))
            if isinstance(x, np.ndarray)
            else x
            for key, x in zip(pairs, given, strict=True)
        ]
    own = bind_inputs(specs, given)
    theirs = {}
    for (key, other), x in zip(pairs.items(), own, strict=True):
        port = reference.inputs[other]
        theirs[other] = _adapted(x, port, candidate.quant.get(key), reference.quant.get(other))
        if port.shape is not None and not fits(theirs[other].shape, port.shape):
            raise InputError(
                f"the models take different inputs: {other!r} is {list(port.shape or ())} in "
                f"{reference.label}, but {key!r} is {list(x.shape)} in {candidate.label}"
            )
    return [theirs[key] for key in reference.inputs], own


def _adapted(x: Array, port: Port, old: Quantization | None, new: Quantization | None) -> Array:
    x = requantized(x, old, new, port.dtype)
    if port.shape is None or fits(x.shape, port.shape):
        return x
    if x.ndim >= 3:
        for moved in np.moveaxis(x, -1, 1), np.moveaxis(x, 1, -1):
            if fits(moved.shape, port.shape):
                return moved
    return x.reshape(port.shape) if x.size == 1 and port.shape in ((), (1,)) else x
