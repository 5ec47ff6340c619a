"""Convolutions whose weights are computed, as in training, and so are laid out on every run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.views import is_open, workspace
from opulate.kernels.jit import gemm, stencil
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step, reshaped
from opulate.kernels.jit.fill import fill_border_launches
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.steps.filters import Filters, checked_border, from_corner
from opulate.kernels.jit.target import current_target
from opulate.kernels.jit.tiles import panel_vectors
from opulate.kernels.operators.conv import FilterParameter
from opulate.kernels.plan import Launch
from opulate.kernels.prepared.conv import Phase
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import FLOAT32, Array, Shape


def require_fixed_floats(*specs: TensorSpec) -> None:
    if any(spec.dtype != FLOAT32 or is_open(*spec.shape) for spec in specs):
        raise Decline("its operands are computed, and not all float32 of a known shape")


def computed_step(
    params: FilterParameter, site: Site, parts: Sequence[Phase], axes: Sequence[int]
) -> Step:
    """`axes` turn the weight, once split by group, to (group, height, width, depth, filters)."""
    (x, weight, *bias), group = site.inputs, params.group
    require_fixed_floats(*site.inputs, *site.outputs)
    border = checked_border(x, *(part.sliding for part in parts))
    require_addressable(weight.nbytes * gemm.padded_columns(1, FLOAT_PRODUCT))
    formula = Formula(site)
    total = formula.own + formula.real(bias[0], (bias[0].size,)) if bias else formula.own
    formula.define(formula.output, total.clip(*activation_bounds(params.activation_type)))

    def phases(binding: FormulaBinding) -> Phases:
        split = binding.read(binding.inputs[1], reshaped((group, -1, *weight.shape[1:])))
        laid_out = [
            _laid_out(split.transpose(axes)[:, part.taps[0], part.taps[1]]) for part in parts
        ]
        yield [copy for _, copies in laid_out for copy in copies]
        yield fill_border_launches(binding.inputs[0], border, 0)
        yield [
            launch(binding, part, filters)
            for part, (filters, _) in zip(parts, laid_out, strict=True)
        ]

    def launch(binding: FormulaBinding, part: Phase, filters: Filters) -> Launch:
        patches = part.sliding.patches(from_corner(binding.inputs[0], border, part.sliding))
        finish = binding.finish(lambda y: filters.arrange(y[:, part.place[0], part.place[1]]))
        return filters.launch(patches, *finish, binding.scratch_by_thread)

    return formula_step(with_readers(formula), [x, weight], phases, border=border)


def _laid_out(weight: Array) -> tuple[Filters, list[Launch]]:
    """Room for the weight in the form that its kernel reads, and the launches that put it there."""
    group, height, width, depth, count = weight.shape
    if group > 1 and depth == count == 1 and width <= stencil.WIDEST:
        lanes = current_target().lanes
        packed = workspace((-(-group // lanes), 1 + height * width, lanes), FLOAT32)
        taps = np.moveaxis(packed[:, 1:].reshape(packed.shape[0], height, width, lanes), 3, 1)
        whole, rest = divmod(group, lanes)
        channels = weight[..., 0, 0]
        pairs = [(channels[: group - rest].reshape(whole, lanes, height, width), taps[:whole])]
        pairs += [(channels[group - rest :], taps[-1, :rest])]
        return Filters(packed, group), [copy_launch(*pair) for pair in pairs if pair[0].size]
    right, copies = as_panels(weight, 1, partial(workspace, dtype=FLOAT32))
    return Filters(right, group), copies


def as_panels(
    matrices: Array, batch_axes: int, room: Callable[[Shape], Array]
) -> tuple[gemm.Right, list[Launch]]:
    """(batches..., depth..., columns) as a right operand in `room`, and the copies to it."""
    batches, (*depth, columns) = matrices.shape[:batch_axes], matrices.shape[batch_axes:]
    target = current_target()
    width = panel_vectors(columns, FLOAT_PRODUCT, target) * target.lanes
    (whole, rest), count = divmod(columns, width), -(-columns // width)
    panels = room((*batches, count, *depth, width))
    # What the padding holds does not matter: its columns are never stored.
    spread = np.moveaxis(panels, batch_axes, -2)
    split = matrices[..., : columns - rest].reshape(*matrices.shape[:-1], whole, width)
    pairs = [
        (split, spread[..., :whole, :]),
        (matrices[..., columns - rest :], spread[..., -1, :rest]),
    ]
    flat = panels.reshape(math.prod(batches), count, math.prod(depth), width)
    right = replace(
        gemm.in_place(flat[:, 0], columns, FLOAT_PRODUCT),
        panel_bytes=flat[0, 0].nbytes,
        initial=workspace((1, count * width), FLOAT32),
    )
    return right, [copy_launch(*pair) for pair in pairs if pair[0].size]
