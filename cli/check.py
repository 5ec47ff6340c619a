"""`opulate check`: everything that is wrong with a file, and what a device would make of it."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from opulate.base.guard import claim_output
from opulate.cli.console import json_option, plain, print_json, print_table, say
from opulate.cli.input_options import image_options, input_option, shape_option
from opulate.cli.official import runtime_option
from opulate.converter import diagnose
from opulate.converter.checking.findings import Finding
from opulate.converter.checking.verdict import OutputError
from opulate.converter.diagnose import Target
from opulate.converter.float16.forecast import Forecast
from opulate.graph import load
from opulate.inputs.arrays import gather_inputs, input_specs
from opulate.inputs.images import ImageOptions
from opulate.schema.dtypes import Shape


@click.command()
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@click.option(
    "--target",
    type=click.Choice(diagnose.TARGETS, case_sensitive=False),
    help="Also list what this runtime refuses or computes wrongly. nnrt is HarmonyOS's NPU path.",
)
@click.option(
    "--float16",
    is_flag=True,
    help="Run --input as a phone does with float16 enabled: each output's error, and overflows.",
)
@click.option(
    "--fix",
    is_flag=True,
    help="Rewrite the target's faults that have an equivalent. With --input, also scale down "
    "what overflows float16.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Where --fix writes.")
@click.option(
    "--allow-device-faults",
    is_flag=True,
    help="Let --fix write a file that a device may compute wrongly.",
)
@runtime_option
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="For --runtime and --float16, as a share of an output's peak.  "
    "[default: 0.001, or 0.05 for int8 and float16]",
)
@shape_option
@input_option
@image_options
@json_option
def command(
    path: Path,
    target: Target | None,
    float16: bool,
    fix: bool,
    output: Path | None,
    allow_device_faults: bool,
    runtime: str | None,
    tolerance: float | None,
    shapes: Mapping[str, Shape],
    sources: tuple[str, ...],
    image: ImageOptions,
    as_json: bool,
) -> None:
    """List everything that is wrong with a model.

    Exits with 0 if there is no error (after --fix: none left in OUTPUT), and with 1 otherwise.
    """
    if fix != (output is not None):
        raise click.UsageError("--fix and -o OUTPUT go together")
    if allow_device_faults and not fix:
        raise click.UsageError("--allow-device-faults needs --fix")
    target = target or ("mindspore-lite" if fix or float16 else None)
    _check_run_options(bool(sources), bool(target), bool(runtime), float16, tolerance)
    if output:
        claim_output(output)
    check = functools.partial(diagnose.check, target=target, input_shapes=shapes)
    report, inputs = check(path), None
    if report.loads and sources:
        image = replace(image, needs_scale=bool(target))  # what overflows depends on it
        inputs = gather_inputs(input_specs(load(path), shapes), sources, image=image)
    fixed: list[Finding] = []
    written = output if report.loads else None
    if written and target:
        report = check(path, inputs=inputs) if inputs else report
        fixed = [finding for finding in report.findings if finding.is_fixable]
        samples = [inputs] if inputs else None
        diagnose.fix(
            path, target=target, samples=samples, allow_device_faults=allow_device_faults
        ).save(written)
    if report.loads and (written or runtime or sources):
        report = check(
            written or path, inputs=inputs, runtime=runtime, tolerance=tolerance, float16=float16
        )
    findings, is_ok = report.findings, report.ok
    if as_json:
        lists = {"findings": list(map(asdict, findings)), "fixed": list(map(asdict, fixed))}
        summary: dict[str, Any] = {"model": path, "target": target, "ok": is_ok, "output": written}
        summary |= {"ran_on": report.ran_on} if runtime else {}
        summary |= {"float16": report.float16 and _float16_json(report.float16)} if float16 else {}
        print_json(summary | lists)
    else:
        if report.float16:
            _print_errors(report.float16)
        _print_findings(findings, fixed)
        text = _summary(findings, fixed, bool(output and not written))
        ran = f"; it ran on MindSpore Lite {report.ran_on}" if report.ran_on else ""
        say(f"{written or path}: {text}{ran}{' with float16 enabled' * bool(ran and float16)}")
    if not is_ok:
        raise click.exceptions.Exit(1)


def _check_run_options(
    has_inputs: bool, has_target: bool, has_runtime: bool, float16: bool, tolerance: float | None
) -> None:
    if has_inputs and not (has_runtime or has_target):
        raise click.UsageError("--input needs --float16, --runtime, --target or --fix")
    if float16 and not has_inputs:
        raise click.UsageError("--float16 needs --input: random values do not show what overflows")
    if tolerance is not None and (not (has_runtime or float16) or math.isnan(tolerance)):
        raise click.UsageError("--tolerance needs a number, and --runtime or --float16")


def _float16_json(forecast: Forecast) -> dict[str, Any]:
    def errors(outputs: Sequence[OutputError]) -> list[dict[str, Any]]:
        return [{"name": y.name, "error": y.share, "cosine": y.difference.cosine} for y in outputs]

    overflows = [
        {"node": node.name, "op": node.op, "tensor": tensor and tensor.name, "peak": peak}
        | {"obstacle": obstacle}
        for (node, tensor, peak), obstacle in forecast.obstacles.items()
    ]
    return {
        "errors": errors(forecast.errors),
        "device_errors": errors(forecast.device_errors),
        "overflows": overflows,
        "first_nan": forecast.first_nan and forecast.first_nan.name,
    }


def _print_errors(forecast: Forecast) -> None:
    def cells(error: OutputError) -> list[str]:
        return [f"{error.share:.2g}", f"{error.difference.cosine:.6f}"]

    headers = ["output", ">float16 error", ">cosine"]
    rows = [[error.name, *cells(error)] for error in forecast.errors]
    if forecast.device_errors:
        headers += [">on the runtime", ">cosine"]
        rows = [row + cells(seen) for row, seen in zip(rows, forecast.device_errors, strict=True)]
    print_table(headers, rows)


def _print_findings(findings: Sequence[Finding], fixed: Sequence[Finding]) -> None:
    for finding, count in _grouped(fixed):
        say(plain("fixed:", "green"), _describe(finding, count))
    for finding, count in _grouped(sorted(findings, key=lambda finding: not finding.is_certain)):
        label = plain("error:", "bold red") if finding.is_certain else plain("warning:", "yellow")
        say(label, _describe(finding, count) + " [fixable]" * finding.is_fixable)


def _grouped(findings: Sequence[Finding]) -> list[tuple[Finding, int]]:
    """The first of the findings that differ only in their node, and how many there are."""
    groups: dict[Finding, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[replace(finding, node=None, op=None)].append(finding)
    return [(group[0], len(group)) for group in groups.values()]


def _describe(finding: Finding, count: int) -> str:
    place = "" if finding.node is None else f"node {finding.node!r}"
    place += f" ({finding.op})" if finding.op else ""
    place += f" and {count - 1} more" if place and count > 1 else ""
    text = finding.message
    if finding.seen_on:
        text = f"MindSpore Lite {finding.seen_on} {text}"
    return f"{place}: {text}" if place else text


def _summary(findings: Sequence[Finding], fixed: Sequence[Finding], is_unwritten: bool) -> str:
    errors = sum(finding.is_certain for finding in findings)
    counts = {"error": errors, "warning": len(findings) - errors}
    parts = [f"{count} {word}{'s' * (count > 1)}" for word, count in counts.items() if count]
    text = ", ".join(parts) or "no problems found"
    if fixed:
        return f"{len(fixed)} fixed, {text}"
    if is_unwritten:
        return f"{text}; nothing was written, since --fix needs a model that loads"
    fixable = sum(finding.is_fixable for finding in findings)
    return f"{text}; `--fix -o OUT` rewrites {fixable}" if fixable else text
