"""`check`, which finds everything that is wrong with a .ms file at once, and `fix`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from opulate.base.errors import (
    FormatError,
    InputError,
    LimitError,
    OpulateError,
    UnsupportedError,
    WiringError,
    located,
)
from opulate.base.files import Source, read_source
from opulate.converter.checking.findings import Finding, Kind, finding_at
from opulate.converter.checking.samples import accepted_inputs
from opulate.converter.checking.trial import try_on
from opulate.converter.device import find_faults, legalize, nnrt, refuse_silent_faults
from opulate.converter.device.official import OfficialRuntime
from opulate.converter.device.rules import DESKTOP, RULES, WITHOUT_FLOAT16, Rules
from opulate.converter.float16.fitting import fit_to_float16, refuse_overflows
from opulate.converter.float16.forecast import Forecast, find_overflows
from opulate.converter.float16.verdict import judge_float16, overflow_findings
from opulate.graph import Model, Node, load
from opulate.graph.display import Summary, counted
from opulate.graph.infer.calls import infer_model
from opulate.graph.io.packed import PACKED
from opulate.graph.model import load_leniently
from opulate.graph.names import unique_names
from opulate.graph.node import UNREADABLE
from opulate.graph.tensor import checked_shape
from opulate.graph.validate import (
    describe_unknown_fields,
    find_problems,
    require_known_fields,
    unknown_fields,
)
from opulate.inputs.arrays import by_name, input_specs
from opulate.registry.dispatch import check_input_count, find_kernel
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.runtime.state import CarriedState
from opulate.schema.dtypes import Array, Shape

Target: TypeAlias = Literal["mindspore-lite", "nnrt"]

_RULES: dict[Target, Rules] = {"mindspore-lite": RULES, "nnrt": nnrt.RULES}
TARGETS = tuple(_RULES)


@dataclass(frozen=True, repr=False)
class CheckReport(Summary):
    findings: Sequence[Finding]
    ran_on: str | None = None
    """The version of MindSpore Lite that has run the model, if one has and nothing was wrong."""
    float16: Forecast | None = None
    """Each output's error with float16 enabled, and what overflows, if that was asked for."""

    @property
    def ok(self) -> bool:
        """Whether there are at most warnings."""
        return not any(finding.is_certain for finding in self.findings)

    @property
    def loads(self) -> bool:
        kinds = {finding.kind for finding in self.findings if finding.is_certain}
        return kinds.isdisjoint({"file", "structure", "parameter"})

    def _headline(self) -> str:
        errors = [finding for finding in self.findings if finding.is_certain]
        if errors:
            return f"FAILED with {counted(len(errors), 'error')}, first: {errors[0].message}"
        warned = f", with {counted(len(self.findings), 'warning')}" * bool(self.findings)
        return "passed" + f" on MindSpore Lite {self.ran_on}" * bool(self.ran_on) + warned

    def _rows(self) -> list[dict[str, str]]:
        return [
            {"": "error" if f.is_certain else "warning", "Node": f.node or "", "Finding": f.message}
            for f in self.findings
        ]


def check(
    model: Model | Source,
    *,
    target: Target | None = None,
    input_shapes: Mapping[str, Shape] | None = None,
    inputs: Feeds | None = None,
    runtime: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    float16: bool = False,
) -> CheckReport:
    """All that is wrong with a model, or with a file, even one that `load` refuses.

    A `target` adds what that runtime refuses or computes wrongly, and the values that `inputs`
    drive beyond float16. `runtime` is a Python that has `mindspore_lite`: the model really runs
    there, on `inputs` or else on random ones, and has to give opulate's outputs. With `float16`,
    it has to give them with float16 enabled: on that runtime, or else as opulate emulates it.
    """
    if float16 and inputs is None:
        raise InputError("float16 needs real inputs, since random ones do not show what overflows")
    target = target or (TARGETS[0] if float16 else None)
    rules = () if target is None else _rules_of(target)
    if inputs is not None and runtime is None and target is None:
        raise InputError("inputs are of use only with a runtime, a target or float16")
    if isinstance(model, Model):
        sized, problems = model.copy(), find_problems(model)
    else:
        try:
            sized, problems = load_leniently(model)
        except (FormatError, LimitError, UnsupportedError) as error:
            return CheckReport([Finding("file", error._in_file or str(error))])
    names = unique_names(sized.inputs, "input")
    for name, shape in by_name(input_shapes or {}, names).items():
        sized.inputs[names.index(name)].shape = checked_shape(shape)
    report = CheckReport(_findings(sized, problems, rules, emulates=float16 and not runtime))
    if rules is RULES and not isinstance(model, Model):  # loading has already rewritten these
        text = "cannot read a weight that was packed for Arm"
        packed = [
            Finding("target", text, name, PACKED, True, DESKTOP, True)
            for name in sized._packed_names
        ]
        report = CheckReport([*report.findings, *packed])
    if runtime is None and inputs is None:
        return report
    if any(f.is_certain and f.kind != "target" for f in report.findings):
        skipped = Finding("run", "nothing was run, since opulate cannot run it", is_certain=False)
        return CheckReport([*report.findings, skipped])
    feeds = accepted_inputs(sized) if inputs is None else bound_inputs(sized, inputs)
    findings, on_npu = list(report.findings), target == "nnrt"
    if target and inputs is not None and not float16:
        findings += overflow_findings(find_overflows(sized, [feeds], on_npu=on_npu), False)
    with OfficialRuntime(runtime) if runtime else nullcontext() as official:
        data, forecast = _whole_file(model, sized) if official else None, None
        if float16:
            forecast, more = judge_float16(sized, feeds, official, data, tolerance, on_npu=on_npu)
        else:
            more = _trial_findings(sized, feeds, official, data, tolerance)
    is_right = not any(finding.is_certain for finding in more)
    ran_on = official.version if official and is_right else None
    return CheckReport([*findings, *more], ran_on, forecast)


def fix(
    model: Model | Source,
    *,
    target: Target = "mindspore-lite",
    samples: Iterable[Feeds] | None = None,
    allow_device_faults: bool = False,
) -> Model:
    """A copy in which each fault on the target that has an equivalent is rewritten.

    Given `samples` of its inputs, it also scales down what they would drive beyond float16.
    A fault that is left, and can give wrong numbers there, is an error unless it is allowed.
    """
    rules = _rules_of(target)
    fixed = model.copy() if isinstance(model, Model) else load(model)
    fixed.validate()
    require_known_fields(fixed)
    faults = legalize(fixed, rules=rules)
    feeds = [] if samples is None else _bound_samples(fixed, samples)
    if feeds and fit_to_float16(fixed, feeds):
        faults = legalize(fixed, rules=rules)
    if not allow_device_faults:
        refuse_silent_faults(faults)
        refuse_overflows(fixed, feeds, on_npu=target == "nnrt")
    return fixed


def _trial_findings(
    model: Model,
    feeds: Sequence[Array],
    official: OfficialRuntime | None,
    data: bytes | None,
    tolerance: float | None,
) -> list[Finding]:
    trial = try_on(official, model, feeds, data=data, tolerance=tolerance) if official else None
    if not trial or not trial.problem:
        return []
    return [finding_at(trial.node, "run", trial.problem, trial.has_failed, trial.version)]


def bound_inputs(model: Model, inputs: Feeds) -> list[Array]:
    specs = input_specs(model)
    return bind_inputs(specs, CarriedState(model, specs).completed(inputs))


def _bound_samples(model: Model, samples: Iterable[Feeds]) -> list[list[Array]]:
    bound = []
    for index, sample in enumerate(samples):
        with located(f"sample {index}"):
            bound.append(bound_inputs(model, sample))
    if not bound:
        raise InputError("samples is empty; give at least one set of the model's inputs")
    return bound


def _rules_of(target: Target) -> Rules:
    if target not in _RULES:
        raise InputError(f"expected the target to be one of {list(TARGETS)}, found {target!r}")
    return _RULES[target]


def _whole_file(source: Model | Source, model: Model) -> bytes:
    """The very bytes that would ship, unless their weights lie in other files."""
    if isinstance(source, Model):
        return source.to_bytes()
    data = read_source(source)[0]
    try:
        load(data, limits=model.limits)
    except OpulateError:
        return model.to_bytes()
    return data


def _findings(
    model: Model, problems: list[OpulateError], rules: Rules, emulates: bool
) -> list[Finding]:
    broken = frozenset(filter(_is_broken, model.nodes))
    is_refused = len(unknown_fields(model)) > model.limits.max_unknown_fields
    findings = [
        Finding("kernel", text, is_certain=is_refused) for text in describe_unknown_fields(model)
    ]
    findings += [*map(_loader_finding, problems), *_missing_kernels(model, broken)]
    if any(finding.kind == "structure" and finding.node is None for finding in findings):
        # A tensor or a subgraph is at fault, so a node may only be passing that on.
        broken |= {node for node in model.nodes if not _has_readable_constants(node)}
    findings += _shape_faults(model, broken)
    if rules:
        findings += _target_faults(model, broken, rules, may_fix=not problems, emulates=emulates)
    return findings


def _is_broken(node: Node) -> bool:
    try:
        check_input_count(node.params, len(node.inputs))
    except OpulateError:
        return True
    return node.primitive is UNREADABLE


def _has_readable_constants(node: Node) -> bool:
    try:
        for tensor in node.inputs:
            tensor.data  # noqa: B018
    except OpulateError:
        return False
    return True


def _loader_finding(problem: OpulateError) -> Finding:
    node, message = problem._at_node or (None, str(problem))
    if not isinstance(node, Node):
        return Finding("structure", str(problem))
    kind: Kind = "structure" if isinstance(problem, WiringError) else "parameter"
    return Finding(kind, message, node.name, None if node.primitive is UNREADABLE else node.op)


def _missing_kernels(model: Model, broken: frozenset[Node]) -> Iterator[Finding]:
    for node in model.nodes:
        if node not in broken and not find_kernel(node.params, quantized=True):
            reason = node.params.why_no_kernel or "none is registered"
            yield Finding("kernel", f"no kernel: {reason}", node.name, node.op)


def _shape_faults(model: Model, broken: frozenset[Node]) -> Iterator[Finding]:
    """Nodes that fail at every size of the inputs."""
    faults = infer_model(model, decodes_weights=True, skip=broken).faults
    for node in filter(faults.__contains__, model.nodes):
        _, message = faults[node]._at_node or (node, str(faults[node]))
        yield Finding("shape", message, node.name, node.op)


def _target_faults(
    model: Model, broken: frozenset[Node], rules: Rules, may_fix: bool, emulates: bool
) -> Iterator[Finding]:
    """The emulation of float16 has no kernel's faults, so beside it those count as errors."""
    for fault in find_faults(model, skip=broken, try_rewrites=may_fix, rules=rules):
        rule = fault.rule
        is_error = rule.severity == "error" or (emulates and rule.advice == WITHOUT_FLOAT16)
        finding = finding_at(fault.node, "target", fault.text, is_error, rule.seen_on)
        yield replace(finding, is_fixable=fault.is_fixable, is_silent=rule.is_silent)
