"""Variables: the stored tensors that a training graph writes to, which are no constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from opulate.base.errors import OpulateError, UnsupportedError
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.graph.validate import require_known_fields
from opulate.registry import OpParameter

F = TypeVar("F", bound=Callable[..., Structure])


def writers(model: Structure) -> list[Node]:
    """The optimisers and assignments. Only a training graph has any."""
    return [node for node in model.nodes if node.params.variable_inputs]


def has_training_mode(node: Node) -> bool:
    return type(node.params).in_training is not OpParameter.in_training


def variables(model: Structure) -> list[Tensor]:
    """What the writers write, and the statistics of the layers whose weights they train."""
    found = [x for node in writers(model) for x in _inputs(node, node.params.variable_inputs)]
    trained = set(found)
    for node in model.nodes if trained else ():
        if not trained.isdisjoint(node.inputs):
            found += _inputs(node, node.params.running_inputs)
    return [tensor for tensor in dict.fromkeys(found) if tensor.is_constant]


def _inputs(node: Node, positions: Sequence[int]) -> list[Tensor]:
    """The inputs at `positions`, as far as they exist: a faulty node may have too few."""
    return [x for at, x in enumerate(node.inputs) if at in positions]


def bound_to_training(nodes: Sequence[Node]) -> set[Node]:
    """The nodes of a training graph whose results depend on when, or in which mode, they run."""
    writing = [node for node in nodes if node.params.variable_inputs]
    if not writing:
        return set()
    changing = {x for node in writing for x in _inputs(node, node.params.variable_inputs)}
    changing.update(*(node.outputs for node in writing))
    return {n for n in nodes if has_training_mode(n) or not changing.isdisjoint(n.inputs)}


def refuse_training(
    model: Structure, what: str, error: type[OpulateError] = UnsupportedError
) -> None:
    if nodes := writers(model):
        raise error(
            f"it writes to a variable, so this is a training graph, which {what}; "
            "use `opulate.Trainer` or `opulate train`, which also give its inference model",
            at=nodes[0],
        )


def sparing_variables(rewrite: F) -> F:
    """Show `rewrite` the variables as inputs, so that it cannot fold, merge or quantise them.

    A model with unknown fields is refused, since a rewrite computes with its nodes and weights.
    """

    @wraps(rewrite)
    def spared(model: Structure, *args: Any, **kwargs: Any) -> Structure:
        if isinstance(model, Structure):
            require_known_fields(model)
        if not isinstance(model, Structure) or not (originals := variables(model)):
            return rewrite(model, *args, **kwargs)
        model = model.copy()
        model.inputs += variables(model)
        for tensor in model.inputs[-len(originals) :]:
            tensor.stored = None
        result = rewrite(model, *args, **kwargs)
        for original in reversed(originals):
            vars(result.inputs.pop()).update(vars(original), _wire=dict(original._wire))
        return result

    return cast(F, spared)
