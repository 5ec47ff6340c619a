"""What the node tests leave out: older opsets, constant operands and dynamic shapes."""

import itertools

import numpy as np
import pytest

from support.onnx_text import check, convert, floats, integers, model_of, run
from support.oracles import unless_old

pytestmark = pytest.mark.slow

END = np.iinfo(np.int64).max
IMAGE, VOLUME, SIGNAL = floats(2, 4, 7, 6), floats(2, 4, 5, 6, 4), floats(2, 4, 9)

either_way = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def case(text, opset=17, **arrays):
    return pytest.param(text, opset, {"x": IMAGE} | arrays, id=f"{text[:90]}-{opset}")


def statistics(*shape):
    return {"s": floats(*shape), "b": floats(*shape), "m": floats(*shape), "v": floats(*shape) ** 2}


OLDER = [
    *(
        case(f"y = {op}{axis}(x)", opset)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis, opset in (("", 7), ("<axis=2>", 11), ("<axis=0>", 11), ("<axis=1>", 13))
    ),
    case("y = Clip<min=-0.5, max=0.25>(x)", 7),
    case("y = Clip<max=0.25>(x)", 7),
    case("y = Clip(x, , high)", 11, high=0.5),
    case("y = Clip(x, low, high)", 13, low=1.0, high=-1.0),
    case("y = Clip(x, low, high)", 13, x=integers(-9, 9, 8), low=-2, high=END),
    case("y = Pad<pads=[0,1,2,0,0,0,1,3], value=1.5>(x)", 7),
    case('y = Pad<pads=[0,0,2,1,0,0,1,3], mode="reflect">(x)', 7),
    case('y = Pad<pads=[0,0,2,-1,0,0,1,3], mode="edge">(x)', 7),
    case("y = Pad(x, p)", 11, p=[0, -1, 2, -1, 0, 0, -3, 3]),
    case('y = Pad<mode="wrap">(x, p, , a)', 19, p=[2, 1, 1, 3], a=[-1, 1]),
    case("y = Slice<starts=[1,-4], ends=[1000,-1], axes=[1,3]>(x)", 7),
    case("y = Slice<starts=[1], ends=[2]>(x)", 9),
    case("y, y1 = Split<axis=2, split=[3,4]>(x)", 7),
    case("y, y1 = Split<axis=-1>(x)", 11),
    case("y, y1, y2 = Split<axis=2, num_outputs=3>(x)", 18),
    case("t = Unsqueeze<axes=[0,5]>(x) y = Squeeze<axes=[5]>(t) y1 = Squeeze(t)", 7),
    *(
        case(f"y = Reduce{mode}<axes=[1,-1], keepdims=0>(x) y1 = Reduce{mode}(x)", 11, x=IMAGE**2)
        for mode in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    ),
    case("y = ReduceMax<axes=[2]>(x)", 13, x=-(IMAGE**2)),
    case("y, y1 = TopK<k=2, axis=2>(x)", 7),
    case("y, y1 = TopK<largest=0, axis=1>(x, k)", 11, k=[3], x=integers(-3, 3, 2, 9)),
    case("y = Dropout<ratio=0.3>(x)", 7),
    case("y = BatchNormalization<spatial=0>(x, s, b, m, v)", 7, **statistics(4, 7, 6)),
    case("y = BatchNormalization<epsilon=0.1>(x, s, b, m, v)", 9, **statistics(4)),
    case("y = BatchNormalization(x, s, b, m, v)", 15, x=floats(3, 4), **statistics(4)),
    case("y = GroupNormalization<num_groups=2>(x, s, b)", 21, s=floats(4), b=floats(4)),
    case("y = Scatter<axis=1>(x, i, u)", 9, x=floats(2, 5), i=[[1, 3]], u=floats(1, 2)),
    case("y = OneHot<axis=0>(x, d, v)", 11, x=[[1, -1, 7]], d=4, v=[2.0, 5.0]),
    case(
        "y = Gemm<alpha=0.5, beta=2.0, transA=1>(x, w, c)",
        7,
        x=floats(3, 2),
        w=floats(3, 4),
        c=floats(4),
    ),
    case('y = Upsample<scales=[1.0,1.0,2.0,3.0], mode="nearest">(x)', 7),
    case('y = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)', 7),
    case("y = Upsample(x, s)", 9, s=[1.0, 1, 1.7, 2.5]),
    case("y = Resize(x, s)", 10, s=[1.0, 1, 0.6, 0.75]),
    case('y = Resize<mode="linear">(x, s)', 10, s=[1.0, 1, 0.6, 2]),
    case(
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, r, s)',
        11,
        r=floats(0),
        s=[1.0, 1, 2, 2],
    ),
    case(
        'y = GridSample<mode="bicubic", padding_mode="reflection">(x, x1)',
        16,
        x1=floats(2, 3, 4, 2),
    ),
    *(
        case(
            f'y = RoiAlign<mode="{mode}", sampling_ratio={ratio}, output_width=3>(x, x1, x2)',
            opset,
            x1=[[0.5, 1, 4, 6.2], [-2, 2, 3, 9], [2, 2, 2.2, 2.1]],
            x2=[1, 0, 1],
        )
        for mode, ratio, opset in (("avg", 2, 10), ("max", 2, 10), ("avg", 0, 16), ("max", 0, 10))
    ),
]

GENERAL = [
    case(
        "y = PRelu(x, s) y1 = PRelu(x, t) y2 = PRelu(x, u)", s=floats(4, 1, 1), t=floats(6), u=[0.2]
    ),
    case("y = InstanceNormalization(x, s, b)", s=floats(4), b=floats(4)),
    case("y = InstanceNormalization(x, s, b)", x=SIGNAL, s=floats(4), b=floats(4)),
    case("y, y1, y2 = LayerNormalization<axis=2>(x, s)", s=floats(7, 6)),
    case("y = LRN<size=3, alpha=0.5>(x)"),
    case("y = Flatten<axis=0>(x) y1 = Flatten<axis=-1>(x) y2 = Flatten<axis=4>(x) y3 = Flatten(x)"),
    case("y = Reshape(x, s) y1 = Reshape(x, t)", s=[0, -1, 6], t=[-1, 0, 2, 3]),
    case("y = Expand(x, s) y1 = Tile(x, r)", x=floats(3, 1), s=[2, 1, 4], r=[2, 3]),
    case('y = DepthToSpace<blocksize=2, mode="CRD">(x) y1 = SpaceToDepth<blocksize=2>(y)'),
    case("y = Gather<axis=-2>(x, i) y1 = Gather(x, j)", i=[[-1, 0], [2, 2]], j=-1),
    case("y = GatherElements<axis=1>(x, x1)", x1=integers(-4, 4, 1, 3, 2, 6)),
    case("y = GatherND<batch_dims=1>(x, i)", i=integers(-4, 4, 2, 3, 2)),
    case("y = ScatterND(x, i, x1)", i=[[1, -1], [0, 2]], x1=floats(2, 7, 6)),
    case("y = Trilu<upper=0>(x, k) y1 = CumSum<reverse=1>(x, k) ", k=-1),
    case("y = ArgMax<axis=1, select_last_index=1>(x)", x=integers(0, 3, 5, 6).astype(np.float32)),
    case("y = Pow(x, p) y1 = Pow(x, x1)", x=[3, -7, 1, -1], p=11, x1=[19, 2, 40, 33]),
    case("y = Mod(x, d) y1 = Mod<fmod=1>(x, d) y2 = Div(x, d)", x=[7, -7, 7, -7], d=[2, 2, -2, -2]),
    case("y = BitwiseXor(x, m) y1 = BitwiseAnd(x, m)", 18, x=integers(-999, 999, 6), m=-77),
    case("y, y1, y2, y3 = Unique(x)", x=integers(0, 6, 12)),
    case("t = Greater(x, z) y = NonZero(t)", z=1.0),
    case("y = Tan(x) y1 = Atan(x) y2 = Sinh(x) y3 = Asinh(x)", x=[-1e-6, 0.3, -1.2, 4, 60]),
    case("y = Asin(x) y1 = Acos(x) y2 = Sign(x)", x=[-1, -0.999, 0, 1e-5, 0.7, 1]),
    case('y = Einsum<equation="bchw,bdhw->bdc">(x, x) y1 = Einsum<equation="...w,...w">(x, x)'),
    case('y = Einsum<equation="ij,jk,kk->i">(x, w, w)', x=floats(2, 3), w=floats(3, 3)),
    case("y = MatMul(x, v) y1 = MatMul(u, x)", v=floats(6), u=floats(7)),
    case(
        "s = Shape(x) n = Gather(s, i) y = Range(n, z, d) y1 = ConstantOfShape(s)", i=2, z=0, d=-2
    ),
    case(
        "s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, i) y1 = ConcatFromSequence<axis=1>(s)",
        n=[1, 3],
        i=-1,
    ),
    case("y = STFT(x, hop, window)", x=floats(2, 40), hop=4, window=floats(16)),
    case(
        "y = Col2Im<strides=[2,1], pads=[1,0,1,0]>(x, s, b)",
        18,
        x=floats(2, 12, 9),
        s=[5, 4],
        b=[3, 2],
    ),
]


@either_way
@pytest.mark.parametrize(("text", "opset", "arrays"), OLDER + GENERAL)
def test_operator(text, opset, arrays, dynamic):
    check(text, opset, dynamic=dynamic, **arrays)


@either_way
@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds(step, dynamic):
    bounds = [-END, -9, -2, 0, 3, 9]
    pairs = list(itertools.product(range(len(bounds)), repeat=2))
    text = " ".join(f"t{i}{j} = Slice(x, b{i}, b{j}, a, s)" for i, j in pairs)
    text += f" y = Concat<axis=0>({', '.join(f't{i}{j}' for i, j in pairs)})"
    arrays = {f"b{i}": [bound] for i, bound in enumerate(bounds)}
    check(text, dynamic=dynamic, on_device=False, x=floats(5), a=[0], s=[step], **arrays)


def windows(rank, kernel):
    def listed(values):
        return list(values[:rank])

    size, strides = f"kernel_shape={listed(kernel)}", f"strides={listed([2, 3, 2])}"
    pads = f"pads={listed([1, 0, 1]) + listed([2, 1, 0])}"
    return [
        f"{size}, {strides}, {pads}",
        size,
        f'{size}, {strides}, auto_pad="SAME_LOWER"',
        f'{size}, {strides}, auto_pad="SAME_UPPER"',
        f"{size}, {pads}, dilations={listed([2, 1, 2])}",
    ]


KERNEL = 3, 3, 2
WINDOWS = [
    pytest.param(x, window, id=window)
    for x in (SIGNAL, IMAGE, VOLUME)
    for window in windows(x.ndim - 2, KERNEL)[:: 1 if x is IMAGE else 2]
]


@either_way
@pytest.mark.parametrize(("x", "window"), WINDOWS)
def test_convolution(x, window, dynamic):
    kernel = KERNEL[: x.ndim - 2]
    text = f"y = Conv<{window}>(x, w, b) y1 = Conv<{window}, group=2>(x, v)"
    check(
        text,
        11,
        dynamic=dynamic,
        x=x,
        w=floats(3, 4, *kernel),
        v=floats(6, 2, *kernel),
        b=floats(3),
    )


@either_way
@pytest.mark.parametrize(("x", "window"), WINDOWS)
def test_transposed_convolution(x, window, dynamic):
    kernel = KERNEL[: x.ndim - 2]
    extra = f", output_padding={[1] * len(kernel)}" if "strides" in window else ""
    text = f"""y = ConvTranspose<{window}{extra}>(x, w, b)
        y1 = ConvTranspose<{window}, group=2>(x, w, c)
        y2 = ConvTranspose<{window}, group=4>(x, v)"""
    weights = {"w": floats(4, 3, *kernel), "v": floats(4, 1, *kernel)}
    check(text, 11, dynamic=dynamic, x=x, b=floats(3), c=floats(6), **weights)


@either_way
@pytest.mark.parametrize(("x", "window"), WINDOWS)
@unless_old("onnxruntime", "divides by the wrong count under ceil_mode")
def test_pooling(x, window, dynamic):
    rounded = f"{window}, ceil_mode=1" if "strides" in window else window
    text = f"""y = MaxPool<{window}>(x) y1 = AveragePool<{rounded}>(x)
        y2 = AveragePool<{rounded}, count_include_pad=1>(x)"""
    if x is IMAGE or not dynamic:
        text += f" y3, y4 = MaxPool<{rounded}, storage_order={x.ndim % 2}>(x)"
        text += f" y5 = LpPool<{rounded}>(x)"
    check(text, 19, dynamic=dynamic, x=x)


@pytest.mark.parametrize(
    ("mode", "dynamic"), [("nearest", False), ("linear", False), ("linear", True), ("cubic", False)]
)
@pytest.mark.parametrize(
    "transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize(mode, transform, dynamic):
    op = f'Resize<mode="{mode}", coordinate_transformation_mode="{transform}">'
    text = f"y = {op}(x, , s) y1 = {op}(x, , t) y2 = {op}(x, , , n)"
    sizes = {"s": [1.0, 1, 2, 3], "t": [1.0, 1, 0.7, 1.3], "n": [2, 4, 1, 11]}
    check(text, 13, dynamic=dynamic, x=IMAGE, **sizes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_nearest_of_two_is_chosen_by_the_rule_and_not_by_rounding(dynamic):
    text = 'y = Resize<mode="nearest", nearest_mode="round_prefer_ceil">(x, , , n)'
    model = convert(model_of(text, dynamic=dynamic, x=(x := np.arange(26.0, dtype="f4")), n=[7]))
    assert run(model, [x])[0][3] == 13  # output 3 lies at 3.5 * 26 / 7 - 0.5, which is 12.5


@pytest.mark.parametrize(
    ("direction", "dynamic"), [("forward", True), ("reverse", False), ("bidirectional", True)]
)
@pytest.mark.parametrize(
    ("op", "attributes", "extras"),
    [
        ("LSTM", "", ""),
        ("LSTM", "", ", b, , x1, x1"),
        ("LSTM", ", clip=0.7, input_forget=1", ", b, x2, x1, x1, p"),
        ("GRU", "", ", b, , x1"),
        ("GRU", ", linear_before_reset=1", ", b, x2, x1"),
        ("RNN", "", ", b, x2"),
        (
            "GRU",
            ", activations=<<>>, activation_alpha=[0.3, 0.3], activation_beta=[0.4, 0.4]",
            ", b",
        ),
    ],
)
def test_recurrent(op, attributes, extras, direction, dynamic):
    count, width = 1 + (direction == "bidirectional"), 4 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    attributes = attributes.replace("<<>>", str(["HardSigmoid", "Softsign"] * count)).replace(
        "'", '"'
    )
    outputs = "y, y1, y2" if op == "LSTM" else "y, y1"
    check(
        f'{outputs} = {op}<hidden_size=4, direction="{direction}"{attributes}>(x, w, r{extras})',
        14,
        dynamic=dynamic,
        x=floats(5, 3, 2),
        x1=floats(count, 3, 4),
        x2=np.array([5, 2, 1], np.int32),
        w=floats(count, width, 2),
        r=floats(count, width, 4),
        b=floats(count, 2 * width),
        p=floats(count, 12),
    )
