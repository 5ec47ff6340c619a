"""`Narrowing` of int64 and float64 to a device's 32 bits, and the `Overflows` that it risks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opulate.base.dims import is_static
from opulate.base.errors import ConversionError
from opulate.converter.emit.lists import tensor_list
from opulate.converter.hints import from_hints
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.converter.passes.operands import is_a
from opulate.graph import Model, Node, Tensor
from opulate.graph.control.nodes import ControlNode
from opulate.graph.edit.overflow import can_grow
from opulate.graph.infer.constants import SMALL
from opulate.graph.marks import mark_int64
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.binary import (
    AddNParameter,
    BinaryParameter,
    WhereParameter,
)
from opulate.kernels.operators.creation import RangeParameter
from opulate.kernels.operators.detection import NonMaxSuppressionParameter
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.ranking import ArgExtremeParameter, TopKParameter, UniqueParameter
from opulate.kernels.operators.reduce import CumSumParameter, ReduceParameter
from opulate.kernels.operators.reshape import ShapeParameter
from opulate.kernels.operators.unary import CastParameter, UnaryParameter
from opulate.registry import Primitive
from opulate.schema.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    OBJECT,
    Array,
    DType,
    dtype_of,
    type_id_of,
)

_FLOAT64 = np.dtype(np.float64)

_COPIES = ("Cast", "Abs", "Neg")
_CHOICES = (
    *("Maximum", "Minimum", "Where", "Floor", "Ceil", "Round"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
)
_ROUNDED_ONCE = ("AddFusion", "SubFusion", "Sqrt")

_GIVES_INDICES = ShapeParameter | ArgExtremeParameter | NonMaxSuppressionParameter

_INT32 = 2.0**31
_EXTENT = 2.0**24
"""Taken to bound an open extent, and an index along one."""
_LOGARITHM = 745
"""No finite logarithm of a double is larger."""


@dataclass(frozen=True)
class Narrowing:
    keeps_float64: bool = False

    def type_for(self, dtype: DType) -> DType:
        """The type that stands for `dtype` in the converted model."""
        if dtype.kind not in "biuf" or not issubclass(dtype.type, np.number | np.bool_):
            name = "string" if dtype.kind in "OSU" else dtype.name
            raise ConversionError(f"a .ms model cannot compute with the type {name}")
        if dtype == _FLOAT64 and not self.keeps_float64:
            return FLOAT32
        return INT32 if dtype == INT64 else dtype

    def values(self, data: Array, holder: str) -> Array:
        """`data` in its narrow type, which may cost a float its last digits and no more."""
        with np.errstate(all="ignore"):
            narrow = data.astype(self.type_for(data.dtype), copy=False)
        lost = np.isinf(narrow) != np.isinf(data) if data.dtype.kind == "f" else narrow != data
        if lost.any():
            raise ConversionError(
                f"{holder} holds {data[lost].flat[0]}, which does not fit {narrow.dtype}, "
                f"the type that {data.dtype} narrows to"
            )
        return narrow

    def check(self, tensor: Tensor) -> None:
        is_list = tensor.stored is not None and not tensor.is_constant
        if not is_list and self.type_for(tensor.dtype) != tensor.dtype and tensor.is_constant:
            self._constant(tensor)

    def apply(self, model: Model) -> None:
        for tensor in model.tensors:
            if tensor.is_constant and self.type_for(tensor.dtype) != tensor.dtype:
                narrow = self._constant(tensor)
                tensor.dtype, tensor.stored = narrow.dtype, narrow.stored
            elif tensor.stored is None and tensor.dtype != OBJECT:
                tensor.dtype = self.type_for(tensor.dtype)
        for node in model.nodes:
            if is_a(node, CastParameter):
                node.inputs[1:] = [Tensor.constant([type_id_of(node.outputs[0].dtype)])]
            elif "element_dtype" in node.primitive.attrs:
                self._list_node(node)
        for editor in editors(model, from_hints(model)):
            editor.sweep(_drop_idle_cast)

    def _constant(self, tensor: Tensor) -> Tensor:
        holder = f"the constant {tensor.name!r}" if tensor.name else "a constant"
        return Tensor.of(self.values(np.asarray(tensor.data), holder))

    def _list_node(self, node: Node) -> None:
        attrs = node.primitive.attrs
        dtype = self.type_for(dtype_of(attrs["element_dtype"]))
        node.primitive = Primitive(node.op, {**attrs, "element_dtype": type_id_of(dtype)})
        for tensor in (*node.inputs, *node.outputs):
            if tensor.dtype == OBJECT:
                tensor.stored = tensor_list("", dtype).stored


def _drop_idle_cast(editor: Editor, node: Node) -> Replacement:
    is_idle = is_a(node, CastParameter) and node.inputs[0].dtype == node.outputs[0].dtype
    return node.inputs[0] if is_idle else None


def needs_float64(model: Model) -> bool:
    """Whether float32 in place of the model's doubles could cost more than a result's last digits.

    One operation on numbers that float32 holds exactly is safe. A second may cancel or overflow.
    """
    exact: set[Tensor] = set()
    extents: set[Tensor] = set()
    products: set[Tensor] = set()

    def is_exact(x: Tensor) -> bool:
        if x.is_constant:
            with np.errstate(all="ignore"):
                return np.array_equal(np.asarray(x.data, FLOAT32), np.asarray(x.data))
        return x in exact or np.can_cast(x.dtype, FLOAT32) or (x in extents and x.dtype.kind == "i")

    for node in model.nodes:
        computed = [x for x in node.inputs if not x.is_constant]
        is_extent = is_a(node, ShapeParameter) or extents.issuperset(computed)
        extents.update(node.outputs if is_extent else ())
        if all(tensor.dtype != _FLOAT64 for tensor in (*node.inputs, *node.outputs)):
            continue
        data = [node.inputs[at] for at in node.params.data_inputs(len(node.inputs))]
        is_scaling = node.op in ("MulFusion", "DivFusion")
        is_copy = node.params.only_moves or node.op in _COPIES
        if is_a(node, ShapeParameter) or (is_copy and all(map(is_exact, data))):
            exact.update(node.outputs)
        elif is_copy and node.outputs[0].dtype.kind == "f":
            products.update(node.outputs if products.intersection(data) else ())
        elif is_scaling and is_extent and is_exact(data[0]) and _is_power_of_two(data[1]):
            exact.update(node.outputs)
        elif is_scaling and (is_extent or all(map(is_exact, computed))):
            products.update(node.outputs if len(computed) > 1 and not is_extent else ())
        elif node.op in _CHOICES and all(map(is_exact, data)):
            exact.update(node.outputs)
        elif not (node.op in _ROUNDED_ONCE and all(map(is_exact, data))) and not (
            node.op == "Sqrt" and is_extent
        ):
            return True
    return any(y.dtype == _FLOAT64 for y in products.intersection(model.outputs))


def _is_power_of_two(x: Tensor) -> bool:
    return x.data is not None and bool((np.frexp(np.abs(x.data))[0] == 0.5).all())


class Overflows:
    """Follows how large each tensor's elements can get, to find int64 arithmetic that may wrap."""

    def __init__(self) -> None:
        self._bounds: dict[Tensor, float] = {}
        self._extents: set[Tensor] = set()
        """What is computed from shapes and constants alone."""
        self._risks: set[str] = set()
        """The names of the nodes that may overflow."""
        self._likely: dict[str, str] = {}
        """For the nodes that multiply or add up unbounded data, the source's node."""

    def visit(self, node: Node, *, source: str, is_int64: bool) -> None:
        """`is_int64` is for an importer whose tensors are narrow already."""
        computed = [tensor for tensor in node.inputs if not tensor.is_constant]
        if is_a(node, ShapeParameter) or (
            self._extents.issuperset(computed) and not is_a(node, RangeParameter)
        ):
            self._extents.update(node.outputs)
        is_bounded = node.op == "Log" or all(
            x in self._bounds or x.dtype.kind != "f" for x in computed
        )
        if not is_bounded and all(y.dtype.kind == "f" for y in node.outputs):
            return  # the bulk of any model
        bound = self._result_bound(node)
        if self.may_overflow(node, is_int64=is_int64):
            self._risks.add(node.name)
            data = (x for x in computed if x.dtype.kind == "i" and x not in self._extents)
            is_fed = any(self._bound(x) >= _INT32 for x in data)
            if is_fed and bound > 2 * _INT32:
                self._likely[node.name] = source
        self._bounds.update(dict.fromkeys(node.outputs, bound))
        if is_a(node, TopKParameter) or is_a(node, UniqueParameter):
            self._bounds.update(dict.fromkeys(node.outputs[1:], _EXTENT))

    def may_overflow(self, node: Node, *, is_int64: bool) -> bool:
        is_wide = any(y.dtype == INT64 or (is_int64 and y.dtype == INT32) for y in node.outputs)
        return is_wide and can_grow(node) and self._result_bound(node) >= _INT32

    def mark(self, model: Model) -> None:
        """Have a session check each result that may not fit. Warn of the likely ones."""
        # An extent that only shapes other tensors does fit: no larger tensor could be made.
        data, likely = {y for graph in model.subgraphs for y in graph.outputs}, []
        for node in reversed(model.nodes):
            if self._extents.issuperset(node.outputs) and data.isdisjoint(node.outputs):
                continue
            positions = range(len(node.inputs)) if isinstance(node, ControlNode) else ()
            data.update(node.inputs[at] for at in positions or _data_positions(node))
            if node.name in self._risks:
                mark_int64(node.outputs[0])
                likely += [self._likely[node.name]] if node.name in self._likely else []
        if likely:
            first, *others = dict.fromkeys(reversed(likely))
            more = f" and {len(others)} more" if others else ""
            message = (
                f"int64 arithmetic is done in 32 bits, and may overflow in node {first!r}{more}: "
                "opulate stops a run with a result past 2,147,483,647, but a device wraps it round"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _bound(self, tensor: Tensor) -> float:
        """On the size of its finite elements."""
        dtype = tensor.dtype
        if dtype == BOOL:
            return 1
        if has_scale(tensor) or dtype.kind not in "iuf":
            return math.inf
        if tensor.is_constant and tensor.size <= SMALL:  # weights need not be read
            return float(np.abs(np.asarray(tensor.data, _FLOAT64)).max(initial=0))
        bound = self._bounds.get(tensor, math.inf)
        if dtype.kind == "f":
            return bound
        return min(bound, _INT32 if dtype == INT64 else -np.iinfo(dtype).min or np.iinfo(dtype).max)

    def _result_bound(self, node: Node) -> float:
        params, inputs = node.params, node.inputs
        is_search = isinstance(params, WhereParameter) and len(inputs) == 1
        if is_search or isinstance(params, _GIVES_INDICES):
            return _EXTENT
        bounds = [self._bound(inputs[at]) for at in _data_positions(node)] or [math.inf]
        terms = inputs[0].size if inputs and is_static(inputs[0].shape) else _EXTENT
        match params:
            case BinaryParameter(function="AddFusion" | "SubFusion") | AddNParameter():
                return sum(bounds)
            case BinaryParameter(function="MulFusion"):
                return min(bounds) and math.prod(bounds)
            case BinaryParameter(function="Mod" | "FloorMod"):
                return bounds[1]
            case BinaryParameter(function="DivFusion" | "FloorDiv"):
                return bounds[0] / _least_divisor(inputs[1])
            case BinaryParameter(function="SquaredDifference") | UnaryParameter(op="Square"):
                return sum(bounds) * sum(bounds)
            case UnaryParameter(op="Log"):
                return _LOGARITHM
            case UnaryParameter(op="Ceil" | "Floor" | "Round" | "Sqrt"):
                return bounds[0] + 1
            case ReduceParameter(mode="ReduceSum") | CumSumParameter():
                return terms and bounds[0] * terms
            case MatMulParameter():
                return min(bounds) and math.prod(bounds) * terms
            case (
                BinaryParameter(function="Maximum" | "Minimum")
                | UnaryParameter(op="Abs" | "Neg")
                | ReduceParameter(mode="ReduceMax" | "ReduceMin" | "ReduceMean")
                | CastParameter()
                | RangeParameter()
                | WhereParameter()
            ):
                return max(bounds)
        return max(bounds) if params.only_moves and not can_grow(node) else math.inf


def _data_positions(node: Node) -> Sequence[int]:
    return node.params.data_inputs(len(node.inputs))


def _least_divisor(x: Tensor) -> float:
    """The size of the element of `x` that is nearest to 0, or as good as nothing."""
    if x.is_constant and x.size <= SMALL and not has_scale(x):
        return float(np.abs(np.asarray(x.data, _FLOAT64)).min(initial=math.inf)) or math.ulp(0)
    return 1 if x.dtype.kind in "iu" and not has_scale(x) else math.ulp(0)
