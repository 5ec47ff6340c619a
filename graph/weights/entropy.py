"""The weight codecs whose codes vary in length: FSE (tabled ANS) and Huffman.

Where a code starts depends on all before it, so these loop in Python, over tables made up front.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache

import numpy as np

from opulate.base.errors import ModelError
from opulate.schema.dtypes import Array, DType

_MAX_TABLE_LOG = 18
_SYMBOLS_AT_ONCE = 1 << 16

_END_KEY = 128
_MOST_KEYS = 257


def decode_fse(raw: Array, count: int, dtype: DType, *, holds_integers: bool) -> Array:
    data = raw.tobytes()
    _require_bytes(data, 8)
    symbols, table_log, chunks = struct.unpack_from("<HHI", data)
    if table_log > _MAX_TABLE_LOG or not symbols or not chunks:
        raise ModelError(
            f"FSE data cannot have {symbols} symbols, {chunks} words and table log {table_log}"
        )
    column = 8 * -(-symbols // 2)  # four bytes a symbol, padded to eight
    words_at = 8 + 2 * column
    _require_bytes(data, words_at + 8 * chunks + 1)
    frequencies = np.frombuffer(data, "<u4", symbols, 8).astype(np.int64)
    values = np.frombuffer(data, "<i4" if holds_integers else "<f4", symbols, 8 + column)
    if frequencies.sum() != 1 << table_log:
        raise ModelError(f"its FSE frequencies add up to {frequencies.sum()}, not {1 << table_log}")
    if holds_integers and (values.astype(dtype) != values).any():
        raise ModelError(f"its FSE values do not fit {dtype}")
    if frequencies.max() == 1 << table_log:
        return np.full(count, values[frequencies.argmax()], dtype)

    *words, last = struct.unpack_from(f"<{chunks}Q", data, words_at)
    last_bits = data[words_at + 8 * chunks]
    if last_bits > 64:
        raise ModelError(f"its last FSE word cannot have {last_bits} bits in use")
    symbol_of, moves = _fse_tables(frequencies, table_log)
    value_of = values.astype(dtype)[symbol_of]
    decoded = np.empty(count, dtype)
    backwards, done = decoded[::-1], 0
    for states in _fse_states(moves, words, last >> 64 - last_bits, last_bits, count):
        backwards[done : done + len(states)] = value_of[states]
        done += len(states)
    return decoded


def encode_fse(symbols: Array, values: Array) -> Array:
    """The bytes from which `decode_fse` gets `values[symbols]`. Two to 4,096 values all occur."""
    counts, table_log = np.bincount(symbols), min((len(values) - 1).bit_length() + 4, 15)
    size = 1 << table_log
    frequencies = 1 + counts * (size - len(values)) // len(symbols)
    frequencies[counts.argmax()] += size - frequencies.sum()
    # A state is kept as size + its number. It sheds bits until it is within [f, 2f).
    slots = (size + _fse_tables(frequencies, table_log)[0].argsort(kind="stable")).tolist()
    firsts = (frequencies.cumsum() - 2 * frequencies).tolist()
    most = table_log + 1 - np.frexp(frequencies)[1].astype(np.int64)
    bias = (most << 24) - (frequencies << most)
    biases, state, pieces = bias.tolist(), size, []
    for first in range(0, len(symbols), _SYMBOLS_AT_ONCE):
        some, states = symbols[first : first + _SYMBOLS_AT_ONCE], []
        for symbol in some.tolist():
            states.append(state)
            state = slots[firsts[symbol] + (state >> (state + biases[symbol] >> 24))]
        pieces.append(_low_bits(np.array(states), np.array(states) + bias[some] >> 24))
    bits = np.concatenate([*pieces, _low_bits(np.array([state]), np.array([table_log]))])
    words = np.packbits(np.pad(bits, (0, -len(bits) % 64))).view(">u8").astype("<u8")
    columns = frequencies.astype("<u4"), values.astype("<f4")
    head = struct.pack("<HHI", len(values), table_log, len(words))
    head += b"".join(column.tobytes() + bytes(column.nbytes % 8) for column in columns)
    return np.frombuffer(head + words.tobytes() + bytes([len(bits) % 64 or 64]), np.uint8)


def _low_bits(numbers: Array, widths: Array) -> Array:
    """The low `widths` bits of each number, highest first, in a row."""
    bits = np.unpackbits(numbers.astype(">u2").view(np.uint8)).reshape(-1, 16)
    return np.asarray(bits[np.arange(16, 0, -1) <= widths[:, None]])


def _require_bytes(data: bytes, needed: int) -> None:
    if len(data) < needed:
        raise ModelError(f"its FSE data is cut short: {len(data):,} bytes of {needed:,}")


def _fse_tables(frequencies: Array, table_log: int) -> tuple[Array, list[tuple[int, int, int]]]:
    """For each state its symbol; and the bits to take, their mask and what to add them to."""
    size = 1 << table_log
    step = size // 2 + size // 8 + 3
    if step % 2 == 0:
        raise ModelError(f"an FSE table of {size} states cannot hold more than one symbol")
    symbol_of = np.empty(size, np.intp)
    symbol_of[np.arange(size) * step % size] = np.arange(len(frequencies)).repeat(frequencies)
    # The k-th state of a symbol stands for its frequency + k.
    x = np.empty(size, np.int64)
    before = frequencies.cumsum() - frequencies
    x[symbol_of.argsort(kind="stable")] = np.arange(size) + (frequencies - before).repeat(
        frequencies
    )
    bits = table_log + 1 - np.frexp(x)[1].astype(np.int64)
    columns = bits, (1 << bits) - 1, (x << bits) - size
    return symbol_of, list(zip(*(column.tolist() for column in columns), strict=True))


def _fse_states(
    moves: list[tuple[int, int, int]], words: list[int], pool: int, pooled: int, count: int
) -> Iterator[list[int]]:
    """The states in the order they are visited. `pool` holds the `pooled` bits to be read first."""
    size = len(moves)
    width, mask, base = size.bit_length() - 1, size - 1, 0
    for first in range(0, count, _SYMBOLS_AT_ONCE):
        states = []
        for _ in range(min(count - first, _SYMBOLS_AT_ONCE)):
            if pooled < width:
                if not words:
                    raise ModelError(f"its FSE data ends before its {count:,} values do")
                pool |= words.pop() << pooled
                pooled += 64
            state = base + (pool & mask)
            pool >>= width
            pooled -= width
            states.append(state)
            width, mask, base = moves[state]
        yield states


def decode_huffman(raw: Array, count: int) -> Array:
    """The data is `keys#codes#` in decimal and binary text, and then the bits."""
    parts = raw.tobytes().split(b"#", 2)
    if len(parts) != 3 or len(parts[0]) + len(parts[1]) > 2 * _MOST_KEYS**2:
        raise ModelError("its Huffman data does not start with keys#codes#")
    key_of, prefixes = _huffman_table(parts[0].split(), parts[1].split())

    @cache
    def advance(code: int, byte: int) -> tuple[bytes, int]:
        """The values that `byte` completes, and the code begun after them; 0 past the end."""
        found = bytearray()
        for shift in range(7, -1, -1):
            code = code << 1 | byte >> shift & 1
            if key_of.get(code) == _END_KEY:
                return bytes(found), 0
            if code in key_of:
                found.append(key_of[code] & 0xFF)
                code = 1
            elif code not in prefixes:
                raise ModelError("its Huffman data holds a code that is not in its table")
        return bytes(found), code

    decoded, code = bytearray(), 1
    for byte in parts[2]:
        values, code = advance(code, byte)
        decoded += values
        if not code or len(decoded) > count:
            break
    if code or len(decoded) != count:
        raise ModelError(f"its Huffman data does not end after its {count:,} values")
    return np.frombuffer(decoded, np.int8)


def _huffman_table(keys: list[bytes], codes: list[bytes]) -> tuple[dict[int, int], set[int]]:
    """The keys by code, and all starts of codes. A code has a 1 in front, so its zeros count."""
    if max(len(keys), *map(len, codes), 0) > _MOST_KEYS:
        raise ModelError(f"its Huffman table is larger than one for {_MOST_KEYS} keys")
    try:
        key_of = {int(b"1" + code, 2): int(key) for key, code in zip(keys, codes, strict=True)}
    except ValueError:
        raise ModelError("its Huffman keys and codes are not numbers that pair up") from None
    if _END_KEY not in key_of.values() or not all(-128 <= k <= _END_KEY for k in key_of.values()):
        raise ModelError(f"its Huffman keys must be int8 values, and {_END_KEY} for the end")
    prefixes = {code >> cut for code in key_of for cut in range(1, code.bit_length())}
    if len(key_of) < len(keys) or not prefixes.isdisjoint(key_of):
        raise ModelError("one of its Huffman codes is the start of another")
    return key_of, prefixes
