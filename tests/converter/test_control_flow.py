import numpy as np
import pytest

import opulate
from opulate import Model, Node, Subgraph, Tensor
from opulate.converter.flatten import flatten
from opulate.graph.control.nodes import If, While
from support.device import needs_device, run_on_device


def apply(steps, op, *operands, dtype=np.int32):
    inputs = [x if isinstance(x, Tensor) else Tensor.constant([x]) for x in operands]
    steps.append(Node(op, inputs, [Tensor(f"{op}_{len(steps)}", (1,), dtype)]))
    return steps[-1].outputs[0]


def number(name):
    return Tensor(name, (1,), np.int32)


def flat(inputs, nodes, outputs):
    model = Model(inputs, outputs, nodes)
    flatten(model)
    return model


def collatz():
    """The number of steps down to 1, and the start, which stays live across the loop."""
    start, n, count, following, steps = map(number, ("start", "n", "count", "following", "steps"))
    main, test, body, halve, triple = [], [], [], [], []
    tripled = apply(triple, "AddFusion", apply(triple, "MulFusion", n, 3), 1)
    arms = (
        Subgraph("", [], [apply(halve, "DivFusion", n, 2)], halve),
        Subgraph("", [], [tripled], triple),
    )
    is_even = apply(body, "Equal", apply(body, "FloorMod", n, 2), 0, dtype=bool)
    body.append(If("parity", [is_even], arms, [following]))
    regions = (
        Subgraph("", [n, count], [apply(test, "Greater", n, 1, dtype=bool)], test),
        Subgraph("", [n, count], [following, apply(body, "AddFusion", count, 1)], body),
    )
    doubled = apply(main, "AddFusion", start, start)
    main.append(While("loop", [start, Tensor.constant([0])], regions, [number("one"), steps]))
    return flat([start], main, [steps, doubled])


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
    assert sum(graph.nodes[-1].op != "Call" for graph in model.subgraphs) == 1
    made = [t for g in model.subgraphs for t in g.inputs + [t for n in g.nodes for t in n.outputs]]
    assert len(made) == len(set(made))


def test_straight_code_is_one_subgraph_of_the_same_tensors():
    x, steps = number("x"), []
    y = apply(steps, "Neg", x)
    model = flat([x], steps, [y])
    assert (len(model.subgraphs), model.inputs, model.outputs) == (1, [x], [y])
