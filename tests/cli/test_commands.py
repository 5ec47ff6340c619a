import json
import sys
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.cli import COMMANDS
from opulate.registry.primitive import primitive_types
from support.command import EDGES, invoke, python

SOBEL_FLOPS = 2 * (4 * 32 * 96 * 4) * 9  # a multiply-add for each tap of each output


def test_version_and_help():
    assert invoke("--version").out == f"opulate {opulate.__version__}\n"
    listing = invoke().out
    for command in COMMANDS:
        assert f"\n  {command} " in listing
        assert "--plugin" in invoke(command, "--help").out


@pytest.mark.parametrize("arguments", [["rnu"], ["run"], ["inspect", "--jsn", EDGES]])
def test_wrong_usage_exits_with_2(arguments):
    done = invoke(*arguments)
    assert done.code == 2 and "--help" in done.error


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "dump"])
def test_limits_can_be_changed_for_one_command(command):
    Path("m.ms").write_bytes(EDGES.read_bytes())
    assert "over the limit max_rank=3" in invoke(command, "m.ms", "--limit", "max_rank=3").error
    assert "one of max_rank" in invoke(command, "m.ms", "--limit", "rank=3").error
    assert "positive whole number" in invoke(command, "m.ms", "--limit", "max_rank=big").error
    assert opulate.load("m.ms").limits == opulate.Limits()


def test_inspect_lists_inputs_nodes_sizes_and_flops():
    report = invoke("inspect", EDGES, "--json").json
    assert [(t["name"], t["shape"]) for t in report["inputs"]] == [("image", [1, 64, 192, 1])]
    sobel = report["nodes"][1]
    assert (sobel["op"], sobel["params"]["activation_type"]) == ("Conv2DFusion", "RELU")
    assert (sobel["flops"], sobel["weight_bytes"]) == (SOBEL_FLOPS, 4 * 36)
    assert report["flops"] == sum(node["flops"] for node in report["nodes"])
    assert "block_shape=[2,2] crops=[0,0,0,0]" in invoke("inspect", EDGES).out


def test_inspect_works_shapes_out_for_a_dynamic_input():
    model = opulate.load(EDGES)
    model.set_input_shapes({"image": (1, -1, -1, 1)})
    model.save("m.ms")
    assert invoke("inspect", "m.ms", "--json").json["flops"] is None
    report = invoke("inspect", "m.ms", "--json", "--shape", "1,8,6,1").json
    assert report["outputs"][0]["shape"] == [1, 8, 6, 1]


def test_inspect_shows_an_unknown_operator_as_plain_text():
    builder = opulate.Builder()
    y = builder.add("Custom:[red]\x1b]0;x\x07", builder.input("x\n", (2,)), key=b"\x1b[2J\xff")
    builder.finish(y).save("m.ms")
    text = invoke("inspect", "m.ms").out
    assert r"Custom:[red]\x1b]0;x\x07" in text and "no kernel" in text and "\x1b" not in text
    assert invoke("inspect", "m.ms", "--json").json["nodes"][0]["has_kernel"] is False


def test_inspect_imports_nothing_heavy():
    script = f"""
import sys, opulate.cli
opulate.cli.main(["inspect", {str(EDGES)!r}, "--json"])
assert not {{"llvmlite", "onnx", "onnxruntime", "PIL", "opulate.converter"}} & set(sys.modules)
"""
    assert python("-c", script).json["name"] == "edges"


def test_ops_gives_a_schema_for_every_primitive():
    operators = {entry["op"]: entry for entry in invoke("ops", "--json").json["operators"]}
    for op in set(primitive_types()) - {"Custom"}:
        assert operators[op]["schema"]["type"] == "object", op
    assert operators["BatchToSpaceND"]["kernels"]["numpy"] == "opulate"


def test_ops_finds_an_operator_in_any_case():
    assert "crops" in invoke("ops", "batchtospace", "--schema").json["properties"]
    assert "did you mean 'Softmax'" in invoke("ops", "Softmux").error


def test_bench_reports_percentiles_of_the_runs_asked_for(monkeypatch):
    ticks = iter(np.cumsum([0, *(step for ms in range(1, 102) for step in (0, ms / 1e3)), 0]))
    monkeypatch.setattr(
        "opulate.cli.benchmark.time", type("Clock", (), {"perf_counter": ticks.__next__})
    )
    options = "--backend", "numpy", "--shape", "1,4,4,1", "--loopCount=101", "--json"
    report = invoke("bench", EDGES, *options).json
    assert (report["runs"], report["warmup"]) == (101, 3)
    figures = [report["milliseconds"][key] for key in ("min", "p50", "p90", "p99", "max")]
    assert figures == pytest.approx([1, 51, 91, 100, 101])


def test_profile_covers_each_node_and_writes_a_trace():
    options = "--backend", "numpy", "--runs", 2, "--trace", "trace.json"
    steps = invoke("profile", EDGES, *options, "--json").json["steps"]
    assert [name for step in steps for name in step["nodes"]] == ["split", "sobel", "merge", "sum"]
    assert steps[1]["gflops_per_second"] == pytest.approx(
        SOBEL_FLOPS / steps[1]["milliseconds"] / 1e6
    )
    _, *events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["args"]["nodes"] for event in events] == 2 * [step["nodes"] for step in steps]
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)


def test_profile_says_why_a_node_fell_back():
    Path("picky.py").write_text("""
import opulate
from opulate.kernels.operators.batch_space import BatchToSpaceParameter

@opulate.reg_prepare(BatchToSpaceParameter, provider="picky")
def prepare(params, site):
    raise opulate.Decline("it needs eight channels")
""")
    text = invoke("profile", EDGES, "--plugin", "picky.py", "--backend", "picky", "--runs", 1).out
    assert "picky: it needs eight channels" in text
    assert "picky: it has no kernel for Conv2DFusion" in text


def test_extract_cuts_between_named_tensors():
    assert (
        invoke("extract", EDGES, "--from", "split", "--to", "sobel,merge", "-o", "p.ms").code == 0
    )
    part = opulate.load("p.ms")
    assert [node.name for node in part.nodes] == ["sobel", "merge"]
    assert [tensor.name for tensor in part.inputs + part.outputs] == ["split", "sobel", "merge"]
    assert "did you mean 'sobel'" in invoke("extract", EDGES, "--to", "sobol", "-o", "p.ms").error


def test_dump_and_pack_survive_a_windows_editor():
    invoke("dump", EDGES, "-o", "m.json")
    text = Path("m.json").read_text().replace("\n", "\r\n\r\n")
    Path("m.json").write_bytes(text.encode("utf-8-sig"))
    assert invoke("pack", "m.json").code == 0
    assert Path("m.ms").read_bytes() == opulate.load(EDGES).to_bytes()


def test_dump_and_pack_replace_only_what_they_are_told_to():
    Path("m.ms").write_bytes(EDGES.read_bytes())
    assert invoke("dump", "m.ms").code == 0
    assert "m.json exists" in invoke("dump", "m.ms").error
    assert "m.ms exists" in invoke("pack", "m.json").error


def test_a_missing_extra_names_the_command_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "netron", None)
    assert "pip install" in invoke("view", EDGES, "--no-browser").error
