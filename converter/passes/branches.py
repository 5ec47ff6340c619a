"""Branches that are decided ahead of time."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.passes.editor import Editor, Replacement
from opulate.graph import Node
from opulate.graph.control.nodes import If


def inline_settled(editor: Editor, node: Node) -> Replacement:
    """An `If` whose condition is known becomes the nodes of the region that it picks."""
    if (
        not isinstance(node, If)
        or (condition := editor.inference.passed(node.operands[0]).value) is None
    ):
        return None
    region = node.regions[0 if condition.item() else 1]
    editor.adopt(region.nodes)
    results = []
    for old, new in zip(node.outputs, region.outputs, strict=True):
        is_free = editor.can_replace(old, new) and not (editor.is_named(old) and new in results)
        results.append(new if is_free else emit.copy(new))
    return results
