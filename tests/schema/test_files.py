import onnx
import pytest

import opulate
from opulate.schema import ms_schema, write
from opulate.schema.errors import printable
from opulate.schema.files import file_within, write_atomically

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
