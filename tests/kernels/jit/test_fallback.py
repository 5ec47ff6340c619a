"""`backend="auto"` gives results even where kernels cannot be compiled."""

import llvmlite.binding as llvm
import numpy as np
import pytest

import opulate
from opulate.kernels.jit import compiler
from support.command import EDGES, python

SCRIPT = """
import sys, numpy as np, opulate
model = opulate.load(sys.argv[1])
session = opulate.Session(model, sys.argv[2])
session.run([np.zeros([48 if n < 0 else n for n in model.inputs[0].shape])])
print(session.backend)
"""


@pytest.mark.parametrize(
    ("package", "binding", "words"),
    [
        ("__version__ = '0.44.0'", "", "needs llvmlite 0.45 or later, not 0.44.0"),
        ("raise ImportError('half installed')", "", "half installed"),
        ("__version__ = '0.45.0'", "raise OSError('no libllvmlite')", "no libllvmlite"),
    ],
)
def test_an_llvmlite_that_does_not_work(package, binding, words, tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite/__init__.py").write_text(package)
    (tmp_path / "llvmlite/binding.py").write_text(binding)
    auto, jit = (python("-c", SCRIPT, EDGES, name, path=tmp_path) for name in ("auto", "jit"))
    assert auto.out == "numpy\n"
    assert auto.err.count("RuntimeWarning") == 1 and words in auto.err
    assert jit.code == 1 and words in jit.err


def test_no_llvmlite_is_no_surprise():
    result = python("-c", f"import sys; sys.modules['llvmlite'] = None{SCRIPT}", EDGES, "auto")
    assert (result.out, result.err) == ("numpy\n", "")


def test_windows_on_arm_runs_on_numpy():
    script = f"import sysconfig; sysconfig.get_platform = lambda: 'win-arm64'{SCRIPT}"
    auto, jit = (python("-c", script, EDGES, name) for name in ("auto", "jit"))
    assert auto.out == "numpy\n" and "Windows on Arm" in jit.err


@pytest.mark.parametrize("batch", [3, -1])
@pytest.mark.parametrize("successes", [0, 1])
def test_a_compile_that_fails(batch, successes, monkeypatch):
    link, allowed = llvm.JITLibraryBuilder.link, iter(range(successes))

    def failing(*arguments):
        if next(allowed, None) is None:
            raise RuntimeError("no executable memory")
        return link(*arguments)

    monkeypatch.setattr(llvm.JITLibraryBuilder, "link", failing)
    compiler._load.cache_clear()
    builder, x = opulate.Builder(), np.random.default_rng(0).normal(size=(3, 200, 200, 4))
    y = builder.add("Conv2DFusion", builder.input("x", (batch, 200, 200, 4)), np.ones((1, 1, 1, 4)))
    model = builder.finish(y=builder.add("Abs", y))
    with pytest.warns(RuntimeWarning, match="numpy.*no executable memory") as caught:  # noqa: PT031
        session = opulate.Session(model)
        results = [session.run([x])["y"] for _ in range(2)]
    assert (len(caught), session.backend) == (1, "numpy")
    np.testing.assert_allclose(results, [np.abs(x.sum(-1, keepdims=True))] * 2, atol=1e-5)
    with pytest.raises(opulate.KernelError, match="no executable memory"):
        opulate.Session(model, "jit").run([x])
