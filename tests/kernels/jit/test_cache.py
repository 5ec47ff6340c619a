import importlib
import itertools
import os
import shutil
import stat

import pytest

from opulate.kernels.jit import cache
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


def compiles(path=None):
    result = python("-c", RUN, EDGES, path=path)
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


def test_a_change_to_any_source_that_can_shape_a_kernel_makes_new_entries(folder, tmp_path):
    copy = tmp_path / "upgraded/opulate"
    for name in ("", "graph", "kernels", "registry", "runtime", "schema"):
        source = importlib.import_module(f"opulate.{name}".rstrip(".")).__path__[0]
        shutil.copytree(source, copy / name, copy_function=shutil.copyfile, dirs_exist_ok=True)
    total = compiles()
    assert compiles(copy.parent) == 0
    for name in ("kernels/jit/steps/__init__.py", "kernels/jit/a/b/c.py", "schema/dtypes.py"):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        with (copy / name).open("a") as file:
            file.write("# changed\n")
        assert compiles(copy.parent) == total, name


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    keys = [f"{number:040x}.o" for number in range(6)]
    for age, key in enumerate(keys[:5], start=1):
        cache.store(key, bytes(8000))
        os.utime(folder / key, (1000 - age, 1000 - age))
    (folder / "main.o").write_bytes(bytes(8000))
    os.utime(folder / "main.o", (1, 1))
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    monkeypatch.setattr(cache, "_stores", itertools.count())  # as in a new process
    assert cache.fetch(keys[4])
    cache.store(keys[5], bytes(8000))
    assert {path.name for path in folder.iterdir()} == {keys[0], keys[4], keys[5], "main.o"}


def test_one_long_process_keeps_to_the_bound_too(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 40_000)
    for number in range(300):
        cache.store(f"{number:040x}.o", b"code")
    assert len(list(folder.iterdir())) < 80
