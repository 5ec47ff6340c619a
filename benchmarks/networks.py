"""The three benchmark networks as ONNX, with seeded random weights and batch norm folded."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """`g.Relu(x)` adds an ONNX node and returns its output. Arrays become initialisers."""

    def __init__(self):
        self.nodes, self.constants = [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, op):
        def add(*operands, **attributes):
            inputs = [o if isinstance(o, str) else self.constant(o) for o in operands]
            number = len(self.nodes)
            self.nodes.append(
                helper.make_node(op, inputs, [f"t{number}"], f"n{number}", **attributes)
            )
            return f"t{number}"

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape, deviation=0.05):
        return self.random.standard_normal(shape) * deviation

    def convolution(self, x, inputs, outputs, size, stride=1, groups=1):
        shape = outputs, inputs // groups, size, size
        return self.Conv(
            x,
            self.normal(*shape, deviation=math.sqrt(1.3 / math.prod(shape[1:]))),
            self.normal(outputs),
            kernel_shape=shape[2:],
            strides=(stride, stride),
            pads=[size // 2] * 4,
            group=groups,
        )

    def linear(self, x, inputs, outputs):
        product = self.MatMul(x, self.normal(inputs, outputs, deviation=inputs**-0.5))
        return self.Add(product, self.normal(outputs))

    def classifier(self, x, channels):
        return self.linear(self.Flatten(self.GlobalAveragePool(x)), channels, 1000)

    def normalised(self, x, width):
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        variance = self.ReduceMean(self.Pow(centred, 2.0), axes=[-1])
        unit = self.Div(centred, self.Sqrt(self.Add(variance, 1e-5)))
        return self.Add(self.Mul(unit, np.ones(width)), self.normal(width))

    def model(self, input_shape, output, output_shape):
        ends = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
            for name, shape in (("x", input_shape), (output, output_shape))
        ]
        graph = helper.make_graph(self.nodes, "benchmark", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


def mobilenet_v2(batch=1):
    g = Graph()
    widths = [16] + [24] * 2 + [32] * 3 + [64] * 4 + [96] * 3 + [160] * 3 + [320]
    x, width = g.Clip(g.convolution("x", 3, 32, 3, stride=2), 0.0, 6.0), 32
    for block, out in enumerate(widths):
        stride = 2 if block in (1, 3, 6, 13) else 1
        wide = 6 * width if block else width
        y = g.Clip(g.convolution(x, width, wide, 1), 0.0, 6.0) if block else x
        y = g.Clip(g.convolution(y, wide, wide, 3, stride, groups=wide), 0.0, 6.0)
        y = g.convolution(y, wide, out, 1)
        x, width = g.Add(x, y) if out == width else y, out
    x = g.Clip(g.convolution(x, width, 1280, 1), 0.0, 6.0)
    return g.model([batch, 3, 224, 224], g.classifier(x, 1280), [batch, 1000])


def resnet18(batch=1):
    g = Graph()
    x, width = g.Relu(g.convolution("x", 3, 64, 7, stride=2)), 64
    x = g.MaxPool(x, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    for out in np.repeat([64, 128, 256, 512], 2).tolist():
        y = g.Relu(g.convolution(x, width, out, 3, stride=out // width))
        y = g.convolution(y, out, out, 3)
        shortcut = x if out == width else g.convolution(x, width, out, 1, stride=2)
        x, width = g.Relu(g.Add(y, shortcut)), out
    return g.model([batch, 3, 224, 224], g.classifier(x, width), [batch, 1000])


def encoder(batch=1, tokens=128, width=384, heads=12, layers=6):
    """A transformer of MiniLM-L6's size, from the embeddings on."""
    g, x = Graph(), "x"

    def by_head(x, order):
        split = g.Reshape(g.linear(x, width, width), [batch, tokens, heads, width // heads])
        return g.Transpose(split, perm=order)

    for _ in range(layers):
        query, key, value = [by_head(x, p) for p in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))]
        shares = g.Softmax(g.Div(g.MatMul(query, key), math.sqrt(width // heads)), axis=-1)
        mixed = g.Transpose(g.MatMul(shares, value), perm=(0, 2, 1, 3))
        attended = g.linear(g.Reshape(mixed, [batch, tokens, width]), width, width)
        x = g.normalised(g.Add(x, attended), width)
        wide = g.linear(x, width, 4 * width)
        gelu = g.Mul(g.Mul(wide, g.Add(g.Erf(g.Div(wide, math.sqrt(2))), 1.0)), 0.5)
        x = g.normalised(g.Add(x, g.linear(gelu, 4 * width, width)), width)
    return g.model([batch, tokens, width], x, [batch, tokens, width])


NETWORKS = {build.__name__: build for build in (mobilenet_v2, resnet18, encoder)}
