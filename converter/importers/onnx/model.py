"""The boundary of a converted ONNX model: its opset, its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx

from opulate.base.errors import ConversionError
from opulate.converter.emit import halves
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.onnx import protos
from opulate.converter.importers.onnx.graph import OnnxImport
from opulate.converter.importers.onnx.nodes import OLDEST_OPSET, Nodes
from opulate.converter.importers.onnx.quantization import as_input, as_output
from opulate.converter.importers.onnx.scope import Scope, opsets_of
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, Shape


def import_model(
    data: bytes, folder: Path | None, input_shapes: Mapping[str, Shape], allow_custom: bool
) -> Imported:
    source = protos.parse_model(data)
    opsets, declared = opsets_of(source.opset_import), _true_inputs(source.graph)
    _check_opset(opsets)
    # Narrowing what the caller computed in float64 could change the result by any amount.
    input_types = {entry.type.tensor_type.elem_type for entry in declared}
    graph = OnnxImport(
        len(data), allow_custom, keeps_float64=onnx.TensorProto.DOUBLE in input_types
    )

    def as_declared(position: int, y: Tensor) -> Tensor:
        is_half = (
            source.graph.output[position].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
        )
        return as_output(halves.to_float16(y) if is_half and y.dtype == FLOAT32 else y)

    with graph.active():
        ports = [(entry.name, partial(protos.tensor_of_type, entry.type)) for entry in declared]
        graph.inputs = graph.entries(ports, input_shapes)
        nodes = Nodes(source, protos.Reader(folder))
        results = nodes.graph(source.graph, Scope(opsets), *graph.inputs)
        named = zip((entry.name for entry in source.graph.output), results, strict=True)
        return graph.close(list(map(as_input, graph.inputs)), named, source.graph.name, as_declared)


def _check_opset(opsets: Mapping[str, int]) -> None:
    version, newest = opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not opsets or version < OLDEST_OPSET:
        raise ConversionError(
            f"expected opset {OLDEST_OPSET} or later, found {version if opsets else 'none'}; "
            "onnx.version_converter can upgrade the model"
        )
    if version > newest:
        raise ConversionError(
            f"the model uses opset {version}, but onnx {onnx.__version__} knows only up to "
            f"{newest}; upgrade that package"
        )


def _true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs, and those stay weights."""
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [entry for entry in graph.input if entry.name not in weights]
