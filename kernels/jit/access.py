"""Strided addressing: how compiled code finds the elements of a numpy view.

Kernels see every array as (rows..., pixels, columns). Rows go through a table of offsets, so any
number of outer axes, with any strides, costs one lookup and no new code.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Literal, TypeAlias

import numpy as np

from opulate.kernels.common.views import is_open, merged, table
from opulate.kernels.jit.ir import BYTES, FLOAT, I8, I32, Function, Lanes, Operand, Value
from opulate.schema.dtypes import INT32, Array, Shape

Arguments: TypeAlias = dict[str, "int | Array"]

ELEMENTS = {"float32": FLOAT, "int32": I32, "int8": I8, "uint8": I8, "bool": I8}
"""The types that kernels read and write. In registers, bytes are widened to int32."""

MAX_OFFSET = 2**31 - 1

Tail: TypeAlias = int | None
"""The elements after the last whole vector. None if that is known only at run time."""


def tail_of(extent: int, lanes: int) -> Tail:
    return None if is_open(rest := extent % lanes) else rest


def offsets(shape: Shape, strides: Shape) -> Array:
    """The distance in bytes of each index of `shape` from the first, in row-major order."""
    axes = merged(shape, strides) if is_open(*shape, *strides) else zip(shape, strides, strict=True)
    numbers = list(itertools.chain(*axes))
    return table((math.prod(shape),), INT32, _table if is_open(*numbers) else _kept_table, *numbers)


def _table(*numbers: int) -> Array:
    """`numbers` are each axis's extent and stride in turn."""
    axes = list(zip(numbers[::2], numbers[1::2], strict=True))
    if sum(abs((extent - 1) * stride) for extent, stride in axes) > MAX_OFFSET:
        raise OverflowError(f"the offsets of extents and strides {axes} do not fit 32 bits")
    steps = [np.arange(extent, dtype=INT32) * stride for extent, stride in axes if extent != 1]
    return reduce(np.add.outer, steps).ravel() if steps else np.zeros(1, INT32)


@lru_cache(maxsize=256)
def _kept_table(*numbers: int) -> Array:
    return _table(*numbers)


def row_offsets(view: Array, inner_axes: int) -> Array:
    """The table for all but the last `inner_axes` of `view`."""
    outer = view.ndim - inner_axes
    return offsets(view.shape[:outer], view.strides[:outer])


@dataclass(frozen=True)
class Access:
    """What the code for one array depends on. Its address and strides are run-time arguments."""

    name: str
    dtype: str
    varies_by_row: bool
    varies_by_pixel: bool
    columns: Literal["adjacent", "equal", "strided"]

    @classmethod
    def of(cls, name: str, view: Array, arguments: Arguments) -> Access:
        """Describe `view`, and add what its code will ask for to `arguments`."""
        *rows, pixel, column = (
            0 if (n == 1) is True else s for n, s in zip(view.shape, view.strides, strict=True)
        )
        arguments[name] = view
        if any(rows):
            arguments[f"{name}.rows"] = row_offsets(view, 2)
        if pixel:
            arguments[f"{name}.pixel"] = pixel
        if column == view.itemsize:
            return cls(name, view.dtype.name, any(rows), bool(pixel), "adjacent")
        if column:
            arguments[f"{name}.column"] = column
        return cls(name, view.dtype.name, any(rows), bool(pixel), "strided" if column else "equal")

    def at(self, f: Function, row: Operand, pixel: Operand = 0) -> Value:
        """The address of a pixel's first column."""
        address = f.pointer(self.name)
        if self.varies_by_row:
            address += f.pointer(f"{self.name}.rows")[row]
        if self.varies_by_pixel:
            address += f.integer(f"{self.name}.pixel") * pixel
        return address

    def load(self, pixel: Value, column: Value, valid: Lanes) -> Value:
        f, element = pixel.f, ELEMENTS[self.dtype]
        if self.columns == "adjacent":
            return load_lanes(pixel + column * BYTES[element], self.dtype, valid)
        if self.columns == "equal":
            return _widened(pixel.load(element, is_fixed=True), self.dtype).splat(f.lanes)
        stride, vector = f.integer(f"{self.name}.column"), f.vector(0, element)
        for lane, step in _steps(valid, f.lanes):
            vector = vector.with_lane(lane, (pixel + (column + step) * stride).load(element))
        return _widened(vector, self.dtype)

    def store(self, pixel: Value, column: Value, value: Value, valid: Lanes) -> None:
        element = ELEMENTS[self.dtype]
        value = value.convert(FLOAT if element == FLOAT else I32).convert(element)
        if self.columns != "strided":
            (pixel + column * BYTES[element]).store(value, valid)
            return
        stride = pixel.f.integer(f"{self.name}.column")
        for lane, step in reversed(_steps(valid, pixel.f.lanes)):
            (pixel + (column + step) * stride).store(value.shuffle([lane]))


def _steps(valid: Lanes, lanes: int) -> list[tuple[int, Operand]]:
    """Each lane and the column that it goes with. Spare lanes repeat the last column."""
    if isinstance(valid, Value):
        return [(lane, (valid - 1).at_most(lane)) for lane in range(lanes)]
    return [(lane, lane) for lane in range(valid)]


def load_lanes(address: Value, dtype: str, valid: Lanes) -> Value:
    """A vector of a kernel's input."""
    return _widened(address.load(ELEMENTS[dtype], address.f.lanes, valid, is_fixed=True), dtype)


def load_vectors(address: Value, scalar: str, count: int) -> list[Value]:
    """So many whole vectors, one after the other."""
    lanes = address.f.lanes
    return [(address + v * BYTES[scalar] * lanes).load(scalar, lanes) for v in range(count)]


def load_floats(address: Value, dtype: str, valid: Lanes) -> Value:
    return load_lanes(address, dtype, valid).convert(FLOAT)


def _widened(value: Value, dtype: str) -> Value:
    if dtype == "bool":  # numpy takes any byte but 0 for true
        return value.differs(0).convert(I32, unsigned=True)
    return value if dtype == "float32" else value.convert(I32, unsigned=dtype == "uint8")


def vectors(
    f: Function, start: Operand, stop: Operand, tail: Tail
) -> Iterator[tuple[Value, Lanes]]:
    """Yields a column and its valid lanes twice: in a loop of whole vectors, then for the rest.

    `start` is a multiple of the lanes. `stop` is one too, or exceeds one by `tail`.
    """
    whole = f.index(stop) & -f.lanes
    with f.loop(start, whole, f.lanes) as column:
        yield column, f.lanes
    if tail != 0:
        with f.when(whole < stop):
            yield whole, tail or f.index(stop) - whole
