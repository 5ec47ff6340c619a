"""`fit_to_float16`: moving scales until the samples fit, or saying where none can be moved."""

from __future__ import annotations

from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter.float16.forecast import errors_against_float32, find_overflows, wrong_outputs
from opulate.converter.float16.ranges import Ranges
from opulate.converter.float16.rescale import rescale
from opulate.converter.float16.shifts import ShiftPlan
from opulate.converter.hints import annotate
from opulate.graph import Model
from opulate.graph.infer.calls import infer_model
from opulate.runtime import Session
from opulate.schema.dtypes import Array


def fit_to_float16(model: Model, samples: Sequence[Sequence[Array]]) -> bool:
    """Rescale the model in place, and say whether it had to be. Float32 results stay the same."""
    plan = ShiftPlan(model, Ranges(model, samples), infer_model(model))
    if plan.is_needed:
        rescale(model, plan, annotate(model))
    return plan.is_needed


def refuse_overflows(model: Model, samples: Sequence[Sequence[Array]], *, on_npu: bool) -> None:
    """Raise if an overflow spoils an output. That of a mask before a softmax does not."""
    for index, feeds in enumerate(samples):
        if not (overflows := find_overflows(model, [feeds], on_npu=on_npu)):
            continue
        found = Session(model, "numpy", precision="float16").run(list(feeds))
        errors = errors_against_float32(model, feeds, list(found.values()))
        if wrong := wrong_outputs(model, errors):
            first, obstacle = next(iter(overflows.items()))
            raise ConversionError(
                f"with float16, sample {index} makes the output {wrong[0].name!r} wrong. "
                f"{first.node}: {first}. No scale can be moved"
                f"{f', since {obstacle}' * bool(obstacle)}. The app must leave float16 off, so fix "
                "the model without samples; or, to keep the scales that did move, pass "
                "--allow-device-faults, or allow_device_faults=True in Python"
            )
