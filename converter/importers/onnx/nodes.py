"""Going through an ONNX model's graphs and functions, and finding what converts each node."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from opulate.base.errors import (
    ConversionError,
    located,
    printable,
)
from opulate.converter import emit
from opulate.converter.hints import without_extents
from opulate.converter.importers.onnx import float16, protos
from opulate.converter.importers.onnx.dynamic import recognized
from opulate.converter.importers.onnx.graph import current
from opulate.converter.importers.onnx.scope import (
    Scope,
    in_order,
    look_up,
    opsets_of,
    resolve,
    schema_of,
    standard_body,
)
from opulate.converter.importers.onnx.table import RULES, OnnxNode, domain_key, qualified
from opulate.converter.importers.onnx.values import Body
from opulate.converter.importers.rules import Rule
from opulate.converter.importers.walker import advice
from opulate.graph import Node, Tensor
from opulate.registry.table import BUILT_IN
from opulate.schema.dtypes import FLOAT32, UNRANKED

OLDEST_OPSET = 7
NEWEST_OPSET = 29
"""The importers were written against the operators' definitions up to this version."""


class Nodes:
    """Converts the nodes of one model onto the current graph."""

    def __init__(self, model: onnx.ModelProto, reader: protos.Reader) -> None:
        self.reader = reader
        self.functions = {(domain_key(f.domain), f.name, f.overload): f for f in model.functions}

    def graph(self, graph: onnx.GraphProto, outer: Scope, *inputs: Any) -> list[Any]:
        """The outputs of `graph`, given its inputs that have no initializer."""
        declared = {v.name: v.type for v in (*graph.input, *graph.value_info, *graph.output)}
        declared |= {w.name: protos.type_of_weight(w) for w in graph.initializer}
        scope = replace(
            outer,
            values=outer.values.new_child(),
            types=outer.types.new_child(declared),
        )
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            value = self.reader.constant(tensor)
            scope.values[value.name] = value
        names = [entry.name for entry in graph.input]
        if len(names) != len(inputs):
            names = [name for name in names if name not in scope.values.maps[0]]
        if len(names) != len(inputs):
            raise ConversionError(f"its graph takes {len(names)} inputs, but gets {len(inputs)}")
        scope.values.update(zip(names, inputs, strict=True))
        self._run(graph.node, scope)
        return [look_up(entry.name, scope) for entry in graph.output]

    def _run(self, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        for position, node in in_order(recognized(nodes)):
            self._visit(node, scope.path + (node.name or f"{node.op_type}_{position}"), scope)

    def _visit(self, node: onnx.NodeProto, name: str, scope: Scope) -> None:
        graph, inputs = current(), [scope.values.get(key) if key else None for key in node.input]
        steps, first_step = graph.steps, len(graph.steps)
        while inputs and inputs[-1] is None:
            inputs.pop()

        def convert() -> list[Any]:
            for key in filter(None, node.input):
                look_up(key, scope)
            results = self._lower(node, name, inputs, scope)
            if any(node.output[len(results) :]):
                raise ConversionError(f"output {len(results)} is not supported")
            return results

        def stand_ins() -> list[Tensor]:
            return [y or graph.stand_in() for y in self._declared(node, inputs, scope)]

        if scope.is_standard:  # a fault is one of the node that the function defines
            graph.count_node()
            with located(f"{node.op_type}, in the function that defines it"):
                results = convert()
        else:
            results = graph.attempt(name, node.op_type, inputs, convert, stand_ins)
            _give_names(node, results, scope.path, [] if graph.refusals else steps[first_step:])
        scope.values.update(zip(node.output, results, strict=False))
        float16.pass_on(node, scope)

    def _lower(self, node: onnx.NodeProto, name: str, inputs: list[Any], scope: Scope) -> list[Any]:
        domain = domain_key(node.domain)
        if not domain and float16.is_cast_to(node, scope):
            if float16.has_type(node.input[0], scope):
                return inputs[:1]
            node, inputs = float16.plain_cast(node), inputs[:1]
        schema = schema_of(node, scope)
        rule = RULES.get(qualified(domain, node.op_type))
        function = self.functions.get((domain, node.op_type, node.overload))
        is_too_new = domain == "" and schema is not None and schema.since_version > NEWEST_OPSET
        if rule and (rule.owner != BUILT_IN or not (is_too_new or function)):
            return self._import(rule, node, name, inputs, scope)
        if function:
            return self._call(function, node, inputs, replace(scope, path=f"{name}/"))
        if schema and (body := standard_body(schema, resolve(node, scope), inputs, scope)):
            return self._call(body, node, inputs, replace(scope, is_standard=True), schema)
        if current().allow_custom and not scope.is_standard:
            return self._custom(node, inputs, scope)
        version = f"version {schema.since_version} of " if schema and is_too_new else ""
        operator = printable(qualified(domain, node.op_type))
        hint = f"; {advice(all(isinstance(value, Tensor) for value in inputs))}"
        raise ConversionError(f"there is no importer for {version}{operator}" + hint * (not schema))

    def _import(
        self, rule: Rule, node: onnx.NodeProto, name: str, inputs: Any, scope: Scope
    ) -> list[Any]:
        opset = scope.opsets.get(domain_key(node.domain), 1)
        context = OnnxNode(node.op_type, name, opset, list(node.output))
        result = current().apply_rule(rule, context, inputs, self._attributes(node, scope))
        results = list(result) if type(result) in (list, tuple) else [result]
        if rule.owner == BUILT_IN:
            return results
        return list(map(_refined, results, self._declared(node, inputs, scope)))

    def _attributes(self, node: onnx.NodeProto, scope: Scope) -> dict[str, Any]:
        def read(attribute: onnx.AttributeProto) -> Any:
            if attribute.type != onnx.AttributeProto.GRAPH:
                return self.reader.attribute(attribute)
            inside = replace(scope, path=f"{current().label}/{attribute.name}/")
            ranks = [len(entry.type.tensor_type.shape.dim) for entry in attribute.g.input]
            return Body(functools.partial(self.graph, attribute.g, inside), ranks)

        return {attribute.name: read(attribute) for attribute in resolve(node, scope).attribute}

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Any],
        outer: Scope,
        schema: onnx.defs.OpSchema | None = None,
    ) -> list[Any]:
        attributes = {a.name: a for a in function.attribute_proto}
        if schema:
            defaults = {key: a.default_value for key, a in schema.attributes.items()}
            attributes |= {key: default for key, default in defaults.items() if default.type}
        attributes |= {a.name: a for a in resolve(node, outer).attribute}
        if len(inputs) > len(function.input):
            raise ConversionError(f"expected {len(function.input)} inputs, found {len(inputs)}")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = replace(
            outer,
            opsets={**outer.opsets, **opsets_of(function.opset_import)},
            values=ChainMap(values),
            types=ChainMap(),
            attributes=attributes,
        )
        self._run(function.node, scope)
        wanted = zip(function.output, node.output, strict=False)
        return [look_up(inner, scope) if outer_name else None for inner, outer_name in wanted]

    def _custom(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope) -> list[Tensor]:
        if not all(isinstance(value, Tensor) for value in inputs):
            raise ConversionError("a Custom node takes only tensors, with none left out")
        attrs = {
            key: emit.values(value, key).tobytes() if isinstance(value, Tensor) else value
            for key, value in self._attributes(node, scope).items()
        }
        for attribute in resolve(node, scope).attribute:
            if attribute.type == onnx.AttributeProto.INT:  # even one that names a type
                attrs[attribute.name] = attribute.i
        unknown = inputs[0].dtype if inputs else FLOAT32
        results = [y or Tensor("", UNRANKED, unknown) for y in self._declared(node, inputs, scope)]
        return current().add_custom(f"Custom:{node.op_type}", inputs, attrs, results)

    def _declared(self, node: onnx.NodeProto, inputs: Any, scope: Scope) -> list[Tensor | None]:
        schema = schema_of(node, scope)
        inferred = protos.infer_outputs(schema, node, inputs) if schema else {}

        def stand_in(name: str) -> Tensor | None:
            try:
                if name in inferred:
                    return protos.tensor_of_type(inferred[name])
                value = protos.tensor_of_type(scope.types[name])
                return replace(value, shape=without_extents(value.shape))
            except (KeyError, ConversionError):
                return None

        return [stand_in(name) for name in node.output]


def _refined(result: Tensor, declared: Tensor | None) -> Tensor:
    """What the source declares, where no shape rule could tell."""
    if result.shape == UNRANKED and declared:
        result.dtype, result.shape = declared.dtype, declared.shape
    return result


def _give_names(node: onnx.NodeProto, results: list[Any], path: str, steps: list[Node]) -> None:
    """Give the source's names to results that have none, or that `steps` made."""
    made = {tensor for step in steps for tensor in step.outputs}
    for key, value in zip(node.output, results, strict=False):
        if key and isinstance(value, Tensor) and (value in made or not value.name):
            value.name = path + key
