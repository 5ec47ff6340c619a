"""What making a model smaller has saved, and what it has cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opulate.base.errors import InputError
from opulate.converter.checking.compare.shelf import Shelf
from opulate.converter.checking.ports import real_values, recoded
from opulate.converter.checking.verdict import OutputError, output_errors
from opulate.converter.quantize.answers import Answers, AnswerSums
from opulate.converter.quantize.samples import Progress, Samples, SampleSource, Stage
from opulate.graph import Model
from opulate.graph.difference import squared_norms
from opulate.graph.display import Summary, format_bytes
from opulate.graph.state import cache_pairs
from opulate.runtime import Session
from opulate.runtime.feeds import bind_inputs
from opulate.schema.dtypes import Array

_MOST_BYTES_ENCODED = 15 << 27
"""Near 2 GiB the weights go in a file of their own, beside which the graph is as nothing."""


@dataclass(frozen=True, repr=False)
class Loss(Summary):
    """A key/value cache is no part of a model's answer, and is left out."""

    bytes_before: int
    bytes_after: int
    outputs: Sequence[OutputError]
    """Each output at its worst sample."""
    noises: Sequence[float]
    """Each output's root mean square error over all samples, as a share of its own root mean
    square; or the same with each long row's mean taken off, if that is more.
    For plain integers, the share of the elements that differ."""
    answers: Sequence[Answers | None]
    """For each output that has rows of real numbers."""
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

    @property
    def agreement(self) -> float:
        """Top-1 agreement, for the worst output of scores. NaN if no output has rows."""
        return min((answers.agreement for answers in self._scores), default=math.nan)

    @property
    def divergence(self) -> float:
        """The mean KL divergence in nats, for the worst output of scores."""
        return max((answers.divergence for answers in self._scores), default=math.nan)

    @property
    def cosine(self) -> float:
        """The mean cosine between rows, for the worst output."""
        return min((answers.cosine for answers in self.answers if answers), default=math.nan)

    @property
    def _scores(self) -> list[Answers]:
        found = list(filter(None, self.answers))
        return [answers for answers in found if answers.are_scores] or found

    def __str__(self) -> str:
        return self._headline()

    def _rows(self) -> list[dict[str, str]]:
        return [output.row() for output in self.outputs]

    def _headline(self) -> str:
        parts = [f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)}"]
        if any(answers.are_scores for answers in self._scores):
            parts += [f"top-1 agreement {self.agreement:.1%}", f"divergence {self.divergence:.3g}"]
        parts += [f"cosine {self.cosine:.4f}"] * any(self.answers)
        return ", ".join([*parts, f"noise {self.noise:.2%}", f"error up to {self.error:.2%}"])


def measure_loss(
    original: Model, smaller: Model, samples: SampleSource, *, progress: Progress = iter
) -> Loss:
    """The sizes of both files, and how far their outputs differ on the inputs `samples`.

    Samples that the smaller model was calibrated on would flatter it.
    """
    counts = [(len(model.inputs), len(model.outputs)) for model in (original, smaller)]
    if counts[0] != counts[1]:
        raise InputError(f"the models' numbers of inputs and outputs differ: {counts}")
    samples = Samples.of(samples, original)
    runs = _runs(original, progress(Stage("measuring the loss", samples)))
    return _with_sizes(_loss(original, smaller, runs), original, smaller)


def constant_bytes(model: Model) -> int:
    return sum(tensor.stored.raw.size for tensor in model.tensors if tensor.stored)


def file_size(model: Model) -> int:
    size = constant_bytes(model)
    return size if size > _MOST_BYTES_ENCODED else len(model.to_bytes())


_Run = tuple[list[Array], list[Array]]
"""The inputs and the outputs of a model."""


class Reference:
    """A model's outputs on some samples, to hold many smaller models against."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self._model, self._shelf = model, Shelf()
        self._keys = [
            [list(map(self._shelve, side)) for side in run] for run in _runs(model, samples)
        ]

    def loss(self, smaller: Model, count: int | None = None, *, has_sizes: bool = False) -> Loss:
        """The loss on the first `count` samples. Its sizes are slow to find, and 0 unless asked."""
        read = self._shelf.__getitem__
        runs = ((list(map(read, x)), list(map(read, y))) for x, y in self._keys[:count])
        loss = _loss(self._model, smaller, runs)
        return _with_sizes(loss, self._model, smaller) if has_sizes else loss

    def _shelve(self, array: Array) -> str:
        self._shelf[key := str(len(self._shelf))] = array
        return key


def _runs(model: Model, samples: Iterable[dict[str, Array]]) -> Iterator[_Run]:
    session = Session(model, "numpy")
    for sample in samples:
        inputs = bind_inputs(session.inputs, session._state.completed(sample))
        yield inputs, list(session.run(inputs).values())


def _with_sizes(loss: Loss, original: Model, smaller: Model) -> Loss:
    return replace(loss, bytes_before=file_size(original), bytes_after=file_size(smaller))


def _loss(original: Model, smaller: Model, runs: Iterator[_Run]) -> Loss:
    ports, caches = original.outputs, set(cache_pairs(original).values())
    shown = [at for at, y in enumerate(ports) if y not in caches] or range(len(ports))
    session, errors, is_blank = Session(smaller, "numpy"), [], True
    norms, are_integers = np.zeros((len(shown), 2, 2)), [False] * len(shown)
    answers = [AnswerSums(original, ports[at]) for at in shown]
    for inputs, wanted in runs:
        feeds = list(map(recoded, inputs, original.inputs, smaller.inputs))
        found = list(session.run(feeds).values())
        errors.append([*map(output_errors(wanted, ports, found, smaller).__getitem__, shown)])
        for place, at in enumerate(shown):
            a, b = real_values(wanted[at], ports[at]), real_values(found[at], smaller.outputs[at])
            are_integers[place], is_blank = (
                a.dtype.kind not in "fc",
                is_blank and not wanted[at].any(),
            )
            norms[place] += squared_norms(a, b)
            answers[place].add(a, b)
    shares = [float(max(error / (size or 1) for error, size in pairs)) for pairs in norms]
    return Loss(
        0,
        0,
        [max(column, key=lambda e: e.share) for column in zip(*errors, strict=True)],
        [s if is_count else math.sqrt(s) for s, is_count in zip(shares, are_integers, strict=True)],
        [sums.means() for sums in answers],
        float(np.median([max(e.share for e in row) for row in errors])),
        is_blank,
    )
