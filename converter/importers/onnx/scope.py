"""What the names in a graph mean, in which order its nodes run, and where functions come from."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from opulate.base.errors import ConversionError, ModelError, Undetermined
from opulate.converter.importers.onnx import protos
from opulate.converter.importers.onnx.table import domain_key


@dataclass(frozen=True)
class Scope:
    """What the names in a graph or in a function's body mean."""

    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    types: ChainMap[str, onnx.TypeProto] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    path: str = ""
    is_standard: bool = False
    """Whether this is ONNX's own definition of an operator, whose nodes the user never wrote."""


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_key(entry.domain): entry.version for entry in imports}


def look_up(name: str, scope: Scope) -> Any:
    if name not in scope.values:
        raise ConversionError(f"nothing computes {name!r}")
    return scope.values[name]


def schema_of(node: onnx.NodeProto, scope: Scope) -> onnx.defs.OpSchema | None:
    domain = domain_key(node.domain)
    try:
        return onnx.defs.get_schema(node.op_type, scope.opsets[domain], domain)
    except (KeyError, TypeError, onnx.defs.SchemaError):
        return None


def resolve(node: onnx.NodeProto, scope: Scope) -> onnx.NodeProto:
    """`node` with the enclosing function's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = onnx.NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        source = (
            scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        )
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def standard_body(
    schema: Any, node: onnx.NodeProto, inputs: list[Any], scope: Scope
) -> onnx.FunctionProto | None:
    """ONNX's own definition of an operator in terms of others, if it has one."""
    is_contextual = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if is_contextual
        else schema.function_opset_versions
    )
    if not versions:
        return None
    opset = scope.opsets[domain_key(node.domain)]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if unknown := {attribute.name for attribute in node.attribute} - schema.attributes.keys():
        raise ConversionError(f"the attribute {min(unknown)!r} is not supported")
    try:
        if is_contextual:
            padded = inputs + [None] * (len(node.input) - len(inputs))
            types = [protos.type_of_tensor(value).SerializeToString() for value in padded]
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        else:
            body = schema.get_function_with_opset_version(version)
    except Exception as error:  # any of several C++ exceptions
        raise ModelError(f"ONNX cannot expand it: {error}") from error
    if not body:
        raise Undetermined("ONNX cannot expand it for these attributes and input types")
    function = onnx.FunctionProto()
    function.ParseFromString(body)
    return function


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[tuple[int, onnx.NodeProto]]:
    """Each node after those it reads from. Files should be sorted already, but not all are."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    order: dict[int, None] = {}
    entered: set[int] = set()
    stack = list(range(len(nodes)))[::-1]
    while stack:
        index = stack[-1]
        if index in entered:
            order[stack.pop()] = None
        else:
            entered.add(index)
            needs = [makers[name] for name in _names_read(nodes[index]) if name in makers]
            stack += [need for need in needs if need not in entered]
    return [(index, nodes[index]) for index in order]


def _names_read(node: onnx.NodeProto) -> list[str]:
    names = list(node.input)
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            graph = attribute.g
            own = {name for inner in graph.node for name in inner.output}
            own.update(entry.name for entry in (*graph.input, *graph.initializer))
            inside = [name for inner in graph.node for name in _names_read(inner)]
            names += [n for n in (*inside, *(o.name for o in graph.output)) if n not in own]
    return names
