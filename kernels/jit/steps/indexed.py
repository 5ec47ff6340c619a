"""Gather, GatherNd, GatherD and ScatterNdUpdate."""

from __future__ import annotations

import math

from opulate.kernels.common.checks import integer
from opulate.kernels.common.views import broadcast_to, strided
from opulate.kernels.jit.binding import Binding, Phases, plain_step, reshaped
from opulate.kernels.jit.indexing import Axis, index_phases
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.steps.movement import require_same_bits, viewing_step
from opulate.kernels.operators.gather import GatherDParameter, GatherNdParameter, GatherParameter
from opulate.kernels.operators.scatter import ScatterIntoParameter
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.registry.encoding import EncodedSpec
from opulate.schema.dtypes import INT32, Array, Shape


def _require_indices(indices: TensorSpec) -> None:
    if indices.dtype != INT32 or not indices.size:
        raise Decline(f"its indices are {indices}")


@compiled(GatherParameter)
def prepare_gather(params: GatherParameter, site: Site) -> Step:
    x, indices, along = site.inputs
    require_same_bits(site, [x])
    if isinstance(x, EncodedSpec):
        raise Decline("its table stays narrow")
    axis = integer(along, "axis") % x.ndim
    if indices.value is not None and indices.size == 1 and indices.dtype.kind in "iu":
        index = indices.value.item()
        if -x.shape[axis] <= index < x.shape[axis]:
            return viewing_step(
                site, lambda x: [x[(*[slice(None)] * axis, index, *[None] * indices.ndim, ...)]]
            )
    _require_indices(indices)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])

    def phases(binding: Binding) -> Phases:
        table = binding.read(binding.inputs[0], reshaped((outer, x.shape[axis], inner)))
        picks = binding.read(binding.inputs[1], reshaped((indices.size,)))
        y = binding.write(binding.outputs[0], reshaped((outer, indices.size, inner)))
        axes = [Axis(picks, x.shape[axis], table.strides[1])]
        yield from index_phases(broadcast_to(table[:, :1], y.shape), y, axes)

    return plain_step([x, indices], phases)


@compiled(GatherDParameter)
def prepare_gather_d(params: GatherDParameter, site: Site) -> Step:
    x, along, indices = site.inputs
    require_same_bits(site, [x])
    _require_indices(indices)
    axis = integer(along, "axis") % x.ndim

    def phases(binding: Binding) -> Phases:
        (table, picks), y = binding.inputs, binding.outputs[0][..., None]
        strides = [0 if i == axis else stride for i, stride in enumerate(table.strides)]
        source, axes = (
            strided(table, y.shape, [*strides, 0]),
            [Axis(picks, x.shape[axis], table.strides[axis])],
        )
        yield from index_phases(source, y, axes)

    return plain_step([x, indices], phases)


def _addressed(binding: Binding, table: Array, runs: Array) -> tuple[Array, list[Axis]]:
    """`table` (indexed axes..., columns) laid beside `runs`, and the axes that input 1 indexes."""
    indices = binding.read(binding.inputs[1], reshaped((runs.shape[0], table.ndim - 1)))
    axes = [Axis(indices[:, i], table.shape[i], table.strides[i]) for i in range(table.ndim - 1)]
    return strided(table, runs.shape, (0, table.strides[-1])), axes


def _shapes(x: TensorSpec, indices: TensorSpec) -> tuple[Shape, Shape]:
    """The shapes of `x` as a table of runs, and of the runs that `indices` address."""
    _require_indices(indices)
    columns = math.prod(x.shape[indices.shape[-1] :])
    return (*x.shape[: indices.shape[-1]], columns), (math.prod(indices.shape[:-1]), columns)


@compiled(GatherNdParameter)
def prepare_gather_nd(params: GatherNdParameter, site: Site) -> Step:
    require_same_bits(site, site.inputs[:1])
    as_table, as_runs = map(reshaped, _shapes(*site.inputs))

    def phases(binding: Binding) -> Phases:
        y = binding.write(binding.outputs[0], as_runs)
        source, axes = _addressed(binding, binding.read(binding.inputs[0], as_table), y)
        yield from index_phases(source, y, axes)

    return plain_step(site.inputs, phases)


@compiled(ScatterIntoParameter)
def prepare_scatter(params: ScatterIntoParameter, site: Site) -> Step:
    x, indices, updates = site.inputs
    if params.op != "ScatterNdUpdate":
        raise Decline("it adds its updates")
    require_same_bits(site, [x, updates])
    if (indices.size == 0) is True and indices.shape[-1]:
        return viewing_step(site, lambda x: [x])
    shape, runs = _shapes(x, indices)

    def phases(binding: Binding) -> Phases:
        y = binding.write(binding.outputs[0], reshaped(shape))
        source = binding.read(binding.inputs[2], reshaped(runs))
        yield [copy_launch(binding.read(binding.inputs[0], reshaped(shape)), y)]
        yield from index_phases(source, *_addressed(binding, y, source), scatters=True)

    return plain_step(site.inputs, phases)
