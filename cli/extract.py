"""`opulate extract`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from opulate.base.errors import in_file
from opulate.base.guard import claim_output
from opulate.cli.console import say
from opulate.cli.input_options import shape_option
from opulate.cli.options import FILE, load_with_shapes, model_argument
from opulate.schema.dtypes import Shape


@click.command()
@model_argument
@click.option(
    "--from",
    "starts",
    metavar="TENSOR",
    multiple=True,
    help="An input of the part. Repeat for several.  [default: the model's]",
)
@click.option(
    "--to",
    "ends",
    metavar="TENSOR",
    multiple=True,
    help="An output of the part. Repeat for several.  [default: the model's]",
)
@shape_option
@click.option("-o", "--output", type=FILE, required=True, help="The .ms file to write.")
def command(
    path: Path,
    starts: Sequence[str],
    ends: Sequence[str],
    shapes: Mapping[str, Shape],
    output: Path,
) -> None:
    """Cut out the part of a model between named tensors."""
    claim_output(output)
    model = load_with_shapes(path, shapes)
    known = model.tensors_by_name()

    def names(texts: Sequence[str]) -> list[str] | None:
        return [n for text in texts for n in ([text] if text in known else text.split(","))] or None

    with in_file(path):
        part = model.extract(inputs=names(starts), outputs=names(ends))
    part.save(output)
    say(f"Saved {output}: {part!r}")
