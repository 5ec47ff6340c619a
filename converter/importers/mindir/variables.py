"""`TrainingWalker`: an export whose operators write to its weights, and train in their own mode."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.mindir.calls import MindirWalker
from opulate.converter.importers.mindir.file import Marker, MindirFile
from opulate.converter.importers.mindir.operands import require_nchw, tensor
from opulate.converter.importers.protobuf import Message
from opulate.graph import Tensor
from opulate.graph.variables import GRADIENTS
from opulate.schema.dtypes import FLOAT32

_OPTIMIZERS = {
    "Adam": (10, (0, 1, 2), ("use_nesterov",)),
    "AdamWeightDecay": (9, (0, 1, 2), ()),
    "ApplyMomentum": (5, (0, 1), ("use_nesterov",)),
    "SGD": (6, (0, 3, 5), ("nesterov", "dampening", "weight_decay")),
}
"""How many inputs the primitive takes, those that it writes to, and its fields."""
_ASSIGNMENTS = {"Assign": None, "AssignAdd": "AddFusion", "AssignSub": "SubFusion"}
_UPDATED: Any = object()
"""What an optimiser returns, and what the names of its variables stand for from then on."""


def is_for_training(file: MindirFile) -> bool:
    ops = {entry.op_type for entry in (*file.model.primitives, *file.graph.nodes)}
    has_gradients = any(node.domain.startswith(GRADIENTS) for node in file.graph.nodes)
    return bool(ops & _OPTIMIZERS.keys() or (has_gradients and ops & _ASSIGNMENTS.keys()))


class TrainingWalker(MindirWalker):
    """The rules see a variable in the source's layout and type, by way of further nodes.

    Stored, it is float32 with its channels last, as a device's kernels need. An assignment only
    changes what a name stands for, and the last value is written at the end.
    """

    def walk(self) -> Imported:
        self._variables: dict[str, Tensor] = {}
        self._first_values: dict[Tensor, Any] = {}
        self._assigned: dict[str, None] = {}
        for node in self.file.graph.nodes:
            op = self._op(node)
            places = _OPTIMIZERS[op][1] if op in _OPTIMIZERS else [0] * (op in _ASSIGNMENTS)
            for name in (name for at, name in enumerate(node.inputs) if at in places):
                self._add_variable(name, is_assigned=op in _ASSIGNMENTS)
        return super().walk()

    def close(self, inputs: list[Tensor], results: Any, *others: Any) -> Imported:
        for name in () if self.refusals else self._assigned:
            variable = self._variables[name]
            self.label = f"{variable.name}/assign"
            value = emit.cast(_channels_last(self.weights[name]), FLOAT32)
            emit.add("Assign", variable, emit.reshape_like(value, variable))
        for variable, values in self._first_values.items():
            variable.data = values
        results = list(results)
        return super().close(inputs, results if results[1:] else [("loss", results[0][1])])

    def _add_variable(self, name: str, *, is_assigned: bool = False) -> None:
        weight = self.weights.get(name)
        if name in self._variables or not isinstance(weight, Tensor) or weight.data is None:
            return
        values = np.moveaxis(weight.data, 1, -1) if weight.ndim == 4 else np.atleast_1d(weight.data)
        x = self._variables[name] = self.input(Tensor(weight.name, values.shape, FLOAT32))
        self._first_values[x], self.label = values.astype(FLOAT32, order="C"), f"{x.name}/read"
        if is_assigned:  # a copy, which every node may read however late it runs
            self._assigned[name], x = None, emit.copy(x)
        x = emit.move_axis(x, -1, 1) if x.ndim == 4 else emit.reshape(x, weight.shape)
        self.weights[name] = x if weight.dtype.kind == "f" else emit.cast(x, weight.dtype)

    def _variable(self, name: str) -> Tensor:
        emit.require(name in self._variables, "it writes to what is no weight of the main graph")
        return self._variables[name]

    def _convert(self, node: Message, op: str, inputs: list[Any], attrs: dict[str, Any]) -> Any:
        is_late = _UPDATED in inputs and op not in ("MakeTuple", "make_list")
        emit.require(not is_late, "it reads a weight after its optimiser has updated it")
        if op in _ASSIGNMENTS:
            self._variable(name := node.inputs[0])
            emit.require(name in self._assigned, "an optimiser writes to this weight too")
            value = emit.cast(tensor(inputs[1]), inputs[0].dtype)
            if combine := _ASSIGNMENTS[op]:
                value = emit.add(combine, inputs[0], value)
            self.weights[name] = emit.reshape_like(value, inputs[0])
            return self.weights[name]
        if op in _OPTIMIZERS:
            return self._optimize(node, op, inputs, attrs)
        if op == "BatchNorm":
            return self._normalize(node, inputs, attrs)
        if op == "Dropout":
            keep_prob = inputs[1] if inputs[1:] else attrs["keep_prob"]
            return tuple(emit.add_multi("Dropout", inputs[0], outputs=2, keep_prob=keep_prob))
        results = super()._convert(node, op, inputs, attrs)
        # Only the gradient's operator reads the indices, and its rule does without.
        return (*results, Marker.MONAD) if op == "MaxPool3DWithArgmax" else results

    def _optimize(self, node: Message, op: str, inputs: list[Any], attrs: dict[str, Any]) -> Any:
        count, written, fields = _OPTIMIZERS[op]
        operands = [emit.cast(_channels_last(tensor(x)), FLOAT32) for x in inputs[:count]]
        for at in written:
            operands[at] = self._variable(name := node.inputs[at])
            emit.require(name not in self._assigned, "an assignment writes to this weight too")
            self.weights[name] = _UPDATED
        emit.add(op, *operands, **{key: attrs[key] for key in fields if key in attrs})
        return _UPDATED

    def _normalize(self, node: Message, inputs: list[Any], attrs: dict[str, Any]) -> Any:
        x, scale, bias, mean, variance, *later = inputs
        options = dict(zip(("is_training", "epsilon", "momentum", "format"), later, strict=False))
        options = {**attrs, **options}
        if not options.get("is_training"):
            (y,) = super()._convert(node, "BatchNorm", inputs, attrs)
            return y, scale, bias, mean, variance
        require_nchw(options.get("format", 0))
        operands = emit.move_axis(x, 1, -1), scale, bias, mean, variance
        fields = {key: options[key] for key in ("epsilon", "momentum")}
        y, *rest = emit.add_multi("FusedBatchNorm", *operands, outputs=5, mode=1, **fields)
        return emit.move_axis(y, -1, 1), *rest


def _channels_last(x: Tensor) -> Tensor:
    return emit.move_axis(x, 1, -1) if x.ndim == 4 else x
