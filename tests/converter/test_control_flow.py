import numpy as np
import pytest

import opulate
from opulate import Node, Tensor
from opulate.converter.emit.subgraphs import Block, If, While, lower
from support.device import needs_device, run_on_device


def apply(steps, op, *operands, dtype=np.int32):
    inputs = [x if isinstance(x, Tensor) else Tensor.constant([x]) for x in operands]
    steps.append(Node(op, inputs, [Tensor(f"{op}_{len(steps)}", (1,), dtype)]))
    return steps[-1].outputs[0]


def number(name):
    return Tensor(name, (1,), np.int32)


def collatz():
    """The number of steps down to 1, and the start, which stays live across the loop."""
    start, n, count, m = map(number, ("start", "n", "count", "m"))
    test, turn, halve, triple = [], [], [], []
    then = Block([m], halve, [apply(halve, "DivFusion", m, 2)])
    otherwise = Block(
        [m], triple, [apply(triple, "AddFusion", apply(triple, "MulFusion", m, 3), 1)]
    )
    is_even = apply(turn, "Equal", apply(turn, "FloorMod", n, 2), 0, dtype=bool)
    following, steps = number("following"), number("steps")
    turn.append(If("parity", is_even, then, otherwise, [following], [n]))
    body = Block([n, count], turn, [following, apply(turn, "AddFusion", count, 1)])
    condition = Block([n, count], test, [apply(test, "Greater", n, 1, dtype=bool)])
    main = []
    doubled = apply(main, "AddFusion", start, start)
    apply(main, "Neg", start)  # which nothing reads
    main.append(
        While("loop", condition, body, [number("one"), steps], [start, Tensor.constant([0])])
    )
    return lower(Block([start], main, [steps, doubled]))


CASES = pytest.mark.parametrize(("start", "steps"), [(1, 0), (6, 8), (27, 111)])


@CASES
def test_a_branch_in_a_loop(start, steps):
    session = opulate.Session(opulate.load(collatz().to_bytes()), backend="numpy")
    outputs = session.run([np.int32([start])])
    assert {name: y.item() for name, y in outputs.items()} == {
        "steps": steps,
        "AddFusion_0": 2 * start,
    }


@needs_device
@CASES
def test_the_official_runtime_runs_it(start, steps):
    assert [y.item() for y in run_on_device(collatz(), [np.int32([start])])] == [steps, 2 * start]


def test_subgraphs_end_in_tail_calls_and_share_no_computed_tensor():
    model = collatz()
    assert "Neg" not in {node.op for node in model.nodes}
    assert sum(graph.nodes[-1].op != "Call" for graph in model.subgraphs) == 1
    made = [t for g in model.subgraphs for t in g.inputs + [t for n in g.nodes for t in n.outputs]]
    assert len(made) == len(set(made))


def test_straight_code_is_one_subgraph_of_the_same_tensors():
    x, steps = number("x"), []
    y = apply(steps, "Neg", x)
    model = lower(Block([x], steps, [y]))
    assert (len(model.subgraphs), model.inputs, model.outputs) == (1, [x], [y])
