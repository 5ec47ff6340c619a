"""`verify`: both models run on the same inputs, and their outputs are compared."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import (
    ConversionError,
    InputError,
    LimitError,
    OpulateError,
    UnsupportedError,
    in_file,
    printable,
)
from opulate.base.files import Source
from opulate.converter.boundary import ORDER_TO
from opulate.converter.checking.ports import Boundary, recoded
from opulate.converter.checking.rounding import (
    NodeError,
    error_of_rounded_input,
    node_errors,
    nudged,
)
from opulate.converter.checking.samples import sample_inputs
from opulate.converter.checking.verdict import (
    COARSE_TOLERANCE,
    TOLERANCE,
    OutputError,
    Rounding,
    noise_of,
    output_errors,
    random_nodes,
)
from opulate.converter.sources import Convertible, open_source
from opulate.converter.sources.base import SourceFile
from opulate.converter.sources.pytorch import Pytorch
from opulate.converter.sources.running import run_isolated
from opulate.graph import Model
from opulate.graph.display import Summary
from opulate.graph.model import as_model
from opulate.graph.state import first_run, state_pairs
from opulate.inputs.arrays import input_specs
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.runtime.state import CarriedState
from opulate.schema.dtypes import Array

Compute: TypeAlias = Callable[[list[Array]], Mapping[str, Array]]


@dataclass(frozen=True, repr=False)
class Verification(Summary):
    runtime: str
    tolerance: float
    outputs: Sequence[OutputError] = ()
    why_not: str = ""
    """The reason, if nothing could be compared."""
    failure: str = ""
    """The error of the .ms model, if only the other one ran."""
    inputs: Sequence[Array] = ()
    noise: float | None = None
    """If an output is past the tolerance: the share by which the source differs from itself."""
    node: NodeError | None = None
    """Then also the first node that is wrong by itself, or else the one with the largest error."""
    is_rounding: bool = False
    """Whether every node is right, so that the outputs differ only by amplified rounding."""

    @property
    def ok(self) -> bool:
        """Whether both models ran, and every output is within the tolerance or only rounds."""
        return not self.has_failed and not self.why_not

    @property
    def has_failed(self) -> bool:
        differs = any(output.exceeds(self.tolerance) for output in self.outputs)
        return bool(self.failure) or (differs and not self.is_rounding)

    @property
    def reason(self) -> str:
        """Why it has failed, if it has."""
        if self.failure or not self.has_failed:
            return self.failure and f"{self.runtime} runs, but the .ms model fails: {self.failure}"
        wrong = [output for output in self.outputs if output.exceeds(self.tolerance)]
        names = ", ".join(repr(output.name) for output in wrong)
        reason = (
            f"the error of {names} against {self.runtime} is over the tolerance of "
            f"{self.tolerance:g} (see --tolerance and --input)"
        )
        if all(output.must_be_exact for output in wrong):
            reason = f"the integers of {names} differ from those of {self.runtime}"
        return reason + (f"; the first to go wrong is {self.node}" if self.node else "")

    def _headline(self) -> str:
        if not self.ok:
            return f"FAILED: {self.reason}" if self.has_failed else f"NOT VERIFIED: {self.why_not}"
        worst = max((output.share for output in self.outputs), default=0)
        return f"passed against {self.runtime}, with an error of {worst:.2g}"

    def _rows(self) -> list[dict[str, str]]:
        return [output.row() for output in self.outputs]


def verify(
    source: Convertible,
    model: Model | Source,
    inputs: Mapping[str, Array] | Sequence[Array] | None = None,
    *,
    nhwc_inputs: bool = False,
    tolerance: float | None = None,
    seed: int = 0,
    weight_file: Source | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    example_inputs: Any = None,
) -> Verification:
    """Run a source model and its conversion on `inputs`, or else on random ones.

    `nhwc_inputs`, `weight_file`, the names, `signature` and `example_inputs` are as for `convert`.
    A tolerance is a share of an output's peak.
    """
    model = like = as_model(model)
    opened = open_source(source, weight_file, input_names, output_names, signature, example_inputs)
    kind, data, path = opened
    with in_file(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # converting has given them
        if any(isinstance(node.params, QuantDTypeCastParameter) for node in model.nodes):
            # The source may have integers where the model has been given floats.
            shapes = dict(zip(kind.input_names(data), (x.shape for x in like.inputs), strict=False))
            like = kind.import_model(data, path, None if nhwc_inputs else shapes, True).model
    specs = input_specs(model)
    feeds = (
        None if inputs is None else bind_inputs(specs, CarriedState(model, specs).completed(inputs))
    )
    boundary = Boundary(like.inputs, like.outputs)
    if nhwc_inputs and kind.layout == "NCHW":
        boundary = replace(boundary, input_order=ORDER_TO["NCHW"])
    return run_beside(model, opened, feeds, boundary=boundary, tolerance=tolerance, seed=seed)


def run_beside(
    model: Model,
    source: Source | SourceFile,
    inputs: Sequence[Array] | None = None,
    *,
    boundary: Boundary | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    compute: Compute | None = None,
) -> Verification:
    """As `verify`, for a caller that knows how the boundary was changed.

    `compute` gives the model's results, where a `Session` cannot.
    """
    kind, data, _ = source = open_source(source)
    boundary = boundary or Boundary(model.inputs, model.outputs)
    if state_pairs(model) and (count := len(kind.input_names(data))) < len(model.inputs):
        # The source keeps its state inside, and is run once.
        model, given = first_run(model), inputs and inputs[:count]
        inner = replace(
            boundary, inputs=boundary.inputs[:count], outputs=boundary.outputs[: len(model.outputs)]
        )
        found = run_beside(model, source, given, boundary=inner, tolerance=tolerance, seed=seed)
        return replace(found, inputs=inputs or ())
    excuses_rounding = tolerance is None and not random_nodes(model)
    if tolerance is None:
        tolerance = COARSE_TOLERANCE if any(kind.narrowness(data)) else TOLERANCE
    stand_ins = ", ".join(map(printable, kind.stand_ins(data)))
    blank = Verification(
        kind.runtime + f" and the plugin's {stand_ins}" * bool(stand_ins), tolerance
    )
    reasons = []
    try:
        compute = compute or Session(model, "numpy").run
        samples = (
            list(map(recoded, arrays, boundary.inputs, model.inputs))
            for arrays in sample_inputs(model.inputs, seed, typed_as=boundary.inputs)
        )
        for feeds in samples if inputs is None else [inputs]:
            try:
                pair = _Pair(compute, model, source, boundary, replace(blank, inputs=feeds))
                result = pair.run(excuses_rounding, has_random_inputs=inputs is None)
                return _unless_random(result, model)
            except InputError as error:
                is_advised = inputs is not None or "real ones" in str(error)
                reasons.append(str(error) + "; give real inputs, with -i" * (not is_advised))
    except (UnsupportedError, LimitError) as error:
        reasons = [str(error)]
    return replace(blank, why_not=reasons[0])


def verify_outputs(
    model: Model, inputs: Feeds, outputs: Feeds, *, tolerance: float | None = None
) -> Verification:
    """Run `model` on `inputs`, and hold its results against `outputs`, by name or in order."""
    found = Session(model, "numpy").run(inputs)
    if isinstance(outputs, Mapping) and outputs.keys() == found.keys():
        outputs = [outputs[name] for name in found]
    if isinstance(outputs, Mapping) or len(outputs) != len(found):
        raise InputError(f"expected an array for each output: {', '.join(map(repr, found))}")
    if tolerance is None:
        tolerance = COARSE_TOLERANCE if any(x.quant for x in model.tensors) else TOLERANCE
    errors = output_errors(list(map(np.asarray, outputs)), model.outputs, [*found.values()], model)
    return Verification("the given outputs", tolerance, errors)


def require_same_as_module(
    model: Model, source: SourceFile, boundary: Boundary, *, takes_example: bool
) -> None:
    """Verify on a PyTorch module's example, and on other shapes if some extents are open."""
    assert isinstance(source.kind, Pytorch)
    tries: list[Sequence[Array] | None] = []
    if takes_example:
        back = np.argsort(boundary.input_order)
        example = [x.transpose(back) if x.ndim == 4 else x for x in source.kind.example_arrays()]
        tries.append(bind_inputs(input_specs(model), example))
    if not tries or any(-1 in x.shape for x in model.inputs):
        tries.append(None)
    results = [run_beside(model, source, feeds, boundary=boundary) for feeds in tries]
    # Random inputs need not be ones that the module was exported for.
    if wrong := [r for r in results if r.has_failed and (r is results[0] or not r.failure)]:
        raise ConversionError(wrong[0].reason)
    if not any(result.ok for result in results):
        warnings.warn(f"could not verify: {results[0].why_not}", stacklevel=5)


def _unless_random(result: Verification, model: Model) -> Verification:
    if (random := random_nodes(model)) and result.has_failed and not result.failure:
        return replace(result, outputs=(), why_not=f"{random[0]} draws random numbers")
    return result


@dataclass
class _Pair:
    """The two models, on the inputs in `blank`."""

    compute: Compute
    model: Model
    source: SourceFile
    boundary: Boundary
    blank: Verification

    def run(self, excuses_rounding: bool, has_random_inputs: bool) -> Verification:
        """Raises `InputError` if the source can make nothing of these inputs."""
        blank, boundary = self.blank, self.boundary
        # Ours goes first: its limits stop a loop that these inputs would keep going for ever.
        found, failure = [], ""
        try:
            found = boundary.in_source_layout([*self.compute(list(blank.inputs)).values()])
        except LimitError:
            raise
        except OpulateError as error:
            failure = str(error)
        feeds = boundary.source_feeds(blank.inputs, self.model.inputs)

        def against(wanted: Sequence[Array]) -> Verification:
            if failure or len(wanted) != len(found):
                return replace(blank, failure=failure or f"{len(found)} outputs, not {len(wanted)}")
            errors = output_errors(wanted, boundary.outputs, found, self.model)
            return replace(blank, outputs=errors)

        plain = run_isolated(self.source, feeds)
        if any(y.dtype.kind == "f" and y.size and np.isnan(y).all() for y in plain):
            raise InputError(f"on {blank.runtime} an output is all NaN for these inputs")
        result = against(plain)
        if has_random_inputs and not result.has_failed and not any(y.any() for y in plain):
            # A detector finds nothing in noise, and so would a broken one.
            raise InputError("every output is empty or zero for random inputs; give real ones")
        if result.outputs and not result.has_failed and all(map(_is_lost_in_zero, result.outputs)):
            raise InputError("every output is too near zero to tell a fault from rounding")
        if not result.has_failed or result.failure:
            return result
        # A runtime's plain and fast kernels do not always agree, and either is the source's result.
        fast = run_isolated(self.source, feeds, optimized=True)
        if not (second := against(fast)).has_failed:
            return second
        if not excuses_rounding:
            return result
        others = [fast]
        with suppress(InputError):
            others.append(run_isolated(self.source, nudged(feeds)))
        rounding = Rounding(
            result.outputs, noise_of(plain, boundary.outputs, others), blank.tolerance
        )
        return self._node_by_node(replace(result, noise=rounding.noise), rounding, feeds)

    def _node_by_node(
        self, result: Verification, rounding: Rounding, feeds: Sequence[Array]
    ) -> Verification:
        errors = []
        with suppress(OpulateError):  # the outputs' verdict then stands
            errors = node_errors(self.model, result.inputs, self.source, feeds)
        wrong = [error for error in errors if error.share > rounding.node_tolerance]
        with suppress(OpulateError):
            wrong = [
                error
                for error in wrong
                if error.share - error_of_rounded_input(self.model, result.inputs, error)
                > rounding.node_tolerance
            ]
        if rounding.is_possible and errors and not wrong:
            return replace(result, node=max(errors, key=lambda e: e.share), is_rounding=True)
        # A source shows nothing of what it computes in a loop, and a plugin's only its outputs.
        is_opaque = len(self.model.subgraphs) > 1 or len(errors) <= len(result.outputs) < len(
            self.model.nodes
        )
        if rounding.is_possible and rounding.is_within_noise and is_opaque:
            reason = f"{result.runtime} differs from itself by {result.noise:.2g} on these inputs"
            return replace(result, outputs=(), why_not=f"{reason}, which could hide a fault")
        return replace(result, node=None if is_opaque or not wrong else wrong[0])


def _is_lost_in_zero(output: OutputError) -> bool:
    """Whether floats are far off, and pass only because a peak counts as at least 0.001."""
    return not output.note and output.difference.relative_error > max(
        COARSE_TOLERANCE, output.share
    )
