"""Structured branches and loops, lowered to the tail calls that a .ms file has instead.

An importer describes its graph as a `Block` of nodes, `If`s and `While`s, and calls `lower`.
A block may read any tensor of the blocks around it, and may be used more than once.

Control never returns from a call. So the code after a branch or a loop becomes a subgraph of its
own, and every value that is still needed travels there as an argument:

    if:     before -> Switch(then, otherwise);  then -> after;  otherwise -> after
    while:  before -> condition -> Switch(body, after);  body -> condition
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from opulate.converter import emit
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.graph.weights.storage import Stored
from opulate.schema.dtypes import OBJECT, DType, type_id_of


@dataclass(eq=False)
class Block:
    """Steps in the order in which they run."""

    inputs: list[Tensor] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class If:
    """`outputs = then(*inputs) if condition else otherwise(*inputs)`."""

    name: str
    condition: Tensor
    """One bool."""
    then: Block
    otherwise: Block
    outputs: list[Tensor]
    inputs: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class While:
    """`state = inputs; while condition(*state): state = body(*state); outputs = state`."""

    name: str
    condition: Block
    """Its one output is one bool."""
    body: Block
    outputs: list[Tensor]
    inputs: list[Tensor]


Step: TypeAlias = Node | If | While


def tensor_list(name: str, element_type: DType) -> Tensor:
    """A tensor for a computed list. It carries words that describe it: type, rank and count."""
    words = np.array([type_id_of(element_type), 0, -1], "<i4")
    return Tensor(name, (), OBJECT, stored=Stored(words.view(np.uint8), is_description=True))


def lower(main: Block, name: str = "") -> Model:
    """The model that computes `main`, without the steps that its outputs do not need."""
    main = _pruned(main)
    nodes = [step for step in main.steps if isinstance(step, Node)]
    if len(nodes) == len(main.steps):
        return Model(main.inputs, main.outputs, nodes, name=name)
    model = Model(name=name)
    model.subgraphs.clear()
    _Lowering(model).run(main)
    return model


def _pruned(block: Block) -> Block:
    needed, kept = set(block.outputs), []
    for step in reversed(block.steps):
        if step.outputs and needed.isdisjoint(step.outputs):
            continue
        if isinstance(step, If):
            then, otherwise = _pruned(step.then), _pruned(step.otherwise)
            step = If(step.name, step.condition, then, otherwise, step.outputs, step.inputs)
        elif isinstance(step, While):
            condition, body = _pruned(step.condition), _pruned(step.body)
            step = While(step.name, condition, body, step.outputs, step.inputs)
        needed.update(_reads(step))
        kept.append(step)
    return Block(block.inputs, kept[::-1], block.outputs)


def _reads(step: Step) -> list[Tensor]:
    if isinstance(step, If):
        return [step.condition, *step.inputs, *_captured(step.then), *_captured(step.otherwise)]
    if isinstance(step, While):
        return [*step.inputs, *_captured(step.condition), *_captured(step.body)]
    return step.inputs


def _captured(block: Block) -> list[Tensor]:
    """The computed tensors that `block` takes from the blocks around it."""
    own = {*block.inputs, *(tensor for step in block.steps for tensor in step.outputs)}
    read = [*(tensor for step in block.steps for tensor in _reads(step)), *block.outputs]
    return [t for t in dict.fromkeys(read) if t not in own and not t.is_constant]


@dataclass
class _Jump:
    subgraph: int
    arguments: list[Tensor]


@dataclass
class _Exit:
    """How a piece of code ends: with one jump, a choice of two, or the model's outputs."""

    jumps: Sequence[_Jump] = ()
    condition: Tensor | None = None
    results: Sequence[Tensor] = ()

    def reads(self) -> list[Tensor]:
        arguments = [tensor for jump in self.jumps for tensor in jump.arguments]
        return [*([self.condition] if self.condition else []), *arguments, *self.results]


class _Lowering:
    """Fills in subgraphs. Each has its own copies of the computed tensors that it uses."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pending: deque[tuple[int, list[Tensor], list[Step], _Exit]] = deque()

    def run(self, main: Block) -> None:
        entry = self._reserve("subgraph_0")
        self.pending.append((entry, main.inputs, main.steps, _Exit(results=main.outputs)))
        while self.pending:
            self._fill(*self.pending.popleft())

    def _reserve(self, name: str) -> int:
        self.model.subgraphs.append(Subgraph(name))
        return len(self.model.subgraphs) - 1

    def _fill(self, index: int, parameters: list[Tensor], steps: list[Step], end: _Exit) -> None:
        graph = self.model.subgraphs[index]
        local: dict[Tensor, Tensor] = {}

        def declare(tensors: Iterable[Tensor], suffix: str = "") -> list[Tensor]:
            twins = {tensor: copy.copy(tensor) for tensor in tensors}
            for twin in twins.values():
                twin.name += suffix if twin.name else ""
            local.update(twins)
            return list(twins.values())

        def find(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [local.get(tensor, tensor) for tensor in tensors]

        graph.inputs = declare(parameters, f"@{index}" if index else "")
        for position, step in enumerate(steps):
            if not isinstance(step, Node):
                end = self._divert(step, steps[position + 1 :], end)
                break
            node = copy.copy(step)
            node.inputs, node.outputs = find(step.inputs), declare(step.outputs)
            graph.nodes.append(node)

        if end.jumps:
            jumps = [_Jump(jump.subgraph, find(jump.arguments)) for jump in end.jumps]
            self._leave(graph, jumps, find([end.condition] if end.condition else []))
        else:
            pairs = zip(end.results, find(end.results), strict=True)
            graph.outputs = [_returned(graph, tensor, wanted.name) for wanted, tensor in pairs]
            self.model.outputs = list(graph.outputs)

    def _divert(self, step: If | While, rest: list[Step], end: _Exit) -> _Exit:
        """Plan the subgraphs for `step` and what follows it. Return the way into them."""
        live = _captured(Block(step.outputs, rest, end.reads()))
        parts = ("then", "else") if isinstance(step, If) else ("condition", "body")
        first, second, after = (self._reserve(f"{step.name}/{part}") for part in (*parts, "after"))
        if isinstance(step, If):
            jumps = []
            for index, arm in ((first, step.then), (second, step.otherwise)):
                kept = list(dict.fromkeys(_captured(arm) + live))
                arm_end = _Exit([_Jump(after, arm.outputs + live)])
                self.pending.append((index, arm.inputs + kept, arm.steps, arm_end))
                jumps.append(_Jump(index, step.inputs + kept))
            way_in = _Exit(jumps, step.condition)
        else:
            test, body = step.condition, step.body
            kept = list(dict.fromkeys(_captured(test) + _captured(body) + live))
            again, done = _Jump(second, test.inputs + kept), _Jump(after, test.inputs + live)
            test_end = _Exit([again, done], test.outputs[0])
            body_end = _Exit([_Jump(first, body.outputs + kept)])
            self.pending.append((first, test.inputs + kept, test.steps, test_end))
            self.pending.append((second, body.inputs + kept, body.steps, body_end))
            way_in = _Exit([_Jump(first, step.inputs + kept)])
        self.pending.append((after, step.outputs + live, rest, end))
        return way_in

    def _leave(self, graph: Subgraph, jumps: Sequence[_Jump], condition: list[Tensor]) -> None:
        def add(op: str, name: str, inputs: list[Tensor], **attrs: int) -> Tensor:
            name = f"{graph.name}/{name}"
            graph.nodes.append(Node(op, inputs, [Tensor(name)], attrs, name=name))
            return graph.nodes[-1].outputs[0]

        closures = [
            add("PartialFusion", f"to_{j.subgraph}", j.arguments, sub_graph_index=j.subgraph)
            for j in jumps
        ]
        if condition:
            closures = [add("Switch", "switch", condition + closures)]
        graph.outputs = [add("Call", "call", closures)]


def _returned(graph: Subgraph, tensor: Tensor, name: str) -> Tensor:
    """`tensor` as an output of the model, which a node of the last subgraph has to write."""
    if tensor not in graph.inputs:
        return tensor
    emitter = Emitter()
    emitter.label = f"{name}/copy"
    with emitter.active():
        result = emit.copy(tensor)
    result.name = name
    graph.nodes += emitter.steps
    return result
