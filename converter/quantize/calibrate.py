"""Watching a float model run, to learn the values that each tensor takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from opulate.base.errors import located
from opulate.converter.quantize.layers import Layer
from opulate.graph import Model, Node, Tensor
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import FLOAT32, Array

RangeMethod: TypeAlias = Literal["minmax", "percentile", "entropy"]

_BINS = 2048
_LEVELS = 256
_OUTLIER_SHARE = 1e-4
_DEEPEST = 8192
"""The products of a deeper layer's inputs would take over 256 MB."""
_MOST_ROWS = 1024
"""Of one sample, for one layer."""
_ROWS_AT_ONCE = 512


class Channels(NamedTuple):
    """For each index of a tensor's last axis."""

    low: Array
    high: Array
    squares: Array
    """The mean square."""
    rows: int


@dataclass
class Observation:
    """What the runs showed of one float tensor."""

    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    """How many times it was computed."""
    channels: Channels | None = None
    """None if the last axis does not keep its length."""

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, *values.shape[-1:] or [1])
        low, high = rows.min(0).astype(float), rows.max(0).astype(float)
        squares = np.einsum("rc,rc->c", rows, rows).astype(float) / len(rows)
        self.low, self.high = np.minimum(self.low, low.min()), np.maximum(self.high, high.max())
        self.count += 1
        if (old := self.channels) and len(old.low) == len(low):
            squares = old.squares + (squares - old.squares) / self.count
            low, high = np.minimum(old.low, low), np.maximum(old.high, high)
        elif self.count > 1:
            squares = np.array(math.nan)
        count = len(rows) + (old.rows if old else 0)
        self.channels = Channels(low, high, squares, count) if np.isfinite(squares).all() else None


class Moments:
    """Sums over the rows that a layer's filters have met, and over their products by pairs."""

    def __init__(self) -> None:
        self._count, self._waiting = 0, list[Array]()
        self._origin: Any = None
        """Taken off each row, so that a large mean does not drown the rest in float32."""
        self._sums: Any = 0
        self._products: Any = 0

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        if sum(each.shape[1] for each in self._waiting) >= _ROWS_AT_ONCE:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting, 1), []
            self._origin = rows.mean(1, keepdims=True) if self._origin is None else self._origin
            rows -= self._origin
            self._count += rows.shape[1]
            self._sums += rows.sum(1, float)
            self._products += rows.swapaxes(1, 2) @ rows

    def is_finite(self) -> bool:
        self._catch_up()
        return bool(np.isfinite(self._products).all())

    def means(self) -> Array:
        return np.asarray(self._origin[:, 0] + self._sums / self._count, FLOAT32)

    def mean_squares(self) -> Array:
        return np.asarray(np.einsum("gkk->gk", self.products(is_centred=False)))

    def products(
        self, *, is_centred: bool, is_table: bool = False, are_made_up: bool = False
    ) -> Array:
        """The mean products, or the covariances. Few rows vouch for little off the diagonal."""
        drift, means = (self._sums / self._count).astype(FLOAT32), self.means()
        products: Array = self._products / self._count - drift[..., None] * drift[:, None]
        depth = products.shape[-1]
        variances = np.einsum("gkk->gk", products).clip(min=0)
        doubt = max(depth / (depth + 4 * self._count), _DOUBT if are_made_up else 0.01)
        products *= 1 - doubt
        np.einsum("gkk->gk", products)[...] = variances
        if not is_centred:
            products += means[..., None] * means[:, None]
        # A table's rows are also read as they are, and real inputs may wake a quiet channel.
        if is_table or are_made_up:
            np.einsum("gkk->gk", products)[...] += _FLOOR * np.median(variances)
        return products


_FLOOR, _DOUBT = 0.3, 0.3


class Statistics(NamedTuple):
    tensors: dict[Tensor, Observation]
    """Those that were computed, and stayed finite."""
    moments: dict[Layer, Moments]


def observe(model: Model, samples: Iterable[Feeds], layers: Iterable[Layer]) -> Statistics:
    seen: dict[Tensor, Observation] = defaultdict(Observation)
    moments: dict[Layer, Moments] = defaultdict(Moments)
    readers = defaultdict(list)
    for layer in layers:
        for node in layer.products if layer.depth <= _DEEPEST else ():
            readers[node.inputs[0]].append((layer, node))

    def add(tensor: Tensor, values: Array) -> None:
        seen[tensor].add(values)
        for layer, node in readers.get(tensor, ()):
            moments[layer].add(layer.rows(node, values, _MOST_ROWS))

    _watch(model, samples, add)
    return Statistics(
        {tensor: x for tensor, x in seen.items() if math.isfinite(x.high - x.low)},
        {layer: found for layer, found in moments.items() if found.is_finite()},
    )


def trim_ranges(
    model: Model, samples: Iterable[Feeds], seen: Mapping[Tensor, Observation], method: RangeMethod
) -> None:
    """Narrow what has been `seen`, by the histograms of a second pass."""
    counts = {tensor: np.zeros(_BINS) for tensor, found in seen.items() if found.low < found.high}

    def count(tensor: Tensor, values: Array) -> None:
        if tensor in counts:
            # Zero is exact in any range, and after a ReLU would outweigh all else.
            low, high = seen[tensor].low, seen[tensor].high
            bins = (values[values != 0] - low) * (_BINS / (high - low))
            counts[tensor] += np.bincount(bins.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)

    _watch(model, samples, count)
    for tensor, histogram in counts.items():
        if tensor not in model.outputs and histogram.any():  # an output's extremes are the answer
            found = seen[tensor]
            edges = np.linspace(found.low, found.high, _BINS + 1)
            trim = _without_outliers if method == "percentile" else _least_divergent
            first, end = trim(histogram)
            found.low, found.high = float(edges[first]), float(edges[end])


def _watch(model: Model, samples: Iterable[Feeds], see: Callable[[Tensor, Array], None]) -> None:
    def see_floats(tensors: Sequence[Tensor], arrays: Sequence[Any]) -> None:
        for tensor, values in zip(tensors, arrays, strict=True):
            if isinstance(values, np.ndarray) and values.dtype == FLOAT32 and values.size:
                see(tensor, values)

    def on_node(node: Node, outputs: Sequence[Any]) -> None:
        see_floats(node.outputs, outputs)

    session = Session(model, "numpy")
    for index, sample in enumerate(samples):
        with located(f"sample {index}"), np.errstate(all="ignore"):
            see_floats(model.inputs, bind_inputs(session.inputs, session._state.completed(sample)))
            session.run(sample, on_node=on_node)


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
