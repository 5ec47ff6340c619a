"""DynamicQuant, and the matrix products that read it."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from opulate.base.dims import is_same
from opulate.kernels.common.aligned import ALIGNMENT, aligned_size
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.common.views import laid_over, reshape
from opulate.kernels.jit import gemm
from opulate.kernels.jit.binding import (
    Arrange,
    Binding,
    FormulaBinding,
    Phases,
    formula_step,
    plain_step,
    reshaped,
)
from opulate.kernels.jit.dynamic import integers_launch, quantize_launch
from opulate.kernels.jit.finish import plain_finish
from opulate.kernels.jit.formula import Formula, Operand
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.products import Product
from opulate.kernels.jit.provider import compiled
from opulate.kernels.jit.rowwise import row_launch
from opulate.kernels.jit.steps.batched import by_row
from opulate.kernels.jit.target import current_target
from opulate.kernels.operators.matmul import FullConnectionParameter, MatMulParameter
from opulate.kernels.operators.quantize import DynamicQuantParameter
from opulate.registry import Decline, Site, Step, TensorSpec
from opulate.schema.dtypes import FLOAT32, INT8, INT32, UINT8, Array

_DEEPEST = 1 << 14
"""No sum of so many products of a byte and a weight's steps overflows."""


@compiled(DynamicQuantParameter)
def prepare_dynamic_quant(params: DynamicQuantParameter, site: Site) -> Step:
    (x,), shared = site.inputs, params.shared_axes(site.inputs[0].ndim)
    split = x.ndim - len(shared)
    if x.dtype != FLOAT32 or site.is_quantized or shared != tuple(range(split, x.ndim)):
        raise Decline("it is not of float32, or not the last axes share a scale")
    lines, length = math.prod(x.shape[:split]), math.prod(x.shape[split:])

    def phases(binding: Binding) -> Phases:
        source = binding.read(binding.inputs[0], reshaped((x.size,)))
        source = reshape(source, (lines, length))
        low, high = (
            laid_over(binding.scratch, (lines, 1, 1), FLOAT32, 4 * lines * i) for i in (0, 1)
        )
        yield [
            row_launch("min", source[..., None], *plain_finish(low)),
            row_launch("max", source[..., None], *plain_finish(high)),
        ]
        y = binding.write(binding.outputs[0], reshaped((x.size,)))
        yield [quantize_launch(source, low, high, y, is_symmetric=params.symmetric)]

    return plain_step([x], phases, scratch_bytes=8 * lines)


def dynamic_product_step(
    params: MatMulParameter | FullConnectionParameter, site: Site, as_filters: Arrange
) -> Step:
    """`as_filters` views the weight as (columns, depth)."""
    (x, weight, *bias), y = site.inputs, site.outputs[0]
    _require_one_scale_for_each_row(params, site)
    if y.dtype != FLOAT32 or any(spec.quant for spec in bias):
        raise Decline("its result or its bias is quantised")
    key = "dynamic", params, weight.quant, current_target()
    right, scales, debts = site.packed(weight.value, key, partial(_packed, weight, as_filters))
    depth, formula = x.shape[-1], Formula(site)
    shape = *y.shape[:-1], 1

    def word(position: int, dtype: type) -> Operand:
        """One word of the first element of each row."""
        return Operand(x, shape, lambda x: reshape(x.view(dtype)[..., position], shape))

    zero_point = formula.add(word(0, np.int32)).apply("shift_right", np.array(16, INT32))
    real = zero_point.apply("fma", debts, formula.own) * (formula.add(word(1, np.float32)) * scales)
    real = real + formula.real(bias[0], (bias[0].size,)) if bias else real
    formula.define(y, real.clip(*activation_bounds(params.activation_type)))
    each, threads = gemm.scratch_bytes(depth, right.product), site.context.threads

    def phases(binding: FormulaBinding) -> Phases:
        integers = laid_over(binding.scratch, (x.size // depth, depth), INT8, threads * each)
        yield [integers_launch(binding.read(binding.inputs[0], reshaped((x.size,))), integers)]
        scratch = laid_over(binding.scratch, (threads, each), UINT8)
        yield [gemm.gemm_launch(gemm.Left.of(integers), right, *binding.finish(by_row), scratch)]

    scratch_bytes = threads * each + aligned_size(x.size) + ALIGNMENT
    return formula_step(with_readers(formula), [x], phases, scratch_bytes=scratch_bytes)


def _require_one_scale_for_each_row(
    params: MatMulParameter | FullConnectionParameter, site: Site
) -> None:
    (x, weight, *_), y = site.inputs, site.outputs[0]
    source = writer.params if (writer := site.context.writers.get(x)) else None
    is_by_row = isinstance(source, DynamicQuantParameter) and x.ndim - 1 in source.shared_axes(
        x.ndim
    )
    keeps_rows = is_same([math.prod(x.shape[:-1])], [math.prod(y.shape[:-1])])
    if not (is_by_row and keeps_rows) or getattr(params, "transpose_a", False):
        raise Decline("the scale of its left operand may vary within a sum")
    if not weight.is_constant or weight.dtype != INT8 or x.shape[-1] > _DEEPEST:
        raise Decline("its weight is not constant int8, or is very deep")


def _packed(weight: TensorSpec, as_filters: Arrange) -> tuple[gemm.Right, Array, Array]:
    """The weight's steps from zero; and for each column, its scale and minus the sum of those."""
    quant = weight.quant
    if quant is None or np.abs(quant.zero_point).max() > 128:
        raise Decline("its weight has no scale, or a far zero point")
    scale, zero_point = (
        as_filters(np.broadcast_to(quant.aligned(each, weight.ndim), weight.shape))
        for each in (quant.scale, quant.zero_point)
    )
    if scale.strides[1] and scale.shape[1] > 1:
        raise Decline("its weight's scale varies within a sum")
    steps = as_filters(weight.value)
    steps = steps - zero_point[:, :1].astype(np.int16) if quant.zero_point.any() else steps
    product = Product.for_integers("int8", fit_int8=steps.min() >= -128 and steps.max() < 128)
    totals = steps.sum(1, INT32)
    right = gemm.pack(steps.T[None], -product.left_offset * totals[None], product)
    return right, scale[:, 0].astype(FLOAT32), -totals.astype(FLOAT32)
