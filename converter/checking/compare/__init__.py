"""Running two models side by side, to find the node at which they part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opulate.base.errors import InputError
from opulate.base.files import Source
from opulate.converter.checking.compare.feeds import share_inputs
from opulate.converter.checking.compare.match import Matcher
from opulate.converter.checking.compare.result import ComparisonResult, TensorComparison
from opulate.converter.checking.compare.sides import ModelSide, Side, open_side
from opulate.converter.checking.verdict import TOLERANCE
from opulate.converter.sources.base import OutlineNode, SourceFile
from opulate.graph import Model
from opulate.graph.control.raising import CALLING
from opulate.graph.difference import Difference
from opulate.graph.display import Summary
from opulate.runtime.feeds import Feeds
from opulate.schema.dtypes import Array

__all__ = ["Comparison", "Difference", "TensorComparison", "compare"]


class Comparison(Summary, ComparisonResult):
    """What `compare` found, tensor by tensor."""

    def to_html(self) -> str:
        """A page that needs no other file, with a plot of error by depth."""
        from opulate.converter.checking.compare.page import render

        return render(self)

    def _headline(self) -> str:
        return f"{'passed' if self.passed else 'FAILED'}: {self.verdict()}"

    def _rows(self) -> list[dict[str, str]]:
        rows = ((row, row.difference) for row in self.tensors if row.status == "diverges")
        return [
            {"Tensor": r.tensor, "Node": r.node, "Relative": f"{d.share:.2e}"} for r, d in rows if d
        ]


def compare(
    reference: Model | Source | SourceFile,
    candidate: Model | Source,
    inputs: Feeds,
    *,
    tolerance: float = TOLERANCE,
    isolate: bool = False,
    backend: str = "auto",
    reference_backend: str = "numpy",
) -> Comparison:
    """Hold each tensor of the .ms model `candidate` against its counterpart in `reference`.

    `reference` is ONNX, TFLite or .ms. `inputs` are as `Session.run` takes them, in either
    model's layout. A tensor diverges if its error, as a share, passes `tolerance`, or if integers
    differ that no rounding reaches. `isolate` feeds each node the
    reference's values, so that the error shown is the node's own.
    """
    if not tolerance >= 0:
        raise InputError(f"the tolerance must be 0 or more, found {tolerance}")
    own = open_side(candidate, "the candidate", backend)
    if not isinstance(own, ModelSide):
        raise InputError("the candidate must be a .ms model; its source is the reference")
    theirs = open_side(reference, "the reference", reference_backend)
    with np.errstate(all="ignore"):
        their_feeds, own_feeds = share_inputs(inputs, theirs, own)
    return compare_sides(theirs, their_feeds, own, own_feeds, tolerance=tolerance, isolate=isolate)


def compare_sides(
    theirs: Side,
    their_feeds: Sequence[Array],
    own: ModelSide,
    own_feeds: Sequence[Array],
    *,
    tolerance: float = TOLERANCE,
    isolate: bool = False,
    guesses: bool = True,
) -> Comparison:
    """As `compare`, for a caller that has each model's inputs."""
    with np.errstate(all="ignore"):
        theirs.record(their_feeds)
        own.record(own_feeds)
        matcher = Matcher(theirs, own, tolerance, guesses)
        matcher.run(own_feeds)
        rows = tuple(_row(matcher, *place, isolate) for place in _places(own))
    if not any(row.difference for row in rows):
        raise InputError(f"{theirs.label} and {own.label} have no tensor in common")
    matched = {row.reference for row in rows}
    missing = tuple(key for key in theirs.outputs if key not in matched)
    return Comparison(theirs.label, own.label, tolerance, isolate, rows, missing)


def _places(side: ModelSide) -> Iterator[tuple[str, OutlineNode, int]]:
    """Each computed tensor and output, with its node and depth."""
    depths: dict[str, int] = {}
    for step in side.steps:
        depth = 1 + max((depths.get(key, 0) for key in step.inputs), default=0)
        for key in () if step.op in CALLING else step.outputs:
            if key not in depths:
                depths[key] = depth
                yield key, step, depth
    last = max(depths.values(), default=0)
    yield from (
        (key, OutlineNode("", "", (), ()), last) for key in side.outputs if key not in depths
    )


def _row(
    matcher: Matcher, key: str, step: OutlineNode, depth: int, isolate: bool
) -> TensorComparison:
    side, match = matcher.candidate, matcher.matches.get(key)
    value = side.values.get(key)
    shape = None if value is None else value.shape
    row = TensorComparison(key, step.name, step.op, depth, shape, key in side.outputs, "unchecked")
    if value is None:
        return replace(row, note="computed in a loop" if side.runs[key] else "not computed")
    if match is None:
        return replace(row, note="no counterpart")
    difference = (isolate and matcher.isolated.get(key)) or match.difference(value)
    # One flipped integer may change many that follow, so only the node's own are counted.
    is_exact = key in side.exact
    judged = (
        matcher.isolated.get(key, difference) if difference.unequal and not is_exact else difference
    )
    return replace(
        row,
        status="diverges" if judged.exceeds(matcher.tolerance, must_be_exact=is_exact) else "ok",
        reference=match.key,
        matched_by=match.by,
        difference=difference,
        note=match.layout(value),
    )
