"""FarmHash's Fingerprint64, which the text operators' trained tables are keyed by."""

from __future__ import annotations

import struct
from typing import TypeVar

from opulate.schema.dtypes import Array

Word = TypeVar("Word", int, Array)
"""64 bits, or an array of them. Sums may run over as Python ints: a shift right masks first."""

_MASK = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_SEED = 81


def fingerprint(data: bytes) -> int:
    size = len(data)
    if size > 64:
        return _of_blocks(data)
    if size > 16:
        return _of_few_words(data)
    if size >= 8:
        return fingerprint_of_ends(_word(data, 0), _word(data, -8), size)
    if size >= 4:
        head, tail = (int.from_bytes(part, "little") for part in (data[:4], data[-4:]))
        return _combine(size + (head << 3), tail, _K2 + 2 * size)
    if size:
        y, z = data[0] + (data[size // 2] << 8), size + (data[-1] << 2)
        return _mix(y * _K2 ^ z * _K0) * _K2 & _MASK
    return _K2


def fingerprint_of_ends(head: Word, tail: Word, size: int) -> Word:
    """The fingerprint of 8 to 16 bytes, given their first and last eight."""
    factor, a = _K2 + 2 * size, head + _K2
    u: Word = _rotate(tail, 37) * factor + a
    v: Word = (_rotate(a, 25) + tail) * factor
    return _combine(u, v, factor)


def _of_few_words(data: bytes) -> int:
    size = len(data)
    factor = _K2 + 2 * size
    a, b = _word(data, 0) * (_K1 if size <= 32 else _K2), _word(data, 8)
    c, d = _word(data, -8) * factor, _word(data, -16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _combine(y, a + _rotate(b + _K2, 18) + c, factor)
    if size <= 32:
        return z
    e, f = _word(data, 16) * factor, _word(data, 24)
    g, h = (y + _word(data, -32)) * factor, (z + _word(data, -24)) * factor
    return _combine(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _of_blocks(data: bytes) -> int:
    """Every whole block before the last byte, and then the last 64 bytes with other constants."""
    x, y = _SEED * _K2 + _word(data, 0), _SEED * _K1 + 113
    z = _mix(y * _K2 + 113) * _K2
    v = w = 0, 0
    factor, weight = _K1, 1
    for start in [*range(0, len(data) - 64, 64), len(data) - 64]:
        if start == len(data) - 64:
            factor, weight = _K1 + 2 * (z & 0xFF), 9
            first = w[0] + (len(data) - 1) % 64
            v, w = (v[0] + first, v[1]), (v[0] + 2 * first, w[1])
        words = struct.unpack_from("<8Q", data, start)
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v, w = (
            _absorb(words[:4], v[1] * factor, x + w[0]),
            _absorb(words[4:], z + w[1], y + words[2]),
        )
        x, z = z, x
    low, high = _combine(v[0], w[0], factor), _combine(v[1], w[1], factor)
    return _combine(low + _mix(y) * _K0 + z, high + x, factor)


def _absorb(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
    a += words[0]
    total = a + words[1] + words[2]
    return (total + words[3]) & _MASK, (
        _rotate(b + a + words[3], 21) + _rotate(total, 44) + a
    ) & _MASK


def _word(data: bytes, at: int) -> int:
    return int.from_bytes(data[at:][:8] if at < 0 else data[at : at + 8], "little")


def _rotate(word: Word, by: int) -> Word:
    word = word & _MASK
    return (word >> by | word << 64 - by) & _MASK


def _mix(word: Word) -> Word:
    word = word & _MASK
    return word ^ word >> 47


def _combine(u: Word, v: Word, factor: int) -> Word:
    combined: Word = _mix((v ^ _mix((u ^ v) * factor)) * factor) * factor & _MASK
    return combined
