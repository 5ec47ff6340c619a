"""`CommandChecks`: what `opulate convert` asks of a model. The file is written last of all."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError, OpulateError, UnsupportedError, within_memory
from opulate.base.files import write_atomically
from opulate.cli.console import track
from opulate.cli.convert_report import Report
from opulate.converter import quantize
from opulate.converter.checking.ports import Boundary, recoded
from opulate.converter.checking.samples import accepted_inputs
from opulate.converter.checking.trial import try_on
from opulate.converter.checking.verify import run_beside, verify_outputs
from opulate.converter.device import Fault, find_faults, grouped, refuse_silent_faults
from opulate.converter.device.official import OfficialRuntime
from opulate.converter.pipeline import Checks, Options, run
from opulate.converter.pixels import Pixels, baked
from opulate.converter.quantize.bound import ASK_FOR_INPUTS, Bound, require_small_loss
from opulate.converter.quantize.loss import constant_bytes
from opulate.converter.quantize.recipe import Quantized, Recipe
from opulate.converter.quantize.samples import Stage
from opulate.converter.sources.base import SourceFile
from opulate.converter.sources.mindir import VERIFIED_STEPS
from opulate.graph import Model, Tensor
from opulate.graph.display import counted
from opulate.graph.variables import writers
from opulate.inputs.arrays import gather_inputs, input_specs
from opulate.inputs.images import ImageOptions
from opulate.runtime import Session
from opulate.runtime.feeds import bind_inputs
from opulate.schema.dtypes import Array

_WEIGHT_NOTE = (
    "the Model class of mindspore-lite 2.0.0 for Python cannot load integer weights under "
    "float nodes, whoever wrote them; it loads the results of float16 and int8"
)


@dataclass(kw_only=True)
class CommandChecks(Checks):
    source: SourceFile | Model
    options: Options
    output: Path
    report: Report
    input_files: Sequence[str]
    image: ImageOptions
    seed: int
    verifies: bool
    tolerance: float | None
    bound: Bound | None
    """What quantising may cost, or None for the usual bound."""
    is_strict: bool
    """Whether a result that cannot be verified, or that a device refuses, is refused."""
    must_run: bool
    """Whether a model that runs on no input is refused, even if nothing verifies it."""
    expected: Array | Mapping[str, Array] | None
    """The outputs for the input files, which then take the place of the source's runtime."""
    trains: bool | None
    """Whether it has to be a training graph, or must not be one."""
    labels: list[str]
    pixels: Pixels | None
    _feeds: Sequence[Array] | None = field(default=None, init=False)
    _fed: Sequence[Tensor] = field(default=(), init=False)
    """The inputs that `_feeds` are for."""

    def convert(self, runtime: str | None, export_options: Mapping[str, Any]) -> Model:
        """`runtime` is a Python whose `mindspore_lite` has to run the result rightly."""
        # Started first, so that a long conversion does not end in a Python that will not do.
        with OfficialRuntime(runtime) if runtime else nullcontext() as official:
            model = run(self.source, self.options, self)
            self._feeds = self._feeds and list(map(recoded, self._feeds, self._fed, model.inputs))
            model.labels = self.labels or model.labels
            if self.pixels:
                model, self._feeds = baked(model, self.image, self.pixels), None
            if self.must_run:
                self._run_once(model)
            if self.output.suffix.lower() == ".onnx":
                self._export(model, export_options)
            else:
                self._save(model, official)
        return model

    def step(self, doing: str) -> AbstractContextManager[object]:
        return self.report.step(doing)

    def progress(self, stage: Stage[Any]) -> Iterable[Any]:
        return track(stage, stage.description)

    def converted(
        self, model: Model, faults: list[Fault], source: Boundary, options: Options
    ) -> None:
        """The faults that count are those of the final model, so these are passed over."""
        if self.trains is False and writers(model):
            raise self._refusal("--trainModel is false, but it is a training graph")
        if self.trains and not writers(model):
            raise self._refusal(
                "--trainModel: it has no optimiser; `opulate train --loss` adds one"
            )
        if options.input_type == "int32":
            self._require_int32_inputs(model)
        self._fed = list(map(copy.copy, model.inputs))
        if self.input_files:
            specs = input_specs(model)
            image = replace(self.image, needs_scale=options.recipe is not None)
            self._feeds = bind_inputs(specs, gather_inputs(specs, self.input_files, image=image))
        if self.expected is not None:
            self._verify_outputs(model, self.expected)
        elif isinstance(self.source, SourceFile):
            self._verify(model, self.source, source)
        if options.recipe:
            self.report.announce("quantising")

    def quantized(self, model: Model, result: Quantized) -> None:
        assert self.options.recipe
        if constant_bytes(result.model) == constant_bytes(model):
            warnings.warn("no weight is large or wide enough to gain from quantising", stacklevel=2)
        with within_memory("measuring the loss"):
            self._check_loss(model, result, self.options.recipe)

    def _save(self, model: Model, official: OfficialRuntime | None) -> None:
        model.validate()
        with self.report.step("checking against the official runtime's limits"):
            faults = find_faults(model)
        if not self.options.allow_device_faults:
            self._refuse_faults(faults)
        self.report.faults(grouped(faults))
        if any(n.quant_type == "QUANT_WEIGHT" and n.op != "Gather" for n in model.nodes):
            self.report.note(_WEIGHT_NOTE)
        if official:
            with self.report.step(f"running on MindSpore Lite {official.version}"):
                trial = try_on(official, model, self._inputs_for(model), tolerance=self.tolerance)
            if trial.has_failed:
                raise self._refusal(str(trial))
            if trial.needs_one_thread and not self.options.allow_device_faults:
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

    def _verify(
        self, model: Model, other: SourceFile | bytes, sides: Boundary | None = None
    ) -> None:
        if not self.verifies:
            self.report.unverified("--no-verify was given", is_asked=True)
            return
        with self.report.step("verifying"):
            found = run_beside(
                model,
                other,
                self._feeds,
                boundary=sides,
                tolerance=self.tolerance,
                seed=self.seed,
                compute=partial(_losses, model) if writers(model) else None,
            )
        self.report.verification(found)
        if found.has_failed:
            raise self._refusal(found.reason)
        if found.why_not and self.is_strict:
            raise self._refusal(f"--strict: could not verify: {found.why_not}")
        if not found.why_not:
            self._feeds = found.inputs

    def _verify_outputs(self, model: Model, outputs: Array | Mapping[str, Array]) -> None:
        given = outputs if isinstance(outputs, Mapping) else [outputs]
        found = verify_outputs(
            model, list(self._inputs_for(model)), given, tolerance=self.tolerance
        )
        self.report.verification(found)
        if found.has_failed:
            raise self._refusal(found.reason)

    def _check_loss(self, model: Model, result: Quantized, recipe: Recipe) -> None:
        smaller, samples, are_unseen = result
        is_calibrated = bool(samples) and not self.input_files
        are_random = not samples and not self.input_files
        is_lossy = not recipe.kind.startswith("float")
        try:
            tried = samples if samples and is_calibrated else [self._inputs_for(model)]
        except OpulateError as error:
            reason = f"the cost of quantising is unknown: {error}"
            if self.is_strict:
                raise self._refusal(f"--strict: {reason}") from error
            if is_lossy and self.bound is None and not isinstance(error, UnsupportedError):
                raise self._refusal(f"{reason}; {ASK_FOR_INPUTS}") from error
            self.report.unverified(reason)
            return
        loss = quantize.measure_loss(model, smaller, tried, progress=self.progress)
        basis = "random inputs" if are_random else "the given inputs"
        if is_calibrated:
            basis = counted(len(tried), "held-out sample" if are_unseen else "calibration sample")
        self.report.loss(recipe.kind, loss, basis)
        tolerance = self.tolerance if self.verifies else None
        if tolerance is not None and loss.error > tolerance:
            raise self._refusal(f"quantising costs {loss.error:.3g}, over the tolerance")
        has_own_bound = tolerance is not None or (recipe.budget is not None and is_calibrated)
        if self.bound or not (has_own_bound or (loss.is_blank and not is_lossy)):
            with self._refusing():
                require_small_loss(
                    model, smaller, tried, loss, bound=self.bound, are_random=are_random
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

    def _export(self, model: Model, options: Mapping[str, Any]) -> None:
        from opulate.converter.onnx_export import to_onnx

        with self.report.step("exporting"):
            data = to_onnx(model, **options).SerializeToString()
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


def _losses(model: Model, feeds: list[Array]) -> dict[str, Array]:
    from opulate.training.trainer import Trainer

    trainer = Trainer(model, "numpy")
    return {"loss": np.array([trainer.step(feeds) for _ in range(VERIFIED_STEPS)], np.float32)}
