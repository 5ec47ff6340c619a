"""`quantize_within`: leaving in float the few nodes whose rounding costs most."""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import ConversionError, InputError
from opulate.converter.passes.storage import weight_positions
from opulate.converter.quantize.dynamic import quantize_dynamic
from opulate.converter.quantize.int8 import calibrated
from opulate.converter.quantize.loss import Loss, Reference
from opulate.converter.quantize.scales import checked_samples, float_copy, repeatable
from opulate.converter.quantize.weights import quantize_weights
from opulate.graph import Model
from opulate.runtime.feeds import Feeds

Layer: TypeAlias = tuple[str, ...]
"""The names of the nodes that read one weight."""

_RANKING_SAMPLES = 8


@dataclass(frozen=True)
class Fit:
    model: Model
    float_nodes: Mapping[str, float]
    """The nodes left in float, the costliest first. With each, the root mean square error of the
    outputs, as a share of their own, if only that node were quantised."""
    loss: Loss


def quantize_within(
    model: Model,
    samples: Iterable[Feeds],
    budget: float,
    *,
    kind: str = "int8",
    skip: Collection[str] = (),
    **options: Any,
) -> Fit:
    """Quantise as much of `model` as keeps its error on `samples` within `budget`.

    The error is that of `measure_loss`: the largest, as a share of an output's largest value.
    `kind` is "int8", "dynamic" or "weights", and `options` go to the function of that name.
    """
    if not 0 < budget < math.inf:
        raise InputError(f"the budget must be a positive number, such as 0.02; found {budget}")
    samples = repeatable(checked_samples(samples))
    quantized = _quantizer(kind, model, samples, options)
    reference, layers = Reference(model, samples), _layers(float_copy(model, skip), skip)

    def without(kept: Iterable[Layer]) -> Model:
        return quantized(skip=[*skip, *(name for layer in kept for name in layer)])

    if (loss := reference.loss(whole := without([]))).error <= budget:
        return Fit(whole, {}, loss)
    costs = {
        layer: reference.noise(without(o for o in layers if o != layer), _RANKING_SAMPLES)
        for layer in layers
    }
    ranked = sorted((layer for layer in layers if costs[layer]), key=lambda layer: -costs[layer])

    @functools.cache
    def fits(count: int) -> bool:
        return reference.error(without(ranked[:count])) <= budget

    # The error does not always fall as layers are spared, but a count that is found does fit.
    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=fits)
    if count >= len(ranked):
        raise ConversionError(
            f"no weight can be quantised within the budget of {budget:g}; "
            f"quantising all costs {loss.error:.3g}"
        )
    result = without(ranked[:count])
    names = {name: costs[layer] for layer in ranked[:count] for name in layer}
    return Fit(result, names, reference.loss(result))


def _quantizer(
    kind: str, model: Model, samples: Iterable[Feeds], options: Mapping[str, Any]
) -> Callable[..., Model]:
    if kind == "int8":
        return calibrated(model, samples, **options)
    if kind not in ("dynamic", "weights"):
        raise InputError(f"kind must be 'int8', 'dynamic' or 'weights', found {kind!r}")
    function: Callable[..., Model] = quantize_dynamic if kind == "dynamic" else quantize_weights
    return functools.partial(function, model, **options)


def _layers(model: Model, skip: Collection[str]) -> list[Layer]:
    readers = defaultdict(list)
    for node in model.nodes:
        positions = weight_positions(node) or (node.params.weight_input,)
        weight = None if positions[0] is None else node.inputs[positions[0]]
        if weight and weight.is_constant and weight.dtype == np.float32 and node.name not in skip:
            readers[weight].append(node.name)
    return list(dict.fromkeys(map(tuple, readers.values())))
