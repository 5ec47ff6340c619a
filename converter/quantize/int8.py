"""Full int8: integer weights and activations, with float islands where int8 would not do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np

from opulate.base.errors import ConversionError, InputError
from opulate.converter.device.convolution import is_grouped
from opulate.converter.emit.weights import DYNAMIC
from opulate.converter.hints import annotate, forget_unknown_hints
from opulate.converter.passes.int8 import integer_tensors, lower_to_int8
from opulate.converter.passes.operands import activation_of, is_a
from opulate.converter.quantize.calibrate import Observation, RangeMethod, Statistics, trim_ranges
from opulate.converter.quantize.layers import Layer, bias_of, layers_of
from opulate.converter.quantize.quantizer import BITS_PER_ENTRY, Quantizer, Rounded
from opulate.converter.quantize.rounding import Grid, channel_grid
from opulate.converter.quantize.samples import Progress, Samples, SampleSource, Stage
from opulate.graph import Model, QuantParam, Tensor
from opulate.graph.quantization import LARGEST_BIAS
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.schema.dtypes import Array


def quantize_int8(
    model: Model,
    calibration: SampleSource,
    *,
    ranges: RangeMethod = "minmax",
    per_channel: bool = True,
    correct_bias: bool = True,
    skip: Collection[str] = (),
    smooth: bool = True,
    progress: Progress = iter,
) -> Model:
    """A copy that computes its convolutions and products in int8. Inputs and outputs stay float.

    `calibration` holds typical inputs. `ranges` says how a tensor's range follows from them:
    "minmax" spans all values, "percentile" drops 0.01% at each end, and "entropy" clips where the
    distribution suffers least. `correct_bias` cancels the shift in the mean that rounding a weight
    causes. The nodes that `skip` names stay as they are. `progress`, such as `tqdm`, wraps each
    long loop.
    """
    quantizer = Int8Quantizer(
        ranges=ranges,
        per_channel=per_channel,
        correct_bias=correct_bias,
        smooth=smooth,
        progress=progress,
    )
    result = quantizer(model, calibration, skip)
    if not any(node.quant_type == "QUANT_ALL" for node in result.nodes):
        raise ConversionError(
            "nothing to quantise: no convolution or matrix product has constant weights "
            "that int8 would make smaller"
        )
    return result


@dataclass(kw_only=True)
class Int8Quantizer(Quantizer):
    rounds = "all"
    tolerated_growth = 8192  # a model of a few numbers cannot help growing by its casts
    ranges: RangeMethod = "minmax"

    def __post_init__(self) -> None:
        if self.ranges not in get_args(RangeMethod):
            raise InputError(
                f"ranges must be 'minmax', 'percentile' or 'entropy', found {self.ranges!r}"
            )

    def candidates(self, model: Model, skip: Collection[str]) -> Iterable[Layer]:
        for layer in layers_of(model, skip, is_for_int8=True):
            tables = [node for node in layer.nodes if is_a(node, GatherParameter)]
            products = [node for node in layer.products if np.isfinite(bias_of(node)).all()]
            if len(products) + len(tables) == len(layer.nodes):
                yield layer

    def chosen(self, bits_now: Mapping[Layer, float]) -> list[Layer]:
        """Even the smallest product is, since a float one would break the chain of integers."""
        tables = super().chosen({x: bits for x, bits in bits_now.items() if not x.products})
        return [x for x, bits in bits_now.items() if x in tables or (x.products and bits >= 8)]

    def run_length(self, layer: Layer) -> int | None:
        """The official runtime takes only one scale for a grouped convolution."""
        is_shared = any(is_a(node, Conv2DParameter) and is_grouped(node) for node in layer.nodes)
        return None if is_shared else super().run_length(layer)

    def cost(self, layer: Layer) -> float:
        return 8 + self.per_channel * BITS_PER_ENTRY / layer.depth

    def gather(self, model: Model, samples: Samples) -> Statistics:
        statistics = super().gather(model, samples)
        if self.ranges != "minmax":
            again = self.progress(Stage("finding ranges", samples))
            trim_ranges(model, again, statistics.tensors, self.ranges)
        _drop_what_relu_hides(model, statistics.tensors)
        return statistics

    def grid(self, layer: Layer, filters: Array) -> Grid:
        least = np.zeros(layer.channels)
        for node in layer.products:
            if x := self.statistics.tensors.get(node.inputs[0]):
                # A channel of tiny weights under an ordinary bias would overflow the int32.
                least = np.maximum(least, np.abs(bias_of(node)) / (_entry(x).scale * LARGEST_BIAS))
        floors = least.reshape(len(filters), -1, 1)
        return channel_grid(filters, 8, is_shared=not self.run_length(layer), least=floors)

    def store(self, model: Model, layers: Mapping[Layer, Rounded], skip: Collection[str]) -> None:
        for layer, result in layers.items():
            result.mark(layer, is_shared=not self.run_length(layer))
            for node in layer.nodes if self.run_length(layer) else ():
                if is_a(node, GatherParameter):  # the form in which a device keeps the integers
                    node.quant_type = DYNAMIC
        products = [node for layer in layers for node in layer.products]
        wanted = integer_tensors(model, products) | {node.outputs[0] for node in products}
        seen = ((self.twins.get(tensor), x) for tensor, x in self.statistics.tensors.items())
        offers = {tensor: _entry(x) for tensor, x in seen if tensor and tensor in wanted}
        lower_to_int8(model, annotate(model), offers, skip)
        forget_unknown_hints(model)


def _drop_what_relu_hides(model: Model, seen: Mapping[Tensor, Observation]) -> None:
    """A term needs no steps for values so low that the sum is negative whatever the other is."""
    readers = Counter([*model.outputs, *(x for node in model.nodes for x in node.inputs)])
    for node in model.nodes:
        is_clipped_sum = node.op == "AddFusion" and activation_of(node) in ("RELU", "RELU6")
        if is_clipped_sum and all(x in seen for x in node.inputs):
            for x, other in node.inputs, node.inputs[::-1]:
                if readers[x] == 1 and x not in model.inputs:
                    seen[x].low = max(seen[x].low, -seen[other].high)


def _entry(seen: Observation) -> QuantParam:
    """The int8 entry that spans what was seen. Zero is always exact, since padding is zero."""
    low, high = min(seen.low, 0.0), max(seen.high, 0.0)
    scale = max(float(np.float32((high - low) / 255)), 1e-12) if high > low else 1.0
    return QuantParam(scale, round(-128 - low / scale), inited=True)
