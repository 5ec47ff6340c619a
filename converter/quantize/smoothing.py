"""Moving a factor for each channel between a layer's weight and what the layer reads or writes.

The model's results stay as they are, but a few large channels no longer make the steps coarse for
all the others. Between layers that is cross-layer equalisation, and after a norm SmoothQuant.
Each place takes the factors whose predicted rounding error is least, or none. They are fitted to
half of the samples and judged on all, so that factors which only suit a few inputs lose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from opulate.converter.passes.int8 import integer_tensors, is_matrix_product
from opulate.converter.passes.operands import activation_of, is_unfused
from opulate.converter.quantize.calibrate import Channels, Observation
from opulate.converter.quantize.channels import ChannelGraph, Span
from opulate.converter.quantize.layers import Layer
from opulate.graph import Model, Node, Tensor
from opulate.schema.dtypes import Array

Rounds: TypeAlias = Literal["weights", "inputs", "all"]
"""What is rounded: only weights, the inputs of matrix products too, or all that layers touch."""

_STRENGTHS = 0.25, 0.5, 0.75
_LEAST_GAIN, _LEAST_GAIN_AT_A_COST = 1.5, 2.5
"""How many times smaller the squared error has to become. The cost is a node, or a guess."""
_LEFT_BY_FEEDBACK = 0.3
"""About this share of a weight's squared error remains after error feedback."""
_PLAIN_SPREAD = 4
_FEW_ROWS = 16
_MOST_FILTERS = 256


@dataclass
class Smoother:
    model: Model
    run_lengths: Mapping[Layer, int | None]
    """The layers, each with the number of its successive weights that share a scale."""
    halves: Sequence[Mapping[Tensor, Observation]]
    """What each half of the samples showed. Made-up samples, or a single one, are only a guess."""
    rounds: Rounds
    spared: Collection[Tensor]
    """The constants that have to stay as they are."""

    def smooth(self) -> None:
        """Rewrite the model in place."""
        self._is_guess = len(self.halves) == 1
        first, second = (
            {x: o.channels for x, o in self.halves[at].items() if o.channels} for at in (0, -1)
        )
        self._fitted = {
            x: a for x, a in first.items() if (b := second.get(x)) and len(a.low) == len(b.low)
        }
        self._seen = {x: _union(a, second[x]) for x, a in self._fitted.items()}
        self._graph = graph = ChannelGraph(self.model, self.run_lengths, self.spared)
        sites, done = defaultdict(list), set[Tensor]()
        for node, layer in graph.layers.items():
            sites[node.inputs[0]].append(layer)
        for x, readers in sites.items():
            if x not in done:
                span = graph.span_of(x) or Span([x], [], readers, can_shift=True)
                done.update(span.tensors)
                if all(tensor in self._seen for tensor in span.tensors):
                    self._smooth_inputs(span)
        if self.rounds == "all" and not self._is_guess:
            done |= integer_tensors(self.model)
            for node, layer in graph.layers.items():
                if (
                    len(layer.nodes) == 1
                    and self.run_lengths[layer]
                    and node.outputs[0] not in done
                ):
                    self._smooth_output(node)

    def _smooth_inputs(self, span: Span) -> None:
        is_rounded, inputs = self._is_rounded(span), [x.products[0].inputs[0] for x in span.layers]
        columns = [_columns(layer) for layer in span.layers]
        tensors = span.tensors if self.rounds == "all" else inputs
        fitted = reduce(_union, map(self._fitted.__getitem__, tensors))
        if not self._may_smooth(span, is_rounded) or {*map(len, columns)} != {len(fitted.low)}:
            return
        weights = np.sqrt(np.sum(np.square(columns), 0))
        weights = np.maximum(weights, weights.max() * 1e-6 or 1)
        squares = [self._floored(np.sqrt(self._seen[x].squares), weights) ** 2 for x in inputs]
        shared = list(filter(None, map(self._shared_steps, span.sources)))

        def error(scale: Array, shift: Array) -> float:
            """The squared error of the layers' results, times 12 times the levels squared."""
            own = sum(
                _weight_noise(layer, self.run_lengths[layer], scale, each)
                for layer, each in zip(span.layers, squares, strict=True)
            )
            steps = is_rounded * np.mean(
                [_range(self._seen[x], scale, shift) ** 2 for x in tensors]
            )
            steps += sum(energy * np.max(2 * rows / scale) ** 2 for rows, energy in shared)
            return float(_LEFT_BY_FEEDBACK * own + steps * np.sum(np.square(weights * scale)))

        are_dense = all(is_matrix_product(layer.products[0]) for layer in span.layers)
        shift, peaks = _centred(fitted, can_shift=is_rounded and are_dense and span.can_shift)
        sizes = [peaks if is_rounded else np.sqrt(fitted.squares), *(rows for rows, _ in shared)]
        tried = [
            _typically_one(self._floored(size, weights) ** power / weights ** (1 - power))
            for size in sizes
            for power in _STRENGTHS
        ]
        if self._is_guess:  # a real input may be large anywhere, so only weights justify a gain
            least = np.minimum(_PLAIN_SPREAD * np.median(weights) / weights, 1)
            tried = [np.maximum(scale, least) for scale in tried]
        scale = min(tried, key=lambda scale: error(scale, shift))
        is_free = span.sources and (is_rounded or not self._is_guess)
        gain = _LEAST_GAIN if is_free else _LEAST_GAIN_AT_A_COST
        gain *= _doubt(fitted)
        if error(scale, shift) * gain < error(np.ones_like(scale), 0 * shift):
            self._graph.normalise(span, scale, shift)

    def _smooth_output(self, node: Node) -> None:
        """A result that goes back to float at once can have a step for each channel."""
        y = node.outputs[0]
        if y not in self._seen or self._graph.is_output(y) or activation_of(node) == "RELU6":
            return
        shift, peaks = _centred(self._fitted[y], can_shift=is_unfused(node))
        scale = _typically_one(self._floored(peaks) ** _STRENGTHS[-1])
        error = _range(self._seen[y], scale, shift) ** 2 * np.mean(scale**2)
        if error * _LEAST_GAIN_AT_A_COST * _doubt(self._seen[y]) < _range(self._seen[y], 1, 0) ** 2:
            self._graph.normalise_result(node, scale, shift)

    def _is_rounded(self, span: Span) -> bool:
        """Whether the layers' inputs are rounded, and the samples say enough of their ranges."""
        # What a norm magnifies is large on any input. A layer's own outliers come with rare ones.
        if self._is_guess and not all(map(_is_norm, span.sources or self._graph.writers(span))):
            return False
        nodes = (layer.products[0] for layer in span.layers)
        are_dynamic = all(is_matrix_product(n) and n.op != "Conv2DFusion" for n in nodes)
        return self.rounds == "all" or (self.rounds == "inputs" and are_dynamic)

    def _may_smooth(self, span: Span, is_rounded: bool) -> bool:
        """Only rounded inputs are worth a node. None may come between integers, or at a port."""
        if span.sources:
            return is_rounded or all(len(layer.nodes) == 1 for layer in span.layers)
        (x,), graph = span.tensors, self._graph
        return is_rounded and not (
            graph.is_input(x) or (self.rounds == "all" and graph.is_integer(x))
        )

    def _shared_steps(self, node: Node) -> tuple[Array, float] | None:
        """For a layer with one scale: each filter's peak, and the energy of a row of its input."""
        layer, x = self._graph.layers.get(node), self._seen.get(node.inputs[0])
        if layer is None or x is None or self.run_lengths[layer]:
            return None
        return np.abs(layer.filters()).max(-1).ravel(), float(x.squares.mean() * layer.depth)

    def _floored(self, sizes: Array, weights: Array | int = 1) -> Array:
        """A channel that adds little in the samples may add more on other inputs."""
        effects = sizes * weights
        typical = np.median(effects[effects > 0]) if effects.any() else 1.0
        return np.asarray(np.maximum(sizes, typical / (2 if self._is_guess else 8) / weights))


def _is_norm(node: Node) -> bool:
    """An RMS norm ends in a product with its gains."""
    has_gains = node.op == "MulFusion" and any(x.is_constant for x in node.inputs)
    return has_gains or node.op == "LayerNormFusion"


def _union(a: Channels, b: Channels) -> Channels:
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    return Channels(low, high, (a.squares + b.squares) / 2, min(a.rows, b.rows))


def _doubt(x: Channels) -> float:
    """Ranges from a few rows are too narrow, and promise more than they keep."""
    return 1 + _FEW_ROWS / x.rows


def _centred(x: Channels, *, can_shift: bool) -> tuple[Array, Array]:
    """What to take off each channel, and its peak after that."""
    shift = (x.low + x.high) / 2 * can_shift
    return shift, np.maximum(x.high - shift, shift - x.low)


def _typically_one(scale: Array) -> Array:
    """Typical values keep their size, and so their room in float16."""
    return np.asarray(scale / np.median(scale))


def _range(x: Channels, scale: Array | int, shift: Array | int) -> float:
    top, bottom = (x.high - shift) / scale, (x.low - shift) / scale
    return float(top.max(initial=0) - bottom.min(initial=0))


def _some_filters(layer: Layer) -> tuple[Array, float]:
    """Enough filters to judge by, and how many each stands for."""
    filters = layer.filters()
    some = filters[:, :: 1 + filters.shape[1] // _MOST_FILTERS]
    return some, filters.shape[1] / some.shape[1]


def _columns(layer: Layer) -> Array:
    """For each channel of the input, the length of the weights that it meets."""
    filters, count = _some_filters(layer)
    squares = np.square(filters, dtype=float).reshape(len(filters), -1, layer.inputs_per_group)
    return np.asarray(np.sqrt(count * squares.sum(1))).ravel()


def _weight_noise(layer: Layer, run_length: int | None, scale: Array, squares: Array) -> float:
    filters, count = _some_filters(layer)
    runs = -1, run_length or layer.depth
    sizes = np.abs(filters) * layer.along_depth(scale)
    spans = 2 * sizes.reshape(*sizes.shape[:2], *runs).max(-1)
    energy = layer.along_depth(squares / scale**2).reshape(len(sizes), 1, *runs).sum(-1)
    spans = spans if run_length else np.full_like(spans, spans.max())
    return count * float(np.sum(np.square(spans) * energy))
