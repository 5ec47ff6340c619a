"""`AppPlan`: all that an app has to know of a model, in no particular language."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.app.spelling import snake_case
from opulate.base.errors import ConversionError, OpulateError, UnsupportedError
from opulate.converter import boundary
from opulate.converter.checking.samples import accepted_inputs
from opulate.converter.checking.trial import try_on, usual_tolerance
from opulate.converter.checking.verdict import output_errors, random_nodes
from opulate.converter.device import Fault, find_faults, grouped
from opulate.converter.device.official import OfficialRuntime
from opulate.converter.device.rules import RELOAD, WITHOUT_FLOAT16
from opulate.converter.diagnose import check, fix
from opulate.graph import Model, Tensor
from opulate.graph.difference import LEAST_PEAK
from opulate.graph.names import unique_names
from opulate.graph.state import first_value, growing_axes, state_pairs
from opulate.graph.variables import refuse_training
from opulate.inputs.arrays import input_specs
from opulate.inputs.labels import scores_output
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import UINT8, Array, Shape

TYPES = ("float32", "int32", "int16", "int8", "uint8", "bool")
_THREADS = 2
"""ArkTS's default, which the device rules allow for."""


class Port(NamedTuple):
    """An input or an output that the app handles."""

    position: int
    name: str
    identifier: str
    shape: Shape
    recorded: Array
    """Its value in the self-test."""
    allowed: float = 0
    """How far an element of an output may then be off; -1 for random numbers."""


class State(NamedTuple):
    """An input that is fed from an output. It starts as zeros."""

    input: int
    output: int
    first: Array


@dataclass
class AppPlan:
    name: str
    model: Model
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    state: Sequence[State]
    test_runs: int
    """How often the self-test runs on its inputs, so that it covers the state too."""
    threads: int
    reloads: bool
    """Whether the runtime is wrong on a second run, so that each needs a fresh load."""
    reason: str
    """Why float16 is off, if it is."""

    @property
    def float16(self) -> bool:
        return not self.reason

    @property
    def recording(self) -> bytes:
        arrays = (port.recorded for port in (*self.inputs, *self.outputs))
        return b"".join(_padded(x.astype(x.dtype.newbyteorder("<")).tobytes()) for x in arrays)

    @property
    def picture(self) -> Port | None:
        """The only input, if that is the RGBA bytes of one picture."""
        x, *others = self.inputs
        is_rgba = len(x.shape) == 4 and x.shape[0] in (1, -1) and x.shape[3] == 4
        return x if is_rgba and x.recorded.dtype == UINT8 and not others else None

    @property
    def scores(self) -> Port | None:
        """The output that has a score for each label."""
        position = scores_output(self.model)
        return next((y for y in self.outputs if y.position == position), None)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)  # so that each array is aligned


def plan_app(
    model: Model,
    name: str,
    inputs: Feeds | None,
    allows_float16: bool,
    runtime: str | os.PathLike[str] | None,
) -> AppPlan:
    model, faults = _for_a_device(model)
    session = Session(model)
    feeds, carried = _first_feeds(model, session, inputs)
    reason = "it was not allowed" if not allows_float16 else ""
    reason = reason or _against_float16(model, faults, None if inputs is None else feeds, runtime)
    threads = _THREADS
    if runtime:
        with OfficialRuntime(runtime) as official:
            if (trial := try_on(official, model, feeds)).has_failed:
                raise ConversionError(str(trial))
        threads = 1 if trial.needs_one_thread else threads
    results, runs = _recorded(session, feeds, carried)
    allowed = _allowed_errors(model, results, usual_tolerance(model, float16=not reason))
    given = _ports(model.inputs, feeds, set(carried), "input")
    outputs = _ports(model.outputs, results, set(carried.values()), "output")
    if not given or not outputs:
        raise UnsupportedError("an app needs an input and an output besides the model's state")
    _declare_shapes(model, feeds)
    return AppPlan(
        name=snake_case([name], "model")[0],
        model=model,
        inputs=given,
        outputs=[y._replace(allowed=allowed[y.position]) for y in outputs],
        state=[State(x, y, feeds[x]) for x, y in carried.items()],
        test_runs=runs,
        threads=threads,
        reloads=any(fault.rule.advice == RELOAD for fault in faults),
        reason=reason,
    )


def _for_a_device(model: Model) -> tuple[Model, list[Fault]]:
    """With real numbers in and out, so that the app has no scales to apply."""
    refuse_training(model, "the generated code does not run")
    model = model.copy()
    boundary.make_inputs_float(model)
    boundary.make_outputs_float(model)
    model = fix(model)
    if custom := next((node for node in model.nodes if node.primitive.is_custom), None):
        raise UnsupportedError(
            "the system's MindSpore Lite takes no kernels from an app. Give the operator a "
            "lowering, or link a runtime of your own and start from `opulate kernel`",
            at=custom,
        )
    faults = find_faults(model)
    if errors := grouped([fault for fault in faults if fault.rule.severity == "error"]):
        raise ConversionError(f"a device cannot run this model: {'; '.join(map(str, errors))}")
    return model, faults


def _first_feeds(
    model: Model, session: Session, inputs: Feeds | None
) -> tuple[list[Array], dict[int, int]]:
    """The inputs of a first run; and by position, the output that feeds each one that is state."""
    specs = input_specs(model)
    axes: dict[tuple[Tensor, Tensor], int | None] = dict.fromkeys(state_pairs(model).items())
    axes |= growing_axes(model)
    carried = {model.inputs.index(x): model.outputs.index(y) for x, y in axes}
    # A device refuses an empty tensor, so a cache starts with one entry.
    firsts = {at: first_value(spec) for at, spec in enumerate(specs.values()) if at in carried}
    names = list(specs)
    if inputs is None:
        given = accepted_inputs(model)
    else:
        others = [name for at, name in enumerate(names) if at not in firsts]
        if not isinstance(inputs, Mapping):
            inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            inputs = (
                dict(zip(others, inputs, strict=True)) if len(inputs) == len(others) else inputs
            )
        if isinstance(inputs, Mapping):
            inputs = {names[at]: x for at, x in firsts.items()} | dict(inputs)
        given = bind_inputs(specs, inputs)
    feeds = [firsts.get(at, x) for at, x in enumerate(given)]
    caches = {model.inputs.index(x) for (x, _), axis in axes.items() if axis is not None}
    if caches and not _ignores(session, feeds, caches, set(carried.values())):
        carried = {x: y for x, y in carried.items() if x not in caches}
        feeds = [given[at] if at in caches else x for at, x in enumerate(feeds)]
    return feeds, carried


def _ignores(session: Session, feeds: list[Array], caches: set[int], carried: set[int]) -> bool:
    """Whether the entry that starts each cache is masked. If not, no first state is right."""
    random = np.random.default_rng(0)
    noisy = [
        random.standard_normal(x.shape).astype(x.dtype) if at in caches else x
        for at, x in enumerate(feeds)
    ]
    with suppress(OpulateError):
        pairs = enumerate(
            zip(session.run(feeds).values(), session.run(noisy).values(), strict=True)
        )
        return all(np.allclose(a, b, atol=1e-6) for at, (a, b) in pairs if at not in carried)
    return False


def _against_float16(
    model: Model,
    faults: Sequence[Fault],
    feeds: list[Array] | None,
    runtime: str | os.PathLike[str] | None,
) -> str:
    if advised := [fault for fault in faults if WITHOUT_FLOAT16 in fault.rule.advice]:
        return str(advised[0])
    if feeds is None:
        return "only real inputs can show that it is safe"
    report = check(model, inputs=feeds, float16=True, runtime=runtime)
    doubts = (f.message for f in report.findings if f.is_certain or f.kind == "run")
    return next(doubts, "")


def _recorded(
    session: Session, feeds: list[Array], carried: Mapping[int, int]
) -> tuple[list[Array], int]:
    """The outputs of a second run if there is state, and the same inputs suit that run too."""
    first = list(session.run(feeds).values())
    if carried:
        with suppress(OpulateError):  # a mask has to grow
            again = [first[carried[at]] if at in carried else x for at, x in enumerate(feeds)]
            return list(session.run(again).values()), 2
    return first, 1


def _allowed_errors(model: Model, results: Sequence[Array], tolerance: float) -> list[float]:
    if not all(np.isfinite(y).all() for y in results):
        raise ConversionError("an output is not finite on the self-test's inputs; give real ones")
    if random_nodes(model):
        return [-1] * len(results)
    errors = output_errors(results, model.outputs, results, model)
    peaks = (max(float(np.abs(y.astype(np.float64)).max(initial=0)), LEAST_PEAK) for y in results)
    return [
        0 if e.must_be_exact else tolerance * peak for e, peak in zip(errors, peaks, strict=True)
    ]


def _ports(
    tensors: Sequence[Tensor], values: Sequence[Array], state: set[int], role: str
) -> list[Port]:
    names = unique_names(tensors, role)
    for name, x in zip(names, tensors, strict=True):
        if x.dtype.name not in TYPES:
            raise UnsupportedError(f"{role} {name!r} is {x.dtype}; an app takes {', '.join(TYPES)}")
    rows = enumerate(zip(names, snake_case(names, role), tensors, values, strict=True))
    return [
        Port(at, name, identifier, x.shape, np.asarray(value, x.dtype))
        for at, (name, identifier, x, value) in rows
        if at not in state
    ]


def _declare_shapes(model: Model, feeds: Sequence[Array]) -> None:
    """ArkTS's `resize` first reads each input's data, and an input of open shape has none."""
    for x, value in zip(model.inputs, feeds, strict=True):
        x.shape = value.shape
