"""`convert`, from a source format to a model that is ready for a device, and `optimize`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opulate.base.collector import collector_paused
from opulate.base.errors import (
    in_file,
    within_memory,
)
from opulate.base.files import Source
from opulate.converter import boundary, passes
from opulate.converter.checking.ports import Boundary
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
from opulate.converter.hints import annotate, forget_unknown_hints, proven_hints
from opulate.converter.passes.int8 import lower_to_int8
from opulate.converter.passes.storage import left_wide, store_narrowly
from opulate.converter.pinning import pin_folded_extents, pinning
from opulate.converter.sources import Convertible, open_source
from opulate.converter.sources.base import SourceFile
from opulate.converter.sources.pytorch import Pytorch
from opulate.graph import Model
from opulate.graph.control.raising import raise_in_place
from opulate.graph.infer.inference import Inference
from opulate.graph.state import STATE_IN, STATE_OUT, state_pairs
from opulate.graph.validate import require_known_fields
from opulate.graph.variables import sparing_variables, variables_as_inputs
from opulate.inputs.labels import labels_in
from opulate.registry.primitive import V0
from opulate.schema.dtypes import Shape

if TYPE_CHECKING:
    from opulate.converter.quantize.recipe import Quantized, Recipe
    from opulate.converter.quantize.samples import Stage

_INTEGER_TYPES = {"int8", "uint8"}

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


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to make of a source. A layout or a type of None is the source's own."""

    input_shapes: Mapping[str, Shape] | None = None
    input_layout: str | None = None
    output_layout: str | None = None
    input_type: str | None = None
    """A numpy name. It applies to quantised inputs, and to those that quantising makes so."""
    output_type: str | None = None
    optimizes: bool = True
    allow_custom: bool = False
    allow_device_faults: bool = False
    recipe: Recipe | None = None


@dataclass
class Checks:
    """What is asked of the model between the steps of `run`. The command asks for more."""

    path: Path | None
    """The source's, for messages."""

    def step(self, doing: str) -> AbstractContextManager[object]:
        return nullcontext()

    def progress(self, stage: Stage[Any]) -> Iterable[Any]:
        return stage

    def converted(
        self, model: Model, faults: list[Fault], source: Boundary, options: Options
    ) -> None:
        if not options.allow_device_faults:
            with in_file(self.path):
                refuse_silent_faults(faults)
        if failing := [fault for fault in faults if fault.can_fail]:
            warnings.warn(_portability_message(failing), PortabilityWarning, stacklevel=4)
        for fault in grouped([fault for fault in faults if not fault.can_fail]):
            warnings.warn(str(fault), stacklevel=4)

    def quantized(self, model: Model, result: Quantized) -> None:
        from opulate.converter.checking.samples import accepted_inputs
        from opulate.converter.quantize.bound import require_small_loss
        from opulate.converter.quantize.loss import measure_loss

        tried = result.samples or [accepted_inputs(model)]
        loss = measure_loss(model, result.model, tried)
        require_small_loss(model, result.model, tried, loss, are_random=not result.samples)


@dataclass
class _Verifying(Checks):
    """Tracing can change what a module computes, and no file is left to verify against later."""

    source: SourceFile

    def converted(
        self, model: Model, faults: list[Fault], source: Boundary, options: Options
    ) -> None:
        from opulate.converter.checking.verify import require_same_as_module

        super().converted(model, faults, source, options)
        require_same_as_module(model, self.source, source, takes_example=not options.input_shapes)


def convert(
    source: Convertible,
    *,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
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
    keep_state: bool | None = None,
) -> Model:
    """Convert an ONNX, TFLite, MindIR, TensorFlow or Caffe model, given as a path or as bytes.

    `weight_file` is a Caffe net's .caffemodel, if that does not share its stem. The names say where
    a TensorFlow graph starts and ends, or where a Caffe net ends. `signature` picks one of a TFLite
    file's, and `keep_state` has its sequence layers go on from run to run. A model that a device
    would compute wrongly is refused, unless `allow_device_faults`.

    A PyTorch module takes `example_inputs` and `dynamic_shapes` as `torch.export` does, and the
    result is verified against it. So is an ExportedProgram or a .pt2 file, whose loading can run
    code. The names then name the inputs and the outputs.
    """
    opened = open_source(
        source,
        weight_file,
        input_names,
        output_names,
        signature,
        example_inputs,
        dynamic_shapes,
        keep_state,
    )
    options = Options(
        input_shapes=input_shapes,
        input_layout="NHWC" if nhwc_inputs else None,
        input_type="float32" if float_inputs else None,
        output_type="float32" if float_outputs else None,
        allow_custom=allow_custom,
        allow_device_faults=allow_device_faults,
    )
    is_module = isinstance(opened.kind, Pytorch)
    return run(
        opened, options, _Verifying(opened.path, opened) if is_module else Checks(opened.path)
    )


def run(source: SourceFile | Model, options: Options, checks: Checks) -> Model:
    """Every conversion goes through here: those of `convert`, of the command and of `compat`."""
    with checks.step("converting"), within_memory("converting"), collector_paused():
        model, faults, ports = (
            _adapted(source, options) if isinstance(source, Model) else _imported(source, options)
        )
    checks.converted(model, faults, ports, options)
    if recipe := options.recipe:
        checks.quantized(model, result := recipe.apply(model, checks.progress))
        model = result.model
    if {options.input_type, options.output_type} & _INTEGER_TYPES:
        from opulate.converter.quantize.ports import make_inputs_integer, make_outputs_integer

        if options.input_type in _INTEGER_TYPES:
            make_inputs_integer(model, np.dtype(options.input_type))
        if options.output_type in _INTEGER_TYPES:
            make_outputs_integer(model, np.dtype(options.output_type))
    return model


def _change_boundary(model: Model, options: Options, usual: str | None) -> Boundary:
    """Give the inputs and outputs their layouts and float types. Return them as they were."""
    ports = Boundary(list(map(copy.copy, model.inputs)), list(map(copy.copy, model.outputs)))
    if options.output_layout:
        orders = boundary.set_output_layout(model, options.output_layout, usual)
        ports = replace(ports, output_orders=orders)
    if usual and options.input_layout not in (None, usual):
        boundary.set_input_layout(model, boundary.OTHER_LAYOUT[usual])
        ports = replace(ports, input_order=boundary.ORDER_TO[usual])
    if options.input_type == "float32":
        boundary.make_inputs_float(model)
    if options.output_type == "float32":
        boundary.make_outputs_float(model)
    return ports


def _adapted(model: Model, options: Options) -> tuple[Model, list[Fault], Boundary]:
    """A .ms model as the source, changed in place."""
    require_known_fields(model)
    if model._schema_version == V0:
        legalize(model)  # it is being brought to today's runtime
    if options.input_shapes:
        model.set_input_shapes(options.input_shapes)
    if options.output_layout:
        annotate(model)
    ports = _change_boundary(model, options, None)
    forget_unknown_hints(model)
    return model, [], ports


def _imported(source: SourceFile, options: Options) -> tuple[Model, list[Fault], Boundary]:
    kind, data, path = source

    def build(shapes: Mapping[str, Shape] | None) -> tuple[Model, Inference, Boundary]:
        model, inference = kind.import_model(data, path, shapes, options.allow_custom)
        # Ahead of the passes, which cancel the new Transposes where they can.
        ports = _change_boundary(model, options, kind.layout)
        with variables_as_inputs(model):
            if options.optimizes:
                passes.optimize(model, inference)
            lower_to_int8(model, inference)
            flatten(model)
        return model, inference, ports

    def build_again(shapes: Mapping[str, Shape]) -> Model:
        if options.input_layout and options.input_layout != kind.layout:
            shapes = boundary.shapes_before_layout(shapes, options.input_layout)
        return build({name: x for name, x in shapes.items() if not name.startswith(STATE_IN)})[0]

    with in_file(path):
        model, inference, ports = build(options.input_shapes)
        pin_folded_extents(model, build_again)
        faults = legalize(model, inference)
        if any(narrowness := kind.narrowness(data)):
            with variables_as_inputs(model):
                store_narrowly(model, halves=narrowness.has_halves)
            faults = legalize(model)  # again, since nodes now compute some of the weights
            if wide := left_wide(model):
                warnings.warn(_WIDE_NOTE.format(wide[0], len(wide) - 1), stacklevel=4)
        rename_nodes(model)
        model.validate()
        model.metadata = kind.metadata(data)
        model.labels = labels_in(model.metadata)
    if state := state_pairs(model):
        warnings.warn(_STATE_NOTE.format(len(state)), PortabilityWarning, stacklevel=4)
    return model, faults, ports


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
