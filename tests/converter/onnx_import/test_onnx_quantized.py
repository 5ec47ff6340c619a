import numpy as np
import pytest

from support.onnx_text import assert_same, check, convert, floats, integers, model_of, run

STEP = 0.05
GRID = {"s": STEP, "ws": np.linspace(0.002, 0.004, 4, dtype=np.float32), "wz": np.zeros(4, np.int8)}
WEIGHT = integers(-127, 128, 4, 4, 3, 3, dtype=np.int8)
BIAS = {"b": integers(-999, 999, 4, dtype=np.int32), "bs": GRID["ws"] * np.float32(STEP)}

either_type = pytest.mark.parametrize("zero", [np.int8(-9), np.uint8(120)], ids=["int8", "uint8"])


def qdq(source, result):
    return (
        f"{result}_q = QuantizeLinear({source}, s, z) {result} = DequantizeLinear({result}_q, s, z)"
    )


def integer_ops(model):
    return {node.op for node in model.nodes if node.quant_type == "QUANT_ALL"}


@either_type
def test_halves_round_to_even(zero):
    x = np.arange(-9, 300, dtype=np.float32) / 4
    check(f"y = QuantizeLinear(x, s, z) {qdq('x', 'y1')}", x=x, s=0.5, z=zero)


@either_type
def test_qdq_network_computes_in_int8(zero):
    text = f"""{qdq("x", "a")} wf = DequantizeLinear<axis=0>(w, ws, wz)
        bf = DequantizeLinear<axis=0>(b, bs)
        c = Conv<pads=[1,1,1,1]>(a, wf, bf) r = Relu(c) {qdq("r", "d")}
        e = Add(d, a) {qdq("e", "f")}
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(f) {qdq("p", "g")} h = Flatten(g)
        vf = DequantizeLinear<axis=0>(v, ws, wz) k = Gemm<transB=1>(h, vf, bf) {qdq("k", "y")}"""
    weights = {"w": WEIGHT, "v": integers(-50, 50, 4, 36, dtype=np.int8)}
    model = check(text, atol=2.1 * STEP, x=floats(1, 4, 6, 6), z=zero, **weights, **GRID, **BIAS)
    assert integer_ops(model) >= {"Conv2DFusion", "AddFusion", "MaxPoolFusion", "MatMulFusion"}
    assert all(t.dtype != np.float32 for t in model.tensors if t.is_constant and t.size > 1)


def test_scales_along_another_axis_stay_in_float():
    text = (
        f"{qdq('x', 'a')} wf = DequantizeLinear<axis=1>(w, ws, wz) c = Conv(a, wf) {qdq('c', 'y')}"
    )
    model = check(text, atol=1.1 * STEP, x=floats(1, 4, 6, 6), w=WEIGHT, z=np.int8(0), **GRID)
    assert "Conv2DFusion" not in integer_ops(model)


@either_type
def test_quantised_inputs_and_outputs_keep_type_and_scale(zero):
    text = """c = QLinearConv(x, s, z, w, ws, wz, s, z, b)
        p = MaxPool<kernel_shape=[2,2]>(c) y = com.microsoft.QLinearAdd(p, s, z, p, s, z, s2, z)"""
    x = (integers(-20, 20, 1, 4, 6, 6) + int(zero)).astype(zero.dtype)
    model = check(text, atol=1, x=x, w=WEIGHT, z=zero, s2=2 * STEP, **GRID, **BIAS)
    for tensor, scale in ((model.inputs[0], STEP), (model.outputs[0], 2 * STEP)):
        assert tensor.dtype == zero.dtype
        assert tensor.quant[0][:2] == (pytest.approx(scale), zero)


@either_type
def test_a_quantised_input_is_still_its_plain_numbers(zero):
    text = """y = DequantizeLinear(x, s, z) y1 = DequantizeLinear(x, t)
        y2 = Cast<to=6>(x) y3 = Identity(x)"""
    check(text, x=np.arange(256).astype(zero.dtype), s=0.3, t=2.0, z=zero)


def test_onnxruntime_s_own_operators():
    text = """a = com.microsoft.QLinearSigmoid(x, s, z, s, z)
        y = com.microsoft.QLinearMul(a, s, z, x, s, z, s, z)
        y1 = com.microsoft.QLinearConcat<axis=1>(s, z, x, s, z, x, t, z)
        p = com.microsoft.QLinearGlobalAveragePool(x, s, z, s, z) f = Flatten(p)
        y2 = com.microsoft.QGemm<transB=1>(f, s, z, v, ws, wz, b, s, z)
        y4 = com.microsoft.QLinearSoftmax<axis=1, opset=13>(x, s, z, unit, none)
        y3 = com.microsoft.QLinearAveragePool<kernel_shape=[2,2]>(x, s, z, s, z)"""
    x, v = integers(100, 140, 1, 4, 3, 3, dtype=np.uint8), integers(-50, 50, 4, 4, dtype=np.int8)
    check(
        text,
        atol=1,
        x=x,
        v=v,
        t=0.02,
        z=np.uint8(120),
        unit=1 / 256,
        none=np.uint8(0),
        **GRID,
        **BIAS,
    )


@pytest.mark.parametrize("depth", [8, 600, 5000])
def test_integer_products_are_exact_past_float32(depth):
    x, w = (
        integers(200, 256, 2, depth, dtype=np.uint8),
        integers(200, 256, depth, 3, dtype=np.uint8),
    )
    model = convert(model_of("y = MatMulInteger(x, w, z)", x=x, w=w, z=np.uint8(3)))
    assert_same(run(model, [x]), [(x.astype(np.int64) - 3) @ w], rtol=0, atol=0)
