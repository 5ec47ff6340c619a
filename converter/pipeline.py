"""`convert`, from a source format to a model that is ready for a device, and `optimize`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opulate.base.errors import (
    in_file,
    within_memory,
)
from opulate.base.files import Source
from opulate.converter import boundary, passes
from opulate.converter.device import (
    Fault,
    broken_rules,
    grouped,
    keep_portable,
    legalize,
    refuse_silent_faults,
)
from opulate.converter.device.container import rename_nodes
from opulate.converter.flatten import flatten
from opulate.converter.hints import proven_hints
from opulate.converter.importers.graph import Imported
from opulate.converter.passes.int8 import lower_to_int8
from opulate.converter.passes.storage import left_wide, store_narrowly
from opulate.converter.pinning import pin_folded_extents, pinning
from opulate.converter.sources import open_source
from opulate.converter.sources.base import SourceFile
from opulate.graph import Model
from opulate.graph.control.raising import raise_in_place
from opulate.graph.state import STATE_IN, STATE_OUT, state_pairs
from opulate.graph.variables import sparing_variables
from opulate.schema.dtypes import Shape

_WIDE_NOTE = (
    "int8 weights became float32 in {}, and in {} more, so the file grew. `--quantize weights` "
    "makes them int8 again, in a form that the official Python package cannot load"
)
_STATE_NOTE = (
    "the model streams, and its state is now {} more inputs and outputs. A Session carries them; "
    f"on a device, start each {STATE_IN}NAME at zero, then feed it the last {STATE_OUT}NAME"
)


class PortabilityWarning(UserWarning):
    """The converted model is right, but the official runtime fails on it, or can on some data."""


class Converted(NamedTuple):
    model: Model
    faults: list[Fault]
    moved_outputs: list[int]
    """The positions of those whose layout is no longer the source's."""


def convert(
    source: Source,
    *,
    input_shapes: Mapping[str, Shape] | None = None,
    nhwc_inputs: bool = False,
    float_inputs: bool = False,
    float_outputs: bool = False,
    allow_custom: bool = False,
    allow_device_faults: bool = False,
    weight_file: Source | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
) -> Model:
    """Convert an ONNX, TFLite, MindIR, TensorFlow or Caffe model, given as a path or as bytes.

    `weight_file` is a Caffe net's .caffemodel, if that does not share its stem. The names say where
    a TensorFlow graph starts and ends, or where a Caffe net ends. `signature` picks one of a TFLite
    file's. A model that a device would compute wrongly is refused, unless `allow_device_faults`.
    """
    opened = open_source(source, weight_file, input_names, output_names, signature)
    model, faults, _ = convert_fully(
        opened,
        input_shapes=input_shapes,
        input_layout="NHWC" if nhwc_inputs else None,
        float_inputs=float_inputs,
        float_outputs=float_outputs,
        allow_custom=allow_custom,
    )
    if not allow_device_faults:
        with in_file(opened.path):
            refuse_silent_faults(faults)
    if failing := [fault for fault in faults if fault.can_fail]:
        warnings.warn(_portability_message(failing), PortabilityWarning, stacklevel=2)
    for fault in grouped([fault for fault in faults if not fault.can_fail]):
        warnings.warn(str(fault), stacklevel=2)
    return model


def convert_fully(
    source: Source | SourceFile,
    *,
    input_shapes: Mapping[str, Shape] | None,
    input_layout: str | None,
    float_inputs: bool,
    float_outputs: bool,
    allow_custom: bool,
    output_layout: str | None = None,
    optimizes: bool = True,
) -> Converted:
    """`convert`, with the options that only converter_lite's flags reach."""
    kind, data, path = open_source(source)

    def build(shapes: Mapping[str, Shape] | None) -> tuple[Imported, list[int]]:
        model, inference = kind.import_model(data, path, shapes, allow_custom)
        usual = kind.layout
        # Ahead of the passes, which cancel the new Transposes where they can.
        moved = boundary.set_output_layout(model, output_layout, usual) if output_layout else []
        if input_layout and input_layout != usual:
            boundary.set_input_layout(model, input_layout)
        if float_inputs:
            boundary.make_inputs_float(model)
        if float_outputs:
            boundary.make_outputs_float(model)
        if optimizes:
            passes.optimize(model, inference)
        lower_to_int8(model, inference)
        flatten(model)
        return Imported(model, inference), moved

    def build_again(shapes: Mapping[str, Shape]) -> Model:
        if input_layout and input_layout != kind.layout:
            shapes = boundary.shapes_before_layout(shapes, input_layout)
        return build({name: shapes[name] for name in kind.input_names(data)})[0].model

    with in_file(path), within_memory("converting"):
        (model, inference), moved = build(input_shapes)
        pin_folded_extents(model, build_again)
        faults = legalize(model, inference)
        if any(narrowness := kind.narrowness(data)):
            store_narrowly(model, halves=narrowness.has_halves)
            faults = legalize(model)  # again, since nodes now compute some of the weights
            if wide := left_wide(model):
                warnings.warn(_WIDE_NOTE.format(wide[0], len(wide) - 1), stacklevel=3)
        rename_nodes(model)
        model.validate()
    if state := state_pairs(model):
        warnings.warn(_STATE_NOTE.format(len(state)), PortabilityWarning, stacklevel=3)
    return Converted(model, faults, moved)


@sparing_variables
def optimize(model: Model) -> Model:
    """A copy of `model` after the converter's passes. Its results differ by rounding at most."""
    model.validate()
    result = model.copy()
    with pinning(result, _run_passes):
        _run_passes(result)
    keep_portable(result, broken_rules(model))
    return result


def _run_passes(model: Model) -> None:
    raise_in_place(model)
    with proven_hints(model) as inference:
        passes.optimize(model, inference)
        flatten(model)


def _portability_message(faults: list[Fault]) -> str:
    listed = "; ".join(map(str, grouped(faults)))
    if all(fault.rule.severity == "risk" for fault in faults):
        return f"the converted model can fail on a device: {listed}"
    return f"only opulate can run the converted model: {listed}"
