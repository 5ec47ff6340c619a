"""`opulate dump`."""

from __future__ import annotations

from pathlib import Path

import click

from opulate.base.guard import claim_output
from opulate.cli.console import say
from opulate.cli.options import FILE, model_argument
from opulate.graph import load
from opulate.graph.io.dump import dump


@click.command()
@model_argument
@click.option("-o", "--output", type=FILE, help="The JSON file.  [default: MODEL as .json]")
def command(path: Path, output: Path | None) -> None:
    """Write a model as JSON to edit, with its weights beside it."""
    model = load(path)
    output = claim_output(output or path.with_suffix(".json"), is_made_up=not output)
    if output.suffix.lower() == ".ms":
        raise click.UsageError("--output names the JSON file, which is no .ms model.")
    say("Saved " + " and ".join(map(str, dump(model, output))))
