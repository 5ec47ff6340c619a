"""Each exporter against the numpy kernel, with fixed and with dynamic shapes."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opulate

pytest.importorskip("onnxruntime")

from support.exported import assert_exports_alike
from support.oracles import unless_old

pytestmark = pytest.mark.slow

some = settings(max_examples=30)


def numbers(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def normal(*shape, dtype=np.float32):
    values = np.random.default_rng(shape).standard_normal(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 4).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def check(op, x, *operands, outputs=1, fed=(), fixed=(), **attrs):
    """`fed` are the operands that come at run time; `fixed` the axes of x that never vary.

    The dynamic x comes through a Transpose, which most exporters work around.
    """
    for is_dynamic in False, True:
        builder, order = opulate.Builder(), list(range(x.ndim))
        if is_dynamic and x.ndim > 1:
            order = [0, 2, 3, 1] if x.ndim == 4 else order[1:] + order[:1]
        given = x.transpose(np.argsort(order)).copy()
        shape = [-1 if is_dynamic and i not in fixed else n for i, n in enumerate(x.shape)]
        first = builder.input("x", [shape[axis] for axis in np.argsort(order)], x.dtype)
        if order != sorted(order):
            first = builder.add("Transpose", first, ints(*order))
        rest = [
            builder.input(f"in{i}", value.shape, value.dtype) if i in fed else value
            for i, value in enumerate(operands)
        ]
        model = builder.finish(*builder.add_multi(op, first, *rest, outputs=outputs, **attrs))
        assert_exports_alike(model, [given, *(operands[i] for i in fed)])


def check_if_valid(op, x, *operands, **attrs):
    builder = opulate.Builder()
    try:
        builder.add(op, builder.input("x", x.shape), *operands, **attrs)
    except opulate.ModelError:
        assume(False)
    check(op, x, *operands, fixed=[3], **attrs)


pad_modes = st.sampled_from(["PAD", "SAME", "VALID"])


@some
@given(
    op=st.sampled_from(["Conv2DFusion", "Conv2dTransposeFusion"]),
    size=numbers(2, 1, 7),
    kernel=numbers(2, 1, 3),
    group=st.sampled_from([1, 2, 4]),
    biases=st.sampled_from([0, 1, 4]),
    attrs=st.fixed_dictionaries(
        {
            "stride": numbers(2, 1, 3),
            "dilation": numbers(2, 1, 2),
            "pad_mode": pad_modes,
            "pad_list": numbers(4, 0, 2),
            "activation_type": st.sampled_from(["NO_ACTIVATION", "RELU6"]),
        }
    ),
    extra=numbers(2, 0, 3),
)
def test_convolutions(op, size, kernel, group, biases, attrs, extra):
    operands = [normal(4, *kernel, 4 // group), *[normal(biases)] * bool(biases)]
    attrs |= {"output_paddings": extra} if "Transpose" in op else {}
    check_if_valid(op, normal(2, *size, 4), *operands, group=group, **attrs)


@unless_old("onnxruntime", "folds a Pad into a pool that it then refuses")
@some
@given(
    op=st.sampled_from(["MaxPoolFusion", "AvgPoolFusion"]),
    size=numbers(2, 1, 7),
    kernel_size=numbers(2, 1, 4),
    strides=numbers(2, 1, 3),
    pad=numbers(4, 0, 2),
    pad_mode=pad_modes,
    round_mode=st.sampled_from(["FLOOR", "CEIL"]),
)
def test_pools(op, size, kernel_size, strides, pad, pad_mode, round_mode):
    modes = {"pad_mode": pad_mode, "round_mode": round_mode}
    x = normal(2, *size, 3)
    check_if_valid(op, x, kernel_size=kernel_size, strides=strides, pad=pad, **modes)


@pytest.mark.parametrize("method", ["NEAREST", "LINEAR", "CUBIC"])
@pytest.mark.parametrize("mode", ["ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL"])
@settings(max_examples=5)
@given(old=numbers(2, 1, 9), new=numbers(2, 1, 14))
def test_resize(method, mode, old, new):
    attrs = {"method": method, "coordinate_transform_mode": mode, "cubic_coeff": -0.75}
    check("Resize", normal(2, *old, 3), new_height=new[0], new_width=new[1], **attrs)


@pytest.mark.parametrize("method", ["NEAREST", "LINEAR"])
@pytest.mark.parametrize("fed", [(), (0,)])
@pytest.mark.parametrize(
    "size", [np.float32([2, 3]), np.float32([1, 1.5, 0.7, 1]), ints(3), ints(1, 7, 4, 3)], ids=str
)
def test_resize_by_an_input(method, fed, size):
    check("Resize", normal(1, 3, 5, 3), size, fed=fed, method=method)


@some
@given(
    widths=numbers(6, 0, 5),
    mode=st.sampled_from(["CONSTANT", "REFLECT", "SYMMETRIC"]),
    dtype=st.sampled_from(["float32", "int32", "int8"]),
    fed=st.sampled_from([(), (0,)]),
)
def test_pad(widths, mode, dtype, fed):
    x, paddings = normal(1, 3, 6, dtype=dtype), ints(*widths).reshape(3, 2)
    check("PadFusion", x, paddings, fed=fed, padding_mode=mode, constant_value=3)


@settings(max_examples=60)
@given(
    begin=numbers(3, -7, 7),
    end=st.lists(st.integers(-7, 7) | st.just(2**31 - 1), min_size=3, max_size=3),
    strides=st.lists(st.sampled_from([-2, -1, 1, 2]), min_size=3, max_size=3),
    masks=numbers(4, 0, 7),
    ellipsis=st.sampled_from([0, 0, 1, 2]),
    fed=st.sampled_from([(), (0, 1, 2)]),
)
def test_strided_slice(begin, end, strides, masks, ellipsis, fed):
    assume(all(-3 <= at < 3 for i, at in enumerate(begin) if masks[3] >> i & 1))
    names = "begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"
    operands, attrs = (
        (ints(*v) for v in (begin, end, strides)),
        dict(zip(names, masks, strict=True)),
    )
    check("StridedSlice", normal(3, 4, 5, 3), *operands, fed=fed, ellipsis_mask=ellipsis, **attrs)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8", "uint8"])
@pytest.mark.parametrize(
    "op",
    [
        *("AddFusion", "MulFusion", "DivFusion", "FloorDiv", "FloorMod", "Mod", "Maximum"),
        *("SquaredDifference", "LogicalAnd", "NotEqual", "GreaterEqual"),
    ],
)
def test_arithmetic_on_any_type(op, dtype):
    divisors = np.array([3, -2, 5]).astype(dtype)
    check(op, normal(2, 4, 5, 3, dtype="int32").astype(dtype), divisors, fed=[0])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("axes", [(), (1, 2), (-1,), (3, 0)], ids=str)
@pytest.mark.parametrize("mode", ["Mean", "Max", "Prod", "ASum", "L2", "All"])
def test_reductions(mode, axes, dtype):
    x = normal(2, 1, 2, 3, dtype=dtype)
    check("ReduceFusion", x, ints(*axes), mode=f"Reduce{mode}", keep_dims=len(axes) == 1)


KINDS = [
    *("NO_ACTIVATION", "RELU1", "ABS", "SOFTSIGN", "SELU", "THRESHOLDRELU", "SIGN", "FAST_GELU"),
    *("HSIGMOID", "HSWISH", "SWISH", "GELU", "ELU"),
]
X, ROWS, SEQUENCE = normal(2, 4, 6, 4), normal(5, 6), normal(5, 2, 3)
GRU = normal(2, 12, 3), normal(2, 12, 4), normal(2, 24), normal(2, 2, 4)
FORMS = [
    *(("Activation", [X], {"activation_type": kind, "alpha": 0.3, "beta": 0.4}) for kind in KINDS),
    ("GRU", [SEQUENCE, *GRU], {"bidirectional": True, "linear_before_reset": 1}),
    ("Elu", [X], {"alpha": 0.3}),
    ("LeakyRelu", [X], {"negative_slope": 0.3}),
    ("Log1p", [np.abs(X) * 1e-3], {}),
    ("IsFinite", [np.float32([1, np.inf, np.nan, -np.inf])], {}),
    ("Clip", [X, np.float32([-0.5]), np.float32([0.2])], {"fed": [0, 1]}),
    ("Clip", [X, np.float32([-0.5])], {"fed": [0]}),
    ("PowFusion", [ints(2, -3, 7), ints(3)], {}),
    ("Cast", [X * 100, ints(32)], {}),
    ("Where", [X > 0, X > 1, X < -1], {"fed": [0, 1]}),
    ("NonZero", [X > 1], {}),
    ("PReLUFusion", [X, normal(4)], {}),
    ("GroupNormFusion", [X, normal(4), normal(4) + 1], {"num_groups": 2}),
    ("InstanceNorm", [X], {"epsilon": 1e-3}),
    ("LayerNormFusion", [X, normal(6, 4)], {"begin_norm_axis": 3, "begin_params_axis": 2}),
    (
        "LayerNormFusion",
        [X, normal(4)],
        {"begin_norm_axis": 1, "begin_params_axis": 3, "outputs": 3},
    ),
    ("LpNormalization", [ROWS], {"axis": 1, "p": 1}),
    ("LRN", [ROWS], {"depth_radius": 2, "bias": 1, "alpha": 0.3, "beta": 0.75}),
    ("ReduceFusion", [X, ints(2, -1)], {"mode": "ReduceSum", "fed": [0]}),
    ("ReduceFusion", [X, ints(2)], {"mode": "ReduceSum", "reduce_to_end": True, "coeff": 0.5}),
    ("MatMulFusion", [ROWS, normal(6), normal(1)], {}),
    ("MatMulFusion", [normal(6), normal(3, 6), normal(3)], {"transpose_b": True}),
    ("MatMulFusion", [ROWS.astype("int32"), normal(5, 2, dtype="int32")], {"transpose_a": True}),
    ("FullConnection", [X, normal(3, 192)], {"use_axis": True, "axis": 0}),
    ("Affine", [normal(1, 7, 2), normal(6, 3)], {"context": [-1, 0, 1], "output_dim": 6}),
    *(
        (
            "LSTM",
            [SEQUENCE, GRU[3], -GRU[3], normal(32 * (7 + biases))],
            {"bidirectional": True, "outputs": 3, "fixed": [2], "fed": fed},
        )
        for biases, fed in ((0, []), (1, [2]), (2, []))
    ),
    ("GRU", [SEQUENCE, *GRU, ints(3, 0)], {"bidirectional": True, "outputs": 2}),
    ("Split", [X, ints(1, -1, 2)], {"axis": 2, "outputs": 3, "fed": [0]}),
    ("SliceFusion", [X, ints(0, 1, 2, 0), ints(-1, 2, -1, 3)], {"fed": [0, 1]}),
    ("ReverseV2", [X], {"axis": [1, -1]}),
    ("TileFusion", [ROWS, ints(2, 1, 3)], {}),
    ("TileFusion", [X, ints(2, 3)], {}),
    ("Gather", [X, np.float32([1.7, -1.2]), ints(2)], {"fed": [0]}),
    ("Flatten", [X], {"axis": -2}),
    ("Shape", [X], {}),
    ("Size", [X], {}),
    ("Dropout", [X], {"outputs": 2}),
    ("FormatTranspose", [X], {"src_format": "NHWC", "dst_format": "NCHW"}),
    ("SpaceToDepth", [X.astype("int32")], {"block_size": 2}),
    ("BatchToSpaceND", [normal(6, 2, 3, 2), ints(2, 3), ints(1, 0, 2, 1)], {"fed": [0, 1]}),
    ("Custom:Dilate", [ROWS], {"strides": b"3,1", "value": b"2"}),
    ("Custom:FillInnerBorder", [X], {"top": 1, "right": 2, "value": b"7"}),
    ("TopKFusion", [X, ints(3)], {"axis": 2, "sorted": False, "outputs": 2, "fed": [0]}),
    ("ScatterElements", [ROWS, ints(1, -1).reshape(1, 2), normal(1, 2)], {"axis": 0}),
    ("UnsortedSegmentSum", [ROWS, ints(2, -1, 0, 2, 1), ints(4)], {}),
    ("SparseToDense", [ints(1, 2, 0, 0).reshape(2, 2), ints(2, 3), normal(2), normal(1)], {}),
    ("LinSpace", [np.float32(-1), np.float32(2), ints(7)], {"fed": [1]}),
    ("FakeQuantWithMinMaxVars", [X, np.float32([-1.1]), np.float32([0.9])], {"num_bits": 4}),
]


@pytest.mark.parametrize(("op", "operands", "options"), FORMS, ids=[form[0] for form in FORMS])
def test_forms_that_the_official_runtime_lacks(op, operands, options):
    check(op, *map(np.asarray, operands), **options)
