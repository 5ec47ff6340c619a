"""Programs written against a release keep working, and what it stored opens whole."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import stored

import opulate
from support.command import EXAMPLES, invoke

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/loop.ms"))
MODELS = [path for folder in RELEASES for path in sorted(folder.glob("*.ms"))]

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
each_model = pytest.mark.parametrize("path", MODELS, ids=lambda p: f"{p.parent.name}-{p.stem}")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opulate.scoped_registrations():
        yield


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def packed(path):
    done = invoke("pack", path.with_suffix(".json"), "-o", "packed.ms")
    assert done.code == 0, done.err
    return Path("packed.ms")


@each_release
@pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")
def test_the_plugins_of_its_docs_work(folder):
    Path("examples").mkdir()
    shutil.copy(EXAMPLES / "edges.ms", "examples")
    runpy.run_path(str(folder / "plugins.py"))


@each_model
@pytest.mark.parametrize("form", [Path, packed])
def test_a_stored_model_computes_the_same(path, form):
    stored.register_custom()
    case, model = stored.CASES[path.stem], opulate.load(form(path))
    for backend in "numpy", "auto":
        (found,) = opulate.Session(model, backend).run(case.inputs).values()
        assert found.shape == case.expected.shape
        assert abs(found - case.expected).max() <= case.tolerance * abs(case.expected).max()


def assert_holds(new, old, place="the dump"):
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{place} lost {key}"
            assert_holds(new[key], old[key], f"{place}.{key}")
    elif isinstance(old, list):
        for position, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}[{position}]")
    else:
        assert new == old, place


@each_model
@pytest.mark.parametrize("form", [Path, packed])
def test_a_stored_model_loses_nothing_when_saved_again(path, form):
    opulate.load(form(path)).save(path.name)
    assert invoke("dump", path.name).code == 0
    old, new = read_json(path.with_suffix(".json")), read_json(f"{path.stem}.json")
    del old["format_version"]
    assert_holds(new, old)
    if name := old.get("weights"):
        with np.load(path.with_name(name)) as was, np.load(name) as now:
            for key in was:
                np.testing.assert_array_equal(now[key], was[key], strict=True)
