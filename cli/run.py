"""`opulate run`."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from opulate.base.errors import InputError, OpulateError
from opulate.base.guard import claim_output
from opulate.cli.benchmark import (
    WARMUP,
    Expectation,
    Report,
    benchmark_options,
    print_timing,
    time_runs,
)
from opulate.cli.console import json_option, print_json, print_table, say, track
from opulate.cli.options import FILE, Workload, job_options
from opulate.cli.outputs import (
    claim_in_folder,
    format_value,
    names_a_folder,
    save_outputs,
    summarise,
)
from opulate.graph.display import counted
from opulate.graph.infer.inference import declared_spec
from opulate.inputs import images
from opulate.inputs.arrays import files_in, split_source
from opulate.inputs.labels import class_labels, read_labels, score_rows, top_classes
from opulate.schema.dtypes import Array

_CHOOSE_A_SUBGRAPH = ("PartialFusion", "Switch", "SwitchLayer")  # so their results are no arrays


@click.command()
@job_options
@click.option(
    "-o", "--output", type=FILE, help="Save to .npz, .npy, .bin, .txt, an image or a folder."
)
@click.option(
    "-t", "--tensor", "tensors", metavar="NAME", multiple=True, help="Return this tensor instead."
)
@click.option("--all-tensors", is_flag=True, help="Return every computed tensor.")
@click.option("--check-finite", is_flag=True, help="Stop at the first NaN or infinity.")
@click.option("--labels", type=FILE, help="Names of the classes.  [default: those kept]")
@click.option("--top", type=click.IntRange(1), help="Show the best classes.  [5 with --labels]")
@click.option("--show", is_flag=True, help="Sketch inputs and outputs that are images.")
@click.option("--loopCount", "runs", type=click.IntRange(1), hidden=True)
@click.option("--warmUpLoopCount", "warmup", type=click.IntRange(0), default=WARMUP, hidden=True)
@benchmark_options
@json_option
def command(
    workload: Workload,
    output: Path | None,
    tensors: Sequence[str],
    all_tensors: bool,
    check_finite: bool,
    labels: Path | None,
    top: int | None,
    show: bool,
    runs: int | None,
    warmup: int,
    expectation: Expectation | None,
    as_json: bool,
) -> None:
    """Run a model and summarise its outputs.

    An INPUT is a .npy, .npz, raw .bin or image file, or a folder of them. With none, the inputs
    are random. --modelFile and --inDataFile are read as MindSpore Lite's benchmark reads them.
    """
    if output and not names_a_folder(output):
        claim_output(output)
    # Pixels on the wrong scale show in a picture, but scores and boxes look as good as ever.
    kept = None if tensors or all_tensors else class_labels(workload.model)
    names = read_labels(labels) if labels else kept or None
    if names or top or not all(images.is_picture(y.shape) for y in workload.model.outputs):
        workload = replace(workload, image=replace(workload.image, needs_scale=True))
    runner = _Runner(
        workload,
        _computed_tensors(workload) if all_tensors else tensors or None,
        check_finite,
        names,
        top or (5 if names else 0),
    )
    if any(
        split_source(source, workload.session.inputs)[1].is_dir() for source in workload.sources
    ):
        if expectation or show or runs:
            raise click.UsageError("--expect, --show and --loopCount take one input, not a folder.")
        _run_folder(runner, output, as_json)
        return
    feeds = workload.feeds()
    outputs, report = runner.run(feeds)
    figures = expectation.measure(outputs) if expectation else {}
    for name, entry in figures.items():
        report["outputs"][name] |= entry
    if runs:
        report["timing"] = time_runs(workload, feeds, warmup, runs)
    if output:
        save_outputs(outputs, output, workload.image.layout)
    if as_json:
        print_json(workload.describe() | report)
    else:
        _print_run(workload, report)
        if show:
            _print_sketches([*feeds.items(), *outputs.items()], workload.image.layout)
        if output:
            say(f"Saved {output}")
    if expectation:
        expectation.judge(figures, quietly=as_json)


def _computed_tensors(workload: Workload) -> list[str]:
    """In the order of execution. A loop's own tensors have no one value, so they are left out."""
    model = workload.model
    keys = {tensor: key for key, tensor in reversed(model.tensors_by_name().items())}
    nodes = model.subgraphs[0].nodes
    computed = [t for node in nodes if node.op not in _CHOOSE_A_SUBGRAPH for t in node.outputs]
    numeric = [tensor for tensor in computed if tensor.dtype.kind != "O"]
    return [keys[tensor] for tensor in dict.fromkeys([*numeric, *model.outputs])]


@dataclass(frozen=True)
class _Runner:
    workload: Workload
    tensors: Sequence[str] | None
    check_finite: bool
    labels: Sequence[str] | None
    top: int

    def run(self, feeds: Mapping[str, Array]) -> tuple[dict[str, Array], Report]:
        start = time.perf_counter()
        outputs = self.workload.session.run(
            feeds, outputs=self.tensors, check_finite=self.check_finite
        )
        elapsed = time.perf_counter() - start
        summaries = {name: summarise(array) for name, array in outputs.items()}
        if self.top:
            for name, rows in self._scores(outputs).items():
                summaries[name]["top"] = [top_classes(row, self.top, self.labels) for row in rows]
        inputs = {name: summarise(array) for name, array in feeds.items()}
        return outputs, {"milliseconds": 1e3 * elapsed, "inputs": inputs, "outputs": summaries}

    def _scores(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs that have a value for each class, as real numbers."""
        scores = {}
        for name, array in outputs.items():
            rows = score_rows(array)
            if rows is not None and (self.labels is None or len(self.labels) == rows.shape[1]):
                quant = declared_spec(self.workload.model.tensor(name)).quant
                scores[name] = quant.dequantize(rows) if quant and rows.itemsize == 1 else rows
        if not scores:
            classes = "classes" if self.labels is None else counted(len(self.labels), "label")
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
            raise InputError(f"no output has a score for each of the {classes}: there is {shapes}")
        return scores


def _print_run(workload: Workload, report: Report) -> None:
    is_random = workload.session.inputs and not workload.sources
    given = f" on random inputs (seed {workload.seed})" if is_random else ""
    say(f"{workload}: {report['milliseconds']:.1f} ms for a first run{given}")
    rows = [
        [role, name, *_cells(summary)]
        for role in ("input", "output")
        for name, summary in report[f"{role}s"].items()
    ]
    print_table(("", "Name", "Type", ">Min", ">Max", ">Mean", "Values"), rows)
    for name, summary in report["outputs"].items():
        if count := summary.get("not_finite"):
            say(f"{name!r} has {count:,} NaN or infinite values; --check-finite finds the first")
        for sample, best in enumerate(summary.get("top", ())):
            title = name + f", sample {sample}" * (len(summary["top"]) > 1)
            cells = [(c["index"], format_value(c["score"]), c["label"] or "") for c in best]
            say()
            print_table((">Class", ">Score", "Label" * bool(cells[0][2])), cells, title)
    if "timing" in report:
        say()
        print_timing(workload, report["timing"])


def _cells(summary: Report) -> list[str]:
    figures = [format_value(summary.get(key, "")) for key in ("min", "max", "mean")]
    has_more = math.prod(summary["shape"]) > len(summary["first"])
    values = " ".join(map(format_value, summary["first"])) + " ..." * has_more
    return [f"{summary['dtype']}{list(summary['shape'])}", *figures, values]


def _print_sketches(arrays: Sequence[tuple[str, Array]], layout: str | None) -> None:
    pictures = [(name, images.as_picture(array, layout)) for name, array in arrays]
    if all(picture is None for _, picture in pictures):
        say("No input or output has the shape of an image.")
    for name, picture in pictures:
        if picture is not None:
            say(name, style="bold")
            click.echo("\n".join(images.sketch(picture)))


def _run_folder(runner: _Runner, output: Path | None, as_json: bool) -> None:
    """Run once for each file of the one source that is a folder. A bad file stops no other."""
    workload = runner.workload
    split = [split_source(source, workload.session.inputs) for source in workload.sources]
    (name, folder), *others = [pair for pair in split if pair[1].is_dir()]
    if others:
        raise click.UsageError("Only one input can be a folder; put the others in .npz files.")
    position, files = split.index((name, folder)), files_in(folder)
    if output:
        if output.resolve() == folder.resolve() or not names_a_folder(output):
            raise click.UsageError("For a folder of inputs, --output must be another folder.")
        claim_in_folder(output, [f"{file.name}.npz" for file in files])
    reports: list[Report] = []
    for file in track(files, "Running"):
        sources = list(workload.sources)
        sources[position] = f"{name}={file}" if name else str(file)
        try:
            outputs, report = runner.run(workload.feeds(sources))
        except images.ScaleNeeded:  # no fault of this one file
            raise
        except OpulateError as error:
            reports.append({"file": file.name, "error": str(error)})
            continue
        if output:
            save_outputs(outputs, output / f"{file.name}.npz")
        reports.append({"file": file.name} | report)
    if as_json:
        print_json(workload.describe() | {"files": reports})
    else:
        print_table(("File", ">ms", "Result"), map(_file_row, reports))
    if failed := [report for report in reports if "error" in report]:
        count = f"{len(failed)} of {counted(len(files), 'file')} failed"
        raise click.ClickException(f"{count}, first {failed[0]['file']}: {failed[0]['error']}")


def _file_row(report: Report) -> tuple[str, str, str]:
    def result(name: str, summary: Report) -> str:
        if "top" in summary:
            best = summary["top"][0]
            return ", ".join(f"{c['label'] or c['index']} {format_value(c['score'])}" for c in best)
        kind, low, high, *_ = _cells(summary)
        return f"{name} {kind}" + f" from {low} to {high}" * bool(low)

    if "error" in report:
        return report["file"], "", f"error: {report['error']}"
    results = "; ".join(result(*item) for item in report["outputs"].items())
    return report["file"], f"{report['milliseconds']:.1f}", results
