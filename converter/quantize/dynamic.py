"""Dynamic quantisation: int8 weights, and products that round their inputs as they run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from opulate.converter.emit.weights import DYNAMIC
from opulate.converter.hints import proven_hints
from opulate.converter.passes.int8 import is_matrix_product, lower_to_int8, weight_axis
from opulate.converter.passes.operands import is_a
from opulate.converter.passes.storage import store_narrowly, weight_positions
from opulate.converter.quantize.layers import Layer, layers_of
from opulate.converter.quantize.quantizer import BITS_PER_ENTRY, Quantizer, Rounded
from opulate.converter.quantize.rounding import Grid, channel_grid
from opulate.converter.quantize.samples import Progress, SampleSource
from opulate.graph import Model, Node
from opulate.graph.variables import sparing_variables
from opulate.kernels.operators.conv import Conv2DParameter
from opulate.kernels.operators.gather import GatherParameter
from opulate.kernels.operators.recurrent import LSTMParameter
from opulate.schema.dtypes import Array


@sparing_variables
def quantize_dynamic(
    model: Model,
    *,
    samples: SampleSource | None = None,
    per_channel: bool = True,
    min_size: int = 256,
    min_channels: int = 1,
    skip: Collection[str] = (),
    smooth: bool = True,
    progress: Progress = iter,
) -> Model:
    """A copy whose matrix products compute in int8, on a range that each run measures.

    It needs no samples, but gains from them. Embeddings, convolutions and LSTMs get int8 weights
    and compute in float. Weights stay as they are where they do in `quantize_weights`.
    """
    quantizer = DynamicQuantizer(
        per_channel=per_channel,
        min_size=min_size,
        min_channels=min_channels,
        smooth=smooth,
        progress=progress,
    )
    return quantizer(model, samples, skip)


@dataclass(kw_only=True)
class DynamicQuantizer(Quantizer):
    rounds = "inputs"

    def candidates(self, model: Model, skip: Collection[str]) -> Iterable[Layer]:
        return layers_of(model, skip, _axis)

    def run_length(self, layer: Layer) -> int | None:
        """A short channel saves less than its scale takes."""
        return super().run_length(layer) if 24 * layer.depth > BITS_PER_ENTRY else None

    def cost(self, layer: Layer) -> float:
        return 8 + bool(self.run_length(layer)) * BITS_PER_ENTRY / layer.depth

    def grid(self, layer: Layer, filters: Array) -> Grid:
        return channel_grid(filters, 8, is_shared=not self.run_length(layer))

    def store(self, model: Model, layers: Mapping[Layer, Rounded], skip: Collection[str]) -> None:
        for layer, result in layers.items():
            is_shared = not self.run_length(layer)
            result.mark(layer, is_shared=is_shared)
            for node in layer.nodes:
                is_product = is_matrix_product(node) and not is_a(node, Conv2DParameter)
                if is_product or (is_a(node, GatherParameter) and not is_shared):
                    node.quant_type = DYNAMIC
        with proven_hints(model) as inference:
            lower_to_int8(model, inference, skip=skip)
        store_narrowly(model, halves=False, only={layer.weight for layer in layers})


def _axis(node: Node, position: int) -> int | None:
    if position not in weight_positions(node):
        return None
    return 1 if is_a(node, LSTMParameter) else weight_axis(node)
