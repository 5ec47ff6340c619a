"""`Emitter`: the one way to add nodes, for `Builder`, importers, passes and device rules alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from opulate.base.dims import is_static
from opulate.base.errors import LimitError, located
from opulate.base.limits import how_to_set
from opulate.graph.arithmetic import ACTIVE
from opulate.graph.defaults import with_defaults
from opulate.graph.infer.constants import Constants, evaluated
from opulate.graph.infer.inference import Inference, declared_spec, hint_of, more_exact, opened
from opulate.graph.node import Node
from opulate.graph.structure import WRITTEN_VERSION
from opulate.graph.tensor import Tensor, fitted, has_scale, narrowed
from opulate.graph.weights.storage import as_storable
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import check_input_count, find_kernel
from opulate.schema.dtypes import FLOAT32, OBJECT, UNRANKED, Array, DType, Shape, computed_as

Operand: TypeAlias = Tensor | npt.ArrayLike

_MOST_FOLDED = 1 << 18
"""Elements. Past this, a result that outgrows its operands is cheaper to compute than to ship."""


class Emitter:
    """Adds nodes, checks each by its shape rule, and writes what that finds into its outputs.

    A node whose results are known is left out, and constants are returned in their place.

    >>> graph = Emitter()
    >>> with graph.active():
    ...     x = graph.input(Tensor("x", (-1, 6)))
    ...     width = graph.add("Gather", graph.add("Shape", x), 1, 0)
    ...     (width * 2).data, graph.spec(graph.add("Reshape", x, [-1, 3])).shape
    (array(12, dtype=int32), (2*x_dim0, 3))
    """

    def __init__(self, inference: Inference | None = None, *, budget: float = math.inf) -> None:
        constants = Constants(WRITTEN_VERSION, decodes_weights=False)
        self.inference = inference or Inference(constants, trusts_hints=True)
        self.steps: list[Node] = []
        """The nodes of the current block."""
        self.label = ""
        """What new nodes are named after."""
        self._budget, self._spent = budget, 0
        self._uses: Counter[str] = Counter()
        self._hints: dict[Tensor, tuple[Any, ...]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, arithmetic on tensors adds its nodes here."""
        token = ACTIVE.set(self)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            ACTIVE.reset(token)

    @contextmanager
    def block(self) -> Iterator[list[Node]]:
        """Gather the block's steps in a list of their own."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def input(self, tensor: Tensor) -> Tensor:
        self.inference.add_input(tensor, tensor.name or "input")
        self._remember([tensor])
        return tensor

    def add(self, op: str, /, *inputs: Operand, **attrs: Any) -> Tensor:
        """Add a node and return its output. Operands that are not tensors become constants."""
        return self.add_multi(op, *inputs, outputs=1, **attrs)[0]

    def add_multi(self, op: str, /, *inputs: Operand, outputs: int, **attrs: Any) -> list[Tensor]:
        """As `add`, for a node with any number of outputs."""
        node = make_node(op, inputs, [], attrs, self.fresh_name(op), names_constants=False)
        node.outputs = [self._result(node) for _ in range(outputs)]
        return self.insert(node)

    def insert(self, node: Node, *, folds: bool = True) -> list[Tensor]:
        """Add a node that is already made, and return its outputs or their values."""
        self.spend(1)
        for tensor in node.inputs:
            self.spec(tensor)
        self.inference.visit(node)
        if node in self.inference.faults:
            raise self.inference.faults.pop(node)
        if folds and (constants := self.fold(node)):
            self.inference.forget(node)
            return constants
        self.inference.annotate(node.outputs)
        self._remember(node.outputs)
        self._append(node)
        return list(node.outputs)

    def apply(self, op: str, *operands: Operand) -> Tensor:
        """An element-wise `op`, in which plain numbers take the type of the tensors."""
        return self.add(op, *alike(*operands))

    def spec(self, tensor: Tensor) -> TensorSpec:
        """What is known of `tensor`, allowing for what the caller has since declared of it."""
        shape, *labels = self._hints.get(tensor) or _declaration(tensor)
        if (shape, *labels) != _declaration(tensor):
            known = self.inference.specs[tensor].shape
            known = known if shape == tensor.shape else opened(tensor.shape)
            self.inference.specs[tensor] = declared_spec(tensor, known)
            self._remember([tensor])
        return self.inference.spec(tensor)

    def declare(self, tensor: Tensor, shape: Shape) -> Tensor:
        """State what no rule can tell of the shape of `tensor`. Its extents may be `Dim`s."""
        if not tensor.is_constant:
            spec = self.spec(tensor)
            spec = self.inference.specs[tensor] = spec.with_shape(
                more_exact(spec.shape, opened(shape))
            )
            tensor.shape = hint_of(spec.shape)
            self._remember([tensor])
        return tensor

    def fold(self, node: Node) -> list[Tensor] | None:
        """Constants with the values of the outputs of `node`, if those are known or worth it."""
        site = self.inference.sites.get(node)
        if site is None or not site.params.is_foldable:
            return None
        if not all(is_static(spec.shape) and spec.dtype != OBJECT for spec in site.outputs):
            return None
        values: list[Any] = [_known_value(spec) for spec in site.outputs]
        data = [node.inputs[at] for at in site.params.data_inputs(len(node.inputs))]
        if site.params.only_moves and len(data) == 1 and _keeps_storage(data[0], node.outputs):
            moved = self._evaluate(node, site, stored=data[0]) or ()
            twins = [Tensor.of(value, quant=data[0].quant) for value in moved]
            if len(twins) == 1 and twins[0].size == data[0].size:
                twins[0].name = data[0].name  # it is the same weight, in another layout
            return twins or None
        reads_only_shapes = not any(tensor.is_constant for tensor in node.inputs)
        if any(map(has_scale, node.outputs if reads_only_shapes else node.inputs + node.outputs)):
            return None  # the weights would grow fourfold
        if any(value is None for value in values):
            values = self._evaluate(node, site) or []
        is_half = any(tensor.dtype == np.float16 for tensor in node.inputs)
        return [Tensor.of(_halved(value) if is_half else value) for value in values]

    def spend(self, operations: int) -> None:
        """Count against the budget: a small source can unroll into any number of nodes."""
        self._spent += operations
        if self._spent > self._budget:
            raise LimitError(
                f"the model expands to over {self._budget:,} operations; "
                f"to raise that limit, {how_to_set('max_operations', 'N')}"
            )

    def fresh_name(self, op: str = "") -> str:
        """A name for a node that stands for `label`, or helps to."""
        count = self._uses[self.label]
        self._uses[self.label] += 1
        return f"{self.label}#{count}" if count else self.label

    def _evaluate(self, node: Node, site: Site, stored: Tensor | None = None) -> list[Any] | None:
        """The outputs' values, if the inputs all have some. `stored` is read as it is stored."""
        sizes = {tensor: spec.size for tensor, spec in zip(node.inputs, site.inputs, strict=True)}
        if not all(t.is_constant or _known_value(self.spec(t)) is not None for t in node.inputs):
            return None
        if sum(spec.size for spec in site.outputs) > max(_MOST_FOLDED, sum(sizes.values())):
            return None
        if find_kernel(site.params) is None:
            return None
        specs = {t: self.spec(t) for t in node.inputs if not t.is_constant}
        specs = {t: spec.with_value(_known_value(spec)) for t, spec in specs.items()}
        specs |= {stored: TensorSpec.of(stored.data)} if stored else {}
        # Decoded afresh, so that no weight is held on to once it has been folded.
        site = Inference(Constants(self.inference.constants.version), specs).site(node)
        outputs = evaluated(replace(site, is_quantized=False) if stored else site)
        return None if outputs is None else [spec.value for spec in outputs]

    def _result(self, node: Node) -> Tensor:
        """An output, with the type that it is taken to have if no rule can tell."""
        return Tensor("", UNRANKED, data_type(node))

    def _append(self, node: Node) -> None:
        self.steps.append(node)

    def _remember(self, tensors: Iterable[Tensor]) -> None:
        self._hints.update({t: _declaration(t) for t in tensors})


def _declaration(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.quant, tensor.format


def _known_value(spec: TensorSpec) -> Array | None:
    is_empty = is_static(spec.shape) and 0 in spec.shape
    return np.zeros(spec.shape, spec.dtype) if is_empty else spec.value


def _keeps_storage(x: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether `x` is a constant that can be moved as it is stored, with its scales."""
    if not x.is_constant or x.stored is None or x.stored.clusters is not None:
        return False
    return not has_scale(x) or (len(x.quant) == 1 and all(y.quant == x.quant for y in results))


def _halved(values: Array) -> Array:
    """float16 again, if that loses nothing."""
    half = values.astype(np.float16) if values.dtype == FLOAT32 else values
    return half if np.array_equal(half, values) else values


def real_type(tensor: Tensor) -> DType:
    """The type of the numbers that `tensor` stands for."""
    return FLOAT32 if has_scale(tensor) else computed_as(tensor.dtype)


def data_type(node: Node) -> DType:
    """The type of the numbers that `node` works on."""
    positions = node.params.data_inputs(len(node.inputs))
    return real_type(node.inputs[positions[0]]) if positions else FLOAT32


def alike(*operands: Operand) -> list[Tensor]:
    """`operands` as tensors. Numbers take the type of the first tensor, unless it cuts them."""
    beside = next((real_type(x) for x in operands if isinstance(x, Tensor)), None)

    def constant(values: npt.ArrayLike) -> Tensor:
        given = np.asarray(values)
        with np.errstate(all="ignore"):
            typed = narrowed(given) if beside is None else given.astype(beside)
        is_kept = typed.dtype.kind == "f" or np.array_equal(typed, given)
        return Tensor.of(typed.copy() if is_kept else narrowed(given).copy())

    return [x if isinstance(x, Tensor) else constant(x) for x in operands]


def make_node(
    op: str,
    operands: Sequence[Operand],
    outputs: Sequence[Tensor],
    attrs: Mapping[str, Any],
    name: str,
    *,
    names_constants: bool = True,
) -> Node:
    """A node with valid parameters, from as little as a person would write."""
    with located(f"node {name!r}"):
        arrays = {i: as_storable(x) for i, x in enumerate(operands) if not isinstance(x, Tensor)}
        shapes = [arrays[i].shape if i in arrays else x.shape for i, x in enumerate(operands)]  # type: ignore[union-attr]
        node = Node(op, [], outputs, with_defaults(op, attrs, shapes), name=name)
    params = node.params
    with located(node):
        check_input_count(params, len(operands))
    tensors = [x for x in operands if isinstance(x, Tensor)]
    data = params.data_inputs(len(operands))
    beside = next((operands[i] for i in data if i not in arrays), None)
    for position, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            array = _typed(operand, arrays[position], tensors, beside if position in data else None)
            operand = Tensor.constant(array, f"{name}_in{position}" * names_constants)
        node.inputs.append(operand)
    return node


def _typed(given: npt.ArrayLike, array: Array, tensors: Sequence[Tensor], beside: Any) -> Array:
    """Python's numbers and numpy's 64-bit defaults, in a type that suits the node and a device."""
    if hasattr(given, "dtype") and (
        array.itemsize != 8 or any(tensor.dtype == array.dtype for tensor in tensors)
    ):
        return array
    if beside and not has_scale(beside):
        same = fitted(np.asarray(given), beside.dtype)
        if same.dtype == beside.dtype:
            return same
    return narrowed(array)
