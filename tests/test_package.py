import doctest
import importlib
import pkgutil
import shutil
import zipfile
from pathlib import Path

import pytest

import opulate
from support.command import python

ROOT = Path(__file__).parents[1]
FOLDERS = [path.parent.name for path in ROOT.glob("*/__init__.py")]


def sources():
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                yield "opulate/" + path.relative_to(ROOT).as_posix().removeprefix("api/")


@pytest.mark.slow
def test_the_wheel_is_pure_and_holds_every_source_file(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    result = python("-m", "build", "--wheel", "--no-isolation", tmp_path)
    assert result.code == 0, result.err
    (wheel,) = tmp_path.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == set(sources())


def test_every_public_name_exists():
    assert [name for name in opulate.__all__ if not hasattr(opulate, name)] == []
    assert set(opulate.__all__) <= set(dir(opulate))


def test_loading_a_model_imports_nothing_heavy():
    heavy = {"llvmlite", "onnx", "rich", "PIL", "opulate.converter", "opulate.kernels.jit"}
    code = "import sys, opulate; opulate.load(sys.argv[1]); print(*sys.modules)"
    result = python("-c", code, ROOT / "examples/edges.ms")
    assert "opulate.kernels.operators.conv" in result.out.split()
    assert heavy.isdisjoint(result.out.split())


def test_docstring_examples():
    outcomes = []
    for package in ("base", "graph", "kernels", "registry", "runtime", "schema"):
        path = importlib.import_module(f"opulate.{package}").__path__
        modules = pkgutil.walk_packages(path, f"opulate.{package}.")
        outcomes += [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(outcome.attempted for outcome in outcomes) > 0
    assert sum(outcome.failed for outcome in outcomes) == 0
