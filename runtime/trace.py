"""`Trace`: following a model from some node for as long as shapes and branches can be foreseen."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opulate.base.dims import JUDGE, Undecided
from opulate.base.errors import OpulateError
from opulate.base.limits import current_limits
from opulate.base.sizes import Example, typical
from opulate.graph import Node, Subgraph, Tensor
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference, declared_spec
from opulate.registry import Invoke, OpParameter, Site, TensorSpec, ValueNeeded
from opulate.registry.control import Fork, Steering
from opulate.registry.dispatch import find_kernel, infer, labelled
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import OBJECT

_MOST_NODES = 1 << 14
"""Of a trace that unrolls loops. Each takes a few tenths of a millisecond to plan."""
_FLOPS_OF_A_LONG_TURN = 1 << 24
"""Beside such a turn of a loop, steering it from Python costs nothing."""


class Flow:
    """A subgraph, with the position at which each of its tensors is last needed."""

    def __init__(self, graph: Subgraph, wanted: Collection[Tensor], *, is_entry: bool) -> None:
        self.graph, self.is_entry = graph, is_entry
        own = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
        self.wanted = [tensor for tensor in wanted if tensor in own]
        """What it has of the results that the caller of a session asks for."""
        self.last_use = {t: at for at, node in enumerate(graph.nodes) for t in node.inputs}
        kept = self.wanted if is_entry else [*self.wanted, *graph.outputs]
        self.last_use.update(dict.fromkeys(kept, len(graph.nodes)))


@dataclass
class Place:
    """How far a trace has come."""

    flow: Flow
    position: int
    specs: dict[Tensor, TensorSpec]
    left_behind: dict[Tensor, TensorSpec] = field(default_factory=dict)
    """The wanted tensors of the subgraphs that it has left."""
    calls: list[Node] = field(default_factory=list)
    """Those that it has followed."""
    site_count: int = 0

    def needed(self) -> dict[Tensor, TensorSpec]:
        last_use = self.flow.last_use
        return {t: spec for t, spec in self.specs.items() if last_use.get(t, -1) >= self.position}

    def holds_planned_objects(self) -> bool:
        """Whether a closure or a list that exists only in the trace is still needed."""
        specs = *self.needed().values(), *self.left_behind.values()
        return any(map(_is_planned_object, specs))


class Branch(NamedTuple):
    fork: Fork
    sites: list[tuple[Site, Node]]
    """All that come before it. A stage may end sooner."""
    place: Place


class Trace:
    """With `flows` to go to, it follows the tail calls whose callee is known, and so unrolls loops.

    It ends with the subgraph, or at `unplanned` nodes, which have to run before more can be said.
    """

    def __init__(self, start: Place, constants: Constants, flows: Sequence[Flow] | None) -> None:
        self.place, self.constants, self.flows = start, constants, flows
        self.starts_in_entry = start.flow.is_entry
        self.sites: list[tuple[Site, Node]] = []
        self.folded: dict[Node, list[Any]] = {}
        self.read: set[TensorSpec] = set()
        """All that any node has looked at."""
        self.branch: Branch | None = None
        """The branch on data that has stopped it, if one has."""
        self._visits: dict[Flow, tuple[int, int]] = {}
        self._node_count = 0
        self._follow()
        self.needed = self.place.needed()
        self.unplanned = self._unplanned()
        self.end = self.place.position + max(len(self.unplanned), 1)

    def _follow(self) -> None:
        retreat = None
        while self.place.position < len(self.place.flow.graph.nodes):
            place = self.place
            node = place.flow.graph.nodes[place.position]
            self._node_count += 1
            if self.flows and isinstance(node.params, Steering):
                if not place.holds_planned_objects():
                    retreat = copy.copy(place)
                    retreat.specs, retreat.site_count = dict(place.specs), len(self.sites)
                if not self._steer(node, node.params):
                    break
            elif any(_is_planned_object(place.specs[x]) for x in node.inputs if x in place.specs):
                break
            elif self._add(node):
                place.position += 1
            else:
                break
        if retreat and self.place.holds_planned_objects():
            self.place = retreat
            del self.sites[retreat.site_count :]

    def _advance(self, node: Node, *, fold: bool) -> tuple[Site, bool]:
        site, is_known = Inference(self.constants, self.place.specs).advance(node, fold=fold)
        self.read.update(site.inputs)
        return site, is_known

    def _add(self, node: Node) -> bool:
        site, is_known = self._advance(node, fold=True)
        if is_known and site.outputs and all(map(is_foreseen, site.outputs)):
            self.folded[node] = [spec.value for spec in site.outputs]
        elif is_known and not _handles_objects(site):
            self._plan(site, node)
            self.place.specs.update(zip(node.outputs, site.outputs, strict=True))
        else:
            self._forget(node)
            return False
        return True

    def _plan(self, site: Site, node: Node) -> None:
        site.outputs = tuple(spec.with_value(None) for spec in site.outputs)
        self.sites.append((site, node))

    def _steer(self, node: Node, params: Steering) -> bool:
        """A fault is left for the run to meet, and so is a kernel that a plugin has replaced."""
        kernel, site_count = find_kernel(node.params), len(self.sites)

        def add(
            params: OpParameter, inputs: Sequence[TensorSpec], count: int
        ) -> Sequence[TensorSpec]:
            site = Site(node.name, node.op, params, tuple(inputs), (TensorSpec(()),) * count)
            if any(spec.quant for spec in inputs) or (outputs := infer(site)) is None:
                raise ValueNeeded
            site.outputs = outputs
            self._plan(site, node)
            return site.outputs

        try:
            if not kernel or kernel.owner != BUILT_IN:
                return False
            site = Inference(self.constants, self.place.specs).site(node)
            self.read.update(site.inputs)
            infer(_unseen(site))
            result = params.steer(site, add)
            if isinstance(result, Invoke):
                return self._jump(node, result)
            if isinstance(result, Fork):
                if self.place.position + 1 == len(self.place.flow.graph.nodes):
                    self.branch = Branch(result, list(self.sites), self.place)
                return False
            outputs = list(map(_relabelled, result, node.outputs))
            self.place.specs.update(zip(node.outputs, outputs, strict=True))
        except (ValueNeeded, Undecided, OpulateError, ValueError):
            del self.sites[site_count:]
            return False
        self.place.position += 1
        return True

    def _jump(self, call: Node, invoke: Invoke) -> bool:
        place, closure, flows = self.place, invoke.closure, self.flows or ()
        is_last = invoke.is_tail_call and place.position + 1 == len(place.flow.graph.nodes)
        if not is_last or not 0 < closure.subgraph < len(flows):
            return False
        flow = flows[closure.subgraph]
        if len(place.calls) >= current_limits().max_calls or not self._is_worth_entering(flow):
            return False
        pairs = zip(closure.arguments, flow.graph.inputs, strict=True)
        specs = {tensor: _relabelled(spec, tensor) for spec, tensor in pairs}
        wanted = {t: place.specs[t] for t in place.flow.wanted if t in place.specs}
        self.place = Place(flow, 0, specs, place.left_behind | wanted, [*place.calls, call])
        return True

    def _is_worth_entering(self, flow: Flow) -> bool:
        """Not another turn of a loop whose turns are long, or whose length depends on a size."""
        example = JUDGE.get()
        guard_count = len(example.answers) if isinstance(example, Example) else 0
        earlier, self._visits[flow] = self._visits.get(flow), (len(self.sites), guard_count)
        if earlier is None:
            return True
        flops = sum(typical(site.params.flops(site)) for site, _ in self.sites[earlier[0] :])
        is_short = flops < _FLOPS_OF_A_LONG_TURN and self._node_count < _MOST_NODES
        return is_short and guard_count == earlier[1]

    def _unplanned(self) -> list[tuple[Node, Site]]:
        """The next node, and those after it that need no new plan: a branch is one stage."""
        found: list[tuple[Node, Site]] = []
        for node in self.place.flow.graph.nodes[self.place.position :]:
            site, is_known = self._advance(node, fold=False)
            if found and not _handles_objects(site):
                self._forget(node)
                break
            found.append((node, site))
            if not is_known or any(s.shape or s.dtype != OBJECT for s in site.outputs):
                break
        if found:
            self._forget(found[-1][0])
        return found

    def _forget(self, node: Node) -> None:
        for tensor in node.outputs:
            self.place.specs.pop(tensor, None)


def _is_planned_object(spec: TensorSpec) -> bool:
    return spec.value is not None and not isinstance(spec.value, np.ndarray)


def is_foreseen(spec: TensorSpec) -> bool:
    return spec.value is not None or spec.elements is not None


def _handles_objects(site: Site) -> bool:
    return any(spec.dtype == OBJECT for spec in (*site.inputs, *site.outputs))


def _unseen(site: Site) -> Site:
    """For a shape rule to check, which would take the specs in a list for arrays."""
    inputs = tuple(spec.like() if spec.dtype == OBJECT else spec for spec in site.inputs)
    return Site(site.name, site.op, site.params, inputs, site.outputs, site.is_quantized)


def _relabelled(spec: TensorSpec, tensor: Tensor) -> TensorSpec:
    """`spec` as the value of `tensor`. One that is computed has to stay the same object."""
    if spec.dtype == OBJECT:
        return spec
    result = labelled(
        TensorSpec(spec.shape, spec.dtype, elements=spec.elements), declared_spec(tensor)
    )
    if spec.value is not None:
        # A view, since what is folded from the model's own constants is kept for every call.
        return result.with_value(spec.value.view())
    if spec.elements is None and (result.quant, result.format) != (spec.quant, spec.format):
        raise ValueNeeded
    return spec if spec.elements is None else result
