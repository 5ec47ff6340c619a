"""64-bit arithmetic is right after conversion, or its run fails."""

import numpy as np
import pytest

import opulate
from opulate.graph.edit.overflow import with_overflow_checks
from support.onnx_text import assert_same, check, convert, model_of, run_source
from support.tflite import const, fed, out, single

pytestmark = pytest.mark.filterwarnings("ignore:int64 arithmetic:RuntimeWarning")

NOW = 1_700_000_000
LOOP = """y = Loop(three, , x) <body = b (int64 i, bool c, int64[2] s) => (bool d, int64[2] t) {
    d = Identity(c) t = Mul(s, s) }>"""
WEIGHTS = {"two": 2, "three": 3, "zero": 0, "minus": -1}

# Inputs that fit, then inputs that do not.
INTEGERS = {
    "y = Mul(x, x)": ([46340, -3], [100_000, 1]),
    "s = Add(x, x) y = Div(s, two)": ([2**30 - 1, -(2**30)], [NOW, 1]),
    "y = Add(x, two)": ([2**31 - 3, 0], [2**31 - 2, 0]),
    "n = Neg(x) y = Sub(x, n)": ([5, 7], [NOW, 0]),
    "y = Abs(x)": ([1 - 2**31, 7], [-(2**31), 0]),
    "y = Div(x, minus)": ([1 - 2**31, 7], [-(2**31), 0]),
    "y = Pow(x, three)": ([1290, -4], [1291, 0]),
    "y = ReduceSum(x)": ([NOW, -NOW], [NOW, NOW]),
    "y = ReduceProd(x)": ([40_000, 40_000], [65_536, 65_536]),
    "y = CumSum(x, zero)": ([NOW, 5], [NOW, NOW]),
    "y = MatMul(x, x)": ([30_000, 30_000], [40_000, 40_000]),
    "s = Mul(x, x) y = Greater(s, two)": ([1, 9], [65_536, 1]),
    "s = Mul(x, x) y = Cast<to=1>(s)": ([1, 9], [65_536, 1]),
    "y = Cast<to=7>(x)": (np.float32([2e9, -2e9]), np.float32([3e9, 0])),
    "e = Exp(x) y = Cast<to=7>(e)": (np.float32([2, 3]), np.float32([1, 22])),
    "c = Cast<to=7>(x) y = Div(c, two)": (np.uint32([7, 2e9]), np.uint32([3e9, 0])),
    "c = Cast<to=7>(x) y = Mul(c, c)": (np.int32([7, 9]), np.int32([100_000, 0])),
    LOOP: ([2, 3], [2, 30]),
}


def source_of(text, x, **options):
    return model_of(text, x=x, **options, **{k: v for k, v in WEIGHTS.items() if k in text})


@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("text", INTEGERS)
def test_an_integer_is_right_or_its_run_fails(text, backend):
    small, large = map(np.asarray, INTEGERS[text])
    source = source_of(text, small)
    session = opulate.Session(convert(source), backend)
    for watched in False, False, True:
        found = session.run([small], check_finite=watched)["y"]
        np.testing.assert_array_equal(found, run_source(source, {"x": small})[0])
        with pytest.raises(opulate.InputError, match="does not fit 32 bits"):
            session.run([large], check_finite=watched)


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_a_product_of_extents_is_checked_where_it_is_data(backend):
    source = source_of("s = Shape(x) y = Mul(s, s)", np.zeros(3, bool), dynamic=True)
    session = opulate.Session(convert(source), backend)
    for size in 3, 4, 5:
        assert session.run([np.zeros(size, bool)])["y"].tolist() == [size * size]
    with pytest.raises(opulate.InputError, match="'Mul_1'"):
        session.run([np.zeros(50_000, bool)])


def test_tflite_arithmetic_is_checked_too():
    ids, factor = fed(np.int64([29000])), const(np.int64([7919113]))
    session = opulate.Session(
        opulate.convert(single("MUL", ids, factor, to=out("int64")).to_bytes())
    )
    assert [y.tolist() for y in session.run([np.int64([3])]).values()] == [[3 * 7919113]]
    with pytest.raises(opulate.InputError, match="does not fit 32 bits"):
        session.run([np.int64([29000])])


def test_checks_outlast_rewrites_and_cuts():
    model = convert(source_of("s = Mul(x, x) y = Div(s, two)", [1, 2]))
    for other in opulate.optimize(model), opulate.fix(model), model.extract(outputs=["s"]):
        with pytest.raises(opulate.InputError, match="does not fit 32 bits"):
            opulate.Session(other).run([[100_000, 1]])


@pytest.mark.parametrize(
    "text",
    [
        "b = Equal(x, two) m = Cast<to=7>(b) c = CumSum(m, zero) p = Mul(c, m) y = Add(p, two)",
        "s = Shape(x) n = Gather(s, zero) m = Add(n, two) y = Range(two, m, three)",
        "s = Shape(x) n = Mul(s, s) y = ConstantOfShape(n)",
        "m = Mod(x, three) y = Mul(m, m)",
        "y = GatherElements(x, x)",
    ],
)
def test_what_is_seen_to_fit_is_not_checked(text):
    weights = {name: value for name, value in WEIGHTS.items() if name in text}
    model = check(text, dynamic=True, x=[2, 0, 1], **weights)
    assert not with_overflow_checks(model)[1]


def test_int32_wraps_as_in_the_source():
    check("y = Mul(x, x)", on_device=False, x=np.int32([100_000]))


def test_the_cast_of_an_infinity_that_is_not_used_is_no_failure():
    text = "l = Log(x) c = Cast<to=7>(l) b = Greater(x, nought) y = Where(b, c, zero)"
    check(text, x=np.float32([0, 30]), nought=0.0, zero=0)


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("a = Add(d, w) e = Sub(a, w)", np.float32([1.5, 3])),
        ("e = Sub(d, w)", np.int64([NOW + 1, NOW + 3])),
        ("e = Sub(d, w)", np.float32([NOW, NOW + 128])),
        ("s = Mul(d, d) e = Sqrt(s)", np.float32([1e30, 1e-30])),
        ("e = ReduceSum(d)", np.float32([1e8, 1, -1e8])),
    ],
)
@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_doubles_stay_where_they_matter(text, x, backend):
    weights = {"w": np.float64(NOW + 0.25)} if "w" in text else {}
    source = model_of(f"d = Cast<to=11>(x) {text} y = Cast<to=1>(e)", x=x, **weights)
    found = opulate.Session(convert(source), backend).run([x])["y"]
    assert_same([found], run_source(source, {"x": x}), rtol=1e-6, atol=0)


def test_doubles_that_only_scale_by_an_extent_narrow():
    text = """s = Shape(x) d = Cast<to=11>(s) r = Sqrt(d) q = Div(w, r) f = Cast<to=1>(q)
        y = Mul(x, f)"""
    model = check(text, dynamic=True, x=np.float32([1, 2, 3]), w=np.float64(0.1))
    assert all(tensor.dtype != np.float64 for tensor in model.tensors)
