"""opulate compare"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from opulate.base.errors import InputError
from opulate.base.files import read_source, write_atomically
from opulate.base.guard import claim_output
from opulate.cli.console import json_option, plain, print_json, print_table, say
from opulate.cli.input_options import image_options, input_option, seed_option, shape_option
from opulate.cli.options import FILE, load_with_shapes
from opulate.converter.checking.compare import (
    Comparison,
    TensorComparison,
    compare,
)
from opulate.converter.checking.verdict import TOLERANCE
from opulate.converter.sources import find_format, open_source
from opulate.inputs.arrays import gather_inputs, input_specs
from opulate.inputs.images import ImageOptions
from opulate.schema.dtypes import Shape

_STYLES = {"ok": "green", "diverges": "bold red", "unchecked": "dim"}


@click.command()
@click.argument("reference", metavar="A", type=FILE)
@click.argument("candidate", metavar="[B]", type=FILE, required=False)
@click.option("--signature", metavar="NAME", help="The signature of a TFLite reference.")
@input_option
@shape_option
@seed_option
@image_options
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=TOLERANCE,
    show_default=True,
    help="The largest error allowed, as a share of the reference tensor's peak.",
)
@click.option("--isolate", is_flag=True, help="Feed each node the reference's values.")
@click.option("--backend", default="auto", show_default=True, help="What runs the model tested.")
@click.option(
    "--reference-backend", default="numpy", show_default=True, help="What runs a .ms reference."
)
@click.option("--html", "page", metavar="FILE", type=FILE, help="Write a report with a plot.")
@json_option
def command(
    reference: Path,
    candidate: Path | None,
    signature: str | None,
    sources: tuple[str, ...],
    shapes: dict[str, Shape],
    seed: int,
    image: ImageOptions,
    page: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the node at which two models, or two backends, part.

    A is the reference and B the .ms model tested; a file of a source format is the reference in
    either place. With A alone, --backend is tested against --reference-backend.
    The exit code is 1 if any tensor is past the tolerance.
    """
    candidate = candidate or reference
    if _is_source(candidate):
        if _is_source(reference):
            raise InputError("one model must be a .ms file; make it with `opulate convert`")
        reference, candidate = candidate, reference
    if page:
        claim_output(page)
    model = load_with_shapes(candidate, shapes)
    inputs = gather_inputs(input_specs(model), sources, seed=seed, image=image)
    chosen = open_source(reference, signature=signature) if signature else reference
    comparison = compare(chosen, model, inputs, **options)
    if page:
        write_atomically(page, comparison.to_html().encode())
    if as_json:
        print_json(_document(comparison))
    else:
        _print(comparison)
    if not comparison.passed:
        raise click.exceptions.Exit(1)


def _is_source(path: Path) -> bool:
    return find_format(read_source(path)[0]) is not None


def _document(comparison: Comparison) -> dict[str, Any]:
    first = comparison.first_divergence
    summary = {"passed": comparison.passed, "first_divergence": first and asdict(first)}
    return summary | asdict(comparison)


def _print(comparison: Comparison) -> None:
    headers = ["node", "operator", "reference", ">max error", ">of peak", ">cosine", ">SNR dB", ""]
    title = f"{comparison.candidate} against {comparison.reference}"
    print_table(headers, map(_cells, comparison.tensors), title)
    say()
    say(comparison, style="green" if comparison.passed else "bold red")
    for name in comparison.unchecked_outputs:
        say(f"The reference's output {name!r} is unchecked: the model tested has nothing for it.")
    if comparison.reference == comparison.candidate:
        say("Both sides have the same name and backend.", style="dim")
    if comparison.count("diverges") > 1 and not comparison.is_isolated:
        say("--isolate tells each node's own error from what it passes on.", style="dim")


def _cells(row: TensorComparison) -> list[object]:
    figures = row.difference.cells() if row.difference else [""] * 4
    status = plain(f"{row.status} ({row.note})" if row.note else row.status, _STYLES[row.status])
    return [row.node or row.tensor, row.op, row.reference or "", *figures, status]
