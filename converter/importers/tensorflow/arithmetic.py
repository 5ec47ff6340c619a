"""Element-wise operators, reductions and matrix products."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import contraction, functions, indexing
from opulate.converter.emit.spectra import Complex
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT32, INT64, DType

TRUNCATES = "it truncates to 16 bits, and only rounding converts"

_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor IsFinite
    IsInf Log Log1p Neg Reciprocal Rsqrt Sign Sin Sinh Sqrt Square Tan"""

RULES.add({name: functions.FUNCTIONS[name] for name in _UNARY.split()})
RULES.add(functions.ACTIVATIONS)
RULES.add(
    {
        "Inv": functions.FUNCTIONS["Reciprocal"],
        "IsNan": functions.FUNCTIONS["IsNaN"],
        "Round Rint": lambda x: emit.rint(x) if x.dtype.kind == "f" else x,
        "LogicalNot": operator.invert,
        "Add AddV2": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Div RealDiv": operator.truediv,
        "TruncateDiv": lambda a, b: functions.truncated(a / b),
        "DivNoNan": functions.divided_or_zero,
        "MulNoNan": lambda a, b: emit.where(emit.equal(b, 0), 0, a * b),
        "Xdivy": lambda a, b: emit.where(emit.equal(a, 0), 0, a / b),
        "Xlogy": lambda a, b: emit.where(emit.equal(a, 0), 0, a * emit.log(b)),
        "FloorDiv": operator.floordiv,
        "FloorMod": operator.mod,
        "Mod TruncateMod": emit.fmod,
        "Pow": functions.power,
        "Atan2": functions.atan2,
        "Maximum": emit.maximum,
        "Minimum": emit.minimum,
        "SquaredDifference": lambda a, b: emit.add("SquaredDifference", a, b),
        "Equal": emit.equal,
        "NotEqual": emit.not_equal,
        "Less": operator.lt,
        "LessEqual": operator.le,
        "Greater": operator.gt,
        "GreaterEqual": operator.ge,
        "LogicalAnd": operator.and_,
        "LogicalOr": operator.or_,
        "AddN AccumulateNV2": lambda *terms: emit.total(terms),
        "ClipByValue": lambda x, low, high: emit.maximum(emit.minimum(x, high), low),
        "SelectV2": emit.where,
        "Select": lambda c, a, b: emit.where(emit.along(c, 0, a.ndim), a, b),  # it may pick rows
        "Elu": lambda x: emit.activation("ELU", x, alpha=1.0),
        "LeakyRelu": lambda x, alpha=0.2: emit.activation("LEAKY_RELU", x, alpha=alpha),
        "Softmax": lambda x: emit.add("Softmax", x, axis=-1),
        "LogSoftmax": lambda x: emit.add("LogSoftmax", x, axis=-1),
        "MatMul": lambda a, b, transpose_a=False, transpose_b=False: emit.matmul(
            emit.with_rank(a, 2), b, transpose_a=transpose_a, transpose_b=transpose_b
        ),
        "Einsum": lambda *operands, equation: contraction.einsum(equation, operands),
        "Cumsum": emit.cumsum,
        "L2Loss": lambda x: emit.reduce("Sum", emit.square(x), None) / 2,
    }
)


@RULES("Cast")
def cast(x: Tensor | Complex, *, DstT: DType, Truncate: bool = False) -> Tensor | Complex:  # noqa: N803
    if DstT.kind == "c":
        return Complex.of(x if isinstance(x, Complex) else emit.cast(x, FLOAT32))
    x = x.real if isinstance(x, Complex) else x
    emit.require(not (Truncate and DstT == np.float16), TRUNCATES)
    return functions.converted(x, DstT)


@RULES("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Tensor,
    b: Tensor,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    Tout: DType | None = None,  # noqa: N803
) -> Tensor:
    if Tout is not None:
        a, b = emit.cast(a, Tout), emit.cast(b, Tout)
    return emit.matmul(a, b, transpose_a=adj_x, transpose_b=adj_y)


@RULES("TopKV2")
def top_k(x: Tensor, k: Tensor, *, index_type: DType = INT32) -> list[Tensor]:
    values, indices = indexing.top_k(x, k)
    return [values, emit.cast(indices, index_type)]


@RULES("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")
def reduce(x: Tensor, axes: Tensor, *, op: str, keep_dims: bool = False) -> Tensor:
    listed = emit.ints(axes, "the axes")
    if op in ("All", "Any"):
        return functions.reduced_truth(op, x, listed, keep_dims)
    return emit.reduce(op, x, listed, keep_dims)


@RULES("ArgMax", "ArgMin")
def arg_extreme(x: Tensor, axis: Tensor, *, op: str, output_type: DType = INT64) -> Tensor:
    y = emit.arg_extreme(f"{op}Fusion", x, emit.one_int(axis, "the axis"), keep=False)
    return emit.cast(y, output_type)


@RULES("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxArgs")
def fake_quant(
    x: Tensor,
    min: Tensor | float = -6.0,
    max: Tensor | float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Tensor:
    low, high = (emit.values(emit.as_tensor(end), "the range").item() for end in (min, max))
    return functions.fake_quantized(x, low, high, num_bits, narrow_range)


@RULES("FakeQuantWithMinMaxVarsPerChannel")
def fake_quant_by_channel(
    x: Tensor, min: Tensor, max: Tensor, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    attrs = {"num_bits": num_bits, "narrow_range": narrow_range}
    return emit.add("FakeQuantWithMinMaxVarsPerChannel", x, min, max, **attrs)


@RULES("Dequantize")
def dequantize(
    x: Tensor, low: Tensor, high: Tensor, *, mode: str = "MIN_COMBINED", axis: int = -1
) -> Tensor:
    """How graphs with 8-bit weights restore them."""
    emit.one_of("mode", mode, "MIN_COMBINED", "MIN_FIRST")
    emit.require(axis == -1 and x.dtype.itemsize == 1, "only 8 bits with one range convert")
    codes = emit.cast(emit.cast(x, INT32) - np.iinfo(x.dtype.name).min, FLOAT32)
    step = (high - low) / 255
    if mode == "MIN_FIRST":  # the range is moved so that zero falls on a step
        low = emit.where(step > 0, emit.rint(low / step) * step, low)
    return codes * step + low


def _random(op: str, shape: Tensor, seed: int = 0, seed2: int = 0) -> Tensor:
    return emit.add(op, shape, seed=seed % 2**31, seed2=seed2 % 2**31)


RULES.add(
    {
        "RandomUniform": partial(_random, "UniformReal"),
        "RandomStandardNormal": partial(_random, "RandomStandardNormal"),
    }
)
