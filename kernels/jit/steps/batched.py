"""Products of two computed operands, and the two of them around a softmax that make attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

from opulate.base.dims import is_same
from opulate.kernels.common.aligned import aligned_size
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.views import along, broadcast_to, is_open, laid_over
from opulate.kernels.jit import gemm
from opulate.kernels.jit.binding import FormulaBinding, Phases, formula_step
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.mapping import copy_launch
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.rowwise import along_lanes, row_launch
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.softmax import SoftmaxParameter
from opulate.kernels.plan import Chain, Launch
from opulate.kernels.windows.window import Window
from opulate.registry import Decline, Site, Step
from opulate.schema.dtypes import FLOAT32, Array

_SCORE_BYTES = 1 << 17
"""The room for the scores that are worked on at once. Their softmax takes as much again."""
_MAX_SLICES = 512


def turned(matrices: Array, is_turned: bool) -> Array:
    return matrices.swapaxes(-1, -2) if is_turned else matrices


def by_row(result: Array) -> Array:
    return result[..., None, :]


class _Product:
    """A MatMul whose right operand is read where it is, or from a padded copy in scratch."""

    def __init__(self, site: Site) -> None:
        if type(site.params) is not MatMulParameter:
            raise Decline("it is no matrix product")
        self.params, (self.a, self.b, *bias) = site.params, site.inputs
        if any(x.dtype != FLOAT32 or x.ndim < 2 or not x.size for x in (self.a, self.b)):
            raise Decline(f"it multiplies a computed {self.a} by {self.b}")
        formula = Formula(site)
        total = formula.own + formula.real(bias[0], (bias[0].size,)) if bias else formula.own
        formula.define(formula.output, total.clip(*activation_bounds(self.params.activation_type)))
        self.formula = with_readers(formula)
        *batch, depth, self.columns = self.params.oriented(self.a.shape, self.b.shape)[1]
        self.padded = *batch, depth, gemm.padded_columns(self.columns, FLOAT_PRODUCT)
        needs_copy = self.params.transpose_b or not is_same(self.padded[-1:], [self.columns])
        self.scratch_bytes = aligned_size(4 * math.prod(self.padded)) * needs_copy
        require_addressable(self.scratch_bytes)

    def left(self, a: Array) -> Array:
        return self._for_each_batch(turned(a, self.params.transpose_a))

    def right(self, b: Array, scratch: Array) -> tuple[Array, list[Launch]]:
        """The operand, and the launches that put it there."""
        if not self.scratch_bytes:
            return self._for_each_batch(b), []
        # What the padding holds does not matter: its columns are never stored.
        padded = laid_over(scratch, self.padded, FLOAT32)
        copy = copy_launch(
            turned(b, self.params.transpose_b), along(padded, padded.ndim - 1, 0, self.columns)
        )
        return self._for_each_batch(padded), [copy]

    def operands(self, left: Array, right: Array) -> tuple[gemm.Left, gemm.Right]:
        return gemm.Left.of(left), gemm.in_place(right, self.columns, FLOAT_PRODUCT)

    def _for_each_batch(self, matrices: Array) -> Array:
        return broadcast_to(matrices, (*self.formula.shape[:-2], *matrices.shape[-2:]))


def batched_step(site: Site) -> Step:
    product = _Product(site)
    with suppress(Decline):
        return _Attention(product).step()

    def phases(binding: FormulaBinding) -> Phases:
        right, copies = product.right(binding.inputs[1], binding.scratch)
        yield copies
        operands = product.operands(product.left(binding.inputs[0]), right)
        yield [gemm.gemm_launch(*operands, *binding.finish(by_row))]

    reads = [product.a, product.b]
    return formula_step(product.formula, reads, phases, scratch_bytes=product.scratch_bytes)


class _Attention:
    """softmax(Q K) V, for a few rows of one head at a time, so that the scores stay in cache."""

    def __init__(self, scores: _Product) -> None:
        softmax, shape = scores.formula.sole_reader(), scores.formula.shape
        if is_open(*shape, *scores.padded):
            raise Decline("its slices are not known")
        if not softmax or type(softmax.params) is not SoftmaxParameter:
            raise Decline("no softmax follows")
        if softmax.params.along % len(shape) != len(shape) - 1 or softmax.is_quantized:
            raise Decline("the softmax is not along the rows")
        shares = Formula(softmax)
        shares.define(shares.output, shares.own)
        self.scores, self.shares = scores, with_readers(shares)
        if not (reader := self.shares.sole_reader()):
            raise Decline("the shares are needed whole")
        self.mix = _Product(reader)
        if (
            reader.is_open
            or self.mix.params.transpose_a
            or self.mix.formula.shape[:-1] != shape[:-1]
        ):
            raise Decline("the second product does not keep the rows")
        self.threads, rows = softmax.context.threads, max(1, _SCORE_BYTES // (4 * shape[-1]))
        self.slices = Window.over(shape[:-1], [*[1] * (len(shape) - 2), rows])
        if (
            not self.threads <= self.slices.count <= _MAX_SLICES
            or 4 * math.prod(shape) < _SCORE_BYTES
        ):
            raise Decline("there are too few or too many slices")
        self.slice_bytes = aligned_size(4 * min(rows, shape[-2]) * shape[-1])

    def step(self) -> Step:
        operand_bytes = self.scores.scratch_bytes + self.mix.scratch_bytes
        return formula_step(
            self.mix.formula,
            [self.scores.a, self.scores.b, self.mix.b],
            self._phases,
            after=[self.scores.formula, self.shares],
            scratch_bytes=operand_bytes + self.threads * 2 * self.slice_bytes,
        )

    def _phases(self, binding: FormulaBinding) -> Phases:
        for_keys, for_values = binding.scratch, binding.scratch[self.scores.scratch_bytes :]
        for_slices = for_values[self.mix.scratch_bytes :]
        queries = self.scores.left(binding.inputs[0])
        keys, key_copies = self.scores.right(binding.inputs[1], for_keys)
        values, value_copies = self.mix.right(binding.inputs[2], for_values)
        yield key_copies + value_copies

        def launches(indices: list[tuple[slice, ...]], scratch: Array) -> Iterator[Launch]:
            for index in indices:
                rows, head, result = queries[index], index[:-1], binding.outputs[0][index]
                shape = *rows.shape[:-1], self.scores.columns
                scores, shares = (laid_over(half, shape, FLOAT32) for half in scratch)
                finish = binding.finish_part(self.scores.formula, index, scores, by_row)
                yield gemm.gemm_launch(*self.scores.operands(rows, keys[head]), *finish)
                finish = binding.finish_part(self.shares, index, shares, _as_lines)
                yield row_launch("softmax", scores[..., None], *finish, 1.0)
                finish = binding.finish_part(self.mix.formula, index, result, by_row)
                yield gemm.gemm_launch(*self.mix.operands(shares, values[head]), *finish)

        indices = list(self.slices.tiles())
        parts = Window.over([len(indices)]).split(0, self.threads)
        scratches = for_slices.reshape(self.threads, 2, -1)
        yield [
            Chain(launches(indices[p.index[0]], s)) for p, s in zip(parts, scratches, strict=True)
        ]


def _as_lines(result: Array) -> Array:
    return along_lanes(result[..., None])
