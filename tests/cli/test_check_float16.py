"""`check --float16` and `check --fix -i`."""

import json
import sys

import numpy as np
import pytest

import opulate
from support.command import invoke
from support.recorded import cases, model_bytes, recorded

CASES = {case["name"]: case for case in cases("float16")}

STAND_IN = """
import os, types
import numpy as np
__version__, ModelType = "9.9", types.SimpleNamespace(MINDIR_LITE=4)
class Context:
    cpu = types.SimpleNamespace(precision_mode="enforce_fp32")
class Tensor:
    shape = [8]
    def set_data_from_numpy(self, x): self.x = x
    def get_data_to_numpy(self): return self.x
class Model:
    def build_from_file(self, path, kind, context):
        self.inputs = [Tensor()]
        self.type = os.environ["HALF"] if context.cpu.precision_mode == "preferred_fp16" else "f4"
    def get_inputs(self): return self.inputs
    def predict(self, inputs):
        inputs[0].x = np.abs(inputs[0].x).astype(self.type).astype("f4")
        return inputs
"""
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="the package needs fork")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A package that computes Abs, and with float16 enabled rounds to the type that HALF names."""
    (tmp_path / "mindspore_lite.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HALF", "f2")
    return sys.executable


def chain(x, *ops):
    """The arguments that check these nodes on `x`."""
    builder = opulate.Builder()
    y = builder.input("x", (8,))
    for op in ops:
        y = builder.add(op, y, name=op.lower())
    builder.finish(y=y).save("net.ms")
    np.save("x.npy", np.full(8, x, "f4"))
    return "check", "net.ms", "-i", "x.npy"


def test_each_outputs_error_is_reported():
    result = invoke(*chain(2049, "Abs"), "--float16")
    assert result.code == 0 and result.out.splitlines()[1].split()[:2] == ["y", "0.00049"]
    (error,) = invoke(*chain(2049, "Abs"), "--float16", "--json").json["float16"]["errors"]
    assert (error["name"], error["error"]) == ("y", pytest.approx(1 / 2049))
    assert invoke(*chain(2049, "Abs"), "--float16", "--tolerance", 1e-4).code == 1


def test_the_first_node_that_overflows_is_named_and_mended():
    arguments = *chain(300, "Abs", "Square", "Neg", "Abs", "Sqrt"), "--float16"
    result = invoke(*arguments)
    assert result.code == 1
    assert "error: node 'square' (Square): tensor 'square' reaches 9e+04" in result.out
    first, *later = json.loads(invoke(*arguments, "--json").out)["float16"]["overflows"]
    assert (first["node"], first["peak"], first["obstacle"], len(later)) == ("square", 9e4, None, 2)
    result = invoke(*arguments, "--fix", "-o", "out.ms")
    assert result.code == 0 and "fixed: node 'square'" in result.out
    session = opulate.Session(opulate.load("out.ms"), precision="float16")
    np.testing.assert_allclose(session.run([np.load("x.npy")])["y"], 300, rtol=1e-3)


def test_fix_writes_nothing_where_no_scale_can_be_moved(tmp_path):
    arguments = *chain(300, "Square", "Log"), "--fix", "-o", "out.ms"
    assert "since node 'log' (Log) needs the true values" in invoke(*arguments).error
    assert not (tmp_path / "out.ms").exists()
    result = invoke(*arguments, "--allow-device-faults", "--float16")
    assert result.code == 1 and "no scale can be moved" in result.out
    assert (tmp_path / "out.ms").exists()


@pytest.mark.parametrize(
    ("name", "overflows"),
    [
        *((name, True) for name in ("layer_norm_overflow", "instance_norm_overflow", "softplus")),
        *((name, True) for name in ("conv_winograd_overflow", "average_pool_overflow")),
        *((name, False) for name in ("layer_norm", "l2_of_rows", "mean_of_large", "cumsum_stays")),
    ],
)
def test_an_overflow_inside_a_node_is_found_where_the_device_has_one(name, overflows):
    model, feeds = opulate.load(model_bytes(CASES[name])), recorded(CASES[name], "in")
    (wanted,), (seen,) = opulate.Session(model).run(feeds).values(), recorded(CASES[name], "out")
    assert np.allclose(seen, wanted, atol=0.05 * np.abs(wanted).max()) != overflows
    found = opulate.check(model, inputs=feeds, float16=True).float16.overflows
    assert [(each.node.op, each.tensor) for each in found] == [
        (model.nodes[0].op, None)
    ] * overflows


def test_a_nan_without_an_overflow_is_traced_to_its_node():
    case = CASES["tiny_divisor"]
    report = opulate.check(model_bytes(case), inputs=recorded(case, "in"), float16=True)
    assert not report.ok and report.float16.first_nan.op == "DivFusion"


def test_a_kernels_fault_fails_the_check_though_the_emulation_lacks_it():
    builder = opulate.Builder()
    model = builder.finish(y=builder.add("NotEqual", builder.input("x", (-1,)), 0.0))
    inputs = [np.arange(16)]
    assert opulate.check(model, target="mindspore-lite", inputs=inputs).ok
    assert not opulate.check(model, inputs=inputs, float16=True).ok
    assert opulate.check(opulate.fix(model), inputs=inputs, float16=True).ok


def test_random_numbers_are_no_error():
    builder = opulate.Builder()
    model = builder.finish(y=builder.input("x", (64,)) + builder.add("UniformReal", [64]))
    report = opulate.check(model, inputs=[np.zeros(64)], float16=True)
    (finding,) = [finding for finding in report.findings if finding.kind == "run"]
    assert not finding.is_certain and "draws random numbers" in finding.message


def test_float16_needs_real_inputs():
    assert "needs --input" in invoke(*chain(1, "Abs")[:2], "--float16").err
    with pytest.raises(opulate.InputError, match="needs real inputs"):
        opulate.check("net.ms", float16=True)


def test_like_findings_are_printed_once():
    builder = opulate.Builder()
    y = builder.input("x", (8,))
    for _ in range(5):
        y = builder.add("Custom:Dilate", y, strides=[1])
    builder.finish(y=y).save("net.ms")
    arguments = "check", "net.ms", "--target", "nnrt"
    findings = json.loads(invoke(*arguments, "--json").out)["findings"]
    first = findings[0]["message"]
    assert sum(finding["message"] == first for finding in findings) == 5
    (line,) = [line for line in invoke(*arguments).out.splitlines() if first in line]
    assert "and 4 more: " in line


@needs_fork
def test_a_runtime_really_has_float16_enabled(stand_in):
    report = invoke(*chain(2049, "Abs"), "--float16", "--runtime", stand_in, "--json").json
    assert report["ran_on"] == "9.9"
    assert report["float16"]["device_errors"][0]["error"] == pytest.approx(1 / 2049)


@needs_fork
def test_a_runtime_without_float16_is_refused(stand_in, monkeypatch):
    monkeypatch.setenv("HALF", "f4")
    result = invoke(*chain(2049, "Abs"), "--float16", "--runtime", stand_in)
    assert "9.9 has no float16 kernels" in result.error


@needs_fork
def test_a_fault_that_the_emulation_lacks_is_traced_on_the_runtime(stand_in):
    result = invoke(*chain(3, "Abs", "Neg"), "--float16", "--runtime", stand_in)
    assert result.code == 1
    assert "node 'neg' (Neg): MindSpore Lite 9.9 with float16 enabled differs" in result.out
