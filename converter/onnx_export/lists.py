"""Dropping the tensor lists that a value only passes through, as `fix` writes them for a device."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.registered import rewrite
from opulate.graph import Model, Node


def without_passing_lists(model: Model) -> Model:
    has_lists = any(node.op == "TensorListGetItem" for node in model.nodes)
    return rewrite(model, _row_of_source) if has_lists else model


def _row_of_source(editor: Editor, node: Node) -> Replacement:
    is_item = node.op == "TensorListGetItem"
    source = editor.producer(node.inputs[0], "TensorListFromTensor") if is_item else None
    return emit.gather(source.inputs[0], emit.scalar(node.inputs[1]), 0) if source else None
