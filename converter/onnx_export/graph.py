"""`OnnxGraph` and `Value`: the ONNX graph that exporters add to, and its tensors.

A .ms image is NHWC and an ONNX one NCHW, so every convolution is written between two transposes.
Each transposed value remembers its source. Transposing it back then costs nothing, an operator
that works element by element is applied to the source instead, and the transposes that nothing
reads in the end are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.inference import element_type, fold, infer
from opulate.kernels.common.checks import checked_axis
from opulate.registry import Quantization, Site, TensorSpec
from opulate.schema.dtypes import FLOAT32, INT64, UNRANKED, Array, DType, Shape

TO_NCHW = (0, 3, 1, 2)
TO_NHWC = (0, 2, 3, 1)

_ELEMENTWISE = frozenset(
    "Abs Add And Cast Ceil Celu Clip Cos DequantizeLinear Div Elu Equal Erf Exp Floor Greater "  # noqa: SIM905
    "GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max "
    "Min Mod Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal Relu Round Selu Sigmoid Sign Sin "
    "Softplus Softsign Sqrt Sub Sum Tanh ThresholdedRelu Where Xor".split()
)


Extent: TypeAlias = "int | Value"
"""A number that is known now, or else an int64 scalar that the graph computes."""


class Packed(NamedTuple):
    """The smaller form in which a float constant is kept."""

    stored: Array
    quant: Quantization | None
    is_qdq: bool = False
    """Whether its readers are quantised too, so that a runtime may compute with the integers."""
    shift: Array | None = None
    """What is added to each channel after scaling."""


@dataclass(eq=False)
class Value:
    """Arithmetic on values adds nodes. `//` truncates, as ONNX does."""

    graph: OnnxGraph = field(repr=False)
    dtype: DType
    dims: Shape | None
    """-1 for a dynamic extent; None if even the rank is dynamic."""
    data: Array | None = field(default=None, repr=False)
    """A constant's values."""
    packed: Packed | None = field(default=None, repr=False)
    transposes: tuple[Value, tuple[int, ...]] | None = field(default=None, repr=False)
    """The value and the permutation of which this is the transpose."""
    real: Value | None = field(default=None, repr=False)
    """What these integers stand for, if their scale exists only at run time."""
    item: Value | None = field(default=None, repr=False)
    """For a tensor list, which ONNX calls a sequence: a stand-in for its items."""
    label: str = ""

    __array_ufunc__ = None  # numpy's operators then defer to these

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise ConversionError("the rank of an input is not known until the model runs")
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and -1 not in self.dims

    @property
    def size(self) -> int:
        """-1 if dynamic."""
        return math.prod(self.shape) if self.is_static else -1

    @property
    def spec(self) -> TensorSpec:
        """For the methods of parameter classes, which can tell little from a dynamic one."""
        return TensorSpec(self.shape, self.dtype, self.data)

    def axis(self, axis: int) -> int:
        return checked_axis(axis, self.ndim)

    def integers(self, name: str) -> list[int]:
        """The elements of an operand that ONNX takes only as a constant."""
        if self.data is None:
            raise ConversionError(f"ONNX needs a constant for {name}, but it comes at run time")
        return [int(item) for item in self.data.flat]

    def integer(self, name: str) -> int:
        (item,) = self.integers(name)
        return item

    def require_static(self, name: str) -> Shape:
        if not self.is_static:
            raise ConversionError(f"{name} must have a fixed shape, found {list(self.shape)}")
        return self.shape

    def __add__(self, other: Any) -> Value:
        return self if _is(other, 0) else self.graph.op("Add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.__add__(other)

    def __sub__(self, other: Any) -> Value:
        return self if _is(other, 0) else self.graph.op("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self if _is(other, 1) else self.graph.op("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.__mul__(other)

    def __truediv__(self, other: Any) -> Value:
        return self if _is(other, 1) else self.graph.op("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.graph.op("Div", other, self)

    __floordiv__ = __truediv__
    __rfloordiv__ = __rtruediv__

    def __neg__(self) -> Value:
        return self.graph.op("Neg", self)

    def __lt__(self, other: Any) -> Value:
        return self.graph.op("Less", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.graph.op("Greater", self, other)


def _is(operand: object, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


class WrittenNode(NamedTuple):
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attrs: Mapping[str, Any]
    origin: str
    """The name of the .ms node that it helps to compute."""
    domain: str = ""


@dataclass
class Region:
    """A graph that is the attribute of an If or a Loop. It may read the values around it."""

    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    nodes: list[WrittenNode] = field(default_factory=list)


class OnnxGraph:
    """Nodes of ONNX's default domain, at opset 18; and those of other domains."""

    site: Site
    """The node being exported. Its shapes may have -1, and its outputs are only as declared."""
    has_shapes: bool
    """Whether a shape rule has given that node's outputs."""

    def __init__(self) -> None:
        self.nodes: list[WrittenNode] = []
        self.origin = ""
        self.domains: dict[str, int] = {}
        """The version of each other domain that is in use."""
        self._transposes: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def constant(self, data: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
        array = np.asarray(data, dtype)
        return Value(self, array.dtype, array.shape, array)

    def op(self, op: str, /, *operands: Any, **attrs: Any) -> Value:
        """Add the ONNX node `op`, and return its output.

        An operand is a `Value`, an array, None for an absent one, a list for an int64 vector, or
        a number, which takes the type of the last `Value`.
        """
        inputs = self._values(operands)
        if op in _ELEMENTWISE and (order := shared_order(inputs)):
            back = inverse(order)
            inputs = [x and self._broadcast_as(x, back) for x in inputs]
            return self.transpose(self._add(op, inputs, 1, attrs)[0], order)
        return self._add(op, inputs, 1, attrs)[0]

    def multi(self, op: str, /, *operands: Any, outputs: int, **attrs: Any) -> list[Value]:
        """As `op`, for a node with any number of outputs."""
        return self._add(op, self._values(operands), outputs, attrs)

    def custom(
        self, domain: str, op: str, /, *operands: Any, domain_version: int = 1, **attrs: Any
    ) -> list[Value]:
        """Add a node of another domain, whose outputs are those of the node being exported."""
        if domain in ("", "ai.onnx"):
            raise ConversionError("`graph.op` adds the nodes of ONNX's default domain")
        if self.domains.setdefault(domain, domain_version) != domain_version:
            raise ConversionError(f"{domain} is already in use at version {self.domains[domain]}")
        outputs = [
            Value(self, FLOAT32 if y.is_quantized else y.dtype, y.shape) for y in self.site.outputs
        ]
        for y in outputs if not self.has_shapes else ():
            y.dims = None if y.dims in ((), (-1,), UNRANKED) else (-1,) * y.ndim
        node = WrittenNode(op, self._values(operands), outputs, attrs, self.origin, domain)
        self.nodes.append(node)
        return outputs

    def declared(
        self, op: str, operands: Sequence[Any], outputs: list[Value], /, **attrs: Any
    ) -> list[Value]:
        """Add a node whose `outputs` the caller has worked out: one on regions or on sequences."""
        self.nodes.append(WrittenNode(op, self._values(operands), outputs, attrs, self.origin))
        return outputs

    @contextmanager
    def region(self, *inputs: Value) -> Iterator[Region]:
        """The nodes that the block adds go into a region, whose outputs it has to set."""
        region, outer = Region(inputs), (self.nodes, self._transposes, self.origin)
        self.nodes, self._transposes = region.nodes, dict(self._transposes)
        try:
            yield region
        finally:
            self.nodes, self._transposes, self.origin = outer

    def branch(self, condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
        """An If between the values that the first of two functions gives, and the second's."""
        regions = []
        for arm in arms:
            with self.region() as region:
                region.outputs = arm()
            regions.append(region)
        then, otherwise = regions
        outputs = list(map(either, then.outputs, otherwise.outputs))
        return self.declared("If", [condition], outputs, then_branch=then, else_branch=otherwise)

    def cast(self, x: Value, dtype: npt.DTypeLike) -> Value:
        target = np.dtype(dtype)
        return x if x.dtype == target else self.op("Cast", x, to=element_type(target))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        x, inner = self.untransposed(x)
        order = tuple(inner[axis] for axis in order)
        if order == tuple(range(x.ndim)) or (x.size == 1 and len(order) == x.ndim):
            return x
        if (x, order) not in self._transposes:
            self._transposes[x, order] = self._transposed(x, order)
        return self._transposes[x, order]

    def untransposed(self, x: Value) -> tuple[Value, tuple[int, ...]]:
        """A source and an order such that `x` is `transpose(source, order)`.

        Axis a of `x` is then axis `order[a]` of the source.
        """
        return x.transposes or (x, tuple(range(x.ndim)))

    def reshape(self, x: Value, shape: Sequence[Extent]) -> Value:
        """One extent may be -1, for the rest. 0 means 0."""
        known = tuple(extent if isinstance(extent, int) else -1 for extent in shape)
        is_constant = all(isinstance(extent, int) for extent in shape)
        if is_constant and known == x.dims and known.count(-1) <= 1:
            return x
        if x.data is not None and is_constant and not x.packed:
            return self.constant(x.data.reshape(known))
        if x.transposes and _keeps_element_order(*x.transposes):
            x = x.transposes[0]
        has_rest = any(isinstance(extent, int) and extent < 0 for extent in shape)
        attrs = {} if has_rest or (is_constant and 0 not in known) else {"allowzero": 1}
        y = self.op("Reshape", x, list(shape), **attrs)
        y.dims = tuple(map(max, y.shape, known))
        return y

    def extent(self, x: Value, axis: int) -> Extent:
        if x.shape[axis] >= 0:
            return x.shape[axis]
        source, order = self.untransposed(x)
        return self.op("Gather", self.op("Shape", source), np.int64(order[axis]))

    def extents(self, x: Value) -> list[Extent]:
        return [self.extent(x, axis) for axis in range(x.ndim)]

    def items(self, x: Value, name: str) -> list[Extent]:
        """The elements of a short integer operand, such as a shape, be it constant or not."""
        if x.data is not None:
            return list(x.integers(name))
        count = math.prod(x.require_static(name))
        flat = self.cast(self.reshape(x, [count]), INT64)
        return [self.op("Gather", flat, np.int64(index)) for index in range(count)]

    def scalar(self, number: Extent, dtype: npt.DTypeLike = INT64) -> Value:
        if isinstance(number, Value):
            return self.cast(self.reshape(number, []), dtype)
        return self.constant(number, dtype)

    def vector(self, items: Sequence[Extent]) -> Value:
        if not any(isinstance(item, Value) for item in items):
            return self.constant(np.array(items, INT64))
        return self.op("Concat", *(self.reshape(self.scalar(i), [1]) for i in items), axis=0)

    def _values(self, operands: Sequence[Any]) -> list[Value | None]:
        types = [x.dtype for x in operands if isinstance(x, Value)]
        return [self._value(x, types[-1] if types else None) for x in operands]

    def _value(self, operand: Any, dtype: DType | None) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, list | tuple):
            return self.vector(operand)
        return self.constant(operand, None if hasattr(operand, "dtype") else dtype)

    def _add(
        self, op: str, inputs: Sequence[Value | None], count: int, attrs: Mapping[str, Any]
    ) -> list[Value]:
        outputs = [Value(self, *found) for found in infer(op, inputs, count, attrs)]
        if (folded := fold(op, inputs, attrs)) is not None:
            return [self.constant(folded.astype(outputs[0].dtype))]
        self.nodes.append(WrittenNode(op, inputs, outputs, attrs, self.origin))
        return outputs

    def _transposed(self, x: Value, order: tuple[int, ...]) -> Value:
        if sorted(order) != list(range(x.ndim)):
            raise ConversionError(f"{list(order)} is no order of the axes of {list(x.shape)}")
        if x.data is None:
            shape = tuple(x.shape[axis] for axis in order)
            if _keeps_element_order(x, order) and shape.count(-1) <= 1 and 0 not in shape:
                y = self.op("Reshape", x, shape)
                y.dims = shape
            else:
                y = self.op("Transpose", x, perm=order)
            y.transposes = x, order
            return y
        y = self.constant(x.data.transpose(order))
        y.label = x.label
        if packed := x.packed:
            quant = packed.quant
            if quant and quant.axis is not None:
                quant = replace(quant, axis=order.index(quant.axis % x.ndim))
            y.packed = packed._replace(stored=packed.stored.transpose(order), quant=quant)
        return y

    def _broadcast_as(self, x: Value, order: tuple[int, ...]) -> Value:
        """`x` as an operand of others that have all the axes, and are transposed by `order`."""
        if x.size == 1:
            return x
        if missing := len(order) - x.ndim:
            x = self.reshape(x, [*[1] * missing, *self.extents(x)])
        return self.transpose(x, order)


def either(a: Value, b: Value) -> Value:
    """A new value that may be `a` or `b`."""
    if a.dtype != b.dtype or a.real or b.real:
        raise ConversionError(f"ONNX cannot join a path that gives {a.dtype} with one of {b.dtype}")
    dims = None
    if a.dims is not None and b.dims is not None and a.ndim == b.ndim:
        dims = tuple(m if m == n else -1 for m, n in zip(a.dims, b.dims, strict=True))
    return Value(a.graph, a.dtype, dims, item=a.item and b.item and either(a.item, b.item))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _keeps_element_order(source: Value, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if source.shape[axis] != 1]
    return moved == sorted(moved)


def shared_order(inputs: Sequence[Value | None]) -> tuple[int, ...] | None:
    """The transposition to put off until after an operator on `inputs`, if that saves any."""
    operands = [x for x in inputs if x]
    if any(x.dims is None for x in operands):
        return None
    rank = max(x.ndim for x in operands)
    orders = {
        x.transposes[1] if x.transposes and x.ndim == rank else None
        for x in operands
        if x.data is None and x.size != 1
    }
    return TO_NHWC if TO_NHWC in orders else orders.pop() if len(orders) == 1 else None
