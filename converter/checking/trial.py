"""`try_on`: a real run on the official runtime, and the first node that fails or differs there."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opulate.converter.checking.rounding import noisy_runs
from opulate.converter.checking.verdict import (
    COARSE_TOLERANCE,
    TOLERANCE,
    OutputError,
    Rounding,
    noise_of,
    output_errors,
    random_nodes,
)
from opulate.converter.device import broken_rules, keep_portable
from opulate.converter.device.official import DeviceError, OfficialRuntime
from opulate.converter.device.rules import Rules
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.names import unique_names
from opulate.runtime import Session
from opulate.schema.dtypes import Array

_SEVERAL_THREADS = 3
"""Three divides fewer sizes than 2 or 4, and the faults are in the remainders."""


class Trial(NamedTuple):
    version: str
    problem: str = ""
    """Completes the sentence "MindSpore Lite 2.0.0 ...". Empty if nothing is wrong."""
    node: Node | None = None
    is_excused: bool = False
    """Whether the problem is only one of rounding, of random numbers or of several threads."""
    needs_one_thread: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.problem) and not self.is_excused

    def __str__(self) -> str:
        place = f"{self.node}: " if self.node else ""
        return f"{place}MindSpore Lite {self.version} {self.problem or 'gives the same outputs'}"


def try_on(
    runtime: OfficialRuntime,
    model: Model,
    feeds: Sequence[Array],
    *,
    data: bytes | None = None,
    tolerance: float | None = None,
    float16: bool = False,
) -> Trial:
    """Run `model`, or else the `data` that it was loaded from, beside opulate."""
    usual = usual_tolerance(model, float16=float16)
    judge = _Judge(runtime, usual if tolerance is None else tolerance, float16=float16)
    wanted = _results(model, feeds)
    if not (problem := judge.problem(model, feeds, wanted, data)):
        judge.threads = _SEVERAL_THREADS
        if not (problem := judge.problem(model, feeds, wanted, data)):
            return Trial(runtime.version)
        node, problem = _blame(judge.first_fault, model, feeds) or (None, problem)
        return Trial(
            runtime.version,
            f"is right on one thread, but on {judge.threads} {problem.text}",
            node,
            is_excused=True,
            needs_one_thread=True,
        )
    if problem.outputs and random_nodes(model):
        excuse = "runs it, but its values cannot be compared, since it draws random numbers"
        return Trial(runtime.version, excuse, is_excused=True)
    # The noisy runs round as float32 does, so they say nothing of float16.
    may_round = tolerance is None and problem.outputs and not float16
    noise = noise_of(wanted, model.outputs, noisy_runs(model, feeds) if may_round else ())
    rounding = Rounding(problem.outputs, noise, usual)
    # Beyond the noise nothing is excused, since cutting the model may hide a device's fault.
    is_noisy = bool(may_round) and rounding.is_possible and rounding.is_within_noise
    stricter = _Judge(runtime, rounding.node_tolerance) if is_noisy else judge
    if blamed := _blame(stricter.own_fault if is_noisy else judge.first_fault, model, feeds):
        node, first = blamed
        ends_worse = bool(first.outputs) and not problem.outputs
        return Trial(runtime.version, first.text + f"; later it {problem.text}" * ends_worse, node)
    reason = "no node does so apart from the whole"
    if is_noisy:
        reason = "the model amplifies rounding as much by itself, and no node is at fault"
    return Trial(runtime.version, f"{problem.text}; {reason}", is_excused=is_noisy)


def usual_tolerance(model: Model, *, float16: bool = False) -> float:
    is_coarse = any(is_quantized(n) or n.quant_type == "QUANT_DYNAMIC" for n in model.nodes)
    return COARSE_TOLERANCE if is_coarse or float16 else TOLERANCE


def _blame(
    search: Callable[[Model, Sequence[Array], Rules], tuple[Node, _Problem] | None],
    model: Model,
    feeds: Sequence[Array],
) -> tuple[Node, _Problem] | None:
    """The node that `search` finds in some subgraph, and what goes wrong there."""
    twin = model.copy()
    originals = dict(zip(twin.nodes, model.nodes, strict=True))
    for tensor, name in zip(twin.tensors, unique_names(twin.tensors, "tensor"), strict=True):
        tensor.name = name  # any may become an output
    for stretch, given in _stretches(twin, feeds):
        if found := search(stretch, given, list(broken_rules(stretch))):
            return originals[found[0]], found[1]
    return None


def _results(model: Model, feeds: Sequence[Array]) -> list[Array]:
    return list(Session(model, "numpy").run(list(feeds)).values())


class _Problem(NamedTuple):
    text: str
    outputs: Sequence[OutputError] = ()
    """The errors of all, if there are outputs to compare."""


@dataclass
class _Judge:
    runtime: OfficialRuntime
    tolerance: float
    threads: int = 1
    float16: bool = False

    def problem(
        self, model: Model, feeds: Sequence[Array], wanted: list[Array], data: bytes | None = None
    ) -> _Problem | None:
        stored = [x.astype(t.dtype, copy=False) for x, t in zip(feeds, model.inputs, strict=True)]
        try:
            found = self.runtime.run(data or model, stored, self.threads, self.float16)
        except DeviceError as error:
            return _Problem(str(error))
        if len(found) != len(wanted):
            return _Problem(f"gives {len(found)} outputs, not {len(wanted)}")
        errors = output_errors(wanted, model.outputs, found, model)
        if self.float16 and any(x.dtype.kind == "f" for x in model.tensors):  # inputs round too
            errors = [replace(error, must_be_exact=False) for error in errors]
        if not (wrong := [error for error in errors if error.exceeds(self.tolerance)]):
            return None
        worst = max(wrong, key=lambda error: (error.must_be_exact, error.share))
        amount = f"off by {worst.max_error:.3g}, which is {worst.share:.3g} of its peak"
        if worst.max_error == np.inf:
            amount = "NaN or infinity in other places"
        text = f"differs from opulate in {worst.name!r}: {worst.note or amount}"
        return _Problem(text, errors)

    def own_fault(
        self, model: Model, feeds: Sequence[Array], broken: Rules
    ) -> tuple[Node, _Problem] | None:
        """As `first_fault`, but start again from true values wherever rounding has grown."""
        while (found := self.first_fault(model, feeds, broken)) and found[1].outputs:
            nodes = model.nodes
            cut = nodes.index(found[0])
            read = {tensor for node in nodes[cut:] for tensor in node.inputs}
            for place in reversed(range(cut)):  # a scale chosen in the run cannot be an input's
                if nodes[place].op == "DynamicQuant" and nodes[place].outputs[0] in read:
                    cut = place
                    read.update(tensor for node in nodes[cut:] for tensor in node.inputs)
            if not cut:
                break
            head = _view(model, model.inputs, _beginning(model, cut).outputs, nodes[:cut])
            values = dict(
                zip([*head.inputs, *head.outputs], [*feeds, *_results(head, feeds)], strict=True)
            )
            inputs = [x for x in values if x in read]
            for x in inputs:
                x.shape, x.dtype = values[x].shape, values[x].dtype
            outputs = [y for y in model.outputs if y not in values]
            model, feeds = _view(model, inputs, outputs, nodes[cut:]), [values[x] for x in inputs]
        return found

    def first_fault(
        self, model: Model, feeds: Sequence[Array], broken: Rules
    ) -> tuple[Node, _Problem] | None:
        """The last node of the shortest beginning of `model` that goes wrong, and how it does.

        `broken` has the rules that the model broke before it was cut.
        """
        nodes, given = model.nodes, dict(zip(model.inputs, feeds, strict=True))
        problems: dict[int, _Problem] = {}

        def goes_wrong(last: int) -> bool:
            part = _beginning(model, last + 1)
            if not part.inputs or not part.outputs:
                return False
            used = [given[tensor] for tensor in part.inputs]
            part = _view(part, part.inputs, _comparable(part), part.nodes)
            # The cut must not bring about a fault of its own, such as an empty output.
            wanted = dict(zip(part.outputs, _results(part, used), strict=True))
            kept = [y for y, value in wanted.items() if value.size or y in model.outputs]
            if not kept:
                return False
            part = _view(part, part.inputs, kept, part.nodes).copy()
            keep_portable(part, broken)
            problem = self.problem(part, used, [wanted[y] for y in kept])
            if problem and (not problem.outputs or not random_nodes(part)):
                problems[last] = problem
            return last in problems

        # Short beginnings first: they are quick, and later nodes may hide an early error.
        right = 0
        while right < len(nodes):
            count = min(max(4 * right, 8), len(nodes))
            if goes_wrong(count - 1):
                last = bisect.bisect_left(range(count - 1), True, right, key=goes_wrong)
                return nodes[last], problems[last]
            right = count
        return None


def _beginning(model: Model, count: int) -> Model:
    """The first `count` nodes, with all that later ones need of them as outputs."""
    every = model.nodes
    nodes, rest = every[:count], every[count:]
    needed = {*model.outputs, *(tensor for node in rest for tensor in node.inputs)}
    read = {tensor for node in nodes for tensor in node.inputs}
    outputs = [tensor for node in nodes for tensor in node.outputs if tensor in needed]
    return _view(model, [x for x in model.inputs if x in read], outputs, nodes)


def _comparable(model: Model) -> list[Tensor]:
    """The outputs, but for integers with a scale chosen in the run, the floats that they round."""
    floats = {n.outputs[0]: n.inputs[0] for n in model.nodes if n.op == "DynamicQuant"}
    outputs = dict.fromkeys(floats.get(y, y) for y in model.outputs)
    return [y for y in outputs if y not in model.inputs and not y.is_constant]


def _view(
    model: Model, inputs: list[Tensor], outputs: list[Tensor], nodes: Sequence[Node]
) -> Model:
    """A model that shares these nodes with `model`."""
    view = copy.copy(model)
    view.subgraphs = [Subgraph(model.subgraphs[0].name, inputs, outputs, list(nodes))]
    view.outputs, view._unused_nodes, view._unused_tensors = outputs, [], []
    return view


def _stretches(model: Model, feeds: Sequence[Array]) -> Iterator[tuple[Model, Sequence[Array]]]:
    """Each subgraph as a model without calls and lists, with the values of its first run."""
    if len(model.subgraphs) == 1 and not any("TensorList" in node.op for node in model.nodes):
        yield model, feeds
        return
    for graph, values in _first_runs(model, feeds).items():
        arrays = {t for t, value in values.items() if isinstance(value, np.ndarray)}
        nodes = [
            node
            for node in graph.nodes
            if node.outputs
            and all(t in arrays or t.is_constant for t in node.inputs + node.outputs)
        ]
        written = {tensor for node in nodes for tensor in node.outputs}
        read = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
        inputs = [x for x in read if x not in written and not x.is_constant]
        for x in inputs:
            if x not in model.inputs:  # as after a call, the shape is not known at load
                x.shape, x.dtype = (-1,) * values[x].ndim, values[x].dtype
        others = (t for node in graph.nodes if node not in nodes for t in node.inputs)
        outputs = [y for y in dict.fromkeys([*others, *graph.outputs]) if y in written]
        yield _view(model, inputs, outputs, nodes), [values[x] for x in inputs]


def _first_runs(model: Model, feeds: Sequence[Array]) -> dict[Subgraph, dict[Tensor, Any]]:
    """The values in each subgraph when it first ran, in the order in which they did."""
    homes = {node: graph for graph in model.subgraphs for node in graph.nodes}
    runs: dict[Subgraph, dict[Tensor, Any]] = {}
    for node, values in first_calls(model, feeds).items():
        for tensor, value in values.items():
            runs.setdefault(homes[node], {}).setdefault(tensor, value)
    return runs


def first_calls(model: Model, feeds: Sequence[Array]) -> dict[Node, dict[Tensor, Any]]:
    """The values of each node's inputs and outputs when it first ran. A constant's is None."""
    latest: dict[Tensor, Any] = dict(zip(model.inputs, feeds, strict=True))
    calls: dict[Node, dict[Tensor, Any]] = {}

    def keep(node: Node, outputs: list[Any]) -> None:
        latest.update(zip(node.outputs, outputs, strict=False))
        for index in node.params.called_subgraphs():
            arguments = [x.data if x.is_constant else latest.get(x) for x in node.inputs]
            latest.update(zip(model.subgraphs[index].inputs, arguments, strict=False))
        if node not in calls:
            calls[node] = {tensor: latest.get(tensor) for tensor in node.inputs + node.outputs}

    Session(model, "numpy").run(list(feeds), on_node=keep)
    return calls
