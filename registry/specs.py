"""`TensorSpec` and `Quantization`: what is known of a tensor before it is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from opulate.base.dims import JUDGE, Dim, is_static, symbol
from opulate.schema.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    OBJECT,
    UINT8,
    Array,
    DType,
    Shape,
)

DYNAMIC_INT8: DType = np.dtype([("q", "i1"), ("zero_point", "i2"), ("scale", "f4")], align=True)
"""int8 whose quantisation exists only at run time, so each element carries it along."""


_MOST_ELEMENTS = 32


def round_half_away(x: Array) -> Array:
    """The nearest whole number, with halves going away from zero."""
    # A full half would carry the float just below a half up to 1.
    half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return np.asarray(np.trunc(x + np.copysign(half, x)))


class ValueNeeded(Exception):
    """A shape rule cannot answer until the graph runs.

    It is then asked again, with the values of all inputs. If it raises this once more, because
    only the kernel's own work would tell, the shapes come from the kernel.
    """


def unknown_extent() -> int:
    """For a shape rule: an extent that depends on data. During a run, the rule must wait for it."""
    if JUDGE.get() is None:
        raise ValueNeeded
    return symbol()


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (q - zero_point) * scale: one pair for the tensor, or one per index of `axis`."""

    scale: Array
    zero_point: Array
    axis: int | None = None

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> Quantization:
        return cls(np.array([scale], np.float64), np.array([zero_point], np.int32))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return tuple(self.scale.tolist()), tuple(self.zero_point.tolist()), self.axis

    def aligned(self, per_channel: Array, rank: int) -> Array:
        """`per_channel`, shaped to broadcast against the tensor."""
        if self.axis is None:
            return per_channel.reshape(())
        return per_channel.reshape(-1, *[1] * (rank - 1 - self.axis % rank))

    def dequantize(self, q: Array) -> Array:
        steps = q.astype(FLOAT32) - self.aligned(self.zero_point, q.ndim).astype(FLOAT32)
        return np.asarray(steps * self.aligned(self.scale, q.ndim).astype(FLOAT32))

    def quantize(self, real: Array, dtype: npt.DTypeLike = INT8) -> Array:
        """Round halves away from zero, as MindSpore Lite does, and saturate. NaN counts as 0."""
        steps = np.nan_to_num(real / self.aligned(self.scale, real.ndim).astype(FLOAT32))
        q = round_half_away(np.asarray(steps)) + self.aligned(self.zero_point, real.ndim)
        bounds = np.iinfo(np.dtype(dtype).name)
        return np.asarray(q.clip(bounds.min, bounds.max)).astype(dtype)


@dataclass(frozen=True, eq=False, init=False)
class TensorSpec:
    """A tensor's shape and type, and its value if that is already known.

    Ahead of a run, an open extent is a `Dim`, which computes and compares as an int does.
    """

    shape: Shape
    dtype: DType
    value: Any = field(repr=False)
    quant: Quantization | None = field(repr=False)
    format: str = field(repr=False)
    """The file's layout label, such as "NHWC"."""
    elements: Array | None = field(repr=False)
    """For a piece of an open shape, which has no value yet: its elements, as ints and `Dim`s."""

    def __init__(
        self,
        shape: Any,
        dtype: npt.DTypeLike = FLOAT32,
        value: Any = None,
        quant: Quantization | None = None,
        format: str = "NHWC",
        elements: Array | None = None,
    ) -> None:
        self.__dict__.update(
            shape=tuple([n if isinstance(n, Dim) else int(n) for n in shape]),
            dtype=np.dtype(dtype),
            value=value,
            quant=quant,
            format=format,
            elements=elements,
        )

    @classmethod
    def of(cls, value: Any) -> TensorSpec:
        """The spec of a known value. One that is no array counts as a scalar object."""
        if isinstance(value, np.ndarray):
            return cls(value.shape, value.dtype, value)
        return cls((), OBJECT, value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        """Whether it has a value. Unlike asking for that, this widens no narrow weight."""
        return self.value is not None

    @property
    def is_quantized(self) -> bool:
        return self.quant is not None and self.dtype in (INT8, UINT8)

    def require_value(self) -> Array:
        """The value, for a shape rule whose answer depends on it."""
        if self.value is None:
            raise ValueNeeded
        value: Array = self.value
        return value

    @property
    def is_short(self) -> bool:
        """Whether it has a type and a size that a shape tensor may have."""
        is_index = self.dtype in (INT32, INT64, BOOL) and is_static(self.shape)
        return is_index and self.size <= _MOST_ELEMENTS

    def require_elements(self) -> Array:
        """Each element as an int or a `Dim`. One that depends on data is a new symbol."""
        if self.elements is not None:
            return self.elements
        if self.value is not None or not self.is_short:
            return self.require_value().astype(OBJECT)
        unknowns = [symbol(low=-math.inf) for _ in range(self.size)]
        return np.array(unknowns, OBJECT).reshape(self.shape)

    def holding(self, elements: Any) -> TensorSpec:
        """This spec with `elements`, which are its value if none is a `Dim`."""
        array = np.broadcast_to(np.array(elements, OBJECT), self.shape)
        if any(isinstance(element, Dim) for element in array.flat):
            return replace(self, value=None, elements=array)
        return self.with_value(array.astype(INT64).astype(self.dtype))

    def with_shape(self, shape: Any) -> TensorSpec:
        return TensorSpec(shape, self.dtype, self.value, self.quant, self.format, self.elements)

    def like(self, shape: Any = None, dtype: npt.DTypeLike | None = None) -> TensorSpec:
        """The spec of a result with this shape and type, except as given."""
        return TensorSpec(
            self.shape if shape is None else shape, self.dtype if dtype is None else dtype
        )

    def with_value(self, value: Any) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, value, self.quant, self.format)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
