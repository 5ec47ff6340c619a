"""Constants whose bytes are in another file beside the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opulate.schema import Record
from opulate.schema.dtypes import Array
from opulate.schema.errors import FileError, ModelError
from opulate.schema.files import file_within, read_source
from opulate.schema.limits import current_limits


class ExternalFiles:
    """The data files of one model, each read once."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.contents: dict[Path, bytes] = {}
        self.referred: Counter[Path] = Counter()

    def read(self, entries: Sequence[Record]) -> Array:
        if len(entries) != 1:
            raise ModelError(f"expected one entry of external data, found {len(entries)}")
        location, offset, length = (entries[0][key] for key in ("location", "offset", "length"))
        if self.folder is None:
            raise FileError(f"its data is in the file {location!r}, so load the model by its path")
        path = file_within(self.folder, location or "")
        if path not in self.contents:
            self.contents[path] = read_source(path)[0]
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
