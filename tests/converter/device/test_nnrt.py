"""`--target nnrt`: what cannot reach a driver, its rewrites, and float16's range."""

import json

import numpy as np
import pytest

import opulate
from opulate.converter.device import find_faults, nnrt
from opulate.registry.primitive import primitive_types
from support.command import invoke
from support.forms import GENERATORS, Draw, mismatch, sample
from support.passes import ops

REWRITTEN = {
    "BatchToSpaceND": lambda d: d.add(
        "BatchToSpace", d.x([4, 2, 2, 1]), block_size=[2, 2], crops=[[0, 1], [0, 0]]
    ),
    "SpaceToBatchND": lambda d: d.add(
        "SpaceToBatch", d.x([1, 3, 4, 1]), block_size=[2, 2], paddings=[[0, 1], [0, 0]]
    ),
    "Clip": lambda d: d.add(
        "Activation", d.x([9]), activation_type="HARD_TANH", min_val=-1, max_val=2
    ),
    "ABS": lambda d: d.add("Abs", d.x([9])),
    "DivFusion": lambda d: d.add("RealDiv", d.x([9]), 3.0),
    "Gather": lambda d: d.add("ReverseV2", d.x([2, 3]), axis=[1]),
}


def run(model, feeds):
    return list(opulate.Session(model, "numpy").run(feeds).values())


def test_the_list_has_92_real_primitives():
    assert len(nnrt.PRIMITIVES) == 92 and set(primitive_types()) >= nnrt.PRIMITIVES


@pytest.mark.parametrize("op", REWRITTEN)
def test_a_node_is_named_and_rewritten(op):
    d = Draw(0)
    model = d.builder.finish(y=REWRITTEN[op](d))
    node, whole = opulate.check(model, target="nnrt").findings
    assert node.node == model.nodes[0].name and node.is_certain and node.is_fixable
    assert "Kirin device refuses the whole model" in whole.message
    assert all("source, not run" in f.message and not f.seen_on for f in (node, whole))
    fixed = opulate.fix(model, target="nnrt")
    assert ops(fixed) == [op] and not opulate.check(fixed, target="nnrt").findings
    assert mismatch(run(fixed, d.feeds), run(model, d.feeds), tolerance=0) is None


@pytest.mark.parametrize("name", GENERATORS)
def test_rewrites_keep_the_values_and_leave_nothing_fixable(name):
    for seed in range(12):
        if (drawn := sample(name, seed)) and find_faults(drawn[0], rules=nnrt.RULES):
            model, feeds, expected = drawn
            fixed = opulate.load(opulate.fix(model, target="nnrt").to_bytes())
            assert mismatch(run(fixed, feeds), expected, tolerance=1e-5) is None, seed
            left = find_faults(fixed, rules=nnrt.RULES, try_rewrites=True)
            assert not any(fault.is_fixable for fault in left), seed


def test_open_shapes_and_a_ramp():
    builder = opulate.Builder()
    x = builder.input("x", (-1,))
    model = builder.finish(
        builder.add("Activation", x, activation_type="HSIGMOID", alpha=0.2, beta=0.5)
    )
    ramp, shapes = opulate.check(model, target="nnrt").findings
    assert "`beta`" in ramp.message and "DynamicDims" in shapes.message and not shapes.is_certain
    assert ops(opulate.fix(model, target="nnrt")) == ["MulFusion", "AddFusion", "Clip"]


@pytest.mark.parametrize(("peak", "nodes"), [(255, []), (256, ["square"])])
def test_inputs_show_what_overflows_float16(peak, nodes, tmp_path):
    builder = opulate.Builder()
    square = builder.add("Square", builder.input("x", (3,)), name="square")
    builder.finish(builder.add("Sqrt", square)).save(tmp_path / "net.ms")
    np.save(tmp_path / "x.npy", np.float32([1, -peak, np.inf]))
    result = invoke(
        "check", tmp_path / "net.ms", "--target", "nnrt", "-i", tmp_path / "x.npy", "--json"
    )
    assert [finding["node"] for finding in json.loads(result.out)["findings"]] == nodes


def test_a_clip_with_bounds_as_inputs_is_named_and_rewritten():
    d = Draw(0)
    model = d.builder.finish(y=d.add("Clip", d.x([9]), *np.float32([-1, 2])))
    (finding,) = opulate.check(model, target="nnrt").findings
    assert "bounds as inputs" in finding.message and finding.is_certain and finding.is_silent
    fixed = opulate.fix(model, target="nnrt")
    assert "Clip" not in ops(fixed)
    np.testing.assert_array_equal(run(fixed, d.feeds)[0], d.feeds[0].clip(-1, 2))
