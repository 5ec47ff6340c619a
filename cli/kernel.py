"""`opulate kernel`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from opulate.app.kernel import write_kernels
from opulate.base.errors import in_file
from opulate.cli.console import json_option, print_json, say
from opulate.cli.input_options import input_option, shape_option
from opulate.cli.options import FILE, load_with_shapes, model_argument
from opulate.inputs.arrays import gather_inputs, input_specs
from opulate.schema.dtypes import Shape


@click.command()
@model_argument
@click.option("-o", "--output", type=FILE, required=True, help="A folder.")
@input_option
@shape_option
@json_option
def command(
    path: Path, output: Path, sources: Sequence[str], shapes: Mapping[str, Shape], as_json: bool
) -> None:
    """Write C++ skeletons for a model's Custom operators.

    Each comes with test vectors from the plugin's numpy kernel. A skeleton that exists is kept.
    """
    model = load_with_shapes(path, shapes)
    inputs = gather_inputs(input_specs(model), sources) if sources else None
    with in_file(path):
        written, kept = write_kernels(model, output, inputs)
    if as_json:
        print_json({"files": written, "kept": kept})
        return
    for line in (*(f"Wrote {file}" for file in written), *(f"Kept {file}" for file in kept)):
        say(line)
