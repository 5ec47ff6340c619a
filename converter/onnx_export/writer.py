"""From the nodes that the outputs need to an `onnx.ModelProto`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from opulate.base.dims import Dim, name_of
from opulate.base.errors import ConversionError
from opulate.converter.onnx_export.graph import OnnxGraph, Packed, Region, Value, WrittenNode
from opulate.converter.onnx_export.inference import IR_VERSION, OPSET, element_type, make_node
from opulate.converter.onnx_export.quantized import scale_and_zero
from opulate.schema.dtypes import FLOAT32, INT8, UINT8, Array, Shape

_LARGEST_SHARED = 256
_LARGEST_MODEL = 2**31 - 2**24


def write_model(
    graph: OnnxGraph,
    name: str,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    shapes: Mapping[Value, Shape],
) -> onnx.ModelProto:
    """`shapes` are those of the inputs and outputs, as inferred."""
    model = helper.make_model(
        onnx.GraphProto(name=name or "model"),
        opset_imports=[helper.make_opsetid(*pair) for pair in {"": OPSET, **graph.domains}.items()],
        ir_version=IR_VERSION,
        producer_name="opulate",
        producer_version=metadata.version("opulate"),
    )
    _Writer(model.graph, shapes).write(_live(graph.nodes, list(outputs.values())), inputs, outputs)
    return model


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """`model`, with each node restated for a later opset by ONNX's own converter."""
    if opset == OPSET:
        return model
    try:
        result = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ConversionError(f"onnx cannot restate the model at opset {opset}: {error}") from None
    result.ir_version = helper.find_min_ir_version_for(result.opset_import, ignore_unknown=True)
    # It has inferred shapes anew, with less to go by.
    for field in ("output", "value_info"):
        del getattr(result.graph, field)[:]
        getattr(result.graph, field).extend(getattr(model.graph, field))
    return result


def _live(nodes: Sequence[WrittenNode], outputs: Sequence[Value]) -> list[WrittenNode]:
    """The nodes that `outputs` need. Regions lose their other nodes too."""
    wanted: set[Value | None] = set(outputs)
    live = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            live.append(node)
            wanted.update(_reads(node))
    return live[::-1]


def _reads(node: WrittenNode) -> Iterator[Value | None]:
    yield from node.inputs
    for region in node.attrs.values():
        if isinstance(region, Region):
            region.nodes = _live(region.nodes, region.outputs)
            yield from region.outputs
            yield from (x for inner in region.nodes for x in _reads(inner))


class _Names:
    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = wish = wish.encode(errors="backslashreplace").decode()
        while name in self._uses:
            self._uses[wish] += 1
            name = f"{wish}_{self._uses[wish]}"
        self._uses[name] = 0
        return name


class _Writer:
    def __init__(self, proto: onnx.GraphProto, shapes: Mapping[Value, Shape]) -> None:
        self.proto, self.shapes = proto, shapes
        self.outer: list[onnx.GraphProto] = []
        """The graphs around the region that is being written, the outermost first."""
        self.names: dict[Value, str] = {}
        self.tensor_names, self.node_names = _Names(), _Names()
        self.shared: dict[tuple[object, ...], str] = {}
        self.stored_bytes = 0

    def write(
        self,
        nodes: Sequence[WrittenNode],
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Value],
    ) -> None:
        for key, value in inputs.items():
            self.names[value] = self.tensor_names.fresh(key)
            self.proto.input.append(_declared(self.names[value], value, self.shapes[value]))
        copies = {}
        for key, value in outputs.items():
            name = key if inputs.get(key) is value else self.tensor_names.fresh(key)
            if value.data is None:
                self.names.setdefault(value, name)
            if self.names.get(value) != name:
                copies[name] = value
            if value.dims is None and not any(node.domain for node in nodes):
                raise ConversionError(
                    f"ONNX needs the rank of {name!r}, which depends on the input values"
                )
            self.proto.output.append(_declared(name, value, self.shapes[value]))
        self._write_nodes(nodes, outputs.values())
        for name, value in copies.items():
            self._add("Identity", [self._name_of(value, name)], [name], {}, name)

    def _write_nodes(self, nodes: Sequence[WrittenNode], outputs: Collection[Value]) -> None:
        for op, operands, results, attrs, origin, domain in nodes:
            read = [self._name_of(x, origin) if x else "" for x in operands]
            regions = {
                k: self._region(v, origin) for k, v in attrs.items() if isinstance(v, Region)
            }
            for y in results:
                if y not in self.names:
                    self.names[y] = self.tensor_names.fresh(y.label or f"{origin}/{op}")
            self._add(op, read, [self.names[y] for y in results], {**attrs, **regions}, origin)
            if domain:  # no runtime can infer what it gives
                self.proto.node[-1].domain = domain
                inner = [y for y in results if y not in outputs]
                self.proto.value_info.extend(_declared(self.names[y], y, ()) for y in inner)

    def _region(self, region: Region, origin: str) -> onnx.GraphProto:
        self.outer.append(self.proto)
        self.proto = proto = onnx.GraphProto(name=self.node_names.fresh(f"{origin}/region"))
        for x in region.inputs:
            self.names[x] = self.tensor_names.fresh(x.label or f"{origin}/state")
            proto.input.append(_declared(self.names[x], x, ()))
        self._write_nodes(region.nodes, ())
        for y in region.outputs:  # each needs a node of the region's own
            name = self.tensor_names.fresh(f"{origin}/result")
            self._add("Identity", [self._name_of(y, origin)], [name], {}, origin)
            proto.output.append(_declared(name, y, ()))
        self.proto = self.outer.pop()
        return proto

    def _add(
        self, op: str, inputs: list[str], outputs: list[str], attrs: Mapping[str, Any], origin: str
    ) -> None:
        name = self.node_names.fresh(f"{origin}/{op}")
        self.proto.node.append(make_node(op, inputs, outputs, attrs, name))

    def _name_of(self, x: Value, origin: str) -> str:
        if x not in self.names:
            if x.data is None:
                raise ConversionError(f"the exporter of {origin!r} used a value of another graph")
            label = x.label or f"{origin}/constant"
            # Constants go in the outermost graph, where every region can read them.
            inner, self.proto = self.proto, [*self.outer, self.proto][0]
            packed = x.packed
            self.names[x] = self._unpack(packed, label) if packed else self._store(x.data, label)
            self.proto = inner
        return self.names[x]

    def _store(self, data: Array, label: str) -> str:
        key = (data.dtype, data.shape, data.tobytes()) if data.nbytes <= _LARGEST_SHARED else ()
        if key in self.shared:
            return self.shared[key]
        self.stored_bytes += data.nbytes
        if self.stored_bytes > _LARGEST_MODEL:
            raise ConversionError("the weights pass the 2 GiB that one ONNX file can hold")
        name = self.tensor_names.fresh(label)
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(data, order="C"), name))
        if key:
            self.shared[key] = name
        return name

    def _unpack(self, packed: Packed, label: str) -> str:
        """Nodes that restore a constant: runtimes fuse the QDQ form, and fold the other on load."""
        stored, quant, is_qdq, shift = packed
        steps: list[tuple[str, list[Array], dict[str, int]]]
        if quant and is_qdq:
            if stored.dtype == INT8:
                # Without VNNI, x86 runtimes let products with int8 weights saturate; not uint8.
                stored = stored.view(UINT8) ^ np.uint8(128)
                quant = replace(quant, zero_point=quant.zero_point + 128)
            axis = {} if quant.axis is None else {"axis": quant.axis}
            steps = [("DequantizeLinear", scale_and_zero(quant, stored.dtype), axis)]
        else:
            steps = [("Cast", [], {"to": element_type(FLOAT32)})]
            if quant:
                terms = ("Sub", quant.zero_point), ("Mul", quant.scale), ("Add", shift)
                steps += [
                    (op, [quant.aligned(term, stored.ndim).astype(FLOAT32)], {})
                    for op, term in terms
                    if term is not None and (op == "Mul" or term.any())
                ]
        name = self._store(stored, label)
        for op, operands, attrs in steps:
            inputs = [name, *(self._store(x, f"{label}/constant") for x in operands)]
            name = self.tensor_names.fresh(f"{label}/{op}")
            self._add(op, inputs, [name], attrs, label)
        return name


def _declared(name: str, value: Value, shape: Shape) -> onnx.ValueInfoProto:
    if value.item:
        return helper.make_tensor_sequence_value_info(name, element_type(value.item.dtype), None)
    if value.dims is None:
        return helper.make_tensor_value_info(name, element_type(value.dtype), None)
    names = [isinstance(n, Dim) and name_of(n) for n in shape] + [None] * len(value.dims)
    dims = [n if n >= 0 else names[i] or f"{name}_dim{i}" for i, n in enumerate(value.dims)]
    return helper.make_tensor_value_info(name, element_type(value.dtype), dims)
