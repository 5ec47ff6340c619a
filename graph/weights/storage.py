"""A constant's bytes in the file, to and from its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from opulate.base.errors import ModelError, UnsupportedError
from opulate.base.limits import current_limits
from opulate.graph.weights import bitfields, entropy
from opulate.schema.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    OBJECT,
    Array,
    DType,
    Shape,
    other_meaning,
    type_id_of,
)

_BIT_FIELD_CODECS = ("NONE", "BITPACKING", "INDEXING", "SPARSE")


class QuantParam(NamedTuple):
    """One quantisation entry: of a whole tensor, or of one channel. The order is the schema's."""

    scale: float = 1.0
    zero_point: int = 0
    min: float = 0.0
    max: float = 0.0
    narrow_range: bool = True
    num_bits: int = 8
    inited: bool = False
    var_corr: float = 1.0
    mean_corr: float = 0.0
    dst_dtype: int = 32
    round_type: int = 1
    multiplier: int = 1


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
    return stored.compression != "NONE" or stored.is_huffman_coded or (0 < bits < 16 and bits != 8)


def check(stored: Stored, shape: Shape, dtype: DType, quant: Sequence[QuantParam]) -> None:
    """All that can be checked without decoding."""
    if min(shape, default=0) < 0 and dtype != OBJECT:
        raise ModelError(f"a constant cannot have the negative shape {list(shape)}")
    needed = math.prod(shape) * dtype.itemsize
    if dtype != OBJECT and not is_compressed(stored, dtype, quant) and stored.raw.size != needed:
        raise ModelError(
            f"shape {list(shape)} of {dtype} has a size of {needed:,} bytes, "
            f"but its data has {stored.raw.size:,}{other_meaning(dtype)}"
        )
    if is_compressed(stored, dtype, quant):
        _check_codec(stored, dtype, quant)
        current_limits().check("max_decompressed_bytes", needed, "its decompressed size in bytes")
    if 0 in shape or is_compressed(stored, dtype, quant):
        current_limits().check_tensor(shape, dtype.itemsize)


def _check_codec(stored: Stored, dtype: DType, quant: Sequence[QuantParam]) -> None:
    codec = "Huffman" if stored.is_huffman_coded else stored.compression
    is_small_integer = dtype.kind == "i" and dtype.itemsize <= 2
    if codec in _BIT_FIELD_CODECS:
        bits = quant[0].num_bits if quant else 0
        if not is_small_integer or not 1 <= bits <= 8 * dtype.itemsize:
            raise ModelError(f"{codec} compression cannot hold {dtype} with numBits {bits}")
    elif codec not in ("FSE", "FSE_INFER", "FSE_INT", "Huffman"):
        raise UnsupportedError(f"unknown compression {codec}; is the file from a newer schema?")
    elif not {"FSE_INT": is_small_integer, "Huffman": dtype == INT8}.get(codec, dtype.kind == "f"):
        raise ModelError(f"{codec} compression cannot hold {dtype}")


def _decompress(stored: Stored, count: int, dtype: DType, quant: Sequence[QuantParam]) -> Array:
    raw, codec = stored.raw, stored.compression
    if stored.is_huffman_coded:
        return entropy.decode_huffman(raw, count)
    if codec not in _BIT_FIELD_CODECS:
        return entropy.decode_fse(raw, count, dtype, holds_integers=codec == "FSE_INT")
    bits = quant[0].num_bits
    if codec == "INDEXING":
        return bitfields.decode_indexed(raw, count, bits, dtype)
    if codec == "SPARSE":
        return bitfields.decode_sparse(raw, count, bits, dtype, [q.zero_point for q in quant])
    return bitfields.unpack(raw, count, bits, dtype)


def decode(stored: Stored, shape: Shape, dtype: DType, quant: Sequence[QuantParam]) -> Array:
    check(stored, shape, dtype, quant)
    if dtype == OBJECT:
        values = _decode_strings(stored.raw.tobytes(), shape)
    elif is_compressed(stored, dtype, quant):
        values = _decompress(stored, math.prod(shape), dtype, quant).reshape(shape)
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
