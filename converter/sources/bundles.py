"""Sources that hold a model: a SavedModel's folder, and a MediaPipe .task, which is a zip."""

from __future__ import annotations

import importlib
import importlib.util
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from opulate.base.errors import FormatError, InputError, printable
from opulate.base.files import HOW_TO_FREEZE
from opulate.base.limits import current_limits


def is_saved_model(source: object) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and os.path.isfile(Path(source, "saved_model.pb"))  # type: ignore[arg-type] # noqa: PTH113 (it never raises)


def frozen(folder: Path, signature: str | None) -> tuple[bytes, list[str]]:
    """One signature as a frozen graph, and the names of its outputs there."""
    if importlib.util.find_spec("tensorflow") is None:
        raise FormatError(HOW_TO_FREEZE)
    tf = importlib.import_module("tensorflow")
    constants = importlib.import_module("tensorflow.python.framework.convert_to_constants")
    try:
        model = tf.saved_model.load(str(folder))
        function = model.signatures[_chosen(list(model.signatures), signature, "signature")]
        result = constants.convert_variables_to_constants_v2(function, lower_control_flow=False)
    except InputError:
        raise
    except Exception as error:  # TensorFlow's share no base class
        raise FormatError(f"TensorFlow cannot freeze it: {printable(str(error)[:300])}") from error
    graph, names = result.graph.as_graph_def(), []
    taken = {node.name for node in graph.node}
    for key, y in zip(sorted(function.structured_outputs), result.outputs, strict=False):
        names.append(y.name if key in taken else key)
        if key not in taken:
            node = graph.node.add(name=key, op="Identity", input=[y.name])
            node.attr["T"].type = y.dtype.as_datatype_enum
    return graph.SerializeToString(), names


def is_task(data: bytes) -> bool:
    """MediaPipe puts zeros in front, to align the models."""
    return data[:8].lstrip(b"\0").startswith(b"PK\x03\x04") and b".t" in data[-4096:]


def model_in_task(data: bytes, name: str | None) -> bytes | None:
    try:
        models = dict(_members(data, nesting=2))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise FormatError(f"the archive is damaged: {error}") from error
    wanted = name and name.removesuffix(".tflite")
    return models[_chosen(list(models), wanted, "model")] if models else None


def _members(data: bytes, nesting: int) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        growth = sum(file.file_size for file in archive.infolist()) - len(data)
        current_limits().check("max_decompressed_bytes", growth, "the growth of the archive")
        for name in archive.namelist():
            stem, _, suffix = name.rpartition(".")
            if suffix == "tflite":
                yield stem, archive.read(name)
            elif suffix == "task" and nesting > 1:
                inner = _members(archive.read(name), nesting - 1)
                yield from ((f"{stem}/{key}", model) for key, model in inner)


def _chosen(names: list[str], wanted: str | None, what: str) -> str:
    names = [name for name in names if name != "__saved_model_init_op"]
    wanted = wanted or (names[0] if len(names) == 1 else "serving_default")
    if wanted not in names:
        raise InputError(f"choose a {what} with signature (--signature); it has {names}")
    return wanted
