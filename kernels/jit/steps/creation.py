"""Fills and ranges. At fixed shapes those are mostly constants; at open ones they have to run."""

from __future__ import annotations

import numpy as np

from opulate.kernels.common.checks import integer
from opulate.kernels.common.views import broadcast_to, table
from opulate.kernels.jit.binding import Binding, Phases, plain_step
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.steps.movement import require_known, require_same_bits
from opulate.kernels.operators import creation
from opulate.registry import Decline, OpParameter, Site, Step, TensorSpec
from opulate.schema.dtypes import INT32, Array


@compiled(creation.FillParameter, creation.FillV2Parameter)
def prepare_fill(params: OpParameter, site: Site) -> Step:
    return _filling(site, site.inputs[isinstance(params, creation.FillV2Parameter)])


@compiled(creation.FilledLikeParameter)
def prepare_filled_like(params: creation.FilledLikeParameter, site: Site) -> Step:
    return _filling(site, TensorSpec.of(np.array(params.op == "OnesLike", site.outputs[0].dtype)))


@compiled(creation.ConstantOfShapeParameter)
def prepare_constant(params: creation.ConstantOfShapeParameter, site: Site) -> Step:
    return _filling(site, TensorSpec.of(creation.constant_of_shape(params, np.empty(0, INT32))))


def _filling(site: Site, value: TensorSpec) -> Step:
    if site.is_quantized:
        raise Decline("it is quantised")
    require_same_bits(site, [value])

    def phases(binding: Binding) -> Phases:
        (y,) = binding.outputs
        yield [copy_launch(broadcast_to(binding.inputs[0].reshape(()), y.shape), y)]

    return plain_step([value], phases)


@compiled(creation.RangeParameter)
def prepare_range(params: creation.RangeParameter, site: Site) -> Step:
    (y,) = site.outputs
    if len(site.inputs) != 3 or y.dtype != INT32:
        raise Decline("it does not count in int32 from its inputs")
    require_known(site.inputs)
    start, _, delta = (integer(spec, "a bound") for spec in site.inputs)

    def phases(binding: Binding) -> Phases:
        yield [
            copy_launch(table(y.shape, INT32, _counting, start, delta, y.size), binding.outputs[0])
        ]

    return plain_step([], phases)


def _counting(start: int, delta: int, count: int) -> Array:
    return np.arange(start, start + delta * count, delta).astype(INT32)
