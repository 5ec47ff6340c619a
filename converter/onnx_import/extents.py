"""Shapes whose extents, or even whose rank, may be unknown until the model runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from opulate.converter.onnx_import.errors import Malformed
from opulate.schema.dtypes import Shape


class Dynamic(int):
    """An extent that only a run will tell. It reads as -1, but equals nothing except itself."""

    def __new__(cls) -> Dynamic:
        return super().__new__(cls, -1)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)


def as_extent(extent: int) -> int:
    """A plain -1 becomes an unknown of its own."""
    return extent if isinstance(extent, Dynamic) else Dynamic() if extent < 0 else int(extent)


def size_of(shape: Sequence[int] | None) -> int | None:
    if shape is not None and 0 in shape:
        return 0
    return None if shape is None or min(shape, default=0) < 0 else math.prod(shape)


def broadcast(*shapes: Shape | None) -> Shape | None:
    known = [shape[::-1] for shape in shapes if shape is not None]
    result = []
    for column in itertools.zip_longest(*known, fillvalue=1):
        static = {extent for extent in column if extent >= 0} - {1}
        if len(static) > 1:
            listed = " and ".join(str(list(shape[::-1])) for shape in known)
            raise Malformed(f"the shapes {listed} do not broadcast")
        candidates = static or set(column) - {1} or {1}
        result.append(candidates.pop() if len(candidates) == 1 else -1)
    return tuple(result[::-1]) if len(known) == len(shapes) else None


def replaced(shape: Shape | None, axis: int, *extents: int) -> Shape | None:
    return None if shape is None else (*shape[:axis], *extents, *shape[axis + 1 :])


def quotient(whole: Sequence[int], part: Sequence[int]) -> int:
    """The extent that makes up the size of `whole`, as dynamic extents cancel."""
    left = [e for e in whole if e < 0]
    for extent in part:
        if extent < 0 and extent not in left:
            return Dynamic()
        if extent < 0:
            left.remove(extent)
    above, below = (math.prod(e for e in shape if e >= 0) for shape in (whole, part))
    if not left and below:
        return above // below
    return left[0] if len(left) == 1 and above == below else Dynamic()
