"""Weights with a scale for each group: rounded as a plain loop does, and narrow everywhere."""

import functools
import tracemalloc

import numpy as np
import pytest

import opulate
from support.device import needs_device, run_on_device

random = np.random.default_rng(0)
TABLE, MATRIX = (random.standard_normal(shape, np.float32) for shape in [(700, 96), (96, 96)])
IDS = np.int32([[5, 699, 0]])


def tied():
    b, table = opulate.Builder(), opulate.Tensor.constant(TABLE)
    x = b.add("MatMulFusion", b.add("Gather", table, b.input("ids", (1, -1), "int32"), 0), MATRIX)
    return b.finish(y=b.add("MatMulFusion", x, table, transpose_b=True))


def rounded(rows, bits, size):
    result, half = rows.copy(), 2 ** (bits - 1)
    for group in result.reshape(-1, size):
        shrinkings = np.float32([1, 1.04, 1.08, 1.13, 1.2, 0.95, 0.9] if bits == 4 else [1])
        steps = max(group, key=abs) / np.float32(-half) / shrinkings
        tried = [np.rint(group / step).clip(-half, half - 1) * step for step in steps]
        group[:] = min(tried, key=lambda values: np.square(values - group).sum())
    return result


@functools.cache
def both_rounded(bits, size):
    return rounded(TABLE, bits, size), rounded(MATRIX.T.copy(), bits, size).T


def expected(ids, bits, size):
    table, matrix = both_rounded(bits, size)
    return table[ids] @ matrix @ table.T


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize(("bits", "asked", "size"), [(4, 32, 32), (8, 16, 16), (4, 64, 32)])
def test_a_tied_table_is_stored_once_and_computes_with_its_rounded_values(
    backend, bits, asked, size
):
    data = opulate.quantize_weights(tied(), bits=bits, group_size=asked, smooth=False).to_bytes()
    assert len(data) < (TABLE.size + MATRIX.size) * (bits / 8 + 4 / size) + 3000
    session = opulate.Session(opulate.load(data), backend)
    for ids in IDS, IDS[:, :1], IDS.repeat(9, 1):
        np.testing.assert_allclose(session.run([ids])["y"], expected(ids, bits, size), atol=5e-4)


def test_no_float_copy_of_a_weight_is_made():
    b, weight = opulate.Builder(), random.standard_normal((2048, 1024), np.float32)
    model = b.finish(b.add("MatMulFusion", b.input("x", (1, 2048)), weight))
    small = opulate.quantize_weights(model, bits=4, group_size=32, smooth=False)
    opulate.Session(small, "jit")  # compiles
    tracemalloc.start()
    try:
        session = opulate.Session(small, "jit")
        assert session and tracemalloc.get_traced_memory()[0] < weight.nbytes / 2
    finally:
        tracemalloc.stop()


@needs_device
def test_the_official_runtime_runs_it():
    small = opulate.quantize_weights(tied(), bits=4, group_size=32, smooth=False)
    (y,) = run_on_device(small, [IDS])
    np.testing.assert_allclose(y, expected(IDS, 4, 32), atol=5e-4)


@pytest.mark.parametrize(("bits", "size"), [(5, 32), (0, 32), (4, 12), (4, 0)])
def test_other_groups_are_refused(bits, size):
    with pytest.raises(opulate.InputError, match="4 or 8 bits and a multiple of 8"):
        opulate.quantize_weights(tied(), bits=bits, group_size=size)
