"""A `Model` to a .ms file."""

from __future__ import annotations

from pathlib import Path

from opulate.base.errors import UnsupportedError, in_file, located
from opulate.base.files import PathLike, write_atomically
from opulate.graph.io.external import moved_out
from opulate.graph.io.metadata import write_metadata
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.validate import validate
from opulate.schema import Record, Schema, ms_schema, write
from opulate.schema.dtypes import TENSOR_LIST_ID, dtype_of, type_id_of
from opulate.schema.idl import openharmony_schema
from opulate.schema.writer import write_pieces

_CONSTANT, _COMPUTED = 0, 2

_MOST_INLINE_BYTES = (2 << 30) - (128 << 20)  # a flatbuffer's 2 GiB, less room for the graph
_LEAST_EXTERNAL_BYTES = 1024  # shapes and axes stay inside, where shape inference reads them


def encode_model(model: Structure) -> bytes:
    return write(_schema_for(model), model_record(model))


def _schema_for(model: Structure) -> Schema:
    return openharmony_schema() if "encrypt" in model._wire else ms_schema()


def save_model(model: Structure, path: PathLike, external_data: bool) -> None:
    root = model_record(model)
    constants = [record for record in root["allTensors"] if record.get("data") is not None]
    size = sum(record["data"].size for record in constants)
    large = [record for record in constants if record["data"].size >= _LEAST_EXTERNAL_BYTES]
    with moved_out(large if external_data or size > _MOST_INLINE_BYTES else [], Path(path)):
        write_atomically(path, pieces := list(write_pieces(_schema_for(model), root)))
    write_metadata(model, Path(path), pieces)


def require_savable(model: Structure) -> None:
    validate(model)
    if model._unkept:
        with in_file(model.source):
            raise UnsupportedError(
                f"saving would lose what opulate's schema cannot hold: {', '.join(model._unkept)}"
            )


def all_tensors(model: Structure) -> list[Tensor]:
    """The tensors in the order of the file, with those that nothing uses."""
    tensors = [*model.tensors, *model._unused_tensors]
    tensors += [tensor for node in model._unused_nodes for tensor in node.inputs + node.outputs]
    return list(dict.fromkeys(tensors))


def model_record(model: Structure) -> Record:
    """The root record of a valid model."""
    require_savable(model)
    nodes = [*model.nodes, *model._unused_nodes]
    tensor_index = {tensor: index for index, tensor in enumerate(all_tensors(model))}
    node_index = {node: index for index, node in enumerate(nodes)}

    def indices(tensors: list[Tensor]) -> list[int]:
        return [tensor_index[tensor] for tensor in tensors]

    def subgraph_record(graph: Subgraph) -> Record:
        used = graph.inputs + [t for node in graph.nodes for t in node.inputs + node.outputs]
        outputs = _entry_outputs(model) if graph is model.subgraphs[0] else graph.outputs
        return {
            "name": graph.name,
            "inputIndices": indices(graph.inputs),
            "outputIndices": indices(outputs),
            "nodeIndices": [node_index[node] for node in graph.nodes],
            "tensorIndices": sorted(set(indices(used + outputs))),
        }

    def node_record(node: Node) -> Record:
        return {
            "name": node.name,
            "primitive": node.primitive.to_record(),
            "inputIndex": indices(node.inputs),
            "outputIndex": indices(node.outputs),
            "quantType": node.quant_type,
            "deviceType": node._device_type,
        }

    return model._wire | {
        "name": model.name or None,
        "version": model.version,
        "inputIndex": indices(model.inputs),
        "outputIndex": indices(model.outputs),
        "nodes": [node_record(node) for node in nodes],
        "allTensors": [_tensor_record(tensor) for tensor in tensor_index],
        "subGraph": [subgraph_record(graph) for graph in model.subgraphs],
    }


def _entry_outputs(model: Structure) -> list[Tensor]:
    """The model's outputs, unless another subgraph computes them: then the entry's last call's."""
    elsewhere = {t for graph in model.subgraphs[1:] for node in graph.nodes for t in node.outputs}
    elsewhere.update(tensor for graph in model.subgraphs[1:] for tensor in graph.inputs)
    entry = model.subgraphs[0]
    here = {*entry.inputs, *(tensor for node in entry.nodes for tensor in node.outputs)}
    if entry.nodes and (elsewhere - here).intersection(model.outputs):
        return entry.nodes[-1].outputs
    return model.outputs


def implied_wire(tensor: Tensor) -> dict[str, int]:
    """What a file gets for the fields that `tensor` has not kept from another."""
    is_list = tensor.stored is not None and tensor.stored.is_description
    with located(tensor):
        return {
            "nodeType": _CONSTANT if tensor.is_constant else _COMPUTED,
            "dataType": TENSOR_LIST_ID if is_list else type_id_of(tensor.dtype),
            "refCount": 0,
            "offset": 0,
        }


def _tensor_record(tensor: Tensor) -> Record:
    stored = tensor.stored
    implied = implied_wire(tensor)
    record = implied | tensor._wire
    if (stored and stored.is_description) or dtype_of(record["dataType"]) != tensor.dtype:
        record["dataType"] = implied["dataType"]
    labels = {
        "name": tensor.name or None,
        "dims": list(tensor.shape),
        "format": tensor.format,
        "quantParams": tensor.quant or None,
    }
    contents = stored and {
        "data": stored.raw,
        "weightQuantCompressType": stored.compression,
        "enableHuffmanCode": stored.is_huffman_coded,
        "quantClusters": stored.clusters,
    }
    return record | labels | (contents or {})
