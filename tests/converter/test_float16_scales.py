"""`fix(model, samples=...)`: scales move, float32 results stay, and float16 holds the values."""

import numpy as np
import pytest

import opulate
from opulate.converter.float16.forecast import find_overflows
from opulate.converter.float16.ranges import Ranges
from opulate.converter.float16.rescale import rescale
from opulate.converter.float16.shifts import ShiftPlan
from opulate.converter.hints import annotate
from support.faults import after_a_branch
from support.sketch import FLOAT_KINDS, Sketch, sketch

pytestmark = pytest.mark.slow


def run(model, feeds, precision="float32"):
    return list(opulate.Session(model, "numpy", precision=precision).run(feeds).values())


def is_right_in_float16(model, feeds):
    pairs = zip(run(model, feeds, "float16"), run(model, feeds), strict=True)
    return all(
        np.abs(found - wanted).max() <= 0.02 * np.abs(wanted).max() for found, wanted in pairs
    )


def rescaled(model, feeds):
    """Without the device rules, which have ways of their own with norms."""
    twin = model.copy()
    inference = annotate(twin)
    rescale(twin, ShiftPlan(twin, Ranges(twin, [feeds]), inference), inference)
    return opulate.load(twin.to_bytes())


def assert_same_in_float32(model, other, feeds):
    for found, wanted in zip(run(other, feeds), run(model, feeds), strict=True):
        np.testing.assert_array_equal(found, wanted)


def convolve(s, x, filters, gain, side=3, **attrs):
    weight = s.normal(filters, side, side, x.shape[3]) * gain / (side * x.shape[3] ** 0.5)
    return s.add("Conv2DFusion", x, weight, s.normal(filters) * gain, pad_mode="SAME", **attrs)


def relu_chain(s):
    x = convolve(s, s.given(s.normal(1, 8, 8, 3)), 8, 400, activation_type="RELU")
    x = s.add("Activation", convolve(s, x, 8, 400), activation_type="RELU")
    x = s.add("MaxPoolFusion", x, kernel_size=2, strides=2)
    return convolve(s, x, 4, 1 / 1024, side=1)


def winograd_input(s):
    """No tensor overflows, but the transform of the second convolution's input does."""
    x = convolve(s, s.given(s.normal(1, 24, 24, 3)), 16, 2000, side=1, activation_type="RELU")
    return convolve(s, x, 16, 1 / 16)


def excitation(s):
    """The sum inside the pooling overflows, and a sigmoid needs the true mean."""
    x = convolve(s, s.given(s.normal(1, 12, 12, 3)), 8, 2000, activation_type="RELU")
    mean = s.add("AvgPoolFusion", x, kernel_size=12, strides=12)
    return x * s.add(
        "Activation", convolve(s, mean, 8, 1 / 2000, side=1), activation_type="SIGMOID"
    )


def rms_norm(s, x):
    mean = s.add("ReduceFusion", s.add("Square", x), [-1], mode="ReduceMean", keep_dims=True)
    return x * s.add("Reciprocal", s.add("Sqrt", mean + 1e-5))


def layer_norm(s, x):
    axes = {"begin_norm_axis": 1, "begin_params_axis": 1}
    return s.add("LayerNormFusion", x, s.normal(16), s.normal(16), **axes)


def residual_stream(s, norm=rms_norm):
    table = opulate.Tensor.constant(s.normal(50, 16), "table")
    x = s.add("Gather", table, s.given(np.int32([3, 9, 27, 4])), [0])
    for gain in (1, 40, 1):
        gate, up = (s.add("MatMulFusion", norm(s, x), s.normal(16, 16) * gain) for _ in "ab")
        hidden = s.add("Activation", gate, activation_type="SWISH") * up
        x = x + s.add("MatMulFusion", hidden, s.normal(16, 16) / 4)
    return s.add("MatMulFusion", norm(s, x), table, transpose_b=True)


def stream_of_layer_norms(s):
    return residual_stream(s, layer_norm)


def batch_norm_of_a_join(s):
    x = convolve(s, s.given(s.normal(1, 6, 6, 3)), 4, 1000)
    x = s.add("PadFusion", x, [0, 0, 1, 1, 1, 1, 0, 0], constant_value=500.0)
    statistics = s.normal(8) * 100, np.full(8, 1e6, "f4")
    return s.add("FusedBatchNorm", s.add("Concat", x, -x, axis=3), *s.normal(2, 8), *statistics)


def distances(s):
    x = s.given(s.normal(5, 16) * 300)
    return s.add("Sqrt", s.add("ReduceFusion", x * x, [1], mode="ReduceSum"))


def largest_logit(s):
    logits = s.add("MatMulFusion", s.given(s.normal(6, 16) * 300), s.normal(16, 9) * 300)
    return s.add("ArgMaxFusion", logits, axis=1)


OVERFLOWING = [
    relu_chain, winograd_input, excitation, residual_stream, stream_of_layer_norms,
    batch_norm_of_a_join, distances, largest_logit,
]  # fmt: skip


def built(kind):
    s = Sketch(0)
    return s.model(kind(s)), s.feeds


@pytest.mark.parametrize("kind", OVERFLOWING)
def test_moving_scales_mends_float16_and_changes_no_bit_in_float32(kind):
    model, feeds = built(kind)
    assert not is_right_in_float16(model, feeds)
    assert set(find_overflows(model, [feeds]).values()) == {None}
    mended = rescaled(model, feeds)
    assert_same_in_float32(model, mended, feeds)
    assert not find_overflows(mended, [feeds]) and is_right_in_float16(mended, feeds)


@pytest.mark.parametrize("target", ["mindspore-lite", "nnrt"])
@pytest.mark.parametrize("kind", OVERFLOWING)
def test_fix_takes_samples(kind, target):
    model, feeds = built(kind)
    fixed = opulate.fix(model, target=target, samples=iter([feeds]))
    assert_same_in_float32(opulate.fix(model, target=target), fixed, feeds)
    assert is_right_in_float16(fixed, feeds)
    assert [y.name for y in fixed.outputs] == [y.name for y in model.outputs]


def test_weights_take_up_the_scale_so_that_no_node_is_added():
    model, feeds = built(relu_chain)
    assert [node.op for node in rescaled(model, feeds).nodes] == [node.op for node in model.nodes]


def test_a_small_result_is_not_scaled_for_the_sake_of_a_large_input():
    s = Sketch(0)
    x = convolve(s, s.given(s.normal(1, 24, 24, 3)), 16, 2000, side=1)
    model = s.model(convolve(s, x, 16, 1e-4))
    mended = rescaled(model, s.feeds)
    assert [node.op for node in mended.nodes] == ["Conv2DFusion"] * 2
    assert not find_overflows(mended, [s.feeds]) and find_overflows(model, [s.feeds])


def test_a_shared_table_is_not_copied():
    model, feeds = built(residual_stream)
    assert sum(tensor.shape == (50, 16) for tensor in rescaled(model, feeds).tensors) == 1


@pytest.mark.parametrize("narrow", [opulate.to_float16, opulate.quantize_weights])
def test_narrow_weights_stay_narrow(narrow):
    s = Sketch(0)
    x = s.add("MatMulFusion", s.given(s.normal(4, 64) * 100), s.normal(64, 64).round() * 100)
    model = narrow(s.model(s.add("MatMulFusion", x, s.normal(64, 64).round() / 1024)))
    mended = rescaled(model, s.feeds)
    assert [t.itemsize < 4 for t in (x.dtype for x in mended.tensors if x.size == 4096)] == [1, 1]
    assert_same_in_float32(model, mended, s.feeds)
    assert not is_right_in_float16(model, s.feeds) and is_right_in_float16(mended, s.feeds)


def test_scales_move_in_a_subgraph():
    model, feeds = after_a_branch(*built(relu_chain))
    mended = rescaled(model, feeds)
    assert_same_in_float32(model, mended, feeds)
    assert not is_right_in_float16(model, feeds) and is_right_in_float16(mended, feeds)


@pytest.mark.parametrize("kind", FLOAT_KINDS)
def test_any_graph_keeps_its_float32_results(kind):
    for seed in range(3):
        model, feeds = sketch(kind, seed)
        feeds = [x * 9000 if x.dtype.kind == "f" else x for x in feeds]
        assert_same_in_float32(model, rescaled(model, feeds), feeds)


def test_every_sample_counts_and_small_ones_change_nothing():
    model, (x,) = built(distances)
    assert opulate.fix(model, samples=[[x / 100]]).to_bytes() == opulate.fix(model).to_bytes()
    assert is_right_in_float16(opulate.fix(model, samples=[[x / 100], [x], [x / 100]]), [x])


@pytest.mark.parametrize("low", [-1e9, -6e4])
def test_a_mask_is_not_scaled_away_from_its_scores(low):
    s = Sketch(0)
    scores = s.given(s.normal(2, 4)) + s.given(np.float32([0, 0, 1, 1])) * low
    model = s.model(s.add("Softmax", scores))
    assert rescaled(model, s.feeds).to_bytes() == model.to_bytes()
    assert is_right_in_float16(opulate.fix(model, samples=[s.feeds]), s.feeds)


def test_a_bound_that_the_samples_leave_unused_is_not_scaled():
    s = Sketch(0)
    bound = s.given(np.zeros(4, "f4")) + 6e4
    model = s.model(s.add("Softmax", s.add("Minimum", s.given(s.normal(4)), bound)))
    assert rescaled(model, s.feeds).to_bytes() == model.to_bytes()


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda s, x: x, "the model returns the true values"),
        (lambda s, x: s.add("Log", s.add("Abs", x), name="log"), r"node 'log' \(Log\) needs"),
    ],
)
def test_fix_stops_where_no_scale_can_be_moved(finish, reason):
    s = Sketch(0)
    model = s.model(finish(s, s.add("MulFusion", s.given(s.normal(8) * 900), 900.0, name="grow")))
    with pytest.raises(opulate.ConversionError, match=f"node 'grow'.*reaches.*since {reason}"):
        opulate.fix(model, samples=[s.feeds])
    allowed = opulate.fix(model, samples=[s.feeds], allow_device_faults=True)
    assert_same_in_float32(opulate.fix(model), allowed, s.feeds)


def test_wrong_samples_are_refused():
    model, (x,) = built(distances)
    with pytest.raises(opulate.InputError, match="samples is empty"):
        opulate.fix(model, samples=[])
    with pytest.raises(opulate.InputError, match="sample 1"):
        opulate.fix(model, samples=[[x], [x[:1]]])
