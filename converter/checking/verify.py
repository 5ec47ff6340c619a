"""`verify`: both models run on the same inputs, and their outputs are compared."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from opulate.base.errors import InputError, LimitError, OpulateError, UnsupportedError, in_file
from opulate.base.files import Source
from opulate.converter.checking.compare.exact import exact_tensors
from opulate.converter.checking.compare.measure import (
    INCOMPARABLE,
    Difference,
    measure,
    share_of_peak,
)
from opulate.converter.checking.rounding import NOISE_MARGIN, NodeError, node_errors, nudged
from opulate.converter.checking.samples import sample_inputs
from opulate.converter.sources import open_source
from opulate.converter.sources.base import SourceFile
from opulate.converter.sources.running import run_isolated
from opulate.graph import Model, Node, Tensor, load
from opulate.graph.infer.inference import declared_spec
from opulate.graph.names import unique_names
from opulate.graph.state import first_run, state_pairs
from opulate.graph.tensor import has_scale
from opulate.inputs.arrays import input_specs
from opulate.kernels.operators.quantize import QuantDTypeCastParameter
from opulate.kernels.operators.random import RandomNormalParameter, RandomOfShapeParameter
from opulate.runtime import Session
from opulate.runtime.feeds import bind_inputs
from opulate.runtime.state import CarriedState
from opulate.schema.dtypes import Array

TOLERANCE = 1e-3
COARSE_TOLERANCE = 0.05
"""For a source that computes in 8 or 16 bits, where one rounding moves all that follows."""
COARSE_NODE_TOLERANCE = 0.0125
"""For one node of such a source: three steps of int8."""


@dataclass(frozen=True)
class OutputError:
    """How far one output is from what it should be."""

    name: str
    difference: Difference
    """Of the real values, where the output is quantised."""
    share: float
    """What a tolerance bounds: the largest error over the largest value, or over the range of a
    quantised output. For plain integers, the share of the elements that differ."""
    note: str = ""
    must_be_exact: bool = False
    """Whether it holds integers that no rounding reaches, so that no tolerance applies."""

    def exceeds(self, tolerance: float) -> bool:
        return self.share > (0 if self.must_be_exact else tolerance)

    @property
    def max_error(self) -> float:
        return self.difference.max_error


@dataclass(frozen=True)
class Verification:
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


@dataclass(frozen=True)
class Boundary:
    """A model's inputs and outputs as its source has them."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    is_channels_first: bool = False
    """Whether the source takes NCHW where the model takes NHWC."""


def verify(
    source: Source,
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
) -> Verification:
    """Run a source model and its conversion on `inputs`, or else on random ones.

    `nhwc_inputs`, `weight_file`, the names and `signature` are as they were given to `convert`.
    A tolerance is a share of an output's peak.
    """
    model = like = model if isinstance(model, Model) else load(model)
    opened = open_source(source, weight_file, input_names, output_names, signature)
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
    boundary = Boundary(like.inputs, like.outputs, nhwc_inputs and kind.layout == "NCHW")
    return run_beside(model, opened, feeds, boundary=boundary, tolerance=tolerance, seed=seed)


def run_beside(
    model: Model,
    source: Source | SourceFile,
    inputs: Sequence[Array] | None = None,
    *,
    boundary: Boundary | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> Verification:
    """As `verify`, for a caller that knows how the boundary was changed."""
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
    blank = Verification(kind.runtime, tolerance)
    reasons = []
    try:
        session = Session(model, "numpy")
        samples = (
            list(map(recoded, arrays, boundary.inputs, model.inputs))
            for arrays in sample_inputs(model.inputs, seed, typed_as=boundary.inputs)
        )
        for feeds in samples if inputs is None else [inputs]:
            try:
                pair = _Pair(session, model, source, boundary, replace(blank, inputs=feeds))
                result = pair.run(excuses_rounding, has_random_inputs=inputs is None)
                return _unless_random(result, model)
            except InputError as error:
                reasons.append(str(error))
    except (UnsupportedError, LimitError) as error:
        reasons = [str(error)]
    return replace(blank, why_not=reasons[0])


def random_nodes(model: Model) -> list[Node]:
    kinds = RandomNormalParameter, RandomOfShapeParameter
    return [node for node in model.nodes if isinstance(node.params, kinds)]


def _unless_random(result: Verification, model: Model) -> Verification:
    """No two runtimes draw the same numbers, so a difference then shows nothing."""
    if (random := random_nodes(model)) and result.has_failed and not result.failure:
        return replace(result, outputs=(), why_not=f"{random[0]} draws random numbers")
    return result


@dataclass
class _Pair:
    """The two models, on the inputs in `blank`."""

    session: Session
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
            found = list(self.session.run(list(blank.inputs)).values())
        except LimitError:
            raise
        except OpulateError as error:
            failure = str(error)
        feeds = list(map(recoded, blank.inputs, self.model.inputs, boundary.inputs))
        if boundary.is_channels_first:
            feeds = [x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in feeds]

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
        ports = boundary.outputs
        noise = max(e.share for y in others for e in map(_output_error, plain, ports, y, ports))
        return self._node_by_node(replace(result, noise=noise), feeds)

    def _node_by_node(self, result: Verification, feeds: Sequence[Array]) -> Verification:
        """The nodes' own errors have to be smaller still if the source shows no like noise."""
        assert result.noise is not None
        is_noisy = max(output.share for output in result.outputs) <= NOISE_MARGIN * result.noise
        limit = min(result.tolerance, COARSE_NODE_TOLERANCE) / (1 if is_noisy else 3)
        errors = []
        with suppress(OpulateError):  # the outputs' verdict then stands
            errors = node_errors(self.model, result.inputs, self.source, feeds)
        wrong = [error for error in errors if error.share > limit]
        may_round = not any(output.must_be_exact and output.share for output in result.outputs)
        if may_round and errors and not wrong:
            return replace(result, node=max(errors, key=lambda e: e.share), is_rounding=True)
        # A source shows nothing of what it computes in a loop, and a plugin's only its outputs.
        is_opaque = len(self.model.subgraphs) > 1 or len(errors) <= len(result.outputs) < len(
            self.model.nodes
        )
        if may_round and is_noisy and is_opaque:
            reason = f"{result.runtime} differs from itself by {result.noise:.2g} on these inputs"
            return replace(result, outputs=(), why_not=f"{reason}, which could hide a fault")
        return replace(result, node=None if is_opaque or not wrong else wrong[0])


def _is_lost_in_zero(output: OutputError) -> bool:
    """Whether floats are far off, and pass only because a peak counts as at least 0.001."""
    return not output.note and output.difference.relative_error > max(
        COARSE_TOLERANCE, output.share
    )


def output_errors(
    wanted: Sequence[Array], wanted_as: Sequence[Tensor], found: Sequence[Array], model: Model
) -> list[OutputError]:
    """How far `found`, the outputs of `model`, are from `wanted`, stored as `wanted_as` say."""
    exact, names = exact_tensors(model), unique_names(model.outputs, "output")
    errors = map(_output_error, wanted, wanted_as, found, model.outputs)
    return [
        replace(error, name=name, must_be_exact=y in exact and not has_scale(other))
        for error, name, y, other in zip(errors, names, model.outputs, wanted_as, strict=False)
    ]


def _output_error(wanted: Array, wanted_as: Tensor, found: Array, found_as: Tensor) -> OutputError:
    name = found_as.name
    if wanted.shape != found.shape:
        note = f"shape {list(found.shape)}, expected {list(wanted.shape)}"
        return OutputError(name, INCOMPARABLE, np.inf, note)
    difference = measure(real_values(wanted, wanted_as), real_values(found, found_as))
    if quant := declared_spec(wanted_as).quant:
        steps = difference.max_error / quant.scale[0]
        return OutputError(name, difference, steps / 255, f"{steps:.0f} of 255 steps")
    if wanted.dtype.kind in "biu" and wanted.size:
        count = int(np.count_nonzero(wanted != found))
        return OutputError(
            name, difference, count / wanted.size, f"{count} of {wanted.size} differ"
        )
    return OutputError(name, difference, share_of_peak(difference))


def real_values(x: Array, tensor: Tensor) -> Array:
    quant = declared_spec(tensor).quant
    return quant.dequantize(x) if quant else x


def recoded(x: Array, old: Tensor, new: Tensor) -> Array:
    """The values that `x` has as `old`, in the type and the scale of `new`."""
    if (old.dtype, old.quant) == (new.dtype, new.quant):
        return x
    quant = declared_spec(new).quant
    return quant.quantize(real_values(x, old), new.dtype) if quant else real_values(x, old)
