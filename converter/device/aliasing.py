"""Device rules for nodes that hand on the buffer of a model's input instead of copying it.

The result keeps that address unless exactly one node reads it. Once a resize has freed the buffer,
the next run writes there.
"""

from __future__ import annotations

from typing import Any

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.reductions import reduced_axes
from opulate.converter.device.rules import rule
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_quantized, permutation
from opulate.graph import Node
from opulate.schema.dims import is_static

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims")
_LENDERS = (*_RESHAPES, "Transpose", "ReduceFusion", "StridedSlice")
_KEEP_ONE_ELEMENT = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def _may_change_nothing(node: Node[Any]) -> bool:
    """Whether at some size the result has the input's elements, in their order."""
    x, y = node.inputs[0].shape, node.outputs[0].shape
    if node.op == "Transpose":
        moved = [axis for axis in permutation(node) or () if axis < len(x) and x[axis] > 1]
        return moved == sorted(moved)
    if node.op == "ReduceFusion":
        is_single = all(x[axis] <= 1 for axis in reduced_axes(node) or ())
        return is_single and node.params.mode in _KEEP_ONE_ELEMENT
    return node.op in _RESHAPES or not any(0 <= n < m for m, n in zip(x, y, strict=False))


def _lends_an_input(context: Context, node: Node | None) -> bool:
    while node and not is_quantized(node) and _may_change_nothing(node):
        if node.inputs[0] in context.model.inputs:
            return True
        node = context.producer(node.inputs[0], *_LENDERS)
    return False


def _keeps_an_input(context: Context, node: Node) -> bool:
    y = node.outputs[0]
    is_kept = len(context.readers(y)) > 1 or (context.is_output(y) and node.op not in _RESHAPES)
    can_resize = not all(is_static(x.shape) for x in context.model.inputs)
    return is_kept and can_resize and _lends_an_input(context, node)


@rule(
    _LENDERS,
    "corrupts its memory here when a model that has run is resized",
    lambda n: n.inputs[0].shape or n.outputs[0].shape,
    given=_keeps_an_input,
    severity="risk",
)
def with_a_buffer_of_its_own(editor: Editor, node: Node) -> Replacement:
    """A Concat always copies, but takes no scalar."""
    if node.outputs[0].shape:
        return emit.add("Concat", *editor.redo(node), axis=0)
    return editor.redo(node, [emit.add("Concat", node.inputs[0], axis=0), *node.inputs[1:]])
