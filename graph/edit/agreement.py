"""Holding a plugin's lowering to the plugin's kernel, before it is written in a file."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from opulate.base.dims import Dim
from opulate.base.errors import OpulateError, PluginError
from opulate.graph.infer.constants import Constants, constant_output, evaluated
from opulate.graph.infer.inference import Inference
from opulate.graph.node import Node
from opulate.graph.tensor import Tensor, has_scale
from opulate.registry import PluginWarning, TensorSpec
from opulate.registry.dispatch import Evaluator, find_kernel, inherited
from opulate.registry.register import SHAPE_RULES
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import Array, Shape

_OPEN_EXTENTS = (3, 1), (8, 0), (32, 0), (256, 0), (1, 0)
"""The first number and the step of each series to try, until the kernel has accepted two."""
_MOST_OPEN_ELEMENTS = 1 << 20
_RANGES = (-8, 8), (-1, 1), (0, 1)
_TOLERANCE = 1e-3
_SHARE_ON_A_THRESHOLD = 1e-3
"""Rounding may take this share of the elements across a step, such as one of `floor`."""


def require_agreement(
    node: Node, nodes: Sequence[Node], results: Sequence[Tensor], inference: Inference
) -> None:
    """Raise unless `nodes` give in `results` what the kernel of `node` gives, on random inputs."""
    kernel, params = find_kernel(node.params), node.params
    if kernel is None or kernel.is_implied or kernel.owner == BUILT_IN:
        return
    if not (params.is_foldable or params.variable_inputs):
        return  # no two runs need agree
    known = {tensor: inference.specs[tensor] for tensor in node.inputs if not tensor.is_constant}
    constants, random, accepted = (
        Constants(inference.constants.version),
        np.random.default_rng(0),
        0,
    )
    for shapes in _shapes_to_try(list(known.values())):
        trials = []
        for low, high in _RANGES:
            values = (
                _sample(s, shape, low, high, random)
                for s, shape in zip(known.values(), shapes, strict=True)
            )
            trial = Inference(constants, dict(zip(known, values, strict=True)))
            with suppress(OpulateError), np.errstate(all="ignore"):  # not inputs that it takes
                trials.append((_by_kernel(node, trial), _by_nodes(nodes, results, trial)))
        for position, output in enumerate(node.outputs if trials else ()):
            pairs = [(wanted[position], found[position]) for wanted, found in trials]
            if fault := _difference(pairs, has_scale(output)):
                raise PluginError(
                    f"the lowering disagrees with the kernel from plugin {kernel.owner!r}: on "
                    f"random inputs, output {position} {fault}; mend one of the two",
                    at=node,
                )
        accepted += bool(trials)
        if accepted == 2:
            break
    if not accepted:
        message = (
            f"{node}: its lowering is not compared with its kernel, which refuses random inputs"
        )
        warnings.warn(message, PluginWarning, stacklevel=2)


def _shapes_to_try(specs: Sequence[TensorSpec]) -> Iterator[list[Shape]]:
    extents = dict.fromkeys(n.terms for spec in specs for n in spec.shape if isinstance(n, Dim))
    for first, step in _OPEN_EXTENTS if extents else _OPEN_EXTENTS[:1]:
        numbers = dict(zip(extents, itertools.count(first, step), strict=False))
        if math.prod(numbers.values()) <= _MOST_OPEN_ELEMENTS:
            yield [
                tuple(numbers[n.terms] if isinstance(n, Dim) else n for n in spec.shape)
                for spec in specs
            ]


def _sample(
    spec: TensorSpec, shape: Shape, low: int, high: int, random: np.random.Generator
) -> TensorSpec:
    if spec.value is not None:
        return spec
    values: Array = random.uniform(low, high, shape)
    if spec.quant:
        values = spec.quant.quantize(values.astype(np.float32), spec.dtype)
    elif spec.dtype.kind in "bu":
        values = values > (low + high) / 2 if spec.dtype.kind == "b" else abs(values).round()
    elif spec.dtype.kind == "i":
        values = values.round()
    return TensorSpec(shape, spec.dtype, np.asarray(values, spec.dtype), spec.quant, spec.format)


def _by_kernel(node: Node, inference: Inference) -> list[Array]:
    site, rule = inference.site(node), inherited(node.params, SHAPE_RULES.get)
    evaluator = Evaluator(site)
    evaluator.has_rule = rule is not None and not rule.is_implied  # that would be the lowering's
    results = evaluator([spec.value for spec in site.inputs])
    assert isinstance(results, list)
    return results


def _by_nodes(
    nodes: Sequence[Node], results: Sequence[Tensor], inference: Inference
) -> list[Array]:
    for node in nodes:
        inference.specs.update(
            zip(node.outputs, evaluated(inference.site(node)) or (), strict=False)
        )
    return [(inference.specs.get(y) or constant_output(y)).value for y in results]


def _difference(pairs: Sequence[tuple[Array, Array]], is_quantized: bool) -> str | None:
    """Each pair has one output for the same shapes, from the kernel and from the lowering."""
    earlier = np.zeros(0, np.intp)
    for wanted, found in pairs:
        if (wanted.shape, wanted.dtype.kind) != (found.shape, found.dtype.kind):
            return f"is {TensorSpec.of(found)}, not {TensorSpec.of(wanted)}"
        is_defined, is_float = np.isfinite(wanted), wanted.dtype.kind in "fc"
        typical = np.abs(wanted[is_defined]).mean() if is_float and is_defined.any() else 0
        slack = _TOLERANCE * typical if is_float else is_quantized
        is_close = np.isclose(found, wanted, _TOLERANCE * is_float, slack)
        wrong = np.flatnonzero(is_defined & ~is_close)
        if wrong.size > _SHARE_ON_A_THRESHOLD * wanted.size or np.isin(wrong, earlier).any():
            return (
                f"has {found.flat[wrong[0]]:.6g} where the kernel gives {wanted.flat[wrong[0]]:.6g}"
            )
        earlier = wrong
    return None
