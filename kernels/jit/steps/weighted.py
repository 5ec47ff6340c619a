"""What convolutions and matrix products share: constant weights, a bias, and a scaled result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from opulate.base.origins import made_by
from opulate.kernels.common import integer
from opulate.kernels.common.checks import FusedActivation
from opulate.kernels.common.fused import activation_bounds
from opulate.kernels.jit import gemm
from opulate.kernels.jit.codes import LONGEST_CHUNK, Codes
from opulate.kernels.jit.formula import Expression, Formula, require_numbers
from opulate.kernels.jit.fusion import with_readers
from opulate.kernels.jit.products import FLOAT_PRODUCT, Product
from opulate.kernels.jit.target import current_target
from opulate.registry import Decline, Quantization, Site
from opulate.registry.encoding import EncodedSpec
from opulate.registry.site import Same
from opulate.schema.dtypes import FLOAT32, Array

T = TypeVar("T")


class Weighted:
    """A node whose inputs are x, a constant weight, and perhaps a constant bias.

    `as_filters` arranges the weight with one filter for each index of its first axis.
    """

    def __init__(
        self, site: Site, activation: FusedActivation, as_filters: Callable[[Array], Array]
    ) -> None:
        self.site, self.activation, self.as_filters = site, activation, as_filters
        self.x, self.weight, *bias = site.inputs
        require_numbers(self.x, self.weight, *site.outputs)
        if self.x.is_constant or any(not spec.is_constant for spec in site.inputs[1:]):
            raise Decline("its weights are computed at run time")
        if bool(self.x.quant) != bool(self.weight.quant) or site.is_quantized != bool(self.x.quant):
            raise Decline("it multiplies quantised integers by floats")
        self.bias: Array | None = bias[0].value if bias else None
        self.encoding = self.weight.encoding if isinstance(self.weight, EncodedSpec) else None
        self.product = replace(FLOAT_PRODUCT, narrow=self._narrow_form())
        self.rescale: integer.Rescale | None = None
        self.reach = 0.0
        """No integer sum, whole or partial, is larger."""
        if site.is_quantized:
            self.product, self.rescale, self.reach = self.packed("scales", self._integer_arithmetic)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weighted, (self.site, self.activation, self.as_filters)

    def _narrow_form(self) -> Codes | Literal["float16"] | None:
        """The form in which a product can read the weight without widening all of it."""
        if not (encoding := self.encoding):
            return None
        if encoding.bits == 16:
            return "float16" if current_target().widens_halves else None
        if (gains := self._by_filter(encoding.scales)) is None:
            return None
        depth, bits = self.weight.size // len(gains), 4 if encoding.bits <= 4 else 8
        block = depth // gains.shape[1] if gains.shape[1] > 1 else LONGEST_CHUNK
        codes = Codes(bits, math.gcd(block, LONGEST_CHUNK), encoding.common_zero_point)
        return codes if codes.chunk >= codes.fields else None

    def _by_filter(self, labels: Array) -> Array | None:
        """Scales or zero points as (filters, blocks), if their blocks lie along the depth."""
        assert self.encoding
        if self.encoding.broadcasts:
            spread = self.as_filters(np.broadcast_to(labels, self.weight.shape))
            first: Any = (slice(None), *[0] * (spread.ndim - 1))
            if not any(spread.strides[1:]):
                return np.asarray(spread[first])[:, None]
        if labels.ndim != 2:
            return None
        blocks, every = map(self.as_filters, (labels, np.broadcast_to(0, self.weight.shape)))
        return blocks if len(blocks) == len(every) else None

    def right(self, group: int = 1, taps: tuple[slice, ...] = ()) -> gemm.Right:
        """The filters' `taps`, as a matrix for each group."""
        encoding = self.encoding if self.product.narrow else None
        filters = self.as_filters(encoding.read()) if encoding else self.filters()
        filters = filters[(slice(None), *taps)]
        initial = self.initial(filters, self.product.left_offset).reshape(group, -1)
        matrices = filters.reshape(group, len(filters) // group, -1)
        if not encoding or self.product.narrow == "float16":
            return gemm.pack(matrices.swapaxes(1, 2), initial, self.product)
        labels: Any = map(self._by_filter, (encoding.scales, encoding.zero_points))
        gains, zeros = (x.reshape(*initial.shape, -1) for x in labels)
        return gemm.pack_codes(matrices, gains, zeros, initial, self.product)

    def _factor(self) -> integer.Factor:
        summed = tuple(range(1, self.as_filters(self.weight.value).ndim))
        return integer.factored(self.weight.value, self.weight, summed, self.as_filters)

    def _integer_arithmetic(self) -> tuple[Product, integer.Rescale, float]:
        assert self.x.quant
        steps, scale, is_whole = self._factor()
        if not is_whole or scale.min() < 0:
            raise Decline("its weight's scale is negative, or varies within a filter")
        unit = self.x.quant.scale[0] * scale.ravel()
        rescale = integer.Rescale.at(self.site, unit, self.bias, self.activation)
        sizes, limits = np.abs(steps).reshape(len(steps), -1), np.iinfo(self.x.dtype.name)
        bias = 0 if rescale.whole_bias is None else np.abs(rescale.whole_bias)
        reach = float(np.max(2 * 255 * sizes.sum(1, np.float64) + bias))
        if reach > 2**30 or sizes.max() >= 2**15 or not limits.min <= self.padding <= limits.max:
            raise Decline("its sums or zero points may not fit their integers")
        fit_int8 = steps.min() >= -128 and steps.max() < 128
        return Product.for_integers(self.x.dtype.name, fit_int8=fit_int8), rescale, reach

    @property
    def can_sum_in_floats(self) -> bool:
        return self.reach <= 2**24

    @property
    def padding(self) -> int:
        """What stands for zero in x."""
        return int(self.x.quant.zero_point[0]) if self.x.quant else 0

    @property
    def scratch_bytes(self) -> int:
        """What each thread needs for a matrix product."""
        depth = self.weight.size // self.site.outputs[0].shape[-1]
        return gemm.scratch_bytes(depth, self.product)

    def filters(self) -> Array:
        """Reals, or whole numbers from which the zero point is gone."""
        if self.encoding:  # widened for the packing alone
            return self.as_filters(self.encoding.widened())
        return self._factor().steps if self.rescale else self.as_filters(self.weight.value)

    def initial(self, filters: Array, offset: int = 0) -> Array:
        """What each sum starts from, when `filters` meet an x that is raised by `offset`."""
        bias = self.rescale.whole_bias if self.rescale else self.bias
        start = np.zeros(len(filters)) + (0 if bias is None else bias.ravel())
        if not self.rescale:
            return start.astype(FLOAT32)
        start -= (self.padding + offset) * filters.reshape(len(filters), -1).sum(1, np.float64)
        return start.astype(np.int64).astype(np.int32)  # if this wraps, the sum wraps back

    def packed(self, layout: Hashable, pack: Callable[[], T]) -> T:
        """`pack()`, shared by the plans that agree on `layout`."""
        types = [(spec.dtype, spec.quant) for spec in (*self.site.inputs, *self.site.outputs)]
        key = layout, self.site.params, current_target(), Same(self.bias), *types
        stored: Any = self.encoding or self.weight.value
        return self.site.packed(stored, key, pack)

    def formula(self) -> Formula:
        formula, y, rescale = Formula(self.site), self.site.outputs[0], self.rescale
        if rescale is None:
            formula.define(y, formula.own.clip(*activation_bounds(self.activation)))
        elif rescale.fixed_point and y.quant:
            lanes = made_by(partial(_Lanes.of, rescale.fixed_point, y.quant, rescale.bounds[0]))
            formula.define_integers(y, lanes.scaled(formula.own), rescale.bounds)
        else:
            result = formula.own * rescale.multiplier
            if rescale.real_bias is not None:
                result += rescale.real_bias
            if y.quant:
                formula.define_steps(y, result, rescale.bounds)
            else:
                formula.define(y, result.clip(*rescale.bounds))
        return with_readers(formula)


class _Lanes(NamedTuple):
    """A fixed-point scale and a zero point, as operations on lanes of 32 bits."""

    operations: Sequence[tuple[str, Array]]

    @classmethod
    def of(cls, scale: integer.FixedPoint, quant: Quantization, least: float) -> _Lanes:
        """The result is exact from `least` up."""
        left, right = np.maximum(31 - scale.shift, 0), np.maximum(scale.shift - 31, 0)
        zero_point, half = quant.zero_point.astype(np.int64), 1 << right >> 1
        limit = 2**30 >> left  # a sum past this saturates either way
        raising = [("at_least", -limit), ("at_most", limit), ("multiply", 1 << left)]
        steps = [
            *raising * left.any().item(),
            ("high_product", scale.multiplier.clip(max=2**31 - 1)),
        ]
        if least < zero_point[0]:
            steps.append(("less_one_if_negative", -np.sign(right)))
        if (abs(zero_point) << right).max() < 2**29:
            return cls([*steps, ("add", half + (zero_point << right)), ("shift_right", right)])
        return cls([*steps, ("add", half), ("shift_right", right), ("add", zero_point)])

    def scaled(self, sums: Expression) -> Expression:
        result = sums.apply("whole")
        for name, operand in self.operations:
            result = result.apply(name, operand)
        return result
