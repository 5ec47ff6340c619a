"""`Forecast`: the errors that float16 brings to a model's outputs, and where they start."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opulate.converter.checking.verdict import (
    COARSE_TOLERANCE,
    OutputError,
    output_errors,
    random_nodes,
)
from opulate.converter.float16.ranges import Overflow, Ranges
from opulate.converter.float16.shifts import ShiftPlan
from opulate.graph import Model, Node
from opulate.graph.infer.calls import infer_model
from opulate.runtime import Session
from opulate.runtime.precision import float16_nodes
from opulate.schema.dtypes import Array

TOLERANCE = COARSE_TOLERANCE


@dataclass(frozen=True)
class Forecast:
    """Errors are those of each output against float32."""

    errors: Sequence[OutputError]
    obstacles: Mapping[Overflow, str | None]
    """Each overflow, in the order of the nodes, and why no scale mends it, if none does."""
    first_nan: Node | None = None
    """The first node to give NaN with float16, if an output has one that float32 has not."""
    device_errors: Sequence[OutputError] = ()
    """The errors that the real runtime had, if it ran."""

    @property
    def overflows(self) -> list[Overflow]:
        return list(self.obstacles)


def find_overflows(
    model: Model, samples: Sequence[Sequence[Array]], *, on_npu: bool = False
) -> dict[Overflow, str | None]:
    """Each overflow, and why no scale mends it, if none does. An NPU has only float16."""
    ranges, inference = Ranges(model, samples), infer_model(model)
    nodes: Collection[Node] = set(model.nodes) if on_npu else float16_nodes(model, inference)
    plan = ShiftPlan(model, ranges, inference)
    return {overflow: plan.obstacle(overflow) for overflow in ranges.overflows(nodes)}


def forecast(model: Model, feeds: Sequence[Array], *, on_npu: bool = False) -> Forecast:
    with_nan: list[Node] = []

    def on_node(node: Node, outputs: list[Any]) -> None:
        floats = (y for y in outputs if isinstance(y, np.ndarray) and y.dtype.kind == "f")
        if not with_nan and any(np.isnan(y).any() for y in floats):
            with_nan.append(node)

    found = Session(model, "numpy", precision="float16").run(list(feeds), on_node=on_node)
    errors = errors_against_float32(model, feeds, list(found.values()))
    has_nan = with_nan and any(error.max_error == np.inf for error in errors)
    obstacles = find_overflows(model, [feeds], on_npu=on_npu)
    return Forecast(errors, obstacles, with_nan[0] if has_nan else None)


def wrong_outputs(
    model: Model, errors: Sequence[OutputError], tolerance: float | None = None
) -> list[OutputError]:
    """If the model draws random numbers, no two runs agree, and only a NaN or infinity counts."""
    if random_nodes(model):
        return [error for error in errors if error.max_error == np.inf and not error.note]
    return [e for e in errors if e.exceeds(TOLERANCE if tolerance is None else tolerance)]


def errors_against_float32(
    model: Model, feeds: Sequence[Array], found: Sequence[Array]
) -> list[OutputError]:
    wanted = list(Session(model, "numpy").run(list(feeds)).values())
    return output_errors(wanted, model.outputs, found, model)
