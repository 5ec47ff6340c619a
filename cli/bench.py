"""`opulate bench`."""

from __future__ import annotations

import click

from opulate.cli.benchmark import (
    LEAST_RUNS,
    WARMUP,
    Expectation,
    benchmark_options,
    print_timing,
    time_runs,
)
from opulate.cli.console import json_option, print_json
from opulate.cli.options import Workload, job_options


@click.command()
@job_options
@click.option(
    "--warmup",
    "--warmUpLoopCount",
    type=click.IntRange(0),
    default=WARMUP,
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
    help=f"How long to go on, for at least {LEAST_RUNS} runs.",
)
@benchmark_options
@json_option
def command(
    workload: Workload,
    warmup: int,
    runs: int | None,
    seconds: float,
    expectation: Expectation | None,
    as_json: bool,
) -> None:
    """Time whole runs of a model. Inputs are as for `run`."""
    feeds = workload.feeds()
    figures = expectation.measure(workload.session.run(feeds)) if expectation else {}
    timing = time_runs(workload, feeds, warmup, runs or LEAST_RUNS, 0 if runs else seconds)
    if as_json:
        shapes = {name: array.shape for name, array in feeds.items()}
        checked = {"outputs": figures} if expectation else {}
        print_json(workload.describe() | {"inputs": shapes} | timing | checked)
    else:
        print_timing(workload, timing)
    if expectation:
        expectation.judge(figures, quietly=as_json)
