"""`free_batch`: taking the old batch size out of a model's constants, when its inputs change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opulate.base.dims import Dim, Undecided, evaluate, is_same, symbol, symbols_in
from opulate.base.errors import InputError
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.graph.marks import has_folded_batch
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.registry import Site, TensorSpec
from opulate.schema.dtypes import INT32

_BATCH = "batch"
_END = 2**31 - 1


class _Findings(NamedTuple):
    fixed: list[Node]
    """The nodes that held the old batch."""
    mixing: Node | None
    """The first node that is not seen to keep samples apart."""
    has_batched_outputs: bool


def free_batch(model: Structure, batches: Mapping[Tensor, int]) -> None:
    """Rewrite the reshapes and slices that hold the old batch, which was axis 0 of these inputs.

    With another batch they would mix samples or drop them. If the model has any, or the converter
    has folded the batch in, every node must be seen to keep samples apart.
    """
    folded = [x for x in model.inputs if has_folded_batch(x)]
    is_folded, advice = any(x in batches for x in folded), "convert the source with an open batch"
    olds = set(batches.values())
    if is_folded and (len(olds) > 1 or len({x.shape[0] for x in folded}) > 1):
        listed = ", ".join(repr(x.name) for x in folded)
        raise InputError(f"the inputs {listed} must keep one batch size; or {advice}")
    if len(olds) != 1:
        return
    (old,) = olds
    fixed, mixing, has_batched_outputs = _free(model, list(batches), old)
    if (fixed and mixing) or (is_folded and (mixing or not has_batched_outputs)):
        harm = f"{mixing} may mix the samples" if mixing else "an output would stay as it is"
        culprit = fixed[0] if fixed else "the model"
        raise InputError(
            f"{culprit} is written for a batch of {old}, and with another one "
            f"{harm}; run them one at a time, or {advice}"
        )


def only_counts_samples(model: Structure, inputs: Sequence[Tensor], old: int) -> bool:
    """Whether `model` treats each index of axis 0 of `inputs` alike, however many there are."""
    twin = model.copy()
    findings = _free(twin, [twin.inputs[model.inputs.index(x)] for x in inputs], old)
    # A slice that ends at the old batch may be meant to, as in x[:1].
    return not findings.mixing and all(node.op == "Reshape" for node in findings.fixed)


def _free(model: Structure, inputs: Sequence[Tensor], old: int) -> _Findings:
    inference, batch = Inference(Constants(model.version, decodes_weights=False)), symbol(_BATCH)
    for position, tensor in enumerate(model.inputs):
        inference.add_input(tensor, f"input_{position}")
        if tensor in inputs:
            spec = inference.specs[tensor]
            inference.specs[tensor] = spec.with_shape((batch, *spec.shape[1:]))
    fixed, mixing = [], None
    for node in model.subgraphs[0].nodes:
        inference.visit(node)
        specs = [inference.spec(tensor) for tensor in node.inputs]
        if not any(_has_batch(spec.shape) or _counts_batch(spec) for spec in specs):
            continue
        site = inference.sites.get(node)
        if site and _holds_batch(node, site, old):
            fixed.append(node)
            if freed := _freed(node, site, old):
                at, operand = freed
                constant = Tensor.constant(np.array(operand, INT32), node.inputs[at].name)
                node.inputs = [*node.inputs[:at], constant, *node.inputs[at + 1 :]]
                inference.visit(node)
                site = inference.sites.get(node)
        if not (site and _keeps_samples_apart(site, batch)):
            mixing = mixing or node
    outputs = map(inference.spec, model.outputs)
    return _Findings(fixed, mixing, all(_leads_with_batch(spec, batch) for spec in outputs))


def _counts_batch(spec: TensorSpec) -> bool:
    return spec.elements is not None and _has_batch(list(spec.elements.flat))


def _has_batch(shape: Sequence[int]) -> bool:
    return any(_BATCH in symbols_in(extent) for extent in shape)


def _leads_with_batch(spec: TensorSpec, batch: int) -> bool:
    """Whether each sample has a stretch of axis 0 to itself."""
    if not _has_batch(spec.shape[:1]) or _has_batch(spec.shape[1:]):
        return False
    return not _has_batch([spec.shape[0] // batch])


def _keeps_samples_apart(site: Site, batch: int) -> bool:
    if not any(_has_batch(spec.shape) for spec in site.outputs):
        return all(spec.elements is not None or spec.value is not None for spec in site.outputs)
    data = [spec for spec in (*site.inputs, *site.outputs) if _has_batch(spec.shape)]
    if not all(_leads_with_batch(spec, batch) for spec in data):
        return False
    if any(_counts_batch(site.inputs[at]) for at in site.params.data_inputs(len(site.inputs))):
        return False
    if site.params.only_reshapes or site.op in ("BroadcastTo", "Fill"):
        return True  # however the new shape is found
    # What does not depend on the batch is the same for every sample, as a constant is.
    inputs = [s if s in data or s.value is not None else s.with_value(()) for s in site.inputs]
    try:
        return bool(site.params.keeps_samples_apart(replace(site, inputs=tuple(inputs))))
    except (Undecided, AttributeError):
        return False


def _rows(site: Site, old: int) -> int | None:
    """The extent of axis 0 of the node's data at the old batch, if it depends on nothing else."""
    extents = site.inputs[0].shape[:1]
    is_plain = extents and set(symbols_in(extents[0])) == {_BATCH}
    return evaluate(extents[0], {_BATCH: old}) if is_plain else None


def _holds_batch(node: Node, site: Site, old: int) -> bool:
    if not site.outputs or not _has_batch(site.inputs[0].shape):
        return False
    (x, *operands), y = site.inputs, site.outputs[0]
    if any(operand.value is None for operand in operands) or _has_batch(y.shape[:1]):
        return node.op == "StridedSlice" and _ends_at_batch(site, old)
    rows = _rows(site, old)
    if node.op == "Reshape" and y.shape and not isinstance(y.shape[0], Dim):
        if rows is None:  # the batch is an inner axis, as in a recurrent layer
            return (
                old == 1
                and 1 in operands[0].value
                and not any(is_same([m], [n]) for m in x.shape for n in y.shape if _has_batch([m]))
            )
        return old == 1 or y.shape[0] == rows
    return node.op == "SliceFusion" and rows is not None and is_same(y.shape[:1], [rows])


def _ends_at_batch(site: Site, old: int) -> bool:
    """Whether a StridedSlice takes axis 0 from 0 up to just what it held."""
    rows, y = _rows(site, old), site.outputs[0]
    is_plain = y.ndim == site.inputs[0].ndim and all(s.value is not None for s in site.inputs[1:])
    if rows is None or not is_plain or set(symbols_in(y.shape[0])) != {_BATCH}:
        return False
    return [evaluate(y.shape[0], {_BATCH: n}) for n in (old, old + 1)] == [rows, rows]


def _freed(node: Node, site: Site, old: int) -> tuple[int, list[int]] | None:
    """The position of the operand that holds the batch, and values for it that suit any batch."""
    x, y = site.inputs[0], site.outputs[0]
    if (rows := _rows(site, old)) is None:
        return None
    if node.op != "Reshape":
        bounds = site.inputs[2].value.ravel().tolist()
        listed = site.inputs[3].value.ravel() if len(site.inputs) == 5 else None
        axes = getattr(site.params, "axes", ()) if listed is None else listed
        axes = [axis % x.ndim for axis in axes] or [0]
        if 0 not in axes:
            return None
        bounds[axes.index(0)] = -1 if node.op == "SliceFusion" else _END
        return 2, np.clip(bounds, -_END, _END).tolist()
    target = site.inputs[1].value.ravel().tolist()
    if y.shape[0] == rows:
        return 1, [0, *target[1:]]
    if -1 in target:
        free = y.shape[target.index(-1)]
        if set(symbols_in(free)) != {_BATCH}:
            return None
        target[target.index(-1)] = evaluate(free, {_BATCH: old})
    return 1, [-1, *target[1:]]
