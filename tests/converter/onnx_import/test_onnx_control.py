import numpy as np
import pytest

import opulate
from support.onnx_text import check, convert, floats, model_of, run

either_way = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
X = floats(2, 3)


def branches(then, otherwise, outputs="float a"):
    return (
        f"If<then_branch = t () => ({outputs}) {{ {then} }}, "
        f"else_branch = e () => ({outputs}) {{ {otherwise} }}>"
    )


def loop(statements, inputs="float s", outputs="float s2"):
    return f"Loop<body = b (int64 i, bool c, {inputs}) => (bool c2, {outputs}) {{ {statements} }}>"


def unshaped(text):
    """In the text form a bare type is a scalar, and empty brackets are any shape."""
    return text.replace("float ", "float[] ")


def agrees(text, opset=17, **arrays):
    return check(unshaped(text), opset, **arrays)


@either_way
@pytest.mark.parametrize("flag", [True, False])
def test_if_reads_outer_values_and_keeps_live_ones(flag, dynamic):
    choice = branches("a = Add(u, w)", "a = Identity(x)")
    text = f"y = Neg(x) u = Relu(x) v = {choice}(x1) y1 = Mul(v, u) y2 = Identity(v)"
    model = agrees(text, dynamic=dynamic, x=X, x1=flag, w=floats(3))
    assert [tensor.name for tensor in model.outputs] == ["y", "y1", "y2"]


@pytest.mark.parametrize("flags", [(True, True), (True, False), (False, True)])
def test_ifs_nest_and_follow_each_other(flags):
    inner = branches("a = Abs(x)", "a = Neg(x)").replace(" a", " n")
    text = f"""u = {branches(f"m = {inner}(x2) a = Exp(m)", "a = Identity(w)")}(x1)
        y = {branches("a = Add(u, u)", "a = Sub(u, x)")}(x2)"""
    agrees(text, x=X, x1=flags[0], x2=flags[1], w=floats(2, 3))


@pytest.mark.parametrize("flag", [True, False])
def test_branches_may_differ_in_shape_and_rank(flag):
    choice = branches("a = ReduceSum<keepdims=0>(x, z)", "a = Concat<axis=0>(x, x)")
    agrees(f"u = {choice}(x1) y = Relu(u) y1 = Shape(u)", x=X, x1=flag, z=[0])


def test_a_known_condition_leaves_no_subgraph():
    choice = branches("a = Relu(x)", "a = Neg(x)")
    text = f"s = Shape<start=1>(x) c = Equal(s, n) y = {choice}(c)"
    assert len(agrees(text, x=X, n=[3]).subgraphs) == 1


@either_way
@pytest.mark.parametrize("count", [1, 4])
def test_loop_carries_counts_and_stacks(count, dynamic):
    body = """c2 = Identity(c) f = Cast<to=1>(i) s2 = Add(s, f) item = Mul(s2, u)"""
    text = f"u = Tanh(x) y, y1 = {loop(body, outputs='float s2, float item')}(x1, , x) y2 = Neg(u)"
    agrees(text, dynamic=dynamic, x=X, x1=count)


def test_a_loop_of_no_turns_gives_its_state_and_an_empty_stack():
    body = loop("c2 = Identity(c) s2 = Neg(s) item = Abs(s)", outputs="float s2, float item")
    model = convert(model_of(unshaped(f"y, y1 = {body}(x1, , x)"), x=X, x1=0))
    state, stack = run(model, [X, np.int32(0)])
    assert np.array_equal(state, X) and stack.shape == (0, 2, 3)


@pytest.mark.parametrize("count", ["", "most", "few"])
@pytest.mark.parametrize("start", [True, False])
def test_while_loop(count, start):
    body = loop("s2 = Add(s, s) m = ReduceMax<keepdims=0>(s2) c2 = Less(m, limit)")
    bounds = {"limit": 50.0, "most": np.iinfo(np.int64).max, "few": 2}
    agrees(f"y = {body}({count or chr(34) * 2}, x1, x)", x=X, x1=start, **bounds)


def test_carried_values_may_grow_and_swap():
    body = """c2 = Identity(c) n = Shape(t) size = Cast<to=1>(n) k = ReduceSum(size)
        u = Add(x, k) s2 = Concat<axis=0>(t, u) t2 = Identity(s)"""
    text = f"y, y1 = {loop(body, 'float s, float t', 'float s2, float t2')}(turns, , x, x)"
    agrees(text, x=X, turns=5, on_device=False)


def test_loops_nest_and_hold_branches():
    choice = branches("a = Add(r, s)", "a = Mul(r, half)")
    inner = f"""Loop<body = n (int64 j, bool d, float r) => (bool d2, float r2) {{
        d2 = Identity(d) early = Less(j, one) r2 = {choice}(early) }}>"""
    text = f"y = {loop(f'c2 = Identity(c) s2 = {inner}(i, , s)')}(turns, , x)"
    agrees(text, x=X, turns=4, one=1, half=0.5)


def test_a_counter_declared_as_a_vector():
    text = """y = Loop<body = b (int64[1] i, bool c) => (bool c2, float item) {
        c2 = Identity(c) item = Gather(x, i) }>(turns, yes)"""
    agrees(text, x=X, turns=2, yes=True)


def test_a_loop_may_gather_a_sequence():
    body = "c2 = Identity(c) row = Gather(x, i) s2 = SequenceInsert(s, row)"
    gather = loop(body, "seq(float[]) s", "seq(float[]) s2")
    text = f"""empty = SequenceEmpty() rows = {gather}(turns, , empty)
        y = ConcatFromSequence<axis=1, new_axis=1>(rows)"""
    agrees(text, x=X, turns=2)


SCAN_BODY = """body = b (float s, float row) => (float s2, float item) {
    s2 = Add(s, row) item = Mul(s2, w) }"""


@either_way
@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_axes=[1], scan_input_directions=[1]",
        ", scan_output_axes=[-1], scan_output_directions=[1]",
    ],
)
def test_scan(attributes, dynamic):
    text = f"y, y1 = Scan<num_scan_inputs=1, {SCAN_BODY}{attributes}>(x, x1)"
    agrees(text, 11, dynamic=dynamic, x=floats(3), x1=floats(3, 3), w=floats(3))


def test_functions_nest_and_take_attributes():
    functions = """
        <domain: "test", opset_import: ["": 17, "test": 1]>
        Twice <slope: float = 0.25> (a) => (c) {
            b = test.Leak<amount: float = @slope>(a) n = Neg(b) c = test.Leak(n) }
        <domain: "test", opset_import: ["": 17]>
        Leak <amount> (a) => (b) { b = LeakyRelu<alpha: float = @amount>(a) }"""
    check("y = test.Twice<slope=0.5>(x) y1 = test.Twice(y)", functions=functions, x=X)


def test_a_function_that_calls_itself_is_refused():
    functions = (
        '<domain: "test", opset_import: ["test": 1]> F (a) => (c) { b = test.F(a) c = test.F(b) }'
    )
    with pytest.raises(opulate.LimitError, match="nest"):
        convert(model_of("y = test.F(x)", functions=functions, x=X))


def test_a_loop_with_no_end_is_refused():
    body = loop("c2 = Identity(c) s2 = Neg(s)")
    with pytest.raises(opulate.ConversionError, match="never ends"):
        convert(model_of(unshaped(f'y = {body}("", , x)'), x=X))
