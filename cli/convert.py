"""`opulate convert`: a source format to .ms, .ms to ONNX, and .ms to a smaller .ms."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from opulate.base.errors import InputError, printable
from opulate.base.files import file_kind, read_source
from opulate.base.guard import claim_output
from opulate.cli.console import json_option
from opulate.cli.convert_checks import CommandChecks
from opulate.cli.convert_flags import LiteFlags, lite_flags
from opulate.cli.convert_quantize import QuantizeFlags, quantize_options
from opulate.cli.convert_report import Report
from opulate.cli.input_options import image_options, input_option, seed_option, shape_option
from opulate.cli.official import runtime_option
from opulate.converter.pipeline import Options
from opulate.converter.pixels import Pixels
from opulate.converter.sources import open_source
from opulate.converter.sources.base import SourceFile, SourceFormat
from opulate.converter.sources.bundles import is_saved_model
from opulate.graph import Model, load
from opulate.inputs.arrays import by_name, input_specs, read_arrays
from opulate.inputs.images import ImageOptions
from opulate.inputs.labels import read_labels
from opulate.schema.dtypes import Shape

T = TypeVar("T")

_FILE = click.Path(path_type=Path)
_LITE_TYPES = {"FLOAT": "float32"} | {n.upper(): n for n in ("float32", "int8", "uint8", "int32")}


@click.command()
@click.argument("source", type=_FILE, required=False, metavar="SOURCE")
@click.option("-o", "--output", type=_FILE, help="A .ms or .onnx file.  [default: SOURCE as .ms]")
@shape_option
@click.option(
    "--input-name",
    "input_names",
    metavar="NAME",
    multiple=True,
    help="Start a TensorFlow graph at this tensor.",
)
@click.option(
    "--output-name",
    "output_names",
    metavar="NAME",
    multiple=True,
    help="End a TensorFlow graph or a Caffe net at this tensor.",
)
@click.option("--signature", metavar="NAME", help="Which signature, or which model of a .task.")
@click.option(
    "--keep-state/--no-keep-state",
    default=None,
    help="Whether a TFLite sequence LSTM goes on from the last run.",
)
@click.option("--nhwc-inputs", is_flag=True, help="Take an NCHW model's 4-D inputs as NHWC.")
@click.option("--float-inputs", is_flag=True, help="Take quantised inputs as float32.")
@click.option("--float-outputs", is_flag=True, help="Give quantised outputs as float32.")
@click.option(
    "--pixels",
    type=click.Choice(get_args(Pixels), case_sensitive=False),
    help="Take pictures as these bytes, with --mean, --scale and --channel-order built in.",
)
@click.option("--labels", type=_FILE, help="Names of the classes, to keep beside the model.")
@click.option("--allow-custom", is_flag=True, help="Write unknown operators as Custom nodes.")
@click.option(
    "--allow-device-faults",
    is_flag=True,
    help="Write a file for opulate alone, even if a device would compute it wrongly.",
)
@click.option("--opset", type=int, help="That of an .onnx output.  [default: 18]")
@click.option("--custom-domain", metavar="NAME", help="The ONNX domain to write Custom nodes in.")
@quantize_options
@click.option("--verify/--no-verify", default=True, help="Run the source beside the result.")
@click.option("--expect", type=_FILE, help="Verify against these outputs for -i: .npy or .npz.")
@click.option("--strict", is_flag=True, help="Fail if unverified, or if a device refuses it.")
@runtime_option
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The error allowed, as a share of an output's largest value.  [default: 0.001]",
)
@input_option
@seed_option
@image_options
@json_option
@lite_flags
def command(
    source: Path | None,
    output: Path | None,
    shapes: Mapping[str, Shape],
    input_names: tuple[str, ...],
    output_names: tuple[str, ...],
    signature: str | None,
    keep_state: bool | None,
    nhwc_inputs: bool,
    float_inputs: bool,
    float_outputs: bool,
    pixels: Pixels | None,
    labels: Path | None,
    allow_custom: bool,
    allow_device_faults: bool,
    opset: int | None,
    custom_domain: str | None,
    quantizing: QuantizeFlags,
    verify: bool,
    expect: Path | None,
    strict: bool,
    runtime: str | None,
    tolerance: float | None,
    sources: tuple[str, ...],
    seed: int,
    image: ImageOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Convert a model to .ms, or .ms to ONNX or to a smaller .ms.

    SOURCE may be ONNX, TFLite, MindIR, a frozen TensorFlow graph, a Caffe .prototxt, or a
    PyTorch .pt2, which can run code when it is loaded.
    The source and the result run on the same inputs, and the file is written only if they agree.
    The options from --fmk on are converter_lite's.
    """
    lite = LiteFlags(**flags)
    source = _either(source, lite.model_file, "SOURCE", "--modelFile")
    if source is None:
        raise click.UsageError("Missing argument 'SOURCE'.")
    foreign = _foreign(source, lite.weight_file, input_names, output_names, signature, keep_state)
    kind = foreign and foreign.kind
    layout = kind and kind.layout
    lite.check_source(kind)
    if tolerance is not None and math.isnan(tolerance):
        raise click.UsageError("--tolerance must be a number")
    if nhwc_inputs and lite.input_format == "NCHW":
        raise click.UsageError("--nhwc-inputs contradicts --inputDataFormat=NCHW")
    if nhwc_inputs and kind is None:
        raise click.UsageError("--nhwc-inputs needs the source, not a .ms file")
    nhwc_inputs |= lite.makes_inputs_nhwc(kind)
    is_layout_open = layout == "NCHW" and not nhwc_inputs and not lite.input_format

    def port_type(is_float: bool, name: str | None, side: str) -> str | None:
        asked = "float32" if is_float else None, _LITE_TYPES.get(name or "")
        return _either(*asked, f"--float-{side}s", f"--{side}DataType")

    output = _output(source, kind, _either(output, lite.output, "-o", "--outputFile"))
    export_options = {"opset": opset, "custom_domain": custom_domain}
    export_options = {name: value for name, value in export_options.items() if value is not None}
    if export_options and output.suffix.lower() != ".onnx":
        raise click.UsageError("--opset and --custom-domain need an .onnx output")
    _check_verifying(verify, strict, runtime, output)
    if expect and not (sources and verify):
        raise click.UsageError("--expect needs the inputs, with -i, and contradicts --no-verify")
    report = Report(as_json)
    recipe = quantizing.recipe(image, lite, is_layout_open, report.fit)
    opened, shapes = _opened(source, foreign, shapes)
    is_nchw = layout == "NHWC" and lite.input_format == "NCHW"
    options = Options(
        input_shapes=shapes,
        input_layout="NHWC" if nhwc_inputs else "NCHW" if is_nchw else None,
        output_layout=lite.output_format,
        input_type=port_type(float_inputs, lite.input_type, "input"),
        output_type=port_type(float_outputs, lite.output_type, "output"),
        optimizes=lite.optimize != "none" and not lite.no_fusion,
        allow_custom=allow_custom,
        allow_device_faults=allow_device_faults,
        recipe=recipe,
    )
    checks = CommandChecks(
        source,
        source=opened,
        options=options,
        output=output,
        report=report,
        input_files=sources,
        image=image,
        seed=seed,
        verifies=verify,
        tolerance=tolerance,
        bound=quantizing.stated_bound(),
        is_strict=strict,
        must_run=bool(lite.infer),
        trains=lite.train_model,
        expected=read_arrays(expect) if expect else None,
        labels=read_labels(labels) if labels else [],
        pixels=pixels,
    )
    model = checks.convert(runtime, export_options)
    report.written(source, output, model)
    if lite.model_file and is_layout_open and any(len(t.shape) == 4 for t in model.inputs):
        warnings.warn(
            "the inputs keep their NCHW layout, as with today's converter_lite, but that of 2.0 "
            "made them NHWC; pass --inputDataFormat=NHWC for that, or NCHW to silence this",
            stacklevel=1,
        )


def _foreign(
    source: Path,
    weights: str | None,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    signature: str | None,
    keep_state: bool | None,
) -> SourceFile | None:
    """The source, unless it is a .ms file."""
    is_own = not is_saved_model(source) and file_kind(read_source(source)[0]) == "ms"
    if is_own and not (weights or inputs or outputs or signature or keep_state):
        return None
    try:
        return open_source(
            source, weights or None, inputs, outputs, signature, keep_state=keep_state
        )
    except InputError as error:  # an option that is for another format
        raise click.UsageError(error.reason) from None


def _check_verifying(verify: bool, strict: bool, runtime: str | None, output: Path) -> None:
    if strict and not verify:
        raise click.UsageError("--strict contradicts --no-verify")
    if runtime and output.suffix.lower() == ".onnx":
        raise click.UsageError("--runtime needs a .ms output")


def _either(own: T | None, lite: T | None, own_name: str, lite_name: str) -> T | None:
    if own is not None and lite is not None and own != lite:
        raise click.UsageError(f"{own_name} contradicts {lite_name}; give one of them")
    return lite if own is None else own


def _output(source: Path, kind: SourceFormat | None, output: Path | None) -> Path:
    """Checked now, so that a long conversion does not end in a path that cannot be written."""
    if output is None and kind is None:
        raise click.UsageError("give the output with -o: a .onnx file, or another .ms file")
    if output and output.suffix.lower() == ".tflite":
        name = printable(str(output))
        raise click.UsageError(f"{name}: the output can be .ms or .onnx, not TFLite")
    return claim_output(output or source.with_suffix(".ms"), is_made_up=output is None)


def _opened(
    path: Path, source: SourceFile | None, shapes: Mapping[str, Shape]
) -> tuple[SourceFile | Model, Mapping[str, Shape]]:
    """The source, and `shapes` by the full names of its inputs."""
    if source is None:
        model = load(path)
        return model, by_name(shapes, list(input_specs(model)))
    return source, shapes and by_name(shapes, source.kind.input_names(source.data))
