"""What `run` and `bench` share, since MindSpore Lite's `benchmark` does the work of both."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import numpy as np

from opulate.base.errors import located, printable
from opulate.cli import official
from opulate.cli.console import print_table, say
from opulate.cli.expected import mean_error, paired, read_expected
from opulate.cli.options import FILE, Workload
from opulate.graph.display import counted
from opulate.schema.dtypes import Array

Report = dict[str, Any]

LEAST_RUNS = 10
WARMUP = 3

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_LOWEST_COSINE = -1


def time_runs(
    workload: Workload,
    feeds: Mapping[str, Array],
    warmup: int,
    least_runs: int,
    least_seconds: float = 0,
) -> Report:
    for _ in range(warmup):
        workload.session.run(feeds)
    seconds: list[float] = []
    deadline = time.perf_counter() + least_seconds
    while (start := time.perf_counter()) < deadline or len(seconds) < least_runs:
        workload.session.run(feeds)
        seconds.append(time.perf_counter() - start)
    times = 1e3 * np.array(seconds)
    figures = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    return {
        "warmup": warmup,
        "runs": len(times),
        "milliseconds": figures | {"mean": times.mean(), "stdev": times.std()},
        "runs_per_second": 1e3 / times.mean(),
    }


def print_timing(workload: Workload, timing: Report) -> None:
    runs, figures = counted(timing["runs"], "run"), timing["milliseconds"]
    rate = f"{timing['runs_per_second']:,.1f} a second"
    say(f"{workload}: {runs} after {timing['warmup']} to warm up, {rate}")
    headers = ["", *(f">{name}" for name in figures)]
    print_table(headers, [["ms", *(f"{figure:.3f}" for figure in figures.values())]])


@dataclass(frozen=True)
class Expectation:
    """The outputs in a file, and how close a run must come to them."""

    path: Path
    arrays: Mapping[str, Array]
    threshold: float
    least_cosine: float | None

    def measure(self, outputs: Mapping[str, Array]) -> dict[str, Report]:
        """The figures of each output, which are none for one that the file lacks."""
        with located(printable(str(self.path))):
            pairs = paired(outputs, self.arrays)
        figures: dict[str, Report] = {name: {} for name in outputs}
        for name, wanted in pairs.items():
            figures[name]["error_percent"] = mean_error(outputs[name], wanted)
            if self.least_cosine is not None:
                from opulate.graph.difference import measure

                figures[name]["cosine"] = measure(wanted, outputs[name]).cosine
        return figures

    def judge(self, figures: Mapping[str, Report], *, quietly: bool) -> None:
        errors = {name: f["error_percent"] for name, f in figures.items() if f}
        cosines = {name: f["cosine"] for name, f in figures.items() if "cosine" in f}
        if not quietly:
            say()
            headers = "Output", ">Mean relative error", *[">Cosine"] * bool(cosines)
            print_table(
                headers, [(name, *_cells(f))[: len(headers)] for name, f in figures.items()]
            )
        if not (mean := fmean(errors.values())) <= self.threshold:
            raise click.ClickException(
                f"the outputs are off by {mean:.4g} %, over the threshold of {self.threshold:g} %; "
                f"the worst is {max(errors, key=errors.__getitem__)!r}"
            )
        if (least := self.least_cosine) is not None and not fmean(cosines.values()) >= least:
            raise click.ClickException(
                f"the outputs' mean cosine is {fmean(cosines.values()):.7g}, under the threshold "
                f"of {least:.7g}; the worst is {min(cosines, key=cosines.__getitem__)!r}"
            )


def _cells(figures: Report) -> tuple[str, str]:
    if not figures:
        return "unchecked", ""
    return f"{figures['error_percent']:.4g} %", f"{figures.get('cosine', math.nan):.6f}"


_OPTIONS = (
    click.option("--expect", "--benchmarkDataFile", type=FILE, help="Outputs to compare with."),
    click.option(
        "--threshold",
        "--accuracyThreshold",
        type=click.FloatRange(0),
        default=0.5,
        show_default=True,
        help="The mean relative error that --expect allows, in per cent.",
    ),
    click.option("--cosineDistanceThreshold", "cosine", type=click.FloatRange(max=1), hidden=True),
    official.accepted(
        "benchmarkDataType", ("FLOAT", "INT32", "INT8", "UINT8"), "benchmark has no such type"
    ),
    official.switch("timeProfiling", "profiles"),
)


def benchmark_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --timeProfiling, and the options that `command` takes as one `expectation`."""

    @functools.wraps(command)
    def with_expectation(
        workload: Workload,
        expect: Path | None,
        threshold: float,
        cosine: float | None,
        profiles: bool | None,
        **others: Any,
    ) -> None:
        if profiles and others["as_json"]:
            raise click.UsageError("For --timeProfiling as JSON, use `opulate profile --json`.")
        least = None if cosine is None or cosine < _LOWEST_COSINE else cosine
        expectation = expect and Expectation(expect, read_expected(expect), threshold, least)
        command(workload, expectation=expectation, **others)
        if profiles:
            from opulate.cli.profile import print_profile

            say()
            print_profile(workload, others["runs"] or LEAST_RUNS)

    return official.with_options(with_expectation, _OPTIONS)
