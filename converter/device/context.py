"""`Context`: what a device rule may ask about the nodes around the one it judges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from opulate.base.dims import is_same, symbols_in
from opulate.converter.device.loading import Loading
from opulate.converter.device.reruns import Reruns
from opulate.converter.device.scheduling import Scheduling
from opulate.converter.device.vanishing import Vanishing
from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.inference import Inference
from opulate.graph.variables import written
from opulate.schema.dtypes import UNRANKED, Shape


class Context:
    def __init__(self, model: Model, inference: Inference) -> None:
        self.model, self._inference = model, inference
        self._producers = {tensor: node for node in model.nodes for tensor in node.outputs}
        self._outputs = set(model.outputs)
        self._readers = defaultdict(list)
        for node in model.nodes:
            for tensor in node.inputs:
                self._readers[tensor].append(node)

    @cached_property
    def loading(self) -> Loading:
        return Loading(self.model, self._inference)

    @cached_property
    def vanishing(self) -> Vanishing:
        return Vanishing(self.model, self._inference)

    @cached_property
    def scheduling(self) -> Scheduling:
        return Scheduling(self.model, self._inference)

    @cached_property
    def reruns(self) -> Reruns:
        return Reruns(self.model)

    @cached_property
    def is_training(self) -> bool:
        """Whether the model is for the training session, which has further kernels."""
        valid = (node for node in self.model.nodes if node not in self._inference.faults)
        return any(node.params.variable_inputs for node in valid)

    @cached_property
    def variables(self) -> set[Tensor]:
        """Also while they pass for inputs."""
        return set(written(self.model)) - self._producers.keys()

    def readers(self, tensor: Tensor) -> list[Node[Any]]:
        return self._readers[tensor]

    def producer(self, tensor: Tensor, *ops: str) -> Node[Any] | None:
        node = self._producers.get(tensor)
        return node if node and (not ops or node.op in ops) else None

    def shape(self, tensor: Tensor) -> Shape:
        """With its open extents as expressions."""
        return self._inference.spec(tensor).shape

    def may_change_shape(self, node: Node, at: int = 0) -> bool:
        """Whether it is in a loop, and that input has an extent that the model's do not settle."""
        shape = self.shape(node.inputs[at])
        is_settled = shape != UNRANKED and all(all(symbols_in(extent)) for extent in shape)
        return not is_settled and self.loading.is_in_a_loop(node)

    def are_aligned(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `tensors` have one shape at every size."""
        first, *others = (self.shape(tensor) for tensor in tensors)
        return first != UNRANKED and all(is_same(first, shape) for shape in others)

    def is_tail_of(self, tail: Tensor, whole: Tensor) -> bool:
        """Whether the shape of `whole` ends in that of `tail`, but for leading ones."""
        short, long = (self.shape(tensor) for tensor in (tail, whole))
        if UNRANKED in (tail.shape, whole.shape) or len(short) > len(long):
            return False
        ones = next((axis for axis, extent in enumerate(tail.shape) if extent != 1), len(short))
        return is_same(short[ones:], long[len(long) - len(short) + ones :])

    def has_extent_of(self, tensor: Tensor, other: Tensor, axis: int) -> bool:
        """Whether that axis of `other` is open, and some axis of `tensor` is always as long."""
        extent = self.shape(other)[axis]
        shape = self.shape(tensor)
        return other.shape[axis] < 0 and any(is_same([extent], [own]) for own in shape)

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._outputs

    def is_computed(self, tensor: Tensor) -> bool:
        return tensor in self._producers

    def is_private(self, tensor: Tensor) -> bool:
        """Whether `tensor` is made for one node alone."""
        is_shared = len(self.readers(tensor)) > 1 or tensor in self._outputs
        return self.is_computed(tensor) and not is_shared
