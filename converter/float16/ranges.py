"""How large a model's values grow on some samples, and which of them float16 cannot hold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opulate.graph import Model, Node, Tensor
from opulate.graph.infer.constants import Constants
from opulate.kernels.float16.arithmetic import LARGEST, peak_of
from opulate.kernels.float16.operators import peak_inside
from opulate.runtime import Session
from opulate.schema.dtypes import FLOAT32, Array


class Overflow(NamedTuple):
    node: Node
    """The first to compute or read the value in float16."""
    tensor: Tensor | None
    """None for a sum or a square inside the node."""
    peak: float

    def __str__(self) -> str:
        what = self.tensor or "a sum inside it"
        return f"{what} reaches {self.peak:.3g}, and float16 overflows at {LARGEST:,.0f}"


class Ranges:
    """The largest finite magnitudes in float32 runs, one for each sample."""

    def __init__(self, model: Model, samples: Sequence[Sequence[Array]]) -> None:
        self.peaks: dict[Tensor, float] = defaultdict(float)
        self.inside: dict[Node, float] = {}
        """What each node that ran holds between its inputs and its outputs."""
        self._model, self._constants = model, Constants(model.version)
        self._reads = Counter(tensor for node in model.nodes for tensor in node.inputs)
        self._live: dict[Tensor, Any] = {}
        self._unread: Counter[Tensor] = Counter()
        session = Session(model, "numpy")
        for feeds in samples:
            self._keep(model.inputs, feeds)
            session.run(list(feeds), on_node=self._visit)
        del self._constants, self._live

    def overflows(self, nodes: Container[Node]) -> Iterator[Overflow]:
        """Each value that overflows if `nodes` run in float16, once, in the order of the nodes."""
        said: set[Tensor] = set()
        for node in self._model.nodes:
            if node in nodes and node in self.inside:
                large = [t for t in (*node.inputs, *node.outputs) if self.peaks[t] > LARGEST]
                new = [tensor for tensor in dict.fromkeys(large) if tensor not in said]
                said.update(new)
                yield from (Overflow(node, tensor, self.peaks[tensor]) for tensor in new)
                if self.inside[node] > LARGEST and not large:
                    yield Overflow(node, None, self.inside[node])

    def _visit(self, node: Node, outputs: list[Any]) -> None:
        inputs = [self._read(node, position) for position in range(len(node.inputs))]
        are_arrays = inputs and all(isinstance(x, np.ndarray) for x in inputs)
        inside = peak_inside(node.params, inputs, node.inputs[0].format) if are_arrays else 0
        self.inside[node] = max(self.inside.get(node, 0), inside)
        self._keep(node.outputs, outputs)
        for index in node.params.called_subgraphs():
            self._keep(self._model.subgraphs[index].inputs, inputs)

    def _keep(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
        for tensor, value in zip(tensors, values, strict=False):
            self._note(tensor, value)
            self._live[tensor], self._unread[tensor] = value, self._reads[tensor]

    def _read(self, node: Node, position: int) -> Any:
        tensor = node.inputs[position]
        if tensor.is_constant:
            value = self._constants.operand(node, position, as_stored=False).value
            if tensor not in self.peaks:
                self._note(tensor, value)
            return value
        self._unread[tensor] -= 1
        return self._live.get(tensor) if self._unread[tensor] else self._live.pop(tensor, None)

    def _note(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype == FLOAT32:
            self.peaks[tensor] = max(self.peaks[tensor], peak_of(value))
