"""Verification passes a model that only amplifies rounding, and still fails a fault in one."""

import numpy as np
import pytest

import opulate
from opulate.converter.checking.compare import shelf
from opulate.converter.sources import open_source
from opulate.converter.sources.running import run_source, source_tensors

pytestmark = pytest.mark.slow

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

LAYERS, WIDTH = 14, 24
X = np.random.default_rng(1).uniform(-1, 1, (4, WIDTH)).astype("f4")


def parsed(body, outputs=f"float[4, {WIDTH}] y"):
    head = '<ir_version: 8, opset_import: ["": 17]>'
    return onnx.parser.parse_model(f"{head} g (float[4, {WIDTH}] x0) => ({outputs}) {{ {body} }}")


def chaotic():
    """Each layer multiplies any error by about four."""
    lines = (f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Sin(p{i})" for i in range(LAYERS))
    source = parsed(f"{' '.join(lines)} y = Neg(x{LAYERS})")
    for i, weight in enumerate(np.random.default_rng(0).normal(0, 1.2, (LAYERS, WIDTH, WIDTH))):
        source.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f4"), f"w{i}"))
    return source.SerializeToString()


def test_a_right_conversion_passes_node_by_node():
    source = chaotic()
    model = opulate.convert(source)
    report = opulate.verify(source, model, [X])
    assert report.outputs[0].share > 0.01 and report.noise > 0.01
    assert report.ok and report.is_rounding and report.node.share < 1e-5
    assert not opulate.verify(source, model, [X], tolerance=1e-3).ok


def test_a_fault_far_smaller_than_the_noise_fails_and_is_named():
    source = chaotic()
    model = opulate.convert(source)
    node = [node for node in model.nodes if node.op == "MatMulFusion"][-2]
    node.inputs[1].data = node.inputs[1].data * np.float32(1.003)
    report = opulate.verify(source, model, [X])
    assert report.has_failed and not report.ok
    assert report.node.node == node.name


def test_pieces_give_the_tensors_of_a_whole_run():
    """A sequence and a branch's outer value both reach across the cuts."""
    chain = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(30))
    source = parsed(
        f"""s = SequenceConstruct(x0, x0) {chain}
        joined = ConcatFromSequence<axis = 0>(s) c = Constant<value = bool {{1}}>()
        y = If(c) <then_branch = t () => (float[4, {WIDTH}] a) {{ a = Neg(x1) }},
                   else_branch = e () => (float[4, {WIDTH}] b) {{ b = Abs(x2) }}>"""
    ).SerializeToString()
    whole = run_source(source, [X], intermediates=True)
    pieces = dict(source_tensors(open_source(source), [X]))
    assert pieces.keys() == whole.keys() and len(whole) == 33
    for name, value in whole.items():
        np.testing.assert_array_equal(pieces[name], value)


def test_compare_finds_the_same_when_its_tensors_are_in_a_file(monkeypatch):
    source = chaotic()
    model = opulate.convert(source)
    in_memory = opulate.compare(source, model, [X], isolate=True)
    monkeypatch.setattr(shelf, "_MOST_BYTES_HELD", 0)
    values = shelf.Shelf()
    values["x"] = X.T
    assert values["x"] is not values["x"] and np.array_equal(values["x"], X.T)
    assert opulate.compare(source, model, [X], isolate=True) == in_memory
