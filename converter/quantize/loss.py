"""What making a model smaller has saved, and what it has cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opulate.converter.verify import OutputError, output_errors, recoded
from opulate.graph import Model, load
from opulate.graph.display import format_bytes
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import Array
from opulate.schema.errors import InputError


@dataclass(frozen=True)
class Loss:
    bytes_before: int
    bytes_after: int
    outputs: Sequence[OutputError]
    """Each output at its worst sample."""

    @property
    def error(self) -> float:
        """The largest error of any output, as a share of that output's largest value."""
        return max(output.share for output in self.outputs)

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)}"
        return f"{sizes}, error up to {self.error:.2%}"


def measure_loss(original: Model, smaller: Model, samples: Iterable[Feeds]) -> Loss:
    """The sizes of both files, and how far their outputs differ on the inputs `samples`."""
    counts = [(len(model.inputs), len(model.outputs)) for model in (original, smaller)]
    if counts[0] != counts[1]:
        raise InputError(f"the models' numbers of inputs and outputs differ: {counts}")
    return Reference(original, samples).loss(smaller)


class Reference:
    """A model's outputs on some samples, to hold smaller models against."""

    def __init__(self, model: Model, samples: Iterable[Feeds]) -> None:
        self._model, session = model, Session(model, "numpy")
        self._inputs = [bind_inputs(session.inputs, session._state.completed(x)) for x in samples]
        self._outputs = [list(session.run(arrays).values()) for arrays in self._inputs]
        if not self._inputs:
            raise InputError("measuring the error needs at least one sample of the model's inputs")

    def loss(self, smaller: Model) -> Loss:
        file = smaller.to_bytes()
        return Loss(len(self._model.to_bytes()), len(file), self._worst(load(file)))

    def error(self, smaller: Model) -> float:
        return max(output.share for output in self._worst(smaller))

    def noise(self, smaller: Model, samples: int) -> float:
        """The worst output's root mean square error, over its own: steadier than `error`."""
        shares = []
        for pairs in zip(
            *(zip(*run, strict=True) for run in self._runs(smaller, samples)), strict=True
        ):
            if any(wanted.shape != found.shape for wanted, found in pairs):
                return math.inf
            wanted, found = (
                np.concatenate(side, None, dtype=float) for side in zip(*pairs, strict=True)
            )
            wanted, found = (x[np.isfinite(wanted)] for x in (wanted, found))
            shares.append(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1))
        return float(np.nan_to_num(np.max(shares), nan=math.inf))

    def _worst(self, smaller: Model) -> list[OutputError]:
        by_sample = [
            output_errors(wanted, self._model.outputs, found, smaller)
            for wanted, found in self._runs(smaller)
        ]
        return [max(errors, key=lambda e: e.share) for errors in zip(*by_sample, strict=True)]

    def _runs(
        self, smaller: Model, count: int | None = None
    ) -> Iterator[tuple[list[Array], list[Array]]]:
        session = Session(smaller, "numpy")
        for arrays, wanted in zip(self._inputs[:count], self._outputs, strict=False):
            feeds = list(map(recoded, arrays, self._model.inputs, smaller.inputs))
            yield wanted, list(session.run(feeds).values())
