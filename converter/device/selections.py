"""Device rules for NonMaxSuppression, and for tensors that turn out to be empty.

The official runtime skips a kernel whose outputs are all empty, so most operators pass such a
tensor on. Those here fail before that, or have a result to give.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opulate.base.dims import is_static, symbols_in
from opulate.base.errors import Undetermined
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import reduced_axes
from opulate.converter.device.rules import ANY, PHONE, loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers
from opulate.graph import Node, Tensor
from opulate.graph.tensor import has_scale
from opulate.kernels.operators.matmul import MatMulParameter
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.schema.dtypes import BOOL, INT32, UNRANKED

_EMPTY = "when a mask or NMS before it selects nothing"


def _may_reach_limit(node: Node) -> bool:
    scores, limit = node.inputs[1], integers(node, 2)
    if len(node.inputs) < 3 or (scores.shape != UNRANKED and set(scores.shape[:-1]) <= {1}):
        return False
    most = scores.size if is_static(scores.shape) else emit.END
    return limit is None or 0 < max(limit, default=0) < most


@silent("NonMaxSuppression", "applies the limit to the total, not to each class", _may_reach_limit)
def limit_afterwards(editor: Editor, node: Node) -> Replacement:
    """Rows come class by class, best first: one stays unless its class began `limit` rows back."""
    boxes, scores, limit, *thresholds = node.inputs
    if boxes.ndim != 3:
        return None
    (rows,) = editor.redo(node, [boxes, scores, [emit.END], *thresholds])
    count = emit.scalar(emit.cast(emit.saturated(limit), INT32))
    if count.data is not None and 0 <= scores.shape[-1] <= count.data:
        return rows
    classes = emit.gather(rows, 0, 1) * emit.dim(scores, -2) + emit.gather(rows, 1, 1)
    earlier = emit.arange(emit.dim(rows, 0)) - count
    padded = emit.concat([emit.const([-1]), classes], 0)
    stays = emit.not_equal(emit.gather(padded, emit.maximum(earlier + 1, 0), 0), classes)
    return emit.gather(rows, emit.reshape(emit.add("Where", stays), [-1]), 0)


@loud(
    "Where",
    "fails on a Where with one input, as OpenHarmony builds it",
    lambda n: len(n.inputs) == 1,
    seen_on=PHONE,
)
def rows_by_scatter(editor: Editor, node: Node) -> Replacement:
    """Each true element writes its place at its running count. The others share a spare slot."""
    x = node.inputs[0]
    if not x.ndim:
        return None
    flags = emit.reshape(emit.cast(emit.cast(x, BOOL), INT32), [-1])
    flags = emit.concat([emit.const([0]), flags], 0)
    slots = emit.unsqueeze(emit.cumsum(flags, 0) * flags, [1])
    packed = emit.add("ScatterNdUpdate", flags * 0, slots, emit.arange(emit.dim(flags, 0)) - 1)
    rest, columns = emit.cut(packed, 0, 1, emit.reduce("Sum", flags, [0]) + 1), []
    for extent in emit.dims(x)[:0:-1]:
        columns.append(rest % extent)
        rest = (rest - columns[-1]) // extent
    return emit.stack([rest, *columns[::-1]], 1)


def _reads_empty(context: Context, node: Node) -> bool:
    return any(map(context.vanishing.axes, node.inputs))


@loud("GatherNd", f"fails {_EMPTY}", given=_reads_empty, severity="risk")
def gather_flat(editor: Editor, node: Node) -> Replacement:
    x, rows = node.inputs[0], emit.cast(node.inputs[1], INT32)
    depth, extents = emit.fixed_extent(rows, -1), emit.dims(x)
    if not depth:
        return None
    places = [emit.from_front(emit.gather(rows, a, -1), extents[a]) for a in range(depth)]
    flat = places[0]
    for place, extent in zip(places[1:], extents[1:], strict=False):
        flat = flat * extent + place
    # An extent of 0 would mean "as before" to Reshape.
    table = emit.reshape(x, [-1, *extents[depth:]]) if depth > 1 else x
    return emit.gather(table, flat, 0)


def _open_axes(x: Tensor) -> list[int]:
    return [axis for axis, extent in enumerate(emit.known_shape(x)) if extent < 0]


def _with_spare(x: Tensor, axes: list[int], fill: float = 0) -> Tensor:
    """`x` with one more element at the end of each of `axes`."""
    if has_scale(x):
        raise Undetermined("a spare element would need the scale too")
    for axis in axes:
        shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
        if is_static(shape) and math.prod(shape) <= 1024:
            x = emit.concat([x, emit.const(np.full(shape, fill, x.dtype))], axis)
        else:
            x = emit.pad_axis(x, axis, 0, 1, np.array(fill, x.dtype))
    return x


@loud(
    "TensorScatterAdd",
    f"fails {_EMPTY}",
    given=lambda context, n: context.vanishing.axes(n.inputs[1]),
    severity="risk",
)
def add_a_zero(editor: Editor, node: Node) -> Replacement:
    x, rows, updates = node.inputs
    axes = _open_axes(rows)
    if rows.ndim - 1 in axes:
        return None
    return editor.redo(node, [x, _with_spare(rows, axes), _with_spare(updates, axes)])


@loud(
    "TileFusion OneHot",
    f"fails {_EMPTY}",
    given=lambda context, n: context.vanishing.axes(n.inputs[0]),
    severity="risk",
)
def on_a_spare_row(editor: Editor, node: Node[Any]) -> Replacement:
    """Each open axis gets one more element, which is cut off again."""
    x, y = node.inputs[0], node.outputs[0]
    axes = _open_axes(x)
    if node.op == "TileFusion":
        multiples = integers(node, 1) or []
        if node.params.dims or len(multiples) != x.ndim or any(multiples[a] != 1 for a in axes):
            return _tile_by_gathering(node)
    moved = axes
    if node.op == "OneHot":
        moved = [axis + (axis >= node.params.axis % y.ndim) for axis in axes]
    (y,) = editor.redo(node, [_with_spare(x, axes), *node.inputs[1:]])
    for axis in moved:
        y = emit.cut(y, axis, 0, -1)
    return y


def _tile_by_gathering(node: Node[Any]) -> Replacement:
    y, multiples = node.inputs[0], emit.scalars(node.inputs[1])
    axes = list(node.params.dims or range(y.ndim))
    if len(axes) != len(multiples):
        return None
    for axis, multiple in zip(axes, multiples, strict=True):
        if not emit.is_all(multiple, 1):
            extent = emit.dim(y, axis)
            y = emit.gather(y, emit.arange(extent * multiple) % emit.maximum(extent, 1), axis)
    return y


@loud("AddN", f"fails {_EMPTY}", given=_reads_empty, severity="risk")
def add_in_turn(editor: Editor, node: Node) -> Replacement:
    return emit.total(node.inputs)


@loud(
    "ReduceFusion",
    f"fails {_EMPTY}",
    given=lambda context, n: {*context.vanishing.axes(n.inputs[0])} & {*(reduced_axes(n) or ())},
    severity="risk",
)
def reduce_with_identity(editor: Editor, node: Node[ReduceParameter]) -> Replacement:
    x, mode = node.inputs[0], node.params.mode
    axes = [axis for axis in reduced_axes(node) or () if x.shape[axis] < 0]
    if mode == "ReduceMean" or x.dtype.itemsize == 1:
        return None
    identity = float(mode == "ReduceProd")
    if mode in ("ReduceMax", "ReduceMin"):
        identity = emit.extreme(x, lowest=mode == "ReduceMax")
    return editor.redo(node, [_with_spare(x, axes, identity), *node.inputs[1:]])


def _inner_axes(node: Node[MatMulParameter]) -> list[int]:
    a, b = (len(x.shape) for x in node.inputs[:2])
    return [max(a - 1 - node.params.transpose_a, 0), max(b - 2 + node.params.transpose_b, 0)]


@silent(
    "MatMulFusion",
    f"gives garbage {_EMPTY}",
    given=lambda context, n: _inner_axes(n)[0] in context.vanishing.axes(n.inputs[0]),
    severity="risk",
)
def multiply_with_zeros(editor: Editor, node: Node[MatMulParameter]) -> Replacement:
    pairs = zip(node.inputs, _inner_axes(node), strict=False)
    return editor.redo(node, [*(_with_spare(x, [axis]) for x, axis in pairs), *node.inputs[2:]])


loud(
    ANY,
    f"crashes on an output with no elements, as this is {_EMPTY}",
    given=lambda context, n: any(
        context.is_output(y) and context.vanishing.axes(y) for y in n.outputs
    ),
    severity="risk",
    is_said_once=True,
)


def _extends_a_cache(context: Context, node: Node[Any]) -> bool:
    """Whether the model takes one part, and returns the whole, or rows of it, in the same shape."""
    axis, model = node.params.axis, context.model
    if not all(x.shape and x.shape != UNRANKED for x in (*node.inputs, *node.outputs)):
        return False
    caches = [x for x in model.inputs if context.has_extent_of(x, node.inputs[0], axis)]
    is_by_head = node.inputs[0] in caches and (node.inputs[0].ndim, axis) == (4, 2)
    grown = [
        y.shape
        for y in model.outputs
        if is_by_head or context.has_extent_of(y, node.outputs[0], axis)
    ]
    past, *news = (set(symbols_in(context.shape(x)[axis])) for x in node.inputs)
    is_new = any(map(context.is_computed, node.inputs[1:])) and all(map(past.isdisjoint, news))
    return is_new and any(len(x.shape) > 2 and x.shape in grown for x in caches)


loud(
    "Concat",
    "cannot take an input with no elements, as this cache is on a decoder's first step; "
    "give it one position, and mask that out",
    given=_extends_a_cache,
    severity="risk",
    is_said_once=True,
)
