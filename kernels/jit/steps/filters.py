"""A convolution's filters, packed for the kernel that suits them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from opulate.base.sizes import pinned
from opulate.kernels.common.views import along, is_open
from opulate.kernels.jit import gemm, stencil
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.finish import Finish
from opulate.kernels.jit.provider import require_addressable
from opulate.kernels.jit.steps.weighted import Weighted
from opulate.kernels.plan import Launch
from opulate.kernels.windows.sliding import Sliding
from opulate.registry import Border, TensorSpec
from opulate.schema.dtypes import Array


@dataclass(frozen=True)
class Filters:
    """For a stencil if each channel has one filter of its own, or else for matrix products."""

    packed: Array | gemm.Right
    group: int

    @classmethod
    def of(
        cls, node: Weighted, group: int, taps: tuple[slice, slice] = (slice(None),) * 2
    ) -> Filters:
        return node.packed(repr(taps), partial(cls._pack, node, group, taps))

    @classmethod
    def _pack(cls, node: Weighted, group: int, taps: tuple[slice, slice]) -> Filters:
        is_depthwise = node.x.shape[3] == node.site.outputs[0].shape[3] == group > 1
        if is_depthwise and node.can_sum_in_floats:
            filters = node.filters()[:, taps[0], taps[1]]
            if filters.shape[2] <= stencil.WIDEST:
                return cls(stencil.pack_taps(filters[..., 0], node.initial(filters)), group)
        return cls(node.right(group, taps), group)

    def arrange(self, images: Array) -> Array:
        """A result, as the kernel walks it."""
        is_product = isinstance(self.packed, gemm.Right)
        return self._by_group(images)[..., None, :] if is_product else images

    def launch(
        self, patches: Array, finish: Finish, arguments: Arguments, scratch: Array
    ) -> Launch:
        if not isinstance(self.packed, gemm.Right):
            return stencil.stencil_launch("weighted", patches, self.packed, finish, arguments)
        left = gemm.Left.of(self._by_group(patches), tap_axes=2)
        return gemm.gemm_launch(left, self.packed, finish, arguments, scratch)

    def _by_group(self, array: Array) -> Array:
        return np.moveaxis(array.reshape(*array.shape[:-1], self.group, -1, copy=False), -2, 0)


def checked_border(x: TensorSpec, *slidings: Sliding) -> Border:
    """The border that all of `slidings` need, if `x` can still be addressed with it."""
    border = reduce(Border.union, map(_fixed_border, slidings))
    batch, height, width, channels = x.shape
    pixels = batch * (border.top + height + border.bottom) * (border.left + width + border.right)
    require_addressable(pixels * channels * x.dtype.itemsize)
    return border


def _fixed_border(sliding: Sliding) -> Border:
    """One that is enough at every size, where the kernel's own depends on the image's parity."""
    rows, columns = (
        span // 2 + step - 1 for span, step in zip(sliding.span, sliding.stride, strict=True)
    )
    return Border(*map(_at_most, sliding.border, (rows, columns, rows, columns)))


def _at_most(side: int, usual: int) -> int:
    return usual if is_open(side) and side <= usual else pinned(side)


def from_corner(bordered: Array, border: Border, sliding: Sliding) -> Array:
    """The part of an image within `border` that starts at the kernel's first tap."""
    rows = along(bordered, 1, top := border.top - sliding.pads.top, bordered.shape[1] - top)
    return along(rows, 2, left := border.left - sliding.pads.left, bordered.shape[2] - left)
