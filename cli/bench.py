"""`opulate bench`."""

from __future__ import annotations

import time
from collections.abc import Callable

import click
import numpy as np

from opulate.cli.console import json_option, print_json, print_table, say
from opulate.cli.options import Job, job_options
from opulate.graph.display import counted

_LEAST_RUNS = 10
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@click.command()
@job_options
@click.option(
    "--warmup",
    "--warmUpLoopCount",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="Runs that are not counted.",
)
@click.option(
    "--runs", "--loopCount", type=click.IntRange(1), help="Runs to time.  [default: by --seconds]"
)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=2.0,
    show_default=True,
    help=f"How long to go on, for at least {_LEAST_RUNS} runs.",
)
@json_option
def command(job: Job, warmup: int, runs: int | None, seconds: float, as_json: bool) -> None:
    """Time whole runs of a model. Inputs are as for `run`."""
    feeds = job.feeds()

    def run() -> object:
        return job.session.run(feeds)

    for _ in range(warmup):
        run()
    times = 1e3 * np.array(_measure(run, runs or _LEAST_RUNS, 0 if runs else seconds))
    figures = {name: float(np.percentile(times, rank)) for name, rank in _PERCENTILES.items()}
    figures |= {"mean": times.mean(), "stdev": times.std()}
    rate = 1e3 / times.mean()
    if as_json:
        shapes = {name: array.shape for name, array in feeds.items()}
        counts = {"inputs": shapes, "warmup": warmup, "runs": len(times)}
        print_json(job.describe() | counts | {"milliseconds": figures, "runs_per_second": rate})
        return
    say(f"{job}: {counted(len(times), 'run')} after {warmup} to warm up, {rate:,.1f} a second")
    headers = ["", *(f">{name}" for name in figures)]
    print_table(headers, [["ms", *(f"{figure:.3f}" for figure in figures.values())]])


def _measure(run: Callable[[], object], least_runs: int, least_seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + least_seconds
    while (start := time.perf_counter()) < deadline or len(times) < least_runs:
        run()
        times.append(time.perf_counter() - start)
    return times
