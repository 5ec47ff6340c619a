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
from opulate.converter.onnx_export.graph import OnnxGraph, Value
from opulate.converter.onnx_export.quantized import dequantize, packed_form, quantize
from opulate.converter.onnx_export.table import find_exporter, has_exporter
from opulate.graph import Model, Node
from opulate.graph.edit.expansion import lowered
from opulate.graph.infer.constants import Constants, constant_output
from opulate.graph.infer.inference import Inference, hint_of, opened
from opulate.graph.names import unique_names
from opulate.graph.node import needed_for
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import blame, check_input_count
from opulate.registry.specs import DYNAMIC_INT8
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import INT8, OBJECT, UNRANKED


class Walk:
    """The shape rules check each node, fold the constants, and name the open extents."""

    def __init__(self, model: Model, custom_domain: str | None = None) -> None:
        for tensor in model.inputs:
            if tensor.dtype == OBJECT:
                raise ConversionError(f"input {tensor.name!r}: strings are not exported to ONNX")
        model, found = lowered(model, lambda node: not has_exporter(node.params), is_to_run=False)
        self.model, self.graph = model, OnnxGraph()
        self._unlowered, self._custom_domain = found.refusals, custom_domain
        self.inference = Inference(Constants(model.version))
        self._has_calls = any(n.params.called_subgraphs() for n in model.subgraphs[0].nodes)
        for name, tensor in zip(unique_names(model.inputs, "input"), model.inputs, strict=True):
            self.inference.add_input(tensor, name)
        self.values = {t: self._stand_in(spec) for t, spec in self.inference.specs.items()}
        self.refusals: list[str] = []
        self._constants: dict[TensorSpec, Value] = {}

    def run(self) -> list[Value]:
        """The model's outputs, unless there are `refusals`."""
        for node in needed_for(self.model.outputs, self.model.nodes, lambda _: self._has_calls):
            try:
                self._export(node)
            except OpulateError as error:
                reason = str(error)
                self.refusals.append(reason if str(node) in reason else f"{node}: {reason}")
        if self.refusals:
            return []
        return [
            self.values.get(tensor) or self.graph.constant(constant_output(tensor).value)
            for tensor in self.model.outputs
        ]

    def _export(self, node: Node) -> None:
        computed = [tensor for tensor in node.inputs if tensor.stored is None]
        if self._has_calls or not all(tensor in self.values for tensor in computed):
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
            raise ConversionError("strings and tensor lists are not exported")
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
