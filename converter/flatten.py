"""`flatten`: `If` and `While` nodes as the tail calls that a .ms file has instead.

Control never returns from a call. So the code after a branch or a loop becomes a subgraph of its
own, and every value that is still needed travels there as an argument:

    if:     before -> Switch(then, otherwise);  then -> after;  otherwise -> after
    while:  before -> condition -> Switch(body, after);  body -> condition
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opulate.converter import emit
from opulate.converter.emit.lists import list_node, tensor_list
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, If, While, captured_by, is_structured
from opulate.graph.edit.emit import Emitter
from opulate.schema.dtypes import INT32, UNRANKED, computed_as


def flatten(model: Model) -> None:
    """Change `model` in place, if it is structured."""
    if is_structured(model):
        main, model.subgraphs = model.subgraphs[0], []
        _Flattener(model).run(main)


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


class _Flattener:
    """Fills in subgraphs. Each has its own copies of the computed tensors that it uses."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pending: deque[tuple[int, list[Tensor], list[Node], _Exit]] = deque()

    def run(self, main: Subgraph) -> None:
        entry = self._reserve(main.name)
        self.pending.append((entry, main.inputs, main.nodes, _Exit(results=self.model.outputs)))
        while self.pending:
            self._fill(*self.pending.popleft())

    def _reserve(self, name: str) -> int:
        self.model.subgraphs.append(Subgraph(name))
        return len(self.model.subgraphs) - 1

    def _fill(self, index: int, parameters: list[Tensor], nodes: list[Node], end: _Exit) -> None:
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

        graph.inputs = declare(parameters, f"@{index}") if index else parameters
        nodes = [inner for node in nodes for inner in _with_lists(node)]
        for position, node in enumerate(nodes):
            if isinstance(node, ControlNode):
                end = self._divert(node, nodes[position + 1 :], end)
                break
            graph.nodes.append(node.reading(find(node.inputs)))
            graph.nodes[-1].outputs = declare(node.outputs)

        if end.jumps:
            jumps = [_Jump(jump.subgraph, find(jump.arguments)) for jump in end.jumps]
            self._leave(graph, jumps, find([end.condition] if end.condition else []))
        else:
            pairs = zip(end.results, find(end.results), strict=True)
            graph.outputs = [_returned(graph, tensor, wanted.name) for wanted, tensor in pairs]
            self.model.outputs = list(graph.outputs)

    def _divert(self, node: ControlNode, rest: list[Node], end: _Exit) -> _Exit:
        """Plan the subgraphs for `node` and what follows it. Return the way into them."""
        live = captured_by(Subgraph("", node.outputs, end.reads(), rest))
        parts = ("then", "else") if isinstance(node, If) else ("condition", "body")
        first, second, after = (self._reserve(f"{node.name}/{part}") for part in (*parts, "after"))
        if isinstance(node, While):
            test, body, state = node.condition, node.body, node.state
            kept = list(dict.fromkeys(captured_by(test) + captured_by(body) + live))
            again, done = _Jump(second, state + kept), _Jump(after, state + live)
            body_end = _Exit([_Jump(first, body.outputs + kept)])
            self.pending.append(
                (first, state + kept, test.nodes, _Exit([again, done], test.outputs[0]))
            )
            self.pending.append((second, state + kept, body.nodes, body_end))
            way_in = _Exit([_Jump(first, node.operands + kept)])
        else:
            jumps = []
            for index, arm in zip((first, second), node.regions, strict=True):
                kept = list(dict.fromkeys(captured_by(arm) + live))
                arm_end = _Exit([_Jump(after, arm.outputs + live)])
                self.pending.append((index, kept, arm.nodes, arm_end))
                jumps.append(_Jump(index, kept))
            way_in = _Exit(jumps, node.operands[0])
        self.pending.append((after, node.outputs + live, rest, end))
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


def _with_lists(loop: Node) -> list[Node]:
    """A file's loop has no stacks. It fills tensor lists, which later nodes stack."""
    if not isinstance(loop, While) or len(loop.outputs) == (count := len(loop.state)):
        return [loop]
    body, before, after = copy.copy(loop.body), list[Node](), list[Node]()
    items, body.outputs, body.nodes = body.outputs[count:], body.outputs[:count], list(body.nodes)
    firsts, finals, body.inputs = loop.operands[:count], loop.outputs[:count], list(loop.state)

    def carry(first: Tensor, old: Tensor, update: Node) -> None:
        firsts.append(first)
        body.inputs.append(old)
        body.nodes.append(update)
        body.outputs += update.outputs
        finals.append(copy.copy(old))

    if (index := next(iter(loop.indices()), None)) is None:
        index, following = (Tensor(f"{loop.name}/{name}", (), INT32) for name in ("index", "next"))
        step = Node("AddFusion", [index, Tensor.constant(1)], [following], name=following.name)
        carry(Tensor.constant(0), index, step)
    stacks = zip(loop.operands[count:], items, loop.outputs[count:], strict=True)
    for at, (length, item, stack) in enumerate(stacks):
        name, dtype = f"{loop.name}/list{at}", computed_as(item.dtype)
        hint = Tensor.constant(-1) if item.shape == UNRANKED else emit.const(item.shape, INT32)
        before.append(list_node("TensorListReserve", f"{name}/reserve", dtype, hint, length))
        old = tensor_list(name, dtype)
        fill = list_node("TensorListSetItem", f"{name}/set", dtype, old, index, item)
        carry(before[-1].outputs[0], old, fill)
        hint = copy.copy(hint)
        after.append(list_node("TensorListStack", f"{name}/stack", dtype, finals[-1], hint))
        after[-1].outputs = [stack]
    condition = Subgraph(
        loop.condition.name, body.inputs, loop.condition.outputs, loop.condition.nodes
    )
    return [*before, While(loop.name, firsts, [condition, body], finals), *after]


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
