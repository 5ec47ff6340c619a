"""The weight codecs whose fields have fixed widths: bit packing, indexing and sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from opulate.base.errors import ModelError
from opulate.base.limits import current_limits
from opulate.schema.dtypes import Array, DType

_FIELDS_AT_ONCE = 1 << 16  # keeps the 64-bit temporaries small, and in the cache
_WIDEST_FIELD = 32


class _Fields:
    """Reads unsigned fields from a bit stream, most ("big") or least significant bit first."""

    def __init__(self, raw: Array, order: Literal["big", "little"]) -> None:
        self.is_big, self.size, self.position = order == "big", 8 * raw.size, 0
        padded = np.concatenate([raw, np.zeros(8, np.uint8)])
        # The eight bytes from each byte on, as one number: every field lies within one of them.
        self.windows: Array = np.ndarray(
            raw.size + 1, ">u8" if self.is_big else "<u8", padded, strides=(1,)
        )

    def take(self, count: int, width: int, dtype: npt.DTypeLike = np.uint16) -> Array:
        start, self.position = self.position, self.position + count * width
        if self.position > self.size:
            raise ModelError(
                f"its compressed data is cut short: {self.position:,} bits are needed, "
                f"but there are {self.size:,}"
            )
        fields = np.zeros(count, dtype)
        for first in range(0, count if width else 0, _FIELDS_AT_ONCE):
            block = fields[first : first + _FIELDS_AT_ONCE]
            at = start + width * np.arange(first, first + len(block), dtype=np.int64)
            shifts = 64 - width - (at & 7) if self.is_big else at & 7
            block[:] = self.windows[at >> 3] >> shifts.astype(np.uint64) & np.uint64(2**width - 1)
        return fields

    def number(self, width: int) -> int:
        return int(self.take(1, width, np.uint32)[0])

    def signed(self, count: int, width: int, dtype: DType) -> Array:
        """Fields that hold q + 2^(width - 1)."""
        fields = self.take(count, width)
        fields -= np.uint16(1 << width - 1)
        return fields.view(np.int16).astype(dtype, copy=False)

    def looked_up(self, count: int, width: int, dtype: DType) -> Array:
        """A table of values, and then `count` indices into it."""
        table = self.signed(self.number(width) or 1 << width, width, dtype)
        indices = self.take(count, (len(table) - 1).bit_length())
        if indices.max(initial=0) >= len(table):
            raise ModelError(f"its data refers to value {indices.max()} of a table of {len(table)}")
        values: Array = table[indices]
        return values


def unpack(raw: Array, count: int, bits: int, dtype: DType) -> Array:
    if bits == 4 and raw.size * 2 >= count:  # the usual width of large weights, many times faster
        pairs = raw[: -(-count // 2)].astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        fields = pairs.view(np.int8)[:count]
        fields -= 8
        return fields.astype(dtype, copy=False)
    return _Fields(raw, "little").signed(count, bits, dtype)


def decode_indexed(raw: Array, count: int, bits: int, dtype: DType) -> Array:
    return _Fields(raw, "big").looked_up(count, bits, dtype)


def decode_sparse(
    raw: Array, count: int, bits: int, dtype: DType, zero_points: Sequence[int]
) -> Array:
    """What is left out is the zero point of its run of the flat tensor, whatever the axis."""
    fields = _Fields(raw, "big")
    gap_bits, stored = fields.number(8), fields.number(32)
    if gap_bits > _WIDEST_FIELD or stored > count or count % len(zero_points):
        raise ModelError(
            f"sparse data with {stored:,} values, gaps of {gap_bits} bits and "
            f"{len(zero_points)} zero points does not fit {count:,} elements"
        )
    current_limits().check_tensor([stored], 8)
    values = fields.looked_up(stored, bits, dtype)
    ends = fields.take(stored, gap_bits, np.int64)
    ends += 1
    ends.cumsum(out=ends)
    if ends.max(initial=0) > count:
        raise ModelError(f"its sparse data reaches element {ends.max():,} of {count:,}")
    dense = np.array(zero_points, np.int64).astype(dtype).repeat(count // len(zero_points))
    ends -= 1
    dense[ends] = values
    return dense


def pack(integers: Array, bits: int) -> Array:
    """The inverse of `unpack`."""
    fields = (integers.astype(np.int32) + (1 << bits - 1)).astype("<u2").reshape(-1, 1)
    stream = np.unpackbits(fields.view(np.uint8), axis=1, count=bits, bitorder="little")
    packed = np.packbits(stream, bitorder="little")
    return np.pad(packed, (0, -packed.size % integers.itemsize))
