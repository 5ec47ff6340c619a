"""Constants whose bytes are in another file beside the model."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opulate.base.errors import FileError, ModelError
from opulate.base.files import Piece, file_within, read_source, real_path, with_companion
from opulate.base.limits import current_limits
from opulate.schema import Record
from opulate.schema.dtypes import Array

_HEADER = (0x12345678).to_bytes(4, "little").ljust(4096, b"\0")
_ALIGNMENT = 64
_HASH_DIGITS = 16
_HASHED_NAME = re.compile(rf"\.([0-9a-f]{{{_HASH_DIGITS}}})\.msw\Z")


@contextmanager
def moved_out(tensors: Sequence[Record], model_path: Path) -> Iterator[None]:
    """Put the data of `tensors` in a .msw file, for a block that writes the model."""
    if not tensors:
        yield
        return
    chunks: list[Piece] = [_HEADER]
    size = len(_HEADER)
    for record in tensors:
        data = record.pop("data")
        record["externalData"] = [{"offset": size, "length": data.size}]
        chunks += [data.data, bytes(-data.size % _ALIGNMENT)]
        size += data.size + len(chunks[-1])
    # Named by content, so that a model that is being replaced never meets the new weights.
    location = f"{real_path(model_path).stem}.{_hash(chunks)}.msw"
    for record in tensors:
        record["externalData"][0]["location"] = location
    with with_companion(model_path, location, chunks):
        yield


def _hash(chunks: Iterable[Piece]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:_HASH_DIGITS]


class ExternalFiles:
    """The data files of one model, each read and checked once."""

    def __init__(self, *folders: Path | None) -> None:
        self.folders = [folder for folder in folders if folder]
        self.damaged: set[Path] = set()
        self.contents: dict[Path, bytes] = {}
        self.referred: Counter[Path] = Counter()

    def read(self, entries: Sequence[Record]) -> Array:
        if len(entries) != 1:
            raise ModelError(f"expected one entry of external data, found {len(entries)}")
        location, offset, length = (entries[0][key] for key in ("location", "offset", "length"))
        if not self.folders:
            raise FileError(f"its data is in the file {location!r}, so load the model by its path")
        path = file_within(self.folders, location or "")
        if path not in self.contents:
            self.contents[path] = read_source(path)[0]
            named = _HASHED_NAME.search(location)
            if named and named[1] != _hash([self.contents[path]]):
                self.damaged.add(path)
        if path in self.damaged:
            raise FileError(
                f"{location!r} is damaged: its bytes do not have the hash in its name; "
                "copy it again from where the model came"
            )
        data = self.contents[path]
        end = len(data) if length == -1 else offset + length
        if not 0 <= offset <= end <= len(data):
            raise FileError(
                f"its data is bytes {offset} to {end} of {location!r}, which has {len(data)}"
            )
        self.referred[path] += end - offset
        times = self.referred[path] // max(len(data), 1)
        current_limits().check("max_aliasing", times, f"how often tensors cover {location!r}")
        return np.frombuffer(data, np.uint8)[offset:end]
