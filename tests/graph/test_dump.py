import copy
import json
import random

import numpy as np
import pytest

import opulate
from opulate.graph.io.dump import dump
from opulate.graph.io.pack import pack_into
from support.command import EDGES

from .odd_model import odd_bytes


def dumped(source, folder):
    path, _ = dump(opulate.load(source), folder / "m.json")
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_pack_gives_back_the_same_bytes(tmp_path):
    text = json.dumps(dumped(odd_bytes(), tmp_path))
    assert pack(text, tmp_path / "m.json").to_bytes() == opulate.load(odd_bytes()).to_bytes()


def test_edits_to_the_json_and_the_weights_reach_the_model(tmp_path):
    root = dumped(EDGES, tmp_path)
    root["subgraphs"][0]["nodes"][3]["attrs"]["activation_type"] = "RELU6"
    root["tensors"]["sum_in1"]["values"] = [1, 0, 0, 0]
    np.savez(tmp_path / root["weights"], sobel_in1=np.ones((4, 3, 3, 1)))
    session = opulate.Session(pack(json.dumps(root), tmp_path / "m.json"), "numpy")
    edges = session.run([np.ones((1, 64, 192, 1))])["edges"]
    assert (edges[0, 0, 0, 0], edges[0, 9, 9, 0]) == (4, 6)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 2, "newer opulate"),
        (["format"], "other", "not what `opulate dump` writes"),
        (["weights"], "../m.weights.npz", "outside the model's folder"),
        (["name"], "a\ud800", r"half of a surrogate pair: .*a\\ud800"),
        (["outputs"], ["edge"], "did you mean 'edges'"),
        (["tensors", "image", "shap"], [1], r"tensors\.image\.shap"),
        (["tensors", "image", "dtype"], "float", "float32"),
        (["tensors", "sum_in1", "values"], [1, 2], "tensor 'sum_in1': values: expected 4"),
        (["tensors", "sum_in1", "values"], [1, 2, 3, None], "values: expected 4"),
        (["tensors", "sum_in1", "dtype"], "int8", "do not fit int8"),
        (["tensors", "sobel_in1", "shape"], [36], r"its array's \[4, 3, 3, 1\]"),
        (["subgraphs", 0, "nodes", 1, "attrs", "stride"], [0, 1], r"node 'sobel'.*stride\[0\]"),
    ],
)
def test_a_faulty_edit_is_named(path, value, message, tmp_path):
    root = dumped(EDGES, tmp_path)
    with pytest.raises(opulate.OpulateError, match=message):
        pack(json.dumps(changed(root, path, value)), tmp_path / "m.json")


def pack(text, path):
    pack_into(model := opulate.Model(), text, path)
    return model


def packed(path):
    return pack(path.read_text(), path).to_bytes()


def two_versions():
    first, second = opulate.load(EDGES), opulate.load(EDGES)
    second.tensor("sobel_in1").data = 2 * first.tensor("sobel_in1").data
    return first, second


def test_each_dump_has_weights_of_its_own_and_knows_them(tmp_path):
    models, paths = two_versions(), [tmp_path / "net.v1", tmp_path / "net.v2"]
    (_, first), (_, second) = map(dump, models, paths)
    assert list(map(packed, paths)) == [model.to_bytes() for model in models]
    second.replace(first)
    with pytest.raises(opulate.FormatError, match="dumped with another graph"):
        packed(paths[0])


def test_a_failed_dump_leaves_the_old_one_as_it_was(tmp_path, monkeypatch):
    def full_disk(*_):
        raise opulate.FileError("no space")

    first, second = two_versions()
    path, _ = dump(first, tmp_path / "m.json")
    monkeypatch.setattr("opulate.graph.io.dump.write_atomically", full_disk)
    for target in path, tmp_path / "new.json":
        with pytest.raises(opulate.FileError):
            dump(second, target)
    assert packed(path) == first.to_bytes() and len(list(tmp_path.iterdir())) == 2


def test_a_dump_through_a_link_packs_by_either_name(tmp_path):
    (tmp_path / "store").mkdir()
    real, link = tmp_path / "store/real.json", tmp_path / "link.json"
    link.symlink_to(real)
    dump(model := opulate.load(EDGES), link)
    assert packed(real) == packed(link) == model.to_bytes()


def test_stray_bytes_in_names_come_back(tmp_path):
    model = opulate.load(EDGES)
    model.nodes[0].name = model.outputs[0].name = "a\udcff"
    assert packed(dump(model, tmp_path / "m.json")[0]) == model.to_bytes()


def test_any_value_in_any_place_gives_a_model_or_an_opulate_error(tmp_path):
    root, chance = dumped(odd_bytes(), tmp_path), random.Random(0)
    values = [None, True, -1, 1 << 70, 1e300, "", "x", [], [[]], ["x"], [1 << 70], {}, {"a": 1}]
    refused = 0
    for path in chance.choices(list(places(root)), k=400):
        try:
            pack(
                json.dumps(changed(root, path, chance.choice(values))), tmp_path / "m.json"
            ).to_bytes()
        except opulate.OpulateError:
            refused += 1
    assert refused > 200


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def changed(root, path, value):
    parent = root = copy.deepcopy(root)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return root
