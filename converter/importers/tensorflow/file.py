"""A GraphDef's messages, as graphs of nodes with plain attributes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opulate.base.errors import ConversionError, FormatError
from opulate.base.limits import current_limits
from opulate.converter.importers.protobuf import Message, Messages, array_of, declared_shape
from opulate.converter.importers.rules import Rules
from opulate.graph import Tensor
from opulate.schema.dtypes import OBJECT, UNRANKED, DType, Shape

RULES = Rules(
    "TensorFlow",
    terse=True,
    assumed={"bad_indices_policy": ("", "DEFAULT", "ERROR")},
    ignored={
        "": "N num_split use_cudnn_on_gpu validate_indices",
        "AccumulateNV2 EnsureShape PlaceholderWithDefault FakeParam": "shape",
        "CheckNumerics PreventGradient Print": "first_n message summarize",
        "Dequantize": "narrow_range",  # which only the mode SCALED reads
        "Enter RefEnter": "frame_name is_constant parallel_iterations",
        "Equal NotEqual": "incompatible_shape_error",
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": "exponential_avg_factor",
        "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": "grad_a grad_b grad_x grad_y",
        "MatrixDiagV3 MatrixDiagPartV3": "align",  # which one diagonal does not need
        "SparseSegmentSum": "sparse_gradient",
        "TensorArrayV3": "clear_after_read identical_element_shapes tensor_array_name",
        "TensorArrayGatherV3 TensorListStack": "element_shape num_elements",
        "TopKV2": "sorted",
    },
)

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
    **dict.fromkeys(("Switch", "RefSwitch"), ("output_false", "output_true")),
    **dict.fromkeys(("Merge", "RefMerge"), ("output",)),
    "TensorArrayV3": ("handle", "flow"),
    "NonMaxSuppressionV4": ("selected_indices", "valid_outputs"),
    "NonMaxSuppressionV5": ("selected_indices", "selected_scores", "valid_outputs"),
    "TensorListConcatV2": ("tensor", "lengths"),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), ("y",)),
}
"""Inside a function, an output goes by its name. Other operators have one, perhaps a list."""

_LIST_LENGTHS = {
    **dict.fromkeys(("Split", "SplitV"), "num_split"),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), "Tout"),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), "Tout"),
    "Unpack": "num",
}
"""The attribute that counts an operator's outputs, or lists their types."""
_ONE_FOR_EACH_INPUT = ("IdentityN", "ShapeN", "While", "StatelessWhile")
_MOST_OUTPUTS = 1 << 16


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
        protos = {a.key: a.value for a in self.proto.attributes}
        for key, proto in protos.items():
            if proto.HasField("tensor") and (self.op, key) != ("Const", "value"):
                raise ConversionError(f"its attribute {key!r} is a tensor, which is not supported")
        return {key: _value(proto) for key, proto in protos.items()}

    def is_bfloat16(self, key: str) -> bool:
        """Whether an attribute names that type, which `attrs` gives as float32."""
        codes = [a.value.type for a in self.proto.attributes if a.key == key]
        return any(_DTYPES.get(code) == "bfloat16" for code in codes)


class Graph:
    """The main graph, or a function's body."""

    def __init__(self, protos: Iterable[Message], outputs: Mapping[str, Sequence[str]]) -> None:
        """`outputs` has their names, for the operators and functions that have several."""
        self.nodes: dict[str, Node] = {}
        self._outputs = outputs
        self._only_output: dict[str, str] = {}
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
        if len(rest) == 2 and name in self.nodes:
            if names := self._outputs.get(self.nodes[name].op):
                return Ref(name, names.index(rest[0]) if rest[0] in names else len(names))
            if self._only_output.setdefault(name, rest[0]) != rest[0]:
                return Ref(name, 1)  # of an operator without a rule, so that it is refused
        return Ref(name, int(rest[-1]) if rest else 0)


class Function(NamedTuple):
    body: Graph
    arguments: list[str]
    results: list[Ref]


class FrozenGraph(Graph):
    def __init__(self, data: bytes) -> None:
        proto = MESSAGES.parse("Graph", data)
        signatures = [function.signature for function in proto.library.functions]
        outputs = {s.name: [output.name for output in s.outputs] for s in signatures}
        super().__init__(proto.nodes, {**_OUTPUTS, **outputs})
        self.functions = {
            f.signature.name: _function(f, self._outputs) for f in proto.library.functions
        }

    def results_of(self, node: Node) -> list[Ref]:
        """Every output of `node`."""
        if node.op in _LIST_LENGTHS:
            length = node.attrs.get(_LIST_LENGTHS[node.op], 1)
            count = len(length) if isinstance(length, tuple) else length
        elif node.op in _ONE_FOR_EACH_INPUT:
            count = len(node.inputs)
        else:
            count = len(self._outputs.get(node.op, ["output"]))
        if not isinstance(count, int) or count > _MOST_OUTPUTS:
            raise FormatError(f"node {node.name!r} cannot have {count!r} outputs")
        return [Ref(node.name, port) for port in range(count)]

    def is_quantized(self) -> bool:
        return any("FakeQuant" in node.op for node in self._nodes_with_functions())

    def has_halves(self) -> bool:
        attributes = (a for node in self._nodes_with_functions() for a in node.proto.attributes)
        return any(_DTYPES.get(a.value.type) in ("f2", "bfloat16") for a in attributes)

    def _nodes_with_functions(self) -> list[Node]:
        graphs = self, *(function.body for function in self.functions.values())
        return [node for graph in graphs for node in graph.nodes.values()]


def _function(proto: Message, outputs: Mapping[str, Sequence[str]]) -> Function:
    body = Graph(proto.nodes, outputs)
    results = {result.key: result.value for result in proto.results}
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
    """A reference to a variable is 100 more. bfloat16, which numpy lacks, is held as float32."""
    return np.dtype(_DTYPES.get(code % 100, "O").replace("bfloat16", "f4"))


def _shape(proto: Message) -> Shape:
    return UNRANKED if proto.unknown_rank else declared_shape([axis.size for axis in proto.axes])


def _constant(proto: Message) -> Tensor:
    """A constant's elements are raw bytes, or a list whose last one repeats, or else zeros."""
    shape, dtype = _shape(proto.shape), _dtype(proto.dtype)
    if dtype == OBJECT or dtype.kind == "c":
        raise ConversionError("a .ms model cannot compute with strings, handles or complex numbers")
    name = _DTYPES[proto.dtype % 100]
    if proto.content or min(shape, default=0) < 0:
        return Tensor.of(array_of(proto.content, name, shape))
    current_limits().check_tensor(shape, dtype.itemsize)
    listed = next((items for field, items in proto.ListFields() if field.number > 4), [0])
    is_bits = name in ("f2", "bfloat16")
    values = np.array(listed[: math.prod(shape)]).astype("u2" if is_bits else dtype)
    values = np.pad(values, (0, math.prod(shape) - len(values)), "edge")
    return Tensor.of(array_of(values.view("u1"), name, shape))
