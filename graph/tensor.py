"""`Tensor`: an input, a constant, or the result of a node."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from opulate.base.errors import InputError, Undetermined, located
from opulate.graph.arithmetic import Arithmetic
from opulate.graph.weights import storage
from opulate.graph.weights.storage import QuantParam, Stored
from opulate.schema.dtypes import FLOAT32, INT32, OBJECT, UNRANKED, Array, DType, Shape


@dataclass(eq=False, repr=False)
class Tensor(Arithmetic):
    """Nodes refer to tensors by identity, so names may be empty or repeated.

    While a graph is being built, Python's operators on tensors add nodes to it.
    """

    name: str = ""
    shape: Shape = ()
    """-1 where dynamic. Shape and type of a computed tensor are only hints."""
    dtype: DType = FLOAT32
    format: str = field(default="NHWC", kw_only=True)
    """A layout label, which never moves data."""
    quant: tuple[QuantParam, ...] = field(default=(), kw_only=True)
    stored: Stored | None = field(default=None, kw_only=True)
    """The file's bytes for `data`, perhaps compressed."""
    _wire: dict[str, Any] = field(default_factory=dict, init=False)
    """Fields that mean nothing to opulate, kept so that saving loses nothing."""

    _error_field = "tensor"

    def __post_init__(self) -> None:
        self.shape = tuple(map(int, self.shape))
        self.dtype = np.dtype(self.dtype)

    @classmethod
    def constant(
        cls, data: npt.ArrayLike, name: str = "", *, quant: Iterable[QuantParam] = ()
    ) -> Tensor:
        """A constant that holds a copy of `data`. Python numbers become float32 or int32."""
        tensor = cls(name)
        tensor.data = data
        tensor.quant = tuple(quant)
        return tensor

    @classmethod
    def of(cls, array: Array, *, quant: Iterable[QuantParam] = ()) -> Tensor:
        """A constant in the memory of `array`, which may be of any type and must not change."""
        if array.dtype.kind in "OSU":
            return cls.constant(array)
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls("", array.shape, array.dtype, quant=tuple(quant), stored=Stored(raw))

    @property
    def ndim(self) -> int:
        if self.shape == UNRANKED:
            raise Undetermined(f"the rank of {self} is known only at run time")
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.stored is not None and not self.stored.is_description

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def data(self) -> Array | None:
        """A constant's values, read-only: decompressed, but not dequantised.

        Assigning replaces the values, shape and type, except that Python numbers and 64-bit
        arrays take the old type if they fit it. A quantised tensor takes no other type:
        `Model.real_values` and `set_real_values` deal in what its integers stand for.
        """
        if self.stored is None or self.stored.is_description:
            return None
        with located(self):
            return storage.decode(self.stored, self.shape, self.dtype, self.quant)

    @data.setter
    def data(self, values: npt.ArrayLike) -> None:
        with located(self):
            array = storage.as_storable(values)
            if self.is_constant and (array.itemsize == 8 or not hasattr(values, "dtype")):
                array = fitted(array, self.dtype)
            stored = storage.encode(array)
        if self.is_constant and array.dtype != self.dtype:
            self._refuse_if_scaled(array.dtype)
        elif self.stored is not None:
            stored = replace(stored, clusters=self.stored.clusters)
        self.stored = stored
        if array.dtype != self.dtype:
            self.quant = ()
            self._wire.pop("dataType", None)
        # The new bytes are not packed, and a reader would take any other width to mean they are.
        bits = 8 * array.dtype.itemsize
        self.quant = tuple(entry._replace(num_bits=bits) for entry in self.quant)
        self.shape, self.dtype = array.shape, array.dtype
        self._wire.pop("nodeType", None)

    def _refuse_if_scaled(self, new: DType) -> None:
        if has_scale(self) or is_clustered(self):
            raise InputError(
                f"{self} is quantised: its `data` is raw {self.dtype}, and assigning {new} would "
                "drop the scale; use `model.real_values` and `model.set_real_values`, or set its "
                "`stored` to None first to replace it outright"
            )

    def __str__(self) -> str:
        return f"tensor {self.name!r}" if self.name else "an unnamed tensor"

    def __repr__(self) -> str:
        dtype = "object" if self.dtype == OBJECT else self.dtype
        kind = ", constant" if self.is_constant else ""
        return f"Tensor({self.name!r}, {dtype}{list(self.shape)}{kind})"


def has_scale(tensor: Tensor) -> bool:
    """Whether `tensor` holds integers that stand for reals. Old files put blank entries on all."""
    if not tensor.quant or tensor.dtype.kind not in "iu":
        return False
    is_blank = len(tensor.quant) == 1 and tensor.quant[0][:2] == (1, 0)
    return tensor.dtype.itemsize == 1 or not is_blank


def is_clustered(tensor: Tensor) -> bool:
    """Whether `tensor` holds indices into a table of reals."""
    has_table = tensor.stored is not None and tensor.stored.clusters is not None
    return has_table and not tensor.quant and tensor.dtype == np.int8


def checked_shape(extents: Any) -> Shape:
    """A shape that a person gave, in which None is a dynamic extent too."""
    try:
        shape = tuple(-1 if extent is None else operator.index(extent) for extent in extents)
        if all(abs(extent) < 1 << 31 for extent in shape):
            return shape
    except TypeError:
        pass
    raise InputError(f"expected a shape of whole numbers that fit 32 bits, found {extents!r}")


def narrowed(values: npt.ArrayLike) -> Array:
    """`values` with float64 as float32, and int64 as int32 if they fit."""
    array = storage.as_storable(values)
    narrow = {"float64": FLOAT32, "int64": INT32}.get(array.dtype.name)
    return array if narrow is None else fitted(array, narrow)


def fitted(array: Array, dtype: DType) -> Array:
    """`array` as `dtype`, unless that would lose more than a float's last digits."""
    if array.dtype.kind not in "iuf" or dtype.kind not in "iuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind == "f":
        fits = np.array_equal(np.isfinite(converted), np.isfinite(array))
    else:
        fits = array.dtype.kind != "f" and np.array_equal(converted, array)
    return converted if fits else array
