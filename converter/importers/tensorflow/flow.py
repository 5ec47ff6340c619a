"""Walking a frozen graph back from its outputs, through functions, branches and loops."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from opulate.base.errors import ConversionError, ModelError, OpulateError
from opulate.converter import emit
from opulate.converter.emit import halves, structures
from opulate.converter.emit.spectra import Complex
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.tensorflow.arithmetic import TRUNCATES
from opulate.converter.importers.tensorflow.file import RULES, FrozenGraph, Graph, Node, Ref
from opulate.converter.importers.tensorflow.frames import SWITCHES, Frames, in_order
from opulate.converter.importers.tensorflow.ports import inputs_of, outputs_of
from opulate.converter.importers.walker import PortWalker
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, Array, Shape

Scope: TypeAlias = ChainMap[Any, Any]
"""A node's results by its name, and what is fed by its `Ref`."""

_EXITS, _MERGES = ("Exit", "RefExit"), ("Merge", "RefMerge")
_MOVES = (
    "Reshape",
    "Transpose",
    "Squeeze",
    "ExpandDims",
    "StridedSlice",
    "Slice",
    "Pad",
    "GatherV2",
)
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def import_tensorflow(
    data: bytes,
    input_names: Sequence[str],
    output_names: Sequence[str],
    shapes: Mapping[str, Shape] | None,
    allow_custom: bool,
) -> Imported:
    """The model that computes what `data` does, between the named tensors if any are."""
    file = FrozenGraph(data)
    ports, outputs = inputs_of(file, input_names, output_names), outputs_of(file, output_names)
    shapes = {name.removesuffix(":0"): shape for name, shape in (shapes or {}).items()}
    named = {str(ref): port for ref, port in ports.items()}
    walk = _TensorflowWalker(file, len(data), named, shapes, allow_custom)
    with walk.active():
        results = walk.evaluate(file, outputs, ChainMap({r: walk.inputs[str(r)] for r in ports}))
        return walk.close([*walk.inputs.values()], zip(map(str, outputs), results, strict=True))


class _TensorflowWalker(PortWalker):
    def __init__(
        self,
        file: FrozenGraph,
        size: int,
        ports: Mapping[str, Tensor],
        shapes: Mapping[str, Shape],
        allow_custom: bool,
    ) -> None:
        super().__init__(size, ports, shapes, allow_custom)
        self.file, self.frames = file, functools.cache(Frames)

    def evaluate(self, graph: Graph, refs: Sequence[Ref], scope: Scope) -> list[Any]:
        def unfed(wanted: Sequence[Ref]) -> list[str]:
            return [ref.node for ref in wanted if ref not in scope]

        def needs(name: str) -> list[str]:
            return unfed(self._needs(graph, graph[name], scope))

        for name in in_order(unfed(refs), needs, scope.__contains__):
            node = graph[name]
            inputs = [self._find(ref, scope) for ref in self._needs(graph, node, scope)]
            prefix = "" if graph is self.file else f"{self.label}/"
            convert = partial(self._convert, graph, node, inputs, scope)
            results = scope[name] = self.attempt(prefix + name, node.op, inputs, convert)
            for port, y in enumerate(results if isinstance(results, list) else [results]):
                if isinstance(y, Tensor) and not y.name:
                    y.name = prefix + str(Ref(name, port))
        return [self._find(ref, scope) for ref in refs]

    def _find(self, ref: Ref, scope: Scope) -> Any:
        if ref in scope:
            return scope[ref]
        results = scope[ref.node]
        results = results if isinstance(results, list) else [results]
        if ref.port < len(results):
            return results[ref.port]
        if not (results and isinstance(results[0], Tensor) and results[0] in self.stand_ins):
            self.refusals[f"node {ref.node!r}"] = f"its output {ref.port} is not supported"
        return self.stand_in()

    def _needs(self, graph: Graph, node: Node, scope: Scope) -> list[Ref]:
        """What has to be computed first. A loop or a branch needs what it takes from outside."""
        try:
            if node.op in _EXITS:
                loop = self.frames(graph).loop_of(node)
                return [*loop.initial, *loop.captured]
            if node.op in _MERGES and len(node.inputs) > 1:
                branch = self.frames(graph).branch(node.name)
                if branch.condition not in scope and branch.condition.node not in scope:
                    return [branch.condition]
                known = getattr(self._find(branch.condition, scope), "data", None)
                if known is None:
                    return [branch.condition, *branch.captured]
                return [branch.condition, branch.arms[_arm_for(known, len(branch.arms))]]
        except (OpulateError, LookupError, ValueError):
            return []  # converting the node meets the same fault, and reports it
        return node.inputs[:1] if node.op in SWITCHES else node.inputs

    def _convert(self, graph: Graph, node: Node, inputs: list[Any], scope: Scope) -> Any:
        match node.op:
            case op if op in _EXITS:
                return self._frame(graph, node, scope)
            case op if op in _MERGES and len(node.inputs) > 1:
                arms = self.frames(graph).branch(node.name).arms
                walks = [partial(self.evaluate, graph, [arm], scope.new_child()) for arm in arms]
                return _chosen(inputs[0], walks)
            case "Cast" if node.is_bfloat16("DstT"):
                emit.require(not node.attrs.get("Truncate"), TRUNCATES)
                return halves.to_bfloat16(*inputs)
            case op if op in _VARIABLES:
                raise ConversionError("it is a variable, so the graph has to be frozen first")
            case "PartitionedCall" | "StatefulPartitionedCall":
                return self._call(node.attrs["f"], *inputs)
            case "If" | "StatelessIf":
                calls = (self._bound(node.attrs[f"{x}_branch"], inputs) for x in ("then", "else"))
                return list(structures.branch(emit.cast(inputs[0], BOOL), *calls))
            case "Case" | "StatelessCase":
                return _chosen(inputs[0], [self._bound(f, inputs) for f in node.attrs["branches"]])
            case "While" | "StatelessWhile":
                test, body = (partial(self._call, node.attrs[part]) for part in ("cond", "body"))
                return list(self.loop(lambda *x: emit.cast(test(*x)[0], BOOL), body, inputs))
            case op if op in _MOVES and inputs and isinstance(z := inputs[0], Complex):
                parts = ([part, *inputs[1:]] for part in (z.real, z.imaginary))
                return Complex(*(self.operator(RULES, op, each, node.attrs) for each in parts))
            case op if op in self.file.functions:
                return self._call(op, *inputs)
        return self.operator(RULES, node.op, inputs, node.attrs)

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        if name not in self.file.functions:
            raise ModelError(f"the library lacks the function {name!r}")
        body, names, results = self.file.functions[name]
        if len(names) != len(arguments):
            raise ModelError(f"{name!r} takes {len(names)} arguments, found {len(arguments)}")
        return self.evaluate(body, results, ChainMap(dict(zip(map(Ref, names), arguments))))  # noqa: B905

    def _bound(self, name: str, inputs: Sequence[Any]) -> partial[list[Any]]:
        return partial(self._call, name, *inputs[1:])

    def _frame(self, graph: Graph, way_out: Node, scope: Scope) -> Any:
        loop = self.frames(graph).loop_of(way_out)

        def inside(refs: Sequence[Ref], *state: Any) -> list[Any]:
            fed: dict[Any, Any] = dict(zip(loop.merges, state, strict=True))
            fed |= {Ref(switch.name, 1): fed[switch.inputs[0]] for switch in loop.switches}
            return self.evaluate(graph, refs, scope.new_child(fed))

        key = "final state", loop.condition
        if key not in scope:
            initial = [self._find(ref, scope) for ref in loop.initial]
            body = partial(inside, loop.updated)
            scope[key] = self.loop(lambda *x: inside([loop.condition], *x)[0], body, initial)
        return scope[key][loop.switches.index(graph[way_out.inputs[0].node])]


def _arm_for(index: Array, count: int) -> int:
    return int(index.item()) if 0 <= index.item() < count else count - 1


def _chosen(index: Tensor, arms: Sequence[Callable[[], list[Any]]], first: int = 0) -> list[Any]:
    """The results of one arm. The last takes every index that is out of range."""
    if index.dtype == BOOL:
        otherwise, then = arms
        return list(structures.branch(index, then, otherwise))
    if first == len(arms) - 1:
        return arms[first]()
    others = partial(_chosen, index, arms, first + 1)
    return list(structures.branch(emit.equal(index, first), arms[first], others))


@RULES("_SwitchN")
def switch_by_index(x: Any, *, num_outs: int) -> list[Any]:
    emit.graph().spend(num_outs)
    return [x] * num_outs


RULES.add(
    {
        "Const": lambda value: value,
        """Identity StopGradient PreventGradient Snapshot CheckNumerics EnsureShape DeepCopy
        PlaceholderWithDefault ReadVariableOp Enter RefEnter NextIteration RefNextIteration
        LoopCond Print Merge RefMerge""": lambda x, *_: x,
        "IdentityN": lambda *inputs: list(inputs),
        "Switch RefSwitch": lambda x: [x, x],
        "OptionalFromValue OptionalNone FakeParam": lambda *_: None,  # kept only for gradients
    }
)
