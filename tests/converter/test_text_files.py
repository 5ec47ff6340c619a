"""Configuration files and Caffe nets, as editors save them."""

import pytest

import opulate
from opulate.converter.quantize.config import read_config

NET = """name: "网 #1" input: "x" input_shape { dim: 1 dim: 2 }
layer { name: "r" type: "ReLU" bottom: "x" top: "y" }"""


def config(folder, data):
    (folder / "c.cfg").write_bytes(data)
    return read_config(folder / "c.cfg")


def net(folder, data):
    pytest.importorskip("google.protobuf")
    (folder / "n.prototxt").write_bytes(data)
    return opulate.convert(folder / "n.prototxt")


def test_a_config_keeps_its_values_beside_any_comment(tmp_path):
    data = "# 量化\n[ A ] # 量化\nx = 5%#1 # 量化\n  ; 量化\n    Y='c:/b'\n[DEFAULT]\nz=".encode(
        "gbk"
    )
    assert config(tmp_path, data) == {"a": {"x": "5%#1", "y": "c:/b"}, "default": {"z": ""}}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"[a]\nx=M\xf6we", "line 2: byte 0xf6 is not utf-8"),
        (b"[a]\n[b] x", "line 2"),
        (b"[a]\nx=1\nX=2", "'x' in section 'a' already exists"),
        (b"x=1", "no section"),
    ],
)
def test_a_faulty_config_is_named(tmp_path, data, words):
    with pytest.raises(opulate.OpulateError, match=words):
        config(tmp_path, data)


def test_stray_bytes_in_a_net_are_an_error_only_outside_its_comments(tmp_path):
    assert net(tmp_path, b"# M\xf6we's\n" + NET.encode() + b" # \xcd\xf8").name == "网 #1"
    with pytest.raises(opulate.FormatError, match="line 1: byte 0xcd"):
        net(tmp_path, NET.encode("gbk"))


def test_a_net_has_protobufs_octal_and_hexadecimal_numbers(tmp_path):
    text = NET.replace("dim: 1 dim: 2", "dim: 010 dim: 0x1f")
    assert net(tmp_path, text.encode()).inputs[0].shape == (8, 31)


def test_a_deeply_nested_name_is_refused(tmp_path):
    with pytest.raises(opulate.FormatError, match="line 2: blocks are nested"):
        net(tmp_path, (NET + "name {" * 5000 + "}" * 5000).encode())
