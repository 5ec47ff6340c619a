"""Reading and writing whole files, and telling what a file is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from opulate.base.drafts import drafting
from opulate.base.errors import FileError, printable
from opulate.base.guard import allow_replacing, claim_output, note_read, note_write

PathLike: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = PathLike | bytes | bytearray | memoryview
Piece: TypeAlias = bytes | bytearray | memoryview
FileKind: TypeAlias = Literal["ms", "tflite", "onnx", "mindir", "tensorflow", "caffe", "unknown"]

_CIPHERS = {b"\xd8^:\x7f": "AES-GCM", b"\xd9^:\x7f": "AES-CBC", b"\xda^:\x7f": "SM4-CBC"}
_TITLES = {
    "onnx": "an ONNX",
    "tflite": "a TFLite",
    "mindir": "a MindIR",
    "tensorflow": "a TensorFlow",
    "caffe": "a Caffe",
}
_SIZE = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_MINDIR = re.compile(rb"\n[\x01-\x10][ -~]{1,16}\x12\tMindSpore")
_GRAPH_DEF = re.compile(rb"\n%b\n%b[!-~]+\x12[\x01-\x7f][A-Za-z_]" % (_SIZE, _SIZE))
_SAVED_MODEL = re.compile(rb"\x08\x01\x12%b\n" % _SIZE)
_CAFFE_WEIGHTS = re.compile(
    rb"(\n[\x00-\x7f][ -~]*)?(\xa2\x06|[\x12\x1a]%b[\n\x12\x1a\x22])" % _SIZE
)
_CAFFE_LAYER = re.compile(rb"\blayers?\s*(:\s*)?[{<]")
_TEXT_NODE = re.compile(rb"\s*node\s*\{")
_PYTORCH_ENTRY = re.compile(rb"/(data\.pkl|data/|archive_format|models/|version)")
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x19]")

HOW_TO_FREEZE = (
    "this is a TensorFlow SavedModel. Give its folder where TensorFlow is, or freeze it:\n"
    "  from tensorflow.python.framework.convert_to_constants import "
    "convert_variables_to_constants_v2\n"
    "  model = tf.saved_model.load(FOLDER)\n"
    '  frozen = convert_variables_to_constants_v2(model.signatures["serving_default"])\n'
    '  tf.io.write_graph(frozen.graph, ".", "frozen.pb", as_text=False)'
)


def read_source(source: Source) -> tuple[bytes, Path | None]:
    """The bytes of `source`, and its path if it has one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    if not isinstance(source, str | os.PathLike):
        raise FileError(f"expected a path or bytes, found {type(source).__name__}")
    path = Path(source)
    note_read(path)
    try:
        # Read, not mapped: a mapped file that someone truncates kills the process.
        return path.read_bytes(), path
    except (OSError, ValueError, MemoryError) as error:
        raise FileError(f"{printable(str(path))}: cannot read it: {_reason(error)}") from error


def write_atomically(
    path: PathLike,
    data: bytes | Iterable[Piece],
    *,
    like: Path | None = None,
    is_cache: bool = False,
) -> None:
    """Put `data` at `path`, or where its link leads, whole; or leave what was there.

    The file gets the permissions of `like` if that exists, or else keeps its own. An entry of a
    cache is private, replaces a link rather than follow it, and is not synced to the disk.
    """
    path, pieces = Path(path), [data] if isinstance(data, Piece) else data
    try:
        note_write(path)
        if is_cache:
            with drafting(path, None, 0o600) as file:
                file.writelines(pieces)
        elif path.exists() and not path.is_file():
            with path.open("wb") as file:  # a device or a pipe is written to, never replaced
                file.writelines(pieces)
        else:
            like = next((known for known in (like, path) if known and known.is_file()), None)
            with drafting(real_path(path), like, 0o666) as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
    except (OSError, ValueError) as error:
        raise FileError(f"{printable(str(path))}: cannot write it: {_reason(error)}") from error


@contextmanager
def with_companion(path: Path, name: str, data: bytes | Iterable[Piece]) -> Iterator[Path]:
    """Write the file `name` for the block, which writes the file at `path` that refers to it.

    The companion lies beside the real file, is as private, and is taken back if the block fails.
    The caller sees to it that `name` is free, or is meant to hold these very bytes.
    """
    claim_output(path)
    companion = beside(path, name)
    is_new = not os.path.lexists(companion)
    allow_replacing(companion)
    write_atomically(companion, data, like=path)
    try:
        yield companion
    except Exception:  # not Ctrl-C, which may come when the block's file is already in place
        if is_new:
            companion.unlink(missing_ok=True)
        raise


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this raises no RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def beside(path: Path, name: str) -> Path:
    """The file `name` in the folder that really holds the file at `path`."""
    return (real_path(path) if path.is_symlink() else path).parent / name


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def file_kind(data: bytes) -> FileKind:
    """The model format that `data` starts like."""
    if _MINDIR.match(data):
        return "mindir"
    if _GRAPH_DEF.match(data):
        return "tensorflow"
    if _SAVED_MODEL.match(data):
        return "unknown"
    if data[4:8] == b"MSL2" or is_v0(data):
        return "ms"
    if data[4:8] == b"TFL3":
        return "tflite"
    # A ModelProto opens with a small ir_version, then the tag of another of its fields.
    if len(data) > 2 and data[0] == 0x08 and 0 < data[1] < 64 and data[2] in b"\x12\x1a\x22(2:B":
        return "onnx"
    text = data[: 1 << 16].replace(b"\0", b"")  # as which UTF-16 will do
    if _CAFFE_LAYER.search(text) and not _BINARY.search(text[:16]):
        return "caffe"
    return "unknown"


def describe_foreign(data: bytes) -> str:
    """What a file that is no MSL2 model seems to be, and what to do about it."""
    if title := _TITLES.get(file_kind(data)):
        return f"this is {title} model, not a .ms file; convert it with `opulate convert`"
    if reason := why_unreadable(data):
        return reason
    if (found := data.find(b"MSL2")) > 4:
        return f"the file is damaged: the MSL2 identifier is at byte {found} instead of byte 4"
    return f"not a .ms model: expected the identifier MSL2 at byte 4, found {data[4:8]!r}"


def why_unreadable(data: bytes) -> str | None:
    """What to do about a file that is known, but that opulate neither loads nor converts."""
    if _SAVED_MODEL.match(data):
        return HOW_TO_FREEZE
    if _TEXT_NODE.match(data):
        return "this is a TensorFlow graph as text; write it again with as_text=False"
    if _CAFFE_WEIGHTS.match(data):
        return "these seem to be a Caffe net's weights; convert its .prototxt, which finds them"
    if data.startswith(b"PK\x03\x04") and _PYTORCH_ENTRY.search(data[:1024]):
        return (
            "this seems to be a PyTorch archive, which can run code when it is loaded. If you "
            "trust it and torch.export.save wrote it, name it NAME.pt2; or else load the module "
            "yourself, and call opulate.convert(module, example_inputs=...)"
        )
    if not data:
        return "the file is empty"
    if cipher := _CIPHERS.get(data[:4]):
        return (
            f"this model is encrypted ({cipher}), and opulate does not decrypt; convert the "
            "source model again without encryption"
        )
    if data.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the real file with `git lfs pull`"
    return None


def is_v0(data: bytes) -> bool:
    """Whether `data` starts like a .ms file from before MSL2. The oldest have no identifier."""
    return data[4:8] == b"MSL1" or (not data[4:8].isalnum() and _starts_like_a_flatbuffer(data))


def _starts_like_a_flatbuffer(data: bytes) -> bool:
    root = int.from_bytes(data[:4], "little")
    vtable = root - int.from_bytes(data[root : root + 4], "little", signed=True)
    vtable_size = int.from_bytes(data[vtable : vtable + 2], "little")
    return 4 <= vtable < root < len(data) - 4 and 4 <= vtable_size <= root - vtable


def folders_of(path: Path | None) -> list[Path]:
    """Where the files that go with `path` may be: beside the real file, or beside a link to it."""
    return [real_path(path).parent, path.parent] if path else []


def file_within(folders: Sequence[Path], location: str) -> Path:
    """The file that a model names, which neither path nor link may lead out of its `folders`."""
    try:
        roots = [folder.resolve() for folder in folders]
        paths = [(root / location).resolve() for root in roots]
        inside = [path for path in paths if any(map(path.is_relative_to, roots))]
        found = next(filter(Path.is_file, inside), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise FileError(f"external data {location!r}: {_reason(error)}") from error
    if Path(location).is_absolute() or not (found or inside == paths):
        raise FileError(f"external data {location!r} is outside the model's folder")
    if not found:
        raise FileError(f"external data {location!r}: there is no such file beside the model")
    return found
