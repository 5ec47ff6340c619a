"""Matrix products, with a constant right operand or a computed one."""

from __future__ import annotations

import math

import numpy as np

from opulate.kernels.fused import activation_bounds
from opulate.kernels.jit import gemm
from opulate.kernels.jit.binding import Arrange, FormulaBinding, Phases, formula_step, reshaped
from opulate.kernels.jit.formula import Formula
from opulate.kernels.jit.lowering import with_readers
from opulate.kernels.jit.mapping import copy_task
from opulate.kernels.jit.products import FLOAT_PRODUCT
from opulate.kernels.jit.provider import compiled, require_addressable
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.matmul import FullConnectionParameter, MatMulParameter
from opulate.registry import Decline, Site, Step
from opulate.schema.dtypes import FLOAT32, Array


@compiled(FullConnectionParameter)
def prepare_full_connection(params: FullConnectionParameter, site: Site) -> Step:
    return _dense_step(params, site, reshaped((-1, site.inputs[1].shape[1])), lambda w: w)


@compiled(MatMulParameter)
def prepare_matmul(params: MatMulParameter, site: Site) -> Step:
    a, b, *bias = site.inputs
    if min(a.ndim, b.ndim) < 2:
        raise Decline("an operand is a vector")
    is_one_matrix = b.value is not None and math.prod(b.shape[:-2]) == 1
    if not is_one_matrix or a.value is not None or any(spec.value is None for spec in bias):
        return _batched_step(params, site)
    return _dense_step(
        params,
        site,
        lambda x: _turned(x, params.transpose_a),
        lambda w: _turned(w.reshape(b.shape[-2:]), not params.transpose_b),
    )


def _turned(matrices: Array, is_turned: bool) -> Array:
    return matrices.swapaxes(-1, -2) if is_turned else matrices


def _by_row(result: Array) -> Array:
    return result[..., None, :]


def _dense_step(
    params: MatMulParameter | FullConnectionParameter, site: Site, rows: Arrange, filters: Arrange
) -> Step:
    """`rows` views x as (rows..., depth), and `filters` the weight as (columns, depth)."""
    node = Weighted(site, params.activation_type, filters)

    def pack() -> gemm.Right:
        weights = node.filters()
        initial = node.initial(weights, node.product.left_offset)
        return gemm.pack(weights.T[None], initial[None], node.product)

    right = node.packed("dense", pack)

    def phases(binding: FormulaBinding) -> Phases:
        x = binding.read(binding.inputs[0], rows)
        if node.product.is_integer and x.strides[-1] != 1:
            x = binding.contiguous(x)  # integers are gathered a vector at a time
        left = gemm.Left.of(x)
        yield [gemm.gemm_task(left, right, *binding.finish(_by_row), binding.scratch_by_thread)]

    depth = site.inputs[1].size // right.columns
    scratch = gemm.scratch_bytes(depth, node.product, site.plan.threads)
    return formula_step(node.formula(), [node.x], phases, scratch_bytes=scratch)


def _batched_step(params: MatMulParameter, site: Site) -> Step:
    a, b, *bias = site.inputs
    if a.dtype != FLOAT32 or b.dtype != FLOAT32:
        raise Decline(f"it multiplies two computed {a.dtype} operands")
    formula = Formula(site)
    total = formula.own + formula.real(bias[0], (bias[0].size,)) if bias else formula.own
    formula.define(site.outputs[0], total.clip(*activation_bounds(params.activation_type)))

    batch = site.outputs[0].shape[:-2]
    *b_batch, depth, columns = params.oriented(a.shape, b.shape)[1]
    padded = *b_batch, depth, gemm.padded_columns(columns, FLOAT_PRODUCT)
    needs_copy = params.transpose_b or padded[-1] != columns
    scratch = 4 * math.prod(padded) * needs_copy
    require_addressable(scratch)

    def phases(binding: FormulaBinding) -> Phases:
        left, right = map(_turned, binding.inputs, (params.transpose_a, params.transpose_b))
        if needs_copy:
            # What the padding holds does not matter: its columns are never stored.
            source, right = right, binding.scratch.view(FLOAT32).reshape(padded)
            yield [copy_task(source, right[..., :columns])]
        left, right = (np.broadcast_to(m, (*batch, *m.shape[-2:])) for m in (left, right))
        operands = gemm.Left.of(left), gemm.in_place(right, columns, FLOAT_PRODUCT)
        yield [gemm.gemm_task(*operands, *binding.finish(_by_row))]

    return formula_step(with_readers(formula), [a, b], phases, scratch_bytes=scratch)
