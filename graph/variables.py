"""Variables: the stored tensors that a training graph writes to, which are no constants."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from opulate.base.errors import OpulateError, UnsupportedError
from opulate.graph.node import Node, following
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.graph.validate import require_known_fields
from opulate.registry import OpParameter

F = TypeVar("F", bound=Callable[..., Structure])

GRADIENTS = "Gradients"
"""A device knows the backward nodes by this word in their names."""
LOSS_NAMES = ("_loss_fn", "loss_fct", "SigmoidCrossEntropy")
"""It knows the loss's nodes by one of these, and predicts what they read."""


def writers(model: Structure) -> list[Node]:
    """The optimisers and assignments. Only a training graph has any."""
    return [node for node in model.nodes if node.params.variable_inputs]


def has_training_mode(node: Node) -> bool:
    return type(node.params).in_training is not OpParameter.in_training


def variables(model: Structure) -> list[Tensor]:
    return [tensor for tensor in written(model) if tensor.is_constant]


def written(model: Structure) -> list[Tensor]:
    """What the writers write, and the statistics of the layers that train."""
    found = [x for node in writers(model) for x in _inputs(node, node.params.variable_inputs)]
    trained = set(found)
    for node in model.nodes if trained else ():
        if not trained.isdisjoint(node.inputs) or getattr(node.params, "mode", 0) == 1:
            found += _inputs(node, node.params.running_inputs)
    return list(dict.fromkeys(found))


def _inputs(node: Node, positions: Sequence[int]) -> list[Tensor]:
    """The inputs at `positions`, as far as they exist: a faulty node may have too few."""
    return [x for at, x in enumerate(node.inputs) if at in positions]


def is_optimizer(node: Node) -> bool:
    return node.params.learning_rate_input is not None


def is_loss(node: Node) -> bool:
    return node.params.is_loss or any(name in node.name for name in LOSS_NAMES)


def bound_to_training(nodes: Sequence[Node]) -> set[Node]:
    """The nodes of a training graph whose results depend on when, or in which mode, they run."""
    writing = [node for node in nodes if node.params.variable_inputs]
    if not writing:
        return set()
    ordered = following((y for node in writing for y in node.outputs), nodes)
    ordered.update(node.inputs[0] for node in writing if not is_optimizer(node))
    return {
        n for n in nodes if has_training_mode(n) or not ordered.isdisjoint(n.inputs + n.outputs)
    }


def judging(model: Structure) -> list[Node]:
    """The loss's nodes that read the network's results, which are then what it predicts."""
    nodes = model.nodes if writers(model) else []
    losses = [node for node in nodes if is_loss(node) and GRADIENTS not in node.name]
    inner = {*model.inputs, *(y for node in losses for y in node.outputs)}
    return [n for n in losses if not all(x in inner or x.is_constant for x in n.inputs)]


def refuse_training(
    model: Structure, what: str, error: type[OpulateError] = UnsupportedError
) -> None:
    if nodes := writers(model):
        raise error(
            f"it writes to a variable, so this is a training graph, which {what}; "
            "use `opulate.Trainer` or `opulate train`, which also give its inference model",
            at=nodes[0],
        )


@contextmanager
def variables_as_inputs(model: Structure) -> Iterator[None]:
    """Within the block they have no values, which nothing can then fold, merge or quantise."""
    originals = _hide_values(model)
    try:
        yield
    finally:
        _show_values(model, originals)


def sparing_variables(rewrite: F) -> F:
    """As `variables_as_inputs`, for a function that returns a changed copy.

    A model with unknown fields is refused, since a rewrite computes with its nodes and weights.
    """

    @wraps(rewrite)
    def spared(model: Structure, *args: Any, **kwargs: Any) -> Structure:
        if isinstance(model, Structure):
            require_known_fields(model)
        if not isinstance(model, Structure) or not variables(model):
            return rewrite(model, *args, **kwargs)
        originals = _hide_values(model := model.copy())
        _show_values(result := rewrite(model, *args, **kwargs), originals)
        return result

    return cast(F, spared)


def _hide_values(model: Structure) -> list[Tensor]:
    found = variables(model)
    originals = list(map(copy.copy, found))
    model.inputs += found
    for tensor in found:
        tensor.stored = None
    return originals


def _show_values(model: Structure, originals: Sequence[Tensor]) -> None:
    for original in reversed(originals):
        vars(model.inputs.pop()).update(vars(original), _wire=dict(original._wire))
