"""A GraphDef's messages, as graphs of nodes with plain attributes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opulate.converter.protobuf import Message, Messages, array_of, declared_shape
from opulate.converter.walking import Rules
from opulate.graph import Tensor
from opulate.schema.dtypes import OBJECT, UNRANKED, DType, Shape
from opulate.schema.errors import ConversionError, FormatError
from opulate.schema.limits import current_limits

RULES = Rules()

MESSAGES = Messages(
    "TensorFlow",
    Graph="Node* nodes 1, Library library 2",
    Library="Function* functions 1",
    Function="Signature signature 1, Node* nodes 3, Result* results 4",
    Signature="string name 1, Named* inputs 2, Named* outputs 3",
    Named="string name 1",
    Result="string key 1, string value 2",
    Node="string name 1, string op 2, string* inputs 3, Attribute* attributes 5",
    Attribute="string key 1, Value value 2",
    Value="""List list 1, bytes s 2, int64 i 3, float f 4, bool b 5, int32 type 6, Shape shape 7,
        Tensor tensor 8, Named func 10""",
    List="""bytes* s 2, int64* i 3, float* f 4, bool* b 5, int32* type 6, Shape* shape 7,
        Named* func 9""",
    Shape="Axis* axes 2, bool unknown_rank 3",
    Axis="int64 size 1",
    Tensor="""int32 dtype 1, Shape shape 2, bytes content 4, float* floats 5, double* doubles 6,
        int32* ints 7, int64* longs 10, bool* bools 11, int32* halves 13, uint32* uints 16,
        uint64* ulongs 17""",
)

_DTYPES = dict(
    enumerate("f4 f8 i4 u1 i2 i1 O c8 i8 ? i1 u1 i4 bfloat16 i2 u2 u2 c16 f2 O O u4 u8".split(), 1)  # noqa: SIM905
)

_OUTPUTS = {
    "TopKV2": ("values", "indices"),
    "Unique": ("y", "idx"),
    "RaggedRange": ("rt_nested_splits", "rt_dense_values"),
    "SparseReshape": ("output_indices", "output_shape"),
    "SparseFillEmptyRows": (
        "output_indices",
        "output_values",
        "empty_row_indicator",
        "reverse_index_map",
    ),
    "Switch": ("output_false", "output_true"),
    "Merge": ("output", "value_index"),
    "TensorArrayV3": ("handle", "flow"),
    "NonMaxSuppressionV4": ("selected_indices", "valid_outputs"),
    "NonMaxSuppressionV5": ("selected_indices", "selected_scores", "valid_outputs"),
    "TensorListConcatV2": ("tensor", "lengths"),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), ("y",)),
}
"""Inside a function, an output goes by its name. Other operators have one, perhaps a list."""


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: list[Ref]
    after: list[str]
    """The nodes that have to run first."""
    proto: Message

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        return {a.key: _value(a.value) for a in self.proto.attributes}


class Graph:
    """The main graph, or a function's body."""

    def __init__(self, protos: Iterable[Message]) -> None:
        self.nodes: dict[str, Node] = {}
        for proto in protos:
            if proto.name in self.nodes:
                raise FormatError(f"two nodes have the name {proto.name!r}")
            after = [text[1:] for text in proto.inputs if text.startswith("^")]
            self.nodes[proto.name] = Node(proto.name, proto.op, [], after, proto)
        for node in self.nodes.values():
            node.inputs = [self.ref(text) for text in node.proto.inputs if not text.startswith("^")]

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise FormatError(f"a node reads {name!r}, which the graph lacks")
        return self.nodes[name]

    def ref(self, text: str) -> Ref:
        """`node`, `node:1`, or in a function `node:output_name:1`."""
        name, *rest = text.split(":")
        if rest and not (rest[-1].isdecimal() and len(rest[-1]) < 10):
            raise FormatError(f"{text!r} is no name of a tensor")
        names = _OUTPUTS.get(self.nodes[name].op) if len(rest) == 2 and name in self.nodes else None
        if names:
            return Ref(name, names.index(rest[0]) if rest[0] in names else len(names))
        return Ref(name, int(rest[-1]) if rest else 0)


class Function(NamedTuple):
    body: Graph
    arguments: list[str]
    results: list[Ref]


class FrozenGraph(Graph):
    def __init__(self, data: bytes) -> None:
        proto = MESSAGES.parse("Graph", data)
        super().__init__(proto.nodes)
        self.functions = {f.signature.name: _function(f) for f in proto.library.functions}

    def is_quantized(self) -> bool:
        return any("FakeQuant" in node.op for node in self._nodes_with_functions())

    def has_halves(self) -> bool:
        attributes = (a for node in self._nodes_with_functions() for a in node.proto.attributes)
        return any(_DTYPES.get(a.value.type) in ("f2", "bfloat16") for a in attributes)

    def _nodes_with_functions(self) -> list[Node]:
        graphs = self, *(function.body for function in self.functions.values())
        return [node for graph in graphs for node in graph.nodes.values()]


def _function(proto: Message) -> Function:
    body, results = Graph(proto.nodes), {result.key: result.value for result in proto.results}
    refs = [body.ref(results.get(output.name, "")) for output in proto.signature.outputs]
    return Function(body, [argument.name for argument in proto.signature.inputs], refs)


def _value(proto: Message) -> Any:
    """A list is a tuple, and a function its name."""
    for field, value in proto.ListFields():
        if field.name == "list":
            return tuple(_item(f.name, x) for f, items in value.ListFields() for x in items)
        return _item(field.name, value)
    return None


def _item(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="replace")
        case "type":
            return _dtype(value)
        case "shape":
            return _shape(value)
        case "tensor":
            return _constant(value)
    return value.name if kind == "func" else value


def _dtype(code: int) -> DType:
    """A reference to a variable is 100 more. bfloat16, like float16, is computed as float32."""
    return np.dtype(_DTYPES.get(code % 100, "O").replace("bfloat16", "f2"))


def _shape(proto: Message) -> Shape:
    return UNRANKED if proto.unknown_rank else declared_shape([axis.size for axis in proto.axes])


def _constant(proto: Message) -> Tensor:
    """Its elements are raw bytes, or a list whose last one repeats, or else zeros."""
    shape, dtype = _shape(proto.shape), _dtype(proto.dtype)
    if dtype == OBJECT or dtype.kind == "c":
        raise ConversionError("a .ms model cannot compute with strings, handles or complex numbers")
    if proto.content or min(shape, default=0) < 0:
        return Tensor.of(array_of(proto.content, _DTYPES[proto.dtype % 100], shape))
    current_limits().check_tensor(shape, dtype.itemsize)
    listed = next((items for field, items in proto.ListFields() if field.number > 4), [0])
    values = np.array(listed[: math.prod(shape)]).astype("u2" if dtype == np.float16 else dtype)
    values = np.pad(values, (0, math.prod(shape) - len(values)), "edge")
    return Tensor.of(array_of(values.view("u1"), _DTYPES[proto.dtype % 100], shape))
