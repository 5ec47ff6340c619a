"""ONNX as a source format, with onnxruntime to run it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opulate.base.errors import FormatError, import_extra
from opulate.converter.importers.graph import Imported
from opulate.converter.sources.base import (
    Inputs,
    Narrowness,
    Outline,
    OutlineNode,
    Port,
    SourceFormat,
    in_order,
)
from opulate.converter.sources.onnx_pieces import is_foreign, run_in_pieces
from opulate.converter.sources.onnx_unsigned import with_unsigned_weights
from opulate.runtime import Session
from opulate.schema.dtypes import Array, Shape

_ONNX_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class Onnx(SourceFormat):
    name, title, layout = "onnx", "ONNX", "NCHW"
    runtime = runtime_module = "onnxruntime"

    def require_runtime(self) -> None:
        _onnxruntime()

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        from opulate.converter.importers.onnx import import_onnx

        folder = path.parent if path else None
        return import_onnx(data, folder, input_shapes=shapes, allow_custom=allow_custom)

    def metadata(self, data: bytes) -> dict[str, str]:
        entries = ((entry.key, entry.value) for entry in _model(data).metadata_props)
        return {k: v for k, v in entries if isinstance(k, str) and isinstance(v, str)}

    def stand_ins(self, data: bytes) -> list[str]:
        model = _model(data)
        return sorted({node.op_type for node in model.graph.node if is_foreign(node, model)})

    def input_names(self, data: bytes) -> list[str]:
        graph = _graph(data)
        constants = {tensor.name for tensor in graph.initializer}
        return [value.name for value in graph.input if value.name not in constants]

    def outline(self, data: bytes) -> Outline:
        outline = Outline()
        onnx = import_extra("onnx", "onnx")
        graph = _graph(data)
        constants = {initializer.name for initializer in graph.initializer}
        for value in graph.input:
            if value.name not in constants:
                declared = value.type.tensor_type
                if declared.elem_type not in onnx.helper.get_all_tensor_dtypes():
                    raise FormatError(f"input {value.name!r} is not a tensor of a known type")
                shape = tuple(dim.dim_value or -1 for dim in declared.shape.dim)
                dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
                outline.inputs[value.name] = Port(
                    shape if declared.HasField("shape") else None, dtype
                )
        outline.outputs = [v.name for v in graph.output if v.type.HasField("tensor_type")]
        outline.nodes = [
            OutlineNode(
                node.name, node.op_type, [*filter(None, node.input)], [*filter(None, node.output)]
            )
            for node in graph.node
        ]
        return outline

    def narrowness(self, data: bytes) -> Narrowness:
        onnx, graph = import_extra("onnx", "onnx"), _graph(data)
        types = {tensor.data_type for tensor in graph.initializer}
        types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        ops = {node.op_type.lower() for node in graph.node}
        return Narrowness(
            any("quantize" in op or op.startswith(("qlinear", "matmulnbits")) for op in ops),
            bool(types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}),
        )

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        if not self.stand_ins(data):
            return self._run_whole(data, path, inputs, intermediates, optimized)
        outputs = self.outline(data).outputs
        tensors = self.tensors(data, path, in_order(inputs, self.input_names(data)))
        found = {name: y for name, y in tensors if intermediates or name in outputs}
        return {name: found[name] for name in outputs} | found

    def _run_piece(self, data: bytes, path: Path | None, inputs: Inputs) -> dict[str, Array]:
        if not self.stand_ins(data):
            return self._run_whole(data, path, inputs, False, False)
        feeds = list(in_order(inputs, names := self.input_names(data)))
        shapes = {name: x.shape for name, x in zip(names, feeds, strict=True)}
        return Session(self.import_model(data, path, shapes, True).model, "numpy").run(feeds)

    def _run_whole(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        runtime = _onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        if optimized:  # for the integer products that its optimiser makes of QDQ nodes
            options.add_session_config_entry("session.x64quantprecision", "1")
        else:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if path is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(path.resolve().parent))
        if intermediates:
            data = _with_every_output(data)
        data = _with_sorted_top_k(with_unsigned_weights(data))
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        wanted = session.get_inputs()
        feeds = {}
        for spec, value in zip(wanted, in_order(inputs, [w.name for w in wanted]), strict=True):
            element = spec.type.removeprefix("tensor(").removesuffix(")")
            feeds[spec.name] = np.array(value, _ONNX_DTYPES.get(element, element), order="C")
        results = zip(session.get_outputs(), session.run(None, feeds), strict=True)
        return {spec.name: value for spec, value in results if isinstance(value, np.ndarray)}

    def tensors(
        self, data: bytes, path: Path | None, inputs: Sequence[Array]
    ) -> Iterator[tuple[str, Array]]:
        model, feeds = _model(data), dict(zip(self.input_names(data), inputs, strict=True))
        yield from run_in_pieces(model, feeds, lambda m, x: self._run_piece(m, path, x))
        outputs = {value.name for value in model.graph.output}
        for weight in (weight for weight in model.graph.initializer if weight.name in outputs):
            folder = str(path.parent) if path else ""
            yield weight.name, import_extra("onnx", "onnx").numpy_helper.to_array(weight, folder)


def _onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
    return import_extra("onnxruntime", "onnx")


def _graph(data: bytes) -> Any:
    return _model(data).graph


def _model(data: bytes) -> Any:
    import_extra("onnx", "onnx")
    from opulate.converter.importers.onnx.protos import parse_model

    return parse_model(data)


def _with_sorted_top_k(data: bytes) -> bytes:
    """Unsorted, any order is right, and so none could be compared."""
    if b"TopK" not in data:
        return data
    model = _model(data)
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("TopK", "sorted"):
                attribute.i = 1
    return bytes(model.SerializeToString())


def _with_every_output(data: bytes) -> bytes:
    model = import_extra("onnx", "onnx").load_model_from_string(data)
    listed = {output.name for output in model.graph.output}
    for node in model.graph.node:
        for name in node.output:
            if name and name not in listed:
                model.graph.output.add().name = name
    return bytes(model.SerializeToString())
