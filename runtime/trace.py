"""`Trace`: following a subgraph from some node, for as long as shapes are statically known.

The result is a list of *items* to compile: sites, copies, and branches and loops that hold more
items. A trace ends at a *barrier*, which is a node that has to run before more can be planned: one
whose shapes depend on data, or that handles something other than numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, cast

from opulate.base.dims import JUDGE, Undecided, maximum
from opulate.base.errors import OpulateError
from opulate.base.limits import current_limits
from opulate.base.origins import note_origin
from opulate.base.sizes import Example
from opulate.graph import Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, If, While
from opulate.graph.infer.constants import Constants, constant_output
from opulate.graph.infer.inference import Inference, declared_spec, known_number, trip_count
from opulate.kernels.plan import Counter
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import labelled
from opulate.schema.dtypes import BOOL, OBJECT

_MOST_NODES = 1 << 14
"""Inside the regions of one trace. Each takes a few tenths of a millisecond to plan."""

Item: TypeAlias = "Site | Copy | Branch | Loop"


@dataclass(eq=False)
class Copy:
    """Either end may be one row of its tensor."""

    source: TensorSpec
    target: TensorSpec
    site: Site | None
    """The site of the branch or the loop that needs the copy."""
    source_row: Counter | None = None
    target_row: int | Counter | None = None


@dataclass(eq=False)
class Branch:
    condition: TensorSpec
    then: list[Any]
    otherwise: list[Any]


@dataclass(eq=False)
class Loop:
    """The fields are those of a plan's `While`."""

    counter: Counter
    body: list[Any]
    count: int | None = None
    test: list[Any] = field(default_factory=list)
    condition: TensorSpec | None = None
    stacks: Sequence[TensorSpec] = ()
    site: Site | None = None


def each_item(items: Iterable[Any]) -> Iterator[Any]:
    """Every item at any depth."""
    for item in items:
        yield item
        if isinstance(item, Branch):
            yield from each_item(item.then + item.otherwise)
        elif isinstance(item, Loop):
            yield from each_item(item.test + item.body)


def reads_of(item: Item) -> Sequence[TensorSpec | None]:
    if isinstance(item, Site):
        return item.inputs
    return [item.source if isinstance(item, Copy) else item.condition]


class _Barrier(Exception):
    """The node cannot be part of a plan."""


class Trace:
    """`specs` has what is known of the tensors that reach `nodes`, and gains the computed ones."""

    def __init__(
        self, nodes: Sequence[Node], specs: dict[Tensor, TensorSpec], constants: Constants
    ) -> None:
        self.inference, self.specs = Inference(constants, specs), specs
        self.items: list[Item] = []
        self.nodes: dict[Site, Node] = {}
        self.folded: dict[Node, Sequence[TensorSpec]] = {}
        self.read: set[TensorSpec] = set()
        """The specs that any node has looked at."""
        self.length = 0
        """How many of `nodes` it covers, the barrier included."""
        self.barrier: Node | None = None
        self._depth = self._inner_nodes = 0
        for node in nodes:
            self.length += 1
            try:
                self._add(node, self.items)
            except _Barrier:
                self.barrier = node
                for tensor in node.outputs:
                    specs.pop(tensor, None)
                break
            if self.items and isinstance(last := self.items[-1], Loop) and last.stacks:
                break  # only the run will tell their length

    def used(self) -> set[TensorSpec | None]:
        """The specs that the items read as they run."""
        return {spec for item in each_item(self.items) for spec in reads_of(item)}

    def _add(self, node: Node, items: list[Item]) -> None:
        if isinstance(node, ControlNode):
            self.specs.update(zip(node.outputs, self._control(node, items), strict=True))
            return
        known = {tensor: self.specs[tensor] for tensor in node.inputs if tensor in self.specs}
        site, is_known = self.inference.advance(node)
        self.read.update(site.inputs)
        if is_known and site.outputs and all(map(is_statically_known, site.outputs)):
            self.folded[node] = site.outputs
            if not all(spec.is_short for spec in site.outputs):
                note_origin(site.outputs, partial(_folded, self.inference.constants, node, known))
        elif is_known and all(spec.dtype != OBJECT for spec in (*site.inputs, *site.outputs)):
            site.outputs = tuple(spec.with_value(None) for spec in site.outputs)
            self.specs.update(zip(node.outputs, site.outputs, strict=True))
            self.nodes[site] = node
            items.append(site)
        else:
            raise _Barrier

    def _control(self, node: ControlNode, items: list[Item]) -> list[TensorSpec]:
        """A fault is left for the run to meet, which may never enter the region that has it."""
        site, own = Site(node.name, node.op, node.params, (), ()), list[Item]()
        self.nodes[site] = node
        try:
            if isinstance(node, If):
                outputs = self._branch(node, site, own)
            else:
                assert isinstance(node, While)
                outputs = self._loop(node, site, own)
        except (OpulateError, Undecided):
            raise _Barrier from None
        items += own
        return outputs

    def _region(self, region: Subgraph, items: list[Item]) -> list[TensorSpec]:
        self._inner_nodes += 1 + len(region.nodes)
        if self._inner_nodes > _MOST_NODES:
            raise _Barrier
        self._depth += 1
        try:
            for node in region.nodes:
                self._add(node, items)
        finally:
            self._depth -= 1
        return list(map(self._spec, region.outputs))

    def _spec(self, tensor: Tensor) -> TensorSpec:
        spec = self.specs.get(tensor) or constant_output(tensor)
        self.read.add(spec)
        if spec.dtype == OBJECT:
            raise _Barrier
        return spec

    def _branch(self, node: If, site: Site, items: list[Item]) -> list[TensorSpec]:
        condition = self._spec(node.operands[0])
        if (truth := _truth(condition)) is not None:
            results = self._region(node.regions[0 if truth else 1], items)
            return [_passed(*pair, site, items) for pair in zip(results, node.outputs, strict=True)]
        branch = Branch(condition, [], [])
        arms = branch.then, branch.otherwise
        results, others = map(self._region, node.regions, arms)
        outputs = list(map(_variable, results, node.outputs))
        for arm, values in zip(arms, (results, others), strict=True):
            arm += _assignments(values, outputs, site)
        items.append(branch)
        return outputs

    def _loop(self, node: While, site: Site, items: list[Item]) -> list[TensorSpec]:
        operands, count = list(map(self._spec, node.operands)), len(node.state)
        firsts = operands[:count]
        lengths = [n for n in map(known_number, operands[count:]) if n is not None]
        if count + len(lengths) < len(operands):
            raise _Barrier
        try:
            return self._rolled(node, firsts, lengths, site, items)
        except (_Barrier, OpulateError, Undecided):
            return self._unrolled(node, firsts, lengths, site, items)

    def _rolled(
        self,
        node: While,
        firsts: Sequence[TensorSpec],
        lengths: Sequence[int],
        site: Site,
        items: list[Item],
    ) -> list[TensorSpec]:
        """The loop as one body, for state that keeps its shapes."""
        state = list(map(_variable, firsts, node.state))
        self.specs.update(zip(node.state, state, strict=True))
        loop = Loop(Counter("ijklmn"[self._depth % 6]), [], trip_count(node, self._spec), site=site)
        (condition,) = self._region(node.condition, loop.test)
        if _truth(condition) is not None:
            raise _Barrier
        results = self._region(node.body, loop.body)
        updates, rows = results[: len(state)], results[len(state) :]
        if loop.count is None:
            loop.condition = condition
        else:
            loop.test = []
        count = loop.count
        is_fixed = count is not None and all(length <= count for length in lengths)
        counts = [
            cast(int, count) if is_fixed else maximum(n, loop.counter.symbol) for n in lengths
        ]
        stacks = list(map(_stack, counts, rows, node.outputs[len(state) :]))
        if stacks and not is_fixed:
            if self._depth:
                raise _Barrier
            loop.stacks = stacks
        loop.body += [
            Copy(*pair, site, None, loop.counter) for pair in zip(rows, stacks, strict=True)
        ]
        loop.body += _assignments(updates, state, site)
        items += [*_assignments(firsts, state, site), loop]
        return state + stacks

    def _unrolled(
        self,
        node: While,
        state: Sequence[TensorSpec],
        lengths: Sequence[int],
        site: Site,
        items: list[Item],
    ) -> list[TensorSpec]:
        """The loop as straight code, for a condition that is known at every iteration."""
        rows: list[Sequence[TensorSpec]] = []
        while True:
            state = [_passed(*pair, site, items) for pair in zip(state, node.state, strict=True)]
            self.specs.update(zip(node.state, state, strict=True))
            guards = _guard_count()
            truth = _truth(*self._region(node.condition, items))
            follows_a_size = _guard_count() > guards  # so that each size would need its own plan
            if truth is None or follows_a_size or 2 * len(rows) + 2 > current_limits().max_calls:
                raise _Barrier
            if not truth:
                break
            results = self._region(node.body, items)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        if any(not rows or length > len(rows) for length in lengths):
            raise _Barrier
        columns, stacks = zip(*rows, strict=True), []
        for column, tensor in zip(columns, node.outputs[len(state) :], strict=False):
            stacks.append(_stack(len(rows), column[0], tensor))
            _require_alike(column, [column[0]] * len(rows))
            items += [Copy(row, stacks[-1], site, None, at) for at, row in enumerate(column)]
        return [*state, *stacks]


def _folded(
    constants: Constants, node: Node, known: Mapping[Tensor, TensorSpec]
) -> tuple[TensorSpec, ...]:
    return Inference(constants, dict(known)).advance(node)[0].outputs


def is_statically_known(spec: TensorSpec) -> bool:
    """Whether the elements are known: as a constant's, or as a shape tensor's open extents."""
    return spec.is_constant or spec.elements is not None


def _guard_count() -> int:
    return len(example.answers) if isinstance(example := JUDGE.get(), Example) else 0


def _truth(condition: TensorSpec) -> bool | None:
    """None if only a run can tell."""
    if condition.dtype != BOOL or (condition.size == 1) is not True:
        raise _Barrier
    return None if condition.value is None else bool(condition.value.item())


def _variable(like: TensorSpec, tensor: Tensor) -> TensorSpec:
    """The spec of `tensor`, which is given values such as that of `like` as the plan runs."""
    return labelled(like.with_value(None), declared_spec(tensor))


def _stack(length: int, row: TensorSpec, tensor: Tensor) -> TensorSpec:
    stack = _variable(row.with_shape((length, *row.shape)), tensor)
    current_limits().check_tensor(stack.shape, stack.dtype.itemsize)
    return stack


def _passed(spec: TensorSpec, tensor: Tensor, site: Site, items: list[Item]) -> TensorSpec:
    """`spec` as the value of `tensor`, on a path that is statically known."""
    result = labelled(spec, declared_spec(tensor))
    if spec.value is not None:
        # A view, since what is folded from the model's own constants is kept for every plan.
        return result.with_value(spec.value.view())
    if spec.elements is not None:
        return result
    if (result.quant, result.format) == (spec.quant, spec.format):
        return spec
    items.append(Copy(spec, result, site))
    return result


def _require_alike(values: Sequence[TensorSpec], others: Sequence[TensorSpec]) -> None:
    for a, b in zip(values, others, strict=True):
        if a.dtype != b.dtype or a.ndim != b.ndim or a.shape != b.shape:
            raise _Barrier


def _assignments(
    values: Sequence[TensorSpec], targets: Sequence[TensorSpec], site: Site
) -> list[Item]:
    """Copies that act as if all were made at once, even where state swaps places."""
    _require_alike(values, targets)
    pairs = [pair for pair in zip(values, targets, strict=True) if pair[0] is not pair[1]]
    saved = {value: value.like() for value, _ in pairs if value in targets}
    copies = [*saved.items(), *((saved.get(value, value), target) for value, target in pairs)]
    return [Copy(source, target, site) for source, target in copies]
