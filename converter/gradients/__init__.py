"""Reverse-mode differentiation: the nodes that take a gradient back to the weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opulate.base.errors import PluginError, UnsupportedError, located
from opulate.converter import emit
from opulate.converter.emit.weights import DYNAMIC
from opulate.converter.gradients import norms  # noqa: F401 (it registers its gradients)
from opulate.converter.gradients.arithmetic import before_clamp, of_activation
from opulate.converter.gradients.layers import of_move
from opulate.graph import Node, Tensor
from opulate.graph.variables import GRADIENTS
from opulate.registry.gradient import find_gradient

_NONE = "NO_ACTIVATION"
_MOVES = (
    *("BatchToSpace", "BatchToSpaceND", "SpaceToBatch", "SpaceToBatchND", "DepthToSpace"),
    *("SpaceToDepth", "PadFusion", "Triu", "Tril"),
)
"""These copy the elements of input 0 or write zeros, though they do not state `only_moves`."""


def depending_on(weights: Collection[Tensor], nodes: Sequence[Node]) -> set[Tensor]:
    """The tensors that change with `weights`. Plain integers, such as shapes, do not."""
    reached = set(weights)
    for node in nodes:
        if not reached.isdisjoint(node.inputs) and node.op not in ("ZerosLike", "OnesLike"):
            is_rounded = node.op == "DynamicQuant"
            reached.update(y for y in node.outputs if y.dtype.kind == "f" or y.quant or is_rounded)
    return reached


def has_gradient(node: Node) -> bool:
    return bool(find_gradient(node.params)) or _is_simple_move(node)


def _is_simple_move(node: Node) -> bool:
    params, is_single = node.params, len(node.outputs) == 1
    moves = params.only_moves and list(params.data_inputs(len(node.inputs))) == [0]
    return is_single and (params.only_reshapes or moves or node.op in _MOVES)


def backward(
    nodes: Sequence[Node],
    start: Tensor,
    gradient: Tensor,
    weights: Collection[Tensor],
    real: Callable[[Tensor], Tensor] = lambda x: x,
) -> dict[Tensor, Tensor]:
    """From the `gradient` of `start`, that of each weight that it depends on.

    `real` gives a frozen weight as floats.
    """
    changing, terms = depending_on(weights, nodes), defaultdict[Tensor, list[Tensor]](list)
    terms[start].append(gradient)
    for node in reversed(nodes):
        if not any(y in terms and y in changing for y in node.outputs):
            continue
        emit.graph().label = f"{GRADIENTS}/{node.name.removeprefix(f'{GRADIENTS}/')}"
        with located(node):
            slopes = [emit.total(terms[y]) if y in terms else y * 0 for y in node.outputs]
            found = _through(node, slopes, list(map(real, node.inputs)))
            for position, x in enumerate(node.inputs):
                if x in changing:
                    terms[x].append(_checked(found[position:][:1], x, position))
    emit.graph().label = f"{GRADIENTS}/sum"
    return {weight: emit.total(terms[weight]) for weight in weights if weight in terms}


def pulled_back(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the `inputs` of a `function` that adds nodes, given that of its result."""
    graph = emit.graph()
    label, copies = graph.label, list(map(emit.copy, inputs))
    for x in copies:  # each is then a tensor of its own, and nothing folds it
        graph.inference.specs[x] = graph.spec(x).with_value(None)
    with graph.block() as nodes:
        y = function(*copies)
    graph.steps += nodes
    found = backward(nodes, y, emit.reshape_like(dy, y), copies)
    graph.label = label
    return tuple(found[x] for x in copies)


def _through(node: Node, slopes: list[Tensor], inputs: list[Tensor]) -> list[Any]:
    params, results = node.params, list(node.outputs)
    is_rounded = any(tensor.dtype.kind != "f" and tensor.quant for tensor in (*inputs, *results))
    if is_rounded or node.quant_type == DYNAMIC:
        raise UnsupportedError("a gradient cannot pass through integers; train the float model")
    if node.op != "Activation" and getattr(params, "activation_type", _NONE) != _NONE:
        slopes[0], results[0] = _unfused(node, slopes[0], inputs)
    dy, y = (slopes, results) if slopes[1:] else (slopes[0], results[0])
    rule = find_gradient(params)
    found = rule.value(params, emit.graph(), dy, y, *inputs) if rule else None
    if found is None and _is_simple_move(node):
        found = of_move(node, slopes[0], *inputs)
    return list(found) if isinstance(found, list | tuple) else [found]


def _unfused(node: Node, dy: Tensor, inputs: list[Tensor]) -> tuple[Any, Tensor]:
    """The gradient and the result before the node's fused activation."""
    kind, y = node.primitive.attrs["activation_type"], node.outputs[0]
    if slope := before_clamp(kind, dy, y):
        return slope, y
    plain = emit.add(node.op, *inputs, **{**node.primitive.attrs, "activation_type": _NONE})
    params = Node("Activation", [], [], {"activation_type": kind}).params
    if (found := of_activation(params, emit.graph(), dy, y, plain)) is None:
        raise UnsupportedError(f"its activation {kind} has no gradient")
    return found, plain


def _checked(found: list[Any], x: Tensor, position: int) -> Tensor:
    if not found or found[0] is None:
        raise UnsupportedError(
            f"a gradient has to pass to its input {position}, and there is no rule for that; "
            "train only the layers after it, or add one with reg_gradient"
        )
    (gradient,) = found
    is_alike = isinstance(gradient, Tensor) and gradient.ndim == x.ndim
    if not is_alike or any(0 <= a != b >= 0 for a, b in zip(gradient.shape, x.shape, strict=True)):
        raise PluginError(f"the gradient of input {position} must be like {x}, found {gradient}")
    return gradient  # type: ignore[no-any-return]
