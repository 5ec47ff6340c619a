"""Watching a float model run, to learn the values that each tensor takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from opulate.base.errors import InputError, located
from opulate.converter.quantize.scales import repeatable
from opulate.graph import Model, Node, Tensor
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import FLOAT32, Array, Shape

RangeMethod: TypeAlias = Literal["minmax", "percentile", "entropy"]
Progress: TypeAlias = Callable[..., Iterable[Feeds]]

_BINS = 2048
_LEVELS = 256
_OUTLIER_SHARE = 1e-4


@dataclass
class Observation:
    """What the calibration runs showed of one float tensor."""

    low: float = math.inf
    high: float = -math.inf
    is_finite: bool = True
    shape: Shape = ()
    count: int = 0
    """How many times it was computed."""
    channel_means: Array | None = None
    """The means along the last axis, or None if that does not keep its length."""

    def add(self, values: Array) -> None:
        low, high = float(values.min()), float(values.max())
        self.is_finite &= math.isfinite(low) and math.isfinite(high)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.shape, self.count = values.shape, self.count + 1
        means = values.reshape(-1, *values.shape[-1:] or [1]).mean(0, np.float64)
        if self.count == 1:
            self.channel_means = means
        elif self.channel_means is not None and self.channel_means.size == means.size:
            self.channel_means += (means - self.channel_means) / self.count
        else:
            self.channel_means = None


def calibrate(
    model: Model, samples: Iterable[Feeds], method: RangeMethod, progress: Progress
) -> dict[Tensor, Observation]:
    """An observation of each float tensor that was computed, and stayed finite."""
    if method not in ("minmax", "percentile", "entropy"):
        raise InputError(f"ranges must be 'minmax', 'percentile' or 'entropy', found {method!r}")
    samples = samples if method == "minmax" else repeatable(samples)
    session = Session(model, "numpy")
    seen: dict[Tensor, Observation] = defaultdict(Observation)
    _watch(session, model, progress(samples), lambda tensor, values: seen[tensor].add(values))
    seen = {tensor: found for tensor, found in seen.items() if found.is_finite}
    if method == "minmax":
        return seen

    counts = {tensor: np.zeros(_BINS) for tensor, found in seen.items() if found.low < found.high}

    def count(tensor: Tensor, values: Array) -> None:
        if tensor in counts:
            # Zero is exact in any range, and after a ReLU would outweigh all else.
            span = seen[tensor].low, seen[tensor].high
            counts[tensor] += np.histogram(values[values != 0].astype(np.float64), _BINS, span)[0]

    _watch(session, model, progress(samples), count)
    for tensor, histogram in counts.items():
        if tensor not in model.outputs and histogram.any():  # an output's extremes are the answer
            found = seen[tensor]
            edges = np.linspace(found.low, found.high, _BINS + 1)
            trim = _without_outliers if method == "percentile" else _least_divergent
            first, end = trim(histogram)
            found.low, found.high = float(edges[first]), float(edges[end])
    return seen


def _watch(
    session: Session,
    model: Model,
    samples: Iterable[Feeds],
    observe: Callable[[Tensor, Array], None],
) -> None:
    def observe_floats(tensors: Sequence[Tensor], arrays: Sequence[Any]) -> None:
        for tensor, values in zip(tensors, arrays, strict=True):
            if isinstance(values, np.ndarray) and values.dtype == FLOAT32 and values.size:
                observe(tensor, values)

    def on_node(node: Node, outputs: Sequence[Any]) -> None:
        observe_floats(node.outputs, outputs)

    index = None
    for index, sample in enumerate(samples):
        with located(f"calibration sample {index}"):
            arrays = bind_inputs(session.inputs, session._state.completed(sample))
            for name, values in zip(session.inputs, arrays, strict=True):
                if values.dtype == FLOAT32 and not np.isfinite(values).all():
                    raise InputError(f"input {name!r} holds a NaN or an infinity")
            observe_floats(model.inputs, arrays)
            session.run(sample, on_node=on_node)
    if index is None:
        raise InputError("calibration needs at least one sample of the model's inputs")


def _without_outliers(histogram: Array, share: float = _OUTLIER_SHARE) -> tuple[int, int]:
    """The bins that are left when `share` of the values go from each end."""
    below = np.cumsum(histogram) / histogram.sum()
    first = int(np.searchsorted(below, share, side="right"))
    return first, min(int(np.searchsorted(below, 1 - share)) + 1, _BINS)


def _least_divergent(histogram: Array) -> tuple[int, int]:
    """The bins whose 256 levels keep the distribution best, by Kullback-Leibler divergence."""

    def divergence(bins: tuple[int, int]) -> float:
        first, end = bins
        inside = histogram[first:end]
        clipped = inside.copy()
        clipped[0] += histogram[:first].sum()
        clipped[-1] += histogram[end:].sum()
        level = np.arange(inside.size) * _LEVELS // inside.size
        occupied = clipped > 0
        spread = np.bincount(level, inside) / np.maximum(np.bincount(level, occupied), 1)
        p, q = clipped[occupied], np.maximum(spread[level][occupied], 1e-9)
        return float(np.sum(p / p.sum() * np.log(p / p.sum() * q.sum() / q)))

    trimmed = (_without_outliers(histogram, share) for share in np.geomspace(1e-7, 3e-3, 24))
    return min([(0, _BINS), *(b for b in trimmed if b[1] - b[0] >= _LEVELS)], key=divergence)
