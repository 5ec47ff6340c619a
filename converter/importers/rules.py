"""`Rules`: for one source format, the function that converts each operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opulate.base.errors import ConversionError, PluginError
from opulate.converter import emit
from opulate.graph import Tensor
from opulate.graph.edit.emit import Operand
from opulate.registry.table import BUILT_IN, Table, owner_of

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(eq=False)
class SourceNode:
    """The source's node that a rule is converting."""

    op: str
    name: str

    def add(self, op: str, /, *inputs: Operand, **attrs: Any) -> Tensor:
        """Add a .ms node and return its output. Operands that are not tensors become constants."""
        return emit.add(op, *inputs, **attrs)

    def add_multi(self, op: str, /, *inputs: Operand, outputs: int, **attrs: Any) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        return emit.add_multi(op, *inputs, outputs=outputs, **attrs)


class Rule:
    """A function whose signature says which inputs and attributes it understands.

    A plugin's takes a `SourceNode`, then the inputs, then the attributes as keywords. A format's
    own rules may be `terse`: they take no node, are told the operator if they have a parameter
    `op`, and get any parameter from an attribute, since releases move those to inputs and back.
    """

    def __init__(self, function: Callable[..., Any], rules: Rules, owner: str) -> None:
        self.function, self.rules, self.owner = function, rules, owner
        self.is_terse = rules.terse and self.owner == BUILT_IN

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[not self.is_terse :])

    @cached_property
    def _kinds(self) -> set[object]:
        return {parameter.kind for parameter in self.parameters.values()}

    def __call__(self, node: SourceNode, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        places = [p for p in self.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if len(inputs) > len(places) and inspect.Parameter.VAR_POSITIONAL not in self._kinds:
            raise ConversionError(f"expected at most {len(places)} inputs, found {len(inputs)}")
        named = self._named(
            node.op, {**attrs, "op": node.op} if self.is_terse else attrs, places[: len(inputs)]
        )
        for position, parameter in enumerate(places):
            is_given = position < len(inputs) and (self.is_terse or inputs[position] is not None)
            if not (is_given or parameter.name in named) and parameter.default is parameter.empty:
                raise ConversionError(f"input {position} ({parameter.name}) is missing")
        for name, p in self.parameters.items():
            if p.kind is p.KEYWORD_ONLY and p.default is p.empty and name not in named:
                raise ConversionError(f"the attribute {name!r} is missing")
        return self.function(*[node] * (not self.is_terse), *inputs, **named)

    def _named(
        self, op: str, attrs: Mapping[str, Any], given: Sequence[inspect.Parameter]
    ) -> dict[str, Any]:
        """The attributes that it takes. Any other that could change the result is refused."""
        named = {}
        for key, value in sorted(attrs.items()):
            # ONNX spells a few attributes in camel case, such as transA.
            parameter = self.parameters.get(key) or self.parameters.get(key.lower())
            if parameter and parameter.kind is parameter.KEYWORD_ONLY:
                named[parameter.name] = value
            elif parameter and self.is_terse and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                named |= {} if parameter in given else {parameter.name: value}
            elif key in self.rules.assumed and (self.is_terse or not self._takes_all):
                emit.one_of(key, value, *self.rules.assumed[key])
            elif self._takes_all:
                named[key] = value
            elif not self.rules.ignores(op, key, value):
                raise ConversionError(f"the attribute {key!r} is not supported")
        return named

    @property
    def _takes_all(self) -> bool:
        return inspect.Parameter.VAR_KEYWORD in self._kinds


class Rules:
    def __init__(
        self,
        source_format: str,
        *,
        terse: bool = False,
        assumed: Mapping[str, Sequence[Any]] | None = None,
        ignored: Mapping[str, str] | None = None,
    ) -> None:
        """The last two are about the attributes that a rule does not take.

        `assumed` has the only values that such an attribute may have. `ignored` lists, for some
        operators or under "" for all, those that have no bearing on the result.
        """
        self.table: Table[str, Rule] = Table(f"importer from {source_format}")
        self.terse, self.assumed = terse, assumed or {}
        pairs = (ignored or {}).items()
        self._ignored = {
            (op, key) for ops, keys in pairs for op in ops.split() or [""] for key in keys.split()
        }

    def __call__(self, *ops: str, override: bool = False, yields: bool = False) -> Callable[[F], F]:
        """A rule that `yields` gives way to a plugin's, as if that had `override`."""
        if not ops or not all(isinstance(op, str) for op in ops):
            raise PluginError(
                f"an {self.table.kind} is registered by operator names, such as 'Relu'"
            )

        def register(function: F) -> F:
            rule = Rule(function, self, owner_of(Rules))  # the caller's, even of `operator.add`
            for op in ops:
                self.table.add(
                    op, rule, source=Rules, label=op, override=override, is_implied=yields
                )
            return function

        return register

    def add(self, rules: Mapping[str, Callable[..., Any]], *, yields: bool = False) -> None:
        """A key may name several operators, with spaces between."""
        for ops, rule in rules.items():
            self(*ops.split(), yields=yields)(rule)

    def get(self, op: str) -> Rule | None:
        entry = self.table.get(op)
        return entry.value if entry else None

    def ignores(self, op: str, key: str, value: object) -> bool:
        is_listed = not self._ignored.isdisjoint([("", key), (op, key)])
        return is_listed or (self.terse and (key == "op" or is_remark(key, value)))


def is_remark(key: str, value: object) -> bool:
    """Whether an attribute is private, or only names or types tensors that speak for themselves."""
    items = value if isinstance(value, tuple) else (value,)
    is_type = any(isinstance(item, np.dtype) for item in items)
    return is_type or value is None or key.startswith("_") or key in ("input_names", "output_names")
