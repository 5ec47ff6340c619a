"""What `dump` wrote, perhaps edited, back to a `Model`."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from opulate.base.errors import FormatError, ModelError, UnsupportedError, located, printable
from opulate.base.files import file_within, folders_of, read_source
from opulate.graph.io import document
from opulate.graph.io.arrays import decode_arrays
from opulate.graph.names import look_up
from opulate.graph.node import Node
from opulate.graph.structure import Structure, Subgraph
from opulate.graph.tensor import Tensor, fitted
from opulate.graph.validate import validate
from opulate.graph.weights import storage
from opulate.graph.weights.storage import QuantParam, Stored
from opulate.registry.populate import describe_invalid
from opulate.registry.primitive import CUSTOM_PREFIX, Primitive
from opulate.schema import ms_schema
from opulate.schema.dtypes import FLOAT32, UINT8, Array, DType, dtype_of, type_id_of

_QUANT = pydantic.TypeAdapter(tuple[QuantParam, ...])


def pack_into(model: Structure, text: str, path: Path) -> None:
    """Make an empty `model` the valid one that `text` describes. Its weights are beside `path`."""
    root = _parse(text)
    arrays = _read_weights(path, root.weights, root.weights_id) if root.weights else {}
    tensors = {}
    for key, entry in root.tensors.items():
        with located(f"tensor {key!r}"):
            tensors[key] = _tensor(key, entry, arrays)

    model.name, model.outputs = root.name, _found(root.outputs, tensors)
    model.version = root.version
    model.subgraphs = [
        Subgraph(
            graph.name,
            _found(graph.inputs, tensors),
            _found(graph.outputs if index else root.outputs, tensors),
            [_node(entry, tensors) for entry in graph.nodes],
        )
        for index, graph in enumerate(root.subgraphs)
    ]
    used = set(model.tensors)
    model._unused_tensors = [tensor for tensor in tensors.values() if tensor not in used]
    model._unused_nodes = [_node(entry, tensors) for entry in root.unused_nodes]
    model._wire = _wire(root.wire)
    validate(model)


def _wire(entry: document.ModelWire) -> dict[str, Any]:
    def vector(values: list[int] | None) -> Array | None:
        return None if values is None else np.array(values, UINT8)

    wire: dict[str, Any] = {
        "fmkType": entry.source_framework,
        "mempoolSize": entry.memory_pool_size,
        "obfMetaData": vector(entry.obfuscation_data),
    }
    if variant := entry.openharmony:
        wire |= {"encrypt": variant.encrypt, "decryptTable": vector(variant.decrypt_table)}
    return wire


def _parse(text: str) -> document.Document:
    try:
        root = json.loads(text, object_pairs_hook=_without_repeats)
        # As the writer does. Surrogates from \udc80 to \udcff stand for a name's stray bytes.
        json.dumps(root, ensure_ascii=False).encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        place = error.object[max(error.start - 30, 0) : error.end]
        raise FormatError(f"a string has half of a surrogate pair: {printable(place)}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not JSON: {error}") from None
    if not isinstance(root, dict) or root.get("format") != document.FORMAT:
        raise FormatError(f'not what `opulate dump` writes: "format" is not "{document.FORMAT}"')
    if root.get("format_version") != document.FORMAT_VERSION:
        raise UnsupportedError(
            f"format_version: expected {document.FORMAT_VERSION}, found "
            f"{root.get('format_version')!r}; is it from a newer opulate?"
        )
    try:
        return document.Document.model_validate(root)
    except pydantic.ValidationError as error:
        raise FormatError(describe_invalid(error)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise FormatError(f"the key {key!r} is given twice in one object")
        members[key] = value
    return members


def _read_weights(path: Path, name: str, wanted_id: str | None) -> dict[str, Array]:
    data = read_source(file_within(folders_of(path), name))[0]
    with located(printable(name)):
        arrays = decode_arrays(data)
        if not isinstance(arrays, dict):
            raise FormatError("expected a .npz file, found one array")
        _, is_marked, mark = zipfile.ZipFile(io.BytesIO(data)).comment.partition(
            document.WEIGHTS_MARK
        )
        if is_marked and (found_id := mark.decode(errors="replace")) != wanted_id:
            raise FormatError(
                "these weights were dumped with another graph; dump the model again, or to use "
                f'them all the same, set "weights_id" to "{printable(found_id)}"'
            )
    return arrays


def _found(keys: Sequence[str], tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [look_up(key, tensors, "tensor") for key in keys]


def _tensor(key: str, entry: document.TensorEntry, arrays: Mapping[str, Array]) -> Tensor:
    try:
        quant = _QUANT.validate_python(entry.quant)
    except pydantic.ValidationError as error:
        raise ModelError(f"quant{describe_invalid(error)}") from None
    name = key if entry.name is None else entry.name
    dtype = dtype_of(type_id_of(entry.dtype)) if entry.dtype.isalnum() else None
    if dtype is None or dtype.name != entry.dtype:  # to numpy, "float" is float64
        raise ModelError(f"dtype: expected a name such as float32, found {entry.dtype!r}")
    tensor = Tensor(name, tuple(entry.shape), dtype, format=entry.format, quant=quant)
    tensor._wire = {str(field): value for field, value in entry.wire.items()}
    if entry.array is not None:
        if entry.values is not None:
            raise ModelError('it has both "values" and "array"')
        array = look_up(entry.array, arrays, "array")
        tensor.stored = _packed(array, entry.packed) if entry.packed else _stored(array, tensor)
    elif entry.values is not None:
        tensor.stored = _stored(_inline(entry.values, tensor), tensor)
    return tensor


def _packed(array: Array, entry: document.PackedEntry) -> Stored:
    if array.dtype != UINT8 or array.ndim != 1:
        raise ModelError(f'"packed" needs an array of bytes, found {array.dtype}{[*array.shape]}')
    return Stored(
        np.frombuffer(array.tobytes(), UINT8),
        compression=entry.compression,
        is_huffman_coded=entry.is_huffman_coded,
        clusters=None if entry.clusters is None else np.array(entry.clusters, FLOAT32),
        is_description=entry.is_description,
    )


def _inline(values: list[Any], tensor: Tensor) -> Array:
    try:
        array = np.array(list(map(float, values)) if tensor.dtype.kind == "f" else values)
        return (array if values else array.astype(tensor.dtype)).reshape(tensor.shape)
    except (ValueError, TypeError, OverflowError):
        expected = f"{tensor.size} numbers for the shape {list(tensor.shape)}"
        raise ModelError(f"values: expected {expected}, found {str(values)[:80]}") from None


def _stored(array: Array, tensor: Tensor) -> Stored:
    if array.shape != tensor.shape:
        raise ModelError(f"its shape is {list(tensor.shape)}, but its array's {list(array.shape)}")
    return storage.encode(_as_type(storage.as_storable(array), tensor.dtype))


def _as_type(array: Array, dtype: DType) -> Array:
    converted = fitted(array, dtype)
    if converted.dtype != dtype:
        raise ModelError(f"its {array.dtype} values do not fit {dtype}")
    return converted


def _node(entry: document.NodeEntry, tensors: Mapping[str, Tensor]) -> Node:
    with located(f"node {entry.name!r}"):
        attrs = {name: _attribute(entry.op, name, value) for name, value in entry.attrs.items()}
        inputs, outputs = _found(entry.inputs, tensors), _found(entry.outputs, tensors)
        primitive = Primitive(entry.op, attrs)  # just as written: `Node` would add to them
        node = Node(primitive, inputs, outputs, name=entry.name, quant_type=entry.quant_type)
    node._device_type = entry.device_type
    return node


def _attribute(op: str, name: str, value: Any) -> Any:
    """Undo the spellings for what JSON lacks: bytes, infinities and NaN."""
    try:
        if op.startswith(CUSTOM_PREFIX):
            return bytes.fromhex(value["hex"]) if isinstance(value, dict) else value
        table = ms_schema().tables.get(op)
        if table and name in table.fields and table.fields[name].type.startswith("float"):
            return list(map(float, value)) if isinstance(value, list) else float(value)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ModelError(f"{name}: cannot read the value {str(value)[:80]}") from None
    return value
