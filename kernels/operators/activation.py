"""Activation, Elu, LeakyRelu, PReLUFusion, Clip and GLU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pydantic

from opulate.kernels.common import special
from opulate.kernels.common.checks import checked_axis, require, require_kind, require_one
from opulate.kernels.common.elementwise import ElementwiseParameter, broadcasts_to, buffer_for
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.lowering import Graph, reg_lowering
from opulate.registry.primitive import HARD_SIGMOID
from opulate.schema.dtypes import Array, Shape

ActivationType: TypeAlias = Literal[
    "NO_ACTIVATION", "RELU", "SIGMOID", "RELU6", "ELU", "LEAKY_RELU", "ABS", "RELU1", "SOFTSIGN",
    "SOFTPLUS", "TANH", "SELU", "HSWISH", "HSIGMOID", "THRESHOLDRELU", "LINEAR", "HARD_TANH",
    "SIGN", "SWISH", "GELU", "FAST_GELU", "CELU",
]  # fmt: skip

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
FAST_GELU_SCALE = 1.702

_EXACT_ON_INTEGERS = frozenset(
    {"NO_ACTIVATION", "LINEAR", "RELU", "RELU6", "RELU1", "HARD_TANH", "ABS", "SIGN"}
)


@reg_populate("Activation")
class ActivationParameter(ElementwiseParameter):
    activation_type: ActivationType = "NO_ACTIVATION"
    alpha: float = 0.0
    """The factor of ELU, CELU, LEAKY_RELU and HSIGMOID, and the threshold of THRESHOLDRELU."""
    min_val: float = 0.0
    max_val: float = 0.0
    approximate: bool = False
    """Whether GELU takes its tanh form."""
    beta: float | None = None
    """HSIGMOID is clip(alpha * x + beta, 0, 1). The two default to 1/6 and 0.5."""

    @property
    def is_usual_hard_sigmoid(self) -> bool:
        """Whether this is the HSIGMOID that every runtime has: relu6(x + 3) / 6."""
        return (
            self.activation_type == "HSIGMOID"
            and math.isclose(self.alpha, HARD_SIGMOID["alpha"], rel_tol=1e-6)
            and self.beta == HARD_SIGMOID["beta"]
        )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_usual_ramp(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("activation_type") != "HSIGMOID":
            return given
        # A file has every field, and where `beta` is absent, runtimes ignore its `alpha`.
        ignores_alpha = given.get("beta") is None and given.keys() >= cls.model_fields.keys() - {
            "beta"
        }
        return given | {
            k: v for k, v in HARD_SIGMOID.items() if ignores_alpha or given.get(k) is None
        }

    @pydantic.model_validator(mode="after")
    def _divisor_is_not_zero(self) -> ActivationParameter:
        if self.activation_type == "CELU" and not self.alpha:
            raise ValueError("alpha: CELU divides by it, so it cannot be 0")
        return self

    @pydantic.model_validator(mode="after")
    def _bounds_are_ordered(self) -> ActivationParameter:
        if self.activation_type == "HARD_TANH" and not self.min_val <= self.max_val:
            raise ValueError(
                f"min_val: expected at most max_val {self.max_val}, found {self.min_val}"
            )
        return self


@reg_shape(ActivationParameter)
def activation_shape(params: ActivationParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "fiu" if params.activation_type in _EXACT_ON_INTEGERS else "f")
    return x.like()


@reg_kernel(ActivationParameter)
def activation(params: ActivationParameter, x: Array, *, out: Array | None = None) -> Array:
    y = buffer_for(out, x)
    _ACTIVATIONS[params.activation_type](params, x, y)
    return y


# Each takes the parameters, x, and the array for the result.
_ACTIVATIONS: dict[ActivationType, Callable[[ActivationParameter, Array, Array], object]] = {
    "NO_ACTIVATION": lambda p, x, y: np.copyto(y, x),
    "LINEAR": lambda p, x, y: np.copyto(y, x),
    "RELU": lambda p, x, y: _clamp(x, 0, np.inf, y),
    "RELU6": lambda p, x, y: _clamp(x, 0, 6, y),
    "RELU1": lambda p, x, y: _clamp(x, -1, 1, y),
    "HARD_TANH": lambda p, x, y: _clamp(x, p.min_val, p.max_val, y),
    "THRESHOLDRELU": lambda p, x, y: np.copyto(y, np.where(x <= p.alpha, 0, x)),
    "LEAKY_RELU": lambda p, x, y: _leak(x, p.alpha, y),
    "ELU": lambda p, x, y: _elu(x, p.alpha, y),
    "CELU": lambda p, x, y: np.copyto(y, np.where(x > 0, x, np.expm1(x / p.alpha) * p.alpha)),
    "SELU": lambda p, x, y: np.multiply(_elu(x, SELU_ALPHA, y), SELU_SCALE, y),
    "ABS": lambda p, x, y: np.abs(x, y),
    "SIGN": lambda p, x, y: np.sign(x, y),
    "TANH": lambda p, x, y: np.tanh(x, y),
    "SOFTSIGN": lambda p, x, y: np.divide(x, np.abs(x) + 1, y),
    "SOFTPLUS": lambda p, x, y: np.add(np.log1p(np.exp(-np.abs(x))), np.maximum(x, 0), y),
    "SIGMOID": lambda p, x, y: special.sigmoid(x, y),
    "SWISH": lambda p, x, y: np.multiply(special.sigmoid(x, y), x, y),
    "FAST_GELU": lambda p, x, y: np.multiply(special.sigmoid(x * FAST_GELU_SCALE, y), x, y),
    "HSIGMOID": lambda p, x, y: _hard_sigmoid(x, y) if p.is_usual_hard_sigmoid else _ramp(p, x, y),
    "HSWISH": lambda p, x, y: np.multiply(_hard_sigmoid(x, y), x, y),
    "GELU": lambda p, x, y: special.gelu(x, y, approximate=p.approximate),
}


def _clamp(x: Array, low: float, high: float, y: Array) -> Array:
    if x.dtype.kind != "f":
        require(not np.isnan([low, high]).any(), "min and max must not be NaN when x is an integer")
        bounds = np.iinfo(x.dtype)
        low, high = (int(min(max(bound, bounds.min), bounds.max)) for bound in (low, high))
    return x.clip(x.dtype.type(low), x.dtype.type(high), out=y)


def _hard_sigmoid(x: Array, y: Array) -> Array:
    _clamp(np.add(x, 3, out=y), 0, 6, y)
    y /= 6
    return y


def _ramp(params: ActivationParameter, x: Array, y: Array) -> Array:
    np.multiply(x, params.alpha, out=y)
    y += params.beta
    return _clamp(y, 0, 1, y)


def _leak(x: Array, slope: Array | float, y: Array) -> Array:
    # Arithmetic is several times as fast as a choice by mask, but 0 times infinity would spoil it.
    if np.all((slope > 0) & (slope <= 1)):
        np.maximum(np.multiply(x, slope, out=y), x, out=y)
    elif np.isfinite(slope).all():
        np.multiply(np.minimum(x, 0, out=y), slope, out=y)
        y += np.maximum(x, 0)
    else:
        np.copyto(y, np.where(x > 0, x, x * slope))
    return y


def _elu(x: Array, alpha: float, y: Array) -> Array:
    np.expm1(np.minimum(x, 0, out=y), out=y)
    y *= alpha
    y += np.maximum(x, 0)
    return y


@reg_populate("Elu")
class EluParameter(ElementwiseParameter):
    alpha: float = 0.0


@reg_populate("LeakyRelu")
class LeakyReluParameter(ElementwiseParameter):
    negative_slope: float = 0.0


@reg_shape(EluParameter, LeakyReluParameter)
def same_float_shape(params: OpParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    return x.like()


@reg_kernel(EluParameter)
def elu(params: EluParameter, x: Array, *, out: Array | None = None) -> Array:
    return _elu(x, params.alpha, buffer_for(out, x))


@reg_kernel(LeakyReluParameter)
def leaky_relu(params: LeakyReluParameter, x: Array, *, out: Array | None = None) -> Array:
    return _leak(x, params.negative_slope, buffer_for(out, x))


@reg_populate("PReLUFusion")
class PReluParameter(ElementwiseParameter):
    channel_shared: bool = False
    """Not consulted: the number of slopes tells."""

    @staticmethod
    def slope_shape(x: Shape, slope: Shape) -> Shape:
        """A list of slopes runs along the last axis, however it is shaped; others broadcast."""
        extents = tuple(extent for extent in slope if extent != 1)
        return extents if extents in ((), x[-1:]) else slope

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(count)

    def broadcast_inputs(self, count: int) -> int:
        return 0  # a list of slopes runs along the last axis


@reg_shape(PReluParameter)
def prelu_shape(params: PReluParameter, x: TensorSpec, slope: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    require_kind(slope, "f", "slope")
    require(
        broadcasts_to(params.slope_shape(x.shape, slope.shape), x.shape),
        f"slope has shape {list(slope.shape)}, which does not broadcast to {list(x.shape)}",
    )
    return x.like()


@reg_kernel(PReluParameter)
def prelu(params: PReluParameter, x: Array, slope: Array, *, out: Array | None = None) -> Array:
    return _leak(x, slope.reshape(params.slope_shape(x.shape, slope.shape)), buffer_for(out, x))


@reg_populate("Clip")
class ClipParameter(ElementwiseParameter):
    """Bounds that come as inputs win over these."""

    min: float = 0.0
    max: float = 0.0

    def bounds(self, low: Array | None = None, high: Array | None = None) -> tuple[float, float]:
        if low is None:
            return self.min, self.max
        if high is None:
            is_unset = self.min == self.max == 0
            return low.item(), np.inf if is_unset else self.max
        return low.item(), high.item()


@reg_shape(ClipParameter)
def clip_shape(
    params: ClipParameter,
    x: TensorSpec,
    low: TensorSpec | None = None,
    high: TensorSpec | None = None,
) -> TensorSpec:
    require_kind(x, "fiu")
    for name, bound in ("min", low), ("max", high):
        if bound is not None:
            require_one(bound, name, "fiu")
    return x.like()


@reg_kernel(ClipParameter)
def clip(
    params: ClipParameter,
    x: Array,
    low: Array | None = None,
    high: Array | None = None,
    *,
    out: Array | None = None,
) -> Array:
    return _clamp(x, *params.bounds(low, high), buffer_for(out, x))


@reg_populate("GLU")
class GluParameter(OpParameter):
    axis: int = -1

    def keeps_samples_apart(self, site: Site) -> bool:
        return self.axis % site.inputs[0].ndim != 0


@reg_shape(GluParameter)
def glu_shape(params: GluParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    axis, shape = checked_axis(params.axis, x.ndim), list(x.shape)
    require(shape[axis] % 2 == 0, f"axis {params.axis} of shape {shape} must have an even extent")
    shape[axis] //= 2
    return x.like(shape)


@reg_kernel(GluParameter)
def glu(params: GluParameter, x: Array, *, out: Array | None = None) -> Array:
    value, gate = np.split(x, 2, params.axis)
    y = special.sigmoid(gate, buffer_for(out, gate))
    y *= value
    return y


@reg_lowering(GluParameter)
def lower_glu(params: GluParameter, graph: Graph, x: Any) -> Any:
    value, gate = graph.add_multi("Split", x, outputs=2, output_num=2, axis=params.axis % x.ndim)
    return value * graph.add("Activation", gate, activation_type="SIGMOID")
