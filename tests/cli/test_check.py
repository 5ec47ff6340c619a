import json
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.graph import Node, Tensor
from opulate.graph.io.encode import model_record
from opulate.schema import ms_schema, write
from support.command import EDGES, invoke
from support.forms import Draw
from support.passes import ops, run

TARGET = ("--target", "mindspore-lite")


def findings(*arguments):
    result = invoke("check", *arguments, "--json")
    report = json.loads(result.out)
    assert result.code == (0 if report["ok"] else 1)
    return report["findings"]


@pytest.fixture
def unportable():
    d = Draw(0)
    y = d.add("BatchToSpaceND", d.x([4, 2, 2, 1]), [2, 2], [[0, 0], [0, 0]], name="merge")
    d.builder.finish(y=y).save("net.ms")
    return d.feeds


def test_a_sound_model_is_quiet(tmp_path):
    opulate.fix(EDGES).save(fixed := tmp_path / "edges.ms")
    result = invoke("check", fixed, *TARGET)
    assert (result.code, result.out) == (0, f"{fixed}: no problems found\n")


def test_every_kind_of_fault_is_listed_at_once():
    x, a, b, c, e = Tensor("x", (2, 3)), *map(Tensor, "abce")
    nodes = [
        Node("AddFusion", [x, Tensor.constant(np.ones(4, "f4"))], [a], name="shapes"),
        Node("Custom:Mystery", [x], [b], name="kernel"),
        Node("DepthToSpace", [x], [c], {"block_size": 2}, name="parameter"),
        Node("Abs", [x], [e], name="structure"),
    ]
    record = model_record(opulate.Model([x], [a, b, c, e], nodes))
    record["nodes"][2]["primitive"]["value"]["block_size"] = -1
    record["nodes"][3]["outputIndex"].append(99)
    Path("bad.ms").write_bytes(write(ms_schema(), record))
    found = {(finding["node"], finding["kind"]) for finding in findings("bad.ms", *TARGET)}
    own = {(kind, kind) for kind in ("kernel", "parameter", "structure")}
    assert found == own | {("shapes", "shape"), ("kernel", "target")}
    result = invoke("check", "bad.ms", "--fix", "-o", "out.ms")
    assert result.code == 1 and "nothing was written" in result.out
    assert not Path("out.ms").exists()


def test_target_faults_show_only_when_asked_for(unportable):
    assert findings("net.ms") == []
    (finding,) = findings("net.ms", *TARGET)
    assert (finding["node"], finding["seen_on"], finding["is_fixable"]) == ("merge", "2.0.0", True)
    assert (
        "node 'merge' (BatchToSpaceND): MindSpore Lite 2.0.0"
        in invoke("check", "net.ms", *TARGET).out
    )


def test_fix_writes_an_equivalent(unportable):
    report = invoke("check", "net.ms", "--fix", "-o", "out.ms", "--json").json
    assert ([finding["node"] for finding in report["fixed"]], report["findings"]) == (["merge"], [])
    original, fixed = opulate.load("net.ms"), opulate.load("out.ms")
    assert ops(fixed) == ["BatchToSpace"]
    np.testing.assert_array_equal(run(fixed, unportable)["y"], run(original, unportable)["y"])


def test_a_node_that_fits_some_size_is_no_fault():
    d = Draw(0)
    x = d.builder.input("x", (-1,))
    d.builder.finish(y=d.add("Reshape", x, [5, 5])).save("net.ms")
    assert findings("net.ms") == []
    assert invoke("check", "net.ms").code == 0
    assert findings("net.ms", "--shape", "x=25") == []
    assert invoke("check", "net.ms", "--shape", "x=24").code == 1


def test_a_file_that_is_no_model_is_a_finding():
    Path("net.ms").write_bytes(EDGES.read_bytes()[:100])
    assert [finding["kind"] for finding in findings("net.ms")] == ["file"]


@pytest.mark.parametrize("arguments", [["--fix"], ["-o", "out.ms"], ["--target", "gpu"]])
def test_wrong_usage(arguments):
    assert invoke("check", EDGES, *arguments).code == 2
