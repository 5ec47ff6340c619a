"""Smaller weights under unchanged float arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.emit.weights import widened
from opulate.converter.hints import proven_hints
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.converter.quantize.layers import Layer
from opulate.converter.quantize.quantizer import BITS_PER_ENTRY, Quantizer, Rounded
from opulate.converter.quantize.roles import Roles
from opulate.converter.quantize.rounding import Grid, channel_grid, group_grid
from opulate.converter.quantize.samples import Progress, SampleSource
from opulate.graph import Model, Node, Tensor
from opulate.graph.quantization import store_integers
from opulate.graph.variables import sparing_variables
from opulate.graph.weights.entropy import encode_fse
from opulate.graph.weights.storage import Stored
from opulate.schema.dtypes import INT8, Array

_MOST_STEPS = 2047
"""On either side of zero, in a mixed-bit weight: the codec's table has to stay small."""
_LEAST_GROUP = 8
_BITS_OF_WIDENING_NODES = 6000


@sparing_variables
def to_float16(model: Model) -> Model:
    """A copy that stores its weights as float16. Arithmetic, inputs and outputs stay float32.

    Other constants stay as they are, and so does a weight that is too large, wholly too small,
    or narrower already.
    """
    model = model.copy()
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
    samples: SampleSource | None = None,
    per_channel: bool = True,
    min_size: int = 256,
    min_channels: int = 1,
    skip: Collection[str] = (),
    weight_error: float = 0.02,
    smooth: bool = True,
    progress: Progress = iter,
) -> Model:
    """A copy that stores the weights of convolutions, products and embeddings as integers.

    They become floats again on loading. Weights stay as they are if they have fewer than `min_size`
    elements, or fewer than `min_channels` output channels, or if `skip` names their node.
    With a `group_size`, so many successive weights of a matrix or a table share a scale.
    With `bits=0`, each takes the bits that it needs for its typical channel to be within
    `weight_error`, and is entropy-coded. `samples` let each rounding make up for the others.
    """
    quantizer = WeightQuantizer(
        bits=bits,
        group_size=group_size,
        weight_error=weight_error,
        per_channel=per_channel,
        min_size=min_size,
        min_channels=min_channels,
        smooth=smooth,
        progress=progress,
    )
    return quantizer(model, samples, skip)


@dataclass(kw_only=True)
class WeightQuantizer(Quantizer):
    rounds = "weights"
    bits: int = 8
    group_size: int | None = None
    weight_error: float = 0.02

    def __post_init__(self) -> None:
        bits, size = self.bits, self.group_size
        if bits != 0 and not 2 <= bits <= 16:
            raise InputError(f"bits must be from 2 to 16, or 0 for mixed bits; found {bits}")
        if not 0 < self.weight_error < 1:
            raise InputError(f"weight_error must be between 0 and 1, found {self.weight_error}")
        if size is not None and (bits not in (4, 8) or size < _LEAST_GROUP or size % _LEAST_GROUP):
            raise InputError(
                f"groups take 4 or 8 bits and a multiple of 8 weights; found {bits} and {size}"
            )
        self.per_channel &= bits != 0
        self.smooth &= bits != 0

    def _group(self, layer: Layer) -> int | None:
        """The size of the layer's groups, if it gets any."""
        size = math.gcd(layer.depth, self.group_size or 1)
        return size if size >= _LEAST_GROUP and len(layer.weight.shape) == 2 else None

    def _width(self, layer: Layer) -> int:
        """A whole filter needs more bits than a short group does."""
        return 8 if self.group_size and not self._group(layer) else self.bits

    def run_length(self, layer: Layer) -> int | None:
        return self._group(layer) or super().run_length(layer)

    def cost(self, layer: Layer) -> float:
        if size := self._group(layer):
            return self.bits + 32 / size + _BITS_OF_WIDENING_NODES / layer.weight.size
        return (self._width(layer) or 8) + self.per_channel * BITS_PER_ENTRY / layer.depth

    def grid(self, layer: Layer, filters: Array) -> Grid:
        if size := self._group(layer):
            return group_grid(filters, self.bits, size, self.statistics.moments.get(layer))
        if self.bits:
            return channel_grid(filters, self._width(layer), is_shared=not self.per_channel)
        # Rounding to a step adds noise of step / √12, which is set against the median channel.
        sizes = np.sqrt(np.square(filters, dtype=np.float64).mean(-1))
        step = self.weight_error * 12**0.5 * np.median(sizes[sizes > 0]) if sizes.any() else 1
        return channel_grid(filters, _MOST_STEPS.bit_length() + 1, is_shared=True, least=step)

    def store(self, model: Model, layers: Mapping[Layer, Rounded], skip: Collection[str]) -> None:
        grouped = {x.weight: (x, result) for x, result in layers.items() if self._group(x)}
        for layer, result in layers.items():
            if self.bits == 0:
                _store_mixed(layer, result)
            elif layer.weight not in grouped:
                entries = result.entries(self._width(layer), is_shared=not self.per_channel)
                store_integers(layer.weight, layer.as_weight(result.steps), entries)
                for node in layer.nodes:
                    node.quant_type = "QUANT_WEIGHT"
        if grouped:
            with proven_hints(model) as inference:
                for editor in editors(model, inference):
                    editor.sweep(_Grouping(grouped))


def _store_mixed(layer: Layer, result: Rounded) -> None:
    counts, symbols = np.unique(layer.as_weight(result.steps).ravel(), return_inverse=True)
    if len(counts) > 1:
        raw = encode_fse(symbols, counts * float(result.grid.scales.flat[0]))
        if raw.size < 4 * layer.weight.size:
            layer.weight.stored = Stored(raw, "FSE")


class _Grouping:
    """The rule for one sweep. The format has no scales for groups, so nodes widen each weight."""

    def __init__(self, layers: Mapping[Tensor, tuple[Layer, Rounded]]) -> None:
        self.layers, self.done = layers, dict[Tensor, Tensor]()

    def __call__(self, editor: Editor, node: Node) -> Replacement:
        if not (weight := next((x for x in node.inputs if x in self.layers), None)):
            return None
        layer, (steps, grid, _) = self.layers[weight]
        if weight not in self.done:
            scales = grid.scales[0, ..., None]
            groups, zero = steps.reshape(*scales.shape[:2], -1), np.zeros(1, INT8)
            self.done[weight] = widened(groups, scales, zero, weight.name, steps.shape[1:])
        inputs = [self.done[weight] if x is weight else x for x in node.inputs]
        if layer.axis:  # a product whose weight had a row for each input
            return editor.redo(node, inputs, transpose_b=True)
        return editor.redo(node, inputs)
