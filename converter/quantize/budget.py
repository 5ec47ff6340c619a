"""`quantize_within`: leaving in float the few nodes whose rounding costs most."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opulate.base.errors import ConversionError, InputError
from opulate.converter.quantize.bound import Bound
from opulate.converter.quantize.dynamic import DynamicQuantizer
from opulate.converter.quantize.int8 import Int8Quantizer
from opulate.converter.quantize.layers import Layer
from opulate.converter.quantize.loss import Loss, Reference
from opulate.converter.quantize.quantizer import Quantizer
from opulate.converter.quantize.samples import Samples, SampleSource, Stage
from opulate.converter.quantize.weights import WeightQuantizer
from opulate.graph import Model

_RANKING_SAMPLES = 8
_QUANTIZERS: dict[str, type[Quantizer]] = {
    "int8": Int8Quantizer,
    "dynamic": DynamicQuantizer,
    "weights": WeightQuantizer,
}


@dataclass(frozen=True)
class Fit:
    model: Model
    float_nodes: Mapping[str, float]
    """The nodes left in float, the costliest first. With each, the root mean square error of the
    outputs, as a share of their own, if only that node were quantised."""
    loss: Loss


def quantize_within(
    model: Model,
    samples: SampleSource,
    budget: float | Mapping[str, float],
    *,
    kind: Literal["int8", "dynamic", "weights"] = "int8",
    skip: Collection[str] = (),
    **options: Any,
) -> Fit:
    """Quantise as much of `model` as keeps its loss on `samples` within `budget`.

    A number bounds the `error` of `measure_loss`, on all samples. A dict bounds what it names, as
    in `{"agreement": 0.97}`, on a fifth of the samples that calibration does not see.
    `options` go to the function that `kind` names.
    """
    bound, samples = Bound.of(budget), Samples.of(samples, model)
    if kind not in _QUANTIZERS:
        raise InputError(f"kind must be 'int8', 'dynamic' or 'weights', found {kind!r}")
    known, unseen = samples.split() if isinstance(budget, Mapping) else (samples, None)
    quantizer = _QUANTIZERS[kind](**options)
    quantizer.prepare(model, known, skip)
    reference, layers = Reference(model, unseen or known), quantizer.layers
    loss = reference.loss(whole := quantizer.build(), has_sizes=True)
    if not (miss := bound.missed_by(loss)):
        return Fit(whole, {}, loss)

    def cost(layer: Layer) -> float:
        return reference.loss(quantizer.build({*layers} - {layer}), _RANKING_SAMPLES).noise

    costs = {layer: cost(layer) for layer in quantizer.progress(Stage("ranking layers", layers))}
    ranked = sorted(filter(costs.get, layers), key=costs.__getitem__, reverse=True)
    # The loss does not always fall as layers are spared, but a count that is found does fit.
    too_few, enough = 0, len(ranked)
    for _ in quantizer.progress(Stage("searching", range(max(enough - 1, 0).bit_length()))):
        count = (too_few + enough + 1) // 2
        if count < enough and bound.missed_by(reference.loss(quantizer.build(ranked[:count]))):
            too_few = count
        else:
            enough = count
    if enough == len(ranked):
        raise ConversionError(f"no weight can be quantised within the budget; with all, {miss}")
    result = quantizer.build(ranked[:enough])
    names = {node.name: costs[layer] for layer in ranked[:enough] for node in layer.nodes}
    return Fit(result, names, reference.loss(result, has_sizes=True))
