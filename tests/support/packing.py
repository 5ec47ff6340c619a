"""Weight encoders as plain loops over text of 0 and 1, to hold the decoders to."""

import heapq
import struct
from collections import Counter

import numpy as np

from opulate.graph import QuantParam, Tensor
from opulate.graph.weights.storage import Stored


def field(value, width):
    return format(int(value), f"0{width}b") if width else ""


def to_bytes(bits):
    return bytes(int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8))


def bit_packed(q, bits):
    stream = "".join(field(int(value) + 2 ** (bits - 1), bits)[::-1] for value in q.flat)
    return bytes(int(stream[at : at + 8][::-1], 2) for at in range(0, len(stream), 8))


def _table_and_indices(values, bits):
    table = sorted(set(values)) or [0]
    stream = field(len(table) % 2**bits, bits)
    stream += "".join(field(value + 2 ** (bits - 1), bits) for value in table)
    width = int(np.ceil(np.log2(len(table))))
    return stream + "".join(field(table.index(value), width) for value in values)


def indexed(q, bits):
    return to_bytes(_table_and_indices(q.ravel().tolist(), bits))


def sparse(q, bits, zero_points, gap_bits):
    values, gaps, gap = [], [], 0
    for position, value in enumerate(q.ravel().tolist()):
        if value == zero_points[position // (q.size // len(zero_points))] and gap < 2**gap_bits - 1:
            gap += 1
        else:
            values.append(value)
            gaps.append(gap)
            gap = 0
    stream = field(gap_bits, 8) + field(len(values), 32) + _table_and_indices(values, bits)
    return to_bytes(stream + "".join(field(gap, gap_bits) for gap in gaps))


def fse(values, table_log, code="f"):
    alphabet, symbols, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    size = 2**table_log
    frequencies = 1 + counts * (size - len(counts)) // counts.sum()
    frequencies[counts.argmax()] += size - frequencies.sum()
    frequencies = frequencies.tolist()
    slots, position = [[] for _ in alphabet], 0
    for symbol, frequency in enumerate(frequencies):
        for _ in range(frequency):
            slots[symbol].append(position)
            position = (position + size // 2 + size // 8 + 3) % size
    slots = list(map(sorted, slots))
    state, pieces = size, []
    for symbol in symbols.tolist():
        shift = 0
        while state >> shift >= 2 * frequencies[symbol]:
            shift += 1
        pieces.append(field(state % 2**shift, shift))
        state = size + slots[symbol][(state >> shift) - frequencies[symbol]]
    stream = "".join(pieces) + field(state - size, table_log)
    words = [int(stream[at : at + 64].ljust(64, "0"), 2) for at in range(0, len(stream) + 1, 64)]
    padding = bytes(4 * (len(alphabet) % 2))
    return b"".join(
        [
            struct.pack("<HHI", len(alphabet), table_log, len(words)),
            struct.pack(f"<{len(alphabet)}I", *frequencies) + padding,
            struct.pack(f"<{len(alphabet)}{code}", *alphabet.tolist()) + padding,
            struct.pack(f"<{len(words)}QB", *words, len(stream) % 64),
        ]
    )


def huffman(q):
    keys = [*q.ravel().tolist(), 128]
    codes = dict.fromkeys(keys, "")
    trees = sorted((count, [key]) for key, count in Counter(keys).items())
    while len(trees) > 1:
        pair = heapq.heappop(trees), heapq.heappop(trees)
        for bit, (_, members) in zip("01", pair, strict=True):
            for key in members:
                codes[key] = bit + codes[key]
        heapq.heappush(trees, (pair[0][0] + pair[1][0], pair[0][1] + pair[1][1]))
    header = f"{' '.join(map(str, codes))} #{' '.join(codes.values())} #"
    return header.encode() + to_bytes("".join(codes[key] for key in keys))


def packed_tensor(data, like, codec, bits=8, zero_points=(0,)):
    """A constant with the shape and type of `like`, whose bytes are `data`."""
    raw = np.frombuffer(data, np.uint8)
    stored = Stored(raw, is_huffman_coded=True) if codec == "Huffman" else Stored(raw, codec)
    quant = [QuantParam(0.5, zero, num_bits=bits) for zero in zero_points if like.dtype.kind == "i"]
    return Tensor("w", like.shape, like.dtype, quant=tuple(quant), stored=stored)


def one_of_each(q):
    """`q`, which must fit five bits, as a constant in every codec."""
    return [
        packed_tensor(bit_packed(q, 5), q, "BITPACKING", 5),
        packed_tensor(indexed(q, 5), q, "INDEXING", 5),
        packed_tensor(sparse(q, 5, [0], 2), q, "SPARSE", 5),
        packed_tensor(fse(q, 7, "i"), q, "FSE_INT"),
        packed_tensor(fse(q / 2, 7), q.astype(np.float32), "FSE"),
        packed_tensor(huffman(q), q, "Huffman"),
    ]
