"""A tensor of the ONNX graph that is being written."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from opulate.kernels.checks import checked_axis
from opulate.registry import Quantization, TensorSpec
from opulate.schema.dtypes import Array, DType, Shape
from opulate.schema.errors import ConversionError

if TYPE_CHECKING:
    from opulate.converter.onnx_export.graph import OnnxGraph

INT64: DType = np.dtype(np.int64)

Extent: TypeAlias = "int | Value"
"""A number that is known now, or else an int64 scalar that the graph computes."""


class Packed(NamedTuple):
    """The smaller form in which a float constant is kept."""

    stored: Array
    quant: Quantization | None
    is_qdq: bool = False
    """Whether its readers are quantised too, so that a runtime may compute with the integers."""
    shift: Array | None = None
    """What is added to each channel after scaling."""


@dataclass(eq=False)
class Value:
    """Arithmetic on values adds nodes. `//` truncates, as ONNX does."""

    graph: OnnxGraph = field(repr=False)
    dtype: DType
    dims: Shape | None
    """-1 for a dynamic extent; None if even the rank is dynamic."""
    data: Array | None = field(default=None, repr=False)
    """A constant's values."""
    packed: Packed | None = field(default=None, repr=False)
    transposes: tuple[Value, tuple[int, ...]] | None = field(default=None, repr=False)
    """The value and the permutation of which this is the transpose."""
    real: Value | None = field(default=None, repr=False)
    """What these integers stand for, if their scale exists only at run time."""
    label: str = ""

    __array_ufunc__ = None  # numpy's operators then defer to these

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise ConversionError("the rank of an input is not known until the model runs")
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and -1 not in self.dims

    @property
    def size(self) -> int:
        """-1 if dynamic."""
        return math.prod(self.shape) if self.is_static else -1

    @property
    def spec(self) -> TensorSpec:
        """For the methods of parameter classes, which can tell little from a dynamic one."""
        return TensorSpec(self.shape, self.dtype, self.data)

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.ndim)

    def integers(self, name: str) -> list[int]:
        """The elements of an operand that ONNX takes only as a constant."""
        if self.data is None:
            raise ConversionError(f"ONNX needs a constant for {name}, but it comes at run time")
        return [int(item) for item in self.data.flat]

    def integer(self, name: str) -> int:
        (item,) = self.integers(name)
        return item

    def require_static(self, name: str) -> Shape:
        if not self.is_static:
            raise ConversionError(f"{name} must have a fixed shape, found {list(self.shape)}")
        return self.shape

    def __add__(self, other: Any) -> Value:
        return self if _is(other, 0) else self.graph.op("Add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.__add__(other)

    def __sub__(self, other: Any) -> Value:
        return self if _is(other, 0) else self.graph.op("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self if _is(other, 1) else self.graph.op("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.__mul__(other)

    def __truediv__(self, other: Any) -> Value:
        return self if _is(other, 1) else self.graph.op("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.graph.op("Div", other, self)

    __floordiv__ = __truediv__
    __rfloordiv__ = __rtruediv__

    def __neg__(self) -> Value:
        return self.graph.op("Neg", self)

    def __lt__(self, other: Any) -> Value:
        return self.graph.op("Less", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.graph.op("Greater", self, other)


def _is(operand: object, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number
