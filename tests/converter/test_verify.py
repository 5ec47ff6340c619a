"""Verification calls a model verified only if it would have shown a fault."""

import numpy as np
import pytest

import opulate

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")

X = np.linspace(-1, 1, 8, dtype="f4")[None]


def twins(body, inputs="float[1, 8] x"):
    """A source in which OP is Sin, its conversion, and a wrong one in which it is Tanh."""
    head = '<ir_version: 8, opset_import: ["": 17]>'
    text = f"{head} g ({inputs}) => (float[1, m] y) {{ {body} }}"
    source, other = (
        onnx.parser.parse_model(text.replace("OP", op)).SerializeToString()
        for op in ("Sin", "Tanh")
    )
    return source, opulate.convert(source), opulate.convert(other)


@pytest.mark.parametrize("fill", [-1e4, -3.4e38])
def test_a_mask_in_the_output_hides_no_fault(fill):
    mask = f"mask = Constant<value = float[8] {{0, 0, 0, 0, 0, 0, 0, {fill}}}>()"
    source, right, wrong = twins(f"{mask} score = OP(x) y = Add(score, mask)")
    assert opulate.verify(source, right, [X]).ok
    assert opulate.verify(source, wrong, [X]).has_failed


def detector(threshold):
    return twins(
        f"""least = Constant<value = float {{{threshold}}}>() score = OP(x) row = Squeeze(x)
        is_found = Greater(row, least) y = Compress<axis = 1>(score, is_found)"""
    )


def test_finding_nothing_in_noise_verifies_nothing():
    source, right, wrong = detector(5)
    report = opulate.verify(source, wrong)
    assert not report.ok and "empty or zero" in report.why_not
    assert opulate.verify(source, wrong, [X * 10]).has_failed
    assert opulate.verify(source, detector(-5)[1]).has_failed
    assert opulate.verify(source, right, [X]).ok  # the user asked for this case


def test_random_inputs_suit_a_decoder():
    source, right, wrong = twins(
        """old = Flatten(cache) keys = Concat<axis = 1>(old, x) score = OP(keys)
        both = Concat<axis = 0>(score, attention_mask) y = ReduceMean<axes = [0]>(both)""",
        "float[1, n] x, float[1, total] attention_mask, float[1, past, 1] cache",
    )
    assert opulate.verify(source, right).ok
    assert opulate.verify(source, wrong).has_failed


def test_a_random_count_lets_a_loop_turn():
    source, _, wrong = twins(
        """y = Loop(steps, "", x) <body = turn (int64 i, bool c, float[1, 8] a)
            => (bool d, float[1, 8] b) { d = Identity(c) b = OP(a) }>""",
        "int64 steps, float[1, 8] x",
    )
    assert opulate.verify(source, wrong, seed=1).has_failed


def test_random_inputs_fill_a_frame_of_sound():
    source, _, wrong = twins(
        """wave = OP(x) frames = LpPool<kernel_shape = [400], strides = [160]>(wave)
        y = Flatten(frames)""",
        "float[1, 1, n] x",
    )
    assert opulate.verify(source, wrong).has_failed


def test_tiny_outputs_that_are_far_off_are_not_verified():
    source, right, wrong = twins("c = Constant<value = float {1e-9}>() s = OP(x) y = Mul(s, c)")
    assert opulate.verify(source, right, [X]).ok
    assert "too near zero" in opulate.verify(source, wrong, [X]).why_not
