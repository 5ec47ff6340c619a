"""`opulate app`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import click

from opulate.app.project import Language, write_app
from opulate.cli.console import json_option, print_json, say
from opulate.cli.input_options import image_options, input_option, shape_option
from opulate.cli.official import runtime_option
from opulate.cli.options import FILE, load_with_shapes, model_argument
from opulate.converter.pixels import baked
from opulate.graph.display import counted
from opulate.graph.state import cache_pairs
from opulate.inputs.arrays import gather_inputs, input_specs
from opulate.inputs.images import ImageOptions, is_picture
from opulate.inputs.labels import read_labels
from opulate.schema.dtypes import Shape


@click.command()
@model_argument
@click.option("-o", "--output", type=FILE, required=True, help="A module's folder, such as entry.")
@click.option(
    "--language", type=click.Choice(get_args(Language)), default="arkts", show_default=True
)
@click.option("--name", default="", help="For the class and the files.  [default: MODEL's]")
@click.option("--labels", type=FILE, help="Names of the classes.  [default: those kept]")
@click.option("--float16/--no-float16", default=True, help="Enable it, if the inputs show it safe.")
@input_option
@shape_option
@image_options
@runtime_option
@json_option
def command(
    path: Path,
    output: Path,
    language: Language,
    name: str,
    labels: Path | None,
    float16: bool,
    sources: Sequence[str],
    shapes: Mapping[str, Shape],
    image: ImageOptions,
    runtime: str | None,
    as_json: bool,
) -> None:
    """Write a model's files for a HarmonyOS app, with a self-test.

    Given --mean or --scale, the model takes a picture's RGBA bytes, and does the rest itself.
    """
    model = load_with_shapes(path, shapes)
    if labels:
        model.labels = read_labels(labels)
    pictures = [x for x in model.inputs if is_picture(x.shape)]
    takes_bytes = any(x.dtype.name == "uint8" and (x.quant or x.shape[3] != 4) for x in pictures)
    if image != ImageOptions() or takes_bytes:
        model = baked(model, image)
    specs = input_specs(model)
    caches = cache_pairs(model)
    given = {
        key: spec
        for (key, spec), x in zip(specs.items(), model.inputs, strict=True)
        if x not in caches
    }
    inputs = (
        gather_inputs(given, sources, image=ImageOptions(needs_scale=True)) if sources else None
    )
    app = write_app(
        model,
        output,
        name=name or path.stem,
        language=language,
        inputs=inputs,
        allow_float16=float16,
        runtime=runtime,
    )
    if as_json:
        print_json(asdict(app))
        return
    for file in app.files:
        say(f"Wrote {file}")
    precision = "float16 is enabled" if app.float16 else f"float16 is off, since {app.reason}"
    say(f"It runs on {counted(app.threads, 'thread')}; {precision}")
