"""A quantised source gives a file of about its own size, which the official runtime runs."""

import numpy as np
import pytest

import opulate
from opulate.converter.passes.storage import grid_of
from support import tflite
from support.device import PYTHON, run_on_device
from support.onnx_text import check, floats, integers, model_of

SCALES = np.linspace(0.002, 0.004, 96, dtype=np.float32)


def stays_small(text, *, atol=1e-5, **arrays):
    text = text.replace("ms.", "com.microsoft.")
    model = check(text, atol=atol, **arrays)
    assert opulate.check(model, target="mindspore-lite").ok
    slack = 3500  # for the nodes, and the scales of the channels
    assert len(model.to_bytes()) < model_of(text, **arrays).ByteSize() + slack
    return [node.op for node in model.nodes if node.quant_type == "QUANT_DYNAMIC"]


def spelled_out(op, result="y"):
    return f"""sums = {op}(q, w, zero, wz) reals = Cast<to=1>(sums) both = Mul(scale, ws)
        {result} = Mul(reals, both)"""


ROUNDING = "q, scale, zero = DynamicQuantizeLinear(x) "
DYNAMIC = ["DynamicQuant", "MatMulFusion"]


@pytest.mark.parametrize(
    ("scale", "zero", "ops"),
    [
        (SCALES, np.zeros(96, np.int8), DYNAMIC),
        (0.003, np.uint8(117), DYNAMIC),
        (SCALES, integers(120, 136, 96, dtype=np.uint8), []),  # the device has one zero point
    ],
)
def test_onnxruntime_s_dynamic_product(scale, zero, ops):
    w = (integers(-115, 116, 128, 96) + zero).astype(zero.dtype)
    text = f"{ROUNDING} {spelled_out('MatMulInteger', 'p')} u = Add(b, p) y = Relu(u)"
    arrays = {"x": floats(2, 3, 128), "w": w, "ws": scale, "wz": zero, "b": floats(96)}
    assert stays_small(text, atol=0.1, dynamic={"x": {0, 1}}, **arrays) == ops


def test_a_product_that_is_not_that_idiom_stays_exact():
    text = ROUNDING + spelled_out("MatMulInteger").replace("q, w, zero", "q, w, other")
    w = integers(-50, 50, 8, 4, dtype=np.int8)
    check(text, x=floats(3, 8), w=w, ws=0.01, wz=np.int8(0), other=np.uint8(3))


@pytest.mark.parametrize(("shape", "ops"), [((96, 128, 1, 1), DYNAMIC), ((16, 128, 3, 3), [])])
def test_onnxruntime_s_dynamic_convolution(shape, ops):
    arrays = {"w": integers(0, 256, *shape, dtype=np.uint8), "ws": 0.001, "wz": np.uint8(125)}
    text = ROUNDING + spelled_out("ConvInteger")
    assert stays_small(text, atol=0.1, x=floats(1, 128, 4, 4), **arrays) == ops


@pytest.mark.parametrize(
    "text",
    [
        "y = ms.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        ROUNDING + "y = ms.MatMulIntegerToFloat(q, w, scale, ws, zero, wz, b)",
        ROUNDING + 'y = ms.QAttention<num_heads=2>(q, w, b, scale, ws, "", zero, wz)',
    ],
)
def test_onnxruntime_s_fused_dynamic_products(text):
    arrays = {"w": integers(-60, 60, 128, 96, dtype=np.int8), "ws": 0.002, "wz": np.int8(0)}
    assert stays_small(text, atol=0.05, x=floats(1, 3, 128), b=floats(96), **arrays) == DYNAMIC


@pytest.mark.parametrize("channels", [(), (128,)])
def test_dynamic_lstm(channels):
    stays_small(
        """y, y1 = ms.DynamicQuantizeLSTM<direction="bidirectional", hidden_size=32>
            (x, w, r, b, "", "", "", "", s, z, s, z)""",
        atol=0.02,
        x=floats(3, 2, 48),
        w=integers(-127, 128, 2, 48, 128, dtype=np.int8),
        r=integers(-127, 128, 2, 32, 128, dtype=np.int8),
        b=floats(2, 256) / 4,
        s=(1 + np.abs(floats(2, *channels))) / 2000,
        z=np.zeros((2, *channels), np.int8),
    )


@pytest.mark.parametrize("zeros", ["", ", z"])
def test_four_bit_blocks(zeros):
    stays_small(
        f"y = ms.MatMulNBits<K=150, N=64, bits=4, block_size=32>(x, w, s {zeros})",
        x=floats(2, 150),
        w=integers(0, 256, 64, 5, 16, dtype=np.uint8),
        s=floats(64 * 5) / 50,
        z=integers(0, 256, 64 * 3, dtype=np.uint8),
    )


def test_a_quantised_embedding():
    table, ids = integers(0, 256, 200, 64, dtype=np.uint8), integers(0, 200, 2, 3)
    text = "q = Gather(w, x) y = DequantizeLinear(q, s, z)"
    stays_small(text, x=ids, w=table, s=0.02, z=np.uint8(131))


def test_a_quantised_embedding_with_its_norm():
    tables = {"words": (200, 64), "places": (20, 64), "g": (64,), "b": (64,)}
    stays_small(
        """y, y1 = ms.QEmbedLayerNormalization
            (x, "", words, places, "", g, b, x1, s, t, "", s, t, z, z, "", z, z)""",
        atol=1e-4,
        **{name: integers(0, 2, 2, 3, dtype=np.int32) for name in ("x", "x1")},
        **{name: integers(0, 256, *shape, dtype=np.uint8) for name, shape in tables.items()},
        s=0.02,
        t=0.01,
        z=np.uint8(131),
    )


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [
        ("Conv", (96, 16, 3, 3), 0),
        ("ConvTranspose", (16, 96, 3, 3), 1),
        ("Conv<group=16>", (16, 1, 31, 31), 0),
        ("MatMul", (32, 96), 1),
    ],
)
def test_weights_alone_are_quantised(op, shape, axis):
    text = f"f = DequantizeLinear<axis={axis}>(w, s) y = {op}(x, f)"
    w = integers(-100, 128, *shape, dtype=np.int8)
    stays_small(text, atol=1e-4, x=floats(1, 16, 32, 32), w=w, s=SCALES[: shape[axis]])


@pytest.mark.parametrize("zeros", ["", ", z"])
@pytest.mark.parametrize(("axis", "use"), [(0, "MatMul"), (1, "Gemm<transB=1>")])
def test_a_scale_for_each_block(axis, use, zeros):
    blocks = (4, 128) if axis == 0 else (128, 4)
    stays_small(
        f"f = DequantizeLinear<axis={axis}, block_size=32>(w, s {zeros}) y = {use}(x, f)",
        atol=1e-4,
        opset=21,
        x=floats(2, 128),
        w=integers(-100, 100, 128, 128, dtype=np.int8),
        s=abs(floats(*blocks)) / 100 + 1e-3,
        z=integers(-20, 20, *blocks, dtype=np.int8),
    )


def test_one_long_row_meets_a_widened_weight():
    w = integers(-100, 128, 2048, 96, dtype=np.int8)
    text = "f = DequantizeLinear<axis=1>(w, s) y = MatMul(x, f)"
    stays_small(text, atol=1e-3, x=floats(1, 2048), w=w, s=SCALES)


def test_float16_weights():
    text = "f = Cast<to=1>(w) y = MatMul(x, f)"
    stays_small(text, x=floats(2, 64), w=floats(64, 96).astype(np.float16))


def test_a_source_without_float16_gets_none():
    text = "q = QuantizeLinear(x, s) f = DequantizeLinear(q, s) y = Mul(f, halves)"
    halves = np.arange(1024, dtype=np.float32) / 2
    model = check(text, x=floats(1024), s=np.float32(0.1), halves=halves)
    assert not any(tensor.dtype == np.float16 for tensor in model.tensors)


def test_a_tied_embedding_is_stored_once():
    text = "e = Gather(w, x) t = Transpose(w) y = MatMul(e, t)"
    stays_small(text, x=integers(0, 96, 2, 3), w=floats(96, 96))


@pytest.mark.parametrize(("rows", "ops"), [(1, DYNAMIC), (3, [])])
def test_hybrid_tflite(rows, ops):
    pytest.importorskip("ai_edge_litert")
    weight = tflite.const(tflite.integers(96, 128), 0.002)
    x = tflite.fed(tflite.floats(rows, 128))
    graph = tflite.single("FULLY_CONNECTED", x, weight, tflite.floats(96))
    model = opulate.convert(data := graph.to_bytes())
    assert [node.op for node in model.nodes if node.quant_type == "QUANT_DYNAMIC"] == ops
    assert len(model.to_bytes()) < 1.1 * len(data)
    for run in (tflite.run, run_on_device)[: 1 + bool(PYTHON)]:
        tflite.assert_like_litert(run(model, graph.feeds), data, graph.feeds, rtol=0.02)


def test_a_grid_is_found_only_where_it_gives_back_every_value():
    steps = integers(-127, 128, 40, 9)
    steps[:, 0] = 127
    values = steps.astype(np.float32) * SCALES[:40, None]
    grid = grid_of(values)
    np.testing.assert_allclose((grid.steps - grid.zero_point) * grid.scale, values, rtol=1e-6)
    values[-1, -1] += 1e-4
    assert grid_of(values) is None
    assert grid_of(floats(40, 40)) is None
    assert grid_of(np.arange(-200, 200, dtype=np.float32).reshape(2, 200)[:, ::-1] * 2 + 1) is None


def test_weights_that_have_to_grow_are_named():
    text = "f = DequantizeLinear(w, s) [grouped] y = Conv<group=2>(x, f)"
    w = integers(-127, 128, 96, 64, 3, 3, dtype=np.int8)
    source = model_of(text, x=floats(1, 128, 4, 4), w=w, s=0.01).SerializeToString()
    with pytest.warns(UserWarning, match="became float32 in node 'grouped"):
        model = opulate.convert(source)
    assert len(opulate.quantize_weights(model).to_bytes()) < 1.1 * len(source)


def test_an_app_hears_that_an_int8_model_needs_float16_off():
    text = "e = Exp(x) q = QuantizeLinear(e, s) f = DequantizeLinear(q, s) y = Exp(f)"
    source = model_of(text, x=floats(1, 8), s=0.02).SerializeToString()
    with pytest.warns(UserWarning, match="leave float16 off") as caught:
        opulate.convert(source)
    assert opulate.PortabilityWarning not in [warning.category for warning in caught]
