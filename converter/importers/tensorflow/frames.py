"""Finding the loops and branches of TensorFlow 1, which it writes as Switch and Merge nodes."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from opulate.base.errors import ConversionError, FormatError
from opulate.converter.importers.tensorflow.file import Graph, Node, Ref

Guards: TypeAlias = frozenset[tuple[Ref, int]]
"""The conditions under which a node runs, each with the Switch's output that it follows."""

SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
_ENTERS = ("Enter", "RefEnter")


class LoopFrame(NamedTuple):
    condition: Ref
    switches: list[Node]
    """One for each variable that the body or an Exit reads."""
    merges: list[Ref]
    """One for each variable: those of the switches, then those that only the condition reads."""
    initial: list[Ref]
    updated: list[Ref]
    captured: list[Ref]


class Branch(NamedTuple):
    condition: Ref
    """A truth, or the index of an arm. The last arm takes every index that is out of range."""
    arms: list[Ref]
    """In the order of the Switch's outputs, so that false comes first."""
    captured: list[Ref]


def in_order(
    names: Iterable[str], needs: Callable[[str], list[str]], is_done: Callable[[str], bool]
) -> Iterator[str]:
    """Each node after those that it needs. The caller finishes one before it asks for the next."""
    stack, waiting = list(names)[::-1], set[str]()
    while stack:
        if is_done(name := stack[-1]):
            waiting.discard(stack.pop())
        elif missing := [need for need in needs(name) if not is_done(need)]:
            waiting.add(name)
            if not waiting.isdisjoint(missing):
                raise FormatError(f"node {name!r} depends on itself")
            stack += missing[::-1]
        else:
            yield name


def _contested(guards: Guards) -> set[Ref]:
    """The conditions that `guards` need to have several values."""
    return {ref for ref, count in Counter(ref for ref, _ in guards).items() if count > 1}


class Frames:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._guards: dict[str, Guards] = {}
        self.loop = functools.cache(self._loop)
        self.branch = functools.cache(self._branch)

    def loop_of(self, way_out: Node) -> LoopFrame:
        return self.loop(self.graph[way_out.inputs[0].node].inputs[1])

    def is_enclosed(self, name: str) -> bool:
        """Whether a node is inside a loop or one arm of a branch."""
        return bool(self._switches and self._guards_of(Ref(name)))

    @functools.cached_property
    def _switches(self) -> dict[Ref, list[Node]]:
        switches = defaultdict(list)
        for node in self.graph.nodes.values():
            if node.op in SWITCHES:
                if len(node.inputs) != 2:
                    raise FormatError(f"node {node.name!r} has {len(node.inputs)} inputs, not 2")
                switches[node.inputs[1]].append(node)
        return switches

    def _loop(self, condition: Ref) -> LoopFrame:
        graph = self.graph
        if graph[condition.node].op != "LoopCond":
            raise ConversionError("it leaves no loop")
        # A branch inside the loop may switch on the same condition, but not what a Merge gives.
        switches = [s for s in self._switches[condition] if "Merge" in graph[s.inputs[0].node].op]
        merges = [switch.inputs[0] for switch in switches]

        def sides(merge: Ref) -> list[Ref]:
            return sorted(graph[merge.node].inputs, key=lambda x: graph[x.node].op not in _ENTERS)

        frame = graph[sides(merges[0])[0].node].attrs["frame_name"]

        def is_way_in(node: Node) -> bool:
            return node.op in _ENTERS and node.attrs["frame_name"] == frame

        def is_variable(node: Node) -> bool:
            return "Merge" in node.op and any(is_way_in(graph[x.node]) for x in node.inputs)

        tested = self._upstream([condition], lambda node: is_way_in(node) or is_variable(node))
        merges += [Ref(n.name) for n in tested if is_variable(n) and Ref(n.name) not in merges]
        initial, updated = ([sides(merge)[side] for merge in merges] for side in (0, 1))
        captured = [Ref(node.name) for node in self._upstream([condition, *updated], is_way_in)]
        return LoopFrame(condition, switches, merges, initial, updated, captured)

    def _branch(self, name: str) -> Branch:
        arms = self.graph[name].inputs
        guards = list(map(self._guards_of, arms))
        parting = _contested(frozenset().union(*guards))
        ports = [[port for ref, port in each if ref in parting] for each in guards]
        if len(parting) != 1 or sorted(ports) != [[port] for port in range(len(arms))]:
            raise ConversionError("it does not join the arms of one branch")
        (condition,) = parting

        def is_way_in(node: Node) -> bool:
            return node.op in SWITCHES and self._origin(node.inputs[1]) == condition

        captured = [node.inputs[0] for node in self._upstream(arms, is_way_in)]
        return Branch(
            condition, [arm for _, arm in sorted(zip(ports, arms, strict=True))], captured
        )

    def _upstream(self, refs: Iterable[Ref], is_last: Callable[[Node], bool]) -> list[Node]:
        """Where the search ends on each way back from `refs`."""
        seen: dict[str, bool] = {}
        pending = [ref.node for ref in refs]
        while pending:
            if (name := pending.pop()) not in seen and name in self.graph.nodes:
                seen[name] = is_last(self.graph[name])
                pending += () if seen[name] else (ref.node for ref in self.graph[name].inputs)
        return [self.graph[name] for name, is_found in seen.items() if is_found]

    def _origin(self, ref: Ref) -> Ref:
        for _ in self.graph.nodes:
            node = self.graph.nodes.get(ref.node)
            if not (node and node.op == "Identity" and node.inputs):
                break
            ref = node.inputs[0]
        return ref

    def _guards_of(self, ref: Ref) -> Guards:
        for name in in_order([ref.node], self._sources, self._guards.__contains__):
            self._guards[name] = self._combined(self.graph.nodes.get(name))
        node = self.graph.nodes.get(ref.node)
        if node and node.op in SWITCHES and node.attrs.get("num_outs") != 1:
            return self._guards[ref.node] | {(self._origin(node.inputs[1]), ref.port)}
        return self._guards[ref.node]

    def _sources(self, name: str) -> list[str]:
        node = self.graph.nodes.get(name)
        if node is None or node.op.endswith("NextIteration"):
            return []
        return [*(ref.node for ref in node.inputs), *node.after]

    def _combined(self, node: Node | None) -> Guards:
        if node is None or not self._sources(node.name):
            return frozenset()
        guards = frozenset().union(*map(self._guards_of, node.inputs))
        guards = guards.union(*(self._guards[name] for name in node.after))
        if node.op.endswith("Merge"):
            joined = _contested(guards)
            return frozenset(guard for guard in guards if guard[0] not in joined)
        if node.op.endswith("Exit") and node.inputs:
            return self._guards[node.inputs[0].node]
        return guards
