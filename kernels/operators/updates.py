"""Optimisers, Assign and AssignAdd. Each gives the new values of the variables that it writes."""

from __future__ import annotations

from opulate.kernels.common.checks import require
from opulate.kernels.common.formulas import Value, reshaped, shaped_like, single, where
from opulate.registry import OpParameter, reg_lowering, reg_populate
from opulate.registry.lowering import Graph


@reg_populate("Assign", "AssignAdd")
class AssignParameter(OpParameter):
    variable_inputs = (0,)

    op: str


@reg_lowering(AssignParameter)
def assign(params: AssignParameter, graph: Graph, variable: Value, value: Value) -> Value:
    value = shaped_like(graph, value, variable, "the value")
    return value if params.op == "Assign" else variable + value


@reg_populate("ApplyMomentum")
class ApplyMomentumParameter(OpParameter):
    variable_inputs = (0, 1)
    learning_rate_input = 2

    use_locking: bool = False
    use_nesterov: bool = False
    gradient_scale: float = 0.0
    """Not consulted, as on the device."""


@reg_lowering(ApplyMomentumParameter)
def apply_momentum(
    params: ApplyMomentumParameter,
    graph: Graph,
    weight: Value,
    accumulation: Value,
    learning_rate: Value,
    gradient: Value,
    momentum: Value,
) -> list[Value]:
    rate, momentum = _numbers(graph, learning_rate=learning_rate, momentum=momentum)
    velocity, gradient = _beside(graph, weight, accumulation=accumulation, gradient=gradient)
    velocity = velocity * momentum + gradient
    change = velocity * momentum + gradient if params.use_nesterov else velocity
    return _stored(graph, (weight, weight - change * rate), (accumulation, velocity))


@reg_populate("SGD")
class SGDParameter(OpParameter):
    variable_inputs = (0, 3, 5)
    learning_rate_input = 2

    nesterov: bool = False
    dampening: float = 0.0
    weight_decay: float = 0.0


@reg_lowering(SGDParameter)
def sgd(
    params: SGDParameter,
    graph: Graph,
    weight: Value,
    gradient: Value,
    learning_rate: Value,
    accumulation: Value,
    momentum: Value,
    is_first: Value,
) -> list[Value]:
    rate, momentum = _numbers(graph, learning_rate=learning_rate, momentum=momentum)
    velocity, gradient = _beside(graph, weight, accumulation=accumulation, gradient=gradient)
    if params.weight_decay > 0:
        gradient = gradient + weight * params.weight_decay
    flag = graph.add("Gather", reshaped(graph, is_first, (is_first.size,)), [0], 0)
    later = velocity * momentum + gradient * (1 - params.dampening)
    velocity = where(graph, flag > 0, gradient, where(graph, momentum > 0, later, velocity))
    change = velocity * momentum + gradient if params.nesterov else velocity
    updated = weight - where(graph, momentum > 0, change, gradient) * rate
    return _stored(graph, (weight, updated), (accumulation, velocity), (is_first, is_first * 0))


@reg_populate("Adam")
class AdamParameter(OpParameter):
    """As in TensorFlow, epsilon is added before the correction of the bias. PyTorch's is after."""

    variable_inputs = (0, 1, 2)
    learning_rate_input = 5

    use_locking: bool = False
    use_nesterov: bool = False


@reg_lowering(AdamParameter)
def adam(
    params: AdamParameter,
    graph: Graph,
    weight: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    beta2_power: Value,
    learning_rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    gradient: Value,
) -> list[Value]:
    power1, power2 = _numbers(graph, beta1_power=beta1_power, beta2_power=beta2_power)
    rate, epsilon = _numbers(graph, learning_rate=learning_rate, epsilon=epsilon)
    beta1, beta2 = _numbers(graph, beta1=beta1, beta2=beta2)
    rate = rate * graph.add("Sqrt", 1 - power2) / (1 - power1)
    mean, square, gradient = _beside(graph, weight, m=m, v=v, gradient=gradient)
    mean, square = _moments(mean, square, gradient, beta1, beta2)
    change = mean * beta1 + gradient * (1 - beta1) if params.use_nesterov else mean
    updated = weight - change * rate / (graph.add("Sqrt", square) + epsilon)
    return _stored(graph, (weight, updated), (m, mean), (v, square))


@reg_populate("AdamWeightDecay")
class AdamWeightDecayParameter(OpParameter):
    """Adam with weight decay, which does not correct the bias of its moments."""

    variable_inputs = (0, 1, 2)
    learning_rate_input = 3

    use_locking: bool = False


@reg_lowering(AdamWeightDecayParameter)
def adam_weight_decay(
    params: AdamWeightDecayParameter,
    graph: Graph,
    weight: Value,
    m: Value,
    v: Value,
    learning_rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    decay: Value,
    gradient: Value,
    token: Value = None,
) -> list[Value]:
    rate, epsilon = _numbers(graph, learning_rate=learning_rate, epsilon=epsilon)
    beta1, beta2, decay = _numbers(graph, beta1=beta1, beta2=beta2, decay=decay)
    mean, square, gradient = _beside(graph, weight, m=m, v=v, gradient=gradient)
    mean, square = _moments(mean, square, gradient, beta1, beta2)
    change = mean / (graph.add("Sqrt", square) + epsilon) + weight * decay
    return _stored(graph, (weight, weight - change * rate), (m, mean), (v, square))


def _moments(m: Value, v: Value, gradient: Value, beta1: Value, beta2: Value) -> list[Value]:
    rest1, rest2 = 1 - beta1, 1 - beta2
    return [m + (gradient - m) * rest1, v + (gradient * gradient - v) * rest2]


def _numbers(graph: Graph, **operands: Value) -> list[Value]:
    return [single(graph, x, name) for name, x in operands.items()]


def _beside(graph: Graph, weight: Value, **operands: Value) -> list[Value]:
    """State keeps the shape that its weight had before conversion, but is in the weight's order."""
    require(weight.dtype.kind == "f", f"the weight must be of floats, found {weight.dtype}")
    return [shaped_like(graph, x, weight, name) for name, x in operands.items()]


def _stored(graph: Graph, *pairs: tuple[Value, Value]) -> list[Value]:
    return [reshaped(graph, new, old.shape) for old, new in pairs]
