import os
import sys

import numpy as np
import onnx
import pytest

import opulate
from opulate.base import drafts
from opulate.base.errors import printable
from opulate.base.files import file_within, write_atomically
from opulate.schema import ms_schema, write
from support.command import python

EMPTY = write(ms_schema(), {"name": "net"})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        (onnx.ModelProto(ir_version=8, producer_name="x").SerializeToString(), "an ONNX model"),
        (EMPTY.replace(b"MSL2", b"TFL3"), "a TFLite model"),
        (EMPTY.replace(b"MSL2", bytes(4)), "from before MSL2"),
        (bytes(100) + EMPTY, "damaged: the MSL2 identifier is at byte 104"),
        (bytes.fromhex("d85e3a7f") + bytes(range(60)), r"encrypted \(AES-GCM"),
        (bytes.fromhex("d95e3a7f") + bytes(range(60)), r"encrypted \(AES-CBC"),
        (bytes.fromhex("da5e3a7f") + bytes(range(60)), r"encrypted \(SM4-CBC"),
        (b"<!doctype html><title>404</title>", "not a .ms model"),
    ],
)
def test_other_files_are_named_for_what_they_are(data, words, tmp_path):
    (tmp_path / "net.ms").write_bytes(data)
    with pytest.raises(opulate.FormatError, match=rf"net\.ms: .*{words}"):
        opulate.load(tmp_path / "net.ms")


@pytest.mark.parametrize("source", ["no-such-file.ms", ".", "nul\0.ms", 7, None])
def test_what_cannot_be_read_is_a_file_error(source):
    with pytest.raises(opulate.FileError):
        opulate.load(source)


@pytest.mark.usefixtures("_either_draft")
def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "net.ms"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(opulate.FileError, match="No space left"):
        write_atomically(path, b"new")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("net.ms", b"old")]


def test_a_write_keeps_the_mode_and_follows_a_link(tmp_path):
    real, link = tmp_path / "real.ms", tmp_path / "link.ms"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes()) == (True, b"new")
    assert real.stat().st_mode & 0o777 == 0o640


def heavy_model():
    builder = opulate.Builder()
    return builder.finish(builder.input("x", (300,)) + np.arange(300.0))


@pytest.fixture(params=["unnamed", "named"])
def _either_draft(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(drafts, "_takes_unnamed_files", lambda folder: False)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
@pytest.mark.usefixtures("_either_draft")
def test_the_drafts_and_weights_of_a_private_model_are_private(tmp_path, monkeypatch):
    path, modes = tmp_path / "net.ms", []
    path.touch(0o600)
    monkeypatch.setattr("os.fsync", lambda draft: modes.append(os.fstat(draft).st_mode))
    heavy_model().save(path, external_data=True)
    modes += [file.stat().st_mode for file in tmp_path.iterdir()]
    assert [mode & 0o777 for mode in modes] == [0o600] * 4


def test_a_killed_write_leaves_nothing(tmp_path):
    if sys.platform != "linux" or not drafts._takes_unnamed_files(tmp_path):
        pytest.skip("needs O_TMPFILE")
    script = """import os, sys
from opulate.base.files import write_atomically
os.fsync = lambda draft: os.kill(os.getpid(), 9)
write_atomically(sys.argv[1], b"new")"""
    (path := tmp_path / "net.ms").write_bytes(b"old")
    assert python("-c", script, path).code == -9
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("net.ms", b"old")]


def test_a_write_clears_away_only_abandoned_drafts(tmp_path):
    abandoned, live = (tmp_path / f".opulate-{digit * 16}.tmp" for digit in "01")
    for path in abandoned, live, (other := tmp_path / ".other.tmp"):
        path.touch()
    for path in abandoned, other:
        os.utime(path, (0, 0))
    write_atomically(tmp_path / "net.ms", b"new")
    assert set(tmp_path.iterdir()) == {live, other, tmp_path / "net.ms"}


def test_a_model_saved_through_a_link_loads_by_either_name(tmp_path):
    (tmp_path / "store").mkdir()
    real, link, model = tmp_path / "store/real.ms", tmp_path / "link.ms", heavy_model()
    link.symlink_to(real)
    model.save(link, external_data=True)
    assert opulate.load(real).to_bytes() == opulate.load(link).to_bytes() == model.to_bytes()
    (weights,) = real.parent.glob("real.*.msw")
    weights.rename(tmp_path / weights.name)
    assert opulate.load(link).to_bytes() == model.to_bytes()


def test_damaged_weights_are_refused_and_a_save_mends_them(tmp_path):
    path, model = tmp_path / "net.ms", heavy_model()
    model.save(path, external_data=True)
    (weights,) = tmp_path.glob("*.msw")
    data = bytearray(weights.read_bytes())
    data[5000] ^= 1
    weights.write_bytes(data)
    with pytest.raises(opulate.FileError, match=r"msw' is damaged"):
        opulate.load(path)
    model.save(path, external_data=True)
    assert opulate.load(path).to_bytes() == model.to_bytes()


def test_external_files_stay_in_the_folder(tmp_path):
    folder, secret = tmp_path / "model", tmp_path / "secret"
    folder.mkdir()
    secret.write_bytes(b"")
    (folder / "link").symlink_to(secret)
    (folder / "weights").write_bytes(b"")
    assert file_within([folder], "weights") == (folder / "weights").resolve()
    for location in ("../secret", str(secret), "link"):
        with pytest.raises(opulate.FileError, match="outside the model's folder"):
            file_within([folder], location)


def test_control_characters_are_spelled_out():
    assert printable("名前 a\x1b[2J\n\u202e") == r"名前 a\x1b[2J\n\u202e"
