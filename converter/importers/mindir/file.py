"""A MindIR file's messages, and the tensors and Python values that they hold."""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError, FormatError, located
from opulate.converter.importers.protobuf import Message, Messages, array_of, declared_shape
from opulate.graph import Tensor
from opulate.graph.io.external import ExternalFiles
from opulate.schema.dtypes import UNRANKED, DType

MESSAGES = Messages(
    "MindIR",
    Model="""string ir_version 1, string producer 2, string release 5, Graph graph 7,
        Graph* functions 8, bool little_endian 10, Primitive* primitives 12""",
    Graph="Node* nodes 1, string name 2, Tensor* parameters 3, Port* inputs 5, Port* outputs 6",
    Node="""string* inputs 1, string* outputs 2, string op_type 4, Attribute* attributes 5,
        string domain 7""",
    Primitive="string name 1, string op_type 2, Attribute* attributes 3",
    Port="string name 1, Tensor* tensors 2",
    Tensor="""int64* dims 1, int32 data_type 2, string name 7, bytes raw_data 9,
        External external_data 12, int32 compression_type 16, bytes* quant_params 17""",
    External="string location 1, int64 offset 2, int64 length 3",
    Attribute="""string name 1, float f 2, int64 i 3, double d 4, bytes s 5, float* floats 8,
        double* doubles 9, int64* ints 10, bytes* strings 11, Tensor* tensors 12,
        string ref_attr_name 15, int32 type 16, Attribute* values 17""",
)

_DTYPES = dict(enumerate("f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8 c8 c16 bfloat16 f8".split(), 1))  # noqa: SIM905
_BOOL, _TUPLE, _LIST, _MONADS, _SCALAR = 9, 20, 21, (23, 24), 39

BFLOAT16_ID = 45
"""New files give a type by its number in a .ms file. numpy has no other name for this one."""


class Marker(enum.Enum):
    MONAD = "the token that orders side effects, and carries no data"


class MindirFile:
    def __init__(self, data: bytes, folder: Path | None = None) -> None:
        self.model = MESSAGES.parse("Model", data)
        self.graph = self.model.graph
        if len(self.graph.outputs) != 1:
            raise FormatError(f"a MindIR graph has one output, found {len(self.graph.outputs)}")
        if self.model.HasField("little_endian") and not self.model.little_endian:
            raise ConversionError("the model was exported on a big-endian machine")
        self.release = tuple(map(int, re.findall(r"\d{1,4}", self.model.release)[:2]))
        self._files = ExternalFiles(folder)
        self.external_bytes = 0

    def short(self, name: str) -> str:
        """Without the graph's name, which every other name starts with."""
        return name.removeprefix(f"{self.graph.name}:")

    def ports(self) -> dict[str, Tensor]:
        ports = {}
        for port in self.graph.inputs:
            if len(port.tensors) != 1:
                raise ConversionError(f"input {self.short(port.name)!r} is not a tensor")
            ports[self.short(port.name)] = declared(port.tensors[0])
        if len(ports) != len(self.graph.inputs):
            raise FormatError("two inputs of the MindIR graph have one name")
        return ports

    def output_names(self, count: int) -> list[str]:
        """The file has none."""
        return ["output"] if count == 1 else [f"output_{at}" for at in range(count)]

    def output_count(self) -> int:
        """As MindSpore inferred it."""
        last = [node for node in self.graph.nodes if self.graph.outputs[0].name in node.outputs]
        pending = [a for node in last for a in node.attributes if is_result_type(a)]
        count = 0
        while pending:
            count += len((attribute := pending.pop()).tensors)
            pending += attribute.values
        return count or 1

    def has_halves(self) -> bool:
        nodes = [node for graph in (self.graph, *self.model.functions) for node in graph.nodes]
        types = {t.data_type for node in nodes for a in node.attributes for t in a.tensors}
        return any(_DTYPES.get(code) in ("f2", "bfloat16") for code in types)

    def tensor(self, proto: Message) -> Tensor:
        name = self.short(proto.name)
        with located(f"tensor {name!r}"):
            if proto.compression_type or proto.quant_params:
                raise ConversionError("it is compressed or quantised; export the float model")
            raw = proto.raw_data
            if proto.HasField("external_data"):
                place = {"location": proto.external_data.location, "offset": 0, "length": 1}
                if self._files.read([place])[0] != 1:
                    raise FormatError(f"{place['location']!r} is no little-endian file of weights")
                raw = self._files.read([{key: getattr(proto.external_data, key) for key in place}])
                self.external_bytes += raw.size
            tensor = Tensor.of(array_of(raw, _type_name(proto.data_type), proto.dims))
        tensor.name = name if name != "value0" else ""
        return tensor

    def value(self, attribute: Message) -> Any:
        """A tensor, a dtype, a number, a string, a tuple of these, the monad, or None."""
        spelled = attribute.ref_attr_name
        if attribute.type in (_TUPLE, _LIST):
            return tuple(map(self.value, attribute.values))
        if attribute.type in _MONADS or spelled.startswith("Monad:"):
            return Marker.MONAD
        fields = (attribute.ints, attribute.floats, attribute.doubles, attribute.strings)
        items = [item for field in fields for item in field]
        items += [getattr(attribute, field) for field in "ifds" if attribute.HasField(field)]
        items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in items]
        items = list(map(bool, items)) if attribute.type == _BOOL else items
        for proto in attribute.tensors:
            has_data = proto.HasField("raw_data") or proto.HasField("external_data")
            items.append(self.tensor(proto) if has_data else _named_type(proto.data_type))
        return _nested(spelled, items) if "[" in spelled else next(iter(items), None)


def _nested(spelled: str, items: list[Any]) -> Any:
    """Old files list the items, and spell their structure: `scalar:Tuple[value1,List[],],`."""
    levels: list[list[Any]] = [[]]
    remaining = iter(items)
    for token in re.findall(r"\[|\]|value\d+", spelled):
        if token == "[":
            levels.append([])
        else:
            item = tuple(levels.pop()) if token == "]" else next(remaining)
            levels[-1].append(item)
    return levels[0][0]


def _type_name(code: int) -> str:
    if code not in _DTYPES:
        raise ConversionError(f"unknown MindIR data type {code}")
    return _DTYPES[code]


def _dtype(code: int) -> DType:
    return np.dtype(_type_name(code).replace("bfloat16", "f4"))


def _named_type(code: int) -> DType | int:
    return BFLOAT16_ID if _type_name(code) == "bfloat16" else _dtype(code)


def declared(proto: Message) -> Tensor:
    shape = UNRANKED if tuple(proto.dims) == UNRANKED else declared_shape(proto.dims)
    return Tensor("", shape, _dtype(proto.data_type))


def is_result_type(attribute: Message) -> bool:
    """Whether a node's attribute is the type that MindSpore inferred, and no argument."""
    spelled: str = attribute.ref_attr_name
    return spelled.startswith("shape:") or (attribute.name == "shape" and not spelled)


def is_tensor_type(attribute: Message) -> bool:
    return is_result_type(attribute) and attribute.type != _SCALAR
