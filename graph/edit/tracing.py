"""Calling a lowering on stand-ins for a node's inputs: for its shapes, its values or its nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from opulate.base.dims import JUDGE, Dim, Undecided, is_same, is_static
from opulate.base.errors import KernelError
from opulate.graph.edit.emit import Emitter, Operand, real_type
from opulate.graph.infer.constants import Constants, constant_output, evaluated
from opulate.graph.infer.inference import Inference
from opulate.graph.node import Node
from opulate.graph.structure import WRITTEN_VERSION
from opulate.graph.tensor import Tensor
from opulate.registry import Site, TensorSpec, ValueNeeded
from opulate.registry.lowering import Implied
from opulate.registry.signature import OperatorFunction
from opulate.schema.dtypes import INT32, UNRANKED, type_id_of

_DEEPEST = 16
_FUNCTIONS = {"//": "FloorDiv", "min": "Minimum", "max": "Maximum"}

_depth: ContextVar[int] = ContextVar("depth", default=0)


@contextmanager
def nested() -> Iterator[None]:
    """Around the work on one lowering, whose nodes may have lowerings in turn."""
    if _depth.get() == _DEEPEST:
        raise RecursionError("a lowering adds the operator that it lowers")
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


class Trace(Emitter):
    """The `graph` of a lowering. Its tensors state an open extent as a `Dim`, never as -1.

    An operand may hold such extents. With `measures`, nodes are added that compute them.
    """

    def __init__(self, label: str, *, measures: bool = False) -> None:
        super().__init__()
        self.label, self.measures = label, measures

    def stand_in(self, spec: TensorSpec) -> Tensor:
        if isinstance(spec.value, np.ndarray):
            tensor = Tensor.of(spec.value)
            tensor.format = spec.format
            return tensor
        tensor = Tensor(dtype=spec.dtype, format=spec.format)
        self.inference.specs[tensor] = spec
        return self._with_extents(tensor)

    def call(
        self, lowering: OperatorFunction, site: Site, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        with self.active():
            returned = lowering(site, [self, *inputs])
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(result, Tensor) for result in results):
            raise KernelError(
                f"it must return the tensor that `graph.add` or arithmetic gives, or a list of "
                f"them, but returned {type(returned).__name__}"
            )
        return results

    def add_multi(self, op: str, /, *inputs: Operand, outputs: int, **attrs: Any) -> list[Tensor]:
        return super().add_multi(op, *map(self._operand, inputs), outputs=outputs, **attrs)

    def apply(self, op: str, *operands: Operand) -> Tensor:
        beside = next((real_type(x) for x in operands if isinstance(x, Tensor)), INT32)

        def typed(operand: Operand) -> Operand:
            measured = self._operand(operand)
            is_ready = measured is operand or beside == INT32
            return measured if is_ready else self.add("Cast", measured, type_id_of(beside))

        return super().apply(op, *map(typed, operands))

    def insert(self, node: Node, *, folds: bool = True) -> list[Tensor]:
        return [self._with_extents(tensor) for tensor in super().insert(node, folds=folds)]

    def fresh_name(self, op: str = "") -> str:
        return f"{self.label}/{op.removeprefix('Custom:')}_{len(self.steps)}"

    def _with_extents(self, tensor: Tensor) -> Tensor:
        if not tensor.is_constant:
            tensor.shape = self.inference.specs[tensor].shape
            self._remember([tensor])
        return tensor

    def _operand(self, operand: Any) -> Any:
        """`operand`, as a tensor if it is an open extent or a list with one."""
        items = operand if isinstance(operand, list | tuple) else [operand]
        if not any(isinstance(item, Dim) for item in items):
            return operand
        if not self.measures:
            return self.stand_in(TensorSpec(np.shape(operand), INT32).holding(operand))
        pieces = [self._measured(item) for item in items]
        if items is operand:
            return self.add("Concat", *pieces, axis=0)
        return self.add("Squeeze", pieces[0], axis=[0])

    def _measured(self, extent: int) -> Tensor:
        """`extent`, as a tensor of one element."""
        if not isinstance(extent, Dim):
            return Tensor.constant(np.array([extent], INT32))
        for tensor, spec in list(self.inference.specs.items()):
            for axis, other in enumerate(spec.shape):
                if is_same([extent], [other]):
                    return self.add("Gather", self.add("Shape", tensor), [axis], 0)
        first, *others = [
            math.prod(map(self._variable, monomial), start=self._measured(coefficient))
            for monomial, coefficient in extent.terms
        ]
        return sum(others, start=first)

    def _variable(self, variable: Any) -> Any:
        for spec in list(self.inference.specs.values()):
            for extent in spec.shape:
                if isinstance(extent, Dim) and extent.terms == (((variable,), 1),):
                    return self._measured(extent)
        if not variable.operands or variable.name not in _FUNCTIONS:
            raise Undecided(f"no tensor has the extent {variable}")
        result, *others = map(self._measured, variable.operands)
        for other in others:
            result = self.add(_FUNCTIONS[variable.name], result, other)
        return result


def _shapes(lowering: OperatorFunction, site: Site, specs: Sequence[TensorSpec]) -> Any:
    graph = Trace(site.name)
    try:
        with nested():
            results = graph.call(lowering, site, list(map(graph.stand_in, specs)))
    except (AttributeError, TypeError):
        # Ahead of a run, a large weight has no `data`. Any other cause will show again then.
        if any(spec.value is None for spec in specs):
            raise ValueNeeded from None
        raise
    found = [graph.spec(result) for result in results]
    if not graph.inference.guessed.isdisjoint(results) or any(s.shape == UNRANKED for s in found):
        raise ValueNeeded
    if JUDGE.get() is None and not all(is_static(spec.shape) for spec in found):
        raise ValueNeeded  # an extent depends on data, and a run has to wait for it
    return [spec.like() for spec in found]


def _values(lowering: OperatorFunction, site: Site, arrays: Sequence[Any]) -> Any:
    graph, inference = Trace(site.name), Inference(Constants(WRITTEN_VERSION))
    formats = itertools.chain((spec.format for spec in site.inputs), itertools.repeat("NHWC"))
    specs = [TensorSpec(x.shape, x.dtype, x, format=next(formats)) for x in arrays]
    with nested():
        results = graph.call(lowering, site, list(map(graph.stand_in, specs)))
        for node in graph.steps:  # those that were too large to fold, or are random
            outputs = evaluated(inference.site(node))
            if outputs is None:
                raise KernelError("a lowering cannot hold control flow or lists", at=node)
            inference.specs.update(zip(node.outputs, outputs, strict=True))
    return [(inference.specs.get(y) or constant_output(y)).value for y in results]


Implied.follow.update(shapes=_shapes, values=_values)
