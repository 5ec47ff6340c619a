"""What users judge an output by: the winner and odds of scores, and an embedding's direction."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opulate.converter.passes.operands import is_unfused
from opulate.graph import Model, Tensor
from opulate.schema.dtypes import Array

_LEAST_PROBABILITY = 1e-7
_ELEMENTS_AT_ONCE = 1 << 20


class Answers(NamedTuple):
    """Means over the rows of an output's last axis, in all samples."""

    agreement: float
    """The share of rows whose largest element stays the same one: top-1 agreement."""
    divergence: float
    """The Kullback-Leibler divergence from the original, in nats. Logits go through a softmax."""
    cosine: float
    rows: int
    are_scores: bool
    """Whether the output looks like a classifier's, so that the first two mean something."""


class AnswerSums:
    def __init__(self, model: Model, output: Tensor) -> None:
        self._end = _last_operator(model, output)
        self._sums, self._rows, self._are_shares = np.zeros(3), 0, True

    def add(self, wanted: Array, found: Array) -> None:
        width = next((n for n in reversed(wanted.shape) if n != 1), 1)
        if wanted.dtype.kind != "f" or wanted.shape != found.shape or width < 2 or not found.size:
            return
        a, b = (x.reshape(-1, width) for x in (wanted, found))
        are_shares = a.min() >= 0 and np.abs(a.sum(1) - 1).max() < 0.05
        self._are_shares &= bool(are_shares)
        self._rows += len(a)
        parts = min(len(a), 1 + a.size // _ELEMENTS_AT_ONCE)
        with np.errstate(all="ignore"):
            for x, y in zip(np.array_split(a, parts), np.array_split(b, parts), strict=True):
                self._sums += _sums(x.astype(np.float64), y.astype(np.float64), are_shares)

    def means(self) -> Answers | None:
        """None for an output that has no rows of real numbers."""
        if not self._rows:
            return None
        are_scores = self._are_shares or self._end in ("LogSoftmax", "product")
        agreement, divergence, cosine = (self._sums / self._rows).tolist()
        return Answers(agreement, divergence, cosine, self._rows, are_scores)


def _sums(a: Array, b: Array, are_shares: bool) -> list[float]:
    p, q = (_log_shares(np.log(x.clip(_LEAST_PROBABILITY)) if are_shares else x) for x in (a, b))
    divergences = np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum(1)
    # Where the original has a tie, any of the tied elements agrees with it.
    agreements = np.take_along_axis(a, b.argmax(1)[:, None], 1)[:, 0] == a.max(1)
    a, b = np.where(np.isinf(a), 0, a), np.where(np.isinf(a) & (a == b), 0, b)
    dots, lengths = (a * b).sum(1), np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = np.where(lengths > 0, dots / lengths, (a == b).all(1))
    worst = np.nan_to_num(divergences, nan=np.inf, posinf=np.inf).clip(0), np.nan_to_num(cosines)
    return [agreements.sum(), *map(np.sum, worst)]


def _log_shares(logits: Array) -> Array:
    logits = logits - logits.max(1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)))


def _last_operator(model: Model, output: Tensor) -> str:
    is_pooled = False
    for node in reversed(model.nodes):
        if output in node.outputs:
            if node.params.int8_form() == "product" and is_unfused(node):
                is_map = node.op == "Conv2DFusion" and output.shape[1:3] != (1, 1) and not is_pooled
                return "" if is_map else "product"
            if not (node.params.only_reshapes or node.op in ("QuantDTypeCast", "AvgPoolFusion")):
                return node.op
            output, is_pooled = node.inputs[0], is_pooled or node.op == "AvgPoolFusion"
    return ""
