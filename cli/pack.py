"""`opulate pack`."""

from __future__ import annotations

from pathlib import Path

import click

from opulate.base.errors import in_file
from opulate.base.guard import claim_output
from opulate.cli.console import say
from opulate.cli.options import FILE
from opulate.graph import Model
from opulate.graph.io.pack import pack_into
from opulate.inputs.text import read_text


@click.command()
@click.argument("path", metavar="JSON", type=FILE)
@click.option("-o", "--output", type=FILE, help="The .ms file.  [default: JSON as .ms]")
def command(path: Path, output: Path | None) -> None:
    """Make a model from what `dump` wrote."""
    text = read_text(path)
    output = claim_output(output or path.with_suffix(".ms"), is_made_up=not output)
    with in_file(path):
        pack_into(model := Model(), text, path)
    model.save(output)
    say(f"Saved {output}: {model!r}")
