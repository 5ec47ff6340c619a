"""`TfliteImport`: the graph being filled, in which every node reads and writes real numbers.

Casts between the nodes round exactly where the source does. `lower_to_int8` later joins them up.
"""

from __future__ import annotations

import math

import numpy as np

from opulate.converter import emit
from opulate.converter.importers.walker import Walker
from opulate.converter.passes.operands import is_a
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import make_node
from opulate.graph.quantization import float_values
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.registry import Quantization
from opulate.schema.dtypes import FLOAT32, INT8, type_id_of


class TfliteImport(Walker):
    def __init__(self, source_bytes: int, allow_custom: bool) -> None:
        super().__init__(source_bytes, allow_custom)
        self.channel_axes: dict[Tensor, int | None] = {}
        """The axis of each constant that has a scale for each channel."""
        self.keeps_state: bool | None = None
        """Whether layers over sequences go on from the last run, which no file says."""
        self.has_open_choice = False
        self._weights: dict[Tensor, Tensor] = {}

    def insert(self, node: Node, *, folds: bool = True) -> list[Tensor]:
        if node.quant_type == "QUANT_NONE" and not is_a(node, QuantDTypeCastParameter):
            node.inputs = list(map(self.real, node.inputs))
        return super().insert(node, folds=folds)

    def real(self, x: Tensor) -> Tensor:
        """The numbers that `x` stands for. A weight stays marked with its scales."""
        if x.is_constant and _is_coded(x):
            if x not in self._weights:
                values = float_values(x, self.channel_axes.get(x), dequantize=True)
                self._weights[x] = Tensor.of(values, quant=x.quant)
                self._weights[x].name = x.name
                self.count_constants([self._weights[x]])
            return self._weights[x]
        if not _is_coded(x):
            return x
        if x.dtype.itemsize == 1:
            return emit.dequantize(x)
        cast = make_node("Cast", [x, [type_id_of(FLOAT32)]], [Tensor()], {}, self.fresh_name())
        (steps,) = super().insert(cast)
        return (steps - x.quant[0].zero_point) * x.quant[0].scale

    def stored(self, x: Tensor, declared: Tensor) -> Tensor:
        """`x` with the type and the scale of `declared`."""
        if not declared.quant:
            return self.real(x)
        if x.dtype == declared.dtype and same_scale(x, declared):
            return x
        x, (entry,) = self.real(x), declared.quant
        if x.data is not None:
            codes = Quantization.per_tensor(*entry[:2]).quantize(x.data, declared.dtype)
            return Tensor.of(codes, quant=[entry._replace(num_bits=8 * codes.itemsize)])
        if declared.dtype == INT8:
            return emit.quantize(x, entry)
        bounds = np.iinfo(declared.dtype.name)
        steps = emit.clip(emit.rint(x / entry.scale) + entry.zero_point, bounds.min, bounds.max)
        y = emit.cast(steps, declared.dtype)
        y.quant = declared.quant
        return y


def _is_coded(x: Tensor) -> bool:
    return bool(x.quant) and x.dtype.kind != "f"


def same_scale(a: Tensor, b: Tensor) -> bool:
    return len(a.quant) == len(b.quant) and all(
        math.isclose(p.scale, q.scale, rel_tol=1e-5) and p.zero_point == q.zero_point
        for p, q in zip(a.quant, b.quant, strict=True)
    )
