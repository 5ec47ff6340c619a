"""Transposes, slices, joins and the other operators that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opulate.kernels.common.checks import integers
from opulate.kernels.common.movement import shares_one_scale
from opulate.kernels.common.views import along, broadcast_to, pointer_to, select
from opulate.kernels.jit.binding import (
    Binding,
    FormulaBinding,
    Phases,
    finish_of,
    formula_step,
    plain_step,
    reshaped,
)
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.mapping import copy_launch, map_launch, merged_axes, shuffle_launch
from opulate.kernels.jit.provider import compiled
from opulate.kernels.operators import batch_space, depth_space, join, slicing, transpose
from opulate.kernels.operators.pad import PadParameter
from opulate.kernels.operators.reshape import ReshapingParameter
from opulate.kernels.plan import Launch
from opulate.registry import Decline, OpParameter, Site, Step, TensorSpec
from opulate.registry.dispatch import find_kernel
from opulate.schema.dtypes import Array

_MAX_TRACED_ELEMENTS = 1 << 22
_MAX_NUMPY_RANK = 64


def require_same_bits(site: Site, data: Sequence[TensorSpec]) -> None:
    """Decline unless the outputs have the bits of `data`."""
    dtypes = {spec.dtype for spec in (*data, *site.outputs)}
    if len(dtypes) > 1 or (site.is_quantized and not shares_one_scale(site)):
        raise Decline("it converts what it moves")
    if (dtype := dtypes.pop()).itemsize not in (1, 4):
        raise Decline(f"it moves {dtype}")


def require_known(operands: Sequence[TensorSpec]) -> None:
    if any(spec.value is None and spec.elements is None for spec in operands):
        raise Decline("where elements go is decided at run time")


def viewing_step(site: Site, views: Callable[[Array], Iterable[Array]]) -> Step:
    """A step whose outputs are copies of `views` of its first input."""
    require_same_bits(site, site.inputs[:1])
    return plain_step(
        site.inputs[:1],
        lambda binding: [list(map(copy_launch, views(binding.inputs[0]), binding.outputs))],
    )


@compiled(ReshapingParameter)
def prepare_reshape(params: ReshapingParameter, site: Site) -> Step:
    require_same_bits(site, site.inputs[:1])
    if len(site.outputs) > 1:
        raise Decline("it has a second output")

    def phases(binding: Binding) -> Phases:
        y = binding.outputs[0]
        yield [copy_launch(binding.read(binding.inputs[0], reshaped(y.shape)), y)]

    return replace(plain_step(site.inputs[:1], phases), only_reshapes=True)


@compiled(slicing.SlicingParameter)
def prepare_slice(params: slicing.SlicingParameter, site: Site) -> Step:
    x, *operands = site.inputs
    require_known([] if isinstance(params, slicing.CropParameter) else operands)
    index = params.index(x.shape, *operands)
    return viewing_step(site, lambda x: [select(x, index)])


@compiled(transpose.FormatTransposeParameter, transpose.TransposeParameter)
def prepare_transpose(params: Any, site: Site) -> Step:
    require_known(site.inputs[1:])
    axes, shape = params.axes(*site.inputs), site.inputs[0].shape
    moved = [axis for axis in axes if (shape[axis] == 1) is not True]
    step = viewing_step(site, lambda x: [x.transpose(axes)])
    return replace(step, only_reshapes=moved == sorted(moved))


@compiled(join.BroadcastToParameter)
def prepare_broadcast(params: join.BroadcastToParameter, site: Site) -> Step:
    step = viewing_step(site, lambda x: [broadcast_to(x, site.outputs[0].shape)])
    return replace(step, only_reshapes=(site.inputs[0].size == site.outputs[0].size) is True)


@compiled(join.SplitParameter, join.SplitWithOverlapParameter)
def prepare_split(params: join.SplitParameter | join.SplitWithOverlapParameter, site: Site) -> Step:
    x, *sizes = site.inputs
    require_known(sizes)
    if isinstance(params, join.SplitParameter):
        axis, spans = params.spans(x.shape, len(site.outputs), *sizes)
    else:
        axis, spans = params.spans(x.shape)
    return viewing_step(site, lambda x: [along(x, axis, a, b - a) for a, b in spans])


@compiled(join.UnstackParameter)
def prepare_unstack(params: join.UnstackParameter, site: Site) -> Step:
    places = range(len(site.outputs))
    return viewing_step(site, lambda x: [np.moveaxis(x, params.axis, 0)[i, ...] for i in places])


@compiled(join.TileParameter)
def prepare_tile(params: join.TileParameter, site: Site) -> Step:
    x, multiples = site.inputs
    require_same_bits(site, [x])
    require_known([multiples])
    shape, counts = params.layout(x.shape, integers(multiples, "multiples"))
    # Each axis becomes two: the repeats, and what is repeated.
    once, repeated = (
        tuple(itertools.chain(*zip(n, shape, strict=True))) for n in ([1] * len(shape), counts)
    )
    if len(repeated) > _MAX_NUMPY_RANK:
        raise Decline("it has very many axes")

    def phases(binding: Binding) -> Phases:
        source = broadcast_to(binding.read(binding.inputs[0], reshaped(once)), repeated)
        yield [copy_launch(source, binding.write(binding.outputs[0], reshaped(repeated)))]

    return plain_step([x], phases)


@compiled(
    batch_space.BatchToSpaceParameter,
    depth_space.DepthToSpaceParameter,
    depth_space.SpaceToDepthParameter,
)
def prepare_shuffle(params: OpParameter, site: Site) -> Step:
    """Follows the elements' numbers through the numpy kernel, and copies by that table."""
    x, kernel = site.inputs[0], find_kernel(params)
    require_same_bits(site, [x])
    require_known(site.inputs[1:])
    if site.is_open or not kernel:
        raise Decline("its table of elements depends on the sizes")
    if max(spec.size for spec in (x, *site.outputs)) > _MAX_TRACED_ELEMENTS:
        raise Decline("its table of elements would be very large")

    def phases(binding: Binding) -> Phases:
        source = binding.read(binding.inputs[0], reshaped((x.size,)))
        numbers = np.arange(x.size, dtype=np.int32).reshape(x.shape)
        origins = kernel.value.function(site, [numbers, *(s.value for s in site.inputs[1:])])
        target = binding.write(binding.outputs[0], reshaped((origins.size,)))
        yield [shuffle_launch(source, origins.ravel(), target)]

    return plain_step([x], phases)


@compiled(join.ConcatParameter, join.StackParameter)
def prepare_join(params: join.ConcatParameter | join.StackParameter, site: Site) -> Step:
    axis = params.axis % site.outputs[0].ndim
    is_stack = isinstance(params, join.StackParameter)
    if site.is_quantized and not is_stack and not shares_one_scale(site):
        return _rescaling_join(site, axis)
    require_same_bits(site, site.inputs)

    def phases(binding: Binding) -> Phases:
        new_axis = (*[slice(None)] * axis, None)
        parts = [x[new_axis] if is_stack else x for x in binding.inputs]
        starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        yield [
            copy_launch(part, along(binding.outputs[0], axis, start, part.shape[axis]))
            for part, start in zip(parts, starts, strict=False)
            if _may_hold_any(part) and not _is_in_place(part, start, binding.outputs[0])
        ]

    return plain_step(site.inputs, phases)


def _rescaling_join(site: Site, axis: int) -> Step:
    formulas = [Formula(site) for _ in site.inputs]
    for formula, x in zip(formulas, site.inputs, strict=True):
        formula.shape = x.shape
        formula.define(formula.output, formula.real(x))

    def phases(binding: FormulaBinding) -> Phases:
        launches, start = [], 0
        for formula in formulas:
            place = along(binding.outputs[0], axis, start, formula.shape[axis])
            start += formula.shape[axis]
            if _may_hold_any(place):
                place, *operands = merged_axes([place, *binding.operands[formula]])
                launches.append(map_launch(place.shape, *finish_of(formula, place, operands)))
        yield launches

    return replace(formula_step(formulas[-1], [], phases, after=formulas[:-1]), fused=())


@compiled(PadParameter)
def prepare_pad(params: PadParameter, site: Site) -> Step:
    x, paddings, *value = site.inputs
    require_same_bits(site, [x])
    require_known([paddings])
    if params.padding_mode != "CONSTANT":
        return prepare_shuffle(params, site)
    if any(spec.value is None for spec in value):
        raise Decline("its constant is computed")
    if value:
        constant = value[0].value.reshape(()).astype(x.dtype)
    elif x.quant:
        constant = x.quant.quantize(np.array(params.constant_value, np.float32), x.dtype)
    else:
        constant = np.array(params.constant_value, x.dtype)

    widths = params.widths(x, paddings)

    def launches(source: Array, target: Array) -> Iterator[Launch]:
        for axis, (before, after) in enumerate(widths):
            end = before + x.shape[axis]
            for edge in along(target, axis, 0, before), along(target, axis, end, after):
                if _may_hold_any(edge):
                    yield copy_launch(broadcast_to(constant, edge.shape), edge)
            target = along(target, axis, before, x.shape[axis])
        yield copy_launch(source, target)

    return plain_step([x], lambda binding: [list(launches(binding.inputs[0], binding.outputs[0]))])


def _is_in_place(part: Array, start: int, joined: Array) -> bool:
    """Whether `part` is state that the result only extends."""
    (own, _), (whole, _) = (pointer_to(x).resolved() for x in (part, joined))
    return own is whole and own.kind == "state" and (start == 0) is True


def _may_hold_any(array: Array) -> bool:
    """Copying nothing does no harm, so this needs no guard."""
    return (array.size == 0) is not True
