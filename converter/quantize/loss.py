"""What making a model smaller has saved, and what it has cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.checking.compare.shelf import Shelf
from opulate.converter.checking.ports import real_values, recoded
from opulate.converter.checking.verdict import OutputError, output_errors
from opulate.graph import Model
from opulate.graph.difference import squared_norms
from opulate.graph.display import format_bytes
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import Array

_MOST_BYTES_ENCODED = 15 << 27
"""Near 2 GiB the weights go in a file of their own, beside which the graph is as nothing."""


@dataclass(frozen=True)
class Loss:
    bytes_before: int
    bytes_after: int
    outputs: Sequence[OutputError]
    """Each output at its worst sample."""
    noises: Sequence[float]
    """Each output's root mean square error over all samples, as a share of its own root mean
    square; or the same with each long row's mean taken off, if that is more.
    For plain integers, the share of the elements that differ."""
    median_error: float
    """What `error` is for the median sample."""
    is_blank: bool
    """Whether the original's outputs were all empty or zero, so that nothing was measured."""

    @property
    def error(self) -> float:
        """The largest error of any output, as a share of that output's largest value."""
        return max(output.share for output in self.outputs)

    @property
    def noise(self) -> float:
        """The largest of `noises`, which is steadier than `error`."""
        return max(self.noises)

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)}"
        return f"{sizes}, noise {self.noise:.2%}, error up to {self.error:.2%}"


def measure_loss(original: Model, smaller: Model, samples: Iterable[Feeds]) -> Loss:
    """The sizes of both files, and how far their outputs differ on the inputs `samples`."""
    counts = [(len(model.inputs), len(model.outputs)) for model in (original, smaller)]
    if counts[0] != counts[1]:
        raise InputError(f"the models' numbers of inputs and outputs differ: {counts}")
    return Reference(original, samples).loss(smaller)


def constant_bytes(model: Model) -> int:
    return sum(tensor.stored.raw.size for tensor in model.tensors if tensor.stored)


def _file_size(model: Model) -> int:
    size = constant_bytes(model)
    return size if size > _MOST_BYTES_ENCODED else len(model.to_bytes())


class Reference:
    """A model's outputs on some samples, to hold smaller models against."""

    def __init__(self, model: Model, samples: Iterable[Feeds]) -> None:
        self._model, session = model, Session(model, "numpy")
        self._shelf, self._is_blank = Shelf(), True
        self._keys: list[tuple[list[str], list[str]]] = []
        """For each sample, where its inputs and its outputs are on the shelf."""
        for sample in samples:
            inputs = bind_inputs(session.inputs, session._state.completed(sample))
            outputs = list(session.run(inputs).values())
            self._is_blank &= not any(y.any() for y in outputs)
            self._keys.append((list(map(self._shelve, inputs)), list(map(self._shelve, outputs))))
        if not self._keys:
            raise InputError("measuring the error needs at least one sample of the model's inputs")

    def loss(self, smaller: Model) -> Loss:
        errors, noises = self._measure(smaller)
        return Loss(
            _file_size(self._model),
            _file_size(smaller),
            [max(column, key=lambda e: e.share) for column in zip(*errors, strict=True)],
            noises,
            float(np.median([max(e.share for e in row) for row in errors])),
            self._is_blank,
        )

    def error(self, smaller: Model) -> float:
        return max(error.share for row in self._measure(smaller)[0] for error in row)

    def noise(self, smaller: Model, samples: int) -> float:
        return max(self._measure(smaller, samples)[1])

    def _shelve(self, array: Array) -> str:
        self._shelf[key := str(len(self._shelf))] = array
        return key

    def _measure(
        self, smaller: Model, count: int | None = None
    ) -> tuple[list[list[OutputError]], list[float]]:
        """Each sample's errors, and each output's noise."""
        ports, errors = self._model.outputs, []
        sums, are_integers = np.zeros((len(ports), 2, 2)), [False] * len(ports)
        for wanted, found in self._runs(smaller, count):
            errors.append(output_errors(wanted, ports, found, smaller))
            pairs = zip(
                map(real_values, wanted, ports),
                map(real_values, found, smaller.outputs),
                strict=True,
            )
            for position, (a, b) in enumerate(pairs):
                are_integers[position] = a.dtype.kind not in "fc"
                sums[position] += squared_norms(a, b)
        shares = [float(max(error / (size or 1) for error, size in pairs)) for pairs in sums]
        return errors, [s if i else math.sqrt(s) for s, i in zip(shares, are_integers, strict=True)]

    def _runs(self, smaller: Model, count: int | None) -> Iterator[tuple[list[Array], list[Array]]]:
        session = Session(smaller, "numpy")
        for keys in self._keys[:count]:
            arrays, wanted = ([self._shelf[key] for key in side] for side in keys)
            feeds = list(map(recoded, arrays, self._model.inputs, smaller.inputs))
            yield wanted, list(session.run(feeds).values())
