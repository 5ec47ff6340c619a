"""Building a model from nothing."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy.typing as npt

from opulate.graph.model import Model
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor
from opulate.graph.trace import Tracer, declared_spec
from opulate.registry import TensorSpec
from opulate.registry.specs import DYNAMIC_INT8
from opulate.schema.dtypes import FLOAT32, INT8, Shape
from opulate.schema.errors import located

Operand: TypeAlias = Tensor | npt.ArrayLike


class Builder:
    """Adds nodes one by one, checking each and working out its shapes where it can.

    >>> builder = Builder()
    >>> x = builder.input("x", (2, 3))
    >>> y = builder.add("MulFusion", x, 2.0, activation_type="RELU")
    >>> builder.finish(y=y).outputs
    [Tensor('y', float32[2, 3])]
    """

    def __init__(self, name: str = "") -> None:
        self._model = Model(name=name)
        self._tracer = Tracer(self._model.version)
        self._specs: dict[Tensor, TensorSpec] = {}

    def input(self, name: str, shape: Shape, dtype: npt.DTypeLike = FLOAT32) -> Tensor:
        """Add an input. An extent of -1 is dynamic."""
        tensor = Tensor(name, shape, dtype)  # type: ignore[arg-type]
        self._model.inputs.append(tensor)
        return tensor

    def add(self, op: str, /, *inputs: Operand, name: str = "", **attrs: Any) -> Tensor:
        """Add a node and return its output. Operands that are not tensors become constants."""
        return self.add_multi(op, *inputs, outputs=1, name=name, **attrs)[0]

    def add_multi(
        self, op: str, /, *inputs: Operand, outputs: int, name: str = "", **attrs: Any
    ) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        name = name or f"{op.removeprefix('Custom:')}_{len(self._model.nodes)}"
        with located(f"node {name!r}"):
            operands = [
                operand
                if isinstance(operand, Tensor)
                else Tensor.constant(operand, f"{name}_in{i}")
                for i, operand in enumerate(inputs)
            ]
            results = [Tensor(name if outputs == 1 else f"{name}_out{i}") for i in range(outputs)]
            node = Node(op, operands, results, attrs, name=name)
        self._annotate(node)
        self._model.subgraphs[0].nodes.append(node)
        return results

    def finish(self, *outputs: Tensor, **named_outputs: Tensor) -> Model:
        """The validated model. An output given by keyword takes that name."""
        for name, tensor in named_outputs.items():
            tensor.name = name
        self._model.outputs = [*outputs, *named_outputs.values()]
        self._model.subgraphs[0].outputs = list(self._model.outputs)
        self._model.validate()
        return self._model

    def _annotate(self, node: Node) -> None:
        node.params  # noqa: B018 (validates them)
        for tensor in node.inputs:
            if tensor in self._model.inputs and -1 not in tensor.shape:
                self._specs[tensor] = declared_spec(tensor)
        # Quantised nodes wait until the caller has given their outputs scales.
        is_known = all(t in self._specs or t.is_constant for t in node.inputs)
        is_known = is_known and not any(tensor.quant for tensor in node.inputs)
        if is_known and self._tracer.advance(node, self._specs)[1]:
            for tensor in node.outputs:
                spec = self._specs[tensor]
                tensor.shape = spec.shape
                tensor.dtype = INT8 if spec.dtype == DYNAMIC_INT8 else spec.dtype
