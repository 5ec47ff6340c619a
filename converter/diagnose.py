"""`check`, which finds everything that is wrong with a .ms file at once, and `fix`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opulate.converter.device import RULES, find_faults, legalize, nnrt, refuse_silent_faults
from opulate.converter.device.float16 import LARGEST, find_overflows
from opulate.converter.device.official import OfficialRuntime
from opulate.converter.device.rules import DESKTOP, Rules
from opulate.converter.samples import accepted_inputs
from opulate.converter.trial import try_on
from opulate.graph import Model, Node, load
from opulate.graph.calls import infer_model
from opulate.graph.decode import UNREADABLE, load_leniently
from opulate.graph.names import unique_names
from opulate.graph.packed import PACKED
from opulate.graph.tensor import checked_shape
from opulate.graph.validate import describe_unknown_fields, find_problems
from opulate.graph.variables import sparing_variables
from opulate.inputs.arrays import by_name, input_specs
from opulate.registry.dispatch import check_input_count, find_kernel
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.runtime.state import CarriedState
from opulate.schema.dtypes import Array, Shape
from opulate.schema.errors import (
    FormatError,
    InputError,
    LimitError,
    OpulateError,
    UnsupportedError,
)
from opulate.schema.files import Source, read_source

_RULES = {"mindspore-lite": RULES, "nnrt": nnrt.RULES}
TARGETS = tuple(_RULES)

Kind = Literal["file", "structure", "parameter", "kernel", "shape", "target", "run"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    node: str | None = None
    op: str | None = None
    is_certain: bool = True
    """False for a warning, such as of a field whose meaning is not known."""
    seen_on: str | None = None
    """For a fault of the target, the version of its runtime that showed it."""
    is_fixable: bool = False
    is_silent: bool = False
    """Whether the target can give wrong numbers, and no error."""


@dataclass(frozen=True)
class CheckReport:
    findings: Sequence[Finding]
    ran_on: str | None = None
    """The version of MindSpore Lite that has run the model, if one has and nothing was wrong."""

    @property
    def ok(self) -> bool:
        """Whether there are at most warnings."""
        return not any(finding.is_certain for finding in self.findings)

    @property
    def loads(self) -> bool:
        kinds = {finding.kind for finding in self.findings if finding.is_certain}
        return kinds.isdisjoint({"file", "structure", "parameter"})


def check(
    model: Model | Source,
    *,
    target: str | None = None,
    input_shapes: Mapping[str, Shape] | None = None,
    inputs: Feeds | None = None,
    runtime: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
) -> CheckReport:
    """All that is wrong with a model, or with a file, even one that `load` refuses.

    A `target` adds what that runtime refuses or computes wrongly; for "nnrt" also the tensors
    that `inputs` drive beyond float16. `runtime` is a Python that has `mindspore_lite`: the model
    really runs there, on `inputs` or else on random ones, and has to give opulate's outputs.
    """
    rules = () if target is None else _rules_of(target)
    if inputs is not None and runtime is None and target != "nnrt":
        raise InputError("inputs are of use only with a runtime, or with the target 'nnrt'")
    if isinstance(model, Model):
        sized, problems = model.copy(), find_problems(model)
    else:
        try:
            sized, problems = load_leniently(model)
        except (FormatError, LimitError, UnsupportedError) as error:
            return CheckReport([Finding("file", str(error).removeprefix(f"{error.file}: "))])
    names = unique_names(sized.inputs, "input")
    for name, shape in by_name(input_shapes or {}, names).items():
        sized.inputs[names.index(name)].shape = checked_shape(shape)
    report = CheckReport(_findings(sized, problems, rules))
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
    specs = input_specs(sized)
    given = None if inputs is None else CarriedState(sized, specs).completed(inputs)
    feeds = accepted_inputs(sized) if given is None else bind_inputs(specs, given)
    findings = list(report.findings)
    if target == "nnrt" and inputs is not None:
        findings += _overflows(sized, feeds)
    if runtime is None:
        return CheckReport(findings)
    data = model.to_bytes() if isinstance(model, Model) else _whole_file(model, sized)
    with OfficialRuntime(runtime) as official:
        trial = try_on(official, sized, feeds, data=data, tolerance=tolerance)
    if trial.problem:
        findings.append(_at(trial.node, "run", trial.problem, trial.has_failed, trial.version))
    return CheckReport(findings, None if trial.has_failed else trial.version)


@sparing_variables
def fix(
    model: Model | Source, *, target: str = "mindspore-lite", allow_device_faults: bool = False
) -> Model:
    """A copy in which each fault on the target that has an equivalent is rewritten.

    A fault that is left, and can give wrong numbers there, is an error unless it is allowed.
    """
    rules = _rules_of(target)
    fixed = model.copy() if isinstance(model, Model) else load(model)
    fixed.validate()
    faults = legalize(fixed, rules=rules)
    if not allow_device_faults:
        refuse_silent_faults(faults)
    return fixed


def _rules_of(target: str) -> Rules:
    if target not in _RULES:
        raise InputError(f"expected the target to be one of {list(TARGETS)}, found {target!r}")
    return _RULES[target]


def _whole_file(source: Source, model: Model) -> bytes:
    """The very bytes that would ship, unless their weights lie in other files."""
    data = read_source(source)[0]
    try:
        load(data)
    except OpulateError:
        return model.to_bytes()
    return data


def _overflows(model: Model, feeds: Sequence[Array]) -> Iterator[Finding]:
    keys = {tensor: key for key, tensor in model.tensors_by_name().items()}
    for node, tensor, peak in find_overflows(model, feeds):
        text = (
            f"tensor {keys[tensor]!r} reaches {peak:.3g}, and float16 overflows at {LARGEST:,.0f}"
        )
        yield Finding("run", text, node.name, node.op, is_certain=False)


def _findings(model: Model, problems: list[OpulateError], rules: Rules) -> list[Finding]:
    broken = frozenset(filter(_is_broken, model.nodes))
    findings = [Finding("file", text, is_certain=False) for text in describe_unknown_fields(model)]
    findings += [*_located(model, problems, broken), *_missing_kernels(model, broken)]
    if any(finding.kind == "structure" and finding.node is None for finding in findings):
        # A tensor or a subgraph is at fault, so a node may only be passing that on.
        broken |= {node for node in model.nodes if not _has_readable_constants(node)}
    findings += _shape_faults(model, broken)
    if rules:
        findings += _target_faults(model, broken, rules, may_fix=not problems)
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


def _located(
    model: Model, problems: list[OpulateError], broken: frozenset[Node]
) -> Iterator[Finding]:
    """The loader's problems, each with the node that its message starts with."""
    places = {str(node): node for node in model.nodes if node not in broken}
    places |= {place: node for node in broken for place in (str(node), f"node {node.name!r}")}
    for text in map(str, problems):
        ends = (end for end, character in enumerate(text) if character == ":")
        place = next((text[:end] for end in ends if text[:end] in places), None)
        if place is None:
            yield Finding("structure", text)
            continue
        node, message = places[place], text[len(place) + 2 :]
        is_wiring = message.startswith(("it reads", "it writes", "input tensor", "output tensor"))
        op = None if node.primitive is UNREADABLE else node.op
        yield Finding("structure" if is_wiring else "parameter", message, node.name, op)


def _missing_kernels(model: Model, broken: frozenset[Node]) -> Iterator[Finding]:
    for node in model.nodes:
        if node not in broken and not find_kernel(node.params, quantized=True):
            reason = node.params.why_no_kernel or "none is registered"
            yield Finding("kernel", f"no kernel: {reason}", node.name, node.op)


def _shape_faults(model: Model, broken: frozenset[Node]) -> Iterator[Finding]:
    """Nodes that fail at every size of the inputs."""
    faults = infer_model(model, decodes_weights=True, skip=broken).faults
    for node in filter(faults.__contains__, model.nodes):
        yield Finding("shape", str(faults[node]).removeprefix(f"{node}: "), node.name, node.op)


def _target_faults(
    model: Model, broken: frozenset[Node], rules: Rules, may_fix: bool
) -> Iterator[Finding]:
    for fault in find_faults(model, skip=broken, try_rewrites=may_fix, rules=rules):
        rule = fault.rule
        finding = _at(fault.node, "target", rule.text, rule.severity == "error", rule.seen_on)
        yield replace(finding, is_fixable=fault.is_fixable, is_silent=rule.is_silent)


def _at(node: Node | None, kind: Kind, text: str, is_certain: bool, seen_on: str | None) -> Finding:
    name, op = (node.name, node.op) if node else (None, None)
    return Finding(kind, text, name, op, is_certain, seen_on)
