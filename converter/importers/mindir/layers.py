"""Activations, normalisation, dropout and the LSTM."""

from __future__ import annotations

from typing import Any

from opulate.converter import emit
from opulate.converter.emit import functions, normalization, recurrent
from opulate.converter.importers.mindir.operands import (
    RULES,
    integer,
    integers,
    require_nchw,
    typed,
)
from opulate.graph import Tensor

_TRAINING = "it is in training mode; call set_train(False) before exporting"

RULES.add(
    {
        ops: functions.ACTIVATIONS[name]
        for ops, name in {
            "ReLU": "Relu",
            "ReLU6": "Relu6",
            "Sigmoid": "Sigmoid",
            "Tanh": "Tanh",
            "SeLU SeLUExt": "Selu",
            "Softplus": "Softplus",
            "Softsign": "Softsign",
            "Mish MishExt": "Mish",
            "SiLU": "Swish",
        }.items()
    }
)
RULES.add(
    {
        "HSigmoid": lambda x: emit.activation("HSIGMOID", x),
        "HSwish": lambda x: emit.activation("HSWISH", x),
        "GeLU Gelu": lambda x: emit.activation("GELU", x, approximate=True),
        "GeluExt": lambda x, approximate=0: emit.activation(
            "GELU", x, approximate=approximate in (1, "tanh")
        ),
        "FastGeLU FastGelu": lambda x: x * emit.activation("SIGMOID", x * 1.702),
        "Elu EluExt": lambda x, alpha=1.0: emit.activation("ELU", x, alpha=alpha),
        "CeLU": lambda x, alpha=1.0: emit.celu(x, alpha),
        "LeakyReLUExt": lambda x, slope: emit.activation("LEAKY_RELU", x, alpha=slope),
        "PReLU": lambda x, slope: functions.prelu(x, emit.along(slope, 1, x.ndim)),
        "Hardtanh": emit.clamp,
        "Threshold": lambda x, threshold, value: emit.where(x <= threshold, value, x),
        "HShrink": lambda x, lambd=0.5: emit.where(emit.absolute(x) <= lambd, 0, x),
        "SoftShrink": lambda x, lambd=0.5: x - emit.clamp(x, -lambd, lambd),
        "SoftplusExt": lambda x, beta, threshold: emit.where(
            x * beta > threshold, x, emit.activation("SOFTPLUS", x * beta) / beta
        ),
        "LogSigmoid": lambda x: (-emit.activation("SOFTPLUS", -x), None),
        "GLU": lambda x, axis=-1: _gated(*emit.split_evenly(x, axis, 2)),
        "Softmax": lambda x, axis=-1: emit.add("Softmax", x, axis=[integer(axis, "the axis")]),
        "LogSoftmax LogSoftmaxExt": lambda x, axis=-1, to=None: emit.add(
            "LogSoftmax", typed(x, to), axis=-1 if axis is None else axis
        ),
    }
)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    return x * emit.activation("SIGMOID", gate)


@RULES("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, format: Any = 0) -> Tensor:
    return x + (bias if format in (1, "NHWC") else emit.along(bias, 1, x.ndim))


@RULES("Dropout", "Dropout2D", "Dropout3D")
def dropout(x: Tensor, keep_prob: float = 0.5, *_: Any) -> tuple[Tensor, None]:
    emit.require(keep_prob == 1, _TRAINING)
    return x, None


@RULES("BatchNorm")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    is_training: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    format: Any = 0,
) -> tuple[Tensor]:
    require_nchw(format)
    if is_training:  # which is also how InstanceNorm is written
        mean, variance = normalization.batch_moments(x)
    return (normalization.batch_norm(x, scale, bias, mean, variance, epsilon),)


@RULES("BatchNormExt")
def batch_norm_ext(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *options: Any
) -> tuple[Tensor]:
    is_training, _, epsilon = options
    return batch_norm(x, scale, bias, mean, variance, is_training, epsilon)


@RULES("InstanceNorm")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *_: Any, epsilon: float = 1e-5) -> Any:
    return (normalization.instance_norm(x, scale, bias, epsilon),)


@RULES("GroupNorm")
def group_norm(x: Tensor, groups: int, scale: Any, bias: Any, epsilon: float) -> tuple[Tensor]:
    scale, bias = scale or emit.const(1.0), bias or emit.const(0.0)
    return (normalization.group_norm(x, groups, scale, bias, epsilon),)


@RULES("LayerNorm", "LayerNormV3")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
    op: str = "",
) -> tuple[Tensor, ...]:
    y, mean, inverse = normalization.layer_norm(x, scale, bias, begin_norm_axis, epsilon)
    variance = emit.moments(x, range(emit.axis_of(x, begin_norm_axis), x.ndim))[2]
    return y, mean, variance if op == "LayerNorm" else inverse


@RULES("LayerNormExt")
def layer_norm_ext(x: Tensor, shape: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    axis = -len(integers(shape, "the shape"))
    return layer_norm(x, scale or emit.full(shape, 1.0), bias, axis, axis, epsilon)


@RULES("RmsNorm")
def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-6) -> tuple[Tensor]:
    mean = emit.reduce("Mean", emit.square(x), range(-scale.ndim, 0), keep=True)
    return (x / emit.sqrt(mean + epsilon) * scale,)


@RULES("L2Normalize")
def l2_normalize(x: Tensor, *, axis: Any = 0, epsilon: float = 1e-4) -> Tensor:
    squares = emit.reduce("Sum", emit.square(x), integers(axis, "the axis"), keep=True)
    return x / emit.sqrt(emit.maximum(squares, epsilon))


@RULES("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    size = 2 * depth_radius + 1
    return normalization.local_response_norm(x, size, alpha * size, beta, bias)


@RULES("LSTM")
def lstm(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Tensor,
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int = 0,
) -> tuple[Tensor, ...]:
    """The weights are flat: those of the input, those of the state, then any biases."""
    is_simple = num_layers == 1 and not bidirectional and not proj_size
    emit.require(is_simple, "only one layer in one direction, with no projection, converts")
    flat, width = emit.reshape(weights, [-1]), 4 * hidden_size
    sizes = [width * input_size, width * hidden_size]
    w, r, biases = emit.split(flat, 0, [*sizes, emit.fixed_extent(flat, 0) - sum(sizes)])
    emit.require(biases.size in (0, width, 2 * width), "its weights do not fit its sizes")
    bias = emit.full([width], 0.0)
    if biases.size:
        bias = emit.reduce("Sum", emit.reshape(biases, [-1, width]), [0])
    w, r = emit.reshape(w, [width, -1]), emit.reshape(r, [width, -1])
    state = [emit.squeeze(h, [0]), emit.squeeze(c, [0])]
    y, *state = recurrent.lstm(x, w, r, bias, state, order="ifco")
    return y, *(emit.unsqueeze(last, [0]) for last in state)
