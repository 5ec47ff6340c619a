"""`Editor`: rewriting one subgraph, where an edit costs no more than the nodes it touches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar, overload

from opulate.base.errors import OpulateError, PluginError, Undetermined
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, is_structured, list_regions, substitute
from opulate.graph.defaults import spelled_out
from opulate.graph.edit.emit import Emitter, Operand, data_type
from opulate.graph.edit.overflow import needs_check
from opulate.graph.infer.inference import Inference, more_exact
from opulate.graph.marks import mark_int64, stands_for_int64
from opulate.graph.tensor import has_scale, narrowed
from opulate.graph.variables import bound_to_training
from opulate.kernels.operators.pad import PadParameter
from opulate.registry import OpParameter, Primitive
from opulate.schema.dtypes import INT32, OBJECT, UNRANKED

Replacement: TypeAlias = Tensor | Sequence[Tensor] | None
Rule: TypeAlias = Callable[["Editor", Node[Any]], Replacement]
"""Returns tensors with the values of the node's outputs, or None to leave the node alone.

A rule only adds nodes. Whatever then has no reader is removed, so a rule may give up half way.
"""


P = TypeVar("P", bound=OpParameter)

_SPARED: ContextVar[frozenset[Node]] = ContextVar("spared", default=frozenset())


@contextmanager
def sparing(nodes: Iterable[Node]) -> Iterator[None]:
    """Within the block, no sweep offers these nodes to its rule."""
    token = _SPARED.set(_SPARED.get().union(nodes))
    try:
        yield
    finally:
        _SPARED.reset(token)


class Editor(Emitter):
    """A subgraph with an index of who writes and reads each tensor.

    It relies on true shape hints, as `hints.annotate` leaves them. Tensors and nodes are never
    changed in meaning, since other subgraphs may share them: a rule makes new ones.
    """

    def __init__(
        self, model: Model, graph: Subgraph, inference: Inference, *, is_region: bool = False
    ) -> None:
        super().__init__(inference)
        self.model, self.graph = model, graph
        self._producers: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, dict[Node, None]] = {}
        self._positions: dict[Node, int] = {}
        self._order: list[Node] | None = None
        self._outputs, self._is_region = {*model.outputs, *graph.outputs}, is_region
        self._added: list[Node] = []
        self._fresh: set[Tensor] = set()
        self._anchor = Node("Depend")
        self._untouchable = bound_to_training([n for n in graph.nodes if n not in inference.faults])
        for position, node in enumerate(graph.nodes):
            self._link(node, position)

    @property
    def nodes(self) -> list[Node]:
        """The nodes in an order in which they can run, as near as may be to the original."""
        if self._order is None:
            self._order = self._sorted()
        return list(self._order)

    def _sorted(self) -> list[Node]:
        ordered, entered = dict[Node, None](), set[Node]()
        for root in sorted(self._positions, key=self._rank):
            stack = [root]
            while stack:
                sources = map(self._producers.get, stack[-1].inputs)
                if waiting := [node for node in sources if node and node not in ordered]:
                    if stack[-1] in entered:
                        raise PluginError("a rewrite has made it read its own result", at=stack[-1])
                    entered.add(stack[-1])
                    stack += reversed(waiting)
                else:
                    ordered[stack.pop()] = None
        return list(ordered)

    @overload
    def producer(self, tensor: Tensor | None, kind: type[P]) -> Node[P] | None: ...
    @overload
    def producer(self, tensor: Tensor | None, kind: str | None = None) -> Node | None: ...
    def producer(self, tensor: Tensor | None, kind: type[P] | str | None = None) -> Node | None:
        """The node that writes `tensor`, if it is of that parameter class or operator."""
        node = self._producers.get(tensor) if tensor else None
        if node is None or not self._is_shown(node):
            return None
        is_kind = (
            isinstance(node.params, kind) if isinstance(kind, type) else kind in (None, node.op)
        )
        return node if is_kind else None

    def is_private(self, tensor: Tensor) -> bool:
        """Whether only one node needs `tensor`: fusing that with its producer then saves work."""
        return len(self.readers(tensor)) == 1 and not self.is_output(tensor)

    def readers(self, tensor: Tensor) -> Sequence[Node] | dict[Node, None]:
        return self._readers.get(tensor, ())

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._outputs

    def is_named(self, tensor: Tensor) -> bool:
        """Whether it is an output that needs a tensor of its own, as those of a region do not."""
        return tensor in self._outputs and not self._is_region

    def adopt(self, nodes: Iterable[Node]) -> None:
        """Take in the nodes of a region as they are."""
        for node in nodes:
            self._link(node, self._positions[self._anchor])

    def sweep(self, rule: Rule, *, of_control: bool = False, also: Container[Node] = ()) -> bool:
        """Offer `rule` each plain node, or each `If` and `While`. Return whether it changed any.

        It is `also` offered those, though a training graph has them in a role of their own.
        """
        changed, spared = False, _SPARED.get()
        for node in (node for node in self.nodes if node not in spared):
            is_offered = isinstance(node, ControlNode) if of_control else self._is_shown(node)
            if (is_offered or node in also) and node in self._positions and node.outputs:
                self.work_at(node)
                try:
                    result = rule(self, node)
                except tolerated(node, self.inference):
                    result = None
                if result is not None:
                    results = [result] if isinstance(result, Tensor) else result
                    changed |= self.replace(node, results)
                if self._added:
                    self.drop_unread()
        return changed

    def work_at(self, node: Node) -> None:
        """New nodes take their place in the order, and their names, from `node`."""
        self._anchor = node
        self._fresh.clear()

    def compute_first(self, tensor: Tensor) -> None:
        """Move the node that writes `tensor` as near to the start as its inputs allow."""
        self._positions[self._producers[tensor]], self._order = -1, None

    def replace(self, node: Node, results: Sequence[Tensor]) -> bool:
        """Put `results` in place of the node's first outputs, unless an output's name forbids."""
        pairs = list(zip(node.outputs, results, strict=False))
        if not all(self.can_replace(old, new) for old, new in pairs):
            return False
        for old, new in pairs:
            if new.is_constant and self.is_named(old):
                new = copy.copy(new)
            if self.is_named(old) or (old.name and (new in self._fresh or not new.name)):
                new.name = old.name
            if new in self._fresh and new.dtype != OBJECT:
                # Later nodes have been inferred from the old extents, so those are kept.
                was, now = self.spec(old), self.spec(new)
                self.inference.specs[new] = now.with_shape(UNRANKED)
                self.declare(new, more_exact(was.shape, now.shape))
            if stands_for_int64(old) and not new.is_constant:
                mark_int64(new)
            self._redirect(old, new)
        self._prune([node])
        return True

    def can_replace(self, old: Tensor, new: Tensor) -> bool:
        """An output has a name of its own, which no input or other output can take."""
        is_free = new.is_constant or (new in self._producers and not self.is_output(new))
        return is_free or not self.is_named(old)

    def drop_unread(self, *, everywhere: bool = False) -> None:
        """Remove the new nodes, or all nodes, whose results nothing needs."""
        self._prune(list(self._positions) if everywhere else self._added)
        self._added = []

    def commit(self) -> None:
        self.graph.nodes = self.nodes

    def redo(
        self,
        node: Node,
        inputs: Sequence[Operand] | None = None,
        *,
        op: str | None = None,
        like: Sequence[Tensor] | None = None,
        **changes: Any,
    ) -> list[Tensor]:
        """Add a variant of `node`. Its outputs are stored as those `like` are, or as its own."""
        kept = {} if op else node.primitive.attrs
        primitive = Primitive(op or node.op, {**kept, **spelled_out(op or node.op, changes)})
        given = node.inputs if inputs is None else inputs
        operands = [x if isinstance(x, Tensor) else Tensor.constant(narrowed(x)) for x in given]
        results = [
            Tensor("", UNRANKED, t.dtype, format=t.format, quant=t.quant, stored=t.stored)
            for t in (node.outputs if like is None else like)
        ]
        twin = Node(primitive, operands, results, name=node.name, quant_type=node.quant_type)
        for y in results if like is None and node.inputs else ():
            if y.dtype == data_type(node):  # in case no rule can tell
                y.dtype = data_type(twin)
        _keep_int64(node, twin)
        return self.insert(twin)

    def fold(self, node: Node) -> list[Tensor] | None:
        """A result that may not fit its type is left for a run to check."""
        return None if needs_check(node) else super().fold(node)

    def fresh_name(self, op: str = "") -> str:
        return f"{self._anchor.name}/{op}".lstrip("/")

    def _result(self, node: Node) -> Tensor:
        """Integers that are only moved or padded keep their scale."""
        result, x = super()._result(node), node.inputs[0]
        if has_scale(x) and (node.params.only_moves or isinstance(node.params, PadParameter)):
            result.dtype, result.quant, node.quant_type = x.dtype, x.quant, "QUANT_ALL"
        return result

    def _append(self, node: Node) -> None:
        self._link(node, self._positions.get(self._anchor, len(self._positions)))
        _keep_int64(self._anchor, node)
        self._added.append(node)
        self._fresh.update(node.outputs)

    def _is_shown(self, node: Node) -> bool:
        is_plain = not isinstance(node, ControlNode) and node not in self._untouchable
        return is_plain and node not in self.inference.faults

    def _rank(self, node: Node) -> tuple[bool, int]:
        return node.op == "Call", self._positions[node]  # control does not come back from it

    def _link(self, node: Node, position: int) -> None:
        self._positions[node], self._order = position, None
        self._producers.update(dict.fromkeys(node.outputs, node))
        for tensor in node.inputs:
            self._readers.setdefault(tensor, {})[node] = None

    def _redirect(self, old: Tensor, new: Tensor) -> None:
        self._order = None
        for reader in self._readers.pop(old, {}):
            reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]
            self._readers.setdefault(new, {})[reader] = None
            for region in reader.regions if isinstance(reader, ControlNode) else ():
                substitute(region, {old: new})
        if old in self._outputs:
            self._outputs = self._outputs - {old} | {new}
            for owner in (self.model, *self.model.subgraphs):
                owner.outputs = [new if tensor is old else tensor for tensor in owner.outputs]  # type: ignore[attr-defined]

    def _prune(self, candidates: list[Node]) -> None:
        while candidates:
            node = candidates.pop()
            if node in self._positions and not self._is_needed(node):
                candidates += self._unlink(node)

    def _is_needed(self, node: Node) -> bool:
        return (node not in self.inference.faults and node.params.has_side_effects) or any(
            self.readers(tensor) or self.is_output(tensor) for tensor in node.outputs
        )

    def _unlink(self, node: Node) -> Iterator[Node]:
        """Remove `node`, and yield those that it read from."""
        del self._positions[node]
        self._order = None
        for tensor in node.outputs:
            del self._producers[tensor]
        if node.op == "Transpose" and node.inputs[0] in self._producers:
            # The same values in another layout: keep the name, by which `compare` finds them.
            source = node.inputs[0]
            if not source.name and not self.is_output(source):
                source.name = node.outputs[0].name
        for tensor in node.inputs:
            self._readers[tensor].pop(node, None)
            if producer := self._producers.get(tensor):
                yield producer


def _keep_int64(old: Node, new: Node) -> None:
    """The integers that help to compute a result which is checked for overflow are checked too."""
    for y in new.outputs if needs_check(old) else ():
        if y.dtype == INT32:
            mark_int64(y)


def tolerated(node: Node, inference: Inference) -> tuple[type[Exception], ...]:
    """The errors by which a rule gives up, as when it needs to know more than can be known.

    A node that no shape rule has accepted may trip it in any way, as by an axis out of range.
    """
    if node in inference.sites:
        return (Undetermined,)
    return LookupError, ValueError, TypeError, ArithmeticError, OpulateError


def editors(model: Model, inference: Inference) -> Iterator[Editor]:
    """An editor for each subgraph, which is written back when the next is asked for.

    Rules are not shown the nodes that are at fault.
    """
    has_regions = is_structured(model)
    graphs = model.subgraphs[: 1 if has_regions else None]
    for graph in graphs:
        editor = Editor(model, graph, inference, is_region=has_regions and graph is not graphs[0])
        with model.limits.in_force(), editor.active():
            yield editor
        editor.commit()
        graphs += (g for node in graph.nodes if isinstance(node, ControlNode) for g in node.regions)
    if has_regions:
        list_regions(model)
