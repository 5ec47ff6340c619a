"""What MindSpore Lite's own CPU runtime refuses or computes wrongly, and ways round it."""

from __future__ import annotations

import importlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.registered import registered_rules
from opulate.converter.device.rules import (
    ANY,
    PHONE_FLOAT16,
    PHONE_TRAINING,
    RULES,
    DeviceRule,
    FileRule,
    Rules,
)
from opulate.converter.hints import annotate, forget_unknown_hints
from opulate.converter.passes.editor import Editor, Replacement, editors, tolerated
from opulate.converter.passes.redundant import drop_round_trip
from opulate.converter.pinning import pinning
from opulate.graph import Model, Node, Tensor
from opulate.graph.defaults import stated
from opulate.graph.edit.expansion import report_unlowered
from opulate.graph.infer.inference import Inference
from opulate.graph.tensor import has_scale
from opulate.graph.variables import has_training_mode, variables_as_inputs

__all__ = [
    *("RULES", "Fault", "broken_rules", "find_faults", "grouped", "keep_portable", "legalize"),
    "refuse_silent_faults",
]

# Where several rules match a node, the first that has a rewrite for it is rewritten first.
_FAMILIES = (
    *("quantized", "primitives", "arithmetic", "broadcasting", "reductions", "normalization"),
    *("measuring", "reshaping", "slices", "indexing", "convolution", "deconvolution", "images"),
    *("matrices", "types", "selections", "stale_shapes", "resizing", "container"),
    *("masks", "float16_range", "float16_kernels", "float16_partitions", "training"),
    *("training_gradients", "workspace"),
)
_MOST_ROUNDS = 16  # a rewrite may use rules that need rewriting in turn

for _family in _FAMILIES:
    importlib.import_module(f"{__name__}.{_family}")


class Fault(NamedTuple):
    node: Node | None
    """None for a fault of the whole file."""
    rule: DeviceRule | FileRule
    is_fixable: bool = False
    others: int = 0
    """The number of further nodes that break the rule, once faults are `grouped`."""

    @property
    def can_fail(self) -> bool:
        """Whether it matters to an app that keeps the runtime's defaults."""
        return self.rule.severity != "note"

    @property
    def text(self) -> str:
        """The rule's text, with its advice if the fault has no way round."""
        advice = "" if self.is_fixable else self.rule.advice
        return self.rule.text + f"; the app must {advice}" * bool(advice)

    def __str__(self) -> str:
        more = f" and {self.others} more" * bool(self.others)
        place = f"{self.node}{more}: " if self.node else ""
        subject = f"MindSpore Lite {self.rule.seen_on} " if self.rule.seen_on else ""
        return f"{place}{subject}{self.text}"


def grouped(faults: Sequence[Fault]) -> list[Fault]:
    """The first fault of each rule, with a count of the others."""
    counts = Counter(fault.rule for fault in faults)
    firsts = {fault.rule: fault for fault in reversed(faults)}
    return [firsts[rule]._replace(others=count - 1) for rule, count in counts.items()]


def refuse_silent_faults(faults: Sequence[Fault]) -> None:
    """Raise if a device could compute wrong numbers, and give no error, because of `faults`."""
    if wrong := grouped([fault for fault in faults if fault.can_fail and fault.rule.is_silent]):
        raise ConversionError(
            f"a device would compute this model wrongly: {'; '.join(map(str, wrong))}. Fixing the "
            "input shapes may allow a rewrite. For a model that only opulate will run, pass "
            "--allow-device-faults, or allow_device_faults=True in Python"
        )


def find_faults(
    model: Model, *, skip: Collection[Node] = (), try_rewrites: bool = False, rules: Rules = RULES
) -> list[Fault]:
    """The faults of `model`, which stays as it is. The nodes in `skip` are known to be invalid.

    With `try_rewrites`, each fault says whether `legalize` has an equivalent for it.
    """
    twin = model.copy()
    originals = dict(zip(twin.nodes, model.nodes, strict=True))
    invalid = frozenset(node for node in twin.nodes if originals[node] in skip)
    inference = annotate(twin, skip=invalid)
    faults = list(_faults(twin, inference, rules))
    if try_rewrites:
        faults = list(_with_fixability(twin, faults, inference))
    return [fault._replace(node=fault.node and originals[fault.node]) for fault in faults]


def legalize(model: Model, earlier: Inference | None = None, rules: Rules = RULES) -> list[Fault]:
    """Rewrite in place every fault that has an equivalent.

    Return the others that can fail, and those that the app has to be told of.
    """
    with pinning(model, lambda twin: _legalize(twin, None, rules)):
        faults = _legalize(model, earlier, rules)
    report_unlowered(model, {fault.node for fault in faults})
    return [fault for fault in faults if fault.can_fail or fault.rule.advice]


def _legalize(model: Model, earlier: Inference | None, rules: Rules) -> list[Fault]:
    for node in model.nodes:  # no fault on 2.0.0, but later runtimes need it
        node.primitive = stated(node.primitive)
    for _ in range(_MOST_ROUNDS):
        inference = earlier = annotate(model, earlier)
        faults = list(_faults(model, inference, rules))
        first = [f for f in faults if isinstance(f.rule, DeviceRule) and f.rule.goes_first]
        steps = (_keep_labels, faults), (_rewrite, first), (_rewrite, faults)
        with variables_as_inputs(model):
            if not any(some and step(model, some, inference) for step, some in steps):
                break
    else:
        faults = list(_faults(model, inference, rules))
    forget_unknown_hints(model)
    return faults


def broken_rules(model: Model) -> set[DeviceRule | FileRule]:
    return {fault.rule for fault in find_faults(model)}


def keep_portable(model: Model, broken: Collection[DeviceRule | FileRule]) -> None:
    """Rewrite the faults that a change has brought to a model, but not the kinds that it had."""
    rules = [rule for rule in RULES if rule not in broken]
    if any(rule.seen_on == PHONE_FLOAT16 for rule in broken):  # then float16 is lost anyway
        rules = [rule for rule in rules if rule.seen_on != PHONE_FLOAT16]
    faults = find_faults(model, rules=rules)
    if any(f.can_fail or f.rule.advice for f in faults if f.rule not in broken):
        legalize(model, rules=rules)


def _faults(model: Model, inference: Inference, rules: Rules) -> Iterator[Fault]:
    context, said = Context(model, inference), set()
    # A training session has a mixed precision of its own, of which the rules know nothing.
    # Its rules look at every node's parameters, and so wait until those are all valid.
    unrelated = {PHONE_FLOAT16} if context.is_training else {PHONE_TRAINING}
    unrelated.update([PHONE_TRAINING] * bool(inference.faults))
    rules = [*registered_rules(), *(rule for rule in rules if rule.seen_on not in unrelated)]
    by_op = {
        op: [f for f in rules if isinstance(f, DeviceRule) and (op in f.ops or ANY in f.ops)]
        for op in {node.op for node in model.nodes}
    }
    for node in model.nodes:
        for rule in by_op[node.op] if node.outputs and node not in inference.faults else ():
            try:
                if not rule.matches(context, node) or rule in said:
                    continue
            except tolerated(node, inference):
                continue
            said.update([rule] * rule.is_said_once)
            yield Fault(node, rule)
    yield from (Fault(None, f) for f in rules if isinstance(f, FileRule) and f.when(model))


def _by_node(faults: list[Fault]) -> dict[Node | None, list[DeviceRule]]:
    rules = defaultdict(list)
    for node, rule, *_ in faults:
        if isinstance(rule, DeviceRule):
            rules[node].append(rule)
    return rules


def _with_own_mode(faults: list[Fault]) -> set[Node]:
    """Only a rule of the training session allows for what these do in training."""
    nodes = (fault.node for fault in faults if fault.rule.seen_on == PHONE_TRAINING)
    return {node for node in nodes if node and has_training_mode(node)}


def _keep_labels(model: Model, faults: list[Fault], inference: Inference) -> bool:
    """A wrong label that spreads to many nodes is cheaper to avoid than to mend at each."""
    from opulate.converter.device.images import MISLABELLED, keep_label

    if sum(fault.rule is MISLABELLED for fault in faults) < 3:
        return False
    return bool(sum(editor.sweep(keep_label) for editor in editors(model, inference)))


def _rewrite(model: Model, faults: list[Fault], inference: Inference) -> bool:
    rules = _by_node(faults)

    def first_equivalent(editor: Editor, node: Node) -> Replacement:
        results = (rule.rewrite(editor, node) for rule in rules[node] if rule.rewrite)
        found = next(filter(None, results), None)
        news = [found] if isinstance(found, Tensor) else found
        return news and [_fitted(editor, *pair) for pair in zip(node.outputs, news, strict=False)]

    changed = False
    for editor in editors(model, inference):
        if editor.sweep(first_equivalent, also=_with_own_mode(faults)):
            changed = True
            editor.sweep(drop_round_trip)
    for _, rule, *_ in faults:
        if isinstance(rule, FileRule) and rule.mend and rule.when(model):
            rule.mend(model)
            changed = True
    return changed


def _fitted(editor: Editor, old: Tensor, new: Tensor) -> Tensor:
    """`new`, stored as `old` is, and fit to take its name."""
    if has_scale(old) and new.dtype.kind == "f":
        return emit.quantize(new, old.quant[0], old.dtype)
    return new if editor.can_replace(old, new) else emit.copy(new)


def _with_fixability(model: Model, faults: list[Fault], inference: Inference) -> Iterator[Fault]:
    rules, fixable = _by_node(faults), set()

    def rehearse(editor: Editor, node: Node) -> None:
        if any(rule.rewrite and rule.rewrite(editor, node) for rule in rules[node]):
            fixable.add(node)

    for editor in editors(model, inference):
        editor.sweep(rehearse, also=_with_own_mode(faults))
    for node, rule, *_ in faults:
        has_way = rule.mend if isinstance(rule, FileRule) else rule.rewrite and node in fixable
        yield Fault(node, rule, bool(has_way))
