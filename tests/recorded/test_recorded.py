"""Every recorded case, on every backend. README.md says where the cases come from."""

import functools
import importlib.util
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opulate

needs_jit = pytest.mark.skipif(not importlib.util.find_spec("llvmlite"), reason="no llvmlite")
each_backend = pytest.mark.parametrize("backend", ["numpy", pytest.param("jit", marks=needs_jit)])


@functools.cache
def contents(archive):
    with zipfile.ZipFile(Path(__file__).with_name(f"{archive}.zip")) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def cases(*archives):
    return [
        {**case, "archive": archive}
        for archive in archives
        for case in json.loads(contents(archive)["manifest.json"])
    ]


def each_case(*archives):
    return pytest.mark.parametrize("case", cases(*archives), ids=lambda case: case["name"])


def model_bytes(case):
    return contents(case["archive"])[case["file"]]


def recorded(case, prefix):
    data = contents(case["archive"]).get(f"{case['name']}.npz")
    arrays = dict(np.load(io.BytesIO(data))) if data else {}
    return [arrays[f"{prefix}{i}"] for i in range(sum(name.startswith(prefix) for name in arrays))]


def run(data, case, backend):
    session = opulate.Session(opulate.load(data), backend=backend)
    return list(session.run(recorded(case, "in")).values())


def assert_as_recorded(outputs, case, type_of=lambda array: array.dtype):
    for got, want in zip(outputs, recorded(case, "out"), strict=True):
        assert (got.shape, type_of(got)) == (want.shape, type_of(want))
        got, want = got.astype(np.float64), want.astype(np.float64)
        peak = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=case["atol"] + case["rtol"] * peak)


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


@each_backend
@each_case("invalid")
def test_is_refused(case, backend):
    with pytest.raises(opulate.OpulateError, match="(?i)" + "|".join(case["mentions"])):
        run(model_bytes(case), case, backend)


def test_every_primitive_that_the_official_runtime_runs_has_a_case():
    models = [opulate.load(model_bytes(case)) for case in cases("ops")]
    ops = {node.op for model in models for graph in model.subgraphs for node in graph.nodes}
    assert len(ops - {"BatchToSpaceND"}) == 143
