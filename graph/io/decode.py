"""A .ms file to a `Model`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from opulate.base.errors import (
    FormatError,
    ModelError,
    OpulateError,
    UnsupportedError,
    WiringError,
    in_file,
    located,
)
from opulate.base.files import Source, describe_foreign, file_kind, folders_of, is_v0, read_source
from opulate.base.limits import Limits
from opulate.graph.io import v0
from opulate.graph.io.external import ExternalFiles
from opulate.graph.io.metadata import read_metadata
from opulate.graph.io.packed import PACKED, unpack
from opulate.graph.node import UNREADABLE, Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.validate import collecting, find_problems
from opulate.graph.weights.storage import QuantParam, Stored
from opulate.registry import Primitive
from opulate.registry.primitive import SCHEMA_VERSION, V0
from opulate.registry.register import POPULATORS
from opulate.schema import Document, Record, read
from opulate.schema.dtypes import TENSOR_LIST_ID, dtype_of
from opulate.schema.idl import v0_schema
from opulate.schema.reader import ms_schema_of, rows_of

T = TypeVar("T")

_KEPT = ("fmkType", "mempoolSize", "obfMetaData", "encrypt", "decryptTable")
_NO_BYTES = np.frombuffer(b"", np.uint8)


def read_into(model: Structure, source: Source, limits: Limits) -> list[OpulateError]:
    """Fill an empty `model` with as much as can be read, and return all that is wrong with it."""
    data, path = read_source(source)
    with in_file(path), limits.in_force():
        if file_kind(data) != "ms":
            raise FormatError(describe_foreign(data))
        version = V0 if is_v0(data) else SCHEMA_VERSION
        document = _read_v0(data) if version == V0 else read(ms_schema_of(data), data)
        decoder = _Decoder(ExternalFiles(*folders_of(path)), version)
        decoder.fill(model, document.root)
        if path:
            read_metadata(model, path, data)
    model._schema_version, model._packed_names = version, tuple(decoder.packed_names)
    model._unknown_fields = document.unknown_fields
    model._unkept = (*document.unknown_fields, *decoder.unkept)
    model.source, model.limits = str(path or ""), limits
    return decoder.problems + find_problems(model)


def _read_v0(data: bytes) -> Document:
    with located("read as a .ms file from before MSL2, since it lacks that identifier"):
        document = read(v0_schema(), data)
        if not document.root["nodes"]:
            raise FormatError("it has no nodes, so it seems to be some other flatbuffer")
    v0.complete(document.root)
    return document


class _Decoder:
    def __init__(self, external: ExternalFiles, version: int) -> None:
        self.external, self.version = external, version
        self.problems: list[OpulateError] = []
        self.unkept: list[str] = []
        self.tensors: list[Tensor] = []
        self.nodes: list[Node] = []
        self.preludes: dict[Node, list[Node]] = {}
        """What has to run before a V0 node, now that it has been upgraded."""
        self.packed_names: list[str] = []
        self.unpacked: set[Tensor] = set()

    def fill(self, model: Structure, root: Record) -> None:
        if root["obfuscate"]:
            raise UnsupportedError("the model is obfuscated; only its owner's runtime can read it")
        self.tensors = [self.tensor(record) for record in root["allTensors"] or ()]
        self.nodes = [self.node(record) for record in root["nodes"] or ()]
        inputs = self.pick(self.tensors, root["inputIndex"], "the model's input: tensor")
        outputs = self.pick(self.tensors, root["outputIndex"], "the model's output: tensor")
        model.name, model.outputs = root["name"] or "", outputs
        model.subgraphs = [Subgraph("subgraph_0", inputs, list(outputs), list(self.nodes))]
        if root["subGraph"]:
            model.subgraphs = [self.subgraph(record) for record in root["subGraph"]]
            model.inputs = inputs
        elif root["subGraph"] is not None:
            self.problems.append(ModelError("the list of subgraphs is present, but empty"))
        for graph in model.subgraphs:
            graph.nodes = [n for node in graph.nodes for n in (*self.preludes.get(node, ()), node)]
        model.version = root["version"]
        model._wire = {key: root[key] for key in _KEPT if key in root}
        used = {*model.nodes, *model.tensors}
        model._unused_nodes = [node for node in self.nodes if node not in used]
        model._unused_tensors = [tensor for tensor in self.tensors if tensor not in used]

    def subgraph(self, record: Record) -> Subgraph:
        place = f"subgraph {record['name'] or ''!r}"
        return Subgraph(
            record["name"] or "",
            self.pick(self.tensors, record["inputIndices"], "input tensor", place),
            self.pick(self.tensors, record["outputIndices"], "output tensor", place),
            self.pick(self.nodes, record["nodeIndices"], "node", place),
        )

    def node(self, record: Record) -> Node:
        node = Node(UNREADABLE, name=record["name"] or "", quant_type=record["quantType"])
        node._device_type = record["deviceType"]
        with collecting(self.problems, node):
            node.primitive = Primitive.from_record(record["primitive"], self.version)
            table = record["primitive"]["value"] or {}
            if node.primitive.is_custom and len(table.get("attr") or ()) > len(
                node.primitive.attrs
            ):
                self.unkept.append(f"the repeated attribute names of {node}")
        node.inputs = self.pick(self.tensors, record["inputIndex"], "input tensor", node)
        node.outputs = self.pick(self.tensors, record["outputIndex"], "output tensor", node)
        if node.op == PACKED and not POPULATORS.get((PACKED, SCHEMA_VERSION)):  # a plugin's
            self.packed_names.append(node.name)
            with collecting(self.problems, node):
                unpack(node, self.unpacked)
        if node.primitive.version == V0:
            before = len(self.problems)
            with collecting(self.problems, node):
                self.preludes[node] = v0.upgrade(node)
            if len(self.problems) > before:
                node.primitive = UNREADABLE
        return node

    def tensor(self, record: Record) -> Tensor:
        dims = record["dims"]
        tensor = Tensor(
            record["name"] or "",
            () if dims is None else dims.tolist(),
            format=record["format"],
            quant=tuple(map(QuantParam._make, rows_of(record["quantParams"] or ()))),
        )
        tensor._wire = {key: record[key] for key in ("nodeType", "dataType", "refCount", "offset")}
        if self.version == V0:  # whose inputs are marked as constants
            tensor._wire = {"dataType": record["dataType"]}
        with collecting(self.problems, str(tensor)):
            tensor.dtype = dtype_of(record["dataType"])
            tensor.stored = self.stored(record, tensor)
        return tensor

    def stored(self, record: Record, tensor: Tensor) -> Stored | None:
        raw = record["data"]
        if raw is None or not raw.size:
            raw = self.external.read(record["externalData"]) if record["externalData"] else None
        if record["dataType"] == TENSOR_LIST_ID:
            return None if raw is None else Stored(raw, is_description=True)
        if raw is None:
            is_empty_constant = 0 in tensor.shape and record["data"] is not None
            return Stored(_NO_BYTES) if is_empty_constant and record["nodeType"] == 0 else None
        clusters = record["quantClusters"]
        return Stored(
            raw,
            record["weightQuantCompressType"],
            record["enableHuffmanCode"],
            clusters if clusters is not None and clusters.size else None,
        )

    def pick(self, items: Sequence[T], indices: Any, what: str, at: object = "") -> list[T]:
        wanted = [] if indices is None else indices.tolist()
        if max(wanted, default=-1) >= len(items):
            fault = f"{what} index {max(wanted)} is out of range: there are {len(items)}"
            self.problems.append(WiringError(fault, at=at))
        return [items[index] for index in wanted if index < len(items)]
