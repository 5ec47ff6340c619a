"""`for_training`: an inference model with a loss, gradients and an optimiser added."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Literal, TypeAlias, get_args

import numpy as np

from opulate.base.errors import InputError, UnsupportedError, in_file
from opulate.base.files import Source
from opulate.converter import emit
from opulate.converter.diagnose import fix
from opulate.converter.gradients import backward, depending_on, has_gradient
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.graph.edit.expansion import lowered
from opulate.graph.model import as_model
from opulate.graph.names import look_up, unique_names
from opulate.graph.node import needed_for
from opulate.graph.variables import GRADIENTS, refuse_training
from opulate.registry import Primitive
from opulate.schema.dtypes import FLOAT32, Array
from opulate.training.losses import Loss, add_loss
from opulate.training.weights import as_variables

Optimizer: TypeAlias = Literal["adam", "sgd"]

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def for_training(
    model: Model | Source,
    *,
    loss: Loss = "cross_entropy",
    optimizer: Optimizer = "adam",
    learning_rate: float = 1e-3,
    trainable: Sequence[str] | None = None,
    momentum: float = 0.9,
    output: str | None = None,
    allow_device_faults: bool = False,
) -> Model:
    """A training graph, whose last input is the labels, for `Trainer` or a device.

    `trainable` has names or patterns, such as "layer4*", of nodes or of their weights; None is all.
    `momentum` is SGD's. `output` names the one that the loss judges, if there are several.
    `allow_device_faults` is as for `fix`.
    """
    for value, choices in (loss, Loss), (optimizer, Optimizer):
        if value not in get_args(choices):
            raise InputError(f"expected one of {list(get_args(choices))}, found {value!r}")
    if not (0 <= learning_rate < math.inf and 0 <= momentum < 1):
        raise InputError("the learning rate must be from 0 up, and the momentum from 0 to under 1")
    model = as_model(model)
    refuse_training(model, "has its gradients already")
    # First, since some rewrites need the weights' values.
    model = fix(model, allow_device_faults=True)
    with in_file(model.source), model.limits.in_force():
        y = _only_output(model, output)
        for node in (node for node in model.nodes if node.op == "FusedBatchNorm"):
            # It keeps its stored statistics, even if it was cut from a training graph.
            node.primitive = Primitive(node.op, {**node.primitive.attrs, "mode": 0})
        stored = as_variables(model, trainable)
        inputs, model.inputs = model.inputs, [*model.inputs, *stored]
        changing = depending_on(stored, model.nodes)

        def needs_lowering(node: Node) -> bool:
            return not has_gradient(node) and not changing.isdisjoint(node.inputs)

        nodes, graph = lowered(model, needs_lowering, is_to_run=False)[0].nodes, Emitter()

        @cache
        def real(x: Tensor) -> Tensor:
            return Tensor.of(model.real_values(x)) if x.is_constant and x.quant else x

        with graph.active():
            for x in model.inputs:
                graph.input(x)
            for node in nodes:
                graph.insert(node, folds=False)
            makers = {result: node for node in nodes for result in node.outputs}
            name = "label" + "_" * ("label" in model.tensors_by_name())
            goal = add_loss(loss, y, makers, name)
            gradients = backward(nodes, goal.start, goal.gradient, stored, real)
            if not gradients:
                raise InputError(f"the output {y.name!r} depends on no trainable weight")
            stored |= _add_optimizer(gradients, optimizer, learning_rate, momentum)
        for tensor, values in stored.items():
            tensor.data = values
        goal.loss.name = "loss"
        (main,) = model.subgraphs
        main.inputs, main.outputs, model.outputs = [*inputs, goal.label], [goal.loss], [goal.loss]
        main.nodes = needed_for([goal.loss], graph.steps, lambda n: n.params.has_side_effects)
        return fix(model, allow_device_faults=allow_device_faults)


def _only_output(model: Model, name: str | None) -> Tensor:
    """Cut `model` down to the output that is trained."""
    if calls := [node for node in model.nodes if node.params.called_subgraphs()]:
        raise UnsupportedError("a training graph cannot have control flow", at=calls[0])
    outputs = dict(zip(unique_names(model.outputs, "output"), model.outputs, strict=True))
    if name is None and len(outputs) > 1:
        raise InputError(f"name the `output` that the loss judges; there are {list(outputs)}")
    y = model.outputs[0] if name is None else look_up(name, outputs, "output")
    if y.dtype.kind != "f":
        raise InputError(f"the loss needs real numbers, but the output is {y}")
    (main,) = model.subgraphs
    main.nodes, main.outputs, model.outputs = needed_for([y], main.nodes, lambda _: False), [y], [y]
    return y


def _add_optimizer(
    gradients: Mapping[Tensor, Tensor], kind: Optimizer, learning_rate: float, momentum: float
) -> dict[Tensor, Array]:
    """Return its variables, with their first values."""
    graph, state = emit.graph(), dict[Tensor, Array]()
    graph.label = f"{GRADIENTS}/{kind}"

    def variable(name: str, shape: Sequence[int], value: float = 0) -> Tensor:
        state[tensor := Tensor(name, tuple(shape), FLOAT32)] = np.full(shape, value, FLOAT32)
        return graph.input(tensor)

    rate = Tensor.constant(np.full(1, learning_rate, FLOAT32), "learning_rate")
    powers = [variable(f"beta{n}_power", [1], 1) for n in (1, 2)] if kind == "adam" else []
    for at, power in enumerate(powers):
        powers[at] = power * _BETAS[at]
        emit.add("Assign", power, powers[at])
    numbers = [emit.const([x], FLOAT32) for x in ((*_BETAS, _EPSILON) if powers else [momentum])]
    for weight, gradient in gradients.items():
        first = variable(f"{weight.name}/moment1", weight.shape)
        if kind == "sgd":
            emit.add("ApplyMomentum", weight, first, rate, gradient, *numbers)
        else:
            second = variable(f"{weight.name}/moment2", weight.shape)
            emit.add("Adam", weight, first, second, *powers, rate, *numbers, gradient)
    return state
