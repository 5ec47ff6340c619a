"""Softmax and LogSoftmax, along one axis."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import Field

from opulate.kernels.checks import checked_axis, require_kind
from opulate.kernels.elementwise import buffer_for
from opulate.kernels.reduce import sum_over
from opulate.registry import OpParameter, Site, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array


class _SoftmaxFamily(OpParameter):
    @property
    def along(self) -> int:
        raise NotImplementedError

    def flops(self, site: Site) -> int:
        return 5 * site.outputs[0].size

    def keeps_samples_apart(self, site: Site) -> bool:
        return self.along % site.inputs[0].ndim != 0


@reg_populate("Softmax")
class SoftmaxParameter(_SoftmaxFamily):
    axis: Annotated[tuple[int, ...], Field(min_length=1)] = (-1,)
    """Only the first entry counts."""

    @property
    def along(self) -> int:
        return self.axis[0]


@reg_populate("LogSoftmax")
class LogSoftmaxParameter(_SoftmaxFamily):
    axis: int = 0

    @property
    def along(self) -> int:
        return self.axis


@reg_shape(SoftmaxParameter, LogSoftmaxParameter)
def softmax_shape(params: _SoftmaxFamily, x: TensorSpec) -> TensorSpec:
    require_kind(x, "f")
    checked_axis(params.along, x.ndim)
    return x.like()


@reg_kernel(SoftmaxParameter)
def softmax(params: SoftmaxParameter, x: Array, *, out: Array | None = None) -> Array:
    y = _below_maximum(x, params.along, out)
    np.exp(y, out=y)
    y /= sum_over(y, [params.along % x.ndim])
    return y


@reg_kernel(LogSoftmaxParameter)
def log_softmax(params: LogSoftmaxParameter, x: Array, *, out: Array | None = None) -> Array:
    y = _below_maximum(x, params.along, out)
    y -= np.log(sum_over(np.exp(y), [params.along % x.ndim]))
    return y


def _below_maximum(x: Array, axis: int, out: Array | None) -> Array:
    y = buffer_for(out, x)
    np.subtract(x, x.max(axis, keepdims=True, initial=-np.inf), out=y)
    return y
