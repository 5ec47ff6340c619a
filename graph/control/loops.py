"""Simplifying `While` nodes: state that never changes, and lists that are only rows of a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from opulate.graph.control.nodes import (
    ControlNode,
    While,
    constant_number,
    regions_in,
    substitute,
    writers_of,
)
from opulate.graph.node import Node, needed_for
from opulate.graph.structure import Subgraph
from opulate.graph.tensor import Tensor, has_scale
from opulate.schema.dtypes import INT32


def without_invariants(loop: While) -> tuple[While, list[Tensor]]:
    """A loop that captures what `loop` carries unchanged, and the values of the old outputs."""
    firsts, count = dict(zip(loop.state, loop.operands, strict=False)), len(loop.state)
    fixed = {x: firsts[x] for x, y in zip(loop.state, loop.body.outputs, strict=False) if x is y}
    finals = [fixed.get(x, y) for x, y in zip(loop.state, loop.outputs, strict=False)]
    shorter = _without_state(loop, [x not in fixed for x in loop.state])
    for region in shorter.regions:
        substitute(region, fixed)
    shorter.capture()
    return shorter, finals + loop.outputs[count:]


def _without_state(loop: While, stays: Sequence[bool]) -> While:
    kept = [*stays, *[True] * (len(loop.outputs) - len(stays))]
    loop.condition.inputs = loop.body.inputs = list(compress(loop.state, kept))
    loop.body.outputs = list(compress(loop.body.outputs, kept))
    operands, outputs = (list(compress(ends, kept)) for ends in (loop.operands, loop.outputs))
    return While(loop.name, operands, loop.regions, outputs)


def without_lists(main: Subgraph, origins: dict[Node, Node]) -> None:
    """Turn lists that a loop fills in order into its stacks, and those that it reads into Gathers.

    `origins` gains the new nodes.
    """
    graphs = [main, *regions_in(main.nodes)]
    if not any(node.op.startswith("TensorList") for graph in graphs for node in graph.nodes):
        return
    lists = _Lists(graphs, origins)
    for graph in graphs:
        graph.nodes = [lists.rewritten(n) if isinstance(n, While) else n for n in graph.nodes]
    for graph in graphs:
        graph.nodes = [node for node in graph.nodes if node not in lists.absorbed]
    _drop_unread_lists(main)


class _Lists:
    def __init__(self, graphs: Sequence[Subgraph], origins: dict[Node, Node]) -> None:
        self.origins, self.absorbed = origins, set[Node]()
        self.writers = writers_of(node for graph in graphs for node in graph.nodes)
        self.readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        """None stands for the end of a subgraph that returns the tensor."""
        for graph in graphs:
            for node in graph.nodes:
                for tensor in node.operands if isinstance(node, ControlNode) else node.inputs:
                    self.readers[tensor].append(node)
            for tensor in graph.outputs:
                self.readers[tensor].append(None)

    def rewritten(self, loop: While) -> While:
        indices = loop.indices()
        loop.body.nodes = [n for old in loop.body.nodes for n in self._gathering(old, indices)]
        origin, count = self.origins[loop], len(loop.state)
        stacks = {at: found for at in range(count) if (found := self._stack(loop, at, indices))}
        loop = _without_state(loop, [at not in stacks for at in range(count)])
        loop.body.outputs += [item for _, item, _ in stacks.values()]
        operands = loop.operands + [length for length, _, _ in stacks.values()]
        outputs = loop.outputs + [stack for _, _, stack in stacks.values()]
        loop = While(loop.name, operands, loop.regions, outputs)
        self.origins[loop] = origin
        return loop

    def _gathering(self, node: Node, indices: Sequence[Tensor]) -> list[Node]:
        """`node`, or a Gather if it reads this iteration's row of a tensor."""
        source = self.writers.get(node.inputs[0]) if node.op == "TensorListGetItem" else None
        if not source or source.op != "TensorListFromTensor" or node.inputs[1] not in indices:
            return [node]
        if has_scale(source.inputs[0]):
            return [node]
        index, scalar = Tensor(dtype=INT32), Tensor.constant(np.zeros(0, INT32))
        nodes = [
            Node("Reshape", [node.inputs[1], scalar], [index], name=node.name),
            Node("Gather", [source.inputs[0], index, Tensor.constant(0)], node.outputs),
        ]
        nodes[1].name = node.name
        self.origins.update(dict.fromkeys(nodes, self.origins[node]))
        return nodes

    def _stack(
        self, loop: While, at: int, indices: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The least length, the item and the stack, if that is all that state `at` is for."""
        fill = self._sole_reader(loop.state[at], "TensorListSetItem")
        stack = self._sole_reader(loop.outputs[at], "TensorListStack")
        length = self._reserved_length(loop.operands[at])
        if not (fill and stack and length) or fill not in loop.body.nodes:
            return None
        _, index, item = fill.inputs
        is_passed_on = fill.outputs == [loop.body.outputs[at]]
        if not is_passed_on or len(self.readers[fill.outputs[0]]) > 1 or index not in indices:
            return None
        stated = getattr(stack.params, "num_elements", 0)
        if has_scale(item) or (stated > 0 and stated != constant_number(length)):
            return None
        self.absorbed.update((fill, stack))
        return length, item, stack.outputs[0]

    def _sole_reader(self, items: Tensor, op: str) -> Node | None:
        reader, *others = self.readers[items] or [None]
        is_sole = reader and not others and reader.op == op and reader.inputs[0] is items
        return reader if is_sole else None

    def _reserved_length(self, items: Tensor) -> Tensor | None:
        """The length of a list in which nothing is set."""
        if writer := self.writers.get(items):
            return writer.inputs[1] if writer.op == "TensorListReserve" else None
        if items.stored and items.stored.is_description and not self._is_state(items):
            # The words are a type, a rank, so many extents, and perhaps a length.
            words = items.stored.raw[: items.stored.raw.size // 4 * 4].view("<i4")
            if len(words) >= 2 and 0 <= words[1] <= len(words) - 2:
                return Tensor.constant(int(words[2 + words[1] :][:1].max(initial=0)))
        return None

    def _is_state(self, tensor: Tensor) -> bool:
        return any(isinstance(n, While) and tensor in n.state for n in self.writers.values())


def _drop_unread_lists(graph: Subgraph) -> None:
    for node in graph.nodes:
        if isinstance(node, ControlNode):
            for region in node.regions:
                _drop_unread_lists(region)
            node.capture()
    makers = "TensorListReserve", "TensorListFromTensor"
    graph.nodes = needed_for(graph.outputs, graph.nodes, lambda node: node.op not in makers)
