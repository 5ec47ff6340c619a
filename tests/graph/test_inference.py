"""At random sizes, every inferred expression evaluates to the shape that the numpy kernel gives."""

from collections import Counter

import numpy as np
import pytest

import opulate
from opulate.base.dims import Dim, Undecided, evaluate
from opulate.graph.infer.calls import infer_model
from opulate.graph.names import unique_names
from opulate.schema.dtypes import UNRANKED
from support import recorded
from support.forms import GENERATORS, sample
from support.loops import counting_loop


def holds(guard, sizes):
    try:
        return guard.holds(sizes)
    except Undecided:
        return True


def check_at(model, inference, feeds, tally):
    names = unique_names(model.inputs, "input")
    sizes = {
        f"{k}_dim{i}": n for k, x in zip(names, feeds, strict=True) for i, n in enumerate(x.shape)
    }
    seen = []
    try:
        opulate.Session(model, "numpy").run(feeds, on_node=lambda *found: seen.append(found))
    except opulate.OpulateError:
        return
    assert not inference.faults
    if not all(holds(guard, sizes) for guards in inference.guards.values() for guard in guards):
        # Guards may leave out empty tensors, and the branches of control flow that did not run.
        arrays = [*feeds, *(y for _, outputs in seen for y in outputs)]
        assert len(model.subgraphs) > 1 or not all(map(np.size, arrays))
        return
    for node, outputs in seen:
        for tensor, y in zip(node.outputs, outputs, strict=False):
            spec = inference.specs[tensor]
            is_proven = spec.shape != UNRANKED and tensor not in inference.guessed
            if isinstance(y, np.ndarray) and is_proven:
                elements = spec.value if spec.elements is None else spec.elements
                assert spec.ndim == y.ndim, (node, spec, sizes)
                pairs = [*zip(spec.shape, y.shape, strict=True)]
                if elements is not None and y.dtype.kind == "i" and not tensor.quant:
                    pairs += zip(elements.flat, y.flat, strict=True)
                tally.update(agrees(node, *pair, sizes) for pair in pairs)


def agrees(node, extent, found, sizes):
    try:
        assert evaluate(extent, sizes) == found, (node, extent, sizes)
    except Undecided:
        return "unknown"
    return "expression" if isinstance(extent, Dim) else "number"


def check_with_open_axes(model, feeds, rng, tally):
    """Open the axes that have some of the extents, and give each of those extents other values."""
    extents = sorted({n for x in feeds for n in x.shape})
    chosen = [n for n in extents if rng.random() < 0.6] or extents
    for tensor, x in zip(model.inputs, feeds, strict=True):
        tensor.shape = tuple(-1 if n in chosen else n for n in x.shape)
    inference = infer_model(model)
    for turn in range(4):
        new = {n: max(n + int(rng.choice([-2, -1, 0, 1, 4, n])), 0) for n in chosen if turn}
        resized = [np.resize(x, [new.get(n, n) for n in x.shape]) for x in feeds]
        check_at(model, inference, resized, tally)


def test_random_operators():
    rng, tally = np.random.default_rng(0), Counter()
    for name in GENERATORS:
        for drawn in filter(None, (sample(name, seed) for seed in range(12))):
            check_with_open_axes(*drawn[:2], rng, tally)
    assert tally["expression"] > 10 * tally["unknown"] > 0, tally


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["ops", "nets"])
def test_recorded_models(folder):
    rng, tally = np.random.default_rng(1), Counter()
    for case in recorded.cases(folder):
        feeds = recorded.recorded(case, "in")
        if feeds and all(x.dtype.kind in "biuf" for x in feeds):
            check_with_open_axes(opulate.load(recorded.model_bytes(case)), feeds, rng, tally)
    assert tally["expression"] > 5 * tally["unknown"], tally


def shapes(builder, y):
    return str(infer_model(builder.finish(y=y)).specs[y].shape)


def test_a_strided_convolution():
    builder = opulate.Builder()
    x = builder.input("x", (-1, 16, -1, 3))
    y = builder.add("Conv2DFusion", x, np.ones((4, 3, 3, 3)), pad_mode="SAME", stride=2)
    assert y.shape == (-1, 8, -1, 4)
    assert shapes(builder, y) == "(x_dim0, 8, (x_dim2 + 1)//2, 4)"


def test_a_shape_is_followed_into_a_reshape():
    builder = opulate.Builder()
    x = builder.input("x", (-1, -1, 12))
    batch, length = (builder.add("Gather", builder.add("Shape", x), [i], [0]) for i in (0, 1))
    target = builder.add("Concat", batch * 3, length, [-1], axis=0)
    assert shapes(builder, builder.add("Reshape", x, target)) == "(3*x_dim0, x_dim1, 4)"


def test_a_slice_of_an_open_axis_stays_open():
    builder = opulate.Builder()
    y = builder.add("StridedSlice", builder.input("x", (-1, 2)), [0], [12], [0], [1])
    assert shapes(builder, y) == "(min(x_dim0, 12), 2)"


def test_an_extent_that_depends_on_data_is_a_symbol_of_its_own():
    builder = opulate.Builder()
    places = builder.add("Where", builder.input("x", (4, 5), bool))
    assert shapes(builder, builder.add("Concat", places, places, axis=0)) == "(2*?, 2)"


def test_an_operator_can_decide_a_rank_that_its_input_lacks():
    builder = opulate.Builder()
    anything = builder.add("Squeeze", builder.input("x", (-1, -1, -1, -1, -1)))
    assert anything.shape == ()
    assert builder.add("Conv2DFusion", anything, np.ones((4, 1, 1, 3))).shape == (-1, -1, -1, 4)
    assert builder.add("Less", anything, 0.0).dtype == bool


def test_a_node_that_fails_at_every_size_is_refused():
    builder = opulate.Builder()
    with pytest.raises(opulate.ModelError, match="x has 5 channels") as caught:
        builder.add("Conv2DFusion", builder.input("x", (-1, -1, -1, 5)), np.ones((4, 1, 1, 3)))
    assert caught.value.node == "Conv2DFusion_0" and caught.value.reason.startswith("x has")


def test_a_loop_keeps_the_extents_that_no_turn_changes():
    model = counting_loop(
        lambda f: np.ones((1, 3), np.float32),
        lambda f, i, state: f.add("Concat", state, state, axis=0),
        lambda f, state: f.add("Neg", state),
    )
    assert str(infer_model(model).specs[model.outputs[0]].shape) == "(?, 3)"


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (lambda x: [x.shape[0] * 2 + 1, *x.shape[1:]], (-1, 3)),
        (lambda x: [4 if x.shape[0] > 64 else 2, 3], (-1, 3)),
        (lambda x: [max(x.shape[0], 1) * 0 + 7], (7,)),
        (lambda x: [int(np.prod(x.shape))], ()),
        (lambda x: [len(set(x.shape))], ()),
    ],
)
def test_a_rule_written_for_integers_never_gives_a_guess(rule, shape):
    with opulate.scoped_registrations():
        cls = opulate.reg_populate("Custom:Odd")(type("Odd", (opulate.OpParameter,), {}))
        opulate.reg_shape(cls)(lambda params, x: x.like(rule(x)))
        builder = opulate.Builder()
        assert builder.add("Custom:Odd", builder.input("x", (-1, 3))).shape == shape
