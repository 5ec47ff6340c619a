"""Exporting a model's nodes in turn, and collecting every refusal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.base.errors import ConversionError, OpulateError
from opulate.converter.onnx_export.custom import in_domain
from opulate.converter.onnx_export.graph import OnnxGraph, Value, either
from opulate.converter.onnx_export.lists import constant_list, stacked
from opulate.converter.onnx_export.quantized import dequantize, packed_form, quantize
from opulate.converter.onnx_export.table import find_exporter, has_exporter
from opulate.graph import Model, Node, Subgraph, Tensor
from opulate.graph.control.nodes import ControlNode, While
from opulate.graph.control.raising import raised
from opulate.graph.edit.expansion import lowered
from opulate.graph.infer.constants import Constants, constant_output
from opulate.graph.infer.inference import Inference, hint_of, opened
from opulate.graph.names import unique_names
from opulate.graph.node import needed_for
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import blame, check_input_count
from opulate.registry.specs import DYNAMIC_INT8
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import BOOL, INT8, INT64, OBJECT, UNRANKED


class _Refused(Exception):
    """A region has no outputs to give, since nodes have been refused."""


class Exporter:
    """The shape rules check each node, fold the constants, and name the open extents."""

    def __init__(self, model: Model, custom_domain: str | None = None) -> None:
        for tensor in model.inputs:
            if tensor.dtype == OBJECT:
                raise ConversionError(f"input {tensor.name!r}: strings are not exported to ONNX")
        model, found = lowered(model, lambda node: not has_exporter(node.params), is_to_run=False)
        model, origins = raised(model) or (model, {})
        self.model, self.graph, self._custom_domain = model, OnnxGraph(), custom_domain
        self._unlowered = {
            n: e for n in model.nodes if (e := found.refusals.get(origins.get(n, n)))
        }
        self.inference = Inference(Constants(model.version))
        self._has_calls = any(n.params.called_subgraphs() for n in model.subgraphs[0].nodes)
        for name, tensor in zip(unique_names(model.inputs, "input"), model.inputs, strict=True):
            self.inference.add_input(tensor, name)
        self.values = {t: self._stand_in(spec) for t, spec in self.inference.specs.items()}
        self.refusals: list[str] = []
        self._constants: dict[TensorSpec, Value] = {}

    def run(self) -> list[Value]:
        """The model's outputs, unless there are `refusals`."""
        nodes = self.model.nodes if self._has_calls else self.model.subgraphs[0].nodes
        try:
            results = self._region(Subgraph("", [], self.model.outputs, list(nodes)))
        except _Refused:
            return []
        return [stacked(self.graph, y) if y.item else y for y in results]

    def _region(self, region: Subgraph, *arguments: Value) -> list[Value]:
        self.values.update(zip(region.inputs, arguments, strict=True))
        for node in needed_for(region.outputs, region.nodes, lambda _: self._has_calls):
            try:
                self._export(node)
            except OpulateError as error:
                reason = str(error)
                self.refusals.append(reason if str(node) in reason else f"{node}: {reason}")
            except _Refused:
                pass
        if self.refusals:
            self.refusals = list(dict.fromkeys(self.refusals))  # a condition is exported twice
            raise _Refused
        return list(map(self._value, region.outputs))

    def _value(self, tensor: Tensor) -> Value:
        if tensor in self.values:
            return self.values[tensor]
        if tensor.stored and tensor.stored.is_description:
            return constant_list(self.graph, tensor.stored.raw.tobytes())
        return self.graph.constant(constant_output(tensor).value)

    def _branch(self, node: ControlNode) -> list[Value]:
        condition = self.graph.scalar(self._value(node.operands[0]), BOOL)
        if condition.data is not None:
            return self._region(node.regions[0 if condition.data else 1])
        return self.graph.branch(condition, *(partial(self._region, r) for r in node.regions))

    def _loop(self, loop: While) -> list[Value]:
        """ONNX tests at the end of the body, so the condition is written there and before it."""
        graph, count = self.graph, len(loop.state)
        firsts, lengths = (list(map(self._value, loop.operands))[s] for s in np.s_[:count, count:])

        def test(state: Sequence[Value]) -> Value:
            return graph.scalar(self._region(loop.condition, *state)[0], dtype=BOOL)

        state = list(map(self._variable, loop.state, firsts))
        with graph.region(Value(graph, INT64, ()), Value(graph, BOOL, ()), *state) as body:
            results = self._region(loop.body, *state)
            body.outputs = [test(results[:count]), *results]
        operands = [None, test(firsts), *firsts]
        finals = list(map(either, state, results))
        rows = [Value(graph, x.dtype, (-1, *x.shape)) for x in results[count:]]
        graph.origin = loop.name
        graph.declared("Loop", operands, finals + rows, body=body)
        return finals + list(map(self._padded, rows, lengths))

    def _variable(self, tensor: Tensor, first: Value) -> Value:
        shape = self.inference.spec(tensor).shape
        dims = None if shape == UNRANKED else hint_of(shape)
        item = first.item and Value(self.graph, first.item.dtype, None)
        return Value(self.graph, first.dtype, () if item else dims, item=item, label=tensor.name)

    def _padded(self, stack: Value, length: Value) -> Value:
        if length.data is not None and length.data.item() <= 0:
            return stack
        graph = self.graph
        missing = graph.op("Max", graph.scalar(length) - graph.extent(stack, 0), 0)
        return graph.op("Pad", stack, [0, missing], None, [0])

    def _export(self, node: Node) -> None:
        is_reached = all(
            x in self.values or x.is_constant or not self.refusals for x in node.inputs
        )
        if isinstance(node, ControlNode):
            if is_reached:
                self.inference.visit(node)
                self.graph.origin = node.name
                results = self._loop(node) if isinstance(node, While) else self._branch(node)
                self.values.update(zip(node.outputs, results, strict=True))
            return
        if self._has_calls or not is_reached:
            self._exporter(node)  # past a refusal, this is all that can be told
            return
        site, is_known = self._site(node)
        if is_known and all(_is_plain_constant(spec) for spec in site.outputs):
            results = [self.graph.constant(spec.value) for spec in site.outputs]
        else:
            if is_known:  # stand-ins, so that later nodes are checked even if this one is refused
                self.values.update(
                    zip(node.outputs, map(self._stand_in, site.outputs), strict=True)
                )
            results = self._lower(node, site, is_known)
        for tensor, value, declared in zip(node.outputs, results, site.outputs, strict=True):
            source = (
                value.transposes[0] if value.transposes else value
            )  # which may be all that stays
            value.label, source.label = value.label or tensor.name, source.label or tensor.name
            self.values[tensor] = value
            if not is_known:
                self.inference.specs[tensor] = _spec_of(value, declared)

    def _exporter(self, node: Node) -> tuple[Callable[..., Any], str]:
        """The function, and whose it is."""
        if self._custom_domain and node.primitive.is_custom and not has_exporter(node.params):
            return partial(in_domain, self._custom_domain, node), BUILT_IN
        if node in self._unlowered:
            raise self._unlowered[node]
        try:
            entry = find_exporter(node.params)
        except ConversionError as error:
            hint = "; custom_domain (--custom-domain) keeps it as a node of another domain"
            raise ConversionError(f"{error}{hint * node.primitive.is_custom}") from None
        return entry.value, entry.owner

    def _site(self, node: Node) -> tuple[Site, bool]:
        """The node as exporters see it, with -1 for open extents; and whether its rule can tell."""
        site = self.inference.site(node)
        if all(spec.value is not None for spec in site.inputs):
            return self.inference.advance(node)
        self.inference.visit(node)
        if node in self.inference.faults:
            raise self.inference.faults[node]
        found = self.inference.sites.get(node)
        is_known = found is not None and all(spec.shape != UNRANKED for spec in found.outputs)
        outputs = found.outputs if found and is_known else site.outputs
        inputs, outputs = (tuple(map(_with_hints, specs)) for specs in (site.inputs, outputs))
        return replace(site, inputs=inputs, outputs=outputs), is_known

    def _stand_in(self, spec: TensorSpec) -> Value:
        if spec.dtype == DYNAMIC_INT8:
            return Value(
                self.graph, INT8, hint_of(spec.shape), real=self._stand_in(spec.like(dtype="f"))
            )
        return Value(self.graph, spec.dtype, hint_of(spec.shape))

    def _lower(self, node: Node, site: Site, is_known: bool) -> list[Value]:
        (exporter, owner), graph = self._exporter(node), self.graph
        check_input_count(site.params, len(site.inputs))
        graph.site, graph.has_shapes, graph.origin = site, is_known, node.name or node.op
        is_dynamic = any(spec.dtype == DYNAMIC_INT8 for spec in site.inputs)
        inputs = [self._operand(node, site, at, is_dynamic) for at in range(len(node.inputs))]
        try:
            returned = exporter(site.params, graph, *inputs)
            results = list(returned) if isinstance(returned, list | tuple) else [returned]
            if len(results) < len(node.outputs) or not all(isinstance(y, Value) for y in results):
                raise ConversionError(
                    f"expected {len(node.outputs)} values, found {returned!r}; "
                    "return what `graph.op` gives"
                )
            results = results[: len(node.outputs)]
            if site.is_quantized and not site.params.reads_quantized:
                pairs = zip(results, site.outputs, strict=True)
                results = [quantize(y, spec) if y.dtype.kind == "f" else y for y, spec in pairs]
            if is_known:
                _hold_to(results, site.outputs)
        except MemoryError:
            raise
        except Exception as error:
            raise blame(site, owner, "ONNX exporter", error)  # noqa: B904
        return results

    def _operand(self, node: Node, site: Site, position: int, is_dynamic: bool) -> Value:
        tensor, spec = node.inputs[position], site.inputs[position]
        if spec.dtype == OBJECT:
            if tensor.is_constant:
                raise ConversionError("strings are not exported")
            return self._value(tensor)
        as_real = (site.is_quantized and not site.params.reads_quantized) or is_dynamic
        if tensor not in self.values and spec not in self._constants:
            constant = self._constants[spec] = self.graph.constant(spec.value)
            constant.label, constant.packed = (
                tensor.name,
                packed_form(node, position, spec, self.model),
            )
        value = self.values.get(tensor) or self._constants[spec]
        return dequantize(value, spec.quant, is_qdq=not is_dynamic) if as_real else value


def _with_hints(spec: TensorSpec) -> TensorSpec:
    shape = (-1,) if spec.shape == UNRANKED else hint_of(spec.shape)
    return spec if is_static(spec.shape) else spec.with_shape(shape)


def _is_plain_constant(spec: TensorSpec) -> bool:
    return isinstance(spec.value, np.ndarray) and spec.dtype.kind in "biuf"


def _spec_of(value: Value, declared: TensorSpec) -> TensorSpec:
    dtype = DYNAMIC_INT8 if value.real else value.dtype
    quant = declared.quant if dtype == declared.dtype else None
    shape = UNRANKED if value.dims is None else opened(value.dims)
    return TensorSpec(shape, dtype, value.data, quant, declared.format)


def _hold_to(results: Sequence[Value], specs: Sequence[TensorSpec]) -> None:
    """Check the results against the shape rule, and keep the extents that only it knows."""
    for value, spec in zip(results, specs, strict=True):
        found = _with_hints(_spec_of(value, spec))
        fits = value.dims is None or (
            found.ndim == spec.ndim
            and all(a == b or -1 in (a, b) for a, b in zip(found.shape, spec.shape, strict=True))
        )
        if not fits or found.dtype != spec.dtype:
            raise ConversionError(f"the ONNX form gives {found}, but the operator gives {spec}")
        value.dims = tuple(map(max, value.dims or spec.shape, spec.shape))
