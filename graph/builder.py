"""`Builder`: making a model, from nothing or from other models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy.typing as npt

from opulate.base.errors import InputError, ModelError, located
from opulate.graph.edit.emit import Emitter, Operand, make_node
from opulate.graph.edit.inlining import inlined, rename_clashes, require_one_graph
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.graph.marks import copy_pins, inherit_pins
from opulate.graph.model import Model
from opulate.graph.node import Node, needed_for
from opulate.graph.tensor import Tensor, checked_shape
from opulate.schema.dtypes import FLOAT32, UNRANKED, dtype_of, type_id_of


class _BuilderGraph(Emitter):
    """Adds every node that is asked for, and leaves what is unknown as a file does."""

    def __init__(self, model: Model) -> None:
        super().__init__(Inference(Constants(model.version, decodes_weights=False)))
        self._model = model

    def fresh_name(self, op: str = "") -> str:
        return f"{op.removeprefix('Custom:')}_{len(self._model.nodes)}"

    def insert(self, node: Node, *, folds: bool = False) -> list[Tensor]:
        for position, tensor in enumerate(node.outputs):
            tensor.name = node.name if len(node.outputs) == 1 else f"{node.name}_out{position}"
            tensor.shape, tensor._graph = (), self
        try:
            return super().insert(node, folds=False)
        except ModelError:
            if not any(tensor.quant for tensor in node.inputs):
                raise
        self.inference.skip(node)  # the caller has yet to give the outputs their scales
        self._append(node)
        return list(node.outputs)

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Add another model's nodes, with their names and scales; or, if one is at fault, none."""
        for node in nodes:
            for tensor in node.inputs:
                self.spec(tensor)
            self.inference.visit(node)
            if node in self.inference.faults:
                raise self.inference.faults.pop(node)
        for node in nodes:
            self.inference.annotate(node.outputs if node in self.inference.sites else ())
            self._append(node)
            for tensor in (*node.inputs, *node.outputs):
                tensor._graph = self

    def _append(self, node: Node) -> None:
        for tensor in node.outputs:
            tensor.shape = () if tensor.shape == UNRANKED else tensor.shape
        self._remember(node.outputs)
        self._model.subgraphs[0].nodes.append(node)


class Builder:
    """Adds nodes one by one, checking each and working out its shapes. -1 is an open extent.

    >>> builder = Builder()
    >>> x = builder.input("x", (2, 3))
    >>> y = builder.add("MulFusion", x, 2.0, activation_type="RELU")
    >>> builder.finish(y=y, z=1 - y / 2).outputs
    [Tensor('y', float32[2, 3]), Tensor('z', float32[2, 3])]
    """

    def __init__(self, name: str = "") -> None:
        if isinstance(name, Model):
            raise InputError("to go on building a model, use Builder.from_model(model)")
        self._model = Model(name=name)
        self._graph = _BuilderGraph(self._model)
        self._twins: dict[Tensor, Tensor] = {}
        """For each tensor of the model that it started from, its own."""
        self._borrowed: set[Node] = set()

    @classmethod
    def from_model(cls, model: Model) -> Builder:
        """A builder that starts with a copy of `model`, and takes its tensors for the copy's."""
        require_one_graph(model)
        model.validate()
        builder, twin = cls(), model.copy()
        builder._twins = dict(zip(model.tensors, twin.tensors, strict=True))
        builder._borrowed = set(nodes := twin.nodes)
        twin.subgraphs[0].nodes, twin.source = [], ""
        builder._model, builder._graph = twin, _BuilderGraph(twin)
        for tensor in twin.inputs:
            builder._graph.input(tensor)._graph = builder._graph
        builder._graph.adopt(nodes)
        return builder

    @property
    def outputs(self) -> list[Tensor]:
        """The outputs of the model that the builder started from."""
        return list(self._model.outputs)

    def tensor(self, name: str) -> Tensor:
        """The tensor of that name, among those added so far."""
        return self._model.tensor(name)

    def include(self, model: Model, /, *inputs: Tensor) -> list[Tensor]:
        """Add a copy of the nodes of `model`, reading `inputs`, and return its outputs.

        Values are quantised or dequantised to suit its inputs. A name in use gets a number.
        """
        require_one_graph(model)
        model.validate()
        part, host = model.copy(), self._model
        given = [x if isinstance(x, Tensor) else Tensor.constant(x) for x in self._own(inputs)]
        nodes = inlined(part, given, host)
        present = {*host.tensors, *given}
        new = dict.fromkeys(t for node in nodes for t in node.inputs + node.outputs)
        rename_clashes([t for t in new if t not in present], {t.name for t in present})
        rename_clashes(nodes, {node.name for node in host.nodes})
        self._graph.adopt(nodes)
        self._borrowed.update(nodes)
        for own, x in zip(part.inputs, given, strict=True):
            if x in host.inputs:
                copy_pins(own, x)
            elif not x.is_constant:
                for source in host.inputs:
                    inherit_pins([own], source)
        host._unkept += part._unkept
        host._unknown_fields += part._unknown_fields
        return part.outputs

    def input(self, name: str, shape: Sequence[int], dtype: npt.DTypeLike = FLOAT32) -> Tensor:
        """Add an input. An extent of -1 is dynamic."""
        with located(f"input {name!r}"):
            tensor = Tensor(name, checked_shape(shape), dtype_of(type_id_of(dtype)))
        self._model.inputs.append(tensor)
        tensor._graph = self._graph
        return self._graph.input(tensor)

    def add(self, op: str, /, *inputs: Operand, name: str = "", **attrs: Any) -> Tensor:
        """Add a node and return its output. Operands that are not tensors become constants.

        Windows and channel counts follow from the weight, and one number stands for a list.
        """
        return self.add_multi(op, *inputs, outputs=1, name=name, **attrs)[0]

    def add_multi(
        self, op: str, /, *inputs: Operand, outputs: int, name: str = "", **attrs: Any
    ) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        name = name or self._graph.fresh_name(op)
        node = make_node(op, self._own(inputs), [Tensor() for _ in range(outputs)], attrs, name)
        return self._graph.insert(node)

    def finish(self, /, *outputs: Tensor, **named_outputs: Tensor) -> Model:
        """The validated model. An output given by keyword takes that name.

        Nodes that came from another model are left out if no output needs them.
        """
        earlier = self._model.outputs
        for name, tensor in zip(named_outputs, self._own(named_outputs.values()), strict=True):
            tensor.name = name
        self._model.outputs = self._own([*outputs, *named_outputs.values()])
        if not set(earlier) & _computed_from(self._model):
            self._model.labels = []  # they named the classes of a head that is gone
        graph = self._model.subgraphs[0]
        graph.outputs = list(self._model.outputs)
        graph.nodes = needed_for(
            graph.outputs,
            graph.nodes,
            lambda n: n not in self._borrowed or n.params.has_side_effects,
        )
        self._model.validate()
        return self._model

    def _own(self, operands: Iterable[Any]) -> list[Any]:
        return [self._twins.get(x, x) if isinstance(x, Tensor) else x for x in operands]


def _computed_from(model: Model) -> set[Tensor]:
    return {
        y for node in needed_for(model.outputs, model.nodes, lambda _: False) for y in node.outputs
    }
