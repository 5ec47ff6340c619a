"""No command replaces a file that it read, or one whose name it made up."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import opulate
from support.command import EDGES, EXAMPLES, invoke

NET = """input: "x" input_shape { dim: 1 dim: 2 }
layer { name: "r" type: "ReLU" bottom: "x" top: "y" }"""


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    builder = opulate.Builder()
    y = builder.add("AddFusion", builder.input("x", (1, 300)), np.arange(300.0))
    builder.finish(y=y).save("m.ms", external_data=True)
    Path("weights").symlink_to(next(Path().glob("*.msw")))
    Path("link.ms").symlink_to("m.ms")
    Path("hard.ms").hardlink_to("m.ms")
    np.save("y.npy", np.ones((1, 300), np.float32))
    shutil.copy(EDGES, "edges.ms")
    shutil.copy(EXAMPLES / "shapes.png", "a.png")
    Path("labels.txt").write_text("\n".join(f"class{n}" for n in range(300)))
    Path("plugin.py").write_text("")
    Path("c.cfg").write_text("[common_quant_param]\nquant_type=WEIGHT_QUANT")
    Path("n.prototxt").write_text(NET)
    Path("n.caffemodel").write_bytes(b"\n\x01n")
    assert invoke("dump", "m.ms").code == 0


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(line):
    before = contents()
    done = invoke(*line.split())
    assert done.code == 1 and contents().items() >= before.items()
    return done.err


@pytest.mark.parametrize(
    "line",
    [
        "extract m.ms -o m.ms",
        "extract m.ms -o link.ms",
        "extract link.ms -o m.ms",
        "extract m.ms -o hard.ms",
        "extract m.ms -o weights",
        "extract m.ms --plugin plugin.py -o plugin.py",
        "pack m.json -o m.json",
        "pack m.json -o m.weights.npz",
        "dump m.ms -o weights",
        "run m.ms y.npy -o y.npy",
        "run m.ms y.npy -o .",
        "run m.ms --expect y.npy -o y.npy",
        "run m.ms --labels labels.txt -o labels.txt",
        "run edges.ms a.png -o a.png",
        "profile m.ms --trace m.ms",
        "profile m.ms y.npy --trace y.npy",
        "convert m.ms -o link.ms --quantize float16",
        "convert m.ms -o c.cfg --configFile c.cfg",
        "convert n.prototxt -o n.caffemodel --no-verify",
        "compare m.ms -i y.npy --html y.npy --backend numpy",
        "check m.ms --fix -o m.ms",
    ],
)
def test_a_file_that_was_read_is_not_replaced(line):
    options = " --backend numpy" * line.startswith(("run", "profile"))
    assert "this command reads it" in refusal(line + options)


def test_the_external_data_of_a_source_is_not_replaced():
    onnx = pytest.importorskip("onnx")
    model = opulate.to_onnx(opulate.load("m.ms"))
    onnx.save(model, "n.onnx", save_as_external_data=True, location="n.data")
    assert "this command reads it" in refusal("convert n.onnx -o n.data --no-verify")


@pytest.mark.parametrize(
    ("line", "made_up"),
    [
        ("convert n.prototxt --no-verify", "n.ms"),
        ("dump edges.ms", "edges.json"),
        ("dump edges.ms", "edges.weights.npz"),
        ("dump edges.ms -o m.json", "m.weights.npz"),
        ("pack m.json", "m.ms"),
        ("run m.ms --backend numpy -o out", "out/y.npy"),
        ("run m.ms in --backend numpy -o out", "out/y.npy.npz"),
    ],
)
def test_a_file_with_a_made_up_name_is_not_replaced(line, made_up):
    Path("in").mkdir()
    Path("out").mkdir()
    shutil.copy("y.npy", "in")
    Path(made_up).write_text("mine")
    assert f"{Path(made_up)} exists" in refusal(line)


def test_a_file_that_the_user_names_is_replaced():
    assert invoke("dump", "m.ms", "-o", "m.json").code == 0
    assert invoke("pack", "m.json", "-o", "edges.ms").code == 0
    assert opulate.load("edges.ms").to_bytes() == opulate.load("m.ms").to_bytes()
