"""`Job`: converting with checks. The file is written last, once everything else has passed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from opulate.base.errors import ConversionError, OpulateError, UnsupportedError
from opulate.base.files import read_source, write_atomically
from opulate.converter import boundary, quantize
from opulate.converter.checking.samples import accepted_inputs
from opulate.converter.checking.trial import Trial, try_on
from opulate.converter.checking.verify import Boundary, Verification, recoded, run_beside
from opulate.converter.device import Fault, find_faults, grouped, legalize, refuse_silent_faults
from opulate.converter.device.official import OfficialRuntime
from opulate.converter.hints import annotate, forget_unknown_hints
from opulate.converter.pipeline import convert_fully
from opulate.converter.quantize import ports
from opulate.converter.quantize.bound import ASK_FOR_INPUTS, require_small_loss, some_of
from opulate.converter.quantize.loss import Loss, constant_bytes
from opulate.converter.quantize.recipe import Recipe
from opulate.converter.sources.base import SourceFile, SourceFormat
from opulate.graph import Model, load
from opulate.graph.validate import require_known_fields
from opulate.inputs.arrays import by_name, gather_inputs, input_specs
from opulate.inputs.images import ImageOptions
from opulate.registry.primitive import V0
from opulate.runtime import Session
from opulate.runtime.feeds import bind_inputs
from opulate.schema.dtypes import Array, Shape

_WEIGHT_NOTE = (
    "the Model class of mindspore-lite 2.0.0 for Python cannot load integer weights under "
    "float nodes, whoever wrote them; it loads the results of float16 and int8"
)


class Report(Protocol):
    """What a job tells as it goes."""

    def announce(self, doing: str) -> None: ...
    def step(self, doing: str) -> AbstractContextManager[None]: ...
    def calibrating(self, samples: Sequence[Any]) -> Iterable[Any]: ...
    def verification(self, found: Verification) -> None: ...
    def unverified(self, reason: str, *, is_asked: bool = False) -> None: ...
    def loss(self, kind: str, loss: Loss, basis: str) -> None: ...
    def faults(self, faults: Sequence[Fault]) -> None: ...
    def trial(self, trial: Trial) -> None: ...
    def note(self, text: str) -> None: ...
    def written(self, source: Path, output: Path, model: Model) -> None: ...


@dataclass(kw_only=True)
class Job:
    source: Path
    kind: SourceFormat | None
    """None for a .ms file."""
    output: Path
    shapes: Mapping[str, Shape]
    nhwc_inputs: bool
    nchw_inputs: bool
    output_layout: str | None
    optimizes: bool
    must_run: bool
    """Whether a model that runs on no input is refused, even if nothing verifies it."""
    input_type: str | None
    """One of "float32", "int8", "uint8" and "int32", or None for the source's."""
    output_type: str | None
    allow_custom: bool
    recipe: Recipe | None
    verifies: bool
    tolerance: float | None
    input_files: Sequence[str]
    image: ImageOptions
    seed: int
    report: Report
    export_options: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `to_onnx`."""
    is_strict: bool = False
    """Whether a result that cannot be verified, or that a device refuses, is refused."""
    allow_device_faults: bool = False
    most_noise: float | None = None
    """The bound on the noise of quantising, or None for the usual one."""
    runtime: str | None = None
    """A Python whose `mindspore_lite` has to run the result rightly."""
    _feeds: Sequence[Array] | None = field(default=None, init=False)

    def run(self) -> Model:
        # Started first, so that a long conversion does not end in a Python that will not do.
        with OfficialRuntime(self.runtime) if self.runtime else nullcontext() as official:
            return self._run(official)

    def _run(self, official: OfficialRuntime | None) -> Model:
        with self.report.step("converting"):
            model, moved_outputs = self._imported(as_source=False)
        if self.input_type == "int32":
            self._require_int32_inputs(model)
        if self.input_files:
            specs = input_specs(model)
            image = replace(self.image, needs_scale=self.recipe is not None)
            given = gather_inputs(specs, self.input_files, image=image)
            self._feeds = bind_inputs(specs, given)
        if self.kind:
            self._verify_against_source(model, moved_outputs)
        if self.recipe:
            model = self._smaller(model, self.recipe)
        if self.input_type in ("int8", "uint8"):
            floats = list(map(copy.copy, model.inputs))
            ports.make_inputs_integer(model, np.dtype(self.input_type))
            self._feeds = self._feeds and list(map(recoded, self._feeds, floats, model.inputs))
        if self.output_type in ("int8", "uint8"):
            ports.make_outputs_integer(model, np.dtype(self.output_type))
        if self.must_run:
            self._run_once(model)
        if self.output.suffix.lower() == ".onnx":
            self._export(model)
        else:
            self._save(model, official)
        self.report.written(self.source, self.output, model)
        return model

    def _save(self, model: Model, official: OfficialRuntime | None) -> None:
        model.validate()
        with self.report.step("checking against the official runtime's limits"):
            faults = find_faults(model)
        if not self.allow_device_faults:
            self._refuse_faults(faults)
        self.report.faults(grouped(faults))
        if any(n.quant_type == "QUANT_WEIGHT" and n.op != "Gather" for n in model.nodes):
            self.report.note(_WEIGHT_NOTE)
        if official:
            with self.report.step(f"running on MindSpore Lite {official.version}"):
                trial = try_on(official, model, self._inputs_for(model), tolerance=self.tolerance)
            if trial.has_failed:
                raise self._refusal(str(trial))
            if trial.needs_one_thread and not self.allow_device_faults:
                raise self._refusal(
                    f"{trial}; if the app runs one thread, pass --allow-device-faults"
                )
            self.report.trial(trial)
        model.save(self.output)

    def _refuse_faults(self, faults: Sequence[Fault]) -> None:
        faults = [fault for fault in faults if fault.can_fail]
        with self._refusing():
            refuse_silent_faults(faults)
        if faults and self.is_strict:
            raise self._refusal(
                f"--strict: a device can fail on it: {'; '.join(map(str, grouped(faults)))}. "
                "For a model that only opulate will run, pass --allow-device-faults"
            )

    def _inputs_for(self, model: Model) -> Sequence[Array]:
        return self._feeds or accepted_inputs(model, self.seed)

    def _source_file(self) -> SourceFile:
        assert self.kind
        data, path = read_source(self.source)
        return SourceFile(self.kind, self.kind.chosen_part(data), path)

    def _imported(self, *, as_source: bool) -> tuple[Model, list[int]]:
        """The model, and the outputs whose layout has changed.

        `as_source` leaves out the changes at the boundary that verifying must allow for.
        """
        floats = [
            kind == "float32" and not as_source for kind in (self.input_type, self.output_type)
        ]
        layout = None if as_source else self.output_layout
        if self.kind is None:
            model = load(self.source)
            require_known_fields(model)
            if model._schema_version == V0:
                legalize(model)  # it is being brought to today's runtime
            if self.shapes:
                model.set_input_shapes(by_name(self.shapes, list(input_specs(model))))
            if layout:
                annotate(model)
                boundary.set_output_layout(model, layout, None)
                forget_unknown_hints(model)
            if floats[0]:
                boundary.make_inputs_float(model)
            if floats[1]:
                boundary.make_outputs_float(model)
            return model, []
        source = self._source_file()
        names = self.kind.input_names(source.data) if self.shapes else []
        is_nchw = self.nchw_inputs and not as_source
        model, _, moved = convert_fully(  # the final model is checked for faults instead
            source,
            input_shapes=self.shapes and by_name(self.shapes, names),
            input_layout="NHWC" if self.nhwc_inputs else "NCHW" if is_nchw else None,
            float_inputs=floats[0],
            float_outputs=floats[1],
            allow_custom=self.allow_custom,
            output_layout=layout,
            optimizes=self.optimizes,
        )
        return model, moved

    def _verify_against_source(self, model: Model, moved_outputs: Sequence[int]) -> None:
        """Layouts that only the result has are undone around a copy of it."""
        twin = model.copy()
        if self.output_layout:
            boundary.transpose_outputs(
                twin, moved_outputs, boundary.OTHER_LAYOUT[self.output_layout]
            )
        if self.nchw_inputs:
            boundary.set_input_layout(twin, "NHWC")
            self._transpose_feeds("NHWC")
        self._verify(twin, self._source_file(), self._source_boundary(twin))
        if self.nchw_inputs:
            self._transpose_feeds("NCHW")

    def _transpose_feeds(self, layout: str) -> None:
        if self._feeds:
            order = boundary.ORDER_TO[layout]
            self._feeds = [x.transpose(order) if x.ndim == 4 else x for x in self._feeds]

    def _source_boundary(self, model: Model) -> Boundary:
        has_casts = any(node.op == "QuantDTypeCast" for node in model.nodes)
        if self.verifies and has_casts and "float32" in (self.input_type, self.output_type):
            model, _ = self._imported(as_source=True)
        return Boundary(model.inputs, model.outputs, self.nhwc_inputs)

    def _verify(
        self, model: Model, other: SourceFile | bytes, sides: Boundary | None = None
    ) -> None:
        if not self.verifies:
            self.report.unverified("--no-verify was given", is_asked=True)
            return
        with self.report.step("verifying"):
            found = run_beside(
                model, other, self._feeds, boundary=sides, tolerance=self.tolerance, seed=self.seed
            )
        self.report.verification(found)
        if found.failure:
            raise self._refusal(f"{found.runtime} runs, but the .ms model fails: {found.failure}")
        if found.has_failed:
            wrong = [output for output in found.outputs if output.exceeds(found.tolerance)]
            names = ", ".join(repr(output.name) for output in wrong)
            reason = (
                f"the error of {names} against {found.runtime} is over the tolerance of "
                f"{found.tolerance:g} (see --tolerance and --input)"
            )
            if all(output.must_be_exact for output in wrong):
                reason = f"the integers of {names} differ from those of {found.runtime}"
            blame = f"; the first to go wrong is {found.node}" if found.node else ""
            raise self._refusal(reason + blame)
        if found.why_not and self.is_strict:
            raise self._refusal(f"--strict: could not verify: {found.why_not}")
        if not found.why_not:
            self._feeds = found.inputs

    def _smaller(self, model: Model, recipe: Recipe) -> Model:
        samples = recipe.calibration.read(model) if recipe.calibration.places else []
        self.report.announce("quantising")
        smaller = recipe.apply(model, samples, self.report.calibrating)
        if constant_bytes(smaller) == constant_bytes(model):
            warnings.warn("no weight is large enough to gain from quantising", stacklevel=2)
        with self.report.step("measuring the error"):
            self._check_loss(model, smaller, recipe, samples)
        return smaller

    def _check_loss(
        self, model: Model, smaller: Model, recipe: Recipe, samples: Sequence[Sequence[Array]]
    ) -> None:
        is_calibrated = bool(samples) and not self.input_files
        are_random = not samples and not self.input_files
        is_lossy = not recipe.kind.startswith("float")
        try:
            tried = some_of(samples) if is_calibrated else [self._inputs_for(model)]
        except OpulateError as error:
            reason = f"the cost of quantising is unknown: {error}"
            if self.is_strict:
                raise self._refusal(f"--strict: {reason}") from error
            if is_lossy and self.most_noise is None and not isinstance(error, UnsupportedError):
                raise self._refusal(f"{reason}; {ASK_FOR_INPUTS}") from error
            self.report.unverified(reason)
            return
        loss = quantize.measure_loss(model, smaller, tried)
        basis = "random inputs" if are_random else "the given inputs"
        self.report.loss(recipe.kind, loss, "calibration samples" if is_calibrated else basis)
        tolerance = self.tolerance if self.verifies else None
        if tolerance is not None and loss.error > tolerance:
            raise self._refusal(f"quantising costs {loss.error:.3g}, over the tolerance")
        has_own_bound = tolerance is not None or (recipe.budget is not None and is_calibrated)
        if self.most_noise is not None or not (has_own_bound or (loss.is_blank and not is_lossy)):
            with self._refusing():
                require_small_loss(
                    model, smaller, tried, loss, most_noise=self.most_noise, are_random=are_random
                )

    def _require_int32_inputs(self, model: Model) -> None:
        """As in converter_lite this concerns only integers, and int64 has become int32 already."""
        for tensor in model.inputs:
            if tensor.dtype.kind in "iu" and tensor.dtype != np.int32:
                raise self._refusal(f"input {tensor.name!r} is {tensor.dtype}, and cannot be int32")

    def _run_once(self, model: Model) -> None:
        try:
            if self._feeds:
                Session(model, "numpy").run(self._feeds)
            else:
                accepted_inputs(model, self.seed)
        except OpulateError as error:
            raise self._refusal(f"--infer: the model does not run: {error}") from error

    def _export(self, model: Model) -> None:
        from opulate.converter.onnx_export import to_onnx

        with self.report.step("exporting"):
            data = to_onnx(model, **self.export_options).SerializeToString()
        self._verify(model, data)
        write_atomically(self.output, data)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ConversionError as error:
            raise self._refusal(error.reason) from None

    def _refusal(self, reason: str) -> ConversionError:
        return ConversionError(f"{reason}; {self.output} was not written")
