"""The losses of `for_training`, each with the gradient that starts the way back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from opulate.base.errors import InputError
from opulate.converter import emit
from opulate.graph import Node, Tensor
from opulate.graph.variables import GRADIENTS, LOSS_NAMES
from opulate.schema.dtypes import FLOAT32, INT32

Loss: TypeAlias = Literal["cross_entropy", "binary_cross_entropy", "squared_error"]

_LEAST_CHANCE = 1e-30
_SPARSE = "SparseSoftmaxCrossEntropyWithLogits"


class Objective(NamedTuple):
    label: Tensor
    loss: Tensor
    start: Tensor
    """The output, or the logits before its last squashing, whose gradient is then exact."""
    gradient: Tensor


def add_loss(kind: Loss, y: Tensor, makers: Mapping[Tensor, Node], name: str) -> Objective:
    """The mean over all labels. `name` is for their input."""
    graph = emit.graph()
    graph.label = LOSS_NAMES[0]
    logits = _logits_of(y, makers, kind)
    if kind == "cross_entropy":
        if y.ndim < 2 or y.shape[-1] < 2:
            raise InputError(f"cross_entropy needs the classes along the last axis, found {y}")
        shape = y.shape[0], *(extent for extent in y.shape[1:-1] if extent != 1)
        label = graph.input(Tensor(name, shape, INT32))
        scores = emit.log(emit.maximum(y, _LEAST_CHANCE)) if logits else y
        operands = emit.reshape(scores, [-1, y.shape[-1]]), emit.reshape(label, [-1])
        loss = emit.add(_SPARSE, *operands, is_grad=False)
        graph.label = f"{GRADIENTS}/loss"
        gradient = emit.add(_SPARSE, *operands, is_grad=True)
    else:
        label = graph.input(Tensor(name, y.shape, FLOAT32))
        if kind == "squared_error":
            losses = emit.square(y - label)
        elif logits:
            yes, no = (emit.log(emit.maximum(chance, _LEAST_CHANCE)) for chance in (y, 1 - y))
            losses = (label - 1) * no - label * yes
        else:
            losses = emit.add("SigmoidCrossEntropyWithLogits", y, label)
        loss = emit.reduce("Mean", emit.reshape(losses, [-1]), [0], keep=True)
        graph.label = f"{GRADIENTS}/loss"
        prediction = y if logits or kind == "squared_error" else emit.activation("SIGMOID", y)
        count = emit.cast(emit.product(emit.dims(y)), FLOAT32)
        gradient = (prediction - label) * ((1 + (kind == "squared_error")) / count)
    start = logits or y
    return Objective(label, loss, start, emit.add("Reshape", gradient, emit.shape_of(start)))


def _logits_of(y: Tensor, makers: Mapping[Tensor, Node], kind: Loss) -> Tensor | None:
    """What a last softmax or sigmoid reads, if the output is already the loss's probabilities."""
    classes = y.shape[-1:]
    while (node := makers.get(y)) and node.params.only_reshapes:
        y = node.inputs[0]
    if node and kind == "cross_entropy" and node.op == "Softmax":
        is_last = node.params.axis in ((-1,), (y.ndim - 1,)) and y.shape[-1:] == classes  # type: ignore[attr-defined]
        return node.inputs[0] if is_last else None
    is_sigmoid = node and node.op == "Activation" and node.params.activation_type == "SIGMOID"  # type: ignore[attr-defined]
    return node.inputs[0] if node and is_sigmoid and kind == "binary_cross_entropy" else None
