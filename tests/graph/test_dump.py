import copy
import json
import random

import numpy as np
import pytest

import opulate
from opulate.graph.dump import dump
from opulate.graph.pack import pack
from support.command import EDGES
from support.odd_model import odd_bytes


def dumped(source, folder):
    path, _ = dump(opulate.load(source), folder / "m.json")
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_pack_gives_back_the_same_bytes(tmp_path):
    text = json.dumps(dumped(odd_bytes(), tmp_path))
    assert pack(text, tmp_path).to_bytes() == opulate.load(odd_bytes()).to_bytes()


def test_edits_to_the_json_and_the_weights_reach_the_model(tmp_path):
    root = dumped(EDGES, tmp_path)
    root["subgraphs"][0]["nodes"][3]["attrs"]["activation_type"] = "RELU6"
    root["tensors"]["sum_in1"]["values"] = [1, 0, 0, 0]
    np.savez(tmp_path / root["weights"], sobel_in1=np.ones((4, 3, 3, 1)))
    session = opulate.Session(pack(json.dumps(root), tmp_path), "numpy")
    edges = session.run([np.ones((1, 64, 192, 1))])["edges"]
    assert (edges[0, 0, 0, 0], edges[0, 9, 9, 0]) == (4, 6)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 2, "newer opulate"),
        (["format"], "other", "not what `opulate dump` writes"),
        (["weights"], "../m.weights.npz", "outside the model's folder"),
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
        pack(json.dumps(changed(root, path, value)), tmp_path)


def test_any_value_in_any_place_gives_a_model_or_an_opulate_error(tmp_path):
    root, chance = dumped(odd_bytes(), tmp_path), random.Random(0)
    values = [None, True, -1, 1 << 70, 1e300, "", "x", [], [[]], ["x"], [1 << 70], {}, {"a": 1}]
    refused = 0
    for path in chance.choices(list(places(root)), k=400):
        try:
            pack(json.dumps(changed(root, path, chance.choice(values))), tmp_path).to_bytes()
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
