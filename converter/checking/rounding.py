"""Evidence for the verdict on rounding: each node's own error, and runs that round otherwise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opulate.base.errors import OpulateError
from opulate.converter.checking.compare import compare_sides
from opulate.converter.checking.compare.result import TensorComparison
from opulate.converter.checking.compare.sides import ModelSide, SourceSide
from opulate.converter.checking.verdict import noise_of
from opulate.converter.sources.base import SourceFile
from opulate.graph import Model, Node
from opulate.graph.difference import int8_range
from opulate.graph.tensor import has_scale
from opulate.runtime import Session
from opulate.schema.dtypes import Array

_NOISY_RUNS = 4
_SAME_VALUES = 1e-5


class NodeError(NamedTuple):
    """The error that one node adds by itself, as a share like an output's."""

    node: str
    op: str
    share: float

    def __str__(self) -> str:
        return f"node {self.node!r} ({self.op})"


def node_errors(
    model: Model, feeds: Sequence[Array], source: SourceFile, source_feeds: Sequence[Array]
) -> list[NodeError]:
    """The error of each node whose result the source has too, in order.

    Other nodes pass theirs on to these.
    """
    theirs, own = SourceSide(source, "the source"), ModelSide(model, "the model", "numpy")
    comparison = compare_sides(
        theirs, source_feeds, own, feeds, tolerance=_SAME_VALUES, isolate=True, guesses=False
    )

    def share(row: TensorComparison) -> float:
        assert row.difference
        if unit := int8_range(own.quant.get(row.tensor)):  # the source has rounded it too
            return row.difference.max_error / unit
        return (
            math.inf if row.difference.unequal and row.tensor in own.exact else row.difference.share
        )

    return [NodeError(r.node, r.op, share(r)) for r in comparison.tensors if r.difference]


def noisy_runs(model: Model, feeds: Sequence[Array]) -> Iterator[list[Array]]:
    """The outputs as other kernels might give them, with each node's results rounded otherwise.

    To nudge the inputs is not enough, since token numbers cannot move.
    """
    session, random = Session(model, "numpy"), np.random.default_rng(0)

    def disturb(node: Node, outputs: list[Any]) -> list[Any] | None:
        is_rounded = all(
            isinstance(y, np.ndarray) and (y.dtype.kind == "f" or has_scale(tensor))
            for tensor, y in zip(node.outputs, outputs, strict=False)
        )
        return nudged(outputs, random) if is_rounded else None

    for _ in range(_NOISY_RUNS):
        with suppress(OpulateError):  # a size that is computed in floats may have moved
            yield list(session.run(nudged(feeds, random), on_node=disturb).values())


def nudged(feeds: Sequence[Array], seed: int | np.random.Generator = 0) -> list[Array]:
    """`feeds` as another rounding might have left them: floats and some bytes move a step."""
    random = np.random.default_rng(seed)

    def nudge(x: Array) -> Array:
        if x.dtype.kind == "f":
            ends = np.where(random.random(x.shape) < 0.5, -np.inf, np.inf).astype(x.dtype)
            return np.where(x == np.round(x), x, np.nextafter(x, ends))  # masks and counts stay
        if x.dtype in (np.int8, np.uint8):
            return np.asarray(x ^ (random.random(x.shape) < 0.01), x.dtype)
        return x

    return list(map(nudge, feeds))


def error_of_rounded_input(model: Model, feeds: Sequence[Array], error: NodeError) -> float:
    """The share by which a product with integer weights moves if its input is rounded to 8 bits.

    LiteRT's hybrid kernels round it so as they run, about zero or over its range.
    """
    node = next((n for n in model.nodes if n.name == error.node), None)
    if node is None or node.params.int8_form() != "product" or node.inputs[0].dtype.kind != "f":
        return 0
    if node.inputs[1].is_constant and not node.inputs[1].quant:
        return 0
    x, y = node.inputs[0], node.outputs[0]
    if x not in model.inputs:
        feeds = list(Session(model.extract(outputs=[x]), "numpy").run(feeds).values())
    value = feeds[model.inputs.index(x)] if x in model.inputs else feeds[0]
    alone = Session(model.extract(inputs=[x], outputs=[y]), "numpy")
    steps = np.abs(value).max() / 127, (max(value.max(), 0) - min(value.min(), 0)) / 255
    inputs = [value, *(np.round(value / step) * step for step in steps if step)]
    exact, *rounded = ([*alone.run([each]).values()] for each in inputs)
    return noise_of(exact, [y], rounded)
