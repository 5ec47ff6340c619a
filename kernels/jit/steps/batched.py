"""Products of two computed operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opulate.base.dims import ceil_divide, is_same
from opulate.kernels.common.aligned import aligned_size
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.views import broadcast_to, is_open, laid_over
from opulate.kernels.jit import few_rows, gemm
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.target import current_target
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.transpose import TransposeParameter
from opulate.kernels.plan import Launch
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import FLOAT32, Array, Shape

_MANY_COLUMNS = 64


def turned(matrices: Array, is_turned: bool) -> Array:
    return matrices.swapaxes(-1, -2) if is_turned else matrices


def by_row(result: Array) -> Array:
    return result[..., None, :]


@dataclass(frozen=True)
class _Matrices:
    """A right operand, in terms of the tensor that it is made from."""

    source: TensorSpec
    is_turned: bool
    group: int = 1
    """How many successive matrices of the operand each of the source's stands for."""
    scale: float = 1
    sites: tuple[Site, ...] = ()
    """The sites that would make the operand of the source."""

    def before(self, site: Site) -> _Matrices | None:
        """The same from the input of `site`, if that only reshapes, repeats, turns or scales."""
        x, y = site.inputs[0], site.outputs[0]
        if x.is_constant or x.dtype != FLOAT32 or x.ndim < 2 or len(site.outputs) > 1:
            return None
        moved = replace(self, source=x, sites=(site, *self.sites))
        if isinstance(site.params, TransposeParameter) and site.inputs[1].is_constant:
            swaps = site.params.axes(*site.inputs) == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
            return replace(moved, is_turned=not self.is_turned) if swaps else None
        if not is_same(x.shape[-2:], y.shape[-2:]):
            return None
        if site.params.only_reshapes:
            return moved
        if site.op == "BroadcastTo" and (group := _repeats(x.shape[:-2], y.shape[:-2])):
            return replace(moved, group=self.group * group)
        if site.op == "MulFusion" and site.params.activation_type == "NO_ACTIVATION":
            factor = site.inputs[1]
            if factor.is_constant and factor.size == 1 and factor.dtype == FLOAT32:
                return replace(moved, scale=self.scale * factor.value.item())
        return None


def _repeats(batch: Shape, wanted: Shape) -> int | None:
    """How often each index of `batch` comes in a row in `wanted`, if only its last axes stretch."""
    batch = (*[1] * (len(wanted) - len(batch)), *batch)
    kept = next((n for n in range(len(wanted), -1, -1) if is_same(batch[:n], wanted[:n])), 0)
    stretches = is_same(batch[kept:], [1] * (len(wanted) - kept)) and not is_open(*wanted[kept:])
    return math.prod(wanted[kept:]) if stretches else None


def _seen_through(site: Site, batch: Shape) -> _Matrices | None:
    """The right operand of `site`. None if its matrices do not meet the left's in order."""
    group = _repeats(site.inputs[1].shape[:-2], batch)
    found, reader = _Matrices(site.inputs[1], site.params.transpose_b, group or 1), site
    while group and (writer := reader.sole_writer(found.source)):
        if not (earlier := found.before(writer)):
            break
        found, reader = earlier, writer
    return found if group else None


class BatchedProduct:
    """A MatMul whose right operand is packed in scratch, unless only a few rows meet it.

    Matrices of the left operand that meet the same right one, as grouped heads do, count as one.
    The product may stand for several `sites`, and then has `a` in place of its own left operand.
    """

    def __init__(self, site: Site, a: TensorSpec | None = None, sites: Sequence[Site] = ()) -> None:
        if type(site.params) is not MatMulParameter:
            raise Decline("it is no matrix product")
        self.params, (own, b, *bias) = site.params, site.inputs
        self.a, sites = a or own, sites or [site]
        if any(x.dtype != FLOAT32 or x.ndim < 2 or not x.size for x in (self.a, b)):
            raise Decline(f"it multiplies a computed {self.a} by {b}")
        formula = Formula(sites[-1])
        formula.sites, (*self._batch, rows, self.columns) = list(sites), formula.shape
        in_order = None if b in (own, *bias) else _seen_through(site, tuple(self._batch))
        self.b, self._is_spread = in_order or _Matrices(b, self.params.transpose_b), not in_order
        self.height = self.b.group * rows
        self.batches = math.prod(self._batch) // self.b.group

        total = formula.own if self.b.scale == 1 else formula.own * self.b.scale
        total = total + formula.real(bias[0], (bias[0].size,)) if bias else total
        formula.define(formula.output, total.clip(*activation_bounds(self.params.activation_type)))
        self.formula = with_readers(formula)

        depth, lanes = self.params.oriented(own.shape, b.shape)[1][-2], current_target().lanes
        length = self.b.source.shape[-1]
        is_short = not is_open(self.height, length) and self.height <= few_rows.MOST_ROWS
        self._streams = is_short and not length % lanes and not self.params.transpose_a
        width = gemm.panel_width(self.columns, FLOAT_PRODUCT)
        self._panels = *self.b.source.shape[:-2], ceil_divide(self.columns, width), depth, width
        self.scratch_bytes = 0 if self._streams else aligned_size(4 * math.prod(self._panels))
        require_addressable(self.scratch_bytes)

    def left(self, a: Array) -> Array:
        return self._for_each_batch(turned(a, self.params.transpose_a))

    def right(self, source: Array, scratch: Array) -> tuple[Array, list[Launch]]:
        """The operand, and the launches that put it there."""
        if self._streams:
            return self._for_each_batch(source) if self._is_spread else source, []
        panels, source = laid_over(scratch, self._panels, FLOAT32), turned(source, self.b.is_turned)
        copies = gemm.packing_launches(source, panels)
        return broadcast_to(
            panels, (*self._batch, *panels.shape[-3:])
        ) if self._is_spread else panels, copies

    def launch(
        self, a: Array, b: Array, finish: Finish, arguments: Arguments, most_rows: int = 0
    ) -> Launch:
        """`a` and `b` are as `left` and `right` give them."""
        if self._streams:
            operands = a, b, self.height, finish, arguments
            return few_rows.few_rows_launch(*operands, is_turned=self.b.is_turned)
        right = gemm.in_panels(b, self.columns)
        return gemm.gemm_launch(gemm.Left.of(a), right, finish, arguments, most_rows=most_rows)

    def _for_each_batch(self, matrices: Array) -> Array:
        return broadcast_to(matrices, (*self._batch, *matrices.shape[-2:]))


def batched_step(product: BatchedProduct) -> Step:
    """A transposed left operand, as of a weight's gradient, is copied if many panels read it."""
    is_fixed = not is_open(*product.a.shape, product.columns)
    packs_left = product.params.transpose_a and is_fixed and product.columns >= _MANY_COLUMNS
    scratch_bytes = product.scratch_bytes + (product.a.nbytes if packs_left else 0)
    require_addressable(scratch_bytes)

    def phases(binding: FormulaBinding) -> Phases:
        a, (right, copies) = binding.inputs[0], product.right(binding.inputs[1], binding.scratch)
        if packs_left:
            rows = laid_over(
                binding.scratch, a.swapaxes(-1, -2).shape, FLOAT32, product.scratch_bytes
            )
            copies.append(copy_launch(a.swapaxes(-1, -2), rows))
            a = rows.swapaxes(-1, -2)
        yield copies
        yield [product.launch(product.left(a), right, *binding.finish(by_row))]

    return formula_step(
        product.formula,
        [product.a, product.b.source],
        phases,
        absorbed=product.b.sites,
        scratch_bytes=scratch_bytes,
    )
