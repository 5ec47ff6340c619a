"""Quantised tensors through the operators that only move elements."""

import numpy as np
import pytest

import opulate
from opulate.graph import QuantParam
from opulate.graph.builder import Builder
from opulate.registry import Quantization

from .operands import i32

Q = np.arange(-128, 128, dtype=np.int8).reshape(4, 64)
SCALE = QuantParam(0.5, 3, inited=True)

CASES = {
    "Reshape": ([i32([-1])], {}, Q.ravel()),
    "SliceFusion": ([i32([1]), i32([2])], {}, Q[1:3]),
    "Gather": ([i32([3, 0]), i32(0)], {}, Q[[3, 0]]),
    "TileFusion": ([i32([1, 2])], {}, np.tile(Q, 2)),
    "Stack": ([], {"axis": 1}, Q[:, None]),
}


def run(op, result_scale):
    operands, attrs, _ = CASES[op]
    builder = Builder()
    x = builder.input("x", Q.shape, np.int8)
    x.quant = (SCALE,)
    y = builder.add(op, x, *operands, **attrs)
    y.dtype, y.quant = Q.dtype, (result_scale,)
    return opulate.Session(builder.finish(y=y), "numpy").run([Q])["y"]


@pytest.mark.parametrize("op", CASES)
def test_integers_are_not_decoded_if_the_scale_stays(op, monkeypatch):
    monkeypatch.delattr(Quantization, "dequantize")
    np.testing.assert_array_equal(run(op, SCALE), CASES[op][2], strict=True)


@pytest.mark.parametrize("op", CASES)
def test_integers_are_rescaled_if_it_changes(op):
    expected = ((CASES[op][2].astype(int) - 3) * 2 - 1).clip(-128, 127).astype(np.int8)
    y = run(op, QuantParam(0.25, -1, inited=True))
    np.testing.assert_array_equal(y, expected, strict=True)
