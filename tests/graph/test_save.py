import dataclasses
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import opulate
from opulate.schema import ms_schema, write
from opulate.schema.idl import Field, Table
from support.command import EDGES, python

from .odd_model import contents, odd_bytes, odd_record


def test_a_save_loses_nothing():
    assert contents(opulate.load(odd_bytes()).to_bytes()) == contents(odd_bytes())


def test_copies_and_pickles_save_the_same_bytes():
    model = opulate.load(odd_bytes())
    for twin in model.copy(), pickle.loads(pickle.dumps(model)), opulate.load(model.to_bytes()):
        assert twin.to_bytes() == model.to_bytes()


def test_another_process_saves_the_same_bytes(tmp_path):
    path = tmp_path / "m.ms"
    path.write_bytes(odd_bytes())
    done = python("-c", "import opulate, sys; opulate.load(sys.argv[1]).save(sys.argv[1])", path)
    assert path.read_bytes() == opulate.load(odd_bytes()).to_bytes(), done.err


@pytest.mark.parametrize("table", ["MetaGraph", "Tensor", "CNode", "Clip", "QuantParam"])
def test_a_field_of_a_newer_schema_stops_the_save(table, tmp_path):
    old, root = ms_schema().tables[table], odd_record()
    added = {"added": Field("added", old.slot_count, "int32", default=0)}
    tables = ms_schema().tables | {table: Table(table, old.fields | added, old.slot_count + 1)}
    records = {
        "MetaGraph": root,
        "Tensor": root["allTensors"][0],
        "CNode": root["nodes"][0],
        "Clip": root["nodes"][1]["primitive"]["value"],
        "QuantParam": root["allTensors"][1]["quantParams"][0],
    }
    records[table]["added"] = 1
    model = opulate.load(write(dataclasses.replace(ms_schema(), tables=tables), root))
    for twin in model, model.copy():
        with pytest.raises(opulate.UnsupportedError, match=f"field {old.slot_count} of {table}"):
            twin.save(tmp_path / "m.ms")
    assert not list(tmp_path.iterdir())


def test_saving_onto_the_loaded_file_leaves_the_model_usable(tmp_path):
    path = tmp_path / "m.ms"
    path.write_bytes(EDGES.read_bytes())
    model = opulate.load(path)
    weight = model.node("sobel").inputs[1].data
    before = weight.copy()
    model.rename("edges", "a much longer name, which moves everything in the file")
    model.save(path)
    np.testing.assert_array_equal(weight, before)
    np.testing.assert_array_equal(opulate.load(path).node("sobel").inputs[1].data, before)
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_that_fails_halfway_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "m.ms"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(opulate.FileError, match="No space left"):
        opulate.load(EDGES).save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_model_broken_by_hand_is_not_saved():
    model = opulate.load(EDGES)
    model.subgraphs[0].nodes.reverse()
    with pytest.raises(opulate.ModelError, match="the wrong order"):
        model.to_bytes()


def test_external_data_comes_back_equal_and_replaces_safely(tmp_path):
    builder, path = opulate.Builder(), tmp_path / "m.ms"
    values = np.arange(1000, dtype=np.float32)
    model = builder.finish(y=builder.add("AddFusion", builder.input("x", (1000,)), values))
    model.save(path, external_data=True)
    first = path.read_bytes()
    assert len(first) < values.nbytes
    assert opulate.load(path).to_bytes() == model.to_bytes()

    model.nodes[0].inputs[1].data = -values
    model.save(path, external_data=True)
    Path(tmp_path, "old.ms").write_bytes(first)
    np.testing.assert_array_equal(opulate.load(path).nodes[0].inputs[1].data, -values)
    np.testing.assert_array_equal(opulate.load(tmp_path / "old.ms").nodes[0].inputs[1].data, values)


@pytest.mark.parametrize(
    ("save", "share"),
    [
        (lambda model, path: model.save(path), 0.1),
        (lambda model, path: model.save(path, external_data=True), 0.1),
        (lambda model, path: model.to_bytes(), 1.1),
    ],
)
def test_saving_makes_no_needless_copy_of_the_weights(save, share, tmp_path):
    builder, values = opulate.Builder(), np.ones(1 << 21, np.float32)
    model = builder.finish(y=builder.add("AddFusion", builder.input("x", values.shape), values))
    save(model, tmp_path / "m.ms")  # so that imports are not counted
    tracemalloc.start()
    try:
        save(model, tmp_path / "m.ms")
        assert tracemalloc.get_traced_memory()[1] < share * values.nbytes
    finally:
        tracemalloc.stop()
