import json

import pytest

import opulate
from support.command import EDGES, EXAMPLES, invoke


@pytest.fixture
def broken(tmp_path):
    model = opulate.load(EDGES)
    weight = model.node("sobel").inputs[1]
    values = weight.data.copy()
    values[0, 1, 1, 0] = 0.01
    weight.data = values
    model.save(tmp_path / "broken.ms")
    return tmp_path / "broken.ms"


def test_one_model_compares_two_backends():
    report = invoke("compare", EDGES, "--json").json
    assert report["passed"] and report["first_divergence"] is None
    assert [row["node"] for row in report["tensors"]] == ["split", "sobel", "merge", "sum"]


def test_a_divergence_is_named_and_fails(broken, tmp_path):
    result = invoke("compare", EDGES, broken, "--html", tmp_path / "report.html")
    assert result.code == 1 and "First divergence: node 'sobel'" in result.out
    assert "sobel" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert invoke("compare", EDGES, broken, "--tolerance", 100).code == 0


def test_the_source_is_the_reference_in_either_place(broken, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("PIL")
    source = tmp_path / "edges.onnx"
    source.write_bytes(opulate.to_onnx(opulate.load(EDGES)).SerializeToString())
    result = invoke("compare", broken, source, "-i", EXAMPLES / "shapes.png", "--isolate", "--json")
    report = json.loads(result.out)
    assert result.code == 1 and report["reference"] == "edges.onnx on onnxruntime"
    assert [row["status"] for row in report["tensors"]] == ["ok", "diverges", "ok", "ok"]
    assert "must be a .ms" in invoke("compare", source, source).error
    source.write_bytes(source.read_bytes()[:200])
    assert "damaged or cut short" in invoke("compare", source, broken).error


def test_bad_arguments(broken, tmp_path):
    assert "cannot read" in invoke("compare", tmp_path / "absent.onnx", broken).error
    assert "will not replace it" in invoke("compare", EDGES, broken, "--html", broken).error
    assert "tolerance" in invoke("compare", EDGES, "--tolerance", "nan").error
