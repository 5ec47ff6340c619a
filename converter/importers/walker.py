"""`Walker`: what every importer does around a source's nodes, whichever way it finds them.

It applies each node's rule, and collects every refusal. After one it goes on with stand-ins, to
judge the rest. It also bounds how far a source may expand: functions that call others twice double
the nodes at each level, and a few bytes can ask for a huge constant. The source's size pays for
its own nodes and weights, so the limits bind only the excess.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from opulate.base.errors import (
    ConversionError,
    InputError,
    LimitError,
    ModelError,
    OpulateError,
    PluginError,
    Undetermined,
    printable,
)
from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.converter.emit import structures
from opulate.converter.importers.graph import Imported, ImportGraph
from opulate.converter.importers.rules import Rule, Rules, SourceNode, is_remark
from opulate.graph import Node, Tensor
from opulate.registry.lowering import find_lowering
from opulate.registry.plugins import discover
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import FLOAT32, INT64, UNRANKED, Shape, computed_as

_COST_OF_ADDED_NODE = 10
"""In operations, for a node beyond one for each byte of the source. Few true models have any."""
_GROWTH = 64
"""Bytes of constants for each byte of the source. 2-bit weights grow 16-fold, and are copied."""


def advice(can_keep: bool) -> str:
    """For an operator without a rule. A Custom node takes only tensors, with none left out."""
    keeping = ", or allow_custom (--allow-custom) keeps it as a Custom node"
    return "a plugin can add one" + keeping * can_keep


class Walker(ImportGraph):
    def __init__(
        self, source_bytes: int, allow_custom: bool, *, keeps_float64: bool = False
    ) -> None:
        super().__init__(keeps_float64=keeps_float64)
        discover()
        self.source_bytes, self.allow_custom = source_bytes, allow_custom
        self.refusals: dict[str, str] = {}
        """The reason for each place."""
        self.stand_ins: set[Tensor] = set()
        """Values that follow from a refusal, so that a fault of theirs may be no real one."""
        self._depth = self._walked_nodes = self._constant_bytes = 0
        self._counted = WeakSet[Tensor]()

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with super().active():
                yield
        except RecursionError:  # only once max_nesting has been raised
            raise ConversionError("its functions and graphs nest deeper than Python can") from None

    def entries(
        self, ports: Sequence[tuple[str, Callable[[], Tensor]]], shapes: Mapping[str, Shape] | None
    ) -> list[Tensor]:
        """The model's inputs, as the functions find them in the file but for those `shapes`."""
        if unknown := (shapes or {}).keys() - {name for name, _ in ports}:
            listed = ", ".join(repr(name) for name, _ in ports)
            raise InputError(f"the model has no input {min(unknown)!r}; it has {listed}")
        inputs = []
        for name, declared in ports:
            try:
                inputs.append(self._entry(name, declared(), (shapes or {}).get(name)))
            except ConversionError as error:
                self.refusals[f"input {name!r}"] = str(error)
                inputs.append(self.stand_in())
        return inputs

    def _entry(self, name: str, port: Tensor, given: Shape | None) -> Tensor:
        if given is not None:
            if port.shape != UNRANKED and len(given) != port.ndim:
                raise InputError(
                    f"input {name!r} has the shape {list(port.shape)}, "
                    f"so it cannot take {list(given)}"
                )
            port.shape = tuple(max(extent, -1) for extent in given)
        emit.require(
            port.shape != UNRANKED, "it has no declared shape; give one in the input shapes"
        )
        port.name = name
        self.narrowing.check(port)
        return self.input(port)

    def attempt(
        self,
        name: str,
        op: str,
        inputs: Sequence[Any],
        convert: Callable[[], Any],
        stand_ins: Callable[[], Any] | None = None,
    ) -> Any:
        """What `convert` makes of a node; or else `stand_ins`, or one for all its results."""
        tensors, refused = structures.tensors_in(inputs), len(self.refusals)
        outer, self.label, self._depth = self.label, name, self._depth + 1
        self.computes_in_int64, failure = False, None
        try:
            self.count_node()
            current_limits().check(
                "max_nesting", self._depth, "the depth to which functions and graphs nest"
            )
            self.count_constants(structures.tensors_in(result := convert()))
        except LimitError as error:
            error.locate(f"node {name!r}" if self._depth == 1 else "")
            raise
        except (MemoryError, RecursionError):
            raise
        except OpulateError as error:
            failure = error
        except Exception as error:  # a file can give a rule any value in any place
            failure = ModelError(f"it is malformed: {type(error).__name__}: {error}")
        finally:
            self.label, self._depth = outer, self._depth - 1
        follows = len(self.refusals) > refused or not self.stand_ins.isdisjoint(tensors)
        if failure:
            if not (follows and isinstance(failure, Undetermined | ModelError)):
                place = f"node {name!r} ({printable(op)})" if op else f"output {name!r}"
                reason = str(failure) if failure.node is None else failure.reason
                self.refusals.setdefault(place, printable(reason))
            result = (stand_ins or self.stand_in)()
        if follows or failure:
            self.stand_ins.update(y for y in structures.tensors_in(result) if not y.is_constant)
        return result

    def stand_in(self) -> Tensor:
        self.stand_ins.add(tensor := Tensor(shape=UNRANKED))
        return tensor

    def apply_rule(
        self, rule: Rule, node: SourceNode, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Any:
        """What `rule` returns. A plugin's is held to its contract."""
        if rule.owner == BUILT_IN:
            return rule(node, inputs, attrs)
        steps, first, who = self.steps, len(self.steps), f"plugin {rule.owner!r}"
        try:
            result = rule(node, inputs, attrs)
        except (OpulateError, MemoryError, RecursionError):
            raise
        except Exception as error:
            raise PluginError(f"{who} failed: {type(error).__name__}: {error}") from error
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not results or not all(isinstance(value, Tensor) for value in results):
            raise PluginError(f"expected tensors from {who}, found {result!r}")
        for added in () if self.allow_custom else steps[first:]:
            if added.primitive.is_custom and not find_lowering(added.params):
                raise ConversionError(
                    f"{who} writes it as {added.op}, which needs allow_custom=True (--allow-custom)"
                )
        return results if results[1:] else results[0]

    def operator(
        self, rules: Rules, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Any:
        """The results of a node that needs no more than its rule, or else of a Custom node."""
        tensors = structures.tensors_in(inputs)
        self.computes_in_int64 = any(x.dtype == INT64 and not x.is_constant for x in tensors)
        if rule := rules.get(op):
            return self.apply_rule(rule, SourceNode(op, self.label), inputs, attrs)
        can_keep = all(isinstance(x, Tensor | int | float) for x in inputs)
        emit.require(
            self.allow_custom and can_keep, f"there is no importer for {op}; {advice(can_keep)}"
        )
        tensors = list(map(emit.as_tensor, inputs))
        plain = {k: _custom_attribute(v) for k, v in attrs.items() if not is_remark(k, v)}
        y = Tensor("", UNRANKED, computed_as(tensors[0].dtype) if tensors else FLOAT32)
        return self.add_custom(f"Custom:{op}", tensors, plain, [y])[0]

    def loop_body(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """`body`, of whose walks only the last can refuse: that has the loosest shapes."""
        earlier = dict(self.refusals)

        def walk(*state: Any) -> Any:
            self.refusals = dict(earlier)
            return body(*state)

        return walk

    def loop(self, test: Callable[..., Any], body: Callable[..., Any], first: Sequence[Any]) -> Any:
        return structures.loop(test, self.loop_body(body), first)

    def close(
        self,
        inputs: list[Tensor],
        results: Iterable[tuple[str, Any]],
        name: str = "",
        prepare: Callable[[int, Tensor], Tensor] = lambda _, y: y,
    ) -> Imported:
        """The model with these outputs, or the error that lists every refusal.

        `prepare` is given each output with its position, and returns it as the model should.
        """
        outputs: list[Tensor] = []

        def output(position: int, key: str, value: Any) -> None:
            emit.require(isinstance(value, Tensor | int | float), "it is not a tensor")
            self.narrowing.check(y := prepare(position, emit.as_tensor(value)))
            outputs.append(emit.copy(y) if y.is_constant or y in inputs or y in outputs else y)
            outputs[-1].name = key

        for position, (key, value) in enumerate(() if self.refusals else results):
            self.attempt(key, "", [], partial(output, position, key, value))
        if count := len(self.refusals):
            raise ConversionError(
                f"{count} {'part' if count == 1 else 'parts'} of the model cannot be converted:"
                + "".join(f"\n  {place}: {reason}" for place, reason in self.refusals.items())
            )
        emit.require(outputs, "the model has no outputs")
        return self.finish(inputs, outputs, name)

    def count_node(self) -> None:
        """Note that one of the source's nodes is walked, be it for the first time or again."""
        self._walked_nodes += 1
        self.spend(_COST_OF_ADDED_NODE if self._walked_nodes > self.source_bytes else 1)

    def count_constants(self, tensors: Collection[Tensor]) -> None:
        """Note the constants among `tensors`, each once."""
        for x in tensors:
            if x.stored and x not in self._counted:
                self._counted.add(x)
                self._constant_bytes += x.stored.raw.size
        excess = self._constant_bytes - _GROWTH * self.source_bytes
        what = "the size in bytes that the source's constants expand to"
        current_limits().check("max_decompressed_bytes", excess, what)

    def _append(self, node: Node) -> None:
        self.count_constants(node.inputs)
        super()._append(node)


class PortWalker(Walker):
    """For a format whose reader has all its inputs ready, by name."""

    def __init__(
        self,
        source_bytes: int,
        ports: Mapping[str, Tensor],
        shapes: Mapping[str, Shape] | None,
        allow_custom: bool,
    ) -> None:
        has_float64 = any(x.dtype.name == "float64" for x in ports.values())
        super().__init__(source_bytes, allow_custom, keeps_float64=has_float64)
        declared = [
            (n, partial(Tensor, n, x.shape, computed_as(x.dtype))) for n, x in ports.items()
        ]
        self.inputs = dict(zip(ports, self.entries(declared, shapes), strict=True))


def _custom_attribute(value: Any) -> Any:
    """Numbers, text and lists of numbers as they are, a tensor's bytes, and the rest as JSON."""
    if isinstance(value, Tensor):
        return emit.values(value, "an attribute").tobytes()
    is_flat = isinstance(value, tuple) and all(isinstance(item, int | float) for item in value)
    return value if is_flat or isinstance(value, int | float | str) else json.dumps(value)
