"""Small models for a release to store, and what they compute, in plain numpy.

Earlier releases' files are held to these values, so add cases and never change one.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

import opulate
from support.loops import counting_loop

X = np.arange(-16, 16, dtype=np.float32).reshape(2, 16) / 4
STEPS = (np.arange(256).reshape(16, 16) * 37 % 255 - 127).astype(np.int8)
SCALES = np.arange(1, 17) / 1024
WEIGHT = (STEPS * SCALES[:, None]).astype(np.float32)


def only_output(model, backend, inputs):
    (output,) = opulate.Session(model, backend).run(inputs).values()
    return output


class Case(NamedTuple):
    build: Callable[[], opulate.Model] | None
    """None if only an earlier release could write it."""
    inputs: list
    expected: np.ndarray
    tolerance: float = 1e-6
    """As a share of the largest expected value."""
    compute: Callable = only_output


def one_node(op, *constants, **attrs):
    builder = opulate.Builder("stored")
    x = builder.input("x", (-1, 16))
    return builder.finish(y=builder.add(op, x, *constants, name="节点", **attrs))


def dense(weight=WEIGHT):
    return one_node("MatMulFusion", weight, transpose_b=True)


def with_scales():
    model = dense()
    (node,) = model.nodes
    quant = [opulate.QuantParam(scale=scale, inited=True) for scale in SCALES]
    node.inputs[1] = opulate.Tensor.constant(STEPS, "weight", quant=quant)
    node.quant_type = "QUANT_WEIGHT"
    return model


def in_bits(bits):
    model = opulate.quantize_weights(dense(), bits=bits, min_channels=0)
    assert model.nodes[0].quant_type == "QUANT_WEIGHT"
    return model


def loop():
    return counting_loop(
        lambda f: np.float32(1),
        lambda f, i, state: f.add("MulFusion", state, np.float32(3)),
        lambda f, state: f.add("Neg", state),
    )


def convolution():
    builder = opulate.Builder()
    x = builder.input("x", (1, 2, 1, 16))
    kernel, bias = WEIGHT.reshape(16, 1, 1, 16), SCALES
    return builder.finish(y=builder.add("Conv2DFusion", x, kernel, bias, activation_type="RELU"))


def mixed_bits():
    model = opulate.quantize_weights(dense(np.tile(WEIGHT, (16, 1))), bits=0)
    assert model.nodes[0].inputs[1].stored.compression == "FSE"
    return model


def dynamic():
    model = opulate.quantize_dynamic(dense())
    assert "DynamicQuant" in [node.op for node in model.nodes]
    return model


def openharmony():
    model = one_node("Abs")
    model._wire |= {"encrypt": False, "decryptTable": np.uint8([9])}
    return model


def checkpoint():
    """After one step of descent on the sum of `(x * w) ** 2`, from `w = 1`."""
    builder, w = opulate.Builder(), opulate.Tensor.constant(np.ones_like(X), "w")
    x = builder.input("x", X.shape)
    y = builder.add("MulFusion", x, w)
    builder.add("ApplyMomentum", w, np.zeros_like(X), 1.0, 2 * x * y, 0.5)
    trainer = opulate.Trainer(builder.finish(loss=builder.add("Square", y)))
    trainer.learning_rate = 0.01
    trainer.step([X])
    return trainer.model()


def second_loss(model, backend, inputs):
    trainer = opulate.Trainer(model, backend)
    trainer.step(inputs)
    return np.float32(trainer.step(inputs))


def loss_after_two_steps():
    w, velocity = 1, 0
    for _ in range(2):
        velocity = 0.5 * velocity + 2 * X * X * w
        w = w - 0.01 * velocity
    return np.mean((X * w) ** 2)


def register_custom():
    """The plugin for the "custom" and "attributes" cases."""

    @opulate.reg_populate("Custom:Shift")
    class Shift(opulate.OpParameter):
        amount: int

    opulate.reg_kernel(Shift)(lambda params, x: np.roll(x, params.amount, axis=-1))

    @opulate.reg_populate("Custom:Affine")
    class Affine(opulate.OpParameter):
        offsets: list[list[int]]
        gain: Annotated[int, opulate.Binary("int32")]

    opulate.reg_kernel(Affine)(lambda params, x: x * params.gain + np.float32(params.offsets))


PRODUCT = X.astype(np.float64) @ WEIGHT.T
IMAGE = X.reshape(1, 2, 1, 16)
CONVOLVED = np.maximum(PRODUCT + SCALES, 0).reshape(IMAGE.shape)

CASES = {
    "convolution": Case(convolution, [IMAGE], CONVOLVED),
    "external": Case(dense, [X], PRODUCT),
    "float16": Case(lambda: opulate.to_float16(dense()), [X], PRODUCT, 1e-3),
    "weights8": Case(with_scales, [X], PRODUCT),
    "weights6": Case(lambda: in_bits(6), [X], PRODUCT, 0.05),
    "int8": Case(lambda: opulate.quantize_int8(convolution(), [[IMAGE]]), [IMAGE], CONVOLVED, 0.02),
    "loop": Case(loop, [np.int32(4)], np.float32(-81)),
    "custom": Case(lambda: one_node("Custom:Shift", amount=3), [X], X[:, np.arange(16) - 3]),
    "hsigmoid": Case(
        lambda: one_node("Activation", activation_type="HSIGMOID"), [X], np.clip(X / 6 + 0.5, 0, 1)
    ),
    # It has alpha=0.2 and no beta, so every runtime ignores the alpha.
    "hsigmoid_slope": Case(None, [X], np.clip(X / 6 + 0.5, 0, 1)),
    "hsigmoid_line": Case(
        lambda: one_node("Activation", activation_type="HSIGMOID", alpha=0.2, beta=0.4),
        [X],
        np.clip(0.2 * X + 0.4, 0, 1),
    ),
    "mixed_bits": Case(mixed_bits, [X], np.tile(PRODUCT, 16), 0.05),
    "dynamic": Case(dynamic, [X], PRODUCT, 0.02),
    "attributes": Case(
        lambda: one_node("Custom:Affine", offsets=[[1], [2]], gain=3), [X], X * 3 + [[1], [2]]
    ),
    "openharmony": Case(openharmony, [X], abs(X)),
    "checkpoint": Case(checkpoint, [X], loss_after_two_steps(), 1e-5, second_loss),
}
