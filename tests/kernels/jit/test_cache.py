import os
import stat

import pytest

from support.command import EDGES, python

RUN = """
import sys, numpy as np, opulate
from opulate.kernels.jit import compiler

compiled, optimise = [], compiler._optimised
compiler._optimised = lambda *arguments: compiled.append(1) or optimise(*arguments)
model = opulate.load(sys.argv[1])
x = [np.random.default_rng(0).random([48 if n < 0 else n for n in model.inputs[0].shape])]
(got,), (wanted,) = (opulate.Session(model, b).run(x).values() for b in ("jit", "numpy"))
np.testing.assert_allclose(got, wanted, atol=1e-4)
print(len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPULATE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles():
    result = python("-c", RUN, EDGES)
    assert result.code == 0, result.err
    return int(result.out)


def test_a_second_process_compiles_only_what_is_damaged(folder):
    total = compiles()
    files = sorted(folder.iterdir())
    assert len(files) == total >= 3
    assert compiles() == 0
    files[0].write_bytes(files[0].read_bytes()[:-1])
    files[1].write_bytes(files[2].read_bytes())
    assert compiles() == 2
    assert compiles() == 0


@pytest.mark.skipif(os.name != "posix", reason="permissions are POSIX's")
def test_code_that_others_could_have_written_is_not_run(folder):
    compiles()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    next(folder.iterdir()).chmod(0o666)
    assert compiles() == 1


def test_a_folder_that_cannot_be_written_only_costs_a_compile(folder):
    folder.write_text("a file in the folder's place")
    assert compiles() == compiles() > 0


def test_each_target_has_entries_of_its_own(folder, monkeypatch):
    compiles()
    monkeypatch.setenv("OPULATE_JIT_TARGET", "baseline")
    assert compiles() > 0
