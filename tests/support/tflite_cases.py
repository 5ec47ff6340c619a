"""One-operator .tflite graphs by name: `FLOAT` on real numbers, and `QUANTIZED`."""

import struct

import numpy as np
from flatbuffers import flexbuffers

from support.tflite import const, fed, floats, integers, out, single, state, weights

FLOAT, QUANTIZED = {}, {}


def case(code, *operands, into=FLOAT, **options):
    count = sum(name.rpartition("-")[0] == code for name in into)
    into[f"{code}-{count}"] = single(code, *operands, **options)


def x(*shape, **bounds):
    return fed(floats(*shape, **bounds))


def whole(*shape, low=-9, high=10):
    return fed(integers(*shape, low=low, high=high, dtype="int32"))


def flags(*shape):
    return fed(floats(*shape) > 0)


def window(padding="SAME", h=1, w=1, activation="NONE", **more):
    options = {"padding": padding, "stride_h": h, "stride_w": w}
    return options | {"fused_activation_function": activation} | more


def results(count, *spec):
    return [out(*spec) for _ in range(count)]


# Element by element.
for code in """ABS CEIL COS EXP FLOOR NEG ROUND SIN SQUARE ZEROS_LIKE SIGN RELU RELU6 RELU_N1_TO_1
    RELU_0_TO_1 TANH LOGISTIC HARD_SWISH ELU GELU LOG_SOFTMAX L2_NORMALIZATION""".split():  # noqa: SIM905
    case(code, x(2, 3, 5, low=-8, high=8))
for code in "LOG", "SQRT", "RSQRT":
    case(code, x(2, 7, low=0.1, high=9))
for code in "ADD", "SUB", "MUL", "DIV":
    for activation in "NONE", "RELU6", "RELU_N1_TO_1":
        case(code, x(2, 3, 4, low=-8, high=8), x(3, 1), fused_activation_function=activation)
    case(code, whole(2, 5), whole(5, low=1))
for code in "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD":
    case(code, x(2, 3, 4), x(4))
    case(code, whole(2, 5), [2, -3, 4, 5, -1])
for code in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
    case(code, whole(4, 5, low=0, high=3), whole(5, low=0, high=3), to=out("bool"))
case("LOGICAL_AND", flags(3, 4), flags(4))
case("LOGICAL_OR", flags(3, 4), flags(4))
case("LOGICAL_NOT", flags(3, 4))
case("POW", x(2, 3, low=0.1, high=3), x(3))
case("ADD_N", x(2, 3), weights(2, 3), weights(2, 3))
case("RIGHT_SHIFT", whole(6, low=-99, high=99), [0, 1, 2, 3, 4, 5])
case("GELU", x(2, 9, low=-4, high=4), approximate=True)
case("LEAKY_RELU", x(2, 9), alpha=0.3)
case("PRELU", x(2, 3, 3, 4), weights(1, 1, 4))
case("PRELU", x(2, 3, 3, 4), weights(3, 3, 4))
case("PRELU", x(2, 4), weights(4))
case("SELECT", flags(3), x(3, 3), weights(3, 3), to=out())
case("SELECT_V2", flags(3), x(3, 3), 0.5, to=out())
case("CAST", x(2, 9, low=-9, high=9), to=out("int64"))
case("CAST", x(2, 9), to=out("bool"))
case("CAST", flags(2, 9), to=out())
case("CAST", fed(integers(2, 9, low=0, high=256, dtype="uint8")), to=out())
case("CAST", fed(integers(2, 9, low=0, high=256, dtype="uint8"), 0.1, 7), to=out())
case("FAKE_QUANT", x(2, 50, low=-3, high=3), min=-1.1, max=2.0, num_bits=5)

# Convolution, pooling, products.
case("CONV_2D", x(2, 7, 8, 3), weights(4, 3, 2, 3), weights(4), **window("SAME", 2, 3, "RELU"))
case("CONV_2D", x(2, 9, 8, 4), weights(6, 3, 2, 2), weights(6), **window(dilation_h_factor=2))
case("CONV_2D", x(2, 5, 5, 3), x(2, 2, 2, 3), weights(2), **window("VALID", 1, 1, "RELU_N1_TO_1"))
for multiplier in 1, 2:
    size, options = 3 * multiplier, window("SAME", 2, 1, depth_multiplier=multiplier)
    case("DEPTHWISE_CONV_2D", x(2, 6, 7, 3), weights(1, 3, 2, size), weights(size), **options)
for padding in "SAME", "VALID":
    options = window(padding, 2, 1, "RELU", stride_d=2, dilation_w_factor=2)
    case("CONV_3D", x(2, 6, 5, 6, 2), weights(3, 2, 2, 2, 3), weights(3), **options)
    for code in "MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D":
        case(code, x(2, 7, 8, 3), **window(padding, 2, 3, filter_height=3, filter_width=4))
for padding, kernel, size in [("SAME", 3, 8), ("SAME", 4, 7), ("SAME", 1, 8), ("VALID", 3, 10)]:
    for shape in const([2, size, size, 5]), fed([2, size, size, 5]):
        operands = shape, weights(5, kernel, kernel, 3), x(2, 4, 4, 3), weights(5)
        case("TRANSPOSE_CONV", *operands, to=out(), **window(padding, 2, 2))
for padding, kernel, size in [(1, 2, 8), (1, 3, 8), (2, 3, 9)]:
    operands = x(1, 4, 4, 3), weights(2, kernel, kernel, 3), weights(2)
    packed, y = struct.pack("<3i", padding, 2, 2), out(shape=[1, size, size, 2])
    case("Custom:Convolution2DTransposeBias", *operands, to=y, custom_options=packed)
case("FULLY_CONNECTED", x(2, 3, 4), weights(5, 6), None)
case("FULLY_CONNECTED", x(2, 3, 4), weights(5, 4), weights(5), keep_num_dims=True)
case("FULLY_CONNECTED", x(2, 4), x(5, 4), weights(5), fused_activation_function="RELU")
case("BATCH_MATMUL", x(2, 1, 3, 4), x(3, 4, 5))
case("BATCH_MATMUL", x(2, 4, 3), weights(5, 4), adj_x=True, adj_y=True)

# Images.
for size in [6, 10], [7, 4], [1, 2]:
    for options in {}, {"align_corners": True}, {"half_pixel_centers": True}:
        case("RESIZE_BILINEAR", x(2, 3, 5, 2), size, **options)
        case("RESIZE_NEAREST_NEIGHBOR", x(2, 3, 5, 2), size, **options)
case("RESIZE_BILINEAR", x(2, 3, 5, 2), fed([4, 9]), half_pixel_centers=True)
case("RESIZE_NEAREST_NEIGHBOR", x(2, 3, 5, 2), fed([4, 9]), half_pixel_centers=True)
case("DEPTH_TO_SPACE", x(2, 2, 3, 8), block_size=2)
case("SPACE_TO_DEPTH", x(2, 4, 6, 3), block_size=2)
case("SPACE_TO_BATCH_ND", x(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]])
case("SPACE_TO_BATCH_ND", x(2, 5, 3), [2], [[1, 2]])
case("BATCH_TO_SPACE_ND", x(12, 3, 2, 3), [2, 3], [[1, 0], [0, 2]])
case("BATCH_TO_SPACE_ND", x(4, 3, 2), [2], [[1, 1]])
case("BATCH_TO_SPACE_ND", x(4, 3, 2, 3), fed([2, 2]), fed([[1, 0], [0, 1]]))
case("LOCAL_RESPONSE_NORMALIZATION", x(2, 2, 3, 7), radius=2, bias=1.5, alpha=0.4, beta=0.6)
for is_regular in False, True:
    options = {"max_detections": 4, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.4, "use_regular_nms": is_regular}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = x(1, 20, 4), x(1, 20, 4, low=0), floats(20, 4, low=0.2, high=0.8)
    packed = bytes(flexbuffers.Dumps(options))
    case("Custom:TFLite_Detection_PostProcess", *operands, to=results(4), custom_options=packed)
for limit, least_score in (3, -0.5), (20, 0.1), (4, 2.0):
    operands = x(12, 4, low=0), x(12), limit, 0.2, least_score
    case("NON_MAX_SUPPRESSION_V4", *operands, to=results(2, "int32"))
halves = fed(np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [2, 2, 3, 3]])), fed([0.9, 0.8, 0.7])
case("NON_MAX_SUPPRESSION_V5", *halves, 3, 0.5, 0.0, 0.0, to=[out("int32"), out(), out("int32")])

# Reductions.
for code in "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD":
    case(code, x(2, 3, 4, 5), [1, -2, 1], keep_dims=code < "S")
case("REDUCE_ALL", flags(5, 2), [1])
case("REDUCE_ANY", flags(5, 2), 1, keep_dims=True)
case("SUM", x(2, 3), fed([1]))
case("ARG_MAX", x(2, 3, 4), -1, to=out("int64"), output_type="INT64")
case("ARG_MIN", x(2, 3, 4), [1], to=out("int32"), output_type="INT32")
case("TOPK_V2", x(2, 9), 3, to=[out(), out("int32")])
case("CUMSUM", x(2, 5), 1, exclusive=True, reverse=True)
case("SOFTMAX", x(2, 3, 5), beta=1.0)
case("SOFTMAX", x(2, 5), beta=0.4)
case("L2_NORMALIZATION", x(2, 5, low=-1e-4, high=1e-4))

# Layout.
case("RESHAPE", x(2, 3, 4), [-1, 6])
case("RESHAPE", x(2, 3, 4), new_shape=[4, -1])
case("RESHAPE", x(2, 3, 4), fed([8, 3]))
case("SQUEEZE", x(2, 1, 4, 1), squeeze_dims=[-1])
case("SQUEEZE", x(2, 1, 4, 1))
case("EXPAND_DIMS", x(2, 3), -1)
case("TRANSPOSE", x(2, 3, 4), [-1, 0, 1])
case("CONCATENATION", x(2, 3), x(2, 4), weights(2, 1), axis=-1)
case("PACK", x(2, 3), weights(2, 3), values_count=2, axis=-1)
case("UNPACK", x(2, 3, 4), to=results(3), num=3, axis=-2)
case("SPLIT", -1, x(2, 6), to=results(3), num_splits=3)
case("SPLIT_V", x(2, 7), [2, -1, 1], 1, to=results(3), num_splits=3)
case("SLICE", x(2, 5, 4), [0, 1, 2], [-1, 3, 1])
case("STRIDED_SLICE", x(2, 5, 4), [0, 1, 3], [9, -1, 0], [1, 2, -1])
case("STRIDED_SLICE", x(2, 5, 4), [0, -1], [0, 0], [1, 1], end_mask=1, shrink_axis_mask=2)
case("STRIDED_SLICE", x(2, 5, 4), [0, 0], [0, 0], [1, -1], begin_mask=3, end_mask=3)
case("STRIDED_SLICE", x(2, 5, 4), [0, 0, 1], [0, 0, 3], [1] * 3, ellipsis_mask=1, new_axis_mask=2)
case("STRIDED_SLICE", x(2, 5), [0, 1], [2, 3], [1, 1], offset=True)
case("PAD", x(2, 3, 4), [[0, 0], [1, 2], [3, 0]])
case("PADV2", x(2, 3), [[0, 1], [1, 2]], 2.5)
case("PADV2", whole(2, 3), [[0, 1], [1, 2]], 7)
case("MIRROR_PAD", x(2, 3, 4), [[0, 0], [1, 2], [3, 0]], mode="REFLECT")
case("MIRROR_PAD", x(2, 3, 4), [[0, 0], [1, 2], [3, 0]], mode="SYMMETRIC")
case("DILATE", x(2, 3, 4), [2, 1, 3], 0.0)
case("DILATE", x(2, 3), [1, 2], -1.5)
case("TILE", x(2, 3), [2, 3])
case("BROADCAST_TO", x(2, 1), [3, 2, 4])
case("BROADCAST_ARGS", fed([3, 1, 5]), fed([4, 1]))
case("REVERSE_V2", x(2, 3, 4), [-2])
case("REVERSE_SEQUENCE", x(2, 4, 3), [3, 2], seq_dim=1, batch_dim=0)

# Indexing.
case("GATHER", x(2, 5, 3), whole(2, 2, low=0, high=5), axis=-2)
case("GATHER", x(2, 5, 3), whole(2, 4, low=0, high=5), axis=1, batch_dims=1)
case("GATHER", x(2, 3, 5, 2), whole(2, 4, 2, low=0, high=5), axis=2, batch_dims=1)
case("GATHER_ND", x(3, 4, 2), [[2, 1], [0, 3]])
case("EMBEDDING_LOOKUP", whole(4, low=0, high=6), weights(6, 3), to=out())
case("SCATTER_ND", [[1, 0], [2, 2], [1, 0]], x(3, 2), [3, 4, 2], to=out())
case("SPARSE_TO_DENSE", fed([[0, 1], [2, 2]]), [3, 4], x(2), -1.0, to=out())
case("SPARSE_TO_DENSE", fed([1, 3]), [5], 2.0, 0.0, to=out())
case("SEGMENT_SUM", x(4, 3), fed([0, 0, 1, 2]))
case("UNSORTED_SEGMENT_SUM", x(4, 3), fed([2, -1, 0, 2]), 4)
case("DYNAMIC_UPDATE_SLICE", x(2, 5, 3), weights(1, 2, 3), fed([1, 4, 0]))
case("MATRIX_DIAG", x(2, 3))
case("MATRIX_SET_DIAG", x(2, 4, 3), weights(2, 3))
case("MATRIX_SET_DIAG", x(2, 3, 4), weights(2, 3))
case("ONE_HOT", whole(2, 3, low=-1, high=5), 4, 2.0, -1.0, to=out(), axis=1)
case("ONE_HOT", whole(5, low=0, high=4), 4, 1.0, 0.0, to=out(), axis=-1)
case("WHERE", flags(3, 4), to=out("int64"))
case("UNIQUE", whole(9, low=0, high=4), to=results(2, "int32"))
case("FILL", fed([2, 3]), 1.5, to=out())
case("RANGE", 1, fed(9), 3)


# Sequences.
def lstm_weights(features, size, *, cifg=False, peephole=False, projection=0):
    def gates(*shape, count=4):
        return [None if cifg else weights(*shape), *(weights(*shape) for _ in range(count - 1))]

    return [
        *gates(size, features),
        *gates(size, projection or size),
        *(gates(size, count=3) if peephole else [None] * 3),
        *gates(size),
        *([weights(projection, size), weights(projection)] if projection else [None] * 2),
    ]


def lstm(*, norm=False, kind=None, time_major=False, **options):
    kind = kind or {}
    states = state(2, kind.get("projection", 4)), state(2, 4)
    norms = [weights(4) if norm else None for _ in range(4)]
    operands = *lstm_weights(3, 4, **kind), *states, *norms
    options = {"fused_activation_function": "TANH", "time_major": time_major} | options
    sequence = x(5, 2, 3) if time_major else x(2, 5, 3)
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", sequence, *operands, **options)


lstm()
lstm(time_major=True, cell_clip=10.0)
lstm(cell_clip=0.2)
lstm(kind={"cifg": True, "peephole": True}, fused_activation_function="RELU")
lstm(kind={"peephole": True, "projection": 2}, norm=True, proj_clip=0.6)
operands = *lstm_weights(3, 4), *lstm_weights(3, 4), *(state(2, 4) for _ in range(4)), *[None] * 9
options = {"fused_activation_function": "TANH", "time_major": False}
case("BIDIRECTIONAL_SEQUENCE_LSTM", x(2, 5, 3), *operands, to=results(2), **options)
operands = weights(4, 3), weights(4, 4), weights(4), state(2, 4)
case("UNIDIRECTIONAL_SEQUENCE_RNN", x(2, 5, 3), *operands, fused_activation_function="TANH")


# Quantised.
def quantized_cases(dtype, shift):
    def q(*shape, scale=0.02, zero_point=-9, make=fed, axis=0):
        stored = integers(*shape, low=shift - 127, high=shift + 128, dtype=dtype)
        return make(stored, scale, zero_point + shift, axis)

    def y(scale=0.05, zero_point=11):
        return out(dtype, scale, zero_point + shift)

    def layer(*shape, axis=0):
        """A weight and its bias: by channel for int8, and with a zero point for uint8."""
        scale = 0.004 if shift else np.linspace(0.002, 0.005, shape[axis])
        bias = integers(shape[axis], low=-3000, high=3000, dtype="int32")
        weight = q(*shape, scale=scale, zero_point=5 if shift else 0, make=const, axis=axis)
        return weight, const(bias, 0.02 * scale)

    def add(code, *operands, **options):
        case(code, *operands, into=QUANTIZED, **options)

    add("CONV_2D", q(2, 6, 7, 3), *layer(4, 3, 3, 3), to=y(), **window("SAME", 2, 1, "RELU6"))
    add(
        "CONV_2D",
        q(1, 6, 7, 3),
        *layer(4, 1, 1, 3),
        to=y(),
        **window("VALID", 1, 1, "RELU_N1_TO_1"),
    )
    add("CONV_2D", q(1, 9, 9, 3), *layer(4, 3, 3, 3), to=y(), **window(dilation_h_factor=2))
    for size in 3, 6:
        options = window(depth_multiplier=size // 3)
        add("DEPTHWISE_CONV_2D", q(2, 6, 7, 3), *layer(1, 3, 3, size, axis=3), to=y(), **options)
    weight, bias = layer(4, 3, 3, 3)
    add("TRANSPOSE_CONV", [1, 8, 8, 4], weight, q(1, 4, 4, 3), bias, to=y(), **window("SAME", 2, 2))
    add("FULLY_CONNECTED", q(3, 8), *layer(5, 8), to=y())
    add("FULLY_CONNECTED", q(2, 3, 8), layer(5, 8)[0], None, to=y(), keep_num_dims=True)
    for code in "ADD", "SUB", "MUL":
        add(code, q(2, 3, 4, 5), q(2, 3, 4, 5, scale=0.03), to=y())
        add(code, q(2, 3, 4, 5), q(5, make=const), to=y(), fused_activation_function="RELU")
    for code in "MAX_POOL_2D", "AVERAGE_POOL_2D":
        add(code, q(2, 7, 8, 3), **window("SAME", 2, 2, filter_height=3, filter_width=3))
    for code in "RELU", "RELU6", "HARD_SWISH", "QUANTIZE":
        add(code, q(2, 30), to=y())
    add("ADD", q(2, 5, 4, 3), q(2, 1, 1, 3), to=y())
    add("LEAKY_RELU", q(2, 30), to=y(), alpha=0.2)
    add("LOGISTIC", q(2, 30), to=y(1 / 256, -128))
    add("TANH", q(2, 30), to=y(1 / 128, 0))
    add("SOFTMAX", q(3, 9), to=y(1 / 256, -128), beta=1.0)
    add("MEAN", q(2, 4, 4, 3), [1, 2], to=y(0.01), keep_dims=True)
    add("PAD", q(1, 3, 4, 2), [[0, 0], [1, 2], [3, 0], [0, 1]])
    add("RESHAPE", q(2, 6), [3, 4])
    add("TRANSPOSE", q(2, 3, 4), [2, 0, 1])
    add("CONCATENATION", q(2, 3), q(2, 4), axis=1)
    add("RESIZE_BILINEAR", q(1, 3, 4, 2), [6, 7], half_pixel_centers=True)
    add("SPACE_TO_BATCH_ND", q(1, 5, 4, 3), [2, 2], [[1, 0], [0, 2]])
    add("GATHER", q(5, 3, make=const), whole(4, low=0, high=5))
    add("ARG_MAX", q(2, 9), 1, to=out("int32"), output_type="INT32")
    add("QUANTIZE", x(2, 30, low=-9, high=9), to=y())
    add("DEQUANTIZE", q(2, 30), to=out())


quantized_cases("int8", 0)
quantized_cases("uint8", 128)
wide = fed(integers(2, 30, low=-30000, high=30000, dtype="int16"), 0.001)
case("RELU", wide, to=out("int16", 0.002), into=QUANTIZED)
case("QUANTIZE", fed(integers(2, 30), 0.1, -3), to=out("uint8", 0.1, 125), into=QUANTIZED)
