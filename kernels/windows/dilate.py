"""`dilate`: spreading a tensor's elements apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pydantic

from opulate.base.dims import maximum
from opulate.base.errors import InputError
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import Positive, require, require_kind
from opulate.kernels.windows.border import holds
from opulate.registry import OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, Shape


def dilate(x: npt.ArrayLike, strides: Sequence[int], *, value: Any = 0) -> Array:
    """A copy of `x` with `stride - 1` elements of `value` between neighbours along each axis.

    >>> dilate([[1, 2], [3, 4]], (1, 3)).tolist()
    [[1, 0, 0, 2], [3, 0, 0, 4]]
    """
    x = np.asarray(x)
    if np.shape(strides) != (x.ndim,) or not all(
        isinstance(n, int | np.integer) and n > 0 for n in strides
    ):
        raise InputError(_expected_strides(x.shape, strides))
    if not holds(x.dtype, value):
        raise InputError(f"{x.dtype} cannot hold the value {value}")
    shape = _dilated(x.shape, strides)
    current_limits().check_tensor(shape, x.itemsize)
    y = np.full(shape, value, x.dtype)
    y[tuple(slice(None, None, stride) for stride in strides)] = x
    return y


def _dilated(shape: Shape, strides: Sequence[int]) -> Shape:
    return tuple(
        maximum((n - 1) * int(stride) + 1, 0) for n, stride in zip(shape, strides, strict=True)
    )


def _expected_strides(shape: Shape, strides: Sequence[int]) -> str:
    return f"strides: expected a positive one for each axis of {list(shape)}, found {strides}"


@reg_populate("Custom:Dilate")
class DilateParameter(OpParameter):
    strides: tuple[Positive, ...]
    value: float = 0.0

    @pydantic.field_validator("strides", mode="before")
    @classmethod
    def _from_text(cls, strides: Any) -> Any:
        if isinstance(strides, bytes):
            return strides.split(b",") if strides else ()
        return strides


@reg_shape(DilateParameter)
def dilated_shape(params: DilateParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "biuf")
    require(len(params.strides) == x.ndim, _expected_strides(x.shape, params.strides))
    require(holds(x.dtype, params.value), f"value: {x.dtype} cannot hold {params.value}")
    return x.like(_dilated(x.shape, params.strides))


@reg_kernel(DilateParameter)
def dilated(params: DilateParameter, x: Array) -> Array:
    return dilate(x, params.strides, value=params.value)
