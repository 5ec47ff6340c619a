"""Which of a model's integers two runtimes must agree on exactly."""

from __future__ import annotations

from opulate.converter.passes.operands import reads_only_shapes
from opulate.graph import Model, Tensor
from opulate.graph.tensor import has_scale


def exact_tensors(model: Model) -> set[Tensor]:
    """The plain integers and booleans that no rounding reaches.

    The others are decided by computed real numbers, as an ArgMax of scores is, and so a few of
    their elements may flip. Whole numbers that only pass through floats are not rounded.
    """
    inputs = {x for graph in model.subgraphs for x in graph.inputs}

    def holds_fractions(x: Tensor) -> bool:
        if has_scale(x) or x.dtype.kind not in "fc":
            return has_scale(x)
        if x.is_constant and x.size == 1 and (value := x.data) is not None:
            return bool((value != value.round()).any())
        return x.is_constant or x in inputs

    rounded: set[Tensor] = set()
    for node in model.nodes:
        if reads_only_shapes(node):
            continue
        if not rounded.isdisjoint(node.inputs) or node.op == "DynamicQuant":
            rounded.update(node.outputs)
        elif any(map(holds_fractions, node.inputs)):
            rounded.update(y for y in node.outputs if not _is_plain_integer(y))
    if rounded and len(model.subgraphs) > 1:
        return set()  # a rounded value may choose a branch, or end a loop
    return set(filter(_is_plain_integer, model.tensors)) - rounded


def _is_plain_integer(x: Tensor) -> bool:
    return x.dtype.kind in "biu" and not has_scale(x)
