"""An ONNX model run a few nodes at a time, so that its tensors are never all in memory."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opulate.base.errors import UnsupportedError, import_extra
from opulate.schema.dtypes import Array

_NODES_AT_ONCE = 12
_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.", "org.pytorch.")


def is_foreign(node: Any, model: Any) -> bool:
    """Whether the operator is someone's own, which neither onnxruntime nor the model defines."""
    if not node.domain or node.domain.startswith(_RUNTIME_DOMAINS):
        return False
    return all((f.domain, f.name) != (node.domain, node.op_type) for f in model.functions)


def run_in_pieces(
    model: Any,
    inputs: Mapping[str, Array],
    run: Callable[[bytes, Mapping[str, Array]], Mapping[str, Array]],
) -> Iterator[tuple[str, Array]]:
    """Each tensor that a node of the main graph computes. `run` returns a model's arrays.

    A foreign node is a piece by itself.
    """
    graph, live = model.graph, dict(inputs)
    reads = [set(_names_read(node)) for node in graph.node]
    last_reader = {name: place for place, names in enumerate(reads) for name in names}
    foreign = [place for place, node in enumerate(graph.node) if is_foreign(node, model)]
    cuts = sorted({len(reads), *foreign, *(place + 1 for place in foreign)})
    start, count = 0, _NODES_AT_ONCE
    while start < len(reads):
        end = min(start + count, cut := cuts[bisect.bisect(cuts, start)])
        nodes, needed = graph.node[start:end], set[str]().union(*reads[start:end])
        written = [name for node in nodes for name in node.output if name]
        feeds = {name: live[name] for name in live if name in needed}
        results = run(_piece(model, nodes, needed, feeds, written), feeds)
        if any(last_reader.get(name, 0) >= end and name not in results for name in written):
            if end == cut:
                raise UnsupportedError("a sequence cannot be carried past a plugin's operator")
            count *= 2  # a sequence cannot be carried from piece to piece
            continue
        yield from results.items()
        live = {k: x for k, x in {**live, **results}.items() if last_reader.get(k, 0) >= end}
        start, count = end, _NODES_AT_ONCE


def _names_read(node: Any) -> Iterator[str]:
    """A node's inputs, and whatever its subgraphs may take from around them."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in graph.output)
            for inner in graph.node:
                yield from _names_read(inner)


def _piece(
    model: Any,
    nodes: Sequence[Any],
    needed: set[str],
    feeds: Mapping[str, Array],
    written: list[str],
) -> bytes:
    onnx = import_extra("onnx", "onnx")
    piece = onnx.ModelProto(
        ir_version=max(model.ir_version, 4),  # before that, each weight had to be an input too
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph, whole = piece.graph, model.graph
    graph.name = "piece"
    graph.node.extend(nodes)
    graph.initializer.extend(t for t in whole.initializer if t.name in needed)
    graph.sparse_initializer.extend(t for t in whole.sparse_initializer if t.values.name in needed)
    declared = {value.name: value for value in whole.input}
    for name, x in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(
            declared.get(name) or onnx.helper.make_tensor_value_info(name, kind, None)
        )
    results = {value.name: value for value in (*whole.value_info, *whole.output)}
    for name in written:
        is_told = is_foreign(nodes[0], model) and name in results  # nothing else may give its type
        graph.output.append(results[name] if is_told else onnx.ValueInfoProto(name=name))
    return bytes(piece.SerializeToString())
