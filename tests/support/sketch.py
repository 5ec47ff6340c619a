"""Small random graphs around one compiled kernel, for comparing it with numpy's."""

import numpy as np

import opulate
from opulate import QuantParam, Tensor
from opulate.graph.quantization import store_integers

ACTIVATIONS = [
    "RELU", "RELU6", "RELU1", "SIGMOID", "TANH", "ELU", "SELU", "LEAKY_RELU", "ABS", "SOFTSIGN",
    "SWISH", "HSWISH", "HSIGMOID", "GELU", "FAST_GELU", "LINEAR",
]  # fmt: skip


class Sketch:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.builder = opulate.Builder()
        self.add = self.builder.add
        self.feeds, self.extra_outputs, self.integer_weights = [], [], {}

    def between(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def channels(self):
        return self.pick(self.between(1, 9), self.between(10, 70), self.pick(8, 16, 32, 48))

    def fused(self):
        return self.pick("NO_ACTIVATION", "RELU", "RELU6")

    def given(self, value):
        self.feeds.append(value)
        return self.builder.input(f"x{len(self.feeds)}", value.shape, value.dtype)

    def input(self, *shape):
        return self.with_gaps(self.given(self.normal(*shape)))

    def image(self, channels=None, least=1):
        size = self.between(least, least + 12, 2)
        return self.input(self.between(1, 2), *size, channels or self.channels())

    def with_gaps(self, x):
        """Sometimes, a reader that makes the plan put a border around `x`."""
        if len(x.shape) == 4 and x.dtype == np.float32 and self.pick(0, 0, 1):
            pooled = self.add("MaxPoolFusion", x, kernel_size=3, strides=1, pad=[2, 0, 1, 2])
            self.extra_outputs.append(pooled)
        return x

    def ending(self, x):
        """Element-wise nodes for the kernel before them to take in."""
        for _ in range(self.between(0, 2)):
            match self.between(0, 3):
                case 0:
                    name = self.pick(*ACTIVATIONS)
                    slope = {} if name == "HSIGMOID" else {"alpha": 0.2}
                    x = self.add("Activation", x, activation_type=name, **slope)
                case 1:
                    x = self.add("MulFusion", x, self.add("Activation", x, activation_type="TANH"))
                case kind:
                    shape = [self.pick(1, n) for n in x.shape][self.between(0, 1) :]
                    other = self.input(*shape) if kind == 2 else self.normal(*shape)
                    op = self.pick("AddFusion", "SubFusion", "MulFusion", "Maximum")
                    x = self.add(op, *self.pick((x, other), (other, x)))
        return self.with_gaps(x)

    def bytes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def quantized(self, tensor, dtype, scale):
        zero_point = int(self.bytes(dtype))
        tensor.dtype = np.dtype(dtype)
        tensor.quant = (QuantParam(scale, zero_point, inited=True),)
        return tensor

    def integer_operands(self, x_shape, weight_shape, filters):
        """x, a weight with a scale for each filter or with a zero point, and a bias."""
        dtype = self.pick(np.int8, np.int8, np.uint8)
        x = self.quantized(self.given(self.bytes(dtype, *x_shape)), dtype, 0.02)
        weight = Tensor.constant(self.bytes(dtype, *weight_shape))
        if dtype == np.uint8:
            self.quantized(weight, dtype, 0.01)
        else:
            scales = self.random.uniform(0.005, 0.02, filters).tolist()
            weight.quant = tuple(QuantParam(scale, inited=True) for scale in scales)
        return x, weight, np.array(self.between(-9000, 9000, filters), np.int32)

    def model(self, *outputs):
        model = self.builder.finish(*outputs, *self.extra_outputs)
        for node in model.nodes:
            for weight in self.integer_weights.keys() & node.inputs:
                store_integers(weight, *self.integer_weights[weight])
                node.quant_type = "QUANT_WEIGHT"
        return model


def convolution(s):
    group, kernel, dilation = s.pick(1, 1, 2, 3), s.between(1, 4, 2), s.between(1, 2, 2)
    depth, filters = s.channels(), s.channels()
    x, weight = s.image(depth * group, least=7), s.normal(filters * group, *kernel, depth)
    return s.add(
        "Conv2DFusion", x, weight / depth**0.5, s.normal(len(weight)), group=group,
        stride=s.between(1, 3, 2), dilation=dilation, pad_list=s.between(0, 3, 4),
        pad_mode=s.pick("PAD", "SAME"), activation_type=s.fused(),
    )  # fmt: skip


def winograd(s):
    depth, filters = s.between(24, 70, 2)
    x, weight = s.image(depth, least=s.pick(6, 20)), s.normal(filters, 3, 3, depth) / depth**0.5
    return s.add("Conv2DFusion", x, weight, s.normal(filters), pad_list=s.between(0, 2, 4))


def depthwise(s):
    channels = s.channels()
    return s.add(
        "Conv2DFusion", s.image(channels, least=9), s.normal(channels, *s.between(1, 5, 2), 1),
        group=channels, stride=s.between(1, 3, 2), dilation=s.between(1, 2, 2),
        pad_list=s.between(0, 2, 4), activation_type=s.fused(),
    )  # fmt: skip


def expansion(s):
    """Pointwise, depthwise and pointwise, with large tensors in between."""
    depth, wide, size = s.between(3, 9), s.pick(96, 100), s.pick(3, 3, 5)
    x = s.input(s.between(1, 2), *s.between(50, 70, 2), depth)
    x = s.add(
        "Conv2DFusion", x, s.normal(wide, 1, 1, depth), s.normal(wide), activation_type=s.fused()
    )
    x = s.add(
        "Conv2DFusion", s.pick(s.ending, lambda x: x)(x), s.normal(wide, size, size, 1), group=wide,
        stride=s.between(1, 2), pad_list=s.between(0, 6, 4), activation_type=s.fused(),
    )  # fmt: skip
    return s.add("Conv2DFusion", x, s.normal(depth, 1, 1, wide) / wide**0.5)


def transposed_convolution(s):
    stride, channels = s.between(1, 3, 2), s.channels()
    group, each = s.pick((1, s.channels()), (channels, 1))
    weight = s.normal(channels, *(n + s.between(0, 3) for n in stride), each) / channels**0.5
    return s.add(
        "Conv2dTransposeFusion", s.image(channels, least=5), weight, s.normal(group * each),
        group=group, stride=stride, pad_list=s.between(0, 2, 4), pad_mode=s.pick("PAD", "SAME"),
        output_paddings=s.between(0, 2, 2),
    )  # fmt: skip


def matrix_product(s):
    rows, depth, columns = s.channels(), s.channels(), s.channels()
    turn_a, turn_b, batch = (
        s.pick(False, True),
        s.pick(False, True),
        s.between(1, 3, s.between(0, 2)),
    )
    a = s.input(*batch, *(rows, depth)[:: -1 if turn_a else 1])
    b_shape = *[s.pick(1, n) for n in batch], *(depth, columns)[:: -1 if turn_b else 1]
    b = s.pick(s.input, s.normal)(*b_shape)
    return s.add("MatMulFusion", a, b, s.normal(columns), transpose_a=turn_a, transpose_b=turn_b)


def attention(s):
    batch, (rows, length), depth = (
        s.between(1, 3, s.between(0, 2)),
        s.between(150, 260, 2),
        s.channels(),
    )
    is_turned = s.pick(False, True)
    keys = s.input(*batch, *(depth, length)[:: -1 if is_turned else 1])
    scores = s.add("MatMulFusion", s.input(*batch, rows, depth), keys, transpose_b=is_turned)
    masked = s.add("AddFusion", s.add("DivFusion", scores, depth**0.5), s.input(length))
    return s.add("MatMulFusion", s.add("Softmax", masked), s.input(*batch, length, s.channels()))


def grouped_attention(s):
    """A few queries, or many, of heads that share their keys and values."""
    (heads, group), length = s.between(1, 3, 2), s.between(1, 90)
    rows, depth = s.pick(1, 1, 4, 37), s.pick(16, 48, 80, 10)
    keys, values = (s.input(heads, 1, length, depth) for _ in "kv")
    keys = s.add("MulFusion", s.add("Transpose", keys, [0, 1, 3, 2]), depth**-0.5)
    scores = s.add("MatMulFusion", s.input(heads, group, rows, depth), keys)
    peak = s.add("ReduceFusion", scores, [3], mode="ReduceMax", keep_dims=True)
    shares = s.add("Softmax", s.add("Minimum", scores, s.input(rows, length)), axis=[3])
    return s.add("MatMulFusion", s.add("MulFusion", shares, s.add("Sin", peak)), values)


def grouped_weights(s):
    """Widened by nodes, with a scale and perhaps a zero point for each group."""
    size, bits, columns = s.pick(8, 16, 32, 64), s.pick(4, 8), s.between(170, 200)
    shape, half = (columns, 256 // size + s.between(0, 1), size), 2 ** (bits - 1)
    codes = Tensor("codes")
    integers = s.random.integers(-half, half, shape).astype(np.int8)
    store_integers(codes, integers, (QuantParam(1, s.between(0, 1), num_bits=bits, inited=True),))
    weight = s.add("QuantDTypeCast", codes, src_t=32, dst_t=43)
    if s.pick(False, True):
        weight = s.add("SubFusion", weight, s.normal(*shape[:2], 1))
    weight = s.add("MulFusion", weight, s.normal(*shape[:2], 1) / (16 * half))
    x = s.input(s.pick(1, 2, 4, s.between(5, 30)), shape[1] * size)
    return s.add("MatMulFusion", x, s.add("Reshape", weight, [columns, -1]), transpose_b=True)


def full_connection(s):
    x = s.image(s.pick(s.between(1, 5), 64))
    depth, columns = int(np.prod(x.shape[1:])), s.channels()
    return s.add("FullConnection", x, s.normal(columns, depth) / depth**0.5, s.normal(columns))


def lstm(s):
    steps, batch, width, hidden, ways = (
        *s.between(1, 5, 2),
        s.channels(),
        s.channels(),
        s.between(1, 2),
    )
    x, h0, c0 = s.input(steps, batch, width), *(s.input(ways, batch, hidden) for _ in "hc")
    weights = [s.normal(ways, 4 * hidden, n) / 3 for n in (width, hidden, 2)]
    weights[2] = weights[2].reshape(ways, -1)
    flat = np.concatenate([w.ravel() for w in weights])
    operands = s.pick((x, *weights, h0, c0), (x, h0, c0, flat))
    y, *state = s.builder.add_multi("LSTM", *operands, outputs=3, bidirectional=ways == 2)
    s.extra_outputs += state
    return y


def gru(s):
    (steps, batch), width, hidden, ways = (
        s.between(1, 6, 2),
        s.channels(),
        s.channels(),
        s.between(1, 2),
    )
    x, h0 = s.input(steps, batch, width), s.input(ways, batch, hidden)
    w, r, bias = (s.normal(ways, 3 * hidden, n) / 3 for n in (width, hidden, 2))
    y, state = s.builder.add_multi(
        "GRU", x, w, r, bias.reshape(ways, -1), h0, outputs=2, bidirectional=ways == 2,
        linear_before_reset=s.between(0, 1),
    )  # fmt: skip
    s.extra_outputs.append(state)
    return y


def indexed(s):
    x, axis, depth = s.image(least=2), s.between(0, 3), s.between(1, 4)

    def indices(extent, *shape):
        return s.given(s.random.integers(-extent, extent, shape, np.int32))

    def coordinates():
        return s.given(s.random.integers(0, x.shape[:depth], (5, depth), np.int32))

    return s.pick(
        lambda: s.add("Gather", x, indices(x.shape[axis], *s.between(1, 9, s.between(0, 2))), axis),
        lambda: s.add("Gather", s.normal(30, s.channels()), indices(30, *s.between(1, 9, 2)), 0),
        lambda: s.add("Gather", x, -1, axis),
        lambda: s.add("GatherD", x, axis, indices(x.shape[axis], *x.shape)),
        lambda: s.add("GatherNd", x, coordinates()),
        lambda: s.add("ScatterNdUpdate", x, coordinates(), s.input(5, *x.shape[depth:])),
    )()


def logic(s):
    shape = s.between(1, 20, 2)
    x, (i, j) = s.input(*shape), (s.given(s.bytes(np.int32, *shape) >> s.pick(0, 29)) for _ in "ij")
    k = s.pick(
        lambda: s.add(s.pick("AddFusion", "SubFusion", "MulFusion", "Maximum", "Minimum"), i, j),
        lambda: s.add(s.pick("Neg", "Abs", "Square"), i),
        lambda: s.add("FloorMod", i, s.between(1, 9, shape[1])),
    )()
    compare = "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"
    a = s.add(s.pick(*compare), k, j)
    b = s.add(s.pick(*compare), s.add(s.pick("Floor", "Ceil"), x), s.pick(0.0, np.nan))
    truth = s.add(s.pick("LogicalAnd", "LogicalOr"), s.add("LogicalNot", a), b)
    s.extra_outputs += s.pick([k, a], [s.add("Where", truth, k, j)], [s.add("Cast", truth, 34)])
    return s.add("Where", truth, x, s.add("Cast", s.add("Cast", j, 30), 43))


def pooling(s):
    return s.add(
        s.pick("MaxPoolFusion", "AvgPoolFusion"), s.image(least=4), kernel_size=s.between(2, 4, 2),
        strides=s.between(1, 2, 2), pad=s.between(0, 1, 4), global_=s.pick(False, False, True),
        pad_mode=s.pick("PAD", "SAME"), activation_type=s.fused(),
    )  # fmt: skip


def resize(s):
    return s.add(
        "Resize", s.image(), s.between(1, 20, 2), method=s.pick("LINEAR", "NEAREST", "CUBIC"),
        coordinate_transform_mode=s.pick("ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL"),
        cubic_coeff=-0.75,
    )  # fmt: skip


def along_an_axis(s):
    x, axis = s.image(), s.between(0, 3)
    match s.between(0, 4):
        case 0:
            return s.add("Softmax", x, axis=axis)
        case 3:
            return s.add("InstanceNorm", x, *s.normal(2, x.shape[3]), epsilon=1e-3)
        case 4:
            ties = s.add("Floor", s.pick(x, s.add("Sqrt", x)))  # and NaN
            op = s.pick("ArgMaxFusion", "ArgMinFusion")
            return s.add("Cast", s.add(op, ties, axis=axis, keep_dims=True), 43)
        case 1:
            gamma, beta = s.normal(2, *x.shape[axis:])
            attrs = {"begin_norm_axis": axis, "begin_params_axis": axis, "epsilon": 1e-3}
            return s.add("LayerNormFusion", x, gamma, beta, **attrs)
    mode = s.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
    axes = list(range(axis, s.between(axis, 3) + 1))
    return s.add("ReduceFusion", x, axes, mode=mode, keep_dims=True)


def element_wise(s):
    x = s.image()
    per_channel = np.abs(s.normal(4, x.shape[3])) + 0.1
    return s.pick(
        lambda: s.add("PReLUFusion", x, per_channel[0]),
        lambda: s.add("FusedBatchNorm", x, *per_channel),
        lambda: s.add(
            "ScaleFusion", x, *s.normal(2, x.shape[1]), axis=1, activation_type=s.fused()
        ),
        lambda: s.add(s.pick("Sqrt", "Rsqrt"), s.add("Abs", x)),
        lambda: s.add(s.pick("Erf", "Neg", "Square", "ExpFusion"), x),
        lambda: s.add("PowFusion", x, s.pick(2.0, 3.0), scale=0.5, shift=1),
        lambda: s.add("Clip", x, min=-0.5, max=0.25),
        lambda: s.add("AddN", x, s.input(*x.shape), x),
        lambda: s.add("DivFusion", x, per_channel[1]),
    )()


def movement(s):
    x, axis = s.image(4 * s.between(1, 5), least=2), s.between(0, 3)
    other = [*x.shape[:axis], s.between(1, 9), *x.shape[axis + 1 :]]
    begin = [s.between(0, n - 1) for n in x.shape]
    return s.pick(
        lambda: s.add("Transpose", x, s.random.permutation(4).tolist()),
        lambda: s.add("Transpose", x, s.pick([0, 3, 1, 2], [0, 2, 3, 1])),
        lambda: s.add("Concat", x, s.input(*other), s.normal(*other), axis=axis),
        lambda: s.add("Stack", x, s.input(*x.shape), axis=axis),
        lambda: s.builder.add_multi("Split", x, outputs=2, axis=3, size_splits=[3, -1])[1],
        lambda: s.add("StridedSlice", x, begin, list(x.shape), s.between(1, 2, 4)),
        lambda: s.add("ReverseV2", x, axis=[axis]),
        lambda: s.add("PadFusion", x, s.between(0, 2, 8), constant_value=1.5),
        lambda: s.add("PadFusion", x, s.between(0, 1, 8), padding_mode="SYMMETRIC"),
        lambda: s.add("DepthToSpace", x, block_size=2, mode=s.pick("DCR", "CRD")),
        lambda: s.add("Gather", x, s.between(0, x.shape[axis] - 1, 3), axis),
        lambda: s.add("TileFusion", x, s.between(1, 2, 4)),
        lambda: s.add("Reshape", x, list(x.shape[::-1])),
    )()


def integer_convolution(s):
    channels, kernel = s.channels(), s.between(1, 3, 2)
    group, filters = s.pick((1, s.channels()), (channels, channels))
    x_shape, weight_shape = (
        (1, *s.between(4, 12, 2), channels),
        (filters, *kernel, channels // group),
    )
    operands = s.integer_operands(x_shape, weight_shape, filters)
    y = s.add(
        "Conv2DFusion", *operands, group=group, stride=s.between(1, 2, 2),
        pad_list=s.between(0, 2, 4), activation_type=s.fused(),
    )  # fmt: skip
    usual = 0.03 * np.prod(weight_shape[1:]) ** 0.5
    return s.quantized(y, operands[0].dtype, s.pick(usual, usual, 0.0003))


def integer_product(s):
    rows, depth, columns = s.channels(), s.between(1, 300), s.channels()
    turn_a = s.pick(False, True)
    x_shape = (rows, depth)[:: -1 if turn_a else 1]
    operands = s.integer_operands(x_shape, (depth, columns), columns)
    dtype = operands[0].dtype
    y = s.quantized(s.add("MatMulFusion", *operands, transpose_a=turn_a), dtype, 0.03 * depth**0.5)
    other = s.quantized(s.given(s.bytes(dtype, rows, columns)), dtype, 0.1)
    return s.quantized(s.add("AddFusion", y, other), dtype, 0.2)


def integer_pooling(s):
    dtype = s.pick(np.int8, np.uint8)
    x = s.quantized(s.given(s.bytes(dtype, 2, *s.between(4, 9, 2), s.channels())), dtype, 0.07)
    y = s.add(
        s.pick("MaxPoolFusion", "AvgPoolFusion"), x, kernel_size=s.between(2, 4, 2),
        pad=s.between(0, 1, 4), global_=s.pick(False, False, True), activation_type=s.fused(),
    )  # fmt: skip
    y.dtype, y.quant = x.dtype, x.quant
    return y


def dynamic_product(s):
    shape, columns = (*s.between(1, 12, s.between(1, 2)), s.between(1, 200)), s.channels()
    shape, columns = s.pick((shape, columns), (shape, columns), ((s.between(1, 2), 1024), 101))
    x = s.pick(s.normal(*shape), s.normal(*shape) + 300, np.resize(np.float32([-1, 0.5, 1]), shape))
    rows = {"activation_channel": True, "prefer_axes": list(range(len(shape) - 1))}
    q = s.add("DynamicQuant", s.given(x), symmetric=s.pick(False, True), **s.pick({}, rows))
    is_turned = s.pick(False, True)
    weight = Tensor.constant(s.bytes(np.int8, *(shape[-1], columns)[:: -1 if is_turned else 1]))
    weight.quant = tuple(
        QuantParam(scale, zero_point, inited=True)
        for scale, zero_point in s.pick(
            [(0.01, 3)], [(n / 999, 0) for n in s.between(1, 9, columns)]
        )
    )
    return s.add("MatMulFusion", q, weight, s.normal(columns), transpose_b=is_turned)


def narrow_weights(s):
    """Large enough to be kept as they are stored."""
    (depth, columns), rows = s.between(182, 260, 2), s.pick(1, 3, s.between(5, 30))
    depth = s.pick(depth, 640)
    form = s.pick("dense", "turned", "convolution", "table")
    shape = {"dense": (depth, columns), "convolution": (columns, 1, 2, depth)}.get(
        form, (columns, depth)
    )
    weight = Tensor.constant(s.normal(*shape).astype(np.float16))
    if s.pick(False, True):
        entries = [
            QuantParam(n / 999, s.between(-9, 9), var_corr=1.1, mean_corr=0.01, inited=True)
            for n in s.between(1, 9, s.pick(1, columns))
        ]
        s.integer_weights[weight] = s.bytes(np.int8, *shape), tuple(entries)
    if form == "table":
        return s.add("Gather", weight, s.given(np.int32(s.between(-99, 99, rows))), 0)
    if form == "convolution":
        return s.add("Conv2DFusion", s.input(1, rows, 2, depth), weight)
    return s.add("MatMulFusion", s.input(rows, depth), weight, transpose_b=form == "turned")


def integer_join(s):
    shape, axis = s.between(1, 9, 2), s.between(0, 1)
    parts = [
        s.quantized(s.given(s.bytes(np.uint8, *shape)), np.uint8, scale) for scale in (0.1, 0.17)
    ]
    joined = s.quantized(s.add("Concat", *parts, axis=axis), np.uint8, 0.13)
    return s.quantized(s.add("QuantDTypeCast", joined, src_t=37, dst_t=32), np.int8, 0.13)


FLOAT_KINDS = [
    convolution, winograd, depthwise, expansion, transposed_convolution, matrix_product,
    attention, lstm, full_connection, pooling, resize, along_an_axis, element_wise, movement,
    gru, indexed, logic, narrow_weights, grouped_attention, grouped_weights,
]  # fmt: skip
INTEGER_KINDS = [
    integer_convolution,
    integer_product,
    integer_pooling,
    integer_join,
    dynamic_product,
]


def sketch(kind, seed):
    """A model and its inputs."""
    s = Sketch([seed, *kind.__name__.encode()])
    y = kind(s)
    return s.model(s.ending(y) if kind in FLOAT_KINDS else y), s.feeds


def assert_agree(found, wanted, case):
    for name, got in found.items():
        if got.dtype == np.float32:
            tolerance = 2e-5 * max(1, np.abs(wanted[name]).max(initial=0))
            np.testing.assert_allclose(got, wanted[name], 0, tolerance, err_msg=case, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted[name], err_msg=case, strict=True)
