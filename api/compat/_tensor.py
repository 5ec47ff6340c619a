"""An array with a name, a declared shape and a declared type."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import Enum

import numpy as np

from opulate.compat._checks import CallFailed, Setting, check_type, describe
from opulate.schema.dtypes import Array, DType, Shape


class DataType(Enum):
    UNKNOWN = 0
    BOOL = 30
    INT8 = 32
    INT16 = 33
    INT32 = 34
    INT64 = 35
    UINT8 = 37
    UINT16 = 38
    UINT32 = 39
    UINT64 = 40
    FLOAT16 = 42
    FLOAT32 = 43
    FLOAT64 = 44
    INVALID = 2**31 - 1


class Format(Enum):
    DEFAULT = -1
    NCHW = 0
    NHWC = 1
    NHWC4 = 2
    HWKC = 3
    HWCK = 4
    KCHW = 5
    CKHW = 6
    KHWC = 7
    CHWK = 8
    HW = 9
    HW4 = 10
    NC = 11
    NC4 = 12
    NC4HW4 = 13
    NCDHW = 15
    NWC = 16
    NCW = 17
    NDHWC = 18
    NC8HW8 = 19


def _data_type(dtype: DType) -> DataType:
    return DataType.__members__.get(dtype.name.upper(), DataType.UNKNOWN)


@dataclass
class TensorMeta:
    """What is known of an output before the model runs."""

    name: str = ""
    dtype: DataType = DataType.UNKNOWN
    shape: list[int] = field(default_factory=list)
    format: Format = Format.DEFAULT
    element_num: int = 0
    data_size: int = 0

    @classmethod
    def _of(cls, tensor: Tensor) -> TensorMeta:
        return cls(*(getattr(tensor, fact.name) for fact in fields(cls)))

    def __str__(self) -> str:
        return describe(**vars(self))


class Tensor:
    """An input or an output of `Model.predict`. `Tensor(other)` shares everything with `other`."""

    name = Setting("")
    dtype = Setting(DataType.FLOAT32)
    shape: Setting[list[int]] = Setting([], list[int])
    format = Setting(Format.NCHW)

    def __init__(
        self,
        tensor: Tensor | Array | None = None,
        shape: Sequence[int] | None = None,
        dtype: DataType | None = None,
        device: str | None = None,
    ) -> None:
        self._data: Array | None = None
        for name, value, kind in (
            ("tensor", tensor, (Tensor, np.ndarray)),
            ("shape", shape, list[int]),
            ("dtype", dtype, DataType),
            ("device", device, str),
        ):
            if value is not None:
                check_type(name, value, kind)
        if device is not None:
            warnings.warn(f"opulate keeps tensors on the CPU, not on {device}", stacklevel=2)
        if tensor is None:
            self.shape, self.dtype = list(shape or ()), dtype or DataType.FLOAT32
        else:
            self._take(tensor)
        if shape is not None and list(shape) != self.shape:
            raise TypeError(f"shape is {list(shape)}, but the data has {self.shape}")
        if dtype not in (None, self.dtype):
            raise TypeError(f"dtype is {dtype}, but the data is {self.dtype}")

    def _take(self, source: Tensor | Array) -> None:
        if isinstance(source, Tensor):
            self.__dict__ = source.__dict__
            return
        self.shape, self.dtype = list(source.shape), _data_type(source.dtype)
        if self.dtype == DataType.UNKNOWN:
            raise TypeError(f"a Tensor cannot hold {source.dtype}")
        self.set_data_from_numpy(source)

    @property
    def device(self) -> str:
        """The official word for the host's memory."""
        return "None:-1"

    @property
    def element_num(self) -> int:
        """0 while an extent is dynamic."""
        return math.prod(max(extent, 0) for extent in self.shape)

    @property
    def data_size(self) -> int:
        """In bytes."""
        if self.dtype in (DataType.UNKNOWN, DataType.INVALID):
            return 0
        return self.element_num * np.dtype(self.dtype.name.lower()).itemsize

    def set_data_from_numpy(self, numpy_obj: Array) -> None:
        """Take an array of this type and size. A contiguous one is not copied.

        It may have another shape, but not this one with its axes in another order.
        """
        check_type("numpy_obj", numpy_obj, np.ndarray)
        if _data_type(numpy_obj.dtype) != self.dtype:
            raise CallFailed(
                f"data type not equal! tensor {self.name!r} is {self.dtype}, "
                f"but the array is {numpy_obj.dtype}"
            )
        if numpy_obj.nbytes != self.data_size:
            raise CallFailed(
                f"data size not equal! tensor {self.name!r} has shape {self.shape}, "
                f"but the array has {list(numpy_obj.shape)}{self._resize_hint()}"
                f"{layout_cause(numpy_obj.shape, self.shape)}"
            )
        if is_scrambled(numpy_obj.shape, self.shape):
            raise CallFailed(
                f"an array of shape {list(numpy_obj.shape)} would have its values mixed up in "
                f"tensor {self.name!r} of shape {self.shape}"
                f"{layout_cause(numpy_obj.shape, self.shape) or '; transpose it first'}"
            )
        self._data = np.ascontiguousarray(numpy_obj)

    def get_data_to_numpy(self) -> Array:
        """The data itself, not a copy. Zeros until it is set."""
        if self._data is not None and self._data.dtype == object:
            return self._data
        if min(self.shape, default=0) < 0 or self.dtype in (DataType.UNKNOWN, DataType.INVALID):
            raise CallFailed(
                f"tensor {self.name!r} has no data: it is {self.dtype} "
                f"of shape {self.shape}{self._resize_hint()}"
            )
        if self._data is None:
            self._data = np.zeros(self.shape, self.dtype.name.lower())
        if self._data.size != self.element_num or _data_type(self._data.dtype) != self.dtype:
            raise CallFailed(
                f"tensor {self.name!r} has changed its shape or type since its data was set"
            )
        return self._data.reshape(self.shape)

    def _resize_hint(self) -> str:
        return "; call Model.resize first" if min(self.shape, default=0) < 0 else ""

    def __str__(self) -> str:
        return str(TensorMeta._of(self))


def layout_cause(given: Sequence[int], taken: Sequence[int]) -> str:
    """The end of a message, if `given` has its channels first where `taken` has them last."""
    has_planes = len(given) == len(taken) == 4 and given[1] == taken[3]
    if has_planes and (given[3] != taken[3] or is_nchw_of(given, taken)):
        return (
            "; this looks like NCHW for an NHWC input. Like MindSpore Lite 2.0, and unlike later "
            "releases, Converter makes an ONNX model's inputs NHWC: convert with "
            "input_format = Format.NCHW, or pass x.transpose(0, 2, 3, 1)"
        )
    return ""


def is_nchw_of(given: Sequence[int], taken: Sequence[int]) -> bool:
    """Whether `given` is the NHWC shape `taken` with its channels first, and its values moved."""
    is_moved = len(taken) == 4 and list(given) == [taken[axis] for axis in (0, 3, 1, 2)]
    return is_moved and is_scrambled(given, taken)


def is_scrambled(given: Sequence[int], taken: Sequence[int]) -> bool:
    """Whether two shapes have the same axes in another order. Those of extent 1 move nothing."""
    first, second = ([extent for extent in shape if extent != 1] for shape in (given, taken))
    return first != second and sorted(first) == sorted(second) and 0 not in first


def make_tensor(
    name: str, shape: Shape, dtype: DType, layout: str = "DEFAULT", data: Array | None = None
) -> Tensor:
    tensor = Tensor()
    tensor.name, tensor.shape, tensor.dtype = name, list(shape), _data_type(dtype)
    tensor.format = Format.__members__.get(layout, Format.DEFAULT)
    tensor._data = data
    return tensor
