"""Choosing among a detector's boxes, each of which is two opposite corners."""

from __future__ import annotations

from typing import NamedTuple

from opulate.converter import emit
from opulate.converter.emit import indexing, structures
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand
from opulate.schema.dtypes import FLOAT32, INT32

STRUCK_OUT = -1e4
"""A score below any real one, which float16 still holds."""


def surviving(
    boxes: Tensor, scores: Tensor, limit: Operand, overlap: Operand, least_score: Tensor
) -> Tensor:
    """The indices that non-maximum suppression keeps, for one image and one class."""
    batch = emit.add("Reshape", boxes, [1, -1, 4]), emit.add("Reshape", scores, [1, 1, -1])
    rows = emit.add("NonMaxSuppression", *batch, limit, overlap, least_score)
    return emit.add("Reshape", emit.add("Gather", rows, [2], [1]), [-1])


def softly_surviving(
    boxes: Tensor,
    scores: Tensor,
    limit: Operand,
    overlap: Operand,
    least_score: Tensor,
    sigma: Tensor,
) -> list[Tensor]:
    """As `surviving`, and their scores. A chosen box lowers those of the boxes it overlaps."""
    first, second = emit.cut(boxes, 1, 0, 2), emit.cut(boxes, 1, 2, 4)
    low, high = emit.minimum(first, second), emit.maximum(first, second)
    areas, places = emit.reduce("Prod", high - low, [1]), emit.arange(emit.dim(scores, 0))
    slots = emit.arange(count := emit.scalar(emit.as_tensor(limit)))

    def goes_on(at: Tensor, left: Tensor, *_: Tensor) -> Tensor:
        return (at < count) & (emit.reduce("Max", left, [0]) > STRUCK_OUT)

    def choose(at: Tensor, left: Tensor, chosen: Tensor, kept: Tensor) -> list[Tensor]:
        best = emit.arg_extreme("ArgMaxFusion", left, 0, keep=True)
        ends = emit.minimum(high, emit.gather(high, best, 0))
        sides = emit.maximum(ends - emit.maximum(low, emit.gather(low, best, 0)), 0)
        shared = emit.reduce("Prod", sides, [1])
        ratios = shared / emit.maximum(areas + emit.gather(areas, best, 0) - shared, 1e-30)
        lowered = left * emit.exp(emit.square(ratios) * (-0.5 / sigma))
        is_out = emit.equal(places, best) | (left <= STRUCK_OUT) | (lowered <= least_score)
        is_slot = emit.equal(slots, at)
        return [
            at + 1,
            emit.where(is_out | (ratios > overlap), STRUCK_OUT, lowered),
            emit.where(is_slot, best, chosen),
            emit.where(is_slot, emit.gather(left, best, 0), kept),
        ]

    left = emit.where(scores > least_score, scores, STRUCK_OUT)
    start = [emit.const(0), left, slots * 0, emit.cast(slots * 0, FLOAT32)]
    found, _, *lists = structures.loop(goes_on, choose, start)
    return [emit.cut(values, 0, 0, found) for values in lists]


class Detections(NamedTuple):
    """Each is [batch, total, ...], the best first, and zero where nothing more was found."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    found: Tensor
    """1 or 0. All of these are floats."""


def best_of_all_classes(
    boxes: Tensor,
    scores: Tensor,
    limit: Operand,
    overlap: Operand,
    least_score: Operand,
    total: int,
) -> Detections:
    """Of `scores` [batch, classes, n] and `boxes` [batch, 1 or classes, n, 4], class by class."""
    count, is_shared = emit.dim(scores, 2), emit.fixed_extent(boxes, 1) == 1
    lists = scores if is_shared else emit.reshape(scores, [-1, 1, count])
    limits = (emit.reshape(emit.as_tensor(x), [1]) for x in (limit, overlap, least_score))
    rows = emit.add("NonMaxSuppression", emit.reshape(boxes, [-1, count, 4]), lists, *limits)
    ones = emit.cast(emit.gather(rows, 0, 1) * 0 + 1, FLOAT32)
    flags = indexing.scatter(emit.add("ZerosLike", lists), rows, ones)
    batch = emit.dim(scores, 0)
    ranked = emit.reshape(emit.where(flags > 0, lists, STRUCK_OUT), [batch, -1])
    best, places = indexing.top_k(emit.pad_axis(ranked, 1, 0, total, STRUCK_OUT), emit.const(total))
    found = emit.cast(best > STRUCK_OUT, FLOAT32)
    places = places * emit.cast(found, INT32)
    flat = emit.reshape(boxes, [batch, -1, 4])
    chosen = indexing.gather_batched(flat, places % count if is_shared else places, 1, 1)
    classes = emit.cast(places // count, FLOAT32)
    return Detections(chosen * emit.unsqueeze(found, [2]), best * found, classes, found)
