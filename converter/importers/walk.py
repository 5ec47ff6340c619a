"""What the MindIR, TensorFlow and Caffe importers share: a table of rules, and a walk's records."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opulate.base.errors import (
    ConversionError,
    InputError,
    LimitError,
    ModelError,
    OpulateError,
)
from opulate.converter import emit
from opulate.converter.emit import structures
from opulate.converter.importers.budget import BudgetedGraph, check_nesting
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.refusals import Refusals
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, INT64, UNRANKED, DType, Shape, computed_as

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

_REMARKS = ("input_names", "output_names", "_class", "_output_shapes")


class Rules(dict[str, Rule]):
    """A function for each operator. It takes the inputs in order, then attributes by name."""

    def __init__(self, **assumed: Sequence[Any]) -> None:
        """`assumed` has the only values that an attribute may have if a rule does not take it."""
        self.assumed = assumed

    def __call__(self, *ops: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register

    def add(self, rules: Mapping[str, Rule]) -> None:
        """A key may name several operators, with spaces between."""
        for ops, rule in rules.items():
            self(*ops.split())(rule)

    def apply(self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """A rule that has the parameter `op` is told which operator it serves."""
        signature, attrs = inspect.signature(self[op]), {**attrs, "op": op}
        names = signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())
        for key in sorted(attrs.keys() & self.assumed.keys() - names.keys()):
            emit.one_of(key, attrs[key], *self.assumed[key])
        try:
            given = signature.bind_partial(*inputs).arguments
            named = {k: v for k, v in attrs.items() if k not in given and (takes_all or k in names)}
            signature.bind(*inputs, **named)
        except TypeError as error:
            raise ConversionError(f"its {len(inputs)} inputs do not fit it: {error}") from None
        return self[op](*inputs, **named)


class Walk(BudgetedGraph):
    """Converts node after node. After a refusal it goes on with stand-ins, to judge the rest."""

    def __init__(
        self,
        rules: Rules,
        source_bytes: int,
        ports: Mapping[str, Tensor],
        shapes: Mapping[str, Shape] | None,
        allow_custom: bool,
    ) -> None:
        """`ports` are the inputs as the file declares them, and `shapes` the caller's for them."""
        has_float64 = any(x.dtype.name == "float64" for x in ports.values())
        super().__init__(source_bytes, keeps_float64=has_float64)
        self.rules, self.allow_custom = rules, allow_custom
        self.refusals = Refusals()
        self._depth = 0
        if unknown := (shapes or {}).keys() - ports.keys():
            listed = ", ".join(map(repr, ports))
            raise InputError(f"the model has no input {min(unknown)!r}; it has {listed}")
        self.inputs = {n: self._entry(n, x, (shapes or {}).get(n)) for n, x in ports.items()}

    def attempt(self, name: str, op: str, inputs: Sequence[Any], convert: Callable[[], Any]) -> Any:
        """What `convert` makes of a node, or else a stand-in for all its results."""
        tensors, refused = structures.tensors_in(inputs), len(self.refusals)
        outer, self.label = self.label, name
        self.computes_in_int64 = any(x.dtype == INT64 and not x.is_constant for x in tensors)
        self.count_nodes()
        self._depth += 1
        failure = None
        try:
            check_nesting(self._depth)
            result = convert()
        except (LimitError, MemoryError, RecursionError):
            raise
        except OpulateError as error:
            failure = error
        except Exception as error:  # a file can give a rule any value in any place
            failure = ModelError(f"it is malformed: {type(error).__name__}: {error}")
        finally:
            self.label, self._depth = outer, self._depth - 1
        follows = self.refusals.affect(tensors, refused)
        if failure:
            self.refusals.add(name, op, failure, is_affected=follows)
            return self.stand_in()
        self.count_constants(results := structures.tensors_in(result))
        if follows:
            self.refusals.stand_ins.update(y for y in results if not y.is_constant)
        return result

    def operator(self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if op in self.rules:
            return self.rules.apply(op, inputs, attrs)
        emit.require(
            self.allow_custom,
            f"there is no importer for {op}; "
            "allow_custom (--allow-custom) keeps it as a Custom node",
        )
        tensors = list(map(emit.as_tensor, inputs))
        plain = {k: _custom_attribute(v) for k, v in attrs.items() if not _is_remark(k, v)}
        y = Tensor("", UNRANKED, computed_as(tensors[0].dtype) if tensors else FLOAT32)
        return self.add_custom(f"Custom:{op}", tensors, plain, [y])[0]

    def stand_in(self, dtype: DType = FLOAT32) -> Tensor:
        tensor = Tensor("", UNRANKED, dtype)
        self.refusals.stand_ins.add(tensor)
        return tensor

    def loop(self, test: Rule, body: Rule, initial: Sequence[Any]) -> Any:
        """As `structures.loop`. Only the last walk of the body, the loosest, can refuse."""
        earlier = dict(self.refusals)

        def turn(*state: Any) -> Any:
            self.refusals.clear()
            self.refusals.update(earlier)
            return body(*state)

        return structures.loop(test, turn, initial)

    def close(self, results: Sequence[tuple[str, Any]], name: str = "") -> Imported:
        """The model with these outputs, or the error that lists every refusal."""
        inputs, outputs = list(self.inputs.values()), list[Tensor]()

        def output(key: str, value: Any) -> None:
            emit.require(isinstance(value, Tensor | int | float), "it is not a tensor")
            y = emit.as_tensor(value)
            outputs.append(emit.copy(y) if y.is_constant or y in inputs or y in outputs else y)
            outputs[-1].name = key

        for key, value in () if self.refusals else results:
            self.attempt(key, "output", [], lambda: output(key, value))  # noqa: B023 (called here)
        self.refusals.raise_if_any()
        emit.require(outputs, "the model has no outputs")
        return self.finish(inputs, outputs, name)

    def _entry(self, name: str, port: Tensor, given: Shape | None) -> Tensor:
        if given is not None and port.shape != UNRANKED and len(given) != port.ndim:
            raise InputError(
                f"input {name!r} has the shape {list(port.shape)}, so it cannot take {list(given)}"
            )
        shape = port.shape if given is None else tuple(max(extent, -1) for extent in given)
        try:
            emit.require(
                shape != UNRANKED, "it has no declared shape; give one in the input shapes"
            )
            self.narrowing.check(port)
        except ConversionError as error:
            self.refusals[f"input {name!r}"] = str(error)
            return self.stand_in()
        return self.input(Tensor(name, shape, computed_as(port.dtype)))


def _is_remark(key: str, value: object) -> bool:
    """Whether an attribute only names or types a node's tensors, which speak for themselves."""
    items = value if isinstance(value, tuple) else (value,)
    is_type = any(isinstance(item, np.dtype) for item in items)
    return is_type or value is None or key in _REMARKS


def _custom_attribute(value: Any) -> Any:
    """Numbers, text and lists of numbers as they are, a tensor's bytes, and the rest as JSON."""
    if isinstance(value, Tensor):
        return emit.values(value, "an attribute").tobytes()
    is_flat = isinstance(value, tuple) and all(isinstance(item, int | float) for item in value)
    return value if is_flat or isinstance(value, int | float | str) else json.dumps(value)
