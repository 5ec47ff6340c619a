"""Sequences whose length only a run can tell, held in a few tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Tensor
from opulate.schema.dtypes import INT32, Shape


@dataclass(frozen=True)
class Slices:
    """The parts into which `x` is split along an axis."""

    x: Tensor
    axis: int
    lengths: Tensor | None
    """None if every part has length 1."""
    keeps_axis: bool = True

    def length(self) -> Tensor:
        return emit.dim(self.lengths, 0) if self.lengths else emit.dim(self.x, self.axis)

    def at(self, position: Tensor) -> Tensor:
        if self.lengths is None:
            index = emit.unsqueeze(position, [0]) if self.keeps_axis else position
            return emit.gather(self.x, index, self.axis)
        stop = emit.gather(emit.cumsum(self.lengths, 0), position, 0)
        return emit.cut(self.x, self.axis, stop - emit.gather(self.lengths, position, 0), stop)

    def joined(self, axis: int, *, is_new: bool) -> Tensor:
        if is_new and not self.keeps_axis:
            return emit.move_axis(self.x, self.axis, axis)
        if is_new or not self.keeps_axis or emit.axis_of(self.x, axis) != self.axis:
            raise ConversionError("a split of open length can only be joined as it was split")
        return self.x


@dataclass(frozen=True)
class Packed:
    """Items of one rank, end to end. A dummy comes first, since a device takes no empty tensor."""

    elements: Tensor
    sizes: Tensor
    """A row for each item: its number of elements, then its shape."""
    shape: Shape
    """What all the items have in common, with -1 for any other extent."""

    @classmethod
    def of(cls, items: Sequence[Tensor], like: Tensor | Packed) -> Packed:
        """`like` has the type of the items, and a shape to allow for."""
        dtype = like.dtype if isinstance(like, Tensor) else like.elements.dtype
        shape = emit.known_shape(like) if isinstance(like, Tensor) else like.shape
        packed = cls(emit.const([0], dtype), emit.const(np.ones((1, 1 + len(shape)), INT32)), shape)
        for item in items:
            packed = packed.appended(item)
        return packed

    def appended(self, item: Tensor) -> Packed:
        extents = emit.dims(emit.with_rank(item, len(self.shape)))
        row = emit.unsqueeze(emit.vector([emit.product(extents), *extents]), [0])
        return Packed(
            emit.concat([self.elements, emit.reshape(item, [-1])], 0),
            emit.concat([self.sizes, row], 0),
            common_shape(self.shape, item.shape),
        )

    def length(self) -> Tensor:
        """Counted, since the official runtime's Shape is wrong for a tensor that a loop grows."""
        return emit.reduce("Sum", emit.gather(self.sizes, 0, 1) * 0 + 1, None) - 1

    def at(self, position: Tensor) -> Tensor:
        start = emit.gather(emit.cumsum(emit.gather(self.sizes, 0, 1), 0), position, 0)
        extents = self._extents(position)
        places = emit.arange(emit.product(extents)) + start
        return emit.reshape(emit.gather(self.elements, places, 0), extents)

    def joined(self, axis: int, *, is_new: bool) -> Tensor:
        elements, extents = emit.cut(self.elements, 0, 1, None), self._extents(emit.const(0))
        if is_new:
            return emit.move_axis(emit.reshape(elements, [self.length(), *extents]), 0, axis)
        axis = range(len(extents))[axis]
        before, after = extents[:axis], extents[axis + 1 :]
        if set(self.shape[:axis]) <= {1}:
            return emit.reshape(elements, [*before, -1, *after])
        # Each item is [outer, width, ...]. Its rows are picked so that `outer` comes first.
        outer, widths = emit.product(before), emit.gather(self.sizes, axis + 1, 1)
        widths = emit.cut(widths, 0, 1, None)
        ends = emit.cumsum(widths, 0)
        places = emit.arange(emit.reduce("Sum", widths, None))
        owners = emit.reduce("Sum", emit.cast(emit.unsqueeze(places, [1]) >= ends, INT32), [1])
        width, start = (emit.gather(x, owners, 0) for x in (widths, ends - widths))
        picks = emit.unsqueeze(emit.arange(outer), [1]) * width + (start * (outer - 1) + places)
        rows = emit.gather(emit.reshape(elements, [-1, emit.product(after)]), picks, 0)
        return emit.reshape(rows, [*before, -1, *after])

    def _extents(self, position: Tensor) -> list[Tensor]:
        row = emit.gather(self.sizes, position + 1, 0)
        return [
            emit.const(extent) if extent >= 0 else emit.gather(row, axis + 1, 0)
            for axis, extent in enumerate(self.shape)
        ]


def common_shape(a: Shape, b: Shape) -> Shape:
    return tuple(x if x == y else -1 for x, y in zip(a, b, strict=True))
