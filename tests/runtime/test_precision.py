"""`Session(precision="float16")`, against what MindSpore Lite 2.3.0 for ARM64 has computed."""

import pickle

import numpy as np
import pytest

import opulate
from opulate.graph.difference import measure
from support.loops import counting_loop
from support.recorded import cases, model_bytes, recorded
from support.sketch import FLOAT_KINDS, sketch

CASES = {case["name"]: case for case in cases("float16")}
BIT_FOR_BIT = [
    "matmul_batched", "full_connection", "conv_pointwise", "conv_strided", "conv_grouped",
    "conv_depthwise", "average_pool_stalls", "average_pool_overflow", "sum_of_columns",
    "l2_of_columns", "square_overflow", "mask_of_the_lowest_float", "tiny_divisor",
    "reshape_rounds", "gather_rounds", "cumsum_stays", "where_stays", "cast_stays", "cast_then_sum",
    "arm_of_float16_nodes", "branch_of_float16_nodes", "branch_with_a_float32_node",
]  # fmt: skip
ODD = np.float32([2049, 4097])
"""Whole numbers that float16 lacks."""


def first_output(case, backend="numpy", precision="float16"):
    session = opulate.Session(opulate.load(model_bytes(case)), backend, precision=precision)
    return next(iter(session.run(recorded(case, "in")).values()))


@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("name", BIT_FOR_BIT)
def test_results_are_the_devices(name, backend):
    case = CASES[name]
    np.testing.assert_array_equal(first_output(case, backend), recorded(case, "out")[0])


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"deconv"}))
def test_the_error_is_as_large_as_the_devices(name):
    case = CASES[name]
    exact, found, seen = (
        first_output(case, precision="float32"),
        first_output(case),
        recorded(case, "out")[0],
    )
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(seen))
    error, wanted = (measure(exact, y).relative_error for y in (found, seen))
    assert wanted / 1.5 <= error <= wanted * 1.5


def test_a_transposed_convolution_rounds_only_its_operands_and_result():
    found, seen = first_output(CASES["deconv"]), recorded(CASES["deconv"], "out")[0]
    assert measure(seen, found).relative_error < 2e-3
    np.testing.assert_array_equal(found, found.astype(np.float16))


@pytest.mark.parametrize("kind", FLOAT_KINDS)
def test_every_kind_of_node_stays_near_float32(kind):
    for seed in range(2):
        model, feeds = sketch(kind, seed)
        found = opulate.Session(model, precision="float16").run(feeds)
        for name, wanted in opulate.Session(model, "numpy").run(feeds).items():
            assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype)
            assert measure(wanted, found[name]).snr_db > 30


def test_watchers_see_the_users_nodes_and_tensors():
    builder = opulate.Builder()
    size = builder.add("Abs", builder.input("x", (-1,)), name="size")
    model = builder.finish(y=builder.add("Square", size, name="square"))
    session, seen = opulate.Session(model, precision="float16"), {}
    session.run([ODD], on_node=seen.__setitem__)
    assert list(seen) == model.nodes and seen[model.nodes[0]][0].tolist() == [2048, 4096]
    for count in (1, 2, 3, 4):
        assert (
            session.run([np.full(count, 2049)], outputs=["size"])["size"].tolist() == [2048] * count
        )
    assert [step.nodes for step in session.profile([ODD], runs=1)] == [(n,) for n in model.nodes]
    with pytest.raises(opulate.KernelError, match=r"node 'square' \(Square\).*infinity"):
        session.run([ODD], check_finite=True)
    assert pickle.loads(pickle.dumps(session)).run([ODD])["y"].tolist() == [np.inf] * 2
    assert opulate.Session(model).run([ODD])["y"].tolist() == (ODD * ODD).tolist()


def test_what_follows_from_a_shape_alone_is_rounded_too():
    builder = opulate.Builder()
    length = builder.add("Cast", builder.add("Shape", builder.input("x", (-1,))), [43])
    session = opulate.Session(builder.finish(y=length * 1.0), precision="float16")
    assert session.run([np.zeros(2049)])["y"].tolist() == [2048]


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_a_loop_that_counts_runs_in_float32_between_nodes_that_round(backend):
    model = counting_loop(
        lambda f: f.add("Abs", ODD),
        lambda f, i, state: f.add("AddFusion", state, np.float32(1)),
        lambda f, state: f.add("CumSum", state, [0]),
    )
    (y,) = opulate.Session(model, backend, precision="float16").run([np.int32(3)]).values()
    assert y.tolist() == [2048 + 3, 2048 + 3 + 4096 + 3]


def test_another_precision_is_refused():
    with pytest.raises(opulate.InputError, match="precision must be"):
        opulate.Session(opulate.load(model_bytes(CASES["matmul"])), precision="half")
