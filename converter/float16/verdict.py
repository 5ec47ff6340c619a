"""The findings of a check with float16 enabled. A real run, if there is one, has the last word."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from opulate.converter.checking.findings import Finding, finding_at
from opulate.converter.checking.trial import try_on
from opulate.converter.checking.verdict import OutputError, random_nodes
from opulate.converter.device.official import DeviceError, OfficialRuntime
from opulate.converter.float16.forecast import (
    Forecast,
    errors_against_float32,
    forecast,
    wrong_outputs,
)
from opulate.converter.float16.ranges import Overflow
from opulate.graph import Model
from opulate.schema.dtypes import Array

_THREADS = 2
"""ArkTS's default."""


def judge_float16(
    model: Model,
    feeds: Sequence[Array],
    official: OfficialRuntime | None,
    data: bytes | None,
    tolerance: float | None,
    *,
    on_npu: bool,
) -> tuple[Forecast, list[Finding]]:
    """`data` is the file that `model` was loaded from, for `official` to run."""
    seen = _device_errors(official, model, feeds, data) if official else []
    found = replace(forecast(model, feeds, on_npu=on_npu), device_errors=seen)
    wrong = wrong_outputs(model, seen or found.errors, tolerance)
    is_predicted = bool(wrong and wrong_outputs(model, found.errors, tolerance))
    findings = overflow_findings(found.obstacles, is_predicted)
    if is_predicted and found.first_nan and not found.overflows:
        text = "is the first to give NaN with float16, as when a tiny divisor rounds to 0"
        findings.append(_silent(finding_at(found.first_nan, "run", text, True)))
    for node in random_nodes(model)[:1]:
        text = "draws random numbers, so the outputs' errors tell only of NaN and infinity"
        findings.append(finding_at(node, "run", text, False))
    version = f"{official.version} with float16 enabled" if official else None
    if wrong:
        findings.append(_silent(Finding("run", _describe(wrong, bool(seen)), seen_on=version)))
    if official and (not seen or (wrong and not is_predicted)):  # a kernel is at fault
        trial = try_on(official, model, feeds, data=data, tolerance=tolerance, float16=True)
        text = trial.problem or f"fails on {_THREADS} threads"
        if trial.problem or not seen:
            findings.append(finding_at(trial.node, "run", text, True, version))
    return found, findings


def overflow_findings(obstacles: Mapping[Overflow, str | None], does_harm: bool) -> list[Finding]:
    """The first overflow, and the first that `fix` cannot mend. Most others follow from those."""
    groups: dict[bool, list[Overflow]] = defaultdict(list)
    for overflow, obstacle in obstacles.items():
        groups[not obstacle].append(overflow)
    findings = []
    for is_fixable, (first, *later) in groups.items():
        text = str(first) + f" (and {len(later)} more after it)" * bool(later)
        text += f"; no scale can be moved, since {obstacles[first]}" * (not is_fixable)
        finding = _silent(finding_at(first.node, "run", text, does_harm))
        findings.append(replace(finding, is_fixable=is_fixable))
    return findings


def _device_errors(
    official: OfficialRuntime, model: Model, feeds: Sequence[Array], data: bytes | None
) -> list[OutputError]:
    """Empty if the run fails."""
    stored = [x.astype(t.dtype, copy=False) for x, t in zip(feeds, model.inputs, strict=True)]
    with suppress(DeviceError):
        found = official.run(data or model, stored, _THREADS, float16=True)
        if len(found) == len(model.outputs):
            return errors_against_float32(model, feeds, found)
    return []


def _describe(wrong: Sequence[OutputError], is_real: bool) -> str:
    worst = max(wrong, key=lambda error: error.share)
    amount = worst.note or f"off by {worst.share:.3g} of its peak"
    if worst.max_error == float("inf") and not worst.note:
        amount = "NaN or infinity"
    others = f", and {len(wrong) - 1} more" * (len(wrong) > 1)
    subject = "gets" if is_real else "with float16 enabled, a device gets"
    return f"{subject} the output {worst.name!r} wrong ({amount}){others}"


def _silent(finding: Finding) -> Finding:
    return replace(finding, is_silent=True)
