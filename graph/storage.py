"""A constant's bytes in the file, to and from its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from opulate.schema.dtypes import BOOL, FLOAT32, INT32, OBJECT, Array, DType, Shape, type_id_of
from opulate.schema.errors import ModelError, UnsupportedError
from opulate.schema.limits import current_limits

if TYPE_CHECKING:
    from opulate.graph.tensor import QuantParam


@dataclass(frozen=True, eq=False)
class Stored:
    raw: Array
    """Bytes, as a read-only view of the file."""
    compression: str = "NONE"
    """A member of WeightQuantCompressType."""
    is_huffman_coded: bool = False
    clusters: Array | None = None
    is_description: bool = False
    """Whether the bytes describe a tensor list, and hold no values."""


def is_compressed(stored: Stored, dtype: DType, quant: Sequence[QuantParam]) -> bool:
    """Odd widths are bit-packed even where the file says that nothing is compressed."""
    bits = quant[0].num_bits if quant and dtype.kind == "i" and dtype.itemsize <= 2 else 8
    return stored.compression != "NONE" or stored.is_huffman_coded or (bits < 16 and bits % 8 != 0)


def check(stored: Stored, shape: Shape, dtype: DType, quant: Sequence[QuantParam]) -> None:
    """All that can be checked without decoding."""
    if min(shape, default=0) < 0 and dtype != OBJECT:
        raise ModelError(f"a constant cannot have the negative shape {list(shape)}")
    needed = math.prod(shape) * dtype.itemsize
    if dtype != OBJECT and not is_compressed(stored, dtype, quant) and stored.raw.size != needed:
        raise ModelError(
            f"shape {list(shape)} of {dtype} has a size of {needed:,} bytes, "
            f"but its data has {stored.raw.size:,}"
        )
    if 0 in shape:
        current_limits().check_tensor(shape, dtype.itemsize)


def decode(stored: Stored, shape: Shape, dtype: DType, quant: Sequence[QuantParam]) -> Array:
    check(stored, shape, dtype, quant)
    if dtype == OBJECT:
        values = _decode_strings(stored.raw.tobytes(), shape)
    elif is_compressed(stored, dtype, quant):
        raise UnsupportedError(f"{stored.compression} compression cannot be decoded")
    elif dtype == BOOL and stored.raw.max(initial=0) > 1:
        values = (stored.raw != 0).reshape(shape)  # numpy misbehaves on other bytes than 0 and 1
    else:
        values = stored.raw.view(dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)
    values.flags.writeable = False
    return values


def as_storable(values: npt.ArrayLike) -> Array:
    """`values` as an array of a type that a model can hold."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ModelError(f"not an array: {error}") from None
    if array.dtype.kind in "SUO":
        texts = [t.encode() if isinstance(t, str) else t for t in np.array(values, object).flat]
        if not all(isinstance(text, bytes) for text in texts):
            raise ModelError(f"expected numbers or strings, found {type(values).__name__}")
        return np.array(texts, object).reshape(array.shape)
    if not isinstance(values, np.ndarray | np.generic):
        if array.dtype.kind == "f":
            array = array.astype(FLOAT32)
        elif array.dtype.kind == "i" and (array.astype(INT32) == array).all():
            array = array.astype(INT32)
    type_id_of(array.dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def encode(array: Array) -> Stored:
    if array.dtype == OBJECT:
        data = _encode_strings(list(array.flat))
    else:
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return Stored(np.frombuffer(data, np.uint8))


def _encode_strings(texts: list[bytes]) -> bytes:
    offsets = itertools.accumulate(map(len, texts), initial=4 * (len(texts) + 2))
    return np.array([len(texts), *offsets], "<i4").tobytes() + b"".join(texts)


def _decode_strings(data: bytes, shape: Shape) -> Array:
    count = int.from_bytes(data[:4], "little", signed=True)
    header = 4 * (count + 2)
    if count < 0 or header > len(data):
        raise ModelError(f"{len(data)} bytes cannot hold the offsets of {count} strings")
    offsets = np.frombuffer(data, "<i4", count + 1, 4).tolist()
    if offsets != sorted(offsets) or offsets[0] < header or offsets[-1] > len(data):
        raise ModelError(f"the offsets of its strings do not rise within its {len(data)} bytes")
    texts = np.array([data[start:end] for start, end in itertools.pairwise(offsets)], object)
    # Some files give the number of bytes as the shape.
    return (
        texts.reshape(shape) if math.prod(shape) == count and min(shape, default=0) >= 0 else texts
    )
