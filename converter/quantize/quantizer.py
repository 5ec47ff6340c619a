"""`Quantizer`: the steps that every way of rounding weights to integers has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from opulate.base.errors import InputError, within_memory
from opulate.converter.device import broken_rules, keep_portable
from opulate.converter.passes.storage import Floated
from opulate.converter.quantize.calibrate import Statistics, observe
from opulate.converter.quantize.layers import Layer, bias_of, layers_of, set_bias
from opulate.converter.quantize.loss import file_size
from opulate.converter.quantize.rounding import Grid, rounded
from opulate.converter.quantize.samples import Progress, Samples, SampleSource, Stage
from opulate.converter.quantize.smoothing import Rounds, Smoother
from opulate.converter.quantize.synthetic import made_up_samples
from opulate.graph import Model, QuantParam, Tensor
from opulate.graph.structure import WRITTEN_VERSION
from opulate.graph.validate import require_known_fields
from opulate.schema.dtypes import FLOAT32, Array

BITS_PER_ENTRY = 160
"""What one quantisation entry takes in a file."""
_MOST_SMOOTHING_SAMPLES = 64


class Rounded(NamedTuple):
    steps: Array
    """The integers, as `Layer.filters` arranges a weight."""
    grid: Grid
    bias: Array | None
    """The new bias of the layer's one product."""

    def entries(self, bits: int, *, is_shared: bool) -> tuple[QuantParam, ...]:
        scales = self.grid.scales.ravel()[: 1 if is_shared else None].tolist()
        return tuple(QuantParam(scale, 0, num_bits=bits, inited=True) for scale in scales)

    def mark(self, layer: Layer, *, is_shared: bool) -> None:
        """Give the layer the rounded values, marked with their scales for `lower_to_int8`."""
        layer.weight.data = layer.as_weight(self.reals())
        layer.weight.quant = self.entries(8, is_shared=is_shared)

    def reals(self) -> Array:
        return np.multiply(self.steps, self.grid.spread(self.steps.shape[-1]), dtype=FLOAT32)


@dataclass(kw_only=True)
class Quantizer(ABC):
    """`prepare` smooths a model and rounds its weights. `build` then makes a smaller model."""

    rounds: ClassVar[Rounds]
    tolerated_growth: ClassVar[int] = 0
    per_channel: bool = True
    min_size: int = 256
    min_channels: int = 1
    smooth: bool = True
    correct_bias: bool = True
    progress: Progress = iter

    @abstractmethod
    def cost(self, layer: Layer) -> float:
        """What each of the layer's weights will take in a file, its scales included."""

    @abstractmethod
    def grid(self, layer: Layer, filters: Array) -> Grid: ...

    @abstractmethod
    def store(self, model: Model, layers: Mapping[Layer, Rounded], skip: Collection[str]) -> None:
        """Give `model` its integers, and the nodes that read them."""

    def candidates(self, model: Model, skip: Collection[str]) -> Iterable[Layer]:
        return layers_of(model, skip)

    def run_length(self, layer: Layer) -> int | None:
        """How many successive weights of a channel share a scale. None if channels share one."""
        return layer.depth if self.per_channel else None

    def chosen(self, bits_now: Mapping[Layer, float]) -> list[Layer]:
        """The layers to round, given what each of their weights takes now."""
        large = (x for x in bits_now if x.weight.size >= self.min_size)
        return [x for x in large if x.channels >= self.min_channels and self.cost(x) < bits_now[x]]

    def gather(self, model: Model, samples: Samples) -> Statistics:
        return observe(model, self.progress(Stage("calibrating", samples)), self.layers)

    def __call__(self, model: Model, samples: SampleSource | None, skip: Collection[str]) -> Model:
        self.prepare(model, samples, skip)
        return self.build()

    def prepare(self, model: Model, source: SampleSource | None, skip: Collection[str]) -> None:
        if unknown := set(skip) - {node.name for node in model.nodes}:
            raise InputError(
                f"cannot skip the node {min(unknown)!r}: the model has none of that name"
            )
        samples = None if source is None else Samples.of(source, model)
        self._original, self._skip, self._floated = model, skip, Floated(model)
        self._start = start = self._floated.model
        start.version, self._broken = WRITTEN_VERSION, broken_rules(model)
        found = self.candidates(start, skip)
        self._bits_before = {layer: self._floated.bits(layer.weight) for layer in found}
        self.layers = self.chosen(self._bits_before)
        require_known_fields(model)
        self._size = file_size(model)
        self._are_made_up = samples is None
        with within_memory("quantising"):
            if samples is None and self.smooth and self.layers:
                samples = made_up_samples(start)
            if samples and self.smooth:
                self._smooth(samples)
            self.statistics = self.gather(start, samples) if samples else Statistics({}, {})
            self._rounded = list(map(self._round, self.progress(Stage("rounding", self.layers))))

    def build(self, spared: Collection[Layer] = ()) -> Model:
        """The smaller model, in which the `spared` layers stay as they are.

        The nodes that come with integers can outweigh what small layers save. Then more stay.
        """
        kept = sorted((x for x in self.layers if x not in spared), key=lambda x: -x.depth)
        while kept:
            model = self._with_integers(set(kept))
            if file_size(model) < self._size + self.tolerated_growth:
                return model
            kept = kept[: len(kept) * 2 // 3]
        return self._original.copy()

    def _with_integers(self, kept: Collection[Layer]) -> Model:
        spared = [layer for layer in self.layers if layer not in kept]
        model = self._start.copy()
        self.twins: dict[Tensor, Tensor] = dict(
            zip(self._start.tensors, model.tensors, strict=True)
        )
        nodes, layers = dict(zip(self._start.nodes, model.nodes, strict=True)), {}
        for old, result in zip(self.layers, self._rounded, strict=True):
            if old in kept:
                layer = Layer(self.twins[old.weight], tuple(map(nodes.get, old.nodes)), old.axis)  # type: ignore[arg-type]
                layers[layer] = result
                if result.bias is not None:
                    set_bias(layer.products[0], result.bias)
            elif self._bits_before[old] == 16:  # which smoothing may have changed
                self.twins[old.weight].data = np.asarray(old.weight.data, np.float16)
        with within_memory("quantising"):
            self.store(model, layers, {*self._skip, *(n.name for x in spared for n in x.nodes)})
        self._floated.restore(model)
        keep_portable(model, self._broken)
        return model

    def _smooth(self, samples: Samples) -> None:
        some = samples.spread(_MOST_SMOOTHING_SAMPLES)
        is_guess = self._are_made_up or len(some) == 1
        parts = [some] if is_guess else [some[::2], some[1::2]]
        stages = (self.progress(Stage("smoothing", part)) for part in parts)
        halves = [observe(self._start, stage, ()).tensors for stage in stages]
        skipped = (x for node in self._start.nodes if node.name in self._skip for x in node.inputs)
        spared = {*self._floated.narrow, *skipped} - {layer.weight for layer in self.layers}
        lengths = {layer: self.run_length(layer) for layer in self.layers}
        Smoother(self._start, lengths, halves, self.rounds, spared).smooth()

    def _round(self, layer: Layer) -> Rounded:
        filters = layer.filters()
        grid, moments = self.grid(layer, filters), self.statistics.moments.pop(layer, None)
        if moments is None:
            return Rounded(rounded(filters, grid, None), grid, None)
        node, *others = layer.products
        has_bias = (
            self.correct_bias
            and not self._are_made_up
            and not others
            and bool(node.inputs[2:] or self.rounds == "all")
        )
        products = moments.products(
            is_centred=has_bias, is_table=len(layer.nodes) > 1, are_made_up=self._are_made_up
        )
        result = Rounded(rounded(filters, grid, products), grid, None)
        if not has_bias:
            return result
        shift = (filters - result.reals()) @ moments.means()[..., None]
        return result._replace(bias=bias_of(node) + shift.ravel())
