"""Activation functions, and softmax."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.emit import functions
from opulate.converter.importers.onnx.table import OnnxNode, one_of, reg_onnx_import
from opulate.graph import Tensor
from opulate.kernels.operators.activation import ActivationParameter

_PLAIN = {"Sigmoid": "SIGMOID", "Tanh": "TANH", "Softplus": "SOFTPLUS", "HardSwish": "HSWISH"}


@reg_onnx_import(*_PLAIN)
def plain(node: OnnxNode, x: Tensor) -> Tensor:
    return emit.activation(_PLAIN[node.op], x)


@reg_onnx_import("Relu")
def relu(node: OnnxNode, x: Tensor) -> Tensor:
    return emit.activation("RELU", x) if x.dtype.kind == "f" else emit.maximum(x, 0)


@reg_onnx_import("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return emit.activation("LEAKY_RELU", x, alpha=alpha)


@reg_onnx_import("Elu")
def elu(node: OnnxNode, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.activation("ELU", x, alpha=alpha)


@reg_onnx_import("Selu")
def selu(
    node: OnnxNode,
    x: Tensor,
    *,
    alpha: float = 1.6732631921768188,
    gamma: float = 1.0507010221481323,
) -> Tensor:
    return emit.activation("ELU", x, alpha=alpha) * gamma


@reg_onnx_import("Celu")
def celu(node: OnnxNode, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.celu(x, alpha)


@reg_onnx_import("Gelu")
def gelu(node: OnnxNode, x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    return emit.activation("GELU", x, approximate=approximate == "tanh")


@reg_onnx_import("Swish")
def swish(node: OnnxNode, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.activation("SWISH", x) if alpha == 1 else x * emit.activation("SIGMOID", x * alpha)


@reg_onnx_import("HardSigmoid")
def hard_sigmoid(node: OnnxNode, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    asked = ActivationParameter(activation_type="HSIGMOID", alpha=alpha, beta=beta)
    if asked.is_usual_hard_sigmoid:  # most runtimes read neither attribute
        return emit.activation("HSIGMOID", x)
    return emit.clamp(x * alpha + beta, 0, 1)


@reg_onnx_import("Softsign")
def softsign(node: OnnxNode, x: Tensor) -> Tensor:
    return emit.softsign(x)


@reg_onnx_import("ThresholdedRelu")
def thresholded_relu(node: OnnxNode, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.where(x > alpha, x, 0)


@reg_onnx_import("PRelu")
def prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    return functions.prelu(x, slope)


@reg_onnx_import("Clip")
def clip(
    node: OnnxNode,
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    low, high = (
        None if bound is None else emit.saturated(emit.scalar(emit.as_tensor(bound, x.dtype)))
        for bound in (low or min, high or max)
    )
    if x.dtype.kind == "f" and x.data is None and low and low.data is not None:
        if high is None and low.data == 0:
            return emit.activation("RELU", x)
        if high and high.data is not None and low.data < high.data:
            bounds = float(low.data), float(high.data)
            if np.isfinite(bounds).all():
                return emit.clamp(x, *bounds)
    x = emit.maximum(x, low) if low else x
    return emit.minimum(x, high) if high else x


@reg_onnx_import("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: OnnxNode, x: Tensor, *, axis: int | None = None) -> Tensor:
    if node.opset >= 13:
        return _along_axis(node.op, x, emit.axis_of(x, -1 if axis is None else axis))
    # Until opset 13, all the axes from `axis` on count as one.
    axis = emit.axis_of(x, 1 if axis is None else axis)
    if axis == -1 or all(extent == 1 for extent in emit.known_shape(x)[axis + 1 :]):
        return _along_axis(node.op, x, axis)
    rows = emit.reshape(x, [*[0] * axis, -1])
    return emit.reshape(_along_axis(node.op, rows, axis), emit.shape_of(x))


def _along_axis(op: str, x: Tensor, axis: int) -> Tensor:
    if op != "Hardmax":
        return emit.add(op, x, axis=[axis] if op == "Softmax" else axis)
    positions = emit.along(emit.arange(emit.dim(x, axis)), axis, x.ndim)
    winners = emit.arg_extreme("ArgMaxFusion", x, axis, keep=True)
    return emit.cast(emit.equal(positions, winners), x.dtype)


@reg_onnx_import("Dropout")
def dropout(
    node: OnnxNode,
    x: Tensor,
    rate: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Tensor]:
    never_drops = rate is not None and rate.data is not None and not rate.data.any()
    if training_mode and (not never_drops) and emit.values(training_mode, "training_mode").any():
        raise ConversionError("it is in training mode; export the model for inference")
    return [x, emit.full(emit.shape_of(x), True, bool if node.opset >= 10 else x.dtype)]
