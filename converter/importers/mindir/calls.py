"""Walking a MindIR model. Its calls become inline code, branches and loops.

A loop is a function, its header, that comes to call itself as the last thing that it does. The
header is walked three times: to tell whether it will, for the paths that do, and for the others.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opulate.base.errors import ConversionError, FormatError, ModelError
from opulate.converter import emit
from opulate.converter.emit import structures
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.mindir.file import (
    Marker,
    MindirFile,
    declared,
    is_result_type,
    is_tensor_type,
)
from opulate.converter.importers.mindir.operands import RULES
from opulate.converter.importers.protobuf import Message
from opulate.converter.importers.walker import PortWalker
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, UNRANKED, Shape

_RETURN = ""
"""The ending of a path that goes back to no loop's header."""


@dataclass(frozen=True, eq=False)
class _Closure:
    name: str
    scope: ChainMap[str, Any]
    bound: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class _Choice:
    condition: Tensor
    arms: tuple[_Closure, _Closure]


@dataclass(frozen=True)
class _Path:
    """What is asked of the calls that a function ends with."""

    headers: frozenset[str] = frozenset()
    """The headers of the loops that are under way."""
    endings: frozenset[str] = frozenset([_RETURN])
    """The endings that a path may have. An arm that has none of them is left out."""
    tested: str | None = None
    """If set, the result is only whether the path ends by calling this header."""


class MindirWalker(PortWalker):
    def __init__(
        self, file: MindirFile, size: int, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> None:
        super().__init__(size, file.ports(), shapes, allow_custom)
        self.file, self.is_resized = file, bool(shapes)
        graphs = [file.graph, *file.model.functions]
        self.functions = {graph.name: graph for graph in graphs}
        self.primitives: dict[str, Message] = {f"REF::{p.name}": p for p in file.model.primitives}
        self.nodes = {name: n for graph in graphs for n in graph.nodes for name in n.outputs}
        self.weights = ChainMap({p.name: file.tensor(p) for g in graphs for p in g.parameters})
        self.source_bytes += file.external_bytes

    def walk(self) -> Imported:
        file, inputs = self.file, list(self.inputs.values())
        results = structures.leaves(self.run(file.graph, inputs, self.weights, _Path()))
        is_whole = self.refusals or len(results) >= file.output_count()
        emit.require(
            is_whole, "the model returns a further output of an operator that is not supported"
        )
        return self.close(inputs, zip(file.output_names(len(results)), results, strict=True))

    def run(
        self, graph: Message, arguments: Sequence[Any], outer: ChainMap[str, Any], path: _Path
    ) -> Any:
        if len(arguments) != len(graph.inputs):
            raise ModelError(f"it takes {len(graph.inputs)} arguments, found {len(arguments)}")
        scope = outer.new_child({p.name: x for p, x in zip(graph.inputs, arguments, strict=True)})
        last = self._origin(graph.outputs[0].name)
        for node in graph.nodes:
            if len(node.outputs) != 1:
                raise FormatError(f"a MindIR node has one output, found {len(node.outputs)}")
            if node.op_type != "Constant":
                name = node.outputs[0]
                scope[name] = self._visit(node, scope, path if name == last else _Path())
        return self._find(graph.outputs[0].name, scope)

    def _find(self, name: str, scope: ChainMap[str, Any]) -> Any:
        if name in scope:
            return scope[name]
        if name in self.functions:
            return _Closure(name, scope)
        node = self.nodes.get(name)
        if node is None or node.op_type != "Constant":
            raise FormatError(f"nothing computes {name!r} before it is used")
        value = self.attempt(name, "Constant", [], lambda: self._attributes(node)["value"])
        return self.weights.setdefault(name, value)

    def _op(self, node: Message) -> str:
        return str((self.primitives.get(node.op_type) or node).op_type)

    def _attributes(self, node: Message) -> dict[str, Any]:
        listed = (self.primitives.get(node.op_type) or node).attributes
        own = node.op_type not in self.primitives
        return {a.name: self.file.value(a) for a in listed if not (own and is_result_type(a))}

    def _visit(self, node: Message, scope: ChainMap[str, Any], path: _Path) -> Any:
        op, inputs = self._op(node), [self._find(name, scope) for name in node.inputs]
        name = node.domain or self.file.short(node.outputs[0])
        if op.startswith("REF::"):
            callee = self._find(op.removeprefix("REF::"), scope)
            call = partial(self._call, callee, inputs, path)
            arms = callee.arms if isinstance(callee, _Choice) else [callee]
            read = [inputs, getattr(callee, "condition", None)]
            read += [getattr(arm, "bound", arm) for arm in arms]
            return self.attempt(name, "Call", read, call)
        if op in ("UpdateState", "Load", "Depend") and inputs:
            self.count_node()
            return Marker.MONAD if op == "UpdateState" else inputs[0]
        return self.attempt(name, op, inputs, partial(self._primitive, node, op, inputs))

    def _primitive(self, node: Message, op: str, inputs: list[Any]) -> Any:
        if op == "Partial":
            return replace(inputs[0], bound=(*inputs[0].bound, *inputs[1:]))
        if op == "Switch":
            condition, then, otherwise = inputs
            condition = emit.cast(emit.as_tensor(condition), BOOL)
            if isinstance(then, _Closure):
                return _Choice(condition, (then, otherwise))
            return structures.branch(condition, lambda: then, lambda: otherwise)
        while inputs and inputs[-1] is Marker.MONAD and op != "MakeTuple":
            inputs = inputs[:-1]
        return self._convert(node, op, inputs, self._attributes(node))

    def _convert(self, node: Message, op: str, inputs: list[Any], attrs: dict[str, Any]) -> Any:
        if (rule := RULES.get(op)) and rule.is_terse:
            attrs["release"] = self.file.release
            if "data_format" in attrs:
                attrs.setdefault("format", attrs["data_format"])
        result = self.operator(RULES, op, inputs, attrs)
        types = [t for a in node.attributes if is_tensor_type(a) for t in a.tensors]
        if len(types) == 1 and isinstance(result, Tensor):
            return self._as_declared(result, declared(types[0]))
        return result

    def _as_declared(self, y: Tensor, wanted: Tensor) -> Tensor:
        """Releases differ in the types of results, and the file says which one it means."""
        if y.shape == UNRANKED:
            return y if self.is_resized else self.declare(y, wanted.shape)
        if not self.is_resized and len(y.shape) == len(wanted.shape):
            pairs = zip(y.shape, wanted.shape, strict=True)
            if any(a != b for a, b in pairs if min(a, b) > 0):
                raise ModelError(f"it gives {list(y.shape)}, but the file has {list(wanted.shape)}")
        return y if y.dtype.kind == wanted.dtype.kind else emit.cast(y, wanted.dtype)

    def _call(self, callee: Any, arguments: Sequence[Any], path: _Path) -> Any:
        if isinstance(callee, _Choice):
            return self._choose(callee, arguments, path)
        if not isinstance(callee, _Closure):
            raise ModelError("what it calls is no function")
        arguments, name = (*callee.bound, *arguments), callee.name
        endings = self._endings([name], path.headers) & path.endings
        if path.tested and (path.tested not in endings or len(endings) == 1):
            return path.tested in endings
        if name in path.headers:
            return arguments
        graph = self.functions[name]
        inside = replace(path, headers=path.headers | {name})
        if name not in self._endings(self._last_callees(graph), inside.headers):
            return self.run(graph, arguments, callee.scope, path)

        def walked(asked: _Path, *state: Any) -> Any:
            return self.run(graph, state, callee.scope, asked)

        test = partial(walked, replace(inside, endings=path.endings | {name}, tested=name))
        body = partial(walked, _Path(inside.headers, frozenset([name])))
        return walked(inside, *self.loop(lambda *x: emit.as_tensor(test(*x)), body, arguments))

    def _choose(self, choice: _Choice, arguments: Sequence[Any], path: _Path) -> Any:
        if (known := choice.condition.data) is not None:
            taken = choice.arms[not known.all()]
            if not self._endings([taken.name], path.headers):  # it raises, and will say what
                return self.run(
                    self.functions[taken.name], (*taken.bound, *arguments), taken.scope, _Path()
                )
        arms = [a for a in choice.arms if self._endings([a.name], path.headers) & path.endings]
        if not arms:
            raise ConversionError("it always raises an error, or never ends")
        calls = [partial(self._call, arm, arguments, path) for arm in arms]
        if len(calls) == 1:
            return calls[0]()
        if path.tested:  # the plain `while`, whose test needs no branch
            verdicts = [self._endings([arm.name], path.headers) & path.endings for arm in arms]
            for at, condition in enumerate([choice.condition, ~choice.condition]):
                if verdicts[at] == {path.tested} and path.tested not in verdicts[1 - at]:
                    return emit.scalar(condition)
        return structures.branch(choice.condition, *calls)

    def _endings(self, callees: Sequence[str], headers: frozenset[str]) -> set[str]:
        """The headers that these functions can end by calling, and `_RETURN` if they can return."""
        seen, pending = set(), list(callees)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if name != _RETURN and name not in headers:
                    pending += self._last_callees(self.functions[name])
        self.spend(len(seen))
        return seen & {_RETURN, *headers}

    def _last_callees(self, graph: Message) -> list[str]:
        node = self.nodes.get(self._origin(graph.outputs[0].name))
        if node is not None and self._op(node) == "raise":
            return []  # so a check of the inputs is left out
        if node is None or not self._op(node).startswith("REF::"):
            return [_RETURN]
        callee = self._origin(node.op_type.removeprefix("REF::"))
        is_choice = callee in self.nodes and self._op(self.nodes[callee]) == "Switch"
        names = self.nodes[callee].inputs[1:] if is_choice else [callee]
        names = [self._origin(name, "Partial") for name in names]
        return [name if name in self.functions else _RETURN for name in names]

    def _origin(self, name: str, *also: str) -> str:
        """Past the nodes that hand on their first input."""
        while (
            (node := self.nodes.get(name)) and self._op(node) in ("Depend", *also) and node.inputs
        ):
            self.spend(1)
            name = node.inputs[0]
        return name
