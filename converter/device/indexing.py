"""Device rules for gathers, scatters, OneHot, Fill and ConstantOfShape."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.buffers import owns_its_buffer
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import counted_forwards, has_type, is_computed, rank
from opulate.converter.device.primitives import NO_KERNEL
from opulate.converter.device.rules import BOTH, PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers
from opulate.graph import Node, Tensor
from opulate.kernels.operators.creation import ConstantOfShapeParameter, OneHotParameter
from opulate.kernels.operators.scatter import ScatterElementsParameter
from opulate.schema.dtypes import FLOAT32, INT32, UNRANKED, computed_as, dtype_of, type_id_of


@loud("Gather", "refuses a negative axis", lambda n: min(integers(n, 2) or [0]) < 0)
def gather_axis(editor: Editor, node: Node) -> Replacement:
    axes = counted_forwards(node, integers(node, 2) or [])
    return editor.redo(node, [*node.inputs[:2], axes]) if axes else None


_BY_ROWS = "GatherNd ScatterNdUpdate TensorScatterAdd"


def _may_be_negative(context: Context, indices: Tensor) -> bool:
    if (known := indices.data) is not None:
        return bool(known.min(initial=0) < 0)
    while move := context.producer(indices, "Transpose", "Reshape", "Unsqueeze", "Gather"):
        indices = move.inputs[0]
    return not context.producer(indices, "FloorMod", "Where", "NonMaxSuppression", "TopKFusion")


@silent(
    _BY_ROWS,
    "refuses or misplaces indices that are negative",
    lambda n: not is_computed(n, 1),
    given=lambda context, n: _may_be_negative(context, n.inputs[1]),
)
@silent(
    _BY_ROWS,
    "refuses or misplaces computed indices if they are negative",
    lambda n: is_computed(n, 1),
    given=lambda context, n: _may_be_negative(context, n.inputs[1]),
    severity="risk",
)
def wrap_rows(editor: Editor, node: Node) -> Replacement:
    x, rows, *rest = node.inputs
    if not rows.shape or (depth := rows.shape[-1]) < 1:
        return None
    is_known = x.shape != UNRANKED and is_static(x.shape[:depth])
    extents = x.shape[:depth] if is_known else emit.cut(emit.shape_of(x), 0, 0, depth)
    wrapped = emit.cast(rows, INT32) % extents
    return editor.redo(node, [x, wrapped, *rest])


@silent(
    "GatherD",
    "writes to its indices if they are negative, which crashes or misleads their other readers",
    given=lambda context, n: (
        _may_be_negative(context, n.inputs[2]) and not owns_its_buffer(context, n.inputs[2])
    ),
    seen_on=PHONE,
    severity="risk",
)
def wrap_indices(editor: Editor, node: Node) -> Replacement:
    x, axis, indices = node.inputs
    extent = emit.dim(x, emit.one_int(axis, "the axis"))
    return editor.redo(node, [x, axis, emit.cast(indices, INT32) % extent])


@silent(
    "ScatterNdUpdate",
    "updates its input in place, though other nodes read that too",
    given=lambda context, n: (
        context.is_computed(n.inputs[0]) and not owns_its_buffer(context, n.inputs[0])
    ),
    seen_on=BOTH,
)
def update_a_copy(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [emit.add("Concat", node.inputs[0], axis=0), *node.inputs[1:]])


def _scatters_computed_rows(node: Node) -> bool:
    return is_computed(node, 0) and node.inputs[0].shape[1:] == (1,)


def _scatters_plainly(node: Node) -> bool:
    rows = integers(node, 0)
    is_flat = node.inputs[0].shape[1:] == (1,)
    return (
        is_flat and rows is not None and len(set(rows)) == len(rows) and min(rows, default=0) >= 0
    )


@silent(
    "ScatterNd",
    "is wrong for an index depth above 1, and for repeated indices",
    lambda n: not _scatters_plainly(n) and not _scatters_computed_rows(n),
)
@silent(
    "ScatterNd", "is wrong if computed indices repeat", _scatters_computed_rows, severity="risk"
)
def scatter_by_adding(editor: Editor, node: Node) -> Replacement:
    rows, updates, shape = node.inputs
    dtype = FLOAT32 if updates.dtype.kind == "f" else INT32
    attrs: dict[str, Any] = {"data_type": type_id_of(dtype), "value": [0]}
    zeros = emit.add("ConstantOfShape", shape, **attrs)
    total = emit.add("TensorScatterAdd", zeros, rows, emit.cast(updates, dtype))
    return emit.cast(total, computed_as(updates.dtype))


@loud("ScatterElements", NO_KERNEL)
def scatter_by_rows(editor: Editor, node: Node[ScatterElementsParameter]) -> Replacement:
    """Each index becomes a whole row of coordinates."""
    x, indices, updates = node.inputs
    if not is_static(indices.shape) or indices.shape != updates.shape:
        return None
    axis, count = node.params.axis % len(indices.shape), len(indices.shape)
    coordinates = np.indices(indices.shape).reshape(count, -1).T * (np.arange(count) != axis)
    column = emit.reshape(emit.cast(indices, INT32), (indices.size, 1))
    placed = column * np.eye(count, dtype=INT32)[axis]
    rows = placed + coordinates
    values = emit.reshape(updates, (indices.size,))
    return editor.redo(node, [x, rows, values], op="ScatterNdUpdate")


@loud("OneHot", "refuses an axis below -1", lambda n: n.params.axis < -1)
def one_hot_axis(editor: Editor, node: Node[OneHotParameter]) -> Replacement:
    axes = counted_forwards(node, [node.params.axis], more=1)
    return editor.redo(node, axis=axes[0]) if axes else None


@loud("OneHot", "fills only with float32", lambda n: not has_type(n, "float32", position=2))
def one_hot_as_floats(editor: Editor, node: Node) -> Replacement:
    values = [emit.cast(tensor, FLOAT32) for tensor in node.inputs[2:]]
    if any(t.data is None or np.abs(t.data).max() > 2**24 for t in values):
        return None
    (y,) = editor.redo(node, [*node.inputs[:2], *values])
    return emit.cast(y, computed_as(node.inputs[2].dtype))


@loud(
    "ConstantOfShape",
    "fills only with float32 or int32",
    lambda n: n.params.data_type not in map(type_id_of, (FLOAT32, INT32)),
)
def constant_as_floats(editor: Editor, node: Node[ConstantOfShapeParameter]) -> Replacement:
    (y,) = editor.redo(node, data_type=type_id_of(FLOAT32))
    return emit.cast(y, computed_as(dtype_of(node.params.data_type)))


@loud("Fill", "may fail on an int32 value", lambda n: has_type(n, "int32"), severity="risk")
def fill_by_broadcasting(editor: Editor, node: Node) -> Replacement:
    value, shape = node.inputs
    return editor.redo(node, [emit.reshape(value, (1,)), shape], op="BroadcastTo")


loud("Where", "crashes on a scalar", lambda n: len(n.inputs) == 1 and rank(n) == 0)
