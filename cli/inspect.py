"""`opulate inspect`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from opulate.base.dims import Dim, is_static, name_of
from opulate.base.errors import printable
from opulate.cli.console import json_option, print_json, print_table, say
from opulate.cli.input_options import shape_option
from opulate.cli.options import load_with_shapes, model_argument
from opulate.graph import Model, Node, Tensor
from opulate.graph.display import (
    counted,
    declared_type,
    describe_params,
    format_bytes,
    format_count,
    stored_bytes,
)
from opulate.graph.infer.calls import infer_model
from opulate.graph.names import unique_names
from opulate.graph.tensor import has_scale
from opulate.inputs.arrays import input_specs
from opulate.registry import Site
from opulate.registry.dispatch import find_kernel
from opulate.registry.primitive import V0
from opulate.schema.dtypes import Shape


@click.command()
@model_argument
@shape_option
@click.option("--brief", is_flag=True, help="Leave out the list of nodes.")
@json_option
def command(path: Path, shapes: Mapping[str, Shape], brief: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs, nodes, sizes and FLOPs."""
    report = _Report(load_with_shapes(path, shapes))
    if as_json:
        print_json(report.document(brief))
        return
    report.print_summary()
    report.print_operators()
    if not brief:
        report.print_nodes()
    for fault in report.faults:
        say(f"warning: {fault}", stderr=True)


class _Report:
    """Shapes are worked out again where a rule can tell them; the rest are the file's hints."""

    def __init__(self, model: Model) -> None:
        self.model = model
        inference = infer_model(model)
        inference.annotate(proven := inference.proven())
        self.known = {tensor: inference.spec(tensor) for tensor in (*model.inputs, *proven)}
        self.faults = list(map(str, inference.faults.values()))
        sites = ((node, inference.sites.get(node)) for node in model.subgraphs[0].nodes)
        self.flops = {n: site.params.flops(site) for n, site in sites if site and _is_static(site)}
        self.is_complete = len(self.flops) == len(model.nodes)
        self.keys = {tensor: key for key, tensor in reversed(model.tensors_by_name().items())}
        self.names = dict(zip(model.nodes, unique_names(model.nodes, "node"), strict=True))
        self.ends = {
            "inputs": dict(zip(input_specs(model), model.inputs, strict=True)),
            "outputs": dict(zip(unique_names(model.outputs, "output"), model.outputs, strict=True)),
        }
        self.by_operator = defaultdict(list)
        for node in model.nodes:
            self.by_operator[node.op].append(node)

    def document(self, brief: bool) -> dict[str, Any]:
        model = self.model
        document: dict[str, Any] = {
            "file": model.source,
            "name": model.name,
            "version": model.version,
            "schema_version": model._schema_version,
            "weight_bytes": stored_bytes(model.tensors),
            "weight_count": self.weight_count(),
            "flops": sum(self.flops.values()) if self.is_complete else None,
            "operators": {op: len(nodes) for op, nodes in self.by_operator.items()},
            "faults": self.faults,
        }
        for role, tensors in self.ends.items():
            document[role] = [self.tensor(t) | {"name": name} for name, t in tensors.items()]
        if not brief:
            document["nodes"] = [
                self.node(node) | {"subgraph": index}
                for index, graph in enumerate(model.subgraphs)
                for node in graph.nodes
            ]
            document["tensors"] = [self.tensor(tensor) for tensor in model.tensors]
        return document

    def tensor(self, tensor: Tensor) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "name": self.keys[tensor],
            "dtype": str(tensor.dtype),
            "shape": None if self.type_of(tensor).endswith("[?]") else tensor.shape,
            "format": tensor.format,
            "is_constant": tensor.is_constant,
            "stored_bytes": stored_bytes([tensor]),
        }
        if (spec := self.known.get(tensor)) and not is_static(spec.shape):
            entry["extents"] = [name_of(n) if isinstance(n, Dim) else n for n in spec.shape]
        if has_scale(tensor):
            entry["scale"] = [quant.scale for quant in tensor.quant]
            entry["zero_point"] = [quant.zero_point for quant in tensor.quant]
        return entry

    def node(self, node: Node) -> dict[str, Any]:
        return {
            "name": self.names[node],
            "op": node.op,
            "params": {name: value for name, value in node.params if name != "op"},
            "inputs": [self.keys[tensor] for tensor in node.inputs],
            "outputs": [self.keys[tensor] for tensor in node.outputs],
            "quant_type": node.quant_type,
            "has_kernel": _has_kernel(node),
            "weight_bytes": stored_bytes(set(node.inputs)),
            "flops": self.flops.get(node),
        }

    def type_of(self, tensor: Tensor) -> str:
        spec = self.known.get(tensor)
        if spec and not is_static(spec.shape):
            return f"{tensor.dtype}[{', '.join(map(_extent_text, spec.shape))}]"
        if spec is None or tensor.shape:
            return declared_type(tensor, self.model)
        return "object" if spec.dtype.kind == "O" else f"{tensor.dtype}[]"

    def weight_count(self) -> int:
        return sum(tensor.size for tensor in self.model.tensors if tensor.is_constant)

    def costs(self, nodes: Sequence[Node]) -> tuple[str, str]:
        """The weights and the FLOPs of `nodes`."""
        weights = stored_bytes({tensor for node in nodes for tensor in node.inputs})
        flops = sum(self.flops.get(node, 0) for node in nodes)
        is_known = all(node in self.flops for node in nodes)
        return format_bytes(weights) if weights else "", format_count(flops) if is_known else "?"

    def print_summary(self) -> None:
        model = self.model
        say(model.source + f" ({model.version})" * bool(model.version), style="bold")
        if model._schema_version == V0:
            say("From before MSL2, shown in today's primitives; `opulate convert` rewrites it.")
        graphs = f" in {len(model.subgraphs)} subgraphs" * (len(model.subgraphs) > 1)
        weights = f"{self.weight_count():,} weights in {format_bytes(stored_bytes(model.tensors))}"
        work = format_count(sum(self.flops.values()), "FLOP")
        if any(-1 in tensor.shape for tensor in model.inputs):
            work = "give --shape to count FLOPs"
        elif not self.is_complete:
            work = f"at least {work}"
        say(f"{counted(len(model.nodes), 'node')}{graphs}, {weights}, {work}")
        say()
        rows = [
            (role[:-1], name, self.type_of(tensor), _labels(tensor))
            for role, tensors in self.ends.items()
            for name, tensor in tensors.items()
        ]
        print_table(("", "Name", "Type", ""), rows)

    def print_operators(self) -> None:
        groups = sorted(self.by_operator.items(), key=lambda group: -len(group[1]))
        rows = [
            (op, len(nodes), *self.costs(nodes), "" if _has_kernel(nodes[0]) else "no kernel")
            for op, nodes in groups
        ]
        say()
        print_table(("Operator", ">Nodes", ">Weights", ">FLOPs", ""), rows)

    def print_nodes(self) -> None:
        def row(node: Node) -> tuple[str, ...]:
            name = self.names[node]
            keys = [self.keys[tensor] for tensor in node.outputs]
            shown = keys if len(keys) <= 4 else [*keys[:2], "...", keys[-1]]
            name += f" -> {', '.join(shown)}" * (keys != [name])
            runs = [(kind, len([*run])) for kind, run in groupby(map(self.type_of, node.outputs))]
            outputs = ", ".join(f"{count} x " * (count > 1) + kind for kind, count in runs)
            return name, node.op, outputs, *self.costs([node]), describe_params(node)

        headers = ("Node -> outputs", "Operator", "Type", ">Weights", ">FLOPs", "Parameters")
        for index, graph in enumerate(self.model.subgraphs):
            title = f"Subgraph {index}: {graph.name}" * (len(self.model.subgraphs) > 1)
            say()
            print_table(headers, map(row, graph.nodes), title)


def _is_static(site: Site) -> bool:
    return all(is_static(spec.shape) for spec in (*site.inputs, *site.outputs))


def _extent_text(extent: int) -> str:
    return printable(name_of(extent) or "-1")


def _has_kernel(node: Node) -> bool:
    return find_kernel(node.params) is not None


def _labels(tensor: Tensor) -> str:
    labels = [tensor.format] if len(tensor.shape) == 4 else []
    if has_scale(tensor):
        labels.append(f"scale {tensor.quant[0].scale:.6g}, zero point {tensor.quant[0].zero_point}")
    return ", ".join(labels)
