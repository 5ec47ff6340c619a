"""`opulate profile`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from opulate.base.errors import printable
from opulate.base.files import write_atomically
from opulate.base.guard import claim_output
from opulate.cli.console import json_option, print_json, print_table, say
from opulate.cli.options import FILE, Workload, job_options
from opulate.graph import Node
from opulate.graph.display import counted, format_count
from opulate.graph.names import unique_names
from opulate.runtime.profile import StepProfile

Row = dict[str, Any]

_FIGURES = (">ms", ">%", ">GFLOP/s")


@click.command()
@job_options
@click.option(
    "--runs", type=click.IntRange(1), default=10, show_default=True, help="Runs to measure."
)
@click.option("--top", type=click.IntRange(1), help="List only the slowest steps.")
@click.option("--trace", type=FILE, help="Write a JSON trace that Perfetto opens.")
@click.option(
    "--plan", is_flag=True, help="Print the plan's buffers and launches, and time nothing."
)
@json_option
def command(
    workload: Workload, runs: int, top: int | None, trace: Path | None, plan: bool, as_json: bool
) -> None:
    """Time each node, and say who runs it. Inputs are as for `run`."""
    if plan:
        if trace or as_json:
            raise click.UsageError("--plan prints text alone, so it takes no --json and no --trace")
        for line in workload.session.explain(workload.feeds()).splitlines():
            say(line)
        return
    if trace:
        claim_output(trace)
    print_profile(workload, runs, top, trace, as_json)


def print_profile(
    workload: Workload,
    runs: int,
    top: int | None = None,
    trace: Path | None = None,
    as_json: bool = False,
) -> None:
    steps = workload.session.profile(workload.feeds(), runs=runs)
    nodes = workload.model.nodes
    names = dict(zip(nodes, unique_names(nodes, "node"), strict=True))
    rows = [_row(step, names, runs) for step in steps]
    if trace:
        write_atomically(trace, json.dumps(_trace(workload, steps, rows)).encode())
    total = _totals(rows)
    listed = sorted(rows, key=lambda row: -row["milliseconds"])[:top] if top else rows
    if as_json:
        print_json(workload.describe() | {"runs": runs} | total | {"steps": listed})
        return
    _print_steps(listed, total)
    _print_operators(rows, total)
    _print_declined(rows)
    work = format_count(total["flops"], "FLOP")
    say(f"{workload}: {total['milliseconds']:.3f} ms for {work} in {counted(len(rows), 'step')}")
    if trace:
        say(f"Saved {trace}")


def _row(step: StepProfile, names: Mapping[Node, str], runs: int) -> Row:
    calls = len(step.spans) / runs  # more than one, in a loop
    row = {
        "nodes": [names[node] for node in step.nodes],
        "ops": [node.op for node in step.nodes],
        "provider": step.provider,
        "declined": step.declined,
        "calls": calls,
    }
    return row | _figures(1e3 * step.seconds * calls, round(step.flops * calls))


def _figures(milliseconds: float, flops: int) -> Row:
    rate = flops / milliseconds / 1e6 if milliseconds else 0.0
    return {"milliseconds": milliseconds, "flops": flops, "gflops_per_second": rate}


def _totals(rows: Sequence[Row]) -> Row:
    return _figures(sum(row["milliseconds"] for row in rows), sum(row["flops"] for row in rows))


def _cells(row: Row, total: Row) -> tuple[str, str, str]:
    share = 100 * row["milliseconds"] / (total["milliseconds"] or 1)
    rate = f"{row['gflops_per_second']:.1f}" if row["flops"] else ""
    return f"{row['milliseconds']:.3f}", f"{share:.1f}", rate


def _print_steps(rows: Sequence[Row], total: Row) -> None:
    cells = [(r["nodes"][0], " + ".join(r["ops"]), r["provider"], *_cells(r, total)) for r in rows]
    print_table(("Node", "Operators", "Provider", *_FIGURES), cells)
    say()


def _print_operators(rows: Sequence[Row], total: Row) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["ops"][0], row["provider"]].append(row)
    ranked = sorted(groups.items(), key=lambda group: -_totals(group[1])["milliseconds"])
    cells = [(*key, len(group), *_cells(_totals(group), total)) for key, group in ranked]
    print_table(("Operator", "Provider", ">Steps", *_FIGURES), cells)
    say()


def _print_declined(rows: Sequence[Row]) -> None:
    nodes = defaultdict(list)
    for row in rows:
        if row["declined"]:
            nodes[row["ops"][0], row["provider"], "; ".join(row["declined"])].append(row["nodes"])
    if nodes:
        cells = [(op, len(group), to, why) for (op, to, why), group in nodes.items()]
        print_table(("Operator", ">Steps", "Fell back to", "Because"), cells)
        say()


def _trace(workload: Workload, steps: Sequence[StepProfile], rows: Sequence[Row]) -> dict[str, Any]:
    """The Trace Event format, whose times are microseconds."""
    origin = min((step.spans[0][0] for step in steps), default=0)
    thread = {"pid": 1, "tid": 1}
    events = [
        {
            "name": " + ".join(map(printable, row["ops"])),
            "cat": row["provider"],
            "ph": "X",
            "ts": 1e6 * (start - origin),
            "dur": 1e6 * (end - start),
            "args": {"nodes": list(map(printable, row["nodes"])), "flops": step.flops},
        }
        for step, row in zip(steps, rows, strict=True)
        for start, end in step.spans
    ]
    events.sort(key=lambda event: event["ts"])
    title = {"name": "process_name", "ph": "M", "args": {"name": printable(str(workload))}}
    return {"traceEvents": [event | thread for event in (title, *events)], "displayTimeUnit": "ms"}
