from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opulate
from opulate import FileError, LimitError, Model, ModelError, Node, QuantParam, Tensor
from opulate.graph.io.encode import model_record
from opulate.graph.quantization import channel_axis
from opulate.schema import ms_schema, write

Q = np.array([[1, 2, 3], [4, 5, 6], [7, 8, 9]], np.int8)
ENTRIES = [
    QuantParam(0.5, 1, var_corr=2, mean_corr=0.25),
    QuantParam(2, -1, var_corr=11, mean_corr=-1),
    QuantParam(1, 0, var_corr=-1),
]


def as_read(weight, quant_type="QUANT_WEIGHT", version="MindSpore Lite 2.0.0", **attrs):
    """The floats that a product with the identity matrix sees."""
    x, y = Tensor("x", (3, 3)), Tensor("y")
    model = Model([x], [y], [Node("MatMulFusion", [x, weight], [y], attrs, quant_type=quant_type)])
    model.version = version
    return opulate.Session(opulate.load(model.to_bytes()), "numpy").run([np.eye(3)])["y"]


def test_one_entry_ignores_its_corrections():
    assert_array_equal(as_read(Tensor.constant(Q, quant=ENTRIES[:1])), (Q - 1) * 0.5)


@pytest.mark.parametrize("version", ["MindSpore Lite 2.0.0", "MindSpore Lite 1.5.0", None])
def test_channels_are_corrected_unless_the_gain_is_out_of_range(version):
    columns = np.stack([(Q[:, 0] - 1) * 0.5 * 2 + 0.25, (Q[:, 1] + 1) * 2 - 1, Q[:, 2]], axis=1)
    assert_allclose(as_read(Tensor.constant(Q, quant=ENTRIES), version=version), columns)
    transposed = Tensor.constant(Q.T, quant=ENTRIES)
    assert_allclose(as_read(transposed, version=version, transpose_b=True), columns)


@pytest.mark.parametrize(
    ("version", "shape", "axis"),
    [
        ("MindSpore Lite 2.0.0", (3, 1, 1, 3), 3),
        ("MindSpore Lite 1.10.1", (3, 1, 1, 3), 3),
        ("MindSpore Lite 1.7.0", (3, 1, 1, 3), 0),
        (None, (2, 1, 1, 3), 3),
        (None, (3, 1, 1, 2), 0),
    ],
)
def test_the_axis_of_a_deconvolution_goes_by_version(version, shape, axis):
    weight = Tensor.constant(np.ones(shape, np.int8), quant=ENTRIES)
    attrs = {"stride": (1, 1), "dilation": (1, 1), "group": 1}
    node = Node("Conv2dTransposeFusion", [Tensor(), weight], [Tensor()], attrs)
    assert channel_axis(node, 1, version) == axis


def test_entries_must_match_an_axis():
    with pytest.raises(ModelError, match="2 quantisation entries"):
        as_read(Tensor.constant(Q, quant=ENTRIES[:2]))


def test_only_early_files_mark_the_entries_instead_of_the_node():
    weight = Tensor.constant(Q, quant=[QuantParam(0.5, inited=True)])
    assert_array_equal(as_read(weight, "QUANT_NONE", "MindSpore Lite 1.2.0"), Q * 0.5)
    with pytest.raises(ModelError, match="int8"):
        as_read(weight, "QUANT_NONE")


def test_float16_is_widened():
    found = as_read(Tensor.constant(Q.astype(np.float16) / 7), "QUANT_NONE")
    assert_array_equal(found, (Q.astype(np.float16) / 7).astype(np.float32), strict=True)


def test_clusters():
    weight = Tensor.constant((Q - 9) * np.int8(16))
    clusters = np.linspace(-1, 1, 256, dtype=np.float32)
    weight.stored = replace(weight.stored, clusters=clusters)
    assert_array_equal(as_read(weight), clusters[(Q.astype(int) - 9) * 16 + 128])
    weight.stored = replace(weight.stored, clusters=clusters[:100])
    with pytest.raises(ModelError, match="cluster"):
        as_read(weight)


@pytest.fixture
def with_external(tmp_path):
    """Writes a model whose weights are elsewhere, beside one data file and below another."""
    folder = tmp_path / "model"
    folder.mkdir()
    for path in folder / "inside.bin", tmp_path / "outside.bin":
        path.write_bytes(np.arange(3, dtype="<f4").tobytes())

    def make(location, offset=4, length=8, count=1):
        weights, y = [Tensor.constant([0.0, 0.0]) for _ in range(count)], Tensor("y")
        root = model_record(Model([], [y], [Node("Concat", weights, [y])]))
        for record in root["allTensors"]:
            if record.pop("data", None) is not None:
                record["externalData"] = [
                    {"location": location, "offset": offset, "length": length}
                ]
        (folder / "m.ms").write_bytes(write(ms_schema(), root))
        return folder / "m.ms"

    return make


def test_external_data(with_external):
    path = with_external("inside.bin")
    assert opulate.Session(opulate.load(path), "numpy").run([])["y"].tolist() == [1, 2]
    with pytest.raises(FileError, match="by its path"):
        opulate.load(path.read_bytes())


def test_external_data_stays_in_the_folder(with_external, tmp_path):
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)
    for location in "../outside.bin", str(tmp_path / "outside.bin"), "link.bin", "up/outside.bin":
        with pytest.raises(FileError, match="outside the model's folder"):
            opulate.load(with_external(location))


@pytest.mark.parametrize(("offset", "length"), [(8, 8), (-4, 8), (4, -8), (2**62, 2**62)])
def test_external_data_stays_in_its_file(with_external, offset, length):
    with pytest.raises(FileError, match="which has 12"):
        opulate.load(with_external("inside.bin", offset, length))


def test_tensors_cannot_share_external_bytes_without_bound(with_external):
    with pytest.raises(LimitError, match="max_aliasing"):
        opulate.load(with_external("inside.bin", count=20))
