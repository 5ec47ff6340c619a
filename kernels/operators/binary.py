"""Add, Sub, Mul, Div, Pow, comparisons and logic; Eltwise, AddN, Where and Select."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opulate.base.cases import is_known
from opulate.base.dims import maximum, minimum, symbol
from opulate.kernels.common.checks import FusedActivation, count_in, require, require_kind
from opulate.kernels.common.elementwise import (
    ElementwiseParameter,
    broadcast_shape,
    buffer_for,
    common_type,
)
from opulate.kernels.common.fused import apply_activation
from opulate.registry import (
    Site,
    TensorSpec,
    ValueNeeded,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.registry.parameter import Int8Form
from opulate.schema.dtypes import BOOL, INT32, Array, DType


class _Function(NamedTuple):
    write: Callable[[Array, Array, Array], object]
    """Takes a, b, and the array for the result."""
    kinds: str = "fiu"
    compares: bool = False
    divides: bool = False


def divide(a: Array, b: Array, y: Array) -> None:
    """Integers round towards zero, as in C."""
    if y.dtype.kind in "iu":
        np.floor_divide(a - np.fmod(a, b), b, out=y)
    else:
        np.divide(a, b, out=y)


def _floor_divide(a: Array, b: Array, y: Array) -> None:
    if y.dtype.kind == "f":
        # The floor of the rounded quotient, as on the device: 1 / 0.1 is 10, where numpy says 9.
        np.floor(np.divide(a, b, out=y), out=y)
    else:
        np.floor_divide(a, b, out=y)


_FUNCTIONS = {
    "AddFusion": _Function(np.add, "fiubc"),
    "SubFusion": _Function(np.subtract, "fiuc"),
    "MulFusion": _Function(np.multiply, "fiubc"),
    "DivFusion": _Function(divide, "fiuc", divides=True),
    "RealDiv": _Function(divide, "fiuc", divides=True),
    "FloorDiv": _Function(_floor_divide, divides=True),
    "FloorMod": _Function(np.mod, divides=True),
    "Mod": _Function(np.fmod, divides=True),
    "Maximum": _Function(lambda a, b, y: np.maximum(a, b, out=y), "fiub"),
    "Minimum": _Function(lambda a, b, y: np.minimum(a, b, out=y), "fiub"),
    "SquaredDifference": _Function(lambda a, b, y: np.square(np.subtract(a, b, y), y)),
    "BiasAdd": _Function(np.add),
    "LogicalAnd": _Function(np.logical_and, "bfiu"),
    "LogicalOr": _Function(np.logical_or, "bfiu"),
    "Equal": _Function(np.equal, "fiubcO", compares=True),
    "NotEqual": _Function(np.not_equal, "fiubcO", compares=True),
    "Less": _Function(np.less, "fiub", compares=True),
    "LessEqual": _Function(np.less_equal, "fiub", compares=True),
    "Greater": _Function(np.greater, "fiub", compares=True),
    "GreaterEqual": _Function(np.greater_equal, "fiub", compares=True),
}


def _truncating(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    """Rounding towards zero is rounding down, as long as nothing is negative."""
    return lambda a, b: function(a, b) if is_known(minimum(a, b) >= 0) else symbol(low=-math.inf)


def _decided(comparison: Callable[[int, int], object]) -> Callable[[int, int], bool]:
    return lambda a, b: bool(comparison(a, b))


_ON_EXTENTS: dict[str, Callable[[int, int], int]] = {
    "AddFusion": operator.add,
    "SubFusion": operator.sub,
    "MulFusion": operator.mul,
    "DivFusion": _truncating(operator.floordiv),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Mod": _truncating(operator.mod),
    "Maximum": maximum,
    "Minimum": minimum,
    "Equal": _decided(operator.eq),
    "NotEqual": _decided(operator.ne),
    "Less": _decided(operator.lt),
    "LessEqual": _decided(operator.le),
    "Greater": _decided(operator.gt),
    "GreaterEqual": _decided(operator.ge),
}
_WITH_ACTIVATION = ("AddFusion", "SubFusion", "MulFusion", "DivFusion")


@reg_populate(*(op for op in _FUNCTIONS if op not in _WITH_ACTIVATION))
class BinaryParameter(ElementwiseParameter):
    op: str

    @property
    def function(self) -> str:
        """The operator, or the usual one among those that compute the same."""
        return {"RealDiv": "DivFusion", "BiasAdd": "AddFusion"}.get(self.op, self.op)

    @property
    def is_commutative(self) -> bool:
        """Whether it is a sum or a product."""
        return self.function in ("AddFusion", "MulFusion")

    @property
    def neutral(self) -> int | None:
        """The second operand that leaves the first as it is."""
        return {"AddFusion": 0, "SubFusion": 0, "MulFusion": 1, "DivFusion": 1}.get(self.function)

    def result_type(self, a: TensorSpec | Array, b: TensorSpec | Array) -> DType:
        dtype = common_type((a, b))
        return BOOL if _FUNCTIONS[self.op].compares else dtype

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        function = _ON_EXTENTS.get(self.op)
        if function is None or getattr(self, "activation_type", "NO_ACTIVATION") != "NO_ACTIVATION":
            return None
        return [np.frompyfunc(function, 2, 1)(*(x.require_elements() for x in site.inputs))]


@reg_populate(*_WITH_ACTIVATION)
class ArithmeticParameter(BinaryParameter):
    activation_type: FusedActivation = "NO_ACTIVATION"

    def fuses_activation(self) -> bool:
        return self.is_commutative  # a device ignores the others'

    def int8_form(self) -> Int8Form | None:
        is_plain_product = self.op == "MulFusion" and self.activation_type == "NO_ACTIVATION"
        return "rescales" if self.op == "AddFusion" or is_plain_product else None


@reg_shape(BinaryParameter)
def binary_shape(params: BinaryParameter, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    require_kind(a.like(dtype=common_type((a, b))), _FUNCTIONS[params.op].kinds, "the inputs")
    return TensorSpec(broadcast_shape(a.shape, b.shape), params.result_type(a, b))


@reg_kernel(BinaryParameter)
def binary(params: BinaryParameter, a: Array, b: Array, *, out: Array | None = None) -> Array:
    function = _FUNCTIONS[params.op]
    y = buffer_for(None, a, b, dtype=params.result_type(a, b)) if out is None else out
    if function.divides and y.dtype.kind != "f" and y.dtype.kind != "c" and y.size:
        require(b.all(), "integer division by zero: the divisor b holds a 0")
    function.write(a, b, y)
    if isinstance(params, ArithmeticParameter):
        apply_activation(params.activation_type, y)
    return y


@reg_populate("Eltwise")
class EltwiseParameter(ElementwiseParameter):
    mode: Literal["PROD", "SUM", "MAXIMUM"] = "PROD"

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@reg_populate("AddN")
class AddNParameter(ElementwiseParameter):
    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@reg_shape(EltwiseParameter, AddNParameter)
def combined_shape(
    params: EltwiseParameter | AddNParameter, first: TensorSpec, *others: TensorSpec
) -> TensorSpec:
    specs = first, *others
    result = TensorSpec(broadcast_shape(*(spec.shape for spec in specs)), common_type(specs))
    require_kind(result, "fiu", "the inputs")
    return result


@reg_kernel(EltwiseParameter)
def eltwise(
    params: EltwiseParameter, a: Array, b: Array, *others: Array, out: Array | None = None
) -> Array:
    ufunc = np.multiply if params.mode == "PROD" else np.add if params.mode == "SUM" else np.maximum
    return _combine(ufunc, out, a, b, *others)


@reg_kernel(AddNParameter)
def add_n(params: AddNParameter, first: Array, *others: Array, out: Array | None = None) -> Array:
    return _combine(np.add, out, first, *others)


def _combine(ufunc: np.ufunc, out: Array | None, *operands: Array) -> Array:
    y = buffer_for(out, *operands, dtype=common_type(operands))
    total = operands[0]
    for operand in operands[1:]:
        total = ufunc(total, operand, out=y, dtype=y.dtype)
    return total


@reg_populate("PowFusion")
class PowParameter(ElementwiseParameter):
    """(scale * x + shift) ** exponent, in the type of x."""

    scale: float = 1.0
    shift: float = 0.0

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@reg_shape(PowParameter)
def power_shape(params: PowParameter, x: TensorSpec, exponent: TensorSpec) -> TensorSpec:
    require_kind(x, "fiu")
    require_kind(exponent, "fiu", "exponent")
    return x.like(broadcast_shape(x.shape, exponent.shape))


@reg_kernel(PowParameter)
def power(params: PowParameter, x: Array, exponent: Array, *, out: Array | None = None) -> Array:
    y = buffer_for(out, x, exponent)
    if (params.scale, params.shift) != (1, 0):
        x = x * params.scale + params.shift
    if y.dtype.kind != "f":
        is_exact = x.dtype.kind != "f" and exponent.dtype.kind != "f" and (exponent >= 0).all()
        working = y.dtype if is_exact else np.float64
        np.copyto(y, np.power(x.astype(working), exponent.astype(working)), casting="unsafe")
    elif exponent.size == 1 and exponent.item() in (2, 3):
        np.square(x, out=y)
        if exponent.item() == 3:
            y *= x
    else:
        np.power(x, exponent.astype(y.dtype, copy=False), out=y)
    return y


@reg_populate("Where")
class WhereParameter(ElementwiseParameter):
    """Chooses between a and b. With the condition alone, it lists where that is true."""

    def keeps_samples_apart(self, site: Site) -> bool:
        return len(site.inputs) == 3 and super().keeps_samples_apart(site)

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(1, count) or (0,)

    def broadcast_inputs(self, count: int) -> int:
        return 3 if count == 3 else 0

    def on_extents(self, site: Site) -> Sequence[Any] | None:
        condition, *choices = site.inputs
        elements = [choice.require_elements() for choice in choices]
        return [np.where(condition.require_value(), *elements)] if choices else None


@reg_shape(WhereParameter)
def where_shape(
    params: WhereParameter,
    condition: TensorSpec,
    a: TensorSpec | None = None,
    b: TensorSpec | None = None,
) -> TensorSpec:
    require_kind(condition, "bfiu", "condition")
    if a is None or b is None:
        require(a is None, "expected the inputs (condition) or (condition, a, b), found 2")
        return TensorSpec((count_in(condition, np.count_nonzero), condition.ndim), INT32)
    return TensorSpec(broadcast_shape(condition.shape, a.shape, b.shape), common_type((a, b)))


@reg_kernel(WhereParameter)
def where(
    params: WhereParameter, condition: Array, a: Array | None = None, b: Array | None = None
) -> Array:
    if a is None or b is None:
        return np.argwhere(condition).astype(INT32)
    return np.where(condition, a, b).astype(common_type((a, b)), copy=False)


@reg_populate("Select")
class SelectParameter(ElementwiseParameter):
    """As Where, but a condition of one element picks a whole tensor, whatever its shape."""

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(1, count) or (0,)

    def broadcast_inputs(self, count: int) -> int:
        return 0  # its condition may pick a whole tensor


@reg_shape(SelectParameter)
def select_shape(
    params: SelectParameter, condition: TensorSpec, a: TensorSpec, b: TensorSpec
) -> TensorSpec:
    require_kind(condition, "bfiu", "condition")
    if condition.size != 1:
        return where_shape(WhereParameter(), condition, a, b)
    if "O" in (a.dtype.kind, b.dtype.kind):
        raise ValueNeeded
    is_same = (a.shape, a.dtype) == (b.shape, b.dtype)
    return (a if is_same or count_in(condition, np.count_nonzero) else b).like()


@reg_kernel(SelectParameter)
def select(params: SelectParameter, condition: Array, a: Array, b: Array) -> Array:
    if condition.size == 1:
        return a if condition.item() else b
    return where(WhereParameter(), condition, a, b)
