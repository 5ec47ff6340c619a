import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opulate
from opulate import KernelError, LimitError, Limits, ModelError, QuantParam, Tensor
from opulate.graph.weights.storage import Stored
from opulate.testing import check_operator
from support.exported import run_exported
from support.loops import Function, counting_loop, model_of


def run(model, *inputs, **limits):
    session = opulate.Session(opulate.load(model.to_bytes()), "numpy", limits=Limits(**limits))
    return next(iter(session.run(inputs).values()))


def summing_loop():
    return counting_loop(
        lambda f: 0, lambda f, i, total: f.add("AddFusion", total, 2), lambda f, x: f.add("Neg", x)
    )


@pytest.mark.parametrize("iterations", [0, 1, 7, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_loop(iterations):
    assert run(summing_loop(), iterations) == -2 * iterations


def test_a_loop_runs_in_constant_memory():
    session = opulate.Session(summing_loop(), "numpy")
    session.run([3000])  # fills Python's own pools of spare objects

    def peak(iterations):
        tracemalloc.start()
        try:
            session.run([iterations])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1100) - peak(100) < 1000 * 8  # less than a pointer a turn


def test_the_limit_ends_a_long_loop():
    assert run(summing_loop(), 49, max_calls=100) == -98
    with pytest.raises(LimitError, match=r"endless loop.*max_calls=100"):
        run(summing_loop(), 50, max_calls=100)


def test_the_state_may_change_shape():
    model = counting_loop(
        lambda f: [9],
        lambda f, i, seen: f.add("Concat", seen, f.add("Reshape", i, [1])),
        lambda f, seen: f.add("Abs", seen),
    )
    assert run(model, 40, max_plans=2).tolist() == [9, *range(40)]


def branches():
    index, x = Tensor("index", (), np.int32), Tensor("x", (2,))
    main, arms = Function("main", index, x), []
    for op in "Neg", "Square", "Abs":
        arms.append(Function(op, Tensor()))
        arms[-1].add(op, *arms[-1].graph.inputs)
    chosen = main.add("SwitchLayer", index, *(main.bind(arm, x) for arm in (1, 2, 3)))
    returned = main.add("Call", chosen, is_tail_call=False)
    return model_of([main.add("AddFusion", returned, x)], main, *arms)


def test_a_call_that_is_no_tail_call_returns():
    found = [run(branches(), index, [-3, 2]).tolist() for index in (0, 1, 2, -1)]
    assert found == [[0, 0], [6, 6], [0, 4], [0, 4]]
    with pytest.raises(ModelError, match="index 3 is out of range for 3 branches"):
        run(branches(), 3, [-3, 2])


def test_recursion_is_bounded():
    x, inner = Tensor("x", ()), Tensor()
    main, again = Function("main", x), Function("again", inner)
    again.add("Neg", again.add("Call", again.bind(1, inner), is_tail_call=False))
    model = model_of([main.add("Call", main.bind(1, x))], main, again)
    with pytest.raises(LimitError, match="max_call_depth"):
        run(model, 1)


def test_the_memory_limit_covers_calls_that_wait():
    x, inner = Tensor("x", (1000,)), Tensor()
    main, again = Function("main", x), Function("again", inner)
    returned = again.add("Call", again.bind(1, again.add("Neg", inner)), is_tail_call=False)
    again.add("AddFusion", returned, inner)
    model = model_of([main.add("Call", main.bind(1, x))], main, again)
    with pytest.raises(LimitError, match="what the run holds"):
        run(model, np.zeros(1000), max_memory_bytes=100_000)


def test_the_memory_limit_covers_all_partitions_together():
    f = Function("main", x := Tensor("x", (1000,)), row := Tensor("row", (), np.int32))
    for _ in range(20):
        rows = f.add("TensorListFromTensor", f.add("Reshape", x, [1, -1]))
        x = f.add("Neg", f.add("TensorListGetItem", rows, row))
    assert run(model_of([x], f), np.ones(1000), 0).sum() == 1000
    with pytest.raises(LimitError, match="what the run holds"):
        run(model_of([x], f), np.ones(1000), 0, max_memory_bytes=50_000)


def test_a_loop_cannot_chain_closures():
    model = counting_loop(lambda f: 0, lambda f, i, x: f.bind(3, x), lambda f, x: f.add("Neg", 1))
    with pytest.raises(opulate.UnsupportedError, match="hold closures"):
        run(model, 5)


def test_only_a_closure_can_be_called():
    with pytest.raises(ModelError, match="expected the result of a PartialFusion"):
        check_operator("Call", [1.0])


def test_a_quantised_weight_can_be_an_argument():
    x, given, weight = Tensor("x", (2,)), Tensor(), Tensor()
    main, callee = Function("main", x), Function("callee", given, weight)
    closure = main.bind(1, x, Tensor.constant(np.int8([2, 4]), quant=[QuantParam(0.5)]))
    main.graph.nodes[0].quant_type = "QUANT_WEIGHT"
    main.add("Call", closure)
    model = model_of([callee.add("AddFusion", given, weight)], main, callee)
    assert run(model, [10, 20]).tolist() == [11, 22]


def test_quantised_values_pass_through_calls_and_lists_unchanged():
    scale = (QuantParam(0.5, 3),)
    x, given = (Tensor("x", (2, 1), np.int8, quant=scale) for _ in range(2))
    main, callee = Function("main", x), Function("callee", given)
    main.add("Call", main.bind(1, x))
    item = callee.add("TensorListGetItem", callee.add("TensorListFromTensor", given), 1)
    item.dtype, item.quant = x.dtype, scale
    real = callee.add("QuantDTypeCast", item, src_t=32, dst_t=43)
    assert run(model_of([real], main, callee), [[5], [9]]).tolist() == [3]


def test_assert():
    check_operator("Assert", [True, True], expected=[True, True])
    with pytest.raises(KernelError, match=r"assertion failed, with \[\[5, 6\]\]"):
        check_operator("Assert", [True, False], [5, 6, 7], summarize=2)


def collecting_loop():
    words = np.array([0, 0, -1], "<i4").view(np.uint8)
    return counting_loop(
        lambda f: Tensor("empty", (), object, stored=Stored(words, is_description=True)),
        lambda f, i, items: f.add("TensorListSetItem", items, i, f.add("MulFusion", i, [1, -1])),
        lambda f, items: f.add("TensorListStack", items, [-1], num_elements=-1),
    )


@pytest.mark.parametrize("iterations", [1, 65, 4200])
def test_a_loop_fills_a_list(iterations):
    assert_array_equal(run(collecting_loop(), iterations), np.outer(range(iterations), [1, -1]))


@pytest.mark.parametrize("iterations", [1, 65])
def test_a_loop_that_fills_a_list_is_exported(iterations):
    (rows,) = run_exported(collecting_loop(), [np.int32(iterations)])
    assert_array_equal(rows, np.outer(range(iterations), [1, -1]))


def test_a_list_counts_against_the_memory_limit():
    with pytest.raises(LimitError, match="max_memory_bytes"):
        run(collecting_loop(), 20_000, max_memory_bytes=100_000)


def test_setting_an_item_leaves_the_old_list_alone():
    x = Tensor("x", (2, 2))
    f = Function("main", x)
    old = f.add("TensorListFromTensor", x, [2])
    new = f.add("TensorListSetItem", old, 0, [9.0, 9.0])
    both = f.add("Concat", f.add("TensorListStack", new), f.add("TensorListStack", old))
    assert run(model_of([both], f), [[1, 2], [3, 4]]).tolist() == [[9, 9], [3, 4], [1, 2], [3, 4]]


def test_slots_that_are_not_set_are_zeros_and_cost_nothing():
    index = Tensor("index", (), np.int32)
    f = Function("main", index)
    items = f.add("TensorListReserve", [-1, 2], 2**31 - 1, element_dtype=34)
    model = model_of([f.add("TensorListGetItem", items, index, [3, -1])], f)
    assert_array_equal(run(model, 2**30), np.zeros((3, 2), np.int32), strict=True)
    with pytest.raises(ModelError, match="index -1 is out of range"):
        run(model, -1)
    with pytest.raises(LimitError):
        run(model_of([f.add("TensorListStack", items, [3, 2])], f), 0)


def test_a_list_as_an_output_is_stacked():
    x = np.arange(6.0, dtype=np.float32).reshape(3, 2)
    f = Function("main", Tensor("x", x.shape))
    assert_array_equal(run(model_of([f.add("TensorListFromTensor", *f.graph.inputs)], f), x), x)


@pytest.mark.parametrize("can_grow", [False, True])
def test_a_tensor_array(can_grow):
    index, x = Tensor("index", (), np.int32), Tensor("x", (2,))
    f = Function("main", index, x)
    handle = f.add("TensorArray", 2, dynamic_size=can_grow, data_type=43)
    flow = f.add("TensorArrayWrite", handle, index, x, 0.0)
    model = model_of([f.add("TensorArrayRead", handle, 1, flow)], f)
    session = opulate.Session(model, "numpy")
    # Nothing is left over from one run to the next.
    assert [session.run([i, [5, 6]])["main_2"].tolist() for i in (1, 0)] == [[5, 6], [0, 0]]
    if can_grow:
        assert run(model, 5, [5, 6]).tolist() == [0, 0]
    else:
        with pytest.raises(ModelError, match="index 5 is out of range for a list of 2"):
            run(model, 5, [5, 6])
