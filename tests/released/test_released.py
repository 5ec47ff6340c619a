"""The examples in a release's manual keep working, and what it stored opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import stored
from released.upgrades import UPGRADES, upgraded

import opulate
from support.command import invoke, python
from support.manual import run_page

HERE = Path(__file__).parent


def each(pattern):
    paths = sorted(HERE.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda p: p.relative_to(HERE).as_posix())


each_model = each("*/*.ms")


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


def copy_examples(path):
    """Copy the example files of the release that `path` belongs to."""
    shutil.copytree(HERE / path.relative_to(HERE).parts[0] / "examples", "examples")


@pytest.mark.slow
@each("*/manual/*.md")
def test_the_examples_of_its_manual_run(path):
    copy_examples(path)
    run_page(upgraded(path))


@each("*/plugins.py")
def test_the_plugins_of_its_manual_compute_the_same(path):
    copy_examples(path)
    Path("plugins.py").write_text(upgraded(path), "utf-8")
    done = python("plugins.py", path=HERE.parent)
    assert done.code == 0, done.err


@each("*/examples/plugin")
def test_its_example_plugin_works(path):
    for name in "opulate_frame.py", "demo.py":
        Path(name).write_text(upgraded(path / name), "utf-8")
    installed = Path("opulate_frame-0.1.0.dist-info")
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: opulate-frame\n")
    (installed / "entry_points.txt").write_text("[opulate.plugins]\nframe = opulate_frame\n")
    done = python("demo.py")
    assert done.code == 0, done.err


def test_each_upgrade_is_in_the_changelog_and_changes_an_example():
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text("utf-8")
    for upgrade in UPGRADES:
        assert upgrade.changelog in " ".join(changelog.split())
        assert any(upgrade.old in path.read_text("utf-8") for path in HERE.glob(upgrade.files))


@each_model
@pytest.mark.parametrize("form", [Path, packed])
def test_a_stored_model_computes_the_same(path, form):
    stored.register_custom()
    case, model = stored.CASES[path.stem], opulate.load(form(path))
    for backend in "numpy", "auto":
        found = case.compute(model, backend, case.inputs)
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
