"""`SampleFiles`: the files that hold typical inputs, read one at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np

from opulate.base.errors import InputError, located
from opulate.base.files import PathLike, read_source
from opulate.graph.io.arrays import decode_arrays
from opulate.inputs import images
from opulate.inputs.arrays import files_in, gather_inputs, split_source
from opulate.registry import TensorSpec
from opulate.runtime.feeds import bind_inputs
from opulate.schema.dtypes import Array, Shape

_Row: TypeAlias = tuple[Path, ...]
"""A file for each of the model's inputs, or one .npz file for them all."""


@dataclass(frozen=True)
class SampleFiles:
    """Where typical inputs are: for each of the model's inputs, a folder or a file."""

    places: PathLike | Sequence[str] = ()
    """A path, or one for each input as "[NAME=]PATH"."""
    image: images.ImageOptions = field(default_factory=images.ImageOptions)
    limit: int | None = None
    resized: tuple[int, int] | None = None
    """The height and width that an image takes before its centre is cut out."""
    has_nhwc_bytes: bool = False
    """Whether raw files are NHWC although the model takes NCHW."""

    def read(
        self, specs: Mapping[str, TensorSpec], needed: Mapping[str, TensorSpec]
    ) -> Sequence[list[Array]]:
        """The files give all of `specs`, or just those that are `needed`."""
        is_one = isinstance(self.places, str | os.PathLike)
        places = map(str, [self.places] if is_one else cast(Any, self.places))
        named = [split_source(place, specs) for place in places]
        first = self._files(named[0][1])[0]
        if len(needed) < len(specs):
            arrays = decode_arrays(read_source(first)[0]) if first.suffix == ".npz" else named
            specs = needed if max(len(arrays), len(named)) == len(needed) else specs
        rows = self._rows(named, specs)
        return _Samples(rows, functools.partial(self._samples, specs), self.limit)

    def _rows(
        self, named: Sequence[tuple[str | None, Path]], specs: Mapping[str, TensorSpec]
    ) -> list[_Row]:
        if len(named) == 1 and named[0][0] is None:
            return [(file,) for file in self._files(named[0][1])]
        free = iter([name for name in specs if name not in dict(named)])
        paths = {name or next(free, ""): path for name, path in named}
        if paths.keys() != specs.keys():
            raise InputError(f"calibration needs one folder or file for each of {list(specs)}")
        columns = [self._files(paths[name]) for name in specs]
        if len(counts := {len(column) for column in columns}) > 1:
            raise InputError(f"the inputs' calibration folders hold {sorted(counts)} files")
        return list(zip(*columns, strict=True))

    def _files(self, path: Path) -> list[Path]:
        return files_in(path)[: self.limit] if path.is_dir() else [path]

    def _samples(self, specs: Mapping[str, TensorSpec], row: _Row) -> list[list[Array]]:
        if len(row) == len(specs):
            arrays = list(map(self._array, row, specs, specs.values()))
        else:
            arrays = list(self._gather(specs, str(row[0])).values())
        samples = [arrays] if all(map(_is_image, row)) else unstacked(arrays, specs)
        with located("calibration"):
            return [list(bind_inputs(specs, sample)) for sample in samples]

    def _gather(self, specs: Mapping[str, TensorSpec], source: str) -> dict[str, Array]:
        return gather_inputs(specs, [source], image=replace(self.image, needs_scale=True))

    def _array(self, path: Path, name: str, spec: TensorSpec) -> Array:
        def read(shape: Shape) -> Array:
            wanted = {name: TensorSpec(shape, spec.dtype, quant=spec.quant)}
            return self._gather(wanted, f"{name}={path}")[name]

        if spec.ndim == 4 and self.has_nhwc_bytes and path.suffix.lower() == ".bin":
            return read(tuple(spec.shape[axis] for axis in (0, 2, 3, 1))).transpose(0, 3, 1, 2)
        if spec.ndim != 4 or not self.resized or not _is_image(path):
            return read(spec.shape)
        first = 1 if spec.shape[3] in (1, 3, 4) else 2
        whole = read((*spec.shape[:first], *self.resized, *spec.shape[first + 2 :]))
        for axis, size in enumerate(self.resized, first):
            kept = size if spec.shape[axis] < 0 else spec.shape[axis]
            if kept > size:
                raise InputError(f"images resized to {list(self.resized)} cannot fill {spec}")
            whole = whole.take(np.arange(kept) + (size - kept) // 2, axis)
        return whole


class _Samples(Sequence[list[Array]]):
    """The samples in some rows of files, of which only the latest row is in memory."""

    def __init__(
        self, rows: list[_Row], read: Callable[[_Row], list[list[Array]]], limit: int | None
    ) -> None:
        self._read = functools.lru_cache(maxsize=1)(read)
        self._places = [
            (row, index)
            for row in rows
            for index in range(1 if all(map(_is_image, row)) else len(self._read(row)))
        ][:limit]
        if not self._places:
            raise InputError("the calibration files hold no samples")
        self._read(rows[0])  # so that a missing scale is told before any long work

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return [self[position] for position in range(len(self))[which]]
        row, index = self._places[which]
        return self._read(row)[index]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def unstacked(arrays: list[Array], specs: Mapping[str, TensorSpec]) -> list[list[Array]]:
    """The samples in `arrays`, which may hold several along a new axis or a batch axis of 1."""
    pairs = list(zip(arrays, specs.values(), strict=True))
    if len({x.shape[:1] for x in arrays}) == 1:
        if all(x.ndim == spec.ndim + 1 for x, spec in pairs):
            return [list(row) for row in zip(*arrays, strict=True)]
        if all(x.ndim == spec.ndim and spec.shape[:1] in ((1,), (-1,)) for x, spec in pairs):
            return [[x[i : i + 1] for x in arrays] for i in range(len(arrays[0]))]
    return [arrays]
