"""`Shelf`: arrays by key, with the large ones in a temporary file."""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from opulate.base.errors import FileError
from opulate.schema.dtypes import Array, DType, Shape

_MOST_BYTES_HELD = 64 << 20


class _Place(NamedTuple):
    offset: int
    shape: Shape
    dtype: DType


class Shelf(MutableMapping[str, Array]):
    """The first arrays stay in memory, so a small model touches no file."""

    def __init__(self) -> None:
        self._items: dict[str, Array | _Place] = {}
        self._held = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the shelf)
        weakref.finalize(self, file.close)
        return file

    def shape(self, key: str) -> Shape:
        return self._items[key].shape

    def dtype(self, key: str) -> DType:
        return self._items[key].dtype

    def __setitem__(self, key: str, value: Array) -> None:
        if (
            self._held + value.nbytes <= _MOST_BYTES_HELD
            or value.dtype.hasobject
            or value.size < 64
        ):
            self._items[key] = value
            self._held += value.nbytes
            return
        try:
            self._items[key] = _Place(self._file.seek(0, os.SEEK_END), value.shape, value.dtype)
            self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise FileError(f"cannot keep tensors in {tempfile.gettempdir()}: {error}") from error

    def __getitem__(self, key: str) -> Array:
        if not isinstance(place := self._items[key], _Place):
            return place
        self._file.seek(place.offset)
        data = self._file.read(math.prod(place.shape) * place.dtype.itemsize)
        return np.frombuffer(data, place.dtype).reshape(place.shape)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
