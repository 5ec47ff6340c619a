"""Activations, arithmetic, normalisation and the inner product."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from opulate.converter import emit
from opulate.converter.emit import functions, indexing, normalization, pooling
from opulate.converter.emit.windows import slides_over
from opulate.converter.importers.caffe.file import RULES, Layer, many
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    x = x if scale == 1 else x * scale
    return x + shift if shift else x


def _logarithm(base: float) -> float:
    return 1.0 if base == -1 else math.log(base)


def _leaky(x: Tensor, slope: float) -> Tensor:
    return emit.activation("LEAKY_RELU", x, alpha=slope) if slope else emit.activation("RELU", x)


RULES.add(
    {
        "ReLU": lambda _, x, negative_slope=0: _leaky(x, negative_slope),
        "ReLU6": lambda _, x: emit.activation("RELU6", x),
        "Sigmoid": lambda _, x: emit.activation("SIGMOID", x),
        "TanH": lambda _, x: emit.activation("TANH", x),
        "BNLL": lambda _, x: emit.activation("SOFTPLUS", x),
        "ELU": lambda _, x, alpha=1: emit.activation("ELU", x, alpha=alpha),
        "Swish": lambda _, x, beta=1: x * emit.activation("SIGMOID", _affine(x, beta, 0)),
        "Mish": lambda _, x: functions.ACTIVATIONS["Mish"](x),
        "AbsVal": lambda _, x: emit.absolute(x),
        "Clip": lambda _, x, min, max: emit.clamp(x, min, max),
        "Threshold": lambda _, x, threshold=0: emit.cast(x > threshold, FLOAT32),
        "Power": lambda _, x, power=1, scale=1, shift=0: emit.power(
            _affine(x, scale, shift), power
        ),
        "Exp": lambda _, x, base=-1, scale=1, shift=0: emit.exp(
            _affine(x, scale * _logarithm(base), shift * _logarithm(base))
        ),
        "Log": lambda _, x, base=-1, scale=1, shift=0: _affine(
            emit.log(_affine(x, scale, shift)), 1 / _logarithm(base), 0
        ),
        "Dropout": lambda _, x, dropout_ratio=0.5, scale_train=True: (
            x if scale_train else x * (1 - dropout_ratio)
        ),
        "Softmax": lambda _, x, axis=1: emit.add("Softmax", x, axis=[emit.axis_of(x, axis)]),
        "Axpy": lambda _, a, x, y: emit.along(a, 0, x.ndim) * x + y,
    }
)


def _by_channel(layer: Layer, x: Tensor, is_shared: bool) -> Tensor:
    return emit.along(layer.blob(0, 1 if is_shared else x.shape[1]), 1, x.ndim)


@RULES("PReLU")
def prelu(layer: Layer, x: Tensor, *, channel_shared: bool = False) -> Tensor:
    return functions.prelu(x, _by_channel(layer, x, channel_shared))


@RULES("Eltwise")
def eltwise(
    layer: Layer,
    *terms: Tensor,
    operation: Any = "SUM",
    coeff: Any = (),
    stable_prod_grad: bool = True,
) -> Tensor:
    emit.one_of("operation", operation, "PROD", "SUM", "MAX", 0, 1, 2)
    if operation in ("SUM", 1):
        pairs = zip(terms, many(coeff) or [1] * len(terms), strict=True)
        return emit.total(_affine(x, factor, 0) for x, factor in pairs)
    return functools.reduce(emit.maximum if operation in ("MAX", 2) else operator.mul, terms)


def _aligned(layer: Layer, position: int, x: Tensor, axis: int, count: int) -> Tensor:
    """A blob that spans `count` axes of `x`, or with -1 all that are left."""
    axis = emit.axis_of(x, axis)
    return layer.blob(position, *x.shape[axis : None if count == -1 else axis + count])


@RULES("Scale")
def scale(
    layer: Layer,
    x: Tensor,
    factor: Tensor | None = None,
    *,
    axis: int = 1,
    num_axes: int = 1,
    bias_term: bool = False,
) -> Tensor:
    gain = factor or _aligned(layer, 0, x, axis, num_axes)
    y = x * emit.along(gain, emit.axis_of(x, axis), x.ndim)
    if not bias_term:
        return y
    return bias(layer, y, _aligned(layer, int(not factor), x, axis, gain.ndim), axis=axis)


@RULES("Bias")
def bias(
    layer: Layer, x: Tensor, term: Tensor | None = None, *, axis: int = 1, num_axes: int = 1
) -> Tensor:
    term = term or _aligned(layer, 0, x, axis, num_axes)
    return x + emit.along(term, emit.axis_of(x, axis), x.ndim)


@RULES("BatchNorm")
def batch_norm(
    layer: Layer,
    x: Tensor,
    *,
    use_global_stats: bool = True,
    eps: float = 1e-5,
    moving_average_fraction: float = 0.999,
) -> Tensor:
    """The stored mean and variance are sums, and the third blob is what to divide them by."""
    if use_global_stats:
        count = emit.values(layer.blob(2), "the count").item()
        mean, variance = (layer.blob(at, x.shape[1]) * (1 / count if count else 0) for at in (0, 1))
    else:
        layer.blobs_read = 3  # it has them all the same
        mean, variance = normalization.batch_moments(x)
    ones, zeros = (emit.full(emit.shape_of(mean), fill) for fill in (1.0, 0.0))
    return normalization.batch_norm(x, ones, zeros, mean, variance, eps)


@RULES("LRN")
def local_response_norm(
    layer: Layer,
    x: Tensor,
    *,
    local_size: int = 5,
    alpha: float = 1,
    beta: float = 0.75,
    k: float = 1,
    norm_region: str = "ACROSS_CHANNELS",
) -> Tensor:
    emit.one_of("norm_region", norm_region, "ACROSS_CHANNELS", "WITHIN_CHANNEL")
    if norm_region == "ACROSS_CHANNELS":
        return normalization.local_response_norm(x, local_size, alpha, beta, k)
    slides = slides_over(emit.dims(x)[2:], [local_size] * 2, pads=[local_size // 2] * 4)
    mean = pooling.padded_average_pool(emit.square(x), slides, slides)
    return x * emit.power(mean * alpha + 1, -beta)  # here Caffe leaves out k


@RULES("MVN")
def standardize(
    layer: Layer,
    x: Tensor,
    *,
    normalize_variance: bool = True,
    across_channels: bool = False,
    eps: float = 1e-9,
) -> Tensor:
    _, deviation, variance = emit.moments(x, range(1 if across_channels else 2, x.ndim))
    return deviation / (emit.sqrt(variance) + eps) if normalize_variance else deviation


@RULES("Normalize")
def normalize(
    layer: Layer,
    x: Tensor,
    *,
    across_spatial: bool = True,
    channel_shared: bool = True,
    eps: float = 1e-10,
) -> Tensor:
    squares = emit.reduce("Sum", emit.square(x), range(1, x.ndim if across_spatial else 2), True)
    return x / emit.sqrt(squares + eps) * _by_channel(layer, x, channel_shared)


@RULES("InnerProduct")
def inner_product(
    layer: Layer,
    x: Tensor,
    *,
    num_output: int,
    bias_term: bool = True,
    axis: int = 1,
    transpose: bool = False,
) -> Tensor:
    w = layer.blob(0, *((-1, num_output) if transpose else (num_output, -1)))
    rows = emit.reshape(x, [*[0] * emit.axis_of(x, axis), -1])
    y = emit.matmul(rows, w, transpose_b=not transpose)
    return y + layer.blob(1, num_output) if bias_term else y


@RULES("Embed")
def embed(
    layer: Layer, x: Tensor, *, num_output: int, input_dim: int, bias_term: bool = True
) -> Tensor:
    y = emit.gather(layer.blob(0, input_dim, num_output), emit.cast(x, "int32"), 0)
    return y + layer.blob(1, num_output) if bias_term else y


@RULES("Reduction")
def reduction(
    layer: Layer, x: Tensor, *, operation: str = "SUM", axis: int = 0, coeff: float = 1
) -> Tensor:
    emit.one_of("operation", operation, "SUM", "ASUM", "SUMSQ", "MEAN")
    terms = (
        emit.absolute(x) if operation == "ASUM" else emit.square(x) if operation == "SUMSQ" else x
    )
    axes = range(emit.axis_of(x, axis), x.ndim)
    return _affine(emit.reduce("Mean" if operation == "MEAN" else "Sum", terms, axes), coeff, 0)


@RULES("ArgMax")
def arg_max(
    layer: Layer, x: Tensor, *, out_max_val: bool = False, top_k: int = 1, axis: int | None = None
) -> Tensor:
    """Indices are floats, and of equal values the last one wins."""
    rows, at = (emit.reshape(x, [0, 1, -1]), 2) if axis is None else (x, emit.axis_of(x, axis))
    values, places = indexing.top_k(emit.flip(rows, at), emit.const(top_k), at)
    indices = emit.cast(emit.dim(rows, at) - 1 - places, FLOAT32)
    if axis is not None:
        return values if out_max_val else indices
    return emit.along(emit.concat([indices, values], 1) if out_max_val else indices, 0, x.ndim)
