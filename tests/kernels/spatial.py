"""Plain loops and one-node models, for the operators that work on images and matrices."""

import itertools

import numpy as np
import pytest

import opulate
from opulate.graph import Model, Node, QuantParam, Tensor
from opulate.graph.defaults import with_defaults

BOUNDS = {"NO_ACTIVATION": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6)}
BACKENDS = ["numpy", "auto"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def stored(shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def refused(message):
    return pytest.raises(opulate.OpulateError, match=message)


def entries(scales, zero_points=0):
    scales, zero_points = np.broadcast_arrays(np.atleast_1d(scales), zero_points)
    return tuple(map(QuantParam, scales.tolist(), zero_points.tolist()))


def quantized(shape, scale, zero_point=0, dtype=np.int8, name=""):
    return Tensor(name, shape, dtype, quant=entries(scale, zero_point))


def one_node(op, inputs, output, quant_type="QUANT_NONE", **attrs):
    """A model whose inputs are those of the tensors `inputs` that are no constants."""
    node = Node(
        op, inputs, [output], with_defaults(op, attrs, [t.shape for t in inputs]), name="node"
    )
    node.quant_type = quant_type
    for position, tensor in enumerate([*inputs, output]):
        tensor.name = f"t{position}"
    return Model([tensor for tensor in inputs if not tensor.is_constant], [output], [node])


def run(model, *feeds, backend="numpy"):
    (result,) = opulate.Session(model, backend).run(list(feeds)).values()
    return result


def convolve(x, weight, stride, dilation, pads, group, term=np.multiply):
    padded = np.pad(x.astype(np.float64), ((0, 0), pads[:2], pads[2:], (0, 0)))
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[1:3], dilation, strict=True)]
    size = [(n - k) // s + 1 for n, k, s in zip(padded.shape[1:3], spans, stride, strict=True)]
    y, depth = np.zeros((len(x), *size, len(weight))), weight.shape[3]
    for row, column, out in np.ndindex(y.shape[1:]):
        top, left = row * stride[0], column * stride[1]
        first = out // (len(weight) // group) * depth
        block = padded[:, top : top + spans[0], left : left + spans[1], first : first + depth]
        y[:, row, column, out] = term(block[:, :: dilation[0], :: dilation[1]], weight[out]).sum(
            (1, 2, 3)
        )
    return y


def scatter(x, weight, stride, dilation, pads, group, extra=(0, 0)):
    """The transposed convolution: each pixel adds a copy of the kernel to the result."""
    channels, *kernel, each = weight.shape
    size = [
        (x.shape[1 + a] - 1) * stride[a] + (kernel[a] - 1) * dilation[a] + 1 + extra[a]
        for a in (0, 1)
    ]
    y = np.zeros((len(x), *size, each * group))
    for row, column, i, j in itertools.product(*map(range, (*x.shape[1:3], *kernel))):
        at = y[:, row * stride[0] + i * dilation[0], column * stride[1] + j * dilation[1]]
        for channel in range(channels):
            first = channel // (channels // group) * each
            at[:, first : first + each] += np.outer(
                x[:, row, column, channel], weight[channel, i, j]
            )
    return y[:, pads[0] : size[0] - pads[1], pads[2] : size[1] - pads[3]]


def same_pads(size, kernel, stride, dilation=(1, 1)):
    pads = []
    for n, k, s, d in zip(size, kernel, stride, dilation, strict=True):
        excess = max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0)
        pads += [excess // 2, excess - excess // 2]
    return tuple(pads)
