"""Abs, Neg, Sqrt, Log, Sin and the other functions of one operand; ExpFusion and Cast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pydantic

from opulate.kernels.common import special
from opulate.kernels.common.checks import integer, require, require_kind
from opulate.kernels.common.elementwise import ElementwiseParameter, buffer_for
from opulate.registry import Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import BOOL, Array, DType, computed_as, dtype_of


class _Function(NamedTuple):
    kinds: str
    write: Callable[[Array, Array], object]
    """Takes x, and the array for the result."""


def _rounding(ufunc: np.ufunc) -> _Function:
    return _Function("fiu", lambda x, y: ufunc(x, y) if x.dtype.kind == "f" else np.copyto(y, x))


_FUNCTIONS = {
    "Abs": _Function("fiuc", np.abs),
    "Ceil": _rounding(np.ceil),
    "Cos": _Function("f", np.cos),
    "Erf": _Function("f", special.erf),
    "Floor": _rounding(np.floor),
    "IsFinite": _Function("fiub", np.isfinite),
    "Log": _Function("f", np.log),
    # Rounded correctly, as on a device. A truncated logarithm is rewritten to rely on that.
    "Log1p": _Function("f", lambda x, y: np.log1p(x, y, dtype=np.float64)),
    "LogicalNot": _Function("bfiu", np.logical_not),
    "Neg": _Function("fi", np.negative),
    "Reciprocal": _Function("f", lambda x, y: np.divide(1, x, y)),
    "Round": _rounding(np.rint),
    "Rsqrt": _Function("f", lambda x, y: np.divide(1, np.sqrt(x, y), y)),
    "Sin": _Function("f", np.sin),
    "Sqrt": _Function("f", np.sqrt),
    "Square": _Function("fiu", np.square),
}


@reg_populate(*_FUNCTIONS)
class UnaryParameter(ElementwiseParameter):
    op: str

    def result_type(self, dtype: DType) -> DType:
        if self.op == "IsFinite":
            return BOOL
        return np.finfo(dtype).dtype if dtype.kind == "c" else dtype

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        function = {"Neg": np.negative, "Abs": np.abs}.get(self.op)
        return [function(site.inputs[0].require_elements())] if function else None


@reg_shape(UnaryParameter)
def unary_shape(params: UnaryParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, _FUNCTIONS[params.op].kinds)
    return x.like(dtype=params.result_type(x.dtype))


@reg_kernel(UnaryParameter)
def unary(params: UnaryParameter, x: Array, *, out: Array | None = None) -> Array:
    y = buffer_for(out, x, dtype=params.result_type(x.dtype))
    _FUNCTIONS[params.op].write(x, y)
    return y


@reg_populate("ExpFusion")
class ExpParameter(ElementwiseParameter):
    """base ** (scale * x + shift), where a base of -1 stands for e."""

    base: float = -1.0
    scale: float = 1.0
    shift: float = 0.0

    @pydantic.field_validator("base")
    @classmethod
    def _has_a_logarithm(cls, base: float) -> float:
        if not (base == -1 or base > 0):
            raise ValueError("should be positive, or -1 for e")
        return base

    @property
    def natural(self) -> tuple[float, float]:
        """The scale and shift that give the same function with base e."""
        factor = 1.0 if self.base == -1 else math.log(self.base)
        return self.scale * factor, self.shift * factor


@reg_shape(ExpParameter)
def exp_shape(params: ExpParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    return x.like()


@reg_kernel(ExpParameter)
def exp(params: ExpParameter, x: Array, *, out: Array | None = None) -> Array:
    y, (scale, shift) = buffer_for(out, x), params.natural
    np.exp(x if (scale, shift) == (1, 0) else x * scale + shift, out=y)
    return y


@reg_populate("Cast")
class CastParameter(ElementwiseParameter):
    """The target is the type id in input 1 or, with no such input, the output's declared type."""

    reads_quantized = True

    def flops(self, site: Site) -> int:
        return 0

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        return None if site.outputs[0].dtype == BOOL else [site.inputs[0].require_elements()]


@reg_shape(CastParameter)
def cast_shape(
    params: CastParameter, x: TensorSpec, type_id: TensorSpec | None = None, *, site: Site
) -> TensorSpec:
    require_kind(x, "bfiuc")
    dtype = site.outputs[0].dtype if type_id is None else dtype_of(integer(type_id, "the type id"))
    require(dtype.kind != "O", "numbers cannot be cast to strings or tensor lists")
    return x.like(dtype=computed_as(dtype))


@reg_kernel(CastParameter)
def cast(
    params: CastParameter,
    x: Array,
    type_id: Array | None = None,
    *,
    site: Site,
    out: Array | None = None,
) -> Array:
    y = buffer_for(out, x, dtype=site.outputs[0].dtype)
    if x.dtype.kind == "c" and y.dtype.kind not in "cb":
        x = x.real
    if x.dtype.kind == "f" and y.dtype.kind in "iu" and y.dtype.itemsize < 4:
        x = x.astype(np.int32)  # so that a value out of range wraps, on every processor
    np.copyto(y, x, casting="unsafe")
    return y
