from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opulate
from opulate import LimitError, Limits, Model, ModelError, Node, Tensor
from support import packing
from support.packing import packed_tensor


def integers(bits, *shape):
    values = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
    return values.astype(np.int8 if bits <= 8 else np.int16)


def negating(weight):
    y = Tensor("y")
    return Model([], [y], [Node("Neg", [weight], [y], quant_type="QUANT_WEIGHT")])


@pytest.mark.parametrize("bits", range(1, 17))
def test_fixed_width_codecs(bits):
    q = integers(bits, 3, 37)
    assert_array_equal(packed_tensor(packing.bit_packed(q, bits), q, "BITPACKING", bits).data, q)
    assert_array_equal(packed_tensor(packing.indexed(q, bits), q, "INDEXING", bits).data, q)
    zeros = q[:, 0].tolist()
    q = np.where(integers(3, 3, 37) > 2, q, q[:, :1])
    for gap_bits in 0, 2, 9:
        data = packing.sparse(q, bits, zeros, gap_bits)
        assert_array_equal(packed_tensor(data, q, "SPARSE", bits, zeros).data, q)


def test_odd_widths_are_packed_even_if_the_file_says_they_are_not():
    q = integers(3, 70_001)
    assert_array_equal(packed_tensor(packing.bit_packed(q, 3), q, "NONE", 3).data, q)


@pytest.mark.parametrize("table_log", [4, 5, 9, 12])
@pytest.mark.parametrize("count", [1, 2, 63, 1000, 70_001])
def test_fse(table_log, count):
    values = np.random.default_rng(count).geometric(0.6, count).clip(0, 9).astype(np.float32) / 3
    assert_array_equal(packed_tensor(packing.fse(values, table_log), values, "FSE").data, values)


@pytest.mark.parametrize("weight", packing.one_of_each(integers(4, 6, 9)), ids=repr)
def test_each_codec_survives_a_file_and_runs(weight):
    model = opulate.load(negating(weight).to_bytes())
    assert_array_equal(opulate.Session(model, "numpy").run([])["y"], integers(4, 6, 9) / -2)


@pytest.mark.parametrize("weight", packing.one_of_each(integers(4, 6, 9)), ids=repr)
def test_data_that_is_cut_short_is_refused(weight):
    for size in range(weight.stored.raw.size):
        cut = replace(weight, stored=replace(weight.stored, raw=weight.stored.raw[:size]))
        with pytest.raises(ModelError, match="tensor 'w'"):
            _ = cut.data


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"1 2 128#0 01 1#\x00", "start of another"),
        (b"1 128#00 01#\xff", "not in its table"),
        (b"1 2#0 1#\x00", "128 for the end"),
        (b"1 128#0 2#\x00", "pair up"),
        (b"1 128#0 1#\x40", "does not end after its 4"),
    ],
)
def test_faulty_huffman_data(data, fault):
    with pytest.raises(ModelError, match=fault):
        _ = packed_tensor(data, integers(8, 4), "Huffman").data


def test_a_few_bytes_cannot_ask_for_any_amount_of_memory():
    one_value = np.zeros(1, np.int8)
    weight = packed_tensor(packing.indexed(one_value, 8), one_value, "INDEXING")
    weight.shape = (1000, 1000)
    data = negating(weight).to_bytes()
    assert opulate.load(data).tensor("w").data.shape == (1000, 1000)
    with pytest.raises(LimitError, match="max_decompressed_bytes"):
        opulate.load(data, limits=Limits(max_decompressed_bytes=2_000_000))
    weight.shape = (2**20, 2**20)
    with pytest.raises(LimitError):
        _ = weight.data


def test_a_codec_must_fit_the_type():
    with pytest.raises(ModelError, match="INDEXING compression cannot hold int8 with numBits 9"):
        negating(packed_tensor(b"0000", integers(8, 1), "INDEXING", 9)).validate()
