import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import opulate
from opulate.testing import check_operator
from support.command import EDGES, EXAMPLES, python
from support.onnx_text import convert, floats, model_of

PLUGIN = EXAMPLES / "plugin"


def edges_by_hand(image):
    """A Sobel filter with taps two pixels apart, on a picture with a black border."""
    padded, (height, width) = np.pad(image / 255, 2), image.shape

    def at(down, right):
        return padded[2 + down : 2 + down + height, 2 + right : 2 + right + width]

    weights = {-2: 1, 0: 2, 2: 1}
    across = sum(weight * (at(k, 2) - at(k, -2)) for k, weight in weights.items())
    down = sum(weight * (at(2, k) - at(-2, k)) for k, weight in weights.items())
    return (abs(across) + abs(down)) / 6


def test_the_committed_files_are_what_the_script_makes():
    script = runpy.run_path(str(EXAMPLES / "make_edges.py"))
    assert script["build_model"]().to_bytes() == opulate.load(EDGES).to_bytes()
    np.testing.assert_array_equal(script["draw_picture"](), Image.open(EXAMPLES / "shapes.png"))


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_the_edge_detector_is_a_dilated_sobel_filter(backend):
    image = 255 * np.random.default_rng(0).random((64, 192))
    edges = opulate.Session(opulate.load(EDGES), backend).run([image[None, ..., None]])["edges"]
    np.testing.assert_allclose(edges.squeeze(), edges_by_hand(image), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["processes", "dask"])
def test_a_data_set_spreads_over_workers(way):
    if way == "dask":
        pytest.importorskip("distributed")
    done = python(EXAMPLES / "spread.py", way)
    assert done.code == 0, done.err
    images = runpy.run_path(str(EXAMPLES / "spread.py"))["bars"](16)
    expected = [edges_by_hand(image.squeeze()).sum() for image in images]
    assert list(map(float, done.out.split())) == pytest.approx(expected, abs=0.1)


def test_the_plugins_operator_is_sound():
    with opulate.scoped_registrations():
        if opulate.Node("Custom:Frame", attrs={"length": 1}).params.why_no_kernel:  # not installed
            opulate.load_plugin(PLUGIN / "opulate_frame.py")
        frames = [[0, 1, 2], [2, 3, 4]]
        check_operator("Custom:Frame", np.arange(6), length=3, hop=2, expected=frames)
        with pytest.raises(opulate.ModelError, match="at least 7 samples"):
            check_operator("Custom:Frame", np.arange(6), length=7)


def test_the_plugins_pass_and_lowering():
    with opulate.scoped_registrations():
        if opulate.Node("Custom:Snake").params.why_no_kernel:  # not installed
            opulate.load_plugin(PLUGIN / "opulate_frame.py")
        check_operator("Custom:Snake", [np.pi / 2], expected=[np.pi / 2 + 1])
        builder = opulate.Builder()
        magnitude = builder.add("Abs", builder.input("x", (2,)))
        power = opulate.optimize(builder.finish(y=magnitude * magnitude))
        assert len(power.nodes) == 1
        assert opulate.Session(power).run([[-2, 3]])["y"].tolist() == [4, 9]


def test_the_plugin_uses_only_public_names():
    text = "".join(path.read_text("utf-8") for path in PLUGIN.glob("*.py"))
    assert set(re.findall(r"\bopulate\.(\w+)", text)) <= set(opulate.__all__)
    assert not re.findall(r"from opulate|\._\w", text)


def test_the_plugins_demo_runs_through_its_entry_point(tmp_path):
    pytest.importorskip("onnxruntime")
    settings = (PLUGIN / "pyproject.toml").read_text()
    group, name, module = re.search(r'entry-points\."(.+)"\]\n(\w+) = "(\w+)"', settings).groups()
    record = tmp_path / "opulate_frame-0.1.0.dist-info"
    record.mkdir()
    Path(record, "METADATA").write_text("Metadata-Version: 2.1\nName: opulate-frame\n")
    Path(record, "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    done = python(PLUGIN / "demo.py", path=tmp_path)
    assert done.code == 0, done.err
    assert "Custom:Frame" in done.out and "peaks: 1.0 5.0 5.0 2.0 1.0" in done.out


def test_generating_with_a_cache_gives_what_reading_the_whole_text_does():
    text = """
        words = Gather(table, x)  places = Gather(table, x2)  new = Add(words, places)
        all = Concat<axis=1>(x3, new)  mean = ReduceMean<axes=[1]>(all)
        mixed = Add(new, mean)  y = MatMul(mixed, w)  y1 = Identity(all)"""
    ids, table, w = np.zeros((1, 1), np.int64), floats(30, 8), floats(8, 30)
    source = model_of(
        text, dynamic=True, x=ids, x1=ids, x2=ids, x3=floats(1, 1, 8), table=table, w=w
    )
    source.graph.input[3].type.tensor_type.shape.dim[2].dim_value = 8
    decoder = runpy.run_path(str(EXAMPLES / "generate.py"))["Decoder"](convert(source))
    tokens = [3, 1, 4]
    for change in [], [7, 7], None:  # a first message, a reply, and another text
        tokens = [9, 2] if change is None else tokens + change
        for token in itertools.islice(decoder.generate(tokens[:]), 8):
            states = table[tokens] + table[: len(tokens)]
            assert token == ((states[-1] + states.mean(0)) @ w).argmax()
            tokens.append(token)
