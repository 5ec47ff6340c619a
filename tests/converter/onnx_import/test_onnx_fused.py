import numpy as np
import pytest

import opulate
from support.onnx_text import check, convert, floats, integers, model_of
from support.oracles import unless_old

pytestmark = pytest.mark.slow

either_way = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "open"])
ANGLES = {"cos": np.cos(turns := floats(12, 8)), "sin": np.sin(turns)}


def agrees(text, *, dynamic=False, **arrays):
    """With `dynamic`, batch and lengths are open while heads and widths stay fixed."""
    if dynamic:
        dynamic = {
            name: {0, 1} if np.ndim(x) < 4 else {0, 2}
            for name, x in arrays.items()
            if name.startswith("x")
        }
    return check(text.replace("ms.", "com.microsoft."), dynamic=dynamic, **arrays)


def test_norms():
    agrees(
        """y = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, g)
        y1, "", "", y2 = ms.SkipLayerNormalization<epsilon=0.01>(x, x1, g, b, c)
        y3, "", "", y4 = ms.SkipSimplifiedLayerNormalization(x, x1, g, c)
        y5 = ms.SkipLayerNormalization(x, x1, g)""",
        x=floats(2, 3, 8),
        x1=floats(1, 3, 8),
        **{name: floats(8) for name in "gbc"},
    )


def test_embedding_with_its_norm():
    agrees(
        "y, y1, y2 = ms.EmbedLayerNormalization(x, x1, words, places, kinds, g, b, x2)",
        dynamic=True,
        x=integers(0, 9, 2, 3, dtype=np.int32),
        x1=integers(0, 2, 2, 3, dtype=np.int32),
        x2=np.int32([[1, 1, 1], [1, 0, 0]]),
        words=floats(9, 8),
        places=floats(5, 8),
        kinds=floats(2, 8),
        g=floats(8),
        b=floats(8),
    )


def test_activations():
    text = "y = ms.BiasGelu(x, b) y1 = ms.FastGelu(x, b) y2 = ms.Gelu(x) y3 = ms.QuickGelu(x)"
    agrees(text, x=floats(2, 3, 8) * 2, b=floats(8))


@pytest.mark.parametrize("flags", ["transA=1", "transB=1, transBatchA=1", "transBatchB=1"])
def test_fused_product(flags):
    text = f"y = ms.FusedMatMul<alpha=0.5, {flags}>(x, x1)"
    agrees(text, x=floats(3, 3, 3, 3), x1=floats(3, 3, 3, 3))


@pytest.mark.parametrize(
    ("attrs", "shape", "positions"),
    [
        ("interleaved=0", (2, 3, 32), [[0, 1, 2], [5, 3, 9]]),
        ("interleaved=1", (2, 2, 3, 16), [4]),
        ("num_heads=2, rotary_embedding_dim=16, interleaved=1", (2, 3, 48), [4]),
    ],
)
def test_rotary_embedding(attrs, shape, positions):
    text = f"y = ms.RotaryEmbedding<{attrs}>(x, x1, cos, sin)"
    agrees(text, dynamic=True, x=floats(*shape), x1=positions, **ANGLES)


STEPS = {
    "prompt": (4, 0, [3, 3], 4),
    "padded prompt": (4, 0, [3, 1], 4),
    "token": (1, 5, [5, 5], 6),
    "ragged token": (1, 5, [5, 2], 6),
    "second prompt": (3, 4, [6], 7),
    "roomy cache": (1, 9, [4, 2], 5),
}


def group_query(attrs, step, more="", *, dynamic=False, **arrays):
    length, held, lasts, total = STEPS[step]
    batch = len(lasts)
    agrees(
        f"""y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attrs}>
            (x, x1, x2, x3, x4, x5, total {more})""",
        dynamic=dynamic,
        on_device=held > 0,  # it takes no empty input
        x=floats(batch, length, 64),
        **{name: floats(batch, length, 32) for name in ("x1", "x2")},
        **{name: floats(batch, 2, held, 16) for name in ("x3", "x4")},
        x5=np.int32(lasts),
        total=np.int32(total),
        **arrays,
    )


@unless_old("onnxruntime", "leaves padded rows undefined")
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_keeps_its_cache(step):
    group_query("scale=0.2", step, dynamic=True)


@unless_old("onnxruntime", "has a window that is one wider")
@pytest.mark.parametrize("step", ["prompt", "ragged token", "second prompt"])
@pytest.mark.parametrize(
    "attrs",
    ["do_rotary=1, softcap=1.5", "do_rotary=1, rotary_interleaved=1, local_window_size=2"],
)
def test_group_query_attention_options(attrs, step):
    group_query(attrs, step, ", cos, sin", **ANGLES)


@unless_old("onnxruntime", "lacks these inputs")
@pytest.mark.parametrize("step", ["prompt", "token", "roomy cache"])
def test_group_query_attention_with_positions_bias_and_sink(step):
    length, _, _, total = STEPS[step]
    extras = {"x6": integers(0, 8, 2, length), "x7": floats(2, 1, length, total), "s": floats(4)}
    group_query("do_rotary=1", step, ", cos, sin, x6, x7, s", **extras, **ANGLES)
    group_query("smooth_softmax=1", step)


def test_group_query_attention_on_packed_operands():
    text = """y, y1, y2 = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1>
        (x, "", "", "", "", last, total)"""
    agrees(text, x=floats(1, 3, 32), last=np.int32([2]), total=np.int32(3))


MASKS = {
    "flags": np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]]),
    "lengths": np.int32([5, 2]),
    "matrix": integers(0, 2, 2, 3, 5, dtype=np.int32) | np.eye(3, 5, dtype=np.int32),
}


@either_way
@pytest.mark.parametrize("mask", MASKS)
def test_multi_head_attention_with_a_past(mask, dynamic):
    agrees(
        """y, y1, y2 = ms.MultiHeadAttention<num_heads=2, unidirectional=1>
            (x, x1, x2, b, x3, bias, x4, x5)""",
        dynamic=dynamic,
        **{name: floats(2, 3, 8) for name in ("x", "x1", "x2")},
        x3=MASKS[mask],
        **{name: floats(2, 2, 2, 4) for name in ("x4", "x5")},
        b=floats(24),
        bias=floats(1, 2, 3, 5),
    )


@pytest.mark.parametrize("shapes", [[(2, 5, 8), (2, 5, 12)], [(2, 2, 5, 4), (2, 2, 5, 4)]])
def test_cross_attention(shapes):
    text = "y = ms.MultiHeadAttention<num_heads=2, scale=0.3>(x, x1, x2, b)"
    keys, values = (floats(*shape) for shape in shapes)
    agrees(text, x=floats(2, 3, 8), x1=keys, x2=values, b=floats(16 + values.size // 10))


@either_way
@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (1, 4), (4, 2)])
def test_causal_attention_of_unequal_lengths(queries, keys, dynamic):
    text = "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x1, x2)"
    x1, x2 = floats(2, keys, 8), floats(2, keys, 8)
    agrees(text, dynamic=dynamic, x=floats(2, queries, 8), x1=x1, x2=x2)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "bias"),
    [((3,), (), ", , , bias"), ((3,), (3,), ""), ((3, 1), (), ""), ((3, 1), (3,), "")],
)
def test_integer_product_with_several_scales(a_shape, b_shape, bias):
    x, w = np.arange(12, dtype=np.uint8).reshape(3, 4), np.arange(12, dtype=np.uint8).reshape(4, 3)
    scales = {"sa": abs(floats(*a_shape)), "sb": abs(floats(*b_shape))}
    agrees(f"y = ms.MatMulIntegerToFloat(x, w, sa, sb{bias})", x=x, w=w, bias=floats(3), **scales)


@either_way
@pytest.mark.parametrize("mask", [[3, 2], [3, 2, 1, 0], [[1, 1, 1], [1, 0, 0]]])
def test_attention(mask, dynamic):
    text = "y = ms.Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 6]>(x, w, b, x1)"
    arrays = {"x": floats(2, 3, 8), "x1": np.int32(mask), "w": floats(8, 14), "b": floats(14)}
    agrees(text, dynamic=dynamic, **arrays)


def test_attention_with_a_past():
    text = 'y, y1 = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, "", x1)'
    agrees(text, x=floats(2, 3, 8), x1=floats(2, 2, 2, 4, 4), w=floats(8, 24), b=floats(24))


def test_a_shared_cache_buffer_is_refused():
    text = "y = com.microsoft.Attention<num_heads=2, past_present_share_buffer=1>(x, w)"
    with pytest.raises(opulate.ConversionError, match="past_present_share_buffer"):
        convert(model_of(text, x=floats(2, 3, 8), w=floats(8, 24)))
