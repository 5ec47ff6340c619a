"""Device rules for the file as a whole, and for tensors whatever node reads them."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.device.rules import ANY, file_rule, loud, note, silent
from opulate.converter.hints import annotate, from_hints
from opulate.converter.passes.editor import Editor, Replacement, editors
from opulate.graph import Model, Node, Tensor
from opulate.graph.control.raising import raise_in_place
from opulate.graph.names import unique_names
from opulate.graph.quantization import is_weight_quantized
from opulate.graph.structure import WRITTEN_VERSION
from opulate.graph.tensor import has_scale


def _reads_no_input(model: Model) -> bool:
    used = {*model.outputs, *(tensor for node in model.nodes for tensor in node.inputs)}
    return used.isdisjoint(model.inputs)


file_rule("refuses or hangs on a model that reads no input", _reads_no_input)


def _uncomputed_outputs(model: Model) -> list[Tensor]:
    computed = {tensor for node in model.nodes for tensor in node.outputs}
    computed.update(*(graph.inputs for graph in model.subgraphs[1:] if graph.nodes))
    return [tensor for tensor in model.outputs if tensor not in computed]


@file_rule("needs each output to be computed by a node", _uncomputed_outputs)
def compute_outputs(model: Model) -> None:
    pending = set(_uncomputed_outputs(model))
    for editor in editors(model, annotate(model, from_hints(model))):
        graph = editor.graph
        if any(node.op == "Call" for node in graph.nodes):
            continue
        for old in [t for t in model.outputs if t in pending]:
            pending.discard(old)
            editor.work_at(Node("Depend", name=old.name))
            new = emit.copy(old)
            new.name = old.name
            if old not in model.inputs:
                old.name = ""
            model.outputs = [new if tensor is old else tensor for tensor in model.outputs]
            graph.outputs = [new if tensor is old else tensor for tensor in graph.outputs]


def _repeats_output_names(model: Model) -> bool:
    names = [tensor.name for tensor in dict.fromkeys(model.outputs) if tensor.name]
    return len(set(names)) < len(names)


@file_rule("refuses outputs that share a name", _repeats_output_names)
def rename_outputs(model: Model) -> None:
    outputs = list(dict.fromkeys(model.outputs))
    for tensor, name in zip(outputs, unique_names(outputs, "output"), strict=True):
        tensor.name = name


def _confuses_nodes(model: Model) -> bool:
    names = [node.name for node in model.nodes if not set(node.inputs).isdisjoint(model.inputs)]
    return len(set(names)) < len(names)


@file_rule("confuses nodes of the same name that read the inputs", _confuses_nodes, is_silent=True)
def rename_nodes(model: Model) -> None:
    for node, name in zip(model.nodes, unique_names(model.nodes, "node"), strict=True):
        node.name = name


def _needs_version(model: Model) -> bool:
    return not model.version and any(
        len(tensor.quant) > 1
        and has_scale(tensor)
        and node.op == "Conv2dTransposeFusion"
        and tensor.shape[:1] != (len(tensor.quant),)
        for node in model.nodes
        for tensor in node.inputs
    )


@file_rule(
    "misreads the channels of quantised weights in a file with no version",
    _needs_version,
    is_silent=True,
)
def state_version(model: Model) -> None:
    for node in model.nodes:
        if node.quant_type == "QUANT_NONE" and is_weight_quantized(node, None):
            node.quant_type = "QUANT_WEIGHT"  # which goes without saying only in early files
    model.version = WRITTEN_VERSION


@silent(
    ANY,
    "takes Huffman-coded weights for plain bytes",
    lambda n: any(t.stored and t.stored.is_huffman_coded for t in n.inputs),
)
def decode_weights(editor: Editor, node: Node) -> Replacement:
    inputs = [
        Tensor.constant(np.asarray(t.data), quant=t.quant)
        if t.stored and t.stored.is_huffman_coded
        else t
        for t in node.inputs
    ]
    return editor.redo(node, inputs)


loud(
    ANY,
    "hangs or crashes on a tensor with no elements",
    lambda n: any(0 in t.shape for t in n.outputs + n.inputs * (n.op != "Concat")),
)


# Widened weights are remembered by their address, even after their model has been freed.
note(
    ANY,
    "may misread float16 constants, this node's among them, when a process loads its second "
    "model with the Python package",
    lambda n: any(t.is_constant and t.dtype == np.float16 for t in n.inputs),
)


def _bare_partials(model: Model) -> list[Node]:
    partials = (node for node in model.nodes if node.op == "PartialFusion")
    return [node for node in partials if not node.inputs and model.inputs]


@file_rule("refuses a call with no arguments", _bare_partials)
def pass_a_token(model: Model) -> None:
    """Subgraphs start when their inputs arrive, so each gets one that it may ignore."""
    bare = set(_bare_partials(model))
    for index in {node.params.called_subgraphs()[0] for node in bare}:
        model.subgraphs[index].inputs.append(Tensor(f"token_{index}"))
    for graph in model.subgraphs:
        for node in bare.intersection(graph.nodes):
            node.inputs = graph.inputs[:1]
            if node.inputs:
                token = model.subgraphs[node.params.called_subgraphs()[0]].inputs[0]
                token.shape, token.dtype = node.inputs[0].shape, node.inputs[0].dtype


def _calls_without_branching(model: Model) -> bool:
    ops = {node.op for node in model.nodes}
    return "Call" in ops and ops.isdisjoint(("Switch", "SwitchLayer"))


@file_rule("fails on a call in a model that has no Switch", _calls_without_branching)
def inline_calls(model: Model) -> None:
    raise_in_place(model)
