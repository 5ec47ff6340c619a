"""The quantisers round weights, and leave alone the constants of formulas."""

import numpy as np
import pytest

import opulate

RANDOM = np.random.default_rng(0)
FREQUENCIES = (10_000 ** -np.linspace(0, 1, 512)).astype("f")
POSITIONS = np.float32([[0], [1], [777], [8000]])
ANGLES = POSITIONS * FREQUENCIES
ROWS = np.float32([3, 1])
DIVISORS = np.float32([1e-8] + [1] * 511)

FORMULAS = {
    "rotary product": (lambda b, x: b.add("Sin", x * FREQUENCIES), np.sin(ANGLES)),
    "rotary matrix product": (
        lambda b, x: b.add("Cos", b.add("MatMulFusion", x, FREQUENCIES[None])),
        np.cos(ANGLES),
    ),
    "rotary, as transformers writes it": (
        lambda b, x: b.add(
            "Sin",
            b.add(
                "Transpose",
                b.add("MatMulFusion", FREQUENCIES[:, None], x, transpose_b=True),
                [1, 0],
            ),
        ),
        np.sin(ANGLES),
    ),
    "a table of angles": (
        lambda b, x: b.add("Sin", b.add("Gather", ANGLES, b.add("Cast", x * 0 + ROWS, 34), 0)),
        np.sin(ANGLES[[[3, 1]] * 4]),
    ),
    "divisors": (lambda b, x: x / DIVISORS, POSITIONS / DIVISORS),
    "epsilons": (lambda b, x: 1 / (x + DIVISORS), 1 / (POSITIONS + DIVISORS)),
}
QUANTISERS = {
    "float16": lambda model, _: opulate.to_float16(model),
    "weights": lambda model, _: opulate.quantize_weights(model, per_channel=False),
    "mixed bits": lambda model, _: opulate.quantize_weights(model, bits=0),
    "dynamic": lambda model, _: opulate.quantize_dynamic(model),
    "int8": lambda model, feeds: opulate.quantize_int8(model, [feeds]),
}


@pytest.mark.parametrize("quantiser", QUANTISERS)
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_keeps_its_digits_beside_a_layer_that_shrinks(formula, quantiser):
    (build, wanted), b = FORMULAS[formula], opulate.Builder()
    y = build(b, b.input("positions", (4, 1)))
    z = b.add("MatMulFusion", b.input("x", (1, 64)), RANDOM.standard_normal((64, 64), "f"))
    model, feeds = b.finish(y=y, z=z), [POSITIONS, RANDOM.random((1, 64), "f")]
    small = QUANTISERS[quantiser](model, feeds)
    assert len(small.to_bytes()) < len(model.to_bytes()) - 4000
    found = opulate.Session(opulate.load(small.to_bytes()), "numpy").run(feeds)["y"]
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_float16_takes_every_kind_of_weight_and_no_bias():
    b, normal = opulate.Builder(), lambda *shape: RANDOM.standard_normal(shape, "f")
    zeros = np.zeros((1, 1, 8), "f")
    y = b.add("Gather", normal(20, 16), b.input("ids", (3, 1), np.int32), 0)
    weights = normal(1, 32, 16), normal(1, 32, 8)
    y, *_ = b.add_multi(
        "LSTM", y, *weights, normal(1, 64), zeros, zeros, outputs=3, input_size=16, hidden_size=8
    )
    y = b.add("MatMulFusion", normal(24, 3), b.add("Reshape", y, [3, 8]))
    y = b.add("Conv2DFusion", b.add("Reshape", y, [1, 4, 6, 8]), normal(32, 1, 1, 8), normal(32))
    halved = [x.shape for x in opulate.to_float16(b.finish(y=y)).tensors if x.dtype == np.float16]
    assert sorted(halved) == [(1, 32, 8), (1, 32, 16), (20, 16), (24, 3), (32, 1, 1, 8)]
