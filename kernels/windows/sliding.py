"""The geometry of a kernel that slides over the height and width of an NHWC image."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator

from opulate.base.dims import maximum
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import NonNegative, Positive, require
from opulate.kernels.common.views import strided
from opulate.kernels.windows.access import AccessWindow
from opulate.kernels.windows.border import IMAGE_AXES, fill_inner_border
from opulate.kernels.windows.window import Window
from opulate.registry import Border
from opulate.schema.dtypes import Array, Shape

Pair: TypeAlias = tuple[int, int]
"""Height and width."""
PadMode: TypeAlias = Literal["PAD", "SAME", "VALID"]


def counted(count: int, *, if_empty: tuple[int, ...] | None = None) -> BeforeValidator:
    """Checks the length of a vector, which pydantic would report as a missing element."""

    def check(values: Any) -> Any:
        if not len(values) and if_empty is not None:
            return if_empty
        if len(values) != count:
            raise ValueError(f"should have {count} values")
        return values

    return BeforeValidator(check)


PositivePair: TypeAlias = Annotated[tuple[Positive, Positive], counted(2)]
Pads: TypeAlias = Annotated[
    tuple[NonNegative, NonNegative, NonNegative, NonNegative], counted(4, if_empty=(0, 0, 0, 0))
]
"""Top, bottom, left, right: the file's order, which is not a `Border`'s."""


def without_stale_pads(fields: Any, name: str) -> Any:
    """`fields`, less the pads that SAME ignores and that converters leave as anything."""
    is_same = isinstance(fields, dict) and fields.get("pad_mode") == "SAME"
    return {key: value for key, value in fields.items() if key != name} if is_same else fields


def span_of(kernel: Pair, dilation: Pair) -> Pair:
    """How far a dilated kernel reaches."""
    return (kernel[0] - 1) * dilation[0] + 1, (kernel[1] - 1) * dilation[1] + 1


@dataclass(frozen=True)
class Sliding:
    """Along each axis, tap k of output o reads input `o * stride + k * dilation - pad before`."""

    input_size: Pair
    output_size: Pair
    kernel: Pair
    stride: Pair
    dilation: Pair
    pads: Border

    @classmethod
    def over(
        cls,
        x_shape: Shape,
        kernel: Pair,
        stride: Pair,
        dilation: Pair = (1, 1),
        *,
        pads: tuple[int, int, int, int] | None,
        round_up: bool = False,
        least: int = 0,
    ) -> Sliding:
        """`pads` are top, bottom, left and right, or None for SAME.

        A kernel that does not fit along an axis gives `least` outputs; 0 makes that an error.
        """
        size, span = (x_shape[1], x_shape[2]), span_of(kernel, dilation)
        sides, output = [], []
        for axis in range(2):
            if pads is None:
                count = -(-size[axis] // stride[axis])
                excess = maximum((count - 1) * stride[axis] + span[axis] - size[axis], 0)
                sides.append((excess // 2, excess - excess // 2))
            else:
                before, after = pads[2 * axis : 2 * axis + 2]
                room = before + size[axis] + after - span[axis]
                count = maximum((room + round_up * (stride[axis] - 1)) // stride[axis] + 1, least)
                require(
                    (count > 0) | (size[axis] == 0),
                    f"the kernel spans {span[0]}x{span[1]}, more than the "
                    f"{size[0]}x{size[1]} input with its pads {list(pads)}",
                )
                sides.append((before, after))
            output.append(count)
        (top, bottom), (left, right) = sides
        border = Border(top, right, bottom, left)
        return cls(size, (output[0], output[1]), kernel, stride, dilation, border)

    @property
    def span(self) -> Pair:
        return span_of(self.kernel, self.dilation)

    @cached_property
    def border(self) -> Border:
        """What the kernel reads around the input: the pads that it reaches, and CEIL's overhang."""
        access = AccessWindow(
            height=self.span[0],
            width=self.span[1],
            y=-self.pads.top,
            x=-self.pads.left,
            scale_y=self.stride[0],
            scale_x=self.stride[1],
        )
        return access.needed_border(Window.over(self.output_size), self.input_size)

    def output_shape(self, batch: int, channels: int) -> Shape:
        return batch, *self.output_size, channels

    def bordered_shape(self, batch: int, channels: int) -> Shape:
        (height, width), (top, right, bottom, left) = self.input_size, self.border
        return batch, top + height + bottom, left + width + right, channels

    def with_border(self, x: Array, value: Any = 0) -> Array:
        """`x` inside its border, for a kernel to which no plan has given room around it."""
        if not any(self.border):
            return x
        shape = self.bordered_shape(x.shape[0], x.shape[3])
        current_limits().check_tensor(shape, x.itemsize)
        bordered = np.empty(shape, x.dtype)
        self.inside(bordered)[...] = x
        fill_inner_border(bordered, self.border, value, axes=IMAGE_AXES)
        return bordered

    def inside(self, bordered: Array) -> Array:
        (height, width), (top, _, _, left) = self.input_size, self.border
        return bordered[:, top : top + height, left : left + width]

    def taps(self, x: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap's row and column, and the pixel that it reads for each output."""
        if all(self.output_size):
            patches = self.patches(self.with_border(x))
            for row, column in np.ndindex(self.kernel):
                yield (row, column), patches[:, :, :, row, column]

    def along(self, axis: int, bordered: Array) -> Array:
        """The taps of one axis, 0 for rows and 1 for columns, as a view [tap, ...].

        The other axes are those of `bordered`, except that this one counts outputs.
        """
        at, count = bordered.ndim - 3 + axis, self.output_size[axis]
        assert (count - 1) * self.stride[axis] + self.span[axis] <= bordered.shape[at]
        shape, strides, step = list(bordered.shape), list(bordered.strides), bordered.strides[at]
        shape[at], strides[at] = count, step * self.stride[axis]
        shape, strides = [self.kernel[axis], *shape], [step * self.dilation[axis], *strides]
        return strided(bordered, shape, strides)

    def patches(self, bordered: Array) -> Array:
        """What each output reads, as a view [batch, row, column, tap row, tap column, channel]."""
        return self.along(0, self.along(1, bordered)).transpose(2, 3, 4, 0, 1, 5)
