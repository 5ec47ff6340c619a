"""Splice and Affine: time-delay layers, which join each frame with its neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, Positive, require, require_kind, require_rank
from opulate.kernels.common.fused import finish
from opulate.kernels.operators.activation import ActivationParameter, activation
from opulate.kernels.operators.matmul import MatMulParameter, matmul_shape
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.registry.lowering import Graph, reg_lowering
from opulate.schema.dtypes import Array, Shape


class _ContextParameter(OpParameter):
    context: Annotated[tuple[int, ...], pydantic.Field(min_length=1)]
    """The offsets of the frames that are joined."""
    output_dim: Positive
    """The width of a joined frame."""

    def check_frames(self, x: TensorSpec) -> None:
        require_rank(x, 3)
        require(
            self.output_dim == x.shape[2] * len(self.context),
            f"output_dim is {self.output_dim}, but {len(self.context)} frames of "
            f"{list(x.shape)} have {x.shape[2] * len(self.context)} values",
        )


@reg_populate("Splice")
class SpliceParameter(_ContextParameter):
    forward_indexes: tuple[NonNegative, ...]

    @pydantic.model_validator(mode="after")
    def _indexes_make_whole_frames(self) -> SpliceParameter:
        if len(self.forward_indexes) % len(self.context):
            raise ValueError(
                f"forward_indexes: expected a multiple of the context's {len(self.context)} "
                f"values, found {len(self.forward_indexes)}"
            )
        return self

    def flops(self, site: Site) -> int:
        return 0

    def keeps_samples_apart(self, site: Site) -> bool:
        return True


@reg_shape(SpliceParameter)
def splice_shape(params: SpliceParameter, x: TensorSpec) -> TensorSpec:
    params.check_frames(x)
    last = max(params.forward_indexes, default=-1)
    require(last < x.shape[1], f"forward_indexes: {last} is out of range for {x.shape[1]} frames")
    frames = len(params.forward_indexes) // len(params.context)
    return x.like((x.shape[0], frames, params.output_dim))


@reg_kernel(SpliceParameter)
def splice(params: SpliceParameter, x: Array, *, site: Site) -> Array:
    return x.take(np.array(params.forward_indexes, np.intp), axis=1).reshape(site.outputs[0].shape)


@reg_populate("Affine")
class AffineParameter(_ContextParameter):
    """Splice, then a matrix product. No frames are kept from one run to the next."""

    activation_type: Literal[
        "NO_ACTIVATION",
        "RELU",
        "RELU6",
        "SIGMOID",
        "TANH",
        "SWISH",
        "HSIGMOID",
        "HSWISH",
        "SOFTPLUS",
    ] = "NO_ACTIVATION"
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def product(self) -> MatMulParameter:
        return MatMulParameter(transpose_a=self.transpose_a, transpose_b=self.transpose_b)

    def spliced_shape(self, x_shape: Shape) -> Shape:
        return x_shape[0], x_shape[1] - max(self.context) + min(self.context), self.output_dim

    def channel_axis(self, position: int, shape: Shape, constants: Sequence[Any]) -> int:
        return self.product.channel_axis(position, shape, constants)

    def flops(self, site: Site) -> int:
        return 2 * site.outputs[0].size * site.inputs[1].shape[self.transpose_b]

    def keeps_samples_apart(self, site: Site) -> bool:
        return all(spec.value is not None for spec in site.inputs[1:])


@reg_shape(AffineParameter)
def affine_shape(
    params: AffineParameter, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None = None
) -> TensorSpec:
    params.check_frames(x)
    require_kind(x, "f")
    require_rank(weight, 2, "the weight")
    shape = params.spliced_shape(x.shape)
    require(shape[1] > 0, f"context {list(params.context)} is longer than the {x.shape[1]} frames")
    current_limits().check_tensor(shape, x.dtype.itemsize)
    return matmul_shape(params.product, x.like(shape), weight, bias)


@reg_kernel(AffineParameter)
def affine(params: AffineParameter, x: Array, weight: Array, bias: Array | None = None) -> Array:
    shape, first = params.spliced_shape(x.shape), min(params.context)
    frames = np.add.outer(np.arange(shape[1]), [offset - first for offset in params.context])
    spliced = x.take(frames, axis=1).reshape(shape)
    y = params.product.left(spliced) @ params.product.right(weight)
    y = finish(y, bias, "NO_ACTIVATION")
    return activation(ActivationParameter(activation_type=params.activation_type), y)


@reg_lowering(AffineParameter)
def lower_affine(params: AffineParameter, graph: Graph, x: Any, *weights: Any) -> Any:
    first, frames = min(params.context), params.spliced_shape(x.shape)[1]
    parts = [
        graph.add("SliceFusion", x, [0, offset - first, 0], [-1, frames, -1], axes=[0, 1, 2])
        for offset in params.context
    ]
    y = graph.add("Concat", *parts, axis=2)
    y = graph.add("MatMulFusion", y, *weights, **params.product.to_attrs("MatMulFusion"))
    if params.activation_type == "NO_ACTIVATION":
        return y
    return graph.add("Activation", y, activation_type=params.activation_type)
