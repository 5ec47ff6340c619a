"""Matrix products, most of them with constant weights."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import numpy as np

from opulate.kernels.jit import gemm
from opulate.kernels.jit.binding import Arrange, FormulaBinding, Phases, formula_step, reshaped
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.steps.attention import attention_step
from opulate.kernels.jit.steps.batched import BatchedProduct, batched_step, by_row, turned
from opulate.kernels.jit.steps.dynamic import dynamic_product_step
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.registry import Decline, Site, Step
from opulate.registry.specs import DYNAMIC_INT8
from opulate.schema.dtypes import Array


@compiled(FullConnectionParameter)
def prepare_full_connection(params: FullConnectionParameter, site: Site) -> Step:
    return _dense_step(params, site, reshaped((-1, site.inputs[1].shape[1])), np.asarray)


@compiled(MatMulParameter)
def prepare_matmul(params: MatMulParameter, site: Site) -> Step:
    a, b, *bias = site.inputs
    if min(a.ndim, b.ndim) < 2:
        raise Decline("an operand is a vector")
    is_one_matrix = b.is_constant and math.prod(b.shape[:-2]) == 1
    if not is_one_matrix or a.is_constant or any(not spec.is_constant for spec in bias):
        product = BatchedProduct(site)
        with suppress(Decline):
            return attention_step(product)
        return batched_step(product)
    return _dense_step(
        params,
        site,
        lambda x: turned(x, params.transpose_a),
        partial(_as_filters, params),
    )


def _as_filters(params: MatMulParameter, weight: Array) -> Array:
    return turned(weight.reshape(weight.shape[-2:]), not params.transpose_b)


def _dense_step(
    params: MatMulParameter | FullConnectionParameter, site: Site, rows: Arrange, filters: Arrange
) -> Step:
    """`rows` views x as (rows..., depth), and `filters` the weight as (columns, depth)."""
    if site.inputs[0].dtype == DYNAMIC_INT8:
        return dynamic_product_step(params, site, filters)
    node = Weighted(site, params.activation_type, filters)
    right = node.packed("dense", node.right)

    def phases(binding: FormulaBinding) -> Phases:
        x = binding.read(binding.inputs[0], rows)
        if node.product.is_integer and x.strides[-1] != 1:
            x = binding.contiguous(x)  # integers are gathered a vector at a time
        left = gemm.Left.of(x)
        yield [gemm.gemm_launch(left, right, *binding.finish(by_row), binding.scratch_by_thread)]

    scratch = node.scratch_bytes * site.context.threads
    return formula_step(node.formula(), [node.x], phases, scratch_bytes=scratch)
