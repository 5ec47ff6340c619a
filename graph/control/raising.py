"""`raised`: a file's tail calls as `If` and `While` nodes.

In a file, each subgraph is a basic block. It ends with a jump, which is a Call of a PartialFusion;
with a Switch between two jumps; or by returning. Anything else is *irregular*, and so is a jump
out of the middle of a loop.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from opulate.graph.control.loops import without_invariants, without_lists
from opulate.graph.control.nodes import If, While, captured_by, list_regions, writers_of
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor, has_scale, is_clustered
from opulate.registry.dispatch import find_kernel
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import BOOL, INT32, OBJECT

M = TypeVar("M", bound=Structure)

CALLING = ("PartialFusion", "Switch", "SwitchLayer", "Call")
_RETURN = -1


def raised(model: M, outputs: Sequence[Tensor] | None = None) -> tuple[M, dict[Node, Node]] | None:
    """`model` with `If` and `While`, and each node's original. The two share their tensors.

    None if it has no control flow, if that is irregular, or if one of `outputs`, which default to
    the model's, is computed inside a branch or a loop.
    """
    if not any(node.op in CALLING for node in model.subgraphs[0].nodes):
        return None
    try:
        raiser = _Raiser(model)
        main = raiser.main(model.outputs if outputs is None else outputs)
    except (_Irregular, RecursionError):
        return None
    without_lists(main, raiser.origins)
    result = copy.copy(model)
    result.subgraphs, result.outputs = [main], list(main.outputs)
    list_regions(result)
    return result, raiser.origins


def raise_in_place(model: Structure) -> None:
    """Give `model` structured control flow, unless what it has is irregular."""
    if structured := raised(model):
        model.subgraphs, model.outputs = structured[0].subgraphs, structured[0].outputs


class _Irregular(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Irregular


class _Jump(NamedTuple):
    target: int
    arguments: list[Tensor]
    edges: int = 1
    """How many of the file's jumps to `target` it stands for. An `If` joins those of its arms."""


class _Block(NamedTuple):
    """A subgraph, with the nodes that end it taken apart."""

    nodes: list[Node]
    jumps: list[_Jump]
    switch: Node | None = None


class _LoopExit(NamedTuple):
    switch: Node
    condition: Tensor
    into_body: _Jump
    out: _Jump


def _block_of(graph: Subgraph) -> _Block:
    nodes = [node for node in graph.nodes if node.op not in CALLING]
    if len(nodes) == len(graph.nodes):
        return _Block(nodes, [_Jump(_RETURN, graph.outputs)])
    ending = [node for node in graph.nodes if node.op in CALLING]
    _require(all((k := find_kernel(node.params)) and k.owner == BUILT_IN for node in ending))
    call, writers = graph.nodes[-1], writers_of(ending)
    _require(call.op == "Call" and getattr(call.params, "is_tail_call", False))
    _require(len(call.inputs) == 1 and call.inputs[0] in writers)
    switch = callee if (callee := writers[call.inputs[0]]).op == "Switch" else None
    closures = switch.inputs[1:] if switch else call.inputs
    partials = [writers.get(closure, call) for closure in closures]
    _require(all(node.op == "PartialFusion" for node in partials))
    _require(set(ending) == {call, callee, *partials})
    _require(writers.keys().isdisjoint(x for node in nodes + partials for x in node.inputs))
    jumps = [_Jump(node.params.called_subgraphs()[0], node.inputs) for node in partials]
    return _Block(nodes, jumps, switch)


class _Raiser:
    """A recursive descent over the blocks, which enters each once all ways into it are known."""

    def __init__(self, model: Structure) -> None:
        self.graphs, self.blocks = model.subgraphs, list(map(_block_of, model.subgraphs))
        self.origins: dict[Node, Node] = {}
        self.arguments: dict[Tensor, Tensor] = {}
        """The tensor that has taken the place of each input of a block."""
        self.headers: list[int] = []
        """The headers of the loops that are being raised, the innermost last."""
        reached = self._reached_from([0])
        self.ways_in = Counter(jump.target for at in reached for jump in self.blocks[at].jumps)
        written = [y for at in reached for node in self.blocks[at].nodes for y in node.outputs]
        given = {x for at in reached for x in self.graphs[at].inputs}
        _require(not self.ways_in[0] and len(given.union(written)) == len(given) + len(written))

    def main(self, outputs: Sequence[Tensor]) -> Subgraph:
        entry, nodes = self.graphs[0], list[Node]()
        end = self._follow(self._enter(_Jump(0, entry.inputs), nodes), nodes)
        _require(isinstance(end, _Jump) and end.target == _RETURN)
        assert isinstance(end, _Jump)
        self.arguments.update(zip(entry.nodes[-1].outputs, end.arguments, strict=False))
        for y in dict.fromkeys(outputs):
            if (value := self.arguments.get(y, y)) is not y:
                self._add(Node("Depend", [value], [y], name=y.name), entry.nodes[-1], nodes)
        main = Subgraph(entry.name, list(entry.inputs), list(outputs), nodes)
        _require(all(tensor.stored for tensor in captured_by(main)))
        return main

    def _follow(self, end: _Jump | _LoopExit, nodes: list[Node]) -> _Jump | _LoopExit:
        """Add to `nodes` until control returns, goes round a loop, or meets another path."""
        while isinstance(end, _Jump) and end.target not in (_RETURN, *self.headers):
            missing = self.ways_in[end.target] - end.edges
            if not missing:
                end = self._enter(end, nodes)
            elif missing == self._back_edges(end.target):
                end = self._loop(end, nodes)
            else:
                break
        return end

    def _enter(self, jump: _Jump, nodes: list[Node]) -> _Jump | _LoopExit:
        parameters, (own, jumps, switch) = self.graphs[jump.target].inputs, self.blocks[jump.target]
        _require(len(parameters) == len(jump.arguments))
        _require(all(map(_can_stand_for, jump.arguments, parameters)))
        given = dict(zip(parameters, jump.arguments, strict=True))
        self.arguments.update(given)
        labelled = dict(given)
        for node in own:
            for x in node.inputs:
                if x in labelled and labelled[x].format != x.format and _has_layout(x):
                    labelled[x] = replace(x, name="")
                    self._add(Node("Depend", [given[x]], [labelled[x]], name=x.name), node, nodes)
            self._add(node.reading(labelled.get(x, x) for x in node.inputs), node, nodes)
        jumps = [_Jump(j.target, [given.get(x, x) for x in j.arguments]) for j in jumps]
        if switch is None:
            return jumps[0]
        condition = given.get(switch.inputs[0], switch.inputs[0])
        if self.headers and self.headers[-1] not in self._reached_from([jumps[1].target]):
            return _LoopExit(switch, condition, *jumps)
        return self._branch(switch, condition, jumps, nodes)

    def _branch(
        self, switch: Node, condition: Tensor, jumps: Sequence[_Jump], nodes: list[Node]
    ) -> _Jump:
        (then, a), (otherwise, b) = map(self._region, jumps)
        _require(a.target == b.target and len(a.arguments) == len(b.arguments))
        pairs = list(zip(a.arguments, b.arguments, strict=True))
        joined = {(x, y): _variable(x) for x, y in pairs if x is not y}
        _require(all(_can_stand_for(y, x) and _can_stand_for(x, y) for x, y in joined))
        then.outputs, otherwise.outputs = [x for x, _ in joined], [y for _, y in joined]
        self._add(If(switch.name, [condition], [then, otherwise], joined.values()), switch, nodes)
        return _Jump(a.target, [joined.get(pair, pair[0]) for pair in pairs], a.edges + b.edges)

    def _region(self, jump: _Jump) -> tuple[Subgraph, _Jump]:
        region = Subgraph(self.graphs[jump.target].name)
        end = self._follow(jump, region.nodes)
        _require(isinstance(end, _Jump))
        assert isinstance(end, _Jump)
        return region, end

    def _loop(self, jump: _Jump, nodes: list[Node]) -> _Jump:
        header, state = jump.target, list(map(_variable, jump.arguments))
        condition = Subgraph(self.graphs[header].name, state)
        self.headers.append(header)
        test = self._follow(self._enter(_Jump(header, state), condition.nodes), condition.nodes)
        _require(isinstance(test, _LoopExit))
        assert isinstance(test, _LoopExit)
        body, back = self._region(test.into_body)
        self.headers.pop()
        _require(back.target == header and len(back.arguments) == len(state))
        _require(all(map(_can_stand_for, back.arguments, state)))
        condition.outputs, body.inputs, body.outputs = [test.condition], state, back.arguments
        # Only the state passes from the condition to the body, or out of the loop.
        _require(writers_of(condition.nodes).keys().isdisjoint(captured_by(body)))
        _require(writers_of(condition.nodes).keys().isdisjoint(test.out.arguments))
        loop = While(test.switch.name, jump.arguments, [condition, body], map(_variable, state))
        loop, finals = without_invariants(loop)
        self._add(loop, test.switch, nodes)
        last = dict(zip(state, finals, strict=True))
        return _Jump(test.out.target, [last.get(x, x) for x in test.out.arguments])

    def _add(self, node: Node, origin: Node, nodes: list[Node]) -> None:
        nodes.append(node)
        self.origins[node] = origin

    def _back_edges(self, block: int) -> int:
        inside = self._reached_from([block]).difference(self.headers)
        return sum(jump.target == block for at in inside for jump in self.blocks[at].jumps)

    def _reached_from(self, starts: Iterable[int]) -> set[int]:
        """The blocks that control can come to without going round an open loop."""
        reached, pending = {_RETURN}, list(starts)
        while pending:
            if (at := pending.pop()) not in reached:
                reached.add(at)
                pending += [] if at in self.headers else [j.target for j in self.blocks[at].jumps]
        return reached - {_RETURN}


def _variable(like: Tensor) -> Tensor:
    """A tensor to which a branch or a loop gives values such as that of `like`."""
    return replace(like, stored=None if like.is_constant else like.stored)


def _can_stand_for(argument: Tensor, parameter: Tensor) -> bool:
    """False if the call would dequantise the argument, or give its integers another scale."""
    if argument.is_constant and (has_scale(argument) or is_clustered(argument)):
        return False
    scales = ([entry[:2] for entry in x.quant] for x in (argument, parameter))
    return not has_scale(parameter) or next(scales) == next(scales)


def _has_layout(tensor: Tensor) -> bool:
    """Whether an operator may go by the label, as some do to find the channels."""
    return tensor.dtype not in (INT32, BOOL, OBJECT)
