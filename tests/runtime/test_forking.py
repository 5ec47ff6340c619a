"""A process may fork whatever its other threads are doing."""

import os

import pytest

from support.command import python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, signal, sys, threading, numpy as np, opulate

parent, paused, forked = os.getpid(), threading.Event(), threading.Event()

def pause():
    '''Hold the other thread here until the fork is over, or is plainly waiting for it.'''
    if os.getpid() == parent and not paused.is_set():
        paused.set()
        forked.wait(1)

def pause_in(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **keywords: pause() or original(*args, **keywords))

def fork_during(work, then=None):
    threading.Thread(target=work).start()
    assert paused.wait(60)
    if not (child := os.fork()):
        signal.alarm(30)
        (then or work)()
        os._exit(0)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0

def product(backend):
    builder = opulate.Builder()
    y = builder.add("MatMulFusion", builder.input("x", (-1, 128)), 2 * np.eye(128, dtype="f"))
    session = opulate.Session(builder.finish(y=y), backend, threads=1)
    return lambda: np.testing.assert_array_equal(session.run([np.ones((128, 128))])["y"], 2)
"""

CASES = {
    "planning": """
from opulate.runtime import compile
import gc
pause_in(compile, "choose")
work = product("numpy")
fork_during(work, lambda: work() or gc.isenabled() or os._exit(1))
""",
    "compiling": """
import llvmlite.binding as llvm
pause_in(llvm.TargetMachine, "emit_object")
fork_during(product("jit"))
""",
    "asking LLVM about the processor": """
import llvmlite.binding as llvm
llvm.ffi.register_lock_callback(pause, lambda: None)
fork_during(product("jit"))
""",
    "importing an operator": """
class Finder:
    def find_spec(name, path, target):
        if name == "opulate.kernels.prepared.matmul":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            pause_in(spec.loader, "exec_module")
            return spec
import importlib.machinery
sys.meta_path.insert(0, Finder)
fork_during(lambda: product("numpy")())
""",
    "importing a plugin": """
def load():
    opulate.load_plugin("slow")
    assert sys.modules["slow"].is_whole
fork_during(load)
""",
    "limiting BLAS": """
import threadpoolctl
pause_in(threadpoolctl.ThreadpoolController, "limit")
fork_during(product("numpy"))
""",
    "running with BLAS limited": """
import threadpoolctl
from opulate.runtime import link
before = threadpoolctl.threadpool_info()
def is_restored():
    assert threadpoolctl.threadpool_info() == before
pause_in(link.Linked, "_call")
fork_during(product("numpy"), is_restored)
""",
    "computing a cached property": """
from opulate.runtime.session import Session
pause_in(Session._tensors, "func")
builder = opulate.Builder()
session = Session(builder.finish(y=builder.add("Neg", builder.input("x", (1,)))), "numpy")
fork_during(lambda: session.run([[1]], outputs=["y"]))
""",
}


@pytest.mark.parametrize("activity", CASES)
@pytest.mark.slow
def test_a_child_works_though_another_thread_was(activity, tmp_path, monkeypatch):
    monkeypatch.setenv("OPULATE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "slow.py").write_text("import __main__; __main__.pause(); is_whole = True")
    result = python("-W", "ignore", "-c", PRELUDE + CASES[activity], path=tmp_path)
    assert (result.code, result.err) == (0, "")


def test_the_thread_that_forks_keeps_the_locks_that_it_holds(tmp_path):
    (tmp_path / "forks.py").write_text("import os; child = os.fork()")
    script = """
import os, sys, opulate
opulate.load_plugin("forks")
if child := sys.modules["forks"].child:
    assert os.waitpid(child, 0)[1] == 0
"""
    result = python("-W", "ignore", "-c", script, path=tmp_path)
    assert (result.code, result.err) == (0, "")
