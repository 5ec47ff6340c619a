"""Faults of what the official runtime knows at load, of empty tensors, and of large sizes."""

import math

import numpy as np
import pytest

import opulate
from opulate.converter.device import find_faults, legalize
from support.device import PYTHON, DeviceError, needs_device, run_in_turn, run_on_device
from support.forms import Draw, mismatch
from support.passes import ops

from .loading_cases import CASES, LAST_AXIS, WARNINGS, build


def is_right_on_device(model, feeds, expected, threads=1):
    try:
        return mismatch(run_on_device(model, feeds, threads), expected) is None
    except DeviceError:
        return False


def run(model, feeds):
    return list(opulate.Session(model, "numpy").run(feeds).values())


def failing(model):
    return [f for f in find_faults(model, try_rewrites=True) if f.can_fail]


@pytest.mark.parametrize("words", CASES)
def test_the_fault_is_found_and_its_rewrite_keeps_the_values(words):
    model, feeds = build(words)
    expected = run(model, feeds)
    found = [fault for fault in failing(model) if words.split(": ")[-1] in fault.rule.text]
    assert found and found[0].is_fixable
    assert not any(fault.can_fail for fault in legalize(model))
    assert mismatch(run(model, feeds), expected, tolerance=1e-4) is None


@needs_device
@pytest.mark.parametrize("words", CASES)
@pytest.mark.slow
def test_the_fault_is_real_and_the_rewrite_mends_it(words):
    model, feeds = build(words)
    expected, threads = run(model, feeds), 3 if "threads" in words else 1
    if not words.startswith("sometimes"):
        assert not is_right_on_device(model, feeds, expected, threads)
    assert is_right_on_device(opulate.fix(model), feeds, expected, threads)


@pytest.mark.parametrize("words", [words for words in CASES if "selects nothing" in words])
def test_a_rewrite_for_nothing_keeps_the_values_of_something(words):
    model, feeds = build(words)
    feeds[0] = np.array([[False, True, True], [True, False, True]])
    expected = run(model, feeds)
    legalize(model)
    assert mismatch(run(model, feeds), expected, tolerance=1e-6) is None
    assert not PYTHON or is_right_on_device(model, feeds, expected)


def scalar_broadcast(d):
    return d.add("BroadcastTo", d.x([]), d.feed([2, 3]))


def int8_bias(d):
    return d.int8("AddFusion", d.q([2, 3, 4]), d.q([4]))[0]


def open_int8_sum(d):
    a, b = d.q([2, 3]), d.q([2, 3])
    a.shape = b.shape = (-1, 3)
    return d.int8("AddFusion", a, b)[0]


def static_scale(d):
    return d.add("ScaleFusion", d.x([2, 3]), d.values([3]), axis=-1)


def flattened_by_its_shape(d):
    x = d.add("Abs", d.x([3, 4, 5]))
    rows = d.add("Gather", d.add("Shape", x), [0], [0]) * 2
    return d.add("Reshape", x, d.add("Concat", rows, [-1], axis=0))


@pytest.mark.parametrize(
    "make", [flattened_by_its_shape, scalar_broadcast, int8_bias, open_int8_sum, static_scale]
)
def test_what_runs_is_no_error(make):
    d = Draw(0)
    model = d.builder.finish(make(d))
    assert opulate.check(model, target="mindspore-lite").ok
    assert not PYTHON or is_right_on_device(model, d.feeds, run(model, d.feeds))


@pytest.mark.parametrize("words", WARNINGS)
def test_a_warning_is_given_once_and_is_no_error(words):
    findings = opulate.check(build(words)[0], target="mindspore-lite").findings
    (finding,) = [finding for finding in findings if words in finding.message]
    assert not finding.is_certain and not finding.is_fixable


@needs_device
@pytest.mark.parametrize("shape", [(2, 160), (2, 195), (100, 4), (110, 4), (1, 8)])
def test_the_note_on_small_layer_norms_is_true_both_ways(shape):
    d = Draw(0)
    affine = [d.values(shape[1:]) for _ in "ab"]
    model = d.builder.finish(d.add("LayerNormFusion", d.x(shape), *affine, **LAST_AXIS))
    expected = run(model, d.feeds)
    is_noted = any("leaves rows out" in fault.rule.text for fault in find_faults(model))
    assert is_right_on_device(model, d.feeds, expected, threads=2) != is_noted
    assert is_right_on_device(opulate.fix(model), d.feeds, expected, threads=2)


def test_a_truncated_logarithm_is_rounded_correctly_after_its_rewrite():
    x = np.float32([*2.0 ** np.arange(-24, 25), *np.arange(8, 999) / 8, 0, -0.0, np.inf])
    builder = opulate.Builder()
    y = builder.add("Log", builder.input("x", x.shape))
    model = opulate.fix(builder.finish(y, builder.add("Floor", y)))
    expected = np.float32([math.log(value) if value else -np.inf for value in x.tolist()])
    for runner in (run, run_on_device) if PYTHON else (run,):
        np.testing.assert_array_equal(runner(model, [x])[0], expected)


def test_the_usual_arithmetic_on_a_shape_gets_no_warning():
    d = Draw(0)
    assert find_faults(d.builder.finish(flattened_by_its_shape(d))) == []


def test_self_attention_needs_no_spare_rows():
    builder = opulate.Builder()
    x = builder.input("x", (1, -1, 8))
    scores = builder.add("MatMulFusion", x, x, transpose_b=True)
    assert find_faults(builder.finish(builder.add("MatMulFusion", scores, x))) == []


@needs_device
@pytest.mark.parametrize("words", ["is resized", "makes it grow"])
def test_a_model_survives_being_resized_between_runs(words):
    runs = [[Draw(0).values([24, width])] for width in (1, 900, 1, 30, 9000)]
    found = run_in_turn(opulate.fix(build(f"sometimes: {words}")[0]), runs)
    for (x,), (y,) in zip(runs, found, strict=True):
        np.testing.assert_allclose(y.reshape(x.shape), -x * x, rtol=1e-5)


def test_doubling_a_tensor_is_no_cache():
    builder = opulate.Builder()
    x = builder.input("x", (1, -1, 4))
    assert find_faults(builder.finish(builder.add("Concat", x, -x, axis=1))) == []


def test_a_label_that_spreads_is_avoided_at_its_source():
    d = Draw(0)
    y = d.add("Unsqueeze", d.add("Transpose", d.x([1, 2, 3]), [0, 2, 1]), axis=1)
    model = d.builder.finish(*(d.add("Conv2DFusion", y, d.values([1, 1, 1, 2])) for _ in range(3)))
    expected = run(model, d.feeds)
    assert legalize(model) == [] and ops(model).count("Transpose") == 1
    assert mismatch(run(model, d.feeds), expected) is None
    assert not PYTHON or is_right_on_device(model, d.feeds, expected)
