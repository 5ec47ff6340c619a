"""Seeds for the operators that have no recorded case."""

import numpy as np

from opulate import Model, Node, Tensor
from support import packing
from support.loops import Function, counting_loop, model_of


def _one_node(op, *inputs, outputs=1, quant_type="QUANT_NONE", **attrs):
    """A tuple is the shape of an input that is fed; anything else is a constant."""
    operands = [
        x
        if isinstance(x, Tensor)
        else Tensor("", x)
        if isinstance(x, tuple)
        else Tensor.constant(x)
        for x in inputs
    ]
    results = [Tensor() for _ in range(outputs)]
    node = Node(op, operands, results, attrs, quant_type=quant_type)
    return Model([tensor for tensor in operands if not tensor.is_constant], results, [node])


def rare_models():
    text = Tensor("text", (1,), object)
    yield _one_node("Rfft", (2, 7), fft_length=8)
    yield _one_node("FftImag", (3, 2))
    yield _one_node("AudioSpectrogram", (20, 2), window_size=6, stride=2)
    bands = {"filter_bank_channel_num": 4, "dct_coeff_num": 3}
    yield _one_node("Mfcc", (1, 2, 9), 8000, freq_upper_limit=3000, **bands)
    yield _one_node("CustomNormalize", text)
    yield _one_node("SkipGram", ["a b c d"], ngram_size=2, max_skip_size=1)
    yield _one_node("HashtableLookup", [1, 2], [2, 3], ["a", "b"], outputs=2)
    tokens = [(1, 3, 4)] * 3
    fused = (4, 12), (4, 4), (12,), (4,), (1, 3, 3)
    yield _one_node("Attention", *tokens, *fused, head_num=2, head_size=2, outputs=3)
    yield _one_node("Attention", *tokens, (1, 6, 4), *[(4, 4)] * 4, (2, 2), (2, 2), (4, 4))
    yield _one_node("GroupNormFusion", (1, 4, 4, 4), (4,), (4,), num_groups=2)
    yield _one_node("NonZero", (2, 3))
    yield _one_node("ScatterElements", (2, 3), [[0, 1]], (1, 2), axis=1)
    yield _one_node("UnsortedSegmentSum", (3, 2), [0, 1, 0], 2)
    yield _one_node("LinSpace", 0.0, 1.0, 5)
    yield _one_node("Custom:Dilate", (2, 3), strides=[2, 1])
    for weight in packing.one_of_each(np.arange(12, dtype=np.int8).reshape(3, 4) % 5):
        yield _one_node("MatMulFusion", (2, 3), weight, quant_type="QUANT_WEIGHT")
    yield counting_loop(
        lambda f: f.add("TensorListReserve", [2], 3),
        lambda f, i, items: f.add("TensorListSetItem", items, i, [1.0, 2.0]),
        lambda f, items: f.add("TensorListStack", items),
    )
    f = Function("main", x := Tensor("x", (2,)))
    handle = f.add("TensorArray", 2, data_type=43)
    yield model_of(
        [f.add("TensorArrayRead", handle, 1, f.add("TensorArrayWrite", handle, 1, x))], f
    )
