import math

import numpy as np
import pytest

from opulate.graph import Tensor
from support.passes import ops, optimized


def conv(d, x, channels=4, **attrs):
    return d.add("Conv2DFusion", x, d.values([channels, 3, 3, x.shape[3]]), **attrs)


def activate(d, x, kind, **attrs):
    return d.add("Activation", x, activation_type=kind, **attrs)


LINEAR = {
    "convolution": lambda d: conv(d, d.x([1, 6, 6, 4])),
    "deconvolution": lambda d: d.add(
        "Conv2dTransposeFusion", d.x([1, 3, 3, 4]), d.values([4, 2, 2, 4])
    ),
    "depthwise deconvolution": lambda d: d.add(
        "Conv2dTransposeFusion", d.x([1, 3, 3, 4]), d.values([4, 2, 2, 1]), group=4
    ),
    "product": lambda d: d.add("MatMulFusion", d.x([2, 4, 4]), d.values([4, 4]), d.values([4])),
    "transposed product": lambda d: d.add(
        "MatMulFusion", d.x([4, 4]), d.values([4, 4]), transpose_b=True
    ),
    "dense": lambda d: d.add("FullConnection", d.x([4, 4]), d.values([4, 4])),
}


@pytest.mark.parametrize("layer", LINEAR.values(), ids=LINEAR)
def test_batch_norm_bias_and_relu_go_into_the_weights(d, layer):
    y = first = layer(d)
    y = d.add("FusedBatchNorm", y, *(d.values([4]) for _ in "abc"), np.abs(d.values([4])))
    y = d.add("AddFusion", d.values([4]), d.add("DivFusion", y, 3.0))
    y = d.add("Clip", d.add("SubFusion", y, d.values([4])), min=0, max=6)
    (node,) = optimized(d, y).nodes
    assert (node.name, node.params.activation_type) == (first.name, "RELU6")


@pytest.mark.parametrize(
    "tail",
    [
        lambda d, y: d.add("MulFusion", y, d.values([4, 1])),
        lambda d, y: d.add("AddFusion", y, d.values([1, 1, 1, 1, 4])),
        lambda d, y: d.add("SubFusion", d.values([4]), y),
        lambda d, y: d.add("ScaleFusion", y, d.values([4]), axis=1),
    ],
    ids=["along another axis", "adding an axis", "subtracted from", "scale of rows"],
)
def test_what_is_not_affine_per_channel_stays(d, tail):
    assert len(optimized(d, tail(d, conv(d, d.x([1, 6, 6, 4])))).nodes) == 2


def test_nothing_is_folded_past_an_activation_or_into_a_result_that_is_needed(d):
    clipped = conv(d, d.x([1, 6, 6, 4]), activation_type="RELU")
    shared = conv(d, d.add("MulFusion", clipped, -2.0))
    assert len(optimized(d, shared, activate(d, shared, "RELU")).nodes) == 4


def test_a_shared_weight_is_not_scaled_for_both_readers(d):
    weight, x = Tensor.constant(d.values([4, 4])), d.x([2, 4])
    a, b = (d.add("MatMulFusion", operand, weight) for operand in (x, d.add("Abs", x)))
    model = optimized(d, d.add("MulFusion", a, 2.0), b)
    assert sum(tensor.size == 16 for tensor in model.tensors) == 1


def test_a_lone_batch_norm_becomes_a_scale_with_the_activation(d):
    y = d.add("BatchNorm", d.x([2, 3, 4]), d.values([4]), np.abs(d.values([4])), epsilon=0.1)
    assert ops(optimized(d, activate(d, y, "RELU"))) == ["ScaleFusion"]


@pytest.mark.parametrize(
    ("amounts", "attrs", "count"),
    [
        ([[0, 0], [1, 2], [0, 1], [0, 0]], {}, 1),
        ([[0, 0], [1, 2], [0, 1], [0, 0]], {"constant_value": 1}, 2),
        ([[0, 0], [1, 2], [0, 1], [0, 0]], {"padding_mode": "REFLECT"}, 2),
        ([[0, 0], [1, 2], [0, 1], [1, 0]], {}, 2),
    ],
)
def test_only_zeros_around_the_image_become_padding(d, amounts, attrs, count):
    padded = d.add("PadFusion", d.x([1, 6, 6, 4]), amounts, **attrs)
    assert len(optimized(d, conv(d, padded, pad_list=[1, 0, 0, 1])).nodes) == count


@pytest.mark.parametrize(
    ("crops", "attrs", "count"),
    [
        ([[0, 1], [0, 2]], {}, 1),
        ([[0, 1], [0, 2]], {"activation_type": "RELU"}, 1),
        ([[3, 0], [0, 0]], {}, 3),
        ([[0, 1], [0, 2]], {"stride": 2}, 3),
        ([[0, 1], [0, 2]], {"pad_mode": "SAME"}, 3),
    ],
)
def test_space_to_batch_becomes_dilation(d, crops, attrs, count):
    split = d.add("SpaceToBatchND", d.x([2, 9, 10, 3]), [2, 3], [[2, 3], [3, 5]])
    y = d.add("BatchToSpaceND", conv(d, split, **attrs), block_shape=[2, 3], crops=crops)
    assert len(optimized(d, y).nodes) == count


def mean(d, x, axes):
    return d.add("ReduceFusion", x, axes, mode="ReduceMean", keep_dims=True)


def torch_layer_norm(d, x, axes, variance_axes=None):
    centred = d.add("SubFusion", x, mean(d, x, axes))
    variance = mean(d, d.add("PowFusion", centred, 2.0), variance_axes or axes)
    return d.add("DivFusion", centred, d.add("Sqrt", d.add("AddFusion", variance, 0.1)))


def test_layer_norm_takes_its_scale_and_offset(d):
    y = d.add("MulFusion", torch_layer_norm(d, d.x([2, 3, 8]), [-1]), d.values([8]))
    assert ops(optimized(d, d.add("AddFusion", y, d.values([8])))) == ["LayerNormFusion"]


def test_layer_norm_as_keras_writes_it(d):
    x = d.x([2, 3, 8])
    centre = mean(d, x, [2])
    variance = mean(d, d.add("SquaredDifference", x, centre), [2])
    k = d.add("MulFusion", d.add("Rsqrt", d.add("AddFusion", variance, 0.1)), d.values([8]))
    shift = d.add("SubFusion", d.values([8]), d.add("MulFusion", centre, k))
    y = d.add("AddFusion", d.add("MulFusion", x, k), shift)
    assert ops(optimized(d, y)) == ["LayerNormFusion"]


@pytest.mark.parametrize(
    ("axes", "variance_axes", "is_one"),
    [([1, 2], None, True), ([1], None, False), ([2], [1, 2], False)],
)
def test_layer_norm_needs_the_same_last_axes_twice(d, axes, variance_axes, is_one):
    y = torch_layer_norm(d, d.x([2, 3, 8]), axes, variance_axes)
    assert ("LayerNormFusion" in ops(optimized(d, y))) == is_one


def times(d, first, *others):
    return times(d, d.add("MulFusion", first, others[0]), *others[1:]) if others else first


def erf_gate(d, x, divisor=2**0.5):
    return d.add("AddFusion", d.add("Erf", d.add("DivFusion", x, divisor)), 1.0)


def tanh_gate(d, x):
    inner = d.add("AddFusion", x, times(d, d.add("PowFusion", x, 3.0), 0.044715))
    return d.add("AddFusion", 1.0, activate(d, times(d, inner, math.sqrt(2 / math.pi)), "TANH"))


def ramp(d, x):
    return d.add("Clip", d.add("AddFusion", x, 3.0), min=0, max=6)


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        ("GELU", lambda d, x: times(d, x, erf_gate(d, x), 0.5)),
        ("GELU", lambda d, x: times(d, x, 0.5, erf_gate(d, x))),
        ("GELU", lambda d, x: times(d, erf_gate(d, x), 0.5, x)),
        ("GELU", lambda d, x: times(d, x, 0.5, tanh_gate(d, x))),
        ("SWISH", lambda d, x: times(d, activate(d, x, "SIGMOID"), x)),
        ("HSWISH", lambda d, x: times(d, x, activate(d, x, "HSIGMOID"))),
        ("HSWISH", lambda d, x: d.add("DivFusion", times(d, x, ramp(d, x)), 6.0)),
        ("HSIGMOID", lambda d, x: times(d, ramp(d, x), 1 / 6)),
    ],
)
def test_gates_are_recognised(d, kind, spelling):
    assert ops(optimized(d, spelling(d, d.x([3, 8])))) == [kind]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda d, x: times(d, x, erf_gate(d, x, 1.4), 0.5),
        lambda d, x: times(d, x, erf_gate(d, x), 0.4),
        lambda d, x: times(d, x, erf_gate(d, d.add("Abs", x)), 0.5),
        lambda d, x: times(d, x, erf_gate(d, x), np.full([1, 1, 1], 0.5)),
    ],
    ids=["divisor", "factor", "argument", "rank"],
)
def test_what_only_resembles_gelu_stays(d, spelling):
    assert "Erf" in ops(optimized(d, spelling(d, d.x([3, 8]))))
