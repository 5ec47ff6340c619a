"""Labels and the source's metadata, for which a .ms file has no field: a JSON file beside it."""

from __future__ import annotations

import json
import os
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import pydantic

from opulate.base.errors import FormatError, printable
from opulate.base.files import Piece, beside, read_source, real_path, write_atomically
from opulate.base.guard import allow_replacing
from opulate.graph.structure import Structure


class _Document(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(defer_build=True)

    format_version: Literal[1]
    crc32: int
    """That of the model's file, so that another model of the same name does not get these."""
    labels: list[str]
    metadata: dict[str, str]


def write_metadata(model: Structure, path: Path, pieces: Iterable[Piece]) -> None:
    """`pieces` have been written to `path`."""
    if not (model.labels or model.metadata) or not path.is_file():
        return
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    document = _Document(format_version=1, crc32=crc, labels=model.labels, metadata=model.metadata)
    text = json.dumps(document.model_dump(), indent=1, ensure_ascii=False)
    allow_replacing(_path_for(path))
    write_atomically(_path_for(path), text.encode(errors="backslashreplace"), like=path)


def read_metadata(model: Structure, path: Path, data: bytes) -> None:
    """`data` has been read from `path`."""
    if not os.path.isfile(file := _path_for(path)):  # noqa: PTH113 (it never raises)
        return
    try:
        document = _Document.model_validate(json.loads(read_source(file)[0]))
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise FormatError(
            f"{printable(file.name)} is damaged; mend or remove it: {reason}"
        ) from None
    if document.crc32 == zlib.crc32(data):
        model.labels, model.metadata = document.labels, document.metadata
    else:
        warnings.warn(f"{printable(str(file))} is for another model, and is ignored", stacklevel=5)


def _path_for(path: Path) -> Path:
    return beside(path, f"{real_path(path).name}.meta.json")
