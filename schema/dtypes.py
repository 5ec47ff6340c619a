"""The type ids of tensors, and the numpy types that stand for them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opulate.base.errors import ModelError

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

UNRANKED: Shape = (-2,)
"""The shape of a tensor of which not even the rank is known."""

STRING_ID = 12
TENSOR_LIST_ID = 17

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
OBJECT: DType = np.dtype(object)
"""Strings (as `bytes` elements), and values that are no arrays, such as tensor lists."""

_NAMES = {
    30: "bool",
    32: "int8",
    33: "int16",
    34: "int32",
    35: "int64",
    37: "uint8",
    38: "uint16",
    39: "uint32",
    40: "uint64",
    42: "float16",
    43: "float32",
    44: "float64",
    47: "complex64",
    48: "complex128",
    STRING_ID: "object",
}
_IDS = {np.dtype(name): type_id for type_id, name in _NAMES.items()}
# Read but never written: int, uint and float without a width.
_DTYPES: dict[int, DType] = {
    type_id: np.dtype(name)
    for type_id, name in (
        _NAMES | {31: "int32", 36: "uint32", 41: "float32", TENSOR_LIST_ID: "object"}
    ).items()
}

# Releases renumbered the ids above 44, and a file does not say which numbering it has.
_UNSTABLE = {
    45: "bfloat16 in later MindSpore releases, and double in earlier ones",
    46: "an 8-bit float in later MindSpore releases",
    49: "double or complex128 in later MindSpore releases",
    51: "complex64 in later MindSpore releases",
    52: "complex128 in later MindSpore releases",
}
_ALSO_MEANS = {47: "an 8-bit float", 48: "an 8-bit float or complex64"}


def other_meaning(dtype: DType) -> str:
    """To end a message about `dtype`: what else its id stands for, if anything."""
    type_id = _IDS.get(dtype)
    if type_id not in _ALSO_MEANS:
        return ""
    return f"; in later MindSpore releases its data type {type_id} is {_ALSO_MEANS[type_id]}"


def dtype_of(type_id: int) -> DType:
    if type_id in _UNSTABLE:
        raise ModelError(
            f"data type {type_id} is {_UNSTABLE[type_id]}; opulate does not read it, so convert "
            "the source model again with float32 or float16"
        )
    if type_id not in _DTYPES:
        raise ModelError(f"unknown data type {type_id}")
    return _DTYPES[type_id]


def type_id_of(dtype: npt.DTypeLike) -> int:
    try:
        return _IDS[np.dtype(dtype).newbyteorder("=")]
    except (KeyError, TypeError):
        raise ModelError(f"a .ms model has no data type for {dtype!r}") from None


def computed_as(dtype: DType) -> DType:
    """The type in which values stored as `dtype` are computed: float16 is only for storage."""
    return FLOAT32 if dtype == np.float16 else dtype
