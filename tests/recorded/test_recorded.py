"""Every recorded case, on every backend. README.md says where the cases come from."""

import importlib.util

import pytest

import opulate
from support.recorded import assert_as_recorded, cases, contents, model_bytes, recorded

needs_jit = pytest.mark.skipif(not importlib.util.find_spec("llvmlite"), reason="no llvmlite")
each_backend = pytest.mark.parametrize("backend", ["numpy", pytest.param("jit", marks=needs_jit)])


def each_case(*archives):
    return pytest.mark.parametrize("case", cases(*archives), ids=lambda case: case["name"])


def run(data, case, backend):
    session = opulate.Session(opulate.load(data), backend=backend)
    return list(session.run(recorded(case, "in")).values())


@each_backend
@each_case("ops", "nets")
def test_runs(case, backend):
    assert_as_recorded(run(model_bytes(case), case, backend), case)


@pytest.mark.filterwarnings("ignore::opulate.converter.pipeline.PortabilityWarning")
@each_backend
@each_case("sources", "reports")
def test_converts(case, backend):
    if case["file"].endswith(".onnx"):
        pytest.importorskip("onnx")
    outputs = run(opulate.convert(model_bytes(case)).to_bytes(), case, backend)
    # A converted model has int32 where its source has int64.
    assert_as_recorded(outputs, case, lambda array: array.dtype.kind)


@pytest.mark.filterwarnings("ignore::opulate.converter.pipeline.PortabilityWarning")
@each_case("frameworks", "ordinary")
@pytest.mark.slow
def test_converts_from_a_framework(case):
    pytest.importorskip("google.protobuf")
    weights = contents(case["archive"]).get(f"{case['name']}.caffemodel")
    model = opulate.convert(model_bytes(case), weight_file=weights)
    assert_as_recorded(run(model.to_bytes(), case, "numpy"), case, lambda array: array.dtype.kind)


@each_backend
@each_case("invalid")
def test_is_refused(case, backend):
    with pytest.raises(opulate.OpulateError, match="(?i)" + "|".join(case["mentions"])):
        run(model_bytes(case), case, backend)


def test_every_primitive_that_the_official_runtime_runs_has_a_case():
    models = [opulate.load(model_bytes(case)) for case in cases("ops")]
    ops = {node.op for model in models for graph in model.subgraphs for node in graph.nodes}
    assert len(ops - {"BatchToSpaceND"}) == 143
