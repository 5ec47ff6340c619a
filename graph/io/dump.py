"""A `Model` to JSON that a person can edit, with its weights in a .npz file."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import FileError, printable
from opulate.base.files import beside, read_source, real_path, with_companion, write_atomically
from opulate.graph.io import document
from opulate.graph.io.arrays import encode_npz
from opulate.graph.io.encode import all_tensors, implied_wire, require_savable
from opulate.graph.names import file_stems
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.graph.weights import storage
from opulate.graph.weights.storage import QuantParam
from opulate.schema.dtypes import Array

_MOST_INLINE_VALUES = 16


def dump(model: Structure, path: Path) -> list[Path]:
    """Write the JSON at `path`, and weights beside it if there are any. Return what was written."""
    require_savable(model)
    keys = _keys(model)
    array_names = dict(zip(keys, file_stems(keys.values()), strict=True))
    arrays: dict[str, Array] = {}
    tensors = {key: _tensor(t, key, array_names[t], arrays) for t, key in keys.items()}
    weights, (weights_id, archive) = _weights_path(path), _archive(arrays)
    root = document.Document(
        format="opulate-dump",
        format_version=1,
        name=model.name,
        version=model.version,
        weights=weights.name if arrays else None,
        weights_id=weights_id if arrays else None,
        outputs=[keys[tensor] for tensor in model.outputs],
        subgraphs=[
            document.SubgraphEntry(
                name=graph.name,
                inputs=[keys[tensor] for tensor in graph.inputs],
                outputs=[keys[tensor] for tensor in graph.outputs] if index else [],
                nodes=[_node(node, keys) for node in graph.nodes],
            )
            for index, graph in enumerate(model.subgraphs)
        ],
        unused_nodes=[_node(node, keys) for node in model._unused_nodes],
        tensors={},
        wire=_wire(model._wire),
    )
    text = f"{_laid_out(_plain(root) | {'tensors': _plain(tensors)})}\n".encode()
    if not arrays:
        write_atomically(path, text)
        return [path]
    if os.path.lexists(weights) and read_source(weights)[0] != archive:
        raise FileError(
            f"{printable(str(weights))} exists and holds other weights, which a dump may need; "
            "move it away, or choose another output with -o"
        )
    with with_companion(path, weights.name, archive):
        write_atomically(path, text)
    return [path, weights]


def _weights_path(path: Path) -> Path:
    """Only ".json" is dropped from the name, so that net.v1 and net.v2 get a file each."""
    real = real_path(path)
    return beside(path, f"{real.stem if real.suffix.lower() == '.json' else real.name}.weights.npz")


def _archive(arrays: Mapping[str, Array]) -> tuple[str, bytes]:
    """An id for `arrays`, and a .npz file of them that states it where `np.load` does not look."""
    file = io.BytesIO(encode_npz(arrays))
    weights_id = hashlib.sha256(file.getvalue()).hexdigest()[:16]
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = document.WEIGHTS_MARK + weights_id.encode()
    return weights_id, file.getvalue()


def _wire(wire: Mapping[str, Any]) -> document.ModelWire:
    obfuscation, table = (
        None if wire.get(key) is None else wire[key].tolist()
        for key in ("obfMetaData", "decryptTable")
    )
    entry = document.ModelWire(
        source_framework=wire.get("fmkType", 0),
        memory_pool_size=wire.get("mempoolSize", 0),
        obfuscation_data=obfuscation,
    )
    if "encrypt" in wire:
        entry.openharmony = document.OpenHarmonyWire(encrypt=wire["encrypt"], decrypt_table=table)
    return entry


def _keys(model: Structure) -> dict[Tensor, str]:
    known = {tensor: key for key, tensor in reversed(model.tensors_by_name().items())}
    taken = set(known.values())
    keys = {}
    for position, tensor in enumerate(all_tensors(model)):
        key = known.get(tensor)
        if key is None:
            key = tensor.name or f"unused_{position}"
            while key in taken:
                key += f"_{position}"
            taken.add(key)
        keys[tensor] = key
    return keys


def _tensor(
    tensor: Tensor, key: str, array_name: str, arrays: dict[str, Array]
) -> document.TensorEntry:
    implied = implied_wire(tensor)
    entry = document.TensorEntry(
        name=None if tensor.name == key else tensor.name,
        dtype=str(tensor.dtype),
        shape=list(tensor.shape),
        format=tensor.format,
        quant=[_unusual(quant) for quant in tensor.quant],
        wire={k: v for k, v in tensor._wire.items() if v != implied.get(k)},  # type: ignore[misc]
    )
    stored = tensor.stored
    if stored is None:
        return entry
    values = _exact_values(tensor)
    if values is None:
        clusters = None if stored.clusters is None else stored.clusters.tolist()
        entry.packed = document.PackedEntry(
            compression=stored.compression,
            is_huffman_coded=stored.is_huffman_coded,
            clusters=clusters,
            is_description=stored.is_description,
        )
        entry.array, arrays[array_name] = array_name, stored.raw
    elif values.size <= _MOST_INLINE_VALUES and values.dtype.kind != "c" and not _has_nan(values):
        is_float = values.dtype.kind == "f"  # whose shortest text is that of their own width
        entry.values = [float(str(v)) for v in values.flat] if is_float else values.ravel().tolist()
    else:
        entry.array, arrays[array_name] = array_name, values
    return entry


def _exact_values(tensor: Tensor) -> Array | None:
    """The values, if storing them plainly gives the same bytes again."""
    stored = tensor.stored
    if stored is None or stored.clusters is not None or tensor.dtype.kind == "O":
        return None
    if storage.is_compressed(stored, tensor.dtype, tensor.quant):
        return None
    return None if tensor.dtype == bool and stored.raw.max(initial=0) > 1 else tensor.data


def _has_nan(values: Array) -> bool:
    return bool(np.isnan(values).any())


def _unusual(quant: QuantParam) -> dict[str, Any]:
    defaults = QuantParam._field_defaults
    return {k: v for k, v in quant._asdict().items() if repr(v) != repr(defaults[k])}


def _node(node: Node, keys: Mapping[Tensor, str]) -> document.NodeEntry:
    return document.NodeEntry(
        name=node.name,
        op=node.op,
        inputs=[keys[tensor] for tensor in node.inputs],
        outputs=[keys[tensor] for tensor in node.outputs],
        attrs={name: value for name, value in node.primitive.attrs.items() if value is not None},
        quant_type=node.quant_type,
        device_type=node._device_type,
    )


def _plain(value: Any) -> Any:
    """Only what strict JSON has, and no field that is at its default."""
    if isinstance(value, document.Entry):
        fields = type(value).model_fields
        value = {k: v for k, v in value if v != fields[k].default or k == "version"}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        is_text = value.isascii() and value.decode().isprintable()
        return value.decode() if is_text else {"hex": value.hex()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _laid_out(value: Any, indent: str = "") -> str:
    """Indented JSON, except that what holds no object stays on one line."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if not any(
        isinstance(i, dict) or (isinstance(i, list) and dict in map(type, i)) for i in items
    ):
        return json.dumps(value)
    inner = indent + "  "
    if isinstance(value, list):
        lines = ",\n".join(inner + _laid_out(item, inner) for item in value)
        return f"[\n{lines}\n{indent}]"
    lines = ",\n".join(f"{inner}{json.dumps(k)}: {_laid_out(v, inner)}" for k, v in value.items())
    return f"{{\n{lines}\n{indent}}}"
