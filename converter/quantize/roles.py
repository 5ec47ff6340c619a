"""Telling weights, whose rounding averages out, from constants that must keep their digits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from opulate.converter.passes.int8 import weight_axis
from opulate.graph import Model, Node, Tensor
from opulate.graph.quantization import FULLY_QUANTIZED
from opulate.graph.tensor import has_scale
from opulate.schema.dtypes import FLOAT32

Use: TypeAlias = tuple[Node, int]
"""A node, and a position among its inputs."""

_LEAST_LAYER_DEPTH = 16
_CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion", "AdderFusion")
_WITH_MATRICES = ("MatMulFusion", "Affine", "Attention", "EmbeddingLookupFusion")
_RECURRENT = ("LSTM", "GRU")
_SCALING = ("MulFusion", "DivFusion", "RealDiv", "ScaleFusion", "Neg", "Clip", "Cast")
_SHIFTING = ("AddFusion", "SubFusion", "BiasAdd", "Maximum")
_MAGNIFYING = {
    *((op, 0) for op in ("Sin", "Cos", "Log", "Reciprocal", "Floor", "Ceil", "Round")),
    *((op, 1) for op in ("DivFusion", "RealDiv")),
    *((op, at) for op in ("Mod", "FloorMod", "FloorDiv") for at in (0, 1)),
}
"""The operands of which a small change can change the result entirely."""


class Roles:
    """What a model does with each of its constants."""

    def __init__(self, model: Model, *, is_for_int8: bool = False) -> None:
        self._outputs, self._is_for_int8 = set(model.outputs), is_for_int8
        self._uses: dict[Tensor, list[Use]] = defaultdict(list)
        for node in model.nodes:
            for position, tensor in enumerate(node.inputs):
                self._uses[tensor].append((node, position))
        self._delicate: set[Tensor] = set()
        """The tensors that become angles, divisors or whole numbers."""
        for node in reversed(model.nodes):
            for position, tensor in enumerate(node.inputs):
                if self._needs_digits(node, position):
                    self._delicate.add(tensor)

    def weights(self) -> Iterator[tuple[Tensor, list[Use]]]:
        """Each float32 constant that is a weight of float nodes and nothing else, with its uses."""
        for tensor, uses in self._uses.items():
            is_float_constant = tensor.is_constant and tensor.dtype == FLOAT32
            if is_float_constant and self._is_weight(tensor):
                yield tensor, uses

    def must_be_precise(self, node: Node) -> bool:
        """Whether `node` computes something that rounding would ruin, such as rotary angles."""
        return not self._delicate.isdisjoint(node.outputs) and not _is_layer(node)

    def _needs_digits(self, node: Node, position: int) -> bool:
        if node.op == "Cast" and node.outputs[0].dtype.kind in "iu":
            return True
        # A sum of two computed tensors ends the search: residual connections would lead anywhere.
        is_shift = node.op in _SHIFTING and any(x.is_constant for x in node.inputs)
        passes_on = is_shift or node.op in _SCALING or _moves(node, position)
        return (node.op, position) in _MAGNIFYING or (passes_on and self.must_be_precise(node))

    def _is_weight(self, tensor: Tensor) -> bool:
        uses = self._uses.get(tensor, ())
        return tensor not in self._outputs and all(self._reads_weight(*use) for use in uses)

    def _reads_weight(self, node: Node, position: int) -> bool:
        is_integer = node.quant_type in FULLY_QUANTIZED or any(
            has_scale(x) and not x.is_constant for x in node.inputs
        )
        if is_integer or self.must_be_precise(node):
            return False
        tensor = node.inputs[position]
        if node.op in _CONVOLUTIONS:
            return position == 1
        if node.op in _RECURRENT:
            return position in (1, 2)
        if position == node.params.weight_input and (axis := weight_axis(node)) is not None:
            # With one number a channel nothing is summed, and only integer neighbours gain.
            return self._is_for_int8 or tensor.size > tensor.shape[axis]
        if position == node.params.weight_input or node.op in _WITH_MATRICES:
            return sum(extent > 1 for extent in tensor.shape) > 1
        is_rearranged = _moves(node, position) and all(x.is_constant for x in node.inputs)
        return is_rearranged and all(map(self._is_weight, node.outputs))


def _is_layer(node: Node) -> bool:
    """Whether `node` sums many products, as a trained layer does and a formula does not."""
    if node.op not in ("MatMulFusion", "FullConnection"):
        return node.op in (*_CONVOLUTIONS, *_RECURRENT)
    return any(
        x.size >= _LEAST_LAYER_DEPTH * x.shape[node.params.channel_axis(position, x.shape, ())]
        for position, x in enumerate(node.inputs[:2])
        if x.is_constant and len(x.shape) > 1
    )


def _moves(node: Node, position: int) -> bool:
    return node.params.only_moves and position in node.params.data_inputs(len(node.inputs))
