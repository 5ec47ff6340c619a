"""`Samples`: typical inputs of a model, from any source, of which one is in memory at a time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from opulate.base.errors import InputError, located
from opulate.base.files import PathLike
from opulate.converter.checking.compare.shelf import Shelf
from opulate.converter.quantize.folders import SampleFiles, unstacked
from opulate.graph import Model
from opulate.graph.state import first_value, first_values, growing_axes
from opulate.inputs.arrays import input_specs
from opulate.registry import TensorSpec
from opulate.runtime.feeds import Feeds, bind_inputs, in_order
from opulate.schema.dtypes import FLOAT32, Array

T = TypeVar("T")

SampleSource: TypeAlias = Iterable[Feeds] | Array | Mapping[str, Array] | PathLike | SampleFiles
"""Samples as `Session.run` takes them; arrays that hold many; or a folder or a file of them."""
Progress: TypeAlias = Callable[[Any], Iterable[Any]]
"""Wraps each `Stage` of long work, as `tqdm` does."""

_HELD_OUT_SHARE = 5
_MOST_HELD_OUT = 64


@dataclass(frozen=True)
class Stage(Generic[T]):
    """The items of one long loop."""

    description: str
    items: Sequence[T]

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __contains__(self, item: object) -> bool:
        return item in self.items


class Samples(Sequence[dict[str, Array]]):
    """Each sample is checked as it is read. A key/value cache that it leaves out is empty."""

    def __init__(self, read: Callable[[int], dict[str, Array]], indices: Sequence[int]) -> None:
        self._read, self._indices = read, indices

    @classmethod
    def of(cls, source: SampleSource, model: Model) -> Samples:
        if isinstance(source, Samples):
            return source
        specs = input_specs(model)
        axes = {x: axis for (x, _), axis in growing_axes(model).items()}
        caches = {name: axes[x] for name, x in zip(specs, model.inputs, strict=True) if x in axes}
        needed = {
            n: s for n, s in specs.items() if n not in caches and n not in first_values(specs)
        }

        def checked(index: int, feeds: Feeds) -> dict[str, Array]:
            count = len(feeds) if isinstance(feeds, Mapping | list | tuple) else 1
            given = needed if count == len(needed) else specs
            with located(f"sample {index}"):
                arrays = dict(zip(given, bind_inputs(given, feeds), strict=True))
                for name, values in arrays.items():
                    if values.dtype == FLOAT32 and not np.isfinite(values).all():
                        raise InputError(f"input {name!r} holds a NaN or an infinity")
            batch = next((len(values) for values in arrays.values() if values.ndim), 1)
            return {
                name: first_value(specs[name], axis, batch) for name, axis in caches.items()
            } | arrays

        listed = _listed(source, specs, needed)
        if listed is None:
            listed = _spooled(itertools.starmap(checked, enumerate(source)))  # type: ignore[arg-type]
        if not len(listed):
            raise InputError("quantising needs at least one sample of the model's inputs")
        return cls(lambda index: checked(index, listed[index]), range(len(listed)))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, which: Any) -> Any:
        chosen = self._indices[which]
        return Samples(self._read, chosen) if isinstance(which, slice) else self._read(chosen)

    def spread(self, most: int) -> Samples:
        """Up to so many, from all over: a folder's first files may be of one class."""
        return Samples(self._read, self._indices[:: -(-len(self) // most)])

    def split(self) -> tuple[Samples, Samples | None]:
        """Samples to calibrate on, and others to measure on, unless there are too few for that."""
        step = max(_HELD_OUT_SHARE, len(self) // _MOST_HELD_OUT)
        held = self._indices[step - 1 :: step]
        kept = sorted({*self._indices} - {*held})
        return Samples(self._read, kept), Samples(self._read, held) if held else None


def _listed(
    source: SampleSource, specs: Mapping[str, TensorSpec], needed: Mapping[str, TensorSpec]
) -> Sequence[Feeds] | None:
    """None for a source that can only be iterated."""
    if isinstance(source, str | os.PathLike):
        source = SampleFiles(source)
    if isinstance(source, SampleFiles):
        return source.read(specs, needed)
    if isinstance(source, np.ndarray | Mapping):
        given = specs if isinstance(source, Mapping) and len(source) == len(specs) else needed
        with located("the samples"):
            return unstacked(list(map(np.asarray, in_order(given, source))), given)
    if not isinstance(source, Iterable):
        raise InputError(f"expected samples or a path, found {type(source).__name__}")
    return source if isinstance(source, Sequence) else None


def _spooled(samples: Iterable[dict[str, Array]]) -> Samples:
    """`samples` for several passes. All but the first few wait in a temporary file."""
    shelf, names = Shelf(), list[list[str]]()
    for index, sample in enumerate(samples):
        shelf.update({f"{index} {name}": np.array(values) for name, values in sample.items()})
        names.append(list(sample))
    return Samples(
        lambda at: {name: shelf[f"{at} {name}"] for name in names[at]}, range(len(names))
    )
