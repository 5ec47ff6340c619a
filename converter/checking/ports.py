"""The same values at the inputs or the outputs of two models, which store them differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opulate.graph import Tensor
from opulate.graph.infer.inference import declared_spec
from opulate.registry import Quantization
from opulate.schema.dtypes import Array, DType


def requantized(
    x: Array, old: Quantization | None, new: Quantization | None, dtype: DType
) -> Array:
    """The numbers that `x` stands for by `old`, for a port of that type and scale."""
    if old and old != new and (new or dtype.kind == "f"):
        x = old.dequantize(x)
    if new and x.dtype.kind == "f" and dtype.kind in "iu":
        return new.quantize(x, dtype)
    if {x.dtype.name, dtype.name} == {"int8", "uint8"} and old and not new:
        return (x.view(np.uint8) ^ 0x80).view(dtype)  # the same steps about another zero point
    return x


def recoded(x: Array, old: Tensor, new: Tensor) -> Array:
    """The values that `x` has as `old`, in the type and the scale of `new`."""
    return requantized(x, declared_spec(old).quant, declared_spec(new).quant, new.dtype)


def real_values(x: Array, tensor: Tensor) -> Array:
    quant = declared_spec(tensor).quant
    return quant.dequantize(x) if quant else x


@dataclass(frozen=True)
class Boundary:
    """A converted model's inputs and outputs as its source has them."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    input_order: Sequence[int] = (0, 1, 2, 3)
    """How to transpose the model's inputs of rank 4 for the source."""
    output_orders: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The same for those outputs, by position, whose layout is no longer the source's."""

    def source_feeds(self, feeds: Sequence[Array], ports: Sequence[Tensor]) -> list[Array]:
        """For the source, from `feeds` for the model's inputs `ports`."""
        stored = map(recoded, feeds, ports, self.inputs)
        return [x.transpose(self.input_order) if x.ndim == 4 else x for x in stored]

    def in_source_layout(self, outputs: Sequence[Array]) -> list[Array]:
        orders = map(self.output_orders.get, range(len(outputs)))
        return [
            y.transpose(order) if order else y for y, order in zip(outputs, orders, strict=True)
        ]
