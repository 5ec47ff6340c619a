"""Building a model from nothing."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opulate.graph.defaults import ONE_TYPE, with_defaults
from opulate.graph.model import Model
from opulate.graph.node import Node
from opulate.graph.storage import as_storable
from opulate.graph.survey import Survey
from opulate.graph.tensor import Tensor, checked_shape, fitted, narrowed
from opulate.graph.trace import Tracer, declared_spec
from opulate.registry.dispatch import check_input_count
from opulate.schema.dtypes import FLOAT32, Array, dtype_of, type_id_of
from opulate.schema.errors import located

Operand: TypeAlias = Tensor | npt.ArrayLike

_TRIAL_EXTENT = 64  # large enough for most windows, and divisible by most blocks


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
        self._survey = Survey(Tracer(self._model.version))
        # Types do not depend on extents, so any that fit tell those that follow a dynamic input.
        self._trial = Survey(self._survey.tracer, ChainMap({}, self._survey.specs))

    def input(self, name: str, shape: Sequence[int], dtype: npt.DTypeLike = FLOAT32) -> Tensor:
        """Add an input. An extent of -1 is dynamic."""
        with located(f"input {name!r}"):
            tensor = Tensor(name, checked_shape(shape), dtype_of(type_id_of(dtype)))
        if -1 in tensor.shape:
            extents = [_TRIAL_EXTENT if extent < 0 else extent for extent in tensor.shape]
            self._trial.specs[tensor] = declared_spec(tensor, (abs(tensor.shape[0]), *extents[1:]))
        self._model.inputs.append(tensor)
        return tensor

    def add(self, op: str, /, *inputs: Operand, name: str = "", **attrs: Any) -> Tensor:
        """Add a node and return its output. Operands that are not tensors become constants.

        Windows and channel counts follow from the weight, and one number stands for a list.
        """
        return self.add_multi(op, *inputs, outputs=1, name=name, **attrs)[0]

    def add_multi(
        self, op: str, /, *inputs: Operand, outputs: int, name: str = "", **attrs: Any
    ) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        name = name or f"{op.removeprefix('Custom:')}_{len(self._model.nodes)}"
        results = [Tensor(name if outputs == 1 else f"{name}_out{i}") for i in range(outputs)]
        node = make_node(op, inputs, results, attrs, name)
        # Quantised nodes wait until the caller has given their outputs scales.
        if not any(tensor.quant for tensor in node.inputs):
            self._annotate(node)
        self._model.subgraphs[0].nodes.append(node)
        return results

    def _annotate(self, node: Node) -> None:
        self._survey.visit(node, self._model.inputs)
        if node in self._survey.faults:
            raise self._survey.faults.pop(node)
        if node in self._survey.sites:
            self._survey.annotate(node)
            return
        self._trial.visit(node, self._model.inputs)
        self._trial.annotate(node)
        for tensor in node.outputs:
            tensor.shape = ()

    def finish(self, /, *outputs: Tensor, **named_outputs: Tensor) -> Model:
        """The validated model. An output given by keyword takes that name."""
        for name, tensor in named_outputs.items():
            tensor.name = name
        self._model.outputs = [*outputs, *named_outputs.values()]
        self._model.subgraphs[0].outputs = list(self._model.outputs)
        self._model.validate()
        return self._model


def make_node(
    op: str,
    operands: Sequence[Operand],
    outputs: Sequence[Tensor],
    attrs: Mapping[str, Any],
    name: str,
) -> Node:
    """A node with valid parameters, from as little as a person would write."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    with located(f"node {name!r}"):
        inputs = [
            x if isinstance(x, Tensor) else Tensor.constant(_typed(x, op, tensors), f"{name}_in{i}")
            for i, x in enumerate(operands)
        ]
        node = Node(op, inputs, outputs, with_defaults(op, attrs, inputs), name=name)
    params = node.params
    with located(str(node)):
        check_input_count(params, len(inputs))
    return node


def _typed(values: npt.ArrayLike, op: str, beside: Sequence[Tensor]) -> Array:
    """Python's numbers and numpy's 64-bit defaults, in a type that suits the node and a device."""
    array = as_storable(values)
    if hasattr(values, "dtype") and (
        array.itemsize != 8 or any(tensor.dtype == array.dtype for tensor in beside)
    ):
        return array
    if op in ONE_TYPE and beside and not beside[0].quant:
        alike = fitted(np.asarray(values), beside[0].dtype)
        if alike.dtype == beside[0].dtype:
            return alike
    return narrowed(array)
