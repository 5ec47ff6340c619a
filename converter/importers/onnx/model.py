"""The boundary of a converted ONNX model: its inputs, its outputs and its refusal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from opulate.base.errors import ConversionError, InputError, printable
from opulate.converter import emit
from opulate.converter.emit import halves
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.onnx import protos
from opulate.converter.importers.onnx.graph import OnnxImport, current
from opulate.converter.importers.onnx.quantization import as_input, as_output
from opulate.converter.importers.onnx.scope import Scope, opsets_of
from opulate.converter.importers.onnx.walker import OLDEST_OPSET, Walker
from opulate.graph import Tensor
from opulate.registry.plugins import discover
from opulate.schema.dtypes import FLOAT32, UNRANKED, Shape


def import_model(
    data: bytes, folder: Path | None, input_shapes: Mapping[str, Shape], allow_custom: bool
) -> Imported:
    discover()
    source = protos.parse_model(data)
    opsets = opsets_of(source.opset_import)
    _check_opset(opsets)
    walker = Walker(source, protos.Reader(folder), allow_custom)
    # Narrowing what the caller computed in float64 could change the result by any amount.
    input_types = {entry.type.tensor_type.elem_type for entry in _true_inputs(source.graph)}
    graph = OnnxImport(len(data), keeps_float64=onnx.TensorProto.DOUBLE in input_types)
    with graph.active():
        graph.inputs = _inputs(source.graph, input_shapes, walker)
        results = walker.graph(source.graph, Scope(opsets), *graph.inputs)
        inputs = list(map(as_input, graph.inputs))
        outputs = _outputs(source.graph, results, inputs, walker)
    walker.refusals.raise_if_any()
    return graph.finish(inputs, outputs, source.graph.name)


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


def _inputs(graph: onnx.GraphProto, shapes: Mapping[str, Shape], walker: Walker) -> list[Tensor]:
    declared = _true_inputs(graph)
    names = [entry.name for entry in declared]
    if unknown := shapes.keys() - set(names):
        listed = ", ".join(map(repr, names))
        raise InputError(f"the model has no input {min(unknown)!r}; it has {listed}")
    inputs = []
    for entry in declared:
        try:
            value = _input(entry, shapes.get(entry.name))
        except ConversionError as error:
            walker.refusals[f"input {entry.name!r}"] = str(error)
            value = Tensor(shape=UNRANKED)
            walker.refusals.stand_ins.add(value)
        inputs.append(value)
    return inputs


def _input(entry: onnx.ValueInfoProto, given: Sequence[int] | None) -> Tensor:
    value = protos.tensor_of_type(entry.type)
    if given is not None:
        if value.shape != UNRANKED and len(given) != value.ndim:
            raise InputError(
                f"input {entry.name!r} has the shape {list(value.shape)}, "
                f"so it cannot take {list(given)}"
            )
        value.shape = tuple(max(extent, -1) for extent in given)
    if value.shape == UNRANKED:
        raise ConversionError("it has no declared shape; give one in the input shapes")
    value.name = entry.name
    current().narrowing.check(value)
    return current().input(value)


def _outputs(
    graph: onnx.GraphProto, results: Sequence[object], inputs: Sequence[Tensor], walker: Walker
) -> list[Tensor]:
    """A tensor of its own for each output, even one that repeats an input or another output."""
    taken = set(inputs)
    outputs = []
    for entry, value in zip(graph.output, results, strict=True):
        current().label = entry.name
        try:
            if not isinstance(value, Tensor):
                raise ConversionError("it is not a tensor")
            is_half = entry.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
            if is_half and value.dtype == FLOAT32:
                value = halves.to_float16(value)
            tensor = as_output(value)
            current().narrowing.check(tensor)
            if tensor in taken or tensor.is_constant:
                tensor = emit.copy(tensor)
        except ConversionError as error:
            walker.refusals[f"output {printable(entry.name)!r}"] = str(error)
            continue
        tensor.name = entry.name
        taken.add(tensor)
        outputs.append(tensor)
    return outputs
