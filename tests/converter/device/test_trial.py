"""`--runtime`: on the official runtime, and on a stand-in for other versions and for failures."""

import sys

import numpy as np
import pytest

import opulate
from opulate.converter.checking.trial import try_on
from opulate.converter.device.official import DeviceError, OfficialRuntime
from support.command import invoke
from support.device import PYTHON, needs_device
from support.faults import after_a_branch

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the package needs fork")

BRIGHT = np.random.default_rng(0).normal(2000, 1, (2, 64)).astype("f4")

STAND_IN = """
import os, time, types
import numpy as np
__version__, ModelType = "9.9", types.SimpleNamespace(MINDIR_LITE=4)
class Context:
    def append_device_info(self, device): pass
CPUDeviceInfo = object
class Tensor:
    def get_shape(self): return [2]
    def set_data_from_numpy(self, x): self.x = x
    def get_data_to_numpy(self): return self.x
class Model:
    def build_from_file(self, *arguments): self.inputs = [Tensor()]
    def get_inputs(self): return self.inputs
    def get_outputs(self): return [Tensor()]
    def predict(self, inputs, outputs):
        x = outputs[0].x = np.abs(inputs[0].x)
        if x[0] == 1: os.abort()
        if x[0] == 2: time.sleep(60)
        if x[0] == 3: raise RuntimeError("no such luck")
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A package with the interface from before 2.0, which computes Abs whatever it is given."""
    (tmp_path / "mindspore_lite.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return sys.executable


def unary(*ops):
    builder = opulate.Builder()
    y = builder.input("x", (2,))
    for op in ops:
        y = builder.add(op, y, name=op.lower())
    return builder.finish(y=y)


def norm(builder, x):
    axes, width = {"begin_norm_axis": 1, "begin_params_axis": 1}, x.shape[1]
    return builder.add("LayerNormFusion", x, np.ones(width), np.zeros(width), name="norm", **axes)


def test_a_crash_a_hang_and_an_error_end_only_their_own_run(stand_in):
    with OfficialRuntime(stand_in, seconds=1) as runtime:
        for first, words in enumerate(["crashes: Abort", "hangs", "fails: no such luck"], 1):
            with pytest.raises(DeviceError, match=words):
                runtime.run(unary("Abs"), [np.float32([first, 0])])
        assert runtime.run(unary("Abs"), [np.float32([-4, 5])])[0].tolist() == [4, 5]


def test_the_first_node_that_differs_is_named(stand_in):
    np.save("x.npy", np.float32([-4, 5]))
    unary("Abs").save("right.ms")
    result = invoke("check", "right.ms", "--runtime", stand_in, "-i", "x.npy")
    assert result.code == 0 and "it ran on MindSpore Lite 9.9" in result.out
    unary("Abs", "Floor", "Neg", "Square").save("wrong.ms")
    result = invoke("check", "wrong.ms", "--runtime", stand_in, "-i", "x.npy")
    assert result.code == 1 and "node 'neg' (Neg): MindSpore Lite 9.9 differs" in result.out


def test_convert_writes_only_what_ran(stand_in, tmp_path):
    for op, code in (("Abs", 0), ("Neg", 1)):
        unary(op).save("net.ms")
        result = invoke("convert", "net.ms", "-o", f"{op}.ms", "--runtime", stand_in)
        assert result.code == code and (tmp_path / f"{op}.ms").exists() == (not code)


def test_a_python_without_the_package_is_an_error(tmp_path):
    with pytest.raises(opulate.InputError, match="is no program"):
        opulate.check(unary("Abs"), runtime=tmp_path / "python")
    with pytest.raises(opulate.InputError, match="No module named 'mindspore_lite'"):
        opulate.check(unary("Abs"), runtime=sys.executable)


def test_a_program_that_never_answers_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("opulate.converter.device.official.PATIENCE_SECONDS", 0.2)
    (tmp_path / "python").write_text("#!/bin/sh\necho hello\nsleep 60\n")
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(opulate.InputError, match="gave no answer"):
        OfficialRuntime(tmp_path / "python")


@needs_device
@pytest.mark.parametrize("is_branched", [False, True])
def test_a_run_shows_what_no_rule_foresees(is_branched):
    builder = opulate.Builder()
    x = builder.add("Abs", builder.input("x", BRIGHT.shape))
    y = norm(builder, x)
    model, feeds = builder.finish(y=-y), [BRIGHT]
    if is_branched:
        model, feeds = after_a_branch(model, feeds)
    assert opulate.check(model, target="mindspore-lite").ok
    (finding,) = opulate.check(model, runtime=PYTHON, inputs=feeds).findings
    assert (finding.kind, finding.node, finding.is_certain) == ("run", "norm", True)
    report = opulate.check(model, runtime=PYTHON, inputs=[BRIGHT - 2000, *feeds[1:]])
    assert report.ok and report.ran_on


@needs_device
def test_a_fault_on_several_threads_is_a_warning():
    builder = opulate.Builder()
    x = builder.add("Abs", builder.input("x", (17,)))
    model = builder.finish(y=-builder.add("ExpFusion", x, scale=0.5, name="exp"))
    report = opulate.check(model, runtime=PYTHON)
    (finding,) = (finding for finding in report.findings if finding.kind == "run")
    assert report.ok and finding.node == "exp" and "one thread, but on 3" in finding.message


def chaotic_on_tokens(offset):
    """Each layer multiplies any error by about four. The norm's rows lie around `offset`."""
    random, builder = np.random.default_rng(0), opulate.Builder()
    x = builder.add("Gather", random.normal(size=(2, 24)), builder.input("ids", (4,), "int32"), [0])
    for weight in random.normal(0, 1.2, (14, 24, 24)):
        x = builder.add("Sin", builder.add("MatMulFusion", x, weight))
    y = norm(builder, x + offset)
    return builder.finish(y=y)


@needs_device
def test_amplified_rounding_is_excused_though_no_input_can_move_but_a_fault_is_not():
    def run(offset):
        report = opulate.check(chaotic_on_tokens(offset), runtime=PYTHON, inputs=[[0, 1, 1, 0]])
        return next(finding for finding in report.findings if finding.kind == "run")

    noise, fault = run(0), run(2000)
    assert not noise.is_certain and "amplifies rounding" in noise.message
    assert fault.is_certain and fault.node == "norm"


@needs_device
def test_a_fault_is_named_though_a_mask_covers_it():
    builder = opulate.Builder()
    x = builder.add("Abs", builder.input("x", BRIGHT.shape))
    y = norm(builder, x)
    y = y + np.float32([-1e9] + [0] * 63)
    for _ in range(6):
        y = y + 1
    model = builder.finish(y=builder.add("Softmax", y, axis=[-1]))
    (finding,) = opulate.check(model, runtime=PYTHON, inputs=[BRIGHT]).findings
    assert finding.node == "norm"


class OtherZeroPoints:
    """A runtime that is right, but for Neg, and puts the zero of each dynamic scale elsewhere."""

    version = "9.9"

    def run(self, model, inputs, threads, float16):
        def leave_out(node, outputs):
            return [-outputs[0]] if node.op == "Neg" else None

        results = opulate.Session(model, "numpy").run(inputs, on_node=leave_out)
        return [y ^ 1 if y.dtype == np.int8 else y for y in results.values()]


def test_integers_whose_scale_is_chosen_in_the_run_are_not_blamed():
    builder = opulate.Builder()
    x = builder.add("Sin", builder.input("x", BRIGHT.shape))
    y = builder.add("Neg", builder.add("MatMulFusion", x, np.eye(64)), name="neg")
    model = opulate.quantize_dynamic(builder.finish(y=y), min_size=0)
    assert model.nodes[1].op == "DynamicQuant"
    assert try_on(OtherZeroPoints(), model, [BRIGHT]).node.name == "neg"


@needs_device
def test_a_fault_that_only_a_beginning_has_is_not_blamed():
    """MindSpore Lite cannot load a model that ends in arithmetic on a fixed shape."""
    builder = opulate.Builder()
    x = builder.add("Abs", builder.input("x", BRIGHT.shape))
    x = builder.add("Reshape", x, builder.add("Shape", x) + 3 - 2 - 1)
    y = norm(builder, x)
    (finding,) = opulate.check(builder.finish(y=y), runtime=PYTHON, inputs=[BRIGHT]).findings
    assert finding.node == "norm"


class Int8Faults:
    """A runtime that rounds some int8 results the other way, and is `steps` off in one node."""

    version = "9.9"

    def __init__(self, steps):
        self.steps = steps

    def run(self, model, inputs, threads, float16):
        def disturb(node, outputs):
            if node.op != "MatMulFusion":
                return None
            y = outputs[0] ^ (np.random.default_rng(0).random(outputs[0].shape) < 0.05)
            return [np.int8(np.clip(np.int32(y) + self.steps * (node.name == "5"), -128, 127))]

        return list(opulate.Session(model, "numpy").run(inputs, on_node=disturb).values())


def test_int8_rounding_that_adds_up_is_excused_but_a_node_that_is_five_steps_off_is_not():
    random, builder = np.random.default_rng(0), opulate.Builder()
    x = builder.input("x", (16, 24))
    for name, weight in enumerate(random.normal(0, 0.8, (8, 24, 24))):
        x = builder.add("Sin", builder.add("MatMulFusion", x, weight, name=str(name)))
    feeds = [np.float32(random.integers(-2, 3, (16, 24)))]
    model = opulate.quantize_int8(builder.finish(y=x), [feeds])
    assert try_on(Int8Faults(0), model, feeds).is_excused
    fault = try_on(Int8Faults(5), model, feeds)
    assert fault.has_failed and fault.node.name == "5"


class CrashesLater(OtherZeroPoints):
    def run(self, model, inputs, threads, float16):
        if model.nodes[-1].op == "Square":
            raise DeviceError("crashes")
        return super().run(model, inputs, threads, float16)


def test_an_earlier_difference_does_not_hide_a_crash():
    trial = try_on(CrashesLater(), unary("Neg", "Square"), [np.float32([1, 2])])
    assert trial.node.name == "neg" and trial.problem.endswith("; later it crashes")
