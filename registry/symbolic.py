"""Shape rules applied to open extents and unknown ranks; and extents followed through values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from opulate.base.cases import explore, merged
from opulate.base.dims import Condition, Undecided, is_same, key_of, maximum, symbol
from opulate.base.errors import KernelError, OpulateError
from opulate.base.limits import current_limits
from opulate.registry.dispatch import evaluate, infer, inherited
from opulate.registry.parameter import OpParameter
from opulate.registry.register import SHAPE_RULES
from opulate.registry.site import Site
from opulate.registry.specs import TensorSpec, ValueNeeded
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import INT32, OBJECT, UNRANKED, Array

Outputs: TypeAlias = tuple[TensorSpec, ...]

_MOST_COMPARED = 1024
_ENOUGH_RANKS = 4
"""A rule that gives one rank of result for so many ranks of input does so for all."""


def has_own_rule(params: OpParameter) -> bool:
    """Whether the operator's shape rule is a built-in one."""
    rule = inherited(params, SHAPE_RULES.get)
    return rule is not None and rule.owner == BUILT_IN


def site_key(site: Site) -> Hashable:
    """All that a built-in shape rule can see of `site`. None if that cannot be compared."""
    if not has_own_rule(site.params) or any(spec.dtype == OBJECT for spec in site.inputs):
        return None
    labels = [(y.dtype, y.quant, y.format, y.shape) for y in site.outputs]
    key = site.op, site.params, site.is_quantized, *map(_spec_key, site.inputs), *labels
    try:
        hash(key)
    except (TypeError, Undecided):
        return None
    return key


def _spec_key(spec: TensorSpec) -> tuple[object, ...]:
    value: object = None
    if spec.is_constant:
        value = spec.value.tobytes() if spec.size <= _MOST_COMPARED else spec
    elements = None if spec.elements is None else key_of(spec.elements.flat)
    return key_of(spec.shape), spec.dtype, spec.quant, spec.format, value, elements


def infer_symbolically(site: Site) -> tuple[Outputs | None, list[Condition]]:
    """The outputs of `site` and the guards under which they hold, or None if no rule can tell.

    Raises the rule's error if the node fails at every size.
    """
    try:
        if any(spec.shape == UNRANKED for spec in site.inputs):
            return _at_every_rank(site), []
        return _at_every_size(site)
    except Undecided:
        return None, []
    except OpulateError:
        if has_own_rule(site.params):
            raise
        return None, []  # a plugin's rule may refuse whatever is no int


def _at_every_size(site: Site) -> tuple[Outputs, list[Condition]]:
    def run() -> Outputs:
        try:
            outputs = infer(site)
        except KernelError as error:  # the rule has done with an extent what only a number allows
            raise Undecided from error
        if outputs is None:
            raise Undecided
        return outputs

    cases, guards = explore(run)
    outputs = []
    for specs in zip(*(case.result for case in cases), strict=True):
        spec = _common(specs)
        if not is_same(spec.shape, UNRANKED):  # its extents may be of either sign, so far
            columns = zip(*(other.shape for other in specs), strict=True)
            spec = spec.with_shape([maximum(merged(cases, column), 0) for column in columns])
        outputs.append(spec)
    return tuple(outputs), guards


def _at_every_rank(site: Site) -> Outputs:
    """The types; and the shapes of an operator, such as a convolution, that decides their rank."""
    found: Outputs = ()
    fitting = 0
    for rank in range(current_limits().max_rank + 1):
        inputs = [
            spec.with_shape([symbol() for _ in range(rank)]) if spec.shape == UNRANKED else spec
            for spec in site.inputs
        ]
        with suppress(OpulateError):
            outputs, _ = _at_every_size(replace(site, inputs=tuple(inputs)))
            found = tuple(map(_covering, found or outputs, outputs))
            fitting += 1
        if fitting == _ENOUGH_RANKS or (found and all(spec.shape == UNRANKED for spec in found)):
            break
    if not found:
        raise Undecided  # several inputs may need different ranks
    return found


def _common(specs: Sequence[TensorSpec]) -> TensorSpec:
    """The first of `specs`, less its rank and value unless all share them."""
    first = specs[0]
    if any(spec.dtype != first.dtype for spec in specs):
        raise Undecided
    if any(is_same(spec.shape, UNRANKED) or spec.ndim != first.ndim for spec in specs):
        return first.with_value(None).with_shape(UNRANKED)
    return first if len(specs) == 1 else first.with_value(None)


def _covering(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    spec = _common([a, b])
    if spec.shape == UNRANKED:
        return spec
    pairs = zip(a.shape, b.shape, strict=True)
    return spec.with_shape([m if (m == n) is True else symbol() for m, n in pairs])


def with_elements(site: Site) -> Outputs:
    """The outputs of `site`, with their elements where those follow from extents that it reads."""
    has_extents = any(spec.elements is not None for spec in site.inputs)
    if not has_extents or not all(spec.is_short for spec in site.outputs):
        return site.outputs
    try:
        arrays = _moved(site) if site.params.only_moves else site.params.on_extents(site)
        return tuple(map(TensorSpec.holding, site.outputs, arrays)) if arrays else site.outputs
    except (Undecided, ValueNeeded, ArithmeticError):
        return site.outputs


def _moved(site: Site) -> list[Array]:
    """Let the kernel move the elements' positions, and look those up."""
    inputs, pool = list(site.inputs), list[Any]()
    data = site.params.data_inputs(len(inputs))
    for position, spec in enumerate(inputs):
        if position not in data:
            spec.require_value()
            continue
        elements = spec.require_elements()
        places = np.arange(len(pool), len(pool) + spec.size, dtype=INT32).reshape(spec.shape)
        inputs[position] = TensorSpec.of(places)
        pool += list(elements.flat)
    results = evaluate(replace(site, inputs=tuple(inputs)))
    assert isinstance(results, list)
    table = np.array(pool, OBJECT)
    return [table[np.ravel(places)].reshape(places.shape) for places in results]
