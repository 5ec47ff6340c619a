"""`fill_inner_border`: setting the outermost elements of every plane to a constant."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.base.errors import InputError
from opulate.kernels.common.checks import NonNegative, require, require_kind
from opulate.registry import Border, OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array, DType

IMAGE_AXES = (1, 2)
"""The height and width of NHWC."""


def fill_inner_border(
    array: Array,
    border: Border | tuple[int, int, int, int] | int,
    value: Any = 0,
    *,
    axes: tuple[int, int] = (-2, -1),
) -> None:
    """Set the outer top, right, bottom and left elements of each plane to `value`, in place.

    One number stands for all four sides. `axes` are the planes' rows and columns.

    >>> image = np.ones((3, 4), np.uint8)
    >>> fill_inner_border(image, Border(top=1, right=2), 7)
    >>> image.tolist()
    [[7, 7, 7, 7], [1, 1, 7, 7], [1, 1, 7, 7]]
    """
    sides = tuple(border) if isinstance(border, tuple | list) else (border,) * 4
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise InputError("a border is filled in place, so it needs a writable numpy array")
    if len(sides) != 4 or not all(isinstance(n, int | np.integer) and n >= 0 for n in sides):
        raise InputError(f"a border is four widths, none negative; found {sides}")
    if not _are_plane(axes, array.ndim):
        raise InputError(f"axes {axes} are not two axes of shape {list(array.shape)}")
    if not holds(array.dtype, value):
        raise InputError(f"{array.dtype} cannot hold the border's value {value}")
    top, right, bottom, left = sides
    for axis, before, after in (axes[0], top, bottom), (axes[1], left, right):
        lines = array.swapaxes(0, axis)
        if before:
            lines[:before] = value
        if after:
            lines[-after:] = value


def holds(dtype: DType, value: Any) -> bool:
    """Whether `value` survives being stored as `dtype`, but for a float's rounding."""
    if dtype.kind not in "iu":
        return True
    bounds = np.iinfo(dtype)
    return bool(bounds.min <= value <= bounds.max and value == int(value))


def _are_plane(axes: tuple[int, int], rank: int) -> bool:
    return all(-rank <= axis < rank for axis in axes) and len({a % rank for a in axes}) == 2


@reg_populate("Custom:FillInnerBorder")
class FillInnerBorderParameter(OpParameter):
    """The planes are the height and width of a rank-4 tensor, else the last two axes."""

    top: NonNegative = 0
    right: NonNegative = 0
    bottom: NonNegative = 0
    left: NonNegative = 0
    value: float = 0.0

    @property
    def border(self) -> Border:
        return Border(self.top, self.right, self.bottom, self.left)


@reg_shape(FillInnerBorderParameter)
def bordered_shape(params: FillInnerBorderParameter, x: TensorSpec) -> TensorSpec:
    require(x.ndim >= 2, f"x must have rank 2 or more, found shape {list(x.shape)}")
    require_kind(x, "biuf")
    require(holds(x.dtype, params.value), f"value: {x.dtype} cannot hold {params.value}")
    return x.like()


@reg_kernel(FillInnerBorderParameter)
def bordered(params: FillInnerBorderParameter, x: Array) -> Array:
    y = x.copy()
    fill_inner_border(y, params.border, params.value, axes=IMAGE_AXES if x.ndim == 4 else (-2, -1))
    return y
