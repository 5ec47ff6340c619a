"""Which constants of an inference model are weights, and the variables that take their place."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from fnmatch import fnmatchcase

import numpy as np

from opulate.converter.gradients import depending_on
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.graph.marks import folded_factor, is_formula
from opulate.graph.names import look_up
from opulate.schema.dtypes import FLOAT32, Array

_WITH_WEIGHTS = (
    *("Conv2DFusion", "Conv2dTransposeFusion", "MatMulFusion", "FullConnection"),
    *("LayerNormFusion", "InstanceNorm", "ScaleFusion", "PReLUFusion", "BiasAdd", "Gather"),
)
_ARITHMETIC = ("AddFusion", "SubFusion", "MulFusion", "DivFusion", "Maximum", "Minimum")


def _weight_positions(node: Node, embeddings: Container[Tensor]) -> list[int]:
    """A constant of other arithmetic is a weight if it has a value for each channel.

    So is one that is added to embeddings: it was itself looked up, at fixed positions.
    """
    floats = [
        (at, x)
        for at, x in enumerate(node.inputs)
        if x.is_constant and (x.dtype.kind == "f" or x.quant) and not is_formula(x)
    ]
    if node.op == "AddFusion" and node.outputs[0] in embeddings:
        return [at for at, x in floats if x.size > 1 and np.isfinite(np.asarray(x.data)).all()]
    if node.op in ("AddFusion", "MulFusion"):
        return [at for at, x in floats if x.size > 1 and (x.size,) == x.shape[-1:]]
    return [at for at, _ in floats if node.op in _WITH_WEIGHTS or node.primitive.is_custom]


def _embeddings(model: Model) -> set[Tensor]:
    """The rows that are looked up in a table, and their sums with anything else."""
    found = set[Tensor]()
    for node in model.nodes:
        is_sum = node.op == "AddFusion" and not found.isdisjoint(node.inputs)
        if is_sum or (
            node.op == "Gather" and node.inputs[0].is_constant and node.inputs[0].ndim == 2
        ):
            found.update(node.outputs)
    return found


def _on_scores(model: Model) -> set[Node]:
    """The arithmetic between attention's product and its softmax, whose constants are masks."""
    makers, found = {y: node for node in model.nodes for y in node.outputs}, set[Node]()
    for softmax in (node for node in model.nodes if node.op == "Softmax"):
        between, has_product = [softmax], False
        for node in between:
            for maker in filter(None, map(makers.get, node.inputs)):
                has_weight = any(x.is_constant for x in maker.inputs[:2])
                has_product |= maker.op == "MatMulFusion" and not has_weight
                between += [maker] if maker.op in _ARITHMETIC and maker not in between else []
        found.update(between if has_product else ())
    return found


def _without_preprocessing(model: Model, layers: dict[Node, list[int]]) -> dict[Node, list[int]]:
    """Arithmetic ahead of every layer normalises the input, by statistics that are not learned."""
    weights = [
        node.inputs[at] for node in layers if node.op not in _ARITHMETIC for at in layers[node]
    ]
    later = depending_on(weights, model.nodes)
    return {node: at for node, at in layers.items() if not weights or node.outputs[0] in later}


def as_variables(model: Model, patterns: Sequence[str] | None) -> dict[Tensor, Array]:
    """Put tensors without data in the trained weights' places, so that nothing folds them."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    embeddings, masks = _embeddings(model), _on_scores(model)
    places_of = {n: _weight_positions(n, embeddings) for n in model.nodes if n not in masks}
    layers = {node: places for node, places in places_of.items() if places}
    chosen = _without_preprocessing(model, layers) if patterns is None else {}
    for pattern in patterns or ():
        names = {
            node: [node.name, *(node.inputs[at].name for at in layers[node])] for node in layers
        }
        found = [n for n in layers if pattern in (n.name, re.split("[/#]", n.name)[0])]
        found = found or [n for n in layers if any(fnmatchcase(name, pattern) for name in names[n])]
        if not found:
            look_up(pattern, {node.name: node for node in layers}, "node with stored weights")
        chosen |= {node: layers[node] for node in found}
    values = {
        x: model.real_values(x)
        for node, places in chosen.items()
        for x in (node.inputs[at] for at in places)
    }
    twins: dict[object, Tensor] = {}
    stored, factors = {}, Emitter()
    for node, places in chosen.items():
        for at, x in ((at, node.inputs[at]) for at in places):
            # The converter merges equal vectors, such as biases of zero. Only matrices are tied.
            key = x if sum(extent > 1 for extent in x.shape) > 1 else (node, at)
            if key not in twins:
                # Without its factor, the weight takes the steps that it would take in its source.
                variable, factor = (
                    Tensor(x.name, x.shape, FLOAT32, format=x.format),
                    folded_factor(x),
                )
                stored[variable] = (values[x] / factor).astype(FLOAT32, copy=False)
                factors.input(variable)
                factors.label = f"{node.name}/factor"
                twins[key] = variable if factor == 1 else factors.add("MulFusion", variable, factor)
            node.inputs[at] = twins[key]
        node.quant_type = "QUANT_NONE" if node.quant_type == "QUANT_WEIGHT" else node.quant_type
    model.subgraphs[0].nodes[:0] = factors.steps
    return stored
