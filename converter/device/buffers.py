"""Which results share a buffer with an input on the official runtime."""

from __future__ import annotations

from typing import Any

from opulate.converter.device.context import Context
from opulate.converter.device.helpers import reduced_axes
from opulate.converter.passes.operands import permutation
from opulate.graph import Node, Tensor

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims")
LENDERS = (*RESHAPES, "Transpose", "ReduceFusion", "StridedSlice")
_KEEP_ONE_ELEMENT = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def may_change_nothing(node: Node[Any]) -> bool:
    """Whether at some size the result has the input's elements, in their order."""
    x, y = node.inputs[0].shape, node.outputs[0].shape
    if node.op == "Transpose":
        moved = [axis for axis in permutation(node) or () if axis < len(x) and x[axis] > 1]
        return moved == sorted(moved)
    if node.op == "ReduceFusion":
        is_single = all(x[axis] <= 1 for axis in reduced_axes(node) or ())
        return is_single and node.params.mode in _KEEP_ONE_ELEMENT
    return node.op in RESHAPES or not any(0 <= n < m for m, n in zip(x, y, strict=False))


def owns_its_buffer(context: Context, x: Tensor) -> bool:
    """Whether the one reader of `x` may overwrite it. A reshape hands on its input's buffer."""
    while context.is_private(x):
        if not (lender := context.producer(x, *LENDERS)) or not may_change_nothing(lender):
            return True
        x = lender.inputs[0]
    return False
