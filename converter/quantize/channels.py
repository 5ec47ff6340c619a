"""`ChannelGraph`: where a factor for each channel can go without changing a model's results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from opulate.converter.passes.affine import channel_axis
from opulate.converter.passes.operands import activation_of, function_of, is_a, is_unfused
from opulate.converter.quantize.layers import Layer, bias_of, set_bias
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import make_node
from opulate.kernels.operators.pool import PoolParameter
from opulate.schema.dtypes import FLOAT32, Array

_MARK = "/smoothed"
"""A tensor whose values change gets another name, so that `compare` does not match it."""


class Span(NamedTuple):
    """Tensors whose channels have to be scaled together, such as a residual stream."""

    tensors: list[Tensor]
    sources: list[Node]
    """The nodes whose constants take up the factor. With none, a new node applies it."""
    layers: list[Layer]
    """The readers, whose weights undo it."""
    can_shift: bool


class ChannelGraph:
    """It edits `model` in place, but leaves the `spared` constants as they are."""

    def __init__(self, model: Model, layers: Iterable[Layer], spared: Collection[Tensor]) -> None:
        self._model, self._spared = model, spared
        self.layers = {x.products[0]: x for x in layers if len(x.products) == 1}
        self._writers = {y: node for node in model.nodes for y in node.outputs}
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in model.nodes:
            for x in node.inputs:
                self._readers[x].append(node)
        self._ports = {x for graph in model.subgraphs for x in (*graph.inputs, *graph.outputs)}
        self._ports.update(model.outputs)

    def span_of(self, x: Tensor) -> Span | None:
        """None unless constants alone can bring a factor to `x`, and undo it everywhere."""
        tensors, sources, layers, inner = [x], list[Node](), list[Layer](), list[Node]()
        for tensor in tensors:  # which grows
            writer, is_alike = self._writers.get(tensor), tensor.shape[-1:] == x.shape[-1:] != (-1,)
            if writer is None or tensor in self._ports or not is_alike:
                return None
            neighbours = [] if self._can_absorb(writer) else self._scaled_inputs(writer)
            if not neighbours and not self._can_absorb(writer):
                return None
            (inner if neighbours else sources).append(writer)
            for reader in self._readers[tensor]:
                if reader in self.layers:
                    layers.append(self.layers[reader])
                elif tensor in self._scaled_inputs(reader):
                    neighbours = [*neighbours, *reader.outputs]
                else:
                    return None
            tensors += [each for each in dict.fromkeys(neighbours) if each not in tensors]
        has_biases = all(is_unfused(node) and node.op != "MulFusion" for node in sources)
        return Span(
            tensors, sources, layers, has_biases and all(n.params.only_reshapes for n in inner)
        )

    def _can_absorb(self, node: Node) -> bool:
        axis, constants = _channel_axis(node), _constants(node)
        if axis is None or len(node.outputs) > 1 or activation_of(node) == "RELU6":
            return False
        are_own = all(
            x.is_constant and x.dtype == FLOAT32 and x not in self._spared for x in constants
        )
        is_whole = are_own and (constants[0].shape[axis],) == node.outputs[0].shape[-1:]
        return is_whole and len(self._readers[constants[0]]) == 1

    def _scaled_inputs(self, node: Node) -> list[Tensor]:
        """The inputs from which a positive factor for each channel passes on to the result."""
        if activation_of(node) == "RELU6" or len(node.outputs) != 1:
            return []
        if node.op == "AddFusion":
            return node.inputs
        if node.op == "MulFusion":  # a gate, of which one side is enough
            own = (x for x in node.inputs if len(self._readers[x]) == 1 and x in self._writers)
            return [x for x in own if self._can_absorb(self._writers[x])][:1]
        is_linear = function_of(node) in ("RELU", "LEAKY_RELU") or is_a(node, PoolParameter)
        return node.inputs[:1] if is_linear or node.params.only_reshapes else []

    def writers(self, span: Span) -> list[Node]:
        return [self._writers[x] for x in span.tensors if x in self._writers]

    def is_input(self, x: Tensor) -> bool:
        """Whether `x` is a model's input, whose integers an app may want to supply itself."""
        node = self._writers.get(x)
        return node is None or (
            node.params.int8_form() == "selects" and self.is_input(node.inputs[0])
        )

    def is_output(self, y: Tensor) -> bool:
        moves = (node for node in self._readers[y] if node.params.int8_form() == "selects")
        return y in self._ports or any(self.is_output(node.outputs[0]) for node in moves)

    def is_integer(self, x: Tensor) -> bool:
        """Whether an int8 node can write `x`."""
        while (
            (node := self._writers.get(x)) and node.params.int8_form() and node not in self.layers
        ):
            x = node.inputs[0]
        return node in self.layers

    def normalise(self, span: Span, scale: Array, shift: Array) -> None:
        """Have the layers of `span` read `(x - shift) / scale` in place of x."""
        for node in span.sources:
            _absorb(node, 1 / scale, -shift / scale)
        for tensor in span.tensors if span.sources else ():
            tensor.name += _MARK
        if not span.sources:
            (x,), readers = span.tensors, [layer.products[0] for layer in span.layers]
            y, name = Tensor(x.name + _MARK, x.shape, format=x.format), f"{readers[0].name}/input"
            self._insert(self._writers[x], _scaling(x, 1 / scale, -shift / scale, y, name))
            for node in readers:
                node.inputs[0] = y
        for layer in span.layers:
            filters, (product,) = layer.filters(), layer.products
            if shift.any():
                set_bias(product, bias_of(product) + filters[0] @ shift.astype(FLOAT32))
            layer.weight.data = layer.as_weight(filters * layer.along_depth(scale.astype(FLOAT32)))
            for lookup in (node for node in layer.nodes if node is not product):
                self._follow(lookup, 1 / scale, 0 * shift)

    def normalise_result(self, node: Node, scale: Array, shift: Array) -> None:
        """Have a product compute `(y - shift) / scale`, of which a new node makes y again."""
        _absorb(node, 1 / scale, -shift / scale)
        self._follow(node, scale, shift)

    def _follow(self, node: Node, scale: Array, offset: Array) -> None:
        y = node.outputs[0]
        x = node.outputs[0] = Tensor(y.name + _MARK, y.shape, format=y.format)
        self._writers[x] = node
        self._insert(node, _scaling(x, scale, offset, y, node.name))

    def _insert(self, after: Node, node: Node) -> None:
        self._writers[node.outputs[0]] = node
        for x in node.inputs:
            self._readers[x].append(node)
        for graph in self._model.subgraphs:
            if after in graph.nodes:
                graph.nodes.insert(graph.nodes.index(after) + 1, node)


def _scaling(x: Tensor, scale: Array, offset: Array, y: Tensor, name: str) -> Node:
    operands: list[Tensor | Array] = [x, scale.astype(FLOAT32), offset.astype(FLOAT32)]
    if offset.any():
        return make_node("ScaleFusion", operands, [y], {"axis": -1}, name + _MARK)
    return make_node("MulFusion", operands[:2], [y], {}, name + _MARK)


def _absorb(node: Node, scale: Array, offset: Array) -> None:
    weight = _constants(node)[0]
    later_axes = len(weight.shape) - 1 - (_channel_axis(node) or 0) % len(weight.shape)
    weight.data = np.asarray(weight.data) * scale.reshape(-1, *[1] * later_axes).astype(FLOAT32)
    if node.inputs[2:] or offset.any():
        set_bias(node, bias_of(node) * scale + offset)


def _constants(node: Node) -> list[Tensor]:
    """The weight of a node that can take up a factor, and its bias if it has one."""
    is_turned = node.op == "MulFusion" and node.inputs[0].is_constant
    return node.inputs[:1] if is_turned else node.inputs[1:]


def _channel_axis(node: Node) -> int | None:
    if node.op == "MulFusion":
        return -1 if _constants(node)[0].is_constant and _constants(node)[0].shape else None
    return channel_axis(node)
